"""The objective of a plane classifier: cross-entropy on augmented images, and distillation from a larger network."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from pipeline.models.classifier.network import Classifier, ClassifierNetwork
from pipeline.training.classification.augmentation import BatchAugmenter
from pipeline.training.mixed_precision import create_autocast
from pipeline.training.trainer import StepLosses, Trainer

_LABEL_SMOOTHING = 0.05
_MAX_REPEAT_FACTOR = 3
_DISTILLATION_TEMPERATURE = 2.0
_DISTILLED_CROSS_ENTROPY_WEIGHT = 0.25
_FEATURE_LOSS_WEIGHT = 2.0


class ClassificationObjective:
    """An `Objective` that trains a plane classifier.

    Args:
        augmenter: Renders the training images.
        labels: The class label of each of its images.
        student: The network to train, on the training device.
        large_network: A trained network whose logits and feature maps the student learns to match.
    """

    def __init__(
        self,
        augmenter: BatchAugmenter,
        labels: np.ndarray,
        student: ClassifierNetwork,
        large_network: ClassifierNetwork | None = None,
    ) -> None:
        self._device = student.head.weight.device
        self._augmenter = augmenter
        self._labels = torch.from_numpy(labels).to(self._device)
        self._image_indices = _repeat_rare_classes(labels)
        self._large_network = large_network
        self.auxiliary_modules = nn.Module()
        if large_network is not None:
            projection = nn.Conv2d(student.feature_channels, large_network.feature_channels, kernel_size=1)
            self.auxiliary_modules = projection.to(self._device)

    def __len__(self) -> int:
        return len(self._image_indices)

    def compute_losses(self, trainer: Trainer[Classifier]) -> StepLosses:
        """Compute the student's losses on the step's batch."""
        image_indices = self._image_indices[trainer.sampler.get_batch_indices(trainer.step)]
        indices = torch.from_numpy(image_indices).to(self._device)
        batch = self._augmenter.render_batch(indices)
        feature_maps, logits = _run_network(trainer.student.network, batch)
        cross_entropy = functional.cross_entropy(logits, self._labels[indices], label_smoothing=_LABEL_SMOOTHING)
        if self._large_network is None:
            return StepLosses({"cross_entropy": cross_entropy})

        with torch.no_grad():
            target_maps, target_logits = _run_network(self._large_network, batch)
        similarities = functional.cosine_similarity(self.auxiliary_modules(feature_maps), target_maps, dim=1)
        terms = {
            "cross_entropy": _DISTILLED_CROSS_ENTROPY_WEIGHT * cross_entropy,
            "logit_distillation": _compute_distillation_loss(logits, target_logits),
            "feature_distillation": _FEATURE_LOSS_WEIGHT * (1 - similarities.mean()),
        }
        return StepLosses(terms)


def _repeat_rare_classes(labels: np.ndarray) -> np.ndarray:
    """Return the image indices of an epoch. An image repeats with the inverse square root of its class's frequency."""
    class_sizes = np.bincount(labels)[labels]
    repeat_factors = np.sqrt(class_sizes.max() / class_sizes).round().clip(max=_MAX_REPEAT_FACTOR)
    return np.repeat(np.arange(len(labels)), repeat_factors.astype(int))


def _run_network(network: ClassifierNetwork, batch: Tensor) -> tuple[Tensor, Tensor]:
    """Return the feature maps and the logits, both in float32."""
    with create_autocast(batch.device):
        feature_maps = network.extract_features(batch)
    return feature_maps.float(), network.classify_features(feature_maps)


def _compute_distillation_loss(logits: Tensor, target_logits: Tensor) -> Tensor:
    """Return the KL divergence of the softened distributions, scaled so that its gradient keeps its magnitude."""
    log_probabilities = functional.log_softmax(logits / _DISTILLATION_TEMPERATURE, dim=1)
    target_probabilities = functional.softmax(target_logits / _DISTILLATION_TEMPERATURE, dim=1)
    divergence = functional.kl_div(log_probabilities, target_probabilities, reduction="batchmean")
    return _DISTILLATION_TEMPERATURE**2 * divergence
