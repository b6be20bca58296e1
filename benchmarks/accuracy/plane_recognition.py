"""Accuracy, calibration, robustness and cost of a plane classifier.

python -m benchmarks.accuracy.plane_recognition DATA... [--model M] [--shifts] [--cost]

DATA is a directory with a plane_labels.csv, or PLANE=IMAGES. Several are pooled.
"""

import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from scipy import ndimage

from benchmarks.common.command_line import Table, create_parser
from jobs.common.plane_data import DataArgument, SinglePlaneImages, list_images, parse_data_argument
from jobs.common.terminal import print_table
from pipeline.core.geometry import FloatArray, GrayImage
from pipeline.core.planes import MERGED_BRAIN_PLANE, PLANE_NAMES
from pipeline.data.annotations.plane_classes import PLANE_CLASSES_FILENAME
from pipeline.evaluation.plane_recognition import RecognitionMetrics, evaluate_recognition
from pipeline.inference.plane_classifier import PlaneClassifier
from pipeline.inference.predictor import Predictor
from pipeline.models.device import configure_cpu_threads
from pipeline.models.registry import open_classifier, open_model
from pipeline.training.adaptation.classifier.scores import shuffle_tiles
from pipeline.training.classification.dataset import iter_largest_panes, list_labeled_images

_CONFIDENCE_BIN_EDGES = (0.6, 0.8, 0.9, 0.97)
_TIMED_PANE_COUNT = 20


def apply_gamma(pane: GrayImage, gamma: float) -> GrayImage:
    """Brighten `pane` if `gamma` is below 1, and darken it otherwise."""
    return (255 * (pane / 255) ** gamma).astype(np.uint8)


