import base64
import json
import shutil
import sqlite3
import zipfile
from collections import Counter
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_digits
from sklearn.metrics import pairwise_distances_argmin

from ml_backend.errors import BfalError
from ml_backend.export import near_duplicates
from ml_backend.export.model import ImageClassifier
from ml_backend.export.near_duplicates import find_near_duplicate_groups
from ml_backend.export.splits import (
    NO_SPLIT,
    TEST,
    TRAIN,
    SplitSpec,
    assign_ranks,
    convert_ranks,
    get_group_ranks,
    merge_groups,
    parse_split_fractions,
)
from ml_backend.export.training import get_classifier
from ml_backend.pool.own_features import read_own_features
from tests.commands import run_bfal, write_up_connection
from tests.ml_backend.store.test_migrations import open_project, read_report
from tests.offline import serve_patterns

FRACTIONS = (0.8, 0.1, 0.1)
KEYS = np.random.default_rng(0).integers(0, 2**63, 1000).astype(np.uint64)


def rank_rows(labels, earlier_ranks=(), groups=None, fractions=FRACTIONS):
    ranks = np.full(len(labels), np.nan)
    ranks[: len(earlier_ranks)] = earlier_ranks
    groups = np.arange(len(labels)) if groups is None else groups
    return assign_ranks(ranks, labels, [groups], KEYS[: len(labels)], fractions)


def get_tasks_by_split(api, split):
    tasks = {"train": set(), "validation": set(), "test": set()}
    for row in api.get_table(split=split):
        tasks[row["split"]].add(int(row["task_id"]))
    return tasks


def test_each_class_is_divided_and_a_small_one_reaches_every_split():
    labels = np.repeat([1, 2, 3, 4, -1], [100, 20, 3, 1, 2])
    splits = convert_ranks(rank_rows(labels), FRACTIONS)
    counts = [np.bincount(splits[labels == k], minlength=3).tolist() for k in (1, 2, 3, 4)]
    assert counts == [[80, 10, 10], [16, 2, 2], [1, 1, 1], [1, 0, 0]]
    assert set(splits[labels < 0]) == {NO_SPLIT}


def test_no_image_changes_splits_as_the_pool_grows_and_labels_change():
    labels = np.arange(400) % 4
    first = rank_rows(np.roll(labels[:100], 1) // 2)
    groups = np.concatenate([np.arange(380), np.arange(20)])
    later = rank_rows(labels, first, groups)
    assert (later[:100] == first).all() and (later[380:] == first[:20]).all()
    splits = convert_ranks(later, FRACTIONS)
    for label in range(4):
        assert np.bincount(splits[labels == label]) == pytest.approx([80, 10, 10], abs=1)


@pytest.mark.parametrize("size", [12, 13, 14, 15, 27])
def test_rounding_in_classes_of_one_size_evens_out_over_the_pool(size):
    labels = np.arange(30 * size) % 30
    splits = convert_ranks(rank_rows(labels), FRACTIONS)
    assert np.abs(np.bincount(splits) - np.multiply(FRACTIONS, len(labels))).max() <= 1
    for label in range(30):
        assert np.abs(np.bincount(splits[labels == label]) - np.multiply(FRACTIONS, size)).max() < 1


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.tuples(st.integers(0, 30), st.integers(1, 40)), min_size=2, max_size=4))
def test_a_test_image_stays_one_unless_the_test_fraction_shrinks(percentages):
    ranks = np.zeros(0)
    history = []
    for step, (validation, test) in enumerate(percentages, 1):
        fractions = parse_split_fractions(f"{100 - validation - test}/{validation}/{test}")
        labels = np.arange(150 + 30 * step) % 3
        ranks = rank_rows(labels, ranks, fractions=fractions)
        splits = convert_ranks(ranks, fractions)
        for earlier_test, test_rows in history:
            assert test < earlier_test or (splits[test_rows] == TEST).all()
        history.append((test, np.flatnonzero(splits == TEST)))
        for label in range(3):
            shares = np.bincount(splits[labels == label], minlength=3) / (labels == label).sum()
            assert shares == pytest.approx(fractions, abs=0.05)


