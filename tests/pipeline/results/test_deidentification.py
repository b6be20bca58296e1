"""OCR finds no planted identifier in the images of the report and of the COCO export."""

import functools
import shutil

import numpy as np
import pytest
from PIL import Image

from pipeline.data import masking
from pipeline.data.masking import mask_non_tissue
from pipeline.data.synthetic.datasets import SCANNERS, generate_sample
from pipeline.results.export.coco import export_coco
from pipeline.results.report.site import write_site_report
from pipeline.results.run import open_run
from pipeline.results.store import ResultStore
from pipeline.screening.local import LocalReaderPool
from tests.support import layouts
from tests.support.environment import skip_unless
from tests.support.ocr import find_identifiers
from tests.support.screening import FAKE_CONFIG, FakeScreener

pytestmark = pytest.mark.slow

# Text over the tissue is the hardest kind, so it gets several turns.
RENDERERS = (*layouts.NAMED_RENDERERS, *[layouts.render_text_over_tissue] * 3)


@pytest.fixture(autouse=True)
def _require_tesseract():
    skip_unless(shutil.which("tesseract"), "tesseract")


@functools.cache
def generate_scan(index):
    image, _ = generate_sample(list(SCANNERS)[index % len(SCANNERS)], 3, index)
    return np.array(Image.fromarray(image).resize((400, 300)))


def write_product_images(directory, layout_count):
    """Screen `layout_count` layouts and 3 frames without a scan. Return the report's and the export's images."""
    (directory / "in").mkdir()
    rng = np.random.default_rng(0)
    frames = [render_frame(layouts.Annotator(rng), rng) for render_frame in layouts.NO_SCAN_RENDERERS]
    for index in range(layout_count):
        render_layout = RENDERERS[index % len(RENDERERS)]
        frames.append(render_layout(generate_scan(int(rng.integers(8))), layouts.Annotator(rng), rng).image)
    for index, frame in enumerate(frames):
        Image.fromarray(frame).save(directory / "in" / f"{index:03}.tiff")

    output_directory = directory / "out"
    with open_run(directory / "in", output_directory, FAKE_CONFIG) as run:
        list(run.screen(LocalReaderPool(run.source), FakeScreener()))
    store = ResultStore(output_directory)
    write_site_report(store, "site")
    export_coco(store, output_directory / "coco")
    paths = sorted(path for path in output_directory.rglob("*") if path.suffix in Image.registered_extensions())
    assert len(paths) == 2 * layout_count
    return {path.name: Image.open(path).copy() for path in paths}


def test_no_identifier_is_legible_in_written_images(tmp_path, monkeypatch):
    masked_images = {}

    def mask_once(image, panes):
        """The report and the export mask the same frames."""
        key = (hash(image.tobytes()), tuple(panes))
        if key not in masked_images:
            masked_images[key] = mask_non_tissue(image, panes)
        return masked_images[key]

    monkeypatch.setattr(masking, "mask_non_tissue", mask_once)
    images = write_product_images(tmp_path, 200)

    fragments_by_name = dict(zip(images, find_identifiers(images.values(), tmp_path), strict=True))
    assert {name: fragments for name, fragments in fragments_by_name.items() if fragments} == {}
    # An image that is all black would pass too.
    assert min(np.count_nonzero(image) for image in map(np.asarray, images.values())) > 15_000


def test_identifiers_are_legible_with_masking_disabled(tmp_path, monkeypatch):
    monkeypatch.setattr(masking, "mask_non_tissue", lambda image, panes: image)
    images = write_product_images(tmp_path, 20)
    # Tesseract misses much that a person can read, so test_masking.py also checks the pixels of planted text.
    assert np.mean([bool(fragments) for fragments in find_identifiers(images.values(), tmp_path)]) > 0.3
