"""`sonofleet train`: train a detector on box labels, or a plane classifier on plane labels.

Function-level imports keep `--help` fast, and let invalid input be reported before Ray and torch load.
"""

import argparse
import shlex
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jobs.common.arguments import (
    add_credit_argument,
    add_moved_input_argument,
    make_int_parser,
    parse_location_argument,
    parse_positive_float,
)
from jobs.common.entry_point import run_as_module
from jobs.common.models import add_plane_argument
from jobs.common.plane_data import has_only_plane_classes, load_plane_data, parse_data_argument, require_box_locations
from jobs.common.terminal import ExitStatus, escape_text, format_count
from jobs.common.training import add_training_arguments, build_worker_config, resolve_schedule, show_training_progress
from pipeline.core.errors import DataError
from pipeline.models.artifact import (
    AnyModel,
    ClassifierModel,
    Model,
    require_classifier,
    require_detector,
    save_model,
    validate_output_directory,
)
from pipeline.models.classifier.manifest import ClassifierManifest
from pipeline.models.dependencies import require_framework
from pipeline.models.manifest import MAX_SHORT_SIDE_PX
from pipeline.models.provenance import Schedule
from pipeline.models.registry import open_any_model
from pipeline.models.store_events import CLASSIFIER_SLOT
from pipeline.storage.paths import Location, translate_io_errors, write_bytes
from pipeline.training.classification.recipes import CLASSIFIER_RECIPES, DEFAULT_CLASSIFIER_RECIPE, ClassifierRecipe
from pipeline.training.recipes import DEFAULT_RECIPE, NO_PRETRAINED_WEIGHTS, RECIPES, Recipe, select_default_recipe

if TYPE_CHECKING:
    from torch import Tensor

    from pipeline.training.classification.task import ClassificationTask
    from pipeline.training.dataset import PlaneDataset
    from pipeline.training.labeled_data import LabeledData
    from pipeline.training.supervised_task import SupervisedTask
    from pipeline.training.task import TrainingTask

