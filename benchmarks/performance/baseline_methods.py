"""sonofleet and the third-party baselines, each as a function from an image to fused detections."""

from collections.abc import Callable, Sequence

import numpy as np
import safetensors.torch
import torch

from pipeline.core.detections import Detections
from pipeline.core.geometry import GrayImage, SizeHW
from pipeline.core.settings import Precision
from pipeline.inference.fusion.methods import fuse_views
from pipeline.inference.fusion.t3a import fuse_t3a
from pipeline.inference.predictor import Predictor
from pipeline.inference.views import View, ViewSpec
from pipeline.models.artifact import Model
from pipeline.models.device import select_inference_dtype
from pipeline.models.loading import load_detector
from pipeline.models.manifest import Detectron2Architecture, Preprocessing

type Method = Callable[[GrayImage], Detections]

CPU = torch.device("cpu")
# Short sides of 500 to 1,200 px, relative to detectron2's default test size of 800 px.
_TTA_SCALES = [short_side_px / 800 for short_side_px in range(500, 1300, 100)]
_TTA_MAX_LONG_SIDE_PX = 4000


def create_sonofleet_method(model: Model, view_set: str, precision: Precision = "auto") -> Method:
    """sonofleet with one of its own view sets."""
    predictor = Predictor.from_model(model, precision)
    return lambda image: fuse_views(predictor.detect_with_tta([image], view_set)[0])


def create_same_views_method(model: Model, precision: Precision = "auto") -> Method:
    """sonofleet on the 16 views that the baselines use."""
    predictor = Predictor.from_model(model, precision)

    def detect_image(image: GrayImage) -> Detections:
        views = _build_multiscale_views(image.shape, model.manifest.preprocessing)
        return fuse_t3a(predictor.detect_views(image, views), views)

    return detect_image


def create_detectron2_method(model: Model, batch_size: int, *, optimize: bool = False) -> Method:
    """detectron2's `GeneralizedRCNNWithTTA` with the weights of `model`.

    Args:
        model: A detectron2 model.
        batch_size: Views per forward pass.
        optimize: Add channels-last weights and bfloat16 autocast, for which detectron2 has no setting.
    """
    # Optional dependency.
    from detectron2.config import get_cfg
    from detectron2.modeling import DatasetMapperTTA, GeneralizedRCNNWithTTA, build_model

    manifest = model.manifest
    if not isinstance(manifest.architecture, Detectron2Architecture):
        raise ValueError(f"expected a detectron2 model, got framework {manifest.architecture.framework!r}")
    config = get_cfg()
    for key, value in manifest.architecture.config.items():
        config.merge_from_list([key, value])
    config.merge_from_list(["MODEL.DEVICE", "cpu", "MODEL.ROI_HEADS.NUM_CLASSES", len(manifest.class_names)])
    memory_format = torch.channels_last if optimize else torch.contiguous_format
    network = build_model(config).eval().to(memory_format=memory_format)
    network.load_state_dict(safetensors.torch.load(model.weights))
    short_sides_px = [round(scale * manifest.preprocessing.short_side_px) for scale in _TTA_SCALES]
    mapper = DatasetMapperTTA(min_sizes=short_sides_px, max_size=_TTA_MAX_LONG_SIDE_PX, flip=True)
    tta_model = GeneralizedRCNNWithTTA(config, network, mapper, batch_size)
    use_autocast = optimize and select_inference_dtype(CPU) == torch.bfloat16

    def detect_image(image: GrayImage) -> Detections:
        height, width = image.shape
        inputs = {"image": torch.tensor(np.stack([image] * 3)), "height": height, "width": width}
        with torch.no_grad(), torch.autocast("cpu", enabled=use_autocast):
            instances = tta_model([inputs])[0]["instances"]
        boxes_xyxy = instances.pred_boxes.tensor.numpy()
        return Detections.from_arrays(boxes_xyxy, instances.scores.numpy(), instances.pred_classes.numpy())

    return detect_image


def create_torchvision_method(model: Model) -> Method:
    """The unoptimized network on one view at a time, then ensemble-boxes."""
    predictor = Predictor(load_detector(model, CPU), model.manifest)

    def detect_image(image: GrayImage) -> Detections:
        views = _build_multiscale_views(image.shape, model.manifest.preprocessing)
        per_view = [predictor.detect_views(image, [view])[0] for view in views]
        return fuse_with_ensemble_boxes(per_view, image.shape)

    return detect_image


def fuse_with_ensemble_boxes(per_view: Sequence[Detections], image_hw: SizeHW) -> Detections:
    """Run the reference implementation of weighted boxes fusion, which takes normalized coordinates."""
    from ensemble_boxes import weighted_boxes_fusion  # Optional dependency.

    scale_xyxy = np.tile(image_hw[::-1], 2)
    boxes_xyxy, scores, labels = weighted_boxes_fusion(
        [detections.xyxy / scale_xyxy for detections in per_view],
        [detections.scores for detections in per_view],
        [detections.labels for detections in per_view],
    )
    return Detections.from_arrays(boxes_xyxy * scale_xyxy, scores, labels)


def _build_multiscale_views(image_hw: SizeHW, preprocessing: Preprocessing) -> list[View]:
    specs = [ViewSpec(scale, flip) for scale in _TTA_SCALES for flip in (False, True)]
    return [spec.to_view(image_hw, preprocessing) for spec in specs]
