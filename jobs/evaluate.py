"""`sonofleet evaluate`: score stored results against labels of boxes, of standard planes, or of plane classes.

`pipeline` modules are imported in the functions that use them, to keep `--help` fast.
"""

import argparse
import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jobs.common.arguments import parse_location_argument
from jobs.common.entry_point import run_as_module
from jobs.common.models import add_model_group_argument
from jobs.common.terminal import ExitStatus, escape_text, format_count, is_ray_job, print_table
from pipeline.storage.paths import Location

if TYPE_CHECKING:
    from pipeline.evaluation.classification import PlaneMetrics
    from pipeline.evaluation.detection import DetectionMetrics
    from pipeline.evaluation.plane_recognition import RecognitionMetrics
    from pipeline.results.ground_truth import BoxEvaluationInputs
    from pipeline.results.store import ResultStore

_LABEL_TABLE_SUFFIXES = (".csv", ".tsv")
_MAX_PRINTED_NAMES = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument(
        "directories",
        type=parse_location_argument,
        nargs="+",
        metavar="DIR",
        help="the --out directory of screen; several are pooled",
    )
    parser.add_argument(
        "--labels",
        type=parse_location_argument,
        action="append",
        required=True,
        metavar="FILE",
        help="box labels (COCO, YOLO or Pascal VOC), or a CSV file with the columns file_name and either plane or"
        " standard; of each type, one for each DIR",
    )
    parser.add_argument(
        "--subset",
        choices=("train", "val", "test"),
        help="the subset to score, if the box labels have several (default: val, or else test)",
    )
    add_model_group_argument(
        parser,
        "count only this plane's boxes and verdicts (default: the model with the labels' classes; all verdicts)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")


def run_command(options: argparse.Namespace) -> ExitStatus:
    """Print the metrics. The status is `PARTIAL_FAILURE` if a labeled image has no result."""
    from pipeline.data.annotations.label_tables import PlaneClassLabels, StandardLabels, read_label_table
    from pipeline.results.store import ResultStore

    table_paths = [path for path in options.labels if path.name.lower().endswith(_LABEL_TABLE_SUFFIXES)]
    box_label_paths = [path for path in options.labels if path not in table_paths]
    tables = [_read_labels(path, read_label_table) for path in table_paths]
    standard_labels = [table.is_standard_by_name for table in tables if isinstance(table, StandardLabels)]
    plane_classes = [table.planes_by_name for table in tables if isinstance(table, PlaneClassLabels)]
    for labels in (box_label_paths, standard_labels, plane_classes):
        if labels and len(labels) != len(options.directories):
            raise argparse.ArgumentTypeError("give --labels once for each DIR, in the same order")

    stores = [ResultStore(directory) for directory in options.directories]
    report: dict[str, Any] = {}
    if box_label_paths:
        report |= _evaluate_boxes(stores, box_label_paths, options)
    if standard_labels:
        report["planes"] = _evaluate_planes(stores, standard_labels, options)
    if plane_classes:
        report["recognition"] = _evaluate_recognition(stores, plane_classes, options)
    if options.json:
        print(json.dumps(report, indent=2))
    sections = (report, report.get("planes", {}), report.get("recognition", {}))
    has_unscreened_images = any(section.get("unscreened") for section in sections)
    return ExitStatus.PARTIAL_FAILURE if has_unscreened_images else ExitStatus.SUCCESS


def _read_labels[T](location: Location, parse_labels: Callable[[Path], T]) -> T:
    from pipeline.data.annotations.loading import open_local_annotations

    with open_local_annotations(location, with_images=False) as path:
        return parse_labels(path)


