"""Storage guarantees of a run, on the product's screening flow with a fake screener."""

import shutil
import subprocess
import sys
from operator import itemgetter

import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest

from pipeline.core.errors import DataError, ErrorCode, StorageError, WorkerError
from pipeline.results.part_files import encode_part_file
from pipeline.results.run import open_run
from pipeline.results.schema import FORMAT_VERSION_KEY, SCHEMAS
from pipeline.results.store import ResultStore
from tests.support.environment import REPOSITORY_ROOT, skip_unless
from tests.support.identified_scans import read_content_ids, write_scan
from tests.support.results import read_rows
from tests.support.screening import FAKE_CONFIG, screen_with_fake_detector


@pytest.fixture
def input_directory(tmp_path):
    return tmp_path / "in"


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


def test_rows_have_the_documented_columns(input_directory, output_directory):
    write_scan(input_directory / "a.png", 7)
    (input_directory / "b.png").touch()
    screen_with_fake_detector(input_directory, output_directory)

    get_columns = itemgetter("source", "frame", "status", "reason", "verdict", "quality", "model")
    assert [get_columns(row) for row in read_rows(output_directory, "images")] == [
        ("a.png", 0, "ok", "LV not seen", "non-standard", 0.25, "m"),
        ("b.png", 0, "failed", "the file is empty", None, None, "m"),
    ]
    box = {"source": "a.png", "frame": 0, "structure": "RV", "score": 0.5, "x0": 0, "y0": 0, "x1": 55, "y1": 5}
    assert read_rows(output_directory, "detections") == [
        box | {"spacing_x_mm": None, "spacing_y_mm": None, "model": "m", "setup": FAKE_CONFIG.id, "plane": None}
    ]
    assert ResultStore(output_directory).read_config(FAKE_CONFIG.id) == FAKE_CONFIG


def test_empty_detections_dataset_has_its_schema(tmp_path, output_directory):
    (tmp_path / "b.png").touch()
    screen_with_fake_detector(tmp_path / "b.png", output_directory)
    table = pyarrow.dataset.dataset(output_directory / "detections").to_table()
    assert table.num_rows == 0
    assert table.schema.field("score").type == pa.float32()


def test_rerun_screens_only_changed_files(input_directory, output_directory):
    for name, content_id in {"kept.png": 1, "changed.png": 2, "renamed.png": 3, "archived.png": 4}.items():
        write_scan(input_directory / name, content_id)
    screen_with_fake_detector(input_directory, output_directory)
    write_scan(input_directory / "changed.png", 90)
    (input_directory / "renamed.png").rename(input_directory / "new-name.png")
    (input_directory / "archived.png").unlink()

    counts = screen_with_fake_detector(input_directory, output_directory)
    assert (counts.screened, counts.unchanged) == (1, 2)
    content_ids = dict(read_content_ids(output_directory))
    assert content_ids.items() > {"archived.png": 4, "changed.png": 90, "kept.png": 1, "new-name.png": 3}.items()
    assert sorted(content_ids.values()) == [1, 2, 3, 4, 90]

    other_config = FAKE_CONFIG.model_copy(update={"model_id": "other"})
    assert screen_with_fake_detector(input_directory, output_directory, other_config).screened == 3


def test_different_files_with_the_same_names_do_not_replace_results(tmp_path, output_directory):
    write_scan(tmp_path / "monday" / "1.png", 7)
    write_scan(tmp_path / "tuesday" / "1.png", 8)
    screen_with_fake_detector(tmp_path / "monday", output_directory)
    with pytest.raises(DataError, match="another input directory"):
        screen_with_fake_detector(tmp_path / "tuesday", output_directory)
    moved_directory = shutil.move(tmp_path / "monday", tmp_path / "moved")
    screen_with_fake_detector(moved_directory, output_directory)
    assert read_content_ids(output_directory) == [("1.png", 7)]


