import numpy as np
import torch

from pipeline.inference.predictor import Predictor


def test_forward_passes_run_without_tf32(phantom):
    predictor = Predictor.from_model(phantom, "float32")
    backends = (torch.backends.cudnn.conv, torch.backends.cuda.matmul)
    precisions_before = [backend.fp32_precision for backend in backends]
    observed_precisions = set()
    convolution = next(layer for layer in predictor.detector.network.modules() if isinstance(layer, torch.nn.Conv2d))
    convolution.register_forward_hook(
        lambda *_: observed_precisions.update(backend.fp32_precision for backend in backends)
    )
    predictor.detect_with_tta([np.zeros((64, 64), np.uint8)], "single")
    assert observed_precisions == {"ieee"}
    assert [backend.fp32_precision for backend in backends] == precisions_before
