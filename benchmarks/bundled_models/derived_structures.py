"""Derive outlines of the ventricular septum and the crux from the polygons of the four chambers."""

from collections.abc import Mapping

import numpy as np
from scipy.spatial import ConvexHull
from scipy.spatial.distance import cdist

from pipeline.core.geometry import FloatArray

CHAMBER_NAMES = ("LA", "RA", "LV", "RV")
DERIVED_NAMES = ("VS", "CR")

# Lengths are fractions of the square root of the area that the chambers enclose.
_MAX_EXTRA_SEPTUM_GAP = 0.1
# Without a margin, the box of an upright septum is only a few pixels wide.
_SEPTUM_MARGIN = 0.06
_CRUX_RADIUS = 0.16
_CIRCLE_VERTEX_COUNT = 16


def derive_outlines(chambers: Mapping[str, FloatArray]) -> dict[str, FloatArray]:
    """Return the (N, 2) vertices of `DERIVED_NAMES`, given those of `CHAMBER_NAMES`."""
    heart_size_px = np.sqrt(ConvexHull(np.vstack([chambers[name] for name in CHAMBER_NAMES])).volume)
    septum = _derive_septum(chambers["LV"], chambers["RV"], _MAX_EXTRA_SEPTUM_GAP * heart_size_px)
    angles = np.linspace(0, 2 * np.pi, _CIRCLE_VERTEX_COUNT, endpoint=False)
    unit_circle = np.column_stack([np.cos(angles), np.sin(angles)])
    widened_septum = (septum[:, None] + _SEPTUM_MARGIN * heart_size_px * unit_circle).reshape(-1, 2)
    return {
        "VS": widened_septum[ConvexHull(widened_septum).vertices],
        "CR": _locate_crux(chambers) + _CRUX_RADIUS * heart_size_px * unit_circle,
    }


def _derive_septum(left_ventricle: FloatArray, right_ventricle: FloatArray, max_extra_gap_px: float) -> FloatArray:
    """Return the vertices of the walls of the two ventricles that face each other."""
    distances_px = cdist(left_ventricle, right_ventricle)
    is_facing = distances_px < distances_px.min() + max_extra_gap_px
    left_indices = np.flatnonzero(is_facing.any(axis=1))
    right_indices = np.flatnonzero(is_facing.any(axis=0))
    # A vertex on the far wall of a narrow ventricle is nobody's nearest neighbor.
    left_wall = left_ventricle[distances_px[:, right_indices].argmin(axis=0)]
    right_wall = right_ventricle[distances_px[left_indices].argmin(axis=1)]
    return np.vstack([left_wall, right_wall])


def _locate_crux(chambers: Mapping[str, FloatArray]) -> FloatArray:
    """Return the pixel with the least sum of squared distances to the four chambers."""
    all_points_xy = np.vstack([chambers[name] for name in CHAMBER_NAMES])
    min_x, min_y = all_points_xy.min(axis=0)
    max_x, max_y = all_points_xy.max(axis=0)
    pixels_xy = np.mgrid[min_x:max_x, min_y:max_y].reshape(2, -1).T
    costs = np.sum([cdist(pixels_xy, chambers[name], "sqeuclidean").min(axis=1) for name in CHAMBER_NAMES], axis=0)
    return np.asarray(pixels_xy[costs.argmin()])
