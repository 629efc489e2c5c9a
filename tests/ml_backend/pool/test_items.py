import hashlib
import io
import os
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from ml_backend.errors import ImageReplacedError
from ml_backend.images import fetch
from ml_backend.images.urls import build_local_url, parse_local_path
from ml_backend.pool import file_watcher, intake
from ml_backend.pool.options import build_pool
from ml_backend.settings import Options, Settings
from tests.e2e.helpers import wait_until
from tests.images import add_png_text, encode_numbered_image, run_file_server
from tests.ml_backend.pool.photos import Photos, decode_numbers

OPEN = {"Access-Control-Allow-Origin": "*"}


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.setattr(file_watcher, "MIN_INTERVAL_SECONDS", 0.02)
    monkeypatch.setattr(file_watcher, "MAX_CPU_FRACTION", 1)
    monkeypatch.setattr(intake, "MAX_SILENT_FAILURES", 1)
    return Photos(tmp_path)


@contextmanager
def run_pool(pool):
    pool.start()
    try:
        yield pool
    finally:
        pool.stop()


def get_red_value(data):
    return Image.open(io.BytesIO(data)).getpixel((0, 0))[0]


ACTIONS = ["add", "overwrite", "swap", "rename", "delete", "import again", "start"]


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.tuples(st.sampled_from(ACTIONS), st.integers(0, 5), st.integers(1, 6))))
def test_each_picture_keeps_its_item_and_row_whatever_happens_to_files_and_tasks(actions):
    with tempfile.TemporaryDirectory() as directory:
        photos = Photos(Path(directory))
        item_by_picture = {}
        studio = photos.studio
        root = photos.root
        start = [("add", 0, 1), ("add", 0, 2), ("start", 0, 0)]
        for step, (action, which, number) in enumerate([*start, *actions, start[-1]]):
            files = {
                id: parse_local_path(task["data"]["image"]) for id, task in studio.stored.items()
            }
            task, other = (list(files or [0])[n % max(len(files), 1)] for n in (which, number))
            if action in ("add", "overwrite") or not files:
                name = files[task] if files and action == "overwrite" else f"{step}"
                if name not in files.values():
                    studio.add(build_local_url(name))
                (root / name).write_bytes(encode_numbered_image(number, "BMP"))
                os.utime(root / name, (0, 0))  # The same size and time for all.
            elif action == "swap" and task != other:
                photos.swap_files(files[task], files[other])
            elif action == "rename":
                (root / files[task]).rename(root / f"{step}")
                studio.edit_url(task, build_local_url(f"{step}"))
            elif action == "delete":
                studio.delete_tasks(task)
            elif action == "import again":
                studio.delete_tasks(*files)
                studio.add(*map(build_local_url, reversed(files.values())))
            elif action == "start":
                pool = photos.embed_pool()
                assert pool.get_counts() == (len(files), len(files), 0)
                for task, name in files.items():
                    picture = get_red_value((root / name).read_bytes())
                    row = pool.get_row_for_task(task)
                    assert decode_numbers(pool)[row] == picture
                    assert item_by_picture.setdefault(picture, (pool.get_item(row), row)) == (
                        pool.get_item(row),
                        row,
                    )
                    assert task in pool.get_task_ids_for_row(row)
                live = {pool.get_row_for_task(task) for task in files}
                assert {*pool.get_removed_rows()} == {*range(len(item_by_picture))} - live
                assert all(pool.get_row_for_task(pool.get_task_id(row)) == row for row in live)
                assert all(
                    pool.get_row_for_item(item) == row for item, row in item_by_picture.values()
                )


def test_known_files_are_not_embedded_again_and_unchanged_ones_not_even_read(photos):
    photos.add_numbered(4)
    for number in range(1, 5):
        os.utime(photos.root / f"{number}.png", (0, number))
    photos.embed_pool()
    with mock.patch.object(fetch, "_read_local_file", side_effect=AssertionError):
        photos.embed_pool()
    photos.swap_files("1.png", "2.png")
    (photos.root / "3.png").touch()
    photos.studio.delete_tasks(4)
    photos.studio.add(build_local_url("4.png"))
    photos.embed_pool()
    assert (len(photos.workers.urls), photos.workers.encoded) == (4, [])


@pytest.mark.parametrize("private", [False, True])
def test_nothing_shows_the_former_content_of_a_file(photos, private):
    if private:
        (photos.root / "photos").symlink_to(photos.root)
    photos.add("a.png", encode_numbered_image(50))
    pool = photos.embed_pool()
    before = pool.get_display_url(0)
    _ = pool.get_thumbnail(0)
    (photos.root / "a.png").write_bytes(encode_numbered_image(200))
    for show in (pool.get_display_url, lambda row: pool.render_view(row, 64)):
        with pytest.raises(ImageReplacedError):
            show(0)
    assert (
        pool.get_removed_rows(),
        pool.get_row_for_task(1),
        pool.is_display_url_current(0, before),
    ) == ([0], None, False)
    after = photos.embed_pool().get_display_url(1)
    assert after != before
    assert "a.png" in after
    assert pool.is_display_url_current(1, after)
    assert get_red_value((photos.root / parse_local_path(after)).read_bytes()) == pytest.approx(
        200, abs=3
    )
    assert [get_red_value(pool.get_thumbnail(row)) for row in (0, 1)] == pytest.approx(
        [50, 200], abs=3
    )


