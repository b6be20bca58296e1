"""The fleet report in Chromium."""

import shutil
from datetime import UTC, date, datetime, timedelta

import pytest
from playwright.sync_api import expect

from pipeline.fleet.exam_counts import ExamCounts, PlaneCounts, StatusCounts
from pipeline.fleet.report import write_fleet_report
from pipeline.fleet.summary import FleetSummary, SiteSummary, save_summary
from tests.support.environment import REPOSITORY_ROOT

pytestmark = pytest.mark.slow

FIRST_RUN_TIME = datetime(2026, 3, 10, 2, tzinfo=UTC)
SECOND_RUN_TIME = FIRST_RUN_TIME + timedelta(days=1)
WEEKS = [date(2026, 3, 9) - timedelta(weeks=age) for age in range(12)]
DOWN_SITE = SiteSummary(state="down", error_message="<b>no response</b>")
A4_CONTENT_WIDTH_PX = 718


def make_routed_site(complete, incomplete, review=0, not_audited=0, weeks=WEEKS[:1], **fields):
    """Every audited exam requires a femur and an abdomen, and the incomplete ones lack the femur."""
    counts = StatusCounts(complete=complete, incomplete=incomplete, review=review, not_audited=not_audited)
    planes = {
        "abdomen": PlaneCounts(required=counts.audited),
        "femur": PlaneCounts(required=counts.audited, missing=incomplete),
    }
    exams = ExamCounts(stored=counts, updated=counts, planes=planes, weeks=dict.fromkeys(weeks, counts))
    return SiteSummary(state="done", exams=exams, model_ids_by_plane={"trans-ventricular": "a" * 16}, **fields)


def save_run(directory, ended_at, **sites):
    save_summary(FleetSummary(task="screen", ended_at=ended_at, sites=sites), directory)


@pytest.fixture
def open_fleet_report(browser, tmp_path):
    """A function that writes the report of `tmp_path`, and opens it at a given time. A page error fails the test."""
    page = browser.new_page()
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text))

    def open_page(time=SECOND_RUN_TIME):
        page.clock.set_fixed_time(time)
        page.goto(write_fleet_report(tmp_path).as_uri())
        return page

    yield open_page
    page.close()
    assert not errors


def read_cells(page, section_id, site_name=""):
    """Return the cells of a site's row, or by default of the fleet's."""
    texts = page.locator(f'#{section_id} tr[data-site="{site_name}"] td').all_text_contents()
    return [" ".join(text.split()) for text in texts]


def test_second_run_replaces_counts_of_first(tmp_path, open_fleet_report):
    save_run(tmp_path, FIRST_RUN_TIME, north=make_routed_site(5, 5), south=make_routed_site(1, 1))
    save_run(tmp_path, SECOND_RUN_TIME, north=make_routed_site(8, 1, 1, 3), south=make_routed_site(2, 8))
    page = open_fleet_report()

    assert read_cells(page, "exams", "north")[:6] == ["13", "8", "1", "1", "3", "80% 49% to 94%"]
    assert read_cells(page, "exams")[:6] == ["23", "10", "9", "1", "3", "50% 30% to 70%"]
    expect(page.locator("#totals b")).to_contain_text(["50%", "10", "9", "1", "3"])
    expect(page.locator("#planes thead th")).to_have_text(["Site", "femur not graded", "abdomen not graded"])
    assert read_cells(page, "planes") == ["45% 9 of 20", "0% 0 of 20"]
    assert read_cells(page, "exam-trend") == ["50% of 20"]
    expect(page.locator(".alert:visible")).to_have_count(0)


def test_site_that_is_down_shows_last_known_counts(tmp_path, open_fleet_report):
    save_run(tmp_path, FIRST_RUN_TIME, north=make_routed_site(1, 0), south=make_routed_site(3, 1))
    save_run(tmp_path, SECOND_RUN_TIME, north=make_routed_site(2, 0), south=DOWN_SITE, west=DOWN_SITE)
    page = open_fleet_report()

    expect(page.locator(".alert:visible")).to_have_text(
        [
            "south: down: <b>no response</b>. Its counts are the last known ones, of 2026-03-10 02:00 UTC.",
            "west: down: <b>no response</b>. It has not finished a run yet.",
        ]
    )
    expect(page.locator('#exams [data-site="south"] th')).to_contain_text("last known, 10 Mar")
    expected_coverage = "These totals include the last known counts of south. No exams are counted for west."
    expect(page.locator("#coverage")).to_have_text(expected_coverage)
    assert read_cells(page, "exams", "south")[:3] == ["4", "3", "1"]
    fleet_cells = read_cells(page, "exams")
    assert (fleet_cells[0], fleet_cells[-1]) == ("6", "2 0 incomplete")


def test_stale_report_and_omitted_site_are_flagged(tmp_path, open_fleet_report):
    save_run(tmp_path, FIRST_RUN_TIME - timedelta(days=5), south=make_routed_site(3, 1))
    save_run(tmp_path, FIRST_RUN_TIME, north=make_routed_site(0, 0, not_audited=2))
    page = open_fleet_report(FIRST_RUN_TIME + timedelta(hours=25))
    expect(page.locator(".alert:visible")).to_contain_text(["south: No run has included it since 2026-03-05"])
    expect(page.locator("#stale")).to_be_hidden()

    page = open_fleet_report(FIRST_RUN_TIME + timedelta(hours=27))
    expect(page.locator("#stale")).to_be_visible()


def test_version_1_and_single_model_sites_show_scans(tmp_path, open_fleet_report):
    shutil.copytree(REPOSITORY_ROOT / "tests" / "fixtures" / "v1" / "summary", tmp_path, dirs_exist_ok=True)
    east = SiteSummary(state="done", screened_count=8, standard_count=6, drifting_scanners=("0123abcd",))
    save_run(tmp_path, SECOND_RUN_TIME, east=east)
    page = open_fleet_report()

    expect(page.locator("h1")).to_have_text("Scan quality across all sites")
    expect(page.locator("#exams")).to_have_count(0)
    assert read_cells(page, "sites", "north")[1:] == ["one model 1b0ade021d3b006f", "3", "2", "1", "0", "0", "1"]
    assert read_cells(page, "scan-trend", "east")[0] == "75% of 8"
    expect(page.locator("main")).to_contain_text("east: scanner 0123abcd has drifted.")


@pytest.mark.parametrize(("media", "width_px"), [("screen", 800), ("print", A4_CONTENT_WIDTH_PX)])
def test_full_report_fits_width(media, width_px, tmp_path, open_fleet_report):
    scans = {"screened_count": 1500, "standard_count": 400, "ungraded_count": 1000}
    site = make_routed_site(900, 99, weeks=WEEKS, **scans)
    for age in range(14):
        save_run(tmp_path, SECOND_RUN_TIME - timedelta(days=age), **{f"hospital-{index}": site for index in range(15)})
    page = open_fleet_report()
    page.set_viewport_size({"width": width_px, "height": 900})
    page.emulate_media(media=media)

    assert read_cells(page, "scan-trend", "hospital-0") == ["80% of 500"] * 14
    expect(page.locator("#exams tbody tr:visible")).to_have_count(16)
    is_clipped = "node => node.scrollWidth > node.clientWidth || node.scrollHeight > node.clientHeight"
    assert not [table for table in page.locator(".scroll").all() if table.evaluate(is_clipped)]
    assert page.locator("html").evaluate("node => node.scrollWidth") <= width_px
