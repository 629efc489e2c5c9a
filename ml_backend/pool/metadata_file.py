"""Parsing the file of the option `metadata`: a table of images and any other columns."""

from collections import Counter
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
from numpy.dtypes import StringDType

from ml_backend.errors import BfalError
from ml_backend.json_objects import replace_surrogates
from ml_backend.pool.labels import PATH_HEADERS, clean_class_name
from ml_backend.pool.name_index import ImageNameIndex
from ml_backend.pool.table_reader import PARENT_HEADERS, Table, normalize_header, read_table

StringArray = np.ndarray[Any, np.dtype[Any]]  # of StringDType

MAX_ROWS = 5_000_000
MAX_COLUMNS = 1000
MAX_CELLS = 50_000_000
ROWS_PER_CHUNK = 10_000
# EcoTaxa has `img_file_name`, or without images only `object_id`.
_COLUMNS = {
    "image": (("image",), ("imgfilename",), PATH_HEADERS, ("imageid", "name"), ("objectid",))
}
# The row below an EcoTaxa header declares each column as text or number.
_ECOTAXA_TYPES = {"[t]", "[f]", ""}
# The columns that bfal's exports have of their own, normalized.
_EXPORT_HEADERS = frozenset(
    {"taskid", "image", "classid", "classname", "confidence", "source", "split", "checked"}
    | {"importedas", "changed", "regionid", "imageid", "parentname", "unlabelledreason"}
)
# Also those that an import of the export would read as its classes or features.
_RESERVED_HEADERS = _EXPORT_HEADERS.union(
    {"label", "labels", "labelname", "name", "description", "sourcetask"},
    PARENT_HEADERS,
    {"features", "featureblocks", "names", "taskids"},
)


@dataclass(frozen=True)
class MetadataFile:
    """The m records of a metadata file.

    Attributes:
        columns: the c column names, without the column that names the images.
        cells: (m, c) values.
        lines, image_names: the line number and the image of each record.
    """

    path: Path
    columns: list[str]
    cells: StringArray
    lines: list[int]
    image_names: list[str]

    def match_images(self, name_index: ImageNameIndex) -> list[int | None]:
        """Return the image id that each record names, or None.

        Raises:
            BfalError: if a name is ambiguous, or two records give one image different values.
        """
        lines = self.lines
        image_ids = name_index.find_tasks(self.path, self.image_names, lambda i: f"line {lines[i]}")
        first_indices: dict[int, int] = {}
        for index, image_id in enumerate(image_ids):
            first = index if image_id is None else first_indices.setdefault(image_id, index)
            if first != index and self.cells[first].tolist() != self.cells[index].tolist():
                raise BfalError(
                    f"{self.path}, line {lines[index]}: {self.image_names[index]!r} has other "
                    f"values on line {lines[first]}; keep one row for each image"
                )
        return image_ids


def get_column_name(header: str) -> str:
    """Return the column name for `header`, with a prefix if exports reserve that header."""
    name = clean_class_name(header)
    return f"metadata_{name}" if normalize_header(name) in _RESERVED_HEADERS else name


def read_metadata_file(path: Path) -> MetadataFile:
    """Read `path`, or raise BfalError if it is malformed or exceeds a limit."""
    table = read_table(path, _COLUMNS, ("image",))
    if table is None:
        raise BfalError(
            f"{path} needs a column headed `image` with the images' paths or URLs, and other "
            "columns beside it, separated by commas, semicolons or tabs"
        )
    image_index = table.columns["image"]
    indices, columns = _select_columns(path, table)
    lines: list[int] = []
    image_names: list[str] = []
    chunks: list[StringArray] = [np.empty((0, len(indices)), StringDType())]
    rows = (
        (line, cells)
        for line, cells in table.rows
        if cells[image_index] and not _ECOTAXA_TYPES.issuperset(cells)
    )
    max_rows = min(MAX_ROWS, MAX_CELLS // len(table.header))
    for chunk in batched(rows, ROWS_PER_CHUNK):
        lines += (line for line, _ in chunk)
        image_names += (cells[image_index] for _, cells in chunk)
        if len(lines) > max_rows:
            raise BfalError(f"{path} exceeds the limit of {MAX_ROWS:,} rows or {MAX_CELLS:,} cells")
        chunks.append(_convert_rows([cells for _, cells in chunk]).take(indices, axis=1))
    if not lines:
        raise BfalError(f"{path} has no row that names an image")
    return MetadataFile(path, columns, np.concatenate(chunks), lines, image_names)


def _select_columns(path: Path, table: Table) -> tuple[list[int], list[str]]:
    """Return the indices in the header of the metadata columns, and their names."""
    if len(table.header) > MAX_COLUMNS:
        raise BfalError(f"{path} has {len(table.header):,} columns; the limit is {MAX_COLUMNS:,}")
    indices = [
        index
        for index, header in enumerate(table.header)
        if clean_class_name(header)
        and index != table.columns["image"]
        and not (table.is_export and normalize_header(header) in _EXPORT_HEADERS)
    ]
    columns = [get_column_name(table.header[index]) for index in indices]
    if not columns:
        raise BfalError(f"{path} has no column besides that of the images")
    [(name, count)] = Counter(columns).most_common(1)
    if count > 1:
        raise BfalError(f"{path} has {count} columns headed {name!r}: rename all but one")
    return indices, columns


def _convert_rows(rows: list[list[str]]) -> StringArray:
    try:
        return np.array(rows, StringDType())
    except ValueError, TypeError:  # a lone surrogate, which JSON can hold
        return np.array([list(map(replace_surrogates, row)) for row in rows], StringDType())
