"""The site report in Chromium, on constructed results. The tests share one page and a few reports."""

import codecs
import csv
import io
import itertools
import re
import shutil
from dataclasses import replace
from datetime import UTC, date, datetime, timedelta

import pytest
from playwright.sync_api import expect
from scipy import stats

from pipeline.core.detections import Detections
from pipeline.core.records import PlaneAssessment, Reason, ReasonCode
from pipeline.results.report.site import write_site_report
from pipeline.results.store import ResultStore
from pipeline.screening.protocol import PlaneProtocol
from tests.support.exams import (
    ANOMALY_PLANES,
    GROWTH_PLANES,
    ROUTED_CONFIG,
    SINGLE_MODEL_CONFIG,
    make_exam,
    make_frame,
    make_image,
)
from tests.support.report_pages import load_report, open_checked_page
from tests.support.simulated_results import append_results, write_simulated_exams

pytestmark = pytest.mark.slow

FIRST_RUN_AT = datetime(2026, 3, 2, 2, tzinfo=UTC)
SECOND_RUN_AT = FIRST_RUN_AT + timedelta(hours=3)
FEBRUARY_DATE = date(2026, 2, 27)
FORMULA_OPERATOR = '=1+1;"<b>Ü</b>'
# Worst first. The qualities of POOR-B and POOR-A are both displayed as 25.
LATEST_ACCESSIONS = ["GAPS", "POOR-B", "POOR-A", "UNCLEAR", "UNKNOWN", "LATE"]
CROWDED_CLASSES = tuple(f"structure {index}" for index in range(8))


def make_tagged_exam(number, accession, frames, description="anomaly", operator="Sonographer A", **tags):
    return make_exam(f"1.2.{number}", frames, description=description, accession=accession, operator=operator, **tags)


def make_anomaly_frames(verdict, quality):
    return [make_frame("trans-ventricular", verdict, quality=quality), *ANOMALY_PLANES[1:]]


