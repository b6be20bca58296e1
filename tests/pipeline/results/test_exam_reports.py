"""The content and identity of an exam's structured report, on constructed results of real DICOM files."""

from dataclasses import replace

import numpy as np
import pydicom
import pytest
from pydicom import uid

from pipeline.core.records import Reason, ReasonCode
from pipeline.data.synthetic.studies import encode_ultrasound_dicom
from pipeline.results.export.dicom_sr.reports import export_structured_reports
from pipeline.results.run import open_run
from pipeline.results.source_frames import SourceFrameReader
from pipeline.results.store import ResultStore
from tests.support.exams import (
    FRAME_HW,
    ROUTED_CONFIG,
    SINGLE_MODEL_CONFIG,
    make_frame,
    make_image,
    make_routed_config,
    record_images,
)
from tests.support.structured_reports import read_report_groups, validate_and_dump_report

STUDY_UID = "1.2.9"
BOX_XYXY = [10, 20, 60, 70]


def make_file(number, *frames, description="anomaly", **tags):
    return make_image(f"{number}.dcm", STUDY_UID, *frames, description=description, instance=f"1.3.{number}", **tags)


class Site:
    def __init__(self, directory):
        self.directory = directory
        self.export_count = 0

    def store_files(self, images, config=ROUTED_CONFIG, input_name="in", **attributes):
        input_directory = self.directory / input_name
        input_directory.mkdir(parents=True, exist_ok=True)
        for image in images:
            tags = image.tags
            uids = {"StudyInstanceUID": tags.study, "SeriesInstanceUID": tags.series, "SOPInstanceUID": tags.instance}
            pixels = np.zeros((image.frame_count, *FRAME_HW), np.uint8)
            content = encode_ultrasound_dicom(pixels, **{"PatientID": "P1"} | uids | attributes)
            (input_directory / image.source).write_bytes(content)
        with open_run(input_directory, self.directory / "out", config) as run:
            record_images(run, input_directory, images)

    def export_reports(self):
        self.export_count += 1
        output_directory = self.directory / f"reports-{self.export_count}"
        store = ResultStore(self.directory / "out")
        counts = export_structured_reports(store, SourceFrameReader(store), output_directory)
        return counts, list(output_directory.glob("*.dcm"))

    def export_valid_report(self):
        counts, [path] = self.export_reports()
        assert (counts.written, counts.omitted) == (1, 0)
        validate_and_dump_report(path)
        return path


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


def test_report_names_each_plane_with_its_state_and_image(site):
    site.store_files(
        [
            make_file(1, make_frame("trans-ventricular", "non-standard", quality=0.1)),
            make_file(2, make_frame("trans-ventricular", "non-standard", quality=0.3)),
            make_file(3, make_frame("abdomen", index=4, score=0.75), make_frame("femur", index=7)),
            make_file(4, "cervix"),
            make_file(5, "other"),
        ]
    )
    groups = read_report_groups(site.export_valid_report())

    exam = groups.pop("exam")
    assert (exam["exam type"], exam["exam status"]) == (["anomaly"], ["Incomplete study"])
    assert exam["missing plane"] == ["trans-ventricular", "trans-cerebellar", "four-chamber"]
    keys = ("required", "plane state", "verdict", "image")
    assert {name: [group[key] for key in keys] for name, group in groups.items()} == {
        "trans-ventricular": [["Yes"], ["poor"], ["non-standard"], ("1.3.2", None)],
        "trans-cerebellar": [["Yes"], ["Absent"], [], None],
        "four-chamber": [["Yes"], ["Absent"], [], None],
        "abdomen": [["Yes"], ["Present"], ["not graded"], ("1.3.3", 5)],
        "femur": [["Yes"], ["Present"], ["not graded"], ("1.3.3", 8)],
        "cervix": [["No"], ["Present"], ["not graded"], ("1.3.4", None)],
        "frame 1": [[], [], ["non-standard"], ("1.3.1", None)],
    }
    head = groups["trans-ventricular"]
    assert (head["reason"], head["quality"]) == (["CSP not seen"], [0.3])
    assert [(code.meaning, box_xyxy) for code, box_xyxy in head["boxes"]] == [("LV", BOX_XYXY)]
    abdomen = groups["abdomen"]
    assert (abdomen["Image View"], abdomen["Probability"], abdomen["quality"]) == (["abdomen"], [0.75], [])


