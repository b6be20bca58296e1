"""Place a scan in the layouts that reach a site: pages, viewers, photos, frame grabs and split screens.

Every layout function takes a scan, the `Annotator` that writes the patient's identifiers, and a random generator.
"""

import io
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

IDENTIFIERS = ("QUILLFEATHER", "Marguerite", "ZX482915", "23.07.1986")
BANNER_TEXT = "QUILLFEATHER, Marguerite  ZX482915  23.07.1986"
SYSTEM_FONT_PATHS = tuple(sorted(Path("/usr/share/fonts/truetype/dejavu").glob("DejaVuS*.ttf")))


@dataclass
class Layout:
    """A frame, and the `xyxy` window of the scan in it."""

    image: np.ndarray
    scan_xyxy: np.ndarray


@dataclass
class Annotator:
    """Writes text in one font, chosen at random. Without `font_paths`, that is Pillow's own."""

    rng: np.random.Generator
    font_paths: tuple = SYSTEM_FONT_PATHS
    font_path: Path | None = field(init=False)

    def __post_init__(self):
        self.font_path = self.rng.choice([None, *self.font_paths])

    def draw_text(self, canvas, origin_xy, text, size_px, level, degrees=0):
        size_px = int(size_px)
        font = ImageFont.truetype(self.font_path, size_px) if self.font_path else ImageFont.load_default(size_px)
        _, _, right, bottom = ImageDraw.Draw(canvas).multiline_textbbox((0, 0), text, font)
        opacity = Image.new("L", (int(right) + 1, int(bottom) + 1))
        ImageDraw.Draw(opacity).multiline_text((0, 0), text, 255, font)
        opacity = opacity.rotate(degrees, Image.Resampling.BICUBIC, expand=True)
        canvas.paste(int(level), tuple(map(int, origin_xy)), opacity)


def compress_jpeg(image, quality):
    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, "JPEG", quality=int(quality))
    return np.array(Image.open(buffer))


def add_noise(image, std, rng):
    return (image + std * rng.standard_normal(image.shape, np.float32)).round().clip(0, 255).astype(np.uint8)


def paste_layout(layout, canvas, origin_xy):
    x, y = map(int, origin_xy)
    canvas.paste(Image.fromarray(layout.image), (x, y))
    return Layout(np.array(canvas), layout.scan_xyxy + np.array([x, y, x, y]))


def render_bare_scan(scan, annotator, rng):
    return Layout(scan, np.array([0, 0, *scan.shape[::-1]]))


def render_scanner_screen(scan, annotator, rng):
    """A black screen with a name banner above or below the scan."""
    height, width = scan.shape
    margin_x, margin_y = rng.integers(60, 130, 2)
    canvas = Image.new("L", (width + 2 * margin_x, height + 2 * margin_y))
    banner_top = rng.choice([0, margin_y - 50, margin_y + height])
    banner_level = int(rng.choice([0, 50, 90, 220]))
    canvas.paste(banner_level, (0, banner_top, canvas.width, banner_top + 50))
    annotator.draw_text(canvas, (30, banner_top + 12), BANNER_TEXT, rng.integers(15, 23), 255 * (banner_level < 128))
    return paste_layout(render_bare_scan(scan, annotator, rng), canvas, (margin_x, margin_y))


def _render_content(scan, annotator, rng):
    return rng.choice([render_bare_scan, render_scanner_screen])(scan, annotator, rng)


def render_border(scan, annotator, rng):
    content = _render_content(scan, annotator, rng)
    height, width = content.image.shape
    border_px = int(rng.choice([12, 40, 90]))
    canvas = Image.new("L", (width + 2 * border_px, height + 2 * border_px), int(rng.choice([255, 255, 235, 128])))
    if border_px > 30:
        annotator.draw_text(canvas, (border_px, canvas.height - border_px + 4), BANNER_TEXT, 18, 0)
    return paste_layout(content, canvas, (border_px, border_px))


