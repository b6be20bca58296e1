"""Convert between a stored `Model` and a `Detector` or a `Classifier`."""

import safetensors.torch
import torch

from pipeline.core.errors import ConfigError
from pipeline.models.artifact import AnyModel, ClassifierModel, Model
from pipeline.models.classifier.manifest import ClassifierManifest
from pipeline.models.classifier.network import Classifier, ClassifierNetwork
from pipeline.models.dependencies import require_framework
from pipeline.models.detector import Detector
from pipeline.models.faster_rcnn.detector import TorchvisionDetector
from pipeline.models.manifest import Manifest
from pipeline.models.one_stage.detector import OneStageDetector


def build_detector(manifest: Manifest) -> Detector:
    """Build the manifest's architecture with random weights.

    Raises:
        ConfigError: If the architecture's framework is not installed, or rejects its config.
    """
    architecture = manifest.architecture
    class_count = len(manifest.class_names)
    if architecture.framework == "torchvision":
        return TorchvisionDetector(architecture, class_count)
    if architecture.framework == "one-stage":
        return OneStageDetector(architecture, manifest.structures)
    require_framework("detectron2")
    # detectron2 is an optional dependency.
    from pipeline.models.detectron2.detector import Detectron2Detector

    return Detectron2Detector(architecture, class_count)


def load_detector(model: Model, device: torch.device) -> Detector:
    """Build the model's detector and load its weights, on `device` and in evaluation mode.

    Raises:
        ConfigError: If the weights do not match the manifest.
    """
    detector = build_detector(model.manifest)
    _load_weights(detector.network, model, device)
    return detector


def build_classifier(manifest: ClassifierManifest) -> Classifier:
    """Build the manifest's architecture with random weights."""
    return Classifier(ClassifierNetwork(manifest.architecture, len(manifest.class_names)))


def load_classifier(model: ClassifierModel, device: torch.device) -> Classifier:
    """Build the model's classifier and load its weights, on `device` and in evaluation mode.

    Raises:
        ConfigError: If the weights do not match the manifest.
    """
    classifier = build_classifier(model.manifest)
    _load_weights(classifier.network, model, device)
    return classifier


def _load_weights(network: torch.nn.Module, model: AnyModel, device: torch.device) -> None:
    try:
        network.load_state_dict(safetensors.torch.load(model.weights))
    except RuntimeError as error:
        raise ConfigError("the model's weights do not match the architecture and classes in its manifest") from error
    network.to(device).eval()


def load_compatible_weights(detector: Detector, model: Model) -> None:
    """Load the weights of a model with the same architecture, skipping layers sized for another class count."""
    source_state = load_detector(model, torch.device("cpu")).network.state_dict()
    compatible_state = {
        key: source_state[key]
        for key, tensor in detector.network.state_dict().items()
        if source_state[key].shape == tensor.shape
    }
    detector.network.load_state_dict(compatible_state, strict=False)


def serialize_weights(model: Detector | Classifier, *, full_precision: bool = False) -> bytes:
    """Serialize the network's state dict in safetensors format.

    Args:
        model: A detector or a classifier that has not been optimized for inference.
        full_precision: If false, tensors of two or more dimensions are stored in float16. Vectors always keep their
            dtype, because float16 would flush small batch norm variances to zero.
    """
    tensors = {}
    for key, tensor in model.network.state_dict().items():
        if tensor.ndim > 1 and not full_precision:
            tensor = tensor.half()
        tensors[key] = tensor.cpu().contiguous()
    return safetensors.torch.save(tensors)
