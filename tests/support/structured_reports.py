"""Read structured reports with third-party readers: dicom3tools, dcmtk and highdicom."""

import shutil
import subprocess
from collections import defaultdict

import highdicom as hd

from tests.support.environment import skip_unless


def validate_dicom(path, expected_object_name):
    """Assert that dciodvfy recognizes the object's type and finds no error."""
    skip_unless(shutil.which("dciodvfy"), "dicom3tools")
    output = subprocess.run(["dciodvfy", path], capture_output=True, errors="replace").stderr
    assert expected_object_name in output
    assert "Error" not in output, output


def validate_and_dump_report(path):
    """Assert that the report is valid, and return the output of dsrdump."""
    validate_dicom(path, "ComprehensiveSR")
    skip_unless(shutil.which("dsrdump"), "dcmtk")
    return subprocess.run(["dsrdump", "+Pu", "+Pl", path], capture_output=True, errors="replace", check=True).stdout


def read_report_groups(path):
    """Return the groups by tracking identifier.

    Each maps a concept's meaning to a list of values, `image` to (SOP instance UID, frame number), and `boxes` to a
    list of (code, xyxy).
    """
    content = hd.sr.srread(path).content
    groups = {}
    for group in content.get_image_measurement_groups():
        values = groups[group.tracking_identifier] = defaultdict(list, image=None)
        for evaluation in group.get_qualitative_evaluations():
            values[evaluation.name.meaning].append(evaluation.value.meaning)
        for measurement in group.get_measurements():
            values[measurement.name.meaning].append(measurement.value)
        for image in group.source_images:
            [frame_number] = image.referenced_frame_numbers or [None]
            values["image"] = (image.referenced_sop_instance_uid, frame_number)
    for group in content.get_planar_roi_measurement_groups():
        name, _, _ = group.tracking_identifier.partition(" structure ")
        box_xyxy = group.roi.value[[0, 2]].ravel().tolist()
        groups[name]["boxes"].append((group.finding_type, box_xyxy))
    return groups
