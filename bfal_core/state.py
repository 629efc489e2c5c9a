"""The state that all strategies share: the pool, the log and the open questions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from bfal_core.arrays import BoolArray, Float32Array
from bfal_core.event_log import EventLog
from bfal_core.features import PoolFeatures
from bfal_core.hyperparameters import Hyperparameters
from bfal_core.indexes.base import Index
from bfal_core.log import Open
from bfal_core.options import StrategyOptions
from bfal_core.partition import Partition
from bfal_core.questions.question import Question
from bfal_core.row_groups import RowGroups


@dataclass
class LearnerState:
    features: PoolFeatures
    hyperparameters: Hyperparameters
    points: Float32Array  # (n, d) unit vectors
    removed: BoolArray  # (n,) junk, or taken out of the pool
    event_log: EventLog
    make_index: Callable[[Float32Array, int], Index]
    seed: int
    new_classes: bool
    costs: Mapping[str, Mapping[str, float]]
    answer_cost: float
    options: StrategyOptions
    removed_rows: set[int]  # by `Learner.remove`
    row_groups: RowGroups
    external_rows: range  # those of `removed_features`
    # How surely members are of their class. A strategy with a model puts its own here.
    get_typicality: Callable[[list[int], int], Float32Array] = lambda rows, _: np.zeros(
        len(rows), "f4"
    )
    open_questions: dict[frozenset[int], Question] = field(default_factory=dict)

    @property
    def partition(self) -> Partition:
        return self.event_log.partition

    @property
    def evidence_count(self) -> int:
        """The number of answers and labels."""
        return len(self.partition.answers) + len(self.partition.labels)

    @cached_property
    def index(self) -> Index:
        return self.make_index(self.points, self.seed)

    def set_points(self, points: Float32Array) -> None:
        self.points = points
        vars(self).pop("index", None)
        self.update_removed_mask()

    def update_removed_mask(self) -> None:
        """Recompute `removed`. A change gives a new array, so readers can compare identities."""
        removed = np.zeros(len(self.points), bool)
        removed[[*self.removed_rows, *self.partition.junk]] = True
        if not np.array_equal(removed, self.removed):
            self.removed = removed

    def open_class(self, row: int) -> None:
        self.event_log.append_model_entry(Open(self.partition.last_id + 1, row))

    def can_show(self, row: int) -> bool:
        return not self.removed[row] and not self.partition.history.is_unclear(row)

    def has_open_question(self, row: int) -> bool:
        """Return whether `row` is the query of an open question."""
        return any(question.query == row for question in self.open_questions.values())

    def build_cost_matrix(self, ids: list[int]) -> Float32Array | None:
        """Return the cost of labelling class i as class j, or None if every error costs 1."""
        names = map(self.partition.get_name, ids if self.costs else ())
        named = [(i, name) for i, name in enumerate(names) if name]
        if not any(name in self.costs for _, name in named):
            return None
        matrix = 1 - np.eye(len(ids), dtype=np.float32)
        for i, truth in named:
            for j, given in named if truth in self.costs else ():
                matrix[i, j] = self.costs[truth].get(given, matrix[i, j])
        return matrix
