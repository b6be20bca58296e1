"""Recognize an exam's type from the descriptions in its DICOM files."""

from collections.abc import Collection
from functools import cache

from pipeline.data.decoders.dicom_descriptions import DESCRIPTION_KEYWORDS_BY_PRIORITY
from pipeline.screening.exam_keywords import find_keywords, normalize_keyword
from pipeline.screening.exam_protocol import ExamRules


class ExamTypeRecognizer:
    """Applies the keywords of `rules`. Each distinct text is searched once."""

    def __init__(self, rules: ExamRules) -> None:
        self._types_by_key = rules.index_keywords()
        self._excluded_keys = set(map(normalize_keyword, rules.excluded_keywords))
        all_keys = self._excluded_keys.union(self._types_by_key)
        self._find_keys = cache(lambda text: find_keywords(text, all_keys))

    def match_exam_types(self, descriptions: Collection[tuple[str, str]]) -> set[str]:
        """Return the types that a study's descriptions name: one, none, or several if they are ambiguous.

        The first group of attributes with any keyword decides. An excluded keyword in it matches no type.

        Args:
            descriptions: (DICOM keyword, text) pairs from all files of the study.
        """
        for attributes in DESCRIPTION_KEYWORDS_BY_PRIORITY:
            keys = {key for name, text in descriptions if name in attributes for key in self._find_keys(text)}
            if keys & self._excluded_keys:
                return set()
            if keys:
                return {self._types_by_key[key] for key in keys}
        return set()
