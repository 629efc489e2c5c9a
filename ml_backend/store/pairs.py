"""Store the pages that were sent to the pair project, and their annotations.

Label Studio reuses ids after a deletion or a restored database, so each row has a `key` of its
own. A row is *linked* while it exists in Label Studio under its `id`. Unlinking removes no answer.
"""

import json
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from ml_backend.sqlite import Database
from ml_backend.studio.pairs import CHOICES, PairTask, Tile

# A late answer to an unshowable page is void, since the page may have displayed an error.
WithdrawalReason = Literal["unshowable", "settled", "surplus"]
# Concurrent requests can get their ids and their creation times in opposite orders.
MAX_ID_REORDER_SECONDS = 5.0

_VERDICT_BY_LETTER = {verdict[0]: verdict for verdict in CHOICES}
_IS_UNANSWERED = "NOT EXISTS (SELECT 1 FROM active_annotations WHERE task = tasks.id)"
_ANSWER_COUNT = "coalesce(length(said), verdict IN ('yes', 'no', 'unsure'))"
_PAGE_COLUMNS = "pair_id, query, sample, kind, query_item, sample_item, shown, format, tiles"
_ANNOTATION_COLUMNS = (
    "studio_id, verdict, class_name, annotator, created_at, updated_at, seconds, said"
)


class StoredTask(NamedTuple):
    """A page with the state of its task. `is_reopened` means that its annotation was deleted."""

    id: int
    key: int
    queued_at: float
    is_reopened: bool
    withdrawal_reason: WithdrawalReason | None
    page: PairTask


class Annotation(NamedTuple):
    """One version of an annotation, with Label Studio's id and times.

    Attributes:
        verdict: yes, no, unsure, skipped, invalid, void or careless. For a lineup or a sheet, it
            is the first of yes, no and unsure that any question got.
        verdicts: for a lineup or a sheet, "y", "n" or "u" for each question that was read.
    """

    id: int
    verdict: str
    class_name: str | None
    annotator: int | None
    created_at: float
    updated_at: float
    seconds: float | None
    verdicts: str | None = None


class StoredAnnotation(NamedTuple):
    """An annotation with its state. One whose deletion arrived first has only `annotation.id`.

    Attributes:
        revision: the value of `PairStore.get_revision` after its last change.
        withdrawn_at: the Unix time at which its deletion was recorded, or None while it counts.
        edit_id: the edit in History that covers its deletion, if any.
    """

    key: int
    task_key: int
    is_linked: bool
    revision: int
    withdrawn_at: float | None
    edit_id: int | None
    annotation: Annotation


class AnsweredPage(NamedTuple):
    """The format, answers and duration of one annotation. Editing adds to `seconds`."""

    format: str
    verdicts: str  # "y", "n" or "u" for each question that was read
    annotator: int | None
    seconds: float | None
    is_edited: bool
    failed_attention_check: bool
    attention_check_count: int


class RawAnswer(NamedTuple):
    """An answer with its question. The answers of one page split its seconds equally.

    `annotation`, `task`, `query` and `sample` are Label Studio's ids at the time of the answer.
    """

    annotation: int
    task: int
    query: int
    sample: int
    kind: str
    verdict: str
    class_name: str | None
    annotator: int | None
    at: float
    seconds: float | None
    query_item: str
    sample_item: str
    format: str = "pair"


