import pytest

from pipeline.core.errors import ConfigError, ErrorCode, StorageError
from pipeline.fleet.config import FleetConfig, SiteConfig
from pipeline.fleet.health_checks import check_fleet, check_site, run_check
from pipeline.fleet.summary import CheckResult, FleetSummary, SiteSummary


def run_failing_check(error):
    def raise_error():
        raise error

    return run_check("input", raise_error, "default fix")


@pytest.mark.parametrize(
    ("code", "expected_fix"),
    [
        (ErrorCode.CREDENTIALS_MISSING, "AWS variables"),
        (ErrorCode.CREDENTIALS_REJECTED, "AWS variables"),
        (ErrorCode.STORAGE_UNAVAILABLE, "s3.endpoint"),
        (ErrorCode.STORAGE_FAILED, "default fix"),
    ],
)
def test_fix_is_selected_by_error_code(code, expected_fix):
    result = run_failing_check(StorageError("private text", public_message="public text", code=code))
    assert result.message == "public text"
    assert expected_fix in result.fix


def test_fix_does_not_depend_on_message_text():
    assert run_failing_check(ConfigError("no model is named credentials-variable")).fix == "default fix"


def test_unexpected_exception_is_reported_by_type_only():
    assert run_failing_check(KeyError("jane-doe.dcm")).message == "an unexpected KeyError"


def test_unset_key_variable_gets_credentials_fix(tmp_path):
    s3 = {"key_variable": "UNSET_KEY", "secret_variable": "UNSET_SECRET"}
    site = SiteConfig(input_address="s3://b/in", output_address=str(tmp_path / "out"), model="phantom", s3=s3)
    failures = [check for check in check_site(site) if check.has_failed]
    assert [check.subject for check in failures] == ["input"]
    assert "key variables" in failures[0].fix
    assert list(tmp_path.iterdir()) == []


def test_check_fleet_reports_unfinished_site_and_version_mismatch(tmp_path):
    sites = {
        "a": SiteSummary(state="down", error_message="all of its nodes are dead"),
        "b": SiteSummary(state="done", version="0.0.1", checks=(CheckResult(subject="input", message="7 files"),)),
    }
    site_config = SiteConfig(input_address="/in", output_address="/out", model="phantom")
    fleet = FleetConfig(summary_address=str(tmp_path), sites=dict.fromkeys(sites, site_config))
    checks = check_fleet(fleet, FleetSummary(task="doctor", sites=sites))
    assert [(check.subject, check.has_failed) for check in checks] == [
        ("a cluster", True),
        ("b version", True),
        ("b input", False),
        ("summary", False),
    ]


@pytest.mark.parametrize(
    ("exam_protocol", "expected_results"),
    [
        ("planes: {four-chamber: phantom}", {"exam protocol": False, "model": False}),
        ("planes: {four-chamber: fetal-head}", {"exam protocol": False, "model": True}),
        ("plains: {}", {"exam protocol": True}),
    ],
)
def test_routed_site_checks_exam_protocol_and_then_models(exam_protocol, expected_results, tmp_path):
    path = tmp_path / "exams.yaml"
    path.write_text(f"{exam_protocol}\nexam_types: {{private-clinic: {{required_planes: [femur]}}}}")
    site = SiteConfig(input_address=str(tmp_path), output_address=str(tmp_path / "out"), exam_protocol=str(path))
    _, _, *checks = check_site(site)
    assert {check.subject: check.has_failed for check in checks} == expected_results
    assert "private-clinic" not in str(checks)
