"""The database's format. Append a migration to change it; never edit one that was released."""

import base64
import json
import sqlite3
import struct

from ml_backend.sqlite import Migration
from ml_backend.store.format1.upgrade import upgrade_log

_FIRST = """
CREATE TABLE meta (key TEXT PRIMARY KEY, value TEXT NOT NULL);

CREATE TABLE log (
    key TEXT PRIMARY KEY,
    revision INTEGER NOT NULL UNIQUE,  -- raised by every change, so readers can catch up
    withdrawn INTEGER NOT NULL DEFAULT 0,
    origin TEXT NOT NULL,              -- annotation, choice, file or edit
    owner INTEGER NOT NULL,            -- which annotation, source task or edit
    kind TEXT NOT NULL,                -- answer, label, name or junk
    image INTEGER NOT NULL,
    sample INTEGER,
    same INTEGER,
    weight REAL NOT NULL,
    name TEXT
);
CREATE INDEX log_owner ON log (origin, owner);
CREATE INDEX log_name ON log (name) WHERE kind = 'name';

-- The pair project's tasks. Those that bfal did not make have no query.
CREATE TABLE tasks (
    id INTEGER PRIMARY KEY,
    pair_id TEXT,
    query INTEGER,
    sample INTEGER,
    kind TEXT,
    open INTEGER NOT NULL,
    seen_at REAL NOT NULL
);
CREATE INDEX tasks_open ON tasks (id) WHERE open;

CREATE TABLE annotations (
    id INTEGER PRIMARY KEY,
    task INTEGER,                      -- NULL once deleted: a late event must not bring it back
    verdict TEXT,
    class_name TEXT,
    annotator INTEGER,
    created_at REAL,
    updated_at REAL,
    seconds REAL,
    revision INTEGER NOT NULL
);
CREATE INDEX annotations_task ON annotations (task, verdict);

CREATE VIEW answers AS
    SELECT * FROM annotations WHERE task IS NOT NULL AND verdict IN ('yes', 'no', 'unsure');

CREATE TABLE annotated_images (id INTEGER PRIMARY KEY);

CREATE TABLE edits (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    action TEXT NOT NULL,
    summary TEXT NOT NULL,
    at REAL NOT NULL,
    undone INTEGER NOT NULL DEFAULT 0
);

CREATE TABLE founders (class_id INTEGER PRIMARY KEY, image INTEGER NOT NULL);

CREATE TABLE history (answers INTEGER PRIMARY KEY, classes INTEGER NOT NULL, at REAL NOT NULL);

CREATE TABLE audits (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    at REAL NOT NULL,
    answers INTEGER NOT NULL,
    images INTEGER NOT NULL
);

CREATE TABLE draws (
    audit INTEGER NOT NULL,
    image INTEGER NOT NULL,
    class_id INTEGER NOT NULL,
    confirmed INTEGER NOT NULL,
    sample INTEGER,
    examples TEXT NOT NULL,
    task INTEGER
);
CREATE INDEX draws_audit ON draws (audit);
CREATE INDEX draws_task ON draws (task);
"""

# Images become items. Those of format 1 are named `task:ID` until the pool knows their digests.
_SECOND = """
DROP INDEX log_owner;
ALTER TABLE log RENAME TO log_1;
CREATE TABLE log (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    key TEXT NOT NULL UNIQUE,          -- the learner's
    origin TEXT NOT NULL,              -- annotation, choice, file, edit or model
    owner INTEGER,                     -- which annotation, source task or edit
    entry TEXT NOT NULL,
    position INTEGER,                  -- in the learner's log; NULL while it is not there
    withdrawn INTEGER NOT NULL DEFAULT 0,
    tasks TEXT
);
CREATE INDEX log_owner ON log (origin, owner);
CREATE INDEX log_order ON log (position) WHERE position IS NOT NULL;
CREATE INDEX log_unread ON log (id) WHERE position IS NULL AND NOT withdrawn;
CREATE INDEX log_outdated ON log (id) WHERE position IS NOT NULL AND withdrawn;

ALTER TABLE tasks ADD query_item TEXT;
ALTER TABLE tasks ADD sample_item TEXT;
ALTER TABLE tasks ADD shown TEXT;      -- {item: URL} of all its images
ALTER TABLE tasks ADD reopened INTEGER NOT NULL DEFAULT 0;
ALTER TABLE tasks ADD withdrawn TEXT;  -- why
ALTER TABLE tasks ADD closed_at REAL;  -- when Label Studio was told of that
ALTER TABLE tasks ADD format TEXT NOT NULL DEFAULT 'pair';
ALTER TABLE tasks ADD tiles TEXT;      -- the questions of a lineup or a sheet
ALTER TABLE annotations ADD said TEXT; -- y, n or u for each of those that was read
DROP VIEW answers;
UPDATE tasks SET query_item = 'task:' || query, sample_item = 'task:' || sample;
CREATE INDEX tasks_withdrawn ON tasks (closed_at) WHERE withdrawn IS NOT NULL;

ALTER TABLE edits ADD revision INTEGER NOT NULL DEFAULT 0;  -- when it was made, or undone
UPDATE edits SET revision = id;
CREATE INDEX edits_revision ON edits (revision);

ALTER TABLE audits ADD repeats INTEGER NOT NULL DEFAULT 0;  -- whether a no is asked again
ALTER TABLE draws RENAME TO draws_1;
CREATE TABLE draws (
    audit INTEGER NOT NULL,
    image TEXT NOT NULL,
    class_id INTEGER NOT NULL,
    confirmed INTEGER NOT NULL,
    sample TEXT,
    examples TEXT NOT NULL,
    task INTEGER
);
INSERT INTO draws
    SELECT audit, 'task:' || image, class_id, confirmed, 'task:' || sample,
           (SELECT json_group_array('task:' || value) FROM json_each(examples)), task
    FROM draws_1 ORDER BY rowid;
DROP TABLE draws_1;
CREATE INDEX draws_audit ON draws (audit);
CREATE INDEX draws_task ON draws (task);

INSERT INTO meta SELECT 'names images by task', 'true'
    WHERE EXISTS (SELECT 1 FROM log_1) OR EXISTS (SELECT 1 FROM founders)
"""

