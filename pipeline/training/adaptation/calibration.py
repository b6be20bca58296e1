"""Fit the batch norm statistics and the input scale to a site, without gradients.

Self-training can only build on what the teacher already detects, and these two steps improve that at little cost.
"""

import copy
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import nn

from pipeline.core.detections import Detections
from pipeline.data.decoders.dispatch import read_image
from pipeline.inference.adaptive_tta import estimate_training_scale
from pipeline.inference.transforms import render_view
from pipeline.inference.views import compute_base_scale
from pipeline.models.detector import Detector
from pipeline.models.manifest import Manifest, Preprocessing
from pipeline.training.adaptation.proxy_metrics import ProxyMetrics, compute_proxy_metrics
from pipeline.training.adaptation.weak_view import sample_weak_view
from pipeline.training.augmentation.photometric import apply_ultrasound_augmentation
from pipeline.training.mixed_precision import encode_with_autocast

logger = logging.getLogger(__name__)

_RECALIBRATION_BATCH_COUNT = 24
_RECALIBRATION_BATCH_SIZE = 4
_MAX_SCALE_SEARCH_STEPS = 3
# Fetal size varies by about this factor, so a smaller difference is no evidence of a different scale.
_SCALE_TOLERANCE = 1.12
# The factor to try in both directions when too few structures are detected to estimate the scale.
_SCALE_SEARCH_FACTOR = 1.5
_SHORT_SIDE_RANGE_PX = (64, 2000)
_LONG_SIDE_RANGE_PX = (64, 10_000)


def calibrate_detector(
    detector: Detector, manifest: Manifest, image_paths: Sequence[Path]
) -> tuple[Detector, Manifest]:
    """Recalibrate batch norm, then search for a better input scale. Each change must improve the proxy metrics.

    Returns:
        The best detector, and the manifest with the best preprocessing. The arguments are not modified.
    """
    metrics = compute_proxy_metrics(detector, manifest, image_paths)
    if _list_batch_norms(detector):
        recalibrated = recalibrate_batch_norm(detector, manifest, image_paths, metrics.confident_detections)
        recalibrated_metrics = compute_proxy_metrics(recalibrated, manifest, image_paths)
        if _compute_score(recalibrated_metrics) > _compute_score(metrics):
            logger.info("Keeping the recalibrated batch norm statistics")
            detector = recalibrated
            metrics = recalibrated_metrics
    return detector, _search_input_scale(detector, manifest, image_paths, metrics)


@torch.no_grad()
def recalibrate_batch_norm(
    detector: Detector, manifest: Manifest, image_paths: Sequence[Path], detections: Sequence[Detections]
) -> Detector:
    """Return a copy of `detector` whose batch norm statistics come from training views of `image_paths`.

    `detections` has one entry per image, which positions that image's crops.
    """
    recalibrated = copy.deepcopy(detector)
    device = next(detector.network.parameters()).device
    rng = np.random.default_rng(0)
    batch_norms = _list_batch_norms(recalibrated)
    original_momenta = [batch_norm.momentum for batch_norm in batch_norms]

    for batch_index in range(_RECALIBRATION_BATCH_COUNT):
        for batch_norm in batch_norms:
            batch_norm.train()
            # A cumulative average, which discards the previous statistics at the first batch.
            batch_norm.momentum = 1 / (batch_index + 1)
        views = []
        for index in rng.integers(len(image_paths), size=_RECALIBRATION_BATCH_SIZE).tolist():
            image = read_image(image_paths[index])
            view = sample_weak_view(rng, image.shape, detections[index], manifest)
            rendered = render_view(torch.from_numpy(image).to(device), view)
            views.append(apply_ultrasound_augmentation(rng, rendered))
        encode_with_autocast(recalibrated, views)

    for batch_norm, momentum in zip(batch_norms, original_momenta, strict=True):
        batch_norm.eval()
        batch_norm.momentum = momentum
    return recalibrated


def _list_batch_norms(detector: Detector) -> list[nn.BatchNorm2d]:
    return [module for module in detector.network.modules() if isinstance(module, nn.BatchNorm2d)]


def _compute_score(metrics: ProxyMetrics) -> float:
    return float(metrics.agreement.mean() + metrics.confidence.mean())


def _search_input_scale(
    detector: Detector, manifest: Manifest, image_paths: Sequence[Path], metrics: ProxyMetrics
) -> Manifest:
    """Hill-climb on the input scale, starting from `manifest`, whose proxy metrics are `metrics`."""
    for _ in range(_MAX_SCALE_SEARCH_STEPS):
        previous_manifest = manifest
        for factor in _propose_scale_factors(previous_manifest, image_paths, metrics):
            trial_manifest = _rescale_preprocessing(previous_manifest, factor)
            trial_metrics = compute_proxy_metrics(detector, trial_manifest, image_paths)
            if _compute_score(trial_metrics) > _compute_score(metrics):
                manifest = trial_manifest
                metrics = trial_metrics
        if manifest is previous_manifest:
            break
        logger.info("Changed the input's short side to %d px", manifest.preprocessing.short_side_px)
    return manifest


def _propose_scale_factors(manifest: Manifest, image_paths: Sequence[Path], metrics: ProxyMetrics) -> list[float]:
    """Propose the factor that brings the detected structures to their training size, if it is not close to 1."""
    estimated_factors = []
    for path, boxes in zip(image_paths, metrics.confident_detections, strict=True):
        training_scale = estimate_training_scale(boxes, manifest.structures)
        if training_scale:
            base_scale = compute_base_scale(read_image(path).shape, manifest.preprocessing)
            estimated_factors.append(training_scale / base_scale)

    has_too_few_estimates = len(estimated_factors) < len(image_paths) / 3
    if has_too_few_estimates:
        return [1 / _SCALE_SEARCH_FACTOR, _SCALE_SEARCH_FACTOR]
    factor = float(np.median(estimated_factors))
    is_within_tolerance = 1 / _SCALE_TOLERANCE < factor < _SCALE_TOLERANCE
    return [] if is_within_tolerance else [factor]


def _rescale_preprocessing(manifest: Manifest, factor: float) -> Manifest:
    current = manifest.preprocessing
    rescaled = Preprocessing(
        short_side_px=int(np.clip(current.short_side_px * factor, *_SHORT_SIDE_RANGE_PX)),
        max_long_side_px=int(np.clip(current.max_long_side_px * factor, *_LONG_SIDE_RANGE_PX)),
    )
    return manifest.model_copy(update={"preprocessing": rescaled})
