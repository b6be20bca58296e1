"""Extract the DICOM attributes that are stored. A missing or malformed one is dropped, and never fails the file."""

import datetime
import re
import unicodedata
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import pydicom
from pydicom import Dataset
from pydicom.multival import MultiValue

from pipeline.core.geometry import SizeHW, compute_containment_mask, get_window_size
from pipeline.core.records import DicomTags, UltrasoundRegion, get_latest_current_date
from pipeline.data.decoders.dicom_descriptions import DESCRIPTION_KEYWORDS_BY_PRIORITY
from pipeline.data.decoders.person_names import format_person_name
from pipeline.data.decoders.pixel_aspect import select_pixel_aspect_ratio
from pipeline.data.decoders.redaction import Redactor

# Enumerated values of the US Region Calibration module (DICOM PS3.3, C.8.5.5).
_SPATIAL_FORMAT_2D = 1
_DATA_TYPE_TISSUE = 1
_DATA_TYPE_COLOR_FLOW = 2
_PHYSICAL_UNIT_CM = 3

_DATE_KEYWORDS = ("StudyDate", "ContentDate", "AcquisitionDateTime", "SeriesDate", "AcquisitionDate")
# Anonymizers write dates such as 1900-01-01 and 9999-12-31, and a clock without power restarts at its epoch.
_PLAUSIBLE_YEARS = range(1981, 2099)
_CLOCK_RESET_DATES = (datetime.date(1990, 1, 1), datetime.date(2000, 1, 1), datetime.date(2001, 1, 1))

_PATIENT_NAME_KEYWORDS = ("PatientName", "OtherPatientNames", "PatientBirthName", "PatientMotherBirthName")
_PATIENT_ID_KEYWORDS = ("PatientID", "OtherPatientIDs")
_CODE_KEYWORDS = ("CodeValue", "LongCodeValue", "CodeMeaning")
_VALUE_SEPARATOR = "; "
_MAX_VALUE_COUNT = 8

_MAX_TEXT_LENGTH = 64
_MAX_DESCRIPTION_LENGTH = 256
# Longer than the stored text, so that truncation cannot cut an identifier in two before it is redacted.
_MAX_RAW_TEXT_LENGTH = 1024
# With a corrupt length, a value runs on into the patient's attributes, whose tags contain these control characters.
# Tab and escape occur in text.
_BINARY_DATA_PATTERN = re.compile(r"[\x00-\x08\x0a-\x1a\x1c-\x1f]")

# Each holds a pixel's height, then its width.
_PIXEL_SIZE_KEYWORDS = ("PixelAspectRatio", "PixelSpacing", "ImagerPixelSpacing", "NominalScannedPixelSpacing")
_REGIONS_KEYWORD = "SequenceOfUltrasoundRegions"
_REGION_BOUND_KEYWORDS = ("RegionLocationMinX0", "RegionLocationMinY0", "RegionLocationMaxX1", "RegionLocationMaxY1")
# A coordinate beyond this multiple of the image's size is corrupt, and no sign that the image was downscaled.
_MAX_RESIZE_FACTOR = 4
# Scanners disagree on whether a region's maximum coordinate is inclusive.
_REGION_TOLERANCE_PX = 2
_MIN_REGION_SIDE_PX = 32
_MAX_PIXEL_SPACING_MM = 100
_MM_PER_CM = 10


def extract_tags(dataset: Dataset) -> DicomTags:
    """Return the attributes by which results are grouped. The patient's are read only to be redacted."""
    patient_names = [name for keyword in _PATIENT_NAME_KEYWORDS for name in _read_raw_texts(dataset, keyword)]
    patient_ids = _read_patient_ids(dataset)
    redactor = Redactor(patient_names, patient_ids, _read_date(dataset, "PatientBirthDate"))
    accession = _read_text(dataset, "AccessionNumber")
    return DicomTags(
        study=_read_text(dataset, "StudyInstanceUID"),
        series=_read_text(dataset, "SeriesInstanceUID"),
        instance=_read_text(dataset, "SOPInstanceUID"),
        date=_read_acquisition_date(dataset),
        make=_read_text(dataset, "Manufacturer"),
        scanner_model=_read_text(dataset, "ManufacturerModelName"),
        station=_read_text(dataset, "StationName"),
        accession=None if accession in patient_ids else accession,
        operator=_read_operators(dataset, patient_names),
        descriptions=_read_descriptions(dataset, redactor),
    )


