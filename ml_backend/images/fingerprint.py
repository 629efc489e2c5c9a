"""A hash of the picture in an image file, which the file's metadata does not change.

Lossless formats are identified by their stored samples. Lossy formats are identified by their
compressed data, because decoders differ in rounding, and a JPEG is seldom decoded at full size.
Fingerprints are stored with projects, so they use nothing that `decode` may change.
"""

import hashlib
import io
import re
import struct
from collections.abc import Buffer, Iterator

import numpy as np
from PIL import ExifTags, Image

# Larger images are not decoded here.
MAX_SAMPLE_BYTES = 800_000_000

_JPEG_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")
_JPEG_END = 0xD9
_JPEG_METADATA = {*range(0xE0, 0xF0), 0xFE}  # APP0 to APP15, and COM
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_WEBP_PICTURE_CHUNKS = (b"VP8 ", b"VP8L", b"ALPH", b"ANMF")
_HEIF_METADATA_ITEMS = (b"Exif", b"mime", b"uri ")
_HEIF_TRANSFORMS = (b"irot", b"imir", b"clap")


def compute_fingerprint(data: bytes) -> str:
    """Return 32 hex digits that are equal for files with the same pixels and orientation.

    A file that cannot be parsed gets the hash of all its bytes.
    """
    digest = hashlib.sha256()
    try:
        for part in _iter_picture_parts(data):
            digest.update(part)
    except Exception:  # Parsers report damaged files with errors of every type.
        digest = hashlib.sha256(data)
    return digest.hexdigest()[:32]


def _iter_picture_parts(data: bytes) -> Iterator[Buffer]:
    if data.startswith(b"\xff\xd8"):
        yield from _iter_jpeg_segments(data)
        yield _get_orientation(Image.open(io.BytesIO(data), formats=["JPEG"]))
    elif data.startswith(_TIFF_SIGNATURES):
        yield from _iter_tiff_samples(data)
    elif data[8:12] == b"WEBP":
        yield from _iter_webp_chunks(data)
    elif data[4:8] == b"ftyp":
        yield from _iter_heif_items(data)
    else:
        yield from _iter_lossless_samples(data)


def _get_orientation(image: Image.Image) -> bytes:
    exif = Image.Exif()
    exif.load(image.info.get("exif", b""))
    orientation = exif.get(ExifTags.Base.Orientation, 1)
    return b"%d" % (orientation if orientation in range(2, 9) else 1)


def _iter_jpeg_segments(data: bytes) -> Iterator[Buffer]:
    """Yield the tables and scans of the first picture in a JPEG file."""
    view = memoryview(data)
    start = _find_jpeg_marker(data, 2)
    while (marker := data[start + 1]) != _JPEG_END:
        (length,) = struct.unpack_from(">H", data, start + 2)
        # A scan's data follows its header, up to the next marker.
        end = _find_jpeg_marker(data, start + 2 + length)
        if marker not in _JPEG_METADATA:
            yield view[start:end]
        start = end


def _find_jpeg_marker(data: bytes, offset: int) -> int:
    match = _JPEG_MARKER.search(data, offset)
    if match is None:
        raise ValueError("the JPEG file has no end marker")
    return match.start()


def _iter_lossless_samples(data: bytes) -> Iterator[Buffer]:
    image = Image.open(io.BytesIO(data), formats=["PNG", "BMP", "GIF"])
    if 4 * image.width * image.height > MAX_SAMPLE_BYTES:
        raise ValueError("the image is too large")
    if image.format == "PNG" and data[24] == 16:
        # Pillow would drop the lower 8 bits of color samples.
        import imagecodecs

        samples = imagecodecs.png_decode(data)
    elif image.mode == "P" or "transparency" in image.info:
        samples = np.asarray(image.convert("RGBA"))
    else:
        samples = np.asarray(image)
    yield from _iter_array_parts(samples)
    yield _get_orientation(image)


