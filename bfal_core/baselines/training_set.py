"""The SVMs' training rows by class, and the queries that have no class yet."""

from collections.abc import Iterator
from dataclasses import dataclass

from bfal_core.baselines.svm.one_vs_one import Members
from bfal_core.state import LearnerState


@dataclass(frozen=True)
class TrainingSet:
    ids: list[int]
    classes: list[Members]
    order: list[int]  # the classes' rows, by their first answer
    unmatched_rows: list[int]  # rows that were asked about and have no class yet
    unsure: frozenset[int]  # those among them that got a "not sure"


def build_training_set(state: LearnerState) -> TrainingSet:
    """Build the training set from the log alone, so the timing of answers has no effect."""
    partition = state.partition
    ids = partition.get_class_ids()
    classes = []
    for members in map(partition.get_members, ids):
        training_rows = tuple(row for row in members if row not in partition.placeholders)
        classes.append(training_rows or (members[0],))
    labelled = {row for members in classes for row in members}
    clustering = partition.clustering
    seen = [
        row for row in clustering.cluster_by_node if row in labelled or clustering.votes.get(row)
    ]
    unsure = [answer.query for answer in partition.answers if answer.same is None]
    asked = dict.fromkeys([*seen, *unsure])
    return TrainingSet(
        ids=ids,
        classes=classes,
        order=[row for row in seen if row in labelled],
        unmatched_rows=[row for row in asked if row >= 0 and partition.get_class_id(row) is None],
        unsure=frozenset(unsure) - labelled,
    )


def iter_new_class_rows(state: LearnerState, training_set: TrainingSet) -> Iterator[int]:
    """Yield the rows that found a new class. The caller must open each before the next."""
    partition = state.partition
    max_misses = state.options.misses

    def get_showable_ids() -> set[int]:
        ids = partition.get_class_ids()
        return {i for i in ids if any(map(state.can_show, partition.iter_members(i)))}

    samples = {answer.sample for answer in partition.answers if answer.same is not None}
    for row in filter(state.can_show, training_set.unmatched_rows):
        votes = partition.clustering.votes.get(row, {})
        misses = [other for other, weight in votes.items() if weight < 0]
        missed_all = bool(misses) and set(map(partition.get_class_id, misses)) >= get_showable_ids()
        if row in samples or missed_all or (max_misses is not None and len(misses) >= max_misses):
            yield row
    if not get_showable_ids():
        for row in range(len(state.points)):
            if state.can_show(row) and not partition.get_class_id(row):
                yield row
                return
