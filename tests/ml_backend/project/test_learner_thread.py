"""The learner thread, the queue and the sender, on a growing pool."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

from bfal_core import Answer, Learner
from ml_backend.project import NotReady, learner_thread
from ml_backend.project.learner_thread import MIN_INITIAL_ROWS
from ml_backend.project.question_scheduler import TO_CHECK
from ml_backend.project.session import LearnerSession
from ml_backend.settings import Options
from ml_backend.store import log
from tests.e2e.helpers import wait_until
from tests.ml_backend.project.rig import IMAGE_COUNT


def get_learner(rig):
    return rig.learner.call_function(lambda session: session.learner)


def count_applied_answers(rig):
    entries = rig.learner.call_function(lambda session: session.learner.log).values()
    return sum(isinstance(entry, Answer) for entry in entries)


def list_named_classes(rig):
    return [class_ for class_ in rig.learner.get_snapshot().classes if class_.name]


@contextmanager
def block_learner(rig):
    """Occupy the learner thread for the duration of the block."""
    entered = threading.Event()
    release = threading.Event()
    with ThreadPoolExecutor(1) as caller:
        caller.submit(rig.learner.call_function, lambda _: (entered.set(), release.wait()))
        try:
            wait_until("the blocking call", entered.is_set)
            yield
        finally:
            release.set()


def test_the_learner_starts_early_and_grows_by_doubling(rig, monkeypatch):
    monkeypatch.setattr(learner_thread, "MAX_DOUBLING_TIME_FRACTION", 1e9)
    row_counts = [MIN_INITIAL_ROWS - 1, 300, 599, 600, 990, IMAGE_COUNT]
    assert list(map(rig.embed_rows, row_counts)) == [0, 300, 300, 600, 600, IMAGE_COUNT]


@pytest.mark.parametrize(
    ("seconds_since_refit", "is_fully_read", "expected"),
    [(3, False, False), (20, False, True), (0, True, True)],
)
def test_refits_for_doubling_leave_time_for_embedding(seconds_since_refit, is_fully_read, expected):
    pool = SimpleNamespace(row_count=1000, is_fully_read=is_fully_read)
    assert learner_thread.should_add_rows(pool, 300, 3, seconds_since_refit) == expected


def test_entries_and_class_ids_wait_for_their_images(rig):
    entry = {"kind": "open", "class_id": 7, "row": "#400"}
    rig.store.log.save_changes([log.LogChange("model:1", entry, [400])])
    rig.store.set_choice(900, "unread:900", "late")
    assert (rig.embed_rows(300), rig.pool.prioritized_tasks) == (0, {400})
    assert (rig.embed_rows(400), rig.pool.prioritized_tasks) == (400, {400, 900})
    assert rig.learner.call_function(lambda session: session.learner.founders())[7] == 399
    rig.embed_rows(IMAGE_COUNT)
    assert [class_.name for class_ in list_named_classes(rig)] == ["late"]
    assert [label.item for label in rig.store.log.list_labels("choice")] == ["#900"]


def test_a_label_that_waited_through_a_rename_goes_to_the_renamed_class(rig):
    for task_id in (1, 9, 905):
        rig.store.set_choice(task_id, f"unread:{task_id}", "cat")
    rig.embed_rows(300)
    (cat,) = list_named_classes(rig)
    rig.store.edits.add("rename", "", {"kind": "rename", "class_id": cat.id, "name": "feline"})
    rig.embed_rows(IMAGE_COUNT)
    (feline,) = list_named_classes(rig)
    assert (feline.id, feline.name, feline.members) == (cat.id, "feline", (0, 8, 904))


@pytest.mark.parametrize("answer_count", [0, 12])
def test_the_stored_log_equals_the_learners_and_a_restart_changes_nothing(rig, answer_count):
    for row_count in (300, IMAGE_COUNT):
        rig.embed_rows(row_count)
        for _ in range(answer_count):
            rig.answer_next_pair()
            rig.embed_rows(row_count)

    def compare_with_replay(session):
        stored = list(rig.store.log.iter_applied_entries())
        assert [key for key, _ in stored] == list(session.learner.log)
        restarted = LearnerSession(rig.store, rig.pool, Options()).learner
        assert restarted.classes() == session.learner.classes()
        assert np.array_equal(restarted.labels(), session.learner.labels())
        assert list(rig.store.log.iter_applied_entries()) == stored

    rig.learner.call_function(compare_with_replay)


def test_new_features_give_a_new_learner_with_the_same_classes(rig):
    def list_classes(learner):
        # The founder of a provisional class may move to another row of its cluster.
        return [(class_.id, class_.name, class_.members) for class_ in learner.classes()]

    rig.embed_rows(IMAGE_COUNT)
    rig.answer_next_pair()
    before = get_learner(rig)
    rig.pool.features = np.tile(rig.pool.features, 2)
    rig.pool.identity = "new features"
    after = get_learner(rig)
    assert after is not before
    assert list_classes(after) == list_classes(before)


def test_questions_continue_after_many_unsure_answers(rig):
    rig.embed_rows(IMAGE_COUNT)
    for _ in range(60):
        rig.answer_next_pair("unsure")
        rig.embed_rows(IMAGE_COUNT)
    assert rig.learner.questions.halt is None and rig.wait_for_open_tasks()


def test_a_pair_whose_answer_follows_from_another_is_withdrawn(rig):
    rig.embed_rows(IMAGE_COUNT)
    task = rig.wait_for_open_tasks()[-1]
    rig.store.log.add("annotation", 1, log.make_answer_entry(*task.page.items, False, 1))
    rig.embed_rows(IMAGE_COUNT)
    assert rig.store.pairs.get_task(task.id).withdrawal_reason == "settled"


def test_a_call_sees_the_write_before_it(rig):
    rig.embed_rows(IMAGE_COUNT)
    for count in range(1, 6):
        rig.answer_next_pair()
        assert count_applied_answers(rig) == count


def test_a_busy_learner_gives_reads_the_latest_snapshot_and_times_out_edits(rig, monkeypatch):
    rig.embed_rows(IMAGE_COUNT)
    before = rig.learner.get_snapshot()
    edits = []
    with block_learner(rig), monkeypatch.context() as patch:
        patch.setattr(learner_thread, "CALL_TIMEOUT_SECONDS", 0)
        rig.answer_next_pair()
        assert rig.learner.get_snapshot(recent=True) is before
        with pytest.raises(NotReady, match="still busy"):
            rig.learner.get_snapshot()
        with pytest.raises(NotReady, match="still busy"):
            rig.learner.call_function(edits.append)
    assert rig.learner.get_snapshot().version == rig.store.log.version > before.version
    assert edits == []


def test_a_requested_check_is_asked_again_after_a_failed_send(rig):
    import_tasks = rig.studio.import_tasks
    failed_batches = []

    def fail_once(project_id, task_data):
        rig.studio.import_tasks = import_tasks
        failed_batches.append(task_data)
        raise ConnectionError

    rig.studio.import_tasks = fail_once
    rig.store.set_metadata(TO_CHECK, ["#500"])
    rig.embed_rows(IMAGE_COUNT)
    # Pages that were chosen during the failed send may be sent before it.
    wait_until(
        "the requested check to be sent",
        lambda: "#500" in [task.page.query_item for task in rig.store.pairs.list_open_tasks()],
    )
    assert failed_batches[0][0]["query_item"] == "#500"


def test_spare_pages_are_sent_while_the_learner_adds_rows(rig, monkeypatch):
    entered = threading.Event()
    release = threading.Event()
    add = Learner.add

    def add_when_released(*arguments):
        entered.set()
        release.wait()
        add(*arguments)

    monkeypatch.setattr(Learner, "add", add_when_released)
    rig.embed_rows(300)
    rig.learner.call_function(lambda session: setattr(session, "refit_seconds", 0.9))
    open_count = len(rig.wait_for_open_tasks())
    rig.pool.row_count = IMAGE_COUNT
    try:
        wait_until("the refit", entered.is_set)
        assert len(rig.sent) == open_count
        assert len(rig.learner.get_snapshot().labels) == 300
        for _ in range(open_count + 3):
            rig.answer_next_pair()
            rig.sender.thread.wake_up()
        assert len(rig.learner.get_snapshot(wait_for_refit=False).labels) == 300
    finally:
        release.set()
    wait_until("the new rows", lambda: rig.embed_rows(IMAGE_COUNT) == IMAGE_COUNT)


def test_the_automatic_stop_gives_its_reason_and_can_be_turned_off(rig, monkeypatch):
    monkeypatch.setattr(Learner, "should_stop", True)
    questions = rig.learner.questions
    rig.options = Options(auto_stop=True)
    rig.embed_rows(IMAGE_COUNT)
    assert not questions.should_stop
    rig.answer_next_pair()
    rig.embed_rows(IMAGE_COUNT)
    assert questions.should_stop and "worth its cost" in questions.halt.reason
    while rig.store.pairs.list_open_tasks():
        rig.answer_next_pair()
    rig.options = Options()
    rig.wait_for_open_tasks()


def test_a_learner_that_fails_is_rebuilt_from_the_log(rig, monkeypatch):
    rig.embed_rows(IMAGE_COUNT)
    with monkeypatch.context() as patch:
        patch.setattr(Learner, "apply", lambda *_: 1 / 0)
        rig.answer_next_pair()
        with pytest.raises(NotReady, match="the learner failed: division by zero"):
            rig.embed_rows(IMAGE_COUNT)
        wait_until("the problem", lambda: rig.learner.thread.problem)
    assert count_applied_answers(rig) == 1
