"""Read YOLO label files, as Darknet and Ultralytics write them.

A line is a class index, a geometry, and optionally a confidence and a track id. The geometry is a
box (center, width and height), a box followed by keypoints, or a polygon. A line does not say
which, so the layout is inferred from the data set's YAML file and from all lines of a directory.
"""

import posixpath
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from functools import cache
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import yaml

from ml_backend.errors import BfalError
from ml_backend.local.box_files.box import (
    MAX_FILE_BYTES,
    Box,
    BoxFile,
    Precedence,
    build_rectangle,
    iter_parent_directories,
    normalize_label,
    parse_label_parents,
    parse_number,
)
from ml_backend.pool.table_reader import read_class_names, read_text
from ml_backend.pool.unnamed_classes import parse_unnamed_labels

NAME_LISTS = ("classes.txt", "obj.names", "_darknet.labels")
STANDARD_YAML_STEMS = ("data", "dataset")
# Coordinates are fractions of the photo. A rotated box's corners can lie somewhat outside it.
MIN_COORDINATE = -0.5
MAX_COORDINATE = 1.5
# With fewer lines, polygons could pass for boxes with keypoints by coincidence.
MIN_LINES_TO_INFER_KEYPOINTS = 5


class _Line(NamedTuple):
    photo: str
    path: Path
    number: int
    class_index: int
    values: list[float]  # the columns after the class index


class _Config(NamedTuple):
    """What a data set's YAML file or list of names says."""

    names: dict[int, str]
    keypoint_columns: int | None = None
    parents: Mapping[str, str] = {}  # by label
    unnamed: Mapping[str, str] = {}  # the label of each name that is a placeholder


def read_yolo_files(
    directory: Path, photos: Collection[str], min_confidence: float | None
) -> BoxFile:
    """Read the label file of each of `photos`, which are paths relative to `directory`."""
    files_by_directory = defaultdict[str, list[tuple[str, str]]](list)
    for photo in photos:
        if label_path := _find_label_file(directory, photo):
            files_by_directory[posixpath.dirname(label_path)].append((photo, label_path))

    read_config = cache(lambda parent: _read_config(directory / parent))
    boxes: dict[str, list[Box]] = {}
    for files in files_by_directory.values():
        configs = map(read_config, iter_parent_directories(files[0][1]))
        config = next(filter(None, configs), _Config({}))
        lines = [line for photo, path in files for line in _iter_lines(photo, directory / path)]
        keypoint_columns = config.keypoint_columns or _infer_keypoint_columns(lines)
        has_track_ids = keypoint_columns > 0 or _has_track_ids(lines)
        for line in lines:
            box, confidence = _parse_line(line, config.names, keypoint_columns, has_track_ids)
            if confidence >= (min_confidence or 0):
                label = config.unnamed.get(box.label, box.label)
                box = box._replace(label=label, parent=config.parents.get(box.label))
                boxes.setdefault(line.photo, []).append(box)
    return BoxFile(directory, Precedence.YOLO, boxes)


def _find_label_file(directory: Path, photo: str) -> str | None:
    """Return the text file beside `photo`, or at its path with `labels` in place of `images`."""
    sibling = posixpath.splitext(photo)[0] + ".txt"
    head, separator, tail = f"/{sibling}".rpartition("/images/")
    parallel = f"{head}/labels/{tail}".removeprefix("/") if separator else f"labels/{sibling}"
    return next((path for path in (sibling, parallel) if (directory / path).is_file()), None)


def _iter_lines(photo: str, path: Path) -> Iterator[_Line]:
    for number, text in enumerate(read_text(path, MAX_FILE_BYTES).splitlines(), 1):
        if not text.strip():
            continue
        try:
            class_index, *values = map(parse_number, text.split())
            if len(values) < 4 or class_index < 0 or not class_index.is_integer():
                raise ValueError
        except ValueError:
            raise BfalError(
                f"{path}, line {number}: expected a YOLO class index and at least four numbers, "
                f"separated by spaces, got {text[:80]!r}"
            ) from None
        yield _Line(photo, path, number, int(class_index), values)


def _parse_line(
    line: _Line, names: dict[int, str], keypoint_columns: int, has_track_ids: bool
) -> tuple[Box, float]:
    """Return a line's box and its confidence, which is 1 if the line has none."""
    location = f"{line.path}, line {line.number}"
    values = line.values[:4] + line.values[4 + keypoint_columns :]
    if keypoint_columns and len(line.values) - keypoint_columns not in (4, 5, 6):
        raise BfalError(
            f"{location}: `kpt_shape` calls for {5 + keypoint_columns} columns, "
            f"got {1 + len(line.values)}"
        )
    has_track_id = has_track_ids and len(values) > 4 and values[-1].is_integer()
    track_id = str(int(values.pop())) if has_track_id else None
    confidence = values.pop() if len(values) % 2 else 1
    if not 0 <= confidence <= 1:
        raise BfalError(f"{location}: expected a confidence from 0 to 1, got {confidence:g}")
    for value in values:
        if not MIN_COORDINATE <= value <= MAX_COORDINATE:
            raise BfalError(f"{location}: YOLO coordinates range from 0 to 1, got {value:g}")

    label = normalize_label(names.get(line.class_index, str(line.class_index)))
    if len(values) == 4:
        center_x, center_y, width, height = values
        rectangle = build_rectangle(center_x - width / 2, center_y - height / 2, width, height)
        return Box(str(line.number), label, "rectangle", rectangle, track_id), confidence
    points = [[round(100 * x, 4), round(100 * y, 4)] for x, y in batched(values, 2)]
    polygon = {"points": points, "closed": True}
    return Box(str(line.number), label, "polygon", polygon, track_id), confidence


