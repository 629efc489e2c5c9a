import pytest

from ml_backend.errors import BfalError
from ml_backend.images.discovery import find_images
from tests.images import encode_image, make_quadrant_image


def test_images_are_listed_and_other_files_are_not(tmp_path):
    expected = ["a/b/IMG_1.JPG", "a/phone.HEIC", "download", "scan.Tif", "x.jpg/#1 & 50%?.png"]
    ignored = [".DS_Store", "a/._phone.HEIC", "Thumbs.db", "notes.txt", "clip.mov", ".git/x.png"]
    ignored += ["__MACOSX/a.jpg", "a/@eaDir/thumb.jpg", "$RECYCLE.BIN/old.jpg"]
    for name in expected + ignored:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(encode_image(make_quadrant_image()))
    (tmp_path / "README").write_text("Holiday photos")
    assert find_images(tmp_path) == expected


def test_links_are_followed_once_and_never_upwards(tmp_path):
    for name in ("photos/real/a.jpg", "elsewhere/b.jpg", "private.jpg"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    for name, target in {"again": "real", "more": "../elsewhere", "up": "..", "me": "me"}.items():
        (tmp_path / "photos" / name).symlink_to(target)
    assert find_images(tmp_path / "photos") == ["more/b.jpg", "real/a.jpg"]


def test_a_missing_or_empty_directory_is_reported(tmp_path):
    with pytest.raises(BfalError, match="nowhere is not a folder"):
        find_images(tmp_path / "nowhere")
    with pytest.raises(BfalError, match="no images in"):
        find_images(tmp_path)


def test_unsupported_formats_are_listed(tmp_path):
    names = ["1.2.840.1", "IM0001", "brain.nii.gz", "cells.czi", "scan.DCM"]
    for name in names:
        (tmp_path / name).write_bytes(bytes(128) + b"DICM")
    assert find_images(tmp_path) == names
