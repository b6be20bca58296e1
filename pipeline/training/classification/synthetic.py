"""The synthetic images that are added to a plane classifier's training set."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from pipeline.core.geometry import GrayImage
from pipeline.core.planes import OTHER_PLANE
from pipeline.data.synthetic.datasets import SCANNERS, generate_plane_image
from pipeline.data.synthetic.graphics import generate_non_scan
from pipeline.data.synthetic.planes import SECTION_GENERATORS
from pipeline.training.classification.dataset import ClassificationDataset, reduce_pane

# No test, demo or benchmark dataset has this seed.
_PHANTOM_SEED = 7919
_NON_SCAN_HW = (240, 320)
# Each is a fraction of the number of labeled images.
_NON_SCAN_FRACTION = 0.06
_TEXTURE_FRACTION = 0.06
_PHANTOM_FRACTION_PER_PLANE = 0.005
# A patch that is small enough to hold no plane's anatomy, as a fraction of each side of its pane.
_PATCH_SIDE_FRACTION_RANGE = (0.12, 0.25)


def generate_synthetic_dataset(dataset: ClassificationDataset, seed: int) -> ClassificationDataset:
    """Generate images in proportion to the size of `dataset`.

    Returns:
        Non-scans and tissue textures, labeled `other`, and phantoms of the planes that `dataset` has. The
        textures come from the images of `dataset`, so that a scanner's speckle is no evidence of a plane.
    """
    rng = np.random.default_rng(seed)
    non_scans = [generate_non_scan(rng, _NON_SCAN_HW) for _ in range(math.ceil(_NON_SCAN_FRACTION * len(dataset)))]
    source_indices = rng.integers(len(dataset), size=math.ceil(_TEXTURE_FRACTION * len(dataset)))
    textures = [_tile_random_patch(rng, dataset.panes[index]) for index in source_indices]
    phantom_planes = [name for name in SECTION_GENERATORS if name in dataset.plane_names]
    phantom_count = math.ceil(_PHANTOM_FRACTION_PER_PLANE * len(dataset))
    phantom_names = [name for name in phantom_planes for _ in range(phantom_count)]
    with ThreadPoolExecutor() as executor:
        phantoms = list(executor.map(_generate_phantom, phantom_names, range(len(phantom_names))))
    plane_names = (OTHER_PLANE,) * (len(non_scans) + len(textures)) + tuple(phantom_names)
    return ClassificationDataset((*non_scans, *textures, *phantoms), plane_names)


def _tile_random_patch(rng: np.random.Generator, pane: GrayImage) -> GrayImage:
    """Fill the shape of `pane` with reflections of one of its patches."""
    pane_hw = np.array(pane.shape)
    patch_hw = np.ceil(rng.uniform(*_PATCH_SIDE_FRACTION_RANGE) * pane_hw).astype(int)
    top, left = rng.integers(pane_hw - patch_hw, endpoint=True)
    patch = pane[top : top + patch_hw[0], left : left + patch_hw[1]]
    return np.pad(patch, [(0, padding_px) for padding_px in pane_hw - patch_hw], mode="symmetric")


def _generate_phantom(plane_name: str, index: int) -> GrayImage:
    scanner_name = list(SCANNERS)[index % len(SCANNERS)]
    return reduce_pane(generate_plane_image(plane_name, scanner_name, _PHANTOM_SEED, index))
