"""The format of `pool.sqlite`. Append a migration to change it; never edit a released one."""

import sqlite3
from pathlib import Path

from ml_backend.sqlite import Migration

_FORMAT_1 = """
    CREATE TABLE meta (key TEXT PRIMARY KEY, value NOT NULL);

    CREATE TABLE images (
        task_id INTEGER PRIMARY KEY,
        state TEXT NOT NULL DEFAULT 'waiting',  -- or embedded, unreadable, deleted
        row INTEGER UNIQUE,                     -- in the features file; kept for good
        due REAL DEFAULT 0,                     -- when to embed it; NULL for never
        place INTEGER NOT NULL,                 -- in the shuffle
        failures INTEGER NOT NULL DEFAULT 0,
        reason TEXT,
        stamp TEXT NOT NULL DEFAULT '',         -- of the file on disk when it was embedded
        browser_url TEXT,                       -- set where a browser can show the original
        created_at TEXT NOT NULL,               -- of the task
        url TEXT NOT NULL
    );
    CREATE TABLE reused (task_id INTEGER PRIMARY KEY, created_at TEXT NOT NULL);
    CREATE INDEX images_due ON images (due, place) WHERE due IS NOT NULL;
    CREATE INDEX images_unreadable ON images (task_id) WHERE state = 'unreadable';
    CREATE INDEX images_removed ON images (row) WHERE state != 'embedded' AND row IS NOT NULL;

    -- Status asks for the counts all the time, and COUNT(*) reads every row.
    CREATE TABLE tally (state TEXT PRIMARY KEY, images INTEGER NOT NULL DEFAULT 0);
    INSERT INTO tally (state) VALUES ('waiting'), ('embedded'), ('unreadable');
    CREATE TRIGGER tally_insert AFTER INSERT ON images BEGIN
        UPDATE tally SET images = images + 1 WHERE state = new.state;
    END;
    CREATE TRIGGER tally_update AFTER UPDATE OF state ON images BEGIN
        UPDATE tally SET images = images - 1 WHERE state = old.state;
        UPDATE tally SET images = images + 1 WHERE state = new.state;
    END;
"""

_FORMAT_2 = """
    -- An item is a file's content, and owns one row of each features file for good.
    CREATE TABLE items (
        row INTEGER PRIMARY KEY,
        digest TEXT,                            -- of the file; NULL if it was never read
        name TEXT,                              -- the item, if that is not just the digest
        browser_ready INTEGER,                  -- NULL until it has been decoded
        width INTEGER,                          -- of the upright file, likewise
        height INTEGER,
        showing INTEGER NOT NULL DEFAULT 0,     -- how many live, readable tasks show it
        task_id INTEGER NOT NULL,               -- the last that did
        url TEXT NOT NULL
    );
    CREATE INDEX items_digest ON items (digest) WHERE digest IS NOT NULL;
    CREATE UNIQUE INDEX items_name ON items (name) WHERE name IS NOT NULL;
    CREATE INDEX items_removed ON items (row) WHERE showing = 0;
    CREATE INDEX items_copied ON items (row) WHERE showing > 1;
    INSERT INTO items (row, browser_ready, task_id, url)
        SELECT row, nullif(browser_url IS NOT NULL, 0), task_id, url
        FROM images WHERE row IS NOT NULL;

    -- The rows that a URL, or a file's size and time, has had. A known file is not embedded again.
    CREATE TABLE sightings (clue INTEGER, row INTEGER, PRIMARY KEY (clue, row)) WITHOUT ROWID;

    -- In a pool of regions, `images` has a line for each region, and this says what it is.
    CREATE TABLE regions (
        image INTEGER PRIMARY KEY,
        region_id TEXT NOT NULL,
        result TEXT NOT NULL,   -- its geometry, as JSON
        said TEXT NOT NULL,     -- its labels by people, and by models
        guessed TEXT NOT NULL
    );
    CREATE TABLE predicted (task_id INTEGER PRIMARY KEY, predictions INTEGER NOT NULL);

    -- What format 1 embedded for each task. `settled` once the picture has been found.
    CREATE TABLE former (
        task_id INTEGER PRIMARY KEY,
        row INTEGER NOT NULL,
        settled INTEGER NOT NULL DEFAULT 0,
        deleted INTEGER NOT NULL,
        stamp TEXT NOT NULL,
        created_at TEXT NOT NULL,
        url TEXT  -- NULL if the features were already out of date
    );
    INSERT INTO former (task_id, row, deleted, stamp, created_at, url)
        SELECT task_id, row, state = 'deleted', stamp, created_at, iif(due IS NULL, url, NULL)
        FROM images WHERE row IS NOT NULL;
    CREATE INDEX former_url ON former (url);
    CREATE INDEX former_stamp ON former (stamp);
    INSERT INTO meta SELECT 'upgrading', 1 FROM former LIMIT 1;

    ALTER TABLE images RENAME TO old_images;
    CREATE TABLE images (
        task_id INTEGER PRIMARY KEY,
        state TEXT NOT NULL DEFAULT 'waiting',  -- or embedded, unreadable, deleted
        row INTEGER,                            -- of the item that it showed last
        due REAL DEFAULT 0,                     -- when to read it; NULL for never
        place INTEGER NOT NULL,                 -- in the shuffle
        failures INTEGER NOT NULL DEFAULT 0,
        reason TEXT,
        stamp TEXT NOT NULL DEFAULT '',         -- of the file when it was read; '' if it was not
        browser_url TEXT,                       -- set where a browser can reach the original
        created_at TEXT NOT NULL,               -- of the task
        url TEXT NOT NULL
    );
    INSERT INTO images (task_id, place, created_at, url)
        SELECT task_id, place, created_at, url FROM old_images WHERE state != 'deleted';
    DROP TABLE old_images;
    DROP TABLE reused;
    CREATE INDEX images_due ON images (due, place) WHERE due IS NOT NULL;
    CREATE INDEX images_unreadable ON images (task_id) WHERE state = 'unreadable';
    CREATE INDEX images_showing ON images (row) WHERE state = 'embedded';

    UPDATE tally SET images = iif(state = 'waiting', (SELECT count(*) FROM images), 0);
    INSERT INTO meta VALUES ('revision', 0);
    CREATE TRIGGER tally_insert AFTER INSERT ON images BEGIN
        UPDATE tally SET images = images + 1 WHERE state = new.state;
    END;
    CREATE TRIGGER tally_update AFTER UPDATE OF state, row ON images
    WHEN old.state != new.state OR old.row IS NOT new.row BEGIN
        UPDATE tally SET images = images - 1 WHERE state = old.state;
        UPDATE tally SET images = images + 1 WHERE state = new.state;
        UPDATE items SET showing = showing - 1, task_id = old.task_id, url = old.url
            WHERE row = old.row AND old.state = 'embedded';
        UPDATE items SET showing = showing + 1 WHERE row = new.row AND new.state = 'embedded';
        UPDATE meta SET value = value + 1 WHERE key = 'revision';
    END;
"""

