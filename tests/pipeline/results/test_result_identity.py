"""Reused names, renames, failures and upgrades never lose a result, and screen no unchanged content."""

import argparse
import csv
import json
import os
import shutil
from datetime import UTC, datetime
from unittest import mock

import numpy as np
import pytest
from PIL import Image

from jobs import export
from pipeline.core.errors import DataError
from pipeline.core.settings import ScreenSettings
from pipeline.fleet.summary import SiteSummary
from pipeline.results.report.site import write_site_report
from pipeline.results.store import ResultStore
from tests.support.commands import run_sonofleet
from tests.support.environment import REAL_DATA
from tests.support.identified_scans import encode_scan, read_content_ids, write_scan
from tests.support.results import read_rows
from tests.support.screening import FAKE_CONFIG, screen_locally, screen_with_fake_detector

RETRAINED_CONFIG = FAKE_CONFIG.model_copy(update={"model_id": "retrained", "classes": ("rv", "lv")})


class Site:
    def __init__(self, root):
        self.input = root / "in"
        self.output = root / "out"

    def write_scans(self, **content_ids):
        for name, content_id in content_ids.items():
            write_scan(self.input / name, content_id)

    def screen_input(self, config=FAKE_CONFIG):
        return screen_with_fake_detector(self.input, self.output, config)

    def screen_on_day(self, day):
        with mock.patch("pipeline.results.catalog.datetime") as clock:
            clock.now.return_value = datetime(2027, 1, day, 2, tzinfo=UTC)
            return self.screen_input()

    def read_contents(self):
        """Return (source, content id) pairs, with the file id removed from a displaced source."""
        return [("".join(source.partition("#")[:2]), content) for source, content in read_content_ids(self.output)]

    def read_images(self, status="ok"):
        return {row["source"]: row for row in read_rows(self.output, "images") if row["status"] == status}

    def read_frame_ids(self):
        return {row["digest"]: row["frame_id"] for row in self.read_images().values()}


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


@pytest.mark.parametrize(
    ("first_uids", "second_uids"),
    [
        ({}, {}),
        ({"instance_uid": "1.1"}, {"instance_uid": "1.2"}),
        ({"instance_uid": "1.1"}, {"instance_uid": "1.1", "study_uid": "9.9"}),
    ],
    ids=["untagged", "other instance", "constant instance uid"],
)
def test_reused_name_keeps_both_results(site, first_uids, second_uids):
    write_scan(site.input / "IM1", 1, **first_uids)
    site.screen_input()
    first_row = site.read_images()["IM1"]
    write_scan(site.input / "IM1", 2, **second_uids)
    site.screen_input()

    displaced_source = f"IM1#{first_row['frame_id'].removesuffix('-0')}"
    assert read_content_ids(site.output) == [("IM1", 2), (displaced_source, 1)]
    assert site.read_images()[displaced_source] == first_row | {"source": displaced_source}
    assert site.screen_input().unchanged == 1


def test_corrected_dicom_copy_replaces_its_result_even_after_displacement(site):
    write_scan(site.input / "IM1", 1, instance_uid="1.1")
    site.screen_input()
    frame_id = site.read_images()["IM1"]["frame_id"]
    for content_id, instance_uid, expected in [
        (2, "1.1", [("IM1", 2)]),
        (3, "1.2", [("IM1", 3), ("IM1#", 2)]),
        (4, "1.1", [("IM1", 4), ("IM1#", 3)]),
    ]:
        write_scan(site.input / "IM1", content_id, instance_uid=instance_uid)
        site.screen_input()
        assert site.read_contents() == expected
    assert site.read_images()["IM1"]["frame_id"] == frame_id


def test_files_that_share_an_instance_uid_under_different_names_are_all_kept(site):
    write_scan(site.input / "a", 1, instance_uid="1.1")
    write_scan(site.input / "b", 2, instance_uid="1.1")
    site.screen_input()
    (site.input / "a").unlink()
    write_scan(site.input / "c", 3, instance_uid="1.1")
    site.screen_input()
    assert site.read_contents() == [("a", 1), ("b", 2), ("c", 3)]


@pytest.mark.parametrize("config", [FAKE_CONFIG, RETRAINED_CONFIG], ids=["same model", "new model"])
def test_swapped_and_renamed_files_keep_their_frame_ids(site, config):
    site.write_scans(a=1, b=2, c=3)
    site.screen_input()
    frame_ids = site.read_frame_ids()
    site.write_scans(a=2, b=1)
    (site.input / "c").rename(site.input / "d")

    assert site.screen_input(config).screened == (0 if config is FAKE_CONFIG else 3)
    assert site.read_contents() == [("a", 2), ("b", 1), ("d", 3)]
    assert site.read_frame_ids() == frame_ids


def test_content_that_returns_to_its_name_is_stored_once(site):
    screened_counts = []
    for content_id in (1, 2, 1):
        site.write_scans(a=content_id)
        screened_counts.append(site.screen_input().screened)
    assert screened_counts == [1, 1, 0]
    assert site.read_contents() == [("a", 1), ("a#", 2)]


