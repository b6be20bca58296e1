"""AP of the `fetal-heart` recipe, cross-validated by patient on the fully labeled images.

python -m benchmarks.accuracy.heart_cross_validation DATA --work DIR

Each fold trains the source model and one round of self-training, for half their steps, without any image of its test
patients. Finished stages are cached in DIR.
"""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.bundled_models import fetal_heart
from benchmarks.bundled_models.derived_structures import DERIVED_NAMES
from benchmarks.bundled_models.workspace import Workspace
from benchmarks.common.command_line import create_parser
from jobs.common.terminal import print_table
from pipeline.core.detections import Detections
from pipeline.data.annotations.types import AnnotationSet
from pipeline.evaluation.detection import evaluate_detections
from pipeline.inference.predictor import Predictor
from pipeline.models.device import configure_cpu_threads
from pipeline.models.registry import open_model
from pipeline.training.dataset import load_detection_dataset
from pipeline.training.validation import detect_dataset

_FOLD_COUNT = 3
_STEP_FRACTION = 0.5
_VIEW_SETS = ("single", "fast")


def run_folds(data_directory: Path, work_directory: Path) -> tuple[AnnotationSet, dict[str, list[Detections]]]:
    """Return the ground truth and each table row's detections, both concatenated over the folds."""
    files = fetal_heart.read_chambers(data_directory)
    patients = sorted({file.patient for file in files})
    annotations = AnnotationSet(data_directory, fetal_heart.CLASS_NAMES, ())
    detections_by_row: dict[str, list[Detections]] = defaultdict(list)
    for index in range(_FOLD_COUNT):
        workspace = Workspace(data_directory, work_directory / f"fold-{index}", _STEP_FRACTION)
        test_patients = patients[index::_FOLD_COUNT]
        test_files = [file for file in files if file.patient in test_patients]
        dataset = load_detection_dataset(workspace.write_labels("test", annotations.class_names, test_files.copy))
        annotations = replace(annotations, images=annotations.images + dataset.annotations.images)
        for stage, train in (
            ("source", fetal_heart.train_source_model),
            ("self-trained", fetal_heart.run_self_training),
        ):
            predictor = Predictor.from_model(open_model(train(workspace, test_patients)))
            for view_set in _VIEW_SETS:
                detections_by_row[f"{stage}, {view_set}"] += detect_dataset(predictor, dataset, view_set)
    return annotations, detections_by_row


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    options = parser.parse_args()
    configure_cpu_threads(torch.get_num_threads())

    annotations, detections_by_row = run_folds(options.data, options.work)
    # The derived classes come last, so dropping them keeps the other labels.
    labeled_annotations = annotations.remap_classes(annotations.class_names[: -len(DERIVED_NAMES)])
    table = [["model, views", "AP50, labeled classes", "AP", *annotations.class_names]]
    for row_name, detections in detections_by_row.items():
        labeled_detections = [boxes[boxes.labels < len(labeled_annotations.class_names)] for boxes in detections]
        overall = evaluate_detections(labeled_annotations, labeled_detections).overall
        per_class = evaluate_detections(annotations, detections, resample_count=0).per_class
        class_cells = [f"{metrics.ap50.value:.0f}" for metrics in per_class.values()]
        table.append([row_name, str(overall.ap50), f"{overall.ap.value:.1f}", *class_cells])
    print_table(table)


if __name__ == "__main__":
    main()
