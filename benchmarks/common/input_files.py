"""Build input directories of any size from a few distinct files."""

import itertools
import json
import shutil
from collections.abc import Sequence
from pathlib import Path

from pipeline.data.synthetic.datasets import SOURCE_SCANNER, write_dataset

_DISTINCT_IMAGE_COUNT = 100
_SEED = 5


def write_synthetic_dataset(directory: Path, max_image_count: int) -> list[Path]:
    """Write up to 100 distinct synthetic images and `boxes.json` to `directory`. Returns the sorted image paths."""
    write_dataset(directory, SOURCE_SCANNER, min(max_image_count, _DISTINCT_IMAGE_COUNT), _SEED)
    return sorted((directory / "images").iterdir())


def replicate_files(paths: Sequence[Path], file_count: int, output_directory: Path) -> Path:
    """Create and return a directory of `file_count` files, named by index and copied cyclically from `paths`."""
    output_directory.mkdir(parents=True)
    for index, path in enumerate(itertools.islice(itertools.cycle(paths), file_count)):
        shutil.copy(path, output_directory / f"{index}{path.suffix}")
    return output_directory


def replicate_annotations(coco_path: Path, image_count: int, output_path: Path) -> None:
    """Write the COCO file that labels `replicate_files` of a dataset from `write_synthetic_dataset`."""
    coco = json.loads(coco_path.read_text())
    distinct_count = len(coco["images"])
    images = [coco["images"][0] | {"id": index, "file_name": f"{index}.png"} for index in range(image_count)]
    annotations = []
    for annotation in coco["annotations"]:
        first_index = annotation["image_id"] - 1
        for index in range(first_index, image_count, distinct_count):
            annotations.append(annotation | {"image_id": index})
    output_path.write_text(json.dumps(coco | {"images": images, "annotations": annotations}))
