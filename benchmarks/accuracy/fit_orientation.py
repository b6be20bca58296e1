"""Fit the two networks of the orientation estimator to upright images, and overwrite the bundled weights.

python -m benchmarks.accuracy.fit_orientation DATA [--networks upright unmirrored]
"""

from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from numpy.random import Generator
from PIL import Image
from torch import nn

from benchmarks.common.command_line import add_subset_argument, create_parser
from pipeline.core.geometry import GrayImage
from pipeline.core.orientation import Orientation
from pipeline.data.orientation.features import (
    CHANNEL_COUNT,
    GRID_SIZE,
    FeatureMaps,
    compute_feature_maps,
    reorient_feature_maps,
)
from pipeline.data.orientation.network import KERNEL_SIZE, STRIDES, WEIGHTS_DIRECTORY, OrientationNetwork
from pipeline.data.synthetic.datasets import SCANNERS, generate_sample

# The number of augmented copies of each image, which balances the datasets.
_COPY_COUNTS = {"first-trimester/ge-train": 10, "head/voluson-train": 8, "planes/train": 2}
# These share patients with `planes/train`, and the estimator is reported on them.
_HELD_OUT_SPLITS = ("head/voluson-val", "head/voluson-test", "head/aloka")
_PHANTOM_IMAGES_PER_SCANNER = 60
_PHANTOM_COPY_COUNT = 4
_SEED = 1501

_LAYER_WIDTHS = (24, 32, 32, 48)
_STEP_COUNT = 4000
_BATCH_SIZE = 64
_LEARNING_RATE = 6e-3
_WEIGHT_DECAY = 0.05
_MAX_BORDER_CELLS = 5
# In the order of `Orientation`. A quarter turn is easy to recognize, so it is sampled less often.
_ORIENTATION_PROBABILITIES = (0.25, 0.25, 0.2, 0.2, 0.025, 0.025, 0.025, 0.025)

type _Batch = tuple[FeatureMaps, np.ndarray]
type _BatchSampler = Callable[[FeatureMaps, Generator], _Batch]


def iter_training_images(data_directory: Path) -> Iterator[tuple[GrayImage, int]]:
    """Yield each real training image and its number of copies."""
    held_out_patients = {
        _get_patient(path) for split in _HELD_OUT_SPLITS for path in (data_directory / split / "images").iterdir()
    }
    for split, copy_count in _COPY_COUNTS.items():
        for path in sorted((data_directory / split / "images").iterdir()):
            if _get_patient(path) not in held_out_patients:
                with Image.open(path) as image:
                    yield np.asarray(image.convert("L")), copy_count


def iter_phantom_images() -> Iterator[tuple[GrayImage, int]]:
    """Yield synthetic images and their number of copies, so that the demo's scans are recognized too."""
    for scanner_name in SCANNERS:
        for index in range(_PHANTOM_IMAGES_PER_SCANNER):
            yield generate_sample(scanner_name, _SEED, index)[0], _PHANTOM_COPY_COUNT


def augment_image(image: GrayImage, max_crop_fraction: float, rng: Generator) -> GrayImage:
    """Randomly crop each side by up to `max_crop_fraction`, pad with black, and change the gain and the noise."""
    size_hw = np.array(image.shape)
    (top, left), (bottom, right) = (rng.uniform(0, max_crop_fraction, (2, 2)) * rng.random() * size_hw).astype(int)
    crop = image[top : size_hw[0] - bottom, left : size_hw[1] - right]
    if rng.random() < 0.3:
        crop = np.pad(crop, (rng.uniform(0, 0.2, (2, 2)) * size_hw[:, None]).astype(int))
    gamma = np.exp(rng.uniform(-0.4, 0.4))
    levels = 255 * rng.uniform(0.7, 1.2) * np.linspace(0, 1, 256, dtype=np.float32) ** gamma
    if rng.random() < 0.3:
        levels += rng.uniform(0, 25)
    if rng.random() < 0.1:
        noise = rng.uniform(1, 8) * rng.standard_normal(crop.shape, np.float32)
        return np.asarray((levels[crop] + noise).clip(0, 255), np.uint8)
    return np.asarray(levels.clip(0, 255).astype(np.uint8).take(crop))


def build_training_set(images: Iterator[tuple[GrayImage, int]], max_crop_fraction: float) -> FeatureMaps:
    """Return the feature maps of all augmented copies."""
    rng = np.random.default_rng(_SEED)
    return np.stack(
        [
            compute_feature_maps(augment_image(image, max_crop_fraction, rng))
            for image, copy_count in images
            for _ in range(copy_count)
        ]
    )


