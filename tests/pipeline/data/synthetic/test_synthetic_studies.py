"""Synthetic DICOM studies, and the demo's exams."""

import datetime

import pydicom

from pipeline.data.synthetic.demo_exams import plan_demo_exams
from pipeline.data.synthetic.studies import SyntheticFrame, SyntheticStudy, create_stills, write_studies
from tests.support.structured_reports import validate_dicom

TODAY = datetime.date(2026, 6, 10)


def test_study_is_valid_and_deterministic(tmp_path):
    clip = (SyntheticFrame("abdomen"), SyntheticFrame("four-chamber", ("LV",)))
    study = SyntheticStudy(accession="A1", description="growth", date=TODAY, files=(*create_stills("femur"), clip))
    still_path, clip_path = write_studies(tmp_path / "first", [study])

    validate_dicom(still_path, "USImage")
    validate_dicom(clip_path, "USMultiFrameImage")
    dataset = pydicom.dcmread(clip_path)
    assert (dataset.StudyInstanceUID, dataset.AccessionNumber, dataset.StudyDate) == (study.uid, "A1", "20260610")
    assert dataset.pixel_array.shape == (2, 420, 560)
    assert write_studies(tmp_path / "second", [study])[1].read_bytes() == clip_path.read_bytes()


def test_demo_exams_end_yesterday_and_state_their_missing_planes():
    exams = plan_demo_exams("deep", 0, TODAY)
    assert max(exam.study.date for exam in exams) == datetime.date(2026, 6, 9)
    assert len({exam.study.date.month for exam in exams}) == 4
    missing_planes = sorted(plane for exam in exams for plane in exam.missing_planes)
    assert missing_planes == ["femur", "four-chamber", "four-chamber", "trans-cerebellar"]
    assert sum(len(frames) > 1 for exam in exams for frames in exam.study.files) == 1
