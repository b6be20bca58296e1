"""A corrupt Parquet file is never read as other rows, and the next run repairs it."""

import itertools
import shutil

import pyarrow.parquet as pq
import pytest

from pipeline.results.part_files import DamagedPartError, PartFile
from pipeline.results.queries import read_accepted_detections
from pipeline.results.schema import SCHEMAS
from pipeline.results.store import ResultStore
from tests.support.crashes import crash_after_operations
from tests.support.identified_scans import read_content_ids, write_scan
from tests.support.results import read_rows
from tests.support.screening import screen_with_fake_detector


@pytest.fixture
def output_directory(tmp_path):
    """The results of `present`, and of `archived`, which has since left the input."""
    write_scan(tmp_path / "in" / "archived", 1)
    write_scan(tmp_path / "in" / "present", 2)
    screen_with_fake_detector(tmp_path / "in", tmp_path / "out")
    (tmp_path / "in" / "archived").unlink()
    return tmp_path / "out"


def flip_bit(content, offset):
    return content[:offset] + bytes([content[offset] ^ (1 << offset % 8)]) + content[offset + 1 :]


@pytest.mark.parametrize("dataset", SCHEMAS)
def test_flipped_bit_or_truncation_at_any_offset_never_gives_other_rows(dataset, output_directory):
    [path] = (output_directory / dataset).iterdir()
    content = path.read_bytes()
    expected_table = PartFile(dataset, content, "part").read_columns()
    for offset in range(len(content)):
        with pytest.raises(DamagedPartError):
            PartFile(dataset, content[:offset], "part")
        try:
            table = PartFile(dataset, flip_bit(content, offset), "part").read_columns()
        except DamagedPartError:
            continue
        assert table.equals(expected_table)


def test_other_readers_can_verify_page_checksums(output_directory):
    [path] = (output_directory / "images").iterdir()
    column = pq.read_metadata(path).row_group(0).column(0)
    last_page_offset = column.dictionary_page_offset + column.total_compressed_size - 1
    path.write_bytes(flip_bit(path.read_bytes(), last_page_offset))
    with pytest.raises(OSError, match="CRC checksum"):
        pq.read_table(path, page_checksum_verification=True)


@pytest.mark.parametrize("dataset", SCHEMAS)
@pytest.mark.parametrize("damage", [lambda content: flip_bit(content, 40), lambda content: content[:-100]])
def test_damaged_part_is_named_quarantined_and_screened_again(dataset, damage, output_directory):
    [path] = (output_directory / dataset).iterdir()
    damaged_content = damage(path.read_bytes())
    path.write_bytes(damaged_content)
    with pytest.raises(DamagedPartError, match=f"{dataset}/{path.name}"):
        ResultStore(output_directory).read_table(dataset)

    assert screen_with_fake_detector(output_directory.parent / "in", output_directory).screened == 1
    assert read_content_ids(output_directory) == [("present", 2)]
    assert damaged_content in [path.read_bytes() for path in (output_directory / "damaged").iterdir()]
    assert f"{dataset}/{path.name} is missing or damaged" in max((output_directory / "logs").iterdir()).read_text()


def test_verdicts_survive_lost_detections_and_a_crash_at_any_step_of_the_repair(output_directory, tmp_path):
    [path] = (output_directory / "detections").iterdir()
    path.write_bytes(b"PAR1")
    for operation_count in itertools.count():
        directory = shutil.copytree(output_directory, tmp_path / str(operation_count))
        with crash_after_operations(operation_count) as state:
            screen_with_fake_detector(tmp_path / "in", directory)
        screen_with_fake_detector(tmp_path / "in", directory)

        rows = sorted((row["source"], row["verdict"], row["error_code"]) for row in read_rows(directory, "images"))
        assert rows == [("archived", "non-standard", "detections_lost"), ("present", "non-standard", None)]
        assert read_content_ids(directory) == [("present", 2)]
        if not state.has_crashed:
            break
    assert [row["source"] for row in read_accepted_detections(ResultStore(directory), []).rows] == ["present"]
