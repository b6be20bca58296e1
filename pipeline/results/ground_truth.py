"""Joining stored results with ground-truth labels, for evaluation."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import pyarrow.compute as pc

from pipeline.core.class_names import normalize_class_name
from pipeline.core.detections import Detections
from pipeline.core.errors import DataError
from pipeline.core.records import VERDICTS_WORST_FIRST
from pipeline.data.annotations.filename_matching import match_file_names
from pipeline.data.annotations.types import AnnotationSet, ImageAnnotation, InvalidAnnotationsError
from pipeline.results.model_groups import ModelGroup, read_model_groups, select_model_group
from pipeline.results.queries import HAS_DETECTIONS, get_frame_key, merge_class_names, read_detections_by_frame
from pipeline.results.schema import IS_BEST_OF_PLANE, ImageRow, RunConfig
from pipeline.results.store import ResultStore


@dataclass(frozen=True)
class BoxEvaluationInputs:
    """Ground-truth boxes and the stored detections of the same frames.

    Attributes:
        annotations: The labeled images that were screened, in pixels, with labels that index the model's classes.
        detections: One element for each of `annotations.images`.
        configs: The configs that produced the detections.
        unscreened_names: Labeled images that failed or have no result. They are excluded, not scored as empty.
        unlabeled_count: Screened frames that the labels do not list.
        unknown_classes: Labeled classes that the model lacks.
        ungraded_count: Labeled frames that did not reach the plane's detector. They are scored as empty.
    """

    annotations: AnnotationSet
    detections: list[Detections]
    configs: list[RunConfig]
    unscreened_names: list[str]
    unlabeled_count: int
    unknown_classes: list[str]
    ungraded_count: int


@dataclass(frozen=True)
class PlaneEvaluationInputs:
    """Plane labels and the stored assessments of the same files. The first three lists are parallel.

    `ungraded_count` of the files reached no detector. They are non-standard, with a quality of 0.
    """

    is_standard: list[bool]
    qualities: list[float]
    verdicts: list[str]
    unscreened_names: list[str]
    ungraded_count: int


@dataclass(frozen=True)
class RecognitionInputs:
    """The labeled and the recognized planes of the same files.

    Attributes:
        labeled_planes: One for each file that has a recognized plane.
        predicted_planes: The plane of the same file's best frame.
        unscreened_names: Labeled images that failed, have no result, or were screened without a classifier.
        multi_plane_count: Clips in which several planes were recognized.
    """

    labeled_planes: list[str]
    predicted_planes: list[str]
    unscreened_names: list[str]
    multi_plane_count: int


def join_box_labels(store: ResultStore, annotations: AnnotationSet, plane: str | None = None) -> BoxEvaluationInputs:
    """Match each labeled image to its screened frame, by file name and frame index.

    Args:
        store: The results.
        annotations: The ground truth of one plane.
        plane: The name of the `ModelGroup` whose boxes count. By default, the one that has the labels' classes.

    Raises:
        DataError: If no labeled image was screened, none of those has a box of the model's classes, or the plane
            is ambiguous.
        InvalidAnnotationsError: If a labeled size differs from the size of the screened frame.
    """
    store.require_results()
    columns = ["source", "frame", "status", "error_code", "width", "height", "setup"]
    table = store.read_table("images", columns, HAS_DETECTIONS)
    rows_by_frame = {get_frame_key(row): row for row in table.to_pylist()}
    labeled_names = [image.name for image in annotations.images]
    sources_by_name = match_file_names(labeled_names, table["source"].unique().to_pylist())

    matches: list[tuple[ImageAnnotation, ImageRow]] = []
    unscreened_names = []
    for image in annotations.images:
        row = rows_by_frame.get((sources_by_name.get(image.name, ""), image.frame_index))
        if row is None:
            unscreened_names.append(image.name)
        else:
            matches.append((image, row))
    if not matches:
        raise DataError(
            f"none of the {len(labeled_names)} images in {annotations.path} has a result in {store.directory}"
        )

    screened_annotations = _convert_to_frame_pixels(annotations, matches)
    config_ids = {row["setup"] for _, row in matches}
    groups = read_model_groups(store, include_unused=True)
    group = select_model_group(groups, plane) if plane else _infer_model_group(groups, annotations, config_ids)
    used_configs = [config for config_id, config in group.configs.items() if config_id in config_ids]
    configs = used_configs or list(group.configs.values())
    class_names = merge_class_names(configs)
    remapped_annotations = screened_annotations.remap_classes(class_names)
    if not any(len(image.boxes) for image in remapped_annotations.images):
        raise DataError(
            f"{annotations.path} has no box of the model's classes ({', '.join(class_names)}) on a screened image;"
            f" its classes are {', '.join(annotations.class_names)}"
        )

    graded_keys = {get_frame_key(row) for _, row in matches if row["setup"] in group.configs}
    is_labeled = pc.field("source").isin(list(sources_by_name.values()))
    stored_detections = read_detections_by_frame(store, class_names, is_labeled)
    detections_by_frame = {key: boxes for key, boxes in stored_detections.items() if key in graded_keys}
    return BoxEvaluationInputs(
        annotations=remapped_annotations,
        detections=[detections_by_frame.get(get_frame_key(row), Detections.empty()) for _, row in matches],
        configs=configs,
        unscreened_names=unscreened_names,
        unlabeled_count=len(rows_by_frame) - len(matches),
        unknown_classes=screened_annotations.find_unknown_classes(class_names),
        ungraded_count=sum(get_frame_key(row) not in graded_keys for _, row in matches),
    )


def _infer_model_group(groups: Sequence[ModelGroup], annotations: AnnotationSet, config_ids: set[str]) -> ModelGroup:
    """Return the `--model` whose configs cover `config_ids`, or else the group that has the labels' classes."""
    for group in groups:
        if not group.is_routed and config_ids <= group.configs.keys():
            return group
    matching_groups = [group for group in groups if group.matches_classes(annotations.class_names)]
    if groups and not matching_groups:
        class_lists = "; ".join(f"{group.name}: {', '.join(group.class_names)}" for group in groups)
        raise DataError(
            f"the classes of {annotations.path} ({', '.join(annotations.class_names)}) match no model of these results"
            f" ({class_lists}); pass --plane to choose one"
        )
    return select_model_group(matching_groups, None)


