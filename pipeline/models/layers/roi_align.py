"""ROIAlign for channels-last feature maps.

torchvision's CPU kernel processes one channel at a time, and returns gradients in a memory format that slows down the
backward pass of every earlier layer. A weighted sum of whole feature vectors gives the same values several times
faster.
"""

import torch
import torchvision
from torch import Tensor
from torch.nn import functional

_MULTILEVEL_SAMPLING_RATIO = 2
# Sampling points below -1 get weight 0, so NaN coordinates are mapped here.
_OUT_OF_BOUNDS_COORDINATE = -2


def roi_align(
    feature_map: Tensor,
    rois: Tensor,
    output_size: int,
    spatial_scale: float,
    sampling_ratio: int = 2,
    aligned: bool = False,
) -> Tensor:
    """Compute `torchvision.ops.roi_align`, with the same arguments.

    Args:
        feature_map: Shape (B, C, H, W).
        rois: Shape (K, 5): batch index, x0, y0, x1, y1.
        output_size: Bins along each side of the output.
        spatial_scale: Feature map pixels per input pixel.
        sampling_ratio: Sampling points along each side of a bin. 0 uses one for each feature map pixel of the bin.
        aligned: Whether to shift the coordinates by half a pixel.

    Returns:
        Shape (K, C, output_size, output_size).
    """
    if feature_map.device.type != "cpu" or not len(rois):
        return torchvision.ops.roi_align(feature_map, rois, output_size, spatial_scale, sampling_ratio, aligned)

    pixel_offset = 0.5 if aligned else 0.0
    rois_xywh = _convert_to_xywh(rois[:, 1:] * spatial_scale - pixel_offset, min_size=0 if aligned else 1)
    pixel_table = _flatten_pixels(feature_map)
    height, width = feature_map.shape[2:]
    map_layouts = rois[:, :1].int() * torch.tensor([height * width, 0, 0]) + torch.tensor([0, width, height])
    if sampling_ratio > 0:
        pooled = _pool_rois(pixel_table, map_layouts, rois_xywh, output_size, sampling_ratio, sampling_ratio)
    else:
        pooled = _pool_rois_adaptively(pixel_table, map_layouts, rois_xywh, output_size)
    return pooled.permute(0, 3, 1, 2)


def multilevel_roi_align(feature_maps: dict[int, Tensor], rois: Tensor, levels: Tensor, output_size: int) -> Tensor:
    """Pool each ROI from its assigned FPN level.

    All levels are concatenated into one table, so the ROIs need not be grouped by level on the host.

    Args:
        feature_maps: Tensors of shape (B, C, H, W), by stride.
        rois: `xyxy` boxes of shape (B, N, 4), in input pixels.
        levels: Shape (B, N). Each ROI's index into `feature_maps`, in insertion order.
        output_size: Bins along each side of the output.

    Returns:
        Shape (B * N, C, output_size, output_size).
    """
    level_layouts = []
    row_count = 0
    for stride, feature_map in feature_maps.items():
        batch_size, _, height, width = feature_map.shape
        level_layouts.append((row_count, width, height, stride))
        row_count += batch_size * height * width
    roi_layouts = torch.tensor(level_layouts).to(levels.device, non_blocking=True)[levels]
    level_offsets, widths, heights, strides = roi_layouts.unbind(dim=-1)

    view_indices = torch.arange(len(rois), device=levels.device)[:, None]
    map_offsets = level_offsets + view_indices * widths * heights
    map_layouts = torch.stack([map_offsets, widths, heights], dim=-1).flatten(0, 1)
    rois_xywh = _convert_to_xywh((rois / strides[..., None]).flatten(0, 1), min_size=1)
    pixel_table = torch.cat([_flatten_pixels(feature_map) for feature_map in feature_maps.values()])
    pooled = _pool_rois(
        pixel_table, map_layouts, rois_xywh, output_size, _MULTILEVEL_SAMPLING_RATIO, _MULTILEVEL_SAMPLING_RATIO
    )
    return pooled.permute(0, 3, 1, 2)


def _convert_to_xywh(boxes_xyxy: Tensor, min_size: int) -> Tensor:
    sizes_wh = (boxes_xyxy[:, 2:] - boxes_xyxy[:, :2]).clamp(min=min_size)
    return torch.cat([boxes_xyxy[:, :2], sizes_wh], dim=1)


