"""Train the network of `pipeline.data.text_segmentation` on random text that is drawn over ultrasound images.

docs/privacy.md has the command that trained the bundled weights.
"""

import argparse
import io
import string
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFilter, ImageFont
from safetensors.numpy import save_file
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval

from pipeline.core.geometry import GrayImage
from pipeline.data import text_segmentation
from pipeline.data.synthetic.datasets import SCANNERS, generate_sample
from pipeline.data.text_segmentation import CELL_SIZE_PX, CONV_LAYERS, INPUT_CHANNEL_COUNT, UPSCALE_FACTOR

_CROP_SIZE_PX = 80
_BATCH_SIZE = 24
_LEARNING_RATE = 8e-3
_WEIGHT_DECAY = 0.05
_WARMUP_FRACTION = 0.1
# The hardest cells of a batch get a loss term of their own, since most cells are plain background.
_HARD_CELL_FRACTION = 0.03
_HARD_CELL_WEIGHT = 0.1
_LOG_INTERVAL_STEPS = 250

_IMAGES_PER_DIRECTORY = 250
_IMAGES_PER_SIMULATED_SCANNER = 12
_SIMULATED_IMAGE_REPEAT_COUNT = 4
_TEXT_LINE_COUNT = 6000
_FONT_SIZE_RANGE_PX = (8, 40)
_MIN_TEXT_CONTRAST = 25
_ALPHABETS = (string.ascii_uppercase, string.ascii_lowercase, string.digits, string.digits + "./-")


def render_text_line(font_paths: Sequence[Path], rng: np.random.Generator) -> tuple[Image.Image, Image.Image]:
    """Return the opacity of a random line of text, and the mask of its rotated bounding box."""
    words = ["".join(rng.choice(list(rng.choice(_ALPHABETS)), rng.integers(3, 9))) for _ in range(rng.integers(1, 4))]
    text = rng.choice([" ", ", ", "^", ": "]).join(word[0].upper() + word[1:] for word in words)
    size_px = round(_sample_log_uniform(*_FONT_SIZE_RANGE_PX, rng))
    font_path = _choose_item(font_paths, rng)
    font = ImageFont.load_default(size_px) if rng.random() < 0.08 else ImageFont.truetype(font_path, size_px)

    left, top, right, bottom = (round(edge) for edge in font.getbbox(text))
    margin_px = 2
    opacity = Image.new("L", (right - left + 2 * margin_px, bottom - top + 2 * margin_px))
    draw = ImageDraw.Draw(opacity)
    # Scanners often draw text without antialiasing.
    draw.fontmode = "1" if rng.random() < 0.2 else "L"
    draw.text((margin_px - left, margin_px - top), text, 255, font)
    box_mask = Image.new("L", opacity.size, 255)
    degrees = rng.choice([0, rng.normal(0, 7), rng.uniform(-45, 45)], p=[0.55, 0.38, 0.07])
    degrees += rng.choice([0, 90, 180, 270], p=[0.76, 0.08, 0.08, 0.08])
    return opacity.rotate(degrees, Image.Resampling.BICUBIC, expand=True), box_mask.rotate(degrees, expand=True)


