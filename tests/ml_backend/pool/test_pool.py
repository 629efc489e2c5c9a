import base64
import io
import os
import sqlite3
import sys
from contextlib import closing

import numpy as np
import pytest
from PIL import Image

from ml_backend.errors import BfalError
from ml_backend.images.urls import build_local_url, parse_local_path
from tests.e2e.helpers import wait_until
from tests.images import (
    encode_image,
    encode_numbered_image,
    encode_rotated_image,
    is_upright_quadrant_image,
    make_quadrant_image,
    run_file_server,
)
from tests.ml_backend.pool.photos import InlineWorkers, Photos, decode_numbers


@pytest.fixture
def photos(tmp_path):
    return Photos(tmp_path)


def test_rows_are_shuffled_and_belong_to_their_tasks(photos):
    photos.add_numbered(200)
    pool = photos.embed_pool()
    assert pool.get_counts() == (200, 200, 0)
    assert decode_numbers(pool) == pool.get_task_ids().tolist()
    assert {task_id // 51 for task_id in pool.get_task_ids()[:20]} == {0, 1, 2, 3}
    assert all(
        pool.get_task_id(row) == id and pool.get_row_for_task(id) == row
        for id, _, row in pool.iter_images()
    )
    assert np.array_equal(pool.get_features(150), pool.get_features()[150:])
    assert np.array_equal(
        pool.encode_image(pool.fetch_image(7)), pool.get_features()[pool.get_row_for_task(7)]
    )
    assert pool.get_row_for_task(999) is pool.get_row_for_task(10**30) is None


def test_it_resumes_without_repeating_or_trusting_a_torn_write(photos):
    photos.add_numbered(100)
    first = photos.open_pool()
    with closing(first.embed_all(InlineWorkers())) as progress:
        assert next(progress).embedded == 32
    with (photos.directory / first.identity / f"{first.identity}.features").open("ab") as file:
        file.write(b"half a row")
    pool = photos.embed_pool()
    assert len(photos.workers.urls) == 68
    assert decode_numbers(pool) == pool.get_task_ids().tolist()


def test_another_model_gets_its_own_features_and_the_first_are_kept(photos):
    photos.add_numbered(3)
    assert photos.embed_pool().get_features().shape == (3, 192)
    assert photos.embed_pool(resolution=2).get_features().shape == (3, 12)
    assert photos.embed_pool().get_features().shape == (3, 192)
    assert photos.workers.urls == []


def test_unreadable_images_are_listed_and_retried_at_the_next_start(photos):
    photos.add_numbered(2)
    broken = photos.add("broken.jpg", b"not a photo")
    pool = photos.embed_pool()
    assert pool.get_counts() == (3, 2, 1)
    assert pool.get_unreadable_images() == [
        (broken, build_local_url("broken.jpg"), "it is not an image in a supported format")
    ]
    (photos.root / "broken.jpg").write_bytes(encode_numbered_image(3))
    assert photos.embed_pool().get_counts() == (3, 3, 0)


def test_a_reused_task_id_is_another_image(photos):
    photos.add_numbered(3)
    old_row = photos.embed_pool().get_row_for_task(3)
    photos.studio.delete_tasks(3)
    assert photos.add("new.png", encode_numbered_image(9)) == 3
    pool = photos.embed_pool()
    assert (pool.get_counts(), pool.get_removed_rows(), pool.get_row_for_task(3)) == (
        (3, 3, 0),
        [old_row],
        3,
    )
    assert (decode_numbers(pool)[old_row], decode_numbers(pool)[3]) == (3, 9)


def test_prioritized_images_come_first(photos):
    photos.add_numbered(100)
    pool = photos.open_pool()
    pool.prioritize_tasks(range(1, 33))
    list(pool.embed_all(InlineWorkers()))
    assert sorted(pool.get_task_ids()[:32]) == list(range(1, 33))


def test_background_sync_survives_failures_and_follows_the_project(photos):
    photos.add_numbered(3)
    photos.studio.down = True
    changes = []
    pool = photos.open_pool()
    with run_file_server() as server:
        replies = iter([(503, {}, b""), encode_numbered_image(4)])
        server.files["/4"] = lambda _: next(replies)
        pool.start(lambda: changes.append(pool.get_counts()))
        try:
            assert "no reply" in wait_until("the problem", lambda: pool.problem)
            photos.studio.add(f"{server.url}/4")
            photos.studio.down = False
            wait_until("all four", lambda: (4, 4, 0) in changes)
            photos.studio.delete_tasks(2)
            pool.request_sync()
            wait_until("the deletion", lambda: (3, 3, 0) in changes)
        finally:
            pool.stop()
    assert pool.problem is None
    assert pool.get_removed_rows() == [pool.get_row_for_task(2)]
    assert [task_id for task_id, *_ in pool.iter_images()] == [1, 3, 4]
    assert all(counts.unreadable == 0 for counts in changes)


def test_a_server_leaves_the_work_to_bfal_embed_and_sees_its_rows(photos):
    photos.add_numbered(100)
    server = photos.open_pool()
    workers = InlineWorkers()
    changes = []
    progress = photos.open_pool().embed_all(workers)
    next(progress)
    server.start(lambda: changes.append(server.row_count))
    try:
        wait_until("the first batch", lambda: changes == [32])
        list(progress)
        wait_until("the rest", lambda: changes[-1] == 100)
    finally:
        server.stop()
    assert len(workers.urls) == 100
    assert decode_numbers(server) == server.get_task_ids().tolist()


def test_the_browser_gets_the_original_or_a_copy_with_its_name(photos):
    plain = photos.add("plain.png", encode_image(make_quadrant_image()))
    others = [
        photos.add("IMG_1.HEIC", encode_rotated_image("HEIF")),
        photos.add("big.jpg", encode_image(make_quadrant_image((2400, 1800)), "JPEG")),
        photos.add("scan.tif", encode_image(make_quadrant_image((1500, 1000)), "TIFF")),
    ]
    if sys.platform == "linux":
        others.append(
            photos.add(os.fsdecode(b"caf\xe9.png"), encode_image(make_quadrant_image((60, 40))))
        )
    pool = photos.embed_pool()
    # Slow formats are copied while they are embedded.
    assert [copy.name[-12:] for copy in photos.root.glob("copies/*/*")] == ["scan.tif.jpg"]
    assert pool.get_display_url(pool.get_row_for_task(plain)) == build_local_url("plain.png")
    assert "IMG_1.HEIC" in pool.get_display_url(pool.get_row_for_task(others[0]))
    for row in map(pool.get_row_for_task, others):
        with Image.open(photos.root / parse_local_path(pool.get_display_url(row))) as copy:
            assert copy.format == "JPEG"
            assert copy.width <= 1000
            assert is_upright_quadrant_image(copy)
        assert is_upright_quadrant_image(Image.open(io.BytesIO(pool.get_thumbnail(row))))


def test_without_a_document_root_copies_are_inline_and_a_busy_server_stops_nothing(photos):
    with run_file_server() as server:
        server.files = {
            "/a.jpg": encode_rotated_image(size=(900, 600)),
            "/b.jpg": encode_rotated_image(),
        }
        photos.studio.add(f"{server.url}/a.jpg", f"{server.url}/b.jpg")
        pool = photos.embed_pool(document_root=None)
        server.files["/b.jpg"] = (503, {}, b"")
        for small, width in ((False, 720), (True, 256)):
            header, body = pool.get_display_url(pool.get_row_for_task(1), small).split(",")
            assert header == "data:image/jpeg;name=a.jpg;base64"
            assert Image.open(io.BytesIO(base64.b64decode(body))).width == width
        assert pool.get_display_url(pool.get_row_for_task(2)) == f"{server.url}/b.jpg"


def test_a_damaged_or_newer_cache_is_refused_with_a_remedy(photos):
    photos.add_numbered(2)
    cache_directory = photos.directory / photos.embed_pool().identity
    os.truncate(cache_directory / f"{cache_directory.name}.features", 10)
    with pytest.raises(BfalError, match="to embed again"):
        photos.open_pool()
    with closing(sqlite3.connect(cache_directory / "pool.sqlite")) as connection:
        connection.execute("PRAGMA user_version = 99")
    with pytest.raises(BfalError, match="format 99"):
        photos.open_pool()