def _has_track_ids(lines: list[_Line]) -> bool:
    """Return whether a whole number at the end of a line is a track id."""
    last_values = [line.values[-1] for line in lines if len(line.values) > 4]
    if any(value > 1 and value.is_integer() for value in last_values):
        return True
    # Otherwise six values are a box of track 0 or 1, or a triangle that ends on the photo's edge.
    long_lines = [line.values for line in lines if len(line.values) >= 6]
    return bool(long_lines) and all(len(row) == 6 and row[-1] in (0, 1) for row in long_lines)


def _infer_keypoint_columns(lines: list[_Line]) -> int:
    """Return the number of keypoint columns that all `lines` have, or 0 if they are not poses."""
    rows = [line.values for line in lines]
    column_count = min(map(len, rows), default=0) - 4
    # A tracker omits the id of some detections, so lengths can differ by one.
    if column_count < 3 or max(map(len, rows)) > column_count + 5:
        return 0
    triple_columns = column_count - column_count % 3
    has_visibility_flags = all(set(row[6 : 4 + triple_columns : 3]) <= {0, 1, 2} for row in rows)
    if has_visibility_flags and (column_count % 3 == 0 or triple_columns > 6):
        return triple_columns
    if column_count > 6 and len(rows) >= MIN_LINES_TO_INFER_KEYPOINTS:
        for dimension in (3, 2):
            keypoint_columns = column_count - column_count % dimension
            if _contain_keypoints([row[: 4 + keypoint_columns] for row in rows], dimension):
                return keypoint_columns
    return 0


def _contain_keypoints(rows: list[list[float]], dimension: int) -> bool:
    """Return whether each row starts with a box in the photo that holds most of its keypoints."""
    tolerance = 0.05
    # A contour's second vertex, read as a width and a height, is close to its first.
    if all(max(abs(row[0] - row[2]), abs(row[1] - row[3])) < tolerance for row in rows):
        return False
    for center_x, center_y, width, height, *keypoints in rows:
        if max(abs(center_x - 0.5) + width / 2, abs(center_y - 0.5) + height / 2) > 0.5 + tolerance:
            return False
        is_inside = [
            max(abs(x - center_x) - width / 2, abs(y - center_y) - height / 2) < tolerance
            for x, y, *_ in batched(keypoints, dimension)
            if x or y  # an invisible keypoint is at the origin
        ]
        if sum(is_inside) < 0.7 * len(is_inside):
            return False
    return True


def _read_config(directory: Path) -> _Config | None:
    """Read the class names and keypoint layout in `directory`, or return None if it has neither."""
    paths = sorted([*directory.glob("[!.]*.yaml"), *directory.glob("[!.]*.yml")])
    standard_paths = [path for path in paths if path.stem in STANDARD_YAML_STEMS]
    configs = {path: _read_yaml(path) for path in standard_paths[:1] or paths}
    candidates = [(path, config) for path, config in configs.items() if config]
    config = candidates[0][1] if candidates else None
    for name in NAME_LISTS:
        if (directory / name).is_file():
            return (config or _Config({}))._replace(names=read_class_names(directory / name))
    for path, other in candidates[1:]:
        if other != config:
            raise BfalError(
                f"{candidates[0][0]} and {path} list different classes: "
                "rename the one that applies to data.yaml"
            )
    if standard_paths and not config:
        raise BfalError(f"{standard_paths[0]} is not YAML with a list of `names`")
    return config


def _read_yaml(path: Path) -> _Config | None:
    """Read a data set's YAML file, or return None if `path` is some other YAML file."""
    text = read_text(path, MAX_FILE_BYTES)
    try:
        document = yaml.load(text, yaml.BaseLoader)
    except yaml.YAMLError as error:
        if "names:" not in text:
            return None
        raise BfalError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not (isinstance(document, dict) and "names" in document):
        return None
    match document.get("kpt_shape"):
        case None:
            parents = parse_label_parents(document)
            return _Config(read_class_names(path), None, parents, parse_unnamed_labels(document))
        case [str(count), "2" | "3" as dimension] if count.isdecimal():
            return _Config(read_class_names(path), int(count) * int(dimension))
        case other:
            raise BfalError(f"{path}: `kpt_shape` must be [keypoints, 2 or 3], got {other}")