def test_duplicates_under_two_names_have_distinct_frame_ids(site):
    site.write_scans(a=1)
    site.screen_input()
    (site.input / "a").rename(site.input / "b")
    site.screen_input()
    site.write_scans(a=1)
    site.screen_input()
    assert site.read_contents() == [("a", 1), ("b", 1)]
    assert len({row["frame_id"] for row in site.read_images().values()}) == 2


def test_new_signature_or_package_version_screens_nothing_and_is_hashed_once(site):
    site.write_scans(a=1, b=2, c=3)
    site.screen_input()
    screened_at = {source: row["screened_at"] for source, row in site.read_images().items()}
    (site.input / "a").chmod(0o600)
    os.utime(site.input / "b", (1, 1))
    site.write_scans(c=3)
    upgraded_config = FAKE_CONFIG.model_copy(update={"package_version": "2"})
    assert site.screen_input(upgraded_config).unchanged == 3

    site.input = shutil.copytree(site.input, site.input.with_name("copy"), copy_function=shutil.copy)
    assert site.screen_input(upgraded_config).unchanged == 3
    with mock.patch("pipeline.results.planning.compute_file_digest") as compute_digest:
        assert site.screen_input(upgraded_config).unchanged == 3
    compute_digest.assert_not_called()
    assert {source: row["screened_at"] for source, row in site.read_images().items()} == screened_at


@pytest.mark.parametrize(
    "change", [{"model_id": "other"}, {"settings": ScreenSettings(views="single")}, {"algorithm_version": 2}]
)
def test_changed_model_settings_or_algorithm_replaces_the_result(site, change):
    site.write_scans(a=1)
    site.screen_input()
    config = FAKE_CONFIG.model_copy(update=change)
    assert [site.screen_input(config).screened for _ in range(2)] == [1, 0]
    assert [row["setup"] for row in read_rows(site.output, "images")] == [config.id]


def test_reused_name_in_a_moved_input_directory_keeps_both_results(site):
    site.write_scans(a=1)
    site.screen_input()
    site.input = site.input.rename(site.input.with_name("moved"))
    site.write_scans(a=2)
    site.screen_input()
    assert site.read_contents() == [("a", 2), ("a#", 1)]


@pytest.mark.parametrize(
    ("break_file", "status", "error_code"),
    [
        (lambda path: path.symlink_to("missing"), "failed", "file_unreadable"),
        (lambda path: path.write_bytes(encode_scan(1)[:200]), "failed", "decode_failed"),
        (lambda path: path.write_text("notes"), "skipped", "unsupported_file"),
    ],
    ids=["dangling link", "truncated", "text"],
)
def test_error_is_listed_beside_the_stored_result_until_the_file_returns(site, break_file, status, error_code):
    site.write_scans(a=1)
    site.screen_input()
    expected_images = site.read_images()
    (site.input / "a").unlink()
    break_file(site.input / "a")
    for config in (FAKE_CONFIG, RETRAINED_CONFIG):
        site.screen_input(config)
        assert site.read_images() == expected_images
        assert site.read_contents() == [("a", 1)]
        error_row = site.read_images(status)["a"]
        assert (error_row["frame"], error_row["error_code"], error_row["frame_id"]) == (-1, error_code, None)

    (site.input / "a").unlink()
    site.write_scans(a=1)
    assert site.screen_input().unchanged == 1
    assert [row["status"] for row in read_rows(site.output, "images")] == ["ok"]


def test_same_failure_stops_failing_the_job_after_three_days(site):
    site.write_scans(a=1)
    path = site.input / "b.png"
    path.write_bytes(encode_scan(2)[:200])
    failed_counts = [site.screen_on_day(day).failed.total() for day in (1, 1, 1, 1, 2, 5)]
    assert failed_counts == [1] * 6

    path.chmod(0o600)
    counts = site.screen_on_day(6)
    assert (counts.failed.total(), counts.persistently_failed.total()) == (0, 1)
    assert SiteSummary.from_run(counts, FAKE_CONFIG.model_copy(update={"model_id": "0123abcd"})).state == "done"
    assert site.read_images("failed")["b.png"]["failure_days"] == 4

    path.write_bytes(encode_scan(2)[:300])
    assert [site.screen_on_day(day).failed.total() for day in (7, 8, 9, 10)] == [1, 1, 1, 0]
    path.write_bytes(encode_scan(2))
    assert site.screen_on_day(11).screened == 1
    assert not site.read_images("failed")


def test_new_cause_restarts_the_failure_count(site):
    site.write_scans(a=1)
    link = site.input / "b.png"
    link.symlink_to("missing")
    assert [site.screen_on_day(day).failed.total() for day in (1, 2, 3, 4)] == [1, 1, 1, 0]
    link.unlink()
    link.symlink_to(link.name)
    assert site.screen_on_day(5).failed.total() == 1


