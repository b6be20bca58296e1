"""`sonofleet models`: list, inspect, import, edit, promote and roll back models.

Each subcommand imports what it needs, so that `--help` does not load pydantic, NumPy or torch.
"""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from jobs.common.arguments import add_credit_argument, parse_local_path, parse_location_argument
from jobs.common.entry_point import run_as_module
from jobs.common.models import add_plane_argument, parse_plane_argument, parse_slot_argument
from jobs.common.terminal import ExitStatus, escape_text, print_table
from pipeline.core.errors import ConfigError

if TYPE_CHECKING:
    from pipeline.models.artifact import AnyModel, Model
    from pipeline.models.manifest import Preprocessing, Structure
    from pipeline.storage.paths import Location

_NEVER_PROMOTED = "never"
_MODEL_HELP = "a bundled model's name, a model directory or a store"
_PLANE_HELP = "the model's plane, if M names none or is a store of several"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the subcommands and their arguments."""
    subparsers = parser.add_subparsers(dest="action", required=True)

    def add_subcommand(
        name: str, handler: Callable[[argparse.Namespace], None], summary: str
    ) -> argparse.ArgumentParser:
        subparser = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        subparser.set_defaults(handler=handler)
        return subparser

    list_parser = add_subcommand("list", _list_models, "list the bundled models, or the models in a store")
    _add_store_argument(list_parser, required=False)

    show_parser = add_subcommand("show", _show_model, "print a model's card and lineage")
    _add_model_or_id_argument(show_parser)
    _add_store_argument(show_parser, required=False)
    _add_slot_argument(show_parser)

    promote_parser = add_subcommand("promote", _promote_model, "make a model the store's current one for its plane")
    _add_model_or_id_argument(promote_parser)
    _add_store_argument(promote_parser, required=True)
    add_plane_argument(promote_parser, _PLANE_HELP)

    rollback_parser = add_subcommand("rollback", _roll_back_store, "restore the store's previous model")
    _add_store_argument(rollback_parser, required=True)
    _add_slot_argument(rollback_parser)

    import_parser = add_subcommand("import", _import_model, "convert a detectron2 config and checkpoint")
    import_parser.add_argument("config", type=parse_local_path, metavar="CONFIG", help="a YAML config")
    import_parser.add_argument("checkpoint", type=parse_local_path, metavar="CHECKPOINT", help="a .pth or .pkl file")
    _add_output_argument(import_parser)
    class_source = import_parser.add_mutually_exclusive_group(required=True)
    class_source.add_argument(
        "--classes", metavar="LA,RA,R:2", help="class names in label order, each with its maximum per image if not 1"
    )
    class_source.add_argument(
        "--labels", type=parse_local_path, metavar="DATA", help="the labelled dataset that the model was trained on"
    )
    add_credit_argument(import_parser)
    add_plane_argument(import_parser, "the plane that the model grades")

    plane_parser = add_subcommand("set-plane", _set_plane, "copy a detector, naming the plane that it grades")
    plane_parser.add_argument("model", metavar="M", help=_MODEL_HELP)
    plane_parser.add_argument("plane", type=parse_plane_argument, metavar="PLANE", help="a standard plane")
    _add_output_argument(plane_parser)

    quality_parser = add_subcommand("fit-quality", _fit_quality, "fit a model's quality score to plane labels")
    quality_parser.add_argument("model", metavar="M", help=_MODEL_HELP)
    quality_parser.add_argument(
        "planes", type=parse_location_argument, metavar="CSV", help="plane labels, stored beside their images"
    )
    _add_output_argument(quality_parser)
    add_plane_argument(quality_parser, _PLANE_HELP)


def run_command(options: argparse.Namespace) -> ExitStatus:
    """Run the selected subcommand."""
    options.handler(options)
    return ExitStatus.SUCCESS


def _add_model_or_id_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="M", help="a bundled model's name, a model directory, or an id in the store")


def _add_store_argument(parser: argparse.ArgumentParser, *, required: bool) -> None:
    parser.add_argument(
        "--store",
        type=parse_location_argument,
        required=required,
        help="a site's model store: a directory or an s3:// address",
    )


def _add_slot_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--plane",
        type=parse_slot_argument,
        metavar="PLANE",
        help="in a store of several current models: a plane, classifier, or none for a detector that names no plane",
    )


def _add_output_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=parse_location_argument, required=True, metavar="MODEL", help="a new directory for the model"
    )


def _list_models(options: argparse.Namespace) -> None:
    if options.store:
        _print_stored_models(options.store)
    else:
        _print_bundled_models()


def _print_bundled_models() -> None:
    from pipeline.models.artifact import read_model
    from pipeline.models.manifest import Manifest
    from pipeline.models.registry import BUNDLED_DIRECTORY, list_bundled_models

    rows = [("bundled model", "id", "classes", "type", "plane")]
    for name in list_bundled_models():
        model = read_model(BUNDLED_DIRECTORY / name)
        model_type = "detector" if isinstance(model.manifest, Manifest) else "classifier"
        plane = model.manifest.plane if isinstance(model.manifest, Manifest) else None
        rows.append((name, model.id, str(len(model.manifest.class_names)), model_type, plane or "-"))
    print_table(rows)


def _print_stored_models(store_root: "Location") -> None:
    from pipeline.models.registry import open_store
    from pipeline.models.store_events import get_slot

    store = open_store(store_root)
    activation_times = dict.fromkeys(store.list_model_ids(), _NEVER_PROMOTED)
    current_ids: set[str] = set()
    for event in store.list_events():
        for model_id in activation_times.keys() & (set(event.current_model_ids) - current_ids):
            activation_times[model_id] = f"{event.timestamp:%Y-%m-%d %H:%M} UTC"
        current_ids = set(event.current_model_ids)

    manifests = {model_id: store.get_model(model_id).manifest for model_id in activation_times}
    slots = {model_id: get_slot(manifest) for model_id, manifest in manifests.items()}
    rows = [("  id (* is current)", "parent", "last made current", "plane")]
    for model_id in sorted(manifests, key=lambda model_id: (slots[model_id], activation_times[model_id])):
        prefix = "*" if model_id in current_ids else " "
        parent_id = manifests[model_id].parent_id
        rows.append((f"{prefix} {model_id}", parent_id or "-", activation_times[model_id], slots[model_id]))
    print_table(rows)


def _show_model(options: argparse.Namespace) -> None:
    from pipeline.models.model_card import render_model_card

    model = _resolve_model(options)
    for line in render_model_card(model.id, model.manifest).splitlines():
        print(escape_text(line))
    lineage = _get_lineage(model, options.store)
    print("\nLineage:", escape_text(" <- ".join(lineage)))


def _get_lineage(model: "AnyModel", store_root: "Location | None") -> list[str]:
    """Return the ids of `model` and its ancestors, up to the first ancestor that is not in the store."""
    from pipeline.models.store import ModelStore

    store = ModelStore(store_root) if store_root else None
    stored_ids = store.list_model_ids() if store else []
    lineage = [model.id]
    parent_id = model.manifest.parent_id
    while parent_id and parent_id not in lineage:
        lineage.append(parent_id)
        if store is None or parent_id not in stored_ids:
            break
        parent_id = store.get_manifest(parent_id).parent_id
    return lineage


def _promote_model(options: argparse.Namespace) -> None:
    from pipeline.models.artifact import assign_plane, require_detector
    from pipeline.models.store import ModelStore

    model = _resolve_model(options)
    if options.plane:
        model = assign_plane(require_detector(model, options.model), options.plane, options.model)
    ModelStore(options.store).promote_model(model)
    _print_current_model(model)


def _roll_back_store(options: argparse.Namespace) -> None:
    from pipeline.models.store import ModelStore

    model = ModelStore(options.store).roll_back(options.plane)
    if model is None:
        print(f"The store no longer has a current model for {options.plane}")
    else:
        _print_current_model(model)


def _print_current_model(model: "AnyModel") -> None:
    from pipeline.models.store_events import PLANELESS_SLOT, get_slot

    slot = get_slot(model.manifest)
    slot_suffix = "" if slot == PLANELESS_SLOT else f" ({slot})"
    print(f"The current model is {model.id}{slot_suffix}")


def _resolve_model(options: argparse.Namespace) -> "AnyModel":
    """Read the model of `--store` whose id is `M` if there is one, and otherwise open `M` as a name or location."""
    from pipeline.models.registry import open_any_model
    from pipeline.models.store import ModelStore

    if options.store:
        store = ModelStore(options.store)
        if options.model in store.list_model_ids():
            return store.get_model(options.model)
    return open_any_model(options.model, options.plane)


def _import_model(options: argparse.Namespace) -> None:
    from pipeline.models.artifact import assign_plane, validate_output_directory
    from pipeline.models.dependencies import require_framework

    require_framework("detectron2")
    validate_output_directory(options.out)
    # detectron2 is an optional dependency.
    from pipeline.models.detectron2.conversion import import_detectron2

    model = import_detectron2(options.config, options.checkpoint, partial(_get_structures, options), options.credit)
    _save_and_report(assign_plane(model, options.plane, options.checkpoint), options.out)


def _get_structures(options: argparse.Namespace, preprocessing: "Preprocessing") -> Sequence["Structure"]:
    from pipeline.training.dataset import load_detection_dataset

    if options.labels:
        return load_detection_dataset(options.labels).compute_structures(preprocessing)
    return [_parse_class_entry(entry) for entry in options.classes.split(",")]


def _parse_class_entry(entry: str) -> "Structure":
    from pipeline.models.manifest import Structure

    name, separator, max_count = (part.strip() for part in entry.partition(":"))
    if not name or (separator and not max_count.isdecimal()):
        raise ConfigError(f"--classes takes NAME or NAME:COUNT, separated by commas; got '{entry}'")
    return Structure(name=name, max_per_image=int(max_count or 1))


def _set_plane(options: argparse.Namespace) -> None:
    from pipeline.models.artifact import validate_output_directory
    from pipeline.models.registry import open_model

    model = open_model(options.model)
    validate_output_directory(options.out)
    _save_and_report(replace(model, manifest=model.manifest.with_plane(options.plane)), options.out)


def _fit_quality(options: argparse.Namespace) -> None:
    from pipeline.data.annotations.loading import open_local_annotations
    from pipeline.models.artifact import validate_output_directory
    from pipeline.models.registry import open_model
    from pipeline.training.dataset import load_plane_dataset
    from pipeline.training.quality import attach_quality_model

    model = open_model(options.model, options.plane)
    validate_output_directory(options.out)
    with open_local_annotations(options.planes, with_images=True) as labels_path:
        model = attach_quality_model(model, load_plane_dataset(labels_path))
    _save_and_report(model, options.out)


def _save_and_report(model: "Model", output_directory: "Location") -> None:
    from pipeline.models.artifact import save_model

    save_model(model, output_directory)
    print(f"Model {model.id} is in {escape_text(str(output_directory))}")


if __name__ == "__main__":
    run_as_module("models")
