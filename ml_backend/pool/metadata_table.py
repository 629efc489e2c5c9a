"""The metadata of all images as one table, and the filter on it."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.dtypes import StringDType
from numpy.typing import NDArray

from bfal_core.arrays import IndexArray
from ml_backend.errors import BfalError
from ml_backend.json_objects import replace_surrogates
from ml_backend.pool.image_table import ImageDetails
from ml_backend.pool.metadata_file import MetadataFile, StringArray, get_column_name
from ml_backend.pool.name_index import get_display_path

TRACK_COLUMN = "track_id"
DERIVED_COLUMNS = ("subdirectory", "date_added", TRACK_COLUMN)
MAX_TASK_FIELDS = 100
MAX_LISTED_NAMES = 10


class UnknownMetadataError(BfalError):
    """A filter or a split names a column or a value that no image has."""


@dataclass(frozen=True, eq=False)
class MetadataTable:
    """The metadata of a pool's n images, or of its n regions. Immutable.

    Attributes:
        image_ids: (n,), ascending.
        rows: (n,) the pool row of each image, or -1 if it has no features.
        columns: c names.
        cells: (n, c) values, with "" for a missing one.
    """

    image_ids: IndexArray
    rows: IndexArray
    columns: list[str]
    cells: StringArray

    def get_index(self, image_id: int) -> int | None:
        """Return the index of an image, or None if it was added after the table was built."""
        index = int(self.image_ids.searchsorted(image_id))
        is_listed = index < len(self.image_ids) and self.image_ids.item(index) == image_id
        return index if is_listed else None

    def get_values(self, index: int | None) -> dict[str, str | None]:
        """Return the value of each column for the image at `index`, with None for a missing one."""
        if index is None:
            return dict.fromkeys(self.columns)
        values = self.cells[index].tolist()
        return {column: value or None for column, value in zip(self.columns, values, strict=True)}

    def get_column(self, column: str) -> StringArray:
        """Return the (n,) values of `column`, or raise UnknownMetadataError."""
        check_column(column, self.columns)
        return self.cells[:, self.columns.index(column)]

    def get_row_values(self, column: str, row_count: int) -> list[str]:
        """Return the value of `column` for each of the first `row_count` pool rows, or ""."""
        cells = self.get_column(column)
        indices = np.flatnonzero((self.rows >= 0) & (self.rows < row_count) & (cells != ""))
        # Of identical files, the first with a value counts.
        rows, first_indices = np.unique(self.rows.take(indices), return_index=True)
        values = np.zeros(row_count, StringDType())
        values[rows] = cells.take(indices.take(first_indices))
        return list(values.tolist())

    def match_values(self, column: str, values: Iterable[str]) -> NDArray[np.bool_]:
        """Return the (n,) mask of the images that have one of `values` in `column`.

        Raises:
            UnknownMetadataError: if no image has `column`, or one of the non-empty `values`.
        """
        cells = self.get_column(column)
        mask = np.zeros(len(cells), bool)
        for value in values:
            matches = cells == np.array(replace_surrogates(value), StringDType())
            if value and not matches.any():
                examples = sorted(set(cells.tolist()) - {""})
                raise UnknownMetadataError(
                    f"no image has {value[:100]!r} in the column {column!r}; its values are "
                    f"{_format_names(examples)}"
                )
            mask |= matches
        return mask

    def match_conditions(self, conditions: Iterable[str]) -> NDArray[np.bool_]:
        """Return the (n,) mask of the images that pass `conditions`, each "COLUMN=VALUE".

        Conditions on one column are alternatives, and those on different columns must all hold.
        """
        values_by_column = defaultdict[str, list[str]](list)
        for condition in conditions:
            column, separator, value = condition.partition("=")
            if not separator:
                raise UnknownMetadataError(
                    f"`where` must be COLUMN=VALUE, as in plot=P03, not {condition[:100]!r}"
                )
            values_by_column[column.strip()].append(value.strip())
        mask = np.ones(len(self.image_ids), bool)
        for column, values in values_by_column.items():
            mask &= self.match_values(column, values)
        return mask

    def match_rows(self, conditions: Iterable[str], row_count: int) -> NDArray[np.bool_]:
        """Return the mask of the first `row_count` pool rows with an image that passes them."""
        rows = self.rows[self.match_conditions(conditions)]
        mask = np.zeros(row_count, bool)
        mask[rows[(rows >= 0) & (rows < row_count)]] = True
        return mask


def check_column(column: str, columns: Sequence[str]) -> None:
    """Raise UnknownMetadataError unless `column` is one of `columns`."""
    if column not in columns:
        raise UnknownMetadataError(
            f"there is no metadata column {column[:100]!r}; the columns are "
            f"{_format_names(columns)}"
        )


def build_metadata_table(
    images: Sequence[ImageDetails],
    is_local_pool: bool,
    file: MetadataFile | None,
    record_indices: IndexArray,
) -> MetadataTable:
    """Join the columns of `file` to the built-in ones. Its non-empty values take precedence.

    Args:
        is_local_pool: see `get_display_path`.
        record_indices: (n,) the record of `file` for each of `images`, or -1.
    """
    built_in = _collect_built_in_columns(images, is_local_pool)
    file_columns = file.columns if file else []
    columns = list(dict.fromkeys([*file_columns, *built_in]))
    cells = np.zeros((len(images), len(columns)), StringDType())
    if file:
        has_record = record_indices >= 0
        matched_records = record_indices[has_record]
        cells[has_record, : len(file_columns)] = file.cells.take(matched_records, axis=0)
    for column, values in built_in.items():
        target = cells[:, columns.index(column)]
        np.copyto(target, values, where=target == "")
    image_ids = np.array([image.id for image in images], np.int64)
    rows = np.array([image.row for image in images], np.int64)
    return MetadataTable(image_ids, rows, columns, cells)


def _collect_built_in_columns(
    images: Sequence[ImageDetails], is_local_pool: bool
) -> dict[str, StringArray]:
    """Return the tasks' data fields, `subdirectory`, `date_added` and any track ids, by column."""
    make_column = partial(np.zeros, len(images), StringDType())
    fields: dict[str, StringArray] = {}
    for index, image in enumerate(images):
        for field, value in json.loads(image.task_fields).items() if image.task_fields else ():
            if field not in fields and len(fields) < MAX_TASK_FIELDS:
                fields[field] = make_column()
            if field in fields:
                fields[field][index] = replace_surrogates(value)
    paths = (get_display_path(image.url, is_local_pool) for image in images)
    derived = {
        "subdirectory": [replace_surrogates(path.rpartition("/")[0]) for path in paths],
        "date_added": [image.created_at[:10] for image in images],
    }
    if any(image.track_id for image in images):
        derived[TRACK_COLUMN] = [image.track_id for image in images]
    columns = {name: cells for field, cells in fields.items() if (name := get_column_name(field))}
    for column, values in derived.items():
        # A re-imported export has these columns as data fields, with the original values.
        target = columns.setdefault(column, make_column())
        np.copyto(target, np.array(values, StringDType()), where=target == "")
    return columns


def _format_names(names: Sequence[str]) -> str:
    listed = ", ".join(repr(name[:100]) for name in names[:MAX_LISTED_NAMES]) or "all empty"
    extra_count = len(names) - MAX_LISTED_NAMES
    return f"{listed} and {extra_count:,} more" if extra_count > 0 else listed
