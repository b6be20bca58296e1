"""Apply a view to an image tensor, on the tensor's device."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from pipeline.core.geometry import SizeHW
from pipeline.inference.views import View

_NOISE_SEED = 0


def render_view(image: Tensor, view: View) -> Tensor:
    """Make upright, crop, resize, flip, rotate and add noise as `view` specifies.

    Args:
        image: uint8, of shape (height, width).
        view: The transform.

    Returns:
        float32 gray levels from 0 to 255, of shape `view.size_hw`.
    """
    if view.orientation.flipped_axes:
        image = image.flip(view.orientation.flipped_axes)
    if view.orientation.is_transposed:
        image = image.T.contiguous()
    x0, y0, x1, y1 = view.window_xyxy
    height, width = image.shape
    # Negative padding crops.
    crop = functional.pad(image, (-x0, x1 - width, -y0, y1 - height))
    batch = _resize_image(crop, view.size_hw)[None, None]
    if view.flip:
        batch = batch.flip(-1)
    if view.degrees:
        batch = _rotate_batch(batch, view)
    if view.noise:
        # A fixed seed on the CPU makes the noise independent of the file name, actor and device.
        noise = torch.randn(view.size_hw, generator=torch.Generator().manual_seed(_NOISE_SEED))
        batch = (batch + view.noise * noise.to(batch.device)).clamp(0, 255)
    return batch[0, 0]


def _resize_image(image: Tensor, size_hw: SizeHW) -> Tensor:
    if image.device.type == "cpu":
        # detectron2 resizes with Pillow, and an imported model must receive identical gray levels.
        resized = Image.fromarray(image.numpy()).resize(size_hw[::-1], Image.Resampling.BILINEAR)
        return torch.from_numpy(np.asarray(resized).astype(np.float32))
    return functional.interpolate(image[None, None].float(), size_hw, mode="bilinear", antialias=True)[0, 0]


def _rotate_batch(batch: Tensor, view: View) -> Tensor:
    height, width = view.size_hw
    cos, sin = view.rotation_matrix[:, 0]
    # The sampling grid spans -1 to 1 on both axes, so the aspect ratio enters the matrix.
    inverse_affine = batch.new_tensor([[[cos, sin * height / width, 0], [-sin * width / height, cos, 0]]])
    grid = functional.affine_grid(inverse_affine, list(batch.shape), align_corners=False)
    return functional.grid_sample(batch, grid, align_corners=False)