def _flatten_pixels(feature_map: Tensor) -> Tensor:
    """Reshape (B, C, H, W) to (B * H * W, C), which does not copy a channels-last tensor."""
    return feature_map.permute(0, 2, 3, 1).flatten(0, 2)


def _pool_rois_adaptively(pixel_table: Tensor, map_layouts: Tensor, rois_xywh: Tensor, output_size: int) -> Tensor:
    """Pool with one sampling point per feature map pixel, by grouping the ROIs that need equally many points."""
    sampling_ratios_xy = (rois_xywh[:, 2:].nan_to_num(0, 0) / output_size).ceil().int()
    group_ratios_xy, group_indices = sampling_ratios_xy.unique(dim=0, return_inverse=True)
    pooled_groups = []
    for group_index, ratios_xy in enumerate(group_ratios_xy.tolist()):
        in_group = group_indices == group_index
        pooled_groups.append(
            _pool_rois(pixel_table, map_layouts[in_group], rois_xywh[in_group], output_size, *ratios_xy)
        )
    original_order = group_indices.argsort(stable=True).argsort()
    return torch.cat(pooled_groups).index_select(0, original_order)


def _pool_rois(
    pixel_table: Tensor,
    map_layouts: Tensor,
    rois_xywh: Tensor,
    output_size: int,
    sampling_ratio_x: int,
    sampling_ratio_y: int,
) -> Tensor:
    """Average the bilinear samples of each bin.

    Args:
        pixel_table: Shape (pixels, C). The feature vectors of all feature maps, in row-major order.
        map_layouts: Shape (K, 3). For each ROI's feature map: its first row in `pixel_table`, width and height.
        rois_xywh: Shape (K, 4), in feature map pixels.
        output_size: Bins along each side of the output.
        sampling_ratio_x: Sampling points per bin along x.
        sampling_ratio_y: Sampling points per bin along y.

    Returns:
        Shape (K, output_size, output_size, C).
    """
    output_shape = (len(rois_xywh), output_size, output_size, pixel_table.shape[1])
    if not sampling_ratio_x or not sampling_ratio_y:
        return pixel_table.new_zeros(output_shape)

    roi_x, roi_y, roi_widths, roi_heights = rois_xywh.T
    map_offsets, map_widths, map_heights = map_layouts.int().T
    y_indices, y_weights = _compute_bilinear_taps(roi_y, roi_heights, map_heights, output_size, sampling_ratio_y)
    x_indices, x_weights = _compute_bilinear_taps(roi_x, roi_widths, map_widths, output_size, sampling_ratio_x)
    row_offsets = map_offsets[:, None, None] + y_indices * map_widths[:, None, None]

    # Both have shape (K, y bins, x bins, y taps, x taps). Each bin is one bag.
    indices = row_offsets[:, :, None, :, None] + x_indices[:, None, :, None]
    weights = y_weights[:, :, None, :, None] * x_weights[:, None, :, None]
    pooled = functional.embedding_bag(
        indices.flatten(3).flatten(0, 2), pixel_table, per_sample_weights=weights.flatten(3).flatten(0, 2), mode="sum"
    )
    return pooled.view(output_shape)


def _compute_bilinear_taps(
    roi_starts: Tensor, roi_sizes: Tensor, map_sizes: Tensor, bin_count: int, sampling_ratio: int
) -> tuple[Tensor, Tensor]:
    """Return each bin's pixel indices and weights along one axis, of shape (K, bin_count, 2 * sampling_ratio)."""
    point_count = sampling_ratio * bin_count
    point_fractions = (torch.arange(point_count, device=roi_starts.device) + 0.5) / point_count
    coordinates = (roi_starts[:, None] + roi_sizes[:, None] * point_fractions).nan_to_num(_OUT_OF_BOUNDS_COORDINATE)
    last_indices = map_sizes[:, None] - 1
    in_bounds = (coordinates >= -1) & (coordinates <= last_indices + 1)
    coordinates = coordinates.clamp(min=0).minimum(last_indices)

    lower_indices = coordinates.floor()
    upper_indices = (lower_indices + 1).minimum(last_indices)
    upper_weights = coordinates.frac()
    indices = torch.stack([lower_indices, upper_indices], dim=2).int()
    weights = torch.stack([1 - upper_weights, upper_weights], dim=2) * in_bounds[..., None] / sampling_ratio
    output_shape = (len(roi_starts), bin_count, 2 * sampling_ratio)
    return indices.view(output_shape), weights.view(output_shape)