def _evaluate_boxes(
    stores: Sequence["ResultStore"], label_paths: Sequence[Location], options: argparse.Namespace
) -> dict[str, Any]:
    """Return the top-level fields of the `--json` output."""
    from pipeline.data.annotations.loading import read_annotations
    from pipeline.evaluation.detection import evaluate_detections
    from pipeline.results.ground_truth import join_box_labels, merge_box_inputs

    read_subset = partial(read_annotations, purpose="evaluation", subset=options.subset)
    annotation_sets = [_read_labels(path, read_subset) for path in label_paths]
    subsets = sorted({annotations.subset for annotations in annotation_sets if annotations.subset})
    labeled_stores = zip(stores, annotation_sets, strict=True)
    inputs = merge_box_inputs([join_box_labels(store, labels, options.plane) for store, labels in labeled_stores])
    metrics = evaluate_detections(inputs.annotations, inputs.detections)
    if not options.json:
        if subsets:
            print(f"Labels of subset {', '.join(subsets)}")
        _print_box_metrics(metrics, inputs)
    return metrics.model_dump() | {
        "unscreened": _redact_names(inputs.unscreened_names),
        "ungraded": inputs.ungraded_count,
        "subsets": subsets,
        "unlabelled": inputs.unlabeled_count,
        "unknown_classes": inputs.unknown_classes,
        "clipped": inputs.annotations.clipped_box_count,
        "setups": [config.model_dump(include={"package_version", "model_id", "settings"}) for config in inputs.configs],
    }


def _print_box_metrics(metrics: "DetectionMetrics", inputs: "BoxEvaluationInputs") -> None:
    for config in inputs.configs:
        plane_suffix = f" ({config.plane})" if config.plane else ""
        print(f"Model {config.model_id}{plane_suffix}, views {config.settings.views}, fusion {config.settings.fusion}")
    print(f"{format_count(metrics.image_count, 'image')}; 95% bootstrap intervals in brackets\n")
    rows = [("structure", "boxes", "AP50", "AP")]
    for name, scores in [*metrics.per_class.items(), ("all", metrics.overall)]:
        rows.append((name, str(scores.box_count), str(scores.ap50), str(scores.ap)))
    print_table(rows)

    _print_ungraded_count(inputs.ungraded_count, "with no boxes")
    _print_unscreened_names(inputs.unscreened_names)
    if inputs.unlabeled_count:
        print(f"\nNot scored: {format_count(inputs.unlabeled_count, 'screened image')} that the labels do not list")
    if inputs.unknown_classes:
        print(f"\nNot scored: classes that the model lacks ({escape_text(', '.join(inputs.unknown_classes))})")
    clipped_box_count = inputs.annotations.clipped_box_count
    if clipped_box_count:
        print(f"\nClipped {format_count(clipped_box_count, 'labelled box')} to the image bounds")


def _evaluate_planes(
    stores: Sequence["ResultStore"], plane_labels: Sequence[Mapping[str, bool]], options: argparse.Namespace
) -> dict[str, Any]:
    """Return the `planes` field of the `--json` output."""
    from pipeline.evaluation.classification import evaluate_planes
    from pipeline.results.ground_truth import join_plane_labels

    inputs = join_plane_labels(list(zip(stores, plane_labels, strict=True)), options.plane)
    metrics = evaluate_planes(inputs.is_standard, inputs.qualities, inputs.verdicts)
    if not options.json:
        _print_plane_metrics(metrics)
        _print_ungraded_count(inputs.ungraded_count, "as not standard, with quality 0")
        _print_unscreened_names(inputs.unscreened_names)
    return metrics.model_dump() | {
        "unscreened": _redact_names(inputs.unscreened_names),
        "ungraded": inputs.ungraded_count,
    }


def _print_plane_metrics(metrics: "PlaneMetrics") -> None:
    print(
        f"Planes of {format_count(metrics.image_count, 'image')}: {metrics.standard_count} labelled standard,"
        f" {metrics.review_count} sent to review\n"
    )
    values_by_name = {
        "AUC": metrics.auc,
        "sensitivity": metrics.sensitivity,
        "specificity": metrics.specificity,
        "Brier score": metrics.brier,
    }
    print_table([(name, f"{value:.3f}") for name, value in values_by_name.items()])
    print(f"\nCalibration error {metrics.calibration_error:.3f}")
    rows = [("mean quality", "share standard", "images")]
    for quality_bin in metrics.calibration:
        mean_quality = f"{quality_bin.mean_quality:.2f}"
        standard_fraction = f"{quality_bin.standard_fraction:.2f}"
        rows.append((mean_quality, standard_fraction, str(quality_bin.image_count)))
    print_table(rows)


