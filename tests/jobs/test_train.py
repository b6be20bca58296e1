"""`train` and `models fit-quality` as users run them."""

import json
import subprocess
import time
from contextlib import suppress

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

from pipeline.data.synthetic.datasets import SOURCE_SCANNER, write_dataset
from pipeline.models.registry import open_model
from tests.support.commands import build_command, run_sonofleet
from tests.support.screening import screen_content


@pytest.fixture(scope="module")
def plane_dataset(synthetic_dataset, tmp_path_factory):
    """24 images with a `planes.csv`. The odd-numbered ones are non-standard: half of their anatomy is masked."""
    directory = tmp_path_factory.mktemp("planes")
    csv_lines = ["file_name,standard"]
    for index, path in enumerate(sorted((synthetic_dataset / "images").iterdir()) * 3):
        is_standard = index % 2 == 0
        image = np.array(Image.open(path))
        if not is_standard:
            image[:, :300] = 0
        Image.fromarray(image).save(directory / f"{index}.png")
        csv_lines.append(f"{index}.png,{int(is_standard)}")
    (directory / "planes.csv").write_text("\n".join(csv_lines))
    return directory


def kill_after_first_checkpoint(arguments, output_directory):
    """Run a command until it writes a checkpoint, kill its process tree, and return the checkpoint's step."""
    checkpoint_pattern = ".unfinished/*/checkpoint.pt"
    driver = psutil.Popen(build_command(*arguments), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while not list(output_directory.glob(checkpoint_pattern)):
        assert driver.poll() is None
        time.sleep(0.2)
    for process in [driver, *driver.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    driver.wait()
    return len(torch.load(next(output_directory.glob(checkpoint_pattern)))["history"])


@pytest.mark.slow
def test_fitted_quality_score_separates_standard_from_masked_planes(plane_dataset, tmp_path):
    model_directory = tmp_path / "model"
    run_sonofleet("models", "fit-quality", "phantom", plane_dataset / "planes.csv", "--out", model_directory)

    def compute_quality(file_name):
        content = (plane_dataset / file_name).read_bytes()
        return screen_content(content, tmp_path, model_name=model_directory).assessment.quality

    assert compute_quality("0.png") > 0.5 > compute_quality("1.png")


@pytest.mark.ray
@pytest.mark.slow
def test_training_learns_and_resumes_after_kill(synthetic_dataset, plane_dataset, tmp_path, tmp_path_factory):
    recipe_flags = ("--recipe", "quick", "--backbone", "none", "--steps", 60)
    validation_directory = tmp_path_factory.mktemp("validation")
    write_dataset(validation_directory, SOURCE_SCANNER, 8, seed=21)
    label_flags = ("--val", validation_directory, "--planes", plane_dataset, "--credit", "Synthetic")
    arguments = ("train", synthetic_dataset, "--plane", "four-chamber", *recipe_flags, *label_flags, "--out", tmp_path)
    checkpoint_step = kill_after_first_checkpoint(arguments, tmp_path)

    resumed = run_sonofleet(*arguments)
    assert "Resuming from the last checkpoint" in resumed.stdout
    assert f" {checkpoint_step}/60" in resumed.stderr.strip().splitlines()[0]
    model = open_model(tmp_path)
    assert [json.loads(line)["step"] for line in model.history.splitlines()] == list(range(1, 61))
    assert model.manifest.accuracy[0].ap50 > 10
    assert model.manifest.quality.image_count == 24
    assert model.manifest.max_per_class == (1,) * 8 + (2,)
    assert model.manifest.credit == "Synthetic"
    assert model.manifest.plane == "four-chamber"
    file_names = sorted(path.name for path in tmp_path.iterdir())
    assert file_names == ["README.md", "curves.png", "history.jsonl", "manifest.json", "weights.safetensors"]
    assert "already contains files" in run_sonofleet(*arguments, expected_status=1).stderr