def crop_background(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Crop a square at a random scale and gain, away from the margins where scanners write their own text."""
    if rng.random() < 0.04:
        return Image.new("L", (_CROP_SIZE_PX, _CROP_SIZE_PX), int(rng.integers(256)))
    left, top, right, bottom = np.array([0.13, 0.16, 0.86, 0.92]) * np.tile(image.size, 2)
    scale = rng.choice([1, _sample_log_uniform(0.5, 5, rng)], p=[0.35, 0.65])
    side_px = int(min(_CROP_SIZE_PX * scale, right - left, bottom - top))
    x0 = int(rng.uniform(left, right - side_px))
    y0 = int(rng.uniform(top, bottom - side_px))
    crop = image.resize((_CROP_SIZE_PX, _CROP_SIZE_PX), Image.Resampling.BICUBIC, (x0, y0, x0 + side_px, y0 + side_px))
    if rng.random() < 0.25:
        crop = crop.transpose(Image.Transpose(int(rng.integers(len(Image.Transpose)))))
    gain = _sample_log_uniform(0.7, 1.6, rng)
    return crop.point((np.arange(256) * gain).clip(0, 255).astype(int).tolist())


def draw_text_line(
    crop: Image.Image, target: Image.Image, line: tuple[Image.Image, Image.Image], rng: np.random.Generator
) -> None:
    """Draw `line` on `crop` at a random position, gray level and opacity, and its bounding box on `target`."""
    opacity, box_mask = line
    center_xy = rng.uniform(0.1, 0.9, 2) * _CROP_SIZE_PX
    offset_xy = rng.uniform(-0.2, 0.2) * np.array(opacity.size) * (np.array(opacity.size) > _CROP_SIZE_PX)
    x, y = (center_xy + offset_xy - np.array(opacity.size) / 2).astype(int).tolist()
    line_mask = Image.new("L", crop.size)
    line_mask.paste(box_mask, (x, y))
    covered_levels = np.asarray(crop)[np.asarray(line_mask) > 0]
    if not covered_levels.size:
        return
    visible_levels = np.flatnonzero(np.abs(np.arange(256) - covered_levels.mean()) >= _MIN_TEXT_CONTRAST)
    extreme_level = visible_levels[rng.choice([0, -1])]
    level = int(extreme_level if rng.random() < 0.25 else rng.choice(visible_levels))
    if rng.random() < 0.1:
        shadow_level = 0 if level > 100 else 255
        for dx, dy in [(1, 1), (-1, -1), (1, -1), (-1, 1)][: rng.choice([1, 4])]:
            crop.paste(shadow_level, (x + dx, y + dy), opacity)
    if rng.random() < 0.3 and abs(level - covered_levels.mean()) > 3 * _MIN_TEXT_CONTRAST:
        opacity = opacity.point((np.arange(256) * rng.uniform(0.35, 0.8)).astype(int).tolist())
    crop.paste(level, (x, y), opacity)
    target.paste(255, mask=line_mask)


def degrade_crop(crop: Image.Image, rng: np.random.Generator) -> GrayImage:
    """Apply a random subset of the blur, contrast loss, noise and compression of a photo or a frame grab."""
    if rng.random() < 0.3:
        crop = crop.filter(ImageFilter.GaussianBlur(rng.uniform(0.3, 1.1)))
    levels = np.asarray(crop, np.float32)
    if rng.random() < 0.2:
        levels = levels * rng.uniform(0.5, 0.9) + rng.uniform(0, 50)
    if rng.random() < 0.25:
        levels = levels + rng.uniform(1, 12) * rng.standard_normal(levels.shape, np.float32)
    image = levels.clip(0, 255).astype(np.uint8)
    if rng.random() < 0.45:
        buffer = io.BytesIO()
        Image.fromarray(image).save(buffer, "JPEG", quality=int(rng.integers(30, 95)))
        image = np.asarray(Image.open(buffer))
    return image


def generate_example(
    backgrounds: Sequence[Image.Image], lines: Sequence[tuple[Image.Image, Image.Image]], rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the input features of one crop, and the fraction of each of its cells that text covers."""
    crop = crop_background(_choose_item(backgrounds, rng), rng)
    target = Image.new("L", crop.size)
    for _ in range(rng.choice([0, 1, 2], p=[0.3, 0.55, 0.15])):
        draw_text_line(crop, target, _choose_item(lines, rng), rng)
    features = text_segmentation.compute_input_features(degrade_crop(crop, rng))
    return features, np.asarray(target.reduce(CELL_SIZE_PX), np.float32) / 255


def load_backgrounds(image_directories: Sequence[Path], rng: np.random.Generator) -> list[Image.Image]:
    """Read a random subset of each directory, and add images of the simulated scanners."""
    backgrounds = []
    for directory in image_directories:
        paths = sorted(directory.iterdir())
        for path_index in rng.permutation(len(paths))[:_IMAGES_PER_DIRECTORY]:
            backgrounds.append(Image.open(paths[path_index]).convert("L"))
    for scanner_name in SCANNERS:
        for index in range(_IMAGES_PER_SIMULATED_SCANNER):
            image, _ = generate_sample(scanner_name, seed=1000, index=index)
            backgrounds += [Image.fromarray(image)] * _SIMULATED_IMAGE_REPEAT_COUNT
    return backgrounds


def build_network() -> nn.Sequential:
    """Return one convolution, batch norm and ReLU block for each of `CONV_LAYERS`, followed by the head."""
    blocks = []
    channel_count = INPUT_CHANNEL_COUNT
    for layer in CONV_LAYERS:
        convolution = nn.Conv2d(channel_count, layer.channel_count, layer.kernel_size, layer.stride, 1, bias=False)
        blocks.append(nn.Sequential(convolution, nn.BatchNorm2d(layer.channel_count), nn.ReLU(inplace=True)))
        channel_count = layer.channel_count
    return nn.Sequential(*blocks, nn.Conv2d(channel_count, UPSCALE_FACTOR**2, 1), nn.PixelShuffle(UPSCALE_FACTOR))


def train_network(
    backgrounds: Sequence[Image.Image], font_paths: Sequence[Path], step_count: int, rng: np.random.Generator
) -> nn.Sequential:
    """Train a new network on examples that are generated for each step."""
    lines = [render_text_line(font_paths, rng) for _ in range(min(_TEXT_LINE_COUNT, step_count * _BATCH_SIZE))]
    network = build_network().to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=_WEIGHT_DECAY, fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, _LEARNING_RATE, step_count, pct_start=_WARMUP_FRACTION)
    losses = []
    for step in range(1, step_count + 1):
        features, targets = zip(*(generate_example(backgrounds, lines, rng) for _ in range(_BATCH_SIZE)), strict=True)
        logits = network(torch.from_numpy(np.stack(features)).permute(0, 3, 1, 2))[:, 0]
        cell_losses = nn.functional.binary_cross_entropy_with_logits(
            logits, torch.from_numpy(np.stack(targets)), reduction="none"
        ).flatten()
        hard_losses = cell_losses.topk(int(_HARD_CELL_FRACTION * len(cell_losses))).values
        optimizer.zero_grad()
        (cell_losses.mean() + _HARD_CELL_WEIGHT * hard_losses.mean()).backward()
        optimizer.step()
        scheduler.step()
        losses.append(cell_losses.mean().item())
        if step % _LOG_INTERVAL_STEPS == 0:
            print(f"step {step}: loss {np.mean(losses[-_LOG_INTERVAL_STEPS:]):.4f}", flush=True)
    return network.eval()


