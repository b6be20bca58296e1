"""The AATS objective: mean-teacher self-training on pseudo-labels, plus the USR and GMA losses."""

import copy
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.core.detections import Detections
from pipeline.core.geometry import GrayImage
from pipeline.data.decoders.dispatch import read_image
from pipeline.inference.fusion.methods import fuse_views
from pipeline.inference.predictor import Predictor
from pipeline.inference.transforms import render_view
from pipeline.models.detector import Detector, Features
from pipeline.models.manifest import Manifest
from pipeline.models.provenance import AdaptationConfig
from pipeline.training.adaptation.gma import GraphAlignment
from pipeline.training.adaptation.usr import compute_usr_loss
from pipeline.training.adaptation.weak_view import sample_weak_view
from pipeline.training.augmentation.geometric import project_visible_boxes, sample_training_view
from pipeline.training.augmentation.occlusion import occlude_structures
from pipeline.training.augmentation.photometric import apply_paper_augmentation, apply_ultrasound_augmentation
from pipeline.training.mixed_precision import encode_with_autocast
from pipeline.training.trainer import StepLosses, Trainer

_PSEUDO_LABEL_ROUND_COUNT = 3
_OCCLUSION_PROBABILITY = 0.5
# The paper uses more RoIs for USR and GMA than become pseudo-labels, so lower-ranked boxes are included.
_ROI_SCORE_THRESHOLD = 0.1
_ROIS_PER_EXPECTED_BOX = 2
_BOX_LOSS_NAMES = ("box", "proposal_box")
_STRONG_AUGMENTATIONS = {"ultrasound": apply_ultrasound_augmentation, "paper": apply_paper_augmentation}


def create_aats_trainer(
    student: Detector, image_paths: Sequence[Path], manifest: Manifest, config: AdaptationConfig
) -> Trainer[Detector]:
    """Create a trainer that adapts `student` in place, with all but `config.trainable_layers` frozen."""
    if config.trainable_layers == "early":
        student.network.requires_grad_(False)
        for layer in student.get_early_layers():
            layer.requires_grad_(True)
    return Trainer(student, AATSObjective(image_paths, student, manifest, config), config.schedule)


