"""The schema of `fleet.yaml`: each site's input, results, models and cluster. The aliases are the YAML keys."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, Field, StringConstraints, model_validator

from pipeline.core.errors import ConfigError, ErrorCode, SonofleetError
from pipeline.core.schema import FrozenModel
from pipeline.core.settings import FrameSelection, FusionName, Precision, ScreenSettings, ViewSetName
from pipeline.models.registry import list_bundled_models
from pipeline.models.store import ModelStore
from pipeline.screening.exam_protocol import AuditSettings, load_exam_protocol
from pipeline.screening.model_selection import select_models
from pipeline.screening.model_set import ModelSet
from pipeline.screening.protocol import list_bundled_protocols
from pipeline.storage.paths import Location, parse_location
from pipeline.storage.yaml_loader import load_yaml

_MAX_TIMEOUT_MINUTES = 7 * 24 * 60

# A site that names one source of credentials replaces the default's other source.
_ALTERNATIVE_KEYS = {
    "profile": ("key_variable", "secret_variable"),
    "key_variable": ("profile",),
    "token_file": ("token_variable",),
    "token_variable": ("token_file",),
}
_SINGLE_MODEL_KEYS = ("protocol",)
_ROUTING_KEYS = ("exam_protocol", "exam_type")


def _is_url(address: str) -> bool:
    return "://" in address


def _validate_address(address: str) -> str:
    if not address.strip() or (_is_url(address) and not address.startswith("s3://")):
        raise ValueError("expected a local path or an s3:// address")
    return address


# A site's name is the value of a Ray node label, so it follows Ray's rule for those.
type SiteName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?$")]
Address = Annotated[str, AfterValidator(_validate_address)]
VariableName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
HttpUrl = Annotated[str, StringConstraints(pattern=r"^https?://[^/@\s]+(/\S*)?$")]


def _read_secret(variable_name: str, yaml_key: str) -> str:
    secret = os.environ.get(variable_name)
    if not secret:
        # The message omits `variable_name`, since an operator may have written the secret itself there.
        message = f"the environment variable named by {yaml_key} is not set"
        raise ConfigError(message, code=ErrorCode.CREDENTIALS_MISSING)
    return secret


class S3Config(FrozenModel):
    """A site's S3 endpoint, and the names under which the site's own nodes find its credentials."""

    endpoint: HttpUrl | None = None
    region: str | None = None
    profile: str | None = None
    key_variable: VariableName | None = None
    secret_variable: VariableName | None = None

    @model_validator(mode="after")
    def _validate_credential_source(self) -> Self:
        has_incomplete_pair = bool(self.key_variable) != bool(self.secret_variable)
        has_two_sources = bool(self.profile and self.key_variable)
        if has_incomplete_pair or has_two_sources:
            raise ValueError("set either profile, or both key_variable and secret_variable")
        return self

    def resolve_options(self) -> dict[str, str]:
        """Return the `s3_options` of `parse_location`, with the credentials from this process's environment.

        Raises:
            ConfigError: If a named environment variable is not set.
        """
        options = {"endpoint_url": self.endpoint, "region": self.region, "profile": self.profile}
        if self.key_variable and self.secret_variable:
            options["key"] = _read_secret(self.key_variable, "s3.key_variable")
            options["secret"] = _read_secret(self.secret_variable, "s3.secret_variable")
        return {name: value for name, value in options.items() if value}


class DedicatedCluster(FrozenModel):
    """A Ray cluster that belongs to one site, identified by the URL of its dashboard."""

    address: HttpUrl
    token_variable: VariableName | None = None
    token_file: str | None = None
    ca_bundle: str | None = None

    @model_validator(mode="after")
    def _validate_token_source(self) -> Self:
        if bool(self.token_variable) == bool(self.token_file):
            raise ValueError("set either token_variable or token_file")
        return self

    def read_token(self) -> str:
        """Return the cluster's authentication token.

        Raises:
            ConfigError: If the variable is not set, or the file is unreadable.
        """
        if self.token_variable:
            return _read_secret(self.token_variable, "cluster.token_variable").strip()
        try:
            return Path(str(self.token_file)).expanduser().read_text("utf-8-sig").strip()
        except (OSError, UnicodeDecodeError):
            message = f"cannot read the token file {self.token_file}"
            raise ConfigError(message, code=ErrorCode.CREDENTIALS_MISSING) from None


class ResourceLimits(FrozenModel):
    """The resources that a site's screening may use. None means whatever is free.

    Attributes:
        cores: The maximum number of cores.
        gpus: The maximum number of GPUs. A fraction shares one GPU with other jobs.
        actors: The number of detector actors.
    """

    cores: int | None = Field(default=None, ge=1)
    gpus: float | None = Field(default=None, ge=0)
    actors: int | None = Field(default=None, ge=1, le=256)


class SiteConfig(FrozenModel):
    """One site's settings. docs/fleet.md describes every key.

    Addresses remain strings until `resolve_location` is called at the site, where the S3 credentials are.

    Attributes:
        model: A bundled model's name, a model directory or a model store. If None, the site is routed: each frame
            goes to the model of its plane, and exams are audited.
        model_store_address: The site's model store. Its current models replace `model` or the exam protocol's.
        protocol: For `model`, a bundled protocol's name or a YAML file. By default, the protocol that fits the model.
        exam_protocol: A routed site's YAML file. By default, the bundled one.
        exam_type: The type of every exam at a routed site. By default, it is recognized from DICOM tags.
        validation_address: Labeled images for the adaptation gate.
        cluster: `here` means that the cluster which runs the command belongs to this site, and needs no labels.
    """

    input_address: Annotated[Address, Field(alias="input")]
    output_address: Annotated[Address, Field(alias="out")]
    model: Address | None = None
    model_store_address: Annotated[Address | None, Field(alias="models")] = None
    protocol: Address | None = None
    exam_protocol: Address | None = None
    exam_type: Annotated[str, StringConstraints(min_length=1)] | None = None
    views: ViewSetName = "fast"
    fusion: FusionName = "t3a"
    precision: Precision = "auto"
    frames: FrameSelection = "best"
    write_report: Annotated[bool, Field(alias="report")] = True
    validation_address: Annotated[Address | None, Field(alias="val")] = None
    checkpoint_directory: Annotated[str | None, Field(alias="work")] = None
    timeout_minutes: float = Field(default=480, gt=0, le=_MAX_TIMEOUT_MINUTES)
    s3: S3Config = S3Config()
    resources: ResourceLimits = ResourceLimits()
    cluster: DedicatedCluster | Literal["here"] | None = None

    @property
    def settings(self) -> ScreenSettings:
        return ScreenSettings(self.views, self.fusion, self.precision, self.frames)

    @property
    def timeout_s(self) -> float:
        return 60 * self.timeout_minutes

    @property
    def is_routed(self) -> bool:
        return self.model is None

    @property
    def has_dedicated_cluster(self) -> bool:
        return isinstance(self.cluster, DedicatedCluster)

    def resolve_location(self, address: str) -> Location:
        """Parse one of this site's addresses. An S3 location gets the site's endpoint and credentials."""
        return parse_location(address, self.s3.resolve_options() if _is_url(address) else None)

    def open_model_store(self) -> ModelStore | None:
        """Return the store that `models` names, which may be empty."""
        return ModelStore(self.resolve_location(self.model_store_address)) if self.model_store_address else None

    def load_audit_settings(self) -> AuditSettings:
        """Load the site's exam protocol, and validate `exam_type` against it.

        Raises:
            ConfigError: If the file cannot be read.
            SonofleetError: If it is invalid, or lacks `exam_type`. Only the private message quotes the file, whose
                exam types and keywords repeat the site's study descriptions.
        """
        public_message = "the file that `exam_protocol` names is invalid"
        try:
            protocol = load_exam_protocol(self.resolve_location(self.exam_protocol) if self.exam_protocol else None)
            public_message = f"the exam protocol has no exam type {self.exam_type}"
            return AuditSettings(protocol, self.exam_type)
        except ConfigError as error:
            if self.exam_protocol is None or error.code != ErrorCode.INVALID_CONFIG:
                raise
            raise SonofleetError(error.message, public_message=public_message, code=error.code) from error

    def load_models(self, audit: AuditSettings) -> ModelSet:
        """Open the models that the site screens with. `audit` is the result of `load_audit_settings`."""
        return select_models(
            model=self.model,
            protocol=self.protocol,
            exam_protocol=audit.protocol,
            store=self.open_model_store(),
            resolve_location=self.resolve_location,
        )


class FleetConfig(FrozenModel):
    """The contents of `fleet.yaml`.

    Attributes:
        summary_address: Where the coordinator stores each run's summary and the fleet report.
        defaults: Site keys that apply to every site that does not set them.
        sites: Each site by name, with `defaults` applied.
    """

    summary_address: Annotated[Address | None, Field(alias="summary")] = None
    defaults: dict[str, Any] = Field(default_factory=dict)
    sites: dict[SiteName, SiteConfig] = Field(min_length=1, max_length=1000)

    @model_validator(mode="before")
    @classmethod
    def _apply_defaults(cls, document: Any) -> Any:
        # Values of the wrong type pass through, so that field validation reports them.
        match document:
            case {"defaults": dict(defaults), "sites": dict(sites)}:
                merged_sites = {
                    name: _merge_settings(_select_defaults(defaults, site), site)
                    for name, site in sites.items()
                    if isinstance(site, dict)
                }
                return document | {"sites": sites | merged_sites}
        return document


def _list_inapplicable_keys(model: object) -> tuple[str, ...]:
    """Return the keys that contradict a site's value of `model`."""
    return _SINGLE_MODEL_KEYS if model is None else _ROUTING_KEYS


