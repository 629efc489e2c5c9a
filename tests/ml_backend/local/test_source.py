import os

import pytest

from ml_backend.errors import BfalError
from ml_backend.images.urls import build_photo_url
from ml_backend.local import source
from ml_backend.local.source import find_changes


@pytest.fixture
def image_directory(tmp_path):
    """Twenty images, already imported, that differ in their sizes."""
    (image_directory := tmp_path / "photos").mkdir()
    for number in range(20):
        (image_directory / f"{number}.jpg").write_bytes(b"x" * number)
    scan_directory(image_directory).save_manifest()
    return image_directory


def scan_directory(image_directory, **options):
    return find_changes(image_directory, image_directory.with_name("imported.json"), **options)


def test_unchanged_directory_has_no_changes(image_directory):
    assert not scan_directory(image_directory).has_changes


def test_new_renamed_and_deleted_files_are_distinguished(image_directory):
    (image_directory / "new.jpg").write_bytes(b"x" * 99)
    (image_directory / "3.jpg").rename(image_directory / "three.jpg")
    (image_directory / "4.jpg").unlink()
    result = scan_directory(image_directory)
    assert (result.new, result.moved, result.gone) == (
        ["new.jpg"],
        {"3.jpg": "three.jpg"},
        ["4.jpg"],
    )


def test_equal_signatures_are_matched_by_file_name_only(image_directory):
    (image_directory / "same_size").mkdir()
    for name in "abcd":
        (image_directory / f"same_size/{name}.jpg").write_text(name)
        os.utime(image_directory / f"same_size/{name}.jpg", (0, 0))
    scan_directory(image_directory).save_manifest()
    (image_directory / "same_size/c.jpg").rename(image_directory / "same_size/x.jpg")
    (image_directory / "same_size/d.jpg").rename(image_directory / "same_size/y.jpg")
    (image_directory / "same_size").rename(image_directory / "moved")
    result = scan_directory(image_directory)
    assert result.moved == {"same_size/a.jpg": "moved/a.jpg", "same_size/b.jpg": "moved/b.jpg"}
    assert result.new == ["moved/x.jpg", "moved/y.jpg"]


def test_many_missing_images_require_forget_missing(image_directory):
    for number in range(3):
        (image_directory / f"{number}.jpg").unlink()
    with pytest.raises(BfalError, match=r"3 of 20 images are gone.*--forget-missing"):
        scan_directory(image_directory)
    assert scan_directory(image_directory, forget_missing=True).gone == ["0.jpg", "1.jpg", "2.jpg"]


def test_more_than_max_images_is_refused(image_directory, monkeypatch):
    monkeypatch.setattr(source, "MAX_IMAGES", 19)
    with pytest.raises(BfalError, match="19 images at most, not 20"):
        scan_directory(image_directory)


def test_copies_with_new_names_do_not_require_forget_missing(image_directory):
    for number in range(20):
        (image_directory / f"{number}.jpg").rename(copy := image_directory / f"copy {number}.jpg")
        os.utime(copy, (0, 0))
    result = scan_directory(image_directory).defer_removals()
    assert len(result.new) == len(result.gone) == 20


def test_renumbered_copies_are_counted_by_content(image_directory):
    def read_digests():
        return {
            build_photo_url(file.name): str(file.read_bytes()) for file in image_directory.iterdir()
        }

    before = read_digests()
    for file in image_directory.iterdir():
        file.unlink()
    # 0 to 2 are dropped, 3 to 19 get numbers from 5 on, and three are added.
    for number, size in [*zip(range(5, 22), range(3, 20), strict=True), (30, 97), (0, 98), (1, 99)]:
        (image_directory / f"{number}.jpg").write_bytes(b"x" * size)
        os.utime(image_directory / f"{number}.jpg", (0, 0))
    assert scan_directory(image_directory).count_by_content(before, read_digests()) == (3, 17, 3)
    assert scan_directory(image_directory).count_by_content({}, {}) == (3, 0, 3)


def test_deferred_removal_is_reported_at_the_next_start(image_directory):
    (image_directory / "4.jpg").unlink()
    result = scan_directory(image_directory).defer_removals()
    assert not result.has_changes
    result.save_manifest()
    assert scan_directory(image_directory).gone == ["4.jpg"]