class PairStore:
    """The tables `tasks` and `annotations`. A `task_id` is the id of a linked task."""

    def __init__(self, database: Database) -> None:
        self._db = database
        self._revision = int(database.fetch_value("SELECT max(revision) FROM annotations") or 0)
        # A task id that held another page is a sign that Label Studio's database was restored.
        self.reused_task_id_count = 0

    # Tasks.

    def add_task(self, task_id: int, page: PairTask | None, reason: str | None = None) -> None:
        """Link `task_id` to `page`, unless the id is linked already.

        `page` is None for a task that bfal did not create. `reason` marks it as withdrawn.
        """
        if self._db.fetch_value("SELECT 1 FROM tasks WHERE studio_id = ? AND is_linked", task_id):
            return
        relink = f"""
            UPDATE tasks
            SET studio_id = ?, is_linked = 1, open = withdrawn IS NULL AND {_IS_UNANSWERED}
            WHERE id = (SELECT max(id) FROM tasks WHERE pair_id = ? AND NOT is_linked)
            RETURNING id"""
        if page and self._db.execute(relink, task_id, page.id):
            return
        insert = f"""
            INSERT INTO tasks (studio_id, open, seen_at, withdrawn, closed_at, {_PAGE_COLUMNS})
            VALUES (?{", ?" * 13})"""
        now = time.time()
        is_open = page is not None and not reason
        closed_at = now if reason else None
        self._db.execute(insert, task_id, is_open, now, reason, closed_at, *_encode_page(page))

    def unlink_task(self, task_id: int) -> None:
        """Record that Label Studio no longer has the task, nor its annotations."""
        update = """
            UPDATE tasks SET is_linked = 0, open = 0 WHERE studio_id = ? AND is_linked
            RETURNING id"""
        for key in self._db.fetch_column(update, task_id):
            self._db.execute("UPDATE annotations SET is_linked = 0 WHERE task = ?", key)

    def get_task(self, task_id: int) -> StoredTask | None:
        """Return the task as first recorded, or None if it is unknown or is not bfal's."""
        return next(iter(self._select_tasks("studio_id = ? AND is_linked", task_id)), None)

    def get_task_by_key(self, key: int) -> StoredTask:
        return self._select_tasks("id = ?", key)[0]

    def get_task_ids(self) -> set[int]:
        return {row[0] for row in self._db.iter_rows("SELECT studio_id FROM tasks WHERE is_linked")}

    def get_task_count_and_max_id(self) -> tuple[int, int]:
        select = "SELECT count(*), coalesce(max(studio_id), 0) FROM tasks WHERE is_linked"
        count, max_id = self._db.execute(select)[0]
        return count, max_id

    def get_last_answered_task_id(self) -> int:
        """Return the highest id among the tasks that have an annotation in Label Studio, or 0."""
        select = """
            SELECT studio_id FROM tasks
            WHERE is_linked AND EXISTS
                (SELECT 1 FROM active_annotations AS a WHERE task = tasks.id AND a.is_linked)
            ORDER BY studio_id DESC LIMIT 1"""
        return int(self._db.fetch_value(select) or 0)

    def list_open_tasks(self) -> list[StoredTask]:
        """Return the tasks that wait for an answer, in the order that Label Studio serves them."""
        return self._select_tasks("open")

    def list_withdrawn_tasks(self, closed_before: float | None = None) -> list[StoredTask]:
        """Return the withdrawn tasks without an answer: all, or those closed before a Unix time."""
        condition = f"withdrawn IS NOT NULL AND +is_linked AND {_IS_UNANSWERED}"
        if closed_before is None:
            return self._select_tasks(condition)
        return self._select_tasks(f"{condition} AND closed_at < ?", closed_before)

    def get_unsynced_withdrawals(self) -> dict[int, WithdrawalReason]:
        """Return the reason, by task id, for each withdrawn task that Label Studio still serves."""
        select = """
            SELECT studio_id, withdrawn FROM tasks
            WHERE withdrawn IS NOT NULL AND closed_at IS NULL AND +is_linked"""
        return dict(sorted(self._db.execute(select)))

    def withdraw_tasks(self, reasons: Mapping[int, WithdrawalReason]) -> list[int]:
        """Withdraw those of the task ids that are still unanswered, and return their keys."""
        update = f"""
            UPDATE tasks SET open = 0, withdrawn = ?
            WHERE studio_id = ? AND is_linked AND {_IS_UNANSWERED} RETURNING id"""
        keys = []
        with self._db.transaction():
            for task_id, reason in reasons.items():
                keys += self._db.fetch_column(update, reason, task_id)
        return keys

    def request_close(self, task_key: int) -> None:
        """Mark a task that Label Studio still serves to be closed there, unless it is open."""
        update = """
            UPDATE tasks SET withdrawn = coalesce(withdrawn, 'settled'), closed_at = NULL
            WHERE id = ? AND NOT open"""
        self._db.execute(update, task_key)

    def mark_closed(self, task_id: int) -> None:
        """Record that the withdrawn task has been closed in Label Studio."""
        update = "UPDATE tasks SET closed_at = ? WHERE studio_id = ? AND is_linked"
        self._db.execute(update, time.time(), task_id)

    def rename_items(self, rename: Callable[[str], str]) -> None:
        """Replace the query item and the sample item of each task with `rename(item)`."""
        select = "SELECT id, query_item, sample_item FROM tasks WHERE query IS NOT NULL"
        update = "UPDATE tasks SET query_item = ?, sample_item = ? WHERE id = ?"
        for key, query_item, sample_item in self._db.execute(select):
            self._db.execute(update, rename(query_item), rename(sample_item), key)

    # Annotations.

    def get_revision(self) -> int:
        """Return a counter that increases whenever an annotation is saved or withdrawn."""
        with self._db.transaction():
            return self._revision

    def find_annotation(self, annotation_id: int, created_at: float) -> StoredAnnotation | None:
        """Return the row with this id and creation time, or else a deletion with this id."""
        condition = "studio_id = ? AND (created_at = ? OR created_at IS NULL) ORDER BY created_at"
        matches = self._select_annotations(condition, annotation_id, created_at)
        return matches[-1] if matches else None

    def find_linked_annotation(self, annotation_id: int) -> StoredAnnotation | None:
        matches = self._select_annotations("studio_id = ? AND is_linked ORDER BY id", annotation_id)
        return matches[-1] if matches else None

    def find_last_withdrawal(self, since: float) -> StoredAnnotation | None:
        """Return the latest annotation with answers that was withdrawn after a Unix time."""
        condition = f"withdrawn_at > ? AND {_ANSWER_COUNT} ORDER BY withdrawn_at DESC LIMIT 1"
        return next(iter(self._select_annotations(condition, since)), None)

    def list_annotations(self, task_key: int) -> list[StoredAnnotation]:
        """Return the annotations of a task that have not been withdrawn."""
        return self._select_annotations("task = ? AND withdrawn_at IS NULL", task_key)

    def list_withdrawn_annotations(self, edit_id: int) -> list[StoredAnnotation]:
        return self._select_annotations("edit = ? ORDER BY id", edit_id)

    def save_annotation(self, key: int | None, task_key: int, annotation: Annotation) -> int:
        """Write a linked, active annotation to the row `key`, or a new row. Return its key."""
        insert = f"""
            REPLACE INTO annotations (id, task, revision, {_ANNOTATION_COLUMNS})
            VALUES (?{", ?" * 10}) RETURNING id"""
        with self._db.transaction():
            self._revision += 1
            self._db.execute("UPDATE tasks SET open = 0 WHERE id = ?", task_key)
            return int(self._db.fetch_value(insert, key, task_key, self._revision, *annotation))

    def set_annotation_linked(self, key: int, is_linked: bool) -> None:
        self._db.execute("UPDATE annotations SET is_linked = ? WHERE id = ?", is_linked, key)

    def unlink_rolled_back_annotations(self, new: Annotation) -> None:
        """Unlink the older annotations whose ids are at least `new.id`.

        Ids only increase, so Label Studio has lost these annotations to a restored database.
        """
        update = """
            UPDATE annotations SET is_linked = 0
            WHERE studio_id >= ?1 AND (studio_id = ?1 OR created_at < ?2)"""
        self._db.execute(update, new.id, new.created_at - MAX_ID_REORDER_SECONDS)

    def withdraw_annotation(self, stored: StoredAnnotation) -> None:
        """Record the deletion of an annotation, and reopen its task if that has no other."""
        update = "UPDATE annotations SET withdrawn_at = ?, revision = ? WHERE id = ?"
        reopen = f"""
            UPDATE tasks SET open = 1, reopened = 1, seen_at = ?, withdrawn = NULL, closed_at = NULL
            WHERE id = ? AND is_linked AND {_IS_UNANSWERED}"""
        with self._db.transaction():
            self._revision += 1
            self._db.execute(update, time.time(), self._revision, stored.key)
            self._db.execute(reopen, time.time(), stored.task_key)

    def add_tombstone(self, annotation_id: int) -> None:
        """Record the deletion of an unknown annotation, so that a late event cannot add it."""
        insert = "INSERT INTO annotations (studio_id, withdrawn_at, revision) VALUES (?, ?, ?)"
        with self._db.transaction():
            self._revision += 1
            self._db.execute(insert, annotation_id, time.time(), self._revision)

    def assign_to_edit(self, keys: Iterable[int], edit_id: int) -> int:
        """Make withdrawn annotations part of an edit, and return how many it has now."""
        for key in keys:
            self._db.execute("UPDATE annotations SET edit = ? WHERE id = ?", edit_id, key)
        return int(self._db.fetch_value("SELECT count(*) FROM annotations WHERE edit = ?", edit_id))

    # Answers.

    def count_answers(self) -> int:
        """Return the number of yes, no and "not sure" answers that have not been withdrawn."""
        return int(self._db.fetch_value(f"SELECT total({_ANSWER_COUNT}) FROM active_annotations"))

    def list_latest_annotations(self, count: int) -> list[Annotation]:
        """Return up to `count` annotations that have not been withdrawn, newest first."""
        select = f"SELECT {_ANNOTATION_COLUMNS} FROM active_annotations ORDER BY id DESC LIMIT ?"
        return list(map(Annotation._make, self._db.execute(select, count)))

    def list_answered_pages(self, count: int | None = None) -> list[AnsweredPage]:
        """Return up to `count` annotations that hold answers, newest first."""
        select = f"""
            SELECT format, coalesce(said, substr(verdict, 1, 1)), annotator, seconds,
                   updated_at >= created_at + 1, verdict = 'careless',
                   CASE format WHEN 'sheet' THEN json_array_length(tiles) - length(said) ELSE 0 END
            FROM active_annotations AS a CROSS JOIN tasks ON tasks.id = task
            WHERE {_ANSWER_COUNT} ORDER BY a.id DESC LIMIT ?"""
        return list(map(AnsweredPage._make, self._db.execute(select, count or -1)))

    def list_failed_sheets(self) -> list[tuple[int | None, tuple[Tile, ...]]]:
        """Return the annotator and the tiles of each annotation that failed an attention check."""
        select = """
            SELECT annotator, tiles FROM active_annotations CROSS JOIN tasks ON tasks.id = task
            WHERE verdict = 'careless'"""
        return [(annotator, _decode_tiles(tiles)) for annotator, tiles in self._db.execute(select)]

    def iter_answers(self, verdicts: Iterable[str] = CHOICES) -> Iterator[RawAnswer]:
        """Yield the answers with one of `verdicts` that have not been withdrawn, oldest first."""
        select = """
            SELECT a.studio_id, tasks.studio_id, query, sample, kind, verdict, class_name,
                   annotator, created_at, seconds, query_item, sample_item, format, tiles, said
            FROM active_annotations AS a CROSS JOIN tasks ON tasks.id = task ORDER BY a.id"""
        included = set(verdicts)
        for *columns, tiles, letters in self._db.iter_rows(select):
            answers = _expand_page_answers(RawAnswer(*columns), _decode_tiles(tiles), letters)
            yield from (answer for answer in answers if answer.verdict in included)

    def _select_tasks(self, condition: str, *values: object) -> list[StoredTask]:
        select = f"""
            SELECT studio_id, id, seen_at, reopened, withdrawn, {_PAGE_COLUMNS}
            FROM tasks WHERE query IS NOT NULL AND {condition}"""
        rows = sorted(self._db.execute(select, *values))
        return [StoredTask._make((*row[:5], _decode_page(row[5:]))) for row in rows]

    def _select_annotations(self, condition: str, *values: object) -> list[StoredAnnotation]:
        select = f"""
            SELECT id, task, is_linked, revision, withdrawn_at, edit, {_ANNOTATION_COLUMNS}
            FROM annotations WHERE {condition}"""
        rows = self._db.execute(select, *values)
        return [StoredAnnotation._make((*row[:6], Annotation(*row[6:]))) for row in rows]


