"""The learner's read-only methods: labels, confidence, classes and annotators."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from bfal_core.arrays import BoolArray, Float32Array, IndexArray, check_features
from bfal_core.event_log import MODEL_KEY_PREFIX
from bfal_core.features import PoolFeatures
from bfal_core.log import Advice, Answer, Entry, Format, Junk, Label, Metric
from bfal_core.model.annotators import Rate, Reliability
from bfal_core.model.landmarks import Landmarks
from bfal_core.partition import Joined
from bfal_core.questions.pair import compose_pair
from bfal_core.questions.question import Question
from bfal_core.recorder import Recorder
from bfal_core.state import LearnerState
from bfal_core.strategies.base import Strategy
from bfal_core.validation import check_integer

if TYPE_CHECKING:  # scikit-learn takes a second to import
    from bfal_core.classifier import Classifier

REMOVED_ROWS_KEY = f"{MODEL_KEY_PREFIX}removed"


@dataclass(frozen=True)
class Class:
    id: int
    name: str | None
    founder: int  # its longest-standing member that is still in the pool
    members: tuple[int, ...]  # the confirmed rows; none while the class is provisional
    parent: str | None = None  # from the latest `SetParent`, so "" if that removed it


class LearnerView:
    """The base class of `Learner`. None of its methods changes the log."""

    def __init__(self, features: PoolFeatures, state: LearnerState, recorder: Recorder) -> None:
        self._features = features
        self._state = state
        self._recorder = recorder
        self._classes: tuple[int, list[Class]] = (-1, [])  # as of that version

    def labels(self) -> IndexArray:
        """Return the (n,) class id of each row, or -1 for a row without one."""
        return self._recorder.get_labels().copy()

    def confidence(self) -> Float32Array:
        """Return the (n,) probability that each label is correct."""
        return np.where(self._state.removed, 0, self._strategy.get_confidence())

    def membership(self) -> Float32Array:
        """Return the (n,) probability that each row is of its class's category.

        Unlike `confidence`, it ignores duplicate classes, and no probe has corrected it.
        """
        return np.where(self._state.removed, 0, self._strategy.get_membership())

    def estimate(self) -> tuple[float, float]:
        """Return a 90% interval for the fraction of the pool that is labelled correctly."""
        confidence = self.confidence()[~self._state.removed]
        if not confidence.any():
            return 0.0, 0.0
        confirmed_count = int((self.confirmed() & ~self.imported()).sum())
        return self._strategy.estimate_accuracy(confidence, confirmed_count / len(confidence))

    def has_reached(self, target: float) -> bool:
        """Return whether the accuracy is shown to be `target` or more. Safe to call repeatedly."""
        return self.estimate()[0] >= target > 0 and self._strategy.passes_accuracy_test(target)

    def suspects(self) -> Float32Array:
        """Return the (n,) probability that each row's `Label` is wrong, or 0 if it has none."""
        labels = self.given_labels()
        rows = [row for row in self._state.partition.labels if not self._state.removed[row]]
        agrees = self._recorder.get_labels()[rows] == [labels[row].class_id or 0 for row in rows]
        uncertainty = 1 - self.confidence()[rows]
        probabilities = np.zeros(len(self), np.float32)
        probabilities[rows] = np.where(agrees, uncertainty, 1 - uncertainty / 2)
        return probabilities

    def alternatives(self, rows: Iterable[int]) -> IndexArray:
        """Return the id of each row's likeliest class other than its own, or -1."""
        ids = np.array(self._state.partition.get_class_ids())
        rows = list(rows)
        if len(ids) < 2 or not rows:
            return np.full(len(rows), -1)
        is_excluded = ids == self._recorder.get_labels()[rows, None]
        is_excluded |= np.isin(ids, self.fragments())
        best_ids = ids[np.where(is_excluded, -1, self.probabilities(rows)).argmax(axis=1)]
        return np.where(is_excluded.all(axis=1), -1, best_ids)

    def given_labels(self) -> dict[int, Label]:
        """Return the latest `Label` of each row that has one, with its class's current id."""
        classes = self._state.partition
        given = classes.superseded_labels | classes.labels
        current_ids = {
            i: classes.get_current_id(i or 0) for i in {label.class_id for label in given.values()}
        }
        moved = (label for label in given.values() if current_ids[label.class_id] != label.class_id)
        return given | {
            label.row: replace(label, class_id=current_ids[label.class_id]) for label in moved
        }

    def imported(self) -> BoolArray:
        """Return (n,) whether nothing but a Label confirms the row."""
        partition = self._state.partition
        mask = np.zeros(len(self), bool)
        mask[list(filter(partition.is_imported, partition.labels))] = True
        return np.asarray(mask & ~self._state.removed)

    def annotators(self) -> dict[str, float]:
        """Return the probability that an answer is correct, for each `by`."""
        return {by: each.right for by, each in self.reliabilities().items()}

    def reliabilities(self) -> dict[str, Reliability]:
        """Return the false yes rate, the false no rate and the answer weight of each `by`."""
        return self._strategy.estimate_reliabilities()

    def format_errors(self) -> dict[Format, Rate]:
        """Return the estimated fraction of wrong answers, for each page format that has answers."""
        return self._strategy.estimate_format_errors()

    def confirmed(self) -> BoolArray:
        """Return (n,) whether an answer, a label or a decision put each row in its class."""
        mask = np.zeros(len(self), bool)
        mask[[row for item in self.classes() for row in item.members]] = True
        return mask

    def points(self, rows: IndexArray | Sequence[int]) -> Float32Array:
        """Return the (m, k) unit vectors that the features of `rows` are projected to."""
        return self._state.points[np.asarray(rows, np.int64)]

    def classify(self, features: ArrayLike) -> tuple[IndexArray, Float32Array]:
        """Return the (m,) class ids and confidences of (m, d) features from outside the pool."""
        array = check_features(features, "features", self._features.dimensions)
        return self._strategy.classify_points(self._features.transform(array))

    def predict(self, features: ArrayLike) -> IndexArray:
        """Return the (m,) class ids of (m, d) features from outside the pool."""
        return self.classify(features)[0]

    def probabilities(self, rows: Iterable[int]) -> Float32Array:
        """Return the (m, classes) probabilities of `rows`, in the order of `classes()`.

        One minus a row's sum is the probability of a class that is not found yet.
        """
        return self._strategy.get_probabilities(
            [check_integer("row", row, len(self)) for row in rows]
        )

    def names(self) -> list[str | None]:
        """Return the class name of each row, or None."""
        names = {item.id: item.name for item in self.classes()}
        return [names.get(class_id) for class_id in self._recorder.get_labels().tolist()]

    def classifier(self) -> Classifier:
        """Fit a scikit-learn classifier to the labels. An unnamed class is called "class ID"."""
        from bfal_core.classifier import Classifier, select_training_rows

        labels = self._recorder.get_labels()
        if not len(rows := select_training_rows(labels, self.confirmed())):
            raise ValueError("no row has a class yet")
        names = {item.id: item.name or f"class {item.id}" for item in self.classes()}
        return Classifier().fit(
            self._features.get_rows(rows),
            [names[i] for i in labels[rows].tolist()],
            self.feature_scales(),
        )

    def block_weights(self) -> list[float]:
        """Return the weight of each of `feature_blocks`. The weights sum to 1."""
        fitted = self._features.match_block_weights(self._state.event_log.get_latest(Metric))
        return list(fitted or self._features.prior_block_weights)

    def feature_scales(self) -> Float32Array:
        """Return the (d,) factor for each column of the features that applies the block weights."""
        return self._features.get_scales(self.block_weights())

    def get_landmarks(self, rows: IndexArray) -> Landmarks:
        """Return a subset of the pool in the learned metric, and the (m,) `rows` relative to it."""
        return self._strategy.get_landmarks(rows)

    def classes(self) -> list[Class]:
        if self._classes[0] != self._recorder.version:
            self._classes = self._recorder.version, self._list_classes()
        return list(self._classes[1])

    def _list_classes(self) -> list[Class]:
        partition = self._state.partition
        classes = []
        for class_id in partition.get_class_ids():
            rows = [row for row in partition.iter_members(class_id) if not self._state.removed[row]]
            founder = rows[0] if rows else partition.get_representative_row(class_id)
            members = tuple(filter(partition.is_confirmed, rows))
            name = partition.get_name(class_id)
            classes.append(Class(class_id, name, founder, members, partition.get_parent(class_id)))
        return classes

    def founders(self) -> dict[int, int]:
        """Return the longest-standing row of each class, by class id."""
        return {item.id: item.founder for item in self.classes()}

    def provisional(self) -> list[int]:
        """Return the founders of the classes that no answer, label or decision has confirmed."""
        classes = self._state.partition
        return sorted(row for i, row in self.founders().items() if classes.is_provisional(i))

    def fragments(self) -> list[int]:
        """Return the ids of the provisional classes that are probably duplicates.

        Questions use them, but no row has them as its label.
        """
        return self._strategy.get_fragment_ids()

    def joins(self) -> list[Joined]:
        """Return the named classes that answers merged into larger ones."""
        return self._state.partition.get_joins()

    def disputes(self) -> dict[Hashable, int]:
        """Return the number of answers and labels that contradict each decision, by its key."""
        return dict(+self._state.partition.disputes)

    @property
    def log(self) -> dict[Hashable, Entry]:
        rows = tuple(sorted(self._state.removed_rows))
        return self._state.event_log.entries | ({REMOVED_ROWS_KEY: Junk(rows)} if rows else {})

    @property
    def answers(self) -> tuple[Answer, ...]:
        """The answers that count, oldest first."""
        partition = self._state.partition
        weights = partition.annotator_weights
        return tuple(answer for answer in partition.answers if weights.get(answer.by, 1))

    @property
    def junk(self) -> frozenset[int]:
        return frozenset(self._state.partition.junk)

    @property
    def next_class_id(self) -> int:
        return self._recorder.next_id

    @property
    def advice(self) -> Advice:
        return self._strategy.get_advice()

    @property
    def should_stop(self) -> bool:
        """Whether no question is worth its cost. `ask` goes on regardless."""
        return self.advice.stop

    def lookalikes(self, count: int = 10) -> list[tuple[int, int, float]]:
        """Return the `count` pairs of class ids most likely to be one, with that probability."""
        return self._strategy.find_lookalikes(count)

    def question_about(self, row: int) -> Question | None:
        """Return a new pair that tests `row` against its class. It is not counted as open."""
        class_id = int(self._recorder.get_labels()[row := check_integer("row", row, len(self))])
        return None if class_id < 0 else compose_pair(self._state, row, class_id, "image")

    def __len__(self) -> int:
        return len(self._features)

    @property
    def _strategy(self) -> Strategy:
        return self._recorder.strategy