def render_page(scan, annotator, rng):
    """A report page, as a screenshot or as a scanned printout."""
    content = _render_content(scan, annotator, rng)
    height, width = content.image.shape
    canvas = Image.new(
        "L", (width + rng.integers(100, 500), height + rng.integers(400, 700)), int(rng.integers(235, 256))
    )
    annotator.draw_text(canvas, (40, 40), BANNER_TEXT, rng.integers(16, 24), 0)
    findings = "\n".join(["Crown-rump length and findings of Marguerite QUILLFEATHER"] * 8)
    annotator.draw_text(canvas, (40, 150 + height + rng.integers(4, 60)), findings, rng.integers(12, 20), 20)
    layout = paste_layout(content, canvas, (rng.integers(30, canvas.width - width - 30), 150))
    if rng.random() < 0.5:
        layout.image = compress_jpeg(add_noise(layout.image, rng.uniform(1, 4), rng), rng.integers(70, 92))
    return layout


def render_viewer(scan, annotator, rng):
    """A window on a desktop, with a title bar, a patient list and thumbnails, in a light or dark theme."""
    content = _render_content(scan, annotator, rng)
    height, width = content.image.shape
    canvas = Image.new("L", (width + rng.integers(480, 800), height + rng.integers(220, 420)), int(rng.integers(256)))
    viewport_level, panel_level = rng.choice([(30, 55), (64, 45), (128, 200), (200, 240), (0, 230), (245, 215)])
    text_level = 230 * (panel_level < 128)
    canvas.paste(int(panel_level), (20, 20, canvas.width - 20, canvas.height - 20))
    canvas.paste(int(viewport_level), (300, 90, canvas.width - 24, canvas.height - 44))
    annotator.draw_text(canvas, (40, 30), BANNER_TEXT, 18, text_level)
    annotator.draw_text(canvas, (30, 100), "\n".join(IDENTIFIERS * 2), 16, text_level)
    thumbnail = Image.fromarray(scan).resize((120, 90))
    for x in (30, 160):
        canvas.paste(thumbnail, (x, 340))
    origin_xy = (rng.integers(310, canvas.width - width - 30), rng.integers(100, canvas.height - height - 50))
    return paste_layout(content, canvas, origin_xy)


def photograph_image(image, rng):
    """Tilt and blur `image`, and add a lighting gradient, moire, sensor noise and JPEG artifacts."""
    tilted = Image.fromarray(image).rotate(rng.uniform(-4, 4), Image.Resampling.BICUBIC, fillcolor=int(image[0, 0]))
    levels = np.asarray(tilted.filter(ImageFilter.GaussianBlur(0.6)), np.float32)
    y, x = (axis.astype(np.float32) for axis in np.ogrid[: len(levels), : levels.shape[1]])
    lighting = 0.88 + rng.uniform(-0.2, 0.2) * (x / x.max() - 0.5) + rng.uniform(-0.15, 0.15) * (y / y.max() - 0.5)
    moire = rng.uniform(0, 4) * np.sin(rng.uniform(0.5, 1.2) * x + rng.uniform(-0.3, 0.3) * y)
    levels = (levels + rng.uniform(5, 22)) * lighting + moire
    return compress_jpeg(add_noise(levels, rng.uniform(1, 5), rng), rng.integers(70, 92))


def render_photo(scan, annotator, rng):
    """A phone photo of a scanner's screen in front of a wall."""
    content = render_scanner_screen(scan, annotator, rng)
    height, width = content.image.shape
    margin_x, margin_y = rng.integers(60, 220, 2)
    wall = Image.new("L", (width + 2 * margin_x, height + 2 * margin_y), int(rng.integers(70, 230)))
    layout = paste_layout(content, wall, (margin_x, margin_y))
    return Layout(photograph_image(layout.image, rng), layout.scan_xyxy)


def render_frame_grab(scan, annotator, rng):
    """An analog capture of a scanner's screen, with a raised black level and noise."""
    layout = render_scanner_screen(scan, annotator, rng)
    image = add_noise(layout.image * np.float32(0.92) + rng.uniform(0, 20), rng.uniform(3, 10), rng)
    return Layout(compress_jpeg(image, 85) if rng.random() < 0.5 else image, layout.scan_xyxy)


