"""`sonofleet adapt`: adapt a model to a site's unlabeled images.

Function-level imports keep `--help` fast, and let invalid input be reported before Ray and torch load.
"""

import argparse
from functools import partial
from typing import TYPE_CHECKING, Any

from jobs.common.arguments import (
    add_fleet_arguments,
    add_model_argument,
    parse_location_argument,
    validate_fleet_options,
)
from jobs.common.entry_point import run_as_module
from jobs.common.models import parse_plane_argument
from jobs.common.terminal import ExitStatus, escape_text, format_count
from jobs.common.training import (
    add_training_arguments,
    build_worker_config,
    print_gate_decision,
    resolve_schedule,
    show_training_progress,
)
from pipeline.core.errors import ConfigError
from pipeline.models.artifact import (
    AnyModel,
    Model,
    assign_plane,
    require_classifier,
    require_detector,
    validate_output_directory,
)
from pipeline.models.classifier.manifest import ClassifierManifest
from pipeline.models.dependencies import require_framework
from pipeline.models.provenance import AdaptationConfig
from pipeline.models.registry import open_any_model
from pipeline.models.store import ModelStore
from pipeline.models.store_events import CLASSIFIER_SLOT, PLANELESS_SLOT, get_slot
from pipeline.storage.paths import Location
from pipeline.training.adaptation.config import ADAPTATION_RECIPES

if TYPE_CHECKING:
    from actors.training.adaptation import AdaptationRun
    from pipeline.training.adaptation.split import ImageSplit
    from pipeline.training.dataset import DetectionDataset


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments."""
    parser.add_argument(
        "images", type=parse_location_argument, nargs="?", metavar="IMAGES", help="the site's images, without labels"
    )
    add_model_argument(parser)
    parser.add_argument(
        "--plane",
        type=lambda text: text if text == CLASSIFIER_SLOT else parse_plane_argument(text),
        metavar="PLANE",
        help=f"the plane to adapt, or {CLASSIFIER_SLOT}, if --model is a store of several or names no plane",
    )
    parser.add_argument(
        "--exam-protocol",
        type=parse_location_argument,
        metavar="FILE",
        help="without --model, the models to adapt where --out has none yet (default: the bundled protocol)",
    )
    parser.add_argument(
        "--out",
        type=parse_location_argument,
        metavar="MODEL",
        help="a new directory for the model, or the site's model store; without --model, a store",
    )
    parser.add_argument(
        "--method",
        choices=("aats", "mean-teacher"),
        default="aats",
        help="mean-teacher is aats without USR and GMA (default: aats)",
    )
    parser.add_argument("--no-usr", action="store_true", help="disable unsupervised structure refinement")
    parser.add_argument("--no-gma", action="store_true", help="disable graph-aware morphology alignment")
    parser.add_argument(
        "--recipe", choices=ADAPTATION_RECIPES, default="default", help="paper has the published settings"
    )
    add_fleet_arguments(parser, "adapt the --site of this fleet file, into its model store")
    add_training_arguments(parser)


def run_command(options: argparse.Namespace) -> ExitStatus:
    """Adapt one model, or the classifier and each plane's detector, to `IMAGES` or to one site of `--fleet`."""
    validate_fleet_options(
        options,
        required={"images": "IMAGES", "out": "--out"},
        optional={
            "model": "--model",
            "plane": "--plane",
            "exam_protocol": "--exam-protocol",
            "val": "--val",
            "work": "--work",
        },
    )
    config = _resolve_config(options)
    if options.fleet:
        return _adapt_fleet_site(config, options)
    if options.model is None:
        return _adapt_all_models(config, options)
    if options.exam_protocol is not None:
        raise argparse.ArgumentTypeError("--exam-protocol chooses the models, so it excludes --model")
    return _adapt_one_model(config, options)


def _resolve_config(options: argparse.Namespace) -> AdaptationConfig:
    recipe = ADAPTATION_RECIPES[options.recipe]
    is_aats = options.method == "aats"
    overrides = {
        "schedule": resolve_schedule(recipe.schedule, options),
        "use_usr": is_aats and not options.no_usr,
        "use_gma": is_aats and not options.no_gma,
    }
    return recipe.model_copy(update=overrides)


def _create_run(config: AdaptationConfig, options: argparse.Namespace) -> "AdaptationRun":
    """List the input, and collect the flags that all models share."""
    from pipeline.data.sources import create_input_source

    listing = create_input_source(options.images).list_files(exclude=options.out)
    listing.require_supported_files()

    from actors.runtime.cluster import connect_to_ray
    from actors.training.adaptation import AdaptationRun

    return AdaptationRun(
        listing,
        config,
        worker_config=build_worker_config(options),
        validation_location=options.val,
        checkpoint_parent=options.work,
        connect=partial(connect_to_ray, options.address),
        on_images_selected=_print_split,
        on_gate_decision=print_gate_decision,
        monitor_progress=show_training_progress,
    )


