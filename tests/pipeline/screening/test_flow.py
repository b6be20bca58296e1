import numpy as np
import pytest
import torch

from pipeline.core.errors import DeviceError, ErrorCode
from pipeline.core.settings import ScreenSettings
from pipeline.data import reader
from pipeline.data.sources import create_input_source
from pipeline.screening.flow import screen_files
from pipeline.screening.local import LocalReaderPool, LocalScreener
from tests.support import layouts, scans
from tests.support.screening import FakeScreener, screen_with_fake_detector
from tests.support.speckle import generate_speckle


def write_images(directory, widths):
    directory.mkdir(exist_ok=True)
    for width in widths:
        (directory / f"{width}.png").write_bytes(scans.encode_image(generate_speckle((64, width))))


def screen_directory(directory, screener):
    listing = create_input_source(directory).list_files()
    batches = screen_files(listing.files, LocalReaderPool(listing.source), screener, ScreenSettings("single"))
    results = [result for batch in batches for result in batch]
    assert len(results) == len(listing.files)
    return {result.source: result for result in results}


@pytest.mark.parametrize(("batch_size", "max_batches_in_flight"), [(1, 1), (3, 1), (4, 2), (16, 3), (2, 50)])
def test_every_file_gets_its_own_result_for_any_batching(batch_size, max_batches_in_flight, tmp_path):
    write_images(tmp_path, range(70, 81))
    (tmp_path / "73-clip").write_bytes(scans.encode_dicom(generate_speckle((3, 64, 100))))
    (tmp_path / "75-damaged.png").write_bytes(b"\x89PNG truncated")
    (tmp_path / "77-notes.txt").write_text("not an image")
    results = screen_directory(tmp_path, FakeScreener(batch_size, max_batches_in_flight))
    assert [results[f"{width}.png"].frames[0].detections.xyxy[0, 2] for width in range(70, 81)] == list(range(70, 81))
    assert [frame.frame.index for frame in results["73-clip"].frames] == [0, 1, 2]
    assert (results["75-damaged.png"].status, results["77-notes.txt"].status) == ("failed", "skipped")


def test_stills_reach_the_screener_as_one_batch(tmp_path):
    batch_sizes = []

    class RecordingScreener(FakeScreener):
        def grade_frames(self, frames, plane, view_set, fusion):
            batch_sizes.append(len(frames))
            return super().grade_frames(frames, plane, view_set, fusion)

    write_images(tmp_path, range(70, 80))
    screen_directory(tmp_path, RecordingScreener(batch_size=4))
    assert batch_sizes == [4, 4, 2]


def test_unexpected_reader_exception_fails_one_file_and_is_logged_with_its_traceback(tmp_path, monkeypatch):
    describe_frame = reader.describe_frame

    def describe_or_raise(index, image, *args, **kwargs):
        if image.shape[1] == 71:
            raise ZeroDivisionError("SECRET")
        return describe_frame(index, image, *args, **kwargs)

    monkeypatch.setattr(reader, "describe_frame", describe_or_raise)
    write_images(tmp_path / "in", [70, 71, 72])
    counts = screen_with_fake_detector(tmp_path / "in", tmp_path / "out")
    assert (counts.screened, counts.failed) == (2, {"decoding failed with ZeroDivisionError": 1})
    [log_path] = (tmp_path / "out" / "logs").iterdir()
    assert "71.png" in log_path.read_text()
    assert "in describe_or_raise" in log_path.read_text()


@pytest.mark.parametrize(
    ("error_type", "expected_code"),
    [(IndexError, ErrorCode.INTERNAL), (torch.OutOfMemoryError, ErrorCode.OUT_OF_MEMORY)],
)
def test_detector_exception_on_one_image_fails_that_file_only(error_type, expected_code, phantom, tmp_path):
    screener = LocalScreener.from_model(phantom)
    screener.batch_size = 3
    run_policies = screener.networks.predictors[None].run_policies

    def run_or_raise(images, policies):
        if any(image.shape[1] == 71 for image in images):
            raise error_type
        return run_policies(images, policies)

    screener.networks.predictors[None].run_policies = run_or_raise
    write_images(tmp_path, [70, 71, 72])
    error_codes = {source: result.error_code for source, result in screen_directory(tmp_path, screener).items()}
    assert error_codes == {"70.png": None, "71.png": expected_code, "72.png": None}


def test_detector_that_raises_on_any_image_stops_the_run(phantom, tmp_path):
    def raise_cuda_error(images, policies):
        raise RuntimeError("no kernel image is available")

    screener = LocalScreener.from_model(phantom)
    screener.networks.predictors[None].run_policies = raise_cuda_error
    write_images(tmp_path, [70])
    with pytest.raises(DeviceError, match="RuntimeError: no kernel image") as caught:
        screen_directory(tmp_path, screener)
    assert "kernel" not in caught.value.public_message


def render_data_page():
    rng = np.random.default_rng(0)
    return layouts.render_data_page(layouts.Annotator(rng), rng)[:240, :320]


@pytest.mark.parametrize("frame_count", [1, 3, 20])
def test_file_without_scan_is_skipped(frame_count, tmp_path):
    (tmp_path / "page").write_bytes(scans.encode_dicom(np.stack([render_data_page()] * frame_count)))
    result = screen_directory(tmp_path, FakeScreener())["page"]
    assert (result.status, result.error_code, result.frames) == ("skipped", ErrorCode.NO_SCAN, ())
    assert result.reason.startswith("no ultrasound scan")


def test_image_one_pixel_high_is_skipped_as_too_small(tmp_path):
    (tmp_path / "line.gif").write_bytes(scans.encode_image(generate_speckle((1, 1920)), "GIF"))
    result = screen_directory(tmp_path, FakeScreener())["line.gif"]
    assert (result.status, result.reason) == ("skipped", "too small to be a scan: a side is under 32 px")


@pytest.mark.parametrize(("frame_count", "scan_indices"), [(4, [1, 2]), (30, [7, 21])])
def test_only_frames_without_scan_are_left_out_of_clip(frame_count, scan_indices, tmp_path):
    frames = np.stack([render_data_page()] * frame_count)
    frames[-1] = 0
    for index in scan_indices:
        frames[index] = generate_speckle(frames.shape[1:], seed=index)
    (tmp_path / "clip").write_bytes(scans.encode_dicom(frames))
    result = screen_directory(tmp_path, FakeScreener())["clip"]
    assert (result.status, result.frame_count) == ("ok", frame_count)
    assert [frame_result.frame.index for frame_result in result.frames] == scan_indices