def _read_patient_ids(dataset: Dataset) -> list[str]:
    items = [dataset, *_read_items(dataset, "OtherPatientIDsSequence")[:_MAX_VALUE_COUNT]]
    return [text for item in items for keyword in _PATIENT_ID_KEYWORDS for text in _read_raw_texts(item, keyword)]


def _read_operators(dataset: Dataset, patient_names: Sequence[str]) -> str | None:
    """Return the sorted names of all operators, or else those of their identification codes."""
    names = _format_names(_read_raw_texts(dataset, "OperatorsName")) or _format_names(_read_operator_codes(dataset))
    operators = sorted(names - _format_names(patient_names))
    return _VALUE_SEPARATOR.join(_escape_text(name[:_MAX_TEXT_LENGTH]) for name in operators) or None


def _format_names(values: Sequence[str]) -> set[str]:
    return set(filter(None, map(format_person_name, values)))


def _read_operator_codes(dataset: Dataset) -> list[str]:
    """Return the meaning of each operator's first code, which is the name, or else its value."""
    texts = []
    for operator in _read_items(dataset, "OperatorIdentificationSequence")[:_MAX_VALUE_COUNT]:
        for code in _read_items(operator, "PersonIdentificationCodeSequence")[:1]:
            texts += _read_raw_texts(code, "CodeMeaning") or _read_raw_texts(code, "CodeValue")
    return texts


def _read_descriptions(dataset: Dataset, redactor: Redactor) -> tuple[tuple[str, str], ...]:
    # A modality copies the worklist's attributes into this sequence.
    items = [dataset, *_read_items(dataset, "RequestAttributesSequence")[:_MAX_VALUE_COUNT]]
    descriptions = []
    for keyword in chain.from_iterable(DESCRIPTION_KEYWORDS_BY_PRIORITY):
        read_texts = _read_codes if keyword.endswith("Sequence") else _read_raw_texts
        texts = dict.fromkeys(text for item in items for text in read_texts(item, keyword))
        if texts:
            redacted_text = redactor.redact(_VALUE_SEPARATOR.join(texts))
            descriptions.append((keyword, _escape_text(redacted_text[:_MAX_DESCRIPTION_LENGTH])))
    return tuple(descriptions)


def _read_codes(dataset: Dataset, keyword: str) -> list[str]:
    """Return the value and meaning of each item of a code sequence."""
    items = _read_items(dataset, keyword)[:_MAX_VALUE_COUNT]
    return [text for item in items for code_keyword in _CODE_KEYWORDS for text in _read_raw_texts(item, code_keyword)]


def extract_regions(dataset: Dataset, image_hw: SizeHW) -> tuple[UltrasoundRegion, ...]:
    """Return the 2D tissue regions, sorted by position, without those that are malformed, tiny or nested.

    If any region extends past the image, the image was resized or cropped after acquisition, and none is returned.
    """
    height, width = image_hw
    parsed_items = [_parse_tissue_region(item, image_hw) for item in _read_items(dataset, _REGIONS_KEYWORD)]
    declared_regions = list(filter(None, parsed_items)) or _read_pixel_spacing_region(dataset, image_hw)

    regions: list[UltrasoundRegion] = []
    for region in sorted(declared_regions, key=_compute_region_area, reverse=True):
        x0, y0, x1, y1 = region.window_xyxy
        if min(get_window_size(region.window_xyxy)) < _MIN_REGION_SIDE_PX:
            continue
        if x1 > width + _REGION_TOLERANCE_PX or y1 > height + _REGION_TOLERANCE_PX:
            return ()
        if any(_contains_center(larger_region, region) for larger_region in regions):
            continue
        clipped_window = (x0, y0, min(x1, width), min(y1, height))
        regions.append(UltrasoundRegion(clipped_window, region.spacing_xy_mm))
    return tuple(sorted(regions, key=lambda region: region.window_xyxy))


