"""Any sequence of answers, decisions, undos, growth, removal and restarts keeps the invariants.

For a long run: BFAL_SEQUENCES=2000 pytest tests/bfal_core/test_sequences.py --timeout 0
"""

import json
import os
from dataclasses import dataclass

import numpy as np
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from bfal_core import (
    Answer,
    Decision,
    Divide,
    Junk,
    Label,
    Learner,
    Merge,
    Move,
    Rename,
    Split,
    edits,
)
from bfal_core.log import from_json, to_json
from tests.pools import make_blobs

SIZE = 90
INDEX = st.integers(0, 10**6)
INDICES = st.lists(INDEX, min_size=1, max_size=3)
NAMES = st.sampled_from(["cat", "dog", "fox", "misc"])


@dataclass
class Results:
    labels: np.ndarray
    confidence: np.ndarray
    classes: list
    should_stop: bool

    @classmethod
    def capture(cls, learner):
        return cls(learner.labels(), learner.confidence(), learner.classes(), learner.should_stop)

    @property
    def names(self):
        return {class_.id: class_.name for class_ in self.classes}

    def assert_equals(self, other):
        assert (self.classes, self.should_stop) == (other.classes, other.should_stop)
        assert (self.labels == other.labels).all()
        assert np.abs(self.confidence - other.confidence).max() < 0.01


def pick_item(items, number):
    items = list(items)
    return items[number % len(items)]


