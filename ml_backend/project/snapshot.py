"""An immutable copy of the learner's results, which any thread can read without a lock."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bfal_core import Answer, Class, Label
from bfal_core.log import Format
from bfal_core.model.annotators import Rate, Reliability
from bfal_core.partition import Joined
from bfal_core.partition.answer_history import AnswerHistory
from ml_backend.project.inherited_rows import InheritedRows, get_inherited_rows
from ml_backend.project.session import LearnerSession

MIN_SUSPECT_PROBABILITY = 0.1
MAX_LOOKALIKES = 200


class SuspectLabel(NamedTuple):
    """An unchecked imported label that may be wrong."""

    row: int
    probability: float  # that the label is wrong
    alternative: int  # the most probable class id other than the row's own, or -1


@dataclass(frozen=True, eq=False)
class Snapshot:
    """The learner's results after the log's changes up to `version`.

    Arrays have shape (n,) and are indexed by pool row. Later rows had not reached the learner.

    Attributes:
        labels: class ids, and -1 for a row without a class, such as junk or a deleted image.
        revision: the revision of the edits, which every edit and undo increases.
        unchecked_rows: the rows that nothing but their imported label confirms.
        answers: those that count, oldest first, without any about a lost item.
        inherited: the exemplars of the model `start_from`.
        suspects: sorted by decreasing probability.
        lookalikes, reliabilities, format_errors, block_weights, feature_scales, joins, disputes,
            membership, same_class_error_rate: as returned by the `Learner` methods of these names.
    """

    labels: NDArray[np.int64] = field(default_factory=lambda: np.zeros(0, np.int64))
    confidence: NDArray[np.float32] = field(default_factory=lambda: np.zeros(0, np.float32))
    confirmed: NDArray[np.bool_] = field(default_factory=lambda: np.zeros(0, bool))
    classes: tuple[Class, ...] = ()
    junk: frozenset[int] = frozenset()
    revision: int = 0
    version: int = -1
    imported_labels: Mapping[int, Label] = field(default_factory=dict)
    unchecked_rows: Sequence[int] = ()
    suspects: Sequence[SuspectLabel] = ()
    lookalikes: Sequence[tuple[int, int, float]] = ()
    reliabilities: Mapping[str, Reliability] = field(default_factory=dict)
    format_errors: Mapping[Format, Rate] = field(default_factory=dict)
    block_weights: Sequence[float] = ()
    feature_scales: NDArray[np.float32] = field(default_factory=lambda: np.zeros(0, np.float32))
    joins: Sequence[Joined] = ()
    disputes: Mapping[Hashable, int] = field(default_factory=dict)
    membership: NDArray[np.float32] = field(default_factory=lambda: np.zeros(0, np.float32))
    answers: Sequence[Answer] = ()
    inherited: InheritedRows | None = None
    same_class_error_rate: float | None = None

    def __post_init__(self) -> None:
        for array in (self.labels, self.confidence, self.confirmed):
            array.flags.writeable = False

    def get_feature_scales(self, column_count: int) -> NDArray[np.float32]:
        """Return `feature_scales`, or ones if the learner's features have another width."""
        if len(self.feature_scales) == column_count:
            return self.feature_scales
        return np.ones(column_count, np.float32)

    @cached_property
    def imported(self) -> NDArray[np.bool_]:
        """`unchecked_rows` as a mask."""
        mask = np.zeros(len(self.labels), bool)
        mask[list(self.unchecked_rows)] = True
        return mask

    @cached_property
    def checked(self) -> NDArray[np.bool_]:
        """The mask of the rows that an answer or an edit confirms."""
        return self.confirmed & ~self.imported

    def list_unclear_rows(self) -> list[int]:
        """Return the rows that are not checked on request, after "not sure" or repeated skips."""
        history = AnswerHistory()
        for answer in self.answers:
            history.add(answer, counts=True)
        return [
            row
            for answer in self.answers
            if answer.same is None
            for row in (answer.query, answer.sample)
            if history.is_unclear(row) or (row == answer.query and not answer.is_skipped)
        ]


class ClassAssignment(NamedTuple):
    """The state that an edit is validated against. It needs no confidences, which are slow."""

    labels: NDArray[np.int64]
    names: Mapping[int, str | None]  # by id, of the classes that have an image
    junk: frozenset[int]


def build_assignment(session: LearnerSession) -> ClassAssignment:
    learner = session.learner
    labels = learner.labels()[: session.rows.count]
    used_ids = set(np.flatnonzero(np.bincount(labels[labels >= 0])).tolist())
    names = {class_.id: class_.name for class_ in learner.classes() if class_.id in used_ids}
    return ClassAssignment(labels, names, learner.junk)


def build_snapshot(session: LearnerSession, version: int, revision: int) -> Snapshot:
    """Return the learner's current results, without the placeholder rows of lost items."""
    learner = session.learner
    row_count = session.rows.count
    labels = learner.labels()[:row_count]
    fragment_ids = set(learner.fragments())
    classes = []
    for class_ in learner.classes():
        if class_.id in fragment_ids:
            continue
        if class_.founder < row_count:
            classes.append(class_)
        elif (labels == class_.id).any():
            classes.append(replace(class_, founder=int(np.argmax(labels == class_.id))))
    # A name from the picker is an annotator's answer, not an import.
    imported_labels = {
        row: label
        for row, label in learner.given_labels().items()
        if label.by != "picker" and row < row_count
    }
    unconfirmed_rows = np.flatnonzero(learner.imported()).tolist()
    snapshot = Snapshot(
        labels=labels,
        confidence=learner.confidence()[:row_count],
        confirmed=learner.confirmed()[:row_count],
        classes=tuple(classes),
        junk=frozenset(row for row in learner.junk if row < row_count),
        revision=revision,
        version=version,
        imported_labels=imported_labels,
        unchecked_rows=[row for row in unconfirmed_rows if row in imported_labels],
        lookalikes=learner.lookalikes(MAX_LOOKALIKES),
        reliabilities=learner.reliabilities(),
        format_errors=learner.format_errors(),
        block_weights=learner.block_weights(),
        feature_scales=learner.feature_scales(),
        joins=learner.joins(),
        disputes=learner.disputes(),
        membership=learner.membership()[:row_count],
        inherited=get_inherited_rows(learner, *session.inherited) if session.inherited else None,
        same_class_error_rate=learner.same_class_error_rate(),
        answers=[a for a in learner.answers if a.query < row_count and a.sample < row_count],
    )
    if not imported_labels:
        return snapshot
    return replace(snapshot, suspects=_rank_suspects(session, snapshot))


def _rank_suspects(session: LearnerSession, snapshot: Snapshot) -> list[SuspectLabel]:
    probabilities = session.learner.suspects()[: len(snapshot.labels)]
    is_suspect = (probabilities >= MIN_SUSPECT_PROBABILITY) & (snapshot.labels >= 0)
    candidates = np.flatnonzero(is_suspect & ~snapshot.checked)
    ranked = candidates[np.argsort(-probabilities[candidates], kind="stable")].tolist()
    rows = [row for row in ranked if row in snapshot.imported_labels]
    alternatives = session.learner.alternatives(rows).tolist()
    return list(map(SuspectLabel, rows, probabilities[rows].tolist(), alternatives, strict=True))
