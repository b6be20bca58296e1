"""Model artifacts, the model registry and the detector networks."""
