"""The `exams` dataset over several runs, crashes and damage."""

import csv
import itertools
import random
import shutil
from dataclasses import replace
from unittest import mock

import pyarrow.dataset
import pyarrow.parquet as pq
import pytest

from pipeline.core.errors import DataError
from pipeline.core.planes import PLANE_NAMES
from pipeline.core.records import VERDICTS_WORST_FIRST
from pipeline.results import store as store_module
from pipeline.results.exams import EXAMS_SCHEMA, dataset, read_exams, writer
from pipeline.results.exams.config import read_audit_config
from pipeline.results.export.csv_tables import export_exams_csv
from pipeline.results.schema import FORMAT_VERSION_KEY
from pipeline.results.store import EXAMS_FILENAME, ResultStore
from pipeline.screening.exam_protocol import ExamType, load_exam_protocol
from tests.support.crashes import crash_after_operations
from tests.support.exams import GROWTH_PLANES, ROUTED_CONFIG, make_exam, make_frame, make_image, store_images
from tests.support.results import read_rows


def get_exam_types(run):
    return dict(zip(run.exams["study"].to_pylist(), run.exams["exam_type"].to_pylist(), strict=True))


def assert_consistent(run):
    """Assert that the run, the stored dataset and a full recomputation agree, and that readers do not recompute."""
    expected_exams = dataset.compute_exams(run.store, read_audit_config(run.store))
    assert run.exams.to_pylist() == read_rows(run.store.directory, "exams") == expected_exams.to_pylist()
    with mock.patch.object(dataset, "compute_exams", side_effect=AssertionError("exams/ was not used")):
        assert read_exams(run.store).equals(expected_exams, check_metadata=True)


def test_empty_dataset_has_its_schema_and_version(run_audit, tmp_path):
    run = run_audit([make_image("untagged.png", None, "femur")])
    table = pyarrow.dataset.dataset(tmp_path / "out" / "exams").to_table()
    assert (len(table), table.schema.metadata[FORMAT_VERSION_KEY]) == (0, b"2")
    assert table.schema.equals(EXAMS_SCHEMA)

    export_exams_csv(run.store, tmp_path / "exams.csv")
    [header] = csv.reader((tmp_path / "exams.csv").read_text("utf-8-sig").splitlines())
    assert header[:3] == ["study", "accession", "operator"]


def test_exam_is_completed_after_its_first_files_left_the_input(run_audit, tmp_path):
    first_image, *later_images = make_exam("1", GROWTH_PLANES, description="growth")
    run = run_audit([first_image, *make_exam("2", ["femur"])])
    assert (run.exams["status"].to_pylist(), run.updated_studies) == (["incomplete", "not-audited"], {"1", "2"})

    shutil.rmtree(tmp_path / "in")
    run = run_audit(later_images)
    assert (run.exams["status"].to_pylist(), run.updated_studies) == (["complete", "not-audited"], {"1"})
    assert_consistent(run)


def test_run_audits_only_the_studies_of_changed_parts(run_audit, tmp_path, monkeypatch):
    monkeypatch.setattr(store_module, "_MIN_ROWS_PER_PART", 3)
    run_audit(make_exam("1", GROWTH_PLANES, description="growth"))
    audited_studies = set()
    audit_exams = writer.audit_exams

    def record_and_audit(images, *arguments):
        audited_studies.update(images["study"].to_pylist())
        return audit_exams(images, *arguments)

    monkeypatch.setattr(writer, "audit_exams", record_and_audit)
    inode = (tmp_path / "out" / EXAMS_FILENAME).stat().st_ino
    run = run_audit([])
    assert (audited_studies, run.updated_studies, run.changes_results, len(run.exams)) == (set(), set(), False, 1)
    assert (tmp_path / "out" / EXAMS_FILENAME).stat().st_ino == inode

    assert_consistent(run_audit(make_exam("0", ["femur"])))
    assert audited_studies == {"0"}


def test_forced_type_applies_to_the_listed_studies(run_audit, tmp_path):
    run_audit([*make_exam("archived", ["femur"]), *make_exam("tagged", ["femur"], description="NT")])
    shutil.rmtree(tmp_path / "in" / "archived")
    (tmp_path / "in" / "tagged" / "0.png").rename(tmp_path / "in" / "renamed.png")
    new_images = [*make_exam("untagged", ["femur"]), *make_exam("gone", ["femur"], description="NT")]

    run = run_audit(new_images, exam_type="growth")
    assert get_exam_types(run) == {"archived": None, "tagged": "growth", "untagged": "growth", "gone": "growth"}
    assert_consistent(run)

    shutil.rmtree(tmp_path / "in" / "gone")
    run = run_audit(make_exam("later", ["femur"]))
    expected_types = {
        "archived": None,
        "tagged": "first-trimester",
        "untagged": "growth",
        "gone": "growth",
        "later": None,
    }
    assert (get_exam_types(run), run.updated_studies) == (expected_types, {"tagged", "later"})
    assert_consistent(run)


def test_edited_exam_types_are_applied_without_screening(run_audit):
    images = [*make_exam("1", ["femur"], description="growth"), *make_exam("2", ["femur"])]
    run_audit(images[1:], exam_type="anomaly")
    run_audit(images[:1])

    exam_types = {"growth": ExamType(required_planes=("femur",))}
    run = run_audit(images, protocol=load_exam_protocol().model_copy(update={"exam_types": exam_types}))
    assert (run.pending_files, run.changes_results) == ([], True)
    assert run.exams["status"].to_pylist() == ["complete", "not-audited"]
    assert_consistent(run)