def write_report(directory):
    write_site_report(ResultStore(directory), "site")
    return directory


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Two runs. The exam LATE gets its last plane in the second."""
    directory = tmp_path_factory.mktemp("site")
    late_exam = make_tagged_exam(1, "LATE", GROWTH_PLANES, "growth")
    february_exam = make_tagged_exam(2, "EARLY", make_anomaly_frames("standard", 0.9), date=FEBRUARY_DATE)
    append_results(directory / "first", [*late_exam[:2], *february_exam], FIRST_RUN_AT)
    shutil.copytree(write_report(directory / "first"), directory / "second")
    images = [
        late_exam[2],
        *make_tagged_exam(3, "POOR-A", make_anomaly_frames("non-standard", 0.2504)),
        *make_tagged_exam(4, "POOR-B", [*make_anomaly_frames("non-standard", 0.2501), "other", "cervix"]),
        *make_tagged_exam(5, "GAPS", GROWTH_PLANES[:1], "growth", "Sonographer B", station="US2"),
        *make_tagged_exam(6, "UNCLEAR", make_anomaly_frames("review", 0.6), operator="Sonographer B"),
        *make_tagged_exam(7, "UNKNOWN", ["abdomen"], "OB <scan>", FORMULA_OPERATOR),
        make_image("untagged.png", None, "femur"),
    ]
    append_results(directory / "second", images, SECOND_RUN_AT)
    return write_report(directory / "second")


@pytest.fixture(scope="module")
def large_site(tmp_path_factory):
    directory = tmp_path_factory.mktemp("large")
    write_simulated_exams(directory, exam_count=560, day_count=8)
    return write_report(directory)


@pytest.fixture(scope="module")
def single_model_site(tmp_path_factory):
    """With `--model`: coincident boxes, of which one barely counts; another plane; and a split screen."""
    directory = tmp_path_factory.mktemp("single")
    class_count = len(CROWDED_CLASSES)
    protocol = PlaneProtocol(title="Crowded", structures={name: {"least_score": 0.1} for name in CROWDED_CLASSES})
    fields = {"classes": CROWDED_CLASSES, "max_per_class": (1,) * class_count, "protocol": protocol}
    scores = [0.875] * (class_count - 1) + [0.125]
    detections = Detections.from_arrays([(70, 50, 76, 56)] * class_count, scores, range(class_count))
    reason = Reason(ReasonCode.OTHER_PLANE, "shows another plane: abdomen")
    assessment = PlaneAssessment("non-standard", 0.01, (reason,), CROWDED_CLASSES[:1], 0, None)
    images = [
        make_image("crowded.png", "1.2.8", replace(make_frame("trans-ventricular"), detections=detections)),
        make_image(
            "abdomen.png", "1.2.8", replace(make_frame("abdomen"), assessment=assessment, detections=detections)
        ),
    ]
    split_boxes = Detections.from_arrays([(10, 10, 30, 30)] * 2 + [(90, 10, 110, 30)], [0.9, 0.8, 0.5], [0] * 3)
    split_frame = replace(make_frame("trans-ventricular", second_plane="femur"), detections=split_boxes)
    images.append(make_image("split.png", None, split_frame))
    append_results(directory, images, FIRST_RUN_AT, SINGLE_MODEL_CONFIG.model_copy(update=fields))
    return write_report(directory)


@pytest.fixture(scope="module")
def shared_page(browser):
    with open_checked_page(browser) as page:
        yield page


@pytest.fixture
def page(shared_page):
    yield shared_page
    shared_page.emulate_media(media="null")
    shared_page.set_viewport_size({"width": 1440, "height": 900})


def locate_accessions(page):
    return page.locator("#exam-list td.name a")


def locate_exam_row(page, accession):
    return page.locator("#exam-list tbody tr", has=page.get_by_text(accession, exact=True))


def get_cell_texts(row):
    return row.locator("th, td").all_text_contents()


def download_csv(page, selector):
    with page.expect_download() as download:
        page.click(selector)
    content = download.value.path().read_bytes()
    assert content.startswith(codecs.BOM_UTF8)
    return list(csv.DictReader(io.StringIO(content.decode("utf-8-sig"), newline="")))


def test_worklist_has_a_cell_for_each_required_plane_in_exact_quality_order(page, site):
    load_report(page, site)
    expect(locate_accessions(page)).to_have_text(LATEST_ACCESSIONS)
    expect(page.locator("#untagged-note")).to_contain_text("1 file without a DICOM study")
    expect(locate_exam_row(page, "GAPS").locator(".state")).to_have_text(
        ["✓Recognized, not graded", "✕No image", "✕No image"]
    )
    poor_row = locate_exam_row(page, "POOR-A")
    expect(poor_row.locator("[data-plane=trans-ventricular]")).to_have_text("!Non-standard")
    expect(poor_row.locator(".reasons")).to_have_text("Trans-ventricular: CSP not seen")
    page.click("#exam-list [data-sort=quality]")
    expect(locate_accessions(page).first).to_have_text("POOR-B")
    page.click("#exam-list [data-sort=quality]")
    assert locate_accessions(page).all_text_contents()[:3] == ["UNCLEAR", "POOR-A", "POOR-B"]

    page.click("nav [data-view=images]")
    expect(page.locator("#list td.name > span").first).to_have_text("1.2.4/0.png")


def test_second_run_completes_an_exam(page, site):
    load_report(page, site.with_name("first"))
    expect(locate_exam_row(page, "LATE").locator(".status, .reasons")).to_have_text(["✕ Incomplete", "Femur: no image"])
    load_report(page, site)
    expect(page.locator("#subtitle")).to_contain_text("Latest run: 2 Mar 2026, 05:00 UTC")
    expect(locate_exam_row(page, "LATE").locator(".status")).to_have_text("✓ Complete")
    expect(locate_exam_row(page, "EARLY")).to_have_count(0)
    locate_exam_row(page, "LATE").click()
    expect(page.locator("#required-planes button.card")).to_have_count(3)


def test_search_covers_accession_reason_sonographer_and_file_name(page, site):
    load_report(page, site)
    expected_by_query = {
        "poor-a": ["POOR-A"],
        "csp not clear": ["UNCLEAR"],
        "sonographer b": ["GAPS", "UNCLEAR"],
        "1.2.4/6.png": ["POOR-B"],
        "early": [],
    }
    for query, expected_accessions in expected_by_query.items():
        page.fill("[name=search]", query)
        expect(locate_accessions(page)).to_have_text(expected_accessions)
    page.get_by_role("link", name="Show all dates: 1 more exam").click()
    expect(locate_accessions(page)).to_have_text(["EARLY"])

    page.click("nav [data-view=images]")
    for query, expected_names in {"unknown": ["1.2.7/0.png"], "not clear": ["1.2.6/0.png"]}.items():
        page.fill("[name=search]", query)
        expect(page.locator("#list td.name > span")).to_have_text(expected_names)


def test_reload_back_and_links_agree_with_the_controls(page, site):
    def expect_filters(status, search, accessions):
        expect(page.locator("[name=status]")).to_have_value(status)
        expect(page.locator("[name=search]")).to_have_value(search)
        expect(locate_accessions(page)).to_have_text(accessions)

    load_report(page, site)
    page.select_option("[name=status]", "incomplete")
    page.locator("[name=search]").press_sequentially("poor")
    page.reload()
    expect_filters("incomplete", "poor", ["POOR-B", "POOR-A"])
    locate_exam_row(page, "POOR-A").locator("[data-plane=femur]").click()
    exam_fragment = page.url.partition("#")[2]
    page.go_back()
    expect_filters("incomplete", "poor", ["POOR-B", "POOR-A"])
    page.go_back()
    expect_filters("incomplete", "", ["GAPS", "POOR-B", "POOR-A"])
    page.go_back()
    expect_filters("", "", LATEST_ACCESSIONS)

    load_report(page, site, exam_fragment)
    expect(page.locator("#exam-title")).to_contain_text("POOR-A")
    expect(page.locator("#exam-position")).to_have_text("2 of 2")
    expect(page.locator("#viewer-plane")).to_have_text("Femur")

    load_report(page, site, "view=constructor&status=bogus&sort=toString&from=soon&operator=Nobody")
    expect_filters("", "", [])
    expect(page.locator("[name=operator]")).to_have_value("Nobody")
    load_report(page, site, "view=exam&exam=9")
    expect(page.locator("#exam-title")).to_have_text("This report has no such exam")


def test_tiles_follow_the_filters_show_ties_and_count_unclear_structures(page, site):
    load_report(page, site)
    tile_values = page.locator("#exam-tiles b")
    expect(tile_values).to_have_text(["20%", "3", "1", "1", "Trans-ventricular", "CSP (trans-ventricular)"])
    expect(page.locator("#exam-tiles .tile").last).to_contain_text("3 exams")
    page.select_option("[name=operator]", "Sonographer B")
    tied_planes = "Abdomen, Femur, Trans-ventricular"
    expect(tile_values).to_have_text(["0%", "1", "1", "0", tied_planes, "CSP (trans-ventricular)"])
    expect(page.locator("#exam-tiles")).to_contain_text("most often lacking: 1 exam each")
    page.click("nav [data-view=images]")
    expect(page.locator("#image-tiles b")).to_have_text(["0%", "0", "1", "5", "CSP"])


def test_statistics_match_scipy_and_link_to_their_exams(page, site):
    load_report(page, site, "view=statistics")
    completeness = stats.binomtest(2, 4).proportion_ci(method="wilson")
    quality = stats.ttest_1samp([0.9, 0.2504, 0.2501, 0.6], 0).confidence_interval()
    rows = {row["sonographer"]: row for row in download_csv(page, "#by-sonographer button")}
    actual = [float(rows["Sonographer A"][f"completeness_{bound}"]) for bound in ("low", "high")]
    assert actual == pytest.approx(completeness, abs=1e-4)
    actual = [float(rows["All exams"][f"quality_{bound}"]) for bound in ("low", "high")]
    assert actual == pytest.approx([max(0, quality.low), min(1, quality.high)], abs=1e-4)
    expected_cells = ["Sonographer A", "4", "50% (15–85)", "2", "0", "0", "3", "47 (0–100)", "Trans-ventricular (2)"]  # noqa: RUF001
    assert get_cell_texts(page.locator("#by-sonographer tr", has_text="Sonographer A")) == expected_cells
    expect(page.locator("#by-month tbody th")).to_have_text(["February 2026", "March 2026"])
    expect(page.locator("#by-scanner tbody th")).to_have_text(["US1 (Maker)", "US2 (Maker)"])

    page.fill("[name=to]", str(FEBRUARY_DATE))
    [month, _total] = download_csv(page, "#by-month button")
    assert (month["month"], month["audited_exams"], month["quality_low"]) == ("February 2026", "1", "")
    page.get_by_role("link", name="February 2026").click()
    expect(locate_accessions(page)).to_have_text(["EARLY"])


def test_worklist_csv_is_filtered_and_escapes_formulas(page, site):
    load_report(page, site)
    rows = download_csv(page, "#export-exams")
    assert [row["accession"] for row in rows] == LATEST_ACCESSIONS
    assert rows[4]["sonographer"] == f"'{FORMULA_OPERATOR}"
    page.select_option("[name=missing]", "femur")
    [row] = download_csv(page, "#export-exams")
    assert row["missing_planes"] == "abdomen; femur"
    assert (row["trans-thalamic"], row["femur"]) == ("recognized, not graded", "no image")


def test_keyboard_alone_opens_an_exam_and_returns_to_its_row(page, site):
    def press_keys(*keys):
        for key in keys:
            page.keyboard.press(key)

    load_report(page, site)
    for _ in range(40):
        if not page.locator("#exam-list tr:focus").count():
            press_keys("Tab")
    press_keys("ArrowDown", "Enter")
    expect(page.locator("#exam-title:focus")).to_have_text("POOR-B ✕ Incomplete")
    expect(page.locator("#viewer-verdict")).to_have_text("! Non-standard CSP not seen")
    expect(page.locator("#required-planes strong")).to_have_text([plane.capitalize() for plane in ANOMALY_PLANES])
    expect(page.locator("#other-planes strong, #other-images strong")).to_have_text(["Cervix", "Other view"])
    # Previous exam, Next exam and the first plane come first.
    press_keys(*["Tab"] * 4, "Enter")
    expect(page.locator("#viewer-plane")).to_have_text("Trans-cerebellar")
    expect(page.locator("#viewer-verdict")).to_contain_text("Recognized, not graded")
    press_keys("Escape")
    expect(page.locator("#exam-list tr:focus td.name a")).to_have_text("POOR-B")


def test_not_audited_exams_give_the_cause_and_the_remedy(page, site, single_model_site):
    load_report(page, site, "view=exam&exam=1.2.7")
    expect(page.locator("#exam-notice")).to_have_text(re.compile("“OB <scan>”.* match no exam type.*--exam-type"))
    load_report(page, single_model_site, "view=exam&exam=1.2.8")
    expect(page.locator("#exam-notice")).to_have_text(re.compile("single model.*sonofleet screen without --model"))
    expect(page.locator("#other-images strong").first).to_have_text("Abdomen, not trans-ventricular")


def test_frame_of_another_plane_has_no_boxes_or_missing_structures(page, single_model_site):
    load_report(page, single_model_site)
    expect(page.locator("#viewer-verdict")).to_contain_text("Shows another plane: abdomen")
    expect(page.locator("#legend li, .box")).to_have_count(0)
    expect(page.locator("#image-tiles b").last).to_have_text("None")


def test_labels_do_not_overlap_and_the_legend_has_every_counted_structure(page, single_model_site):
    load_report(page, single_model_site, "search=crowded")
    expect(page.locator("#legend b")).to_have_text(["87%"] * 7 + ["12%"])
    expect(page.locator(".box:not(.low-confidence)")).to_have_count(8)
    get_bounds = "elements => elements.map(element => element.getBoundingClientRect().toJSON())"
    box_widths = []
    for key in ("0", "+", "+", "0"):
        page.press("#frame-canvas", key)
        box_widths.append(float(page.locator(".box").first.get_attribute("width")))
        labels = page.eval_on_selector_all(".box-label text", get_bounds)
        assert len(labels) == 8
        for first, second in itertools.combinations(labels, 2):
            overlaps_x = first["left"] < second["right"] and second["left"] < first["right"]
            assert not (overlaps_x and first["top"] < second["bottom"] and second["top"] < first["bottom"])
    assert [width / box_widths[0] for width in box_widths] == pytest.approx([1, 1.5, 2.25, 1])


def test_split_screen_shows_the_top_box_of_each_pane(page, single_model_site):
    load_report(page, single_model_site, "search=split")
    expect(page.locator("#viewer-note")).to_contain_text("Split screen: femur and trans-ventricular")
    assert len(set(page.eval_on_selector_all(".box", "boxes => boxes.map(box => box.x.baseVal.value)"))) == 2
    expect(page.locator(".box")).to_have_count(2)


def test_selected_image_is_on_screen_at_800_px(page, site):
    page.set_viewport_size({"width": 800, "height": 600})
    for fragment, selector in (("view=images", "#list tbody tr"), ("view=exam&exam=1.2.4", "button.card")):
        load_report(page, site, fragment)
        for target in (page.locator(selector).last, page.locator(selector).first):
            target.click()
            expect(page.locator("#frame-canvas")).to_be_in_viewport(ratio=0.99)
    for view in ("exams", "statistics", "images"):
        page.click(f"nav [data-view={view}]")
        assert page.evaluate("document.documentElement.scrollWidth") <= 800


def test_print_holds_every_filtered_row(page, large_site):
    load_report(page, large_site, "period=all&type=growth")
    page.select_option("[name=operator]", "Sonographer D")
    row_count = int(page.locator("#exam-pager .count").inner_text().rpartition(" ")[2])
    assert row_count > 25
    expect(locate_accessions(page)).to_have_count(25)
    page.evaluate("addEventListener('beforeprint', () => window.printed = document.querySelectorAll('td.name').length)")
    page.pdf()
    assert page.evaluate("window.printed") == row_count
    expect(locate_accessions(page)).to_have_count(25)
    page.emulate_media(media="print")
    expect(locate_accessions(page)).to_have_count(row_count)
    expect(page.locator("#filter-summary:visible")).to_contain_text("Exam type: Growth · Sonographer: Sonographer D")


def test_drift_alert_names_its_plane_and_models_are_listed(page, large_site):
    load_report(page, large_site, "view=models")
    expect(page.locator("#drift-alerts strong")).to_have_text(["ROOM2 (Synthetic) has changed in the femur plane"])
    model_ids = page.locator("#models-view td:nth-child(2)").all_text_contents()
    assert sorted(model_ids) == sorted(config.model_id for config in ROUTED_CONFIG.list_configs())


def test_stale_notice_follows_the_viewers_clock(browser, site):
    with open_checked_page(browser) as page:
        page.clock.install(time=SECOND_RUN_AT + timedelta(hours=25))
        load_report(page, site)
        expect(page.locator("#stale-notice")).to_be_hidden()
        page.clock.fast_forward("48:00:00")
        expect(page.locator("#stale-notice:visible")).to_contain_text("screened 3 days ago")


def test_missing_thumbnails_and_scripts_have_a_message(browser, site, tmp_path, monkeypatch):
    with open_checked_page(browser, allowed_error="ERR_FILE_NOT_FOUND") as page:
        load_report(page, site, "view=exam&exam=1.2.7")
        expect(page.locator("#thumbnail-message:visible")).to_contain_text("No thumbnail was drawn")
        expect(page.locator(".preview")).to_have_text("No thumbnail")

        shutil.copytree(site, tmp_path, dirs_exist_ok=True)
        monkeypatch.setattr(
            "pipeline.results.report.site.write_thumbnails",
            lambda _bundle, _reader, frames, _limit: ["pictures/deleted.jpg"] * len(frames),
        )
        load_report(page, write_report(tmp_path), "view=exam&exam=1.2.7")
        expect(page.locator("#thumbnail-message:visible")).to_contain_text("file is missing")
        expect(page.locator(".preview")).to_have_text("Thumbnail file missing")

        shutil.rmtree(tmp_path / "report" / "data")
        page.click("nav [data-view=images]")
        expect(page.locator("#load-error")).to_be_visible()


def test_old_exam_keeps_the_best_frame_of_each_plane(page, site, tmp_path, monkeypatch):
    shutil.copytree(site, tmp_path, dirs_exist_ok=True)
    append_results(tmp_path, make_tagged_exam(9, "NEW", ["other"]), SECOND_RUN_AT + timedelta(days=1))
    monkeypatch.setattr("pipeline.results.report.frames.MAX_RECENT_FRAMES", 1)
    load_report(page, write_report(tmp_path), "view=exam&exam=1.2.4")
    expect(page.locator("button.card")).to_have_count(6)
    expect(page.locator("#viewer-title")).to_have_text("1.2.4/0.png")
    expect(page.locator("#exam-unlisted")).to_be_visible()


def test_texts_sort_alphabetically_and_numbers_in_them_numerically(page, tmp_path, monkeypatch):
    scanner_ids = {"US9": "abcdef01", "US10": "12345678"}
    monkeypatch.setattr("pipeline.results.serialization._compute_scanner_id", lambda tags, _: scanner_ids[tags.station])
    images = [
        *make_tagged_exam(1, "B1", ["femur"], station="US10"),
        *make_tagged_exam(2, "A10", ["femur"], station="US9"),
        *make_tagged_exam(3, "a9", ["femur"], station="US9"),
    ]
    append_results(tmp_path, images, FIRST_RUN_AT)
    load_report(page, write_report(tmp_path), "sort=accession")
    expect(locate_accessions(page)).to_have_text(["a9", "A10", "B1"])
    expect(page.locator("[name=scanner] option")).to_have_text(["All", "US9 (Maker)", "US10 (Maker)"])


def test_exam_without_frames_in_the_report_is_not_said_to_lack_descriptions(page, tmp_path, monkeypatch):
    append_results(tmp_path, make_tagged_exam(1, "OLD", ["other"], "growth anomaly"), FIRST_RUN_AT)
    append_results(tmp_path, make_tagged_exam(2, "NEW", ["other"], None), SECOND_RUN_AT)
    monkeypatch.setattr("pipeline.results.report.frames.MAX_RECENT_FRAMES", 1)
    load_report(page, write_report(tmp_path), "view=exam&exam=1.2.1")
    expect(page.locator("#exam-notice")).to_contain_text("Its DICOM descriptions match more than one exam type.")
    load_report(page, tmp_path, "view=exam&exam=1.2.2")
    expect(page.locator("#exam-notice")).to_contain_text("It has no DICOM description")
