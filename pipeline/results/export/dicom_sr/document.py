"""Wrap a content tree in a valid Comprehensive SR document, with the patient and study attributes of an image."""

import datetime
import hashlib
import io
from collections.abc import Mapping
from importlib.metadata import version

import highdicom as hd
from pydicom import DataElement, Dataset
from pydicom.uid import UID, UltrasoundImageStorage
from pydicom.valuerep import VALIDATORS

from pipeline.data.dicom_writing import PATIENT_AND_STUDY_KEYWORDS, derive_uid
from pipeline.results.export.dicom_sr.concepts import PRIVATE_CODING_SCHEME
from pipeline.results.export.dicom_sr.study_files import ImageInstance, StudyFiles

_SERIES_NUMBER = 9001
_UTF8_CHARACTER_SET = "ISO_IR 192"
_PATIENT_SEX_VALUES = ("M", "F", "O")
# ACR-NEMA files use the forms 1997.04.24 and 14:04:38.
_SEPARATORS_BY_VR = {"DA": ".-/", "TM": ":", "AS": ""}
_REFERENCING_KEYWORDS = ("ContentSequence", "CurrentRequestedProcedureEvidenceSequence")
# These determine the SOPInstanceUID. Times and software versions do not, so a PACS gets the same content only once.
_IDENTIFYING_KEYWORDS = (*PATIENT_AND_STUDY_KEYWORDS, "StudyInstanceUID", *_REFERENCING_KEYWORDS)
_EXPORT_TIME_KEYWORDS = ("InstanceCreationDate", "InstanceCreationTime", "ContributionDateTime")


def build_document(
    study_uid: str, files: StudyFiles, content: hd.sr.MeasurementReport, screened_at: datetime.datetime
) -> Dataset:
    """Return the report of a study. All of its versions share a series, and each has its own `SOPInstanceUID`."""
    instances_by_uid = {instance.sop_instance_uid: instance for instance in files.instances_by_source.values()}
    first_instance, *other_instances = instances_by_uid.values()
    # highdicom copies the patient and study attributes from the first evidence.
    evidence = [_build_evidence(study_uid, first_instance, _fill_required_attributes(files.header))]
    evidence += [_build_evidence(study_uid, instance, Dataset()) for instance in other_instances]
    local_time = screened_at.astimezone()
    report = hd.sr.ComprehensiveSR(
        evidence=evidence,
        content=content,
        series_instance_uid=derive_uid(study_uid, "exam reports"),
        series_number=_SERIES_NUMBER,
        sop_instance_uid=derive_uid("placeholder"),
        instance_number=1,
        manufacturer="sonofleet",
        software_versions=version("sonofleet"),
        series_description="Plane quality, not for diagnosis",
        is_complete=True,
        content_date=local_time.date(),
        content_time=local_time.time(),
        coding_schemes=[hd.coding_schemes.CodingSchemeIdentificationItem(PRIVATE_CODING_SCHEME, name="sonofleet")],
    )
    _remove_export_times(report)
    _set_referenced_classes(report, instances_by_uid)
    _normalize_copied_values(report)
    report.SOPInstanceUID = _derive_instance_uid(report)
    report.file_meta.MediaStorageSOPInstanceUID = report.SOPInstanceUID
    return report


def encode_document(report: Dataset) -> bytes:
    """Return the content of a DICOM file."""
    buffer = io.BytesIO()
    report.save_as(buffer, enforce_file_format=True)
    return buffer.getvalue()


def _fill_required_attributes(header: Dataset) -> Dataset:
    for keyword in PATIENT_AND_STUDY_KEYWORDS:
        header.setdefault(keyword, "")
    if header.PatientSex not in _PATIENT_SEX_VALUES:
        header.PatientSex = ""
    return header


def _build_evidence(study_uid: str, instance: ImageInstance, dataset: Dataset) -> Dataset:
    """highdicom rejects retired and private classes, so the class is a placeholder until `_set_referenced_classes`."""
    dataset.SOPClassUID = UltrasoundImageStorage
    dataset.SOPInstanceUID = instance.sop_instance_uid
    dataset.SeriesInstanceUID = instance.series_uid
    dataset.StudyInstanceUID = study_uid
    return dataset


def _remove_export_times(report: Dataset) -> None:
    """Without these optional attributes, a repeated export gives identical bytes."""
    for dataset in (report, *report.ContributingEquipmentSequence):
        for keyword in _EXPORT_TIME_KEYWORDS:
            dataset.pop(keyword, None)


def _set_referenced_classes(report: Dataset, instances_by_uid: Mapping[str, ImageInstance]) -> None:
    """Set the class of each image in the content and the evidence. Copied sequences may refer to other objects."""

    def set_class(dataset: Dataset, element: DataElement) -> None:
        if element.keyword == "ReferencedSOPInstanceUID":
            dataset.ReferencedSOPClassUID = instances_by_uid[element.value].sop_class_uid

    for keyword in _REFERENCING_KEYWORDS:
        for item in report[keyword].value:
            item.walk(set_class)


def _normalize_copied_values(report: Dataset) -> None:
    """Encode all text as UTF-8, and repair or empty malformed dates, times and ages, also within sequences."""

    def normalize_element(dataset: Dataset, element: DataElement) -> None:
        # Visiting an element decodes it with the source's character set. Only a name retains its bytes as well.
        if element.keyword == "SpecificCharacterSet":
            del dataset[element.tag]
        elif element.is_empty:
            return
        elif element.VR == "PN":
            element.value = [str(name) for name in element.value] if element.VM > 1 else str(element.value)
        elif element.VR in _SEPARATORS_BY_VR and element.VM == 1:
            text = str(element.value).translate(str.maketrans("", "", _SEPARATORS_BY_VR[element.VR]))
            is_valid, _ = VALIDATORS[element.VR](element.VR, text)
            element.value = text if is_valid else ""

    report.walk(normalize_element)
    report.SpecificCharacterSet = _UTF8_CHARACTER_SET


def _derive_instance_uid(report: Dataset) -> UID:
    identifying_attributes = Dataset({report[keyword].tag: report[keyword] for keyword in _IDENTIFYING_KEYWORDS})
    return derive_uid(hashlib.sha256(identifying_attributes.to_json().encode()).hexdigest())
