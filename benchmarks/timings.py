"""Measure waits, and format those of several runs as Markdown tables with a column for each."""

import json
import statistics
import subprocess
import sys
import time

import requests
from playwright.sync_api import Error as BrowserError

REPEAT_COUNT = 3


class Timings:
    """The cells of the column `column`. They are added to the JSON file `path` after each row."""

    def __init__(self, column, path=None):
        self._column = column
        self._path = path
        # By table, row and column.
        self._cells = json.loads(path.read_text()) if path and path.exists() else {}

    def record_seconds(self, table, row, seconds):
        text = f"{1000 * seconds:,.0f} ms" if seconds < 2 else f"{seconds:,.1f} s"
        self._record_cell(table, row, text)

    def measure_action(self, table, row, action, *arguments, count=1):
        """Record the median time of `count` calls. An error is recorded, and ends only this row."""
        durations = []
        try:
            for _ in range(count):
                started_at = time.perf_counter()
                action(*arguments)
                durations.append(time.perf_counter() - started_at)
        except (
            AssertionError,
            requests.HTTPError,
            subprocess.CalledProcessError,
            BrowserError,
        ) as error:
            print(error, getattr(error, "stderr", ""), file=sys.stderr)
            self._record_cell(table, row, "failed")
        else:
            self.record_seconds(table, row, statistics.median(durations))

    def format_tables(self):
        lines = []
        for table, rows in self._cells.items():
            columns = list(dict.fromkeys(column for cells in rows.values() for column in cells))
            lines += [_format_row(table, *columns), "|---" * (1 + len(columns)) + "|"]
            for row, cells in rows.items():
                lines.append(_format_row(row, *(cells.get(column, "") for column in columns)))
            lines.append("")
        return "\n".join(lines)

    def _record_cell(self, table, row, text):
        print(f"{table}: {row}: {text}", file=sys.stderr, flush=True)
        self._cells.setdefault(table, {}).setdefault(row, {})[self._column] = text
        if self._path:
            self._path.write_text(json.dumps(self._cells, indent=1))


def _format_row(*cells):
    return f"| {' | '.join(cells)} |"
