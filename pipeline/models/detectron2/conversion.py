"""Convert a detectron2 config and checkpoint to a `Model`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from detectron2.config import get_cfg
from pydantic import ValidationError
from torch import Tensor, nn

from pipeline.core.errors import ConfigError
from pipeline.core.schema import format_validation_error
from pipeline.models.artifact import Model
from pipeline.models.detectron2.checkpoint import flatten_config, read_checkpoint, read_config
from pipeline.models.layers.state_dict import load_required_weights
from pipeline.models.loading import build_detector, serialize_weights
from pipeline.models.manifest import Detectron2Architecture, Manifest, Preprocessing, Structure

# Teacher-student projects subclass these modules for training only. At inference, they equal their base classes.
_BASE_CLASS_NAMES = {
    "PseudoLabRPN": "RPN",
    "StandardROIHeadsPseudoLab": "StandardROIHeads",
    "AdaptiveTeacherStandardROIHeads": "StandardROIHeads",
}
_EXCLUDED_SETTINGS = {
    "MODEL.WEIGHTS",
    "MODEL.DEVICE",
    "MODEL.META_ARCHITECTURE",
    "MODEL.ROI_HEADS.NUM_CLASSES",
    "MODEL.MASK_ON",
    "MODEL.KEYPOINT_ON",
}
_INFERENCE_LAYER_PREFIXES = ("backbone.", "proposal_generator.rpn_head.", "roi_heads.box_head.", "roi_heads.res5.")
_MISMATCH_MESSAGE = "the checkpoint does not match the config"


def import_detectron2(
    config_path: Path,
    checkpoint_path: Path,
    get_structures: Callable[[Preprocessing], Sequence[Structure]],
    credit: str = "",
) -> Model:
    """Convert a detectron2 Faster R-CNN, keeping its weights in full precision.

    Args:
        config_path: A YAML config.
        checkpoint_path: A `.pth` or `.pkl` checkpoint.
        get_structures: Returns the classes in label order. It receives the config's preprocessing, because box
            statistics are in pixels of the base view.
        credit: Attribution of the training data.

    Raises:
        ConfigError: If a file is invalid, or the config, the checkpoint and the classes do not match each other.
    """
    defaults = flatten_config(get_cfg())
    settings = dict(defaults)
    for key, value in read_config(config_path).items():
        settings[key] = _BASE_CLASS_NAMES.get(str(value), value)
    meta_architecture = str(settings["MODEL.META_ARCHITECTURE"])
    if "GeneralizedRCNN" not in meta_architecture:
        raise ConfigError(f"{config_path} describes a {meta_architecture}; only Faster R-CNN is supported")

    try:
        preprocessing = Preprocessing(
            short_side_px=settings["INPUT.MIN_SIZE_TEST"], max_long_side_px=settings["INPUT.MAX_SIZE_TEST"]
        )
        architecture = Detectron2Architecture(
            backbone=settings["MODEL.BACKBONE.NAME"], config=_select_overrides(settings, defaults)
        )
        manifest = Manifest(
            architecture=architecture,
            preprocessing=preprocessing,
            structures=tuple(get_structures(preprocessing)),
            credit=credit,
        )
    except ValidationError as error:
        raise ConfigError(f"cannot import {config_path}: {format_validation_error(error)}") from error
    class_count = settings["MODEL.ROI_HEADS.NUM_CLASSES"]
    if len(manifest.class_names) != class_count:
        raise ConfigError(f"{config_path} has {class_count} classes, but {len(manifest.class_names)} names were given")

    detector = build_detector(manifest)
    weights = read_checkpoint(checkpoint_path)
    load_required_weights(detector.network, weights, _MISMATCH_MESSAGE)
    _reject_unused_layers(detector.network, weights)
    return Model(manifest, serialize_weights(detector, full_precision=True))


def _select_overrides(settings: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that define the network and differ from detectron2's defaults."""
    overrides = {}
    for key, default in defaults.items():
        defines_network = key.startswith("MODEL.") or key == "TEST.DETECTIONS_PER_IMAGE"
        if defines_network and key not in _EXCLUDED_SETTINGS and settings[key] != default:
            overrides[key] = settings[key]
    return overrides


def _reject_unused_layers(network: nn.Module, weights: dict[str, Tensor]) -> None:
    """Raise `ConfigError` if the checkpoint has an inference layer that `network` lacks. Training-only heads pass."""
    network_keys = network.state_dict().keys()
    for key in weights:
        if key.startswith(_INFERENCE_LAYER_PREFIXES) and key.endswith("weight") and key not in network_keys:
            raise ConfigError(f"{_MISMATCH_MESSAGE}: it has the unexpected key {key}")
