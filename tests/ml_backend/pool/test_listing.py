import copy
import tempfile
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ml_backend.errors import BfalError
from ml_backend.pool import listing
from ml_backend.pool.image_table import ImageTable
from ml_backend.pool.listing import TaskListing, TaskSource, find_image_field, get_image_url
from tests.ml_backend.pool.fake_studio import FakeStudio


def make_listing(studio, directory, check_stop=lambda: None):
    table = ImageTable(Path(directory))
    return table, TaskListing(table, TaskSource(studio, 1, None, check_stop))


ACTION_NAMES = ["add", "late", "edit", "delete", "sync", "restore"]
ACTIONS = st.tuples(st.sampled_from(ACTION_NAMES), st.integers(0, 40))


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.lists(ACTIONS, max_size=15))
def test_the_image_table_equals_the_project_whatever_happened(actions):
    studio = FakeStudio()
    backups = []
    with (
        tempfile.TemporaryDirectory() as directory,
        mock.patch.object(listing, "MAX_LISTED_RANGE", 2),
    ):
        table, source = make_listing(studio, directory)
        for step, (action, number) in enumerate([*actions, ("sync", 0)]):
            ids = list(studio.stored)
            backups.append(copy.deepcopy(studio.stored))
            if action == "add":
                studio.add(*(f"/{step}-{n}.jpg" for n in range(number)))
            elif action == "late":  # A slow import commits after a later change was seen.
                source.sync_tasks()
                (late,) = studio.add(f"/{step}.jpg")
                studio.stored[late]["updated_at"] = "1969-01-01T00:00:00+00:00"
                source.sync_tasks()
            elif action == "edit" and ids:
                studio.edit_url(ids[number % len(ids)], f"/{step}.jpg")
            elif action == "delete":
                studio.delete_tasks(*ids[number % 7 :: number + 1])
            elif action == "restore":  # An older database, which the pool sees at once.
                source.sync_tasks()
                studio.stored = copy.deepcopy(backups[number % len(backups)])
                studio.add(*[f"/{step}.jpg"] * (number % 2))
                source.sync_tasks()
            elif action == "sync":
                source.sync_tasks()
                expected = [(id, task["data"]["image"], None) for id, task in studio.stored.items()]
                assert list(table.iter_images()) == expected
                assert table.get_counts().images == len(expected)


def test_an_idle_check_is_one_request_and_a_deletion_lists_few_tasks(tmp_path):
    studio = FakeStudio()
    studio.add(*(f"/{number}.jpg" for number in range(20_000)))
    table, source = make_listing(studio, tmp_path)
    source.sync_tasks()
    studio.requests = studio.listed = 0
    assert not source.sync_tasks()
    assert (studio.requests, studio.listed) == (1, 0)
    studio.delete_tasks(7777)
    assert source.sync_tasks()
    assert table.get_counts().images == 19_999
    assert studio.requests < 15
    assert studio.listed <= listing.MAX_LISTED_RANGE + 1


def test_an_interrupted_listing_stores_nothing(tmp_path):
    studio = FakeStudio()
    studio.add(*(f"/{number}.jpg" for number in range(50)))
    interrupt = mock.Mock(side_effect=[None] * 20 + [BfalError()] + [None] * 100)
    table, source = make_listing(studio, tmp_path, interrupt)
    with pytest.raises(BfalError):
        source.sync_tasks()
    assert table.get_counts().images == 0
    source.sync_tasks()
    assert table.get_counts().images == 50


def test_too_many_tasks_are_refused_before_any_is_listed(tmp_path, monkeypatch):
    monkeypatch.setattr(listing, "MAX_IMAGES", 2)
    studio = FakeStudio()
    studio.add("/a", "/b", "/c")
    with pytest.raises(BfalError, match="3 tasks, and the limit is 2"):
        make_listing(studio, tmp_path)[1].sync_tasks()
    assert studio.listed == 0


def test_the_image_field_comes_from_the_template_or_the_only_field():
    two = FakeStudio('<View><Image value="$front"/><Image value="$back"/></View>')
    with pytest.raises(BfalError, match="back, front"):
        find_image_field(two, 1)
    assert find_image_field(two, 1, "$back") == "back"
    blank = FakeStudio("<View></View>")
    with pytest.raises(BfalError, match="image_field"):
        find_image_field(blank, 1)
    blank.add("/a.jpg")
    assert find_image_field(blank, 1) == "image"


@pytest.mark.parametrize(
    ("data", "field", "url"),
    [
        ({"image": " /a.jpg\n"}, "image", "/a.jpg"),
        ({"$undefined$": "/a.jpg"}, "image", "/a.jpg"),
        ({"item": {"photos": ["/a.jpg"]}}, "item.photos[0]", "/a.jpg"),
        ({"image": ["/a.jpg"]}, "image", ""),
        ({"text": "hello"}, "image", ""),
    ],
)
def test_the_url_in_a_tasks_data(data, field, url):
    assert get_image_url(data, field) == url


@pytest.mark.parametrize("new_urls", [[], ["/new.jpg"]])
def test_a_restored_database_brings_back_the_former_image_of_a_reused_id(tmp_path, new_urls):
    studio = FakeStudio()
    studio.add("/a.jpg", "/b.jpg")
    backup = studio.stored
    studio.delete_tasks(2)
    studio.add("/c.jpg")
    table, source = make_listing(studio, tmp_path)
    source.sync_tasks()
    studio.stored = backup
    studio.add(*new_urls)
    source.sync_tasks()
    assert [url for _, url, _ in table.iter_images()] == ["/a.jpg", "/b.jpg", *new_urls]
