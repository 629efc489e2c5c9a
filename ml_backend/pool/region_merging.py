"""Merge the regions in a task's annotations and predictions into one region per object.

Predictions are applied first, and then annotations in the order of their last update. An annotation
that started as a copy overrides what it was copied from: a region that it lacks was deleted, and
one that it moved or relabeled takes the new geometry or label. Independent annotations add up.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from typing import NamedTuple

from ml_backend.images.shapes import GEOMETRY_FIELDS, MIN_SAME_OBJECT_IOU, Shape, compute_iou
from ml_backend.json_objects import Json, replace_surrogates
from ml_backend.studio.class_tags import BFAL_RESULT_MARKER
from ml_backend.studio.predictions import FILE_VERSION, MODEL_VERSION
from ml_backend.studio.templates import ImageTags

# Label Studio's `include` also filters the fields within annotations and predictions.
TASK_FIELDS = (
    *("annotations", "predictions", "result", "was_cancelled", "ground_truth", "model_version"),
    *("parent_prediction", "parent_annotation", "completed_by", "created_at", "updated_at"),
)
_RESULT_FIELDS = (
    *("type", "from_name", "to_name", "item_index"),
    *("original_width", "original_height", "image_rotation"),
)
_VALUE_FIELDS = {"closed", *(name for names in GEOMETRY_FIELDS.values() for name in names)}
# Appended to a region id until it is unique within the task.
_ID_SUFFIX = "+"


@dataclass(frozen=True)
class MergedRegion:
    """One object. An entry of a label list maps control names to their values in one source."""

    id: str
    shape: Shape
    result: Json  # the geometry as a Label Studio result, with any `track_id` in its `meta`
    human_labels: list[Json]
    predicted_labels: list[Json]


@dataclass(eq=False)
class _Source:
    """An annotation or a prediction."""

    fields: Json
    results: list[Json]  # those about the pool's image
    is_prediction: bool

    @cached_property
    def is_human(self) -> bool:
        """False also for bfal's prediction after Label Studio converted it to an annotation."""
        is_unreviewed = self.results and all(BFAL_RESULT_MARKER in r for r in self.results)
        return not (self.is_prediction or is_unreviewed)

    @cached_property
    def is_copy(self) -> bool:
        """Whether it started from another source. That shows in `origin` if the parent is gone."""
        has_parent = self.fields.get("parent_prediction") or self.fields.get("parent_annotation")
        return bool(has_parent) or any(map(_is_from_prediction, self.results))

    @cached_property
    def region_ids(self) -> set[str]:
        return {version.id for version in self.versions}

    @cached_property
    def versions(self) -> list[_Version]:
        return list(_iter_versions(self))

    @cached_property
    def created_at(self) -> float:
        return _parse_time(self.fields.get("created_at"))

    @cached_property
    def updated_at(self) -> float:
        return _parse_time(self.fields.get("updated_at"))


class _Version(NamedTuple):
    """A region as one source has it."""

    source: _Source
    region: MergedRegion
    is_from_prediction: bool

    @property
    def id(self) -> str:
        return self.region.id.rstrip(_ID_SUFFIX)


@dataclass(eq=False)
class _Object:
    """The versions of one object that no later one has overridden, oldest first."""

    versions: list[_Version] = field(default_factory=list)
    history: list[_Version] = field(default_factory=list)  # with the overridden ones

    def add_version(self, version: _Version) -> None:
        self.versions = [old for old in self.versions if not _overrides_version(version, old)]
        self.versions.append(version)
        self.history.append(version)

    def get_main_version(self) -> _Version:
        """Return the version whose geometry counts: the ground truth, or the first annotator's."""
        human = [version for version in self.versions if version.source.is_human]
        if not human:
            return self.versions[0]
        first = min(
            human, key=lambda v: (not v.source.fields.get("ground_truth"), v.source.fields["id"])
        )
        return next(version for version in reversed(human) if _is_same_region(version, first))


