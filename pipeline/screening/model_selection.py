"""Choose the models of a run from its flags or its site's settings."""

from collections.abc import Callable

from pipeline.core.class_names import is_same_anatomy
from pipeline.core.errors import ConfigError
from pipeline.core.planes import STANDARD_PLANES
from pipeline.models.artifact import ClassifierModel, Model, assign_plane, require_classifier, require_detector
from pipeline.models.dependencies import require_framework
from pipeline.models.registry import open_classifier, open_model
from pipeline.models.store import ModelStore
from pipeline.models.store_events import CLASSIFIER_SLOT, PLANELESS_SLOT
from pipeline.screening.exam_protocol import ExamProtocol
from pipeline.screening.model_set import Grader, ModelSet
from pipeline.screening.protocol import resolve_protocol
from pipeline.storage.paths import Location, parse_location

type LocationResolver = Callable[[str], Location]


def select_models(
    *,
    model: str | Location | None,
    protocol: str | Location | None,
    exam_protocol: ExamProtocol,
    store: ModelStore | None,
    resolve_location: LocationResolver = parse_location,
    plane: str | None = None,
) -> ModelSet:
    """Open the models of a run.

    Args:
        model: The one detector that grades every frame. If None, frames are routed to those of `exam_protocol`.
        protocol: The plane protocol of `model`. By default, the one that fits its classes.
        exam_protocol: Names the classifier, and the detector and plane protocol of each graded plane.
        store: Its current models replace those of the same plane or anatomy. One that does not exist yet replaces
            none; `open_store` rejects that.
        resolve_location: Parses the URLs among the addresses, for instance with a site's S3 credentials.
        plane: The plane of `model`. It chooses among the models of a store, or names the plane of one that has none.

    Raises:
        ConfigError: If a model or a protocol is invalid or does not fit, or a model's framework is not installed.
    """
    if model is None:
        if protocol is not None:
            raise ConfigError(
                "a plane protocol (--protocol) needs a model (--model); with routing, set each plane's `protocol` in"
                " the exam protocol"
            )
        if plane is not None:
            raise ConfigError("--plane needs --model")
        return load_routed_models(exam_protocol, store, resolve_location)

    detector = open_model(_resolve_address(model, resolve_location), plane)
    replacement = store.find_replacement(detector) if store else None
    if replacement is not None:
        detector = assign_plane(require_detector(replacement, replacement.id), detector.manifest.plane, replacement.id)
    grader = _create_grader(detector, protocol, resolve_location)
    classifier = select_classifier(exam_protocol, store, resolve_location) if detector.manifest.plane else None
    return ModelSet.from_model(detector, grader.protocol, classifier)


def load_routed_models(
    exam_protocol: ExamProtocol, store: ModelStore | None = None, resolve_location: LocationResolver = parse_location
) -> ModelSet:
    """Open the models of `select_models` for a run without `model`. Each detector's manifest names its plane."""
    stored_ids = store.get_current_ids() if store else {}
    detectors = {
        plane: open_model(_resolve_address(grading.model, resolve_location), plane)
        for plane, grading in exam_protocol.planes.items()
        if plane not in stored_ids
    }
    if store is not None:
        stored_detectors = {
            slot: require_detector(store.get_model(model_id), model_id)
            for slot, model_id in stored_ids.items()
            if slot != CLASSIFIER_SLOT
        }
        if planeless_model := stored_detectors.pop(PLANELESS_SLOT, None):
            plane = _find_plane_by_anatomy(planeless_model, detectors, store)
            stored_detectors[plane] = assign_plane(planeless_model, plane, planeless_model.id)
        detectors |= stored_detectors

    protocols = {plane: grading.protocol for plane, grading in exam_protocol.planes.items()}
    graders: dict[str | None, Grader] = {
        plane: _create_grader(detectors[plane], protocols.get(plane), resolve_location)
        for plane in STANDARD_PLANES
        if plane in detectors
    }
    return ModelSet(graders, select_classifier(exam_protocol, store, resolve_location), is_routed=True)


def select_classifier(
    exam_protocol: ExamProtocol, store: ModelStore | None, resolve_location: LocationResolver = parse_location
) -> ClassifierModel:
    """Open the current classifier of `store` if it has one, and otherwise that of `exam_protocol`."""
    if store is not None and (model_id := store.get_current_ids().get(CLASSIFIER_SLOT)):
        return require_classifier(store.get_model(model_id), model_id)
    return open_classifier(_resolve_address(exam_protocol.classifier, resolve_location))


def _find_plane_by_anatomy(model: Model, detectors: dict[str, Model], store: ModelStore) -> str:
    class_names = model.manifest.class_names
    planes = [plane for plane, other in detectors.items() if is_same_anatomy(class_names, other.manifest.class_names)]
    if len(planes) != 1:
        raise ConfigError(
            f"the current model {model.id} of {store.root} names no plane, and its anatomy ({', '.join(class_names)})"
            f" matches {'several' if planes else 'none'} of the routed models; name its plane with `sonofleet models"
            f" promote {model.id} --plane PLANE --store {store.root}`, or give it as --model"
        )
    return planes[0]


def _create_grader(model: Model, protocol: str | Location | None, resolve_location: LocationResolver) -> Grader:
    require_framework(model.manifest.architecture.framework)
    protocol_address = None if protocol is None else _resolve_address(protocol, resolve_location)
    return Grader(model, resolve_protocol(protocol_address, model.manifest))


def _resolve_address(address: str | Location, resolve_location: LocationResolver) -> str | Location:
    """Other text is left as it is, since it may be the name of a bundled model or protocol."""
    return resolve_location(address) if isinstance(address, str) and "://" in address else address
