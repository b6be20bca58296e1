"""The checks of `sonofleet doctor` that need no Ray. Every result holds public text only, so it may leave a site."""

import errno
import functools
import importlib
import logging
import platform
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path

from pipeline.core.errors import ConfigError, ErrorCode, SonofleetError, get_public_message
from pipeline.core.settings import ScreenSettings
from pipeline.data.sources import create_input_source
from pipeline.fleet.config import FleetConfig, SiteConfig
from pipeline.fleet.summary import MAX_MESSAGE_LENGTH, CheckResult, FleetSummary, SiteSummary, get_package_version
from pipeline.models.artifact import read_model
from pipeline.models.registry import BUNDLED_DIRECTORY, list_bundled_models, open_model
from pipeline.results.store import ResultStore
from pipeline.screening.exam_protocol import AuditSettings
from pipeline.screening.model_set import ModelSet
from pipeline.storage.paths import (
    Location,
    is_local,
    list_names,
    parse_location,
    remove_file,
    translate_io_errors,
    write_bytes,
)

logger = logging.getLogger(__name__)

_MIN_FREE_DISK_BYTES = 2**30
_MIN_SHARED_MEMORY_BYTES = 512 * 2**20
_SHARED_MEMORY_DIRECTORY = Path("/dev/shm")
_GPU_DEVICE_FILE = Path("/dev/nvidia0")

DETECTOR_FIX = "install torch and torchvision from one release, built for this GPU and its driver"
_REINSTALL_FIX = "reinstall sonofleet in a new virtual environment"
_CREDENTIALS_FIX = "set the site's s3 profile or key variables, or the AWS variables, where its Ray nodes start"
# These causes have the same fix whichever check meets them.
_FIXES_BY_ERROR_CODE = {
    ErrorCode.CREDENTIALS_MISSING: _CREDENTIALS_FIX,
    ErrorCode.CREDENTIALS_REJECTED: _CREDENTIALS_FIX,
    ErrorCode.STORAGE_UNAVAILABLE: "start the S3 server, or correct s3.endpoint",
}
_FIXES_BY_SITE_STATE = {
    "down": "start its Ray nodes, and check the address and the firewall",
    "unschedulable": "start a node there with `infra/start-node.sh worker`, which sets its site label",
    "timed out": "check the load on its nodes and its S3 server",
    "failed": "correct its `cluster` settings, and install this version of sonofleet on its nodes",
}


def run_check(subject: str, probe: Callable[[], str], default_fix: str) -> CheckResult:
    """Run one check, and convert any exception to a failed result.

    Args:
        subject: What is checked.
        probe: Returns a public description of what it observed, or raises.
        default_fix: The fix to report, unless the error's code has a more specific one.
    """
    try:
        return CheckResult(subject=subject, message=probe())
    except Exception as error:
        logger.warning("the %s check failed", subject, exc_info=True)
        code = error.code if isinstance(error, SonofleetError) else ErrorCode.INTERNAL
        fix = _FIXES_BY_ERROR_CODE.get(code, default_fix)
        return CheckResult(subject=subject, message=get_public_message(error)[:MAX_MESSAGE_LENGTH], fix=fix)


def check_machine() -> Iterator[CheckResult]:
    """Check this machine's libraries, bundled models and free space."""
    yield CheckResult(subject="sonofleet", message=f"{get_package_version()} on Python {platform.python_version()}")
    yield run_check("detector", _probe_torch, DETECTOR_FIX)
    yield run_check("decoders", _probe_decoders, _REINSTALL_FIX)
    yield run_check("bundled models", _probe_bundled_models, _REINSTALL_FIX)
    yield run_check(
        "temporary directory", lambda: probe_writable(Path(tempfile.gettempdir())), "free 1 GiB there, or set TMPDIR"
    )
    if _SHARED_MEMORY_DIRECTORY.is_dir():
        yield run_check("shared memory", _probe_shared_memory, "enlarge /dev/shm; for a container, --shm-size 1g")


