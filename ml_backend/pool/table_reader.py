"""The reader for all tables that users supply: CSV, TSV, JSON Lines and JSON arrays."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import yaml

from ml_backend.errors import BfalError
from ml_backend.json_objects import Json

DELIMITERS = ",;\t|"
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
STRUCTURED_SUFFIXES = (".json", ".yaml", ".yml")
MAX_TABLE_BYTES = 500_000_000
MAX_NAME_LIST_BYTES = 20_000_000
# The header is searched for within these bounds.
MAX_TITLE_ROWS = 50
MAX_HEAD_CHARACTERS = 100_000
# How R, pandas, Excel and databases write an empty cell. "None" is a plausible class name.
MISSING_VALUES = frozenset(
    {"", "NA", "N/A", "n/a", "#N/A", "#NA", "<NA>", "nan", "NaN", "NULL", "null", "\\N"}
    | {"#REF!", "#VALUE!", "#NAME?"}
)
# Matches where a spreadsheet could start a formula; many locales also split cells at ";".
# Apostrophes that precede it are skipped, so that adding one is reversible.
_FORMULA_START = r"""(?=['\s"]*[=+\-@\uff1d\uff0b\uff0d\uff20])"""
_UNESCAPED_FORMULA = re.compile(rf"[;\t\r\n]{_FORMULA_START}")  # in ";" + a cell
_ESCAPED_FORMULA = re.compile(rf"(^|[;\t\r\n])'{_FORMULA_START}")
# Columns of every label table that bfal writes.
_EXPORT_HEADERS = {"image", "classname", "confidence"}

# The headers of a column of parent classes.
PARENT_HEADERS = ("parentname", "parentclass", "supercategory")

# A cell may hold an image as a data URL.
csv.field_size_limit(MAX_TABLE_BYTES)

# (line number, cells)
Row = tuple[int, list[str]]
# The accepted headers of one column, normalized, in tiers of decreasing precedence.
HeaderTiers = Sequence[Sequence[str]]


@dataclass(frozen=True)
class Table:
    """An open table. `rows` can be iterated once, and pads each row to the header's length.

    Attributes:
        columns: the index in `header` of each requested column that the table has.
        is_export: whether bfal wrote the table, so that its cells are literal text.
        header_line: the header's line number, or 0 if it was inferred.
        has_title: whether there are non-empty rows above the header.
    """

    header: list[str]
    columns: dict[str, int]
    rows: Iterator[Row]
    is_export: bool
    header_line: int = 0
    has_title: bool = False

    def get_cell(self, cells: list[str], column: str) -> str:
        """Return the value of `column` in a row's `cells`, or "" if there is no such column."""
        return cells[self.columns[column]] if column in self.columns else ""


def read_table(
    path: Path,
    columns: Mapping[str, HeaderTiers],
    required: Sequence[str],
    infer_header: Callable[[list[str]], list[str] | None] = lambda _: None,
    max_bytes: int = MAX_TABLE_BYTES,
) -> Table | None:
    """Open a table, skipping empty rows and any title rows above its header.

    Args:
        columns: the accepted headers of each column to locate, by the caller's name for it.
        required: the names in `columns` that identify a row as the header.
        infer_header: given a row of a file without a header, returns a header for it or None.
        max_bytes: the largest accepted file size.

    Returns:
        The table, or None if no row qualifies as its header.

    Raises:
        BfalError: with the line and the cause, if two headers compete for one column or, during
            iteration, if a row is malformed.
    """
    text = read_text(path, max_bytes)
    if path.suffix.lower() in (".json", *JSON_LINES_SUFFIXES):
        return _read_json_table(path, text, columns, required)
    head = text[:MAX_HEAD_CHARACTERS]
    candidates = [
        (line, delimiter, cells)
        for delimiter in DELIMITERS
        for line, cells in islice(_parse_csv(path, head, delimiter, strict=False), MAX_TITLE_ROWS)
    ]
    # The earliest row goes first, under the delimiter that gives it the most cells.
    candidates.sort(key=lambda candidate: (candidate[0], -len(candidate[2])))
    for line, delimiter, header in candidates:
        if _has_columns(header, columns, required):
            indices = _locate_columns(f"{path}, line {line}", header, columns)
            rows = _iter_data_rows(path, text, delimiter, line + 1, len(header))
            if is_export := _is_export_header(header):
                rows = map(_unescape_row, rows)
            return Table(header, indices, rows, is_export, line, has_title=line > candidates[0][0])
    known_headers = {header for tiers in columns.values() for header in chain(*tiers)}
    for line, delimiter, cells in candidates:
        if not known_headers.isdisjoint(map(normalize_header, cells)):
            return None  # a header that lacks a required column
        if inferred := infer_header(cells):
            rows = _iter_data_rows(path, text, delimiter, line, len(inferred))
            return Table(inferred, _locate_columns(str(path), inferred, columns), rows, False)
    return None


def read_class_names(path: Path) -> dict[int, str]:
    """Read class names by index: the lines of a text file, or the list in a YAML or JSON file.

    That list is the whole document, or its `names` (YOLO), `categories` (COCO) or `classes` (an
    exported model). Scalars are read as text, so `no` and `007` stay as they are written.
    """
    text = read_text(path, MAX_NAME_LIST_BYTES)
    if path.suffix.lower() not in STRUCTURED_SUFFIXES:
        return dict(enumerate(text.removesuffix("\n").split("\n")))
    names = _parse_document(path, text)
    if isinstance(names, dict):
        names = names.get("names") or names.get("categories") or names.get("classes") or names
    if isinstance(names, list):
        entries = (entry.get("name") if isinstance(entry, dict) else entry for entry in names)
        names = {str(index): name for index, name in enumerate(entries)}
    if not isinstance(names, dict) or not all(
        index.isdecimal() and isinstance(name, str) for index, name in names.items()
    ):
        raise BfalError(f"{path} must be a list of class names, or have such a list as `names`")
    return {int(index): name for index, name in names.items()}


def read_class_parents(path: Path) -> dict[str, str]:
    """Read the parent of each class name from a YAML or JSON file of `read_class_names`."""
    return parse_class_parents(_parse_document(path, read_text(path, MAX_NAME_LIST_BYTES)))


def parse_class_parents(document: Any) -> dict[str, str]:
    """Return {class name: parent name} of a COCO file, a YOLO `data.yaml` or a model's manifest."""
    match document:
        case {"supercategories": dict(parents)}:
            pairs = list(parents.items())
        case {"categories": list(entries)} | {"classes": list(entries)} | list(entries):
            pairs = [
                (entry.get("name"), entry.get("supercategory") or entry.get("parent"))
                for entry in entries
                if isinstance(entry, dict)
            ]
        case _:
            pairs = []
    # COCO requires a value, so tools write "none" or the class's own name.
    return {
        str(name): parent
        for name, parent in pairs
        if isinstance(parent, str) and parent.strip() and parent not in (name, "none")
    }


def read_text(path: Path, max_bytes: int) -> str:
    """Read a UTF-8 file of at most `max_bytes`, or raise BfalError with the cause."""
    try:
        if path.stat().st_size > max_bytes:
            raise BfalError(f"{path} is larger than the limit of {max_bytes // 10**6:,} MB")
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise BfalError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise BfalError(f"{path}, line {line}: the text is not UTF-8; save it as UTF-8") from None


def normalize_header(header: str) -> str:
    """Return `header` in lower case, without spaces or punctuation."""
    return re.sub(r"[\W_]", "", header.casefold())


def escape_formula(cell: str) -> str:
    """Insert an apostrophe wherever a spreadsheet could start a formula in `cell`."""
    return _UNESCAPED_FORMULA.sub(r"\g<0>'", f";{cell}")[1:]


def has_formula(cells: Iterable[str]) -> bool:
    """Return whether `escape_formula` would change any of `cells`, with a single search."""
    return bool(_UNESCAPED_FORMULA.search(";" + ";".join(cells)))


def _unescape_row(row: Row) -> Row:
    line, cells = row
    return line, [_ESCAPED_FORMULA.sub(r"\1", cell) if "'" in cell else cell for cell in cells]


def _is_export_header(header: list[str]) -> bool:
    return _EXPORT_HEADERS.issubset(map(normalize_header, header))


def _has_columns(
    header: list[str], columns: Mapping[str, HeaderTiers], required: Sequence[str]
) -> bool:
    normalized = set(map(normalize_header, header))
    return all(not normalized.isdisjoint(chain(*columns[name])) for name in required)


def _locate_columns(
    location: str, header: list[str], columns: Mapping[str, HeaderTiers]
) -> dict[str, int]:
    """Return the index in `header` of each of `columns` that it has, by the first matching tier."""
    normalized = list(map(normalize_header, header))
    indices = {}
    for name, tiers in columns.items():
        for tier in tiers:
            matches = [index for index, cell in enumerate(normalized) if cell in tier]
            if len(matches) > 1:
                raise BfalError(
                    f"{location}: the columns {header[matches[0]]!r} and {header[matches[1]]!r} "
                    f"could both be `{name}`; give that header to exactly one column"
                )
            if matches:
                indices[name] = matches[0]
                break
    return indices


def _parse_csv(path: Path, text: str, delimiter: str, strict: bool) -> Iterator[Row]:
    """Yield the non-empty rows of `text`, with stripped cells."""
    reader = csv.reader(
        io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict
    )
    line = 0
    try:
        for raw_cells in reader:
            line = reader.line_num
            cells = list(map(str.strip, raw_cells))
            if any(cells):
                yield line, cells
    except csv.Error as error:
        raise BfalError(f"{path}, after line {line}: {error}; check the quotes") from None


def _iter_data_rows(
    path: Path, text: str, delimiter: str, first_line: int, column_count: int
) -> Iterator[Row]:
    for line, cells in _parse_csv(path, text, delimiter, strict=True):
        if line < first_line:
            continue
        if any(cells[column_count:]):
            raise BfalError(
                f"{path}, line {line}: it has more cells than the header; put text that contains "
                f"{delimiter!r} in quotes"
            )
        yield line, cells + [""] * (column_count - len(cells))


def _read_json_table(
    path: Path, text: str, columns: Mapping[str, HeaderTiers], required: Sequence[str]
) -> Table | None:
    """Open JSON Lines, or a JSON array whose positions count as lines. Keys are the header."""

    def iter_records() -> Iterator[tuple[int, Json]]:
        for line, record in _iter_json_values(path, text):
            if not isinstance(record, dict):
                raise BfalError(f"{path}, line {line}: expected an object, got {record!r:.40}")
            data = record.get("data")
            is_task = isinstance(data, dict) and "source_task" in data
            yield line, _flatten_task(record) if is_task else record

    header = list(dict.fromkeys(key for _, record in iter_records() for key in record))
    if not _has_columns(header, columns, required):
        return None
    rows = (
        (line, ["" if record.get(key) is None else str(record[key]) for key in header])
        for line, record in iter_records()
    )
    return Table(
        header, _locate_columns(str(path), header, columns), rows, _is_export_header(header)
    )


def _iter_json_values(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    if path.suffix.lower() in JSON_LINES_SUFFIXES:
        for line, content in enumerate(io.StringIO(text), 1):
            if content.strip():
                yield line, _parse_json(path, content, line)
    else:
        document = _parse_json(path, text)
        yield from enumerate(document if isinstance(document, list) else [document], 1)


def _flatten_task(task: Json) -> Json:
    """Convert a task of bfal's `label-studio` export to a record of its table export."""
    try:
        [submission] = task.get("annotations") or task["predictions"]
        [result] = submission["result"]
        [class_name] = result["value"]["choices"]
    except KeyError, TypeError, ValueError:
        class_name = None
    record = {"image": task["data"].get("image"), "class_name": class_name, "confidence": None}
    record["parent_name"] = task["data"].get("parent_name")
    if placeholder := re.fullmatch(r"class (\d+)", str(class_name)):
        return record | {"class_name": None, "class_id": placeholder[1]}
    return record | {"class_id": None if class_name is None else 0}  # tasks have names, not ids


def _parse_document(path: Path, text: str) -> Any:
    """Parse the `text` of a JSON or YAML file. Scalars other than JSON's literals stay strings."""
    if path.suffix.lower() == ".json":
        return _parse_json(path, text)
    try:
        return yaml.load(text, yaml.BaseLoader)  # builds only strings, lists and dicts
    except (yaml.YAMLError, RecursionError) as error:
        raise BfalError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None


def _parse_json(path: Path, text: str, line: int | None = None) -> Any:
    """Parse `text`, keeping numbers as they are written."""
    try:
        return json.loads(text, parse_int=str, parse_float=str, parse_constant=str)
    except json.JSONDecodeError as error:
        raise BfalError(f"{path}, line {line or error.lineno}: invalid JSON: {error.msg}") from None
    except RecursionError:
        raise BfalError(f"{path}: invalid JSON: it is nested too deeply") from None
