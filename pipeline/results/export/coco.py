"""Export of screened frames as a COCO dataset, to be corrected in a labeling tool and then used for training."""

import hashlib
import io
from functools import cache
from urllib.parse import quote

import pyarrow.compute as pc
from PIL import Image

from pipeline.core.errors import DataError
from pipeline.core.geometry import GrayImage
from pipeline.data.annotations.coco import COCO_FILE_NAME, CocoWriter
from pipeline.data.annotations.export_sources import (
    EXPORT_SOURCES_FILE_NAME,
    ExportedFrame,
    ExportSources,
    compute_pixel_digest,
)
from pipeline.results.export.counts import ExportCounts
from pipeline.results.model_groups import is_graded_as_shown, read_model_groups, select_model_group
from pipeline.results.queries import get_frame_key, read_accepted_detections
from pipeline.results.schema import IS_SCREENED
from pipeline.results.source_frames import SOURCE_FRAME_COLUMNS, SourceFrameReader
from pipeline.results.store import ResultStore
from pipeline.storage.paths import Location, resolve_address, write_bytes

# Datumaro, and so CVAT, finds a COCO file only at such a path.
_DATUMARO_FILE_NAME = "annotations/instances_default.json"


def export_coco(
    store: ResultStore, output_directory: Location, input_location: Location | None = None, plane: str | None = None
) -> ExportCounts:
    """Write the boxes, and each masked frame as a PNG file in `images/`, since labeling tools cannot open DICOM.

    Only the frames that were graded as one plane are written. Training would take any other for a negative example.

    Args:
        store: The results to export.
        output_directory: Also receives `sources.json`, with which `train` finds the original frames.
        input_location: Overrides the recorded input directory.
        plane: The name of the `ModelGroup` to export. Needed only if the results have several.

    Returns:
        Counts of frames. A frame is omitted if its file is missing or has changed.

    Raises:
        DataError: If `plane` does not identify one plane that has graded frames.
    """

    @cache
    def get_input_address(input_id: str) -> str:
        location = input_location or store.read_input_location(input_id)
        return "" if location is None else quote(resolve_address(location), safe="/:", errors="surrogateescape")

    group = select_model_group(read_model_groups(store), plane)
    is_in_group = pc.field("setup").isin(list(group.configs))
    accepted = read_accepted_detections(store, [*SOURCE_FRAME_COLUMNS, "verdict", "reason_codes"], is_in_group)
    rows = [row for row in accepted.rows if is_graded_as_shown(row)]
    if not rows:
        raise DataError(f"no frame of these results was recognized as {group.name}")
    writer = CocoWriter(accepted.class_names, "Model-labelled by sonofleet", include_scores=True)
    frames = []
    for row, image in SourceFrameReader(store, input_location).iter_masked_frames(rows):
        file_name = f"{writer.image_count + 1:06}.png"
        write_bytes(output_directory / "images" / file_name, _encode_png(image))
        provenance = {"source": row["source"], "source_frame": row["frame"], "verdict": row["verdict"]}
        writer.add_image(file_name, image.shape, accepted.detections_by_frame[get_frame_key(row)], provenance)
        frame = ExportedFrame(
            file_name=file_name,
            pixel_digest=compute_pixel_digest(image),
            input_address=get_input_address(row["input"]),
            source=row["path"],
            file_digest=row["digest"],
            frame_index=row["frame"],
        )
        frames.append(frame)

    coco_content = writer.to_json().encode()
    sources = ExportSources(annotations_digest=hashlib.sha256(coco_content).hexdigest(), frames=tuple(frames))
    write_bytes(output_directory / EXPORT_SOURCES_FILE_NAME, sources.model_dump_json().encode())
    for coco_file_name in (_DATUMARO_FILE_NAME, COCO_FILE_NAME):
        write_bytes(output_directory / coco_file_name, coco_content)
    screened_count = len(store.read_table("images", ["source", "status"], IS_SCREENED))
    return ExportCounts(written=writer.image_count, total=len(rows), excluded=screened_count - len(rows))


def _encode_png(image: GrayImage) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()
