"""Append people's entries to the log, and keep the classes and the strategy consistent."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from itertools import compress, groupby
from typing import cast

import numpy as np

from bfal_core.arrays import IndexArray
from bfal_core.log import (
    Answer,
    Divide,
    Entry,
    Join,
    Label,
    Merge,
    Move,
    Name,
    Open,
    Rename,
    SetParent,
    Split,
)
from bfal_core.partition import Partition
from bfal_core.state import LearnerState
from bfal_core.strategies.base import Strategy

MAX_BATCH_ANSWERS = 32  # answers that are appended between two model updates


class Recorder:
    """The only writer of answers, labels and decisions. It updates `strategy` after each."""

    strategy: Strategy

    def __init__(self, state: LearnerState) -> None:
        self._state = state
        self._event_log = state.event_log
        self._checked: tuple[Partition, int] | None = None
        self._removed = state.removed
        self._labels: IndexArray | None = None
        self.version = 0  # incremented by every change

    @property
    def next_id(self) -> int:
        return self._state.partition.last_id + 1

    def replay_log(self, log: Mapping[Hashable, Entry]) -> None:
        """Append the entries of a stored `log`, and assign any class ids that it lacks."""
        for key, entry in log.items():
            self._append_entry(key, entry)
        self._assign_class_ids()

    def record_entries(self, entries: Mapping[Hashable, Entry]) -> None:
        """Append `entries` in batches, and revise the model after each batch."""
        for batch in _iter_batches(entries):
            key, first = next(iter(batch.items()))
            if isinstance(first, Split):
                batch = {key: self._reserve_class_ids(first)}
            if isinstance(first, Merge | Move) and first.held is None:
                self._record_decisions(cast("dict[Hashable, Merge | Move]", batch))
            else:
                if isinstance(first, Name) and (class_id := int(self.get_labels()[first.row])) > 0:
                    batch = {key: Rename(class_id, first.name)}
                for key, entry in self._attach_expectations(batch).items():
                    self._append_entry(key, self._attach_division(entry))
                self.synchronize_state()
            self.revise_model(list(batch.values()))

    def synchronize_state(self, repair: bool = True) -> None:
        """Update the class ids and the strategy after the log or the removed rows changed.

        With `repair`, add a placeholder to each class that has no member to show. Pass False after
        restoring an earlier state, which a repair could change.
        """
        state = self._state
        state.update_removed_mask()
        self._assign_class_ids()
        self._rank_joined_classes()
        if repair or not any(map(self._can_be_shown, state.partition.clustering.anchor_nodes)):
            for row, class_id in self._iter_placeholders():
                self._event_log.append_model_entry(
                    Open(state.partition.get_origin_id(row, class_id), row)
                )
        self._update_strategy()

    def revise_model(self, entries: list[Entry], grown: bool = False) -> None:
        partition = self._state.partition
        self.strategy.revise_model(entries, grown)
        if self._state.partition is not partition:
            # New annotator weights replayed the log, which can leave clusters without a class id.
            clustering = self._state.partition.clustering
            clustering.changed_nodes.update(clustering.cluster_by_node)
            self.synchronize_state(repair=False)
        self._labels = None
        self.version += 1

    def get_labels(self) -> IndexArray:
        """Return the cached (n,) class ids, with -1 for removed rows."""
        if self._labels is None:
            self._labels = np.where(self._state.removed, -1, self.strategy.label_pool())
        return self._labels

    def _update_strategy(self) -> None:
        self.strategy.update()
        self._state.partition.clustering.changed_nodes.clear()
        self._labels = None
        self.version += 1

    def _attach_expectations(self, entries: dict[Hashable, Entry]) -> dict[Hashable, Entry]:
        """Return `entries` with the model's prediction stored in each new yes or no answer."""
        answers = {
            key: entry
            for key, entry in entries.items()
            if isinstance(entry, Answer) and entry.same is not None and entry.expected is None
        }
        expected = self.strategy.predict_answers(list(answers.values())) if answers else []
        pairs = zip(answers.items(), expected, strict=True)
        return entries | {
            key: replace(answer, expected=expectation) for (key, answer), expectation in pairs
        }

    def _attach_division(self, entry: Entry) -> Entry:
        """Return `entry` with `division` set, if it is an answer about a part of a class."""
        partition = self._state.partition
        if isinstance(entry, Answer) and entry.division is None and partition.divisions:
            class_id = partition.get_class_id(entry.sample) or 0
            return replace(entry, division=partition.divisions.get(class_id))
        return entry

    def _append_entry(self, key: Hashable, entry: Entry) -> None:
        """Append `entry`, after resolving a Name or a Label to a class id."""
        partition = self._state.partition
        if isinstance(entry, Answer):
            self._state.open_questions.pop(frozenset((entry.query, entry.sample)), None)
        elif isinstance(entry, Name):
            entry = Rename(
                partition.get_class_id(entry.row) or self._open_class(entry.row), entry.name
            )
        elif isinstance(entry, Label) and entry.class_id is None:
            existing_id = self._find_label_class(entry)
            class_id = existing_id or self.next_id
            self._event_log.append(key, Label(entry.row, entry.name, entry.by, class_id))
            if not existing_id:  # The class must remain if this label is withdrawn.
                self._event_log.append_model_entry(Open(class_id, entry.row))
            return
        self._event_log.append(key, entry)

    def _find_label_class(self, label: Label) -> int | None:
        """Return the existing class that the name of `label` refers to, if there is one."""
        partition = self._state.partition
        if class_id := partition.find_class_by_name(label.name, label.by):
            return class_id
        # A choice may confirm a prediction that was written before its class was renamed.
        if label.by == "choice" and (renamed_ids := partition.find_renamed_classes(label.name)):
            class_id = int(self.get_labels()[label.row])
            if class_id in renamed_ids:
                return class_id
        return partition.get_class_to_name(label.row)

    def _reserve_class_ids(self, split: Split) -> Split:
        """Return `split` with unused new ids, if another class got one after it was built."""
        new_ids = split.new_ids
        if not any(map(self._state.partition.get_current_id, new_ids)):
            return split
        if not isinstance(split, Divide):
            return replace(split, class_id=self.next_id)
        unused_ids = {new_id: self.next_id + index for index, new_id in enumerate(new_ids)}
        part_ids = tuple(unused_ids.get(part_id, part_id) for part_id in split.part_ids)
        return replace(split, class_id=self.next_id, part_ids=part_ids)

    def _record_decisions(self, decisions: dict[Hashable, Merge | Move]) -> None:
        """Record a move, or merges into one class. The last entry holds the inferred rows."""
        *earlier_merges, (key, decision) = decisions.items()
        merged_ids = [entry.other_id for entry in decisions.values() if isinstance(entry, Merge)]
        rows, ids = self._get_rows_to_hold(decision, merged_ids)
        for merge_key, merge in earlier_merges:
            self._event_log.append(merge_key, replace(merge, held=()))
        self._event_log.append(key, decision)
        held = list(self._iter_placeholders())
        self._state.partition.hold_rows(held)
        self._update_strategy()
        # Holding a row changes the predictions, so repeat until every row has its expected class.
        while len(rows):
            is_relabelled = self.get_labels()[rows] != ids
            if not is_relabelled.any():
                break
            relabelled_rows = rows[is_relabelled].tolist()
            newly_held = list(zip(relabelled_rows, ids[is_relabelled].tolist(), strict=True))
            self._state.partition.hold_rows(newly_held)
            self._update_strategy()
            held += newly_held
            rows = rows[~is_relabelled]
            ids = ids[~is_relabelled]
        # With their origin ids, rows return to their own class if an earlier merge is undone.
        origins = tuple((row, self._state.partition.get_origin_id(row, i)) for row, i in held)
        self._event_log.replace_entry(key, replace(decision, held=origins))
        self._rank_joined_classes()  # A merged class may have had a joined class.

    def _get_rows_to_hold(
        self, decision: Merge | Move, merged_ids: list[int]
    ) -> tuple[IndexArray, IndexArray]:
        """Return the rows whose class must be fixed after `decision`, and their class ids.

        A merge holds all rows of its class and of `merged_ids`. A move of one row, or of members,
        holds the other rows of their source classes. In other moves, similar rows should follow.
        """
        partition = self._state.partition
        labels = self.get_labels()
        if isinstance(decision, Merge):
            rows = np.flatnonzero(np.isin(labels, (decision.class_id, *merged_ids)))
            return rows, np.full(len(rows), decision.class_id)
        is_single_move = len(decision.rows) == 1 and not isinstance(decision, Split)
        source_ids = {
            int(labels[row])
            for row in decision.rows
            if is_single_move or partition.get_class_id(row)
        }
        rows = np.flatnonzero(np.isin(labels, list(source_ids - {decision.class_id, -1})))
        rows = np.setdiff1d(rows, decision.rows, assume_unique=True)
        return rows, labels[rows]

    def _assign_class_ids(self) -> None:
        """Open a class for each changed cluster that has several rows and no id."""
        clustering = self._state.partition.clustering
        for node in sorted(clustering.changed_nodes):
            cluster = clustering.get_cluster(node)
            rows = [] if cluster.ids else list(cluster.rows)
            if len(rows) > 1:
                self._open_class(rows[0])

    def _rank_joined_classes(self) -> None:
        """Log which id leads each new join: the larger of two named classes, or the named one."""
        partition = self._state.partition
        # A new leading id also leads the classes that were joined earlier, so repeat until stable.
        ranked_count = -1
        while ranked_count != len(partition.ranked_joins):
            ranked_count = len(partition.ranked_joins)
            self._rank_new_joins()

    def _rank_new_joins(self) -> None:
        partition = self._state.partition
        for _, other_id, _ in partition.get_joins():
            primary_id = partition.get_current_id(other_id)
            if (
                primary_id
                and primary_id != other_id
                and frozenset((primary_id, other_id)) not in partition.ranked_joins
            ):
                other_size = self.strategy.get_predicted_rows(other_id)[1]
                primary_size = self.strategy.get_predicted_rows(primary_id)[1]
                join = (
                    Join(other_id, primary_id)
                    if other_size > primary_size
                    else Join(primary_id, other_id)
                )
                self._event_log.append_model_entry(join)
        # The named class keeps its id. Logging that keeps the id if the name is undone.
        for primary_id, other_id in partition.find_unranked_joins():
            self._event_log.append_model_entry(Join(primary_id, other_id))

    def _iter_placeholders(self) -> Iterator[tuple[int, int]]:
        """Yield (row, class id) for each class that needs a predicted row as its exemplar."""
        state = self._state
        partition = state.partition
        clustering = partition.clustering
        # If no id and no removed row changed, only the classes of changed nodes need a check.
        is_local = (
            self._checked == (partition, clustering.version) and self._removed is state.removed
        )
        self._checked = (partition, clustering.version)
        self._removed = state.removed
        nodes = clustering.changed_nodes if is_local else clustering.anchor_nodes.values()
        for class_id in sorted(set(filter(None, map(partition.get_class_id, nodes)))):
            has_support = any(
                row not in partition.placeholders for row in partition.iter_members(class_id)
            )
            if has_support and self._can_be_shown(class_id):
                continue
            predicted_rows = self.strategy.get_predicted_rows(class_id)[0].tolist()
            if predicted_rows and next(partition.iter_members(class_id), -1) in state.external_rows:
                # The pool may lack this class, and a wrong exemplar would give its name to another.
                probabilities = state.get_typicality(predicted_rows, class_id)
                predicted_rows = list(compress(predicted_rows, probabilities > 0.5))
            unassigned_rows = (
                row
                for row in predicted_rows
                if not partition.get_class_id(row)
                and class_id not in partition.sum_votes_by_class([row])
            )
            row = next(
                filter(state.can_show, (*partition.iter_members(class_id), *unassigned_rows)), None
            )
            if row is not None:
                yield row, class_id

    def _can_be_shown(self, class_id: int) -> bool:
        return any(map(self._state.can_show, self._state.partition.iter_members(class_id)))

    def _open_class(self, row: int) -> int:
        class_id = self.next_id
        self._event_log.append_model_entry(Open(class_id, row))
        return class_id


def _iter_batches(entries: Mapping[Hashable, Entry]) -> Iterator[dict[Hashable, Entry]]:
    """Group consecutive entries that can share one update of the model."""
    for _, group in groupby(entries.items(), lambda item: _get_batch_key(item[1])):
        batch: dict[Hashable, Entry] = {}
        answer_count = 0
        for key, entry in group:
            if answer_count == MAX_BATCH_ANSWERS:
                yield batch
                batch = {}
                answer_count = 0
            batch[key] = entry
            answer_count += isinstance(entry, Answer)
        yield batch


def _get_batch_key(entry: Entry) -> Hashable:
    """Return a key that is equal for answers and labels, for names, or for merges into a class."""
    match entry:
        case Answer() | Label():
            return "evidence"
        case Rename() | SetParent():
            return "names"
        case Merge(class_id, held=None):
            return class_id
    return object()
