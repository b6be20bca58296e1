"""Draw a frame with its boxes, and a three-panel figure of T³A fusion."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image, ImageColor, ImageDraw, ImageFont

from pipeline.core.detections import Detections
from pipeline.core.geometry import GrayImage, Window
from pipeline.inference.fusion.heatmap import render_heatmap
from pipeline.inference.fusion.t3a import DEFAULT_SETTINGS, fuse_t3a
from pipeline.inference.transforms import render_view
from pipeline.inference.views import View, ViewDetections

_CLASS_COLORS = ("#ff6b6b", "#4dabf7", "#ffa94d", "#38d9a9", "#ffe066", "#f783ac", "#a9e34b", "#b197fc", "#99e9f2")
_BACKGROUND_COLOR = "#14171c"
_TEXT_COLOR = "#e9ecef"
_LEGEND_COLOR_RGBA = (0, 0, 0, 190)
_HEATMAP_BACKGROUND_BRIGHTNESS = 0.55

_PANEL_SIDE_PX = 560
_PANEL_GAP_PX = 14
_TITLE_HEIGHT_PX = 44
_TILE_GAP_PX = 4
_TEXT_MARGIN_PX = 8
_LEGEND_SCORE_WIDTH_PX = 66
_LEGEND_PADDING_PX = 12
_LEGEND_LINE_HEIGHT_PX = 24
_TITLE_FONT_PX = 22
_LEGEND_FONT_PX = 17
_CAPTION_FONT_PX = 15

_SCORE_THRESHOLD = 0.3
# The side of the zoomed panels' window, relative to the longer side of the region that holds the boxes.
_ZOOM_WINDOW_RATIO = 1.45


def draw_fusion_figure(image: GrayImage, output: ViewDetections, class_names: Sequence[str]) -> Image.Image:
    """Draw the figure for one image and its TTA output."""
    fused = _filter_by_score(fuse_t3a(output.detections, output.views))
    zoomed_view = _build_zoomed_view(image, fused)
    zoomed_image = _render_rgb(image, zoomed_view)
    view_count = len(output.views)

    heatmap_boxes = zoomed_view.to_view(Detections.concatenate(output.detections))
    fused_panel = _draw_boxes(zoomed_image, zoomed_view.to_view(fused), line_width_px=2)
    _draw_legend(fused_panel, fused, class_names)
    return _compose_panels(
        {
            f"One scan in {view_count} views": _draw_view_grid(image, output),
            "Heat map of all their boxes": _draw_heatmap(zoomed_image, heatmap_boxes, view_count),
            "Fused boxes and scores": fused_panel,
        }
    )


def draw_annotated_frame(
    image: GrayImage, detections: Detections, class_names: Sequence[str], title: str
) -> Image.Image:
    """Draw `image` with its boxes and their legend, below `title`. The width and the pixel scale are kept."""
    annotated = _draw_boxes(Image.fromarray(image).convert("RGB"), detections, line_width_px=2)
    if len(detections):
        _draw_legend(annotated, detections, class_names)
    figure = Image.new("RGB", (annotated.width, annotated.height + _TITLE_HEIGHT_PX), _BACKGROUND_COLOR)
    figure.paste(annotated, (0, _TITLE_HEIGHT_PX))
    font = ImageFont.load_default(_LEGEND_FONT_PX)
    ImageDraw.Draw(figure).text((_TEXT_MARGIN_PX, _TITLE_HEIGHT_PX / 2), title, _TEXT_COLOR, font, anchor="lm")
    return figure


def _compose_panels(panels_by_title: dict[str, Image.Image]) -> Image.Image:
    column_width_px = _PANEL_SIDE_PX + _PANEL_GAP_PX
    figure_wh = (len(panels_by_title) * column_width_px + _PANEL_GAP_PX, _TITLE_HEIGHT_PX + column_width_px)
    figure = Image.new("RGB", figure_wh, _BACKGROUND_COLOR)
    font = ImageFont.load_default(_TITLE_FONT_PX)
    for column, (title, panel) in enumerate(panels_by_title.items()):
        left_px = _PANEL_GAP_PX + column * column_width_px
        ImageDraw.Draw(figure).text((left_px, _TITLE_HEIGHT_PX / 2), title, _TEXT_COLOR, font, anchor="lm")
        figure.paste(panel, (left_px, _TITLE_HEIGHT_PX))
    return figure


def _filter_by_score(detections: Detections) -> Detections:
    return detections[detections.scores > _SCORE_THRESHOLD]


def _get_full_window(image: GrayImage) -> Window:
    height, width = image.shape
    return 0, 0, width, height


def _build_zoomed_view(image: GrayImage, detections: Detections) -> View:
    boxes_xyxy = detections.xyxy if len(detections) else np.array([_get_full_window(image)])
    min_xy = boxes_xyxy[:, :2].min(axis=0)
    max_xy = boxes_xyxy[:, 2:].max(axis=0)
    side_px = math.ceil(_ZOOM_WINDOW_RATIO * (max_xy - min_xy).max())
    x0, y0 = (round(coordinate) for coordinate in (min_xy + max_xy - side_px) / 2)
    return View((x0, y0, x0 + side_px, y0 + side_px), (_PANEL_SIDE_PX, _PANEL_SIDE_PX))


def _render_rgb(image: GrayImage, view: View) -> Image.Image:
    gray_levels = render_view(torch.tensor(image), view).round().byte().numpy()
    return Image.fromarray(gray_levels).convert("RGB")


def _get_class_color(label: int | np.integer) -> str:
    return _CLASS_COLORS[label % len(_CLASS_COLORS)]


def _draw_boxes(image: Image.Image, detections: Detections, line_width_px: int) -> Image.Image:
    annotated = image.copy()
    draw = ImageDraw.Draw(annotated)
    for box_xyxy, label in zip(detections.xyxy.tolist(), detections.labels, strict=True):
        draw.rectangle(box_xyxy, outline=_get_class_color(label), width=line_width_px)
    return annotated


def _draw_legend(image: Image.Image, detections: Detections, class_names: Sequence[str]) -> None:
    """List each box's class and score in the top left corner of `image`, in place."""
    draw = ImageDraw.Draw(image, "RGBA")
    height_px = _LEGEND_PADDING_PX + _LEGEND_LINE_HEIGHT_PX * len(detections)
    font = ImageFont.load_default(_LEGEND_FONT_PX)
    name_width_px = max((draw.textlength(class_names[label], font) for label in detections.labels), default=0)
    width_px = name_width_px + _LEGEND_SCORE_WIDTH_PX
    draw.rectangle((0, 0, width_px, height_px), _LEGEND_COLOR_RGBA)
    by_label = detections[np.argsort(detections.labels, kind="stable")]
    for line_index, (label, score) in enumerate(zip(by_label.labels, by_label.scores, strict=True)):
        color = _get_class_color(label)
        top_px = _TEXT_MARGIN_PX + _LEGEND_LINE_HEIGHT_PX * line_index
        draw.text((_TEXT_MARGIN_PX, top_px), class_names[label], color, font)
        draw.text((width_px - _TEXT_MARGIN_PX, top_px), f"{score:.2f}", color, font, anchor="ra")


