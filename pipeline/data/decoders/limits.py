"""Size limits for every file type. They are checked before decoding, and raise `InputError`."""

from pipeline.core.errors import ErrorCode, InputError

MAX_FRAME_PIXELS = 50_000_000
MAX_FRAME_COUNT = 100_000
MAX_FILE_BYTES = 16 * 2**30


def create_frame_size_error() -> InputError:
    """Return the error for a frame of more than `MAX_FRAME_PIXELS`."""
    message = f"the image is larger than the limit of {MAX_FRAME_PIXELS:,} pixels"
    return InputError(message, code=ErrorCode.LIMIT_EXCEEDED)


def check_frame_size(height: int, width: int) -> None:
    """Reject a frame of more than `MAX_FRAME_PIXELS`."""
    if height * width > MAX_FRAME_PIXELS:
        raise create_frame_size_error()


def check_frame_count(frame_count: int) -> None:
    """Reject a clip of more than `MAX_FRAME_COUNT` frames."""
    if frame_count > MAX_FRAME_COUNT:
        message = f"the clip is longer than the limit of {MAX_FRAME_COUNT:,} frames"
        raise InputError(message, code=ErrorCode.LIMIT_EXCEEDED)


def check_file_size(size_bytes: int) -> None:
    """Reject a file of more than `MAX_FILE_BYTES`."""
    if size_bytes > MAX_FILE_BYTES:
        message = f"the file is larger than the limit of {MAX_FILE_BYTES // 2**30} GiB"
        raise InputError(message, code=ErrorCode.LIMIT_EXCEEDED)
