"""Read what a report needs from a study's files: their identifiers, and the patient's attributes."""

import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import pydicom
from pydicom import Dataset
from pydicom.uid import SecondaryCaptureImageStorage, UltrasoundImageStorage, UltrasoundMultiFrameImageStorage

from pipeline.core.errors import ErrorCode, InputError
from pipeline.data.decoders.base import translate_library_errors
from pipeline.results.schema import ImageRow
from pipeline.results.source_frames import SOURCE_FRAME_COLUMNS, SourceFrameReader

logger = logging.getLogger(__name__)

STUDY_FILE_COLUMNS = (*SOURCE_FRAME_COLUMNS, "study", "series", "instance", "frames")
"""The `images` columns that `read_study_files` needs."""

_RETIRED_ULTRASOUND_IMAGE_STORAGE = "1.2.840.10008.5.1.4.1.1.6"
_SINGLE_FRAME_SOP_CLASSES = (UltrasoundImageStorage, _RETIRED_ULTRASOUND_IMAGE_STORAGE, SecondaryCaptureImageStorage)


@dataclass(frozen=True)
class ImageInstance:
    """The identifiers by which a report refers to a DICOM file."""

    sop_class_uid: str
    sop_instance_uid: str
    series_uid: str
    frame_count: int

    @property
    def has_addressable_frames(self) -> bool:
        """False for several frames in a single-frame class, for which a frame number is not allowed."""
        return self.frame_count == 1 or self.sop_class_uid not in _SINGLE_FRAME_SOP_CLASSES


@dataclass(frozen=True)
class StudyFiles:
    """The files of one study.

    Attributes:
        header: That of the first readable file, from which the report copies the patient and study attributes.
        instances_by_source: The files that have a series and an instance UID. No other can be referenced.
        unreadable_count: Files that are missing or have changed. They are referenced by their stored UIDs.
    """

    header: Dataset
    instances_by_source: dict[str, ImageInstance]
    unreadable_count: int


def read_study_files(rows: Sequence[ImageRow], frame_reader: SourceFrameReader) -> StudyFiles:
    """Read the header of each file of `rows`, which are the frames of one study.

    Raises:
        InputError: If no file is readable, none can be referenced, or the files name different patients.
    """
    rows_by_source = {row["source"]: row for row in rows}
    first_header = None
    sop_classes_by_source = {}
    patient_ids = set()
    errors = []
    for source, row in rows_by_source.items():
        try:
            with frame_reader.open_file(row) as path, translate_dicom_errors():
                header = pydicom.dcmread(path, force=True, stop_before_pixels=True)
                sop_class_uid = header.get("SOPClassUID") or header.file_meta.get("MediaStorageSOPClassUID")
                patient_ids.add(str(header.get("PatientID") or ""))
        except InputError as error:
            logger.info("cannot reopen %r: %s", source, error)
            errors.append(error)
            continue
        first_header = first_header or header
        if sop_class_uid:
            sop_classes_by_source[source] = sop_class_uid
    if first_header is None:
        message = f"no file of the study can be read for the patient's attributes (see --input): {errors[0]}"
        raise InputError(message, code=errors[0].code)
    if len(patient_ids - {""}) > 1:
        raise InputError("the files of the study have different values of PatientID", code=ErrorCode.INVALID_DATA)

    instances_by_source = _identify_instances(rows_by_source, sop_classes_by_source)
    if not instances_by_source:
        message = "no file of the study has both a SeriesInstanceUID and a SOPInstanceUID"
        raise InputError(message, code=ErrorCode.INVALID_DATA)
    return StudyFiles(first_header, instances_by_source, len(errors))


def translate_dicom_errors() -> AbstractContextManager[None]:
    """Apply `translate_library_errors` to pydicom and highdicom, while they copy attributes to a report."""
    return translate_library_errors(_create_attribute_error)


def _create_attribute_error(cause: Exception) -> InputError:
    message = f"a DICOM attribute cannot be copied to the report ({type(cause).__name__}; see the log)"
    return InputError(message, code=ErrorCode.INVALID_DATA)


def _identify_instances(
    rows_by_source: dict[str, ImageRow], sop_classes_by_source: dict[str, str]
) -> dict[str, ImageInstance]:
    """The results store no SOP class. An unreadable file gets that of a similar file, or else an ultrasound class."""

    def get_similarity_key(row: ImageRow) -> tuple[str | None, bool]:
        return row["series"], row["frames"] > 1

    sop_classes_by_key = {
        get_similarity_key(rows_by_source[source]): sop_class_uid
        for source, sop_class_uid in sop_classes_by_source.items()
    }
    instances_by_source = {}
    for source, row in rows_by_source.items():
        if not row["series"] or not row["instance"]:
            continue
        default_class = UltrasoundMultiFrameImageStorage if row["frames"] > 1 else UltrasoundImageStorage
        similar_class = sop_classes_by_key.get(get_similarity_key(row), default_class)
        sop_class_uid = sop_classes_by_source.get(source, similar_class)
        instances_by_source[source] = ImageInstance(sop_class_uid, row["instance"], row["series"], row["frames"])
    return instances_by_source
