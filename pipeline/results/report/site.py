"""A site's report. It shows images and file names, so it stays at the site."""

import logging
from datetime import UTC, datetime

from pipeline.results.exams import read_exams
from pipeline.results.queries import read_configs
from pipeline.results.report.bundle import ReportBundle, get_index_path
from pipeline.results.report.drift_alerts import DRIFT_ALERT_COLUMNS, build_drift_alerts
from pipeline.results.report.exams import encode_exams, list_exam_file_names
from pipeline.results.report.frames import MAX_RECENT_FRAMES, encode_frame_list, read_report_frames
from pipeline.results.report.latest_run import find_latest_run
from pipeline.results.report.overview import OVERVIEW_COLUMNS, build_overview
from pipeline.results.report.thumbnails import write_thumbnails
from pipeline.results.report.viewer import FRAMES_PER_DETAIL_SCRIPT, describe_config, write_detail_scripts
from pipeline.results.schema import IS_SCREENED
from pipeline.results.source_frames import SourceFrameReader
from pipeline.results.store import ResultStore
from pipeline.storage.paths import Location, resolve_address, translate_io_errors

logger = logging.getLogger(__name__)

DEFAULT_MAX_NEW_THUMBNAILS = 5000

# In dependency order. They are classic scripts, since a `file:` page may not load modules.
_SCRIPT_NAMES = (
    *("dom", "format", "state", "data", "csv", "intervals", "filters", "paged_table", "tiles", "overlays", "viewer"),
    *("exams", "exam_page", "statistics", "scanners", "frames", "overview", "main"),
)


def has_report(store: ResultStore) -> bool:
    """Whether a report has been written for `store`."""
    with translate_io_errors(store.directory, "read the results"):
        return get_index_path(store.directory).exists()


def get_default_site_name(results_directory: Location) -> str:
    """Return the last component of the directory's address."""
    return resolve_address(results_directory).rpartition("/")[2] or "results"


def write_site_report(
    store: ResultStore,
    site_name: str,
    *,
    input_location: Location | None = None,
    adapt_command: str | None = None,
    max_new_thumbnails: int = DEFAULT_MAX_NEW_THUMBNAILS,
) -> Location:
    """Write or update `report/` in the results directory.

    Args:
        store: The results.
        site_name: Shown in the title.
        input_location: Overrides the recorded input directory, for when the files have moved.
        adapt_command: The command that a drift alert recommends. By default, one for a single machine.
        max_new_thumbnails: Limits the frames that are decoded. Thumbnails of earlier reports are kept.

    Returns:
        The path of `index.html`.

    Raises:
        DataError: If the store has no results.
    """
    store.require_results()
    exams = read_exams(store)
    images = store.read_table("images", list(dict.fromkeys([*OVERVIEW_COLUMNS, *DRIFT_ALERT_COLUMNS])))
    screened = images.filter(IS_SCREENED)
    configs = read_configs(store, screened["setup"].unique().to_pylist())
    latest_run = find_latest_run(screened["screened_at"])
    frames = read_report_frames(store, screened["screened_at"], exams)

    bundle = ReportBundle(store.directory)
    thumbnail_urls = write_thumbnails(bundle, SourceFrameReader(store, input_location), frames, max_new_thumbnails)
    # The `Report` type of main.js.
    report_data = {
        **build_overview(images, configs),
        **encode_exams(exams, frames, latest_run),
        "generatedAt": datetime.now(UTC).isoformat(),
        "latestRun": latest_run and {"start": latest_run.start.isoformat(), "end": latest_run.end.isoformat()},
        "driftAlerts": build_drift_alerts(store, screened, configs, adapt_command),
        "configs": {config_id: describe_config(config) for config_id, config in configs.items()},
        "unlistedFrameCount": max(0, len(screened) - MAX_RECENT_FRAMES),
        "frameListScript": bundle.add_data_script("registerData", encode_frame_list(frames, latest_run)),
        "examFileNamesScript": bundle.add_data_script("registerData", list_exam_file_names(exams, frames)),
        "detailScripts": write_detail_scripts(bundle, store, frames, thumbnail_urls, configs),
        "framesPerDetailScript": FRAMES_PER_DETAIL_SCRIPT,
    }
    script_urls = [bundle.add_asset(f"{name}.js") for name in _SCRIPT_NAMES]
    script_urls.append(bundle.add_data_script("renderReport", report_data))
    index_path = bundle.publish_page(
        "site.html", script_urls=script_urls, site_name=site_name, site_stylesheet_url=bundle.add_asset("site.css")
    )
    logger.info("wrote %s with %d exams and %d frames", index_path, len(exams), len(frames))
    return index_path