def save_weights(network: nn.Sequential, path: Path) -> None:
    """Fold the batch norms into the convolutions, and write float16 kernels as (height, width, input, output)."""
    modules: list[Any] = list(network)
    *blocks, head, _ = modules
    tensors = {"head.weight": head.weight[:, :, 0, 0].T, "head.bias": head.bias}
    for index, (convolution, batch_norm, _) in enumerate(blocks):
        fused = fuse_conv_bn_eval(convolution, batch_norm)
        tensors[f"{index}.weight"] = fused.weight.permute(2, 3, 1, 0)
        tensors[f"{index}.bias"] = fused.bias
    save_file({name: tensor.detach().half().contiguous().numpy() for name, tensor in tensors.items()}, path)


def _choose_item[T](items: Sequence[T], rng: np.random.Generator) -> T:
    return items[int(rng.integers(len(items)))]


def _sample_log_uniform(low: float, high: float, rng: np.random.Generator) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def main() -> None:
    """Train and save the weights."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, nargs="+", required=True, help="directories of ultrasound images")
    parser.add_argument("--fonts", type=Path, nargs="+", required=True, help="TrueType or OpenType files")
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--out", type=Path, default=text_segmentation.WEIGHTS_PATH)
    options = parser.parse_args()
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    network = train_network(load_backgrounds(options.images, rng), options.fonts, options.steps, rng)
    save_weights(network, options.out)


if __name__ == "__main__":
    main()
