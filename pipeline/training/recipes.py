"""Named training configurations: architecture, preprocessing, schedule and augmentation."""

from pydantic import JsonValue

from pipeline.core.schema import FrozenModel
from pipeline.models.manifest import (
    MAX_LONG_SIDE_PX,
    Architecture,
    Detectron2Architecture,
    Manifest,
    OneStageArchitecture,
    Preprocessing,
    TorchvisionArchitecture,
)
from pipeline.models.provenance import Schedule, TrainingRecord

DEFAULT_RECIPE = "small"
NO_PRETRAINED_WEIGHTS = "none"
# The stride of every backbone's last feature map.
_STRIDE_PX = 32


def round_to_stride(side_px: float) -> int:
    """Return the nearest positive multiple of the backbones' stride."""
    return max(1, round(side_px / _STRIDE_PX)) * _STRIDE_PX


class Recipe(FrozenModel):
    """The configuration of a supervised training run."""

    architecture: Architecture
    preprocessing: Preprocessing
    pretrained: str
    """A Hugging Face repository, a safetensors file, a directory that contains one, or `none` for random weights."""
    schedule: Schedule
    canvas_hw: tuple[int, int] | None
    """Size of the training views, which also get random crops, rotations and photometric augmentation.

    None trains on full images that are only resized and flipped, as the papers do.
    """
    zoom_range: tuple[float, float] = (0.6, 1.3)
    """Bounds of a training view's zoom, relative to the scale that `preprocessing` defines."""
    normalized_scale_probability: float = 0
    """Probability that a view shows its structures near their median size instead, as adaptive TTA's crops do."""
    max_rotation_degrees: float = 12
    free_rotation_probability: float = 0
    """Probability that a view is turned beyond `max_rotation_degrees`, for anatomy that lies at any angle."""
    degradation_probability: float = 0
    """Probability that a view gets heavy scanner degradation instead of the usual photometric augmentation."""
    occlusion_probability: float = 0
    """Probability that occlusion of structures is applied to a view."""
    flat_fill_probability: float = 0
    """Probability that an occluded structure is covered with one gray level."""
    augmentation_warmup_fraction: float = 0
    """Degradation and occlusion start after this fraction of the steps, since they slow the first learning."""

    def with_image_size(self, short_side_px: int) -> "Recipe":
        """Set the short side of the input. The long side's limit and the training views are scaled in proportion."""
        scale = short_side_px / self.preprocessing.short_side_px
        max_long_side_px = min(round(scale * self.preprocessing.max_long_side_px), MAX_LONG_SIDE_PX)
        preprocessing = Preprocessing(short_side_px=short_side_px, max_long_side_px=max_long_side_px)
        canvas_hw = self.canvas_hw and tuple(round_to_stride(scale * side_px) for side_px in self.canvas_hw)
        return self.model_copy(update={"preprocessing": preprocessing, "canvas_hw": canvas_hw})

    def to_record(self, image_count: int) -> TrainingRecord:
        """Return the manifest's record of a run with this recipe on `image_count` images."""
        return TrainingRecord(
            image_count=image_count,
            pretrained=self.pretrained,
            schedule=self.schedule,
            canvas_hw=self.canvas_hw,
            zoom_range=self.zoom_range,
            max_rotation_degrees=self.max_rotation_degrees,
            free_rotation_probability=self.free_rotation_probability,
            degradation_probability=self.degradation_probability,
            occlusion_probability=self.occlusion_probability,
        )


# The pretrained backbones are torchvision's, which expect RGB input with ImageNet normalization.
_DETECTRON2_BASE_CONFIG: dict[str, JsonValue] = {
    "MODEL.PIXEL_MEAN": [123.675, 116.28, 103.53],
    "MODEL.PIXEL_STD": [58.395, 57.12, 57.375],
    "MODEL.ROI_HEADS.NAME": "StandardROIHeads",
    "MODEL.ROI_BOX_HEAD.NAME": "FastRCNNConvFCHead",
    "MODEL.ROI_BOX_HEAD.NUM_FC": 2,
    "MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION": 7,
}
_RESNET50_FPN_CONFIG: dict[str, JsonValue] = {
    **_DETECTRON2_BASE_CONFIG,
    "MODEL.BACKBONE.NAME": "build_resnet_fpn_backbone",
    "MODEL.RESNETS.STRIDE_IN_1X1": False,
    "MODEL.RESNETS.OUT_FEATURES": ["res2", "res3", "res4", "res5"],
    "MODEL.FPN.IN_FEATURES": ["res2", "res3", "res4", "res5"],
    "MODEL.ANCHOR_GENERATOR.SIZES": [[32], [64], [128], [256], [512]],
    "MODEL.RPN.IN_FEATURES": ["p2", "p3", "p4", "p5", "p6"],
    "MODEL.RPN.PRE_NMS_TOPK_TRAIN": 2000,
    "MODEL.RPN.PRE_NMS_TOPK_TEST": 1000,
    "MODEL.RPN.POST_NMS_TOPK_TRAIN": 1000,
    "MODEL.ROI_HEADS.IN_FEATURES": ["p2", "p3", "p4", "p5"],
}
_RESNET18_FPN_CONFIG: dict[str, JsonValue] = {
    **_RESNET50_FPN_CONFIG,
    "MODEL.RESNETS.DEPTH": 18,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 64,
    "MODEL.FPN.OUT_CHANNELS": 64,
    "MODEL.ANCHOR_GENERATOR.SIZES": [[14, 22], [36, 56], [90, 140], [220, 340]],
    "MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS": [[0.14, 0.35, 1.0, 2.5]],
    "MODEL.RPN.IN_FEATURES": ["p2", "p3", "p4", "p5"],
    "MODEL.RPN.IOU_THRESHOLDS": [0.3, 0.55],
    "MODEL.RPN.PRE_NMS_TOPK_TRAIN": 300,
    "MODEL.RPN.PRE_NMS_TOPK_TEST": 200,
    "MODEL.RPN.POST_NMS_TOPK_TRAIN": 200,
    "MODEL.RPN.POST_NMS_TOPK_TEST": 100,
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 96,
    "MODEL.ROI_HEADS.POSITIVE_FRACTION": 0.5,
    "MODEL.ROI_BOX_HEAD.FC_DIM": 256,
}
_VGG16_CONFIG: dict[str, JsonValue] = {
    **_DETECTRON2_BASE_CONFIG,
    "MODEL.BACKBONE.NAME": "build_vgg_backbone",
    "MODEL.RPN.IN_FEATURES": ["vgg4"],
    "MODEL.ROI_HEADS.IN_FEATURES": ["vgg4"],
}

