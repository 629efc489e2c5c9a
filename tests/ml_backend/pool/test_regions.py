import io
from contextlib import closing
from unittest import mock

import numpy as np
import pytest
from PIL import Image

from ml_backend.embedding import batch
from ml_backend.images.urls import parse_local_path
from ml_backend.project.label_reader import read_region_labels
from ml_backend.store import Store
from ml_backend.store.log import make_label_entry
from ml_backend.studio.class_tags import parse_region_tags
from tests.images import QUADRANT_COLORS, encode_image, encode_rotated_image, make_quadrant_image
from tests.ml_backend.pool.photos import Photos
from tests.regions import TEMPLATE, make_annotation, make_box, make_result

RED, GREEN, BLUE, YELLOW = range(4)


@pytest.fixture
def photos(tmp_path):
    photos = Photos(tmp_path)
    photos.studio.template = TEMPLATE
    photos.add("shelf.jpg", encode_rotated_image(size=(600, 400)))
    return photos


def embed_regions(photos, *results, **fields):
    photos.studio.update_task(1, **{"annotations": [make_annotation(1, *results)]} | fields)
    return photos.embed_pool(regions=True)


def get_quadrants(pool):
    """Return the quadrant of the photo that each region's features show."""
    pixels = (pool.get_features().reshape(pool.row_count, -1, 3) + 0.5) * 255
    distances = np.abs(pixels[:, :, None] - QUADRANT_COLORS).max(axis=(1, 3))
    assert (distances.min(axis=1) < 40).all()
    return {
        region.id: distances[region.row].argmin()
        for region in pool.regions.iter_regions()
        if region.row is not None
    }


def get_items(pool):
    return {region.id: pool.get_item(region.row) for region in pool.regions.iter_regions()}


