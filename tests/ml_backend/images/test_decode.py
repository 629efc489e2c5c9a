import io
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps, PngImagePlugin

from ml_backend.errors import ImageError
from ml_backend.images.decode import decode_image, encode_for_training, encode_jpeg
from tests.images import (
    QUADRANT_COLORS,
    encode_image,
    encode_rotated_image,
    is_upright_quadrant_image,
    make_orientation_exif,
    make_quadrant_image,
)

FORMATS_AND_MODES = [
    ("JPEG", "RGB", True),
    ("JPEG", "CMYK", False),
    ("PNG", "RGBA", True),
    ("PNG", "P", True),
    ("GIF", "P", True),
    ("BMP", "RGB", True),
    ("WEBP", "RGB", True),
    ("TIFF", "RGB", False),
    ("TIFF", "CMYK", False),
    ("TIFF", "LAB", False),
    ("HEIF", "RGB", False),
    ("AVIF", "RGB", False),
    ("JPEG2000", "RGB", False),
    ("PPM", "RGB", False),
    ("TGA", "RGB", False),
]


@pytest.mark.parametrize(("file_format", "mode", "is_browser_ready"), FORMATS_AND_MODES)
def test_formats_and_color_modes(file_format, mode, is_browser_ready):
    image = make_quadrant_image().quantize() if mode == "P" else make_quadrant_image().convert(mode)
    decoded = decode_image(encode_image(image, file_format), 32)
    assert decoded.image.mode == "RGB"
    assert is_upright_quadrant_image(decoded.image)
    assert decoded.is_browser_ready == is_browser_ready


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "TIFF", "HEIF", "AVIF"])
def test_exif_orientation_is_applied_once(file_format):
    decoded = decode_image(encode_rotated_image(file_format), 64)
    assert decoded.image.size == decoded.size == (96, 64)
    assert is_upright_quadrant_image(decoded.image)
    assert not decoded.is_browser_ready


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_read_as_pillow_reads_it(orientation):
    data = encode_image(make_quadrant_image(), exif=make_orientation_exif(orientation))
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert np.array_equal(decode_image(data, 64).image, expected)


XMP_ORIENTATION = b'<rdf:Description tiff:Orientation="6"/>'


@pytest.mark.parametrize(
    "data",
    [
        encode_image(make_quadrant_image(), "WEBP", exif=make_orientation_exif(6)),
        encode_image(make_quadrant_image(), "JPEG", xmp=XMP_ORIENTATION),
        encode_image(make_quadrant_image(), "WEBP", xmp=XMP_ORIENTATION),
    ],
    ids=["WebP EXIF", "JPEG XMP", "WebP XMP"],
)
def test_an_orientation_that_chromium_ignores_is_ignored(data):
    decoded = decode_image(data, 64)
    assert decoded.size == (96, 64)
    assert is_upright_quadrant_image(decoded.image)
    assert not decoded.is_browser_ready
    assert encode_for_training(data)[0] != data


@pytest.mark.parametrize(
    ("data", "suffix", "is_unchanged"),
    [
        (encode_image(make_quadrant_image(), "JPEG"), ".jpg", True),
        (encode_image(make_quadrant_image(), "PNG"), ".png", True),
        (encode_image(make_quadrant_image(), "GIF"), ".png", False),
        (encode_image(make_quadrant_image(), "JPEG2000"), ".png", False),
        (encode_image(Image.linear_gradient("L").convert("I;16")), ".png", False),
        (encode_rotated_image("JPEG"), ".jpg", False),
        (encode_rotated_image("HEIF"), ".jpg", False),
    ],
    ids=range(7),
)
def test_a_training_file_has_the_decoded_pixels(data, suffix, is_unchanged):
    encoded, actual_suffix = encode_for_training(data)
    assert (actual_suffix, encoded == data) == (suffix, is_unchanged)
    expected = np.asarray(decode_image(data, 1000).image, int)
    loaded = Image.open(io.BytesIO(encoded))
    assert np.abs(loaded.convert("RGB") - expected).mean() < 2
    assert not loaded.getexif()


def make_icc_profile(space, connection, tags):
    start = 132 + 12 * len(tags)
    table = body = b""
    for name, data in tags.items():
        table += name + struct.pack(">2I", start + len(body), len(data))
        body += data + bytes(-len(data) % 4)
    header = struct.pack(">I4xI", start + len(body), 0x2100000) + b"scnr" + space + connection
    header = (header.ljust(36, b"\0") + b"acsp").ljust(128, b"\0")
    return header + struct.pack(">I", len(tags)) + table + body


def pack_fixed_point(*numbers):
    return b"".join(struct.pack(">i", round(number * 65536)) for number in numbers)


