"""Results and fleet summaries written by 0.1.0."""

import itertools
import json
import os
import shutil

import pyarrow.compute as pc
import pyarrow.parquet as pq
import pydicom
import pytest

from pipeline.core.settings import ScreenSettings
from pipeline.fleet.summary import iterate_screening_summaries, save_summary
from pipeline.models.registry import open_model
from pipeline.results.exams import read_exams
from pipeline.results.export.csv_tables import export_frames_csv
from pipeline.results.report.site import write_site_report
from pipeline.results.run import open_run
from pipeline.results.schema import DETECTIONS_SCHEMA, IMAGES_SCHEMA, SCHEMAS, RunConfig
from pipeline.results.store import ResultStore
from pipeline.screening.model_set import ModelSet
from tests.support.commands import call_sonofleet, run_sonofleet
from tests.support.crashes import crash_after_operations
from tests.support.results import assert_same_detections, read_rows

CONFIG_ID = "ba5b560a6abbddd0"
# These depend on the time of the run, or on the mtime of a file without DICOM tags.
TIME_COLUMNS = {"screened_at", "date"}
# Compared through the boxes instead. Values are rounded, so they can differ by a whole unit between CPUs.
ROUNDED_COLUMNS = {"heat"}


def create_current_config():
    model = open_model("phantom")
    return RunConfig.from_models(ModelSet.from_model(model), ScreenSettings(precision="float32"))


def read_screened_rows(results_directory):
    rows = [row for row in read_rows(results_directory, "images") if row["status"] == "ok"]
    rows.sort(key=lambda row: (row["source"], row["frame"]))
    return rows


@pytest.mark.parametrize(
    ("dataset", "schema", "row_count"), [("images", IMAGES_SCHEMA, 7), ("detections", DETECTIONS_SCHEMA, 52)]
)
def test_store_reads_every_row_and_column(dataset, schema, row_count, v1_directory):
    (part_path,) = (v1_directory / "results" / dataset).iterdir()
    expected = pq.read_table(part_path)

    table = ResultStore(v1_directory / "results").read_table(dataset)

    assert len(table) == row_count
    assert table.schema.equals(schema)
    assert table.select(expected.column_names).equals(expected)


def test_stored_run_config_keeps_its_id(v1_directory):
    assert ResultStore(v1_directory / "results").read_config(CONFIG_ID).id == CONFIG_ID


def test_same_model_and_settings_give_an_equivalent_run_config(v1_directory):
    assert create_current_config().is_equivalent(ResultStore(v1_directory / "results").read_config(CONFIG_ID))


def test_only_failed_file_is_pending(v1_scans, v1_results):
    with open_run(v1_scans, v1_results, create_current_config()) as run:
        assert [file.source for file in run.pending_files] == ["truncated.png"]


def test_touched_files_are_not_pending_but_one_rewritten_with_the_same_size_and_mtime_is(v1_scans, v1_results):
    (v1_scans / "still.jpg").touch()
    (v1_scans / "clips" / "clip.dcm").chmod(0o600)
    path = v1_scans / "occluded.jpg"
    file_status = path.stat()
    path.write_bytes(path.read_bytes()[::-1])
    os.utime(path, ns=(file_status.st_atime_ns, file_status.st_mtime_ns))

    with open_run(v1_scans, v1_results, create_current_config()) as run:
        assert [file.source for file in run.pending_files] == ["occluded.jpg", "truncated.png"]


def test_study_is_not_audited_before_and_after_migration(v1_scans, v1_results):
    exams = read_exams(ResultStore(v1_results))
    columns = ["study", "status", "status_reason", "missing_planes", "planes"]
    assert [list(row.values()) for row in exams.select(columns).to_pylist()] == [
        ["1.2.3", "not-audited", "not_routed", [], []]
    ]

    with open_run(v1_scans, v1_results, create_current_config()):
        pass
    assert read_rows(v1_results, "exams") == exams.to_pylist()


def split_into_parts(results_directory):
    """Store each source in a part of its own, still in format version 1."""
    sources = sorted({row["source"] for row in read_rows(results_directory, "images")})
    for dataset in SCHEMAS:
        (part_path,) = (results_directory / dataset).iterdir()
        table = pq.read_table(part_path)
        for part_id, source in enumerate(sources, start=1):
            part = table.filter(pc.field("source") == source)
            pq.write_table(part, part_path.with_name(f"part-{part_id:08}.parquet"))


def test_migration_loses_nothing_after_a_crash_at_any_write(v1_results, tmp_path):
    split_into_parts(v1_results)
    expected_tables = {dataset: ResultStore(v1_results).read_table(dataset) for dataset in SCHEMAS}
    released_tables = {dataset: pq.read_table(v1_results / dataset) for dataset in SCHEMAS}
    assert len(expected_tables["images"]["frame_id"].drop_null().unique()) == 5

    def migrate_store(store):
        with store.open_writer() as writer:
            writer.repair_and_upgrade()

    for operation_count in itertools.count():
        store = ResultStore(shutil.copytree(v1_results, tmp_path / str(operation_count)))
        with crash_after_operations(operation_count) as state:
            migrate_store(store)
        for dataset, released_table in released_tables.items():
            assert pq.read_table(store.directory / dataset).select(released_table.column_names).equals(released_table)
            assert store.read_table(dataset).equals(expected_tables[dataset])
            # DuckDB requires the columns of the first file in all the others.
            first_names, *other_names = (
                pq.read_schema(path).names for path in sorted((store.directory / dataset).iterdir())
            )
            assert all(set(first_names) <= set(names) for names in other_names)
        migrate_store(store)
        for dataset, expected_table in expected_tables.items():
            assert pq.read_table(store.directory / dataset).equals(expected_table)
        if not state.has_crashed:
            break
    assert operation_count == 10


