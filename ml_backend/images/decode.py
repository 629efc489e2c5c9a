"""Decode image files to upright 8-bit sRGB, at no higher resolution than the caller needs."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pillow_heif
from PIL import (
    ExifTags,
    Image,
    ImageCms,
    ImageFile,
    ImageStat,
    PngImagePlugin,
    UnidentifiedImageError,
)

from ml_backend.errors import ImageError, TooManyPixelsError
from ml_backend.images import scientific

# Counted after a JPEG's reduced-size decoding, so a 200-megapixel phone photo passes.
MAX_PIXELS = 100_000_000
# Beyond these limits a browser gets a copy, since annotators would wait for the original.
MAX_BROWSER_BYTES = 1_000_000
MAX_BROWSER_PIXELS = 4_000_000
# An image is never reduced below this short side, which is enough for any copy.
MIN_REDUCED_SIDE = 1000
# The short side to request for full resolution. It reduces only images of over 140 megapixels.
MAX_DECODE_SIDE = 6000

# Not every format that Pillow supports: some start external programs.
_FORMATS = "JPEG PNG WEBP GIF BMP TIFF AVIF HEIF JPEG2000 PPM ICO TGA".split()  # noqa: SIM905
_JPEG_FORMATS = {"JPEG", "MPO"}
_JPEG_END_MARKER = b"\xff\xd9"
_BROWSER_FORMATS = {*_JPEG_FORMATS, "PNG", "WEBP", "GIF", "BMP"}
# The formats that torchvision, Hugging Face Datasets and Ultralytics all load.
_TRAINING_SUFFIXES = {"JPEG": ".jpg", "MPO": ".jpg", "PNG": ".png", "BMP": ".bmp", "WEBP": ".webp"}
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# The EXIF orientations that exchange width and height.
TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)

pillow_heif.register_heif_opener()
Image.MAX_IMAGE_PIXELS = 4 * MAX_PIXELS
# Photo editors leave megabytes of history in a PNG. Pillow's limit on the total of its text stays.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY

# Content that is brighter than this on average gets a dark background.
MAX_BRIGHTNESS_ON_WHITE = 230


@dataclass(frozen=True)
class DecodedImage:
    image: Image.Image
    # The width and height of the upright image at full resolution.
    size: tuple[int, int]
    # Pillow's name of the file format. None if Pillow did not read the file.
    format: str | None
    # Whether any reader that converts the file to RGB gets these pixels, ICC profile aside.
    is_plain: bool
    has_color_profile: bool
    # Whether a browser shows the file quickly, and with these pixels.
    is_browser_ready: bool
    is_slow_to_decode: bool


class ImageHeader(NamedTuple):
    """An image's stored size and its EXIF orientation, from 1 to 8."""

    size: tuple[int, int]
    display_orientation: int  # the one that browsers and bfal apply
    metadata_orientation: int  # from any EXIF or XMP block, which other tools may apply


def decode_image(data: bytes, side: int) -> DecodedImage:
    """Decode the image file `data`, or raise ImageError with the cause.

    A large image is reduced by a whole factor that leaves at least `side` pixels on its short side.
    """
    if not data:
        raise ImageError("the file is empty")
    with _translate_errors():
        return _decode_image(data, side)


def read_header(path: Path) -> ImageHeader:
    """Read the size and orientation of the image at `path`, or raise ImageError."""
    with _translate_errors():
        try:
            with Image.open(path, formats=_FORMATS) as image:
                orientations = get_display_orientation(image), _get_metadata_orientation(image)
                if image.format != "TIFF":
                    return ImageHeader(image.size, *orientations)
                # Pillow reports a TIFF's size with the orientation already applied.
                orientation = orientations[1]
                return ImageHeader(orient_size(image.size, orientation), orientation, orientation)
        except UnidentifiedImageError:
            return ImageHeader(decode_image(path.read_bytes(), 1).size, 1, 1)


def encode_jpeg(image: Image.Image, side: int) -> bytes:
    """Encode `image` as a JPEG without metadata that fits in a square of `side` pixels."""
    reduced = image.copy()
    reduced.thumbnail((side, side))
    buffer = io.BytesIO()
    reduced.save(buffer, "JPEG", quality=80, comment=b"")
    return buffer.getvalue()


