"""Variants of a detector that share its weights."""

from dataclasses import replace

from pipeline.models.manifest import Manifest


def derive_child(parent):
    """Return a model with a new id whose parent is `parent`."""
    preprocessing = parent.manifest.preprocessing
    preprocessing = preprocessing.model_copy(update={"short_side_px": preprocessing.short_side_px + 1})
    manifest = parent.manifest.model_copy(update={"parent_id": parent.id, "preprocessing": preprocessing})
    return replace(parent, manifest=manifest, history=b'{"step": 1}\n')


def remove_plane(model, **fields):
    """Return `model` as format version 1 stores it, with `fields` of its manifest's JSON replaced."""
    return replace(model, manifest=Manifest.model_validate(model.manifest.model_dump() | {"plane": None} | fields))


def build_planeless_copy(model):
    """Return a model of the same anatomy that names no plane and is unrelated to `model`, as if trained anew."""
    structures = [structure.model_copy(update={"presence": 0.99}) for structure in model.manifest.structures]
    preprocessing = model.manifest.preprocessing.model_copy(update={"short_side_px": 200})
    return remove_plane(model, structures=structures, preprocessing=preprocessing)