def _encode_page(page: PairTask | None) -> tuple[object, ...]:
    """Return the values of `_PAGE_COLUMNS` for `page`."""
    if page is None:
        return (*[None] * 7, "pair", None)
    shown = json.dumps(page.shown) if page.shown else None
    tiles = json.dumps(page.tiles) if page.tiles else None
    return page.id, page.query, page.sample, page.kind, *page.items, shown, page.format, tiles


def _decode_page(columns: Sequence[Any]) -> PairTask:
    """Return the page for the values of `_PAGE_COLUMNS`."""
    pair_id, query, sample, kind, query_item, sample_item, shown, format, tiles = columns
    urls = json.loads(shown or "{}")
    return PairTask(
        pair_id, query, sample, kind, query_item, sample_item, urls, format, _decode_tiles(tiles)
    )


def _decode_tiles(text: str | None) -> tuple[Tile, ...]:
    return tuple(Tile(*values) for values in json.loads(text or "[]"))


def _expand_page_answers(
    page: RawAnswer, tiles: Sequence[Tile], letters: str | None
) -> list[RawAnswer]:
    """Return one answer for each letter of a lineup or a sheet, or `page` itself for a pair."""
    if letters is None:
        return [page]
    seconds = page.seconds and page.seconds / len(letters)
    questions = (tile for tile in tiles if tile.expected is None)
    return [
        page._replace(
            query=question.query,
            sample=question.sample,
            kind=question.kind,
            verdict=_VERDICT_BY_LETTER[letter],
            seconds=seconds,
            query_item=question.query_item,
            sample_item=question.sample_item,
        )
        for question, letter in zip(questions, letters, strict=False)
    ]
