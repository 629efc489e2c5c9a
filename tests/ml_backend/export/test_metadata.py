"""Metadata from a file and from tasks: in exports, in filters and in splits."""

import csv
import html
import io
import json
import re
import zipfile
from collections import defaultdict
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from ml_backend.errors import BfalError
from ml_backend.export.model import ImageClassifier
from ml_backend.images.urls import build_local_url
from ml_backend.pool import metadata_file
from ml_backend.pool.class_catalogue import read_catalogue
from ml_backend.pool.labels import parse_label_file
from ml_backend.pool.metadata_file import read_metadata_file
from ml_backend.pool.options import check_local_columns, check_local_files
from ml_backend.project.metadata_reader import MetadataReader
from ml_backend.project.question_scheduler import TO_CHECK
from ml_backend.review.selection import bound_accuracy
from ml_backend.settings import Options
from ml_backend.store import Store
from tests.commands import run_bfal, write_up_connection
from tests.images import encode_image
from tests.ml_backend.pool.photos import Photos
from tests.offline import fill_log, make_pattern_image, serve_offline, serve_patterns
from tests.regions import TEMPLATE, make_annotation, make_box

# Twenty images of each of three classes, and every class in each of five plots.
PLOTS = {task: f"P0{(task - 1) // 12 + 1}" for task in range(1, 61)}


def write_plots(directory, plots=PLOTS):
    path = directory / "plots.csv"
    rows = (f"{task}.png;{plot};00{task % 2};=1+1;old\n" for task, plot in plots.items())
    path.write_text(f"Field season\n\nImage;plot;camera;note;label\n{''.join(rows)}")
    return path


def get_splits_by_plot(rows):
    splits = defaultdict(set)
    for row in rows:
        splits[row["plot"]].add(row["split"])
    return splits


def get_task_ids(rows, split=None):
    return {int(row["task_id"]) for row in rows if split in (None, row.get("split"))}


@pytest.fixture
def api(tmp_path):
    with serve_patterns(tmp_path, each=20, metadata=write_plots(tmp_path)) as api:
        yield api


def test_the_status_reports_rows_that_name_no_image(tmp_path):
    path = write_plots(tmp_path, {1: "P01", 98: "P01", 99: "P02"})
    with serve_patterns(tmp_path, each=4, metadata=path) as api:
        api.get_table()
    write_up_connection(tmp_path)
    status = ("status", "--data-dir", tmp_path / "data")
    assert "2 rows for no image of the project, first '98.png'" in run_bfal(*status).stdout
    write_plots(tmp_path, {1: "P01"})
    run_bfal("export", *status[1:])
    assert "no image" not in run_bfal(*status).stdout


def test_exports_have_the_values_as_typed_and_can_be_imported(api, tmp_path):
    expected = {"plot": "P01", "camera": "001", "note": "=1+1", "metadata_label": "old"}
    expected |= {"subdirectory": "kind 0", "date_added": "2026-01-01"}
    assert (
        expected.items() <= json.loads(api.get("export?format=jsonl").text.split("\n")[0]).items()
    )
    assert expected.items() <= api.get("export?format=label-studio").json()[0]["data"].items()
    arrays = np.load(io.BytesIO(api.get("export?format=features").content))
    assert {column: arrays[column][0] for column in expected} == expected
    assert api.get_table()[0]["note"] == "'=1+1"

    api.request_json("PATCH", "classes/1", name="cat")
    path = tmp_path / "export.csv"
    path.write_bytes(api.get("export?paths=true").content)
    imported = read_metadata_file(path)
    assert dict(zip(imported.columns, imported.cells[0].tolist(), strict=True)) == expected
    assert set(parse_label_file(path).labels) == {"cat", "(unnamed) class 2", "(unnamed) class 3"}
    assert [entry.name for entry in read_catalogue(path)] == ["cat"]


def test_where_selects_images_and_rejects_unknown_names(api):
    assert get_task_ids(api.get_table(where="plot=P02")) == set(range(13, 25))
    rows = api.get_table(where=["plot=P01", "plot=P02", "camera=001"])
    assert get_task_ids(rows) == set(range(1, 25, 2))
    assert get_task_ids(api.get_table(where="subdirectory=kind 2")) == set(range(3, 61, 3))
    for condition, message in (("plots=P01", "'plot'"), ("camera=1", "'001'"), ("plot", "VALUE")):
        reply = api.get("export", params={"where": condition})
        assert reply.status_code == 409 and message in reply.json()["detail"]


