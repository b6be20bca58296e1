"""Drift detection: compare the most recent acquisition dates of each scanner and plane with its own earlier ones.

The studies of one scanner that show one plane are a series. Only dates on which a series has studies count. A date's
recency index is 0 for the latest one, 1 for the one before it, and so on.
"""

import datetime
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from scipy.special import ndtr, ndtri

from pipeline.core.geometry import BoolArray, FloatArray
from pipeline.core.planes import STANDARD_PLANES
from pipeline.core.records import ReasonCode, get_latest_current_date
from pipeline.results.queries import get_latest_value, get_study_keys
from pipeline.results.schema import IS_BEST_OF_PLANE


@dataclass(frozen=True)
class _Metric:
    """A monitored column, and the alert text for each direction. None means that the direction raises no alert."""

    column: str
    decrease_message: str
    increase_message: str | None


_CONFIDENCE = _Metric("confidence", "detection confidence is lower", None)
_PLANE_SCORE = _Metric("plane_score", "plane scores are lower", None)
_PIXEL_METRICS = (
    _Metric("brightness", "images are darker", "images are brighter"),
    _Metric("grain", "images are smoother", "images are noisier"),
)
_METRIC_COLUMNS = tuple(metric.column for metric in (_CONFIDENCE, _PLANE_SCORE, *_PIXEL_METRICS))
_SELECTION_COLUMNS = ("best_of_plane", "plane", "reason_codes", "model", "screened_at")
DRIFT_COLUMNS = ("source", "scanner", "date", "study", *_SELECTION_COLUMNS, *_METRIC_COLUMNS)
"""The `images` columns that `detect_drift` needs."""

_RECENT_DATE_COUNT = 2
_MIN_BASELINE_DATE_COUNT = 5
_MAX_BASELINE_DATE_COUNT = 60
_MIN_BASELINE_STUDY_COUNT = 40
_MIN_RECENT_STUDY_COUNT = 5
# A shift must be both significant, in standard errors, and large, in standard deviations between studies.
_MIN_Z_SCORE = 4.0
"""For a scanner with one series. See `_get_z_threshold`."""
_MIN_EFFECT_SIZE = 0.5
# Converts a median absolute deviation to the standard deviation of a normal distribution.
_MAD_TO_STD = 1.48
_MAX_IDLE_TIME = datetime.timedelta(days=7)


@dataclass(frozen=True)
class DriftAlert:
    """A scanner whose recent images of one plane differ from their baseline.

    Attributes:
        scanner_id: The value of the `scanner` column.
        date: The scanner's latest acquisition date of that plane.
        changes: A description of each metric that shifted.
        plane: None for results without planes.
    """

    scanner_id: str
    date: datetime.date
    changes: tuple[str, ...]
    plane: str | None = None


@dataclass(frozen=True)
class _Series:
    """The studies of one scanner that show one plane. `recency_indices` has an element for each row of `studies`."""

    scanner_id: str
    plane: str | None
    studies: pa.Table
    latest_date: datetime.date
    recency_indices: NDArray[np.intp]

    @property
    def baseline_mask(self) -> BoolArray:
        baseline_end = _RECENT_DATE_COUNT + _MAX_BASELINE_DATE_COUNT
        return (self.recency_indices >= _RECENT_DATE_COUNT) & (self.recency_indices < baseline_end)

    @property
    def has_baseline(self) -> bool:
        date_count = int(self.recency_indices.max()) + 1 - _RECENT_DATE_COUNT
        return date_count >= _MIN_BASELINE_DATE_COUNT and int(self.baseline_mask.sum()) >= _MIN_BASELINE_STUDY_COUNT


def detect_drift(images: pa.Table) -> list[DriftAlert]:
    """Test each plane of every active scanner for drift.

    Args:
        images: Has `DRIFT_COLUMNS`.

    Returns:
        At most one alert per scanner and plane, sorted by scanner id.
    """
    frames = _select_frames(images)
    # `other` and `brain-other` are mixtures, whose metrics follow the day's cases rather than the scanner.
    all_series = [series for plane in (None, *STANDARD_PLANES) for series in _build_series(frames, plane)]
    if not all_series:
        return []
    # A scanner whose clock is ahead must not make the others look idle.
    reference_date = min(max(series.latest_date for series in all_series), datetime.date.today())
    min_date = reference_date - _MAX_IDLE_TIME
    tested_series = [series for series in all_series if series.latest_date >= min_date and series.has_baseline]
    series_counts = Counter(series.scanner_id for series in tested_series)

    alerts = []
    for series in sorted(tested_series, key=lambda series: series.scanner_id):
        changes = _describe_changes(series, _get_z_threshold(series_counts[series.scanner_id]))
        if changes:
            alerts.append(DriftAlert(series.scanner_id, series.latest_date, tuple(changes), series.plane))
    return alerts


def _select_frames(images: pa.Table) -> pa.Table:
    """Return each file's best frame of each plane, unless a model of another plane graded it."""
    frames = images.filter(IS_BEST_OF_PLANE)
    reason_codes = frames["reason_codes"].combine_chunks()
    is_other_plane = pc.equal(pc.list_flatten(reason_codes), ReasonCode.OTHER_PLANE.value)
    keep_mask = np.ones(len(frames), bool)
    keep_mask[pc.list_parent_indices(reason_codes).filter(is_other_plane).to_numpy()] = False
    return frames.filter(keep_mask)