@pytest.mark.slow
def test_command_lists_a_persistent_failure_and_succeeds(site):
    site.input.mkdir()
    (site.input / "b.png").symlink_to("missing")
    for day in (1, 2, 3):
        site.screen_on_day(day)
    output = run_sonofleet("screen", site.input, "--model", "phantom", "--out", site.output, expected_status=0).stdout
    assert "0 failed" in output
    assert "still failing: b.png: cannot open the file" in output


def test_model_of_another_anatomy_is_refused_before_any_change(site):
    def read_stored_files():
        return {path: path.read_bytes() for path in site.output.rglob("*.*") if path.suffix != ".log"}

    site.write_scans(a=1)
    site.screen_input()
    stored_files = read_stored_files()
    with pytest.raises(DataError, match=r"another anatomy \(LV, RV\).*CSP, LV"):
        site.screen_input(FAKE_CONFIG.model_copy(update={"model_id": "head", "classes": ("CSP", "LV")}))
    assert read_stored_files() == stored_files


def list_thumbnails(site):
    write_site_report(ResultStore(site.output), "site")
    return set((site.output / "report" / "pictures").iterdir())


def read_report_data(site):
    return "".join(path.read_text() for path in (site.output / "report" / "data").glob("*.js"))


def test_report_names_a_displaced_result_and_keeps_its_thumbnail(site):
    site.write_scans(IM1=1)
    site.screen_input()
    first_thumbnails = list_thumbnails(site)
    site.write_scans(IM1=2)
    site.screen_input()
    assert len(first_thumbnails) == 1
    assert first_thumbnails < list_thumbnails(site)
    assert "IM1 (earlier file of this name)" in read_report_data(site)


@pytest.mark.parametrize("is_input_available", [True, False])
def test_thumbnail_of_an_older_masking_version_is_replaced(site, is_input_available):
    site.write_scans(a=1)
    site.screen_input()
    [thumbnail_path] = list_thumbnails(site)
    old_path = thumbnail_path.rename(thumbnail_path.with_name(f"{site.read_images()['a']['digest']}-0.jpg"))
    if not is_input_available:
        (site.input / "a").unlink()

    def mask_left_half(image, _panes):
        return image * (np.arange(image.shape[1]) >= 24).astype(np.uint8)

    with (
        mock.patch("pipeline.data.masking.mask_non_tissue", mask_left_half),
        mock.patch("pipeline.results.report.thumbnails.mask_non_tissue", mask_left_half),
    ):
        assert list_thumbnails(site) == {thumbnail_path} != {old_path}
    thumbnail = np.array(Image.open(thumbnail_path))
    assert thumbnail[:, :16].max() == 0 < thumbnail[:, 32:].mean()


@pytest.mark.slow
def test_names_that_are_not_utf8_are_in_the_report_and_all_exports(site, tmp_path):
    site.input = tmp_path / os.fsdecode(b"entr\xe9e")
    expected_sources = ["caf\\xe9.dcm", "literal\\xe9.dcm"]
    write_scan(site.input / os.fsdecode(b"caf\xe9.dcm"), 1, instance_uid="1.1")
    write_scan(site.input / "literal\\xe9.dcm", 2, instance_uid="1.2")
    site.screen_input()
    assert site.screen_input().unchanged == 2

    assert len(list_thumbnails(site)) == 2
    for export_format in ("csv", "csv-boxes", "coco", "sr"):
        options = argparse.Namespace(
            directory=site.output, format=export_format, out=tmp_path / export_format, input=None, plane=None
        )
        assert export.run_command(options) == 0
    for export_format in ("csv", "csv-boxes"):
        rows = csv.DictReader((tmp_path / export_format).read_text("utf-8-sig").splitlines())
        assert [row["source"] for row in rows] == expected_sources
    coco_images = json.loads((tmp_path / "coco" / "boxes.json").read_text())["images"]
    assert [image["source"] for image in coco_images] == expected_sources
    assert len(list((tmp_path / "sr").iterdir())) == 1


def test_two_names_with_the_same_escaped_spelling_keep_both_results(site):
    write_scan(site.input / os.fsdecode(b"\xe9"), 1)
    write_scan(site.input / "\\xe9", 2)
    for _ in range(2):
        site.screen_input()
        assert sorted(content_id for _, content_id in site.read_contents()) == [1, 2]
        assert len(site.read_images()) == 2


@pytest.mark.real_data
@pytest.mark.slow
def test_real_exams_with_the_same_file_name_are_both_kept(site):
    site.input.mkdir()
    rows_by_run = []
    for name in ("night-1", "night-2"):
        shutil.copyfile(REAL_DATA.parent / "cases" / "results" / name / "IM000001", site.input / "IM000001")
        screen_locally(site.input, site.output, "first-trimester", views="single")
        rows_by_run.append(site.read_images()["IM000001"])

    assert rows_by_run[0]["study"] != rows_by_run[1]["study"]
    images = site.read_images()
    assert {row["frame_id"] for row in images.values()} == {row["frame_id"] for row in rows_by_run}
    assert {row["source"] for row in read_rows(site.output, "detections")} == set(images)
