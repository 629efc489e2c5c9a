from dataclasses import replace

import pytest

from ml_backend.project import queue as module
from ml_backend.project.queue import QueueSizePolicy
from ml_backend.project.recording import record_task
from tests.ml_backend.project.payloads import make_annotation, make_task


def make_policy(store, annotator_count, seconds_each, member_count=1, uses_webhook=True):
    with store.transaction():
        for n in range(1, 31):
            record_task(
                store,
                make_task(
                    n,
                    make_annotation(
                        n, at=n * seconds_each / annotator_count, by=n % annotator_count
                    ),
                ),
                0,
            )
    return QueueSizePolicy(store.pairs, member_count, uses_webhook, seconds_since_answer=0)


def test_one_person_alone_needs_two_pairs(store):
    assert make_policy(store, 1, 2.0).get_target_size() == 2


@pytest.mark.parametrize(("annotator_count", "seconds_each"), [(1, 0.15), (5, 1.6), (5, 0.5)])
@pytest.mark.parametrize(("uses_webhook", "latency"), [(True, 1.0), (False, 2.0)])
def test_the_queue_covers_what_is_held_and_answered_during_a_refill(
    store, annotator_count, seconds_each, uses_webhook, latency
):
    policy = make_policy(store, annotator_count, seconds_each, uses_webhook=uses_webhook)
    for pause in (0, 10):
        used = annotator_count + annotator_count / seconds_each * (latency + pause)
        assert used <= policy.get_target_size(pause) <= 1.5 * used


@pytest.mark.parametrize("uses_webhook", [True, False])
def test_the_first_queue_of_mixed_pages_is_short_even_after_a_slow_refill(store, uses_webhook):
    policy = QueueSizePolicy(store.pairs, 1, uses_webhook, refill_seconds=3, has_mixed_pages=True)
    assert 2 <= policy.get_target_size() <= 5


def test_each_page_load_adds_a_pair_up_to_the_member_count(store):
    policy = make_policy(store, 1, 2.0, member_count=20)
    before = policy.get_target_size()
    assert replace(policy, page_load_count=6).get_target_size() == before + 6
    assert replace(policy, page_load_count=6, member_count=1).get_target_size() == 2


def test_a_passed_over_task_is_held_and_later_abandoned(store, monkeypatch):
    for task in (make_task(1), make_task(2, make_annotation(1)), make_task(3)):
        record_task(store, task, 0)
    policy = QueueSizePolicy(store.pairs)
    tasks = store.pairs.list_open_tasks()
    assert [task.id for task in policy.get_held_tasks(tasks)] == [1]
    assert policy.get_abandoned_tasks(tasks) == []
    monkeypatch.setattr(module, "SESSION_TIMEOUT_SECONDS", -1)
    assert policy.get_abandoned_tasks(tasks) == [tasks[0]]


@pytest.mark.parametrize(
    ("annotator_count", "seconds_each", "waiting", "expected"),
    [(1, 2.0, 2, True), (1, 2.0, 1, False), (1, 0.5, 9, False), (2, 2.0, 9, False)],
)
def test_a_send_is_delayed_only_for_a_single_annotator_with_a_spare_page(
    store, annotator_count, seconds_each, waiting, expected
):
    policy = make_policy(store, annotator_count, seconds_each)
    for number in range(waiting):
        record_task(store, make_task(100 + number), 0)
    assert policy.can_delay_send(store.pairs.list_open_tasks()) == expected