_MAX_BATCH_SIZE = 4096
_MIN_IMAGE_SIZE_PX = 64
# A classifier's training images are held at 320 px, so a larger input would only interpolate them.
_MAX_CLASSIFIER_IMAGE_SIZE_PX = 320


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments."""
    parser.add_argument(
        "data",
        type=parse_data_argument,
        nargs="+",
        metavar="DATA",
        help="one or more sets of images: with COCO, YOLO or Pascal VOC labels, for a detector; for a plane"
        " classifier, with a plane_labels.csv, or PLANE=IMAGES for a directory or glob pattern of one plane",
    )
    parser.add_argument(
        "--out", type=parse_location_argument, required=True, metavar="MODEL", help="a new directory for the model"
    )
    parser.add_argument(
        "--recipe",
        choices=[*RECIPES, *CLASSIFIER_RECIPES],
        help=f"architecture and schedule (default: {DEFAULT_RECIPE}, or one that suits --start; with plane labels,"
        f" {DEFAULT_CLASSIFIER_RECIPE})",
    )
    initialization = parser.add_mutually_exclusive_group()
    initialization.add_argument(
        "--start", metavar="M", help="fine-tune this model, keeping its architecture and input size"
    )
    initialization.add_argument(
        "--backbone",
        metavar="SOURCE",
        help="pretrained weights: a Hugging Face repository, a directory, or none (default: the recipe's)",
    )
    add_plane_argument(parser, "the plane that the detector grades (default: that of --start, for the same anatomy)")
    parser.add_argument(
        "--planes",
        type=parse_location_argument,
        metavar="CSV",
        help="plane labels to fit the quality score on (default: planes.csv in DATA, if it exists)",
    )
    parser.add_argument(
        "--batch-size",
        type=make_int_parser(1, _MAX_BATCH_SIZE),
        metavar="N",
        help="images per step, over all workers (default: the recipe's)",
    )
    parser.add_argument(
        "--learning-rate", type=parse_positive_float, metavar="RATE", help="peak learning rate (default: the recipe's)"
    )
    parser.add_argument(
        "--image-size",
        type=make_int_parser(_MIN_IMAGE_SIZE_PX, MAX_SHORT_SIDE_PX),
        metavar="PX",
        help="short side of the network's input (default: that of --start, or the recipe's)",
    )
    add_moved_input_argument(parser)
    add_credit_argument(parser)
    parser.add_argument(
        "--record-command", action="store_true", help="write this command, with its paths, in a classifier's model card"
    )
    add_training_arguments(parser)


def run_command(options: argparse.Namespace) -> ExitStatus:
    """Train a model, or resume an interrupted run with the same arguments, and save it to `--out`."""
    start_slot = CLASSIFIER_SLOT if options.recipe in CLASSIFIER_RECIPES else options.plane
    initial_model = open_any_model(options.start, start_slot) if options.start is not None else None
    model: AnyModel
    if _is_classifier_run(options, initial_model):
        model = _train_classifier(options, require_classifier(initial_model, options.start) if initial_model else None)
    else:
        model = _train_detector(options, require_detector(initial_model, options.start) if initial_model else None)
    _save_curves(model, options.out)
    print(f"Model {model.id} is in {escape_text(str(options.out))}")
    return ExitStatus.SUCCESS


def _save_curves(model: AnyModel, directory: Location) -> None:
    from pipeline.training.curves import CURVES_FILENAME, draw_training_curves

    with translate_io_errors(directory, "write the training curves to"):
        write_bytes(directory / CURVES_FILENAME, draw_training_curves(model.history))


def _is_classifier_run(options: argparse.Namespace, initial_model: AnyModel | None) -> bool:
    """Decide by `--recipe`, or else by the model of `--start`, or else by the labels."""
    if options.recipe is not None:
        return options.recipe in CLASSIFIER_RECIPES
    if initial_model is not None:
        return isinstance(initial_model.manifest, ClassifierManifest)
    return any(has_only_plane_classes(data) for data in options.data)


def _train_detector(options: argparse.Namespace, initial_model: Model | None) -> Model:
    data_locations = require_box_locations(options.data)
    if options.record_command:
        raise argparse.ArgumentTypeError("--record-command applies to plane classifiers only")
    recipe_name = options.recipe or select_default_recipe(initial_model.manifest if initial_model else None)
    recipe = _resolve_recipe(RECIPES[recipe_name], options, initial_model)
    require_framework(recipe.architecture.framework)
    validate_output_directory(options.out)

    with ExitStack() as stack:
        task = _build_task(options, data_locations, recipe, initial_model, stack)
        print(f"Training recipe {recipe_name} on {format_count(len(task.dataset), 'image')}", flush=True)
        with _open_training_run(options) as run_task:
            model = run_task(task)
            save_model(model, options.out)

    if model.manifest.plane:
        print(f"The model grades the {model.manifest.plane} plane")
    if model.manifest.quality:
        print(f"The quality score is fitted on {format_count(model.manifest.quality.image_count, 'image')}")
    return model


def _resolve_recipe(recipe: Recipe, options: argparse.Namespace, initial_model: Model | None) -> Recipe:
    """Apply the flags to a detector recipe."""
    overrides: dict[str, object] = {"schedule": _resolve_schedule(recipe.schedule, options)}
    if initial_model is None:
        overrides["pretrained"] = options.backbone or recipe.pretrained
    else:
        overrides["pretrained"] = NO_PRETRAINED_WEIGHTS
        overrides["architecture"] = initial_model.manifest.architecture
        overrides["preprocessing"] = initial_model.manifest.preprocessing
        overrides["augmentation_warmup_fraction"] = 0
    recipe = recipe.model_copy(update=overrides)
    return recipe.with_image_size(options.image_size) if options.image_size else recipe


def _resolve_schedule(schedule: Schedule, options: argparse.Namespace) -> Schedule:
    overrides = {
        "batch_size": options.batch_size or schedule.batch_size,
        "learning_rate": options.learning_rate or schedule.learning_rate,
    }
    return resolve_schedule(schedule.model_copy(update=overrides), options)


def _build_task(
    options: argparse.Namespace,
    data_locations: list[Location],
    recipe: Recipe,
    initial_model: Model | None,
    stack: ExitStack,
) -> "SupervisedTask":
    """Load and validate all inputs. Local copies of S3 data last until `stack` closes."""
    from pipeline.data.annotations.loading import open_local_annotations
    from pipeline.training.labeled_data import load_labeled_data

    def get_local_path(location: Location) -> Path:
        return stack.enter_context(open_local_annotations(location, with_images=True))

    data_paths = [get_local_path(location) for location in data_locations]
    data = load_labeled_data(
        data_paths,
        get_local_path(options.val) if options.val else None,
        stack,
        class_order=initial_model.manifest.class_names if initial_model else (),
        input_location=options.input,
    )
    planes_path = get_local_path(options.planes) if options.planes else None
    plane_dataset = _load_plane_labels(planes_path, data_paths[0])
    _print_data_summary(data)

    from pipeline.training.supervised_task import SupervisedTask

    backbone_weights = _load_backbone_weights(recipe.pretrained)
    return SupervisedTask(
        recipe,
        data.training,
        backbone_weights,
        data.validation,
        options.credit,
        plane_dataset,
        initial_model,
        data.validation_name,
        options.plane,
    )


def _print_data_summary(data: "LabeledData") -> None:
    clipped_box_count = data.training.annotations.clipped_box_count
    if clipped_box_count:
        print(f"Clipped {format_count(clipped_box_count, 'box')} to the image border")
    if data.original_frame_count:
        print(f"Using the original frames of {format_count(data.original_frame_count, 'exported image')}")
    if data.masked_frame_count:
        masked_images = format_count(data.masked_frame_count, "masked image")
        print(f"Using {masked_images} whose original file is missing or has changed (see --input)")
    if data.validation is not None:
        print(f"Validating on {format_count(len(data.validation), 'image')}: {data.validation_name}")


def _load_plane_labels(planes_path: Path | None, data_path: Path) -> "PlaneDataset | None":
    """Load `planes_path`, or else the `planes.csv` of the training data if it exists."""
    from pipeline.screening.quality_model import validate_label_balance
    from pipeline.training.dataset import PLANE_LABELS_FILENAME, load_plane_dataset

    if planes_path is None:
        data_directory = data_path if data_path.is_dir() else data_path.parent
        planes_path = data_directory / PLANE_LABELS_FILENAME
        if not planes_path.is_file():
            return None
    plane_dataset = load_plane_dataset(planes_path)
    validate_label_balance(list(plane_dataset.is_standard.values()))
    return plane_dataset


def _train_classifier(options: argparse.Namespace, initial_model: ClassifierModel | None) -> ClassifierModel:
    if options.plane or options.planes or options.input:
        raise argparse.ArgumentTypeError("--plane, --planes and --input apply to detectors only")
    recipe = _resolve_classifier_recipe(options, initial_model)
    validate_output_directory(options.out)
    task, teacher_task = _build_classification_tasks(options, recipe, initial_model)

    print(f"Training recipe {recipe.name} on {format_count(len(task.dataset), 'image')}", flush=True)
    with _open_training_run(options) as run_task:
        if teacher_task is not None:
            print(f"Training the teacher, {teacher_task.recipe.architecture.backbone}", flush=True)
            task = replace(task, teacher_model=run_task(teacher_task))
            print(f"Distilling it into {recipe.architecture.backbone}", flush=True)
        model = run_task(task)
        save_model(model, options.out)
    return model


def _resolve_classifier_recipe(options: argparse.Namespace, initial_model: ClassifierModel | None) -> ClassifierRecipe:
    """Apply the flags to the named classifier recipe."""
    recipe = CLASSIFIER_RECIPES[options.recipe or DEFAULT_CLASSIFIER_RECIPE]
    recipe = recipe.with_schedule(_resolve_schedule(recipe.schedule, options))
    if initial_model is None:
        recipe = recipe.model_copy(update={"pretrained": options.backbone or recipe.pretrained})
    else:
        overrides = {"pretrained": NO_PRETRAINED_WEIGHTS, "architecture": initial_model.manifest.architecture}
        recipe = recipe.model_copy(update=overrides)
    if options.image_size is None:
        return recipe
    if options.image_size > _MAX_CLASSIFIER_IMAGE_SIZE_PX:
        raise argparse.ArgumentTypeError(
            f"--image-size of a classifier must be at most {_MAX_CLASSIFIER_IMAGE_SIZE_PX}, got {options.image_size}"
        )
    return recipe.with_image_size(options.image_size)


def _build_classification_tasks(
    options: argparse.Namespace, recipe: ClassifierRecipe, initial_model: ClassifierModel | None
) -> "tuple[ClassificationTask, ClassificationTask | None]":
    """Load and validate all inputs. Returns the task, and its teacher's task if the recipe has a teacher."""
    dataset = load_plane_data(options.data)
    if len(set(dataset.plane_names)) < 2:
        raise DataError(f"a classifier needs images of at least two planes, but all are {dataset.plane_names[0]}")
    validation_dataset = load_plane_data([options.val]) if options.val else None

    from pipeline.training.classification.task import ClassificationTask

    teacher_task = None
    if recipe.teacher is not None:
        teacher_weights = _load_backbone_weights(recipe.teacher.pretrained)
        teacher_task = ClassificationTask(recipe.teacher, dataset, teacher_weights, validation_dataset)
    command = _format_command(options, recipe) if options.record_command else None
    backbone_weights = _load_backbone_weights(recipe.pretrained)
    task = ClassificationTask(
        recipe, dataset, backbone_weights, validation_dataset, options.credit, command, initial_model
    )
    return task, teacher_task