def _draw_view_grid(image: GrayImage, output: ViewDetections) -> Image.Image:
    """Tile all views at one magnification, so that their relative sizes are visible."""
    column_count = math.ceil(math.sqrt(len(output.views)))
    row_count = math.ceil(len(output.views) / column_count)
    cell_width = _PANEL_SIDE_PX // column_count
    cell_height = _PANEL_SIDE_PX // row_count
    max_view_height = max(view.size_hw[0] for view in output.views)
    max_view_width = max(view.size_hw[1] for view in output.views)
    scale = min((cell_width - _TILE_GAP_PX) / max_view_width, (cell_height - _TILE_GAP_PX) / max_view_height)

    grid = Image.new("RGB", (_PANEL_SIDE_PX, _PANEL_SIDE_PX))
    font = ImageFont.load_default(_CAPTION_FONT_PX)
    for index, (view, detections) in enumerate(zip(output.views, output.detections, strict=True)):
        row, column = divmod(index, column_count)
        left_px = column * cell_width
        top_px = row * cell_height
        tile = _draw_tile(image, view, detections, scale)
        grid.paste(tile, (left_px + (cell_width - tile.width) // 2, top_px + (cell_height - tile.height) // 2))
        caption_xy = (left_px + _TEXT_MARGIN_PX, top_px + _TEXT_MARGIN_PX)
        ImageDraw.Draw(grid).text(caption_xy, _format_caption(image, view), _TEXT_COLOR, font)
    return grid


def _draw_tile(image: GrayImage, view: View, detections: Detections, scale: float) -> Image.Image:
    tile = _render_rgb(image, view)
    tile = tile.resize((round(tile.width * scale), round(tile.height * scale)), Image.Resampling.LANCZOS)
    view_detections = view.to_view(_filter_by_score(detections))
    return _draw_boxes(tile, view_detections.with_boxes(view_detections.xyxy * scale), line_width_px=1)


def _format_caption(image: GrayImage, view: View) -> str:
    transforms = {
        "flipped": view.flip,
        "turned": view.degrees,
        "noise": view.noise,
        "cropped": view.window_xyxy != _get_full_window(image),
    }
    applied_names = [name for name, is_applied in transforms.items() if is_applied]
    return ", ".join([f"{min(view.size_hw)} px", *applied_names])


def _draw_heatmap(background: Image.Image, detections: Detections, view_count: int) -> Image.Image:
    canvas = np.asarray(background) * _HEATMAP_BACKGROUND_BRIGHTNESS
    per_class = [detections[detections.labels == label] for label in np.unique(detections.labels)]
    # Large structures are drawn first, so that small ones stay visible on top.
    per_class.sort(key=lambda class_detections: -class_detections.sizes_wh.mean())
    for class_detections in per_class:
        heatmap = render_heatmap(class_detections, (_PANEL_SIDE_PX, _PANEL_SIDE_PX), DEFAULT_SETTINGS.alpha)
        opacity = (heatmap / view_count).clip(0, 1)[..., None]
        color_rgb = ImageColor.getrgb(_get_class_color(class_detections.labels[0]))
        canvas += opacity * (color_rgb - canvas)
    return Image.fromarray(canvas.round().astype(np.uint8))
