"""S3 client options, error classification and retries."""

import logging
import os
from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import TYPE_CHECKING, Any, NamedTuple

import tenacity

from pipeline.core.errors import ErrorCode

if TYPE_CHECKING:
    from upath import UPath

logger = logging.getLogger(__name__)

_CREDENTIAL_VARIABLES = {"key": "AWS_ACCESS_KEY_ID", "secret": "AWS_SECRET_ACCESS_KEY", "token": "AWS_SESSION_TOKEN"}
# botocore's retries are disabled, since they would multiply those of s3fs and of `retry_s3_request`.
_BOTOCORE_CONFIG = {"connect_timeout": 5, "read_timeout": 20, "retries": {"total_max_attempts": 1}}
_DEFAULT_OUTAGE_TIMEOUT_S = 120
_RETRY_INTERVAL_S = 1
# Exception classes are matched by name, so that local runs never import botocore or aiohttp.
_MISSING_CREDENTIAL_ERRORS = {"NoCredentialsError", "PartialCredentialsError", "ProfileNotFound"}
_CONNECTION_ERRORS = {"ConnectionError", "HTTPClientError", "TimeoutError", "ClientPayloadError"}
# Servers send some of these with status 400.
_CREDENTIAL_ERROR_CODES = {
    "AuthorizationHeaderMalformed",
    "ExpiredToken",
    "InvalidAccessKeyId",
    "InvalidToken",
    "RequestTimeTooSkewed",
    "SignatureDoesNotMatch",
    "TokenRefreshRequired",
}
# 409 means that a concurrent conditional write is in progress. A lost race is 412.
_TRANSIENT_CLIENT_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.CONFLICT, HTTPStatus.TOO_MANY_REQUESTS)
_CLIENT_MODULES = ("botocore", "aiobotocore", "aiohttp")


class S3Failure(NamedTuple):
    """The cause of a failed request. The message is constant text, so it may leave the site."""

    code: ErrorCode
    message: str


def create_s3_path(url: str, s3_options: Mapping[str, str]) -> "UPath":
    """Create a path that carries its endpoint and credentials, so that it means the same in every process.

    Args:
        url: `s3://BUCKET/PATH`.
        s3_options: s3fs options and `region`. The standard AWS variables supply whatever is absent.
    """
    from upath import UPath  # Slow to import, and unused by local runs.

    enable_request_retries()
    # A client without credentials would otherwise query the cloud metadata address.
    os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
    has_credentials = "key" in s3_options or "profile" in s3_options
    options = _read_environment_options(include_credentials=not has_credentials) | dict(s3_options)
    options = {name: value for name, value in options.items() if value}
    region = options.pop("region", None)
    if region:
        options["client_kwargs"] = {"region_name": region}
    # Another process may write at any time, so listings are never cached.
    return UPath(url.rstrip("/") + "/", use_listings_cache=False, config_kwargs=dict(_BOTOCORE_CONFIG), **options)


def enable_request_retries() -> None:
    """Make s3fs repeat any request for about two seconds after a transient response. Applies to this process."""
    import s3fs  # Slow to import, and unused by local runs.

    s3fs.set_custom_error_handler(_has_transient_status)


def _read_environment_options(*, include_credentials: bool) -> dict[str, Any]:
    options = {
        "endpoint_url": os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL"),
        "region": os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION"),
    }
    if include_credentials:
        options |= {name: os.environ.get(variable) for name, variable in _CREDENTIAL_VARIABLES.items()}
        options["profile"] = None if options["key"] else os.environ.get("AWS_PROFILE")
    return options


def classify_s3_error(error: BaseException) -> S3Failure | None:
    """Identify an exception from the S3 client. Returns None for any other, including a missing object."""
    class_names = {error_class.__name__ for error_class in type(error).__mro__}
    status = _get_http_status(error)
    if "SSLError" in class_names:
        message = "the S3 server's certificate is not trusted; set AWS_CA_BUNDLE"
        return S3Failure(ErrorCode.CERTIFICATE_UNTRUSTED, message)
    if class_names & _MISSING_CREDENTIAL_ERRORS:
        return S3Failure(ErrorCode.CREDENTIALS_MISSING, "no S3 credentials were found")
    is_denied = isinstance(error, PermissionError) or status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
    if is_denied or has_invalid_credentials(error):
        return S3Failure(ErrorCode.CREDENTIALS_REJECTED, "S3 rejected the credentials")
    if _has_transient_status(error):
        return S3Failure(ErrorCode.STORAGE_UNAVAILABLE, f"the S3 server responds with status {status}")
    if class_names & _CONNECTION_ERRORS:
        return S3Failure(ErrorCode.STORAGE_UNAVAILABLE, "the S3 server does not respond")
    if type(error).__module__.startswith(_CLIENT_MODULES):
        return S3Failure(ErrorCode.STORAGE_FAILED, f"the S3 request failed with {type(error).__name__}")
    return None


