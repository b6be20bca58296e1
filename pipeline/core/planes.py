"""The names of the anatomical planes that a plane classifier distinguishes."""

from collections.abc import Iterable
from typing import Annotated

from pydantic import AfterValidator

from pipeline.core.class_names import normalize_class_name

OTHER_PLANE = "other"
"""The class of every image that shows none of the other planes, including images that are not scans."""

BRAIN_PLANES = ("trans-ventricular", "trans-thalamic", "trans-cerebellar", "brain-other")

PLANE_NAMES = ("mid-sagittal", "four-chamber", *BRAIN_PLANES, "abdomen", "femur", "cervix", OTHER_PLANE)
"""Indexed by the class label of a plane classifier."""

NON_STANDARD_PLANES = ("brain-other", OTHER_PLANE)
"""Classes that no exam requires and no model grades."""

STANDARD_PLANES = tuple(name for name in PLANE_NAMES if name not in NON_STANDARD_PLANES)

MERGED_BRAIN_PLANE = "brain"
"""An evaluation label that any of `BRAIN_PLANES` satisfies. No classifier predicts it."""


def match_plane_name(text: str, plane_names: Iterable[str] = PLANE_NAMES) -> str | None:
    """Return the one of `plane_names` that `text` spells in any case and with any separators, or None."""
    key = normalize_class_name(text)
    return next((name for name in plane_names if normalize_class_name(name) == key), None)


def parse_standard_plane(text: str) -> str:
    """Return the one of `STANDARD_PLANES` that `text` spells. Raises `ValueError` for any other text."""
    plane = match_plane_name(text, STANDARD_PLANES)
    if plane is None:
        raise ValueError(f"expected one of the planes {', '.join(STANDARD_PLANES)}")
    return plane


StandardPlane = Annotated[str, AfterValidator(parse_standard_plane)]
