"""The stable Python interface: T³A and sonofleet's models on arrays, without Ray.

Importing this module does not import torch, so `fuse_boxes` starts quickly.
"""

from pipeline.api.boxes import Boxes
from pipeline.api.fusion import fuse_boxes, with_t3a
from pipeline.api.model import LoadedModel, Result, load
from pipeline.inference.fusion.t3a import PUBLISHED, T3ASettings

__all__ = ["PUBLISHED", "Boxes", "LoadedModel", "Result", "T3ASettings", "fuse_boxes", "load", "with_t3a"]
