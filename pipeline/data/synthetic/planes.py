"""Generate random cross-sections of standard planes, in the body coordinates of `canvas`.

Only the four-chamber plane is drawn in enough detail to be graded. The others are schematic.
"""

from collections.abc import Callable

import numpy as np

from pipeline.core.geometry import SizeHW
from pipeline.data.synthetic.anatomy import CLASS_NAMES, draw_aorta, draw_ribs, draw_spine, generate_cross_section
from pipeline.data.synthetic.canvas import (
    BLOOD_ECHO,
    BONE_ECHO,
    FLUID_ECHO,
    MEMBRANE_ECHO,
    MUSCLE_ECHO,
    SOFT_TISSUE_ECHO,
    Canvas,
    CrossSection,
    create_uterus_canvas,
    sample_ellipse,
)

type _SectionGenerator = Callable[[np.random.Generator, SizeHW, float], CrossSection]

# A head's midline and a femur's shaft are imaged nearly perpendicular to the beam.
_MAX_TILT_DEGREES = 20
_BRAIN_ECHO = 0.4
_LIVER_ECHO = 0.9
# Less than `BONE_ECHO`, so that the thin skull casts no shadow on the brain.
_SKULL_ECHO = 8


def _generate_trans_thalamic(rng: np.random.Generator, size_hw: SizeHW, zoom: float) -> CrossSection:
    canvas = _create_head_canvas(rng, size_hw, zoom)
    for y_sign in (-1, 1):
        thalamus = sample_ellipse(rng, 0.08, y_sign * 0.13, 0.25, 0.12)
        canvas.draw_polygon(thalamus * 1.1, SOFT_TISSUE_ECHO)
        canvas.draw_polygon(thalamus, 0.15)
    return canvas.to_cross_section()


def _generate_trans_cerebellar(rng: np.random.Generator, size_hw: SizeHW, zoom: float) -> CrossSection:
    canvas = _create_head_canvas(rng, size_hw, zoom)
    cisterna_magna = sample_ellipse(rng, 0.76, 0, 0.2, 0.32)
    canvas.draw_polygon(cisterna_magna, FLUID_ECHO)
    for y_sign in (-1, 1):
        canvas.draw_polygon(sample_ellipse(rng, 0.53, y_sign * 0.2, 0.2, 0.22), MEMBRANE_ECHO)
        canvas.draw_polygon(sample_ellipse(rng, 0.53, y_sign * 0.2, 0.15, 0.17), _BRAIN_ECHO)
    vermis = sample_ellipse(rng, 0.55, 0, 0.1, 0.07)
    canvas.draw_polygon(vermis, MEMBRANE_ECHO)
    return canvas.to_cross_section()


def _create_head_canvas(rng: np.random.Generator, size_hw: SizeHW, zoom: float) -> Canvas:
    """Draw what the axial planes of the head share. x points toward the occiput."""
    canvas = create_uterus_canvas(rng, size_hw, zoom, max_rotation_degrees=_MAX_TILT_DEGREES)
    scalp = sample_ellipse(rng, 0, 0, 1.16, 0.92)
    canvas.draw_polygon(scalp, SOFT_TISSUE_ECHO)
    canvas.draw_polygon(scalp * 0.96, _SKULL_ECHO)
    canvas.draw_polygon(scalp * 0.89, _BRAIN_ECHO)

    falx = sample_ellipse(rng, 0, 0, 1.0, 0.014)
    canvas.draw_polygon(falx, MEMBRANE_ECHO)
    sylvian_fissure = sample_ellipse(rng, -0.1, 0.58, 0.22, 0.025)
    canvas.draw_polygon(sylvian_fissure, MEMBRANE_ECHO)
    cavum_x = rng.uniform(-0.45, -0.38)
    canvas.draw_polygon(sample_ellipse(rng, cavum_x, 0, 0.14, 0.095), MEMBRANE_ECHO)
    canvas.draw_polygon(sample_ellipse(rng, cavum_x, 0, 0.115, 0.07), FLUID_ECHO)
    return canvas


def _generate_abdomen(rng: np.random.Generator, size_hw: SizeHW, zoom: float) -> CrossSection:
    canvas = create_uterus_canvas(rng, size_hw, zoom, CLASS_NAMES)
    skin = sample_ellipse(rng, 0, 0, 1.04, 1.04)
    canvas.draw_polygon(skin, MEMBRANE_ECHO)
    canvas.draw_polygon(skin * 0.97, MUSCLE_ECHO)
    canvas.draw_polygon(skin * 0.86, _LIVER_ECHO)
    draw_ribs(canvas, rng)
    draw_spine(canvas, rng)
    draw_aorta(canvas, rng)

    stomach = sample_ellipse(rng, 0.45, 0.08, rng.uniform(0.13, 0.2), rng.uniform(0.2, 0.3))
    canvas.draw_polygon(stomach, FLUID_ECHO)
    umbilical_vein = sample_ellipse(rng, -0.03, -0.3, 0.05, 0.18)
    canvas.draw_polygon(umbilical_vein, BLOOD_ECHO)
    portal_sinus = sample_ellipse(rng, -0.13, -0.13, 0.13, 0.045)
    canvas.draw_polygon(portal_sinus, BLOOD_ECHO)
    return canvas.to_cross_section()


def _generate_femur(rng: np.random.Generator, size_hw: SizeHW, zoom: float) -> CrossSection:
    canvas = create_uterus_canvas(rng, size_hw, zoom, max_rotation_degrees=_MAX_TILT_DEGREES)
    thigh = sample_ellipse(rng, 0, 0, 1.3, rng.uniform(0.42, 0.55))
    canvas.draw_polygon(thigh, MEMBRANE_ECHO)
    canvas.draw_polygon(thigh * 0.95, MUSCLE_ECHO)
    half_length = rng.uniform(0.7, 0.85)
    canvas.draw_polygon(sample_ellipse(rng, 0, -0.05, half_length, 0.05), BONE_ECHO)
    for x_sign in (-1, 1):
        cartilage = sample_ellipse(rng, x_sign * (half_length + 0.1), 0, 0.14, 0.14)
        canvas.draw_polygon(cartilage, 0.2)
        metaphysis = sample_ellipse(rng, x_sign * (half_length - 0.08), -0.03, 0.1, 0.07)
        canvas.draw_polygon(metaphysis, BONE_ECHO)
    return canvas.to_cross_section()


# A plane's position is part of its random seed, so add new planes at the end.
SECTION_GENERATORS: dict[str, _SectionGenerator] = {
    "four-chamber": generate_cross_section,
    "trans-thalamic": _generate_trans_thalamic,
    "trans-cerebellar": _generate_trans_cerebellar,
    "abdomen": _generate_abdomen,
    "femur": _generate_femur,
}
