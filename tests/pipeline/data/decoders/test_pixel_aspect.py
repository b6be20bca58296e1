from fractions import Fraction

import numpy as np
import pytest
from PIL import ExifTags, Image

from pipeline.core.detections import compute_match_mask
from pipeline.data.annotations.coco import CocoWriter
from pipeline.data.decoders.dispatch import read_square_pixel_frame
from pipeline.training.dataset import load_detection_dataset
from tests.support import scans
from tests.support.screening import load_screener, screen_content
from tests.support.speckle import generate_speckle

# Every file below displays it at 96x64, with pixels twice as high as wide.
IMAGE = generate_speckle((48, 64))
ROTATED_EXIF = Image.Exif()
ROTATED_EXIF[ExifTags.Base.Orientation] = 6
NON_SQUARE_FILES = {
    "PixelAspectRatio": scans.encode_dicom(IMAGE[None], PixelAspectRatio=[2, 1]),
    "PixelSpacing": scans.encode_dicom(IMAGE[None], PixelSpacing=[0.5, 0.25]),
    "region deltas": scans.encode_dicom(
        IMAGE[None],
        PixelAspectRatio=[1, 1],
        SequenceOfUltrasoundRegions=[scans.build_region(0, 0, 64, 48, pixel_aspect_ratio=2)],
    ),
    "mp4": scans.encode_video([IMAGE], sample_aspect_ratio=Fraction(1, 2)),
    "rotated mp4": scans.encode_video(
        [np.rot90(IMAGE)], sample_aspect_ratio=Fraction(2), display_matrix=[[0, 1], [-1, 0]]
    ),
    "h264 in dicom": scans.encode_encapsulated_dicom(
        IMAGE[None],
        [scans.encode_video([IMAGE], "h264", sample_aspect_ratio=Fraction(1, 2))],
        "1.2.840.10008.1.2.4.102",
    ),
    **{name: scans.encode_image(IMAGE, name, dpi=(200, 100)) for name in ("PNG", "JPEG", "TIFF", "BMP")},
    **{
        f"rotated {name}": scans.encode_image(np.rot90(IMAGE), name, dpi=(100, 200), exif=ROTATED_EXIF)
        for name in ("PNG", "JPEG", "TIFF")
    },
}


@pytest.mark.parametrize("name", NON_SQUARE_FILES)
def test_frame_is_resampled_to_square_pixels(name, tmp_path):
    (tmp_path / "scan").write_bytes(NON_SQUARE_FILES[name])
    frame = read_square_pixel_frame(tmp_path / "scan")
    assert (frame.image.shape, frame.stored_size_hw) == ((96, 64), (48, 64))


@pytest.mark.parametrize("pixel_aspect_ratio", [[1, 1], [101, 100], [0, 1], [1, 0], [-2, 1], [1000, 1], 2, ""])
def test_square_or_malformed_ratio_leaves_pixels_unchanged(pixel_aspect_ratio, tmp_path):
    (tmp_path / "scan").write_bytes(scans.encode_dicom(IMAGE[None], PixelAspectRatio=pixel_aspect_ratio))
    np.testing.assert_array_equal(read_square_pixel_frame(tmp_path / "scan").image, IMAGE)


@pytest.mark.parametrize("scale_xy", [(1, 0.5), (0.5, 1)])
def test_results_and_labels_are_in_stored_pixels(scale_xy, synthetic_dataset, tmp_path):
    image, boxes = load_detection_dataset(synthetic_dataset)[0]
    width, height = (np.multiply(image.shape[::-1], scale_xy)).astype(int).tolist()
    stored_image = np.asarray(Image.fromarray(image).resize((width, height), Image.Resampling.LANCZOS))
    spacing_xy_mm = (0.2 / scale_xy[0], 0.2 / scale_xy[1])
    content = scans.encode_dicom(stored_image[None], PixelSpacing=list(spacing_xy_mm[::-1]))
    expected = load_screener("phantom").screen_image(image)

    result = screen_content(content, tmp_path)

    expected_boxes = expected.detections[expected.detections.scores > 0.8]
    assert len(expected_boxes) >= 5
    stored_boxes = expected_boxes.with_boxes(expected_boxes.xyxy * np.tile(scale_xy, 2))
    assert compute_match_mask(stored_boxes, result.detections).all()
    assert result.assessment.verdict == expected.assessment.verdict
    assert result.frame.size_hw == (height, width)
    np.testing.assert_allclose(result.frame.panes, expected.frame.panes * np.tile(scale_xy, 2), atol=12)
    np.testing.assert_allclose(result.get_box_spacing_mm()[0], spacing_xy_mm)

    writer = CocoWriter([str(label) for label in range(boxes.labels.max() + 1)], "labels in stored pixels")
    writer.add_image("scan", (height, width), boxes.with_boxes(boxes.xyxy * np.tile(scale_xy, 2)))
    (tmp_path / "boxes.json").write_text(writer.to_json())
    training_image, training_boxes = load_detection_dataset(tmp_path)[0]
    assert training_image.shape == image.shape
    np.testing.assert_allclose(training_boxes.xyxy, boxes.xyxy, atol=0.5)