def merge_task_regions(task: Json, image_tags: ImageTags) -> list[MergedRegion]:
    """Return one region, with a unique id, for each object on the image that `image_tags` show."""
    annotations = [
        _Source(fields, image_tags.filter_results(fields.get("result")), is_prediction=False)
        for fields in task.get("annotations", ())
        if not fields.get("was_cancelled")
    ]
    predictions = [
        _Source(fields, image_tags.filter_results(fields.get("result")), is_prediction=True)
        for fields in sorted(task.get("predictions", ()), key=lambda fields: -fields["id"])
    ]
    annotations.sort(
        key=lambda a: (a.is_human, bool(a.fields.get("ground_truth")), a.updated_at, a.fields["id"])
    )
    parents = {("parent_prediction", source.fields["id"]): source for source in predictions}
    parents |= {("parent_annotation", source.fields["id"]): source for source in annotations}

    objects: list[_Object] = []
    for source in [*(p for p in predictions if not _is_written_by_bfal(p)), *annotations]:
        keys = ((key, source.fields.get(key)) for key in ("parent_annotation", "parent_prediction"))
        parent = next((parents[key] for key in keys if key in parents), None)
        objects = _apply_source(objects, source, parent)

    objects.sort(key=lambda obj: not obj.get_main_version().source.is_human)
    regions: dict[str, MergedRegion] = {}
    for region in map(_merge_versions, objects):
        while region.id in regions:
            region = replace(region, id=region.id + _ID_SUFFIX)
        regions[region.id] = region
    return list(regions.values())


def _apply_source(objects: list[_Object], source: _Source, parent: _Source | None) -> list[_Object]:
    """Return `objects` with the regions that `source` adds, and without those that it deleted."""
    matches = _match_versions(objects, source, parent)
    matched = set(matches.values())
    deleted: set[_Object] = set()
    if source.is_human:
        related = {v.source for obj in objects for v in obj.history if v.id in source.region_ids}
        deleted = {
            obj
            for obj in objects
            if obj not in matched and _was_deleted(obj, source, parent, related)
        }
    remaining = [obj for obj in objects if obj not in deleted]
    for index, version in enumerate(source.versions):
        if index not in matches:
            matches[index] = _Object()
            remaining.append(matches[index])
        matches[index].add_version(version)
    return remaining


def _match_versions(
    objects: list[_Object], source: _Source, parent: _Source | None
) -> dict[int, _Object]:
    """Match the indices of `source.versions` to `objects` one to one: by id, then by overlap."""
    frame_keys = {obj: obj.get_main_version().region.shape.frame_key for obj in objects}
    matches: dict[int, _Object] = {}
    unmatched = dict.fromkeys(objects)

    def assign_best_first(candidates: list[tuple[float, int, _Object]]) -> None:
        for _, index, obj in sorted(candidates, key=lambda candidate: -candidate[0]):
            if index not in matches and obj in unmatched:
                matches[index] = obj
                del unmatched[obj]

    objects_by_id = defaultdict[str, list[tuple[_Object, _Version]]](list)
    for obj in objects:
        for old in obj.history:
            objects_by_id[old.id].append((obj, old))

    def compute_overlap(new: _Version, obj: _Object) -> float:
        return compute_iou(new.region.shape.frame_key, frame_keys[obj])

    # Two models may use the same ids, so the parent's region comes first.
    same_ids = [
        ((old.source is parent) + compute_overlap(new, obj), index, obj)
        for index, new in enumerate(source.versions)
        for obj, old in objects_by_id[new.id]
        if not source.is_prediction and _is_same_region(new, old)
    ]
    assign_best_first(same_ids)
    overlaps = (
        (compute_overlap(new, obj), index, obj)
        for index, new in enumerate(source.versions)
        if index not in matches
        for obj in unmatched
    )
    assign_best_first([overlap for overlap in overlaps if overlap[0] >= MIN_SAME_OBJECT_IOU])
    return matches


def _is_same_region(version: _Version, other: _Version) -> bool:
    """Return whether two versions share an id by descent: unrelated imports can repeat ids."""
    sources = (version.source, other.source)
    is_related = any(source.is_prediction or source.is_copy for source in sources)
    return version.id == other.id and (is_related or version.source is other.source)


def _overrides_version(new: _Version, old: _Version) -> bool:
    """Return whether `new` replaces `old`, rather than being another annotator's vote."""
    if not (new.source.is_human and _is_same_region(new, old)):
        return False
    new_fields = new.source.fields
    old_fields = old.source.fields
    parent_id = new_fields.get("parent_prediction")
    is_sibling = parent_id is not None and parent_id == old_fields.get("parent_prediction")
    return not is_sibling or new_fields.get("completed_by") == old_fields.get("completed_by")


