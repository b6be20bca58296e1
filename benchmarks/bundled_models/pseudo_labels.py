"""Label images with a trained model, for self-training."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from benchmarks.bundled_models.coco_sets import LabeledFile, LabeledObject
from pipeline.core.detections import Detections
from pipeline.data.decoders.dispatch import read_image
from pipeline.data.panes import locate_panes_or_whole_frame
from pipeline.inference.fusion.methods import fuse_frame
from pipeline.inference.predictor import Predictor
from pipeline.models.artifact import Model


@dataclass(frozen=True)
class PseudoLabeler:
    """Turns each class's best box into a label, or leaves the class unlabeled in that image.

    Attributes:
        teacher: A model of single-instance classes.
        min_score: A box with at least this score is a label.
    """

    teacher: Model
    min_score: float

    def label_files(self, files: Sequence[LabeledFile]) -> list[LabeledFile]:
        """Add the classes that each file has no annotation of. Files in which nothing is decided are dropped."""
        predictor = Predictor.from_model(self.teacher)
        labeled_files = []
        for file in files:
            image = read_image(file.path)
            panes = locate_panes_or_whole_frame(image)
            detections = fuse_frame(panes, predictor.detect_panes(image, panes))
            height, width = image.shape
            known_names = {labeled_object.class_name for labeled_object in file.objects}
            new_objects = self._select_objects(detections, (0, 0, width, height))
            objects = [*file.objects, *(item for item in new_objects if item.class_name not in known_names)]
            if sum(item.is_crowd for item in objects) < len(self.teacher.manifest.class_names):
                labeled_files.append(replace(file, objects=objects))
        return labeled_files

    def _select_objects(self, detections: Detections, image_xyxy: Sequence[float]) -> list[LabeledObject]:
        objects = []
        for label, class_name in enumerate(self.teacher.manifest.class_names):
            candidates = detections[detections.labels == label].sort_by_score()
            if candidates.scores.max(initial=0) >= self.min_score:
                objects.append(LabeledObject(class_name, candidates.xyxy[0].tolist()))
            else:
                objects.append(LabeledObject(class_name, image_xyxy, is_crowd=True))
        return objects