def render_text_over_tissue(scan, annotator, rng):
    """Identifiers on the tissue itself, in any gray level that is legible there, then rescaled and compressed."""
    height, width = scan.shape
    canvas = Image.fromarray(scan.copy())
    for text, y_fraction in zip(rng.permutation(IDENTIFIERS)[:2], (0.3, 0.62), strict=True):
        x = int(rng.uniform(0.2, 0.4) * width)
        y = int((y_fraction + rng.uniform(-0.08, 0.08)) * height)
        size_px = rng.choice([12, 14, 16, 20, 24, 30, 40])
        tissue_level = scan[y : y + size_px, x : x + 6 * size_px].mean()
        # 76 and 150 are the luminances of red and green.
        level = rng.choice([level for level in (0, 30, 76, 150, 200, 255, 255) if abs(level - tissue_level) > 45])
        annotator.draw_text(canvas, (x, y), str(text), size_px, level, rng.choice([0, 0, rng.uniform(-10, 10)]))
    scale = rng.choice([1, 1, 0.8, 1.5])
    image = np.array(canvas.resize((round(scale * width), round(scale * height))))
    return render_bare_scan(compress_jpeg(image, rng.integers(50, 95)) if rng.random() < 0.5 else image, annotator, rng)


def render_split_screen(scan, annotator, rng):
    """Two touching panes on a scanner's screen."""
    return render_scanner_screen(tile_scans([scan, scan[:, ::-1]], int(rng.integers(1, 3))), annotator, rng)


def render_data_page(annotator, rng):
    """A page of text without a scan."""
    background_level = int(rng.choice([0, 30, 70, 200, 255]))
    canvas = Image.new("L", (800, 600), background_level)
    lines = "\n".join([BANNER_TEXT] * rng.choice([3, 12, 40]))
    annotator.draw_text(canvas, (30, 70), lines, rng.choice([11, 16, 24]), 255 * (background_level < 128))
    return np.array(canvas)


def render_chart(annotator, rng):
    """A growth chart with a grid, shaded percentiles and bars."""
    canvas = Image.new("L", (800, 600), int(rng.choice([0, 255])))
    draw = ImageDraw.Draw(canvas)
    x = np.linspace(60, 760, 50)
    for level, slope in ((200, 0.7), (160, 0.55), (110, 0.4)):
        draw.polygon([*zip(x, 560 - slope * (x - 60) - 20 * np.sin(x / 90), strict=True), (760, 560)], level)
    for position in range(60, 761, int(rng.integers(12, 50))):
        draw.line([(position, 60), (position, 560)], 128)
        draw.line([(60, position), (760, position)], 128)
    annotator.draw_text(canvas, (60, 20), BANNER_TEXT, 18, 128)
    return np.array(canvas)


def render_logo(annotator, rng):
    """A shaded emblem and large letters on a gradient."""
    canvas = Image.linear_gradient("L").resize((800, 600)).point(lambda level: level * 0.4)
    emblem_mask = Image.new("L", (256, 256))
    ImageDraw.Draw(emblem_mask).ellipse((0, 0, 255, 255), 255)
    canvas.paste(Image.radial_gradient("L"), (rng.integers(100, 400), 60), emblem_mask)
    annotator.draw_text(canvas, (60, 350), "Sono Clinic", rng.integers(50, 110), 255)
    return np.array(canvas)


def tile_scans(scans, column_count):
    """Join `scans` without a gap, row by row, each resized to the first."""
    tiles = [np.asarray(Image.fromarray(scan).resize(scans[0].shape[::-1])) for scan in scans]
    return np.vstack([np.hstack(tiles[start : start + column_count]) for start in range(0, len(tiles), column_count)])


SURROUND_RENDERERS = (render_border, render_page, render_viewer, render_photo, render_frame_grab)
NAMED_RENDERERS = (*SURROUND_RENDERERS, render_scanner_screen, render_split_screen)
NO_SCAN_RENDERERS = (render_data_page, render_chart, render_logo)
