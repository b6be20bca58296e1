"""Encode small synthetic files in the formats that scanners and PACS export. Encoders return the file's bytes."""

import io

import av
import imagecodecs
import numpy as np
import pydicom
from PIL import ExifTags, Image, ImageDraw, ImageFont
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.encaps import encapsulate

from pipeline.data.decoders.dispatch import open_decoder

PATIENT_TAGS = {"PatientName": "SECRET^NAME", "PatientID": "SECRET-ID", "PatientBirthDate": "19870615"}

_PHYSICAL_UNIT_CM = 3
_EXIF_ROTATE_90_CLOCKWISE = 6
_FRAME_RATE = 25
_TRACK_HEADER_MATRIX_OFFSET = 44


def encode_image(image, image_format="PNG", mode=None, **options):
    pil_image = Image.fromarray(image)
    if mode:
        pil_image = pil_image.convert(mode)
    buffer = io.BytesIO()
    pil_image.save(buffer, image_format, **options)
    return buffer.getvalue()


def build_region(x0, y0, x1, y1, spacing_cm=0.02, spatial_format=1, data_type=1, pixel_aspect_ratio=1):
    """Build an ultrasound region item, 2D tissue by default. `spacing_cm` is its x spacing."""
    item = Dataset()
    item.RegionSpatialFormat = spatial_format
    item.RegionDataType = data_type
    item.RegionLocationMinX0 = x0
    item.RegionLocationMinY0 = y0
    item.RegionLocationMaxX1 = x1 - 1
    item.RegionLocationMaxY1 = y1 - 1
    item.PhysicalUnitsXDirection = _PHYSICAL_UNIT_CM
    item.PhysicalUnitsYDirection = _PHYSICAL_UNIT_CM
    item.PhysicalDeltaX = spacing_cm
    item.PhysicalDeltaY = pixel_aspect_ratio * spacing_cm
    return item


def build_dicom_dataset(frames, photometric="MONOCHROME2", transfer_syntax=uid.ExplicitVRLittleEndian, **tags):
    """`frames` has shape (frames, rows, columns) or (frames, rows, columns, 3). `tags` override any attribute."""
    is_multi_frame = len(frames) > 1
    is_color = frames.ndim == 4
    bit_depth = 8 * frames.itemsize

    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = transfer_syntax
    dataset.SOPClassUID = uid.UltrasoundMultiFrameImageStorage if is_multi_frame else uid.UltrasoundImageStorage
    dataset.StudyInstanceUID = "1.2.3"
    dataset.SeriesInstanceUID = "1.2.3.1"
    dataset.SOPInstanceUID = "1.2.3.4"
    dataset.Modality = "US"
    dataset.StudyDate = "20260304"
    dataset.Manufacturer = "Synthetic"
    dataset.ManufacturerModelName = "Phantom"
    dataset.StationName = "ROOM1"

    dataset.PhotometricInterpretation = photometric
    dataset.Rows, dataset.Columns = frames.shape[1:3]
    dataset.SamplesPerPixel = 3 if is_color else 1
    dataset.BitsAllocated = bit_depth
    dataset.BitsStored = bit_depth
    dataset.HighBit = bit_depth - 1
    dataset.PixelRepresentation = 0
    if is_color:
        dataset.PlanarConfiguration = 0
    if is_multi_frame:
        dataset.NumberOfFrames = len(frames)
    dataset.add_new("PixelData", "OB" if bit_depth == 8 else "OW", frames.tobytes())
    dataset.update(PATIENT_TAGS | tags)
    return dataset


def serialize_dicom(dataset, with_preamble=True):
    buffer = io.BytesIO()
    if with_preamble:
        pydicom.dcmwrite(buffer, dataset, enforce_file_format=True)
    else:
        del dataset.file_meta
        pydicom.dcmwrite(buffer, dataset, implicit_vr=True, little_endian=True)
    return buffer.getvalue()


def encode_dicom(frames, photometric="MONOCHROME2", transfer_syntax=uid.ExplicitVRLittleEndian, **tags):
    return serialize_dicom(build_dicom_dataset(frames, photometric, transfer_syntax, **tags))


def encode_encapsulated_dicom(frames, fragments, transfer_syntax, photometric="MONOCHROME2", **tags):
    """Wrap already compressed `fragments`, without an offset table. `frames` only sets the dimensions."""
    dataset = build_dicom_dataset(frames, photometric, transfer_syntax, **tags)
    dataset.PixelData = encapsulate(fragments, has_bot=False)
    return serialize_dicom(dataset)


def encode_compressed_dicom(frames, transfer_syntax, photometric="MONOCHROME2"):
    dataset = build_dicom_dataset(frames, photometric)
    dataset.compress(transfer_syntax, generate_instance_uid=False)
    return serialize_dicom(dataset)


