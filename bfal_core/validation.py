"""Validation of the learner's arguments, other than arrays. Failures raise ValueError."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from numbers import Integral, Real
from typing import get_args

import numpy as np

from bfal_core.log import (
    Answer,
    Divide,
    Entry,
    Format,
    Label,
    Name,
    Rename,
    SetParent,
    get_referenced_rows,
)

MAX_FEATURE_BLOCKS = 64
_FORMATS = dict.fromkeys(get_args(Format))


def check_choice[T](name: str, value: str, choices: Mapping[str, T]) -> T:
    """Return `choices[value]`. `name` is the parameter's name in the error message."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}; got {value!r}")
    return choices[value]


def check_integer(name: str, value: object, below: float = math.inf) -> int:
    """Return `value` as an int, which must satisfy 0 <= value < `below`."""
    if not isinstance(value, int | Integral) or not 0 <= int(value) < below:
        bounds = "of 0 or more" if below == math.inf else f"from 0 to {below - 1}"
        raise ValueError(f"{name} must be an integer {bounds}, got {value!r}")
    return int(value)


def check_non_negative(name: str, value: object) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be a finite number of 0 or more, got {value!r}")
    return float(value)


def check_feature_blocks(feature_blocks: Iterable[int] | None, column_count: int) -> list[int]:
    """Return the block widths, which must be positive and sum to `column_count`."""
    if feature_blocks is None:
        return [column_count]
    widths = list(feature_blocks) if np.iterable(feature_blocks) else []
    if not widths or not all(isinstance(width, Integral) and width > 0 for width in widths):
        raise ValueError(f"feature_blocks must list positive integers, got {feature_blocks!r}")
    widths = list(map(int, widths))
    if len(widths) > MAX_FEATURE_BLOCKS:
        raise ValueError(
            f"feature_blocks must have at most {MAX_FEATURE_BLOCKS} blocks, got {len(widths)}"
        )
    if sum(widths) != column_count:
        raise ValueError(
            f"feature_blocks must sum to the {column_count} columns of features, got {widths}"
        )
    return widths


def check_costs(costs: Mapping[str, Mapping[str, float]]) -> dict[str, dict[str, float]]:
    """Return a copy of the misclassification `costs`, which must be non-negative."""
    if not isinstance(costs, Mapping) or not all(isinstance(c, Mapping) for c in costs.values()):
        raise ValueError(f"costs must be {{true name: {{given name: cost}}}}, got {costs!r}")
    return {
        true_name: {
            given_name: check_non_negative(f"costs[{true_name!r}][{given_name!r}]", row[given_name])
            for given_name in row
        }
        for true_name, row in costs.items()
    }


def check_entry(entry: Entry, row_count: int) -> Entry:
    """Validate `entry` for a pool of `row_count` rows, and convert its values to Python types."""
    if not isinstance(entry, Entry):
        raise ValueError(f"entry must be an Answer, a Label, a Name or an edit, got {entry!r}")
    by = getattr(entry, "by", None)
    if not isinstance(by, str | None):
        raise ValueError(f"by must be text, got {by!r}")
    if isinstance(entry, Answer):
        query = check_integer("query", entry.query, row_count)
        sample = check_integer("sample", entry.sample, row_count)
        if query == sample:
            raise ValueError(f"query and sample must be different rows, got {query} twice")
        if not isinstance(entry.same, bool | np.bool_ | None):
            raise ValueError(f"the answer must be True, False or None, got {entry.same!r}")
        check_choice("format", entry.format, _FORMATS)
        same = None if entry.same is None else bool(entry.same)
        return replace(entry, query=query, sample=sample, same=same)
    if isinstance(entry, Label) and _is_integer(entry.name):
        entry = replace(entry, name=str(entry.name))
    if isinstance(entry, Label | Name | Rename | SetParent) and not isinstance(entry.name, str):
        raise ValueError(f"name must be text, got {entry.name!r}")
    if isinstance(entry, Label) and not entry.name:
        raise ValueError("name must be text, and not empty in a Label")
    for row in get_referenced_rows(entry):
        check_integer("row", row, row_count)
    for name in ("class_id", "other_id"):
        if (value := getattr(entry, name, None)) is not None and not check_integer(name, value):
            raise ValueError(f"{name} must be 1 or more, got 0")
    if isinstance(entry, Divide):
        part_ids = [check_integer("part_ids", part_id) for part_id in entry.part_ids]
        if len(part_ids) != len(entry.rows) or not all(part_ids):
            raise ValueError("part_ids must have a class id of 1 or more for each of rows")
    if isinstance(entry, Label | Name) and type(entry.row) is not int:
        return replace(entry, row=int(entry.row))
    return entry


def _is_integer(value: object) -> bool:
    return isinstance(value, Integral)