class AATSObjective:
    """An `Objective` that trains a detector on unlabeled images.

    With `config.pseudo_labels == "fused"`, pseudo-labels come from a snapshot of the teacher, by adaptive TTA and T³A
    on the full image. With `"weak-view"`, they come from the current teacher on each step's weak view, as in the paper.
    """

    def __init__(
        self, image_paths: Sequence[Path], initial_detector: Detector, manifest: Manifest, config: AdaptationConfig
    ) -> None:
        self._image_paths = image_paths
        self._manifest = manifest
        self._config = config
        self._uses_fused_labels = config.pseudo_labels == "fused"
        self._device = next(initial_detector.network.parameters()).device

        self.auxiliary_modules = nn.ModuleDict()
        if config.use_gma:
            gma = GraphAlignment(initial_detector.roi_feature_channels, len(manifest.class_names))
            self.auxiliary_modules["gma"] = gma.to(self._device)
        self._snapshot = _TeacherSnapshot(initial_detector, manifest)
        # The snapshot is checkpointed, so that a resumed run computes the same pseudo-labels.
        self.auxiliary_modules["teacher_snapshot"] = self._snapshot.network

    def __len__(self) -> int:
        return len(self._image_paths)

    def compute_losses(self, trainer: Trainer[Detector]) -> StepLosses:
        """Compute the detection losses on pseudo-labels, and the enabled USR and GMA losses."""
        config = self._config
        student = trainer.student
        teacher = self._select_teacher(trainer)
        rng = trainer.sampler.create_rng(trainer.step)
        weak_views, targets = self._load_weak_views(rng, trainer.sampler.get_batch_indices(trainer.step))

        # Strong augmentation is photometric only, so a box has the same coordinates for student and teacher.
        apply_strong_augmentation = _STRONG_AUGMENTATIONS[config.strong_view]
        strong_views = [apply_strong_augmentation(rng, view) for view in weak_views]
        student_features = encode_with_autocast(student, strong_views)

        roi_losses = {}
        if config.use_usr or config.use_gma or not self._uses_fused_labels:
            with torch.no_grad():
                teacher_features = encode_with_autocast(teacher, weak_views)
                teacher_detections = [boxes.filter_valid() for boxes in teacher.detect(teacher_features)]
            if not self._uses_fused_labels:
                targets = [self._select_pseudo_labels(boxes) for boxes in teacher_detections]
            roi_losses = self._compute_roi_losses(
                student, student_features, teacher, teacher_features, teacher_detections
            )

        detection_losses = student.compute_losses(student_features, targets)
        for name in detection_losses.keys() & _BOX_LOSS_NAMES:
            detection_losses[name] = config.box_weight * detection_losses[name]
        return StepLosses(detection_losses | roi_losses, _summarize_pseudo_labels(targets))

    def _select_teacher(self, trainer: Trainer[Detector]) -> Detector:
        """Return the teacher for this step, and refresh the snapshot at the start of each pseudo-labeling round."""
        if not self._uses_fused_labels:
            return trainer.teacher
        steps_per_round = math.ceil(self._config.schedule.step_count / _PSEUDO_LABEL_ROUND_COUNT)
        if trainer.step % steps_per_round == 0:
            self._snapshot.refresh_weights(trainer.teacher)
        return self._snapshot.get_predictor().detector

    def _load_weak_views(
        self, rng: np.random.Generator, image_indices: Sequence[int]
    ) -> tuple[list[Tensor], list[Detections]]:
        """Return the rendered views, and their fused pseudo-labels in view pixels (empty in weak-view mode)."""
        # A model that was trained with occlusion would forget missing structures if it only saw complete planes.
        was_trained_with_occlusion = self._manifest.training.occlusion_probability > 0
        weak_views = []
        targets = []
        for index in image_indices:
            image = read_image(self._image_paths[index])
            if self._uses_fused_labels:
                boxes = self._select_pseudo_labels(self._snapshot.detect_fused(index, image))
                view = sample_weak_view(rng, image.shape, boxes, self._manifest)
            else:
                boxes = Detections.empty()
                preprocessing = self._manifest.preprocessing
                view = sample_training_view(rng, image.shape, boxes, preprocessing, zoom_range=(1, 1), canvas_hw=None)

            rendered = render_view(torch.from_numpy(image).to(self._device), view)
            view_boxes = project_visible_boxes(view, boxes)
            if was_trained_with_occlusion and rng.random() < _OCCLUSION_PROBABILITY:
                rendered, view_boxes = occlude_structures(rng, rendered, view_boxes)
            weak_views.append(rendered)
            targets.append(view_boxes)
        return weak_views, targets

    def _select_pseudo_labels(self, detections: Detections) -> Detections:
        """Apply eq. 1: a score threshold, then each class's maximum count."""
        confident = detections[detections.scores > self._config.score_threshold]
        return confident.keep_top_per_class(self._manifest.max_per_class)

    def _compute_roi_losses(
        self,
        student: Detector,
        student_features: Features,
        teacher: Detector,
        teacher_features: Features,
        teacher_detections: Sequence[Detections],
    ) -> dict[str, Tensor]:
        """Compute the weighted USR and GMA losses, on both models' features at the teacher's boxes."""
        config = self._config
        max_rois_per_class = [_ROIS_PER_EXPECTED_BOX * count for count in self._manifest.max_per_class]
        rois = [
            boxes[boxes.scores > _ROI_SCORE_THRESHOLD].keep_top_per_class(max_rois_per_class)
            for boxes in teacher_detections
        ]
        student_roi_features = student.extract_roi_features(student_features, rois)
        teacher_roi_features = teacher.extract_roi_features(teacher_features, rois)

        losses = {}
        if config.use_usr:
            class_count = len(self._manifest.class_names)
            usr_loss = compute_usr_loss(student_roi_features, teacher_roi_features, class_count)
            losses["usr"] = config.usr_weight * usr_loss
        if config.use_gma:
            labels = torch.tensor(Detections.concatenate(rois).labels, device=self._device)
            gma = self.auxiliary_modules["gma"]
            node_loss, alignment_loss = gma(student_roi_features, teacher_roi_features, labels)
            losses["gma_nodes"] = config.node_weight * node_loss
            losses["gma_alignment"] = config.alignment_weight * alignment_loss
        return losses


class _TeacherSnapshot:
    """The teacher as of the start of a pseudo-labeling round.

    Its weights are constant for the round, so it can be optimized for inference and its detections can be cached.
    """

    def __init__(self, detector: Detector, manifest: Manifest) -> None:
        self._detector = copy.deepcopy(detector)
        self._manifest = manifest
        self._predictor: Predictor | None = None
        self._detections_by_index: dict[int, Detections] = {}
        self.network = self._detector.network.eval().requires_grad_(False)

    def refresh_weights(self, teacher: Detector) -> None:
        self.network.load_state_dict(teacher.network.state_dict())
        self._predictor = None
        self._detections_by_index.clear()

    def get_predictor(self) -> Predictor:
        # Built on first use, because restoring a checkpoint replaces the weights after construction.
        if self._predictor is None:
            self._predictor = Predictor.from_detector(self._detector, self._manifest)
        return self._predictor

    def detect_fused(self, index: int, image: GrayImage) -> Detections:
        """Return the T³A fusion of the adaptive TTA views of `image`, cached under `index`."""
        if index not in self._detections_by_index:
            (output,) = self.get_predictor().detect_with_tta([image], "fast")
            self._detections_by_index[index] = fuse_views(output, "t3a", self._manifest)
        return self._detections_by_index[index]


def _summarize_pseudo_labels(targets: Sequence[Detections]) -> dict[str, float]:
    """Return the mean number of pseudo-labels per view, and the fraction of views that have none."""
    counts = [len(boxes) for boxes in targets]
    return {"pseudo_labels": float(np.mean(counts)), "unlabelled": counts.count(0) / len(counts)}
