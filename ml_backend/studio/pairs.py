"""Serialize pages as Label Studio tasks, and parse those tasks and their annotations.

A task's data holds everything needed to rebuild its answers from Label Studio alone.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from ml_backend.json_objects import Json
from ml_backend.studio.templates import build_choice_attributes

Verdict = Literal["yes", "no", "unsure", "invalid", "skipped", "careless"]

# Names of the control tags in label_config/.
ANSWER_TAG = "same"
PICKER_TAG = "picked_class"
NAME_TAG = "typed_class"
# The key in a task's `meta` that holds the reason for its withdrawal.
WITHDRAWN = "withdrawn by bfal"

CHOICES: tuple[Verdict, ...] = ("yes", "no", "unsure")
# A browser sends a choice's alias, but an API client may send the value that the template shows.
_VERDICT_BY_CHOICE: dict[str, Verdict] = {
    "yes": "yes",
    "no": "no",
    "unsure": "unsure",
    "not sure": "unsure",
}
MAX_EXAMPLES = 3
MAX_TILES = 18  # including attention checks
TILE_VERSION = 2
MERGE_NOTICE = "Look closely: Yes merges two groups of images"
# The keys of the fields of `Tile` in task data.
_TILE_KEYS = ("query", "sample", "kind", "query_item", "sample_item", "sure", "version")


class Tile(NamedTuple):
    """One question about two items, as it is queued, sent and stored.

    Attributes:
        query, sample: the ids of the source images that showed the items when it was asked.
        expected: the correct answer of an attention check, or None for a real question.
        version: selects how the marks on a sheet are interpreted.
    """

    query: int
    sample: int
    kind: str
    query_item: str
    sample_item: str
    expected: bool | None = None
    version: int = 1


@dataclass(frozen=True)
class PairTask:
    """One page for an annotator: a pair, or a lineup or sheet with a tile for each question.

    Attributes:
        id: a random id that identifies the page, whichever task id Label Studio gives it.
        query, sample, kind, query_item, sample_item: the first question, as in `Tile`.
        shown: the URL of each displayed item, once sent. A data URL is cut to its scheme.
    """

    id: str
    query: int
    sample: int
    kind: str = "image"
    query_item: str | None = None
    sample_item: str | None = None
    shown: Mapping[str, str] = field(default_factory=dict, compare=False)
    format: str = "pair"
    tiles: tuple[Tile, ...] = ()

    @property
    def questions(self) -> list[Tile]:
        """The page's questions in display order, without attention checks."""
        if not self.tiles:
            return [Tile(self.query, self.sample, self.kind, *self.items)]
        return [tile for tile in self.tiles if tile.expected is None]

    @property
    def items(self) -> tuple[str, str]:
        """The query item and the sample item of the first question."""
        return (
            self.query_item or get_task_alias(self.query),
            self.sample_item or get_task_alias(self.sample),
        )


class Reply(NamedTuple):
    """The parsed content of an annotation.

    Attributes:
        class_name: the class that was picked or typed for the query.
        verdicts: for a lineup or a sheet, "y", "n" or "u" for each question that was read.
    """

    verdict: Verdict
    class_name: str | None = None
    verdicts: str | None = None


def get_task_alias(task_id: int) -> str:
    """Return the item name for a task that carries no items. The pool resolves the alias."""
    return f"task:{task_id}"


def build_pair_data(
    pair: PairTask,
    query_url: str,
    sample_url: str,
    *,
    example_urls: Sequence[str] = (),
    example_items: Sequence[str] = (),
    instruction: str = "",
    sample_name: str | None = None,
    class_names: Sequence[str] = (),
    progress: str = "",
) -> Json:
    """Return the task data for the first question of `pair`. `class_names` fill the picker.

    A recheck or an audit looks like any other question, so that it is answered the same way.
    """
    return {
        "query": query_url,
        "sample": sample_url,
        "examples": list(example_urls[:MAX_EXAMPLES]),
        "notice": MERGE_NOTICE if pair.kind == "classes" else "",
        "query_caption": "This image",
        "sample_caption": f"Class: {sample_name}" if sample_name else "Compare with",
        "instruction": instruction,
        "progress": progress,
        "classes": [build_choice_attributes(name) for name in class_names],
        "pair_id": pair.id,
        "query_task": pair.query,
        "sample_task": pair.sample,
        "query_item": pair.query_item,
        "sample_item": pair.sample_item,
        "example_items": list(example_items[:MAX_EXAMPLES]),
        "kind": pair.kind,
    }


def build_region_data(side: str, image_id: int, task_id: int, region_id: str | None) -> Json:
    """Return the additional task data for a region on `side`, "query" or "sample".

    `image_id` is the region's id in the pool. The result is empty if `region_id` is None.
    """
    if region_id is None:
        return {}
    return {f"{side}_task": task_id, f"{side}_region": region_id, f"{side}_image": image_id}


