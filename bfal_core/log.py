"""The entries of the log. With the features, they are all of a learner's state.

Evidence can be wrong and outvoted. A decision is a constraint. The model's own entries hold what
it chose to do, since that depends on when it was asked.
"""

import json
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal
from uuid import uuid4

FORMAT = 3
Format = Literal["pair", "lineup", "sheet"]
Probe = Literal["image", "classes"]


@dataclass(frozen=True)
class Expectation:
    """What the model made of a question, just before it learned the answer."""

    probability: float  # that the two are of one class
    is_group: bool
    features: str  # the calibrator's input, packed
    # For a query without a class: (class id, chance) of the one asked about, then of its rivals.
    options: tuple[tuple[int, float], ...] = ()
    probe: Probe | None = None  # set if the answer measures the model's error


@dataclass(frozen=True)
class Answer:
    """Whether two rows are of one class; None is "not sure". `by` names the annotator.

    `is_skipped` marks a None from a page that was skipped or invalid rather than judged.
    `division` is set if the sample was in a part of a `Divide`: that entry's `class_id`, and its
    only source, or 0. Once the entry is withdrawn, the answer no longer separates the parts.
    """

    query: int
    sample: int
    same: bool | None
    by: str | None = None
    format: Format = "pair"
    expected: Expectation | None = field(default=None, compare=False, repr=False)
    is_skipped: bool = False
    division: tuple[int, int] | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class Label:
    """A row's class, by name. `by` is its source; `class_id` is what the name meant at the time."""

    row: int
    name: str
    by: str | None = None
    class_id: int | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Name:
    """A name for the class that a row is in. It is logged as a `Rename`."""

    row: int
    name: str


@dataclass(frozen=True)
class Rename:
    """An empty name takes the name away."""

    class_id: int
    name: str


@dataclass(frozen=True)
class SetParent:
    """Puts a class in the parent class `name`, or in none if that is empty. No label changes."""

    class_id: int
    name: str


# (row, class id): inferred rows that the model would have let go, and that a decision keeps.
HeldRows = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Merge:
    """The class `other_id`, whose images were `rows`, becomes part of `class_id`."""

    class_id: int
    other_id: int
    rows: tuple[int, ...] = ()
    held: HeldRows | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Move:
    """These rows are of this class. `sources` are the other classes that they were in."""

    rows: tuple[int, ...]
    class_id: int
    sources: tuple[int, ...] = ()
    held: HeldRows | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Split(Move):
    """A move to a class that begins here."""

    @property
    def new_ids(self) -> list[int]:
        return [self.class_id]


@dataclass(frozen=True)
class Divide(Split):
    """Each of `rows` is an example of the class at its index in `part_ids`.

    `class_id` is the first of the new classes, and `sources` are those that the rows were in. The
    members of `divided_ids` are *released*: answers, labels and decisions inside their class stop
    counting, and they are only known to be in one of its parts.
    """

    part_ids: tuple[int, ...] = ()
    divided_ids: tuple[int, ...] = ()

    @property
    def new_ids(self) -> list[int]:
        return sorted(set(self.part_ids).difference(self.sources))


@dataclass(frozen=True)
class Junk:
    """These rows get no class, and are not shown."""

    rows: tuple[int, ...]


@dataclass(frozen=True)
class RestoreJunk:
    """Reverses earlier `Junk` entries for these rows."""

    rows: tuple[int, ...]


@dataclass(frozen=True)
class SetAside:
    """One annotator's answers do not count, neither earlier nor later ones."""

    by: str


@dataclass(frozen=True)
class Open:
    """The model takes a row to be of this class, which begins here if it is new."""

    class_id: int
    row: int


@dataclass(frozen=True)
class Close:
    """The model gives up a class that no person has had a say in."""

    class_id: int


@dataclass(frozen=True)
class Join:
    """Answers joined two named classes. The first was the larger, so its id and name stay."""

    class_id: int
    other_id: int


@dataclass(frozen=True)
class Basis:
    """The main directions and the inducing points are those of the pool's first `count` rows."""

    count: int
    width: int | None = None  # of the features


@dataclass(frozen=True)
class Metric:
    """Distances are learned from these rows, their classes and the chance that those are right."""

    rows: tuple[int, ...]
    classes: tuple[int, ...]
    probabilities: tuple[float, ...]
    evidence_count: int  # the answers and labels at the time
    block_widths: tuple[int, ...] = ()  # the `feature_blocks` that the weights are for
    block_weights: tuple[float, ...] = ()


@dataclass(frozen=True)
class Weights:
    """(annotator, weight) for those whose answers count for less than one."""

    weights: tuple[tuple[str, float], ...]


@dataclass(frozen=True)
class LabelErrors:
    """(source, the share of its labels that are wrong)"""

    rates: tuple[tuple[str | None, float], ...]


@dataclass(frozen=True)
class Advice:
    """Whether to stop answering, and why that changed."""

    stop: bool
    reason: str
    answers: int = field(default=0, compare=False)  # at the time
    answer_cost: float = field(default=0.0, compare=False)


Decision = Rename | SetParent | Merge | Move | Split | Divide | Junk | RestoreJunk | SetAside
ModelEntry = Open | Close | Join | Basis | Metric | Weights | LabelErrors | Advice
Entry = Answer | Label | Name | Decision | ModelEntry