def test_a_group_takes_the_rank_of_a_member_in_its_most_held_out_split():
    ranks = np.array([0.9, 0.05, np.nan, 0.5, np.nan])
    group_ranks = get_group_ranks(ranks, np.array([7, 7, 7, 2, 3]), KEYS[:5], FRACTIONS)
    assert np.array_equal(group_ranks, [0.05, 0.05, 0.05, 0.5, np.nan], equal_nan=True)


@pytest.mark.parametrize("max_exact_rows", [2048, 64], ids=["exact", "forest"])
def test_near_duplicates_and_regions_of_one_photo_are_one_group(max_exact_rows, monkeypatch):
    monkeypatch.setattr(near_duplicates, "MAX_EXACT_ROWS", max_exact_rows)
    monkeypatch.setattr(near_duplicates, "MAX_LEAF_SIZE", max_exact_rows)
    monkeypatch.setattr(near_duplicates, "MAX_UNPROJECTED_ROWS", max_exact_rows)
    random = np.random.default_rng(0)
    labels = np.arange(550) % 5
    features = random.normal(0, 2, (5, 200))[labels] + random.normal(0, 1, (550, 200))
    features[500:] = features[:50] + random.normal(0, 0.3, (50, 200))
    photos = np.arange(550)
    photos[101] = 100
    duplicates = find_near_duplicate_groups(features.astype(np.float32), labels, labels >= 0)
    groups = merge_groups(photos, duplicates)
    assert (groups[500:] == groups[:50]).all() and groups[100] == groups[101]
    assert len(set(groups)) == 499


def test_similar_images_do_not_chain_but_copies_stay_together():
    features, labels = load_digits(return_X_y=True)
    features = np.vstack([features, features[:100] + 0.2]).astype(np.float32)
    labels = np.concatenate([labels, labels[:100]])
    groups = find_near_duplicate_groups(features, labels, labels >= 0)
    assert (groups[-100:] == groups[:100]).all() and max(Counter(groups).values()) < 40
    ranks = np.full(len(labels), np.nan)
    keys = np.random.default_rng(0).permutation(len(labels)).astype(np.uint64)
    splits = convert_ranks(assign_ranks(ranks, labels, [groups], keys, FRACTIONS), FRACTIONS)
    for label in range(10):
        assert (splits[labels == label] == TRAIN).mean() == pytest.approx(0.8, abs=0.01)


def test_photos_are_joined_by_most_of_their_regions_and_not_by_one():
    photos = np.repeat([0, 1, 2], 3)
    duplicates = np.array([0, 1, 2, 0, 3, 4, 0, 1, 5])
    assert merge_groups(photos, duplicates).tolist() == [0, 0, 0, 1, 1, 1, 0, 0, 0]


@pytest.mark.parametrize("text", ["", "80", "80/10", "nan/1/0", "-1/1/1", "70/10/10/10", "a/b"])
def test_fractions_that_do_not_add_up_are_refused(text):
    with pytest.raises(BfalError, match="80/10/10"):
        parse_split_fractions(text)


def test_fractions_can_be_written_in_several_ways():
    assert parse_split_fractions("80/10/10") == parse_split_fractions("0.8, .1, 0.1") == FRACTIONS
    assert parse_split_fractions("75/25") == (0.75, 0, 0.25)