def _format_command(options: argparse.Namespace, recipe: ClassifierRecipe) -> str:
    """Return a command line with every argument that determines the weights and the temperature."""
    flags = {
        "--val": options.val,
        "--recipe": recipe.name,
        "--start": options.start,
        "--backbone": options.backbone,
        "--steps": recipe.schedule.step_count,
        "--batch-size": options.batch_size,
        "--learning-rate": options.learning_rate,
        "--image-size": options.image_size,
        "--seed": recipe.schedule.seed,
        "--workers": options.workers,
        "--out": "MODEL",
    }
    words = ["sonofleet", "train", *map(str, options.data)]
    for flag, value in flags.items():
        if value is not None:
            words += [flag, str(value)]
    return shlex.join(words)


def _load_backbone_weights(source: str) -> "dict[str, Tensor] | None":
    from pipeline.training.pretrained import load_pretrained_weights

    return None if source == NO_PRETRAINED_WEIGHTS else load_pretrained_weights(source)


@contextmanager
def _open_training_run(options: argparse.Namespace) -> "Iterator[Callable[[TrainingTask[Any]], Model[Any]]]":
    """Lock the checkpoint directory, connect to Ray, and yield a function that runs or resumes a task.

    The checkpoints are deleted when the block ends without an error, so it must save the model.
    """
    from actors.runtime.cluster import connect_to_ray
    from pipeline.training.checkpoint_directory import open_checkpoint_root

    with open_checkpoint_root(options.out, options.work) as checkpoint_root, connect_to_ray(options.address):
        from actors.training.ray_train import run_training

        yield lambda task: run_training(task, checkpoint_root, build_worker_config(options), show_training_progress)


if __name__ == "__main__":
    run_as_module("train")
