"""Comparison of class names across label files, protocols and models."""

import unicodedata
from collections.abc import Iterable


def normalize_class_name(name: str) -> str:
    """Return a key that ignores case, Unicode form, whitespace, underscores and hyphens."""
    folded = unicodedata.normalize("NFKC", name).casefold()
    words = folded.replace("_", " ").replace("-", " ").split()
    return "".join(words)


def is_same_anatomy(first_class_names: Iterable[str], second_class_names: Iterable[str]) -> bool:
    """Whether two models detect one anatomy: they share more than half of the classes of the one that has fewer.

    A retrained model may add or drop a class. One shared name is not enough: `LV` is a ventricle of the head or heart.
    """
    first_keys = set(map(normalize_class_name, first_class_names))
    second_keys = set(map(normalize_class_name, second_class_names))
    return 2 * len(first_keys & second_keys) > min(len(first_keys), len(second_keys))