def _iter_tiff_samples(data: bytes) -> Iterator[Buffer]:
    import tifffile

    with tifffile.TiffFile(io.BytesIO(data)) as tiff:
        series = tiff.series[0]
        if series.nbytes > MAX_SAMPLE_BYTES:
            raise ValueError("the image is too large")
        page = series.keyframe
        yield from _iter_array_parts(series.asarray())
        yield b"%d %d" % (page.photometric, page.tags.valueof("Orientation", 1))
        if page.colormap is not None:
            yield from _iter_array_parts(page.colormap)


def _iter_array_parts(samples: np.ndarray) -> Iterator[Buffer]:
    yield f"{samples.shape} {samples.dtype.name}".encode()
    # Pillow stores True as 255, and NumPy as 1.
    yield (samples != 0 if samples.dtype == bool else np.ascontiguousarray(samples)).data


def _iter_webp_chunks(data: bytes) -> Iterator[Buffer]:
    """Yield the chunks that hold pixels. Browsers ignore the orientation of a WebP file."""
    chunks = []
    start = 12
    while start < len(data):
        name, length = struct.unpack_from("<4sI", data, start)
        if name in _WEBP_PICTURE_CHUNKS:
            chunks.append(data[start : start + 8 + length])
        start += 8 + length + length % 2
    if not chunks:
        raise ValueError("the WebP file has no picture")
    yield from chunks


def _iter_heif_items(data: bytes) -> Iterator[Buffer]:
    """Yield the coded images and the transforms of a HEIC or AVIF file (ISO/IEC 23008-12)."""
    boxes = dict(_iter_boxes(dict(_iter_boxes(memoryview(data)))[b"meta"][4:]))
    item_list = boxes[b"iinf"]
    metadata_ids = set()
    for _, entry in _iter_boxes(item_list[8 if item_list[0] else 6 :]):
        item_id, item_type = struct.unpack_from(">I2x4s" if entry[0] > 2 else ">H2x4s", entry, 4)
        if item_type in _HEIF_METADATA_ITEMS:
            metadata_ids.add(item_id)
    extents = [
        data[offset : offset + length]
        for item_id, offset, length in sorted(_iter_heif_extents(boxes[b"iloc"]))
        if item_id not in metadata_ids
    ]
    if not extents or not all(extents):
        raise ValueError("the HEIF file does not locate its picture")
    yield from extents
    properties = _iter_boxes(dict(_iter_boxes(boxes[b"iprp"]))[b"ipco"])
    yield from (name + content for name, content in properties if name in _HEIF_TRANSFORMS)


def _iter_boxes(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    """Yield the type and the content of each box of an ISO base media file."""
    while len(data) >= 8:
        size, name = struct.unpack_from(">I4s", data)
        header_size = 8
        if size == 1:
            (size,) = struct.unpack_from(">Q", data, 8)
            header_size = 16
        size = size or len(data)
        yield name, data[header_size:size]
        data = data[size:]


def _iter_heif_extents(location_box: memoryview) -> Iterator[tuple[int, int, int]]:
    """Yield (item id, offset, length) for each extent that an `iloc` box locates in the file."""
    stream = io.BytesIO(location_box)

    def read_integer(size: int) -> int:
        (field,) = struct.unpack(f"{size}s", stream.read(size))
        return int.from_bytes(field)

    version = read_integer(4) >> 24
    offset_size, length_size = divmod(read_integer(1), 16)
    base_offset_size, index_size = divmod(read_integer(1), 16)
    id_size = 4 if version > 1 else 2
    for _ in range(read_integer(id_size)):
        item_id = read_integer(id_size)
        construction_method = read_integer(2 if version else 0)
        read_integer(2)  # data_reference_index
        base_offset = read_integer(base_offset_size)
        for _ in range(read_integer(2)):
            read_integer(index_size if version else 0)
            offset = base_offset + read_integer(offset_size)
            length = read_integer(length_size)
            if construction_method == 0:
                yield item_id, offset, length
