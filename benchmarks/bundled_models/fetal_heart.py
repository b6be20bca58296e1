"""The stages of `fetal-heart`: a source model on the labeled Voluson E6 images, then self-training."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.bundled_models.coco_sets import (
    LabeledFile,
    LabeledObject,
    exclude_patients,
    list_patients,
    list_plane_images,
    read_split,
    sample_evenly,
)
from benchmarks.bundled_models.derived_structures import CHAMBER_NAMES, DERIVED_NAMES, derive_outlines
from benchmarks.bundled_models.pseudo_labels import PseudoLabeler
from benchmarks.bundled_models.workspace import Workspace
from pipeline.models.artifact import Model
from pipeline.models.device import select_device
from pipeline.models.loading import load_detector
from pipeline.models.registry import open_model
from pipeline.training.dataset import load_detection_dataset
from pipeline.training.validation import evaluate_detector

CLASS_NAMES = ("heart", "thorax", "LA", "RA", "LV", "RV", "DAO", *DERIVED_NAMES)
CREDIT = (
    "Images from Burgos-Artizzu et al., FETAL_PLANES_DB, 2020 (Zenodo record 3904280), with heart and thorax outlines"
    " from FOCUS (Zenodo record 14597550); both are CC BY 4.0, as reported by secondary sources. Chamber and aorta"
    " polygons from the repository tudorarama/fetal-cardiography (MIT): most began as a model's predictions that its"
    " author corrected, and no clinical review is stated. The septum (VS) and crux (CR) labels are derived from the"
    " chamber polygons, and the other four-chamber images are model-labelled. Backbone: ImageNet MobileNetV4"
    " (timm/mobilenetv4_conv_small.e2400_r224_in1k, Apache-2.0)."
)

_PLANE = "four-chamber"
_OTHER_SCANNERS_SPLIT = "heart/other-scanners"
_REPORTED_SPLITS = ("planes/exams", _OTHER_SCANNERS_SPLIT)
# `other` is no negative, since it includes near misses of the heart.
_NEGATIVE_PLANES = ("abdomen", "femur", "trans-thalamic")
_MIN_PSEUDO_LABEL_SCORE = 0.6


def read_chambers(data_directory: Path) -> list[LabeledFile]:
    """Read the fully labeled images, and add the derived structures."""
    files = []
    for file in read_split(data_directory / "heart/voluson-chambers"):
        outlines = {item.class_name: item.outline for item in file.objects if item.outline is not None}
        derived_outlines = derive_outlines({name: outlines[name] for name in CHAMBER_NAMES})
        derived_objects = [LabeledObject.from_outline(name, outline) for name, outline in derived_outlines.items()]
        files.append(replace(file, objects=[*file.objects, *derived_objects]))
    return files


def train_source_model(workspace: Workspace, held_out_patients: Collection[str] = ()) -> Path:
    """Train on labeled images of one scanner, so that every other scanner is unseen."""
    labels = _write_chambers(workspace, held_out_patients)
    return workspace.train_model("source", labels, recipe="light-rotated", steps=2800, plane=_PLANE)


def run_self_training(workspace: Workspace, held_out_patients: Collection[str] = (), round_count: int = 1) -> Path:
    """Train the source model. In each round, label the other four-chamber images, and continue on both sets."""
    model = train_source_model(workspace, held_out_patients)
    chambers = _write_chambers(workspace, held_out_patients)
    for number in range(1, round_count + 1):
        list_files = partial(_label_images, workspace.data_directory, model, held_out_patients)
        pseudo_labels = workspace.write_labels(f"pseudo-labels-{number}", CLASS_NAMES, list_files)
        # Listed twice, the labeled images are about 40% of the samples.
        data = (chambers, chambers, pseudo_labels)
        model = workspace.train_model(
            f"round-{number}", *data, start=model, steps=2400, learning_rate=6e-4, seed=number
        )
    return model


def train_model(workspace: Workspace) -> Model:
    """Train the bundled model, and record its accuracy on patients and scanners without labels in its training."""
    model = open_model(run_self_training(workspace, round_count=2))
    dataset = load_detection_dataset(workspace.data_directory / _OTHER_SCANNERS_SPLIT, CLASS_NAMES)
    accuracy = evaluate_detector(load_detector(model, select_device()), model.manifest, dataset)
    accuracy = accuracy.model_copy(update={"dataset_name": "heart and thorax, on Voluson S10 and Aloka scanners"})
    return replace(model, manifest=model.manifest.model_copy(update={"accuracy": (accuracy,)}))


def _list_excluded_patients(data_directory: Path, held_out_patients: Collection[str]) -> set[str]:
    return list_patients(*(data_directory / split for split in _REPORTED_SPLITS)).union(held_out_patients)


def _write_chambers(workspace: Workspace, held_out_patients: Collection[str]) -> Path:
    data_directory = workspace.data_directory
    excluded_patients = _list_excluded_patients(data_directory, held_out_patients)

    def list_files() -> list[LabeledFile]:
        negatives = list_plane_images(data_directory / "planes/train", _NEGATIVE_PLANES, "Voluson E6")
        hearts = exclude_patients(read_chambers(data_directory), excluded_patients)
        return hearts + sample_evenly(exclude_patients(negatives, excluded_patients), 8)

    return workspace.write_labels("chambers", CLASS_NAMES, list_files)


def _label_images(data_directory: Path, teacher: Path, held_out_patients: Collection[str]) -> list[LabeledFile]:
    """Complete the images that have only heart and thorax, label those that have nothing, and add negatives."""
    excluded_patients = _list_excluded_patients(data_directory, held_out_patients)
    outlined = read_split(data_directory / "heart/voluson-outlines")
    labeled_names = {file.path.name for file in (*outlined, *read_split(data_directory / "heart/voluson-chambers"))}
    plane_images = list_plane_images(data_directory / "planes/train", [_PLANE])
    unlabeled = [file for file in plane_images if file.path.name not in labeled_names]
    labeler = PseudoLabeler(open_model(teacher), _MIN_PSEUDO_LABEL_SCORE)
    hearts = labeler.label_files(exclude_patients(outlined + unlabeled, excluded_patients))
    negatives = list_plane_images(data_directory / "planes/train", _NEGATIVE_PLANES)
    return hearts + sample_evenly(exclude_patients(negatives, excluded_patients), 50)
