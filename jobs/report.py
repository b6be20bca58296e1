"""`sonofleet report`: write the HTML report of a results directory or of a fleet's summary directory."""

import argparse

from jobs.common.arguments import add_moved_input_argument, make_int_parser, parse_location_argument
from jobs.common.entry_point import run_as_module
from jobs.common.terminal import ExitStatus, escape_text

_MAX_THUMBNAIL_LIMIT = 10**6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument(
        "directory",
        type=parse_location_argument,
        metavar="DIR",
        help="the --out directory of screen, or a fleet's summary directory",
    )
    parser.add_argument("--name", help="site name for the title (default: the directory's name)")
    add_moved_input_argument(parser)
    parser.add_argument(
        "--pictures",
        dest="max_new_thumbnails",
        type=make_int_parser(0, _MAX_THUMBNAIL_LIMIT),
        metavar="N",
        help="maximum number of new thumbnails to render (default: 5,000)",
    )


def run_command(options: argparse.Namespace) -> ExitStatus:
    """Write the report and print its path."""
    # Imported here to keep --help fast.
    from pipeline.fleet.summary import iterate_screening_summaries
    from pipeline.results.report.site import DEFAULT_MAX_NEW_THUMBNAILS, get_default_site_name, write_site_report
    from pipeline.results.store import ResultStore

    store = ResultStore(options.directory)
    if not store.has_results() and any(iterate_screening_summaries(options.directory)):
        # Imports scipy.stats, which a site's report does not need.
        from pipeline.fleet.report import write_fleet_report

        index_path = write_fleet_report(options.directory)
    else:
        thumbnail_limit = options.max_new_thumbnails
        index_path = write_site_report(
            store,
            options.name or get_default_site_name(options.directory),
            input_location=options.input,
            max_new_thumbnails=DEFAULT_MAX_NEW_THUMBNAILS if thumbnail_limit is None else thumbnail_limit,
        )
    print(escape_text(f"Report: {index_path}"))
    return ExitStatus.SUCCESS


if __name__ == "__main__":
    run_as_module("report")
