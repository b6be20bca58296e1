"""Generate a random four-chamber cross-section of the fetal chest, in the body coordinates of `canvas`."""

import numpy as np

from pipeline.core.geometry import FloatArray, SizeHW
from pipeline.data.synthetic.canvas import (
    BLOOD_ECHO,
    BONE_ECHO,
    LUNG_ECHO,
    MEMBRANE_ECHO,
    MUSCLE_ECHO,
    Canvas,
    CrossSection,
    build_rotation_matrix,
    create_uterus_canvas,
    sample_ellipse,
)

CLASS_NAMES = ("LA", "RA", "LV", "RV", "VS", "CR", "SP", "DAO", "R")
"""Left and right atrium, left and right ventricle, ventricular septum, crux, spine, descending aorta and rib."""

_RIB_POINT_COUNT = 20


def generate_cross_section(rng: np.random.Generator, size_hw: SizeHW, zoom: float) -> CrossSection:
    """Generate a four-chamber cross-section with a random position, size, rotation and mirroring."""
    canvas = create_uterus_canvas(rng, size_hw, zoom, CLASS_NAMES)
    _draw_chest(canvas, rng)
    _draw_heart(canvas, rng)
    return canvas.to_cross_section()


def _draw_chest(canvas: Canvas, rng: np.random.Generator) -> None:
    skin = sample_ellipse(rng, 0, 0, 1.04, 1.06)
    chest_wall = skin * 0.97
    lungs = skin * 0.82
    canvas.draw_polygon(skin, MEMBRANE_ECHO)
    canvas.draw_polygon(chest_wall, 0.6)
    canvas.draw_polygon(lungs, LUNG_ECHO)
    draw_ribs(canvas, rng)
    draw_spine(canvas, rng)
    draw_aorta(canvas, rng)


def draw_ribs(canvas: Canvas, rng: np.random.Generator) -> None:
    """Draw one rib on each side of the trunk."""
    half_thickness = 0.012 + 0.02 * np.sin(np.linspace(0, np.pi, _RIB_POINT_COUNT))[:, None]
    for x_sign in (-1, 1):
        angles = np.radians(np.linspace(rng.uniform(-35, -10), rng.uniform(35, 55), _RIB_POINT_COUNT))
        unit_arc = np.stack([x_sign * np.cos(angles), np.sin(angles)], axis=1)
        outer_edge = unit_arc * (0.89 + half_thickness)
        inner_edge = unit_arc * (0.89 - half_thickness)
        canvas.draw_polygon(np.vstack([outer_edge, inner_edge[::-1]]), BONE_ECHO, "R")


def draw_spine(canvas: Canvas, rng: np.random.Generator) -> None:
    """Draw a vertebra with its three ossification centers."""
    canvas.draw_polygon(sample_ellipse(rng, 0, 0.76, 0.23, 0.21), 0.55)
    ossification_centers = []
    for ellipse in ((0, 0.66, 0.075, 0.06), (-0.105, 0.84, 0.04, 0.065), (0.105, 0.84, 0.04, 0.065)):
        polygon = sample_ellipse(rng, *ellipse)
        canvas.draw_polygon(polygon, BONE_ECHO)
        ossification_centers.append(polygon)
    canvas.add_box(np.vstack(ossification_centers), "SP")


def draw_aorta(canvas: Canvas, rng: np.random.Generator) -> None:
    """Draw the descending aorta, in front of the spine and to its left."""
    x = rng.uniform(0.1, 0.17)
    y = rng.uniform(0.47, 0.51)
    lumen_radius = rng.uniform(0.05, 0.065)
    wall_radius = lumen_radius + 0.022
    canvas.draw_polygon(sample_ellipse(rng, x, y, wall_radius, wall_radius), MEMBRANE_ECHO, "DAO")
    canvas.draw_polygon(sample_ellipse(rng, x, y, lumen_radius, lumen_radius), BLOOD_ECHO)


def _draw_heart(canvas: Canvas, rng: np.random.Generator) -> None:
    """Draw in heart coordinates: x points to the heart's left, and y from the crux to the apex."""
    cardiac_axis_rotation = build_rotation_matrix(rng.uniform(33, 57))
    heart_to_chest = np.diag([1, -1]) @ cardiac_axis_rotation * rng.uniform(1.08, 1.22)
    crux_xy = rng.normal([0.02, -0.07], 0.015)
    ventricular_filling = rng.uniform(0.85, 1.1)
    atrial_contraction = ventricular_filling**0.5

    def sample_structure(x: float, y: float, radius_x: float, radius_y: float, taper: float = 0) -> FloatArray:
        return sample_ellipse(rng, x, y, radius_x, radius_y, taper) @ heart_to_chest + crux_xy

    pericardium = sample_structure(0, 0.1, 0.38, 0.47, taper=0.16)
    heart_center = pericardium.mean(axis=0)
    myocardium = (pericardium - heart_center) * 0.94 + heart_center
    canvas.draw_polygon(pericardium, MEMBRANE_ECHO)
    canvas.draw_polygon(myocardium, MUSCLE_ECHO)

    canvas.draw_polygon(sample_structure(0.14, -0.145, 0.125 / atrial_contraction, 0.125), BLOOD_ECHO, "LA")
    canvas.draw_polygon(sample_structure(-0.155, -0.125, 0.14 / atrial_contraction, 0.14), BLOOD_ECHO, "RA")
    canvas.draw_polygon(sample_structure(0.135, 0.235, 0.1 * ventricular_filling, 0.235, 0.35), BLOOD_ECHO, "LV")
    canvas.draw_polygon(sample_structure(-0.145, 0.215, 0.11 * ventricular_filling, 0.185, 0.3), BLOOD_ECHO, "RV")
    canvas.draw_polygon(sample_structure(0, 0.25, 0.036, 0.21, taper=-0.2), 1.4, "VS")

    # The moderator band identifies the right ventricle.
    moderator_band = sample_structure(-0.12, 0.32, 0.075, 0.022)
    canvas.draw_polygon(moderator_band, 1.2)
    foramen_ovale = sample_structure(0, -0.15, 0.05, 0.04)
    canvas.draw_polygon(foramen_ovale, BLOOD_ECHO)

    # The atrioventricular valves range from open to closed.
    leaflet_radius = rng.uniform(0.06, 0.13)
    canvas.draw_polygon(sample_structure(leaflet_radius, -0.005, leaflet_radius, 0.013), MEMBRANE_ECHO)
    canvas.draw_polygon(sample_structure(-leaflet_radius, 0.025, leaflet_radius, 0.013), MEMBRANE_ECHO)

    canvas.draw_polygon(sample_structure(0, 0, 0.028, 0.06), MEMBRANE_ECHO)
    canvas.add_box(sample_structure(0, 0.005, 0.075, 0.075), "CR")