def check_routing(
    load_audit_settings: Callable[[], AuditSettings], load_models: Callable[[AuditSettings], ModelSet]
) -> Iterator[CheckResult]:
    """Check an exam protocol, and run its classifier and each of its detectors in this process."""

    def check_models(audit: AuditSettings) -> CheckResult:
        fix = "correct --models or the exam protocol's models, or install their framework"
        return run_check("routed models", lambda: _probe_networks(load_models(audit)), fix)

    return _check_exam_protocol(load_audit_settings, "correct --exam-protocol or --exam-type", check_models)


def check_site(site: SiteConfig) -> Iterator[CheckResult]:
    """Check a site's storage, models and protocols. Call this on one of the site's nodes."""
    yield run_check("input", lambda: _probe_input(site), "correct `input`, and let the user that runs Ray read it")
    yield run_check(
        "results",
        lambda: _probe_results(site),
        "correct `out`, let the user that runs Ray write there, or free some space",
    )
    yield from _check_routed_site(site) if site.is_routed else _check_single_model_site(site)
    store_address = site.model_store_address
    if store_address:
        yield run_check(
            "model store",
            lambda: probe_writable(site.resolve_location(store_address)),
            "correct `models`, or its permissions",
        )


def check_fleet(fleet: FleetConfig, summary: FleetSummary) -> Iterator[CheckResult]:
    """Yield the checks that the sites returned in `summary`, prefixed with their names, and the coordinator's own."""
    for site_name, site_summary in summary.sites.items():
        for check in (*_check_site_response(site_summary), *site_summary.checks):
            yield check.model_copy(update={"subject": f"{site_name} {check.subject}"})
    summary_address = fleet.summary_address
    if summary_address:
        yield run_check(
            "summary", lambda: probe_writable(parse_location(summary_address)), "correct `summary`, or its permissions"
        )


def probe_writable(directory: Location) -> str:
    """Write and remove a small file. A missing local directory is not created: its nearest ancestor is probed.

    Raises:
        StorageError: If the write fails, or a local disk has less than 1 GiB free.
    """
    if is_local(directory):
        directory = next(path for path in (directory, *directory.parents) if path.exists())
    with translate_io_errors(directory, "write to"):
        # A listing fails at once if S3 is unreachable, whereas a write would retry through the outage.
        list_names(directory)
        probe_path = directory / f".doctor-{secrets.token_hex(4)}"
        write_bytes(probe_path, b"probe", overwrite=False)
        remove_file(probe_path)
        if is_local(directory) and shutil.disk_usage(directory).free < _MIN_FREE_DISK_BYTES:
            raise OSError(errno.ENOSPC, "less than 1 GiB is free")
    return "writable"


def _check_exam_protocol(
    load_audit_settings: Callable[[], AuditSettings], fix: str, check_models: Callable[[AuditSettings], CheckResult]
) -> Iterator[CheckResult]:
    """Check an exam protocol and, if it is valid, its models."""
    load_once = functools.cache(load_audit_settings)
    protocol_result = run_check("exam protocol", lambda: _describe_audit(load_once()), fix)
    yield protocol_result
    if not protocol_result.has_failed:
        yield check_models(load_once())


def _check_routed_site(site: SiteConfig) -> Iterator[CheckResult]:
    def check_models(audit: AuditSettings) -> CheckResult:
        fix = "correct `models` or the exam protocol's models, or install the model's framework"
        return run_check("model", lambda: _describe_models(site.load_models(audit)), fix)

    fix = "correct `exam_protocol` or `exam_type`; at the site, `sonofleet doctor --exam-protocol FILE` has details"
    return _check_exam_protocol(site.load_audit_settings, fix, check_models)


def _check_single_model_site(site: SiteConfig) -> Iterator[CheckResult]:
    load_once = functools.cache(site.load_audit_settings)
    # An invalid plane protocol is the result of the second check.
    site_without_protocol = site.model_copy(update={"protocol": None})
    model_result = run_check(
        "model",
        lambda: _describe_models(site_without_protocol.load_models(load_once())),
        "correct `model` or `models`, or install the model's framework",
    )
    yield model_result
    if not model_result.has_failed:
        fix = "correct `protocol`, or the file that it names"
        yield run_check("protocol", lambda: _describe_protocol(site.load_models(load_once())), fix)


