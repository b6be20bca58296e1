"""Build a report's content tree: a measurement group for the exam, for each observation, and for each box."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import highdicom as hd
import numpy as np
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code
from pydicom.uid import UltrasoundImageStorage, UltrasoundMultiFrameImageStorage

from pipeline.core.detections import Detections
from pipeline.data.dicom_writing import derive_uid
from pipeline.results.exams import ExamRow
from pipeline.results.export.dicom_sr.concepts import (
    MAX_CODE_MEANING_LENGTH,
    build_finding_sites,
    build_private_code,
    build_state_code,
)
from pipeline.results.export.dicom_sr.observations import Observation
from pipeline.results.export.dicom_sr.study_files import ImageInstance
from pipeline.results.queries import AcceptedDetections, get_frame_key
from pipeline.results.schema import ImageRow, RunConfig, decode_reasons

_SCORE_DECIMAL_DIGITS = 3

type _Concept = Code | hd.sr.CodedConcept


class _FrameReference(NamedTuple):
    """The leading arguments of highdicom's source image classes. DICOM frame numbers start at 1."""

    sop_class_uid: str
    sop_instance_uid: str
    frame_numbers: list[int] | None


def build_content(
    exam: ExamRow,
    observations: Sequence[Observation],
    instances_by_source: Mapping[str, ImageInstance],
    accepted: AcceptedDetections,
) -> hd.sr.MeasurementReport:
    """Return the content tree. The SOP classes of its image references are placeholders; see `build_document`."""
    groups: list[Any] = [_build_exam_group(exam)]
    frame_numbers = itertools.count(1)
    for observation in observations:
        name = str(observation.plane) if observation.state else f"frame {next(frame_numbers)}"
        row = observation.row
        instance = instances_by_source.get(row["source"]) if row else None
        groups.append(_build_observation_group(_build_tracking_identifier(exam, row, name), observation, instance))
        if row and observation.grader and instance and instance.has_addressable_frames:
            detections = accepted.detections_by_frame.get(get_frame_key(row), Detections.empty())
            reference = _build_frame_reference(instance, row)
            for index, (box_xyxy, score) in enumerate(zip(detections.xyxy, detections.scores, strict=True)):
                identifier = _build_tracking_identifier(exam, row, f"{name} structure {index + 1}")
                structure = build_private_code(accepted.class_names[detections.labels[index]], observation.plane)
                groups.append(_build_box_group(identifier, reference, structure, box_xyxy, float(score)))

    device = hd.sr.DeviceObserverIdentifyingAttributes(derive_uid("device"), name="sonofleet")
    observer = hd.sr.ObserverContext(codes.DCM.Device, device)
    return hd.sr.MeasurementReport(
        observation_context=hd.sr.ObservationContext(observer_device_context=observer),
        procedure_reported=codes.SCT.DiagnosticUltrasonography,
        imaging_measurements=groups,
    )


def _build_exam_group(exam: ExamRow) -> hd.sr.MeasurementsAndQualitativeEvaluations:
    evaluations = [
        _build_evaluation("exam type", build_private_code(exam["exam_type"] or "unknown")),
        _build_evaluation("exam status", build_state_code(exam["status"])),
    ]
    if exam["status_reason"]:
        status_reason = exam["status_reason"].replace("_", " ")
        evaluations.append(_build_evaluation("status reason", build_private_code(status_reason)))
    evaluations += [_build_evaluation("missing plane", build_private_code(plane)) for plane in exam["missing_planes"]]
    return hd.sr.MeasurementsAndQualitativeEvaluations(
        _build_tracking_identifier(exam, None, "exam"), qualitative_evaluations=evaluations
    )


def _build_observation_group(
    identifier: hd.sr.TrackingIdentifier, observation: Observation, instance: ImageInstance | None
) -> hd.sr.MeasurementsAndQualitativeEvaluations:
    row = observation.row
    grader = observation.grader
    evaluations = _build_plane_evaluations(observation)
    measurements = []
    if row and observation.plane_score is not None:
        measurements.append(_build_score_measurement(codes.DCM.Probability, observation.plane_score))
    if row and grader:
        evaluations += _build_verdict_evaluations(row, grader)
        measurements.append(_build_score_measurement(build_private_code("quality"), row["quality"] or 0))
    elif row:
        evaluations.append(_build_evaluation("verdict", build_private_code("not graded")))
    references = [_build_frame_reference(instance, row)] if row and instance else []
    return hd.sr.MeasurementsAndQualitativeEvaluations(
        identifier,
        algorithm_id=hd.sr.AlgorithmIdentification("sonofleet detector", grader.model_id) if grader else None,
        finding_sites=build_finding_sites(observation.plane),
        source_images=[hd.sr.SourceImageForMeasurementGroup(*reference) for reference in references] or None,
        measurements=measurements,
        qualitative_evaluations=evaluations,
        text_evaluations=[
            hd.sr.TextEvaluation(codes.DCM.Comment, text) for text in _list_comments(observation, instance)
        ],
    )


