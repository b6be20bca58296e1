"""How often default screening flags a standard image after one of its required structures is occluded.

python -m benchmarks.omissions DATASET [--model M]
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from scipy import ndimage

from benchmarks.common.command_line import create_parser
from benchmarks.common.datasets import Sample, load_samples
from jobs.common.terminal import print_table
from pipeline.core.geometry import GrayImage, Window, crop_image
from pipeline.models.device import configure_cpu_threads
from pipeline.models.registry import open_model
from pipeline.screening.local import LocalScreener
from pipeline.screening.protocol import resolve_protocol

type _Fill = Callable[[GrayImage, Window], GrayImage | float]

_BLUR_SIGMA_PX = 25
_MARGIN_XYXY_PX = np.array([-3, -3, 3, 3])
# These are simpler than the fills of the training augmentation, and have hard edges.
_FILLS: dict[str, _Fill] = {
    "blur": lambda image, window: crop_image(ndimage.gaussian_filter(image, _BLUR_SIGMA_PX), window),
    "mean gray": lambda image, window: crop_image(image, window).mean(),
    "black": lambda image, window: 0,
}


def occlude_structure(sample: Sample, box_index: int, fill: _Fill) -> GrayImage:
    """Return a copy of the image with one ground-truth box filled. `box_index` wraps around."""
    box_xyxy = sample.boxes.xyxy[box_index % len(sample.boxes)]
    left, top, right, bottom = (box_xyxy + _MARGIN_XYXY_PX).clip(0).astype(int).tolist()
    image = sample.image.copy()
    image[top:bottom, left:right] = fill(sample.image, (left, top, right, bottom))
    return image


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--model", default="first-trimester")
    options = parser.parse_args()
    configure_cpu_threads(torch.get_num_threads())

    model = open_model(options.model)
    screener = LocalScreener.from_model(model)
    required_labels = resolve_protocol(None, model.manifest).list_required_labels(model.manifest.class_names)
    samples = [
        Sample(image, boxes[np.isin(boxes.labels, required_labels)])
        for image, boxes in load_samples(options.dataset, model)
    ]
    standard = [
        sample for sample in samples if screener.screen_image(sample.image).require_assessment().verdict == "standard"
    ]
    print(f"{len(standard)} of {len(samples)} images are standard. One structure is occluded in each, in rotation.")

    table = [["fill", "flagged", "with a missing structure"]]
    for name, fill in _FILLS.items():
        images = (occlude_structure(sample, index, fill) for index, sample in enumerate(standard))
        assessments = [screener.screen_image(image).require_assessment() for image in images]
        flagged_fraction = np.mean([assessment.verdict != "standard" for assessment in assessments])
        missing_fraction = np.mean([bool(assessment.missing_structures) for assessment in assessments])
        table.append([name, f"{flagged_fraction:.0%}", f"{missing_fraction:.0%}"])
    print_table(table)
