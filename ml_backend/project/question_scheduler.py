"""Choose the pages that fill the queue: audit questions, requested checks, then the learner's."""

import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Literal, NamedTuple

from bfal_core import Answer, Question
from bfal_core.questions.question import Page
from ml_backend.formatting import format_count, format_interval, format_percent
from ml_backend.pool import Pool
from ml_backend.project.annotators import TIMING_WINDOW_PAGES, fit_timing
from ml_backend.project.attention_checks import (
    are_all_annotators_attentive,
    insert_attention_checks,
)
from ml_backend.project.estimates import EstimateHistory
from ml_backend.project.naming import NameSuggester
from ml_backend.project.pair_setup import SHOWS_PAGES
from ml_backend.project.queue import LatencyWindow, PageQueue, PendingPage
from ml_backend.project.session import LearnerSession
from ml_backend.settings import Options
from ml_backend.store import Draw, MetadataKey, Store
from ml_backend.studio.formats import FORMATS
from ml_backend.studio.pairs import TILE_VERSION, PairTask, Tile

# The items whose labels an admin wants annotators to check, such as those of a test set.
TO_CHECK = MetadataKey[Sequence[str]]("to check", ())
MAX_PAGES_PER_REFILL = 300
# Every task carries the picker's names.
MAX_CATALOGUE_NAMES = 1000


class Halt(NamedTuple):
    """Why no pages are being added, and the project's state once its queue is empty."""

    state: Literal["embedding", "paused", "finished"]
    reason: str


NOT_STARTED = Halt("embedding", "No questions yet: the first images are being read and embedded.")
SOURCE_DELETED = Halt(
    "paused", "Label Studio no longer has the source project. The labels can still be exported."
)