def test_output_directory_with_foreign_images_is_rejected_untouched(tmp_path):
    write_scan(tmp_path / "images" / "a.png", 7)
    with pytest.raises(DataError, match="not results"):
        screen_with_fake_detector(tmp_path / "images", tmp_path)
    assert [path.name for path in tmp_path.rglob("*")] == ["images", "a.png"]


def test_input_directory_is_rejected_as_output_through_a_symlink(input_directory, output_directory):
    write_scan(input_directory / "a.png", 7)
    output_directory.symlink_to(input_directory)
    with pytest.raises(DataError, match="is the input directory"):
        screen_with_fake_detector(input_directory, output_directory)


def test_concurrent_run_is_rejected(input_directory, output_directory):
    write_scan(input_directory / "a.png", 7)
    with open_run(input_directory, output_directory, FAKE_CONFIG), pytest.raises(StorageError, match="another run"):
        screen_with_fake_detector(input_directory, output_directory)


def test_newer_format_version_is_rejected(input_directory, output_directory):
    write_scan(input_directory / "a.png", 7)
    screen_with_fake_detector(input_directory, output_directory)
    [part_path] = (output_directory / "images").iterdir()
    pq.write_table(pq.read_table(part_path).replace_schema_metadata({FORMAT_VERSION_KEY: "3"}), part_path)
    with pytest.raises(DataError, match="result format 3") as caught:
        screen_with_fake_detector(input_directory, output_directory)
    assert caught.value.code == ErrorCode.UNSUPPORTED_FORMAT_VERSION


@pytest.mark.parametrize("dataset", SCHEMAS)
def test_columns_are_read_by_name(dataset, input_directory, output_directory):
    write_scan(input_directory / "a.png", 7)
    screen_with_fake_detector(input_directory, output_directory)
    store = ResultStore(output_directory)
    expected_table = store.read_table(dataset)
    [part_path] = (output_directory / dataset).iterdir()

    pq.write_table(expected_table.select(expected_table.column_names[::-1]), part_path)
    assert store.read_table(dataset).equals(expected_table)

    pq.write_table(expected_table.drop_columns("model"), part_path)
    with pytest.raises(DataError, match="missing or damaged"):
        store.read_table(dataset)


def test_absent_later_column_is_null_until_a_writer_adds_it(input_directory, output_directory):
    write_scan(input_directory / "a.png", 7)
    screen_with_fake_detector(input_directory, output_directory)
    [part_path] = (output_directory / "images").iterdir()
    part_path.write_bytes(encode_part_file(pq.read_table(part_path).drop_columns("failure_days")))
    assert ResultStore(output_directory).read_table("images")["failure_days"].to_pylist() == [None]
    assert screen_with_fake_detector(input_directory, output_directory).unchanged == 1
    assert pq.read_schema(part_path).equals(SCHEMAS["images"])


def test_rerun_retries_failed_files_but_not_skipped_ones(input_directory, output_directory):
    image_path = input_directory / "a.png"
    write_scan(image_path, 7)
    content = image_path.read_bytes()
    image_path.write_bytes(content[:40])
    (input_directory / "notes.txt").write_text("x")
    for _ in range(2):
        assert screen_with_fake_detector(input_directory, output_directory).failed.total() == 1

    image_path.write_bytes(content)
    counts = screen_with_fake_detector(input_directory, output_directory)
    assert (counts.screened, counts.unchanged) == (1, 1)
    assert read_content_ids(output_directory) == [("a.png", 7)]


def test_empty_input_is_accepted_once_results_exist(input_directory, output_directory):
    write_scan(input_directory / "a.png", 7)
    screen_with_fake_detector(input_directory, output_directory)
    (input_directory / "a.png").unlink()
    assert screen_with_fake_detector(input_directory, output_directory).screened == 0
    assert read_content_ids(output_directory) == [("a.png", 7)]


