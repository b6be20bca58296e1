"""Named training configurations of plane classifiers. This module does not import torch."""

from pipeline.core.schema import FrozenModel
from pipeline.models.classifier.manifest import ClassifierArchitecture
from pipeline.models.provenance import Schedule
from pipeline.training.recipes import round_to_stride

DEFAULT_CLASSIFIER_RECIPE = "planes"


class ClassifierRecipe(FrozenModel):
    """The configuration of a run that trains a plane classifier."""

    name: str
    architecture: ClassifierArchitecture = ClassifierArchitecture()
    pretrained: str = "timm/resnet18.tv_in1k"
    """A Hugging Face repository, a safetensors file, a directory that contains one, or `none` for random weights."""
    schedule: Schedule
    teacher: "ClassifierRecipe | None" = None
    """If given, this recipe is trained first, on the same images, and its network is distilled."""

    def with_schedule(self, schedule: Schedule) -> "ClassifierRecipe":
        """Replace the schedule. The teacher gets its seed, and a step count that is scaled in proportion."""
        teacher = self.teacher
        if teacher is not None:
            step_count = max(1, teacher.schedule.step_count * schedule.step_count // self.schedule.step_count)
            overrides = {"step_count": step_count, "seed": schedule.seed}
            teacher = teacher.with_schedule(teacher.schedule.model_copy(update=overrides))
        return self.model_copy(update={"schedule": schedule, "teacher": teacher})

    def with_image_size(self, height_px: int) -> "ClassifierRecipe":
        """Set the input's height, the teacher's too. The aspect ratio is kept, as far as the stride allows."""
        scale = height_px / self.architecture.input_hw[0]
        input_hw = tuple(round_to_stride(scale * side_px) for side_px in self.architecture.input_hw)
        architecture = self.architecture.model_copy(update={"input_hw": input_hw})
        teacher = self.teacher and self.teacher.with_image_size(height_px)
        return self.model_copy(update={"architecture": architecture, "teacher": teacher})


_TEACHER_RECIPE = ClassifierRecipe(
    name="planes-teacher",
    architecture=ClassifierArchitecture(backbone="convnext_tiny"),
    pretrained="timm/convnext_tiny.fb_in22k_ft_in1k",
    schedule=Schedule(step_count=3000, batch_size=128, learning_rate=2.5e-4, ema_fraction=0.1),
)

CLASSIFIER_RECIPES = {
    recipe.name: recipe
    for recipe in (
        ClassifierRecipe(
            name=DEFAULT_CLASSIFIER_RECIPE,
            architecture=ClassifierArchitecture(
                backbone="mobilenet_v3_large", input_hw=(160, 224), center_crop_fraction=0.88
            ),
            pretrained="timm/mobilenetv3_large_100.ra_in1k",
            schedule=Schedule(step_count=7000, batch_size=16, learning_rate=8e-4),
        ),
        ClassifierRecipe(
            name="planes-distilled",
            schedule=Schedule(step_count=9000, batch_size=256, learning_rate=2e-3),
            teacher=_TEACHER_RECIPE,
        ),
    )
}