def test_each_region_of_an_upright_photo_is_an_item_and_bad_ones_are_listed(photos):
    oval = {"x": 75, "y": 25, "radiusX": 15, "radiusY": 15}
    with mock.patch.object(batch, "decode_image", wraps=batch.decode_image) as decode:
        pool = embed_regions(
            photos,
            make_box("a", 5, 5, 40, 40),
            make_result("b", "oval", "ellipse", oval),
            make_result("c", "outline", "polygon", {"points": [[5, 60], [40, 60], [20, 95]]}),
            make_box("d", 75, 55, 15, 20, rotation=45),
            make_box("flat", 5, 5, 0, 40),
            make_box("off", 120, 5, 10, 40),
            *(make_box(f"small {n}", n % 10 * 4, n // 10 * 4, 3, 3) for n in range(60)),
            make_box("elsewhere", 5, 5, 9, 9) | {"to_name": "another image"},
            *(
                "junk",
                {"type": "rectangle"},
                make_result("e", "point", "keypoint", {"x": 1, "y": 1}),
            ),
        )
    assert decode.call_count == 1
    assert pool.get_counts() == (66, 64, 2)
    assert [get_quadrants(pool)[id] for id in "abcd"] == [RED, GREEN, BLUE, YELLOW]
    assert [(task, reason) for task, _, reason in pool.get_unreadable_images()] == [
        (1, "region flat: the region has no area"),
        (1, "region off: the region is outside its photo"),
    ]
    first = next(pool.regions.iter_regions())
    assert (pool.get_origin(pool.get_task_id(first.row)), first.size) == ((1, "a"), (600, 400))
    assert Image.open(io.BytesIO(pool.fetch_image(first.image))).size == (240, 160)


def test_a_small_move_keeps_the_item_and_a_large_move_or_a_new_photo_does_not(photos):
    before = get_items(
        embed_regions(photos, make_box("a", 5, 5, 30, 30), make_box("b", 55, 5, 30, 30))
    )
    pool = embed_regions(
        photos,
        make_box("a", 7, 6, 31, 29),
        make_box("b", 55, 55, 30, 30),
        make_box("c", 5, 55, 9, 9),
    )
    assert get_quadrants(pool) == {"a": RED, "b": YELLOW, "c": BLUE}
    assert get_items(pool)["a"] == before["a"]
    assert len(photos.workers.encoded) == 2
    assert pool.get_removed_rows() == [pool.get_row_for_item(before["b"])]
    # A new cache still resolves the item's name in the log.
    fresh = photos.embed_pool(regions=True, resolution=4)
    assert fresh.get_row_for_item(before["a"]) == next(fresh.regions.iter_regions()).row

    pool = embed_regions(photos, make_box("again", 55, 5, 30, 30))
    assert (get_items(pool), pool.get_counts()) == ({"again": before["b"]}, (1, 1, 0))
    (photos.root / "shelf.jpg").write_bytes(encode_image(make_quadrant_image()))
    assert get_items(photos.embed_pool(regions=True))["again"] != before["b"]
    photos.studio.delete_tasks(1)
    assert photos.embed_pool(regions=True).get_counts() == (0, 0, 0)


def test_an_object_in_several_annotations_is_one_item(photos):
    model = make_annotation(7, make_box("m1", 5, 5, 30, 30), make_box("m2", 55, 5, 30, 30))
    bfal_prediction = make_annotation(8, make_box("x", 5, 55, 30, 30), model_version="bfal")
    before = get_items(embed_regions(photos, predictions=[model, bfal_prediction]))
    first = make_annotation(1, make_box("a", 6, 6, 30, 30), make_box("behind", 8, 8, 30, 30))
    annotations = [
        first,
        make_annotation(2, make_box("b", 4, 5, 31, 32)),
        make_annotation(3, make_box("y", 5, 55, 9, 9), was_cancelled=True),
    ]
    now = get_items(embed_regions(photos, annotations=annotations))
    assert now.keys() == {"a", "behind", "m2"}
    assert len(set(now.values())) == 3
    assert (before["m1"] in now.values(), now["m2"]) == (True, before["m2"])


def test_a_bulk_import_of_predictions_is_detected(photos):
    embed_regions(photos, make_box("a", 5, 5, 30, 30))
    photos.studio.stored[1]["predictions"] = [make_annotation(7, make_box("m", 55, 5, 30, 30))]
    assert get_quadrants(photos.embed_pool(regions=True)) == {"a": RED, "m": GREEN}


@pytest.fixture
def store(tmp_path):
    with closing(Store(tmp_path / "log.sqlite3")) as store:
        yield store


@pytest.fixture
def read_labels(photos, store):
    """A function that gives a person's boxes these labels, and returns the imported ones."""

    def label_and_read(*names, template=TEMPLATE, placeholder_labels=None):
        boxes = (
            make_box(n, n % 10 * 4, n // 10 * 4, 3, 3, name) for n, name in enumerate(names, 1)
        )
        prediction = make_annotation(7, make_box("model", 55, 5, 30, 30, "Dog"))
        copied = make_annotation(2, make_box("unseen", 55, 55, 30, 30, "Dog") | {"by_bfal": True})
        pool = embed_regions(
            photos, annotations=[make_annotation(1, *boxes), copied], predictions=[prediction]
        )
        tags = parse_region_tags(template)
        labels = read_region_labels(pool.regions, tags, store, placeholder_labels)
        return {pool.get_origin(image)[1]: name for image, name in labels.names.items()}

    return label_and_read


def test_human_labels_are_imported_except_generic_ones(read_labels):
    assert read_labels("c1", "Object", "Object", None) == {"1": "Cat"}
    assert read_labels("c1", *["Product"] * 59) == {"1": "Cat"}
    assert set(read_labels(*["c1", "Dog", "Product"] * 20).values()) == {"Cat", "Dog"}


def test_a_frequent_label_is_imported_unless_the_option_names_it(read_labels):
    names = ["c1", *["Dog"] * 59]
    assert len(read_labels(*names)) == 60
    assert read_labels(*names, placeholder_labels="bird, dog") == {"1": "Cat"}


def test_the_only_choice_stays_a_placeholder_when_the_template_is_extended(read_labels):
    one_choice = TEMPLATE.replace('<Label value="Object"/><Label value="Cat" alias="c1"/>', "")
    assert read_labels("Dog", "Dog", template=one_choice) == {}
    assert read_labels("c1", "Dog") == {"1": "Cat"}


def test_a_label_that_an_existing_project_never_imported_stays_ignored(read_labels, store):
    store.log.add("file", 1, make_label_entry("item", "Cat", "choice"))
    assert read_labels("c1", "Dog", "Dog", "Dog") == {"1": "Cat"}


def test_annotators_see_the_region_outlined_and_the_whole_photo(photos):
    pool = embed_regions(photos, make_box("a", 5, 5, 30, 30))
    for small, expected in ((False, [RED, GREEN, BLUE, YELLOW]), (True, [RED])):
        url = pool.get_display_url(0, small)
        pixels = np.asarray(Image.open(photos.root / parse_local_path(url)), int).reshape(-1, 1, 3)
        fractions = (np.abs(pixels - QUADRANT_COLORS).max(axis=2) < 20).mean(axis=0)
        assert np.flatnonzero(fractions[:4] > 0.02).tolist() == expected
        assert fractions[RED] > 0.5
        assert "shelf.jpg" in url
        assert pool.is_display_url_current(0, url)
    # On red, only the outline has this much green.
    assert 0.01 < (pixels[..., 1] > 150).mean() < 0.1