class Sequences(RuleBasedStateMachine):
    @initialize(seed=st.integers(0, 99), spread=st.sampled_from([0.3, 0.8]))
    def begin(self, seed, spread):
        # Six classes, in look-alike pairs.
        features, self.truth = make_blobs(SIZE, 6, spread, seed, dimensions=8)
        self.features = features + 6 * np.eye(8)[self.truth // 2]
        self.stored = {}
        self.open_questions = []
        self.count = 0
        self.learner = Learner(self.features[:50], journal=self.store_entry)
        for key, entry in self.learner.log.items():
            self.store_entry(key, entry)
        self.removed_rows = set()

    def store_entry(self, key, entry):
        self.stored.pop(key, None)
        if entry is not None:
            self.stored[key] = json.dumps(to_json(entry))

    def build_restarted_learner(self):
        log = {key: from_json(json.loads(text)) for key, text in self.stored.items()}
        features = self.features[: len(self.learner)]
        learner = Learner(features, log=log, removed=self.removed_rows, journal=self.store_entry)
        assert [key for key in learner.log if key != "model:removed"] == list(log)
        return learner

    def get_keys(self, kind):
        return [key for key, entry in self.learner.log.items() if isinstance(entry, kind)]

    def get_decision_keys(self):
        return [key for key in self.get_keys(Decision) if key != "model:removed"]

    def pick_labelled_rows(self, numbers):
        rows = np.flatnonzero(self.learner.labels() >= 0)
        return sorted({int(pick_item(rows, number)) for number in numbers})

    def pick_class(self, number):
        return int(self.learner.labels()[self.pick_labelled_rows([number])[0]])

    def record(self, entry):
        """Record, withdraw and record `entry` again. Return the results before and after."""
        self.count += 1
        key = f"entry {self.count}"
        before = Results.capture(self.learner)
        self.learner.record(key, entry)
        self.learner.withdraw(key)
        Results.capture(self.learner).assert_equals(before)
        self.learner.record(key, entry)
        return before, Results.capture(self.learner)

    def record_evidence(self, entry):
        before, after = self.record(entry)
        if isinstance(entry, Answer):
            joined_ids = {joined.other_id for joined in self.learner.joins()}
            for class_ in before.classes:
                # A class ends only if an answer takes away all the images that it has.
                leaving = {*class_.members, class_.founder, entry.query, entry.sample}
                stays = set(np.flatnonzero(before.labels == class_.id)) - leaving
                if (
                    class_.name
                    and class_.id not in joined_ids
                    and (stays or class_.id in after.names)
                ):
                    assert after.names.get(class_.id) == class_.name

    @rule(count=st.integers(1, 3))
    def ask(self, count):
        before = Results.capture(self.learner)
        for question in filter(None, (self.learner.ask() for _ in range(count))):
            assert (before.labels[[question.query, question.sample]] >= 0).all()
            assert self.learner.worth_asking(question)
            self.open_questions.append(question)
        self.learner.lookalikes()
        Results.capture(self.learner).assert_equals(before)

    @rule(outcomes=st.lists(st.sampled_from(["right"] * 6 + ["wrong", "unsure"]), max_size=6))
    def answer(self, outcomes):
        for outcome in outcomes:
            if (
                question := self.open_questions.pop(0)
                if self.open_questions
                else self.learner.ask()
            ):
                right = self.truth[question.query] == self.truth[question.sample]
                same = None if outcome == "unsure" else right == (outcome == "right")
                self.record_evidence(Answer(question.query, question.sample, same, "ann"))

    @rule(wrong=st.sets(st.integers(0, 15), max_size=1))
    def answer_a_page(self, wrong):
        if page := self.learner.ask_page():
            for i, q in enumerate(page.questions[:6]):
                same = bool(self.truth[q.query] == self.truth[q.sample]) != (i in wrong)
                self.record_evidence(Answer(q.query, q.sample, same, "ann", page.kind))
            self.open_questions += page.questions[6:]

    @rule(first=INDEX, second=INDEX, same=st.booleans())
    def answer_about_members(self, first, second, same):
        rows = [row for c in self.learner.classes() for row in c.members or [c.founder]]
        if (query := pick_item(rows, first)) != (sample := pick_item(rows, second)):
            self.record_evidence(Answer(query, sample, same))

    @precondition(lambda self: self.get_keys(Answer | Label))
    @rule(index=INDEX, delete=st.booleans())
    def edit_or_delete_evidence(self, index, delete):
        entry = self.learner.log[key := pick_item(self.get_keys(Answer | Label), index)]
        if delete or isinstance(entry, Label):
            self.learner.withdraw(key)
        else:
            self.learner.record(key, Answer(entry.query, entry.sample, not entry.same))

    @rule(row=INDEX, name=NAMES)
    def label(self, row, name):
        [row] = self.pick_labelled_rows([row])
        is_pinned = self.learner.confidence()[row] == 1
        before, after = self.record(Label(row, name))
        if not is_pinned:
            assert after.names[after.labels[row]] == name
            if name in before.names.values():
                assert before.names.get(after.labels[row]) == name

    @rule(index=INDEX, name=NAMES)
    def rename(self, index, name):
        before, after = self.record(*edits.rename(self.learner, i := self.pick_class(index), name))
        assert after.names == before.names | {i: name}
        assert (after.labels == before.labels).all()

    @rule(first=INDEX, second=INDEX)
    def merge(self, first, second):
        if len(ids := {self.pick_class(first), self.pick_class(second)}) == 2:
            [merge] = edits.merge(self.learner, *ids)
            before, after = self.record(merge)
            assert set(after.labels[np.isin(before.labels, list(ids))]) == {merge.class_id}
            assert after.names[merge.class_id] == before.names[merge.class_id]
            assert merge.other_id not in after.names

    @rule(rows=INDICES, into=st.none() | INDEX)
    def move_or_split(self, rows, into):
        rows, labels = self.pick_labelled_rows(rows), self.learner.labels()
        if into is not None:
            [move] = edits.move(self.learner, rows, self.pick_class(into))
        elif set(np.flatnonzero(labels == labels[rows[0]])) != set(rows):
            [move] = edits.split(self.learner, rows)
        else:
            return
        before, after = self.record(move)
        assert set(after.labels[rows]) == {move.class_id}
        assert self.learner.confirmed()[rows].all()
        for class_ in before.classes:
            if class_.id in getattr(move, "divided_ids", ()):
                continue
            staying = np.setdiff1d(np.flatnonzero(before.labels == class_.id), rows)
            assert set(after.labels[np.intersect1d(class_.members, staying).astype(int)]) <= {
                class_.id
            }
            if class_.id in move.sources and len(rows) == 1 and into is not None and len(staying):
                assert set(after.labels[staying]) == {class_.id}
                assert after.names[class_.id] == class_.name

    @rule(index=INDEX, examples=INDICES, keeps_first=st.booleans())
    def divide(self, index, examples, keeps_first):
        class_rows = np.flatnonzero(self.learner.labels() == (class_id := self.pick_class(index)))
        rows = list(dict.fromkeys(pick_item(class_rows.tolist(), each) for each in examples))
        remaining, new_rows = rows[:keeps_first], rows[keeps_first:]
        if new_rows and len(new_rows) < len(class_rows):
            [entry] = edits.divide(self.learner, class_id, [[row] for row in new_rows], remaining)
            before, after = self.record(entry)
            assert after.labels[rows].tolist() == list(entry.part_ids)
            assert after.names[class_id] == before.names[class_id]
            assert set(class_rows[self.learner.confirmed()[class_rows]]) == set(rows)

    @precondition(lambda self: (self.learner.labels() >= 0).sum() > 20)
    @rule(index=INDEX, as_junk=st.booleans())
    def take_out_a_founder(self, index, as_junk):
        row, before = (
            pick_item(self.learner.classes(), index).founder,
            Results.capture(self.learner),
        )
        if as_junk:
            self.record(Junk((row,)))
        else:
            self.learner.remove([row])
            self.removed_rows.add(row)
        before.labels[row] = -1
        assert (self.learner.labels() == before.labels).all()
        assert Results.capture(self.learner).names == before.names

    @precondition(lambda self: self.removed_rows)
    @rule()
    def restore(self):
        self.learner.restore(self.removed_rows)
        self.removed_rows = set()

    @precondition(lambda self: self.get_decision_keys())
    @rule(index=INDEX)
    def undo(self, index):
        key = pick_item(self.get_decision_keys(), index)
        self.learner.apply(dict.fromkeys([key, *edits.dependents(self.learner, key)]))

    @precondition(lambda self: len(self.learner) < SIZE)
    @rule(count=st.sampled_from([1, 20]))
    def grow(self, count):
        before, size = Results.capture(self.learner), len(self.learner)
        self.learner.add(self.features[size : size + count])
        after = {class_.id: class_ for class_ in self.learner.classes()}
        for class_ in before.classes:
            if class_.name or class_.members:
                assert (after[class_.id].name, after[class_.id].members) == (
                    class_.name,
                    class_.members,
                )

    @rule()
    def restart(self):
        self.learner, self.open_questions = self.build_restarted_learner(), []

    @invariant()
    def a_restart_agrees(self):
        Results.capture(self.build_restarted_learner()).assert_equals(Results.capture(self.learner))

    @invariant()
    def decisions_hold(self):
        results = Results.capture(self.learner)
        pinned, merged, named = {}, {}, {}
        joined = {each.other_id for each in self.learner.joins()}
        for entry in map(self.learner.log.get, self.get_decision_keys()):
            if isinstance(entry, Divide):
                pinned = dict(zip(entry.rows, entry.part_ids, strict=True))  # It releases others.
            elif isinstance(entry, Move | Split):
                pinned |= dict.fromkeys(entry.rows, entry.class_id)
            elif isinstance(entry, Merge):
                merged[entry.other_id] = entry.class_id
            elif isinstance(entry, Rename):
                named[entry.class_id] = entry.name
        class_by_label = {}
        for row, class_id in pinned.items():
            while class_id in merged:
                class_id = merged[class_id]
            if results.labels[row] >= 0:
                assert results.labels[row] == class_id or class_id not in results.names
                assert class_by_label.setdefault(results.labels[row], class_id) == class_id
                assert self.learner.confirmed()[row]
        assert merged.keys().isdisjoint(results.names)
        for class_id, name in named.items():
            assert results.names.get(class_id, name) == name or class_id in joined
        for class_ in results.classes:
            assert set(results.labels[list(class_.members)]) <= {class_.id}


def test_a_restart_adds_no_entry_after_a_chain_of_joins():
    machine = Sequences()
    machine.begin(seed=91, spread=0.8)
    machine.answer_about_members(first=204137, same=True, second=17339)
    machine.rename(index=16410, name="fox")
    machine.rename(index=6000, name="fox")
    machine.rename(index=15776, name="misc")
    machine.answer_about_members(first=230, same=False, second=257)
    machine.answer_about_members(first=594, same=False, second=268381)
    machine.answer_about_members(first=292596, same=True, second=65)
    machine.answer_about_members(first=217, same=True, second=2558)
    machine.answer_about_members(first=15921, same=True, second=390906)
    machine.answer_about_members(first=8162, same=True, second=13573)
    machine.a_restart_agrees()


TestSequences = Sequences.TestCase
TestSequences.settings = settings(
    derandomize=True,
    deadline=None,
    max_examples=int(os.environ.get("BFAL_SEQUENCES", 20)),
    stateful_step_count=30,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
