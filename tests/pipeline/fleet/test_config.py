import pytest

from pipeline.core.errors import ConfigError, SonofleetError, get_public_message
from pipeline.fleet.config import load_fleet_config
from tests.support.environment import REPOSITORY_ROOT

EXAM_PROTOCOL_YAML = "planes: {four-chamber: phantom}\nexam_types: {private-clinic: {required_planes: [femur]}}"
FLEET_YAML = """\
defaults: {model: phantom}
sites:
  no: {input: scans/a, out: results/a}
  007:
    input: s3://b/scans
    out: s3://b/results
    views: single
    s3: {key_variable: B_KEY, secret_variable: B_SECRET}
"""


def load_text(tmp_path, text, encoding="utf-8", site_name=None, single_machine=True):
    path = tmp_path / "fleet.yaml"
    path.write_bytes(text.encode(encoding))
    return load_fleet_config(path, site_name, single_machine=single_machine)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_site_names_stay_strings_and_paths_resolve_against_file(encoding, newline, tmp_path):
    sites = load_text(tmp_path, FLEET_YAML.replace("\n", newline), encoding).sites
    assert [(name, site.input_address, site.model, site.views) for name, site in sites.items()] == [
        ("no", str(tmp_path / "scans" / "a"), "phantom", "fast"),
        ("007", "s3://b/scans", "phantom", "single"),
    ]


def test_named_credentials_replace_aws_variables(tmp_path, monkeypatch):
    site = load_text(tmp_path, FLEET_YAML).sites["007"]
    with pytest.raises(ConfigError, match=r"named by s3\.key_variable is not set"):
        site.resolve_location(site.input_address)
    for name, value in {"B_KEY": "k", "B_SECRET": "s", "AWS_SESSION_TOKEN": "other", "AWS_PROFILE": "other"}.items():
        monkeypatch.setenv(name, value)
    options = site.resolve_location(site.input_address).storage_options
    assert [options.get(name) for name in ("key", "secret", "token", "profile")] == ["k", "s", None, None]


@pytest.mark.parametrize(
    ("original", "replacement", "expected_message"),
    [
        ("    views:", "    veiws:", "fleet.yaml: unknown key sites.007.veiws; the nearest valid key is views"),
        ("key_variable", "key", "unknown key sites.007.s3.key; the nearest valid key is key_variable"),
        ("sites:", "site:", "unknown key site; the nearest valid key is sites"),
        (
            "views: single",
            "cluster: {adress: x}",
            "unknown key sites.007.cluster.adress; the nearest valid key is address",
        ),
        # A Python field name is not a second spelling of its YAML key.
        ("views: single", "write_report: false", "unknown key sites.007.write_report; the nearest valid key is report"),
        ("views: single", "cluster: {address: 'http://h'}", "set either token_variable or token_file"),
        ("  007:", "  no:", "line 4 is not valid YAML: no is given twice"),
        ("    views", "\tviews", "line 7 is not valid YAML: indent with spaces"),
        ("single", "all", "sites.007.views: Input should be 'fast', 'paper' or 'single'"),
        ("s3://b/results", "results/a", "sites.no.out and sites.007.out are the same location"),
        ("s3://b/scans", "gs://b/scans", "sites.007.input: expected a local path or an s3:// address"),
        ("  no:", "  St Mary:", "should match pattern"),
    ],
)
def test_invalid_file_is_rejected_with_key_or_line(original, replacement, expected_message, tmp_path):
    with pytest.raises(ConfigError) as error_info:
        load_text(tmp_path, FLEET_YAML.replace(original, replacement))
    assert expected_message in str(error_info.value)


def test_relative_path_is_rejected_on_cluster(tmp_path):
    with pytest.raises(ConfigError, match=r"sites\.no\.input must be an absolute path"):
        load_text(tmp_path, FLEET_YAML, single_machine=False)


def test_sites_on_separate_nodes_may_use_same_path(tmp_path):
    text = "defaults: {model: phantom, input: /in, out: /out}\nsites: {a: {}, b: {}}"
    assert list(load_text(tmp_path, text, single_machine=False).sites) == ["a", "b"]
    with pytest.raises(ConfigError, match="same location"):
        load_text(tmp_path, text, single_machine=True)


def test_unknown_site_is_rejected(tmp_path):
    with pytest.raises(ConfigError, match="has no site yes; its sites are no, 007"):
        load_text(tmp_path, FLEET_YAML, site_name="yes")


