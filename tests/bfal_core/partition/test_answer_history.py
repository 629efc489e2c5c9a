"""Which images are no longer shown after "not sure" answers and skips."""

import pytest

from bfal_core import Answer, log
from bfal_core.partition.answer_history import AnswerHistory


def find_unclear_rows(pairs, format, is_skipped=False):
    history = AnswerHistory()
    for query, sample in pairs:
        answer = Answer(query, sample, None, format=format, is_skipped=is_skipped)
        history.add(log.from_json(log.to_json(answer)), True)
    assert all(history.has_pair(*pair) for pair in pairs)
    return [row for row in range(100) if history.is_unclear(row)]


@pytest.mark.parametrize(("format", "page_size"), [("pair", 1), ("sheet", 16)])
def test_a_sample_is_retired_by_four_unsure_pages_and_never_by_skips(format, page_size):
    pairs = [(query, 0) for query in range(1, 4 * page_size + 1)]
    assert find_unclear_rows(pairs[:-1], format) == []
    assert find_unclear_rows(pairs, format) == [0]
    assert find_unclear_rows(pairs, format, is_skipped=True) == []


@pytest.mark.parametrize("is_skipped", [False, True])
@pytest.mark.parametrize(("format", "page_size"), [("pair", 1), ("lineup", 6)])
def test_a_query_is_retired_by_two_pages_about_it(format, page_size, is_skipped):
    pairs = [(0, sample) for sample in range(1, 2 * page_size + 1)]
    assert find_unclear_rows(pairs[:-1], format, is_skipped) == []
    assert find_unclear_rows(pairs, format, is_skipped) == [0]


def test_skipped_sheets_retire_no_tile():
    pairs = [(query, sample) for sample in (0, 1, 2) for query in range(3, 10)]
    assert find_unclear_rows(pairs, "sheet", is_skipped=True) == []
