from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image

from pipeline.core.errors import ConfigError, ErrorCode, InputError, UnsupportedInputError
from pipeline.core.records import DicomTags, FileResult
from pipeline.data.sources import InputFile
from pipeline.models.registry import open_model
from pipeline.training.adaptation.config import ADAPTATION_RECIPES
from pipeline.training.adaptation.sampling import ImageSample, fill_samples
from pipeline.training.adaptation.split import ImageSplit, select_images, split_sample
from pipeline.training.adaptation.task import AdaptationTask
from pipeline.training.checkpoint_directory import CheckpointDirectory
from pipeline.training.worker import run_worker
from tests.support.environment import REAL_DATA

CPU = torch.device("cpu")


def open_file(file):
    study, separator, _ = file.name.partition("/")
    return FileResult(file.name, "ok", digest=file.name, tags=DicomTags(study=study if separator else None))


@pytest.mark.parametrize(
    ("file_names", "frame_count", "expected_held_out_count"),
    [
        ([f"{study}/{index}" for study in range(7) for index in range(5)], 1, 10),
        (["0", "1", "2"], 11, 11),
        (["0/0", "1/0"], 100, 60),
    ],
)
def test_held_out_images_share_no_study_or_clip_with_training(
    file_names, frame_count, expected_held_out_count, tmp_path
):
    rng = np.random.default_rng(0)

    def sample_panes(file, max_frames):
        images = rng.integers(256, size=(frame_count, 8, 8), dtype=np.uint8)
        images[:, 0, 0] = int(file.name[0])
        return list(images)

    split = select_images(list(map(InputFile, file_names)), open_file, sample_panes, tmp_path)
    training_groups, held_out_groups = (
        {Image.open(path).getpixel((0, 0)) for path in paths} for paths in (split.training_paths, split.held_out_paths)
    )
    assert training_groups.isdisjoint(held_out_groups)
    assert len(split.held_out_paths) == expected_held_out_count


def test_single_clip_cannot_be_split(tmp_path):
    frames = [np.full((8, 8), level, np.uint8) for level in range(30)]
    with pytest.raises(ConfigError, match=r"too few studies or clips \(1\)"):
        select_images([InputFile("0/clip")], open_file, lambda file, _: frames, tmp_path)


def test_files_that_all_share_one_study_uid_are_split_by_file(tmp_path):
    files = [InputFile(f"0/{index}") for index in range(32)]
    split = select_images(files, open_file, lambda file, _: [np.full((8, 8), int(file.name[2:]), np.uint8)], tmp_path)
    assert (len(split.training_paths), len(split.held_out_paths)) == (24, 8)


def test_split_is_disjoint_deduplicated_and_counts_failures(tmp_path):
    def sample_panes(file, max_frames):
        if file.name == "truncated":
            raise InputError("truncated")
        if file.name == "report":
            raise UnsupportedInputError("not an ultrasound image")
        return [np.full((8, 8), int(file.name) % 28, np.uint8)]

    files = [InputFile(name) for name in ("truncated", "report", *map(str, range(40)))]
    files.append(InputFile("empty", error=InputError("empty")))
    files.append(InputFile("notes.txt", error=UnsupportedInputError("not an image")))
    split = select_images(files, open_file, sample_panes, tmp_path)
    assert len(split.training_paths) == 21
    assert len(split.held_out_paths) == 7
    assert {*split.training_paths, *split.held_out_paths} == set(tmp_path.iterdir())
    assert split.failure_counts == {"truncated": 1, "empty": 1}
    assert select_images(files[::-1], open_file, sample_panes, tmp_path) == split


def select_marked_images(file_count, plane_period, directory):
    """Select from files of one image each, of which every `plane_period`-th has the plane."""

    def sample_panes(file, max_frames):
        index = int(file.name)
        return [np.array([[index % plane_period == 0, *divmod(index, 256)]], np.uint8)]

    files = [InputFile(str(index)) for index in range(file_count)]
    sample = ImageSample(directory, "femur")
    fill_samples([sample], files, open_file, sample_panes, lambda pane: "femur" if pane[0, 0] else "other")
    return split_sample(sample)


def test_samples_of_all_planes_are_filled_in_one_pass(tmp_path):
    decoded_names = []
    classified_panes = []

    def sample_panes(file, max_frames):
        decoded_names.append(file.name)
        return [np.array([divmod(int(file.name), 4)], np.uint16).view(np.uint8)]

    def recognize_plane(pane):
        classified_panes.append(pane)
        return ("femur", "abdomen", "abdomen", "other")[pane[0, 2]]

    samples = [ImageSample(tmp_path, plane) for plane in ("femur", "abdomen", "cervix")]
    fill_samples(samples, [InputFile(str(index)) for index in range(800)], open_file, sample_panes, recognize_plane)
    assert [len(sample.list_paths()) for sample in samples] == [200, 300, 0]
    assert len(decoded_names) == len(set(decoded_names)) == len(classified_panes) == 800


def test_other_planes_do_not_count_toward_the_image_limit(tmp_path):
    split = select_marked_images(1000, 10, tmp_path)
    assert (split.image_count, split.other_plane_count) == (100, 900)
    assert [Image.open(path).getpixel((0, 0)) for path in tmp_path.iterdir()] == [1] * 100


def test_search_for_a_rare_plane_stops_and_reports_both_counts(tmp_path):
    with pytest.raises(ConfigError, match=r"found [0-4] of the femur plane, and 10000 of another"):
        select_marked_images(20_000, 5000, tmp_path)


@pytest.mark.slow
def test_worker_stores_error_and_no_model_for_other_anatomy(synthetic_dataset, tmp_path):
    heart_images = ImageSplit(tuple(sorted((synthetic_dataset / "images").iterdir())), (), Counter())
    task = AdaptationTask(open_model("first-trimester"), heart_images, ADAPTATION_RECIPES["paper"])
    directory = CheckpointDirectory(tmp_path)
    run_worker(task, directory, CPU, print)
    assert list(tmp_path.iterdir()) == [directory.error_path]
    error = directory.read_error()
    assert "in only 0 of 8 images; they show another anatomy" in error.public_message
    assert error.code == ErrorCode.INVALID_DATA


@pytest.mark.slow
@pytest.mark.real_data
def test_real_images_of_other_plane_are_rejected():
    head_paths = tuple(sorted((REAL_DATA / "head/voluson-train/images").iterdir())[::6])
    split = ImageSplit(head_paths, (), Counter())
    task = AdaptationTask(open_model("first-trimester"), split, ADAPTATION_RECIPES["default"])
    with pytest.raises(ConfigError, match=r"in only [0-6] of 46 images; they show another anatomy"):
        task.prepare_initial_state(CPU)
