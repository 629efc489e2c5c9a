"""From Label Studio's events and polled tasks to the store and the log."""

import tempfile
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ml_backend.project.recording import (
    record_event,
    record_task,
    restore_annotations,
    unlink_tasks,
)
from ml_backend.store import Draw, Store, log
from tests.ml_backend.project.payloads import (
    make_annotation,
    make_deleted_event,
    make_saved_event,
    make_task,
)

# For each annotation, its verdicts over time, and whether it is deleted in the end.
HISTORIES = st.lists(
    st.tuples(
        st.lists(st.sampled_from(["yes", "no", "unsure"]), min_size=1, max_size=3), st.booleans()
    ),
    min_size=1,
    max_size=4,
)
ANSWER_BY_VERDICT = {"yes": True, "no": False, "unsure": None}


def get_verdicts(store):
    return {answer.annotation: answer.verdict for answer in store.pairs.iter_answers()}


def get_entries(store):
    return [entry for _, entry in store.log.list_pending_entries()]


def get_logged_pairs(store):
    return [(entry["query"], entry["same"]) for entry in get_entries(store)]


def poll_task(store, task):
    return record_task(store, task, store.pairs.get_revision())


def push_annotation(store, task, annotation):
    record_event(store, make_saved_event(task, annotation))


@pytest.fixture(params=["webhook", "polling"])
def report(request, store):
    """A function that reports a task's last annotation in an event, or the task in a poll."""

    def report_task(task):
        if request.param == "webhook":
            push_annotation(store, task, task["annotations"][-1])
        else:
            poll_task(store, task)

    return report_task


@settings(derandomize=True, deadline=None, max_examples=40)
@given(HISTORIES, st.booleans(), st.randoms(use_true_random=False))
def test_events_in_any_order_and_number_end_in_label_studios_state(histories, is_lossy, random):
    events = []
    final_annotations = []
    expected = {}
    for id, (history, is_deleted) in enumerate(histories, 1):
        versions = [make_annotation(id, verdict, edited=n) for n, verdict in enumerate(history)]
        events += [make_saved_event(make_task(1), version) for version in versions]
        if is_deleted:
            events.append(make_deleted_event(id))
        else:
            final_annotations.append(versions[-1])
            expected[id] = history[-1]
    events = [event for event in events for _ in range(random.randint(0 if is_lossy else 1, 2))]
    random.shuffle(events)
    with tempfile.TemporaryDirectory() as path, closing(Store(Path(path, "log"))) as store:
        for event in events:
            record_event(store, event)
        if is_lossy:
            poll_task(store, make_task(1, *final_annotations))
        assert get_verdicts(store) == expected
        logged = sorted(str(entry["same"]) for entry in get_entries(store))
        assert logged == sorted(str(ANSWER_BY_VERDICT[verdict]) for verdict in expected.values())
        assert not (expected and store.pairs.list_open_tasks())


def test_a_slow_poll_does_not_undo_later_events(store):
    polled = make_task(1, make_annotation(1), make_annotation(2))
    poll_task(store, polled)
    since_revision = store.pairs.get_revision()
    push_annotation(store, make_task(1), make_annotation(1, "no", edited=1))
    record_event(store, make_deleted_event(2))
    push_annotation(store, make_task(1), make_annotation(3))
    assert not record_task(store, polled, since_revision)
    assert get_verdicts(store) == {1: "no", 3: "yes"}


def test_an_answer_stays_with_the_displayed_pair_when_the_task_is_edited(store):
    poll_task(store, make_task(1))
    push_annotation(store, make_task(1, query=8), make_annotation(1))
    assert get_entries(store) == [log.make_answer_entry("#1", "#2", True, 1)]


def test_a_deleted_task_keeps_its_answer(store):
    poll_task(store, make_task(1, make_annotation(1)))
    poll_task(store, make_task(2))
    record_event(store, {"action": "TASKS_DELETED", "tasks": [{"id": 1}, {"id": 2}]})
    assert (get_verdicts(store), get_logged_pairs(store)) == ({1: "yes"}, [("#1", True)])
    assert (store.pairs.get_task_ids(), store.pairs.list_open_tasks()) == (set(), [])


def test_a_poll_without_data_is_corrected_when_a_task_id_was_reused(store):
    poll_task(store, make_task(1, make_annotation(1)))
    reused = make_task(1, make_annotation(2, "no", at=20), query=8, pair_id="another", at=10)
    poll_task(store, {name: value for name, value in reused.items() if name != "data"})
    poll_task(store, reused)
    assert get_logged_pairs(store) == [("#1", True), ("#8", False)]


def test_reused_task_and_annotation_ids_lose_nothing(store, report):
    report(make_task(1, make_annotation(1)))
    report(make_task(1, make_annotation(1, "no", at=20), query=8, pair_id="another", at=10))
    assert get_logged_pairs(store) == [("#1", True), ("#8", False)]
    record_event(store, make_deleted_event(1))
    assert get_logged_pairs(store) == [("#1", True)]


def test_an_older_database_removes_no_answer_and_no_edit(store):
    poll_task(store, make_task(1, make_annotation(1, "no", at=10, edited=50)))
    poll_task(store, make_task(2, make_annotation(2, at=70), query=3))
    before = get_entries(store)
    poll_task(store, make_task(1, make_annotation(1, at=10), updated_at=10))
    poll_task(store, make_task(2, query=3, updated_at=5))
    assert store.pairs.get_unsynced_withdrawals() == {2: "settled"}
    # Closing the task moves its `updated_at`, which is no deletion either.
    poll_task(store, make_task(2, query=3, updated_at=100))
    assert (get_entries(store), store.pairs.list_open_tasks()) == (before, [])

    # Once the newer database is back, its annotations can be deleted as before.
    poll_task(store, make_task(2, make_annotation(2, at=70), query=3))
    assert get_entries(store) == before
    poll_task(store, make_task(2, query=3))
    assert get_entries(store) == before[:1]


