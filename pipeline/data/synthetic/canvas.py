"""Draw fetal cross-sections as maps of echogenicity and bone.

Shapes are defined in body coordinates: the unit is the radius of the body part, x points to the fetus's left, and y
points toward its spine. The order of random draws defines the datasets, so reordering statements changes every image.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw

from pipeline.core.detections import Detections
from pipeline.core.geometry import FloatArray, SizeHW

# Echo amplitudes, relative to soft tissue.
FLUID_ECHO = 0.035
BLOOD_ECHO = 0.075
MUSCLE_ECHO = 0.62
_BACKGROUND_ECHO = 0.8
SOFT_TISSUE_ECHO = 1
LUNG_ECHO = 1.3
MEMBRANE_ECHO = 2.8
BONE_ECHO = 9.0

_ELLIPSE_ANGLES = np.linspace(0, 2 * np.pi, 72, endpoint=False)
_OUTLINE_HARMONICS = (2, 3, 4)
_OUTLINE_HARMONIC_STD = 0.022
# Of the frame's height, at zoom 1.
_BODY_RADIUS_FRACTION = 0.37
# Sonographers keep the spine away from the probe, where its shadow would hide the organs.
_MAX_TRUNK_ROTATION_DEGREES = 105


@dataclass(frozen=True)
class CrossSection:
    """The tissue that a simulated scanner images.

    Attributes:
        echogenicity: The echo amplitude relative to soft tissue, shape (height, width).
        bone_mask: 1 where bone casts an acoustic shadow and 0 elsewhere, shape (height, width).
        boxes: The ground truth, with labels that index the canvas's `class_names`.
    """

    echogenicity: FloatArray
    bone_mask: FloatArray
    boxes: Detections


class Canvas:
    """Rasterizes (N, 2) polygons in body coordinates, and collects the boxes of those with a class name."""

    def __init__(
        self,
        rng: np.random.Generator,
        size_hw: SizeHW,
        zoom: float,
        class_names: Sequence[str],
        max_rotation_degrees: float,
    ) -> None:
        height, width = size_hw
        self._rng = rng
        self._size_hw = size_hw
        self._class_names = class_names
        self._center_xy = np.array([width * rng.uniform(0.46, 0.54), height * rng.uniform(0.52, 0.58)])
        radius_px = _BODY_RADIUS_FRACTION * height * zoom * rng.uniform(0.88, 1.12)
        self._echogenicity = Image.new("F", size_hw[::-1], _BACKGROUND_ECHO)
        self._bone_mask = Image.new("F", size_hw[::-1], 0)
        self._boxes_xyxy: list[FloatArray] = []
        self._labels: list[int] = []

        mirror_xy = np.array([rng.choice([-1, 1]), 1])
        scale_xy = mirror_xy * rng.uniform(0.94, 1.06, 2)
        rotation = build_rotation_matrix(rng.uniform(-max_rotation_degrees, max_rotation_degrees))
        self._body_to_frame = np.diag(scale_xy) @ rotation * radius_px

    def draw_polygon(self, polygon: FloatArray, echo: float, class_name: str | None = None) -> None:
        """Fill `polygon` with the amplitude `echo`, jittered by up to 15%."""
        vertices = self._to_frame_coordinates(polygon).ravel().tolist()
        ImageDraw.Draw(self._echogenicity).polygon(vertices, echo * self._rng.uniform(0.85, 1.15))
        if echo == BONE_ECHO:
            ImageDraw.Draw(self._bone_mask).polygon(vertices, 1)
        if class_name:
            self.add_box(polygon, class_name)

    def add_box(self, polygon: FloatArray, class_name: str) -> None:
        """Add the bounding box of `polygon` to the ground truth."""
        vertices_xy = self._to_frame_coordinates(polygon)
        self._boxes_xyxy.append(np.concatenate([vertices_xy.min(axis=0), vertices_xy.max(axis=0)]))
        self._labels.append(self._class_names.index(class_name))

    def to_cross_section(self) -> CrossSection:
        boxes = Detections.from_arrays(self._boxes_xyxy, np.ones(len(self._labels)), self._labels)
        return CrossSection(
            echogenicity=np.asarray(self._echogenicity, np.float64),
            bone_mask=np.asarray(self._bone_mask, np.float64),
            boxes=boxes.clip_to_image(self._size_hw),
        )

    def _to_frame_coordinates(self, polygon: FloatArray) -> FloatArray:
        return polygon @ self._body_to_frame + self._center_xy


def create_uterus_canvas(
    rng: np.random.Generator,
    size_hw: SizeHW,
    zoom: float,
    class_names: Sequence[str] = (),
    max_rotation_degrees: float = _MAX_TRUNK_ROTATION_DEGREES,
) -> Canvas:
    """Create a canvas with a random position, size, rotation and mirroring, and draw the fetus's surroundings."""
    canvas = Canvas(rng, size_hw, zoom, class_names, max_rotation_degrees)
    _draw_uterus(canvas, rng)
    return canvas


def build_rotation_matrix(degrees: float) -> FloatArray:
    """Return the matrix that rotates row vectors."""
    cos = np.cos(np.radians(degrees))
    sin = np.sin(np.radians(degrees))
    return np.array([[cos, sin], [-sin, cos]])


def sample_ellipse(
    rng: np.random.Generator, x: float, y: float, radius_x: float, radius_y: float, taper: float = 0
) -> FloatArray:
    """Return an irregular ellipse centered on (x, y), which narrows toward +y by `taper`."""
    perturbation = np.zeros_like(_ELLIPSE_ANGLES)
    for harmonic in _OUTLINE_HARMONICS:
        amplitude = rng.normal(0, _OUTLINE_HARMONIC_STD)
        phase = rng.uniform(0, 7)
        perturbation += amplitude * np.cos(harmonic * _ELLIPSE_ANGLES + phase)
    unit_x = np.cos(_ELLIPSE_ANGLES) * (1 - taper * np.sin(_ELLIPSE_ANGLES))
    unit_y = np.sin(_ELLIPSE_ANGLES)
    unit_outline = np.stack([unit_x, unit_y], axis=1) * (1 + perturbation)[:, None]
    return unit_outline * [radius_x, radius_y] + [x, y]


def _draw_uterus(canvas: Canvas, rng: np.random.Generator) -> None:
    x, y = rng.normal(0, 0.16, 2)
    for layer_radius in np.arange(3.2, 1.5, -0.13):
        wall_layer = sample_ellipse(rng, x, y, layer_radius, layer_radius * 0.92)
        canvas.draw_polygon(wall_layer, rng.choice([0.45, 0.7, 1, 1.5]))
    amniotic_fluid = sample_ellipse(rng, x, y, rng.uniform(1.25, 1.6), rng.uniform(1.1, 1.35))
    canvas.draw_polygon(amniotic_fluid, FLUID_ECHO)

    # Limbs and the umbilical cord are distractors: bright and dark spots that belong to no class.
    distractor_count = rng.integers(1, 4)
    for degrees in rng.uniform(0, 360, distractor_count):
        x, y = np.array([1.35, 0]) @ build_rotation_matrix(degrees)
        soft_tissue = sample_ellipse(rng, x, y, *rng.uniform(0.16, 0.3, 2))
        canvas.draw_polygon(soft_tissue, SOFT_TISSUE_ECHO)
        bone_or_vessel = sample_ellipse(rng, x, y, *rng.uniform(0.035, 0.07, 2))
        canvas.draw_polygon(bone_or_vessel, rng.choice([BONE_ECHO, BLOOD_ECHO]))
