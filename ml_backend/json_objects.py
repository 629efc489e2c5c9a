"""JSON objects and text that come from outside: Label Studio, requests and files."""

import json
from pathlib import Path
from typing import Any, cast

from ml_backend.errors import BfalError

Json = dict[str, Any]


def parse_json_object(value: object, source: str) -> Json:
    """Return `value` as a dict, parsing it first if it is JSON text or bytes.

    Raises:
        BfalError: It is not a JSON object. The message begins with `source`.
    """
    try:
        parsed = json.loads(value) if isinstance(value, str | bytes | bytearray) else value
    except (ValueError, RecursionError) as error:
        raise BfalError(f"{source}: not valid JSON ({error})") from None
    if not isinstance(parsed, dict):
        raise BfalError(f"{source}: expected a JSON object, in braces")
    return cast("Json", parsed)


def replace_surrogates(text: str) -> str:
    """Replace lone surrogates by "?". JSON and file names can hold them, and UTF-8 cannot."""
    return text.encode(errors="replace").decode()


def read_json_object(path: Path) -> Json:
    """Return the JSON object in the file `path`, or an empty one if there is no such file."""
    try:
        return parse_json_object(path.read_bytes(), str(path))
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise BfalError(f"cannot read {path}: {error.strerror}") from None
