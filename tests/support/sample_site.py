"""A small screened site with its report, whose file names and tags contain markup and formulas."""

import numpy as np

from pipeline.data.synthetic.datasets import SOURCE_SCANNER, generate_sample
from tests.support import scans
from tests.support.commands import call_sonofleet
from tests.support.screening import screen_locally
from tests.support.speckle import generate_speckle

MARKUP_NAME = "<img src=x onerror=alert(1)>&amp;.png"
FORMULA_NAME = "=cmd|' C calc'!A0;=1+1.png"
AORTA_LABEL = 7
IMAGE, GROUND_TRUTH = generate_sample(SOURCE_SCANNER, 7, 0)
SCREENSHOT = scans.render_screen((560, 700), (IMAGE, (90, 80)))


def occlude_aorta(image):
    occluded = image.copy()
    for x0, y0, x1, y1 in GROUND_TRUTH.xyxy[GROUND_TRUTH.labels == AORTA_LABEL].astype(int):
        region = occluded[y0 - 4 : y1 + 4, x0 - 4 : x1 + 4]
        region[:] = region.mean() // 2
    return occluded


def create_sample_site(tmp_path_factory):
    """Screen the files, write the report, and return the results directory."""
    input_directory = tmp_path_factory.mktemp("in")
    output_directory = tmp_path_factory.mktemp("site") / "out"
    tags = {"StationName": "<b>ROOM</b>", "SpecificCharacterSet": "ISO_IR 100", "PatientName": "SECRET^MÜLLER"}
    regions = [scans.build_region(90, 80, 650, 500)]
    speckle_image = generate_speckle(IMAGE.shape)
    files = {
        "good.dcm": scans.encode_dicom(SCREENSHOT[None], SequenceOfUltrasoundRegions=regions, **tags),
        "cine.dcm": scans.encode_dicom(
            np.array([speckle_image, occlude_aorta(IMAGE)]), SOPInstanceUID="1.2.3.5", **tags
        ),
        MARKUP_NAME: scans.encode_image(speckle_image),
        FORMULA_NAME: scans.encode_image(IMAGE),
        "broken.dcm": b"text",
    }
    for name, content in files.items():
        (input_directory / name).write_bytes(content)
    screen_locally(input_directory, output_directory)
    process = call_sonofleet("report", output_directory, "--name", "<i>North</i>")
    assert process.stdout.strip().endswith("out/report/index.html")
    return output_directory