def widen_fan(pane: GrayImage) -> GrayImage:
    """Show the anatomy at half its size in a whole fan. The surroundings are its edges, extended, with speckle."""
    height, width = pane.shape
    center = pane[height // 25 :, width // 8 : -width // 8]
    padding = [((2 * side_px - kept_px) // 2,) * 2 for side_px, kept_px in zip(pane.shape, center.shape, strict=True)]
    extended = ndimage.uniform_filter(np.pad(center, padding, mode="edge"), width // 8)
    speckle = ndimage.gaussian_filter(np.random.default_rng(0).exponential(size=extended.shape), (1, 2))
    is_center = np.pad(np.ones(center.shape, bool), padding)
    canvas = np.where(is_center, np.pad(center, padding), (extended * speckle).clip(0, 255).astype(np.uint8))
    fan = Image.new("1", canvas.shape[::-1])
    radius_px = 2.5 * height
    fan_box_xyxy = (width - radius_px, 2 * (height - radius_px), width + radius_px, 2 * height)
    ImageDraw.Draw(fan).pieslice(fan_box_xyxy, start=50, end=130, fill=1)
    return canvas * np.asarray(fan)


def blank_margins(pane: GrayImage) -> GrayImage:
    """Remove the burned-in presets of the top corners and the gray bar at the left."""
    height, width = pane.shape
    blanked = pane.copy()
    blanked[: height // 5, : width // 7] = 0
    blanked[: height // 5, -width // 5 :] = 0
    blanked[:, : width // 25] = 0
    return blanked


def add_cardiac_preset(pane: GrayImage) -> GrayImage:
    """Replace the presets with those of a heart exam, and add calipers."""
    image = Image.fromarray(blank_margins(pane))
    draw = ImageDraw.Draw(image)
    font_size_px = image.height // 26
    draw.multiline_text((image.width, 0), "Cardiac\nHar-mid\nGn 2\nC7 / M7", 255, anchor="ra", font_size=font_size_px)
    for x in (0.35, 0.65):
        draw.text((x * image.width, image.height / 2), "+", 255, font_size=2 * font_size_px)
    return np.asarray(image)


def keep_margins(pane: GrayImage) -> GrayImage:
    """Keep only what `blank_margins` removes."""
    return pane - blank_margins(pane)


_SHIFTS: dict[str, Callable[[GrayImage], GrayImage]] = {
    "mirrored": np.fliplr,
    "upside down": np.flipud,
    "rotated by 45°": lambda pane: np.asarray(Image.fromarray(pane).rotate(45, Image.Resampling.BILINEAR)),
    "rotated by 90°": np.rot90,
    "gamma 0.5": lambda pane: apply_gamma(pane, 0.5),
    "gamma 1.5": lambda pane: apply_gamma(pane, 1.5),
    "blurred": lambda pane: ndimage.gaussian_filter(pane, pane.shape[1] / 200),
    "half size in a wide fan": widen_fan,
    "presets blanked": blank_margins,
    "cardiac preset, calipers": add_cardiac_preset,
    "control: presets only": keep_margins,
    "control: tiles shuffled": shuffle_tiles,
}


def load_panes(arguments: Sequence[DataArgument]) -> tuple[list[GrayImage], list[str]]:
    """Return the largest pane of each image, at full size, and its labeled plane."""
    planes_by_path: dict[Path, str] = {}
    for data in arguments:
        if isinstance(data, SinglePlaneImages):
            planes_by_path |= dict.fromkeys(list_images(data.pattern), data.plane_name)
        else:
            planes_by_path |= list_labeled_images(
                Path(str(data), PLANE_CLASSES_FILENAME), (*PLANE_NAMES, MERGED_BRAIN_PLANE)
            )
    return list(iter_largest_panes(Path(), planes_by_path)), list(planes_by_path.values())


def build_metrics_row(name: str, labeled_planes: list[str], probabilities: FloatArray) -> list[str]:
    """Return a row of the metrics table."""
    predicted_planes = _get_predicted_planes(probabilities)
    separate = evaluate_recognition(labeled_planes, predicted_planes)
    merged = evaluate_recognition(labeled_planes, predicted_planes, merge_brain_planes=True)
    other_fraction = predicted_planes.count("other") / len(predicted_planes)
    return [name, f"{separate.accuracy:.3f}", f"{merged.macro_f1:.3f}", f"{other_fraction:.0%}"]


def build_confusion_table(metrics: RecognitionMetrics) -> Table:
    """Return the confusion matrix, without the rows of planes that no image is labeled with."""
    table = [["labeled \\ predicted", *metrics.plane_names]]
    for name, counts in zip(metrics.plane_names, metrics.confusion_matrix, strict=True):
        if any(counts):
            table.append([name, *map(str, counts)])
    return table


def build_calibration_table(labeled_planes: list[str], probabilities: FloatArray) -> Table:
    """Compare the highest probability with the accuracy, in bins of that probability."""
    scores = probabilities.max(axis=1)
    is_correct = np.equal(_get_predicted_planes(probabilities), labeled_planes)
    bin_indices = np.digitize(scores, _CONFIDENCE_BIN_EDGES)
    table = [["images", "mean score", "accuracy"]]
    for bin_index in np.unique(bin_indices):
        is_in_bin = bin_indices == bin_index
        table.append([str(is_in_bin.sum()), f"{scores[is_in_bin].mean():.3f}", f"{is_correct[is_in_bin].mean():.3f}"])
    return table


def build_cost_table(classifier: PlaneClassifier, panes: Sequence[GrayImage]) -> Table:
    """Measure the median process time of the classifier and of one detector pass, alternately on each pane."""
    predictor = Predictor.from_model(open_model("fetal-head"))
    functions: dict[str, Callable[[GrayImage], object]] = {
        "classifier": lambda pane: classifier.predict([pane]),
        "fetal-head, one view": lambda pane: predictor.detect_with_tta([pane], "single"),
    }
    durations_s: dict[str, list[float]] = {name: [] for name in functions}
    for pane in panes:
        for name, function in functions.items():
            start_time_s = time.process_time()
            function(pane)
            durations_s[name].append(time.process_time() - start_time_s)
    rows = [[name, f"{1000 * np.median(values):.1f}"] for name, values in durations_s.items()]
    return [["", "process time of a pane, ms"], *rows]


def _get_predicted_planes(probabilities: FloatArray) -> list[str]:
    return [PLANE_NAMES[label] for label in probabilities.argmax(axis=1)]


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("data", type=parse_data_argument, nargs="+")
    parser.add_argument("--model", default="plane-classifier")
    parser.add_argument("--shifts", action="store_true", help="also classify transformed copies of the images")
    parser.add_argument("--cost", action="store_true", help="also compare the process time with a detector's")
    options = parser.parse_args()
    configure_cpu_threads(torch.get_num_threads())

    classifier = PlaneClassifier.from_model(open_classifier(options.model))
    panes, labeled_planes = load_panes(options.data)
    probabilities = classifier.predict(panes)
    metrics_table = [[f"{len(panes)} images", "accuracy", "macro F1, brain planes merged", "predicted other"]]
    metrics_table.append(build_metrics_row("unchanged", labeled_planes, probabilities))
    if options.shifts:
        for name, shift in _SHIFTS.items():
            shifted_probabilities = classifier.predict([shift(pane) for pane in panes])
            metrics_table.append(build_metrics_row(name, labeled_planes, shifted_probabilities))

    metrics = evaluate_recognition(labeled_planes, _get_predicted_planes(probabilities))
    tables = [metrics_table, build_confusion_table(metrics)]
    if MERGED_BRAIN_PLANE not in labeled_planes:
        tables.append(build_calibration_table(labeled_planes, probabilities))
    if options.cost:
        tables.append(build_cost_table(classifier, panes[:_TIMED_PANE_COUNT]))
    for table in tables:
        print_table(table)
        print()


if __name__ == "__main__":
    main()
