"""Small scans whose content can be told from the stored boxes: `FakeScreener`'s box is as wide as its frame."""

import functools

from tests.support import scans
from tests.support.results import read_rows
from tests.support.speckle import generate_speckle

_HEIGHT_PX = 48
_BASE_WIDTH_PX = 48
# Files of equal size, as uncompressed scans are, cannot be told apart without hashing them.
_PNG_SIZE_BYTES = 8192


@functools.cache
def encode_scan(content_id, instance_uid=None, study_uid="1.2.3"):
    """Return a PNG, or with `instance_uid` a DICOM file. `content_id` is from 0 to 99."""
    image = generate_speckle((_HEIGHT_PX, _BASE_WIDTH_PX + content_id))
    if instance_uid:
        return scans.encode_dicom(image[None], SOPInstanceUID=instance_uid, StudyInstanceUID=study_uid)
    return scans.encode_image(image).ljust(_PNG_SIZE_BYTES, b"\0")


def write_scan(path, content_id, **uids):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encode_scan(content_id, **uids))


def get_content_id(width_px):
    return int(width_px) - _BASE_WIDTH_PX


def read_content_ids(output_directory):
    """Return the sorted (source, content id) of each stored box."""
    return sorted((row["source"], get_content_id(row["x1"])) for row in read_rows(output_directory, "detections"))
