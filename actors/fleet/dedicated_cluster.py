"""Run a site's task on that site's own Ray cluster, through the Jobs API. Only one line of JSON comes back."""

import logging
import secrets
import shlex
import time
from contextlib import suppress
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Any

import requests
import tenacity
from pydantic import ValidationError

from actors.fleet.task import SiteResult, SiteTask
from pipeline.core.errors import ClusterError, ErrorCode
from pipeline.fleet.config import DedicatedCluster, FleetConfig, SiteConfig
from pipeline.fleet.summary import FleetSummary, SiteSummary

logger = logging.getLogger(__name__)

_CONNECT_TIMEOUT_S = 5
_READ_TIMEOUT_S = 30
# How long the cluster may be unavailable while its job is running.
_OUTAGE_TIMEOUT_S = 120
# The job enforces the site's timeout itself. The coordinator waits this much longer, in case the job cannot.
_GRACE_PERIOD_S = 120
# The polling interval is this fraction of the job's age, within the two limits.
_POLL_INTERVAL_FRACTION = 0.1
_MIN_POLL_INTERVAL_S = 0.5
_MAX_POLL_INTERVAL_S = 30
_TERMINAL_JOB_STATUSES = ("SUCCEEDED", "FAILED", "STOPPED")
_COMMAND_NOT_FOUND_EXIT_CODE = 127

type JsonObject = dict[str, Any]


class JobsClient:
    """A client of Ray's Jobs REST API.

    Ray's `JobSubmissionClient` has no timeouts, and lets `RAY_ADDRESS` override the address that it is given.
    Every method raises `ClusterError`, with the code `CLUSTER_UNAVAILABLE` if a retry could succeed.

    Raises:
        ConfigError: If the cluster's token cannot be read.
    """

    def __init__(self, cluster: DedicatedCluster) -> None:
        self._base_url = f"{cluster.address.rstrip('/')}/api/jobs/"
        self._headers = {"Authorization": f"Bearer {cluster.read_token()}"}
        self._ca_bundle = cluster.ca_bundle

    def submit_job(self, submission: JsonObject) -> None:
        self._send_request("POST", "", submission)

    def get_job_info(self, job_id: str) -> JsonObject:
        return self._send_request("GET", job_id)

    def get_job_logs(self, job_id: str) -> str:
        return self._send_request("GET", f"{job_id}/logs")["logs"]

    def stop_job(self, job_id: str) -> None:
        self._send_request("POST", f"{job_id}/stop")

    def _send_request(self, method: str, path: str, body: JsonObject | None = None) -> JsonObject:
        try:
            response = requests.request(
                method,
                self._base_url + path,
                json=body,
                headers=self._headers,
                timeout=(_CONNECT_TIMEOUT_S, _READ_TIMEOUT_S),
                verify=self._ca_bundle or True,
                allow_redirects=False,
            )
            _validate_status(response.status_code)
            return dict(response.json())
        except requests.exceptions.SSLError as error:
            message = "the cluster's certificate is not trusted; set cluster.ca_bundle"
            raise ClusterError(message, code=ErrorCode.CERTIFICATE_UNTRUSTED) from error
        except ValueError:
            # The cause is dropped: the text of an invalid-header error quotes the token.
            raise ClusterError("cluster.address is not a Ray dashboard, or the token is not plain text") from None
        except OSError as error:
            raise ClusterError("the cluster does not respond", code=ErrorCode.CLUSTER_UNAVAILABLE) from error


def run_on_dedicated_cluster(site_name: str, site: SiteConfig, cluster: DedicatedCluster, task: SiteTask) -> SiteResult:
    """Submit `task` as a Ray job, wait for it to end, and return the summary that it printed.

    A cluster that is unavailable gives the state `down`.

    Raises:
        ConfigError: If the cluster's token cannot be read.
        ClusterError: If the cluster rejects a request, or the job prints no summary.
    """
    try:
        summary = _run_job(JobsClient(cluster), site_name, site, task)
    except ClusterError as error:
        if not _is_outage(error):
            raise
        logger.warning("the cluster of site %s is unavailable", site_name, exc_info=True)
        summary = SiteSummary(state="down", error_message=error.message)
    return SiteResult(site_name, summary)