def _adapt_all_models(config: AdaptationConfig, options: argparse.Namespace) -> ExitStatus:
    from pipeline.screening.exam_protocol import load_exam_protocol
    from pipeline.screening.model_selection import select_models

    store = ModelStore(options.out)
    store.validate_writable()
    exam_protocol = load_exam_protocol(options.exam_protocol)
    models = select_models(model=None, plane=options.plane, protocol=None, exam_protocol=exam_protocol, store=store)
    run = _create_run(config, options)

    from actors.training.adaptation import adapt_routed_models

    adaptations = adapt_routed_models(models, run, store)
    for slot, skip_reason in adaptations.skip_reasons.items():
        print(f"{slot}: not adapted: {skip_reason}")
    for slot, result in adaptations.results.items():
        if result.gate_decision.accepted:
            print(escape_text(f"{slot}: model {result.selected_model.id} is current in {options.out}"))
        else:
            print(f"{slot}: model {result.parent.id} is kept")
    return ExitStatus.PARTIAL_FAILURE if adaptations.failed_file_count else ExitStatus.SUCCESS


def _adapt_one_model(config: AdaptationConfig, options: argparse.Namespace) -> ExitStatus:
    parent = _open_parent(options)
    destination = _resolve_destination(options.out, parent)
    run = _create_run(config, options)

    from actors.training.adaptation import adapt_classifier, adapt_detector

    adapt_model = adapt_classifier if isinstance(parent.manifest, ClassifierManifest) else adapt_detector
    result = adapt_model(parent, run, destination)
    output_text = escape_text(str(options.out))
    if not isinstance(destination, ModelStore):
        print(f"Model {result.selected_model.id} is in {output_text}")
    elif current_model := destination.find_replacement(parent):
        print(f"Model {current_model.id} is current in {output_text}")
    else:
        print(f"The store {output_text} is unchanged")
    return ExitStatus.PARTIAL_FAILURE if result.split.failure_counts else ExitStatus.SUCCESS


def _open_parent(options: argparse.Namespace) -> Model[Any]:
    """Open `--model`, a detector or a plane classifier, and check the flags that depend on which it is."""
    model = open_any_model(options.model, options.plane)
    is_classifier = options.plane == CLASSIFIER_SLOT if options.plane else get_slot(model.manifest) == CLASSIFIER_SLOT
    if is_classifier:
        classifier = require_classifier(model, options.model)
        if options.val is not None:
            raise argparse.ArgumentTypeError("--val gates a detector, and --model is a plane classifier")
        return classifier
    detector = assign_plane(require_detector(model, options.model), options.plane, options.model)
    require_framework(detector.manifest.architecture.framework)
    return detector


def _resolve_destination(output_location: Location, parent: AnyModel) -> Location | ModelStore:
    """Return the model store at `--out` if there is one, and otherwise `--out` as a new model directory."""
    store = ModelStore(output_location)
    if not store.exists():
        validate_output_directory(output_location)
        return output_location
    current_model = store.find_replacement(parent)
    if current_model is not None and current_model.id != parent.id:
        slot = get_slot(parent.manifest)
        plane_hint = "" if slot == PLANELESS_SLOT else f", with --plane {slot}"
        raise ConfigError(
            f"--out is a store whose current model is not --model; give the store as --model too{plane_hint}"
        )
    return store


def _print_split(parent: AnyModel, split: "ImageSplit", validation_dataset: "DetectionDataset | None") -> None:
    training_images = format_count(len(split.training_paths), "image")
    if isinstance(parent.manifest, ClassifierManifest):
        print(f"Adapting plane classifier {parent.id} on {training_images}", flush=True)
    else:
        held_out_count = len(split.held_out_paths)
        gate_images = (
            f"{held_out_count} held out" if validation_dataset is None else f"{len(validation_dataset)} labelled"
        )
        print(f"Adapting model {parent.id} on {training_images}, evaluated on {gate_images}", flush=True)
    if split.other_plane_count:
        other_images = format_count(split.other_plane_count, "image")
        print(f"  {other_images} left out: the plane is not {get_slot(parent.manifest)}", flush=True)
    for reason, count in split.failure_counts.most_common():
        print(f"  {count:,} failed: {reason}")


def _adapt_fleet_site(config: AdaptationConfig, options: argparse.Namespace) -> ExitStatus:
    from actors.fleet.task import SiteTask
    from jobs.common.fleet import format_adaptation_summary, get_exit_status, load_fleet, run_fleet_task

    if not options.site:
        raise argparse.ArgumentTypeError("with --fleet, give the --site to adapt")
    fleet = load_fleet(options)
    if not fleet.sites[options.site].model_store_address:
        raise ConfigError(f"{options.fleet}: sites.{options.site} needs `models`, a store for the adapted model")
    task = SiteTask(
        "adapt", adaptation_config=config, worker_count=options.workers, cli_flags=_build_cli_flags(config, options)
    )
    return get_exit_status(run_fleet_task(fleet, task, options, format_adaptation_summary))


def _build_cli_flags(config: AdaptationConfig, options: argparse.Namespace) -> tuple[str, ...]:
    """Return the flags that reproduce `config` in a job on a site's dedicated cluster."""
    values = {
        "--recipe": options.recipe,
        "--steps": options.steps,
        "--seed": options.seed,
        "--workers": options.workers,
    }
    flags = [f"{flag}={value}" for flag, value in values.items() if value]
    if not config.use_usr:
        flags.append("--no-usr")
    if not config.use_gma:
        flags.append("--no-gma")
    return tuple(flags)


if __name__ == "__main__":
    run_as_module("adapt")
