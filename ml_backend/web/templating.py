"""The Jinja environment of the review pages and of the report."""

import base64
import posixpath
from datetime import UTC, datetime
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from ml_backend.formatting import (
    format_count,
    format_interval,
    format_percent,
    format_rounded_percent,
)
from ml_backend.pool.name_index import get_display_path

_DIRECTORY = Path(__file__).parent
STATIC_DIRECTORY = _DIRECTORY / "pages" / "static"

templates = Environment(
    loader=FileSystemLoader(
        [_DIRECTORY / "pages" / "templates", _DIRECTORY / "report", STATIC_DIRECTORY]
    ),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
templates.globals["format_interval"] = format_interval
templates.filters |= {
    "count": format_count,
    "percent": format_rounded_percent,
    "exact_percent": format_percent,
    "data_uri": lambda jpeg: f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}",
    "utc": lambda seconds: datetime.fromtimestamp(seconds, UTC),
    "file_name": lambda url: posixpath.basename(get_display_path(url, False)),
}
