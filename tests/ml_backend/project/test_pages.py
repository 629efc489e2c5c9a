"""Lineups and sheets, from the learner to a task's data, and from an annotation to the log."""

import json
from contextlib import closing
from dataclasses import astuple
from types import SimpleNamespace

import numpy as np
import pytest

from bfal_core import Answer, Class, Question
from bfal_core.questions.question import Timing
from ml_backend.project.annotators import LOADING_SECONDS, fit_timing
from ml_backend.project.attention_checks import (
    ACTIVE_PAGE_WINDOW,
    ATTENTIVE_SHEET_COUNT,
    are_all_annotators_attentive,
    insert_attention_checks,
)
from ml_backend.project.pair_setup import SHOWS_PAGES
from ml_backend.project.recording import record_event, record_task
from ml_backend.settings import Options
from ml_backend.store import Store
from ml_backend.store.pairs import AnsweredPage
from ml_backend.studio.formats import FORMATS
from ml_backend.studio.formats.tiles import TileImage
from ml_backend.studio.pairs import Tile, build_page_data, parse_pair_task
from tests.e2e.helpers import wait_until
from tests.e2e.pages import build_result, get_true_choices
from tests.ml_backend.project.payloads import (
    make_annotation,
    make_deleted_event,
    make_saved_event,
    make_task,
)
from tests.ml_backend.project.rig import IMAGE_COUNT
from tests.offline import serve_patterns

TRUTH = {image: image % 8 for image in range(1, IMAGE_COUNT + 1)}


def make_page_task(format, id=1):
    """Return a lineup of three, or a sheet of three between two attention checks (no, yes)."""
    checks = [None] * 3 if format == "lineup" else [False, None, None, None, True]
    pairs = [(1, 10 + i) if format == "lineup" else (10 + i, 1) for i in range(len(checks))]
    tiles = [
        Tile(*p, "image", f"#{p[0]}", f"#{p[1]}", s) for p, s in zip(pairs, checks, strict=True)
    ]
    task = make_task(id, query=pairs[1][0], sample=pairs[1][1])
    task["data"] |= FORMATS[format].build_task_data(
        task["data"], [TileImage("data:", "t.jpg")] * len(checks)
    )
    task["data"] |= build_page_data(format, tiles, {"#1": "1.jpg"})
    return json.loads(json.dumps(task))


def get_logged_answers(store):
    return [entry["same"] for _, entry in store.log.list_pending_entries()]


@pytest.mark.parametrize(
    ("format", "marked", "chosen", "expected", "answer_count"),
    [
        ("lineup", [], "2", [False, True], 2),
        ("lineup", [], "2?", [False, None, False], 3),
        ("lineup", [], "no", [False] * 3, 3),
        ("lineup", [], "yes", [None] * 3, 3),
        ("lineup", [], None, [None] * 3, 3),
        ("lineup", [], "4", [None] * 3, 0),
        ("sheet", ["2", "5"], "yes", [True, False, False], 3),
        ("sheet", ["1", "2"], "no", [False, True, True], 3),
        ("sheet", ["1", "3?"], "no", [True, None, True], 3),
        ("sheet", ["2", "3", "3?", "5?"], "yes", [True, None, False], 3),
        ("sheet", ["2", "5"], "unsure", [None] * 3, 3),
        ("sheet", ["2", "5"], None, [None] * 3, 3),
        ("sheet", [], "no", [None] * 3, 3),
        ("sheet", [], "yes", [None] * 3, 3),
        ("sheet", ["2", "5"], "no", [None] * 3, 3),
        ("sheet", ["5", "6"], "yes", [None] * 3, 0),
        ("sheet", ["5", {}], "yes", [None] * 3, 0),
    ],
)
def test_a_page_is_parsed_into_answers(store, format, marked, chosen, expected, answer_count):
    record_event(
        store,
        make_saved_event(
            make_page_task(format), make_annotation(1, result=build_result(marked, chosen))
        ),
    )
    assert get_logged_answers(store) == expected
    assert {entry["format"] for _, entry in store.log.list_pending_entries()} == {format}
    assert store.pairs.count_answers() == len(list(store.pairs.iter_answers())) == answer_count


