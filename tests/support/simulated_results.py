"""Simulated results of three scanners over many days, without input files."""

import hashlib
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np

from pipeline.core.detections import Detections
from pipeline.core.records import DicomTags, FileResult, FrameInfo, FrameResult, PlaneAssessment
from pipeline.results.serialization import build_tables
from pipeline.results.store import ResultStore
from tests.support.exams import ANOMALY_PLANES, GROWTH_PLANES, ROUTED_CONFIG, make_exam, make_frame
from tests.support.screening import FAKE_CONFIG, LV_NOT_SEEN

_FIRST_DAY = datetime(2026, 1, 1, tzinfo=UTC)
_INPUT_ID = "input"
_SCANNER_COUNT = 3
_BOXES_PER_FRAME = 12
_PLANES_BY_EXAM_TYPE = {"anomaly": ANOMALY_PLANES, "growth": GROWTH_PLANES, "first trimester": ("mid-sagittal",)}
_OMISSION_RATES_BY_OPERATOR = {
    "Sonographer A": 0.01,
    "Sonographer B": 0.03,
    "Sonographer C": 0.02,
    "Sonographer D": 0.1,
}


def write_simulated_results(output_directory, frame_count, day_count):
    """Store `frame_count` frames, spread evenly over `day_count` days. Scanner ROOM2 degrades on the last day."""
    rng = np.random.default_rng(0)
    with ResultStore(output_directory).open_writer() as writer:
        writer.write_run_metadata(FAKE_CONFIG, _INPUT_ID, str(output_directory / "missing"))
        for day_index in range(day_count):
            screened_at = _FIRST_DAY + timedelta(days=day_index)
            is_last_day = day_index == day_count - 1
            file_results = [
                _simulate_file(rng, file_index, screened_at, is_last_day)
                for file_index in range(frame_count // day_count)
            ]
            writer.append_part(*build_tables(file_results, FAKE_CONFIG, _INPUT_ID, writer.salt, screened_at))
        writer.compact()


def write_simulated_exams(output_directory, exam_count, day_count, first_day=_FIRST_DAY):
    """Store `exam_count` routed exams, spread evenly over `day_count` days. ROOM2's last femurs are darker."""
    rng = np.random.default_rng(0)
    for day_index in range(day_count):
        screened_at = first_day + timedelta(days=day_index)
        exam_indices = range(day_index * exam_count // day_count, (day_index + 1) * exam_count // day_count)
        is_last_day = day_index == day_count - 1
        images = [image for index in exam_indices for image in _simulate_exam(rng, index, screened_at, is_last_day)]
        append_results(output_directory, images, screened_at)


def append_results(output_directory, file_results, screened_at, config=ROUTED_CONFIG):
    """Store `file_results` as if a run had screened them at `screened_at`, from an input that no longer exists."""
    file_results = [
        replace(result, digest=hashlib.sha256(result.source.encode()).hexdigest()) for result in file_results
    ]
    with ResultStore(output_directory).open_writer() as writer:
        writer.write_run_metadata(config, _INPUT_ID, str(output_directory / "missing"))
        writer.append_part(*build_tables(file_results, config, _INPUT_ID, writer.salt, screened_at))
        writer.compact()


def _simulate_exam(rng, exam_index, screened_at, is_last_day):
    scanner_index = exam_index % _SCANNER_COUNT
    is_degraded = is_last_day and scanner_index == _SCANNER_COUNT - 1
    exam_type = str(rng.choice(list(_PLANES_BY_EXAM_TYPE)))
    operator = str(rng.choice(list(_OMISSION_RATES_BY_OPERATOR)))
    planes = [
        plane for plane in _PLANES_BY_EXAM_TYPE[exam_type] if rng.random() > _OMISSION_RATES_BY_OPERATOR[operator]
    ]
    frames = []
    for plane in [*planes, "other"]:
        quality = rng.beta(5, 2)
        verdict = "standard" if quality > 0.5 else "non-standard"
        result = make_frame(plane, verdict if plane in ROUTED_CONFIG.graders else None, quality=quality)
        brightness = rng.normal(30 if is_degraded and plane == "femur" else 60, 5)
        frames.append(replace(result, frame=replace(result.frame, brightness=brightness)))
    tags = {"accession": f"SIM{exam_index:06}", "operator": operator, "station": f"ROOM{scanner_index}"}
    return make_exam(
        f"2.25.{exam_index}", frames, description=exam_type, date=screened_at.date(), make="Synthetic", **tags
    )


def _simulate_file(rng, file_index, screened_at, is_last_day):
    scanner_index = file_index % _SCANNER_COUNT
    is_degraded = is_last_day and scanner_index == _SCANNER_COUNT - 1
    frame_result = _simulate_frame(rng, quality=rng.beta(2, 5) if is_degraded else rng.beta(5, 2))
    return FileResult(
        source=f"{screened_at:%Y/%m/%d}/IM{file_index:06}",
        status="ok",
        digest=rng.bytes(16).hex(),
        date=screened_at.date(),
        tags=DicomTags(make="Synthetic", station=f"ROOM{scanner_index}"),
        frame_count=1,
        frames=(frame_result,),
    )


def _simulate_frame(rng, quality):
    if quality > 0.5:
        assessment = PlaneAssessment("standard", quality, (), (), confidence=quality, agreement=1)
    else:
        assessment = PlaneAssessment("non-standard", quality, (LV_NOT_SEEN,), ("LV",), confidence=quality, agreement=1)
    corners_xy = rng.uniform(0, 400, (_BOXES_PER_FRAME, 2))
    boxes_xyxy = np.hstack([corners_xy, corners_xy + 60])
    detections = Detections.from_arrays(boxes_xyxy, rng.random(_BOXES_PER_FRAME), np.arange(_BOXES_PER_FRAME) % 2)
    frame = FrameInfo(
        index=0,
        size_hw=(480, 640),
        panes=((0, 0, 640, 480),),
        brightness=rng.normal(60, 5),
        noise_level=rng.normal(0.1, 0.01),
    )
    return FrameResult(frame, detections, assessment, ("0.85", "1.00 crop flip"), heatmap_boxes=detections)