def test_error_saves_buffered_results_and_is_logged(input_directory, output_directory):
    write_scan(input_directory / "a.png", 7)
    write_scan(input_directory / "b.png", 8)

    def fail_after_first_result(result_count):
        if result_count == 1:
            raise WorkerError("simulated failure")

    with pytest.raises(WorkerError):
        screen_with_fake_detector(input_directory, output_directory, on_result=fail_after_first_result)
    assert read_content_ids(output_directory) == [("a.png", 7)]
    [log_path] = (output_directory / "logs").iterdir()
    assert "2 files pending" in log_path.read_text()
    assert "WorkerError: simulated failure" in log_path.read_text()


def test_run_log_names_files_that_failed_in_listing_or_decoding(input_directory, output_directory):
    write_scan(input_directory / "a.png", 7)
    (input_directory / "empty.png").touch()
    (input_directory / "dangling.png").symlink_to("missing.png")
    screen_with_fake_detector(input_directory, output_directory)
    [log_path] = (output_directory / "logs").iterdir()
    for expected_text in ("failed 'empty.png'", "failed 'dangling.png'", "1 files screened, 0 skipped, 2 failed"):
        assert expected_text in log_path.read_text()


def test_compaction_merges_small_parts_and_keeps_full_ones(input_directory, output_directory, monkeypatch):
    monkeypatch.setattr("pipeline.results.store._MIN_ROWS_PER_PART", 10)
    part_ids_per_run = []
    for run_index in range(12):
        for file_index in range(3):
            write_scan(input_directory / f"{run_index}-{file_index}.png", 1 + 3 * run_index + file_index)
        screen_with_fake_detector(input_directory, output_directory)
        part_ids_per_run.append(ResultStore(output_directory).list_parts())
    assert max(map(len, part_ids_per_run)) <= 4
    assert part_ids_per_run[4][0] == part_ids_per_run[-1][0]
    assert sorted(content_id for _, content_id in read_content_ids(output_directory)) == list(range(1, 37))


# Prints one line per run: the error, if any, and the number of files in each dataset.
FULL_DISK_SCRIPT = """
import shutil, sys
from pathlib import Path
from pipeline.core.errors import StorageError
from tests.support.results import read_rows
from tests.support.screening import screen_with_fake_detector

root = Path(sys.argv[1])
output_directory = root / "disk" / "out"
filler_path = root / "disk" / "filler"
screen_with_fake_detector(root / "in", output_directory)
shutil.copytree(root / "new", root / "in", dirs_exist_ok=True)
for free_kib in (0, 8, 16, 32, 48, 400):
    filler_path.write_bytes(b"")
    filler_path.write_bytes(bytes(shutil.disk_usage(output_directory).free - 1024 * free_kib))
    try:
        screen_with_fake_detector(root / "in", output_directory)
    except StorageError as error:
        print(error.public_message, end="; ")
    print(*(len({row["source"] for row in read_rows(output_directory, name)}) for name in ("images", "detections")))
"""


@pytest.mark.slow
def test_full_disk_is_reported_and_loses_no_rows(tmp_path):
    unshare_command = ["unshare", "--map-root-user", "--mount"]
    can_unshare = shutil.which("unshare") and subprocess.run([*unshare_command, "true"]).returncode == 0
    skip_unless(can_unshare, "mount namespaces")
    for index in range(8):
        write_scan(tmp_path / ("in" if index < 3 else "new") / f"{index}.png", 1 + index)
    (tmp_path / "disk").mkdir()
    shell_script = 'mount -t tmpfs -o size=1m tmpfs "$3/disk" && exec "$1" -c "$2" "$3"'
    command = [*unshare_command, "sh", "-c", shell_script, "sh", sys.executable, FULL_DISK_SCRIPT, tmp_path]

    process = subprocess.run(command, capture_output=True, text=True, cwd=REPOSITORY_ROOT)
    assert process.returncode == 0, process.stderr
    lines = process.stdout.splitlines()
    assert lines[0] == "cannot write results: No space left on device; 3 3"
    assert lines[-1] == "8 8"
    stored_file_counts = [int(line.split()[-2]) for line in lines]
    assert stored_file_counts == sorted(stored_file_counts)
