"""Fit a model's quality score to standard and non-standard plane labels."""

from dataclasses import replace

from pipeline.data.decoders.dispatch import read_frame
from pipeline.data.panes import locate_panes_or_whole_frame
from pipeline.inference.predictor import Predictor
from pipeline.models.artifact import Model
from pipeline.screening.features import extract_best_pane_features
from pipeline.screening.quality_model import encode_features, fit_quality_model, validate_label_balance
from pipeline.training.dataset import PlaneDataset


def attach_quality_model(model: Model, plane_dataset: PlaneDataset) -> Model:
    """Return a copy of `model` with a quality model fitted on the features that default screening extracts.

    Raises:
        DataError: There are too few standard or non-standard images.
    """
    is_standard = list(plane_dataset.is_standard.values())
    validate_label_balance(is_standard)
    manifest = model.manifest
    predictor = Predictor.from_model(model)
    feature_rows = []
    for path in plane_dataset.is_standard:
        image, regions = read_frame(path)
        pane_outputs = predictor.detect_panes(image, locate_panes_or_whole_frame(image, regions))
        features = extract_best_pane_features(pane_outputs, manifest)
        feature_rows.append(encode_features(features, manifest.class_names))
    quality_model = fit_quality_model(feature_rows, is_standard)
    return replace(model, manifest=manifest.model_copy(update={"quality": quality_model}))
