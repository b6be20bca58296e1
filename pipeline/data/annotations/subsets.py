"""The training, validation and test subsets that a dataset declares."""

import re
from collections.abc import Callable, Collection, Mapping
from pathlib import PurePath
from typing import Literal

from pipeline.data.annotations.types import AnnotationSet, Subset

type SubsetReaders = Mapping[Subset | None, Callable[[], AnnotationSet]]
"""A reader for each subset. A dataset without subsets has the single key None."""

type Purpose = Literal["training", "evaluation"]

_SUBSET_BY_WORD: dict[str, Subset] = {
    # CVAT puts the tasks that have no subset in `default`.
    **dict.fromkeys(("train", "training", "default"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# Also matches COCO's `train2017`, `val_set`, and CVAT's `obj_train_data`.
_SUBSET_NAME_PATTERN = re.compile(r"(?:obj_)?([a-z]+?)[-_ ]?(?:20\d\d|set|data)?")
_PREFERRED_SUBSETS: dict[Purpose, tuple[Subset, ...]] = {"training": ("train",), "evaluation": ("val", "test")}


def parse_subset_name(name: str) -> Subset | None:
    """Return the subset that a directory name, list name or YAML key stands for, if any."""
    match = _SUBSET_NAME_PATTERN.fullmatch(name.lower())
    return _SUBSET_BY_WORD.get(match[1]) if match else None


def parse_subset_in_stem(stem: str) -> Subset | None:
    """Return the subset that a file name such as `instances_val2017` or `train_boxes` mentions, if exactly one."""
    subsets = {parse_subset_name(word) for word in re.split(r"[-_. ]", stem)} - {None}
    return subsets.pop() if len(subsets) == 1 else None


def parse_subset_in_path(relative_path: PurePath) -> Subset | None:
    """Return the subset of the innermost directory of `relative_path` that names one."""
    return next(filter(None, map(parse_subset_name, reversed(relative_path.parent.parts))), None)


def group_names_by_directory(names: Collection[str]) -> dict[Subset | None, list[str]]:
    """Group image names by their subset directories. Names in none are training images, if there are subsets."""
    subset_by_name = {name: parse_subset_in_path(PurePath(name)) for name in names}
    if len(set(subset_by_name.values()) - {None}) <= 1:
        return {None: list(names)}
    groups: dict[Subset | None, list[str]] = {}
    for name, subset in subset_by_name.items():
        groups.setdefault(subset or "train", []).append(name)
    return groups


def choose_subset(available: Collection[Subset | None], purpose: Purpose) -> Subset | None:
    """Return the subset for `purpose`, or None if there is none. A dataset's only subset serves both purposes."""
    if len(available) == 1:
        return next(iter(available))
    return next((subset for subset in _PREFERRED_SUBSETS[purpose] if subset in available), None)
