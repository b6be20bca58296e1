"""Carry a DICOM file's tags on its error, so that the audit knows which exam has an image that was not screened."""

from collections.abc import Iterator
from contextlib import contextmanager

from pipeline.core.errors import InputError
from pipeline.core.records import DicomTags

# An instance attribute survives pickling, and appears in no message or traceback.
_TAGS_ATTRIBUTE = "dicom_tags"


@contextmanager
def attach_tags_to_errors(tags: DicomTags) -> Iterator[None]:
    """Store `tags` on an `InputError` that the block raises."""
    try:
        yield
    except InputError as error:
        setattr(error, _TAGS_ATTRIBUTE, tags)
        raise


def get_error_tags(error: InputError) -> DicomTags:
    """Return the tags of the file that raised `error`. They are empty if its header was not read."""
    return getattr(error, _TAGS_ATTRIBUTE, DicomTags())
