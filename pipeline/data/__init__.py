"""Input sources, decoders, pane and keyframe selection, annotations and synthetic data. Does not import torch."""
