"""The screening flow on actors, on a real embedded Ray. Modules that import Ray are imported once it has started."""

import os
import shutil
import signal
import time
from collections import Counter
from unittest import mock

import numpy as np
import psutil
import pytest

from actors.runtime.cluster import connect_to_ray
from pipeline.core.errors import DeviceError, ErrorCode
from pipeline.core.settings import ScreenSettings
from pipeline.data.synthetic.datasets import SOURCE_SCANNER, generate_plane_image, generate_sample
from pipeline.fleet.config import ResourceLimits
from pipeline.results.run import open_run
from pipeline.results.schema import RunConfig
from pipeline.screening.local import LocalReaderPool, LocalScreener
from pipeline.screening.model_set import ModelSet
from tests.support import damage, scans
from tests.support.results import assert_same_detections, read_rows
from tests.support.screening import load_demo_models, screen_locally

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("ray_connection")]


@pytest.fixture(scope="module")
def ray_connection():
    with connect_to_ray():
        yield


def start_pool(model, detector_count):
    from actors.screening.pool import start_detector_pool
    from actors.screening.supervisor import PoolConfig

    config = PoolConfig(resources=ResourceLimits(actors=detector_count))
    return start_detector_pool(ModelSet.from_model(model), config)


def iter_results(pool, input_directory, output_directory, **settings):
    from actors.screening.runner import screen_with_pool

    config = RunConfig.from_models(pool.models, ScreenSettings(**settings))
    with open_run(input_directory, output_directory, config) as run:
        yield from screen_with_pool(run, pool)


def write_files(directory, files):
    directory.mkdir()
    for name, content in files.items():
        (directory / name).write_bytes(content)
    return directory


def read_files(directory):
    return {path.name: path.read_bytes() for path in sorted(directory.iterdir())}