def test_every_format_has_the_same_split_and_a_restart_keeps_it(tmp_path):
    with serve_patterns(tmp_path) as api:
        table = api.get_table(split="50/25/25")
        splits = {int(row["task_id"]): row["split"] for row in table}
        counts = Counter((row["class_id"], row["split"]) for row in table)
        assert sorted(counts.values()) == [3] * 6 + [6] * 3
        tasks = api.get("export?format=label-studio&split=50/25/25").json()
        assert {task["data"]["source_task"]: task["data"]["split"] for task in tasks} == splits
        checked = api.get_table(split="50/25/25", checked=True)
        assert checked == [r for r in table if r["split"] == "train" or r["source"] == "confirmed"]
        assert "split" not in api.get_table()[0]
        api.request_json("POST", "classes/1/images", images=[8, 9, 11])
        pool = api.project.pool
        features = pool.get_features()[[pool.get_row_for_task(task) for task in splits]]
    write_up_connection(tmp_path)
    export = ("export", "--data-dir", tmp_path / "data", "--split", "0.5,0.25,0.25")

    run_bfal(*export, "--format", "folders", "-o", tmp_path / "set")
    assert {int(file.stem): file.parts[-3] for file in tmp_path.glob("set/*/*/*.png")} == splits

    result = run_bfal(*export[:3], "--format", "folders", "-o", tmp_path / "flat")
    training_ids = {task_id for task_id, split in splits.items() if split == "train"}
    assert {int(file.stem) for file in tmp_path.glob("flat/*/*")} == training_ids
    assert "Left out the 18 validation and test images" in result.stderr

    run_bfal(*export, "-o", tmp_path / "features.npz")
    stored = dict(np.load(tmp_path / "features.npz"))
    assert dict(zip(stored["task_ids"], stored["split"], strict=True)) == splits
    assert stored["class_id"][7] == 1 and np.array_equal(stored["features"], features)
    assert read_own_features(tmp_path / "features.npz").task_ids == list(splits)


def test_other_fractions_and_the_model_keep_test_images_out_of_training(tmp_path):
    with serve_patterns(tmp_path, each=20) as api:
        first = get_tasks_by_split(api, "80/10/10")
        assert get_tasks_by_split(api, "80/20")["test"] == first["test"] | first["validation"]
        assert get_tasks_by_split(api, "80/10/10") == first

        (tmp_path / "model.zip").write_bytes(api.get("export/model").content)
        zipfile.ZipFile(tmp_path / "model.zip").extractall(tmp_path / "model")
        model = ImageClassifier.load(tmp_path / "model")
        pool = api.project.pool
        classifier = model.classifier
        exemplars = classifier.exemplars_ * classifier.scale_ + classifier.centre_
        rows = pairwise_distances_argmin(exemplars, pool.get_features())
        assert set(map(pool.get_task_id, rows.tolist())) == first["train"]
        scores = {split: (score.images, score.accuracy) for split, score in model.scores.items()}
        assert scores == {"validation": (6, 1.0), "test": (6, 1.0)}

        everything = SplitSpec(parse_split_fractions("100/0"))
        assert len(get_classifier(api.project, everything).classifier.exemplars_) == 60
        assert len(get_classifier(api.project).classifier.exemplars_) == len(first["train"])


def test_a_test_image_of_any_format_2_split_stays_one(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "store/format2/project.zip", tmp_path)
    with closing(sqlite3.connect(tmp_path / "data/projects/2/log.sqlite3")) as database, database:
        [(text,)] = database.execute("SELECT value FROM meta WHERE key GLOB 'split (*'")
        # A second division, whose test split is the first one's training split.
        records = bytearray(base64.b64decode(json.loads(text)))
        records[8::9] = [TEST if split == TRAIN else TRAIN for split in records[8::9]]
        value = json.dumps(base64.b64encode(records).decode())
        database.execute("INSERT INTO meta VALUES ('split (0.8, 0.0, 0.2)', ?)", (value,))
    expected = [row["split"].replace("train", "test") for row in read_report(tmp_path)["split"]]
    with open_project(tmp_path, model="pixels", resolution=14) as api:
        assert [row["split"] for row in api.get_table(split="60/20/20")] == expected