_SMALL_RECIPE = Recipe(
    architecture=TorchvisionArchitecture(),
    preprocessing=Preprocessing(short_side_px=384, max_long_side_px=1024),
    pretrained="timm/resnet18.tv_in1k",
    schedule=Schedule(step_count=6000, batch_size=4, learning_rate=8e-4),
    canvas_hw=(320, 416),
    occlusion_probability=0.5,
)

_LIGHT_RECIPE = Recipe(
    architecture=OneStageArchitecture(),
    preprocessing=Preprocessing(short_side_px=288, max_long_side_px=768),
    pretrained="timm/mobilenetv4_conv_small.e2400_r224_in1k",
    schedule=Schedule(step_count=6000, batch_size=4, learning_rate=1e-3),
    canvas_hw=(256, 320),
    zoom_range=(0.6, 1.2),
    normalized_scale_probability=0.65,
    max_rotation_degrees=20,
    degradation_probability=0.15,
    occlusion_probability=0.55,
    flat_fill_probability=0.12,
    augmentation_warmup_fraction=0.4,
)

RECIPES = {
    "light": _LIGHT_RECIPE,
    "light-rotated": _LIGHT_RECIPE.model_copy(update={"canvas_hw": (224, 224), "free_rotation_probability": 0.5}),
    "small": _SMALL_RECIPE,
    "hardened": _SMALL_RECIPE.model_copy(
        update={"zoom_range": (0.55, 1.35), "max_rotation_degrees": 20, "degradation_probability": 0.45}
    ),
    "quick": Recipe(
        architecture=TorchvisionArchitecture(pyramid_channels=48, head_width=128, proposal_count=48),
        preprocessing=Preprocessing(short_side_px=256, max_long_side_px=600),
        pretrained="timm/resnet18.tv_in1k",
        schedule=Schedule(step_count=2500, batch_size=4, learning_rate=1e-3),
        canvas_hw=(224, 224),
        zoom_range=(0.75, 1.25),
    ),
    "resnet18-fpn": Recipe(
        architecture=Detectron2Architecture(backbone="ResNet-18 FPN", config=_RESNET18_FPN_CONFIG),
        preprocessing=Preprocessing(short_side_px=384, max_long_side_px=1024),
        pretrained="timm/resnet18.tv_in1k",
        schedule=Schedule(step_count=2000, batch_size=3, learning_rate=3e-4),
        canvas_hw=(320, 416),
    ),
    "resnet50-fpn": Recipe(
        architecture=Detectron2Architecture(backbone="ResNet-50 FPN", config=_RESNET50_FPN_CONFIG),
        preprocessing=Preprocessing(short_side_px=800, max_long_side_px=2667),
        pretrained="timm/resnet50.tv_in1k",
        schedule=Schedule(step_count=10_000, batch_size=8, optimizer="sgd", learning_rate=0.01, weight_decay=1e-4),
        canvas_hw=None,
        zoom_range=(0.8, 1),
    ),
    "vgg16": Recipe(
        architecture=Detectron2Architecture(backbone="VGG-16", config=_VGG16_CONFIG),
        preprocessing=Preprocessing(short_side_px=600, max_long_side_px=1333),
        pretrained="timm/vgg16_bn.tv_in1k",
        schedule=Schedule(step_count=10_000, batch_size=6, optimizer="sgd", learning_rate=0.04, weight_decay=1e-4),
        canvas_hw=None,
        zoom_range=(1, 1),
    ),
}


def select_default_recipe(initial_manifest: Manifest | None) -> str:
    """Return the name of the recipe for a run that names none. A one-stage model is fine-tuned as it was trained."""
    if initial_manifest is None or initial_manifest.architecture.framework != "one-stage":
        return DEFAULT_RECIPE
    return "light-rotated" if initial_manifest.is_freely_rotated else "light"
