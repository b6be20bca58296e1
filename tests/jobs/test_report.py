"""`report` in a real browser, on results of `--model`, which are reported frame by frame."""

import re

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from pipeline.data.masking import MASKING_VERSION
from tests.support.commands import call_sonofleet, run_sonofleet
from tests.support.report_pages import load_report, open_checked_page
from tests.support.results import read_rows
from tests.support.sample_site import (
    FORMULA_NAME,
    MARKUP_NAME,
    SCREENSHOT,
    create_sample_site,
)
from tests.support.screening import screen_locally
from tests.support.simulated_results import write_simulated_results

pytestmark = pytest.mark.slow

CINE_FRAME_NAME = "cine.dcm · frame 2 of 2"


@pytest.fixture(scope="module")
def results_directory(tmp_path_factory):
    return create_sample_site(tmp_path_factory)


@pytest.fixture
def open_report(browser):
    with open_checked_page(browser) as page:
        yield lambda directory: load_report(page, directory)


def locate_frame_names(page):
    return page.locator("#list tbody td.name > span")


def test_worklist_is_sorted_worst_first_and_escapes_markup(results_directory, open_report):
    page = open_report(results_directory)
    expect(page.locator("h1")).to_have_text("Scan quality: <i>North</i>")
    expect(locate_frame_names(page)).to_have_count(4)
    assert locate_frame_names(page).all_inner_texts()[:2] == [MARKUP_NAME, CINE_FRAME_NAME]
    expect(page.locator("#image-tiles")).to_contain_text("2 of 4 graded images")
    expect(page.locator("#scanners")).to_contain_text("<b>ROOM</b> (Synthetic Phantom)")
    expect(page.locator("#failed-view tbody")).to_have_text("broken.dcmThe content is not a DICOM file")
    expect(page.locator("#models-view tbody")).to_contain_text(read_rows(results_directory, "images")[0]["model"])


def test_worklist_filters_and_sorts(results_directory, open_report):
    page = open_report(results_directory)
    page.get_by_role("button", name="File", exact=True).click()
    expect(locate_frame_names(page)).to_have_text([MARKUP_NAME, FORMULA_NAME, CINE_FRAME_NAME, "good.dcm"])
    for name, option, row_count in (("show", "all", 5), ("show", "study", 3), ("verdict", "standard", 2)):
        page.select_option(f"[name={name}]", option)
        expect(locate_frame_names(page)).to_have_count(row_count)
    page.fill("[name=search]", "GOOD")
    expect(locate_frame_names(page)).to_have_text(["good.dcm"])
    page.select_option("[name=structure]", "Spine")
    expect(page.locator("#image-hint")).to_have_text("No image matches these filters.")


def test_keyboard_selects_a_frame_and_toggles_its_heatmap(results_directory, open_report):
    page = open_report(results_directory)
    page.locator("#export-images:visible").focus()
    for key in (*["Tab"] * 6, "ArrowDown"):
        page.keyboard.press(key)
    expect(page.locator("#viewer-title")).to_have_text(CINE_FRAME_NAME)
    expect(page.locator("#viewer-verdict")).to_contain_text("Descending aorta not seen")
    expect(page.locator("#legend .missing")).to_have_text("Descending aorta (DAO)not seen")
    expect(page.locator("#frame-canvas .box:not(.low-confidence)")).to_have_count(9)
    expect(page.locator("#frame-canvas .heatmap-kernel")).to_have_count(0)
    # The exam link, the image, three zoom buttons and two checkboxes.
    for key in (*["Tab"] * 7, "Space"):
        page.keyboard.press(key)
    assert page.locator("#frame-canvas .heatmap-kernel").count() >= 18
    thumbnail_url = page.locator("#frame-canvas image").get_attribute("href")
    assert (results_directory / "report" / thumbnail_url).exists()


def test_print_layout_hides_controls(results_directory, open_report):
    page = open_report(results_directory)
    expect(page.locator("#frame-canvas")).to_be_visible()
    page.emulate_media(media="print")
    expect(page.locator("nav")).to_be_hidden()
    expect(page.locator("#frame-canvas")).to_be_visible()
    assert 1 <= len(re.findall(rb"/Type /Page\b", page.pdf())) <= 3


def test_thumbnails_and_stored_files_contain_no_patient_identifiers(results_directory):
    rows = read_rows(results_directory, "images")
    [digest] = [row["digest"] for row in rows if row["source"] == "good.dcm"]
    thumbnail = np.array(Image.open(results_directory / "report" / "pictures" / f"{digest}-0-m{MASKING_VERSION}.jpg"))
    for banner_rows in (slice(None, 60), slice(520, None)):
        assert SCREENSHOT[banner_rows].max() == 255
        assert thumbnail[banner_rows].max() == 0
    assert thumbnail[250:350].mean() > 0
    assert not [path for path in results_directory.rglob("*.*") if b"SECRET" in path.read_bytes()]
    assert "SECRET" not in str(rows)
    assert "19870615" not in str(rows)


def test_large_report_has_pagination_trends_and_a_drift_alert(tmp_path, open_report):
    write_simulated_results(tmp_path, frame_count=3000, day_count=20)
    call_sonofleet("report", tmp_path)
    page = open_report(tmp_path)
    expect(page.locator("#image-pager .count")).to_have_text("1\N{EN DASH}12 of 150")
    page.select_option("[name=period]", "all")
    page.get_by_role("button", name="Next").click()
    expect(page.locator("#image-pager .count")).to_have_text("13\N{EN DASH}24 of 3,000")
    expect(page.locator(".trend circle")).to_have_count(3 * 20)
    expect(page.locator("#drift-alerts")).to_have_text(
        re.compile("ROOM2 .* has changed .* confidence .* sonofleet adapt")
    )


def test_report_without_screened_frames_lists_the_failures(tmp_path, open_report):
    (tmp_path / "empty.png").touch()
    screen_locally(tmp_path / "empty.png", tmp_path / "out")
    run_sonofleet("report", tmp_path / "out")
    page = open_report(tmp_path / "out")
    expect(page.locator("h1")).to_have_text("Scan quality: out")
    expect(page.locator("#viewer")).to_be_hidden()
    expect(page.locator("#failed-view tbody")).to_contain_text("empty.png")
    expect(page.locator("#failed-view")).to_be_visible()