def _was_deleted(
    obj: _Object, annotation: _Source, parent: _Source | None, related: set[_Source]
) -> bool:
    """Return whether the editor showed `obj` to the author of `annotation`, which lacks it.

    `related` are the sources that share a region id with `annotation`.
    """
    first = obj.history[0]
    # The object survives only in a copy, and `annotation` is the original or another copy.
    if first.is_from_prediction and first.source.is_human and first.source in related:
        return True
    if parent is None:
        # The prediction that it was copied from has been deleted, and may have been bfal's.
        sources = [version.source for version in obj.history if version.source in related]
        return annotation.is_copy and any(
            not source.is_copy and source.created_at <= annotation.created_at for source in sources
        )
    if not _is_written_by_bfal(parent):
        return any(version.source is parent for version in obj.history)

    # bfal's prediction has every object that was known when it was written, but it is rewritten in
    # place. What it holds now is what the editor showed only if that has not happened since.
    is_in_parent = any(version.id in parent.region_ids for version in obj.history)
    known_at = min(
        version.source.created_at if version.source.is_prediction else version.source.updated_at
        for version in obj.history
    )
    if known_at > annotation.updated_at:
        return False
    if parent.updated_at <= annotation.updated_at:
        return is_in_parent or known_at <= parent.updated_at
    return not is_in_parent or known_at <= parent.created_at


def _merge_versions(obj: _Object) -> MergedRegion:
    main = obj.get_main_version().region
    label_sources = [version for version in obj.versions if version.source.is_human]
    # A person's label replaces that of a box file.
    if not any(any(version.region.human_labels) for version in label_sources):
        label_sources = obj.versions
    results = (version.region.result for version in obj.history)
    meta = next(({"meta": result["meta"]} for result in results if "meta" in result), {})
    return replace(
        main,
        result=meta | main.result,
        human_labels=[labels for v in label_sources for labels in v.region.human_labels],
        predicted_labels=[labels for v in obj.versions for labels in v.region.predicted_labels],
    )


def _iter_versions(source: _Source) -> Iterator[_Version]:
    # A region's labels can be in further results with the same id.
    labels_by_id = defaultdict[str, Json](dict)
    for result in source.results:
        if not _get_shape_kind(result):
            labels_by_id[str(result.get("id"))] |= _get_labels(result)
    has_human_labels = (
        not source.is_prediction or source.fields.get("model_version") == FILE_VERSION
    )
    for index, result in enumerate(source.results):
        if not (kind := _get_shape_kind(result)):
            continue
        region_id = str(result.get("id") or f"{source.fields['id']}-{index}")
        labels = [labels_by_id[region_id] | _get_labels(result)]
        is_human_label = has_human_labels and BFAL_RESULT_MARKER not in result
        region = MergedRegion(
            replace_surrogates(region_id),
            Shape.from_result_value(kind, result["value"], _get_aspect_ratio(result)),
            _extract_geometry(result, kind),
            human_labels=labels if is_human_label else [],
            predicted_labels=[] if is_human_label else labels,
        )
        yield _Version(source, region, _is_from_prediction(result))


def _extract_geometry(result: Json, kind: str) -> Json:
    """Return the fields of `result` that are needed to write the region back."""
    value_fields = {*_VALUE_FIELDS, f"{kind}labels"}
    geometry = {key: result[key] for key in _RESULT_FIELDS if key in result}
    geometry["value"] = {key: item for key, item in result["value"].items() if key in value_fields}
    match result.get("meta"):
        case {"track_id": str() | int() as track_id}:
            geometry["meta"] = {"track_id": str(track_id)}
    return geometry


def _get_shape_kind(result: Json) -> str | None:
    kind: str = result["type"].lower().removesuffix("labels")
    return kind if kind in GEOMETRY_FIELDS else None


def _get_labels(result: Json) -> Json:
    """Return {control name: value} if `result` holds exactly one label or choice."""
    values = result["value"].get(result["type"].lower())
    return {result["from_name"]: values[0]} if isinstance(values, list) and len(values) == 1 else {}


def _get_aspect_ratio(result: Json) -> float:
    """Return the photo's width over its height, or 1 if `result` has no plausible size."""
    match result.get("original_width"), result.get("original_height"):
        case int(width) | float(width), int(height) | float(height):
            if 0 < width < 1000 * height < 10**6 * width:
                return width / height
    return 1


def _is_from_prediction(result: Json) -> bool:
    return result.get("origin") in ("prediction", "prediction-changed")


def _is_written_by_bfal(source: _Source) -> bool:
    return source.is_prediction and source.fields.get("model_version") == MODEL_VERSION


def _parse_time(text: str | None) -> float:
    return datetime.fromisoformat(text).timestamp() if text else 0
