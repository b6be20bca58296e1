"""The planes of models in manifest format 1, which names none."""

from typing import NamedTuple

from pipeline.models.classifier.manifest import ClassifierManifest
from pipeline.models.manifest import Manifest


class _ReleasedModel(NamedTuple):
    id: str
    anatomy_hash: str
    plane: str


# These are constants, since sites keep descendants of a bundled model after a later release replaces it.
_RELEASED_MODELS = (
    _ReleasedModel("5a0da5378d95a2c5", "d272843c93f233cb", "trans-ventricular"),
    _ReleasedModel("20c7df8118015fb8", "adb3771480f2d05d", "mid-sagittal"),
)


def infer_released_plane(manifest: Manifest | ClassifierManifest, model_id: str) -> Manifest | ClassifierManifest:
    """If a detector names no plane, and is or descends from a bundled model of format 1, add that model's plane.

    A manifest names only its parent. Later generations are identified by `anatomy_hash`, which is computed from the
    training annotations, and which `adapt` and `fit-quality` preserve.
    """
    if not isinstance(manifest, Manifest) or manifest.plane is not None:
        return manifest
    for released in _RELEASED_MODELS:
        if released.id in (model_id, manifest.parent_id) or released.anatomy_hash == manifest.anatomy_hash:
            return manifest.with_plane(released.plane)
    return manifest