class TestSharedPool:
    @pytest.fixture(scope="class")
    @classmethod
    def pool(cls, ray_connection, phantom):
        with start_pool(phantom, 3) as pool:
            yield pool

    @pytest.mark.parametrize("views", ["paper", "fast"])
    @pytest.mark.parametrize("batch_size", [1, 3])
    def test_pool_matches_the_local_screener(self, pool, views, batch_size, synthetic_dataset, tmp_path, monkeypatch):
        monkeypatch.setattr(type(pool), "batch_size", batch_size)
        monkeypatch.setattr(type(pool), "max_batches_in_flight", 3 // batch_size)
        files = dict(list(read_files(synthetic_dataset / "images").items())[:3])
        input_directory = write_files(tmp_path / "in", files)
        assert len(list(iter_results(pool, input_directory, tmp_path / "pool", views=views))) == 3
        screen_locally(input_directory, tmp_path / "local", views=views)
        assert_same_detections(tmp_path / "pool", tmp_path / "local")

    def test_each_file_is_read_once_with_backpressure(self, pool, synthetic_dataset, tmp_path, monkeypatch):
        from actors.screening.reader import RemoteFrameReader

        for name in "abc":
            shutil.copytree(synthetic_dataset / "images", tmp_path / "in" / name)
        opened_files = []
        open_file = RemoteFrameReader.open_file

        def record_and_open_file(reader, file):
            opened_files.append(file)
            return open_file(reader, file)

        monkeypatch.setattr(RemoteFrameReader, "open_file", record_and_open_file)
        in_flight_counts = []
        for finished_count, _ in enumerate(iter_results(pool, tmp_path / "in", tmp_path / "out"), start=1):
            if finished_count == 1:
                time.sleep(1.5)
            in_flight_counts.append(len(opened_files) - finished_count)
        assert len(opened_files) == 24
        assert max(in_flight_counts) == pool.batch_size * pool.max_batches_in_flight == 9

    def test_lossless_encodings_give_the_same_boxes(self, pool, tmp_path):
        image, _ = generate_sample(SOURCE_SCANNER, 7, 0)
        files = scans.encode_lossless_variants(image[::2, ::2].copy())
        results = list(iter_results(pool, write_files(tmp_path / "in", files), tmp_path / "out"))
        assert len(results) == len(files)
        expected = results[0].best_frame.detections
        assert len(expected) >= 10
        for result in results:
            np.testing.assert_allclose(result.best_frame.detections.xyxy, expected.xyxy, atol=0.01)

    def test_keyframes_include_a_brief_standard_plane(self, pool, tmp_path):
        standard_image, _ = generate_sample(SOURCE_SCANNER, 7, 0)
        degraded_image = standard_image[::-1].copy()
        degraded_image[100:330, 130:430] //= 8
        standard_indices = [41, 42, 43]
        frames = np.array([standard_image if index in standard_indices else degraded_image for index in range(60)])
        files = {"cine": scans.encode_dicom(frames), "clip.mp4": scans.encode_video(frames, preset="ultrafast")}
        input_directory = write_files(tmp_path / "in", files)

        for result in iter_results(pool, input_directory, tmp_path / "out"):
            assert len(result.frames) <= 8
            assert result.best_frame.frame.index in standard_indices
            assert result.best_frame.assessment.verdict == "standard"
        assert [row["frames"] for row in read_rows(tmp_path / "out", "images") if row["best"]] == [60, 60]

        (input_directory / "clip.mp4").unlink()
        list(iter_results(pool, input_directory, tmp_path / "all", frames="all", views="single"))
        rows = read_rows(tmp_path / "all", "images")
        assert [row["frame"] for row in rows] == list(range(60))
        assert [row["frame"] for row in rows if row["verdict"] == "standard"] == standard_indices

    def test_each_damaged_file_gets_one_result(self, pool, tmp_path):
        """SONOFLEET_DAMAGED sets the number of files."""
        file_count = int(os.environ.get("SONOFLEET_DAMAGED", 120))
        files = dict(damage.generate_damaged_files(file_count))
        results = list(iter_results(pool, write_files(tmp_path / "in", files), tmp_path / "out", views="single"))
        assert sorted(result.source for result in results) == sorted(files)
        rows = read_rows(tmp_path / "out", "images")
        assert len({row["source"] for row in rows}) == file_count
        assert "SECRET" not in str(rows)
        reason_counts = Counter(result.reason for result in results)
        for reason, count in reason_counts.most_common():
            print(f"{count:6} {reason}")
        expected_reasons = {None, "the image is truncated or damaged", "the DICOM file is truncated or damaged"}
        assert expected_reasons <= set(reason_counts)
        assert not {ErrorCode.INTERNAL, ErrorCode.DECODE_TIMEOUT} & {result.error_code for result in results}


class TestFaults:
    """One detector, which crashes on an image of 73x73 pixels and hangs on one of 201x201."""

    @pytest.fixture(scope="class")
    @classmethod
    def pool(cls, ray_connection, phantom):
        from actors.screening import supervisor

        class FaultyDetectorActor(supervisor.DetectorActor):
            def detect(self, plane, view_set, shards, *images):
                shapes = {image.shape for image in images}
                if (73, 73) in shapes:
                    os.kill(os.getpid(), signal.SIGKILL)
                if (201, 201) in shapes:
                    time.sleep(600)
                return super().detect(plane, view_set, shards, *images)

        with mock.patch.object(supervisor, "DetectorActor", FaultyDetectorActor), start_pool(phantom, 1) as pool:
            yield pool

    def test_killed_detector_is_replaced_and_its_batch_retried(self, pool, synthetic_dataset, tmp_path):
        initial_replaced_count = pool.replaced_actor_count
        results = iter_results(pool, synthetic_dataset / "images", tmp_path / "out")
        next(results)
        children = psutil.Process().children(recursive=True)
        live_children = [child for child in children if child.status() != psutil.STATUS_ZOMBIE]
        detectors = [child for child in live_children if "DetectorActor" in "".join(child.cmdline())]
        max(detectors, key=psutil.Process.create_time).kill()
        list(results)
        assert (pool.replaced_actor_count, pool.detector_count) == (initial_replaced_count + 1, 1)
        screen_locally(synthetic_dataset / "images", tmp_path / "local")
        assert_same_detections(tmp_path / "out", tmp_path / "local")

    def test_file_that_crashes_or_hangs_an_actor_fails_alone(self, pool, synthetic_dataset, tmp_path, monkeypatch):
        from actors.screening import reader

        class CrashingReader(reader.ReaderActor):
            def open_file(self, file):
                if file.name.startswith("crash"):
                    os.kill(os.getpid(), signal.SIGKILL)
                if file.name == "hang.dcm":
                    time.sleep(600)
                return super().open_file(file)

            def read_tags(self, file):
                if file.name == "crash-header.dcm":
                    os.kill(os.getpid(), signal.SIGKILL)
                return super().read_tags(file)

        monkeypatch.setattr(reader, "ReaderActor", CrashingReader)
        monkeypatch.setattr(reader, "_DECODE_TIMEOUT_S", 6)
        trigger_image = generate_sample(SOURCE_SCANNER, 7, 0)[0][200:273, 250:323].copy()
        files = read_files(synthetic_dataset / "images") | {"scan-0003a.png": scans.encode_image(trigger_image)}
        for index, name in enumerate(("crash.dcm", "crash-header.dcm", "hang.dcm")):
            files[name] = scans.encode_dicom(trigger_image[None], StudyInstanceUID=f"1.2.{index}")
        results = list(iter_results(pool, write_files(tmp_path / "in", files), tmp_path / "out"))
        assert len(results) == 12
        assert {result.source: (result.reason, result.tags.study) for result in results if result.status != "ok"} == {
            "crash.dcm": ("the decoder crashes on this file", "1.2.0"),
            "crash-header.dcm": ("the decoder crashes on this file", None),
            "hang.dcm": ("decoding timed out after 6 s", "1.2.2"),
            "scan-0003a.png": ("the detector crashes on this file", None),
        }
        unassessed_counts = {exam["study"]: exam["unassessed_count"] for exam in read_rows(tmp_path / "out", "exams")}
        assert unassessed_counts == {"1.2.0": 1, "1.2.2": 1}

    def test_file_that_hangs_the_detector_times_out_alone(self, pool, tmp_path, monkeypatch):
        from actors.screening import pool as pool_module

        monkeypatch.setattr(pool_module, "_STALL_TIMEOUT_S", 5)
        monkeypatch.setattr(pool_module, "_ISOLATED_ATTEMPTS", 1)
        image, _ = generate_sample(SOURCE_SCANNER, 7, 0)
        files = {"hang.png": scans.encode_image(image[150:351, 200:401].copy()), "ok.png": scans.encode_image(image)}
        results = list(iter_results(pool, write_files(tmp_path / "in", files), tmp_path / "out", views="single"))
        error_codes = {result.source: result.error_code for result in results}
        assert error_codes == {"hang.png": ErrorCode.DETECTOR_TIMEOUT, "ok.png": None}


def test_routed_pool_matches_the_local_screener_and_survives_a_crashing_classifier(tmp_path, monkeypatch):
    from actors.screening import pool as pool_module
    from actors.screening import supervisor

    class CrashingClassifier(supervisor.DetectorActor):
        def classify(self, frames, *images):
            if any(image.shape == (201, 201) for image in images):
                os.kill(os.getpid(), signal.SIGKILL)
            return super().classify(frames, *images)

    monkeypatch.setattr(supervisor, "DetectorActor", CrashingClassifier)
    monkeypatch.setattr(pool_module, "_ISOLATED_ATTEMPTS", 1)
    images = {plane: generate_plane_image(plane, SOURCE_SCANNER, 7, 0) for plane in ("femur", "four-chamber")}
    files = {f"{plane}.png": scans.encode_image(image) for plane, image in images.items()}
    files["clip"] = scans.encode_dicom(np.stack([images["femur"]] * 9 + [images["four-chamber"]]))
    input_directory = write_files(tmp_path / "in", files)
    models = load_demo_models()
    with open_run(input_directory, tmp_path / "local", RunConfig.from_models(models, ScreenSettings())) as run:
        list(run.screen(LocalReaderPool(run.source), LocalScreener(models)))

    crash_files = {"crash.png": scans.encode_image(images["femur"][150:351, 200:401].copy())}
    with pool_module.start_detector_pool(models, supervisor.PoolConfig()) as pool:
        [crash_result] = iter_results(pool, write_files(tmp_path / "crash", crash_files), tmp_path / "crash-out")
        list(iter_results(pool, input_directory, tmp_path / "pool"))

    assert crash_result.error_code == ErrorCode.DETECTOR_CRASHED
    assert_same_detections(tmp_path / "pool", tmp_path / "local")
    planes = sorted((row["source"], row["frame"], row["plane"]) for row in read_rows(tmp_path / "pool", "images"))
    assert planes == [
        ("clip", 0, "femur"),
        ("clip", 9, "four-chamber"),
        ("femur.png", 0, "femur"),
        ("four-chamber.png", 0, "four-chamber"),
    ]


def test_broken_detector_stops_the_run_and_fails_no_file(synthetic_dataset, phantom, tmp_path, monkeypatch):
    from actors.screening import supervisor

    class BrokenDetector(supervisor.DetectorActor):
        def ensure_ready(self):
            device = super().ensure_ready()
            self._networks.predictors[None].detector.encode = None
            return device

    monkeypatch.setattr(supervisor, "DetectorActor", BrokenDetector)
    with start_pool(phantom, 1) as pool, pytest.raises(DeviceError, match=r"cannot run on \w+: TypeError"):
        list(iter_results(pool, synthetic_dataset / "images", tmp_path / "out"))
    assert read_rows(tmp_path / "out", "images") == []
    [log_path] = (tmp_path / "out" / "logs").iterdir()
    assert "'NoneType' object is not callable" in log_path.read_text()
