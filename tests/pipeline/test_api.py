import pickle
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator

from pipeline.api import PUBLISHED, fuse_boxes, load, with_t3a
from pipeline.core.errors import ConfigError
from pipeline.data.synthetic.anatomy import CLASS_NAMES
from pipeline.data.synthetic.datasets import SOURCE_SCANNER, generate_plane_image, generate_sample
from tests.support.environment import REPOSITORY_ROOT


@pytest.fixture(scope="module")
def phantom_image():
    return generate_sample(SOURCE_SCANNER, 7, 0)[0]


@pytest.mark.parametrize("unit", [1, 1 / 1000])
@pytest.mark.parametrize("labels", [["LV", "spine"], torch.tensor([7, -3])])
def test_fuse_boxes_accepts_any_unit_and_preserves_labels(unit, labels):
    first_xyxy = np.array([[0, 0, 20, 20], [50, 50, 60, 60]]) * unit
    second_xyxy = np.array([[2, 0, 22, 20], [50, 50, 60, 60]]) * unit
    scores = torch.tensor([0.8, 0.3], requires_grad=True)

    fused = fuse_boxes([(first_xyxy, scores, labels), (second_xyxy, scores, labels), ([], [], [])], PUBLISHED)

    np.testing.assert_allclose(fused.xyxy / unit, [[1, 0, 21, 20], [50, 50, 60, 60]], atol=0.01)
    np.testing.assert_allclose(fused.scores, np.array([0.8 * np.exp(-1 / 32), 0.3]) * 2 / 3, atol=0.001)
    assert fused.labels.tolist() == np.asarray(labels).tolist()


@pytest.mark.parametrize("per_view", [[], [([], [], [])] * 2])
def test_fuse_boxes_accepts_empty_input(per_view):
    assert fuse_boxes(per_view).xyxy.shape == (0, 4)


@pytest.mark.parametrize(
    ("output", "message"),
    [(([[0, 0, 5, 5]], [90], [0]), "from 0 to 1"), (([[0, 0, 5]], [1], [0]), "shapes"), (([], []), "for each view")],
)
def test_fuse_boxes_rejects_malformed_input(output, message):
    with pytest.raises(ValueError, match=message):
        fuse_boxes([output])


@pytest.mark.parametrize("channel_shape", [(), (3,)])
def test_with_t3a_runs_16_views_and_returns_image_coordinates(channel_shape):
    y, x = np.mgrid[:120, :200] + 0.5
    image = np.zeros((120, 200, *channel_shape), np.uint8)
    image[((x - 60) / 30) ** 2 + ((y - 50) / 15) ** 2 < 1] = 255
    input_formats = []

    def detect_bright_region(view):
        input_formats.append((view.dtype, view.shape[2:]))
        rows, columns, *_ = np.nonzero(view > 127)
        return [[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]], [0.9], ["blob"]

    fused = with_t3a(detect_bright_region)(image)

    assert input_formats == [(np.uint8, channel_shape)] * 16
    np.testing.assert_allclose(fused.xyxy, [[30, 35, 90, 65]], atol=0.6)
    assert fused.labels.tolist() == ["blob"]
    assert fused.scores.round(1).tolist() == [0.9]
    with pytest.raises(ValueError, match="uint8"):
        with_t3a(detect_bright_region)(image / 255)


def test_loaded_model_accepts_path_or_array(phantom_image, tmp_path):
    Image.fromarray(phantom_image).save(tmp_path / "scan.png")
    detect = load("phantom")
    boxes = detect(tmp_path / "scan.png")
    assert sorted(boxes.labels[boxes.scores > 0.5]) == sorted([*CLASS_NAMES, "R"])
    np.testing.assert_array_equal(boxes.xyxy, detect(np.dstack([phantom_image] * 3)).xyxy)


@pytest.mark.parametrize("module_name", ["pipeline.api", "pipeline.screening.frame", "pipeline.inference.tta"])
def test_module_imports_no_heavy_dependencies(module_name):
    program = f"import sys, {module_name}; print(*sys.modules)"
    process = subprocess.run(
        [sys.executable, "-c", program], cwd=REPOSITORY_ROOT, check=True, capture_output=True, text=True
    )
    assert not {"torch", "ray", "sklearn", "scipy.stats"} & set(process.stdout.split())