@pytest.mark.parametrize("damage", ["deleted", "empty", "bit flip", "rewritten"])
def test_damaged_dataset_is_rebuilt(damage, run_audit, tmp_path):
    run = run_audit(make_exam("1", GROWTH_PLANES), exam_type="growth")
    path = tmp_path / "out" / EXAMS_FILENAME
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content if damage == "bit flip" else b"")
    if damage == "deleted":
        shutil.rmtree(path.parent)
    elif damage == "rewritten":
        pq.write_table(run.exams.slice(1), path)

    assert read_exams(run.store).equals(run.exams)
    run_audit([])
    assert read_rows(tmp_path / "out", "exams") == run.exams.to_pylist()


def test_stale_dataset_is_not_read(run_audit, tmp_path):
    *images, femur = make_exam("1", GROWTH_PLANES, description="growth")
    run_audit(images)
    path = tmp_path / "out" / EXAMS_FILENAME
    stale_content = path.read_bytes()
    run = run_audit([femur])
    path.write_bytes(stale_content)
    assert read_exams(run.store)["status"].to_pylist() == ["complete"]


def test_damaged_audit_config_is_reported_and_restored(run_audit, tmp_path):
    run = run_audit(make_exam("1", GROWTH_PLANES, description="growth"))
    (tmp_path / "out" / "audit.json").write_text("{")
    with pytest.raises(DataError, match=r"audit\.json is damaged; rerun"):
        read_exams(run.store)
    assert_consistent(run_audit([]))


def test_exams_of_a_damaged_part_are_removed(run_audit, tmp_path):
    run_audit(make_exam("1", ["femur"]))
    shutil.rmtree(tmp_path / "in")
    next((tmp_path / "out" / "images").iterdir()).write_bytes(b"")
    assert len(run_audit([]).exams) == 0


def test_foreign_exams_directory_is_left_alone(run_audit, tmp_path):
    (tmp_path / "out" / "exams").mkdir(parents=True)
    (tmp_path / "out" / "exams" / "scan.dcm").touch()
    with pytest.raises(DataError, match="exams holds files that are not results"):
        run_audit(make_exam("1", ["femur"]))


def test_audit_is_right_after_a_crash_at_any_write(run_audit, tmp_path):
    images = make_exam("1", GROWTH_PLANES)
    run_audit(images[:1])
    for operation_count in itertools.count():
        directory = shutil.copytree(tmp_path / "out", tmp_path / str(operation_count))
        with crash_after_operations(operation_count) as state:
            store_images(tmp_path / "in", directory, images, exam_type="growth")
        assert len(read_rows(directory, "exams")) == 1
        [exam] = read_exams(ResultStore(directory)).to_pylist()
        assert (exam["image_count"], exam["status"]) in [(1, "not-audited"), (1, "incomplete"), (3, "complete")]

        run = store_images(tmp_path / "in", directory, images, exam_type="growth")
        assert run.exams["status"].to_pylist() == ["complete"]
        assert_consistent(run)
        if not state.has_crashed:
            break


def generate_images(rng):
    """Return files of four studies, with ties, split screens, copies and conflicting tags."""
    images = []
    for index in range(40):
        plane = rng.choice(PLANE_NAMES)
        is_graded = plane in ROUTED_CONFIG.graders
        verdict = rng.choice(VERDICTS_WORST_FIRST) if is_graded else None
        second_plane = rng.choice([None, None, "femur", "trans-ventricular" if is_graded else "abdomen"])
        frame = make_frame(plane, verdict, score=rng.choice([0.5, 0.9]), second_plane=second_plane)
        study_index = rng.randrange(4)
        description = rng.choice([None, ["growth", "anomaly", "NT", rng.choice(["growth", "NT"])][study_index]])
        tags = {"description": description, "operator": rng.choice(["A", "B", None]), "station": rng.choice("XY")}
        images.append(make_image(f"{index}.png", str(study_index), frame, **tags))
    return images + [replace(image, source=f"copy-{image.source}") for image in rng.sample(images, 4)]


@pytest.mark.parametrize("seed", range(8))
def test_order_of_arrival_does_not_matter(seed, run_audit, tmp_path, monkeypatch):
    monkeypatch.setattr(store_module, "_MIN_ROWS_PER_PART", 6)
    rng = random.Random(seed)
    images = generate_images(rng)
    expected_exams = store_images(tmp_path / "all", tmp_path / "expected", images).exams
    # Scanner ids depend on the salt.
    (tmp_path / "out").mkdir()
    shutil.copy(tmp_path / "expected" / "salt", tmp_path / "out")

    rng.shuffle(images)
    previous_rows = []
    for batch in itertools.batched(images, rng.randint(4, 15)):
        run = run_audit(batch)
        assert_consistent(run)
        rows = run.exams.to_pylist()
        assert run.updated_studies == {row["study"] for row in rows if row not in previous_rows}
        previous_rows = rows
    assert run.exams.drop_columns("screened_at").to_pylist() == expected_exams.drop_columns("screened_at").to_pylist()