_FORMAT_3 = """
    DROP TRIGGER tally_update;
    ALTER TABLE images RENAME task_id TO image_id;
    ALTER TABLE images RENAME place TO shuffle_key;
    ALTER TABLE images RENAME stamp TO etag;
    ALTER TABLE items RENAME task_id TO image_id;
    ALTER TABLE items RENAME showing TO live_count;
    ALTER TABLE regions RENAME said TO human_labels;
    ALTER TABLE regions RENAME guessed TO predicted_labels;
    ALTER TABLE sightings RENAME TO digest_cache;
    ALTER TABLE digest_cache RENAME clue TO key;

    -- An image is a whole photo or one region of it. Format 2 had the shape in the URL.
    ALTER TABLE images ADD task_id INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE images ADD shape TEXT NOT NULL DEFAULT '';  -- '' for a whole photo
    ALTER TABLE images ADD digest TEXT;                     -- of the file when it was read
    ALTER TABLE items ADD shape TEXT NOT NULL DEFAULT '';   -- of the image `image_id`
    UPDATE images SET task_id = image_id,
        digest = (SELECT digest FROM items WHERE items.row = images.row);
    UPDATE images SET task_id = image_id / 10000,
        shape = substr(url, instr(url, '#bfal-region=') + 13),
        url = substr(url, 1, instr(url, '#bfal-region=') - 1)
        WHERE image_id IN (SELECT image FROM regions);
    UPDATE items SET shape = substr(url, instr(url, '#bfal-region=') + 13),
        url = substr(url, 1, instr(url, '#bfal-region=') - 1)
        WHERE image_id IN (SELECT image FROM regions);
    CREATE INDEX images_regions ON images (task_id) WHERE shape != '';

    -- The task's other data fields, as JSON. Without the cursor, all tasks are listed again.
    ALTER TABLE images ADD task_fields TEXT NOT NULL DEFAULT '';
    DELETE FROM meta WHERE key = 'updated_at';
    INSERT INTO meta VALUES ('listing_revision', 0);

    -- Files with one fingerprint have the same picture. The first of them names its item.
    CREATE TABLE fingerprints (
        id INTEGER PRIMARY KEY,
        digest TEXT NOT NULL UNIQUE,
        fingerprint TEXT NOT NULL
    );
    CREATE INDEX fingerprints_fingerprint ON fingerprints (fingerprint);
    UPDATE images SET due = 2 WHERE state = 'embedded' AND digest IS NOT NULL;
    INSERT INTO meta VALUES ('cache_id', hex(randomblob(8)));

    -- The names by which logs of format 1 refer to items.
    CREATE TABLE aliases (name TEXT PRIMARY KEY, row INTEGER NOT NULL) WITHOUT ROWID;
    INSERT INTO aliases SELECT 'task:' || task_id, row FROM former;
    DROP TABLE former;

    -- One file of features for each model, or sequence of joined models.
    CREATE TABLE feature_sets (
        id INTEGER PRIMARY KEY,
        name TEXT NOT NULL UNIQUE,              -- the models' identities, joined by '+'
        file_name TEXT NOT NULL,
        model_name TEXT,                        -- of the first model, for `find_model`
        dtype TEXT NOT NULL DEFAULT 'float32',
        width INTEGER NOT NULL DEFAULT 0,
        is_complete INTEGER NOT NULL,           -- whether it has ever had all rows
        generation INTEGER NOT NULL DEFAULT 0,  -- incremented when existing rows have changed
        last_use INTEGER NOT NULL DEFAULT 0,    -- highest for the set that was used last
        missing_images INTEGER NOT NULL DEFAULT 0  -- live images that have no vector in it
    );
    -- The rows that a feature set has no vector for, or only an imputed one.
    CREATE TABLE pending (
        row INTEGER,
        feature_set INTEGER,
        is_imputed INTEGER NOT NULL DEFAULT 0,
        due REAL NOT NULL DEFAULT 0,
        failures INTEGER NOT NULL DEFAULT 0,
        reason TEXT,
        PRIMARY KEY (row, feature_set)
    ) WITHOUT ROWID;
    CREATE INDEX pending_order ON pending (feature_set, is_imputed, row);

    CREATE TRIGGER pending_insert AFTER INSERT ON items BEGIN
        INSERT INTO pending (row, feature_set) SELECT new.row, id FROM feature_sets;
    END;
    CREATE TRIGGER missing_update AFTER UPDATE OF live_count ON items BEGIN
        UPDATE feature_sets SET missing_images = missing_images + new.live_count - old.live_count
            WHERE id IN (SELECT feature_set FROM pending WHERE row = new.row AND NOT is_imputed);
    END;
    CREATE TRIGGER tally_update AFTER UPDATE OF state, row ON images
    WHEN old.state != new.state OR old.row IS NOT new.row BEGIN
        UPDATE tally SET images = images - 1 WHERE state = old.state;
        UPDATE tally SET images = images + 1 WHERE state = new.state;
        UPDATE items SET live_count = live_count - 1,
            image_id = old.image_id, url = old.url, shape = old.shape
            WHERE row = old.row AND old.state = 'embedded';
        UPDATE items SET live_count = live_count + 1
            WHERE row = new.row AND new.state = 'embedded';
        UPDATE meta SET value = value + 1 WHERE key = 'revision';
    END
"""


