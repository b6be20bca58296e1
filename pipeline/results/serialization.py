"""Conversion of `FileResult`s to Arrow tables."""

import hmac
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa

from pipeline.core.detections import Detections
from pipeline.core.records import DicomTags, FileResult, FrameInfo, FrameResult, PlaneAssessment
from pipeline.results.schema import (
    DETECTIONS_SCHEMA,
    IMAGES_SCHEMA,
    UNTAGGED_SCANNER_ID,
    ImageRow,
    ResultTables,
    RunConfig,
    compute_file_id,
    encode_reasons,
    format_frame_id,
)

_SCANNER_ID_LENGTH = 8


def build_tables(
    file_results: Sequence[FileResult],
    config: RunConfig,
    input_id: str,
    salt: bytes,
    screened_at: datetime | None = None,
    *,
    identities: Mapping[str, tuple[str, str]] | None = None,
) -> ResultTables:
    """Convert screened files to rows.

    Args:
        file_results: Each has the status `ok`.
        config: The config that produced them.
        input_id: The id of the input directory.
        salt: The store's key for scanner ids.
        screened_at: Defaults to the current time.
        identities: The file id and path of each source. By default, those of files that are new to the store.
    """
    screened_at = screened_at or datetime.now(UTC)
    run_columns = {
        row_config.plane: build_run_columns(row_config, input_id, screened_at) for row_config in config.list_configs()
    }
    image_rows = []
    for result in file_results:
        source = result.source
        file_id, path = identities[source] if identities else (compute_file_id(source, result.digest), source)
        file_columns = _build_file_columns(result) | _build_tag_columns(result, salt)
        best_frame = result.best_frame
        best_frames_by_plane = result.best_frames_by_plane
        for frame in result.frames:
            identity_columns = ImageRow(frame_id=format_frame_id(file_id, frame.frame.index), path=path)
            rank_columns = ImageRow(best=frame is best_frame, best_of_plane=frame is best_frames_by_plane[frame.plane])
            frame_columns = run_columns[config.get_frame_config(frame.plane).plane] | _build_frame_columns(frame)
            image_rows.append(file_columns | identity_columns | rank_columns | frame_columns)
    images = pa.Table.from_pylist(image_rows, IMAGES_SCHEMA)
    return ResultTables(images, _build_detections_table(file_results, config))


def build_error_row(result: FileResult, run_columns: ImageRow) -> ImageRow:
    """Return the row of a file that is skipped, or that fails for the first time."""
    tags = result.tags
    error_columns = ImageRow(
        frame=0,
        path=result.source,
        reason=result.reason,
        error_code=result.error_code,
        failure_days=1 if result.status == "failed" else None,
        date=result.date,
        study=tags.study,
        instance=tags.instance,
        accession=tags.accession,
        operator=tags.operator,
        descriptions=tags.descriptions or None,
    )
    return run_columns | _build_file_columns(result) | error_columns


def build_run_columns(config: RunConfig, input_id: str, screened_at: datetime) -> ImageRow:
    """Return the columns that all rows of a run share."""
    return ImageRow(model=config.model_id, setup=config.id, screened_at=screened_at, input=input_id)


def _build_file_columns(result: FileResult) -> ImageRow:
    return ImageRow(source=result.source, status=result.status, stamp=result.signature, digest=result.digest)


def _build_tag_columns(result: FileResult, salt: bytes) -> ImageRow:
    tags = result.tags
    return ImageRow(
        frames=result.frame_count,
        date=result.date,
        study=tags.study,
        series=tags.series,
        instance=tags.instance,
        scanner=_compute_scanner_id(tags, salt),
        make=tags.make,
        scanner_model=tags.scanner_model,
        station=tags.station,
        accession=tags.accession,
        operator=tags.operator,
        descriptions=tags.descriptions,
    )