def _evaluate_recognition(
    stores: Sequence["ResultStore"], plane_classes: Sequence[Mapping[str, str]], options: argparse.Namespace
) -> dict[str, Any]:
    """Return the `recognition` field of the `--json` output."""
    from pipeline.evaluation.plane_recognition import evaluate_recognition
    from pipeline.results.ground_truth import join_plane_classes

    inputs = join_plane_classes(list(zip(stores, plane_classes, strict=True)))
    metrics = evaluate_recognition(inputs.labeled_planes, inputs.predicted_planes)
    merged_metrics = evaluate_recognition(inputs.labeled_planes, inputs.predicted_planes, merge_brain_planes=True)
    if not options.json:
        _print_recognition_summary(metrics, merged_metrics)
        _print_plane_scores(metrics)
        _print_confusion_matrix(metrics)
        if inputs.multi_plane_count:
            print(f"\nScored by the best frame: {format_count(inputs.multi_plane_count, 'clip')} of several planes")
        _print_unscreened_names(inputs.unscreened_names, "that failed or had no recognized plane")
    return metrics.model_dump() | {
        "brain_merged": merged_metrics.model_dump(),
        "multi_plane_clips": inputs.multi_plane_count,
        "unscreened": _redact_names(inputs.unscreened_names),
    }


def _print_recognition_summary(metrics: "RecognitionMetrics", merged_metrics: "RecognitionMetrics") -> None:
    from pipeline.core.planes import MERGED_BRAIN_PLANE

    print(f"Plane recognition on {format_count(metrics.image_count, 'image')}; 95% intervals in brackets\n")
    metrics_by_name = {"all planes": metrics, "brain planes merged": merged_metrics}
    if MERGED_BRAIN_PLANE in metrics.plane_names:
        # A `brain` label does not say which of the brain planes is right.
        del metrics_by_name["all planes"]
    rows = [(name, f"{scores.accuracy:.3f}", f"{scores.macro_f1:.3f}") for name, scores in metrics_by_name.items()]
    print_table([("", "accuracy", "macro F1"), *rows])


def _print_plane_scores(metrics: "RecognitionMetrics") -> None:
    rows = [["plane", "images", "precision", "recall"]]
    for name, scores in metrics.per_plane.items():
        estimates = ["n/a" if estimate is None else f"{estimate:.3f}" for estimate in (scores.precision, scores.recall)]
        rows.append([name, str(scores.image_count), *estimates])
    print()
    print_table(rows)


def _print_confusion_matrix(metrics: "RecognitionMetrics") -> None:
    """The columns are numbered, since ten plane names do not fit on a line."""
    numbers = [str(index + 1) for index in range(len(metrics.plane_names))]
    rows = [["", *numbers]]
    for number, name, counts in zip(numbers, metrics.plane_names, metrics.confusion_matrix, strict=True):
        rows.append([f"{number:>2} {name}", *map(str, counts)])
    print("\nConfusion matrix: a row for each labelled plane, a column for each recognized plane")
    print_table(rows)


def _print_ungraded_count(count: int, treatment: str) -> None:
    if count:
        print(f"\nScored {treatment}: {format_count(count, 'labelled image')} that did not reach the detector")


def _redact_names(names: Sequence[str]) -> Sequence[str | None]:
    """The output of a Ray job leaves the site, so it must not name files."""
    return [None] * len(names) if is_ray_job() else names


def _print_unscreened_names(names: Sequence[str], cause: str = "that failed or had no result") -> None:
    if not names:
        return
    message = f"\nNot scored: {format_count(len(names), 'labelled image')} {cause}"
    printed_names = list(filter(None, _redact_names(names[:_MAX_PRINTED_NAMES])))
    if printed_names:
        ellipsis = ", …" if len(names) > _MAX_PRINTED_NAMES else ""
        message += f" ({escape_text(', '.join(printed_names))}{ellipsis})"
    print(message)


if __name__ == "__main__":
    run_as_module("evaluate")
