import io

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

from ml_backend.errors import ImageError
from ml_backend.images.decode import decode_image
from ml_backend.images.scientific import render_array
from tests.images import encode_image, is_upright_quadrant_image, make_quadrant_image

# From 0 to 1, left to right.
RAMP = np.tile(np.linspace(0, 1, 64), (48, 1))


def encode_tiff(values, **options):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, values, **options)
    return buffer.getvalue()


def encode_rgb_tiff(values):
    return encode_tiff(values, photometric="rgb")


def decode_pixels(data):
    return np.asarray(decode_image(data, 64).image, int)


def is_full_ramp(row):
    return np.abs(row - 255 * RAMP[0]).max() <= 8


@pytest.mark.parametrize(
    ("file_format", "dtype", "white"),
    [("PNG", "u2", 4095), ("TIFF", "u2", 65535), ("TIFF", "i4", 100_000), ("TIFF", "f4", 1.0)],
)
def test_grayscale_keeps_its_shades(file_format, dtype, white):
    ramp = np.tile(np.linspace(0, white, 256), (4, 1)).astype(dtype)
    shades = decode_pixels(encode_image(Image.fromarray(ramp), file_format))[0, :, 0]
    assert np.abs(shades - np.arange(256)).max() <= 1


@pytest.mark.parametrize(
    ("encode", "dtype", "white"),
    [
        (imagecodecs.png_encode, "u2", 4095),
        (encode_rgb_tiff, "u2", 1023),
        (encode_rgb_tiff, "u2", 65535),
        (encode_rgb_tiff, "f4", 1),
    ],
)
@pytest.mark.parametrize("has_hot_pixel", [False, True])
def test_color_is_scaled_from_the_range_that_it_uses(encode, dtype, white, has_hot_pixel):
    values = (np.asarray(make_quadrant_image()) / 255 * white).astype(dtype)
    if has_hot_pixel:
        values[0, 0] = 65535
    decoded = decode_image(bytes(encode(values)), 64)
    assert np.abs(np.subtract(decoded.image, make_quadrant_image(), dtype=int))[1:].max() <= 1
    assert not decoded.is_browser_ready


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [
        ("u2", 100, 800),
        ("u2", 29_000, 30_000),
        (">u2", 100, 800),
        ("i2", -1000, -400),
        ("u4", 10**9, 10**9 + 1000),
        ("f2", 0, 0.01),
        ("f4", 293, 294),
        ("f8", 1e-12, 2e-12),
    ],
)
@pytest.mark.parametrize("outliers", [np.s_[0, 0], np.s_[2:9, 2:9], np.s_[:36]], ids=str)
def test_outliers_and_fill_values_do_not_hide_the_content(dtype, low, high, outliers):
    limits = np.finfo(dtype) if "f" in dtype else np.iinfo(dtype)
    for outlier in {limits.max, limits.min} if low > 100 or "u" not in dtype else {limits.max}:
        values = (low + RAMP * (high - low)).astype(dtype)
        values[outliers] = outlier
        assert is_full_ramp(decode_pixels(encode_tiff(values, compression="lzw"))[-1, :, 0])


def test_warm_pixels_of_any_value_do_not_hide_the_content():
    random = np.random.default_rng(0)
    values = np.uint16(100 + 700 * np.tile(RAMP, (8, 1)))
    is_warm = random.random(values.shape) < 0.02
    values[is_warm] = random.integers(800, 65535, is_warm.sum())
    assert is_full_ramp(np.median(decode_pixels(encode_tiff(values))[..., 0], axis=0))


@pytest.mark.parametrize(
    ("missing", "tag"),
    [(np.nan, "nan"), (np.inf, None), (-9999, None), (99, "99"), (-3e38, "-3e38")],
)
def test_missing_values_are_black(missing, tag):
    values = np.float32(100 + RAMP)
    values[:30] = missing
    pixels = decode_pixels(encode_tiff(values, extratags=[(42113, "s", 0, tag)] if tag else []))
    assert is_full_ramp(pixels[-1, :, 0])
    assert not pixels[:30].any()


def test_a_small_bright_object_keeps_its_detail():
    y, x = np.mgrid[-128:128, -128:128]
    noise = np.random.default_rng(0).normal(100, 3, x.shape)
    pixels = decode_pixels(encode_tiff(np.uint16(noise + 9000 * np.exp(-(x**2 + y**2) / 18))))
    assert pixels[0].max() < 5
    assert 100 < pixels[128, 131, 0] < 200 < pixels[128, 128, 0]


def test_thin_lines_on_a_flat_background_are_visible():
    values = np.full((48, 64), 500, np.uint16)
    values[10] = 510
    assert set(decode_pixels(encode_tiff(values))[9:12, 0, 0]) == {0, 255}


@pytest.mark.parametrize("band_count", [2, 3, 4, 5, 8])
@pytest.mark.parametrize(
    ("band_axis", "options"),
    [
        (2, {"photometric": "minisblack", "planarconfig": "contig"}),
        (0, {"photometric": "minisblack", "planarconfig": "separate"}),
        (0, {"imagej": True, "metadata": {"axes": "CYX"}}),
        (0, {"ome": True, "photometric": "minisblack", "metadata": {"axes": "CYX"}}),
        (0, {"photometric": "minisblack"}),
        (2, {"photometric": "minisblack"}),
    ],
)
def test_content_in_the_last_band_is_visible(band_count, band_axis, options):
    bands = [np.zeros_like(RAMP)] * (band_count - 1) + [0.01 * RAMP]
    pixels = decode_pixels(encode_tiff(np.stack(bands, band_axis, dtype="f4"), **options))
    assert pixels.shape == (48, 64, 3)
    assert (pixels[:, -1] - pixels[:, 0]).max() >= 127


def test_a_z_stack_is_its_middle_plane():
    stack = np.uint16([0 * RAMP, 900 * RAMP, 0 * RAMP])
    data = encode_tiff(stack, imagej=True, metadata={"axes": "ZYX"})
    assert is_full_ramp(decode_pixels(data)[0, :, 0])


def test_orientation_alpha_and_bigtiff():
    rotated = make_quadrant_image().transpose(Image.Transpose.ROTATE_90).convert("RGBA")
    values = np.asarray(rotated, np.uint16) * 257
    data = encode_tiff(values, bigtiff=True, extratags=[(274, "H", 1, 6)])
    decoded = decode_image(data, 64)
    assert decoded.size == (96, 64)
    assert is_upright_quadrant_image(decoded.image)


def test_a_truncated_tiff_is_reported():
    with pytest.raises(ImageError, match="damaged"):
        decode_image(encode_tiff(np.float32(RAMP))[:5000], 64)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@settings(derandomize=True, deadline=None, max_examples=60)
@given(arrays(st.sampled_from(["u2", "i4", "f4"]), st.tuples(*[st.integers(1, 5)] * 2)))
def test_scaling_preserves_the_order_of_any_values(values):
    shades = decode_pixels(encode_tiff(values))[..., 0]
    is_finite = np.isfinite(values)
    assert (np.diff(shades[is_finite][np.argsort(values[is_finite])]) >= 0).all()


def test_the_lookup_table_renders_as_floating_point_does():
    values = np.random.default_rng(0).integers(100, 4096, (80, 80, 1)).astype(np.uint16)
    images = [render_array(each, nodata=2000) for each in (values, values.astype(np.float64))]
    assert images[0].tobytes() == images[1].tobytes()