def test_example_file_is_valid():
    fleet = load_fleet_config(REPOSITORY_ROOT / "infra" / "fleet.example.yaml", "south", single_machine=False)
    assert list(fleet.sites) == ["south"]


def test_nested_defaults_are_merged_and_credentials_replaced(tmp_path):
    text = """
defaults:
  model: phantom
  s3: {endpoint: "https://s3.example", key_variable: KEY, secret_variable: SECRET}
  resources: {cores: 4}
sites:
  north: {input: a, out: b, s3: {profile: north}, resources: {gpus: 1}}
  south: {input: c, out: d, s3: {region: south-1}}
"""
    north, south = load_text(tmp_path, text).sites.values()
    assert north.s3.resolve_options() == {"endpoint_url": "https://s3.example", "profile": "north"}
    assert (north.resources.cores, north.resources.gpus) == (4, 1)
    assert (south.s3.endpoint, south.s3.region, south.s3.key_variable) == ("https://s3.example", "south-1", "KEY")


def test_cluster_files_resolve_against_the_fleet_file(tmp_path):
    (tmp_path / "north.token").write_text("secret\n")
    text = """
defaults: {cluster: {token_variable: TOKEN, ca_bundle: ca.pem}}
sites:
  north: {input: /a, out: /b, model: phantom, cluster: {address: "https://north.example", token_file: north.token}}
"""
    cluster = load_text(tmp_path, text).sites["north"].cluster
    assert (cluster.read_token(), cluster.ca_bundle) == ("secret", str(tmp_path / "ca.pem"))


def load_site(tmp_path, site_keys, defaults="", single_machine=True):
    text = f"defaults: {{{defaults}}}\nsites:\n  a: {{input: /in, out: /out, {site_keys}}}"
    return load_text(tmp_path, text, single_machine=single_machine).sites["a"]


@pytest.mark.parametrize(
    ("defaults", "site_keys", "expected_message"),
    [
        ("", "protocol: fetal-head", "sites.a.protocol requires `model`, which site a lacks"),
        ("protocol: fetal-head", "", "defaults.protocol requires `model`, which site a lacks"),
        ("model: phantom", "model: null, protocol: fetal-head", "sites.a.protocol requires `model`"),
        ("", "model: phantom, exam_type: growth", "sites.a.exam_type contradicts sites.a.model"),
        ("model: phantom", "exam_protocol: e.yaml", "sites.a.exam_protocol contradicts defaults.model"),
        ("model: phantom, exam_type: growth", "", "defaults.exam_type contradicts defaults.model"),
    ],
)
def test_contradictory_keys_are_rejected_with_their_origin(defaults, site_keys, expected_message, tmp_path):
    with pytest.raises(ConfigError) as error_info:
        load_site(tmp_path, site_keys, defaults)
    assert expected_message in str(error_info.value)


@pytest.mark.parametrize(
    ("site_keys", "expected_values"),
    [("model: null", (None, None, "growth")), ("model: fetal-head", ("fetal-head", "four-chamber", None))],
)
def test_site_that_sets_model_inherits_only_applicable_defaults(site_keys, expected_values, tmp_path):
    site = load_site(tmp_path, site_keys, "model: phantom, protocol: four-chamber, exam_type: growth")
    assert (site.model, site.protocol, site.exam_type) == expected_values


def test_site_without_model_routes_with_its_exam_protocol(tmp_path):
    (tmp_path / "exams.yaml").write_text(EXAM_PROTOCOL_YAML)
    site = load_site(tmp_path, "exam_protocol: exams.yaml, exam_type: private-clinic, models: empty-store")
    audit = site.load_audit_settings()
    models = site.load_models(audit)
    assert audit.exam_type == "private-clinic"
    assert models.is_routed
    assert list(models.graders) == ["four-chamber"]
    with pytest.raises(ConfigError, match=r"sites\.a\.exam_protocol must be an absolute path"):
        load_site(tmp_path, "exam_protocol: exams.yaml", single_machine=False)


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (EXAM_PROTOCOL_YAML, "the exam protocol has no exam type growth"),
        (EXAM_PROTOCOL_YAML.replace("femur", "thigh"), "the file that `exam_protocol` names is invalid"),
    ],
)
def test_exam_type_names_are_in_private_error_message_only(content, expected_message, tmp_path):
    (tmp_path / "exams.yaml").write_text(content)
    site = load_site(tmp_path, "exam_protocol: exams.yaml, exam_type: growth")
    with pytest.raises(SonofleetError, match="private-clinic") as error_info:
        site.load_audit_settings()
    assert get_public_message(error_info.value) == expected_message
