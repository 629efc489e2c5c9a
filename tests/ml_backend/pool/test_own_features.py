import numpy as np
import pytest

from ml_backend.errors import BfalError
from ml_backend.images.urls import build_local_url
from tests.images import encode_numbered_image
from tests.ml_backend.pool.photos import Photos

FEATURES = np.float32([[3, 30], [1, 10], [2, 20]])
NAMES = ["3.png", "/elsewhere/1.png", "2.PNG"]


@pytest.fixture
def photos(tmp_path):
    photos = Photos(tmp_path)
    photos.add_numbered(4)
    return photos


def save_npz(directory, **arrays):
    np.savez(directory / "own.npz", **arrays)
    return directory / "own.npz"


def save_npy(directory, array, lines=None):
    np.save(directory / "own.npy", array)
    if lines:
        (directory / "own.txt").write_text("\r\n".join(lines) + "\r\n", "utf-8-sig")
    return directory / "own.npy"


@pytest.mark.parametrize(
    "save",
    [
        lambda directory: save_npz(directory, features=FEATURES, task_ids=[3, 1, 2]),
        lambda directory: save_npz(directory, features=FEATURES.astype(np.float16), names=NAMES),
        lambda directory: save_npz(directory, features=FEATURES, names=np.array(NAMES, "S")),
        lambda directory: save_npz(directory, features=FEATURES, names=NAMES, task_ids=[1, 2, 3]),
        lambda directory: save_npy(directory, FEATURES, NAMES),
        lambda directory: save_npy(directory, FEATURES, ["task_id", "3", "1", "2"]),
    ],
)
def test_each_image_gets_its_own_row_and_no_model_runs(photos, tmp_path, save):
    pool = photos.embed_pool(features=save(tmp_path))
    assert pool.get_features().tolist() == [[id, 10 * id] for id in pool.get_task_ids()]
    assert pool.get_counts() == (4, 3, 1)
    assert pool.get_unreadable_images()[0].reason == "it has no row in the features file"
    assert photos.workers.urls == []
    assert pool.get_display_url(pool.get_row_for_task(1)) == build_local_url("1.png")
    with pytest.raises(BfalError, match="own features"):
        pool.encode_image(pool.fetch_image(1))


def test_a_row_that_is_not_finite_is_listed(photos, tmp_path):
    pool = photos.embed_pool(
        features=save_npz(tmp_path, features=[[1], [np.nan], [1e99]], task_ids=[1, 2, 3])
    )
    assert pool.get_task_ids().tolist() == [1]
    assert "finite" in pool.get_unreadable_images()[1].reason


def test_a_changed_file_is_never_mixed_with_the_old_one(photos, tmp_path):
    path = save_npz(tmp_path, features=FEATURES, task_ids=[3, 1, 2])
    running = photos.embed_pool(features=path)
    save_npz(tmp_path, features=np.ones((4, 5)), task_ids=[1, 2, 3, 4])
    with pytest.raises(BfalError, match="has changed"):
        list(running.embed_all(photos.workers))
    assert photos.embed_pool(features=path).get_features().shape == (4, 5)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"X": FEATURES, "names": NAMES}, "must hold `features`.*: X, names"),
        ({"features": FEATURES, "names": NAMES, "feature_blocks": [1, 2]}, "add up to the 2"),
        ({"features": FEATURES, "names": NAMES, "feature_blocks": [2, 0]}, "positive integers"),
        ({"features": FEATURES}, "which image each row is"),
        ({"features": FEATURES, "task_ids": [1, 2]}, "3 rows of features and 2 task_ids"),
        ({"features": FEATURES, "task_ids": [1, 2, 1]}, "two rows for task 1"),
        ({"features": FEATURES, "names": ["a", "b", "c"]}, "names no image"),
        ({"features": FEATURES[0], "task_ids": [1, 2]}, "must hold `features`"),
        ({"features": FEATURES, "names": np.array(NAMES, object)}, "dtype=str"),
    ],
)
def test_a_bad_file_says_why(photos, tmp_path, arrays, message):
    with pytest.raises(BfalError, match=message):
        photos.embed_pool(features=save_npz(tmp_path, **arrays))


def test_features_stay_with_their_pictures(photos, tmp_path):
    path = save_npz(tmp_path, features=FEATURES, task_ids=[3, 1, 2])
    items = [photos.embed_pool(features=path).get_item_for_task(task) for task in (1, 2)]
    photos.swap_files("1.png", "2.png")
    (photos.root / "3.png").write_bytes(encode_numbered_image(33))
    pool = photos.embed_pool(features=path)
    assert [pool.get_item_for_task(task) for task in (2, 1)] == items
    assert pool.get_features()[pool.get_row_for_task(1)].tolist() == [2, 20]
    assert "changed after the features file" in pool.get_unreadable_images()[0].reason
    assert photos.embed_pool().get_item_for_task(2) == items[0]


def test_an_image_that_bfal_cannot_reach_has_its_row_all_the_same(photos, tmp_path):
    path = save_npz(tmp_path, features=FEATURES, task_ids=[3, 1, 2])
    (photos.root / "1.png").rename(photos.root / "aside")
    pool = photos.embed_pool(features=path)
    item = pool.get_item_for_task(1)
    row = pool.get_row_for_task(1)
    assert pool.get_features()[row].tolist() == [1, 10]
    (photos.root / "aside").rename(photos.root / "1.png")
    pool = photos.embed_pool(features=path)
    assert (pool.get_item_for_task(1), pool.get_row_for_item(item), pool.row_count) == (
        item,
        row,
        3,
    )


def test_names_that_fit_no_image_are_a_problem_while_images_lack_a_row(photos, tmp_path):
    pool = photos.embed_pool(
        features=save_npz(tmp_path, features=FEATURES, names=["1.png", "2.png", "three.png"])
    )
    assert "'three.png'" in pool.problem


def test_identical_files_are_one_item_unless_their_features_differ(photos, tmp_path):
    for name in ("2.png", "3.png", "4.png"):
        (photos.root / name).write_bytes(encode_numbered_image(1))
    path = save_npz(tmp_path, features=[[1, 0], [0, 1], [1, 1], [1, 0]], task_ids=[1, 2, 3, 4])
    for _ in range(2):
        pool = photos.embed_pool(features=path)
        assert [pool.get_features()[pool.get_row_for_task(n)].tolist() for n in (1, 2, 3)] == [
            [1, 0],
            [0, 1],
            [1, 1],
        ]
        assert pool.get_counts() == (4, 4, 0)
        assert not pool.get_removed_rows()
        for file in photos.root.glob("*.png"):
            file.touch()


def test_a_file_that_is_saved_again_while_in_use_is_reported(photos, tmp_path):
    pool = photos.embed_pool(features=save_npz(tmp_path, features=np.eye(4), task_ids=[1, 2, 3, 4]))
    assert pool.problem is None
    save_npz(tmp_path, features=np.eye(4, 9), task_ids=[1, 2, 3, 4])
    assert "has changed: restart bfal" in pool.problem
