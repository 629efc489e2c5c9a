"""The learner: asks questions about a pool, takes the answers, and labels every row."""

from collections.abc import Hashable, Iterable, Mapping

import numpy as np
from numpy.typing import ArrayLike

from bfal_core.arrays import check_features, limit_blas_threads
from bfal_core.division import build_division
from bfal_core.event_log import EventLog, Listener
from bfal_core.features import PoolFeatures
from bfal_core.hyperparameters import Hyperparameters
from bfal_core.indexes import INDEXES
from bfal_core.log import Answer, Basis, Entry, Open
from bfal_core.options import StrategyOptions, check_options
from bfal_core.questions.pages import read_page_answers
from bfal_core.questions.pair import is_settled
from bfal_core.questions.question import Page, Question, Timing
from bfal_core.recorder import Recorder
from bfal_core.row_groups import check_row_groups
from bfal_core.state import LearnerState
from bfal_core.strategies import STRATEGIES
from bfal_core.validation import (
    check_choice,
    check_costs,
    check_entry,
    check_feature_blocks,
    check_integer,
    check_non_negative,
)
from bfal_core.view import REMOVED_ROWS_KEY, LearnerView


class Learner(LearnerView):
    """Sorts the rows of `features`, an (n, d) array, into classes. Not thread-safe.

    Args:
        feature_blocks: the widths of consecutive blocks of columns, each weighted by the answers.
        log: an earlier learner's. With the same features and seed, it restores all results.
        journal: called with each key that the log gains or loses, and its entry or None.
        removed: rows that are out of the pool.
        removed_features: (m, d) further rows, after those of `features`, that are out of the pool.
        same_class: a value for each row, such as its track. Rows with one value are probably of
            one class. Only the strategy `voi` uses it.
        new_classes: False keeps to the classes that exact labels name.
        costs: {true name: {given name: cost}}; errors that are not listed cost 1.
        answer_cost: the errors that one answer has to mend to be worth it.
        options: the kernel and the other choices of the papers' strategies.
        hyperparameters: the tuned numbers of the default strategy.
    """

    def __init__(
        self,
        features: ArrayLike,
        seed: int = 0,
        strategy: str = "voi",
        index: str = "auto",
        *,
        feature_blocks: Iterable[int] | None = None,
        log: Mapping[Hashable, Entry] | None = None,
        journal: Listener | None = None,
        removed: Iterable[int] = (),
        removed_features: ArrayLike | None = None,
        same_class: Iterable[Hashable] = (),
        new_classes: bool = True,
        costs: Mapping[str, Mapping[str, float]] | None = None,
        answer_cost: float = 0.2,
        options: StrategyOptions | None = None,
        hyperparameters: Hyperparameters | None = None,
    ) -> None:
        array = check_features(features, "features")
        options = check_options(options, strategy)
        block_widths = check_feature_blocks(feature_blocks, array.shape[1])
        pool = PoolFeatures(array, block_widths, is_kernel=options.kernel == "precomputed")
        if removed_features is not None:
            pool.append(check_features(removed_features, "removed_features", array.shape[1]))
        count = len(pool)
        entries = {key: check_entry(entry, count) for key, entry in (log or {}).items()}
        removed_rows = {check_integer("row", row, count) for row in removed}
        external_rows = range(len(array), count)
        removed_rows.update(external_rows)
        removed_rows.update(getattr(entries.pop(REMOVED_ROWS_KEY, None), "rows", ()))
        self._make_strategy = check_choice("strategy", strategy, STRATEGIES)
        if not isinstance(hyperparameters, Hyperparameters | None):
            raise ValueError(f"hyperparameters must be Hyperparameters, got {hyperparameters!r}")
        state = LearnerState(
            features=pool,
            hyperparameters=hyperparameters or Hyperparameters(),
            points=np.empty((0, 0), np.float32),
            removed=np.zeros(0, bool),
            event_log=EventLog(entries),
            make_index=check_choice("index", index, INDEXES),
            seed=check_integer("seed", seed),
            new_classes=new_classes,
            costs=check_costs(costs or {}),
            answer_cost=check_non_negative("answer_cost", answer_cost),
            options=options,
            removed_rows=removed_rows,
            external_rows=external_rows,
            row_groups=check_row_groups(same_class, count),
        )
        super().__init__(state.features, state, Recorder(state))
        self._recorder.replay_log(entries)
        self._listener = None
        is_complete = any(isinstance(entry, Basis) for entry in entries.values())
        has_classes = any(isinstance(entry, Open) for entry in entries.values())
        self._build_model(cluster=is_complete or not has_classes)
        self._listener = journal

    def ask(self) -> Question | None:
        """Return the best question that is not open yet, or None if nothing is left to ask."""
        with limit_blas_threads():
            question = self._strategy.select_question()
        if question is not None:
            self._state.open_questions[question.pair] = question
        return question

    def tell(
        self, question: Question, same: bool | None, key: Hashable = None, by: str | None = None
    ) -> Hashable:
        """Answer a question, None for "not sure". Returns the key that withdraws the answer."""
        question = self._check_question(question)
        key = object() if key is None else key
        self.record(key, Answer(question.query, question.sample, same, by))
        return key

    def ask_page(self, timing: Timing | None = None) -> Page | None:
        """Return the page with the most value per second, and count its questions as open."""
        with limit_blas_threads():
            page = self._strategy.select_page(timing or Timing())
        self._state.open_questions |= (
            {question.pair: question for question in page.questions} if page else {}
        )
        return page

    def tell_page(
        self, page: Page, yes: Iterable[int], by: str | None = None, unsure: Iterable[int] = ()
    ) -> list[Hashable]:
        """Answer a page: `yes` has the indices of its matches. Returns the keys of the answers."""
        answers: dict[Hashable, Entry] = {
            object(): a for a in read_page_answers(page, yes, unsure, by)
        }
        unread = page.questions[len(answers) :]
        self.apply(answers)
        for question in unread:
            self.give_up(question)
        return list(answers)

    def record(self, key: Hashable, entry: Entry) -> None:
        """Put an entry at the end of the log, in place of what the key held."""
        self.apply({key: check_entry(entry, len(self))})

    def withdraw(self, key: Hashable) -> None:
        """Take an entry back, as if it had never been made. An unknown key changes nothing."""
        self.apply({key: None})

    def apply(self, changes: Mapping[Hashable, Entry | None]) -> None:
        """Record and withdraw (None) many entries, much faster than one at a time."""
        event_log = self._state.event_log
        recorder = self._recorder
        checked = {key: entry and check_entry(entry, len(self)) for key, entry in changes.items()}
        changed = {k: entry for k, entry in checked.items() if entry != event_log.entries.get(k)}
        with limit_blas_threads():
            if replaced_keys := [key for key in reversed(changed) if key in event_log.entries]:
                was_last = [event_log.remove_entry(key) for key in replaced_keys]
                recorder.synchronize_state(repair=not all(was_last))
                if not all(was_last):
                    recorder.revise_model([])
            recorder.record_entries({key: entry for key, entry in changed.items() if entry})
        event_log.notify_listener(self._listener)

    def propose(self, rows: Iterable[int]) -> None:
        """Open a provisional class for each of `rows`. Answers can merge them later."""
        proposed = sorted(self._check_rows(rows))
        with limit_blas_threads():
            self._recorder.strategy.propose_classes(proposed)
            self._recorder.synchronize_state()
            self._recorder.revise_model([])
        self._state.event_log.notify_listener(self._listener)

    def divide(
        self,
        class_id: int,
        parts: Iterable[Iterable[int]],
        remaining: Iterable[int] = (),
        key: Hashable = None,
    ) -> Hashable:
        """Divide a class. Its other members stop being confirmed, and are asked about again.

        Args:
            parts: for each new class, a few of this class's rows as examples.
            remaining: examples of the part that keeps the class's id and name.

        Returns:
            The key that withdraws the division.
        """
        key = object() if key is None else key
        self.record(key, build_division(self, class_id, parts, remaining))
        return key

    @property
    def open_questions(self) -> list[Question]:
        """The questions that were asked or reserved, and are neither answered nor given up."""
        return list(self._state.open_questions.values())

    def reserve(self, question: Question) -> None:
        """Count a question as open, as `ask` does."""
        self._state.open_questions[self._check_question(question).pair] = question

    def give_up(self, question: Question) -> None:
        """Stop counting a question as open. Its answer is still accepted."""
        self._state.open_questions.pop(self._check_question(question).pair, None)

    def worth_asking(self, question: Question) -> bool:
        """Return False if a row is out of the pool, or if the answer would change nothing."""
        return not is_settled(self._state, self._check_question(question))

    def add(self, features: ArrayLike) -> None:
        """Append rows to the pool."""
        array = check_features(features, "features", self._features.dimensions)
        self._features.append(array)
        if self._features.has_outgrown(self._state.event_log.get_latest(Basis)):
            self._build_model(cluster=True)
            return
        self._state.set_points(np.vstack([self._state.points, self._features.project_appended()]))
        self._recorder.strategy = self._strategy.extend_pool()
        self._recorder.synchronize_state()
        self._state.event_log.notify_listener(self._listener)

    def remove(self, rows: Iterable[int]) -> None:
        """Take rows out of the pool. They keep their numbers, and their answers still count."""
        self._set_removed(self._state.removed_rows | self._check_rows(rows))

    def restore(self, rows: Iterable[int]) -> None:
        self._set_removed(self._state.removed_rows - self._check_rows(rows))

    def set_same_class(self, values: Iterable[Hashable]) -> None:
        """Replace `same_class`, as after `add`. Like the features, it is not logged."""
        self._state.row_groups = check_row_groups(values, len(self))
        with limit_blas_threads():
            self._recorder.synchronize_state(repair=False)
        self._state.event_log.notify_listener(self._listener)

    def same_class_error_rate(self) -> float | None:
        """Return the fitted error rate of `same_class`: 1 if it says nothing, None if unused."""
        return self._strategy.estimate_group_error_rate()

    def member_classes(self, rows: Iterable[int]) -> list[int | None]:
        """Return the id of the class that the log puts each row in, even if it is removed."""
        return [self._state.partition.get_class_id(row) for row in rows]

    def _build_model(self, cluster: bool) -> None:
        """Build the model, on a new basis if the pool has outgrown the last."""
        journal = self._state.event_log
        basis = journal.get_latest(Basis)
        grown = self._features.has_outgrown(basis)
        if grown or basis is None:
            journal.append_model_entry(basis := Basis(len(self), self._features.dimensions))
        self._state.set_points(self._features.fit(basis.count))
        self._recorder.strategy = self._make_strategy(self._state)
        self._recorder.synchronize_state(repair=grown)
        self._recorder.revise_model([], grown and cluster)
        journal.notify_listener(self._listener)

    def _set_removed(self, rows: set[int]) -> None:
        self._state.removed_rows = rows
        self._recorder.synchronize_state()
        self._recorder.revise_model([])
        self._state.event_log.notify_listener(self._listener)

    def _check_rows(self, rows: Iterable[int]) -> set[int]:
        return {check_integer("row", row, len(self)) for row in rows}

    def _check_question(self, question: Question) -> Question:
        if not isinstance(question, Question):
            raise ValueError(f"question must be a Question, got {question!r}")
        check_entry(Answer(question.query, question.sample, None), len(self))
        return question
