"""COCO average precision (AP) by pycocotools, with confidence intervals from resampling the images.

AP is in points from 0 to 100. The aliases of the metric records are the keys of `sonofleet evaluate --json`.
"""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from pydantic import Field

from pipeline.core.detections import Detections
from pipeline.core.geometry import FloatArray
from pipeline.core.schema import FrozenModel
from pipeline.data.annotations.types import AnnotationSet
from pipeline.evaluation.bootstrap import DEFAULT_RESAMPLE_COUNT, RESAMPLING_SEED, Estimate, get_chunk_sizes

_MAX_DETECTIONS_PER_CLASS = 100


class APMetrics(FrozenModel):
    """AP at IoU 0.5 and averaged over IoU 0.5 to 0.95, on `box_count` ground-truth boxes."""

    box_count: Annotated[int, Field(alias="boxes")]
    ap50: Estimate
    ap: Estimate


class DetectionMetrics(FrozenModel):
    """AP overall and by class name. A class without ground-truth boxes has no AP, and is omitted."""

    image_count: Annotated[int, Field(alias="images")]
    overall: APMetrics
    per_class: Annotated[dict[str, APMetrics], Field(alias="structures")]


class APSamples(NamedTuple):
    """AP for each class that has ground-truth boxes, at each IoU threshold.

    Attributes:
        observed: Shape (class, threshold), on the images as they are.
        resampled: Shape (resample, class, threshold). NaN where a resample has no box of a class.
    """

    observed: FloatArray
    resampled: FloatArray

    @property
    def ap50(self) -> Estimate:
        return _estimate_mean_ap(self.observed[..., :1], self.resampled[..., :1])

    @property
    def ap(self) -> Estimate:
        return _estimate_mean_ap(self.observed, self.resampled)

    def compute_ap50_gain(self, baseline: "APSamples") -> Estimate:
        """Return the difference in AP50. Both share their resamples, so this paired interval is the narrower."""
        return APSamples(self.observed - baseline.observed, self.resampled - baseline.resampled).ap50


def evaluate_detections(
    annotations: AnnotationSet, detections: Sequence[Detections], resample_count: int = DEFAULT_RESAMPLE_COUNT
) -> DetectionMetrics:
    """Compute AP overall and for each class.

    Args:
        annotations: Ground truth in pixels, with at least one box.
        detections: One per image of `annotations`, with the same class indices.
        resample_count: With 0, each interval collapses to its value.
    """
    samples = compute_ap_samples(annotations, detections, resample_count)
    box_counts = _count_boxes_per_class(annotations)
    per_class = {}
    for row, (label, box_count) in enumerate(box_counts.items()):
        class_samples = APSamples(samples.observed[row : row + 1], samples.resampled[:, row : row + 1])
        class_name = annotations.class_names[label]
        per_class[class_name] = APMetrics(box_count=box_count, ap50=class_samples.ap50, ap=class_samples.ap)
    overall = APMetrics(box_count=sum(box_counts.values()), ap50=samples.ap50, ap=samples.ap)
    return DetectionMetrics(image_count=len(detections), overall=overall, per_class=per_class)


def compute_ap_samples(
    annotations: AnnotationSet, detections: Sequence[Detections], resample_count: int = DEFAULT_RESAMPLE_COUNT
) -> APSamples:
    """Compute AP on the observed images and on seeded resamples. Arguments are as in `evaluate_detections`."""
    evaluator = _run_coco_evaluator(annotations, detections)
    image_count = len(detections)
    labels = list(_count_boxes_per_class(annotations))
    # The axes are IoU threshold, recall level, class, area range and detection limit.
    observed = 100 * evaluator.eval["precision"][:, :, labels, 0, 0].mean(axis=1).T
    if not resample_count:
        return APSamples(observed, observed[None])

    class_matches = [
        _ClassMatches(evaluator.evalImgs[label * image_count : (label + 1) * image_count], evaluator.params.recThrs)
        for label in labels
    ]
    rng = np.random.default_rng(RESAMPLING_SEED)
    probabilities = np.full(image_count, 1 / image_count)
    chunks = []
    for chunk_size in get_chunk_sizes(resample_count):
        image_weights = rng.multinomial(image_count, probabilities, chunk_size)
        chunks.append(np.stack([matches.compute_ap(image_weights) for matches in class_matches], axis=1))
    return APSamples(observed, 100 * np.concatenate(chunks))


def _count_boxes_per_class(annotations: AnnotationSet) -> dict[int, int]:
    """Count ground-truth boxes by label, omitting classes that have none."""
    counts = np.bincount(Detections.concatenate([image.boxes for image in annotations.images]).labels)
    return {label: count for label, count in enumerate(counts.tolist()) if count}


