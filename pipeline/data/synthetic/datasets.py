"""Synthetic labeled datasets, one domain for each simulated scanner."""

from pathlib import Path

import numpy as np
from PIL import Image

from pipeline.core.detections import Detections
from pipeline.core.geometry import GrayImage
from pipeline.data.annotations.coco import COCO_FILE_NAME, CocoWriter
from pipeline.data.synthetic.anatomy import CLASS_NAMES, generate_cross_section
from pipeline.data.synthetic.planes import SECTION_GENERATORS
from pipeline.data.synthetic.scanner import SimulatedScanner

SOURCE_SCANNER = "source"
"""The source domain: the only scanner that the bundled `phantom` model was trained on."""

# A scanner's position is part of its random seed, so add new scanners at the end.
SCANNERS = {
    SOURCE_SCANNER: SimulatedScanner(),
    "grainy": SimulatedScanner(
        look_count=1, lateral_blur=3.2, axial_blur=1.5, clutter=0.15, dynamic_range_db=40, gain_db=2, zoom=0.95
    ),
    "deep": SimulatedScanner(
        size_hw=(480, 640), zoom=0.64, fan_degrees=78, look_count=3, bone_attenuation=0.11, fade_db=9, clutter=0.08
    ),
    "hazy": SimulatedScanner(
        size_hw=(400, 500), zoom=1.05, look_count=4, lateral_blur=4.5, clutter=0.3, dynamic_range_db=62, gamma=1.3
    ),
}


def generate_sample(scanner_name: str, seed: int, index: int) -> tuple[GrayImage, Detections]:
    """Generate one image and its ground truth, deterministically.

    Args:
        scanner_name: A key of `SCANNERS`.
        seed: Selects the dataset. Datasets with different seeds have no image in common.
        index: Selects the image within that dataset.
    """
    scanner = SCANNERS[scanner_name]
    scanner_index = list(SCANNERS).index(scanner_name)
    rng = np.random.default_rng([scanner_index, seed, index])
    section = generate_cross_section(rng, scanner.size_hw, scanner.zoom)
    return scanner.render_image(section, rng), section.boxes


def generate_plane_image(plane_name: str, scanner_name: str, seed: int, index: int) -> GrayImage:
    """Generate one image of a key of `SECTION_GENERATORS`, deterministically. See `generate_sample`."""
    scanner = SCANNERS[scanner_name]
    scanner_index = list(SCANNERS).index(scanner_name)
    plane_index = list(SECTION_GENERATORS).index(plane_name)
    rng = np.random.default_rng([scanner_index, seed, index, plane_index])
    section = SECTION_GENERATORS[plane_name](rng, scanner.size_hw, scanner.zoom)
    return scanner.render_image(section, rng)


def write_dataset(directory: Path, scanner_name: str, image_count: int, seed: int) -> None:
    """Write the first `image_count` samples to `directory`, as PNG files in `images/` and the COCO `boxes.json`."""
    image_directory = directory / "images"
    image_directory.mkdir(parents=True, exist_ok=True)
    description = f"Synthetic four-chamber views from sonofleet's phantom, simulated scanner '{scanner_name}'"
    writer = CocoWriter(CLASS_NAMES, description, decimals=1)
    for index in range(image_count):
        image, boxes = generate_sample(scanner_name, seed, index)
        file_name = f"scan-{index:04}.png"
        Image.fromarray(image).save(image_directory / file_name, compress_level=1)
        writer.add_image(file_name, image.shape, boxes)
    (directory / COCO_FILE_NAME).write_text(writer.to_json(), encoding="utf-8")
