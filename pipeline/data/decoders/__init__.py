"""Decoders that turn an image, video or DICOM file into 8-bit grayscale frames. `dispatch` is the entry point."""