def _convert_to_frame_pixels(
    annotations: AnnotationSet, matches: Sequence[tuple[ImageAnnotation, ImageRow]]
) -> AnnotationSet:
    """Return `annotations` with only the matched images, in pixels of their frames."""
    images = []
    errors = []
    for image, row in matches:
        frame_hw = (row["height"], row["width"])
        mismatch = image.describe_size_mismatch(frame_hw)
        if mismatch:
            errors.append(f"{image.name}: {mismatch}")
        else:
            images.append(image.to_pixel_coordinates(frame_hw))
    if errors:
        raise InvalidAnnotationsError(annotations.path, errors)
    return replace(annotations, images=tuple(images))


def merge_box_inputs(parts: Sequence[BoxEvaluationInputs]) -> BoxEvaluationInputs:
    """Pool the images of several results directories into one set.

    Raises:
        DataError: If their models have different classes.
    """
    class_lists = {tuple(map(normalize_class_name, part.annotations.class_names)) for part in parts}
    if len(class_lists) > 1:
        raise DataError("these directories were screened with models of different classes; evaluate each separately")
    annotations = replace(
        parts[0].annotations,
        images=tuple(image for part in parts for image in part.annotations.images),
        clipped_box_count=sum(part.annotations.clipped_box_count for part in parts),
    )
    configs_by_id = {config.id: config for part in parts for config in part.configs}
    return BoxEvaluationInputs(
        annotations=annotations,
        detections=[detections for part in parts for detections in part.detections],
        configs=list(configs_by_id.values()),
        unscreened_names=[name for part in parts for name in part.unscreened_names],
        unlabeled_count=sum(part.unlabeled_count for part in parts),
        unknown_classes=sorted({name for part in parts for name in part.unknown_classes}),
        ungraded_count=sum(part.ungraded_count for part in parts),
    )


