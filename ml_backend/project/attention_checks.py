"""Attention checks: tiles of a sheet whose answer is known, mixed in among its questions."""

from collections.abc import Container, Iterable, Iterator, Sequence

import numpy as np

from bfal_core import Answer, Class, Question
from ml_backend.pool import Pool
from ml_backend.project.session import LearnerSession
from ml_backend.store.pairs import AnsweredPage

# Smaller sheets get only the negative control, since a false yes costs more than a false no.
MIN_QUESTIONS_FOR_TWO_CHECKS = 8
MAX_CANDIDATES_PER_CLASS = 10  # a class's oldest members, which are the most reliable
ATTENTIVE_SHEET_COUNT = 10  # consecutive passed sheets that make an annotator attentive
FULL_CHECK_PROBABILITY = 0.25  # of a positive control while all annotators are attentive
ACTIVE_PAGE_WINDOW = 50  # An annotator of one of this many latest pages is active.


def count_attention_checks(question_count: int) -> int:
    """Return the number of checks on a sheet while any active annotator is not attentive."""
    return 2 if question_count >= MIN_QUESTIONS_FOR_TWO_CHECKS else 1


def are_all_annotators_attentive(pages: Sequence[AnsweredPage]) -> bool:
    """Return whether every active annotator passed their last ATTENTIVE_SHEET_COUNT sheets.

    `pages` are newest first. All must qualify, since Label Studio decides who gets a page.
    """
    failures: dict[int | None, list[bool]] = {
        page.annotator: [] for page in pages[:ACTIVE_PAGE_WINDOW]
    }
    for page in pages:
        if page.format == "sheet" and page.annotator in failures:
            failures[page.annotator].append(page.failed_attention_check)
    passed = [False] * ATTENTIVE_SHEET_COUNT
    return bool(failures) and all(
        history[:ATTENTIVE_SHEET_COUNT] == passed for history in failures.values()
    )


def insert_attention_checks(
    questions: Sequence[Question],
    classes: Sequence[Class],
    session: LearnerSession,
    pool: Pool,
    attentive: bool,
) -> list[tuple[Question, bool | None]] | None:
    """Insert a negative control, and possibly a positive one, at random indices of a sheet.

    Returns:
        Each tile's question with its expected answer, which is None for a real question. None if
        no other class can supply a negative control.
    """
    sample = questions[0].sample
    random = np.random.default_rng([question.query for question in questions])
    is_reduced = attentive and random.random() > FULL_CHECK_PROBABILITY
    used_rows = {sample, *questions[0].examples, *(question.query for question in questions)}

    def filter_candidates(rows_by_class: Iterable[Sequence[int]]) -> list[int]:
        oldest = (row for rows in rows_by_class for row in rows[:MAX_CANDIDATES_PER_CLASS])
        unused = (row for row in oldest if row not in used_rows)
        return [row for row in unused if session.can_show(pool.get_item(row))]

    own = next((c for c in classes if sample == c.founder or sample in c.members), None)
    others = [c for c in classes if c is not own and c.founder < session.rows.count]
    if len(others) < (1 if own else 2):
        return None
    others = _sort_by_similarity(pool, sample, others)
    own_rows = {own.founder, *own.members} if own else {sample}
    tiers = _iter_negative_tiers(others, _find_refused_rows(session.learner.answers, own_rows))
    negatives = next(filter(None, map(filter_candidates, tiers)), None)
    if not negatives:
        return None
    checks = [(int(random.choice(negatives)), False)]
    if not is_reduced and count_attention_checks(len(questions)) == 2:
        positives = filter_candidates([own.members] if own else []) or [sample]
        checks.append((int(random.choice(positives)), True))
    tiles: list[tuple[Question, bool | None]] = [(question, None) for question in questions]
    for row, expected in checks:
        tiles.insert(int(random.integers(len(tiles) + 1)), (Question(row, sample), expected))
    return tiles


def _iter_negative_tiers(
    classes: Sequence[Class], refused_rows: set[int]
) -> Iterator[list[Sequence[int]]]:
    """Yield the candidates for a negative control, as rows by class, the most reliable tier first.

    Low similarity alone is no evidence: before the first answers, a large category is in many
    provisional classes. A control that matches would void the sheet's correct answers.

    Args:
        classes: the classes other than the sheet's, the least similar first.
        refused_rows: the rows that got a no against the sheet's class.
    """
    distant = classes[: len(classes) // 4 + 1]
    yield _list_refused_classes(distant, refused_rows)
    yield [class_.members for class_ in distant]
    refused = _list_refused_classes(classes, refused_rows)
    yield refused[: len(refused) // 4 + 1]


def _list_refused_classes(classes: Sequence[Class], refused_rows: set[int]) -> list[Sequence[int]]:
    """Return the members, or else the founder, of each class that has one of `refused_rows`."""
    rows_by_class = (class_.members or (class_.founder,) for class_ in classes)
    return [rows for rows in rows_by_class if not refused_rows.isdisjoint(rows)]


def _find_refused_rows(answers: Iterable[Answer], rows: Container[int]) -> set[int]:
    """Return the rows that have a no answer with any of `rows`."""
    return {
        answer.sample if answer.query in rows else answer.query
        for answer in answers
        if answer.same is False and (answer.query in rows or answer.sample in rows)
    }


def _sort_by_similarity(pool: Pool, row: int, classes: Sequence[Class]) -> list[Class]:
    """Return `classes` by the ascending cosine similarity of their founders to `row`."""
    points = np.array(pool.get_features()[[row, *(c.founder for c in classes)]], np.float32)
    points -= points.mean(axis=0)  # Features often share one large component.
    similarity = points[1:] @ points[0] / (np.linalg.norm(points[1:], axis=1) + 1e-9)
    return [classes[index] for index in np.argsort(similarity)]
