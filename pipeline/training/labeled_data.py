"""The training and validation data of `sonofleet train`."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import unquote

from pipeline.core.errors import DataError, InputError, StorageError
from pipeline.data.annotations.export_sources import ExportedFrame, find_export_sources
from pipeline.data.annotations.loading import has_validation_subset
from pipeline.data.decoders.file_types import HEADER_SIZE_BYTES
from pipeline.data.reader import compute_file_digest
from pipeline.data.sources import InputFile, create_input_source
from pipeline.storage.paths import Location, parse_location
from pipeline.training.dataset import DetectionDataset, load_detection_dataset, validate_image
from pipeline.training.dataset_merging import merge_datasets

_MAX_LISTED_OVERLAPS = 20


@dataclass(frozen=True)
class LabeledData:
    """Validated datasets that share no image.

    Attributes:
        training: The training subset, or all images if the labels have no subsets.
        validation: None if there are no validation images.
        validation_name: What the model card calls the validation images.
        original_frame_count: Images of a COCO export that were replaced by their original frames.
        masked_frame_count: Images of a COCO export whose original frames are unavailable.
    """

    training: DetectionDataset
    validation: DetectionDataset | None
    validation_name: str
    original_frame_count: int
    masked_frame_count: int


def load_labeled_data(
    data_paths: Sequence[Path],
    validation_path: Path | None,
    stack: ExitStack,
    *,
    class_order: tuple[str, ...] = (),
    input_location: Location | None = None,
) -> LabeledData:
    """Load the training images, and the validation images of `validation_path` or else of the first data path.

    Args:
        data_paths: The labels to train on, which `merge_datasets` combines.
        validation_path: The labels to validate on.
        stack: Keeps the local copies of original frames that are on S3.
        class_order: See `DetectionDataset.with_class_order`.
        input_location: Overrides the directory of a COCO export's original files.

    Raises:
        DataError: The labels are invalid, or a validation image is also a training image.
    """
    resolver = _OriginalFrameResolver(stack, input_location)
    datasets = [resolver.replace_masked_images(load_detection_dataset(path)) for path in data_paths]
    training = merge_datasets(datasets).with_class_order(class_order)
    if validation_path is None and has_validation_subset(data_paths[0]):
        validation_path = data_paths[0]

    validation = None
    validation_name = "validation"
    if validation_path is not None:
        validation = load_detection_dataset(validation_path, training.annotations.class_names, "evaluation")
        validation = resolver.replace_masked_images(validation)
        if _is_single_repeated_image(training, validation):
            validation_name = "copies of the training image"
        else:
            _reject_overlap(training, validation)
            if validation.annotations.subset:
                validation_name = f"validation ({validation.annotations.subset} subset)"
    return LabeledData(training, validation, validation_name, resolver.original_count, resolver.masked_count)


def _is_single_repeated_image(training: DetectionDataset, validation: DetectionDataset) -> bool:
    """Recognize a dataset that only tries out a label layout: each file of its subsets is a copy of one image."""
    is_same_dataset = training.annotations.path.resolve() == validation.annotations.path.resolve()
    has_shared_file = not {path.resolve() for path in training.paths}.isdisjoint(map(Path.resolve, validation.paths))
    return is_same_dataset and not has_shared_file and len({*training.pixel_digests, *validation.pixel_digests}) == 1


def _reject_overlap(training: DetectionDataset, validation: DetectionDataset) -> None:
    training_images = dict(zip(training.pixel_digests, training.annotations.images, strict=True))
    overlaps = [
        f"{image.name} has the same pixels as the training image {training_images[digest].name}"
        for digest, image in zip(validation.pixel_digests, validation.annotations.images, strict=True)
        if digest in training_images
    ]
    if overlaps:
        summary = (
            f"{len(overlaps):,} of {len(validation):,} validation images are also training images, which would"
            " overstate the accuracy; remove them from one set, or train without validation data"
        )
        raise DataError(
            f"{validation.annotations.path}: {summary}",
            public_message=summary,
            details=overlaps[:_MAX_LISTED_OVERLAPS],
        )


class _OriginalFrameResolver:
    """Applies the boxes of a COCO export to the frames that screening reads, which are not masked."""

    def __init__(self, stack: ExitStack, input_location: Location | None) -> None:
        self._stack = stack
        self._input_location = input_location
        self._paths_by_digest: dict[str, Path] = {}
        self._unavailable_addresses: set[str] = set()
        self.original_count = 0
        self.masked_count = 0

    def replace_masked_images(self, dataset: DetectionDataset) -> DetectionDataset:
        sources = find_export_sources(dataset.annotations.path)
        if sources is None:
            return dataset
        frames_by_digest = defaultdict(list)
        for frame in sources.frames:
            frames_by_digest[frame.pixel_digest].append(frame)

        images = dataset.list_images()
        for index, image in enumerate(images):
            frames = frames_by_digest[image.pixel_digest]
            if len(frames) > 1:
                # Different frames can be equal after masking. Label Studio prefixes the names.
                frames = [frame for frame in frames if image.path.name.endswith(frame.file_name)]
            original_path = self._open_original_file(frames[0]) if frames else None
            if original_path is None:
                self.masked_count += 1
                continue
            annotation = replace(image.annotation, frame_index=frames[0].frame_index)
            images[index] = validate_image(annotation, original_path)
            self.original_count += 1
        return DetectionDataset.from_images(dataset.annotations, images)

    def _open_original_file(self, frame: ExportedFrame) -> Path | None:
        """Return None if the file is missing or has changed."""
        if frame.file_digest not in self._paths_by_digest and frame.input_address not in self._unavailable_addresses:
            address = unquote(frame.input_address, errors="surrogateescape")
            source = create_input_source(self._input_location or parse_location(address))
            try:
                # The size is not recorded. This value lets a remote source fetch the header.
                path = self._stack.enter_context(source.open_file(InputFile(frame.source, HEADER_SIZE_BYTES)))
                self._paths_by_digest[compute_file_digest(path)] = path
            except InputError:
                return None
            except StorageError:
                # The export may have been copied to a machine without access to the input's bucket.
                self._unavailable_addresses.add(frame.input_address)
        return self._paths_by_digest.get(frame.file_digest)
