from dataclasses import replace

import numpy as np
import pytest
import torch

from pipeline.core.detections import compute_match_mask
from pipeline.data.synthetic.datasets import generate_sample
from pipeline.inference.fusion.methods import fuse_views
from pipeline.inference.predictor import Predictor
from pipeline.inference.views import build_views
from pipeline.models.layers.test_time_norm import AdaptiveBatchNorm2d
from pipeline.models.loading import load_detector


@torch.no_grad()
def test_each_view_is_shifted_toward_source_statistics():
    torch.manual_seed(0)
    norm = AdaptiveBatchNorm2d(1).eval()
    norm.weight.fill_(-2)
    norm.bias.fill_(3)
    view_stds = torch.tensor([4, 0.0]).view(2, 1, 1, 1)
    features = torch.randn(2, 1, 20, 20) * view_stds + 5

    noisy_output, constant_output = norm(features, test_time_norm=True)

    assert torch.equal(norm(features[:1], test_time_norm=True)[0], noisy_output)
    # Without test-time normalization, the mean is -7 and the standard deviation is 8.
    assert (noisy_output.mean().item(), noisy_output.std().item()) == pytest.approx((2.74, 2.1), abs=0.03)
    assert constant_output.std() < 1e-5
    assert norm(features).mean().item() == pytest.approx(-7, abs=0.5)


def test_adaptive_tta_recovers_recall_under_domain_shift(phantom):
    predictor = Predictor.from_model(phantom)
    samples = [generate_sample("hazy", 7, index) for index in range(3)]

    def compute_recall(view_set):
        match_masks = []
        for image, ground_truth in samples:
            (output,) = predictor.detect_with_tta([image], view_set)
            fused = fuse_views(output)
            match_masks.append(compute_match_mask(ground_truth, fused[fused.scores > 0.3]))
        return np.mean(match_masks)

    assert compute_recall("single") < 0.5
    assert compute_recall("fast") > 0.85


@pytest.mark.parametrize("max_batch_size", [0, 2])
def test_normalized_view_is_unaffected_by_folding_and_by_unnormalized_views(phantom, max_batch_size):
    image, _ = generate_sample("hazy", 7, 0)
    manifest = phantom.manifest
    (base_view,) = build_views("single", image.shape, manifest.preprocessing)
    views = [base_view, replace(base_view, test_time_norm=True)]
    detector = load_detector(phantom, torch.device("cpu"))
    unfolded = Predictor(detector, manifest)
    expected_scores = [unfolded.detect_views(image, [view])[0].scores.sum() for view in views]
    assert expected_scores[1] > 1.5 * expected_scores[0]

    detector.optimize_for_inference(torch.float32)
    folded = Predictor(detector, manifest, max_batch_size=max_batch_size)
    actual_scores = [detections.scores.sum() for detections in folded.detect_views(image, views)]
    assert actual_scores == pytest.approx(expected_scores, abs=0.05)
