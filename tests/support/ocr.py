"""Search images for planted identifiers with tesseract."""

import os
import re
import subprocess

from tests.support.layouts import IDENTIFIERS

# Any run of this many characters of an identifier counts, so a partly masked one is found too.
_FRAGMENT_LENGTH = 5
_SPARSE_TEXT_MODE = "11"


def _normalize_text(text):
    return re.sub(r"[^a-z0-9]", "", text.lower())


_FRAGMENTS = {
    identifier[start : start + _FRAGMENT_LENGTH]
    for identifier in map(_normalize_text, IDENTIFIERS)
    for start in range(len(identifier) - _FRAGMENT_LENGTH + 1)
}


def find_identifiers(images, directory):
    """Return the fragments of `IDENTIFIERS` that tesseract reads in each Pillow image. One process reads them all."""
    pages = [image.crop(image.getbbox()) for image in images]
    path = directory / "ocr.tiff"
    pages[0].save(path, save_all=True, append_images=pages[1:])
    command = ["tesseract", path, "stdout", "--psm", _SPARSE_TEXT_MODE, "--dpi", "96"]
    output = subprocess.run(command, capture_output=True, check=True, env=os.environ | {"OMP_THREAD_LIMIT": "1"})
    page_texts = [_normalize_text(text) for text in output.stdout.decode().split("\f")]
    assert len(page_texts) == len(pages)
    return [sorted(fragment for fragment in _FRAGMENTS if fragment in text) for text in page_texts]
