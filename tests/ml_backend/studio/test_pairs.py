import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ml_backend.studio.pairs import PairTask, Reply, build_pair_data, parse_pair_task, parse_reply

quick = settings(derandomize=True, deadline=None, max_examples=150)
WORDS = ["from_name", "value", "choices", "text", "taxonomy", "same", "typed_class", "yes"]
anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from(WORDS),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS), inner),
    max_leaves=8,
)


def make_control_result(name, **value):
    return {"from_name": name, "value": value}


@quick
@given(st.text(), st.lists(st.integers(1), min_size=2, max_size=2, unique=True), st.text())
def test_a_pair_is_read_back_from_its_task(pair_id, tasks, kind):
    pair = PairTask(pair_id, *tasks, kind)
    assert parse_pair_task(json.loads(json.dumps(build_pair_data(pair, "q.png", "s.png")))) == pair


@pytest.mark.parametrize("damage", [{"query_task": "1"}, {"sample_task": 1}, {"pair_id": None}])
def test_a_task_that_bfal_did_not_make_is_no_pair(damage):
    assert parse_pair_task(build_pair_data(PairTask("a", 1, 2), "q.png", "s.png") | damage) is None


@pytest.mark.parametrize(
    ("result", "reply"),
    [
        ([make_control_result("same", choices=["yes"])], Reply("yes")),
        (
            [
                make_control_result("other", choices=["yes"]),
                make_control_result("same", choices=["no"]),
            ],
            Reply("no"),
        ),
        ([], Reply("unsure")),
        ([make_control_result("same", choices=["Yes"])], Reply("yes")),
        ([make_control_result("same", choices=["Not sure"])], Reply("unsure")),
        ([make_control_result("same", choices=[["yes"]])], Reply("invalid")),
        ([make_control_result("same", choices=["maybe"])], Reply("invalid")),
        ([make_control_result("same", choices=["yes", "no"])], Reply("invalid")),
        ([make_control_result("picked_class", taxonomy=[["cat"]])], Reply("unsure", "cat")),
        (
            [
                make_control_result("picked_class", taxonomy=[["cat"]]),
                make_control_result("typed_class", text=[" a\n b"]),
            ],
            Reply("unsure", "a b"),
        ),
        ([make_control_result("typed_class", text=["  "])], Reply("unsure")),
    ],
)
def test_replies(result, reply):
    assert parse_reply({"result": result}) == reply
    assert parse_reply({"result": result, "was_cancelled": True}) == Reply("skipped")


@quick
@given(st.sampled_from(["same", "picked_class", "typed_class"]), anything)
def test_an_arbitrary_result_is_never_parsed_as_no(name, junk):
    for result in (junk, [make_control_result(name, choices=junk, text=junk, taxonomy=junk)]):
        reply = parse_reply({"result": result})
        assert reply.verdict != "no"
        assert reply.class_name is None or reply.class_name in WORDS
