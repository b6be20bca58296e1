"""These tests run on a GPU where one is available."""

import numpy as np
import pytest
import torch

from pipeline.core.detections import compute_match_mask
from pipeline.data.synthetic.datasets import SOURCE_SCANNER, generate_sample
from pipeline.inference.batching import BatchPlan, ViewRequest, plan_cross_image_batches, plan_per_image_batches
from pipeline.inference.fusion.methods import fuse_views
from pipeline.inference.fusion.t3a import fuse_t3a
from pipeline.inference.predictor import Predictor
from pipeline.inference.tta import create_tta_policy
from pipeline.inference.views import View, build_views
from pipeline.models.loading import load_detector

IMAGES = [generate_sample(SOURCE_SCANNER, 7, index)[0] for index in range(4)]


class MemoryLimitedDetector:
    """Wraps a detector, records each batch size, and raises OutOfMemoryError above `capacity` views."""

    def __init__(self, detector, capacity=100):
        self._detector = detector
        self.network = detector.network
        self.capacity = capacity
        self.encoded_sizes = []
        self.detected_sizes = []

    def encode(self, views, *, test_time_norm=False):
        self.encoded_sizes.append(len(views))
        if len(views) > self.capacity:
            raise torch.OutOfMemoryError
        return self._detector.encode(views, test_time_norm=test_time_norm)

    def detect(self, features):
        self.detected_sizes.append(len(features.batch))
        return self._detector.detect(features)


@pytest.fixture(scope="module")
def predictor(phantom):
    return Predictor.from_model(phantom, "auto")


@pytest.fixture(scope="module")
def float32_predictor(phantom):
    return Predictor.from_model(phantom, "float32")


def build_request(image_index, size_hw, test_time_norm=False):
    return ViewRequest(image_index, torch.empty(0), View((0, 0, 10, 10), size_hw, test_time_norm=test_time_norm))


def test_per_image_batches_never_span_images():
    requests = [build_request(image_index, (64, 64)) for image_index in (0, 0, 1)]
    assert plan_per_image_batches(requests) == [BatchPlan([0, 1]), BatchPlan([2])]


def test_cross_image_batches_group_by_padded_size_and_norm_mode():
    requests = [
        build_request(0, (60, 64)),
        build_request(1, (64, 64), test_time_norm=True),
        build_request(2, (64, 50)),
        build_request(3, (65, 64)),
        build_request(4, (64, 64)),
    ]
    assert plan_cross_image_batches(requests, max_batch_size=2) == [
        BatchPlan((0, 2), padding_count=0),
        BatchPlan((4,), padding_count=1),
        BatchPlan((1,), padding_count=1),
        BatchPlan((3,), padding_count=1),
    ]


@pytest.mark.parametrize(("side_px", "expected_padding_count"), [(512, 7), (1024, 1), (2048, 0)])
def test_cross_image_batch_size_is_limited_by_pixel_count(side_px, expected_padding_count):
    (plan,) = plan_cross_image_batches([build_request(0, (side_px, side_px))], max_batch_size=8)
    assert plan.padding_count == expected_padding_count


def test_cross_image_batch_gives_each_image_its_own_boxes(predictor):
    detector = MemoryLimitedDetector(predictor.detector)
    batched_predictor = Predictor(detector, predictor.manifest, max_batch_size=4)

    separate_outputs = [batched_predictor.detect_with_tta([image], "single")[0] for image in IMAGES]
    batched_outputs = batched_predictor.detect_with_tta(IMAGES, "single")

    assert detector.encoded_sizes == [4, 4, 4, 4, 4]
    assert detector.detected_sizes == [1, 1, 1, 1, 4]
    for separate, batched in zip(separate_outputs, batched_outputs, strict=True):
        expected = fuse_t3a(separate.detections, separate.views)
        assert len(expected) >= 9
        np.testing.assert_allclose(fuse_t3a(batched.detections, batched.views).xyxy, expected.xyxy, atol=0.1)


def test_policies_of_different_lengths_run_in_lockstep_with_identical_results(predictor):
    images = [IMAGES[0], np.zeros_like(IMAGES[0]), IMAGES[1] // 4, IMAGES[2][:200]]
    view_sets = ["fast", "fast", "fast", "single"]
    policies = [
        create_tta_policy(view_set, image.shape, predictor.manifest)
        for image, view_set in zip(images, view_sets, strict=True)
    ]

    outputs = predictor.run_policies(images, policies)

    assert len({len(output.views) for output in outputs}) > 2
    for image, view_set, output in zip(images, view_sets, outputs, strict=True):
        (expected,) = predictor.detect_with_tta([image], view_set)
        assert output.views == expected.views
        np.testing.assert_array_equal(fuse_views(output).xyxy, fuse_views(expected).xyxy)


def test_run_policies_requires_one_policy_per_image(predictor):
    assert predictor.run_policies([], []) == []
    with pytest.raises(ValueError, match="0 policies for 4 images"):
        predictor.run_policies(IMAGES, [])


def test_batch_is_halved_on_out_of_memory(float32_predictor):
    manifest = float32_predictor.manifest
    views = build_views("paper", IMAGES[0].shape, manifest.preprocessing)[:2] * 2
    expected_detections = float32_predictor.detect_views(IMAGES[0], views)
    detector = MemoryLimitedDetector(float32_predictor.detector, capacity=1)

    actual_detections = Predictor(detector, manifest, max_batch_size=0).detect_views(IMAGES[0], views)

    assert detector.encoded_sizes == [4, 2, 1, 1, 2, 1, 1]
    for actual, expected in zip(actual_detections, expected_detections, strict=True):
        np.testing.assert_allclose(actual.xyxy, expected.xyxy, atol=0.01)


def test_padding_is_dropped_on_out_of_memory_until_single_view_fails(float32_predictor):
    (expected,) = float32_predictor.detect_with_tta(IMAGES[:1], "single")
    detector = MemoryLimitedDetector(float32_predictor.detector, capacity=1)
    padded_predictor = Predictor(detector, float32_predictor.manifest, max_batch_size=8)

    (actual,) = padded_predictor.detect_with_tta(IMAGES[:1], "single")

    assert detector.encoded_sizes == [8, 1]
    np.testing.assert_allclose(actual.detections[0].xyxy, expected.detections[0].xyxy, atol=0.01)
    detector.capacity = 0
    with pytest.raises(torch.OutOfMemoryError):
        padded_predictor.detect_with_tta(IMAGES[:1], "single")


def test_describe_device_names_device_type_and_dtype(float32_predictor):
    assert float32_predictor.describe_device() == f"{float32_predictor.device.type}, float32"


@pytest.mark.gpu
@pytest.mark.parametrize("view_set", ["fast", "paper"])
def test_gpu_detections_match_cpu_detections(view_set, predictor, phantom):
    cpu_predictor = Predictor(load_detector(phantom, torch.device("cpu")), phantom.manifest)
    cpu_outputs = cpu_predictor.detect_with_tta(IMAGES, view_set)
    gpu_outputs = predictor.detect_with_tta(IMAGES, view_set)
    for cpu_output, gpu_output in zip(cpu_outputs, gpu_outputs, strict=True):
        expected = fuse_views(cpu_output)
        assert compute_match_mask(expected[expected.scores > 0.5], fuse_views(gpu_output)).tolist() == [True] * 10