def encode_lossless_jpeg(image):
    """Encode JPEG process 14 with predictor 1, and a five-bit Huffman code for each difference category."""
    samples = image.astype(int)
    first_column_predictions = np.vstack([[128], samples[:-1, :1]])
    predictions = np.hstack([first_column_predictions, samples[:, :-1]])
    bits = ""
    for difference in (samples - predictions).ravel().tolist():
        category = abs(difference).bit_length()
        bits += f"{category:05b}"
        if category:
            extra_bits = difference if difference > 0 else difference + 2**category - 1
            bits += f"{extra_bits:0{category}b}"
    bits += "1" * (-len(bits) % 8)
    entropy_coded_data = int(bits, 2).to_bytes(len(bits) // 8).replace(b"\xff", b"\xff\0")

    height, width = image.shape
    start_of_image = b"\xff\xd8"
    frame_header = b"\xff\xc3\0\x0b\x08" + height.to_bytes(2) + width.to_bytes(2) + b"\1\1\x11\0"
    huffman_table = b"\xff\xc4\0\x1c\0" + bytes([0, 0, 0, 0, 9, *[0] * 11, *range(9)])
    scan_header = b"\xff\xda\0\x08\1\1\0\1\0\0"
    end_of_image = b"\xff\xd9"
    return start_of_image + frame_header + huffman_table + scan_header + entropy_coded_data + end_of_image


def encode_palette_dicom(image, byte_order="<", segmented=False):
    """Store the inverted image with an inverting palette, so that a decoder that ignores the palette fails."""
    lookup_table = (np.arange(255, -1, -1) << 8).astype(f"{byte_order}u2")
    # One discrete segment with the entry 0xFF00, then a linear segment of 255 entries down to 0.
    segments = np.array([0, 1, 0xFF00, 1, 255, 0], "<u2")
    tags = {}
    for color in ("Red", "Green", "Blue"):
        tags[f"{color}PaletteColorLookupTableDescriptor"] = [256, 0, 16]
        if segmented:
            tags[f"Segmented{color}PaletteColorLookupTableData"] = segments.tobytes()
        else:
            tags[f"{color}PaletteColorLookupTableData"] = lookup_table.tobytes()
    transfer_syntax = uid.ExplicitVRBigEndian if byte_order == ">" else uid.ExplicitVRLittleEndian
    return encode_dicom(255 - image[None], "PALETTE COLOR", transfer_syntax, **tags)


def encode_video(
    frames,
    container="mp4",
    codec="libx264",
    pixel_format="yuv420p",
    *,
    sample_aspect_ratio=None,
    display_matrix=None,
    **options,
):
    """`frames` is any iterable of grayscale images. `display_matrix` is 2x2, for MP4. `options` go to the codec."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", container) as output:
        stream = output.add_stream(codec, _FRAME_RATE, options)
        stream.cctx.pix_fmt = pixel_format
        if sample_aspect_ratio:
            stream.cctx.sample_aspect_ratio = sample_aspect_ratio
        for index, frame in enumerate(frames):
            if index == 0:
                stream.cctx.height, stream.cctx.width = frame.shape
            output.mux(stream.encode(av.VideoFrame.from_ndarray(np.dstack([frame] * 3), "rgb24")))
        output.mux(stream.encode())
    return buffer.getvalue() if display_matrix is None else replace_display_matrix(buffer.getvalue(), display_matrix)


def replace_display_matrix(mp4, display_matrix):
    """Overwrite the linear part of the first track header's 3x3 matrix, whose values are 16.16 fixed point."""
    start = mp4.index(b"tkhd") + _TRACK_HEADER_MATRIX_OFFSET
    rows = np.pad(np.multiply(display_matrix, 2**16).round(), [(0, 0), (0, 1)]).astype(">i4").tobytes()
    return mp4[:start] + rows + mp4[start + len(rows) :]


def encode_multi_page_tiff(frames, **options):
    first_page, *other_pages = map(Image.fromarray, frames)
    buffer = io.BytesIO()
    first_page.save(buffer, "TIFF", save_all=True, append_images=other_pages, **options)
    return buffer.getvalue()


def encode_lossless_variants(image):
    """Encode a grayscale image in every format that must decode to the same pixels. Returns bytes by file name."""
    frames = image[None]
    rgb = np.dstack([image] * 3)
    neutral_chroma = np.full_like(image, 128)
    ybr = np.dstack([image, neutral_chroma, neutral_chroma])
    sepia = (rgb * [1, 0.88, 0.7]).round().astype(np.uint8)
    image_uint16 = image.astype(np.uint16)
    frames_12_bit = (image_uint16 * 16)[None]
    tags_12_bit = {"BitsStored": 12, "HighBit": 11}
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = _EXIF_ROTATE_90_CLOCKWISE
    jpeg_2000 = encode_image(rgb, "JPEG2000", no_jp2=True, mct=1)
    return {
        **{f"{mode}.png": encode_image(image, mode=mode) for mode in ("L", "RGB", "RGBA", "LA", "P")},
        "16 bits.png": encode_image(image_uint16 * 257),
        "12 bits.png": encode_image(image_uint16 * 16),
        "8 bits.png": encode_image(image_uint16),
        "exif rotated.png": encode_image(np.rot90(image), exif=exif),
        "sépia tint.PNG": encode_image(sepia),
        "png content.JPG": encode_image(image),
        "plain.tiff": encode_image(image, "TIFF", compression="tiff_lzw"),
        "exif rotated.tif": encode_image(np.rot90(image), "TIFF", exif=exif),
        "16 bits.tif": encode_image(image_uint16 * 257, "TIFF"),
        "plain.jxl": imagecodecs.jpegxl_encode(rgb, lossless=True, effort=1),
        "plain.bmp": encode_image(image, "BMP"),
        "plain.webp": encode_image(image, "WEBP", lossless=True),
        "plain.dcm": encode_dicom(frames),
        "implicit.dcm": encode_dicom(frames, transfer_syntax=uid.ImplicitVRLittleEndian),
        "deflated.dcm": encode_dicom(frames, transfer_syntax=uid.DeflatedExplicitVRLittleEndian),
        "big endian.dcm": encode_dicom(
            frames_12_bit.astype(">u2"), transfer_syntax=uid.ExplicitVRBigEndian, **tags_12_bit
        ),
        "IM000001": serialize_dicom(build_dicom_dataset(frames), with_preamble=False),
        "monochrome1.dcm": encode_dicom(255 - frames, "MONOCHROME1"),
        "twelve bits.dcm": encode_dicom(frames_12_bit, **tags_12_bit),
        "twelve bits monochrome1.dcm": encode_dicom(4095 - frames_12_bit, "MONOCHROME1", **tags_12_bit),
        "interleaved.dcm": encode_dicom(rgb[None], "RGB"),
        "planar.dcm": encode_dicom(rgb[None], "RGB", PlanarConfiguration=1, PixelData=image.tobytes() * 3),
        "ybr.dcm": encode_dicom(ybr[None], "YBR_FULL"),
        "palette.dcm": encode_palette_dicom(image),
        "big endian palette.dcm": encode_palette_dicom(image, ">"),
        "segmented palette.dcm": encode_palette_dicom(image, segmented=True),
        "rle.dcm": encode_compressed_dicom(frames, uid.RLELossless),
        "rle ybr.dcm": encode_compressed_dicom(ybr[None], uid.RLELossless, "YBR_FULL"),
        "jpeg-ls.dcm": encode_compressed_dicom(frames, uid.JPEGLSLossless),
        "lossless jpeg.dcm": encode_encapsulated_dicom(frames, [encode_lossless_jpeg(image)], uid.JPEGLosslessSV1),
        "jpeg 2000.dcm": encode_encapsulated_dicom(rgb[None], [jpeg_2000], uid.JPEG2000Lossless, "YBR_RCT"),
        "ffv1.avi": encode_video([image], "avi", "ffv1", "bgr0"),
        "png.mov": encode_video([image], "mov", "png", "rgb24"),
    }


def decode_content(content, directory, indices=None):
    """Write `content` to a file in `directory`, and return its frames as stored, stacked into one array."""
    (directory / "scan").write_bytes(content)
    with open_decoder(directory / "scan") as decoder:
        frames = [image for _, image in decoder.iter_frames(indices)]
        assert indices is not None or len(frames) == decoder.frame_count
    return np.array(frames)


def render_screen(size_hw, *panes, patient_text="SECRET NAME 1987-06-15"):
    """Render a scanner's screen with a banner, a column of settings and a footer. Each pane is (image, origin_xy)."""
    height, width = size_hw
    screen = Image.new("L", (width, height))
    for image, origin_xy in panes:
        screen.paste(Image.fromarray(image), origin_xy)
    draw = ImageDraw.Draw(screen)
    font = ImageFont.load_default(height // 32)
    draw.rectangle((0, 0, width, height // 14), 70)
    draw.text((width // 4, 6), patient_text, 255, font)
    draw.multiline_text((4, height // 8), "Gn 2\nC7\nFF4", 255, font)
    draw.text((width // 4, height * 0.955), patient_text, 255, font)
    return np.array(screen)
