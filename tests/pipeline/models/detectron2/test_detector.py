"""Comparisons with the real detectron2. `.ci/run` runs this directory again in an environment that has it."""

import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision

if not os.environ.get("SONOFLEET_DETECTRON2"):
    pytest.importorskip("detectron2", reason="needs detectron2, from conda-forge")

import detectron2
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import get_cfg
from detectron2.engine import DefaultPredictor
from detectron2.modeling import build_model

from pipeline.core.detections import Detections, compute_match_mask
from pipeline.core.errors import ConfigError
from pipeline.data.decoders.dispatch import read_image
from pipeline.data.synthetic.anatomy import CLASS_NAMES
from pipeline.inference.predictor import Predictor
from pipeline.inference.views import build_views
from pipeline.models.detectron2.checkpoint import read_checkpoint
from pipeline.models.detectron2.conversion import import_detectron2
from pipeline.models.detectron2.optimization import convert_to_single_channel, fold_norm_layers
from pipeline.models.loading import load_detector
from pipeline.models.manifest import Preprocessing, Structure
from pipeline.models.provenance import AdaptationConfig, Schedule
from pipeline.models.registry import open_model
from pipeline.training.adaptation.aats import create_aats_trainer
from pipeline.training.dataset import load_detection_dataset
from pipeline.training.recipes import RECIPES
from pipeline.training.supervised_task import SupervisedTask
from tests.support.commands import run_sonofleet
from tests.support.detections import has_same_weights, make_detections
from tests.support.results import read_rows

CPU = torch.device("cpu")
STRUCTURES = [Structure(name=name, max_per_image=1) for name in CLASS_NAMES]
SMALL_CONFIG_TEMPLATE = """
_BASE_: {zoo_directory}/COCO-Detection/faster_rcnn_R_50_{variant}_1x.yaml
INPUT: {{MIN_SIZE_TEST: 150, MIN_SIZE_TRAIN: "(150,)"}}
TEST: {{DETECTIONS_PER_IMAGE: 12}}
MODEL:
  DEVICE: cpu
  PIXEL_STD: [57.4, 57.1, 58.4]
  RESNETS: {{WIDTH_PER_GROUP: 8, RES2_OUT_CHANNELS: 32, STEM_OUT_CHANNELS: 16}}
  FPN: {{OUT_CHANNELS: 16}}
  RPN: {{POST_NMS_TOPK_TEST: 30, POST_NMS_TOPK_TRAIN: 30}}
  ROI_HEADS: {{NUM_CLASSES: 9}}
  ROI_BOX_HEAD: {{FC_DIM: 32}}
"""


def write_small_model(directory, variant="FPN"):
    """Build a narrow model with detectron2, write `config.yaml` and `model.pth`, and return the config."""
    zoo_directory = Path(detectron2.__file__).parent / "model_zoo/configs"
    (directory / "config.yaml").write_text(SMALL_CONFIG_TEMPLATE.format(zoo_directory=zoo_directory, variant=variant))
    config = get_cfg()
    config.merge_from_file(directory / "config.yaml")
    config.MODEL.WEIGHTS = str(directory / "model.pth")
    torch.manual_seed(0)
    network = build_model(config)
    network.roi_heads.box_predictor.cls_score.weight.data *= 10
    DetectionCheckpointer(network, directory).save("model", iteration=3)
    return config


def import_model(directory, checkpoint_name="model.pth", structures=STRUCTURES):
    return import_detectron2(directory / "config.yaml", directory / checkpoint_name, lambda _: structures)


def run_default_predictor(config, image):
    instances = DefaultPredictor(config)(np.dstack([image] * 3))["instances"]
    assert len(instances) == 12
    return instances.pred_boxes.tensor.numpy(), instances.scores.numpy(), instances.pred_classes.numpy()


def detect_base_view(predictor, image):
    views = build_views("single", image.shape, predictor.manifest.preprocessing)
    return predictor.detect_views(image, views)[0]


@pytest.mark.parametrize("variant", ["FPN", "C4"])
def test_imported_model_matches_default_predictor(variant, synthetic_dataset, tmp_path):
    config = write_small_model(tmp_path, variant)
    predictor = Predictor.from_model(import_model(tmp_path), "float32")
    for path in sorted((synthetic_dataset / "images").iterdir())[:3]:
        image = read_image(path)
        actual = detect_base_view(predictor, image)
        xyxy, scores, labels = run_default_predictor(config, image)
        np.testing.assert_allclose(actual.xyxy, xyxy, atol=0.01)
        np.testing.assert_allclose(actual.scores, scores, atol=0.01)
        np.testing.assert_array_equal(actual.labels, labels)


