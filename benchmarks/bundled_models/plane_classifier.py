"""The training run of `plane-classifier`."""

import shutil
from pathlib import Path

from benchmarks.bundled_models.coco_sets import exclude_patients, list_patients, read_split
from benchmarks.bundled_models.workspace import Workspace
from pipeline.models.artifact import ClassifierModel
from pipeline.models.registry import open_classifier

CREDIT = (
    "Images and plane labels by Burgos-Artizzu et al., FETAL_PLANES_DB, 2020 (Zenodo record 3904280): 5,974 images of"
    " its training half and 114 trans-ventricular images of other patients, scaled, grey, without duplicates. The"
    ' mid-sagittal images, standard or not, are from Cui and Dong, "Dataset for Fetus Framework", Mendeley Data, 2022,'
    " doi:10.17632/n2rbrb9t4f.1. Both sets are CC BY 4.0, as reported by secondary sources. Backbone: ImageNet"
    " MobileNetV3-Large (timm/mobilenetv3_large_100.ra_in1k, Apache-2.0)."
)


def train_model(workspace: Workspace) -> ClassifierModel:
    """Train the `planes` recipe. The other half of `ge-planes` is left for reporting the verdicts."""
    data_directory = workspace.data_directory
    data = (
        data_directory / "planes/train",
        f"trans-ventricular={_copy_extra_heads(workspace)}",
        f"mid-sagittal={data_directory}/first-trimester/ge-train/images",
        f"mid-sagittal={data_directory}/first-trimester/ge-planes/images/*[02468].jpg",
    )
    validation = data_directory / "planes/val"
    return open_classifier(workspace.train_model("final", *data, recipe="planes", steps=7000, val=validation))


def _copy_extra_heads(workspace: Workspace) -> Path:
    """`head` and `planes` come from one collection, so the patients of every `planes` split are left out."""
    data_directory = workspace.data_directory
    excluded_patients = list_patients(*(data_directory / "planes" / split for split in ("train", "val", "exams")))
    output_directory = workspace.work_directory / "extra-heads"
    output_directory.mkdir(parents=True, exist_ok=True)
    for file in exclude_patients(read_split(data_directory / "head/voluson-train"), excluded_patients):
        shutil.copyfile(file.path, output_directory / file.path.name)
    return output_directory
