"""Synthetic exams, written as DICOM studies. All content is a deterministic function of the arguments."""

import datetime
import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, FileMetaDataset
from pydicom.tag import Tag
from pydicom.uid import ExplicitVRLittleEndian, UltrasoundImageStorage, UltrasoundMultiFrameImageStorage

from pipeline.core.geometry import GrayImage
from pipeline.data.dicom_writing import PATIENT_AND_STUDY_KEYWORDS, derive_uid
from pipeline.data.synthetic.anatomy import CLASS_NAMES
from pipeline.data.synthetic.canvas import SOFT_TISSUE_ECHO, CrossSection
from pipeline.data.synthetic.datasets import SCANNERS, SOURCE_SCANNER
from pipeline.data.synthetic.planes import SECTION_GENERATORS

_MANUFACTURER = "Synthetic"
_FRAME_TIME_MS = 40
_BIT_DEPTH = 8
# DICOM Type 2 attributes: an image must contain them, but they may be empty.
_EMPTY_KEYWORDS = (*PATIENT_AND_STUDY_KEYWORDS, "SeriesNumber", "InstanceNumber", "PatientOrientation", "Laterality")


@dataclass(frozen=True)
class SyntheticFrame:
    """One frame of a study.

    Attributes:
        plane: A key of `SECTION_GENERATORS`.
        occluded_classes: The members of `CLASS_NAMES` that are replaced by soft tissue, which makes the view poor.
    """

    plane: str
    occluded_classes: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class SyntheticStudy:
    """One exam.

    Attributes:
        accession: Also names the study's directory, and seeds its UIDs and its images.
        description: `StudyDescription`, from which the exam's type is recognized.
        date: `StudyDate`.
        files: The frames of each file. A file with several is a clip.
        operator: `OperatorsName`.
        scanner_name: A key of `SCANNERS`.
        station: `StationName`.
    """

    accession: str
    description: str
    date: datetime.date
    files: tuple[tuple[SyntheticFrame, ...], ...]
    operator: str = "Sonographer A"
    scanner_name: str = SOURCE_SCANNER
    station: str = "ROOM1"

    @property
    def uid(self) -> str:
        """`StudyInstanceUID`."""
        return str(derive_uid("synthetic study", self.accession))


def create_stills(*planes: str) -> tuple[tuple[SyntheticFrame], ...]:
    """Return `SyntheticStudy.files` with one single-frame file for each of `planes`."""
    return tuple((SyntheticFrame(plane),) for plane in planes)


def write_studies(directory: Path, studies: Iterable[SyntheticStudy]) -> list[Path]:
    """Write each file of `studies` to `directory` as `ACCESSION/NUMBER.dcm`, and return the paths."""
    paths = []
    for study in studies:
        study_directory = directory / study.accession
        study_directory.mkdir(parents=True, exist_ok=True)
        for number, frames in enumerate(study.files, start=1):
            path = study_directory / f"{number:03}.dcm"
            path.write_bytes(_encode_study_file(study, number, frames))
            paths.append(path)
    return paths


def encode_ultrasound_dicom(image: NDArray[np.uint8], **attributes: Any) -> bytes:
    """Encode an image as a valid DICOM file.

    Args:
        image: Of shape (height, width), or (frames, height, width) for a clip.
        attributes: By DICOM keyword. The default `SOPInstanceUID` derives from the pixels and these attributes, and
            by default each file is a study of its own.
    """
    frames = image.reshape(-1, *image.shape[-2:])
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    dataset.SpecificCharacterSet = "ISO_IR 192"
    for keyword in _EMPTY_KEYWORDS:
        setattr(dataset, keyword, "")
    dataset.Modality = "US"
    dataset.Manufacturer = _MANUFACTURER
    dataset.ImageType = ["DERIVED", "PRIMARY"]
    dataset.SOPClassUID = UltrasoundImageStorage
    if len(frames) > 1:
        dataset.SOPClassUID = UltrasoundMultiFrameImageStorage
        dataset.NumberOfFrames = len(frames)
        dataset.FrameIncrementPointer = Tag("FrameTime")
        dataset.FrameTime = _FRAME_TIME_MS
    dataset.SOPInstanceUID = derive_uid(frames.tobytes().hex(), attributes)
    dataset.StudyInstanceUID = attributes.get("StudyInstanceUID") or derive_uid(dataset.SOPInstanceUID)
    dataset.SeriesInstanceUID = derive_uid(dataset.StudyInstanceUID, "series")
    pixel_array = frames if len(frames) > 1 else frames[0]
    dataset.set_pixel_data(pixel_array, "MONOCHROME2", _BIT_DEPTH, generate_instance_uid=False)
    for keyword, value in attributes.items():
        setattr(dataset, keyword, value)

    buffer = io.BytesIO()
    dataset.save_as(buffer, enforce_file_format=True)
    return buffer.getvalue()


def _encode_study_file(study: SyntheticStudy, number: int, frames: Sequence[SyntheticFrame]) -> bytes:
    rng = np.random.default_rng([number, *study.accession.encode()])
    images = np.stack([_render_frame(frame, study.scanner_name, rng) for frame in frames])
    return encode_ultrasound_dicom(
        images,
        PatientName="Synthetic^Phantom",
        PatientID=f"PHANTOM-{study.accession}",
        StudyInstanceUID=study.uid,
        StudyID="1",
        StudyDate=study.date.strftime("%Y%m%d"),
        StudyTime="120000",
        StudyDescription=study.description,
        AccessionNumber=study.accession,
        OperatorsName=study.operator,
        ManufacturerModelName=study.scanner_name,
        StationName=study.station,
        SeriesNumber=1,
        InstanceNumber=number,
        SOPInstanceUID=derive_uid(study.uid, number, frames),
    )


def _render_frame(frame: SyntheticFrame, scanner_name: str, rng: np.random.Generator) -> GrayImage:
    scanner = SCANNERS[scanner_name]
    section = SECTION_GENERATORS[frame.plane](rng, scanner.size_hw, scanner.zoom)
    return scanner.render_image(_occlude_structures(section, frame.occluded_classes), rng)


def _occlude_structures(section: CrossSection, class_names: Sequence[str]) -> CrossSection:
    """Fill the boxes of `class_names` with soft tissue, before speckle is simulated."""
    is_occluded = np.isin(section.boxes.labels, [CLASS_NAMES.index(name) for name in class_names])
    echogenicity = section.echogenicity.copy()
    for x0, y0, x1, y1 in section.boxes.xyxy[is_occluded].round().astype(int):
        echogenicity[y0:y1, x0:x1] = SOFT_TISSUE_ECHO
    return replace(section, echogenicity=echogenicity)