def test_the_class_pages_and_routes_show_only_the_matching_images(api):
    query = "where=plot%3DP01&where=camera%3D001"
    classes = api.get(f"classes?{query}").json()
    assert [(summary["size"], summary["confirmed"]) for summary in classes] == [(2, 1)] * 3
    assert {image["task_id"] for image in api.get(f"classes/1/images?{query}").json()} == {1, 7}
    page = api.get(f"{api.pages}classes?{query}&where=").text
    assert page.count("2 images · 1 confirmed") == 3
    link = html.unescape(re.search(r'class="typical" href="(class\?id=1&[^"]+)"', page)[1])
    class_page = api.get(api.pages + link).text
    assert set(re.findall(r'data-image="(\d+)"', class_page)) == {"1", "7"}
    assert api.get(f"{api.pages}classes?where=plot=P9").status_code == 409
    assert "No class matches" in api.get(f"{api.pages}classes?where=plot=").text


def test_split_by_keeps_each_value_in_one_split_as_the_metadata_grows(api, tmp_path):
    rows = api.get_table(split_by="plot", split="60/20/20")
    splits = get_splits_by_plot(rows)
    assert len(rows) == 60
    assert sorted(split for (split,) in splits.values()) == ["test", *["train"] * 3, "validation"]
    assert get_splits_by_plot(api.get_table(split="60/20/20")) == splits

    # A test image whose plot is corrected to a training plot is in no split.
    test_task = min(get_task_ids(rows, "test"))
    write_plots(tmp_path, PLOTS | {test_task: PLOTS[min(get_task_ids(rows, "train"))]})
    later_rows = api.get_table(split_by="plot")
    assert get_splits_by_plot(later_rows) == splits
    assert get_task_ids(later_rows) == PLOTS.keys() - {test_task}


def test_former_test_images_never_reach_training(api):
    test_tasks = get_task_ids(api.get_table(split="80/10/10"), "test")
    for column in ("plot", "camera", ""):
        rows = api.get_table(split_by=column)
        assert get_task_ids(rows, "train") and get_task_ids(rows, "test")
        assert test_tasks & get_task_ids(rows) <= get_task_ids(rows, "test")
        test_tasks |= get_task_ids(rows, "test")
    warnings = " ".join(api.get("export/warnings?split_by=camera").json())
    assert "Left out" in warnings and "validation is empty" in warnings


def test_a_held_out_value_is_the_test_split_of_every_export(api, tmp_path):
    held_out = set(range(25, 37))
    assert api.get("export?split_by=plot&hold_out=P9").status_code == 409
    body = {"split": "80/20", "split_by": "plot", "hold_out": ["P03"]}
    assert api.request_json("POST", "export/checks", **body) == {"images": 12}
    assert set(map(api.get_task_id, api.project.store.get_metadata(TO_CHECK))) == held_out
    assert get_task_ids(api.get_table(split_by="plot", checked=True)) == PLOTS.keys() - held_out


def test_the_command_exports_a_stopped_project_by_plot(tmp_path):
    with serve_patterns(tmp_path, each=20, metadata=write_plots(tmp_path)):
        pass
    write_up_connection(tmp_path)
    export = ("export", "--data-dir", tmp_path / "data")
    split = ("--split-by", "plot", "--hold-out", "P03")
    run_bfal(*export, *split, "--format", "model", "-o", tmp_path / "model")
    model = ImageClassifier.load(tmp_path / "model")
    assert (model.scores["test"].images, model.scores["validation"].images) == (12, 12)
    assert len(model.classifier.exemplars_) == 36
    run_bfal(
        *export, *split, "--where", "camera=000", "--format", "folders", "-o", tmp_path / "set"
    )
    assert {int(path.stem) for path in tmp_path.glob("set/test/*/*")} == set(range(26, 37, 2))
    run_bfal(*export, "--where", "plot=P05", "-o", tmp_path / "labels.csv")
    with (tmp_path / "labels.csv").open(encoding="utf-8-sig") as file:
        assert get_task_ids(list(csv.DictReader(file))) == set(range(49, 61))