def _build_series(frames: pa.Table, plane: str | None) -> Iterator[_Series]:
    """Yield the series of each scanner that has `plane`."""
    frames = frames.filter(pc.field("plane").is_null() if plane is None else pc.field("plane") == plane)
    if not len(frames):
        return
    # Scores are not comparable between models, even on the same images.
    frames = frames.filter(pc.field("model") == get_latest_value(frames, "model"))
    studies = _drop_stray_future_studies(_average_by_study(frames))
    for scanner_id in studies["scanner"].unique().to_pylist():
        scanner_studies = studies.filter(pc.field("scanner") == scanner_id)
        day_numbers = scanner_studies["date"].cast(pa.int32()).to_numpy()
        _, recency_indices = np.unique(-day_numbers, return_inverse=True)
        yield _Series(scanner_id, plane, scanner_studies, pc.max(scanner_studies["date"]).as_py(), recency_indices)


def _average_by_study(images: pa.Table) -> pa.Table:
    """The images of one patient are correlated, so each study is one sample."""
    images = images.append_column("study_key", get_study_keys(images))
    aggregations = [(column, "mean") for column in _METRIC_COLUMNS]
    return images.group_by(["scanner", "date", "study_key"]).aggregate(aggregations)


def _drop_stray_future_studies(studies: pa.Table) -> pa.Table:
    """Studies that are dated in the future would remain a scanner's most recent ones, and hide every later change.

    They are kept if there are enough for a baseline, since the scanner's clock is then consistently ahead.
    """
    is_future = pc.field("date") > get_latest_current_date()
    counts = studies.filter(is_future).group_by("scanner").aggregate([("date", "count"), ("date", "count_distinct")])
    has_enough_studies = pc.field("date_count") >= _MIN_BASELINE_STUDY_COUNT
    has_enough_dates = pc.field("date_count_distinct") >= _MIN_BASELINE_DATE_COUNT
    scanners_with_offset = counts.filter(has_enough_studies & has_enough_dates)["scanner"].combine_chunks()
    return studies.filter(~is_future | pc.field("scanner").isin(scanners_with_offset))


def _get_z_threshold(series_count: int) -> float:
    """Apply the Bonferroni correction, so that a scanner's false alerts do not multiply with its planes."""
    return float(-ndtri(ndtr(-_MIN_Z_SCORE) / series_count))


def _describe_changes(series: _Series, z_threshold: float) -> list[str]:
    is_graded = series.studies[f"{_CONFIDENCE.column}_mean"].null_count == 0
    changes = []
    for metric in (_CONFIDENCE if is_graded else _PLANE_SCORE, *_PIXEL_METRICS):
        values = series.studies[f"{metric.column}_mean"].to_numpy()
        shift = _estimate_significant_shift(values, series.recency_indices, series.baseline_mask, z_threshold)
        if shift < -_MIN_EFFECT_SIZE:
            changes.append(metric.decrease_message)
        elif shift > _MIN_EFFECT_SIZE and metric.increase_message:
            changes.append(metric.increase_message)
    return changes


def _compute_normal_scores(values: FloatArray, baseline_values: FloatArray) -> FloatArray:
    """Map each value's mid-rank in the baseline to a standard normal quantile, which bounds the effect of outliers."""
    sorted_baseline = np.sort(baseline_values)
    left_ranks = np.searchsorted(sorted_baseline, values)
    right_ranks = np.searchsorted(sorted_baseline, values, side="right")
    mid_ranks = (left_ranks + right_ranks + 1) / 2
    return np.asarray(ndtri(mid_ranks / (len(sorted_baseline) + 1)))


def _estimate_significant_shift(
    values: FloatArray, recency_indices: NDArray[np.intp], baseline_mask: BoolArray, z_threshold: float
) -> float:
    """Return the mean shift of the recent studies in baseline standard deviations, or 0 if it is not significant.

    The arrays have one element per study.
    """
    scores = _compute_normal_scores(values, values[baseline_mask])
    baseline_indices = recency_indices[baseline_mask]
    daily_counts = np.bincount(baseline_indices)[_RECENT_DATE_COUNT:]
    daily_means = np.bincount(baseline_indices, scores[baseline_mask])[_RECENT_DATE_COUNT:] / daily_counts

    # Daily means vary by more than their sampling error, because the operator and the case mix change.
    baseline_center = np.median(daily_means)
    daily_std = _MAD_TO_STD * np.median(np.abs(daily_means - baseline_center))
    between_day_variance = max(0, daily_std**2 - np.mean(1 / daily_counts))
    # The center is a median, whose variance is at most about twice that of a mean.
    center_variance = 2 * (1 / len(baseline_indices) + between_day_variance / len(daily_means))

    for date_count in range(1, _RECENT_DATE_COUNT + 1):
        recent_scores = scores[recency_indices < date_count]
        standard_error = np.sqrt(1 / len(recent_scores) + between_day_variance / date_count + center_variance)
        shift = float(recent_scores.mean() - baseline_center)
        if len(recent_scores) >= _MIN_RECENT_STUDY_COUNT and abs(shift) > z_threshold * standard_error:
            return shift
    return 0
