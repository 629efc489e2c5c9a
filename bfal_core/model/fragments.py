"""Fragments: unconfirmed classes that are far more likely a duplicate than a category.

On a hard pool, most images that open a class after a "no" belong to a known class. Such a class is
useful in questions, since it collects its neighbours and one answer then merges them all. It is no
result, so its rows are labelled with its likeliest other class until answers decide.
"""

from typing import NamedTuple

import numpy as np

from bfal_core.arrays import BoolArray, Float32Array, IndexArray
from bfal_core.model.accuracy import compare_classes
from bfal_core.model.assignments import Assignments
from bfal_core.model.inducing import MIN_OUTLIER_SCORE
from bfal_core.model.model import Model


class Fragments(NamedTuple):
    """Where the rows of each class are shown. Each array has shape (classes,)."""

    is_fragment: BoolArray
    targets: IndexArray  # the column to show, which is its own unless it is a fragment
    probabilities: Float32Array  # that the class is of the target's category

    def relabel_rows(self, columns: IndexArray, probabilities: Float32Array) -> None:
        """Replace, in place, the (m,) columns of fragments, and scale their probabilities."""
        if self.is_fragment.any():
            probabilities *= self.probabilities[columns]
            columns[:] = self.targets[columns]


def find_fragments(model: Model, assignments: Assignments) -> Fragments:
    """Return the refused provisional classes whose odds of being a category are too low."""
    partition = model.state.partition
    class_count = len(model.class_ids)
    fragments = Fragments(
        np.zeros(class_count, bool), np.arange(class_count), np.ones(class_count, np.float32)
    )
    rows = model.posterior.representative_rows
    # An outlier is far from every class, although its neighbours all lie in one.
    is_typical = model.state.features.get_outlier_scores(rows) <= MIN_OUTLIER_SCORE
    columns = [
        column
        for column in np.flatnonzero(is_typical).tolist()
        if min(partition.clustering.votes.get(rows[column], {}).values(), default=0) < 0
        and partition.is_provisional(model.class_ids[column])
    ]
    if not columns:
        return fragments
    pairs = compare_classes(model, assignments, columns)
    max_separate = model.hyperparameters.min_class_odds * pairs.duplicate_probabilities
    is_unlikely = pairs.probabilities[:, -1] < max_separate
    fragment_columns = np.array(columns)[is_unlikely]
    fragments.is_fragment[fragment_columns] = True
    options = pairs.probabilities[is_unlikely, :-1] * ~fragments.is_fragment
    # Without a possible target, such as when all other classes are fragments, a class stays.
    has_target = options.any(axis=1)
    fragments.is_fragment[fragment_columns] = has_target
    fragment_columns = fragment_columns[has_target]
    fragments.targets[fragment_columns] = options[has_target].argmax(axis=1)
    fragments.probabilities[fragment_columns] = options[has_target].max(axis=1)
    return fragments
