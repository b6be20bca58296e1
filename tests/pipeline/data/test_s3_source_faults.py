"""S3 error responses, injected by a proxy on loopback in front of a real server."""

import http.client
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest

from pipeline.core.errors import ErrorCode, InputError, StorageError
from pipeline.data.sources import create_input_source
from pipeline.storage.paths import has_file, list_names, parse_location, read_bytes, write_bytes
from tests.support.s3_server import BUCKET, CREDENTIALS, upload_files

pytestmark = pytest.mark.slow


class FaultInjectingHandler(BaseHTTPRequestHandler):
    """Answers with `server.get_fault(method, key, is_listing)`, a status and an error code, or else forwards."""

    # The client waits for "100 Continue" before it sends a body.
    protocol_version = "HTTP/1.1"

    def handle_request(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        url = urlsplit(self.path)
        query = parse_qs(url.query)
        is_listing = "list-type" in query
        key = query.get("prefix", [""])[0] if is_listing else url.path.removeprefix(f"/{BUCKET}/")
        fault = self.server.get_fault(self.command, key, is_listing)
        if fault:
            status, code = fault
            content = f"<Error><Code>{code}</Code><Message>injected</Message></Error>".encode()
            headers = [("Content-Length", len(content))]
        else:
            connection = http.client.HTTPConnection(self.server.upstream)
            connection.request(self.command, self.path, body, dict(self.headers))
            response = connection.getresponse()
            status = response.status
            content = response.read()
            headers = [header for header in response.getheaders() if header[0] != "Transfer-Encoding"]
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.send_header("Connection", "close")
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_PUT = do_HEAD = do_DELETE = handle_request  # noqa: N815


@pytest.fixture
def proxy(s3_server, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), FaultInjectingHandler) as server:
        server.upstream = urlsplit(s3_server.endpoint).netloc
        server.get_fault = lambda method, key, is_listing: None
        options = {
            "key": CREDENTIALS["accessKey"],
            "secret": CREDENTIALS["secretKey"],
            "endpoint_url": f"http://127.0.0.1:{server.server_port}",
            "region": "us-east-1",
        }
        server.prefix = f"{tmp_path.name}/scans"
        server.directory = parse_location(f"s3://{BUCKET}/{server.prefix}", options)
        upload_files(s3_server.get_location(server.prefix), {"a.png": b"a", "old_$folder$": b"", "new/b.png": b"b"})
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def read_first_file(listing):
    with listing.source.open_file(listing.files[0]) as path:
        return path.read_bytes()


@pytest.mark.parametrize(
    "fault", [(500, "InternalError"), (429, "TooManyRequests"), (409, "ConditionalRequestConflict")], ids=str
)
def test_transient_response_to_any_request_is_retried(fault, proxy):
    failed_requests = set()

    def fail_once(*request):
        is_first_attempt = request not in failed_requests
        failed_requests.add(request)
        return fault if is_first_attempt else None

    proxy.get_fault = fail_once
    assert read_first_file(create_input_source(proxy.directory).list_files()) == b"a"
    write_bytes(proxy.directory / "c", b"c", overwrite=False)
    assert read_bytes(proxy.directory / "c") == b"c"
    assert {method for method, _, _ in failed_requests} >= {"GET", "PUT"}


def test_policy_limited_to_the_prefix_is_enough(proxy):
    def apply_policy(method, key, is_listing):
        # Without an unconditional ListBucket permission, S3 also denies a HEAD request for a missing key.
        is_allowed = key.startswith(f"{proxy.prefix}/") and (is_listing or "missing" not in key)
        return None if is_allowed else (403, "AccessDenied")

    proxy.get_fault = apply_policy
    listing = create_input_source(proxy.directory).list_files()
    errors = {file.name: file.error and str(file.error) for file in listing.files}
    assert errors == {"a.png": None, "new/b.png": None, "old_$folder$": "directory marker"}
    assert read_first_file(create_input_source(proxy.directory / "a.png").list_files()) == b"a"
    assert list_names(proxy.directory / "missing") == []
    assert (has_file(proxy.directory / "a.png"), has_file(proxy.directory / "missing")) == (True, False)


@pytest.mark.parametrize(
    ("fault", "affects_listings", "expected_type", "expected_code"),
    [
        ((400, "ExpiredToken"), False, StorageError, ErrorCode.CREDENTIALS_REJECTED),
        ((400, "InvalidToken"), False, StorageError, ErrorCode.CREDENTIALS_REJECTED),
        ((403, "AccessDenied"), True, StorageError, ErrorCode.CREDENTIALS_REJECTED),
        ((429, "TooManyRequests"), False, StorageError, ErrorCode.STORAGE_UNAVAILABLE),
        ((403, "AccessDenied"), False, InputError, ErrorCode.FILE_UNREADABLE),
        ((403, "InvalidObjectState"), False, InputError, ErrorCode.FILE_UNREADABLE),
    ],
)
def test_only_an_error_of_one_object_fails_its_file(
    fault, affects_listings, expected_type, expected_code, proxy, monkeypatch
):
    monkeypatch.setenv("SONOFLEET_S3_OUTAGE_SECONDS", "0")
    listing = create_input_source(proxy.directory).list_files()
    proxy.get_fault = lambda method, key, is_listing: fault if affects_listings or not is_listing else None
    with pytest.raises(expected_type) as caught:
        read_first_file(listing)
    assert caught.value.code == expected_code
