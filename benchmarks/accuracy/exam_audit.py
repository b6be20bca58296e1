"""Accuracy of `sonofleet screen` on whole exams.

python -m benchmarks.accuracy.exam_audit SPLIT [--out DIR]

SPLIT has images/ and a plane_labels.csv with a `patient` column. Each patient becomes one DICOM study, under opaque
file names. The studies are screened with routing, and then with `--model fetal-head`. Intervals resample the patients.
"""

import csv
import tempfile
import uuid
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow.dataset
from pydicom.uid import generate_uid
from sklearn.metrics import f1_score

from benchmarks.common.command_line import Table, create_parser
from benchmarks.common.processes import Command, ResourceUsage, measure_commands
from jobs.common.terminal import print_table
from pipeline.core.planes import BRAIN_PLANES, MERGED_BRAIN_PLANE
from pipeline.data.annotations.plane_classes import PLANE_CLASSES_FILENAME
from pipeline.data.decoders.dispatch import read_image
from pipeline.data.synthetic.studies import encode_ultrasound_dicom
from pipeline.evaluation.bootstrap import DEFAULT_RESAMPLE_COUNT, RESAMPLING_SEED, Estimate

_HEAD_PLANE = "trans-ventricular"
_HEART_PLANE = "four-chamber"
# Between them, these types require every plane of a second-trimester exam that sonofleet recognizes.
_EXAM_TYPES = ("anomaly", "growth")


@dataclass(frozen=True)
class LabeledFile:
    """One image of the split, wrapped as DICOM."""

    name: str
    study: str
    plane: str


def write_dicom_studies(split_directory: Path, output_directory: Path) -> list[LabeledFile]:
    """Wrap each image as a DICOM file, whose name and tags say nothing of its plane."""
    output_directory.mkdir(parents=True, exist_ok=True)
    with (split_directory / PLANE_CLASSES_FILENAME).open(newline="", encoding="utf-8-sig") as labels_file:
        rows = list(csv.DictReader(labels_file))
    files = []
    for row in rows:
        name = uuid.uuid5(uuid.NAMESPACE_OID, row["file_name"]).hex
        study = generate_uid(entropy_srcs=[row["patient"]])
        image = read_image(split_directory / "images" / row["file_name"])
        (output_directory / name).write_bytes(encode_ultrasound_dicom(image, StudyInstanceUID=study))
        files.append(LabeledFile(name, study, row["plane"]))
    return files


def run_screen(input_directory: Path, results_directory: Path, *flags: str) -> ResourceUsage:
    """Run `sonofleet screen` as a user does."""
    return measure_commands(Command(["jobs.screen", input_directory, "--out", results_directory, *flags]))


def read_column_by_key(dataset_directory: Path, key_column: str, value_column: str) -> dict[str, object]:
    """Read one column of a stored dataset."""
    table = pyarrow.dataset.dataset(dataset_directory).to_table([key_column, value_column])
    return dict(zip(table[key_column].to_pylist(), table[value_column].to_pylist(), strict=True))


def estimate_by_study(studies: Sequence[str], compute_metric: Callable[[np.ndarray], float]) -> str:
    """Format a metric with its interval. `compute_metric` takes a weight for each sample, which has a study."""
    _, study_indices = np.unique(studies, return_inverse=True)
    study_count = study_indices.max() + 1
    rng = np.random.default_rng(RESAMPLING_SEED)
    study_weights = rng.multinomial(study_count, np.full(study_count, 1 / study_count), DEFAULT_RESAMPLE_COUNT)
    resampled_values = [compute_metric(weights[study_indices]) for weights in study_weights]
    return f"{Estimate.from_resamples(compute_metric(np.ones(len(studies))), resampled_values):.3f}"


def build_fraction_row(name: str, outcomes: Sequence[tuple[str, bool]]) -> list[str]:
    """Return a table row for (study, is success) pairs."""
    studies, successes = zip(*outcomes, strict=True)
    estimate = estimate_by_study(studies, lambda weights: float(np.average(successes, weights=weights)))
    return [name, f"{sum(successes)} of {len(successes)}", estimate]


