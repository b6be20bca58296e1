"""`sonofleet doctor`: check that this machine, or every site of a fleet, is ready to run.

Imports are inside functions to keep `--help` fast.
"""

import argparse
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from jobs.common.arguments import (
    add_cluster_arguments,
    add_fleet_arguments,
    parse_location_argument,
    validate_fleet_options,
)
from jobs.common.entry_point import run_as_module
from jobs.common.terminal import ExitStatus, escape_text
from pipeline.core.errors import ConfigError

if TYPE_CHECKING:
    from pipeline.fleet.summary import CheckResult

# Replaces each site's own timeout, which allows for hours of screening.
_SITE_TIMEOUT_MINUTES = 5
_EMBEDDED_ADDRESS = "local"
_RAY_FIX = "a cluster needs the same Ray and Python as this machine, and its token in RAY_AUTH_TOKEN"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Define the command's flags."""
    parser.add_argument(
        "--exam-protocol",
        type=parse_location_argument,
        metavar="FILE",
        help="check this exam protocol and its models (default: the bundled one)",
    )
    parser.add_argument("--exam-type", metavar="NAME", help="check that the exam protocol has this type")
    parser.add_argument(
        "--models", type=parse_location_argument, metavar="STORE", help="check the current models of this store"
    )
    add_fleet_arguments(parser, "check each site of this file, on its own nodes (default: check this machine)")
    add_cluster_arguments(parser)


def run_command(options: argparse.Namespace) -> ExitStatus:
    """Run the checks, and return `PARTIAL_FAILURE` if any fails."""
    routing_flags = {"exam_protocol": "--exam-protocol", "exam_type": "--exam-type", "models": "--models"}
    validate_fleet_options(options, {}, routing_flags)
    checks = _run_fleet_checks(options) if options.fleet else _run_machine_checks(options)
    if not options.json:
        _print_checks(checks)
    return ExitStatus.PARTIAL_FAILURE if any(check.has_failed for check in checks) else ExitStatus.SUCCESS


def _run_machine_checks(options: argparse.Namespace) -> list["CheckResult"]:
    from pipeline.fleet.health_checks import check_machine, check_routing, run_check
    from pipeline.models.registry import open_store
    from pipeline.screening.exam_protocol import AuditSettings, load_exam_protocol
    from pipeline.screening.model_selection import load_routed_models

    routing_checks = check_routing(
        lambda: AuditSettings(load_exam_protocol(options.exam_protocol), options.exam_type),
        lambda audit: load_routed_models(audit.protocol, open_store(options.models) if options.models else None),
    )
    return [*check_machine(), *routing_checks, run_check("Ray", lambda: _probe_ray(options.address), _RAY_FIX)]


def _probe_ray(ray_address: str | None) -> str:
    from actors.runtime.cluster import connect_to_ray

    with connect_to_ray(ray_address):
        from actors.fleet.cluster_checks import describe_cluster  # Imports Ray, which reads the environment just set.

        return describe_cluster()


def _run_fleet_checks(options: argparse.Namespace) -> list["CheckResult"]:
    from actors.fleet.task import SiteTask
    from jobs.common.fleet import load_fleet, run_fleet_task
    from pipeline.fleet.health_checks import check_fleet

    options.address = _choose_cluster_address(options)
    fleet = load_fleet(options)
    if not options.json and not all(site.has_dedicated_cluster for site in fleet.sites.values()):
        cluster = f"the Ray cluster at {options.address}" if options.address else "this machine alone, on a private Ray"
        print(escape_text(f"Checking {cluster}"), flush=True)
    timeout = {"timeout_minutes": _SITE_TIMEOUT_MINUTES}
    sites = {name: site.model_copy(update=timeout) for name, site in fleet.sites.items()}
    fleet = fleet.model_copy(update={"sites": sites})
    summary = run_fleet_task(fleet, SiteTask("doctor"), options, lambda _: "checked")
    return list(check_fleet(fleet, summary))


def _choose_cluster_address(options: argparse.Namespace) -> str | None:
    """Return the cluster on which the fleet would run, or None for an embedded one.

    On a node of a cluster, the nightly job runs on that cluster, so a check on an embedded Ray would prove nothing.
    """
    from actors.runtime.cluster import find_local_cluster
    from pipeline.fleet.config import load_fleet_config

    if options.address:
        return None if options.address == _EMBEDDED_ADDRESS else options.address
    try:
        load_fleet_config(options.fleet, options.site, single_machine=False)
    except ConfigError:
        # A file with relative paths is for one machine. Any other error is reported when the file is loaded again.
        return None
    # Only the shell of a cluster's operator has this variable set.
    return find_local_cluster(search_processes="RAY_AUTH_MODE" in os.environ)


def _print_checks(checks: Sequence["CheckResult"]) -> None:
    for check in checks:
        status = "FAIL" if check.has_failed else "ok"
        print(escape_text(f"{status:<4}  {check.subject}: {check.message}"))
        if check.has_failed:
            print(escape_text(f"      fix: {check.fix}"))
    failure_count = sum(check.has_failed for check in checks)
    print(f"{failure_count} to fix" if failure_count else "All checks passed")


if __name__ == "__main__":
    run_as_module("doctor")
