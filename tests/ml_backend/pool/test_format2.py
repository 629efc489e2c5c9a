"""A cache of regions that the release with format 2 wrote, with two `pixels` models joined.

Its task had the regions a and b, and then a and c. The second model has not seen c.
"""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from ml_backend.embedding import PIXELS, find_model
from ml_backend.images.urls import build_local_url
from ml_backend.pool.stages import find_model_by_identity
from tests.images import add_png_text
from tests.ml_backend.pool.photos import InlineWorkers, Photos
from tests.regions import TEMPLATE

MODEL = replace(find_model(PIXELS, 2), recipe=1, second=replace(find_model(PIXELS, 3), recipe=1))


@pytest.fixture
def photos(tmp_path):
    photos = Photos(tmp_path)
    shutil.unpack_archive(Path(__file__).with_name("format2.zip"), tmp_path)
    photos.studio.template = TEMPLATE
    photos.studio.stored = {1: json.loads((tmp_path / "tasks.json").read_text())[0]}
    photos.items = json.loads((tmp_path / "items.json").read_text())
    return photos


def test_regions_and_joined_features_open_as_they_were(photos):
    pool = photos.open_pool(regions=True, model=MODEL)
    assert pool.get_items(range(3)) == photos.items
    assert pool.get_features().shape == (2, 12 + 27)
    assert (pool.get_final_count(), pool.get_removed_rows()) == (1, [1])
    regions = [(r.image, r.task_id, r.id, r.row) for r in pool.regions.iter_regions()]
    assert regions == [(10_000, 1, "a", 0), (10_002, 1, "c", 2)]
    assert {pool.get_url(row) for row in range(3)} == {build_local_url("shelf.png")}
    assert len({pool.get_stored_item(row).shape for row in range(3)} - {""}) == 3

    stored_features = np.array(pool.get_features())
    pool = photos.embed_pool(regions=True, model=MODEL)
    workers = InlineWorkers()
    list(pool.improve_all(workers))
    assert (len(photos.workers.encoded), len(workers.encoded)) == (0, 1)
    assert np.array_equal(pool.get_features()[:2], stored_features)
    assert (pool.is_final, pool.get_source_task_ids().tolist()) == (True, [1, 1, 1])


def test_the_regions_of_a_photo_that_is_tagged_after_the_upgrade_keep_their_items(photos):
    photos.embed_pool(regions=True, model=MODEL)
    add_png_text(photos.root / "shelf.png")
    pool = photos.embed_pool(regions=True, model=MODEL)
    assert [region.row for region in pool.regions.iter_regions()] == [0, 2]
    assert (pool.items.get_count(), photos.workers.encoded) == (3, [])


def test_another_model_starts_with_the_joined_features(photos):
    pool = photos.open_pool(regions=True, resolution=4)
    assert (pool.model, pool.model.second, pool.row_count) == (MODEL, MODEL.second, 2)
    pool = photos.embed_pool(regions=True, resolution=4)
    assert (pool.get_features().shape, pool.get_items(range(3))) == ((3, 48), photos.items)


@pytest.mark.parametrize(
    "identity", ["dinov2-ae1e99fcefd534ed-182px-v1", "siglip-18961e504f32bb65-224px-v1"]
)
def test_the_default_models_of_format_2_can_be_restored(identity):
    assert find_model_by_identity(identity, []).identity == identity