def encode_for_training(data: bytes) -> tuple[bytes, str]:
    """Return a file from which training loaders get the pixels that bfal does, and its suffix.

    That is `data` itself where possible, otherwise a JPEG for a lossy format, or else a PNG.
    """
    if _is_plain_jpeg(data):
        return data, ".jpg"
    decoded = decode_image(data, MAX_DECODE_SIDE)
    if decoded.is_plain and not decoded.has_color_profile and decoded.format in _TRAINING_SUFFIXES:
        return data, _TRAINING_SUFFIXES[decoded.format]
    buffer = io.BytesIO()
    if decoded.format in (*_JPEG_FORMATS, "HEIF", "AVIF"):
        decoded.image.save(buffer, "JPEG", quality=95, subsampling="4:4:4")
        return buffer.getvalue(), ".jpg"
    decoded.image.save(buffer, "PNG", compress_level=3)
    return buffer.getvalue(), ".png"


def get_display_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation that Chromium applies to an opened image that is not yet loaded.

    Label Studio's coordinates refer to the image as the browser shows it. Chromium ignores XMP, the
    EXIF of a WebP file, and a PNG's EXIF that follows the pixel data. The result is 1 for TIFF and
    HEIC, which Pillow orients while it loads them.
    """
    if image.format == "WEBP" or not image.info.get("exif"):
        return 1
    with suppress(Exception):  # Damaged metadata must not make the image unreadable.
        exif = Image.Exif()
        exif.load(image.info["exif"])
        return _get_orientation_tag(exif)
    return 1


def orient_size(size: tuple[int, int], orientation: int) -> tuple[int, int]:
    """Return the width and height that an image of `size` has after an EXIF `orientation`."""
    return (size[1], size[0]) if orientation in TRANSPOSING_ORIENTATIONS else size


def _is_plain_jpeg(data: bytes) -> bool:
    """Return whether the markers alone show a complete, upright sRGB or gray JPEG.

    Decoding a photo to find that out takes ten times as long as copying it.
    """
    if not (data.startswith(b"\xff\xd8") and data.endswith(_JPEG_END_MARKER)):
        return False
    with _translate_errors():
        image = _open_image(data)
        return (
            image.mode in ("RGB", "L")
            and _get_metadata_orientation(image) == 1
            and not build_srgb_transform(image.info.get("icc_profile"), "RGB")
        )


def _decode_image(data: bytes, side: int) -> DecodedImage:
    is_tiff = data.startswith(_TIFF_SIGNATURES)
    image = (is_tiff and scientific.read_scientific_tiff(data, MAX_PIXELS)) or _open_image(data)
    file_format = image.format
    orientation = get_display_orientation(image)
    size = orient_size(image.size, orientation)
    is_jpeg = file_format in _JPEG_FORMATS
    is_animated = not is_jpeg and getattr(image, "is_animated", False)
    if is_jpeg:
        image.draft(None, (side, side))
    if image.width * image.height > MAX_PIXELS:
        raise TooManyPixelsError(MAX_PIXELS)

    is_16_bit_png = file_format == "PNG" and data[24] == 16  # the bit depth in the IHDR chunk
    image, is_complete = _load_pixels(image, data, side)
    profile = image.info.get("icc_profile")
    is_plain = is_complete and not is_animated and _get_metadata_orientation(image) == 1
    if image.mode.startswith(("I", "F")):
        image = scientific.render_array(np.asarray(image)[..., None])
        is_plain = False
    elif is_16_bit_png and is_complete:
        image = scientific.read_16_bit_png(data)
        is_plain = False
    image, matches_browser = convert_to_rgb(image, profile)
    is_plain = is_plain and matches_browser and file_format in _BROWSER_FORMATS

    # Averaging blocks is much faster than resizing.
    factor = min(image.size) // max(side, MIN_REDUCED_SIDE)
    if factor > 1:
        image = image.reduce(factor)
    if transform := build_srgb_transform(profile, "RGB"):
        image = transform.apply(image)
    # Both calls detach the image from its file, whose reader may still use `info`.
    image = image.transpose(_TRANSPOSES[orientation]) if orientation != 1 else image.copy()
    image.info = {}

    pixel_count = size[0] * size[1]
    is_small = len(data) <= MAX_BROWSER_BYTES and pixel_count <= MAX_BROWSER_PIXELS
    return DecodedImage(
        image,
        size,
        file_format,
        is_plain,
        has_color_profile=transform is not None,
        is_browser_ready=is_plain and is_small,
        is_slow_to_decode=not is_jpeg and pixel_count > MAX_BROWSER_PIXELS // 4,
    )


def _open_image(data: bytes) -> ImageFile.ImageFile:
    return Image.open(io.BytesIO(data), formats=_FORMATS)


def _load_pixels(image: Image.Image, data: bytes, side: int) -> tuple[Image.Image, bool]:
    """Load `image`, and return it and whether its file `data` is complete.

    Like a browser, this accepts a truncated file, provided that three quarters of its rows remain.
    """
    try:
        image.load()
        return image, True
    except OSError as error:
        if "truncated" not in str(error).lower() or image.format not in _BROWSER_FORMATS:
            raise
    if image.format in _JPEG_FORMATS:
        # With the end marker restored, the decoder fills the missing rows with gray.
        partial = _open_image(data + _JPEG_END_MARKER)
        partial.draft(None, (side, side))
        fill_value = 128
    else:
        # Pillow keeps the decoded rows only in memory that was allocated beforehand.
        partial = _open_image(data)
        partial.load_prepare()
        with suppress(OSError):
            partial.load()
        partial.tile = []
        fill_value = 0
    lower_half = np.asarray(partial).reshape(partial.height, -1)[partial.height // 2 :]
    if (lower_half == fill_value).all(axis=1).mean() > 0.5:
        raise ImageError("the image is damaged (the file is truncated)")
    return partial, False


def _get_metadata_orientation(image: Image.Image) -> int:
    """Return the orientation that Pillow finds in the EXIF or XMP that it has read so far."""
    with suppress(Exception):
        # PNG overrides `getexif` to decode the pixels first.
        return _get_orientation_tag(Image.Image.getexif(image))
    return 1


def _get_orientation_tag(exif: Image.Exif) -> int:
    orientation = int(exif.get(ExifTags.Base.Orientation, 1))
    return orientation if orientation in _TRANSPOSES else 1


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Convert the decoders' exceptions, which can be of any type, to ImageError."""
    try:
        yield
    except ImageError:
        raise
    except UnidentifiedImageError:
        raise ImageError("it is not an image in a supported format") from None
    except Image.DecompressionBombError:
        raise TooManyPixelsError(MAX_PIXELS) from None
    except Exception as error:
        raise ImageError(f"the image is damaged ({' '.join(str(error).split())[:200]})") from None