def build_page_data(format: str, tiles: Sequence[Tile], shown: Mapping[str, str]) -> Json:
    """Return the additional task data from which a lineup or a sheet is parsed back."""
    return {
        "format": format,
        "tiles": [dict(zip(_TILE_KEYS, tile, strict=True)) for tile in tiles],
        "shown": truncate_data_urls(shown),
    }


def truncate_data_urls(urls: Mapping[str, str]) -> dict[str, str]:
    """Return `urls` with each data URL cut to its scheme, since it can hold a whole image."""
    return {item: "data:" if url.startswith("data:") else url for item, url in urls.items()}


def parse_pair_task(data: object) -> PairTask | None:
    """Return the page in a task's data, or None for a task that bfal did not create."""
    if not isinstance(data, dict):
        return None
    if {"query_image", "sample_image"} <= data.keys():
        data = data | {"query_task": data["query_image"], "sample_task": data["sample_image"]}
    match data:
        case {
            "pair_id": str(pair_id),
            "query_task": int(query),
            "sample_task": int(sample),
            "kind": str(kind),
        } if query != sample:
            page = PairTask(pair_id, query, sample, kind)
        case _:
            return None
    items = _parse_strings([data.get("query_item"), data.get("sample_item")])
    if not items:
        return page
    page = replace(page, query_item=items[0], sample_item=items[1])
    if "tiles" in data:
        return _parse_tiled_page(page, data)
    items += _parse_strings(data.get("example_items"))
    urls = _parse_strings([data.get("query"), data.get("sample")])
    urls += _parse_strings(data.get("examples"))
    return replace(page, shown=truncate_data_urls(dict(zip(items, urls, strict=False))))


def parse_withdrawal_reason(task: Json) -> str | None:
    """Return the reason that bfal wrote into `task` when it closed it, or None."""
    match task:
        case {"is_labeled": True, "meta": dict(meta)} if isinstance(meta.get(WITHDRAWN), str):
            return str(meta[WITHDRAWN])
    return None


def parse_reply(annotation: Json) -> Reply:
    """Parse an annotation of a pair. Label Studio accepts any result, so all of it is checked."""
    if annotation.get("was_cancelled"):
        return Reply("skipped")
    result = annotation.get("result") or []
    if not isinstance(result, list):
        return Reply("invalid")
    choices = get_result_values(result, ANSWER_TAG)
    if not choices:
        # One-key answers work only if the project accepts an empty annotation.
        return Reply("unsure", parse_class_name(result))
    if len(choices) == 1 and (verdict := _VERDICT_BY_CHOICE.get(str(choices[0]).lower())):
        return Reply(verdict, parse_class_name(result))
    return Reply("invalid")


def parse_class_name(result: list[Any]) -> str | None:
    """Return the class name that was typed or picked in an annotation's `result`, or None."""
    paths = get_result_values(result, PICKER_TAG, "taxonomy")
    names = get_result_values(result, NAME_TAG, "text")
    names += [path[-1] for path in paths if path and isinstance(path, list)]
    normalized_names = (" ".join(name.split()) for name in names if isinstance(name, str))
    return next(filter(None, normalized_names), None)


def get_result_values(result: list[Any], tag: str, field: str = "choices") -> list[Any]:
    """Return all values of `field` that the control named `tag` has in an annotation's `result`."""
    values: list[Any] = []
    for item in result:
        match item:
            case {"from_name": name, "value": dict(value)} if name == tag and field in value:
                values += value[field] if isinstance(value[field], list) else [value[field]]
    return values


def _parse_tiled_page(page: PairTask, data: Json) -> PairTask | None:
    """Return `page` with the format and tiles in `data`, or None if those are malformed."""
    match data:
        case {"format": "lineup" | "sheet" as format, "tiles": list(values), "shown": dict(shown)}:
            tiles = tuple(filter(None, map(_parse_tile, values)))
            page = replace(page, shown=shown, format=format, tiles=tiles)
            has_valid_tiles = 0 < len(tiles) == len(values) <= MAX_TILES
            if has_valid_tiles and page.questions and _parse_strings(list(shown.values())):
                return page
    return None


def _parse_tile(value: object) -> Tile | None:
    match value:
        case {
            "query": int(query),
            "sample": int(sample),
            "kind": str(kind),
            "query_item": str(query_item),
            "sample_item": str(sample_item),
            "sure": bool() | None as expected,
            **other_fields,
        }:
            version = TILE_VERSION if other_fields.get("version") == TILE_VERSION else 1
            return Tile(query, sample, kind, query_item, sample_item, expected, version)
    return None


def _parse_strings(values: object) -> list[str]:
    """Return a copy of `values` if it is a list of strings, and an empty list otherwise."""
    if isinstance(values, list) and all(isinstance(value, str) for value in values):
        return list(values)
    return []
