"""Random sequences of input changes, detector failures and crashes on the product's screening flow."""

import shutil
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from pipeline.core.errors import InputError, WorkerError
from pipeline.results.store import ResultStore
from tests.support.crashes import crash_after_operations
from tests.support.identified_scans import encode_scan, get_content_id
from tests.support.results import read_rows
from tests.support.screening import FAKE_CONFIG, FakeScreener, screen_with_fake_detector

NAMES = ("a", "b", "c", "d")
CONTENT_COUNT = 8
NAME = st.sampled_from(NAMES)
CONTENT_ID = st.integers(0, CONTENT_COUNT - 1)
# Odd contents are DICOM files. No two are the same instance, so none may ever replace another.
CONTENTS = [encode_scan(index, f"1.{index}" if index % 2 else None) for index in range(CONTENT_COUNT)]


class FailingScreener(FakeScreener):
    """Fails each frame after the first `frame_count`: either that frame alone, or the whole run."""

    def __init__(self, frame_count, stops_run):
        super().__init__()
        self._remaining_count = frame_count
        self._stops_run = stops_run

    def grade_frames(self, frames, plane, view_set, fusion):
        for result in super().grade_frames(frames, plane, view_set, fusion):
            self._remaining_count -= 1
            if self._remaining_count < 0 and self._stops_run:
                raise WorkerError("simulated detector failure")
            yield InputError("simulated detector crash") if self._remaining_count < 0 else result


class ScreeningMachine(RuleBasedStateMachine):
    """Each rule changes the input and then, usually, runs `screen`. The stored results are checked after each run."""

    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        self.input = self.root / "in"
        self.output = self.root / "out"
        self.config = FAKE_CONFIG
        self.contents_by_frame_id = {}
        # A content may have as many results as it has ever had copies at once, and no more.
        self.max_copy_counts = Counter()

    @initialize()
    def screen_first_files(self):
        self.input.mkdir()
        for name, content in zip(NAMES[:3], CONTENTS, strict=False):
            (self.input / name).write_bytes(content)
        self.run_to_completion()

    def teardown(self):
        shutil.rmtree(self.root)

    @rule(name=NAME, content_id=CONTENT_ID)
    def add_or_replace_file(self, name, content_id):
        (self.input / name).unlink(missing_ok=True)
        (self.input / name).write_bytes(CONTENTS[content_id])

    @rule(name=NAME, new_name=st.sampled_from((*NAMES, ".hidden", "copy.part")))
    def rename_or_hide_file(self, name, new_name):
        with suppress(FileNotFoundError):
            (self.input / name).rename(self.input / new_name)

    @rule(name=NAME, damage=st.sampled_from(["remove", "truncate", "text", "dangle"]))
    def corrupt_file(self, name, damage):
        path = self.input / name
        path.unlink(missing_ok=True)
        if damage == "dangle":
            path.symlink_to("missing")
        elif damage != "remove":
            path.write_bytes(CONTENTS[0][:100] if damage == "truncate" else b"text")

    @rule(model_id=st.sampled_from("mn"))
    def change_model(self, model_id):
        self.config = FAKE_CONFIG.model_copy(update={"model_id": model_id})

    @rule(operation_count=st.integers(2, 12))
    def crash_during_run(self, operation_count):
        with crash_after_operations(operation_count):
            self.run_screen()
        self.check_stored_results()

    @rule(frame_count=st.integers(0, 2), stops_run=st.booleans())
    def fail_detector(self, frame_count, stops_run):
        with suppress(WorkerError):
            self.run_screen(FailingScreener(frame_count, stops_run))
        self.check_stored_results()

    @rule()
    def run_to_completion(self):
        self.run_screen()
        self.check_stored_results()
        rows = read_rows(self.output, "images")
        store = ResultStore(self.output)
        assert len(rows) == len(store.read_table("images"))
        assert len(read_rows(self.output, "detections")) == len(store.read_table("detections"))

        screened_rows = [row for row in rows if row["status"] == "ok"]
        stored_files = {row["source"]: (get_content_id(row["width"]), row["model"]) for row in screened_rows}
        valid_files = self.read_valid_files()
        for name, content_id in valid_files.items():
            assert stored_files[name] == (content_id, self.config.model_id)
        invalid_names = {path.name for path in self.input.iterdir()} - valid_files.keys()
        assert {row["source"] for row in rows if row["status"] != "ok"} == invalid_names
        assert self.run_screen().screened == 0

    def read_valid_files(self):
        paths = [self.input / name for name in NAMES]
        contents = {path.name: path.read_bytes() for path in paths if path.exists()}
        return {name: CONTENTS.index(content) for name, content in contents.items() if content in CONTENTS}

    def run_screen(self, screener=None):
        # A result stays with a path that is unreadable or skipped, so that path counts as one of its copies.
        copies = set(self.read_valid_files().items())
        for row in ResultStore(self.output).read_table("images").to_pylist():
            path = self.input / row["source"]
            is_occupied = path.is_symlink() or path.exists()
            if row["status"] == "ok" and is_occupied and path.name not in self.read_valid_files():
                copies.add((path.name, get_content_id(row["width"])))
        self.max_copy_counts |= Counter(content_id for _, content_id in copies)
        return screen_with_fake_detector(self.input, self.output, self.config, screener=screener)

    def check_stored_results(self):
        store = ResultStore(self.output)
        rows = store.read_table("images").to_pylist()
        assert len({(row["source"], row["frame"]) for row in rows}) == len(rows)
        screened_rows = [row for row in rows if row["status"] == "ok"]
        contents_by_frame_id = {row["frame_id"]: get_content_id(row["width"]) for row in screened_rows}
        assert len(contents_by_frame_id) == len(screened_rows)
        assert contents_by_frame_id.items() >= self.contents_by_frame_id.items(), "a result was lost"
        assert Counter(contents_by_frame_id.values()) <= self.max_copy_counts, "a result was doubled"
        self.contents_by_frame_id = contents_by_frame_id

        boxes = sorted((row["source"], row["x1"], row["setup"]) for row in store.read_table("detections").to_pylist())
        assert boxes == sorted((row["source"], row["width"], row["setup"]) for row in screened_rows)
        assert {row["frame_id"] for row in read_rows(self.output, "images")} >= contents_by_frame_id.keys()


@pytest.mark.slow
def test_no_stored_result_is_lost_or_doubled():
    # Small limits exercise stores of several parts, and relabeling that spans several commits.
    with (
        mock.patch("pipeline.results.store._MIN_ROWS_PER_PART", 4),
        mock.patch("pipeline.results.catalog._MAX_RELABELED_FILES_PER_PART", 2),
    ):
        run_state_machine_as_test(ScreeningMachine, settings=settings(max_examples=10, stateful_step_count=30))