class QuestionScheduler:
    """Fills and prunes the queue. Its methods run on the learner thread.

    Attributes, which any thread may read:
        halt: why no pages are being added, or None.
        should_stop: whether the target is reached or, without one, the learner advises stopping.
        resume_reason: why that advice was reversed, or None.
        open_audit_count: how many audit questions can still get an answer.
    """

    def __init__(
        self,
        store: Store,
        pool: Pool,
        queue: PageQueue,
        get_options: Callable[[], Options],
        namer: NameSuggester,
        estimates: EstimateHistory,
        latency: LatencyWindow,
    ) -> None:
        self._store = store
        self._pool = pool
        self._queue = queue
        self._get_options = get_options
        self._namer = namer
        self._estimates = estimates
        self._latency = latency
        self.halt: Halt | None = NOT_STARTED
        self.should_stop = False
        self.resume_reason: str | None = None
        self.open_audit_count = 0
        self._exhausted_state: tuple[LearnerSession, int, int] | None = None
        self._showable_pages: set[PairTask] = set()
        self._showable_revision: int | None = None  # of the pool

    def refill_queue(self, session: LearnerSession, pause: float = 0.0) -> bool:
        """Add pages until the queue can last `pause` seconds. Return whether any were missing."""
        if self._pool.is_source_deleted:
            self.halt = SOURCE_DELETED
            return False
        missing_count = min(self._queue.count_missing_pages(pause), MAX_PAGES_PER_REFILL)
        if missing_count <= 0:
            if self._queue.is_synced:
                self.halt = self._check_limits(session)
            return False
        pages = chain(
            self._iter_audit_pages(session),
            self.iter_check_pages(session),
            iter(lambda: self._ask_learner(session), None),
        )
        answer_count = self._store.pairs.count_answers()
        open_count = len(self._queue.list_open_questions())
        number = answer_count + open_count + 1
        for _, pending in zip(range(missing_count), pages, strict=False):
            self._queue.add_page(replace(pending, progress=self._format_progress(session, number)))
            number += len(pending.page.questions)
            if pending.page.tiles and self._queue.count_missing_pages(pause) <= 0:
                break
        return True

    def withdraw_obsolete_pages(self, session: LearnerSession) -> bool:
        """Withdraw the pages that cannot or need not be answered. Return whether there were any."""
        if self._pool.is_source_deleted:
            return self._queue.withdraw_pages(lambda page: False, lambda page: False)
        revision = self._pool.revision
        if revision != self._showable_revision:
            self._showable_revision = revision
            self._showable_pages = set()
        return self._queue.withdraw_pages(
            self._is_showable, lambda page: self._is_worth_asking(session, page)
        )

    def update_advice(self, session: LearnerSession) -> None:
        """Recompute `should_stop`, `resume_reason` and `open_audit_count`."""
        self.should_stop = self._is_stop_advised(session)
        if self._get_options().target is not None:
            self.resume_reason = self._estimates.target_lost_reason
        else:
            advice = session.learner.advice
            self.resume_reason = advice.reason if advice.answers and not advice.stop else None
        unsent_count = len(self._list_askable_draws(session))
        sent_count = sum(task.page.kind == "audit" for task in self._store.pairs.list_open_tasks())
        self.open_audit_count = unsent_count + sent_count

    # Sources of pages.

    def _iter_audit_pages(self, session: LearnerSession) -> Iterator[PendingPage]:
        """Yield the audit's unasked pairs. Neither the budget nor the automatic stop applies."""
        # Read first: a page that is sent meanwhile is then in one list or the other.
        unsent = {page.items for page in self._queue.list_unsent_pages() if not page.tiles}
        for draw in self._list_askable_draws(session):
            if draw.sample is not None and (draw.image, draw.sample) not in unsent:
                question = self._make_tile(draw.image, draw.sample, "audit")
                examples = list(filter(session.can_show, draw.examples))
                yield PendingPage(_make_page(question), examples)

    def iter_check_pages(self, session: LearnerSession) -> Iterator[PendingPage]:
        """Yield a pair for each item in `TO_CHECK` that is unchecked and has no open question.

        After a "no" the item has another class, and is asked about again, as it is after a skipped
        or invalid page. After "not sure" it is not.
        """
        items = self._store.get_metadata(TO_CHECK)
        if not items:
            return
        learner = session.learner
        is_imported = learner.imported()
        is_done = (learner.confirmed() & ~is_imported) | (learner.labels() < 0)
        answers = (entry for entry in learner.log.values() if isinstance(entry, Answer))
        is_done[[a.query for a in answers if a.same is None and not a.is_skipped]] = True
        remaining = {
            item: row
            for item in items
            if (row := session.rows.get_row(item)) is not None and not is_done[row]
        }
        if len(remaining) < len(items) / 2:
            self._store.set_metadata(TO_CHECK, list(remaining))
        open_items = {question.query_item for question in self._queue.list_open_questions()}
        for item, row in remaining.items():
            question = None if item in open_items else learner.question_about(row)
            if question and is_imported[row]:
                question = replace(question, kind="recheck")
            if question and learner.worth_asking(question):
                learner.reserve(question)
                yield self._compose_pair(session, question)

    def _ask_learner(self, session: LearnerSession) -> PendingPage | None:
        """Return the learner's next page, or set `halt` and return None."""
        # Other threads read `halt`, so it is assigned only once its new value is known.
        if halt := self._check_limits(session):
            self.halt = halt
            return None
        # Finding that nothing is left can be the slowest search, so it is not repeated.
        state = (session, session.version, len(self._queue.list_open_questions()))
        started_at = time.monotonic()
        pending = None if state == self._exhausted_state else self._select_page(session)
        if pending is None:
            self._exhausted_state = state
            self.halt = self._explain_exhaustion(session)
        else:
            self.halt = None
            self._latency.record_duration(started_at)
        return pending

    def _select_page(self, session: LearnerSession) -> PendingPage | None:
        if not self._uses_mixed_pages():
            question = session.learner.ask()
            return self._compose_pair(session, question) if question else None
        remaining_budget = self._get_remaining_budget()
        answered_pages = self._store.pairs.list_answered_pages(TIMING_WINDOW_PAGES)
        page = session.learner.ask_page(fit_timing(answered_pages))
        if page is None:
            return None
        if remaining_budget is not None:
            page = session.truncate_page(page, max(remaining_budget, 1))
        if page.kind == "lineup":
            return self._compose_lineup(session, page)
        if page.kind == "sheet":
            return self._compose_sheet(session, page, are_all_annotators_attentive(answered_pages))
        return self._compose_pair(session, page.questions[0])

    # From the learner's rows to items.

    def _compose_pair(self, session: LearnerSession, question: Question) -> PendingPage:
        return PendingPage(
            _make_page(self._convert_question(question)),
            example_items=self._pool.get_items(question.examples),
            sample_names=self._get_sample_names(session, [question]),
            class_names=self._namer.get_offered_names(
                session.learner.classes(), MAX_CATALOGUE_NAMES
            ),
        )

    def _compose_lineup(self, session: LearnerSession, page: Page) -> PendingPage:
        first = self._compose_pair(session, page.questions[0])
        tiles = tuple(map(self._convert_question, page.questions))
        return replace(
            first,
            page=replace(first.page, format="lineup", tiles=tiles),
            sample_names=self._get_sample_names(session, page.questions),
        )

    def _compose_sheet(
        self, session: LearnerSession, page: Page, is_attentive: bool
    ) -> PendingPage:
        """Return the sheet with its attention checks, or its first pair if it can have none."""
        first = self._compose_pair(session, page.questions[0])
        questions = insert_attention_checks(
            page.questions, session.learner.classes(), session, self._pool, is_attentive
        )
        if not questions:
            session.truncate_page(page, 1)
            return first
        tiles = tuple(
            self._convert_question(question)._replace(expected=expected)
            for question, expected in questions
        )
        tile_items = {tile.query_item for tile in tiles}
        return replace(
            first,
            # A tile may represent a whole class, but the sheet shows no notice about merging.
            page=replace(first.page, kind="image", format="sheet", tiles=tiles),
            example_items=[item for item in first.example_items if item not in tile_items],
        )

    def _convert_question(self, question: Question) -> Tile:
        query_item, sample_item = self._pool.get_items([question.query, question.sample])
        return self._make_tile(query_item, sample_item, question.kind)

    def _make_tile(self, query_item: str, sample_item: str, kind: str) -> Tile:
        rows = map(self._pool.get_row_for_item, (query_item, sample_item))
        query, sample = (self._pool.get_task_id(row) for row in rows if row is not None)
        return Tile(query, sample, kind, query_item, sample_item, version=TILE_VERSION)

    def _get_sample_names(
        self, session: LearnerSession, questions: Sequence[Question]
    ) -> dict[str, str]:
        """Return the class name, by item, of each sample that is in a named class."""
        samples = [question.sample for question in questions]
        return {
            self._pool.get_item(sample): class_.name
            for class_ in session.learner.classes()
            if class_.name
            for sample in samples
            if sample == class_.founder or sample in class_.members
        }

    def _format_progress(self, session: LearnerSession, question_number: int) -> str:
        """Return the progress line of the page that starts with question `question_number`."""
        budget = self._get_options().budget
        class_count = sum(bool(class_.members) for class_ in session.learner.classes())
        estimate = self._estimates.latest
        parts = [f"Question {question_number:,}"]
        if budget is not None and question_number <= budget:
            parts[0] += f" of {budget:,}"
        parts.append(f"{format_count(class_count, 'class', 'classes')} confirmed")
        if estimate:
            interval = format_interval(estimate.low, estimate.high, separator="-")
            parts.append(f"estimated accuracy {interval}")
        return " · ".join(parts)

    # Conditions for asking.

    def _is_showable(self, page: PairTask) -> bool:
        """Return whether the URLs of a sent page still lead to its items."""
        if page in self._showable_pages:
            return True
        pool = self._pool
        for item, url in (page.shown or dict.fromkeys(page.items, "")).items():
            row = pool.get_row_for_item(item)
            if row is None:
                return not pool.is_fully_read  # The item may not have been read yet.
            if not (
                pool.is_display_url_current(row, url) if url else pool.get_task_ids_for_row(row)
            ):
                return False
        self._showable_pages.add(page)
        return True

    def _is_worth_asking(self, session: LearnerSession, page: PairTask) -> bool:
        if page.tiles and not self._uses_mixed_pages():
            return False
        questions = list(filter(None, map(session.to_learner_question, page.questions)))
        if len(questions) < len(page.questions):
            # Keep the page while its items may still reach the learner.
            return not self._pool.is_fully_read or session.rows.count < self._pool.row_count
        if page.kind == "audit":
            return all(map(session.can_show, page.items))
        min_fraction = FORMATS[page.format].min_relevant_fraction if page.tiles else 1
        return sum(map(session.learner.worth_asking, questions)) >= min_fraction * len(questions)

    def _list_askable_draws(self, session: LearnerSession) -> list[Draw]:
        return [
            draw
            for draw in self._store.audits.get_unasked_draws()
            if draw.sample and session.can_show(draw.image) and session.can_show(draw.sample)
        ]

    def _uses_mixed_pages(self) -> bool:
        return self._get_options().pages == "mixed" and self._store.get_metadata(SHOWS_PAGES)

    def _get_remaining_budget(self) -> int | None:
        """Return how many more questions the option `budget` allows, or None if it is unset."""
        budget = self._get_options().budget
        if budget is None:
            return None
        return budget - self._store.pairs.count_answers() - len(self._queue.list_open_questions())

    def _is_stop_advised(self, session: LearnerSession) -> bool:
        if self._get_options().target is not None:
            return self._estimates.reached_target is not None
        # The learner's advice counts once it has the final features and an answer.
        return (
            self._pool.is_final
            and session.learner.should_stop
            and self._store.pairs.count_answers() > 0
        )

    def _check_limits(self, session: LearnerSession) -> Halt | None:
        """Return the halt that `budget`, `target` or `auto_stop` calls for, or None."""
        options = self._get_options()
        remaining_budget = self._get_remaining_budget()
        if remaining_budget is not None and remaining_budget <= 0:
            reason = f"The budget of {options.budget:,} answers is used up: raise it to go on."
            return Halt("paused", reason)
        if options.target is not None and self._is_stop_advised(session):
            target = format_percent(options.target)
            return Halt("finished", f"The target of {target} is reached. Raise it to go on.")
        if options.auto_stop and self._is_stop_advised(session):
            reason = "No question is worth its cost any more. Turn off auto_stop to go on."
            return Halt("finished", reason)
        return None

    def _explain_exhaustion(self, session: LearnerSession) -> Halt:
        """Return the halt for a learner that has no question to ask."""
        if not self._pool.is_final:
            return Halt("embedding", "Nothing to ask until more images are embedded.")
        if not session.learner.classes() and not self._get_options().new_classes:
            reason = (
                "New classes are forbidden, and no label names one: label an image of each class."
            )
            return Halt("paused", reason)
        return Halt("finished", "Nothing is left to ask.")


def _make_page(question: Tile) -> PairTask:
    """Return a pair with a new id that asks `question`."""
    return PairTask(
        secrets.token_hex(8),
        question.query,
        question.sample,
        question.kind,
        question.query_item,
        question.sample_item,
    )