def _run_job(client: JobsClient, site_name: str, site: SiteConfig, task: SiteTask) -> SiteSummary:
    job_id = f"{task.name}-{site_name}-{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
    client.submit_job(_build_submission(job_id, site_name, site, task))
    job_info = _wait_for_job(client, job_id, site.timeout_s + _GRACE_PERIOD_S)
    if job_info is None:
        with suppress(ClusterError):
            client.stop_job(job_id)
        return SiteSummary(state="timed out", error_message=f"job {job_id} was stopped; completed results are saved")

    summary = _find_summary(client.get_job_logs(job_id), site_name)
    if summary is not None:
        return summary
    if job_info.get("driver_exit_code") == _COMMAND_NOT_FOUND_EXIT_CODE:
        raise ClusterError("sonofleet is not on the PATH of the cluster's head node")
    raise ClusterError(f"job {job_id} printed no summary; check that the cluster has this version of sonofleet")


def _build_submission(job_id: str, site_name: str, site: SiteConfig, task: SiteTask) -> JsonObject:
    """Build a job that runs the same command on a one-site fleet file, which it reads from an environment variable."""
    fleet = FleetConfig(sites={site_name: site.model_copy(update={"cluster": "here"})})
    # Ray expands `$NAME` in environment values, so `$` is written as a JSON escape. Unset keys are omitted, so that a
    # site which has not been upgraded yet still accepts the file.
    fleet_json = fleet.model_dump_json(exclude_none=True).replace("$", r"\u0024")
    command = ["sonofleet", task.name, "--fleet", "/dev/stdin", "--site", site_name, "--json", *task.cli_flags]
    return {
        "submission_id": job_id,
        # Discarding stderr leaves only the summary in the job's log, so nothing else can be fetched by mistake.
        "entrypoint": f"printenv SONOFLEET_FLEET | {shlex.join(command)} 2>/dev/null",
        "runtime_env": {"env_vars": {"SONOFLEET_FLEET": fleet_json}},
        "metadata": {"site": site_name, "task": task.name},
    }


def _wait_for_job(client: JobsClient, job_id: str, timeout_s: float) -> JsonObject | None:
    """Poll until the job ends, and return its final info. Returns None after `timeout_s`."""
    start_time = time.monotonic()
    elapsed_s = 0.0
    while elapsed_s < timeout_s:
        interval_s = min(max(_MIN_POLL_INTERVAL_S, _POLL_INTERVAL_FRACTION * elapsed_s), _MAX_POLL_INTERVAL_S)
        time.sleep(interval_s)
        retry_during_outage = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_outage),
            stop=tenacity.stop_after_delay(_OUTAGE_TIMEOUT_S),
            wait=tenacity.wait_fixed(interval_s),
            reraise=True,
        )
        job_info = retry_during_outage(client.get_job_info, job_id)
        if job_info["status"] in _TERMINAL_JOB_STATUSES:
            return job_info
        elapsed_s = time.monotonic() - start_time
    return None


def _find_summary(job_logs: str, site_name: str) -> SiteSummary | None:
    """Return the site's summary from the last log line that holds one. Ray adds lines of its own."""
    for line in reversed(job_logs.splitlines()):
        with suppress(ValidationError, KeyError):
            return FleetSummary.model_validate_json(line).sites[site_name]
    return None


def _validate_status(status_code: int) -> None:
    if status_code == HTTPStatus.OK:
        return
    if status_code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        raise ClusterError("the cluster rejected the token", code=ErrorCode.CREDENTIALS_REJECTED)
    is_server_error = status_code >= HTTPStatus.INTERNAL_SERVER_ERROR
    code = ErrorCode.CLUSTER_UNAVAILABLE if is_server_error else ErrorCode.CLUSTER_FAILED
    raise ClusterError(f"the cluster responded with HTTP status {status_code}", code=code)


def _is_outage(error: BaseException) -> bool:
    return isinstance(error, ClusterError) and error.code == ErrorCode.CLUSTER_UNAVAILABLE
