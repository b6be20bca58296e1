"""What every DICOM file that sonofleet writes has in common."""

from pydicom.uid import UID, generate_uid

PATIENT_AND_STUDY_KEYWORDS = (
    "PatientID",
    "PatientName",
    "PatientBirthDate",
    "PatientSex",
    "StudyID",
    "StudyDate",
    "StudyTime",
    "AccessionNumber",
    "ReferringPhysicianName",
)
"""The Type 2 attributes of the Patient and General Study modules: a file must contain them, but they may be empty."""


def derive_uid(*parts: object) -> UID:
    """Return a UID that depends only on the text of `parts`, so that the same content is never stored twice."""
    return generate_uid(entropy_srcs=["sonofleet", *map(str, parts)])
