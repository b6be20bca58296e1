"""Format a DICOM person name for display, with one spelling for all of its variants."""

import re
import unicodedata

_MAX_INITIALS_LENGTH = 3
_MC_PREFIX_PATTERN = re.compile(r"\bMc\w")


def format_person_name(value: str) -> str:
    """Convert `FAMILY^given^middle^prefix^suffix` to `Family, Given Middle`. It is empty if `value` has no name.

    Of the alphabetic, ideographic and phonetic forms, the first that is present is used.
    """
    forms = unicodedata.normalize("NFC", value).split("=")
    form = next((form for form in forms if form.strip("^ ")), "")
    family_name, *other_names = form.split("^")
    given_names = " ".join(other_names[:2])
    parts = [" ".join(map(_normalize_case, part.split())) for part in (*family_name.split(","), given_names)]
    name = ", ".join(filter(None, parts))
    return name.upper() if len(name) <= _MAX_INITIALS_LENGTH else name


def _normalize_case(word: str) -> str:
    """A word with a digit is a login name, such as `US01`."""
    if any(map(str.isdigit, word)):
        return word.upper()
    # Upper case first, so that `ß` and `SS` agree. The lower case of `İ` would keep its dot as a second character.
    title = word.upper().title().replace("i\N{COMBINING DOT ABOVE}", "i")
    return _MC_PREFIX_PATTERN.sub(lambda match: f"Mc{match[0][-1].upper()}", title)