def _register_feature_files(connection: sqlite3.Connection) -> None:
    """Describe the feature files of format 2 in `feature_sets`. The files stay as they are."""
    directory = Path(connection.execute("PRAGMA database_list").fetchone()[2]).parent
    metadata = dict(connection.execute("SELECT key, value FROM meta"))
    (row_count,) = connection.execute("SELECT count(*) FROM items").fetchone()
    if not row_count:
        return
    insert = """INSERT INTO feature_sets (name, file_name, width, is_complete, last_use)
        VALUES (?, ?, ?, ?, ?)"""
    first_name = directory.name.removesuffix("-regions")
    connection.execute(insert, (first_name, "features.f32", metadata["width"], True, 1))
    for path in directory.glob("with-*.states"):
        # One byte for each row: 0 if it is missing, 1 if it is embedded, 2 if it is imputed.
        states = path.read_bytes()[:row_count].ljust(row_count, b"\0")
        name = f"{first_name}+{path.stem.removeprefix('with-')}"
        width = metadata.get(f"{path.stem} width", 0)
        is_complete = f"{path.stem} generation" in metadata
        values = (name, f"{path.stem}.f32", width, is_complete, 2 if is_complete else 0)
        set_id = connection.execute(insert, values).lastrowid
        connection.executemany(
            "INSERT INTO pending (row, feature_set, is_imputed) VALUES (?, ?, ?)",
            ((row, set_id, state == 2) for row, state in enumerate(states) if state != 1),
        )
    connection.execute(
        """UPDATE feature_sets SET missing_images = (
            SELECT coalesce(sum(live_count), 0) FROM pending JOIN items USING (row)
            WHERE feature_set = feature_sets.id AND NOT is_imputed)"""
    )


MIGRATIONS: tuple[Migration, ...] = (_FORMAT_1, _FORMAT_2, (_FORMAT_3, _register_feature_files))