def test_report_and_export_do_not_migrate(v1_results, tmp_path):
    contents = {path: path.read_bytes() for path in v1_results.rglob("*.parquet")}
    write_site_report(ResultStore(v1_results), "site")
    export_frames_csv(ResultStore(v1_results), tmp_path / "frames.csv")
    assert {path: path.read_bytes() for path in v1_results.rglob("*.parquet")} == contents


@pytest.mark.ray
@pytest.mark.slow
def test_rerun_keeps_unchanged_rows_and_reproduces_rescreened_ones(v1_directory, v1_scans, v1_results):
    rows_before = read_screened_rows(v1_results)
    # Not the clip: its calibration declares non-square pixels, which 0.1.0 ignored.
    rescreened_sources = {"still.jpg", "occluded.jpg"}
    # Without their rows, these files are screened again.
    for dataset in SCHEMAS:
        (part_path,) = (v1_results / dataset).iterdir()
        pq.write_table(pq.read_table(part_path).filter(~pc.field("source").isin(rescreened_sources)), part_path)

    arguments = ("--model", "phantom", "--precision", "float32", "--actors", 1, "--out", v1_results)
    run_sonofleet("screen", v1_scans, *arguments, expected_status=3)

    assert_same_detections(v1_results, v1_directory / "results", ignored_columns={"setup", "plane"})
    assert {row["plane"] for row in read_rows(v1_results, "detections")} == {None}
    for before, after in zip(rows_before, read_screened_rows(v1_results), strict=True):
        if before["source"] not in rescreened_sources:
            assert after.items() >= before.items()
            continue
        assert after["screened_at"] > before["screened_at"]
        for column in before.keys() - TIME_COLUMNS - ROUNDED_COLUMNS - {"setup"}:
            expected = before[column]
            if isinstance(expected, float):
                expected = pytest.approx(expected, abs=1e-3)
            assert after[column] == expected, column


@pytest.mark.parametrize(("export_format", "expected_name"), [("csv", "frames.csv"), ("csv-boxes", "boxes.csv")])
def test_csv_export_starts_with_the_released_columns(export_format, expected_name, v1_directory, v1_results, tmp_path):
    call_sonofleet("export", v1_results, "--format", export_format, "--out", tmp_path / "export.csv")

    lines = (tmp_path / "export.csv").read_bytes().split(b"\r\n")
    *released_lines, _ = (v1_directory / "exports" / expected_name).read_bytes().split(b"\r\n")
    assert lines.pop() == b""
    for line, released_line in zip(lines, released_lines, strict=True):
        assert line.startswith(released_line + b",")


def test_coco_export_has_the_released_boxes(v1_directory, v1_results, tmp_path):
    call_sonofleet("export", v1_results, "--format", "coco", "--out", tmp_path / "coco")

    expected = json.loads((v1_directory / "exports" / "coco-boxes.json").read_text())
    # Datumaro requires this key, which 0.1.0 omitted.
    expected["annotations"] = [annotation | {"segmentation": []} for annotation in expected["annotations"]]
    assert json.loads((tmp_path / "coco" / "boxes.json").read_text()) == expected
    assert len(list((tmp_path / "coco").rglob("*.png"))) == len(expected["images"])


@pytest.mark.slow
def test_structured_report_export_finds_moved_input(v1_directory, tmp_path):
    arguments = ("--format", "sr", "--input", v1_directory / "scans", "--out", tmp_path)
    call_sonofleet("export", v1_directory / "results", *arguments)

    (report_path,) = tmp_path.rglob("*.dcm")
    report = pydicom.dcmread(report_path)
    assert report.Modality == "SR"
    assert report.StudyInstanceUID == "1.2.3"


def test_evaluate_reads_results(v1_directory, tmp_path):
    labels = json.loads((v1_directory / "exports" / "coco-boxes.json").read_text())
    (image,) = [image for image in labels["images"] if image["source"] == "still.jpg"]
    labels["images"] = [image | {"file_name": "still.jpg"}]
    labels["annotations"] = [box for box in labels["annotations"] if box["image_id"] == image["id"]]
    labels_path = tmp_path / "boxes.json"
    labels_path.write_text(json.dumps(labels))

    result = call_sonofleet("evaluate", v1_directory / "results", "--labels", labels_path, "--json")

    # The labels are the model's own boxes.
    assert json.loads(result.stdout)["overall"]["ap50"]["value"] == pytest.approx(100)


def test_site_report_has_every_file_and_thumbnail(v1_results):
    call_sonofleet("report", v1_results)

    report_files = [path for path in (v1_results / "report").rglob("*") if path.is_file()]
    assert sum(path.suffix in (".jpg", ".webp", ".png") for path in report_files) >= 3
    content = b"".join(path.read_bytes() for path in report_files)
    for source in ("still.jpg", "occluded.jpg", "clips/clip.dcm", "truncated.png"):
        assert source.encode() in content


def test_fleet_summary_round_trips(v1_directory, tmp_path):
    (original_path,) = (v1_directory / "summary" / "nights").iterdir()

    (summary,) = iterate_screening_summaries(v1_directory / "summary")
    save_summary(summary, tmp_path)

    assert summary.sites["north"].frame_count == 5
    assert summary.sites["south"].state == "failed"
    assert (tmp_path / "nights" / original_path.name).read_bytes() == original_path.read_bytes()


def test_fleet_report_lists_every_site(v1_directory, tmp_path):
    summary_directory = shutil.copytree(v1_directory / "summary", tmp_path / "summary")

    call_sonofleet("report", summary_directory)

    page = (summary_directory / "report" / "index.html").read_text()
    assert "north" in page
    assert "south" in page
