"""Find keywords in DICOM descriptions: as whole words, in any case, and with any accents and separators."""

import re
import unicodedata
from collections.abc import Container

_CJK = "\u3040-\u9fff"
# A comparison stays with its number, so that `> 20 weeks` is not `20 weeks`. Chinese and Japanese have no spaces.
_WORD_PATTERN = re.compile(rf"(?:[<>≤≥]=? *)?\d+|[{_CJK}]|[^\W\d_{_CJK}]+")
_CAMEL_CASE_BOUNDARY_PATTERN = re.compile(r"(?<=[a-z])(?=[A-Z])")
# Unicode does not decompose these into a letter and an accent.
_BASE_LETTERS = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "\u0131": "i", "æ": "ae", "œ": "oe"})


def split_words(text: str) -> list[str]:
    """Return the words and numbers of `text`, in lower case and without accents."""
    decomposed = unicodedata.normalize("NFKD", text)
    unaccented = "".join(character for character in decomposed if not unicodedata.combining(character))
    folded = _CAMEL_CASE_BOUNDARY_PATTERN.sub(" ", unaccented).casefold()
    return _WORD_PATTERN.findall(folded.translate(_BASE_LETTERS))


def normalize_keyword(keyword: str) -> str:
    """Return the key that all spellings of `keyword` share. It is empty if `keyword` has no letter or digit."""
    return "".join(split_words(keyword))


def find_keywords(text: str, keys: Container[str]) -> set[str]:
    """Return the `keys` that consecutive words of `text` spell, other than those that lie inside a longer match."""
    words = split_words(text)
    matched_keys = set()
    matched_end = 0
    for start in range(len(words)):
        for end in range(len(words), max(start, matched_end), -1):
            key = "".join(words[start:end])
            if key in keys:
                matched_keys.add(key)
                matched_end = end
                break
    return matched_keys