def test_an_edit_replaces_all_answers_and_a_deletion_withdraws_them(store):
    sheet = make_page_task("sheet")
    record_event(
        store,
        make_saved_event(sheet, make_annotation(1, result=build_result([], "no"), lead_time=6)),
    )
    assert [page.failed_attention_check for page in store.pairs.list_answered_pages()] == [True]
    edited = make_annotation(1, edited=5, result=build_result(["3", "5"], "yes"), lead_time=9)
    record_event(store, make_saved_event(sheet, edited))
    assert get_logged_answers(store) == [False, True, False]
    answers = [(a.query, a.sample, a.verdict, a.seconds) for a in store.pairs.iter_answers()]
    assert answers == [(11, 1, "no", 3), (12, 1, "yes", 3), (13, 1, "no", 3)]
    assert store.pairs.list_answered_pages() == [("sheet", "nyn", 1, 9, True, False, 2)]
    # An edit adds to the lead time, which is therefore left out.
    assert fit_timing(store.pairs.list_answered_pages()) == Timing(guard=1.2)

    record_event(store, make_deleted_event(1))
    assert (get_logged_answers(store), store.pairs.count_answers()) == ([], 0)
    assert [len(task.page.questions) for task in store.pairs.list_open_tasks()] == [3]


@pytest.mark.parametrize(
    "damage", [{"tiles": []}, {"tiles": [{}]}, {"format": "wall"}, {"shown": {"#1": 1}}]
)
def test_a_damaged_page_is_not_taken_for_a_pair(damage):
    assert parse_pair_task(make_page_task("sheet")["data"] | damage) is None


def record_sheet(project, marked):
    """Record a sheet of the images 10 to 14 beside image 1, with the tiles `marked`."""
    sheet = make_page_task("sheet", id=99)
    for holder in (sheet["data"], *sheet["data"]["tiles"]):
        for side in ("query", "sample"):
            image = holder.get(f"{side}_task", holder[side])
            holder[f"{side}_item"] = project.pool.get_item_for_task(image)
    annotation = make_annotation(99, result=build_result(marked, "yes"), lead_time=5)
    record_event(project.store, make_saved_event(sheet, annotation))


def test_a_failed_check_counts_only_while_the_labels_agree_with_it(tmp_path):
    with serve_patterns(tmp_path) as api:

        def count_failures_after_move(class_id, task_id):
            api.request_json("POST", f"classes/{class_id}/images", images=[task_id])
            return sum(one["careless_sheets"] for one in api.request_json("GET", "annotators"))

        record_sheet(api.project, ["1", "5"])  # Image 10 is the negative control, 14 the positive.
        api.request_json("POST", "classes/1/images", images=[1, 14])
        assert count_failures_after_move(2, 10) == 1
        assert count_failures_after_move(1, 10) == 0


def test_status_gives_each_formats_seconds_and_errors(tmp_path):
    with serve_patterns(tmp_path) as api:
        assert api.request_json("GET", "status")["formats"] == []
        record_sheet(api.project, ["4", "5"])
        pairs, sheets = api.request_json("GET", "status")["formats"]
        assert (pairs["format"], sheets["format"], sheets["answers"]) == ("pair", "sheet", 3)
        assert sheets["seconds"] == pytest.approx(5 + LOADING_SECONDS, rel=0.1)
        rate = sheets["error_rate"]
        assert 0 < rate["low"] < rate["mean"] < rate["high"] < 0.5
        assert 'id="formats"' in api.get(api.pages).text


def enable_mixed_pages(rig, **options):
    rig.store.set_metadata(SHOWS_PAGES, True)
    rig.options = Options(pages="mixed", **options)
    # Classes that overlap, so that there is much to ask.
    rig.pool.features += np.random.default_rng(1).normal(0, 0.25, rig.pool.features.shape)
    rig.embed_rows(IMAGE_COUNT)


def answer_next_page(rig):
    """Answer the oldest page correctly. Return its task, or None if no page will come."""
    rig.learner.get_snapshot()
    pairs = rig.store.pairs
    queue = rig.queue
    wait_until(
        "a page",
        lambda: (
            pairs.list_open_tasks()
            or (rig.learner.questions.halt and not queue.list_open_questions())
        ),
    )
    if not (waiting := pairs.list_open_tasks()):
        return None
    id = waiting[0].id
    data = rig.sent[id - 1]
    given = make_annotation(id, at=9 * id, result=build_result(*get_true_choices(data, TRUTH)))
    task = {"id": id, "data": data, "annotations": [given]}
    record_task(rig.store, task, pairs.get_revision())
    return task


