"""How `train` applies its flags to a recipe, and the curves that it saves."""

import argparse
import io

import pytest
from PIL import Image

from jobs import train
from pipeline.training.classification.recipes import CLASSIFIER_RECIPES
from pipeline.training.curves import draw_training_curves
from pipeline.training.progress import serialize_history
from pipeline.training.recipes import RECIPES


def parse_flags(flags):
    parser = argparse.ArgumentParser(exit_on_error=False)
    train.add_arguments(parser)
    return parser.parse_args(["data", "--out", "out", *flags.split()])


def test_flags_override_a_detector_recipe():
    options = parse_flags("--batch-size 8 --learning-rate 2e-3 --image-size 192 --workers 6")
    recipe = train._resolve_recipe(RECIPES["small"], options, None)
    assert (recipe.schedule.batch_size, recipe.schedule.learning_rate) == (8, 0.002)
    assert (recipe.preprocessing.short_side_px, recipe.preprocessing.max_long_side_px) == (192, 512)
    assert recipe.canvas_hw == (160, 192)


def test_recipes_are_unchanged_without_flags():
    assert train._resolve_recipe(RECIPES["small"], parse_flags(""), None) == RECIPES["small"]
    assert train._resolve_classifier_recipe(parse_flags(""), None) == CLASSIFIER_RECIPES["planes"]


def test_image_size_of_a_classifier_applies_to_its_teacher_too():
    recipe = train._resolve_classifier_recipe(parse_flags("--recipe planes-distilled --image-size 100"), None)
    assert recipe.architecture.input_hw == recipe.teacher.architecture.input_hw == (96, 128)
    with pytest.raises(argparse.ArgumentTypeError, match="at most 320, got 640"):
        train._resolve_classifier_recipe(parse_flags("--image-size 640"), None)


@pytest.mark.parametrize("value", ["0", "nan", "inf", "fast"])
def test_learning_rate_must_be_a_positive_number(value):
    with pytest.raises(argparse.ArgumentError, match="above 0"):
        parse_flags(f"--learning-rate {value}")


def test_curves_have_a_panel_for_each_metric():
    def get_figure_size(history):
        return Image.open(io.BytesIO(draw_training_curves(serialize_history(history)))).size

    history = [{"step": step, "loss": 1 / step} for step in range(1, 101)]
    panel_width, panel_height = get_figure_size(history)
    history[-1] |= {"val_ap50": 90, "val_ap": 50, "not_finite": 1}
    assert get_figure_size(history) == (3 * panel_width, 2 * panel_height)