def sample_upright_batch(training_set: FeatureMaps, rng: Generator) -> _Batch:
    """Sample all orientations. The label is whether the probe is at the top."""
    indices = rng.choice(len(Orientation), _BATCH_SIZE, p=_ORIENTATION_PROBABILITIES)
    orientations = [list(Orientation)[index] for index in indices]
    batch = _sample_feature_maps(training_set, orientations, rng)
    # A scanner that inverts its display keeps its text upright, so the borders must not give the label away.
    for feature_maps, other_maps in zip(batch[::2], batch[1::2], strict=True):
        top, left, bottom, right = rng.integers(0, _MAX_BORDER_CELLS + 1, 4)
        is_border = np.ones((GRID_SIZE, GRID_SIZE), bool)
        is_border[top : GRID_SIZE - bottom, left : GRID_SIZE - right] = False
        np.copyto(feature_maps, other_maps, where=is_border)
    return batch, np.array([not (orientation.flips_y or orientation.is_transposed) for orientation in orientations])


def sample_unmirrored_batch(training_set: FeatureMaps, rng: Generator) -> _Batch:
    """Sample upright screens and their mirror images, which differ in the side of the text and the gray bar."""
    labels = rng.random(_BATCH_SIZE) < 0.5
    orientations = [Orientation.UPRIGHT if label else Orientation.MIRRORED for label in labels]
    return _sample_feature_maps(training_set, orientations, rng), labels


def fit_network(training_set: FeatureMaps, sample_batch: _BatchSampler, step_count: int) -> OrientationNetwork:
    """Train with batch norm, and fold it into the convolutions."""
    torch.manual_seed(_SEED)
    rng = np.random.default_rng(_SEED)
    input_widths = (CHANNEL_COUNT, *_LAYER_WIDTHS[:-1])
    conv_norm_pairs = [
        (nn.Conv2d(input_width, width, KERNEL_SIZE, stride, padding=1), nn.BatchNorm2d(width))
        for input_width, width, stride in zip(input_widths, _LAYER_WIDTHS, STRIDES, strict=True)
    ]
    blocks = [nn.Sequential(conv, norm, nn.ReLU()) for conv, norm in conv_norm_pairs]
    output_layer = nn.Linear(_LAYER_WIDTHS[-1], 1)
    network = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), output_layer, nn.Flatten(0))
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=_WEIGHT_DECAY, fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, _LEARNING_RATE, total_steps=step_count)
    for _ in range(step_count):
        batch, labels = sample_batch(training_set, rng)
        logits = network(torch.from_numpy(batch).contiguous(memory_format=torch.channels_last))
        loss = nn.functional.binary_cross_entropy_with_logits(logits, torch.from_numpy(labels).float())
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        scheduler.step()

    network.eval()
    layers = [*(nn.utils.fuse_conv_bn_eval(conv, norm) for conv, norm in conv_norm_pairs), output_layer]
    return OrientationNetwork(tuple(value.detach().numpy() for layer in layers for value in layer.parameters()))


def _sample_feature_maps(training_set: FeatureMaps, orientations: list[Orientation], rng: Generator) -> FeatureMaps:
    samples = training_set[rng.integers(len(training_set), size=len(orientations))]
    # Reorienting applies the inverse transform, which is upright exactly when the transform is.
    return np.stack([reorient_feature_maps(*pair) for pair in zip(samples, orientations, strict=True)])


def _get_patient(path: Path) -> str:
    return path.name.partition("_")[0]


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("data", type=Path)
    add_subset_argument(parser, "--networks", ("upright", "unmirrored"))
    options = parser.parse_args()

    if "upright" in options.networks:
        images = chain(iter_training_images(options.data), iter_phantom_images())
        network = fit_network(build_training_set(images, max_crop_fraction=0.25), sample_upright_batch, _STEP_COUNT)
        network.save_weights(WEIGHTS_DIRECTORY / "upright.npz")
    if "unmirrored" in options.networks:
        training_set = build_training_set(iter_training_images(options.data), max_crop_fraction=0.03)
        network = fit_network(training_set, sample_unmirrored_batch, _STEP_COUNT // 4)
        network.save_weights(WEIGHTS_DIRECTORY / "unmirrored.npz")


if __name__ == "__main__":
    main()
