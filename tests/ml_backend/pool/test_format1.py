"""The files in format1/ are the dump of a cache that the first release wrote, and its features.

Task n showed the picture n: from disk up to 10, and from a server from 11 to 13. File 10 is a copy
of 1, and 8 and 9 have the same size and time. Tasks 6 and 7 were deleted, and 7.bmp imported as 14.
"""

import os
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from ml_backend.embedding import PIXELS, find_model
from ml_backend.embedding.encoder import encode
from ml_backend.images.urls import build_local_url
from tests.images import decode_image_number, encode_numbered_image, run_file_server
from tests.ml_backend.pool.photos import Photos, decode_numbers

FIXTURE_DIRECTORY = Path(__file__).with_name("format1")
MODEL = replace(find_model(PIXELS, 2), recipe=1)
PICTURES = {task: task for task in range(1, 14)} | {10: 1, 14: 7}
LONG_AGO = {"Last-Modified": "Thu, 01 Jan 1970 00:00:00 GMT"}


@pytest.fixture
def photos(tmp_path):
    photos = Photos(tmp_path)
    for number in range(1, 11):
        photos.add(f"{number}.bmp", encode_numbered_image(PICTURES[number], "BMP"))
        os.utime(photos.root / f"{number}.bmp", (0, 8 if number == 9 else number))
    with run_file_server() as photos.server:
        for number in (11, 12, 13):
            photos.server.files[f"/{number}.bmp"] = (
                200,
                LONG_AGO,
                encode_numbered_image(number, "BMP"),
            )
            photos.studio.add(f"{photos.server.url}/{number}.bmp")
        photos.studio.delete_tasks(6, 7)
        photos.studio._clock = 2000
        photos.studio.add(build_local_url("7.bmp"))
        (store := photos.directory / "pixels-2px-v1").mkdir(parents=True)
        shutil.copy(FIXTURE_DIRECTORY / "features.f32", store)
        dump = (
            (FIXTURE_DIRECTORY / "pool.sql")
            .read_text()
            .replace("http://server.test", photos.server.url)
        )
        with closing(sqlite3.connect(store / "pool.sqlite")) as connection:
            connection.executescript(dump)
            for task, made in connection.execute("SELECT task_id, created_at FROM images"):
                photos.studio.stored.get(task, {})["created_at"] = made
        yield photos


def get_former_item(pool, task):
    return pool.get_item(pool.get_row_for_item(f"task:{task}"))


def get_former_pictures(pool):
    """Return the picture that a log of format 1 refers to by each task."""
    return {task: decode_numbers(pool)[pool.get_row_for_item(f"task:{task}")] for task in PICTURES}


def get_current_pictures(pool):
    return {
        task: decode_numbers(pool)[row] for task, _, row in pool.iter_images() if row is not None
    }


def test_rows_and_features_are_kept(photos, monkeypatch):
    encoded = []

    def record_encoded(model, data):
        vector = encode(model, data)
        encoded.append(decode_image_number(vector))
        return vector

    monkeypatch.setattr("ml_backend.pool.pool.encode", record_encoded)
    pool = photos.embed_pool(model=MODEL)
    assert photos.workers.encoded == []
    assert pool.get_features().tobytes() == (FIXTURE_DIRECTORY / "features.f32").read_bytes()
    assert (get_former_pictures(pool), pool.get_counts()) == (PICTURES, (12, 12, 0))
    assert encoded == [8, 9]  # Nothing else tells these two apart.
    assert all(
        get_former_item(pool, task) == pool.get_item_for_task(task)
        for task in get_current_pictures(pool)
    )
    assert get_former_item(pool, 10) == get_former_item(pool, 1)
    assert get_former_item(pool, 7) == get_former_item(pool, 14)
    assert len(set(pool.get_items(range(14)))) == 14
    assert (len(pool.get_removed_rows()), pool.get_duplicate_counts()) == (
        3,
        {pool.get_row_for_task(1): 2},
    )


def test_a_file_that_changed_since_is_not_bound_to_the_old_row(photos):
    for one, other in (("2.bmp", "3.bmp"), ("8.bmp", "9.bmp")):
        photos.swap_files(one, other)
    (photos.root / "4.bmp").write_bytes(encode_numbered_image(44, "BMP"))
    (photos.root / "5.bmp").touch()
    photos.server.files["/11.bmp"] = encode_numbered_image(111, "BMP")
    photos.server.files["/12.bmp"] = encode_numbered_image(12, "BMP")
    pool = photos.embed_pool(model=MODEL)
    assert get_former_pictures(pool) == PICTURES
    now = PICTURES | {2: 3, 3: 2, 4: 44, 8: 9, 9: 8, 11: 111}
    assert get_current_pictures(pool) == {task: now[task] for task in photos.studio.stored}
    for task, new_task in {2: 3, 3: 2, 5: 5, 8: 9, 9: 8, 12: 12}.items():
        assert get_former_item(pool, task) == pool.get_item_for_task(new_task)
    assert {pool.get_row_for_item(f"task:{task}") for task in (4, 11)} <= {*pool.get_removed_rows()}
    assert "copies" in pool.get_display_url(pool.get_row_for_task(4))


def test_it_opens_with_the_servers_down_and_binds_their_files_later(photos):
    files = photos.server.files
    photos.server.files = {}
    photos.server.files = dict.fromkeys(files, (503, {}, b""))
    photos.studio.down = True
    pool = photos.open_pool(model=MODEL)
    assert (get_former_pictures(pool), pool.get_counts()) == (PICTURES, (12, 12, 0))
    item = get_former_item(pool, 11)
    row = pool.get_row_for_task(11)

    photos.server.files = files
    photos.studio.down = False
    photos.studio.delete_tasks(11)
    (again,) = photos.studio.add(f"{photos.server.url}/11.bmp")
    pool = photos.embed_pool(model=MODEL)
    assert (pool.get_item_for_task(again), pool.get_row_for_task(again), pool.row_count) == (
        item,
        row,
        14,
    )


def test_without_the_old_cache_a_task_means_what_it_shows(photos):
    shutil.rmtree(photos.directory)
    pool = photos.embed_pool()
    assert get_former_item(pool, 1) == pool.get_item_for_task(1)
    assert pool.get_row_for_item("task:6") is None
    assert pool.get_row_for_item("task:11") == pool.get_row_for_task(11)


def test_with_a_new_recipe_a_changed_file_does_not_get_the_old_answers(photos):
    (photos.root / "4.bmp").write_bytes(encode_numbered_image(44, "BMP"))
    pool = photos.embed_pool(resolution=2)
    assert pool.model.recipe > MODEL.recipe
    assert get_former_item(pool, 3) == pool.get_item_for_task(3)
    assert get_former_item(pool, 4) != pool.get_item_for_task(4)