def test_a_detection_export_keeps_each_track_in_one_split(tmp_path):
    photos = Photos(tmp_path)
    photos.directory = tmp_path / "data/pools/1"
    photos.studio.template = TEMPLATE
    tracks = ["ab", "bc", "cd", "ef", "gh"]  # of the two boxes in each photo
    for number, track_ids in enumerate(tracks, 1):
        photos.add(f"{number}.png", encode_image(make_pattern_image(number, 0).resize((80, 80))))
        boxes = [
            make_box(track_id, 50 * index, 0, 50, 100) | {"meta": {"track_id": track_id}}
            for index, track_id in enumerate(track_ids)
        ]
        photos.studio.update_task(number, annotations=[make_annotation(number, *boxes)])
    photos.embed_pool(regions=True)
    fill_log(tmp_path / "data", {1: 10_000}, [(10_001, 10_000, "yes")])
    options = {"regions": True, "metadata": write_plots(tmp_path)}
    with serve_offline(tmp_path / "data", photos.root, **options) as api:
        unsplit = zipfile.ZipFile(io.BytesIO(api.get("export?format=yolo").content))
        assert b'unnamed: ["class 1"' in unsplit.read("data.yaml") and unsplit.read("val.txt")
        coco = api.get("export?format=coco&split_by=track_id&hold_out=a").json()
        splits = [image["split"] for image in coco["images"]]
        assert splits[:3] == ["test"] * 3 and sorted(splits[3:]) == ["train", "validation"]
        assert [box["track_id"] for box in coco["annotations"]] == list("".join(tracks))
        assert coco["images"][0]["metadata"]["camera"] == "001"
        assert "track_id" not in coco["images"][0]["metadata"]
        assert api.get("export?format=coco").json() == coco
        assert [row["region_id"] for row in api.get_table(where="track_id=c")] == ["c", "c"]
        yolo = zipfile.ZipFile(io.BytesIO(api.get("export?format=yolo&where=camera=000").content))
        labels = {name for name in yolo.namelist() if name.startswith("labels/")}
        assert labels == {"labels/test/2.txt", f"labels/{splits[3]}/4.txt"}


def test_values_follow_renamed_files_and_include_task_fields(tmp_path):
    photos = Photos(tmp_path)
    photos.add_numbered(3)
    data = {"image": build_local_url("3.png"), "depth": 1.5, "plot": "P9", "boxes": [1]}
    photos.studio.update_task(3, data=data)
    path = tmp_path / "plots.csv"
    path.write_text("image,plot\n1.png,A\n2.png,B\n")

    def read_column(column):
        with closing(Store(tmp_path / "project.sqlite3")) as store:
            reader = MetadataReader(store, photos.embed_pool(), lambda: Options(metadata=path))
            return reader.get_table().get_column(column).tolist()

    assert read_column("plot") == ["A", "B", "P9"]
    photos.swap_files("1.png", "2.png")
    assert read_column("plot") == ["B", "A", "P9"]
    (photos.root / "1.png").rename(photos.root / "renamed.png")
    photos.studio.edit_url(1, build_local_url("renamed.png"))
    path.write_text("image,plot\n1.png,A\n2.png,B\n3.png,C\n")
    assert read_column("plot") == ["B", "A", "C"]
    assert read_column("depth") == ["", "", "1.5"]
    photos.studio.update_task(3, data=data | {"depth": "007"})
    assert read_column("depth") == ["", "", "007"]
    assert not photos.workers.urls


def test_an_ecotaxa_table_is_read_as_it_is(tmp_path):
    path = tmp_path / "ecotaxa_export.tsv"
    path.write_text(
        'img_file_name\tobject_id\tobject_date\n[t]\t[t]\t[f]\n"a/1.jpg"\tx\t20240101\n'
    )
    file = read_metadata_file(path)
    assert (file.image_names, file.columns) == (["a/1.jpg"], ["object_id", "object_date"])
    assert file.cells.tolist() == [["x", "20240101"]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("plot,camera\nP1,2\n", "needs a column headed `image`"),
        ("image\n1.png\n", "no column besides"),
        ("image,plot,plot\n1.png,a,b\n", "2 columns headed 'plot'"),
        ("image,plot\n1.png,a\n1.png,b\n", "line 3: '1.png' has other values on line 2"),
        ("image,plot\n9.png,a\n", "names no image"),
        ("image,plot\n" + "1.png,a\n" * 4, "exceeds the limit"),
    ],
)
def test_an_invalid_file_is_refused_before_any_server_starts(tmp_path, monkeypatch, text, message):
    monkeypatch.setattr(metadata_file, "MAX_ROWS", 3)
    path = tmp_path / "plots.csv"
    path.write_text(text)
    with pytest.raises(BfalError, match=message):
        check_local_files(Options(metadata=path), tmp_path, ["1.png", "2.png"])