@pytest.mark.parametrize("variant", ["FPN", "C4"])
@pytest.mark.parametrize(("dtype", "max_relative_error"), [(torch.bfloat16, 0.05), (torch.int8, 0.1)])
def test_reduced_precision_preserves_features_and_boxes(
    variant, dtype, max_relative_error, synthetic_dataset, tmp_path
):
    write_small_model(tmp_path, variant)
    model = import_model(tmp_path)
    image = read_image(synthetic_dataset / "images" / "scan-0000.png")
    reference = load_detector(model, CPU)
    optimized = load_detector(model, CPU)
    optimized.optimize_for_inference(dtype)
    assert not any("forward" in vars(module) for module in optimized.network.modules())

    view = torch.tensor(image[::3, ::3]).float()
    expected_maps = reference.encode([view]).feature_maps
    for name, actual in optimized.encode([view]).feature_maps.items():
        assert 0 < (actual - expected_maps[name]).norm() < max_relative_error * expected_maps[name].norm()
    reference_boxes = detect_base_view(Predictor(reference, model.manifest), image)
    optimized_boxes = detect_base_view(Predictor(optimized, model.manifest), image)
    assert compute_match_mask(reference_boxes, optimized_boxes).mean() > 0.6


@pytest.mark.parametrize(("dtype", "expected_count"), [(torch.float32, 900), (torch.int8, 200)])
def test_only_reduced_precision_limits_proposal_count(dtype, expected_count, tmp_path):
    write_small_model(tmp_path)
    detector = load_detector(import_model(tmp_path), CPU)
    detector.network.proposal_generator.pre_nms_topk[False] = 1000
    detector.network.proposal_generator.post_nms_topk[False] = 900
    detector.optimize_for_inference(dtype)
    proposal_counts = []

    def record_proposal_count(module, inputs, outputs):
        proposals, _ = outputs
        proposal_counts.append(len(proposals[0]))

    detector.network.proposal_generator.register_forward_hook(record_proposal_count)
    detector.detect(detector.encode([255 * torch.rand(256, 320)]))
    assert proposal_counts == [expected_count]


def test_single_channel_stem_equals_three_channel_stem_except_at_border(tmp_path):
    write_small_model(tmp_path)
    detector = load_detector(import_model(tmp_path), CPU)
    view = 255 * torch.rand(64, 64)
    bottom_up = detector.network.backbone.bottom_up
    fold_norm_layers(detector.network)
    expected = bottom_up.stem.conv1(detector.encode([view]).batch)

    convert_to_single_channel(detector.network, bottom_up)
    batch = detector.encode([view]).batch
    assert batch.shape[1] == 1
    actual = bottom_up.stem.conv1(batch)
    torch.testing.assert_close(actual[..., 2:-2, 2:-2], expected[..., 2:-2, 2:-2], atol=1e-3, rtol=1e-4)


def test_teacher_student_and_model_zoo_checkpoints_import_to_same_model(tmp_path):
    config = write_small_model(tmp_path)
    expected_id = import_model(tmp_path).id
    weights = read_checkpoint(tmp_path / "model.pth")
    zoo_checkpoint = {"model": {key: tensor.numpy() for key, tensor in weights.items()}}
    (tmp_path / "zoo.pkl").write_bytes(pickle.dumps(zoo_checkpoint))
    assert import_model(tmp_path, "zoo.pkl").id == expected_id

    ensemble_weights = {f"modelStudent.{key}": tensor + 1 for key, tensor in weights.items()}
    ensemble_weights |= {f"modelTeacher.{key}": tensor for key, tensor in weights.items()}
    ensemble_weights["modelTeacher.D_img.conv1.weight"] = torch.ones(1)
    torch.save({"model": ensemble_weights, "best_metric": np.float64(0.5)}, tmp_path / "ensemble.pth")
    config.MODEL.META_ARCHITECTURE = "DAobjTwoStagePseudoLabGeneralizedRCNN"
    config.MODEL.PROPOSAL_GENERATOR.NAME = "PseudoLabRPN"
    config.MODEL.ROI_HEADS.NAME = "StandardROIHeadsPseudoLab"
    (tmp_path / "config.yaml").write_text(config.dump() + "SEMISUPNET: {EMA_KEEP_RATE: 0.9996}\n")
    assert import_model(tmp_path, "ensemble.pth").id == expected_id


