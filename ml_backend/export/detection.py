"""Labelled regions as data sets for object detection, in the COCO and YOLO formats."""

import json
import posixpath
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from bfal_core.arrays import IndexArray
from ml_backend.errors import BfalError
from ml_backend.export.image_dataset import (
    MAX_FILE_NAME_BYTES,
    choose_extension,
)
from ml_backend.export.labels import (
    LabelFilter,
    LabelLookup,
    Photo,
    get_photo_metadata,
    get_photo_split,
)
from ml_backend.export.originals import map_in_threads
from ml_backend.export.streaming import stream_json_array, stream_zip
from ml_backend.export.template import NO_PARENTS, Parents
from ml_backend.images.decode import encode_for_training
from ml_backend.images.shapes import Point, clip_to_image, compute_area, get_bounds
from ml_backend.json_objects import Json, replace_surrogates
from ml_backend.pool.regions import Region
from ml_backend.pool.unnamed_classes import UNNAMED_KEY

# Lists the photos of a YOLO export that could not be fetched.
MISSING_PHOTOS_FILE = "missing.txt"
# After this many failed fetches in a row, the remaining photos are listed without a fetch.
MAX_CONSECUTIVE_FAILURES = 20
_VALIDATION_FRACTION = 0.2  # of the photos of a YOLO export that has no split
# Directory names such as `train`, `valid` or `val2017`, by their key in `data.yaml`.
_SPLIT_DIRECTORY = re.compile(r"(train|val|test)(?:ing|id|idation)?\d*", re.IGNORECASE)
# A leading dot hides a file from loaders, and ".." would leave the archive.
_UNSAFE_CHARACTERS = re.compile(r"^\.|[\x00-\x1f\\\ud800-\udfff]")

PathGetter = Callable[[str], str]
# Returns an id for each row of the pool, which the regions of near-duplicate photos share.
GroupFinder = Callable[[], IndexArray]


def iter_detection_photos(
    regions: Iterable[Region], lookup: LabelLookup, label_filter: LabelFilter
) -> Iterator[Photo | None]:
    """Yield each photo's objects, or None if one lacks a class or does not pass `label_filter`.

    A detector would learn such an object as background. Junk and empty shapes are not objects.
    """
    for photo in lookup.iter_photos(regions):
        objects = [
            (region, label)
            for region, label in photo
            if region.row not in lookup.snapshot.junk and not region.shape.invalid_reason
        ]
        is_complete = all(
            label.class_id is not None and region.size and label_filter.accepts_label(label)
            for region, label in objects
        )
        if objects:
            yield objects if is_complete else None


def stream_coco(
    photos: Iterable[Photo],
    class_names: Sequence[str],
    get_path: PathGetter,
    parents: Parents = NO_PARENTS,
    unnamed: Sequence[str] = (),
) -> Iterator[bytes]:
    """Encode `photos` as a COCO file, with coordinates in pixels of the upright photo.

    `unnamed` are the placeholders among `class_names`.
    """
    category_ids = {name: number for number, name in enumerate(class_names, 1)}
    images: list[Json] = []

    def iter_annotations() -> Iterator[Json]:
        for photo in photos:
            first_region = photo[0][0]
            width, height = first_region.size or (0, 0)
            image: Json = {"id": first_region.task_id, "file_name": get_path(first_region.url)}
            image |= {"width": width, "height": height}
            if split := get_photo_split(photo):
                image["split"] = split
            if metadata := get_photo_metadata(photo):
                image["metadata"] = metadata
            images.append(image)
            for region, label in photo:
                points = [
                    (round(x * width / 100, 2), round(y * height / 100, 2))
                    for x, y in _get_outline(region)
                ]
                left, top, right, bottom = get_bounds(points)
                yield {
                    "id": region.image,
                    "image_id": region.task_id,
                    "category_id": category_ids[label.display_name],
                    "bbox": [left, top, round(right - left, 2), round(bottom - top, 2)],
                    # Even for an upright box, since pycocotools cannot convert an empty list.
                    "segmentation": [[coordinate for point in points for coordinate in point]],
                    "area": round(compute_area(points), 2),
                    "iscrowd": 0,
                    "region_id": region.id,
                    "confidence": label.confidence,
                    "source": label.source,
                } | ({"track_id": region.track_id} if region.track_id else {})

    yield b'{"info":{"description":"Labelled with bfal"},"licenses":[],"annotations":'
    yield from stream_json_array(iter_annotations())
    # pycocotools needs the key in all categories or none. In COCO, one without a parent is its own.
    categories = [
        {"id": number, "name": name}
        | ({"supercategory": parents.get(name, name)} if parents else {})
        for name, number in category_ids.items()
    ]
    if unnamed:
        yield f',"{UNNAMED_KEY}":{json.dumps(unnamed)}'.encode()
    yield f',"images":{json.dumps(images)},\n"categories":{json.dumps(categories)}}}\n'.encode()