def _build_frame_columns(result: FrameResult) -> ImageRow:
    frame = result.frame
    height, width = frame.size_hw
    spacing_x_mm, spacing_y_mm = _get_uniform_spacing_mm(frame) or (None, None)
    columns = ImageRow(
        frame=frame.index,
        brightness=frame.brightness,
        grain=frame.noise_level,
        width=width,
        height=height,
        panes=frame.panes,
        views=result.view_descriptions,
        heat=_flatten_heatmap_boxes(result.heatmap_boxes),
        spacing_x_mm=spacing_x_mm,
        spacing_y_mm=spacing_y_mm,
    )
    if result.recognition is not None:
        columns |= ImageRow(
            plane=result.recognition.plane,
            plane_score=result.recognition.score,
            pane_planes=[recognition.plane for recognition in result.pane_recognitions],
            pane_plane_scores=[recognition.score for recognition in result.pane_recognitions],
            unconfirmed_planes=result.unconfirmed_planes,
        )
    if result.assessment is not None:
        columns |= _build_assessment_columns(result.assessment)
    return columns


def _build_assessment_columns(assessment: PlaneAssessment) -> ImageRow:
    return ImageRow(
        reason=encode_reasons(assessment.reasons),
        reason_codes=[reason.code.value for reason in assessment.reasons],
        verdict=assessment.verdict,
        quality=assessment.quality,
        missing=assessment.missing_structures,
        confidence=assessment.confidence,
        agreement=assessment.agreement,
    )


def _get_uniform_spacing_mm(frame: FrameInfo) -> tuple[float, float] | None:
    """Return the (x, y) pixel spacing if all of the frame's regions have the same one."""
    spacings = {region.spacing_xy_mm for region in frame.regions}
    return spacings.pop() if len(spacings) == 1 else None


def _flatten_heatmap_boxes(boxes: Detections) -> list[float]:
    """Return x0, y0, x1, y1, weight and label of each box. Rounded values compress better."""
    values = np.column_stack([boxes.xyxy.round(), boxes.scores.round(2), boxes.labels])
    return list(values.ravel().tolist())


def _compute_scanner_id(tags: DicomTags, salt: bytes) -> str:
    """Return an id that may leave the site. The salt prevents a dictionary attack on station names."""
    names = (tags.make, tags.scanner_model, tags.station)
    if not any(names):
        return UNTAGGED_SCANNER_ID
    return hmac.digest(salt, ascii(names).encode(), "sha256").hex()[:_SCANNER_ID_LENGTH]


def _build_detections_table(file_results: Sequence[FileResult], config: RunConfig) -> pa.Table:
    text_columns: dict[str, list[str | None]] = {
        name: [] for name in ("source", "structure", "model", "setup", "plane")
    }
    frame_indices: list[int] = []
    detections_per_frame = []
    spacings_per_frame = [np.empty((0, 2))]
    config_ids = {row_config.plane: row_config.id for row_config in config.list_configs()}
    for file_result in file_results:
        for frame_result in file_result.frames:
            frame_config = config.get_frame_config(frame_result.plane)
            box_count = len(frame_result.detections)
            text_columns["source"] += [file_result.source] * box_count
            text_columns["structure"] += [frame_config.classes[label] for label in frame_result.detections.labels]
            text_columns["model"] += [frame_config.model_id] * box_count
            text_columns["setup"] += [config_ids[frame_config.plane]] * box_count
            text_columns["plane"] += [frame_config.plane] * box_count
            frame_indices += [frame_result.frame.index] * box_count
            detections_per_frame.append(frame_result.detections)
            spacings_per_frame.append(frame_result.get_box_spacing_mm())

    detections = Detections.concatenate(detections_per_frame)
    x0, y0, x1, y1 = detections.xyxy.T
    spacing_x_mm, spacing_y_mm = np.concatenate(spacings_per_frame).T
    columns = {
        "frame": frame_indices,
        "score": _to_float32_array(detections.scores),
        "x0": _to_float32_array(x0),
        "y0": _to_float32_array(y0),
        "x1": _to_float32_array(x1),
        "y1": _to_float32_array(y1),
        "spacing_x_mm": _to_float32_array(spacing_x_mm),
        "spacing_y_mm": _to_float32_array(spacing_y_mm),
    }
    return pa.Table.from_pydict(text_columns | columns, DETECTIONS_SCHEMA)


def _to_float32_array(values: np.ndarray) -> pa.Array:
    """NaN becomes null."""
    return pa.array(values.astype(np.float32), from_pandas=True)
