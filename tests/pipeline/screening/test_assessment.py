from dataclasses import replace

import numpy as np
import pytest

from pipeline.core.detections import Detections
from pipeline.core.errors import UnsupportedInputError
from pipeline.core.records import FrameInfo
from pipeline.data.synthetic.datasets import SOURCE_SCANNER, generate_sample
from pipeline.inference.views import ViewDetections, ViewSpec
from pipeline.screening.assessment import assess_plane
from pipeline.screening.features import extract_quality_features
from pipeline.screening.frame import FrameAssessor
from pipeline.screening.interfaces import DecodedFrame
from pipeline.screening.protocol import resolve_protocol
from pipeline.training.dataset import load_detection_dataset
from tests.support import scans
from tests.support.classifiers import BUNDLED_DETECTORS
from tests.support.environment import REAL_DATA
from tests.support.screening import load_screener, screen_content

PHANTOM_IMAGE, GROUND_TRUTH = generate_sample(SOURCE_SCANNER, 7, 0)
DETECTIONS = replace(GROUND_TRUTH, scores=GROUND_TRUTH.scores * 0.9)
NOISE_IMAGE = np.random.default_rng(0).rayleigh(50, (420, 560)).clip(0, 255).astype(np.uint8)
BLACK_IMAGE = np.zeros_like(NOISE_IMAGE)


@pytest.fixture
def manifest(phantom):
    return phantom.manifest


def get_reason_texts(assessment):
    return tuple(reason.text for reason in assessment.reasons)


def assess_detections(manifest, fused, per_view=None, protocol_path=None):
    features = extract_quality_features(fused, per_view or [fused, fused], manifest)
    return assess_plane(features, resolve_protocol(protocol_path, manifest), manifest)


def assess_image(image, directory, model_name):
    return screen_content(scans.encode_image(image), directory, model_name=model_name).assessment


def get_class_mask(manifest, class_name):
    return DETECTIONS.labels == manifest.class_names.index(class_name)


def test_complete_plane_is_standard(manifest):
    assessment = assess_detections(manifest, DETECTIONS)
    assert (assessment.verdict, get_reason_texts(assessment), assessment.agreement) == ("standard", (), 1)
    assert assessment.quality == pytest.approx(0.5 + 0.5 * 0.6 / 0.7)


def test_missing_structure_is_named_in_reasons(manifest):
    assessment = assess_detections(manifest, DETECTIONS[~get_class_mask(manifest, "DAO")])
    assert (assessment.verdict, get_reason_texts(assessment)) == ("non-standard", ("descending aorta not seen",))
    assert assessment.quality < 0.5


def test_view_disagreement_gives_review(manifest):
    assessment = assess_detections(manifest, DETECTIONS, [DETECTIONS, DETECTIONS.translate(70, 70)])
    assert (assessment.verdict, get_reason_texts(assessment), assessment.agreement) == (
        "review",
        ("the views disagree",),
        0.5,
    )


def test_implausible_layout_gives_review(manifest):
    is_crux = get_class_mask(manifest, "CR")
    is_spine = get_class_mask(manifest, "SP")
    boxes_xyxy = DETECTIONS.xyxy.copy()
    boxes_xyxy[is_crux] += np.tile(1.5 * (DETECTIONS.centers_xy[is_spine] - DETECTIONS.centers_xy[is_crux]), 2)
    assessment = assess_detections(manifest, DETECTIONS.with_boxes(boxes_xyxy))
    assert (assessment.verdict, get_reason_texts(assessment)) == ("review", ("crux in an unusual place",))


def test_layout_prior_is_invariant_to_scale_and_reflection(manifest):
    transposed = DETECTIONS.with_boxes(3 * DETECTIONS.xyxy[:, [1, 0, 3, 2]])
    assert assess_detections(manifest, transposed).verdict == "standard"


def test_custom_protocol_determines_verdict(manifest, tmp_path):
    path = tmp_path / "p.yaml"
    path.write_bytes(b"\xef\xbb\xbftitle: x\r\nstructures:\r\n  lv:\r\n  R: {count: 2, called: rib}\r\n")
    without_aorta = DETECTIONS[~get_class_mask(manifest, "DAO")]
    with_one_rib = DETECTIONS[np.arange(len(DETECTIONS)) != get_class_mask(manifest, "R").argmax()]
    assert assess_detections(manifest, without_aorta, protocol_path=path).verdict == "standard"
    assert get_reason_texts(assess_detections(manifest, with_one_rib, protocol_path=path)) == ("rib (×2) not seen",)  # noqa: RUF001