def stream_yolo(
    photos: Iterable[Photo],
    class_names: Sequence[str],
    get_path: PathGetter,
    fetch_photo: Callable[[str], bytes],
    find_groups: GroupFinder,
    parents: Parents = NO_PARENTS,
    unnamed: Sequence[str] = (),
) -> Iterator[bytes]:
    """Encode `photos` as a zip of `images/`, `labels/`, `classes.txt` and `data.yaml`.

    Args:
        find_groups: called only if the photos have no split, to choose those for validation.
        unnamed: the placeholders among `class_names`.
    """
    details: Json = {"supercategories": dict(parents), UNNAMED_KEY: list(unnamed)}
    files = _iter_yolo_files(photos, class_names, get_path, fetch_photo, find_groups, details)
    return stream_zip(((name, [content]) for name, content in files), compress=False)


def _iter_yolo_files(
    photos: Iterable[Photo],
    class_names: Sequence[str],
    get_path: PathGetter,
    fetch_photo: Callable[[str], bytes],
    find_groups: GroupFinder,
    details: Json,
) -> Iterator[tuple[str, bytes]]:
    """Yield each file's name and content. `data.yaml` gets the non-empty values of `details`."""
    class_indices = {name: index for index, name in enumerate(class_names)}
    yield "classes.txt", "".join(f"{name}\n" for name in class_names).encode()
    used_stems: dict[str, str] = {}  # by their case-folded form
    row_by_path: dict[str, int] = {}  # the row of each photo's first region
    missing = []
    for photo, file in _iter_photo_files(photos, fetch_photo):
        first_region = photo[0][0]
        path = get_path(first_region.url)
        stem = _get_yolo_stem(path, get_photo_split(photo))
        while stem.casefold() in used_stems:
            stem += f"-{first_region.task_id}"
        used_stems[stem.casefold()] = stem
        lines = (
            _format_yolo_line(region, class_indices[label.display_name]) for region, label in photo
        )
        yield f"labels/{stem}.txt", "".join(lines).encode()
        if isinstance(file, BfalError):
            missing.append(f"images/{stem}: {file}\n")
        else:
            content, format_extension = file
            photo_path = f"images/{stem}{choose_extension(path, format_extension)}"
            row_by_path[photo_path] = first_region.row or 0
            yield photo_path, content
    if missing:
        yield MISSING_PHOTOS_FILE, replace_surrogates("".join(missing)).encode()
    config: Json = _find_split_directories(used_stems.values())
    if not config:
        for split, paths in _split_photo_paths(row_by_path, find_groups()).items():
            config[split] = f"{split}.txt"
            yield f"{split}.txt", "".join(f"./{path}\n" for path in paths).encode()
    config["names"] = list(class_names)
    config |= {key: value for key, value in details.items() if value}
    # JSON values are valid YAML, and their quotes keep a name such as "no" a string.
    lines = (f"{key}: {json.dumps(value, ensure_ascii=False)}\n" for key, value in config.items())
    yield "data.yaml", "".join(lines).encode()