def extract_pixel_aspect_ratio(dataset: Dataset, regions: Sequence[UltrasoundRegion]) -> float | None:
    """Return a pixel's height over its width, or None unless an attribute says that pixels are not square.

    The calibration of the largest of `regions` comes first, since it describes the tissue and not the display.
    """
    calibrated_regions = [region for region in regions if region.spacing_xy_mm]
    largest_region = max(calibrated_regions, key=_compute_region_area, default=None)
    pixel_sizes_hw = [largest_region.spacing_xy_mm[::-1]] if largest_region and largest_region.spacing_xy_mm else []
    pixel_sizes_hw += [_read_pair(dataset, keyword) for keyword in _PIXEL_SIZE_KEYWORDS]
    pixel_sizes_hw.append(_read_pair(get_functional_group(dataset, "PixelMeasuresSequence"), "PixelSpacing"))
    return select_pixel_aspect_ratio(pixel_sizes_hw)


def read_declared_frame_count(dataset: Dataset) -> int:
    """Return `NumberOfFrames`, or 1 if it is missing or malformed."""
    value = _read_value(dataset, "NumberOfFrames")
    return max(1, int(value)) if isinstance(value, int) else 1


def get_functional_group(dataset: Dataset, keyword: str) -> Dataset:
    """Return an enhanced object's functional group `keyword`, for all frames or the first. Otherwise `dataset`."""
    for sequence_keyword in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        groups = _read_items(dataset, sequence_keyword)
        items = _read_items(groups[0], keyword) if groups else ()
        if items:
            return items[0]
    return dataset


def _read_items(dataset: Dataset, keyword: str) -> Sequence[Dataset]:
    items = _read_value(dataset, keyword)
    return items if isinstance(items, pydicom.Sequence) else ()


def _parse_tissue_region(item: Dataset, image_hw: SizeHW) -> UltrasoundRegion | None:
    """Return None for a region of another type, or for one whose window is malformed."""
    if _read_value(item, "RegionSpatialFormat") != _SPATIAL_FORMAT_2D:
        return None
    if _read_value(item, "RegionDataType") not in (_DATA_TYPE_TISSUE, _DATA_TYPE_COLOR_FLOW):
        return None
    try:
        x0, y0, max_x, max_y = (int(_read_value(item, keyword)) for keyword in _REGION_BOUND_KEYWORDS)
    except (TypeError, ValueError, OverflowError):
        return None
    window_xyxy = (x0, y0, max_x + 1, max_y + 1)
    if min(x0, y0) < 0 or max(max_x, max_y) > _MAX_RESIZE_FACTOR * max(image_hw):
        return None

    spacing_xy_mm = None
    if all(_read_value(item, f"PhysicalUnits{axis}Direction") == _PHYSICAL_UNIT_CM for axis in "XY"):
        delta_x, delta_y = (_read_value(item, f"PhysicalDelta{axis}") for axis in "XY")
        spacing_xy_mm = _parse_spacing(delta_x, delta_y, _MM_PER_CM)
    return UltrasoundRegion(window_xyxy, spacing_xy_mm)


def _read_pixel_spacing_region(dataset: Dataset, image_hw: SizeHW) -> list[UltrasoundRegion]:
    """Return one region that covers the image if `PixelSpacing` is present, and otherwise none."""
    spacing_y_mm, spacing_x_mm = _read_pair(dataset, "PixelSpacing")
    if spacing_x_mm is None:
        return []
    height, width = image_hw
    return [UltrasoundRegion((0, 0, width, height), _parse_spacing(spacing_x_mm, spacing_y_mm, mm_per_unit=1))]