def _estimate_mean_ap(observed: FloatArray, resampled: FloatArray) -> Estimate:
    has_boxes = ~np.isnan(resampled).all(axis=(1, 2))
    return Estimate.from_resamples(observed.mean(), np.nanmean(resampled[has_boxes], axis=(1, 2)))


class _ClassMatches:
    """One class's detections, ranked by score. pycocotools matches once, and a resample only reweights images.

    Args:
        image_results: The class's entries of `COCOeval.evalImgs`. None for an image without boxes of the class.
        recall_levels: The recalls at which precision is averaged.
    """

    def __init__(self, image_results: list[dict[str, Any] | None], recall_levels: FloatArray) -> None:
        image_indices = [index for index, result in enumerate(image_results) if result]
        results = [result for result in image_results if result]
        scores = [result["dtScores"] for result in results]
        order = np.argsort(-np.concatenate(scores), kind="stable")
        self._image_indices = np.repeat(image_indices, [len(image_scores) for image_scores in scores])[order]

        # Shape (IoU threshold, detection).
        is_ignored = np.hstack([result["dtIgnore"] for result in results]).astype(bool)[:, order]
        is_matched = np.hstack([result["dtMatches"] for result in results])[:, order] > 0
        self._counted_masks = ~is_ignored
        self._true_positive_masks = is_matched & ~is_ignored

        self._box_counts = np.array([(result["gtIgnore"] == 0).sum() if result else 0 for result in image_results])
        self._recall_levels = recall_levels

    def compute_ap(self, image_weights: NDArray[np.int64]) -> FloatArray:
        """Return AP from 0 to 1, of shape (resample, IoU threshold).

        Args:
            image_weights: Shape (resample, image). How many times each resample contains each image.
        """
        box_counts = (image_weights @ self._box_counts)[:, None]
        weights = image_weights[:, self._image_indices]
        ap_per_threshold = []
        for is_true_positive, is_counted in zip(self._true_positive_masks, self._counted_masks, strict=True):
            # Recall changes only at true positives, so the curve is evaluated there.
            true_positive_counts = weights[:, is_true_positive].cumsum(axis=1)
            detection_counts = (weights * is_counted).cumsum(axis=1)[:, is_true_positive]
            precision = true_positive_counts / np.maximum(detection_counts, 1)
            recall = true_positive_counts / np.maximum(box_counts, 1)
            interpolated_precision = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
            reached_level_counts = np.searchsorted(self._recall_levels, recall, side="right")
            precision_sum = (interpolated_precision * np.diff(reached_level_counts, prepend=0)).sum(axis=1)
            ap_per_threshold.append(precision_sum / len(self._recall_levels))
        return np.where(box_counts > 0, np.stack(ap_per_threshold, axis=1), np.nan)


def _run_coco_evaluator(annotations: AnnotationSet, detections: Sequence[Detections]) -> COCOeval:
    target_records = _build_records([image.boxes for image in annotations.images])
    crowd_records = _build_records([image.crowd_boxes for image in annotations.images], is_crowd=True)
    # pycocotools prints its progress.
    with redirect_stdout(io.StringIO()):
        ground_truth = _build_coco_index(annotations, target_records + crowd_records)
        predictions = _build_coco_index(annotations, _build_records(detections))
        evaluator = COCOeval(ground_truth, predictions, "bbox")
        evaluator.params.areaRng = [[0, np.inf]]
        evaluator.params.areaRngLbl = ["all"]
        evaluator.params.maxDets = [_MAX_DETECTIONS_PER_CLASS]
        evaluator.evaluate()
        evaluator.accumulate()
    return evaluator


def _build_records(per_image: Sequence[Detections], *, is_crowd: bool = False) -> list[dict[str, Any]]:
    """Convert boxes to unrounded COCO annotation records, without ids."""
    records = []
    for image_index, boxes in enumerate(per_image):
        boxes_xywh = np.hstack([boxes.xyxy[:, :2], boxes.sizes_wh]).tolist()
        for box_xywh, score, label in zip(boxes_xywh, boxes.scores.tolist(), boxes.labels.tolist(), strict=True):
            records.append(
                {
                    "image_id": image_index,
                    "category_id": label,
                    "bbox": box_xywh,
                    "area": box_xywh[2] * box_xywh[3],
                    "score": score,
                    "iscrowd": is_crowd,
                }
            )
    return records


def _build_coco_index(annotations: AnnotationSet, records: list[dict[str, Any]]) -> COCO:
    coco = COCO()
    coco.dataset = {
        "images": [{"id": index} for index in range(len(annotations.images))],
        "categories": [{"id": label} for label in range(len(annotations.class_names))],
        # Ids start at 1, because pycocotools reads a match with annotation id 0 as no match.
        "annotations": [{"id": record_id, **record} for record_id, record in enumerate(records, start=1)],
    }
    coco.createIndex()
    return coco
