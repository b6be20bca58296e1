"""Structured reports of files with unusual headers. Each file is a study of its own."""

import shutil
import subprocess

import numpy as np
import pydicom
import pytest
from pydicom import Dataset, uid

from pipeline.results.export.dicom_sr.reports import export_structured_reports
from pipeline.results.source_frames import SourceFrameReader
from tests.support import scans
from tests.support.environment import skip_unless
from tests.support.screening import screen_locally
from tests.support.speckle import generate_speckle

pytestmark = pytest.mark.filterwarnings("ignore:Invalid value")

FRAMES = np.array([generate_speckle((96, 128), seed=seed) for seed in range(2)])
RETIRED_SINGLE_FRAME_CLASS = "1.2.840.10008.5.1.4.1.1.6"
RETIRED_MULTI_FRAME_CLASS = "1.2.840.10008.5.1.4.1.1.3"
TEXT_BY_CHARACTER_SET = {"ISO_IR 100": "Échographie^Müller", "ISO_IR 144": "Иванова^Анна", "GB18030": "王^小东"}


def build_text_tags(character_set):
    text = TEXT_BY_CHARACTER_SET[character_set]
    code = Dataset()
    code.update({"CodeValue": "1", "CodingSchemeDesignator": "99LOCAL", "CodeMeaning": text})
    return {
        "SpecificCharacterSet": character_set,
        "ProcedureCodeSequence": [code],
        "StudyDescription": text,
        "NameOfPhysiciansReadingStudy": [text, text],
        "PatientName": text,
    }


# Each value is the frame count and the tags.
EXPORTABLE_FILES = {
    "retired": (1, {"SOPClassUID": RETIRED_SINGLE_FRAME_CLASS}),
    "retired cine": (2, {"SOPClassUID": RETIRED_MULTI_FRAME_CLASS}),
    "single-frame class with count": (1, {"NumberOfFrames": 1}),
    "cine of one frame": (1, {"NumberOfFrames": 1, "SOPClassUID": uid.UltrasoundMultiFrameImageStorage}),
    "cine with empty count": (2, {"NumberOfFrames": ""}),
    "malformed values": (
        1,
        {"PatientBirthDate": "1987.06.15", "StudyTime": "14:04:38", "PatientSex": "FEMALE", "PatientAge": "39"},
    ),
    "single-frame class with frames": (2, {"SOPClassUID": uid.UltrasoundImageStorage}),
    **{character_set: (1, build_text_tags(character_set)) for character_set in TEXT_BY_CHARACTER_SET},
}
UNEXPORTABLE_FILES = {
    "no study": (1, {"StudyInstanceUID": ""}),
    "no series": (1, {"SeriesInstanceUID": ""}),
    "deleted": (1, {}),
}


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    """The export's counts, and each report's path by the name of its input file."""
    input_directory = tmp_path_factory.mktemp("in")
    names_by_uid = {}
    for index, (name, (frame_count, tags)) in enumerate((EXPORTABLE_FILES | UNEXPORTABLE_FILES).items()):
        instance_uid = f"1.2.3.4.{index + 1}"
        names_by_uid[instance_uid] = name
        uids = {"SOPInstanceUID": instance_uid, "StudyInstanceUID": f"1.2.{index + 1}"}
        content = scans.encode_dicom(FRAMES[:frame_count], **uids | tags)
        (input_directory / name).write_bytes(content)
    store = screen_locally(input_directory, tmp_path_factory.mktemp("site") / "out", views="single")
    (input_directory / "deleted").unlink()

    output_directory = tmp_path_factory.mktemp("reports")
    counts = export_structured_reports(store, SourceFrameReader(store), output_directory)
    paths_by_name = {}
    for path in output_directory.iterdir():
        paths_by_name[names_by_uid[read_image_references(path)[0].ReferencedSOPInstanceUID]] = path
    return counts, paths_by_name


def read_image_references(path):
    return [
        element.value[0] for element in pydicom.dcmread(path).iterall() if element.keyword == "ReferencedSOPSequence"
    ]


@pytest.mark.parametrize("name", EXPORTABLE_FILES)
def test_report_is_valid(name, export):
    skip_unless(shutil.which("dciodvfy"), "dicom3tools")
    _, paths_by_name = export
    output = subprocess.run(["dciodvfy", paths_by_name[name]], capture_output=True, errors="replace").stderr
    assert "ComprehensiveSR" in output
    errors = [line for line in output.splitlines() if "Error" in line]
    if name == "retired cine":
        # dciodvfy's list of multi-frame classes lacks the retired one.
        errors = [line for line in errors if "SOP Class that is not multi-frame" not in line]
    assert errors == []


@pytest.mark.parametrize(
    ("name", "expected_class", "expected_frame_numbers"),
    [
        ("retired", RETIRED_SINGLE_FRAME_CLASS, {None}),
        ("retired cine", RETIRED_MULTI_FRAME_CLASS, {None, 1, 2}),
        ("cine with empty count", uid.UltrasoundMultiFrameImageStorage, {None, 1, 2}),
        ("single-frame class with count", uid.UltrasoundImageStorage, {None}),
        ("single-frame class with frames", uid.UltrasoundImageStorage, {None}),
    ],
)
def test_references_have_original_class_and_frame_numbers(name, expected_class, expected_frame_numbers, export):
    _, paths_by_name = export
    references = read_image_references(paths_by_name[name])
    assert {reference.ReferencedSOPClassUID for reference in references} == {expected_class}
    assert {reference.get("ReferencedFrameNumber") for reference in references} == expected_frame_numbers


@pytest.mark.parametrize("character_set", TEXT_BY_CHARACTER_SET)
def test_copied_text_is_transcoded(character_set, export):
    _, paths_by_name = export
    report = pydicom.dcmread(paths_by_name[character_set])
    texts = [report.PatientName, report.StudyDescription, report.ProcedureCodeSequence[0].CodeMeaning]
    assert [*texts, *report.NameOfPhysiciansReadingStudy] == [TEXT_BY_CHARACTER_SET[character_set]] * 5


def test_legacy_date_and_time_are_converted(export):
    _, paths_by_name = export
    report = pydicom.dcmread(paths_by_name["malformed values"])
    assert (report.PatientBirthDate, report.StudyTime) == ("19870615", "140438")


def test_omitted_files_are_listed_with_their_causes(export):
    counts, _ = export
    assert (counts.written, counts.omitted) == (len(EXPORTABLE_FILES), len(UNEXPORTABLE_FILES))
    assert counts.omission_reasons["no study"] == "the DICOM header has no StudyInstanceUID"
    assert "has both a SeriesInstanceUID and" in counts.omission_reasons["no series"]
    assert "cannot open the file" in counts.omission_reasons["deleted"]
