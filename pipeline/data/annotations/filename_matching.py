"""Match the image names in an annotation file to file paths, or to the `source` values of stored results."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath
from urllib.parse import unquote

from pipeline.core.errors import DataError
from pipeline.data.annotations.subsets import parse_subset_in_path
from pipeline.data.decoders.file_types import get_file_type_by_suffix

# Label Studio adds this to the name of an uploaded file.
_UPLOAD_PREFIX_PATTERN = re.compile(r"^[0-9a-f]{8}(?:-|__)")


def match_file_names(names: Iterable[str], sources: Sequence[str]) -> dict[str, str]:
    """Match each name to at most one source, and each source to at most one name.

    A name matches the source with the same path. Failing that, it matches a source if either path is the tail of the
    other, as `a.png` is of `images/a.png`. A name may omit the file extension. If no name matches in these ways, the
    directories are those of a labeling tool's server, and base names are compared instead.

    Args:
        names: Image names from the annotations, with forward slashes.
        sources: Relative file paths, with forward slashes.

    Returns:
        The source of each name that has one.

    Raises:
        DataError: If a match is ambiguous.
    """
    index = _SourceIndex(sources)
    exact_matches = {name: index.find_exact_matches(name) for name in names}
    exactly_matched_sources = {source for matches in exact_matches.values() for source in matches}

    source_by_name: dict[str, str] = {}
    name_by_source: dict[str, str] = {}
    for name, candidates in exact_matches.items():
        if not candidates:
            candidates = [source for source in index.find_tail_matches(name) if source not in exactly_matched_sources]
        if not candidates:
            continue
        if len(candidates) > 1:
            raise DataError(f"the labeled image {name} could be {candidates[0]} or {candidates[1]}")
        source = candidates[0]
        if source in name_by_source:
            raise DataError(f"the image {source} could be {name_by_source[source]} or {name} in the labels")
        name_by_source[source] = name
        source_by_name[name] = source
    return source_by_name or _match_base_names(list(exact_matches), index)


def _match_base_names(names: Sequence[str], index: "_SourceIndex") -> dict[str, str]:
    """Match the names whose base name occurs once on each side. Images of different subsets never match."""
    source_by_name = {}
    for name in names:
        name_subset = parse_subset_in_path(PurePosixPath(name))
        candidates = [
            source
            for source in index.find_base_name_matches(name)
            if name_subset is None or parse_subset_in_path(PurePosixPath(source)) in (None, name_subset)
        ]
        if len(candidates) > 1:
            raise DataError(f"the labeled image {name} could be {candidates[0]} or {candidates[1]}")
        if candidates:
            source_by_name[name] = candidates[0]
    match_counts = Counter(source_by_name.values())
    return {name: source for name, source in source_by_name.items() if match_counts[source] == 1}


class _SourceIndex:
    """Looks up sources by their full path or by a tail of it, each with and without the file extension."""

    def __init__(self, sources: Sequence[str]) -> None:
        self._sources_by_path: dict[str, list[str]] = defaultdict(list)
        self._sources_by_tail: dict[str, list[str]] = defaultdict(list)
        for source in sources:
            spellings = [source]
            extension = PurePosixPath(source).suffix
            if get_file_type_by_suffix(extension):
                spellings.append(source.removesuffix(extension))
            for spelling in spellings:
                path = _normalize_path(spelling)
                self._sources_by_path[path].append(source)
                for tail in _list_tails(path):
                    self._sources_by_tail[tail].append(source)

    def find_exact_matches(self, name: str) -> list[str]:
        return self._sources_by_path.get(_normalize_path(name), [])

    def find_tail_matches(self, name: str) -> list[str]:
        """Return the sources that end with `name`, or else those that equal the longest possible tail of `name`."""
        path = _normalize_path(name)
        if path in self._sources_by_tail:
            return self._sources_by_tail[path]
        for tail in _list_tails(path):
            if tail in self._sources_by_path:
                return self._sources_by_path[tail]
        return []

    def find_base_name_matches(self, name: str) -> list[str]:
        """Return the sources with the base name of `name`, which may be a URL or have Label Studio's prefix."""
        base_name = name.rpartition("/")[2]
        # Label Studio refers to local storage as `/data/local-files/?d=PATH`.
        url_base_name = unquote(name).replace("?d=", "/").rpartition("/")[2]
        for spelling in (base_name, url_base_name, _UPLOAD_PREFIX_PATTERN.sub("", url_base_name)):
            key = _normalize_path(spelling)
            sources = [*self._sources_by_path.get(key, ()), *self._sources_by_tail.get(key, ())]
            if sources:
                return sources
        return []


def _normalize_path(path: str) -> str:
    # macOS stores accented letters in decomposed form, and pasted text has no-break spaces.
    return unicodedata.normalize("NFC", path).replace("\N{NO-BREAK SPACE}", " ")


def _list_tails(path: str) -> list[str]:
    """Return `b/c` and `c` for `a/b/c`."""
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(1, len(parts))]
