"""The pool's features improve while it runs, and no row moves."""

import io
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from ml_backend.embedding import PIXELS, EmbeddingModel, batch, find_model
from ml_backend.embedding.encoder import encode
from ml_backend.errors import BfalError
from ml_backend.formatting import format_duration
from ml_backend.pool import intake, pipeline, stages
from tests.e2e.helpers import wait_until
from tests.images import encode_image, encode_numbered_image
from tests.ml_backend.pool.photos import InlineWorkers, Photos
from tests.models import WIDTH, describe_tower, make_tiny_siglip, run_fake_hub


@pytest.fixture
def two_stage_model(tmp_path, own_cache, monkeypatch):
    monkeypatch.setattr(pipeline, "LocalWorkers", InlineWorkers)
    monkeypatch.setattr(pipeline, "IDLE_SECONDS", 0.02)
    monkeypatch.setattr(intake, "MAX_SILENT_FAILURES", 1)
    return replace(find_model(PIXELS), second=make_tiny_siglip(tmp_path / "model"))


@pytest.fixture
def photos(tmp_path):
    photos = Photos(tmp_path)
    photos.add_numbered(20)
    return photos


@pytest.fixture
def start_pool():
    pools = []
    yield lambda pool: (pools.append(pool), pool.start(), pool)[-1]
    for pool in pools:
        pool.stop()


def is_final(pool, images):
    return pool.get_final_count() == images and pool.model.second is not None


def has_its_own_features(pool, task):
    return np.allclose(
        pool.get_features()[pool.get_row_for_task(task)],
        pool.encode_image(pool.fetch_image(task)),
        atol=1e-6,
    )


def test_a_stored_pool_improves_and_keeps_its_rows(photos, two_stage_model, start_pool):
    photos.add("copy.png", encode_numbered_image(1))
    small = photos.embed_pool()
    items = small.get_items(range(20))
    pool = photos.open_pool(model=two_stage_model)
    assert (pool.identity, pool.get_final_count()) == (small.identity, 0)
    assert np.array_equal(pool.get_features(), small.get_features())
    assert pool.encode_image(encode_numbered_image(1)).shape == (192,)

    start_pool(pool)
    wait_until("the final features", lambda: is_final(pool, 21))
    assert pool.get_features().shape == (20, len(encode(two_stage_model, encode_numbered_image(1))))
    assert pool.get_items(range(20)) == items
    assert all(has_its_own_features(pool, task) for task in range(1, 22))
    identity = pool.identity
    assert small.identity != identity == photos.open_pool(model=two_stage_model).identity
    assert photos.open_pool().get_features().shape == (20, 192)

    new_task = photos.add("late.png", encode_numbered_image(99))
    pool.request_sync()
    wait_until("the new image", lambda: is_final(pool, 22))
    assert has_its_own_features(pool, new_task)
    assert (pool.identity, pool.get_progress(), pool.problem) == (identity, None, None)


def test_an_interrupted_stage_reports_its_progress_and_resumes(photos, two_stage_model):
    pool = photos.embed_pool(model=two_stage_model)
    steps = pool.improve_all(InlineWorkers())
    pool.get_progress()
    next(steps)
    assert pool.get_progress() == (
        "Improving the features: 16 of 20 images, about a minute left",
        pytest.approx(0.8),
    )
    steps.close()
    assert pool.get_features().shape == (20, 192)
    pool = photos.open_pool(model=two_stage_model)
    workers = InlineWorkers()
    list(pool.improve_all(workers))
    assert len(workers.urls) == 4
    assert is_final(pool, 20)


def test_an_unreadable_picture_is_imputed_from_its_neighbor_until_it_is_back(
    photos, two_stage_model
):
    pictures = [encode_image(Image.new("RGB", (8, 8), (0, 9, blue))) for blue in (250, 255)]
    missing_task, similar_task = (
        photos.add(f"blue {n}.png", data) for n, data in enumerate(pictures)
    )
    row = photos.embed_pool().get_row_for_task(missing_task)
    (photos.root / "blue 0.png").write_bytes(encode_numbered_image(77))
    pool = photos.open_pool(model=two_stage_model)
    list(pool.improve_all(InlineWorkers()))
    features = pool.get_features()
    before = pool.identity
    assert np.allclose(
        features[row, -WIDTH:], features[pool.get_row_for_task(similar_task), -WIDTH:]
    )

    (photos.root / "blue 0.png").write_bytes(pictures[0])
    pool = photos.embed_pool(model=two_stage_model)
    list(pool.improve_all(InlineWorkers()))
    assert np.allclose(pool.get_features()[row], encode(two_stage_model, pictures[0]), atol=1e-6)
    assert pool.identity != before


def test_the_small_model_stays_while_many_pictures_are_unreachable(photos, two_stage_model):
    pool = photos.embed_pool(model=two_stage_model)
    for number in range(1, 6):
        (photos.root / f"{number}.png").unlink()
    with pytest.raises(BfalError, match="5 images cannot be read again"):
        list(pool.improve_all(InlineWorkers()))
    assert pool.get_features().shape == (20, 192)