@pytest.mark.slow
def test_documented_examples_run_without_ray(phantom_image, tmp_path):
    Image.fromarray(phantom_image).save(tmp_path / "scan.png")
    examples = re.findall(
        r"```python\n(.*?)```", (REPOSITORY_ROOT / "docs" / "python.md").read_text("utf-8"), re.DOTALL
    )
    program = "\n".join([*examples, "import sys; assert 'ray' not in sys.modules"])
    process = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True, capture_output=True, text=True)
    assert len(examples) == 4
    assert "'LV'" in process.stdout


def test_load_returns_no_boxes_for_a_blank_image():
    assert load("phantom")(np.zeros((480, 640), np.uint8)).xyxy.shape == (0, 4)


def test_batch_gives_each_scan_its_own_result(phantom_image, tmp_path):
    Image.fromarray(phantom_image).save(tmp_path / "scan.png")
    half_image = phantom_image.copy()
    half_image[:, :300] = 0
    model = load("phantom", views="single", device="cpu")

    results = model([str(tmp_path / "scan.png"), np.zeros((64, 64), np.uint8), Image.fromarray(half_image)])

    assert [result.verdict for result in results] == ["standard", None, "non-standard"]
    assert [bool(result.reasons) for result in results] == [False, False, True]
    xyxy, _, _ = model(phantom_image)
    np.testing.assert_array_equal(results[0].xyxy, xyxy)
    assert not np.array_equal(model(phantom_image, views="fast").xyxy, xyxy)
    assert pickle.loads(pickle.dumps(results[2])).reasons == results[2].reasons
    assert model([]) == []


def test_plot_draws_the_boxes_that_reach_the_score(phantom_image):
    result = load("phantom", views="single")(phantom_image)

    def count_colored_pixels(figure):
        return np.count_nonzero(np.ptp(np.asarray(figure)[-len(phantom_image) :], axis=2))

    assert result.plot().width == phantom_image.shape[1]
    assert count_colored_pixels(result.plot()) > 1000
    assert count_colored_pixels(result.plot(min_score=1.1)) == 0


def test_default_models_recognize_the_plane():
    result = load()(generate_plane_image("femur", SOURCE_SCANNER, 7, 0))
    assert (result.plane, result.verdict, len(result.xyxy)) == ("femur", None, 0)
    assert result.plane_score > 0.5
    assert result.plot().mode == "RGB"


def test_load_rejects_unknown_views_and_devices():
    with pytest.raises(ConfigError, match="views must be one of"):
        load("phantom", views="all")
    with pytest.raises(ValueError, match=r"device must be one of cpu.*'cuda:99'"):
        load("phantom", device="cuda:99")


def test_with_t3a_runs_a_torchvision_model_at_each_scale_and_leaves_it_unchanged():
    torch.manual_seed(0)
    backbone = torch.nn.Conv2d(3, 4, kernel_size=16, stride=16)
    backbone.out_channels = 4
    anchors = AnchorGenerator(sizes=((32,),), aspect_ratios=((1.0,),))
    model = FasterRCNN(backbone, 2, min_size=128, rpn_anchor_generator=anchors, rpn_post_nms_top_n_test=5)
    short_sides = []
    model.transform.register_forward_hook(lambda _, __, output: short_sides.append(min(output[0].image_sizes[0])))

    gray_boxes, rgb_boxes = with_t3a(model)([np.full((60, 90, *shape), 99, np.uint8) for shape in [(), (3,)]])

    assert (len(short_sides), min(short_sides), max(short_sides)) == (32, 80, 192)
    assert set(gray_boxes.labels) == set(rgb_boxes.labels) == {1}
    assert (gray_boxes.xyxy <= [90, 60, 90, 60]).all()
    assert (model.training, model.transform.min_size, model.transform.max_size) == (True, (128,), 1333)
