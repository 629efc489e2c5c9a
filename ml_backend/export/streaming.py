"""File formats as iterators of byte chunks, so that an export's memory use stays constant."""

import csv
import io
import json
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched
from typing import Any

from numpy.lib.format import write_array_header_1_0
from numpy.typing import NDArray

from ml_backend.json_objects import replace_surrogates
from ml_backend.pool.table_reader import escape_formula, has_formula

Record = Sequence[object]

# A stalled download holds one chunk in memory.
RECORDS_PER_CHUNK = 500
ARRAY_CHUNK_BYTES = 2**18


def stream_csv(columns: Sequence[str], records: Iterable[Record]) -> Iterator[bytes]:
    """Encode `records` as CSV for spreadsheets, with formulas escaped."""
    # Without the byte order mark, Excel garbles every name that is not ASCII.
    yield _format_csv_rows([columns]).encode("utf-8-sig")
    for chunk in batched(records, RECORDS_PER_CHUNK):
        yield replace_surrogates(_format_csv_rows(chunk)).encode()


def stream_jsonl(columns: Sequence[str], records: Iterable[Record]) -> Iterator[bytes]:
    """Encode `records` as JSON Lines, with `columns` as the keys."""
    for chunk in batched(records, RECORDS_PER_CHUNK):
        lines = (json.dumps(dict(zip(columns, record, strict=True))) + "\n" for record in chunk)
        yield "".join(lines).encode()


def stream_json_array(
    items: Iterable[object], chunk_size: int = RECORDS_PER_CHUNK
) -> Iterator[bytes]:
    """Encode `items` as one JSON array, `chunk_size` items at a time."""
    yield b"["
    for index, chunk in enumerate(batched(items, chunk_size)):
        separator = ",\n" if index else "\n"
        yield (separator + json.dumps(chunk, separators=(",", ":"))[1:-1]).encode()
    yield b"\n]\n"


def stream_npy(array: NDArray[Any], rows: Sequence[int]) -> Iterator[bytes]:
    """Encode `array[rows]` as a .npy file, without copying all of it at once."""
    header = io.BytesIO()
    shape = (len(rows), *array.shape[1:])
    write_array_header_1_0(
        header, {"descr": array.dtype.str, "fortran_order": False, "shape": shape}
    )
    yield header.getvalue()
    rows_per_chunk = max(ARRAY_CHUNK_BYTES // max(array[:1].nbytes, 1), 1)
    for chunk in batched(rows, rows_per_chunk):
        yield array[list(chunk)].tobytes()


def stream_zip(
    files: Iterable[tuple[str, Iterable[bytes]]], compress: bool = True
) -> Iterator[bytes]:
    """Encode `files`, each a name and its content in chunks, as a zip archive."""
    buffer = _WriteBuffer()
    compression = zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        for name, chunks in files:
            with archive.open(name, "w", force_zip64=not compress) as file:
                for chunk in chunks:
                    file.write(chunk)
                    yield from buffer.drain_chunks()
    yield from buffer.drain_chunks()


class _WriteBuffer(io.RawIOBase):
    """A file that cannot seek, which makes `zipfile` write its output strictly in order."""

    def __init__(self) -> None:
        self._data = bytearray()

    def write(self, data: Any, /) -> int:
        self._data += data
        return len(data)

    def drain_chunks(self) -> Iterator[bytes]:
        """Yield and discard what has been written since the last call."""
        if self._data:
            yield bytes(self._data)
            self._data.clear()


def _format_csv_rows(records: Sequence[Record]) -> str:
    if has_formula([cell for record in records for cell in record if isinstance(cell, str)]):
        records = [
            [escape_formula(cell) if isinstance(cell, str) else cell for cell in record]
            for record in records
        ]
    text = io.StringIO()
    csv.writer(text).writerows(records)
    return text.getvalue()
