"""Audits: randomly drawn images, each with the class that it had at the time of the draw."""

import json
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ml_backend.sqlite import Database

# One false match lowers the estimate by several images, so a match needs more answers than usual.
MATCH_YES_COUNT = 3

_IN_LATEST_AUDIT = "audit = (SELECT max(id) FROM audits)"
_SAME_CHECK = "(audit, image, rank) IN (SELECT audit, image, rank FROM draws WHERE task = ?)"


class Audit(NamedTuple):
    """One audit. `answers` and `images` are the counts at the time of the draw."""

    id: int
    at: float
    answers: int
    images: int
    repeats: bool  # whether a no is asked again; False in audits of format 1


class Draw(NamedTuple):
    """One question about a drawn image, which may have several. Images are items.

    There is no `sample` where the image is alone in its class. `task` is the pair task, once it is
    in the queue. `verdict` and `annotator` are those of its first annotation.

    With `rank` 0, `class_id` is the image's own class. With rank r, it is the r-th most similar of
    the `larger_class_count` classes that are larger. That count is None in audits of formats 1 and
    2, which asked only about the image's own class.
    """

    image: str
    class_id: int
    confirmed: bool
    sample: str | None = None
    examples: tuple[str, ...] = ()
    task: int | None = None
    verdict: str | None = None
    annotator: int | None = None
    rank: int = 0
    larger_class_count: int | None = None


def build_repeat_draw(asked: Sequence[Draw]) -> Draw | None:
    """Return the next question about one image and one class, or None if `asked` decides it.

    The unexpected answer is often an annotator's error, so it is asked again, beside another
    sample. An image is outside its own class on two of three answers. It matches a larger class
    on MATCH_YES_COUNT yes answers, unless the first answer or any two are no.
    """
    verdicts = [draw.verdict for draw in asked]
    if not asked or not set(verdicts) <= {"yes", "no"}:
        return None
    last = asked[-1]
    if last.rank == 0:
        is_undecided = verdicts in (["no"], ["no", "yes"])
    else:
        is_refused = verdicts[0] == "no" or verdicts.count("no") >= 2
        is_undecided = not is_refused and verdicts.count("yes") < MATCH_YES_COUNT
    if not is_undecided:
        return None
    sample, *examples = (*last.examples, last.sample or last.image)
    return last._replace(
        sample=sample, examples=tuple(examples), task=None, verdict=None, annotator=None
    )


class AuditTable:
    """Stores audits and their draws. A new audit ends the earlier ones."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, answers: int, images: int, draws: Sequence[Draw]) -> Audit:
        """Store a new audit with its draws, given the current answer and image counts."""
        with self._database.transaction():
            insert = "INSERT INTO audits VALUES (NULL, ?, ?, ?, 1)"
            self._database.execute(insert, time.time(), answers, images)
            audit = self.list_audits()[-1]
            for draw in draws:
                self._insert_draw(draw)
        return audit

    def add_repeat_if_needed(self, task: int) -> None:
        """Add a repeat if the answer to `task` leaves a draw of the latest audit undecided."""
        asked = self._select_draws(f"{_IN_LATEST_AUDIT} AND {_SAME_CHECK}", task)
        repeat = build_repeat_draw(asked)
        if repeat and self.list_audits()[-1].repeats:
            self._insert_draw(repeat)

    def list_audits(self) -> list[Audit]:
        """Return all audits, oldest first."""
        return [Audit(*row) for row in self._database.execute("SELECT * FROM audits ORDER BY id")]

    def get_draws(self, audit: int) -> list[Draw]:
        """Return an audit's draws and repeats, in the order in which they were added."""
        return self._select_draws("audit = ?", audit)

    def get_unasked_draws(self) -> list[Draw]:
        """Return the latest audit's questions that have no task yet."""
        return self._select_draws(
            f"{_IN_LATEST_AUDIT} AND draws.task IS NULL AND sample IS NOT NULL"
        )

    def link_task(self, task: int, query: str, sample: str) -> None:
        """Record that `task` asks the question of the draw with this `query` and `sample`."""
        update = f"""
            UPDATE draws SET task = ?1
            WHERE {_IN_LATEST_AUDIT} AND task IS NULL AND image = ?2
              AND sample = ?3 AND NOT EXISTS (SELECT 1 FROM draws WHERE task = ?1)"""
        self._database.execute(update, task, query, sample)

    def unlink_task(self, task: int) -> None:
        """Mark the question of `task` as unasked, and drop a repeat that has not been sent."""
        self._database.execute(f"DELETE FROM draws WHERE task IS NULL AND {_SAME_CHECK}", task)
        self._database.execute("UPDATE draws SET task = NULL WHERE task = ?", task)

    def rename_items(self, rename: Callable[[str], str]) -> None:
        """Replace each item name in the draws by `rename(name)`."""
        update = "UPDATE draws SET image = ?, sample = ?, examples = ? WHERE rowid = ?"
        select = "SELECT rowid, image, sample, examples FROM draws"
        for rowid, image, sample, examples_json in self._database.execute(select):
            examples = json.dumps([rename(item) for item in json.loads(examples_json)])
            self._database.execute(
                update, rename(image), sample and rename(sample), examples, rowid
            )

    def _insert_draw(self, draw: Draw) -> None:
        insert = "INSERT INTO draws SELECT max(id), ?, ?, ?, ?, ?, NULL, ?, ? FROM audits"
        examples = json.dumps(draw.examples)
        self._database.execute(insert, *draw[:4], examples, draw.rank, draw.larger_class_count)

    def _select_draws(self, condition: str, *values: int) -> list[Draw]:
        select = f"""
            SELECT image, class_id, confirmed, sample, examples, draws.task, verdict, annotator,
                   rank, larger_class_count
            FROM draws LEFT JOIN annotations
              ON annotations.id = (SELECT min(id) FROM active_annotations WHERE task = draws.task)
            WHERE {condition} ORDER BY draws.rowid"""
        rows = self._database.execute(select, *values)
        return [
            Draw(image, class_id, bool(confirmed), sample, tuple(json.loads(examples)), *rest)
            for image, class_id, confirmed, sample, examples, *rest in rows
        ]