_THIRD = """
CREATE TABLE fingerprints (digest TEXT PRIMARY KEY, fingerprint TEXT NOT NULL) WITHOUT ROWID;
ALTER TABLE annotated_images ADD created_at TEXT;

ALTER TABLE edits ADD relabelled INTEGER NOT NULL DEFAULT 0;  -- other labels that it changed
ALTER TABLE edits ADD previous_labels TEXT;                   -- {item: class id} of those
-- Label Studio reuses ids, so `id` becomes bfal's own key. `is_linked` says whether the row still
-- exists in Label Studio under `studio_id`. A deleted annotation keeps its content, for undo.
ALTER TABLE tasks ADD studio_id INTEGER;
ALTER TABLE tasks ADD is_linked INTEGER NOT NULL DEFAULT 1;
UPDATE tasks SET studio_id = id;
CREATE UNIQUE INDEX tasks_linked ON tasks (studio_id) WHERE is_linked;
CREATE INDEX tasks_unlinked ON tasks (pair_id) WHERE NOT is_linked;

ALTER TABLE annotations ADD studio_id INTEGER;
ALTER TABLE annotations ADD is_linked INTEGER NOT NULL DEFAULT 1;
ALTER TABLE annotations ADD withdrawn_at REAL;
ALTER TABLE annotations ADD edit INTEGER;  -- the edit that lists its deletion in History
UPDATE annotations SET studio_id = id, withdrawn_at = CASE WHEN task IS NULL THEN 0 END;
CREATE INDEX annotations_studio_id ON annotations (studio_id);
CREATE INDEX annotations_withdrawn ON annotations (withdrawn_at) WHERE withdrawn_at IS NOT NULL;
CREATE INDEX annotations_edit ON annotations (edit) WHERE edit IS NOT NULL;
CREATE VIEW active_annotations AS SELECT * FROM annotations WHERE withdrawn_at IS NULL;

ALTER TABLE draws ADD rank INTEGER NOT NULL DEFAULT 0;  -- 0, or which larger class is asked about
ALTER TABLE draws ADD larger_class_count INTEGER;       -- NULL where an audit measured purity only
"""


def _merge_splits(connection: sqlite3.Connection) -> None:
    """Replace format 2's unrelated splits, one for each set of fractions, by one rank per item.

    An item gets the lowest rank that any of them implies, so a test image of any stays one.
    """
    ranks: dict[int, float] = {}
    all_fractions = []
    stored_splits = connection.execute("SELECT key, value FROM meta WHERE key GLOB 'split (*'")
    for key, value in stored_splits.fetchall():
        train, validation, test = map(float, key.removeprefix("split (")[:-1].split(","))
        all_fractions.append((train, validation, test))
        rank_ranges = ((test + validation, train), (test, validation), (0.0, test))
        for item, split in struct.iter_unpack("<Qb", base64.b64decode(json.loads(value))):
            start, width = rank_ranges[split]
            ranks[item] = min(ranks.get(item, 1.0), start + width * (item % 997 + 1) / 1000)
        connection.execute("DELETE FROM meta WHERE key = ?", (key,))
    if all_fractions:
        fractions = max(all_fractions, key=lambda fractions: fractions[::-1])
        records = b"".join(struct.pack("<Qd", item, rank) for item, rank in ranks.items())
        merged = {"fractions": fractions, "ranks": base64.b64encode(records).decode()}
        connection.execute("INSERT INTO meta VALUES ('splits', ?)", (json.dumps(merged),))


MIGRATIONS: tuple[Migration, ...] = (_FIRST, (_SECOND, upgrade_log), (_THIRD, _merge_splits))
FORMAT = len(MIGRATIONS)