def test_frame_takes_best_pane_assessment_and_frame_coordinates(manifest):
    height, width = PHANTOM_IMAGE.shape
    frame = FrameInfo(0, (height, 2 * width), panes=((0, 0, width, height), (width, 0, 2 * width, height)))
    view = ViewSpec(flip=True).to_view((height, width), manifest.preprocessing)
    pane_outputs = [
        ViewDetections([view], [Detections.empty()]),
        ViewDetections([replace(view, test_time_norm=True)], [DETECTIONS]),
    ]

    result = FrameAssessor(manifest, resolve_protocol(None, manifest)).assess_frame(frame, pane_outputs)

    assert result.assessment.verdict == "standard"
    assert result.view_descriptions == ("1.00 flip", "1.00 flip renormalised")
    expected_xyxy = DETECTIONS.translate(width, 0).xyxy
    np.testing.assert_array_equal(result.detections.xyxy, expected_xyxy)
    np.testing.assert_array_equal(result.heatmap_boxes.xyxy, expected_xyxy)


@pytest.mark.parametrize(
    ("model_name", "image", "expected_reason"),
    [
        ("phantom", NOISE_IMAGE, "does not look like this plane"),
        ("first-trimester", NOISE_IMAGE, "shows another plane: other"),
        ("fetal-head", NOISE_IMAGE, "shows another plane: other"),
        ("fetal-heart", NOISE_IMAGE, "shows another plane: other"),
        ("first-trimester", PHANTOM_IMAGE, "shows another plane: four-chamber"),
        ("fetal-head", PHANTOM_IMAGE, "shows another plane: four-chamber"),
    ],
)
def test_unrelated_image_is_non_standard(model_name, image, expected_reason, tmp_path):
    assessment = assess_image(image, tmp_path, model_name)
    assert assessment.verdict == "non-standard"
    assert assessment.reasons[0].text.startswith(expected_reason)
    # The detector alone rejects it too.
    assert assessment.missing_structures


@pytest.mark.parametrize("model_name", BUNDLED_DETECTORS)
def test_black_image_is_skipped_and_has_no_confident_detection(model_name):
    screener = load_screener(model_name)
    with pytest.raises(UnsupportedInputError, match="no ultrasound scan"):
        screener.screen_image(BLACK_IMAGE)
    height, width = BLACK_IMAGE.shape
    frame = DecodedFrame(FrameInfo(0, (height, width), ((0, 0, width, height),)), BLACK_IMAGE)
    [result] = screener.grade_frames([frame], *screener.models.graders, "fast", "t3a")
    assert result.assessment.reasons[0].text.startswith("does not look like this plane")


@pytest.mark.real_data
@pytest.mark.slow
@pytest.mark.parametrize("model_name", BUNDLED_DETECTORS)
def test_public_dicom_samples_are_non_standard(model_name, tmp_path):
    paths = sorted((REAL_DATA / "dicom").glob("*.dcm"))
    results = [screen_content(path.read_bytes(), tmp_path, model_name=model_name) for path in paths]
    assert [result.assessment.verdict for result in results] == ["non-standard"] * 12


@pytest.mark.real_data
@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_name", "split", "class_name", "display_name"),
    [
        ("first-trimester", "first-trimester/ge-val", "IT", "intracranial translucency"),
        ("fetal-head", "head/voluson-val", "LV", "lateral ventricle"),
        ("fetal-heart", "heart/voluson-chambers", "LV", "left ventricle"),
    ],
)
def test_occluded_structure_in_real_image_is_reported_missing(model_name, split, class_name, display_name, tmp_path):
    dataset = load_detection_dataset(REAL_DATA / split)
    label = dataset.annotations.class_names.index(class_name)
    indices = [index for index, image in enumerate(dataset.annotations.images) if label in image.boxes.labels]

    newly_missing_count = 0
    for index in indices[:6]:
        image, ground_truth = dataset[index]
        x0, y0, x1, y1 = ground_truth.xyxy[ground_truth.labels == label][0].round().astype(int)
        occluded = image.copy()
        occluded[y0:y1, x0:x1] = image[y0:y1, x0:x1].mean()
        is_missing_before = display_name in assess_image(image, tmp_path, model_name).missing_structures
        is_missing_after = display_name in assess_image(occluded, tmp_path, model_name).missing_structures
        newly_missing_count += is_missing_after and not is_missing_before
    assert newly_missing_count >= 4