def _parse_spacing(delta_x: Any, delta_y: Any, mm_per_unit: float) -> tuple[float, float] | None:
    """Return the (x, y) spacing in millimeters, or None if either value is missing, malformed or implausible."""
    try:
        spacing_x_mm = abs(float(delta_x)) * mm_per_unit
        spacing_y_mm = abs(float(delta_y)) * mm_per_unit
    except (TypeError, ValueError):
        return None
    if 0 < spacing_x_mm < _MAX_PIXEL_SPACING_MM and 0 < spacing_y_mm < _MAX_PIXEL_SPACING_MM:
        return spacing_x_mm, spacing_y_mm
    return None


def _compute_region_area(region: UltrasoundRegion) -> int:
    height, width = get_window_size(region.window_xyxy)
    return height * width


def _contains_center(outer: UltrasoundRegion, inner: UltrasoundRegion) -> bool:
    """Test whether the center of `inner` lies in `outer` or on its border."""
    x0, y0, x1, y1 = inner.window_xyxy
    center_xy = np.array([[(x0 + x1) / 2, (y0 + y1) / 2]])
    # Centers are multiples of half a pixel, so this padding includes exactly the right and bottom edges.
    closed_window_xyxy = np.add(outer.window_xyxy, (0, 0, 0.5, 0.5))
    return bool(compute_containment_mask(center_xy, closed_window_xyxy)[0])


def _read_value(dataset: Dataset, keyword: str) -> Any:
    """Return None if the attribute is missing or cannot be parsed."""
    try:
        return dataset.get(keyword)
    except Exception:  # pydicom parses a value on first access, and a corrupt one can raise any exception.
        return None


def _read_pair(dataset: Dataset, keyword: str) -> tuple[Any, Any]:
    """Return the values of an attribute with a multiplicity of 2, or else two Nones."""
    values = _read_value(dataset, keyword)
    return (values[0], values[1]) if isinstance(values, MultiValue) and len(values) == 2 else (None, None)


def _read_text(dataset: Dataset, keyword: str) -> str | None:
    text = str(_read_value(dataset, keyword) or "")[:_MAX_TEXT_LENGTH]
    return _escape_text(_BINARY_DATA_PATTERN.split(text, maxsplit=1)[0].strip()) or None


def _read_raw_texts(dataset: Dataset, keyword: str) -> list[str]:
    """Return the attribute's non-empty values up to any binary data, without escaping them."""
    value = _read_value(dataset, keyword)
    values = value[:_MAX_VALUE_COUNT] if isinstance(value, MultiValue) else [value or ""]
    # Joined, so that no value after the binary data is kept.
    text = "\\".join(item.decode("latin-1") if isinstance(item, bytes) else str(item) for item in values)
    text = _BINARY_DATA_PATTERN.split(text[:_MAX_RAW_TEXT_LENGTH], maxsplit=1)[0]
    return list(filter(None, map(str.strip, text.split("\\"))))


def _escape_text(text: str) -> str:
    return "".join(map(_escape_unprintable, text))


def _escape_unprintable(character: str) -> str:
    """Text in an undeclared character set has such characters. They may be all that tells two stations apart."""
    if character.isprintable() or unicodedata.category(character) == "Zs":
        return character
    return character.encode("unicode_escape").decode()


def _read_acquisition_date(dataset: Dataset) -> datetime.date | None:
    """Return the first real date among `_DATE_KEYWORDS`. One in the future counts only if there is no other."""
    dates = [date for keyword in _DATE_KEYWORDS if (date := _read_date(dataset, keyword))]
    real_dates = [date for date in dates if date.year in _PLAUSIBLE_YEARS and date not in _CLOCK_RESET_DATES]
    return min(real_dates, key=lambda date: date > get_latest_current_date(), default=None)


def _read_date(dataset: Dataset, keyword: str) -> datetime.date | None:
    text = _read_text(dataset, keyword) or ""
    # Old files write 1997.04.24 instead of 19970424.
    date_digits = text.replace(".", "")[: len("YYYYMMDD")]
    try:
        return datetime.date.fromisoformat(date_digits)
    except ValueError:
        return None
