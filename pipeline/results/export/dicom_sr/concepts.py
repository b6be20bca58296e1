"""The coded concepts of a report: standard ones where they exist, and otherwise those of a private scheme."""

import hashlib

import highdicom as hd
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

from pipeline.core.planes import BRAIN_PLANES

PRIVATE_CODING_SCHEME = "99SONOFLEET"
MAX_CODE_MEANING_LENGTH = 64

_CODE_VALUE_LENGTH = 12
_STANDARD_CODES_BY_VALUE = {
    "complete": codes.SCT.Complete,
    "incomplete": codes.DCM.IncompleteStudy,
    "present": codes.SCT.Present,
    "absent": codes.SCT.Absent,
}
# No standard scheme has the fetal planes themselves. The mid-sagittal plane shows the whole fetus.
_SITES_BY_PLANE = {
    **dict.fromkeys(BRAIN_PLANES, codes.SCT.Brain),
    "four-chamber": codes.SCT.Heart,
    "abdomen": codes.SCT.Abdomen,
    "femur": codes.SCT.Femur,
    "cervix": codes.SCT.Cervix,
}


def build_private_code(meaning: str, plane: str | None = None) -> hd.sr.CodedConcept:
    """Derive a code from free text. With `plane`, a class name such as `LV` has another code in each plane."""
    key = f"{plane}/{meaning}" if plane else meaning
    value = hashlib.sha256(key.encode()).hexdigest()[:_CODE_VALUE_LENGTH]
    # A backslash separates the values of a DICOM attribute.
    valid_meaning = meaning.replace("\\", "/")[:MAX_CODE_MEANING_LENGTH]
    return hd.sr.CodedConcept(value, PRIVATE_CODING_SCHEME, valid_meaning)


def build_state_code(value: str) -> Code | hd.sr.CodedConcept:
    """Return the code of an exam's status or a plane's state."""
    return _STANDARD_CODES_BY_VALUE.get(value) or build_private_code(value)


def build_finding_sites(plane: str | None) -> list[hd.sr.FindingSite] | None:
    """Return the anatomy that `plane` shows, if it is one body part."""
    return [hd.sr.FindingSite(_SITES_BY_PLANE[plane])] if plane in _SITES_BY_PLANE else None