def test_an_older_database_that_was_used_before_bfal_saw_it_removes_no_answer(store):
    for id in (5, 6, 7):
        poll_task(store, make_task(id, make_annotation(id, at=10 * id), query=id))
    poll_task(store, make_task(6, make_annotation(5, "no", at=500, by=2), query=6))
    poll_task(store, make_task(7, make_annotation(6, "no", at=510, by=2), query=7))
    expected = [("#5", True), ("#6", True), ("#7", True), ("#6", False), ("#7", False)]
    assert get_logged_pairs(store) == expected


@pytest.mark.parametrize("new_id", [1, 9])
def test_a_task_that_is_exported_deleted_and_imported_counts_once(store, new_id):
    poll_task(store, make_task(1, make_annotation(1)))
    before = store.log.list_pending_entries()
    if new_id != 1:
        unlink_tasks(store, [1])
    poll_task(store, make_task(new_id, make_annotation(new_id, at=60), pair_id="pair 1", at=59))
    assert store.log.list_pending_entries() == before
    record_event(store, make_deleted_event(new_id))
    assert get_entries(store) == []


def test_deleting_many_annotations_is_one_edit_that_can_be_undone(store):
    for id in range(1, 6):
        poll_task(store, make_task(id, make_annotation(id), query=10 + id))
    before = list(store.pairs.iter_answers())
    record_event(store, make_deleted_event(1))
    assert store.edits.list_latest() == []
    record_event(store, make_deleted_event(2, 3))
    poll_task(store, make_task(4, query=14))
    (edit,) = store.edits.list_latest()
    assert "4 annotations" in edit.summary and get_verdicts(store) == {5: "yes"}

    unlink_tasks(store, [1])
    restore_annotations(store, edit.id)
    poll_task(store, make_task(4, query=14))
    assert list(store.pairs.iter_answers()) == before and len(get_entries(store)) == 5
    assert store.pairs.get_unsynced_withdrawals() == dict.fromkeys([2, 3, 4], "settled")


def test_skip_on_an_answered_page_keeps_its_answer(store, report):
    report(make_task(1, make_annotation(1)))
    report(make_task(1, make_annotation(1, "no", edited=5, was_cancelled=True)))
    # The poll may come only after the skip.
    report(make_task(2, make_annotation(2, "no", edited=5, was_cancelled=True), query=3))
    report(make_task(3, make_annotation(3, was_cancelled=True), query=4))
    assert get_verdicts(store) == {1: "yes", 2: "no"}
    assert [entry.get("skipped") for entry in get_entries(store)] == [None, None, True]


def test_a_second_annotation_of_a_task_counts_too(store, report):
    report(make_task(1, make_annotation(1)))
    report(make_task(1, make_annotation(1), make_annotation(2, "no", at=9)))
    assert get_verdicts(store) == {1: "yes", 2: "no"}


def test_tasks_that_bfal_did_not_create_are_not_questions(store):
    poll_task(store, {"id": 1, "data": {"query": "a"}, "annotations": [make_annotation(1)]})
    poll_task(store, make_task(2, make_annotation(2), query=10**30))
    assert store.pairs.get_task_ids() == {1, 2}
    assert (get_entries(store), store.pairs.list_open_tasks()) == ([], [])


def test_an_edit_of_an_annotation_replaces_only_the_entries_that_it_changes(store):
    typed_name = [{"from_name": "typed_class", "value": {"text": ["cat"]}}]
    push_annotation(store, make_task(1), make_annotation(1, result=typed_name))
    answer, label = store.log.list_pending_entries()
    assert label[1] == log.make_label_entry("#1", "cat", "picker")
    result = typed_name + make_annotation(1, "no")["result"]
    push_annotation(store, make_task(1), make_annotation(1, result=result, edited=1))
    entries = store.log.list_pending_entries()
    assert entries[0] == label and answer not in entries


def test_an_answer_to_an_unshowable_pair_is_void(store):
    for id in (1, 2):
        poll_task(store, make_task(id))
    store.pairs.withdraw_tasks({1: "unshowable", 2: "settled"})
    for id in (1, 2):
        push_annotation(store, make_task(id), make_annotation(id))
    assert (get_verdicts(store), len(get_entries(store))) == ({2: "yes"}, 1)


def test_a_deleted_audit_task_is_asked_again_only_if_it_had_no_answer(store):
    draws = [Draw("#1", 4, False, sample="#2"), Draw("#5", -1, False), Draw("#3", 4, False, "#2")]
    audit = store.audits.add(0, 10, draws)
    poll_task(store, make_task(1, make_annotation(1, "no"), make_annotation(2), kind="audit"))
    poll_task(store, make_task(2, query=3, kind="audit"))
    repeat = store.audits.get_draws(audit.id)[-1]
    assert store.audits.get_unasked_draws() == [repeat]
    unlink_tasks(store, [1, 2])
    assert [draw.verdict for draw in store.audits.get_draws(audit.id)] == ["no", None, None, None]
    assert store.audits.get_unasked_draws() == [draws[2], repeat]


def test_an_audit_does_not_use_the_answer_that_produced_the_label(store):
    earlier = make_task(1, make_annotation(1))
    poll_task(store, earlier)
    audit = store.audits.add(1, 2, [Draw("#1", 1, True, "#2")])
    poll_task(store, earlier)
    assert [draw.verdict for draw in store.audits.get_draws(audit.id)] == [None]
    poll_task(store, make_task(2, make_annotation(2, "unsure"), kind="audit"))
    assert [draw.verdict for draw in store.audits.get_draws(audit.id)] == ["unsure"]