def _check_site_response(summary: SiteSummary) -> Iterator[CheckResult]:
    """Yield a failure if the site did not finish its checks, or runs another version than the coordinator."""
    local_version = get_package_version()
    if not summary.is_finished:
        message = summary.error_message or summary.state
        yield CheckResult(subject="cluster", message=message, fix=_FIXES_BY_SITE_STATE[summary.state])
    elif summary.version != local_version:
        message = f"sonofleet {summary.version}, and {local_version} here"
        yield CheckResult(subject="version", message=message, fix="install the same version on both")


def _probe_torch() -> str:
    # Imported here: an import failure is this check's result, and site checks must not load torch.
    import torch
    import torchvision

    from pipeline.inference.predictor import Predictor
    from pipeline.models.device import select_device, select_inference_dtype
    from pipeline.screening.detection_stage import probe_detector

    # A compiled operator fails if torchvision was built for another torch.
    torchvision.ops.nms(torch.ones(1, 4), torch.ones(1), 0.5)
    device = select_device()
    if device.type == "cpu" and _GPU_DEVICE_FILE.exists():
        raise ConfigError(f"this machine has a GPU, but torch {torch.__version__} cannot use it")
    probe_detector(Predictor.from_model(open_model(BUNDLED_DIRECTORY / "phantom")))
    dtype_name = str(select_inference_dtype(device)).removeprefix("torch.")
    return f"torch {torch.__version__}, {device.type}, {dtype_name}"


def _probe_decoders() -> str:
    for module_name in ("pydicom", "gdcm", "av"):
        importlib.import_module(module_name)
    return ", ".join(f"{name} {metadata.version(name)}" for name in ("pillow", "pydicom", "python-gdcm", "av"))


def _probe_bundled_models() -> str:
    return ", ".join(f"{name} {read_model(BUNDLED_DIRECTORY / name).id}" for name in list_bundled_models())


def _probe_shared_memory() -> str:
    free_bytes = shutil.disk_usage(_SHARED_MEMORY_DIRECTORY).free
    if free_bytes < _MIN_SHARED_MEMORY_BYTES:
        raise ConfigError(f"only {free_bytes // 2**20} MiB is free, so Ray's object store would fall back to disk")
    return f"{free_bytes / 2**30:.1f} GiB free"


def _probe_input(site: SiteConfig) -> str:
    source = create_input_source(site.resolve_location(site.input_address))
    output_directory = site.resolve_location(site.output_address)
    listing = source.list_files(exclude=output_directory)
    # Permission to list does not imply permission to read.
    first_file = next((file for file in listing.files if file.error is None), None)
    if first_file is not None:
        with translate_io_errors(listing.source.directory, "read the input"):
            listing.source.read_header(first_file)
    # An empty input is normal for a site that has results: its files may be archived after screening.
    if not ResultStore(output_directory).list_parts():
        listing.require_supported_files()
    return f"{len(listing.files):,} files"


def _probe_results(site: SiteConfig) -> str:
    store = ResultStore(site.resolve_location(site.output_address))
    row_count = len(store.read_table("images", ["source"]))
    return f"{row_count:,} rows; {probe_writable(store.directory)}"


def _describe_audit(audit: AuditSettings) -> str:
    """The names of the exam types stay at the site."""
    return f"exam types: {len(audit.protocol.exam_types)}, graded planes: {len(audit.protocol.planes)}"


def _describe_models(models: ModelSet) -> str:
    descriptions = []
    for plane, grader in models.graders.items():
        plane_prefix = f"{plane} " if plane else ""
        descriptions.append(f"{plane_prefix}{grader.model.id}, {grader.model.manifest.architecture.framework}")
    if models.classifier:
        descriptions.append(f"classifier {models.classifier.id}")
    return "; ".join(descriptions)


def _probe_networks(models: ModelSet) -> str:
    from pipeline.screening.networks import LoadedNetworks  # Imports torch.

    LoadedNetworks(models, models.resolve_precision(ScreenSettings())).run_probe()
    return _describe_models(models)


def _describe_protocol(models: ModelSet) -> str:
    [grader] = models.graders.values()
    return f"{len(grader.protocol.structures)} structures"