def test_split_screen_is_graded_only_as_its_graded_plane(site):
    site.store_files([make_file(1, make_frame("trans-ventricular", second_plane="femur"))])
    groups = read_report_groups(site.export_valid_report())
    assert groups["trans-ventricular"]["verdict"] == ["standard"]
    femur = groups["femur"]
    assert (femur["image"], femur["verdict"], femur["boxes"]) == (("1.3.1", None), ["not graded"], [])


def test_homonymous_classes_of_two_planes_have_different_codes(site):
    images = [make_file(1, "trans-ventricular"), make_file(2, make_frame("four-chamber", "standard"))]
    site.store_files(images, make_routed_config(["trans-ventricular", "four-chamber"]))
    groups = read_report_groups(site.export_valid_report())
    [(head_code, _)] = groups["trans-ventricular"]["boxes"]
    [(heart_code, _)] = groups["four-chamber"]["boxes"]
    assert head_code.meaning == heart_code.meaning == "LV"
    assert head_code.value != heart_code.value


def test_single_model_does_not_grade_a_frame_of_another_plane(site):
    femur = make_frame("femur", "non-standard")
    reason = Reason(ReasonCode.OTHER_PLANE, "shows another plane: femur")
    femur = replace(femur, assessment=replace(femur.assessment, reasons=(reason,)))
    site.store_files(
        [make_file(1, make_frame("trans-ventricular", "review")), make_file(2, femur)], SINGLE_MODEL_CONFIG
    )
    groups = read_report_groups(site.export_valid_report())

    assert (groups["exam"]["exam status"], groups["exam"]["status reason"]) == (["not-audited"], ["not routed"])
    keys = ("Image View", "verdict", "reason", "quality")
    assert [groups["frame 1"][key] for key in keys] == [["trans-ventricular"], ["review"], ["CSP not clear"], [0.6]]
    assert [groups["frame 2"][key] for key in keys] == [["femur"], ["not graded"], [], []]
    assert (len(groups["frame 1"]["boxes"]), groups["frame 2"]["boxes"]) == (1, [])


def test_exam_without_any_standard_plane_has_a_report(site):
    site.store_files([make_file(1, "other", description="growth")])
    groups = read_report_groups(site.export_valid_report())
    assert groups["exam"]["missing plane"] == ["trans-thalamic", "abdomen", "femur"]
    assert not any(group["image"] for group in groups.values())


def test_study_across_runs_inputs_and_series_is_one_report_after_files_leave(site):
    images = [make_file(1, "trans-thalamic", description="growth"), make_file(2, "abdomen", description="growth")]
    site.store_files(images, SOPClassUID=uid.SecondaryCaptureImageStorage)
    site.store_files([make_file(3, "femur", description="growth", series="1.4")], input_name="late")
    path = site.export_valid_report()
    assert read_report_groups(path)["exam"]["exam status"] == ["Complete"]
    [study] = pydicom.dcmread(path).CurrentRequestedProcedureEvidenceSequence
    assert [len(series.ReferencedSOPSequence) for series in study.ReferencedSeriesSequence] == [2, 1]

    (site.directory / "in" / "1.dcm").unlink()
    (site.directory / "late" / "3.dcm").unlink()
    counts, [later_path] = site.export_reports()
    assert counts.unreadable_file_count == 2
    assert later_path.read_bytes() == path.read_bytes()


def test_instance_uid_depends_on_content_alone(site, tmp_path):
    images = [make_file(1, "trans-ventricular"), make_file(2, "femur")]
    site.store_files(images)
    report = pydicom.dcmread(site.export_valid_report())

    other_site = Site(tmp_path / "other")
    for image in reversed(images):
        other_site.store_files([replace(image, source=f"renamed-{image.source}")])
    assert other_site.export_valid_report().stem == report.SOPInstanceUID == report.file_meta.MediaStorageSOPInstanceUID

    site.store_files([make_file(3, "abdomen")])
    later_report = pydicom.dcmread(site.export_valid_report())
    assert later_report.SOPInstanceUID != report.SOPInstanceUID
    assert later_report.SeriesInstanceUID == report.SeriesInstanceUID


def test_study_of_two_patients_is_omitted(site):
    site.store_files([make_file(1, "femur")])
    site.store_files([make_file(2, "abdomen")], PatientID="P2")
    counts, paths = site.export_reports()
    assert paths == []
    assert counts.omission_reasons == {"1.dcm": "the files of the study have different values of PatientID"}
