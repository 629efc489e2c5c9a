"""A catalogue and search, through the API. Reference photos work with any model."""

import threading
from dataclasses import replace

import numpy as np
import pytest

from bfal_core import Learner
from bfal_core.projection import normalize_rows
from ml_backend.embedding.text import TextModel
from ml_backend.review import search
from tests.catalogues import write_catalogue
from tests.e2e.helpers import wait_until
from tests.offline import add_answers, make_pattern_image, serve_offline, serve_patterns


def get_suggestions(api):
    return {entry["id"]: entry["suggestions"] for entry in api.request_json("GET", "classes")}


def test_suggestions_are_shown_and_never_exported(tmp_path):
    file = write_catalogue(tmp_path, {"<Zero>": 0, "One": 1, "Nine": 9, "c0413": None})
    with serve_patterns(tmp_path, classes=file) as api:
        wait_until("suggestions", lambda: any(get_suggestions(api).values()))
        assert get_suggestions(api) == {1: ["<Zero>"], 2: ["One"], 3: []}
        assert {row["class_name"] for row in api.get_table()} == {""}
        for route in ("export?format=label-studio", "export/template"):
            assert "Zero" not in api.get(route).text

        assert api.request_json("PATCH", "classes/2", name="one")["suggestions"] == []
        listed = {
            n["name"]: (n["classes"], n["suggested_for"])
            for n in api.request_json("GET", "catalogue")
        }
        nowhere = ([], [])
        assert listed == {"<Zero>": ([], [1]), "One": ([2], []), "Nine": nowhere, "c0413": nowhere}
        assert api.project.namer.get_offered_names(api.project.classes) == [
            "<Zero>",
            "Nine",
            "c0413",
            "one",
        ]
        page = api.get(api.pages + "names").text
        assert "Not found yet: 2" in page and "&lt;Zero&gt;" in page

        write_catalogue(tmp_path, {"Two": 2})
        wait_until("the new file", lambda: get_suggestions(api) == {1: [], 2: [], 3: ["Two"]})
        file.write_text("name,image\nTwo,nowhere.png")
        problem = wait_until("the problem", lambda: api.project.namer.problem)
        assert "line 2" in problem and problem in api.request_json("GET", "status")["problems"]


def test_a_large_pool_is_indexed_before_the_first_search(tmp_path, monkeypatch):
    monkeypatch.setattr("ml_backend.embedding.search.MAX_EXACT_ROWS", 10)
    monkeypatch.setattr("ml_backend.embedding.search.CANDIDATE_COUNT", 20)
    monkeypatch.setattr("ml_backend.project.naming.POLL_INTERVAL_SECONDS", 0.1)
    with serve_patterns(tmp_path) as api:
        wait_until("the index", lambda: api.project.namer.get_search_index()[0]._projections)
        hits = api.request_json("GET", "images/7/similar?limit=12")
        assert {hit["task_id"] for hit in hits} == set(range(1, 37, 3))


def test_search_by_example_leaves_out_junk(tmp_path):
    with serve_patterns(tmp_path) as api:
        api.request_json("POST", "junk", images=[10])
        entry = api.request_json("GET", "images/7/similar?limit=11")
        assert entry[0]["task_id"] == 7
        assert {hit["task_id"] for hit in entry} == set(range(1, 37, 3)) - {10}
        assert {hit["class_id"] for hit in entry} == {1}
        assert api.get("images/99/similar").status_code == 404
        assert "default model" in api.get("search?text=cat").json()["detail"]
        assert "No catalogue" in api.get(api.pages + "names").text


def test_search_by_text_announces_the_download_first(tmp_path, monkeypatch):
    with serve_patterns(tmp_path) as api:
        missing = [1_164_000_000]
        monkeypatch.setattr(search, "find_text_model", lambda model: replace(model, kind="siglip"))
        monkeypatch.setattr(search, "count_missing_bytes", lambda _: missing[0])
        like_kind_2 = normalize_rows(
            np.float32(make_pattern_image(2, 0).resize((8, 8))).reshape(1, -1) - 128
        )
        monkeypatch.setattr(TextModel, "encode_texts", lambda *_: like_kind_2)
        assert "download of 1,164 MB" in api.get("search?text=two").json()["detail"]
        assert "Download it" in api.get(api.pages + "search?q=two").text
        assert api.request_json("POST", "search/download")["ready"] is False
        assert api.project.namer.is_text_model_requested
        missing[0] = 0
        assert {hit["class_id"] for hit in api.request_json("GET", "search?text=two&limit=12")} == {
            3
        }


@pytest.mark.parametrize("answers", [[], [(4, 1, "yes")]])
def test_classes_are_proposed_once_and_only_before_many_answers(tmp_path, monkeypatch, answers):
    file = write_catalogue(tmp_path, {"One": 1, "Two": 2, "Nine": 9})
    proposed = []
    propose = Learner.propose
    monkeypatch.setattr(Learner, "propose", lambda *a: (proposed.append(a[1]), propose(*a)))

    def labels(directory):
        with serve_offline(directory / "data", directory / "files", classes=file) as api:
            wait_until("the catalogue", api.project.namer.get_embedded_catalogue)
            return api.get_labels(), api.project.pool

    with serve_patterns(tmp_path / "answered"):
        pass
    labels(tmp_path / "answered")
    assert proposed == []

    monkeypatch.setattr("tests.offline.add_answers", lambda store, _: add_answers(store, answers))
    with serve_patterns(tmp_path / "new"):
        pass
    first, pool = labels(tmp_path / "new")
    assert labels(tmp_path / "new")[0] == first
    assert [sorted((pool.get_task_id(row) - 1) % 3 for row in rows) for rows in proposed] == [
        [1, 2]
    ]
    assert {label["class_name"] for label in first.values()} == {""}


def test_the_page_shows_a_note_while_the_catalogue_is_being_read(tmp_path, monkeypatch):
    read = TextModel.encode_photo
    resume_event = threading.Event()
    monkeypatch.setattr(
        TextModel, "encode_photo", lambda *call: resume_event.wait(120) and read(*call)
    )
    with serve_patterns(tmp_path, classes=write_catalogue(tmp_path, {"Zero": 0})) as api:
        wait_until("the note", lambda: "on their way" in api.get(api.pages + "names").text)
        resume_event.set()
        wait_until("suggestions", lambda: any(get_suggestions(api).values()))
        assert "on their way" not in api.get(api.pages + "names").text


def test_a_catalogue_that_the_model_cannot_read_is_reported(tmp_path):
    file = write_catalogue(tmp_path, {"Zero": None})
    with serve_patterns(tmp_path, classes=file) as api:
        problem = wait_until("the warning", lambda: api.project.namer.problem)
        assert "pixels cannot read text" in problem
        assert problem in api.request_json("GET", "status")["problems"]
        assert "cannot read text" in api.get(api.pages + "names").text
        write_catalogue(tmp_path, {"Zero": 0})
        wait_until("its end", lambda: not api.project.namer.problem)