def evaluate_planes(files: Sequence[LabeledFile], results_directory: Path) -> Table:
    """Compare the `plane` column with the labels. A file that was not screened counts as wrong."""
    planes_by_name = read_column_by_key(results_directory / "images", "source", "plane")
    accuracy_row = build_fraction_row(
        "Accuracy, nine classes", [(file.study, planes_by_name[file.name] == file.plane) for file in files]
    )
    expected = [_merge_brain_planes(file.plane) for file in files]
    actual = [_merge_brain_planes(str(planes_by_name[file.name])) for file in files]
    labels = sorted(set(expected))

    def compute_macro_f1(weights: np.ndarray) -> float:
        # A resample can lack a rare class, which is then left out of the mean.
        return float(
            f1_score(expected, actual, labels=labels, average="macro", sample_weight=weights, zero_division=np.nan)
        )

    macro_f1 = estimate_by_study([file.study for file in files], compute_macro_f1)
    return [accuracy_row, ["Macro F1, six classes", str(len(files)), macro_f1]]


def _merge_brain_planes(plane: str) -> str:
    return MERGED_BRAIN_PLANE if plane in BRAIN_PLANES else plane


def evaluate_presence(files: Sequence[LabeledFile], results_directory: Path, exam_type: str) -> Table:
    """Compare each exam's required planes with its labels, in all and by plane."""
    labeled_pairs = {(file.study, file.plane) for file in files}
    exams = pyarrow.dataset.dataset(results_directory / "exams").to_table().to_pylist()
    outcomes_by_plane = defaultdict(list)
    for exam in exams:
        for plane in exam["required_planes"]:
            is_present = plane not in exam["missing_planes"]
            outcomes_by_plane[plane].append((exam["study"], is_present == ((exam["study"], plane) in labeled_pairs)))
    all_outcomes = [outcome for outcomes in outcomes_by_plane.values() for outcome in outcomes]
    plane_rows = [build_fraction_row(f"  {plane}", outcomes) for plane, outcomes in outcomes_by_plane.items()]
    return [build_fraction_row(f"Presence is right, {exam_type}", all_outcomes), *plane_rows]


def evaluate_head_verdicts(files: Sequence[LabeledFile], results_directory: Path) -> Table:
    """Return the precision and the recall of the verdict `standard`."""
    verdicts = read_column_by_key(results_directory / "images", "source", "verdict")
    passed_files = [file for file in files if verdicts[file.name] == "standard"]
    head_files = [file for file in files if file.plane == _HEAD_PLANE]
    precision_outcomes = [(file.study, file.plane == _HEAD_PLANE) for file in passed_files]
    recall_outcomes = [(file.study, verdicts[file.name] == "standard") for file in head_files]
    return [
        build_fraction_row(f"fetal-head: standard frames that are {_HEAD_PLANE}", precision_outcomes),
        build_fraction_row(f"fetal-head: {_HEAD_PLANE} frames that are standard", recall_outcomes),
    ]


def evaluate_heart_verdicts(files: Sequence[LabeledFile], results_directory: Path) -> Table:
    """Return the fraction of the hearts that routing sends to their model, and that it calls `standard`."""
    planes = read_column_by_key(results_directory / "images", "source", "plane")
    verdicts = read_column_by_key(results_directory / "images", "source", "verdict")
    outcomes = [
        (file.study, (planes[file.name], verdicts[file.name]) == (_HEART_PLANE, "standard"))
        for file in files
        if file.plane == _HEART_PLANE
    ]
    return [build_fraction_row(f"{_HEART_PLANE} frames that are standard", outcomes)]


def run_benchmark(split_directory: Path, working_directory: Path) -> list[Table]:
    """Screen the split in `working_directory`, and return the accuracy and the cost."""
    input_directory = working_directory / "studies"
    routed_directory = working_directory / "routed"
    head_directory = working_directory / "fetal-head"
    files = write_dicom_studies(split_directory, input_directory)

    usages = {"routed": run_screen(input_directory, routed_directory)}
    accuracy_table = [["", "count", "value"], *evaluate_planes(files, routed_directory)]
    accuracy_table += evaluate_heart_verdicts(files, routed_directory)
    for exam_type in _EXAM_TYPES:
        usages[f"audit again as {exam_type}"] = run_screen(input_directory, routed_directory, "--exam-type", exam_type)
        accuracy_table += evaluate_presence(files, routed_directory, exam_type)
    usages["--model fetal-head"] = run_screen(input_directory, head_directory, "--model", "fetal-head")
    accuracy_table += evaluate_head_verdicts(files, head_directory)

    cost_rows = [[name, f"{usage.duration_s:.1f}", f"{usage.peak_memory_mb:,.0f}"] for name, usage in usages.items()]
    return [accuracy_table, [[f"{len(files)} files", "seconds", "MB"], *cost_rows]]


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("split", type=Path)
    parser.add_argument("--out", type=Path, help="keep the studies and the results in this directory")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        for table in run_benchmark(options.split, options.out or Path(temporary_directory)):
            print_table(table)
            print()


if __name__ == "__main__":
    main()