def _get_response(error: BaseException) -> dict[str, Any]:
    """Return {} if there was no response. s3fs wraps botocore's exception, which holds it, in an OSError."""
    response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
    return response if isinstance(response, dict) else {}


def _get_http_status(error: BaseException) -> int:
    return int(_get_response(error).get("ResponseMetadata", {}).get("HTTPStatusCode", 0))


def get_s3_error_code(error: BaseException) -> str | None:
    """Return the `Code` of an S3 error response, such as `InvalidObjectState`."""
    return _get_response(error).get("Error", {}).get("Code")


def _has_transient_status(error: BaseException) -> bool:
    status = _get_http_status(error)
    is_server_error = status >= HTTPStatus.INTERNAL_SERVER_ERROR and status != HTTPStatus.NOT_IMPLEMENTED
    return is_server_error or status in _TRANSIENT_CLIENT_STATUSES


def has_invalid_credentials(error: BaseException) -> bool:
    """Whether the credentials themselves were rejected, as opposed to the access to one object."""
    return get_s3_error_code(error) in _CREDENTIAL_ERROR_CODES or _get_http_status(error) == HTTPStatus.UNAUTHORIZED


def is_s3_outage(error: BaseException) -> bool:
    """Whether `error` is a connection error or a transient response."""
    failure = classify_s3_error(error)
    return failure is not None and failure.code == ErrorCode.STORAGE_UNAVAILABLE


def get_outage_timeout_s() -> float:
    """Return how long requests are retried during an outage."""
    return float(os.environ.get("SONOFLEET_S3_OUTAGE_SECONDS", _DEFAULT_OUTAGE_TIMEOUT_S))


def retry_s3_request[T](request: Callable[[], T]) -> T:
    """Call `request`, and retry it on connection errors, 408, 409, 429 and 5xx for up to `get_outage_timeout_s()`."""
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_s3_outage),
        stop=tenacity.stop_after_delay(get_outage_timeout_s()),
        wait=tenacity.wait_fixed(_RETRY_INTERVAL_S),
        before_sleep=tenacity.before_sleep_log(logger, logging.INFO),
        reraise=True,
    )
    return retrying(request)


def split_s3_path(path: "UPath") -> tuple[str, str]:
    """Return the bucket, and the key without a trailing slash."""
    bucket, _, key = path.path.rstrip("/").partition("/")
    return bucket, key


def list_s3_objects(directory: "UPath", *, recursive: bool, max_count: int | None = None) -> dict[str, dict[str, Any]]:
    """List the objects under a prefix.

    s3fs's own listings also query the prefix without its slash, and its parent, which an IAM policy for `PREFIX/*`
    denies. They also hide a missing bucket.

    Args:
        directory: The prefix.
        recursive: If false, each subdirectory is one entry, whose name ends with a slash.
        max_count: Stop after so many entries, at most 1,000.

    Returns:
        The `ListObjectsV2` entries, by key relative to `directory`.
    """
    bucket, key = split_s3_path(directory)
    prefix = f"{key}/" if key else ""
    parameters: dict[str, Any] = {"Bucket": bucket, "Prefix": prefix}
    if not recursive:
        parameters["Delimiter"] = "/"
    if max_count:
        parameters["MaxKeys"] = max_count
    entries: dict[str, dict[str, Any]] = {}
    while True:
        response = directory.fs.call_s3("list_objects_v2", **parameters)
        entries |= {entry["Key"].removeprefix(prefix): entry for entry in response.get("Contents", ())}
        entries |= {entry["Prefix"].removeprefix(prefix): entry for entry in response.get("CommonPrefixes", ())}
        if max_count or not response.get("IsTruncated"):
            break
        parameters["ContinuationToken"] = response["NextContinuationToken"]
    # The marker object that some clients create for the directory itself.
    entries.pop("", None)
    return entries