# The stored format: for each `kind`, its class and {stored key: attribute}. The keys are fixed,
# whatever the classes and their attributes are called.
_MOVE_KEYS = {"rows": "rows", "class_id": "class_id", "sources": "sources", "held": "held"}
_SERIALIZATION_TABLE: dict[str, tuple[type[Entry], dict[str, str]]] = {
    "answer": (
        Answer,
        {
            "query": "query",
            "sample": "sample",
            "same": "same",
            "by": "by",
            "format": "format",
            "expected": "expected",
            "skipped": "is_skipped",
            "division": "division",
        },
    ),
    "label": (Label, {"row": "row", "name": "name", "by": "by", "class_id": "class_id"}),
    "name": (Name, {"row": "row", "name": "name"}),
    "rename": (Rename, {"class_id": "class_id", "name": "name"}),
    "setparent": (SetParent, {"class_id": "class_id", "name": "name"}),
    "merge": (
        Merge,
        {"class_id": "class_id", "other_id": "other_id", "rows": "rows", "held": "held"},
    ),
    "move": (Move, _MOVE_KEYS),
    "split": (Split, _MOVE_KEYS),
    "divide": (Divide, _MOVE_KEYS | {"classes": "part_ids", "divided": "divided_ids"}),
    "junk": (Junk, {"rows": "rows"}),
    "restorejunk": (RestoreJunk, {"rows": "rows"}),
    "setaside": (SetAside, {"by": "by"}),
    "open": (Open, {"class_id": "class_id", "row": "row"}),
    "close": (Close, {"class_id": "class_id"}),
    "join": (Join, {"class_id": "class_id", "other_id": "other_id"}),
    "basis": (Basis, {"count": "count", "width": "width"}),
    "metric": (
        Metric,
        {
            "rows": "rows",
            "classes": "classes",
            "chances": "probabilities",
            "known": "evidence_count",
            "block_widths": "block_widths",
            "block_weights": "block_weights",
        },
    ),
    "weights": (Weights, {"weights": "weights"}),
    "labelerrors": (LabelErrors, {"rates": "rates"}),
    "advice": (
        Advice,
        {"stop": "stop", "reason": "reason", "answers": "answers", "answer_cost": "answer_cost"},
    ),
}
_EXPECTATION_KEYS = {
    "chance": "probability",
    "about_group": "is_group",
    "features": "features",
    "options": "options",
    "probe": "probe",
}
_KIND_BY_TYPE = {entry_type: kind for kind, (entry_type, _) in _SERIALIZATION_TABLE.items()}
_ROW_FIELDS = ("query", "sample", "row")


def get_referenced_rows(entry: Entry) -> tuple[int, ...]:
    single = (getattr(entry, name) for name in _ROW_FIELDS if hasattr(entry, name))
    held = (row for row, _ in getattr(entry, "held", None) or ())
    return (*single, *getattr(entry, "rows", ()), *held)


def to_json(entry: Entry, item: Callable[[int], Any] = int) -> dict[str, Any]:
    """Serialize `entry` to plain values, with `item(row)` in place of each row."""
    kind = _KIND_BY_TYPE[type(entry)]
    values = _read_attributes(entry, _SERIALIZATION_TABLE[kind][1])
    values |= {name: item(values[name]) for name in _ROW_FIELDS if name in values}
    if "rows" in values:
        values["rows"] = [item(row) for row in values["rows"]]
    if values.get("held"):
        values["held"] = [(item(row), class_id) for row, class_id in values["held"]]
    if values.get("expected"):
        values["expected"] = _read_attributes(values["expected"], _EXPECTATION_KEYS)
    for name in ("skipped", "division"):
        if not values.get(name):
            values.pop(name, None)
    return {"kind": kind, **values}


def from_json(stored: dict[str, Any], row: Callable[[Any], int | None] = int) -> Entry | None:
    """Deserialize an entry, with `row(item)` in place of each item.

    Items without a row are dropped from lists. Returns None if the entry needs such an item.
    """
    values = dict(stored)
    entry_type, attribute_by_key = _SERIALIZATION_TABLE[values.pop("kind")]
    for name in values.keys() & _ROW_FIELDS:
        values[name] = row(values[name])
        if values[name] is None:
            return None
    if "rows" in values:
        rows = values["rows"] = [row(item) for item in values["rows"]]
        for name in values.keys() & {"rows", "classes", "chances"}:
            values[name] = [v for v, at in zip(values[name], rows, strict=True) if at is not None]
    if values.get("held"):
        held = ((row(item), class_id) for item, class_id in values["held"])
        values["held"] = [pair for pair in held if pair[0] is not None]
    if expected := values.get("expected"):
        values["expected"] = Expectation(**_to_arguments(expected, _EXPECTATION_KEYS))
    return entry_type(**_to_arguments(values, attribute_by_key))


def dumps(log: Mapping[Hashable, Entry]) -> str:
    """A learner's log as JSON. A key that is neither text nor a whole number becomes text."""
    entries = [
        [key if type(key) in (str, int) else f"entry:{uuid4().hex}", to_json(entry)]
        for key, entry in log.items()
    ]
    return json.dumps({"format": FORMAT, "entries": entries}, default=int)


def loads(text: str) -> dict[Hashable, Entry]:
    """The reverse, to be given to `Learner` as `log`."""
    try:
        stored = json.loads(text)
        if stored["format"] > FORMAT:
            raise ValueError(f"it has format {stored['format']}, and this bfal knows {FORMAT}")
        return {key: entry for key, values in stored["entries"] if (entry := from_json(values))}
    except (ValueError, LookupError, TypeError) as error:
        raise ValueError(f"cannot read the log: {error}") from None


def _read_attributes(instance: object, attribute_by_key: dict[str, str]) -> dict[str, Any]:
    return {key: getattr(instance, attribute) for key, attribute in attribute_by_key.items()}


def _to_arguments(values: dict[str, Any], attribute_by_key: dict[str, str]) -> dict[str, Any]:
    return {attribute_by_key[key]: _lists_to_tuples(value) for key, value in values.items()}


def _lists_to_tuples(value: Any) -> Any:
    return tuple(map(_lists_to_tuples, value)) if isinstance(value, list | tuple) else value
