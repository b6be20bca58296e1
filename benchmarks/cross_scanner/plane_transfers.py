"""Plane accuracy at each site, before and after adapting the classifier without labels.

python -m benchmarks.cross_scanner.plane_transfers SITE... [--model M] [--simulate SCANNER] [--withhold PLANE...]

SITE is a directory whose plane_labels.csv has a `patient` column. The classifier adapts on half of its patients and is
scored on the other half, both ways. The brain planes count as one class.
"""

import argparse
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from benchmarks.common.command_line import create_parser
from benchmarks.common.simulated_scanners import SIMULATED_SCANNERS, simulate_scanner
from jobs.common.terminal import print_table
from pipeline.core.geometry import GrayImage
from pipeline.core.planes import MERGED_BRAIN_PLANE, OTHER_PLANE, PLANE_NAMES
from pipeline.data.annotations.plane_classes import PLANE_CLASSES_FILENAME
from pipeline.data.annotations.spreadsheet import read_image_labels
from pipeline.evaluation.plane_recognition import evaluate_recognition
from pipeline.inference.plane_classifier import PlaneClassifier
from pipeline.models.artifact import ClassifierModel
from pipeline.models.device import configure_cpu_threads, select_device
from pipeline.models.registry import open_classifier
from pipeline.training.adaptation.classifier.task import ClassifierAdaptationTask
from pipeline.training.adaptation.sampling import ImageSample
from pipeline.training.adaptation.split import MIN_CLASSIFIER_IMAGES
from pipeline.training.classification.dataset import iter_largest_panes, list_labeled_images


@dataclass(frozen=True)
class LabeledPane:
    """The largest pane of an image."""

    pane: GrayImage
    plane: str


@dataclass(frozen=True)
class FoldResult:
    """The planes of one half of a site, and whether the gate accepted the candidate from the other half."""

    labeled_planes: list[str]
    parent_planes: list[str]
    candidate_planes: list[str]
    is_accepted: bool

    @property
    def selected_planes(self) -> list[str]:
        return self.candidate_planes if self.is_accepted else self.parent_planes


def load_halves(directory: Path, options: argparse.Namespace) -> list[list[LabeledPane]]:
    """Return the panes of the site's patients at even and at odd positions in sorted order."""
    labels_path = directory / PLANE_CLASSES_FILENAME
    planes_by_path = list_labeled_images(labels_path, (*PLANE_NAMES, MERGED_BRAIN_PLANE))
    patients_by_name = read_image_labels(labels_path, "patient", str, hint="any id")
    patients = sorted(set(patients_by_name.values()))[: options.patients]
    rng = np.random.default_rng(0)
    halves = []
    for half_patients in (patients[::2], patients[1::2]):
        paths = [path for path in planes_by_path if patients_by_name[path.name] in half_patients]
        panes = list(iter_largest_panes(labels_path, paths))
        if options.simulate:
            panes = [simulate_scanner(options.simulate, pane, rng) for pane in panes]
        halves.append([LabeledPane(pane, planes_by_path[path]) for pane, path in zip(panes, paths, strict=True)])
    return halves


def adapt_classifier(parent: ClassifierModel, panes: Sequence[GrayImage]) -> ClassifierModel:
    """Run the task of `sonofleet adapt` in this process. With too few images it skips, and this returns `parent`."""
    device = select_device()
    with TemporaryDirectory() as directory:
        sample = ImageSample(Path(directory))
        sample.add_file(None, panes, [None] * len(panes))
        if len(sample.list_paths()) < MIN_CLASSIFIER_IMAGES:
            return parent
        task = ClassifierAdaptationTask(parent, sample.list_paths())
        initial_state = task.prepare_initial_state(device)
        trainer = task.create_trainer(initial_state, device)
        list(trainer.run_steps())
        return task.finalize_model(initial_state, trainer)


def run_fold(
    parent: ClassifierModel,
    adaptation_half: Sequence[LabeledPane],
    test_half: Sequence[LabeledPane],
    withheld_planes: Collection[str],
) -> FoldResult:
    """Adapt on one half, without its images of `withheld_planes`, and classify all of the other."""

    def predict_planes(model: ClassifierModel) -> list[str]:
        probabilities = PlaneClassifier.from_model(model).predict([item.pane for item in test_half])
        return [PLANE_NAMES[label] for label in probabilities.argmax(axis=1)]

    candidate = adapt_classifier(parent, [item.pane for item in adaptation_half if item.plane not in withheld_planes])
    record = candidate.manifest.adaptation
    is_accepted = record is not None and record.gate.accepted
    labeled_planes = [item.plane for item in test_half]
    return FoldResult(labeled_planes, predict_planes(parent), predict_planes(candidate), is_accepted)


def build_row(name: str, folds: Sequence[FoldResult], *, is_other: bool) -> list[str] | None:
    """Return the accuracies on the images labeled `other`, or else on the rest. None if there is no such image."""
    labeled_planes = np.concatenate([fold.labeled_planes for fold in folds])
    mask = (labeled_planes == OTHER_PLANE) == is_other
    if not mask.any():
        return None

    def format_accuracy(planes_by_fold: list[list[str]]) -> str:
        predicted_planes = np.concatenate(planes_by_fold)[mask].tolist()
        metrics = evaluate_recognition(labeled_planes[mask].tolist(), predicted_planes, merge_brain_planes=True)
        return f"{metrics.accuracy:.1%}".replace("%", "")

    return [
        f"{name}, labeled other" if is_other else name,
        str(mask.sum()),
        format_accuracy([fold.parent_planes for fold in folds]),
        format_accuracy([fold.selected_planes for fold in folds]),
        format_accuracy([fold.candidate_planes for fold in folds]),
        f"{sum(fold.is_accepted for fold in folds)} of {len(folds)}",
    ]


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("sites", type=Path, nargs="+", metavar="SITE")
    parser.add_argument("--model", default="plane-classifier")
    parser.add_argument("--simulate", choices=SIMULATED_SCANNERS, help="apply this simulated scanner to every image")
    parser.add_argument(
        "--withhold", nargs="+", choices=PLANE_NAMES, default=(), help="score these planes, but do not adapt on them"
    )
    parser.add_argument("--patients", type=int, metavar="N", help="use only the first N patients of each site")
    options = parser.parse_args()
    configure_cpu_threads(torch.get_num_threads())

    parent = open_classifier(options.model)
    folds_by_site = {}
    for directory in options.sites:
        first_half, second_half = load_halves(directory, options)
        folds_by_site[directory.name] = [
            run_fold(parent, first_half, second_half, options.withhold),
            run_fold(parent, second_half, first_half, options.withhold),
        ]
    if len(folds_by_site) > 1:
        folds_by_site["pooled"] = [fold for folds in folds_by_site.values() for fold in folds]

    header = ["site", "images", "unadapted", "adapted", "without the gate", "accepted"]
    rows = [
        build_row(name, folds, is_other=is_other) for name, folds in folds_by_site.items() for is_other in (False, True)
    ]
    print_table([header, *filter(None, rows)])


if __name__ == "__main__":
    main()