def test_mismatched_checkpoint_or_class_list_is_rejected(tmp_path):
    write_small_model(tmp_path, "C4")
    (tmp_path / "model.pth").rename(tmp_path / "c4.pth")
    write_small_model(tmp_path)
    with pytest.raises(ConfigError, match="does not match the config"):
        import_model(tmp_path, "c4.pth")
    with pytest.raises(ConfigError, match="9 classes, but 2 names"):
        import_model(tmp_path, structures=STRUCTURES[:2])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe_name", "classifier_name", "classifier_options"),
    [("resnet50-fpn", "resnet50", {"zero_init_residual": True}), ("vgg16", "vgg16_bn", {})],
)
def test_paper_recipes_load_imagenet_weights_and_train(
    recipe_name, classifier_name, classifier_options, synthetic_dataset
):
    recipe = RECIPES[recipe_name]
    schedule = recipe.schedule.model_copy(update={"step_count": 1, "batch_size": 1, "learning_rate": 1e-4})
    preprocessing = Preprocessing(short_side_px=96, max_long_side_px=200)
    recipe = recipe.model_copy(update={"schedule": schedule, "preprocessing": preprocessing})
    classifier = torchvision.models.get_model(classifier_name, **classifier_options).eval()
    task = SupervisedTask(recipe, load_detection_dataset(synthetic_dataset), classifier.state_dict())
    initial_state = task.prepare_initial_state(CPU)

    backbone = load_detector(initial_state.model, CPU).network.backbone
    batch = torch.rand(1, 3, 64, 64)
    if recipe_name == "vgg16":
        torch.testing.assert_close(backbone(batch)["vgg4"], classifier.features(batch))
    else:
        classifier_stages = torch.nn.Sequential(*list(classifier.children())[:-2])
        torch.testing.assert_close(backbone.bottom_up(batch)["res5"], classifier_stages(batch))

    trainer = task.create_trainer(initial_state, CPU)
    (step_metrics,) = trainer.run_steps()
    assert min(step_metrics["class"], step_metrics["objectness"]) > 0
    assert not has_same_weights(trainer.teacher.network.backbone, backbone)


def test_usr_and_gma_gradients_reach_backbone(synthetic_dataset, tmp_path):
    write_small_model(tmp_path)
    model = import_model(tmp_path)
    config = AdaptationConfig(schedule=Schedule(step_count=2, batch_size=2, learning_rate=1e-4), score_threshold=0.05)
    student = load_detector(model, CPU)
    trainer = create_aats_trainer(student, sorted((synthetic_dataset / "images").iterdir()), model.manifest, config)
    assert next(trainer.run_steps())["pseudo_labels"] > 0
    loss_terms = trainer.objective.compute_losses(trainer).terms
    weight = student.network.backbone.bottom_up.res3[0].conv1.weight
    for name in ("class", "usr", "gma_nodes", "gma_alignment"):
        assert torch.autograd.grad(loss_terms[name], weight, retain_graph=True)[0].any(), name


@torch.no_grad()
def test_crowd_region_has_no_background_loss_and_keeps_its_objects(tmp_path):
    write_small_model(tmp_path)
    detector = load_detector(import_model(tmp_path), CPU)
    detector.network.train()
    features = detector.encode([torch.zeros(96, 96)])
    crowd = make_detections((-999, -999, 999, 999, 1, 0))
    background_losses = detector.compute_losses(features, [Detections.empty()])
    crowd_losses = detector.compute_losses(features, [Detections.empty()], [crowd])
    object_losses = detector.compute_losses(features, [make_detections((20, 20, 60, 60, 1, 0))], [crowd])
    for name in ("objectness", "class"):
        assert crowd_losses[name] == 0 < background_losses[name]
    assert all(loss > 0 for loss in object_losses.values())


def test_zero_score_target_gives_zero_regression_loss(tmp_path):
    write_small_model(tmp_path)
    detector = load_detector(import_model(tmp_path), CPU)
    detector.network.train()
    features = detector.encode([torch.zeros(96, 96)])
    visible_losses = detector.compute_losses(features, [make_detections((20, 20, 60, 60, 1, 0))])
    occluded_losses = detector.compute_losses(features, [make_detections((20, 20, 60, 60, 0, 0))])
    assert occluded_losses["proposal_box"] == 0 < visible_losses["proposal_box"]


@pytest.mark.ray
@pytest.mark.slow
def test_import_and_screen_from_command_line(synthetic_dataset, tmp_path):
    config = write_small_model(tmp_path)
    image_path = synthetic_dataset / "images" / "scan-0000.png"
    import_arguments = ("config.yaml", "model.pth", "--labels", synthetic_dataset, "--out", "model")
    run_sonofleet("models", "import", *import_arguments, cwd=tmp_path)
    assert open_model(tmp_path / "model").manifest.max_per_class == (1,) * 8 + (2,)

    run_sonofleet("screen", image_path, "--model", "model", "--views", "single", "--out", "out", cwd=tmp_path)
    expected_xyxy, _, expected_labels = run_default_predictor(config, read_image(image_path))
    rows = read_rows(tmp_path / "out", "detections")
    assert [row["structure"] for row in rows] == [CLASS_NAMES[label] for label in expected_labels]
    actual_xyxy = [[row["x0"], row["y0"], row["x1"], row["y1"]] for row in rows]
    np.testing.assert_allclose(actual_xyxy, expected_xyxy, atol=0.01)
