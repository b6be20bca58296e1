"""List the orientations, other than upright, that the pixels of a pane make plausible."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pipeline.core.geometry import GrayImage, crop_image
from pipeline.core.orientation import Orientation, OrientationCandidate
from pipeline.core.records import FrameInfo
from pipeline.data.orientation.features import FeatureMaps, compute_feature_maps, reorient_feature_maps
from pipeline.data.orientation.network import load_bundled_network

# Above this logit a pane is upright, and below its negative an orientation is ruled out.
_CERTAIN_LOGIT = 3
# Sonographers also invert the display to show a prone fetus face up. The limit lets the detector overrule the texture.
_MAX_LOGIT = 5

# For each side on which the probe may be, the orientation that is tried and the one that differs by a reflection.
_MIRROR_IMAGES = {
    Orientation.UPRIGHT: Orientation.MIRRORED,
    Orientation.ROTATED_90: Orientation.TRANSPOSED,
    Orientation.ROTATED_180: Orientation.INVERTED,
    Orientation.ROTATED_270: Orientation.TRANSVERSE,
}
# Viewers and cameras rotate images but hardly ever transpose them, so a quarter turn is taken to be a rotation.
_QUARTER_TURNS = (Orientation.ROTATED_90, Orientation.ROTATED_270)


def add_orientation_candidates(frame: FrameInfo, image: GrayImage) -> FrameInfo:
    """Return `frame` with the `orientation_candidates` of its panes. `image` is the whole frame."""
    candidates_by_pane = {}
    for pane in frame.panes:
        if candidates := estimate_orientations(crop_image(image, pane), image):
            candidates_by_pane[pane] = candidates
    return replace(frame, orientation_candidates=candidates_by_pane)


def estimate_orientations(pane: GrayImage, screen: GrayImage) -> tuple[OrientationCandidate, ...]:
    """Return at most one candidate for each other side on which the probe may be, and none for an upright pane.

    Args:
        pane: The tissue, whose texture gives the side of the probe.
        screen: The whole frame. Tissue is as plausible in a mirror, so only the layout of the text around it
            distinguishes a half turn from an inverted display.
    """
    pane_maps = compute_feature_maps(pane)
    if _compute_logits("upright", pane_maps, [Orientation.UPRIGHT])[0] > _CERTAIN_LOGIT:
        return ()

    logits = {
        orientation: float(_compute_logits("upright", pane_maps, [orientation, mirror_image]).mean())
        for orientation, mirror_image in _MIRROR_IMAGES.items()
    }

    def compute_log_odds(orientation: Orientation) -> float:
        logit, upright_logit = np.clip([logits[orientation], logits[Orientation.UPRIGHT]], -_MAX_LOGIT, _MAX_LOGIT)
        return float(logit - upright_logit)

    candidates = []
    if logits[Orientation.ROTATED_180] > -_CERTAIN_LOGIT:
        candidates.append(OrientationCandidate(_select_half_turn(screen), compute_log_odds(Orientation.ROTATED_180)))
    if max(logits[orientation] for orientation in _QUARTER_TURNS) > -_CERTAIN_LOGIT:
        # Both are tried, since the display may have been inverted before it was turned.
        candidates += [OrientationCandidate(turn, compute_log_odds(turn)) for turn in _QUARTER_TURNS]
    return tuple(candidates)


def _select_half_turn(screen: GrayImage) -> Orientation:
    orientations = (Orientation.ROTATED_180, Orientation.INVERTED)
    return orientations[_compute_logits("unmirrored", compute_feature_maps(screen), orientations).argmax()]


def _compute_logits(network_name: str, feature_maps: FeatureMaps, orientations: Sequence[Orientation]) -> np.ndarray:
    """Return the network's logit for the image that results from undoing each of `orientations`."""
    batch = np.stack([reorient_feature_maps(feature_maps, orientation) for orientation in orientations])
    return load_bundled_network(network_name).compute_logits(batch)