def test_after_a_swap_the_urls_of_waiting_pairs_are_out_of_date(photos):
    photos.add_numbered(2)
    pool = photos.embed_pool()
    before = pool.get_display_url(0)
    revision = pool.revision
    photos.swap_files("1.png", "2.png")
    pool = photos.embed_pool()
    assert (pool.get_removed_rows(), pool.is_display_url_current(0, before)) == ([], False)
    assert pool.revision > revision


def test_changed_missing_and_restored_files_are_detected_while_running(photos):
    photos.add_numbered(12)
    with run_pool(photos.embed_pool()) as pool:
        first = pool.get_row_for_task(1)
        second = pool.get_row_for_task(2)
        (photos.root / "1.png").write_bytes(encode_numbered_image(99))
        (photos.root / "2.png").rename(photos.root / "aside")
        wait_until("both", lambda: pool.get_counts() == (12, 11, 1) and pool.row_count == 13)
        assert pool.get_removed_rows() == sorted([first, second])
        (photos.root / "aside").rename(photos.root / "2.png")
        wait_until("its return", lambda: pool.get_row_for_task(2) == second)

        photos.root.rename(away := photos.root.with_name("away"))
        assert "12 images are missing" in wait_until("the problem", lambda: pool.problem)
        assert pool.get_counts() == (12, 12, 0)
        away.rename(photos.root)
        wait_until("its end", lambda: not pool.problem)


@pytest.mark.parametrize("tagged", [True, False])
def test_a_server_outage_and_a_changed_remote_file_are_detected(photos, tagged):
    def make_reply(number):
        return (
            200,
            OPEN | ({"ETag": f'"{number}"'} if tagged else {}),
            encode_numbered_image(number),
        )

    with run_file_server() as server:
        photos.studio.add(*(f"{server.url}/{number}.png" for number in range(1, 7)))
        with run_pool(photos.open_pool(document_root=None)) as pool:
            assert "6 images are unreachable" in wait_until("the problem", lambda: pool.problem)
            server.files = {f"/{number}.png": make_reply(number) for number in range(1, 7)}
            wait_until("their return", lambda: pool.get_counts() == (6, 6, 0) and not pool.problem)
            assert pool.get_display_url(pool.get_row_for_task(3)) == f"{server.url}/3.png"
            server.files["/3.png"] = make_reply(33)
            wait_until("the change", lambda: pool.get_row_for_task(3) == 6)
            assert pool.get_display_url(6).startswith("data:")


def test_projects_on_one_source_share_a_cache_and_keep_using_it(photos, tmp_path):
    photos.add_numbered(40)
    config = Settings(tmp_path, model="pixels", document_root=photos.root)

    def open_pool(pair, *others, **options):
        return build_pool(config, photos.studio, 1, Options(**options), pair, others)

    with run_pool(open_pool(2)) as first, run_pool(open_pool(3, first)) as second:
        wait_until("the features", lambda: first.get_counts() == second.get_counts() == (40, 40, 0))
    assert open_pool(2, second).directory == first.directory == second.directory
    apart = open_pool(4, first, image_field="back")
    assert apart.directory == open_pool(4, image_field="back").directory != first.directory
    assert open_pool(2, apart).row_count == 40


def test_a_file_that_was_copied_to_a_new_name_is_not_embedded_again(photos):
    photos.add_numbered(3)
    row = photos.embed_pool().get_row_for_task(2)
    copy = photos.add("copy.png", encode_numbered_image(2))
    os.utime(photos.root / "copy.png", (0, 0))
    assert (photos.embed_pool().get_row_for_task(copy), photos.workers.encoded) == (row, [])


def test_a_file_that_is_saved_again_with_a_tag_keeps_its_item(photos):
    photos.add_numbered(3)
    pool = photos.embed_pool()
    row = pool.get_row_for_task(2)
    item = pool.get_item(row)
    add_png_text(photos.root / "2.png")
    pool = photos.embed_pool()
    assert (pool.get_row_for_task(2), pool.get_item(row), pool.row_count) == (row, item, 3)
    assert photos.workers.encoded == []
    assert get_red_value(pool.render_view(row, 64)) == pytest.approx(2, abs=3)

    with run_pool(pool):
        add_png_text(photos.root / "2.png")
        digest = hashlib.sha256((photos.root / "2.png").read_bytes()).hexdigest()[:32]
        wait_until("the new digest", lambda: pool.get_stored_item(row).file_digest == digest)
    assert (pool.get_row_for_item(digest), pool.get_counts()) == (row, (3, 3, 0))


def test_own_features_follow_a_tagged_file_but_may_tell_equal_pictures_apart(photos, tmp_path):
    for name in ("a.png", "b.png"):
        photos.add(name, encode_numbered_image(1))
    add_png_text(photos.root / "b.png")
    np.savez(tmp_path / "own.npz", features=np.eye(2), names=["a.png", "b.png"])
    rows = list(map(photos.embed_pool(features=tmp_path / "own.npz").get_row_for_task, (1, 2)))
    assert sorted(rows) == [0, 1]
    for name in ("a.png", "b.png"):
        add_png_text(photos.root / name)
    pool = photos.embed_pool(features=tmp_path / "own.npz")
    assert [row for _, _, row in pool.iter_images()] == rows


def test_items_are_listed_in_the_order_of_their_rows_argument(photos):
    photos.add_numbered(3)
    pool = photos.embed_pool()
    rows = np.array([2, 0, 2, 1])
    assert pool.get_items(rows) == list(map(pool.get_item, rows))
    with pytest.raises(IndexError, match="no row 3"):
        pool.get_items([0, 3])
