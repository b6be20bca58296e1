"""Run the product's screening flow in this process, with a bundled model or a fake screener."""

import functools
from datetime import date

from pipeline.core.detections import Detections
from pipeline.core.records import FileResult, FrameInfo, FrameResult, PlaneAssessment, Reason, ReasonCode
from pipeline.core.settings import ScreenSettings
from pipeline.data.sources import InputFile, create_input_source
from pipeline.models.registry import open_classifier, open_model
from pipeline.results.run import open_run
from pipeline.results.schema import RunConfig
from pipeline.screening.exam_protocol import load_exam_protocol
from pipeline.screening.flow import screen_files
from pipeline.screening.local import LocalReaderPool, LocalScreener
from pipeline.screening.model_selection import load_routed_models
from pipeline.screening.model_set import Grader, ModelSet
from pipeline.screening.protocol import PlaneProtocol, resolve_protocol

FAKE_PROTOCOL = PlaneProtocol(title="Two chambers", structures={"LV": None, "RV": None})
FAKE_CONFIG = RunConfig(
    package_version="1",
    model_id="m",
    classes=("LV", "RV"),
    max_per_class=(1, 1),
    settings=ScreenSettings(),
    protocol=FAKE_PROTOCOL,
)
LV_NOT_SEEN = Reason(ReasonCode.STRUCTURE_MISSING, "LV not seen")
FAKE_ASSESSMENT = PlaneAssessment("non-standard", 0.25, (LV_NOT_SEEN,), ("LV",), 0.25, None)


@functools.cache
def load_demo_models():
    """Return the bundled classifier, with `phantom` as the grader of the four-chamber plane."""
    phantom = open_model("phantom")
    graders = {"four-chamber": Grader(phantom, resolve_protocol(None, phantom.manifest))}
    return ModelSet(graders, open_classifier("plane-classifier"), is_routed=True)


@functools.cache
def load_screener(model_name):
    """Load one model by name, or with None the bundled exam protocol's."""
    if model_name is None:
        return LocalScreener(load_routed_models(load_exam_protocol()))
    return LocalScreener.from_model(open_model(model_name))


def screen_locally(input_location, output_directory, model_name="phantom", **settings):
    """Do the work of `sonofleet screen` without starting Ray, and return the result store."""
    screener = load_screener(model_name)
    config = RunConfig.from_models(screener.models, ScreenSettings(**settings))
    with open_run(input_location, output_directory, config) as run:
        for _ in run.screen(LocalReaderPool(run.source), screener):
            pass
    return run.store


def screen_content(content, directory, views="fast", model_name="phantom"):
    """Write `content` to a file in `directory`, and return the `FrameResult` of its first frame."""
    (directory / "scan").write_bytes(content)
    readers = LocalReaderPool(create_input_source(directory))
    batches = screen_files([InputFile("scan")], readers, load_screener(model_name), ScreenSettings(views))
    [result] = [result for batch in batches for result in batch]
    assert result.status == "ok", result.reason
    return result.frames[0]


def make_frame_result(frame_info, assessment=FAKE_ASSESSMENT):
    """Return a result with one box, as wide as the frame, so that a test can tell which image it came from."""
    return FrameResult(frame_info, Detections.from_arrays([(0, 0, frame_info.size_hw[1], 5)], [0.5], [1]), assessment)


def make_file_result(file):
    """Return a result for an `InputFile` without decoding it."""
    frame_info = FrameInfo(0, (480, 640), ((0, 0, 640, 480),))
    return FileResult(
        file.source,
        "ok",
        signature=file.signature,
        digest=file.source,
        date=date(2026, 1, 1),
        frame_count=1,
        frames=(make_frame_result(frame_info),),
    )


class FakeScreener:
    """A `Screener` without a detector, which gives every frame the result of `make_frame_result`."""

    router = None

    def __init__(self, batch_size=1, max_batches_in_flight=1):
        self.batch_size = batch_size
        self.max_batches_in_flight = max_batches_in_flight

    def grade_frames(self, frames, plane, view_set, fusion):
        return (make_frame_result(frame.info) for frame in frames)


def screen_with_fake_detector(input_location, output_directory, config=FAKE_CONFIG, on_result=None, screener=None):
    """Run the flow with `FakeScreener`, saving after every second file, and return the `RunCounts`.

    `on_result` is called with the number of results recorded so far: first with 0, and then after each but the last.
    """
    with open_run(input_location, output_directory, config) as run:
        result_count = 0
        if on_result and run.pending_files:
            on_result(0)
        for results in run.screen(LocalReaderPool(run.source), screener or FakeScreener()):
            for _ in results:
                result_count += 1
                if result_count % 2 == 0:
                    run.save_results()
                if on_result and result_count < len(run.pending_files):
                    on_result(result_count)
    return run.counts