def _iter_photo_files(
    photos: Iterable[Photo], fetch_photo: Callable[[str], bytes]
) -> Iterator[tuple[Photo, tuple[bytes, str] | BfalError]]:
    """Yield each photo in order, with the result of `encode_for_training` or the error."""
    failure_count = 0

    def fetch_file(photo: Photo) -> tuple[Photo, tuple[bytes, str] | BfalError]:
        nonlocal failure_count
        if failure_count >= MAX_CONSECUTIVE_FAILURES:
            return photo, BfalError("not fetched, after the failures above")
        try:
            file = encode_for_training(fetch_photo(photo[0][0].url))
        except BfalError as error:
            failure_count += 1
            return photo, error
        failure_count = 0
        return photo, file

    return map_in_threads(fetch_file, photos)


def _get_yolo_stem(path: str, split: str | None) -> str:
    """Return the photo's path below `images/` and `labels/`, without an extension."""
    *directories, name = posixpath.splitext(path)[0].split("/")
    # Ultralytics finds a photo's labels by replacing the last `images` in its path.
    parts = [part for part in (split, *directories) if part and part != "images"]
    return "/".join(
        _UNSAFE_CHARACTERS.sub("_", part).encode()[:MAX_FILE_NAME_BYTES].decode(errors="ignore")
        for part in (*parts, name or "_")
    )


def _find_split_directories(stems: Iterable[str]) -> dict[str, str | list[str]]:
    """Return the `train`, `val` and `test` entries of `data.yaml`.

    If every photo is below a directory that is named after a split, these are the entries, which
    covers both bfal's splits and those of an imported data set. Otherwise there are none.
    """
    directories = defaultdict[str, set[str]](set)
    for directory in set(map(posixpath.dirname, stems)):
        parts = ["images", *directory.split("/")]
        for length, part in enumerate(parts, 1):
            if match := _SPLIT_DIRECTORY.fullmatch(part):
                directories[match[1].lower()].add("/".join(parts[:length]))
                break
        else:
            return {}
    if not directories:
        return {}
    # Ultralytics requires `train` and `val`. Held-out photos never stand in for `train`.
    directories["train"] = directories["train"] or {"images/train"}
    directories["val"] = directories["val"] or directories["test"] or directories["train"]
    return {
        key: sorted(paths) if len(paths) > 1 else min(paths)
        for key in ("train", "val", "test")
        if (paths := directories[key])
    }


def _split_photo_paths(row_by_path: Mapping[str, int], groups: IndexArray) -> dict[str, list[str]]:
    """Divide the paths into `train` and `val`, keeping each of the (n,) `groups` of rows in one.

    The hash of a group's first path decides, so that later exports agree. Ultralytics requires
    both splits, so they overlap if there is only one group.
    """
    paths_by_group = defaultdict[int, list[str]](list)
    for path, row in row_by_path.items():
        paths_by_group[groups.item(row)].append(path)
    ordered = sorted(
        (zlib.crc32(paths[0].encode()) / 2**32, paths) for paths in paths_by_group.values()
    )
    count = sum(value < _VALIDATION_FRACTION for value, _ in ordered)
    count = max(min(count, len(ordered) - 1), 1)
    splits = {"train": ordered[count:] or ordered, "val": ordered[:count]}
    return {name: [path for _, paths in part for path in paths] for name, part in splits.items()}


def _format_yolo_line(region: Region, class_index: int) -> str:
    """Return the class, centre and size of the region's upright bounding box, in fractions."""
    left, top, right, bottom = get_bounds(_get_outline(region))
    percentages = ((left + right) / 2, (top + bottom) / 2, right - left, bottom - top)
    return " ".join([str(class_index), *(f"{value / 100:.6f}" for value in percentages)]) + "\n"


def _get_outline(region: Region) -> list[Point]:
    """Return the region's outline within its photo, in percent of the photo's size."""
    return clip_to_image(region.shape.with_image_size(region.size or (1, 1)).outline)