def join_plane_labels(
    labeled_stores: Sequence[tuple[ResultStore, Mapping[str, bool]]], plane: str | None = None
) -> PlaneEvaluationInputs:
    """Match plane labels to the best graded frame of each file, and pool the matches of all stores.

    Args:
        labeled_stores: Each store with its labels, which map a file name to whether it shows the standard plane.
        plane: The name of the `ModelGroup` whose verdicts count. By default, those of every model do.

    Raises:
        DataError: If a store has no result for any of its labels, or no model for `plane`.
    """
    matches = []
    unscreened_names = []
    for store, plane_labels in labeled_stores:
        rows_by_name = _match_best_frames(store, plane_labels, ["setup", "quality", "verdict"])
        group = select_model_group(read_model_groups(store, include_unused=True), plane) if plane else None
        matches += [(plane_labels[name], _select_graded_row(rows, group)) for name, rows in rows_by_name.items()]
        unscreened_names += [name for name in plane_labels if name not in rows_by_name]
    return PlaneEvaluationInputs(
        is_standard=[is_standard for is_standard, _ in matches],
        qualities=[row.get("quality") or 0 for _, row in matches],
        verdicts=[row.get("verdict") or "non-standard" for _, row in matches],
        unscreened_names=unscreened_names,
        ungraded_count=sum(not row for _, row in matches),
    )


def _select_graded_row(rows: Sequence[ImageRow], group: ModelGroup | None) -> ImageRow:
    """Return the best of a file's rows that `group`, or with None any model, graded. Empty if there is none."""
    graded_rows = [row for row in rows if row["verdict"] and (group is None or row["setup"] in group.configs)]
    return max(
        graded_rows, key=lambda row: (VERDICTS_WORST_FIRST.index(row["verdict"]), row["quality"]), default=ImageRow()
    )


def join_plane_classes(labeled_stores: Sequence[tuple[ResultStore, Mapping[str, str]]]) -> RecognitionInputs:
    """Match each file's labeled plane to the plane of its best frame, and pool the matches of all stores.

    Raises:
        DataError: If a store has no recognized plane for any of its labels.
    """
    matches = []
    unscreened_names = []
    for store, planes_by_name in labeled_stores:
        rows_by_name = _match_best_frames(store, planes_by_name, ["plane"])
        recognized_rows_by_name = {name: rows for name, rows in rows_by_name.items() if rows[0]["plane"]}
        if not recognized_rows_by_name:
            raise DataError(
                f"the results in {store.directory} have no recognized planes: they come from a model that names no"
                " plane, or from an earlier version; screen the images again without --model"
            )
        matches += [(planes_by_name[name], rows) for name, rows in recognized_rows_by_name.items()]
        unscreened_names += [name for name in planes_by_name if name not in recognized_rows_by_name]
    return RecognitionInputs(
        labeled_planes=[plane for plane, _ in matches],
        predicted_planes=[str(rows[0]["plane"]) for _, rows in matches],
        unscreened_names=unscreened_names,
        multi_plane_count=sum(len(rows) > 1 for _, rows in matches),
    )


def _match_best_frames(store: ResultStore, names: Collection[str], columns: Sequence[str]) -> dict[str, list[ImageRow]]:
    """Return, for each of `names` that was screened, its file's best frame of each plane. The best of all is first.

    Raises:
        DataError: If none was screened.
    """
    store.require_results()
    table = store.read_table("images", ["source", "best", "best_of_plane", *columns], IS_BEST_OF_PLANE)
    sources_by_name = match_file_names(names, table["source"].unique().to_pylist())
    if not sources_by_name:
        raise DataError(f"none of the {len(names)} images in the plane labels has a result in {store.directory}")
    labeled_table = table.filter(pc.field("source").isin(list(sources_by_name.values())))
    rows_by_source = defaultdict(list)
    for row in labeled_table.sort_by([("best", "descending")]).to_pylist():
        rows_by_source[row["source"]].append(row)
    return {name: rows_by_source[source] for name, source in sources_by_name.items()}