def test_where_selects_the_images_of_the_model_and_of_the_checks(api, tmp_path):
    params = {"split_by": "plot", "hold_out": ["P03"], "split": "80/0/20", "where": ["camera=001"]}
    zipfile.ZipFile(io.BytesIO(api.get("export/model", params=params).content)).extractall(tmp_path)
    model = ImageClassifier.load(tmp_path)
    assert len(model.classifier.exemplars_) == 24
    assert model.scores["test"].images == 6
    assert api.request_json("POST", "export/checks", **params) == {"images": 6}
    assert (
        api.get("export/model?where=camera=9").status_code == api.get("export?where=a").status_code
    )


def test_annotators_see_only_the_chosen_columns(api):
    assert api.project.metadata.describe_image(1) == ""
    api.project.metadata.get_table()
    api.project.set_options(replace(api.project.options, shown_columns="note, plot"))
    assert api.project.metadata.describe_image(1) == "note: =1+1 · plot: P01"


def test_same_class_has_a_fitted_error_rate_that_a_restart_keeps(tmp_path):
    path = write_plots(tmp_path, {task: f"{task % 3}-{task // 15}" for task in PLOTS})
    with serve_patterns(tmp_path, each=20, metadata=path, same_class="plot") as api:
        rows = api.get_table()
        assert api.project.get_status().same_class_error_rate < 0.1
    with serve_offline(
        tmp_path / "data", tmp_path / "files", metadata=path, same_class="plot"
    ) as api:
        assert api.get_table() == rows
        api.project.set_options(replace(api.project.options, same_class="camera"))
        assert api.project.get_status().same_class_error_rate > 0.5
        api.project.set_options(replace(api.project.options, same_class="track"))
        assert api.project.get_status().same_class_error_rate is None
        with pytest.raises(BfalError, match="no metadata column 'track'"):
            check_local_files(api.project.options, None, ())


def test_a_restart_checks_columns_against_the_stored_metadata_file(tmp_path):
    options = Options(shown_columns="plot")
    check_local_files(options, None, (), is_resumed=True)
    check_local_columns(options, write_plots(tmp_path, PLOTS))
    with pytest.raises(BfalError, match="no metadata column 'plot'"):
        check_local_columns(options, None)


def test_a_mistyped_filter_can_be_corrected_or_removed_on_its_error_page(api):
    response = api.get(f"{api.pages}classes?view=rows&where=plot%3D%22P1")
    assert response.status_code == 409 and "its values are" in response.text
    assert 'name="where" value="plot=&#34;P1"' in response.text
    assert '<a href="?view=rows">Show all</a>' in response.text


def test_the_other_pages_keep_the_filter_and_show_only_its_images(api):
    api.request_json("POST", "junk", images=[10, 20])
    query = "where=plot%3DP01"
    pages = {
        link: api.get(f"{api.pages}{link}{query}").text
        for link in ("junk?", "search?like=1&", "export?", "outliers?", "suspects?", "map?")
    }
    for page in pages.values():
        assert "plot=P01: 6 confirmed and 5 inferred" in page
        assert f'href="export?{query}"' in page
    assert set(re.findall(r'data-image="(\d+)"', pages["junk?"])) == {"10"}
    hits = re.findall(r'data-image="(\d+)"', pages["search?like=1&"])
    assert set(map(int, hits)) == set(range(1, 13)) - {10}
    assert f"export/model?{query}" in pages["export?"]


@pytest.mark.parametrize("seed", range(20))
def test_the_bounds_of_a_part_hold_wherever_the_errors_are(seed):
    rng = np.random.default_rng(seed)
    is_correct = np.sort(rng.random(200) < rng.uniform(0.5, 1))
    size = rng.integers(1, 200)
    low, high = bound_accuracy(is_correct.mean(), is_correct.mean(), size / 200) or (0, 1)
    assert low - 1e-9 <= is_correct[:size].mean() <= is_correct[-size:].mean() <= high + 1e-9
