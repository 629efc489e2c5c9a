"""The pair question: is the query in the same class as the sample?"""

from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np

from bfal_core.partition import Partition
from bfal_core.questions.question import Kind, Question
from bfal_core.state import LearnerState

MAX_EXAMPLES = 3
MAX_SAMPLE_CANDIDATES = 50  # the oldest members, from which the sample and examples are chosen


def compose_pair(
    state: LearnerState,
    query: int,
    class_id: int,
    kind: Kind,
    value: float = 0,
    sample: int | None = None,
) -> Question | None:
    """Build an unasked pair that tests `query` against `class_id`, or return None.

    If `kind` is "classes", another member of the query's class may replace the query. `sample`
    fixes the member of `class_id` to show. `value` is stored in the question.
    """
    partition = state.partition
    query_id = partition.get_class_id(query)
    queries = [query]
    if kind == "classes" and query_id is not None:
        if not partition.can_join(query_id, class_id):
            return None
        if partition.is_decided(query_id):  # Answers cannot move pinned rows, so swap the sides.
            query_id, class_id = class_id, query_id
        queries = _rank_exemplars(state, query_id, None)
    if not queries or _is_implied_by_open_questions(state, queries[0], class_id):
        return None
    for row in queries:
        if not state.can_show(row) or row in partition.pins:
            continue
        # Rows that are linked to the class through the query cannot test the query.
        dependent_rows = {row}
        if query_id == class_id and not partition.clustering.is_leaf(row):
            dependent_rows.update(next(partition.clustering.iter_subtrees(row)))
        exemplars = _rank_exemplars(state, class_id, row, dependent_rows)
        allowed = (other for other in exemplars if sample in (None, other))
        chosen = next(
            (other for other in allowed if not partition.history.has_pair(row, other)), None
        )
        if chosen is None:
            continue
        if frozenset((row, chosen)) in state.open_questions:
            return None
        examples = _sort_by_similarity(
            state, [other for other in exemplars if other != chosen], row
        )
        return Question(row, chosen, kind, tuple(examples[:MAX_EXAMPLES]), value)
    return None


def is_settled(state: LearnerState, question: Question) -> bool:
    """Return whether `question` shows a removed row, or its answer is known or has no effect."""
    partition = state.partition
    query, sample = question.query, question.sample
    if state.removed[query] or state.removed[sample] or partition.history.has_pair(query, sample):
        return True
    query_id = partition.get_class_id(query)
    sample_id = partition.get_class_id(sample)
    if sample_id is None:
        return sample in partition.part_ids  # A division has released it, so it shows no class.
    if query_id is None:
        return False
    if question.kind == "classes":
        return query_id == sample_id or not partition.can_join(query_id, sample_id)
    is_confirmed = (
        query_id == sample_id and question.kind == "image" and partition.is_confirmed(query)
    )
    return query in partition.pins or is_confirmed


def _rank_exemplars(
    state: LearnerState, class_id: int, query: int | None, skip: Iterable[int] = ()
) -> list[int]:
    """Return the class's showable members, except `skip`, the most reliable first.

    The default order is that of `_iter_exemplars`. Pinned rows are all certain, and are sorted by
    similarity to `query`. Any imported label can be wrong, so labelled rows are sorted by
    typicality.
    """
    partition = state.partition
    skipped = set(skip)
    members = _iter_exemplars(partition, class_id)
    showable = (row for row in members if row not in skipped and state.can_show(row))
    rows = list(islice(showable, MAX_SAMPLE_CANDIDATES))
    if len(rows) > 2 and rows[1] in partition.labels:
        typicality = state.get_typicality(rows, class_id)
        rows = [rows[i] for i in np.argsort(-typicality, kind="stable")]
    if query is not None and (pinned := [row for row in rows if row in partition.pins]):
        rows = list(dict.fromkeys(_sort_by_similarity(state, pinned, query) + rows))
    return sorted(rows, key=partition.placeholders.__contains__)


def _iter_exemplars(partition: Partition, class_id: int) -> Iterator[int]:
    """Yield the class's representative, the members that it alone confirmed, and then the rest.

    With one sample for all first questions, a wrong member misleads no later answer. A row that
    gets a false "no" from it is asked again with other members. If those were always the same, or
    from a class that one answer has joined, such "no" answers would add up and split the class.
    """
    members = partition.iter_members(class_id)
    if (representative := next(members, None)) is None:
        return
    yield representative
    votes = partition.clustering.votes
    leaves = set[int]()
    for row, weight in votes.get(representative, {}).items():
        if (
            row >= 0
            and weight > 0
            and len(votes[row]) == 1
            and partition.get_class_id(row) == class_id
        ):
            leaves.add(row)
            yield row
    yield from (row for row in members if row not in leaves)


def _sort_by_similarity(state: LearnerState, rows: list[int], query: int) -> list[int]:
    similarities = state.points[rows] @ state.points[query]
    return [rows[i] for i in np.argsort(-similarities, kind="stable")]


def _is_implied_by_open_questions(state: LearnerState, query: int, class_id: int) -> bool:
    """Return whether a path of open questions connects `query` or its class to `class_id`."""

    def get_node(row: int) -> int:
        class_id = state.partition.get_class_id(row)
        return -class_id if class_id else row

    if get_node(query) == -class_id:
        return state.has_open_question(query)
    edges = [set(map(get_node, pair)) for pair in state.open_questions]
    reached = {get_node(query)}
    while frontier := [edge for edge in edges if edge & reached and edge - reached]:
        reached.update(*frontier)
    return -class_id in reached
