"""Store constructed results of routed runs, without a network.

images = make_exam("1.2.1", ["trans-thalamic", "abdomen"], description="growth")
run = store_images(tmp_path / "in", tmp_path / "out", images)
run.exams.to_pylist()
"""

import datetime
import hashlib
import io
from dataclasses import replace

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from pipeline.core.detections import Detections
from pipeline.core.records import (
    DicomTags,
    FileResult,
    FrameInfo,
    FrameResult,
    PlaneAssessment,
    PlaneRecognition,
    Reason,
    ReasonCode,
)
from pipeline.core.settings import ScreenSettings
from pipeline.data.reader import compute_file_digest
from pipeline.results.run import open_run
from pipeline.results.schema import RunConfig
from pipeline.screening.exam_protocol import AuditSettings, load_exam_protocol
from pipeline.screening.protocol import PlaneProtocol

FRAME_HW = (120, 160)
EXAM_DATE = datetime.date(2026, 3, 2)
GROWTH_PLANES = ("trans-thalamic", "abdomen", "femur")
ANOMALY_PLANES = ("trans-ventricular", "trans-cerebellar", "four-chamber", "abdomen", "femur")
CLASSES_BY_PLANE = {"mid-sagittal": ("NT", "NB"), "trans-ventricular": ("LV", "CSP"), "four-chamber": ("LV", "RV")}

_QUALITIES_BY_VERDICT = {"standard": 0.9, "review": 0.6, "non-standard": 0.25}
_REASONS_BY_VERDICT = {
    "review": (ReasonCode.STRUCTURE_UNCLEAR, "not clear"),
    "non-standard": (ReasonCode.STRUCTURE_MISSING, "not seen"),
}


def make_routed_config(graded_planes=("mid-sagittal", "trans-ventricular")):
    """Return the config of a routed run, whose models detect `CLASSES_BY_PLANE`."""
    root_config = RunConfig(
        package_version="1",
        model_id="classifier",
        classes=(),
        max_per_class=(),
        settings=ScreenSettings(),
        protocol=None,
        classifier_id="classifier",
        is_routed=True,
    )
    graders = {}
    for plane in sorted(graded_planes):
        classes = CLASSES_BY_PLANE[plane]
        fields = {
            "model_id": f"{plane}-model",
            "classes": classes,
            "max_per_class": (1,) * len(classes),
            "protocol": PlaneProtocol(title=plane, structures=dict.fromkeys(classes)),
            "plane": plane,
        }
        graders[plane] = root_config.model_copy(update=fields)
    return root_config.model_copy(update={"graders": graders})


ROUTED_CONFIG = make_routed_config()
SINGLE_MODEL_CONFIG = ROUTED_CONFIG.graders["trans-ventricular"].model_copy(update={"is_routed": False})
"""The config of a `--model` run. Each of its frames needs a verdict."""


def make_frame(plane, verdict=None, *, quality=None, score=0.9, index=0, second_plane=None):
    """Return the result of a frame that shows `plane`, and in a second pane `second_plane`.

    A plane that `ROUTED_CONFIG` grades is `standard` unless `verdict` is given. A graded frame has one box.
    """
    height, width = FRAME_HW
    recognitions = tuple(PlaneRecognition(name, score) for name in (plane, second_plane) if name)
    pane_width = width // len(recognitions)
    panes = tuple((x0, 0, x0 + pane_width, height) for x0 in range(0, width, pane_width))
    frame = FrameInfo(index, FRAME_HW, panes, brightness=80, noise_level=0.1)
    result = FrameResult(frame, Detections.empty(), None, recognition=recognitions[0], pane_recognitions=recognitions)
    if verdict is None and plane not in ROUTED_CONFIG.graders:
        return result
    assessment = _make_assessment(CLASSES_BY_PLANE.get(plane, ("LV", "CSP"))[1], verdict or "standard", quality)
    return replace(result, assessment=assessment, detections=Detections.from_arrays([(10, 20, 60, 70)], [0.9], [0]))


def _make_assessment(structure, verdict, quality):
    reasons = ()
    if verdict in _REASONS_BY_VERDICT:
        code, text = _REASONS_BY_VERDICT[verdict]
        reasons = (Reason(code, f"{structure} {text}"),)
    quality = _QUALITIES_BY_VERDICT[verdict] if quality is None else quality
    missing_structures = (structure,) if verdict == "non-standard" else ()
    return PlaneAssessment(verdict, quality, reasons, missing_structures, quality, None)


def make_image(source, study, *frames, description=None, date=EXAM_DATE, **tags):
    """Return the result of a DICOM file. Each of `frames` is a `FrameResult` or a plane, and `tags` are `DicomTags`."""
    frame_results = tuple(make_frame(frame) if isinstance(frame, str) else frame for frame in frames)
    default_tags = {
        "instance": f"2.25.{int(hashlib.sha256(source.encode()).hexdigest()[:16], 16)}",
        "series": study and f"{study}.1",
        "make": "Maker",
        "station": "US1",
        "descriptions": (("StudyDescription", description),) if description else (),
    }
    dicom_tags = DicomTags(study=study, date=date, **default_tags | tags)
    frame_count = max(result.frame.index for result in frame_results) + 1
    return FileResult(source, "ok", date=date, tags=dicom_tags, frame_count=frame_count, frames=frame_results)


def make_exam(study, frames, **tags):
    """Return one file of `study` for each of `frames`. See `make_image`."""
    return [make_image(f"{study}/{index}.png", study, frame, **tags) for index, frame in enumerate(frames)]


def make_failure(image):
    """Return the result that `image` would have if its pixels could not be decoded."""
    return replace(image, status="failed", reason="the DICOM file is truncated or damaged", frames=(), frame_count=0)


def write_input_files(input_directory, images):
    """Write a gray PNG for each image, whose content depends on its SOP instance. An existing file is left as it is."""
    input_directory.mkdir(parents=True, exist_ok=True)
    for image in images:
        metadata = PngInfo()
        metadata.add_text("instance", image.tags.instance or image.source)
        buffer = io.BytesIO()
        Image.new("L", FRAME_HW[::-1], 80).save(buffer, "png", pnginfo=metadata)
        path = input_directory / image.source
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists() or path.read_bytes() != buffer.getvalue():
            path.write_bytes(buffer.getvalue())


def record_images(run, input_directory, images):
    """Record each of `images` that is pending in `run`, as if it had been screened."""
    pending_files = {file.source: file for file in run.pending_files}
    for image in images:
        if image.source in pending_files:
            digest = compute_file_digest(input_directory / image.source)
            run.record_results([replace(image, signature=pending_files[image.source].signature, digest=digest)])


def store_images(input_directory, output_directory, images, config=ROUTED_CONFIG, exam_type=None, protocol=None):
    """Add `images` to the local input, store their results in one run, and return the finalized `ScreeningRun`."""
    write_input_files(input_directory, images)
    audit = AuditSettings(protocol or load_exam_protocol(), exam_type)
    with open_run(input_directory, output_directory, config, audit) as run:
        record_images(run, input_directory, images)
    return run
