"""Fusion and adaptation methods, compared on scanners that the model was not trained on."""