def test_pages_keep_to_the_budget_and_are_rebuilt_from_their_tasks(rig, tmp_path):
    enable_mixed_pages(rig, budget=200)
    tasks = list(iter(lambda: answer_next_page(rig), None))
    assert rig.store.pairs.count_answers() == 200
    assert tasks[0]["data"]["progress"].startswith("Question 1 of 200 · ")
    assert {"lineup", "sheet"} <= {task["data"].get("format") for task in tasks}
    sheets = [task["data"] for task in tasks if task["data"].get("format") == "sheet"]
    assert all(any(tile["sure"] is False for tile in sheet["tiles"]) for sheet in sheets)

    entries = rig.learner.call_function(lambda session: session.learner.log).values()
    answers = [entry for entry in entries if isinstance(entry, Answer)]
    assert len(answers) == 200
    assert all(a.same in (None, a.query % 8 == a.sample % 8) for a in answers)
    assert sum(answer.same is None for answer in answers) <= 20

    with closing(Store(tmp_path / "new.sqlite3")) as store:
        for task in json.loads(json.dumps(tasks)):
            record_task(store, task, 0)
        assert list(store.pairs.iter_answers()) == list(rig.store.pairs.iter_answers())


def test_going_back_to_pairs_withdraws_the_pages_and_keeps_their_answers(rig):
    enable_mixed_pages(rig)
    pairs = rig.store.pairs
    while not (
        pairs.count_answers() > 20 and any(task.page.tiles for task in pairs.list_open_tasks())
    ):
        answer_next_page(rig)
    before = list(pairs.iter_answers())
    rig.options = Options()
    rig.learner.get_snapshot()
    wait_until(
        "pairs alone", lambda: {task.page.format for task in pairs.list_open_tasks()} == {"pair"}
    )
    assert list(pairs.iter_answers()) == before


def make_answered_page(format, verdicts, seconds=1.0, by=1, has_failed=False, check_count=0):
    return AnsweredPage(format, verdicts, by, seconds, False, has_failed, check_count)


def test_page_timing_is_fitted_to_lead_times_despite_breaks():
    random = np.random.default_rng(0)
    true = Timing(3.0, 0.3, 0.8, guard=0.3)
    pages = []
    for tiles in random.choice([2, 4, 10, 16], 300).tolist():
        yes = int(random.integers(tiles // 2 + 1))
        seconds = (true.page + true.tile * tiles + true.click * yes) * random.lognormal(0, 0.2)
        seconds += 600 * (random.random() < 0.1) - LOADING_SECONDS
        pages.append(
            make_answered_page("sheet", "y" * yes + "n" * (tiles - yes - 1), seconds, check_count=1)
        )
    assert astuple(fit_timing(pages)) == pytest.approx(astuple(true), rel=0.2)
    after_a_break = fit_timing([make_answered_page("pair", "y", 600)])
    assert astuple(after_a_break) == pytest.approx(astuple(Timing(guard=0.6)), rel=0.02)


def test_attention_checks_are_reduced_only_while_all_active_annotators_pass_them():
    good = [make_answered_page("sheet", "yn")] * ATTENTIVE_SHEET_COUNT
    miss = [make_answered_page("sheet", "uu", has_failed=True)]
    newcomer = [make_answered_page("pair", "y", by=2)]
    pairs = [make_answered_page("pair", "y")] * ACTIVE_PAGE_WINDOW
    assert all(map(are_all_annotators_attentive, (good, good + miss, pairs + good + newcomer)))
    assert not any(map(are_all_annotators_attentive, ([], good[1:], miss + good, good + newcomer)))


@pytest.mark.parametrize(
    ("confirmed_rows", "refused_rows", "expected"),
    [
        ([], [], None),
        ([1], [], None),
        ([4], [], 4),
        ([4], [1], 4),
        ([4], [1, 3], 3),
        ([], [1, 2], 2),
    ],
)
def test_a_negative_control_needs_an_answer_and_prefers_a_distant_refused_class(
    confirmed_rows, refused_rows, expected
):
    # Each row founds a class. By rising similarity to the sample, row 0, they are 4, 3, 5, 2, 1.
    angles = np.linspace(0, np.pi, 6)
    features = np.column_stack([np.cos(angles), np.sin(angles)])
    classes = [Class(row, None, row, (row,) * (row in confirmed_rows)) for row in range(6)]
    learner = SimpleNamespace(answers=[Answer(row, 0, False) for row in refused_rows])
    session = SimpleNamespace(learner=learner, rows=SimpleNamespace(count=6), can_show=bool)
    pool = SimpleNamespace(get_features=lambda: features, get_item=str)
    tiles = insert_attention_checks([Question(6, 0)], classes, session, pool, attentive=False)
    controls = [question.query for question, is_same in tiles or [] if is_same is False]
    assert controls == ([expected] if expected else [])
