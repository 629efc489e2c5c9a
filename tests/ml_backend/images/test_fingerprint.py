import hashlib
import io

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image

from ml_backend.images.fingerprint import compute_fingerprint

FORMATS = ["JPEG", "PNG", "WEBP", "TIFF", "HEIF", "AVIF"]

pillow_heif.register_heif_opener()


def encode_noise(image_format, seed=0, tags=None, **options):
    pixels = np.random.default_rng(seed).integers(0, 256, (48, 64, 3), np.uint8)
    if tags:
        exif = Image.Exif()
        exif.update({ExifTags.Base[name]: value for name, value in tags.items()})
        options["exif"] = exif.tobytes()
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, image_format, **options)
    return buffer.getvalue()


@pytest.mark.parametrize("image_format", FORMATS)
def test_metadata_does_not_change_the_fingerprint_and_pixels_do(image_format):
    plain = encode_noise(image_format)
    tagged = encode_noise(image_format, tags={"Artist": "Ada"}, xmp=b"<x>holiday</x>")
    assert tagged != plain
    assert compute_fingerprint(tagged) == compute_fingerprint(plain)
    assert compute_fingerprint(encode_noise(image_format, seed=1)) != compute_fingerprint(plain)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF", "HEIF", "AVIF"])
def test_a_rotated_picture_is_another_picture(image_format):
    rotated = encode_noise(image_format, tags={"Orientation": 6})
    assert compute_fingerprint(rotated) != compute_fingerprint(encode_noise(image_format))


def test_lossless_compression_and_jpeg_trailers_do_not_matter():
    progressive = encode_noise("JPEG", progressive=True)
    for first, second in (
        (encode_noise("PNG", compress_level=0), encode_noise("PNG", optimize=True)),
        (encode_noise("TIFF"), encode_noise("TIFF", compression="tiff_lzw")),
        (progressive, encode_noise("JPEG", progressive=True, comment=b"\xff\xd9") + b"a video"),
    ):
        assert compute_fingerprint(first) == compute_fingerprint(second)


def encode_tiff(samples):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, samples, photometric="rgb")
    return buffer.getvalue()


@pytest.mark.parametrize("encode", [imagecodecs.png_encode, encode_tiff])
def test_the_lowest_of_16_bits_counts(encode):
    samples = np.full((8, 8, 3), 1000, np.uint16)
    before = compute_fingerprint(bytes(encode(samples)))
    samples[3, 3, 1] += 1
    assert compute_fingerprint(bytes(encode(samples))) != before


def test_fingerprints_are_stable_across_releases():
    buffer = io.BytesIO()
    Image.new("L", (2, 1), 7).save(buffer, "PNG")
    expected = hashlib.sha256(b"(1, 2) uint8\x07\x071").hexdigest()[:32]
    assert compute_fingerprint(buffer.getvalue()) == expected


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.sampled_from(["JPEG", "PNG", "WEBP", "AVIF"]), st.integers(0, 700))
def test_truncated_files_of_different_pictures_stay_different(image_format, length):
    first, second = (encode_noise(image_format, seed)[:length] for seed in (0, 1))
    assert (compute_fingerprint(first) == compute_fingerprint(second)) == (first == second)
