"""The features of a pool's items under one model: a file of fixed-width rows."""

import json
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from ml_backend.embedding import EmbeddingModel
from ml_backend.embedding.encoder import Features
from ml_backend.pool.image_table import CacheDatabase, make_corruption_error


class FeatureSet:
    """One vector for each item, in the item's row. Rows can be written in any order.

    A row counts as written only once its entry in the table `pending` is gone, so a crash never
    leaves a partial row in use. An *imputed* vector is an estimate for an item whose file cannot be
    read. Its entry stays, so that it is embedded when the file is back.
    """

    def __init__(
        self, database: CacheDatabase, name: str, model: EmbeddingModel | None = None
    ) -> None:
        """Open the set called `name`, or create it for `model` with all items pending."""
        self.name = name
        self._database = database
        self._has_replaced_rows = False
        self.id: int = self._find_id() or self._create_record(model)
        self._dtype = np.dtype(self._get_field("dtype")).newbyteorder("<")
        self.path = database.path.with_name(self._get_field("file_name"))
        required_bytes = self.row_count * self.width * self._dtype.itemsize
        if required_bytes > (self.path.stat().st_size if self.path.exists() else 0):
            raise make_corruption_error(self.path, "it is truncated")

    @property
    def identity(self) -> str:
        """A string that changes whenever rows that could be read have changed."""
        generation = self._get_field("generation")
        return f"{self.name}-{generation}" if generation else self.name

    @property
    def width(self) -> int:
        return int(self._get_field("width"))

    @property
    def is_complete(self) -> bool:
        """Whether the set has had all rows at some time. Later items may still be pending."""
        return bool(self._get_field("is_complete"))

    @property
    def missing_image_count(self) -> int:
        """The number of live images whose item has no vector."""
        return int(self._get_field("missing_images"))

    @property
    def last_use(self) -> int:
        return int(self._get_field("last_use"))

    @property
    def row_count(self) -> int:
        """The number of rows before the first one that has no vector."""
        query = """SELECT coalesce(
            (SELECT min(row) FROM pending WHERE feature_set = ? AND is_imputed = 0),
            (SELECT max(row) + 1 FROM items), 0)"""
        return int(self._database.fetch_value(query, self.id))

    def has_row(self, row: int) -> bool:
        """Return whether `row` has a vector that is not imputed."""
        query = "SELECT 1 FROM pending WHERE row = ? AND feature_set = ?"
        return not self._database.fetch_value(query, row, self.id)

    def read_rows(self, start: int = 0) -> Features:
        """Return the rows from `start` to `row_count` as a read-only memory map, of shape (n, d).

        Its type is float32 or float16, so convert the rows that you compute with.
        """
        shape = (max(self.row_count - start, 0), self.width)
        if not shape[0]:
            return np.empty(shape, np.float32)
        offset = start * shape[1] * self._dtype.itemsize
        return np.memmap(self.path, self._dtype, "r", offset, shape)

    def read_row(self, row: int) -> Features:
        width = self.width
        offset = row * width * self._dtype.itemsize
        return np.fromfile(self.path, self._dtype, width, offset=offset).astype(np.float32)

    def write_rows(self, vectors: Mapping[int, Features], is_imputed: bool = False) -> None:
        """Store `vectors`, by row. A row that another process has embedded meanwhile is skipped."""
        if not vectors:
            return
        query = """SELECT row, is_imputed, live_count FROM pending JOIN items USING (row)
            WHERE row IN (SELECT value FROM json_each(?)) AND +feature_set = ?"""
        change = "UPDATE pending SET is_imputed = 1" if is_imputed else "DELETE FROM pending"
        width = len(next(iter(vectors.values())))
        filled_image_count = 0
        self.path.touch()
        with self._database.transaction(), self.path.open("r+b") as file:
            pending = self._database.execute(query, json.dumps(list(vectors)), self.id)
            for row, was_imputed, live_count in pending:
                file.seek(row * width * self._dtype.itemsize)
                file.write(vectors[row].astype(self._dtype).tobytes())
                if was_imputed:
                    self._has_replaced_rows = True
                else:
                    filled_image_count += live_count
            file.flush()
            os.fsync(file.fileno())
            keys = ((row, self.id) for row, _, _ in pending)
            self._database.execute_many(f"{change} WHERE row = ? AND feature_set = ?", keys)
            self._update_fields(
                f"width = {width}, missing_images = missing_images - {filled_image_count}"
            )

    def publish_rows(self) -> None:
        """Mark the set as complete, and change `identity` if imputed rows have been replaced."""
        if self._has_replaced_rows:
            self._update_fields("generation = generation + 1")
            self._has_replaced_rows = False
        if not self.is_complete:
            self._update_fields("is_complete = 1")

    def record_use(self) -> None:
        """Make this the set that a pool with a new model uses until its own is complete."""
        latest_use = self._database.fetch_value("SELECT max(last_use) FROM feature_sets")
        if not latest_use or self.last_use < latest_use:
            self._update_fields(f"last_use = {latest_use + 1}")

    def _find_id(self) -> int | None:
        query = "SELECT id FROM feature_sets WHERE name = ?"
        set_id: int | None = self._database.fetch_value(query, self.name)
        return set_id

    def _create_record(self, model: EmbeddingModel | None) -> int:
        # Blocks have unit length, so half precision is enough, and halves their disk space.
        has_blocks = model and len(model.feature_blocks or ()) > 1
        with self._database.transaction():
            if set_id := self._find_id():
                return set_id
            set_id = self._database.fetch_value(
                """INSERT INTO feature_sets
                    (name, file_name, model_name, dtype, is_complete, missing_images)
                SELECT ?1, ?1 || '.features', ?2, ?3, 0, coalesce(sum(live_count), 0) FROM items
                RETURNING id""",
                self.name,
                model and model.name,
                "float16" if has_blocks else "float32",
            )
            statement = "INSERT INTO pending (row, feature_set) SELECT row, ? FROM items"
            self._database.execute(statement, set_id)
        return int(set_id)

    def _get_field(self, column: str) -> Any:
        query = f"SELECT {column} FROM feature_sets WHERE id = ?"
        return self._database.fetch_value(query, self.id)

    def _update_fields(self, assignments: str) -> None:
        self._database.execute(f"UPDATE feature_sets SET {assignments} WHERE id = ?", self.id)
