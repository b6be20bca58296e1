"""Recognize the planes of a site's mixed exams, to select each detector's images."""

import torch

from pipeline.inference.plane_classifier import PlaneClassifier
from pipeline.models.artifact import ClassifierModel
from pipeline.training.adaptation.sampling import PlaneRecognizer


def create_plane_recognizer(classifier_model: ClassifierModel) -> PlaneRecognizer:
    """Return a function that gives a pane's most probable class.

    Screening also grades near misses, but those lack structures, so their pseudo-labels would be false.
    """
    # The GPUs are reserved for the training workers, and a resumed run must select the same images.
    classifier = PlaneClassifier.from_model(classifier_model, "float32", torch.device("cpu"))
    return lambda pane: classifier.class_names[classifier.predict([pane]).argmax()]