def _build_plane_evaluations(observation: Observation) -> list[hd.sr.QualitativeEvaluation]:
    evaluations = []
    if observation.plane:
        evaluations.append(hd.sr.QualitativeEvaluation(codes.DCM.ImageView, build_private_code(observation.plane)))
    if observation.state:
        evaluations.append(_build_evaluation("required", codes.SCT.Yes if observation.is_required else codes.SCT.No))
        evaluations.append(_build_evaluation("plane state", build_state_code(observation.state)))
    return evaluations


def _build_verdict_evaluations(row: ImageRow, grader: RunConfig) -> list[hd.sr.QualitativeEvaluation]:
    texts = [("protocol", grader.protocol.title)] if grader.protocol else []
    texts.append(("verdict", str(row["verdict"])))
    texts += [("reason", reason) for reason in decode_reasons(row["reason"])]
    return [_build_evaluation(name, build_private_code(text)) for name, text in texts if text]


def _list_comments(observation: Observation, instance: ImageInstance | None) -> list[str]:
    """Return what the coded items cannot express."""
    row = observation.row
    if row is None:
        return []
    comments = [observation.note] if observation.note else []
    if observation.plane is None:
        comments.append("The plane was not identified. The verdict applies only to an image of the protocol's plane.")
    if instance is None:
        comments.append("The image cannot be referenced: it has no series or instance UID.")
    elif not instance.has_addressable_frames:
        comments.append(f"Frame {row['frame'] + 1}. The image's SOP class allows no reference to a frame.")
    if observation.grader:
        comments += [reason for reason in decode_reasons(row["reason"]) if len(reason) > MAX_CODE_MEANING_LENGTH]
    return comments


def _build_box_group(
    identifier: hd.sr.TrackingIdentifier,
    reference: _FrameReference,
    structure: _Concept,
    box_xyxy: np.ndarray,
    score: float,
) -> hd.sr.PlanarROIMeasurementsAndQualitativeEvaluations:
    x0, y0, x1, y1 = box_xyxy
    closed_outline_xy = np.array([[x0, y0], [x1, y0], [x1, y1], [x0, y1], [x0, y0]])
    return hd.sr.PlanarROIMeasurementsAndQualitativeEvaluations(
        identifier,
        hd.sr.ImageRegion("POLYLINE", closed_outline_xy, hd.sr.SourceImageForRegion(*reference)),
        finding_type=structure,
        measurements=[_build_score_measurement(build_private_code("score"), score)],
    )


def _build_frame_reference(instance: ImageInstance, row: ImageRow) -> _FrameReference:
    """A frame number is allowed only for a multi-frame SOP class, and only to select a part of its frames."""
    if instance.frame_count > 1 and instance.has_addressable_frames:
        return _FrameReference(UltrasoundMultiFrameImageStorage, instance.sop_instance_uid, [row["frame"] + 1])
    return _FrameReference(UltrasoundImageStorage, instance.sop_instance_uid, None)


def _build_tracking_identifier(exam: ExamRow, row: ImageRow | None, name: str) -> hd.sr.TrackingIdentifier:
    """A later version of the report may give `name` to another frame, which then has another tracking UID."""
    frame_key = (row["instance"], row["frame"]) if row else None
    return hd.sr.TrackingIdentifier(derive_uid((exam["study"], frame_key, name)), name)


def _build_score_measurement(name: _Concept, value: float) -> hd.sr.Measurement:
    return hd.sr.Measurement(name, round(value, _SCORE_DECIMAL_DIGITS), codes.UCUM.NoUnits)


def _build_evaluation(name: str, value: _Concept) -> hd.sr.QualitativeEvaluation:
    return hd.sr.QualitativeEvaluation(build_private_code(name), value)
