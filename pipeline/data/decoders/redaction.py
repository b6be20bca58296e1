"""Remove a patient's name, ids and birth date from free text."""

import datetime
import re
import unicodedata
from collections.abc import Iterable

REDACTED_TEXT = "***"

_SEPARATOR = r"[\W_]{0,2}"
_MONTH_NAME = r"[^\W\d_]{3,10}"
# A name's words may be typed without a space, as in `JaneDoe`.
_MAX_JOINED_NAME_WORDS = 3
# A shorter id is removed only as a whole word: id `1` does not occur in `1st trimester`.
_MIN_EMBEDDED_ID_LENGTH = 4


class Redactor:
    """Replaces one patient's identifiers, in any case and with any accents.

    Args:
        names: Each word is removed on its own, other than an initial.
        ids: Separators and leading zeros are optional.
        birth_date: Removed in the common orders, with a numeric or spelled month.
    """

    def __init__(self, names: Iterable[str], ids: Iterable[str], birth_date: datetime.date | None) -> None:
        words = {word for name in names for word in re.findall(r"[^\W_]+", _fold_text(name))}
        # A pseudonym such as `Case^11` must not change the code 76811.
        numbers = set(filter(str.isdigit, words))
        id_patterns = map(_build_id_pattern, [*ids, *sorted(numbers)])
        patterns = [_build_date_pattern(birth_date), *id_patterns, _build_name_pattern(words - numbers)]
        self._patterns = [re.compile(pattern) for pattern in patterns if pattern]

    def redact(self, text: str) -> str:
        """Return `text` with `REDACTED_TEXT` for each identifier."""
        for pattern in self._patterns:
            text = unicodedata.normalize("NFC", text)
            for match in reversed(list(pattern.finditer(_fold_text(text)))):
                text = text[: match.start()] + REDACTED_TEXT + text[match.end() :]
        return text


def _fold_text(text: str) -> str:
    """Remove case and accents, but keep each character at its index in the composed form."""
    characters = unicodedata.normalize("NFC", text)
    return "".join(map(_fold_character, characters))


def _fold_character(character: str) -> str:
    decomposed = unicodedata.normalize("NFKD", character)
    # A Hangul syllable decomposes into letters, and not into a letter and its accents.
    has_only_accents = all(map(unicodedata.combining, decomposed[1:]))
    return (decomposed if has_only_accents else character).lower()[0]


def _build_name_pattern(words: Iterable[str]) -> str | None:
    # One Chinese, Japanese or Korean character is a name, and not an initial.
    long_words = [word for word in words if len(word) > 1 or unicodedata.east_asian_width(word) == "W"]
    if not long_words:
        return None
    alternatives = "|".join(sorted(long_words, key=len, reverse=True))
    return rf"(?<![a-z])(?:{alternatives}){{1,{_MAX_JOINED_NAME_WORDS}}}(?![a-z])"


def _build_id_pattern(patient_id: str) -> str | None:
    characters = re.findall(r"[^\W_]", _fold_text(patient_id))
    if not characters:
        return None
    significant_characters = "".join(characters).lstrip("0")
    if len(significant_characters) < _MIN_EMBEDDED_ID_LENGTH:
        return rf"(?<![^\W_]){re.escape(_fold_text(patient_id))}(?![^\W_])"
    return rf"(?<!\d)0*{_SEPARATOR.join(significant_characters)}(?!\d)"


def _build_date_pattern(date: datetime.date | None) -> str | None:
    if date is None:
        return None
    day = rf"0?{date.day}(?:st|nd|rd|th|er)?"
    month = rf"(?:0?{date.month}|{_MONTH_NAME})"
    year = rf"(?:{date.year // 100})?{date.year % 100:02}"
    orders = [(year, month, day), (day, month, year), (month, day, year)]
    alternatives = "|".join(_SEPARATOR.join(order) for order in orders)
    # Five digits are a CPT code: 76813 is not 1976-08-13.
    return rf"(?<!\d)(?!\d{{5}}(?!\d))(?:{alternatives})(?!\d)"
