from dataclasses import replace

import pytest

from ml_backend.project.question_scheduler import Halt
from ml_backend.project.status import StateInputs, decide_state

DEFAULT_INPUTS = StateInputs(100, 99, 1, open_page_count=5, answer_cost=2.5)
BUDGET_HALT = Halt("paused", "The budget is used up.")
EXHAUSTED_HALT = Halt("finished", "Nothing is left to ask.")
EMBEDDING_HALT = Halt("embedding", "No pairs yet.")


@pytest.mark.parametrize(
    ("changes", "name", "expected_text"),
    [
        ({}, "answering", "More answers"),
        ({"should_stop": True}, "enough", "2.5 labels per answer"),
        ({"should_stop": True, "answer_cost": 0.2}, "enough", "1 label in 5 answers"),
        ({"should_stop": True, "embedded_count": 50}, "answering", "still being embedded"),
        ({"should_stop": True, "open_audit_count": 7}, "answering", "7 pairs"),
        (
            {"should_stop": True, "embedded_count": 0, "unreadable_count": 100},
            "paused",
            "No image can be read",
        ),
        ({"should_stop": True, "target": 0.985}, "enough", "target of 98.5% is reached"),
        ({"target": 0.98}, "answering", "does not show 98%"),
        ({"resume_reason": "images were added"}, "answering", "stopping, but images were added"),
        ({"halt": BUDGET_HALT}, "answering", "ends after 5 pairs"),
        ({"halt": BUDGET_HALT, "open_page_count": 0}, "paused", "budget"),
        (
            {"halt": BUDGET_HALT, "open_page_count": 0, "open_audit_count": 3},
            "waiting",
            "being chosen",
        ),
        ({"halt": EXHAUSTED_HALT}, "answering", "5 pairs in the queue"),
        ({"halt": EXHAUSTED_HALT, "open_page_count": 0}, "finished", "review page"),
        (
            {"halt": EXHAUSTED_HALT, "open_page_count": 0, "are_all_classes_named": True},
            "finished",
            "ready to export",
        ),
        (
            {"halt": EMBEDDING_HALT, "open_page_count": 0, "embedded_count": 10},
            "embedding",
            "10 of 100",
        ),
        ({"halt": EMBEDDING_HALT, "open_page_count": 0, "image_count": 0}, "embedding", "no image"),
        ({"open_page_count": 0, "blocking_problem": "no reply"}, "waiting", "no reply"),
        ({"is_deleted": True}, "paused", "no longer has the pair project"),
    ],
)
def test_the_state_and_next_step_follow_from_the_inputs(changes, name, expected_text):
    state = decide_state(replace(DEFAULT_INPUTS, **changes))
    assert state.name == name and expected_text in state.next_step


@pytest.mark.parametrize(
    "changes", [{"should_stop": True}, {"halt": EXHAUSTED_HALT, "open_page_count": 0}]
)
def test_unchecked_suspects_come_before_the_export(changes):
    inputs = replace(DEFAULT_INPUTS, are_all_classes_named=True, suspect_count=14, **changes)
    _, headline, next_step = decide_state(inputs)
    assert headline == "Labels to check"
    assert "14 imported labels may be wrong" in next_step and "export" not in next_step