def convert_to_rgb(image: Image.Image, profile: bytes | None) -> tuple[Image.Image, bool]:
    """Return `image` in mode RGB, and whether a browser would show the same colors.

    Transparency gets a plain background. `profile` is applied only to a CMYK image.
    """
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
        if alpha.getextrema() != (255, 255):
            visible = ImageStat.Stat(image.convert("L"), alpha)
            is_bright = visible.count[0] and visible.mean[0] > MAX_BRIGHTNESS_ON_WHITE
            background = Image.new("RGB", image.size, "dimgray" if is_bright else "white")
            background.paste(image, mask=alpha)
            return background, False
    if image.mode == "CMYK" and (transform := build_srgb_transform(profile, "CMYK")):
        return transform.apply(image), False
    matches_browser = image.mode not in ("CMYK", "LAB")
    return (image if image.mode == "RGB" else image.convert("RGB")), matches_browser


@lru_cache(16)
def build_srgb_transform(profile: bytes | None, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the transform to sRGB for images of `mode` that have the ICC `profile`.

    Returns None if the profile is missing, already sRGB, damaged, or for another mode.
    """
    if not profile:
        return None
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if (source.profile.profile_description or "").startswith("sRGB IEC"):
            return None
        srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB"))
        return ImageCms.ImageCmsTransform(source, srgb, mode, "RGB")
    except OSError, ValueError, TypeError, ImageCms.PyCMSError:
        return None