def test_without_the_network_the_small_model_goes_on(
    photos, two_stage_model, start_pool, monkeypatch, caplog
):
    monkeypatch.setattr(stages, "RETRY_SECONDS", 0.05)
    with run_fake_hub(monkeypatch) as hub:
        tower = describe_tower(hub.file, "vision_model")
        hub.status = 503
        monkeypatch.setattr(
            EmbeddingModel, "tower", property(lambda m: tower if m.kind == "siglip" else None)
        )
        pool = start_pool(photos.open_pool(model=two_stage_model))
        wait_until("the small model's features", lambda: pool.get_final_count() == 20)
        assert "going on with the small model: cannot download" in pool.problem
        assert pool.get_features().shape == (20, 192)
        hub.status = 206
        wait_until("the final features", lambda: is_final(pool, 20) and not pool.problem)
    assert [message[:30] for message in caplog.messages] == [
        "Downloading tiny/siglip, once:",
        "Going on with the small model:",
    ]


def test_new_images_do_not_wait_for_an_unavailable_model(
    photos, two_stage_model, start_pool, monkeypatch
):
    list(photos.embed_pool(model=two_stage_model).improve_all(InlineWorkers()))
    photos.add("late.png", encode_numbered_image(99))
    monkeypatch.setattr(stages, "MIN_FREE_BYTES", 10**18)
    pool = start_pool(photos.open_pool(model=two_stage_model))
    wait_until("the new row", lambda: pool.row_count == 21)
    assert "features need" in pool.problem


def test_the_cost_of_a_large_pool_is_logged(photos, two_stage_model, monkeypatch, caplog):
    monkeypatch.setattr(stages, "MIN_IMAGES_TO_ANNOUNCE_COST", 20)
    list(photos.embed_pool(model=two_stage_model).improve_all(InlineWorkers()))
    assert "for 20 images" in caplog.text
    assert "--model facebook/dinov2-small" in caplog.text
    assert format_duration(10**6 / stages.IMAGES_PER_CORE_SECOND) == "about 71 hours"


@pytest.mark.parametrize("change", [{"resolution": 4}, {"recipe": 99}])
def test_the_old_features_stay_in_use_until_the_new_model_has_finished(
    photos, two_stage_model, change
):
    old_pool = photos.embed_pool()
    old_features = np.array(old_pool.get_features())
    items = old_pool.get_items(range(20))
    photos.studio.delete_tasks(20)
    model = replace(two_stage_model, **change)
    pool = photos.open_pool(model=model)
    assert pool.get_progress().text == "Updating the features: 0 of 20 images"
    assert (pool.is_fully_read, pool.is_final) == (True, False)

    new_task = photos.add("late.png", encode_numbered_image(99))
    for pool in (photos.embed_pool(model=model), photos.open_pool(model=model)):
        assert (pool.identity, pool.model) == (old_pool.identity, old_pool.model)
        assert np.array_equal(pool.get_features(), old_features)

    list(pool.improve_all(InlineWorkers()))
    assert pool.is_final and pool.identity != old_pool.identity
    assert (pool.model, pool.row_count, pool.get_items(range(20))) == (model, 21, items)
    assert all(has_its_own_features(pool, task) for task in (1, 19, new_task))


def test_the_switch_happens_in_the_background_and_going_back_keeps_the_work(
    photos, two_stage_model, start_pool
):
    photos.embed_pool()
    pool = start_pool(photos.open_pool(resolution=4))
    wait_until("the new features", lambda: pool.get_features().shape == (20, 48))
    photos.add("late.png", encode_numbered_image(99))
    pool.request_sync()
    wait_until("the new image", lambda: pool.row_count == 21)
    pool.stop()
    assert photos.embed_pool().get_features().shape == (21, 192)
    assert len(photos.workers.encoded) == 1


def test_many_new_images_do_not_wait_for_the_last_stage_of_a_new_model(photos, two_stage_model):
    photos.embed_pool()
    for number in range(30, 40):
        photos.add(f"{number}.png", encode_numbered_image(number))
    pool = photos.embed_pool(model=replace(two_stage_model, resolution=4))
    assert pool.get_features().shape == (30, 48)


def test_features_with_several_blocks_are_stored_in_half_precision(photos, monkeypatch):
    monkeypatch.setattr(EmbeddingModel, "feature_blocks", (92, 100))
    pool = photos.embed_pool()
    features, feature_blocks = pool.get_features_and_blocks()
    assert (features.dtype, feature_blocks) == (np.float16, (92, 100))
    expected = pool.encode_image(pool.fetch_image(7))
    assert np.allclose(pool.get_features()[pool.get_row_for_task(7)], expected, atol=1e-3)


def test_a_large_photo_gets_its_thumbnail_while_it_is_embedded(photos, monkeypatch):
    monkeypatch.setattr(batch, "compute_decode_side", lambda *_: 224)
    large = photos.add("large.jpg", encode_image(Image.new("RGB", (1600, 1200), "red"), "JPEG"))
    pool = photos.embed_pool()
    assert pool.get_cached_thumbnail(pool.get_row_for_task(1)) is None
    thumbnail = pool.get_cached_thumbnail(pool.get_row_for_task(large))
    assert Image.open(io.BytesIO(thumbnail)).size == (256, 192)
