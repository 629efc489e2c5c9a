"""A catalogue: the names that classes may have, with optional descriptions, photos and parents."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from bfal_core.partition.names import get_name_key
from ml_backend.errors import BfalError
from ml_backend.images.discovery import SUPPORTED_EXTENSION, has_image_signature
from ml_backend.pool.labels import clean_class_name
from ml_backend.pool.table_reader import (
    JSON_LINES_SUFFIXES,
    MAX_NAME_LIST_BYTES,
    MISSING_VALUES,
    PARENT_HEADERS,
    STRUCTURED_SUFFIXES,
    Table,
    normalize_header,
    read_class_names,
    read_class_parents,
    read_table,
    read_text,
)
from ml_backend.studio.class_tags import parse_choice_names, parse_choice_parents

MAX_NAMES = 10_000
MAX_PHOTOS = 20_000
MAX_NAME_LENGTH = 200
_TABLE_SUFFIXES = (".csv", ".tsv", *JSON_LINES_SUFFIXES)
_NAME_HEADERS = (
    ("name",),
    ("classname", "labelname"),
    ("class", "classes", "label", "labels", "category", "categories", "names"),
)
_COLUMNS = {
    "name": _NAME_HEADERS,
    "image": (("image",),),
    "description": (("description",),),
    "parent": (PARENT_HEADERS, ("parent",)),
}
_TABLE_FORMAT_HINT = (
    "a table needs a column headed `name`, and may have `image`, `description` and `parent`. Save "
    "a plain list of names as .txt"
)


@dataclass(frozen=True)
class CatalogueEntry:
    name: str
    description: str = ""
    photos: tuple[Path, ...] = ()
    parent: str = field(default="", repr=False)  # The repr is the key of the cached features.

    @property
    def text(self) -> str:
        """The input of the text encoder."""
        return f"{self.name}, {self.description}" if self.description else self.name


class _Row(NamedTuple):
    location: str
    name: str
    image: str = ""
    description: str = ""
    parent: str = ""


def make_catalogue(names: Iterable[str]) -> tuple[CatalogueEntry, ...]:
    """Return an entry for each of `names` that is within the limits of a catalogue."""
    return tuple(
        CatalogueEntry(name) for name in islice(names, MAX_NAMES) if len(name) <= MAX_NAME_LENGTH
    )


def read_catalogue(path: Path) -> tuple[CatalogueEntry, ...]:
    """Read a list of names or a table, in which a name may have one row for each of its photos.

    Raises:
        BfalError: with the line and the cause, if the file is malformed or exceeds a limit.
    """
    entries: dict[str, CatalogueEntry] = {}
    photo_count = 0
    for row in _iter_rows(path):
        if row.name.startswith("```"):  # a Markdown fence, pasted along with the names
            continue
        key = get_name_key(clean_class_name(row.name))
        photo_count += bool(row.image)
        try:
            entries[key] = _merge_row(entries.get(key), row, path)
            if len(entries) > MAX_NAMES or photo_count > MAX_PHOTOS:
                raise BfalError(f"the limit is {MAX_NAMES:,} names and {MAX_PHOTOS:,} photos")
        except BfalError as error:
            raise BfalError(f"{path}, {row.location}: {error}") from None
    if not entries:
        raise BfalError(f"{path} has no names")
    return tuple(entries.values())


def _merge_row(entry: CatalogueEntry | None, row: _Row, path: Path) -> CatalogueEntry:
    """Return `entry`, or a new entry if it is None, with the optional values of `row`."""
    name = clean_class_name(row.name)
    if not name:
        raise BfalError("it has no name")
    if len(name) > MAX_NAME_LENGTH:
        raise BfalError(f"the name is longer than {MAX_NAME_LENGTH} characters")
    entry = entry or CatalogueEntry(name)
    if description := clean_class_name(row.description):
        if entry.description not in ("", description):
            raise BfalError(f"{name!r} has another description on an earlier line")
        entry = replace(entry, description=description)
    if parent := clean_class_name(row.parent):
        if entry.parent and get_name_key(entry.parent) != get_name_key(parent):
            raise BfalError(f"{name!r} has the parent {entry.parent!r} on an earlier line")
        entry = replace(entry, parent=entry.parent or parent)
    if row.image:
        entry = replace(entry, photos=(*entry.photos, _find_photo(path, row.image)))
    return entry


def _iter_rows(path: Path) -> Iterator[_Row]:
    suffix = path.suffix.lower()
    if suffix == ".xml":
        template = read_text(path, MAX_NAME_LIST_BYTES)
        return _make_rows(
            "choice", enumerate(parse_choice_names(template), 1), parse_choice_parents(template)
        )
    if suffix in STRUCTURED_SUFFIXES:
        return _make_rows("entry", read_class_names(path).items(), read_class_parents(path))
    table = read_table(path, _COLUMNS, ("name",), _infer_header, MAX_NAME_LIST_BYTES)
    if table is None and suffix in _TABLE_SUFFIXES:
        raise BfalError(f"{path} has no names: {_TABLE_FORMAT_HINT}")
    headers = [normalize_header(cell) for cell in table.header if cell] if table else []
    has_header = bool(table and table.header_line and len(headers) > 1 and "name" in headers)
    if table and (suffix in _TABLE_SUFFIXES or has_header):
        return _iter_table_rows(path, table)
    # Further down a plain list, "name" or "label" is a class.
    header_line = table.header_line if table and len(headers) == 1 and not table.has_title else 0
    return (
        _Row(f"line {index + 1}", name)
        for index, name in read_class_names(path).items()
        if name.strip() and index + 1 != header_line
    )


def _make_rows(
    noun: str, numbered_names: Iterable[tuple[int, str]], parents: Mapping[str, str]
) -> Iterator[_Row]:
    for number, name in numbered_names:
        yield _Row(f"{noun} {number}", name, parent=parents.get(name, ""))


def _infer_header(cells: list[str]) -> list[str]:
    return ["name"] + [""] * (len(cells) - 1)


def _iter_table_rows(path: Path, table: Table) -> Iterator[_Row]:
    if table.has_title and sum(map(bool, table.header)) == 1:
        raise BfalError(
            f"{path}, line {table.header_line}: {table.header[table.columns['name']]!r} could be "
            "a header or a class: delete any title above it, or make `name` the first line"
        )
    is_headerless = not table.header_line and path.suffix.lower() not in JSON_LINES_SUFFIXES
    for line, cells in table.rows:
        name = table.get_cell(cells, "name")
        if is_headerless and (any(cells[1:]) or not set(name).isdisjoint(";\t|")):
            raise BfalError(f"{path}, line {line}: {_TABLE_FORMAT_HINT}")
        if not table.is_export:
            optional = (
                table.get_cell(cells, column) for column in ("image", "description", "parent")
            )
            values = ["" if value in MISSING_VALUES else value for value in optional]
            yield _Row(f"line {line}", name, *values)
        elif name:
            yield _Row(f"line {line}", name, parent=table.get_cell(cells, "parent"))


def _find_photo(catalogue_path: Path, image: str) -> Path:
    """Return the file that `image` names, relative to the directory of `catalogue_path`."""
    directory = catalogue_path.resolve().parent
    try:
        for spelling in (image, image.replace("\\", "/")):
            photo = directory / spelling
            if photo.is_file():
                if not (SUPPORTED_EXTENSION.search(image) or has_image_signature(photo)):
                    raise BfalError(f"{image!r} is not an image in a supported format")
                return photo
    except OSError as error:
        raise BfalError(f"cannot read {image[:200]!r}: {error.strerror}") from None
    raise BfalError(f"there is no file {image!r}; a photo's path is relative to {directory}")
