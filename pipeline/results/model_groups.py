"""Grouping of run configs by what their models detect. A class name is meaningful only within one group."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from pipeline.core.class_names import normalize_class_name
from pipeline.core.errors import DataError
from pipeline.core.records import ReasonCode
from pipeline.results.queries import merge_class_names, read_configs
from pipeline.results.schema import IS_SCREENED, ImageRow, RunConfig
from pipeline.results.store import ResultStore


@dataclass(frozen=True)
class ModelGroup:
    """The configs that grade one plane.

    Attributes:
        name: The value of `--plane` that selects the group: its plane, or a model id if no config names a plane.
        configs: By the value of the `setup` column.
    """

    name: str
    configs: dict[str, RunConfig]

    @property
    def class_names(self) -> list[str]:
        """The union of the models' classes."""
        return merge_class_names(self.configs.values())

    @property
    def is_routed(self) -> bool:
        """Whether a classifier chose the frames of any config."""
        return any(config.is_routed for config in self.configs.values())

    def matches_classes(self, class_names: Collection[str]) -> bool:
        """Test whether most of the shorter class list is in the other. One name, such as `LV`, may be a homonym."""
        own_keys = set(map(normalize_class_name, self.class_names))
        other_keys = set(map(normalize_class_name, class_names))
        return 2 * len(own_keys & other_keys) > min(len(own_keys), len(other_keys))


def is_graded_as_shown(row: ImageRow) -> bool:
    """Test whether a frame has a verdict and boxes, and `--model` did not reject it as another plane."""
    return bool(row["verdict"]) and ReasonCode.OTHER_PLANE not in (row["reason_codes"] or ())


def read_model_groups(store: ResultStore, *, include_unused: bool = False) -> list[ModelGroup]:
    """Group the detectors of the screened frames by plane.

    A model that names no plane, as in format version 1, joins the models that have the same classes.

    Args:
        store: The results.
        include_unused: Whether to include a routed run's detectors that no frame reached.
    """
    setups = store.read_table("images", ["source", "status", "setup"], IS_SCREENED)["setup"]
    configs = read_configs(store, setups.unique().to_pylist())
    if include_unused:
        configs = {grader.id: grader for config in configs.values() for grader in config.graders.values()} | configs
    detector_configs = {config_id: config for config_id, config in configs.items() if config.classes}

    names_by_classes = {frozenset(config.classes): config.plane for config in detector_configs.values() if config.plane}
    configs_by_name: dict[str, dict[str, RunConfig]] = defaultdict(dict)
    for config_id, config in detector_configs.items():
        name = config.plane or names_by_classes.setdefault(frozenset(config.classes), config.model_id)
        configs_by_name[name][config_id] = config
    return [ModelGroup(name, configs_by_name[name]) for name in sorted(configs_by_name)]


def select_model_group(groups: Sequence[ModelGroup], name: str | None) -> ModelGroup:
    """Return the group called `name`, or with None the only group.

    Raises:
        DataError: If there is no such group.
    """
    if not groups:
        raise DataError("no frame of these results was graded by a detector")
    choices = ", ".join(group.name for group in groups)
    if name is None:
        if len(groups) > 1:
            raise DataError(f"the results hold boxes of different planes or models; pass --plane with one of {choices}")
        return groups[0]
    for group in groups:
        if normalize_class_name(group.name) == normalize_class_name(name):
            return group
    raise DataError(f"no frame of these results was graded as {name}; pass --plane with one of {choices}")
