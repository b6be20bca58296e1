"""`train` on plane labels, and the commands that take or refuse a plane classifier."""

import pytest

from jobs.common.plane_data import has_only_plane_classes, load_plane_data, parse_data_argument
from pipeline.models.artifact import save_model
from pipeline.models.registry import open_classifier
from tests.support.classifiers import build_random_classifier, write_plane_dataset
from tests.support.commands import run_sonofleet


@pytest.fixture
def data_directory(tmp_path):
    return write_plane_dataset(tmp_path / "data", image_count=6)


@pytest.fixture
def classifier_directory(tmp_path):
    save_model(build_random_classifier(credit="First credit."), tmp_path / "classifier")
    return tmp_path / "classifier"


def test_data_arguments_combine_labels_directories_and_patterns(data_directory):
    texts = [f"{data_directory}", f"Mid_Sagittal={data_directory}", f"cervix={data_directory}/images/[01].png"]
    counts = load_plane_data([parse_data_argument(text) for text in texts]).count_images()
    expected = {"femur": 3, "abdomen": 3, "mid-sagittal": 6, "cervix": 2}
    assert {name: count for name, count in counts.items() if count} == expected


def test_box_labels_take_precedence_over_plane_labels(data_directory):
    assert has_only_plane_classes(data_directory)
    (data_directory / "boxes.json").write_text("{}")
    assert not has_only_plane_classes(data_directory)
    assert has_only_plane_classes(data_directory / "plane_labels.csv")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "expected_status", "message"),
    [
        (["femur=data"], 1, "at least two planes"),
        (["data", "femur=data/*.jpg"], 1, "matches no images"),
        (["data", "--val", "data/images"], 1, "has no plane labels"),
        (["data", "femur=data", "--recipe", "small"], 2, "not on PLANE=IMAGES"),
        (["data", "--recipe", "planes", "--start", "phantom"], 1, "a plane classifier is needed"),
    ],
)
def test_invalid_arguments_are_refused_before_training(data_directory, tmp_path, arguments, expected_status, message):
    result = run_sonofleet("train", *arguments, "--out", "model", expected_status=expected_status, cwd=tmp_path)
    assert message in result.stderr
    assert not (tmp_path / "model").exists()


@pytest.mark.slow
def test_detector_commands_refuse_classifier(data_directory, classifier_directory, tmp_path):
    for command in (("screen",), ("adapt", "--plane", "femur")):
        arguments = (*command, data_directory, "--model", classifier_directory, "--out", tmp_path / "output")
        result = run_sonofleet(*arguments, expected_status=1)
        assert "is a plane classifier, and a detector is needed" in result.stderr


@pytest.mark.ray
@pytest.mark.slow
def test_train_fine_tunes_classifier_on_ray(data_directory, classifier_directory, tmp_path):
    arguments = ("data", "cervix=data/images/0.png", "--val", "data", "--start", "classifier", "--steps", 2)
    result = run_sonofleet("train", *arguments, "--record-command", "--out", "model", cwd=tmp_path)
    assert "Training recipe planes on 7 images" in result.stdout
    assert "step 2: validation accuracy" in result.stdout

    model = open_classifier(tmp_path / "model")
    initial_model = open_classifier(classifier_directory)
    assert model.manifest.parent_id == initial_model.id
    assert model.weights != initial_model.weights
    card = run_sonofleet("models", "show", tmp_path / "model").stdout
    assert "First credit." in card
    assert "sonofleet train data cervix=data/images/0.png --val data --recipe planes --start classifier" in card