def test_a_wide_gamut_profile_is_applied():
    primaries = {b"r": (0.7977, 0.288, 0), b"g": (0.1352, 0.7119, 0), b"b": (0.0313, 0, 0.8249)}
    tags = {
        name + b"XYZ": b"XYZ \0\0\0\0" + pack_fixed_point(*xyz) for name, xyz in primaries.items()
    }
    tags |= {name + b"TRC": b"curv" + struct.pack(">4xIH", 1, 461) for name in primaries}
    in_prophoto = Image.new("RGB", (8, 8), (138, 70, 39))
    image = decode_image(
        encode_image(in_prophoto, icc_profile=make_icc_profile(b"RGB ", b"XYZ ", tags)), 8
    ).image
    assert np.abs(np.subtract(image.getpixel((0, 0)), (202, 59, 41))).max() <= 2


def test_a_printers_profile_is_applied_and_a_damaged_one_is_not():
    # Short of all four inks at once, this printer makes everything the same gray.
    ramp = bytes(range(256))
    gray = bytes([128, 128, 128])
    black = bytes([0, 128, 128])
    table = (
        b"mft1\0\0\0\0\4\3\2\0"
        + pack_fixed_point(*np.eye(3).flat)
        + ramp * 4
        + gray * 15
        + black
        + ramp * 3
    )
    cmyk = make_quadrant_image().convert("CMYK")
    printer = make_icc_profile(b"CMYK", b"Lab ", {b"A2B0": table})
    image = decode_image(encode_image(cmyk, "JPEG", icc_profile=printer), 64).image
    assert np.abs(np.asarray(image, int) - 119).max() <= 2
    image = decode_image(encode_image(cmyk, "TIFF", icc_profile=printer[:140]), 64).image
    assert image.getpixel((0, 0)) == QUADRANT_COLORS[0]


@pytest.mark.parametrize("missing_bytes", [2, 40])
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"kind": "PNG"}, {"kind": "GIF"}])
def test_a_slightly_truncated_file_is_decoded(options, missing_bytes):
    noise = np.random.default_rng(0).integers(-9, 9, (200, 300, 3))
    photo = Image.fromarray(np.uint8(np.asarray(make_quadrant_image((300, 200))) + noise))
    assert is_upright_quadrant_image(
        decode_image(encode_image(photo, **{"kind": "JPEG"} | options)[:-missing_bytes], 64).image
    )


def test_megabytes_of_metadata_are_accepted():
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", "<edit/>" * 500_000, zip=True)
    assert is_upright_quadrant_image(
        decode_image(encode_image(make_quadrant_image(), pnginfo=text), 64).image
    )


@pytest.mark.parametrize("ink", [0, 255])
def test_a_drawing_on_a_transparent_background_stays_visible(ink):
    drawing = Image.new("LA", (8, 8), (ink, 0))
    drawing.paste((ink, 255), (0, 0, 4, 8))
    image = decode_image(encode_image(drawing), 8).image
    assert image.getpixel((0, 0))[0] == ink
    assert abs(image.getpixel((7, 0))[0] - ink) > 100


def test_an_animation_is_its_first_frame():
    frames = {"save_all": True, "append_images": [Image.new("RGB", (96, 64))]}
    decoded = decode_image(encode_image(make_quadrant_image(), "GIF", **frames), 32)
    assert is_upright_quadrant_image(decoded.image)
    assert not decoded.is_browser_ready


def test_a_large_jpeg_is_decoded_at_reduced_size():
    decoded = decode_image(encode_rotated_image(size=(4000, 3000)), 154)
    assert decoded.image.size == (500, 375)
    assert is_upright_quadrant_image(decoded.image)


def test_a_copy_is_small_and_has_no_metadata():
    copy = Image.open(
        io.BytesIO(encode_jpeg(decode_image(encode_rotated_image(size=(600, 400)), 400).image, 300))
    )
    assert (copy.format, copy.size, dict(copy.getexif())) == ("JPEG", (300, 200), {})
    assert is_upright_quadrant_image(copy)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "empty"),
        (b"<html>Log in</html>", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "not an image"),
        (encode_image(make_quadrant_image((400, 400)), "JPEG")[:1500], "damaged"),
        (b"P5 11000 11000 255\n", "100 megapixels"),
        (b"P5 90000 90000 255\n", "100 megapixels"),
    ],
    ids=range(6),
)
def test_a_bad_file_raises_with_the_cause(data, reason):
    with pytest.raises(ImageError, match=reason):
        decode_image(data, 32)


@pytest.mark.filterwarnings("ignore")
@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.sampled_from(["JPEG", "PNG", "TIFF", "WEBP"]), st.integers(0, 600), st.binary(max_size=2))
def test_corruption_gives_an_image_or_an_image_error(file_format, offset, corruption):
    data = encode_rotated_image(file_format, (16, 16))
    try:
        assert decode_image(data[:offset] + corruption + data[offset + 2 :], 8).image.mode == "RGB"
    except ImageError as error:
        assert str(error)