def _select_defaults(defaults: dict[str, Any], site: dict[str, Any]) -> dict[str, Any]:
    """A site that sets `model` itself, even to null, does not inherit the keys that would contradict it."""
    inapplicable_keys = _list_inapplicable_keys(site["model"]) if "model" in site else ()
    return {key: value for key, value in defaults.items() if key not in inapplicable_keys}


def _merge_settings(defaults: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Merge recursively, so that a site's `s3.profile` does not discard the default `s3.endpoint`."""
    displaced_keys = {key for override_key in overrides for key in _ALTERNATIVE_KEYS.get(override_key, ())}
    merged = {key: value for key, value in defaults.items() if key not in displaced_keys}
    for key, value in overrides.items():
        default = merged.get(key)
        is_nested = isinstance(default, dict) and isinstance(value, dict)
        merged[key] = _merge_settings(merged[key], value) if is_nested else value
    return merged


def load_fleet_config(path: Path, site_name: str | None, *, single_machine: bool) -> FleetConfig:
    """Load and validate a fleet file, and make its local paths absolute.

    Args:
        path: The YAML file.
        site_name: If set, only this site is returned. All sites are still validated.
        single_machine: Whether sites without a dedicated cluster run on this machine. Only then may their paths be
            relative to the file's directory, which does not exist on other nodes.

    Raises:
        ConfigError: If the file is invalid, a site's keys contradict each other, two sites would write to one location,
            or `site_name` is unknown.
    """
    fleet = load_yaml(path, FleetConfig)
    for name, site in fleet.sites.items():
        _validate_model_keys(name, site, fleet.defaults, path)
    sites = {name: _resolve_site_paths(name, site, path, single_machine) for name, site in fleet.sites.items()}
    _validate_distinct_outputs(sites, path, single_machine)
    if site_name is not None:
        if site_name not in sites:
            raise ConfigError(f"{path} has no site {site_name}; its sites are {', '.join(sites)}")
        sites = {site_name: sites[site_name]}

    summary_address = fleet.summary_address
    if summary_address and not _is_url(summary_address):
        if not single_machine and not Path(summary_address).is_absolute():
            raise ConfigError(f"{path}: summary must be an absolute path")
        summary_address = _resolve_path(summary_address, path)
    return fleet.model_copy(update={"summary_address": summary_address, "sites": sites})


def _validate_model_keys(name: str, site: SiteConfig, defaults: dict[str, Any], config_path: Path) -> None:
    def get_key_path(key: str) -> str:
        is_inherited = defaults.get(key) == getattr(site, key)
        return f"defaults.{key}" if is_inherited else f"sites.{name}.{key}"

    for key in _list_inapplicable_keys(site.model):
        if getattr(site, key) is None:
            continue
        if site.model is None:
            raise ConfigError(
                f"{config_path}: {get_key_path(key)} requires `model`, which site {name} lacks;"
                " without `model`, the exam protocol names each plane's protocol"
            )
        raise ConfigError(
            f"{config_path}: {get_key_path(key)} contradicts {get_key_path('model')}, since one model cannot audit"
            f" exams; remove either, or set `model: null` at site {name}"
        )


def _resolve_site_paths(name: str, site: SiteConfig, config_path: Path, single_machine: bool) -> SiteConfig:
    relative_paths = _find_relative_paths(site)
    if relative_paths and (site.has_dedicated_cluster or not single_machine):
        yaml_key = min(SiteConfig.model_fields[field_name].alias or field_name for field_name in relative_paths)
        raise ConfigError(f"{config_path}: sites.{name}.{yaml_key} must be an absolute path on the site's nodes")
    absolute_paths = {field_name: _resolve_path(path, config_path) for field_name, path in relative_paths.items()}
    site = site.model_copy(update=absolute_paths)
    if not isinstance(site.cluster, DedicatedCluster):
        return site
    # These files are on the coordinator, like the fleet file.
    cluster_paths = {"token_file": site.cluster.token_file, "ca_bundle": site.cluster.ca_bundle}
    cluster_paths = {key: path and _resolve_path(path, config_path) for key, path in cluster_paths.items()}
    return site.model_copy(update={"cluster": site.cluster.model_copy(update=cluster_paths)})


def _find_relative_paths(site: SiteConfig) -> dict[str, str]:
    """Return the site's relative local paths by field name. The name of a bundled model or protocol is not a path."""
    addresses = {
        "input_address": site.input_address,
        "output_address": site.output_address,
        "model": None if site.model in list_bundled_models() else site.model,
        "model_store_address": site.model_store_address,
        "protocol": None if site.protocol in list_bundled_protocols() else site.protocol,
        "exam_protocol": site.exam_protocol,
        "validation_address": site.validation_address,
        "checkpoint_directory": site.checkpoint_directory,
    }
    local_paths = {name: address for name, address in addresses.items() if address and not _is_url(address)}
    return {name: path for name, path in local_paths.items() if not Path(path).is_absolute()}


def _resolve_path(path: str, config_path: Path) -> str:
    return str((config_path.parent / Path(path).expanduser()).resolve())


class _OutputIdentity(NamedTuple):
    """Equal for two addresses that refer to the same storage."""

    address: str
    s3_endpoint: str | None
    owner_site: str | None
    """Set where the storage is private to a site, so that the same address at another site is another location."""


def _get_output_identity(address: str, site_name: str, site: SiteConfig, single_machine: bool) -> _OutputIdentity:
    is_on_node_disk = not single_machine and not _is_url(address)
    is_private = site.has_dedicated_cluster or is_on_node_disk
    return _OutputIdentity(
        address=address.rstrip("/"),
        s3_endpoint=site.s3.endpoint if _is_url(address) else None,
        owner_site=site_name if is_private else None,
    )


def _validate_distinct_outputs(sites: dict[str, SiteConfig], config_path: Path, single_machine: bool) -> None:
    key_paths: dict[_OutputIdentity, str] = {}
    for name, site in sites.items():
        for yaml_key, address in (("out", site.output_address), ("models", site.model_store_address)):
            if not address:
                continue
            identity = _get_output_identity(address, name, site, single_machine)
            key_path = f"sites.{name}.{yaml_key}"
            if identity in key_paths:
                raise ConfigError(
                    f"{config_path}: {key_paths[identity]} and {key_path} are the same location; each needs its own"
                )
            key_paths[identity] = key_path
