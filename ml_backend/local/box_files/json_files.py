"""Read COCO files, in the common dialects, and MegaDetector's output."""

import json
import logging
import math
import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from ml_backend.errors import BfalError, ImageError
from ml_backend.images.decode import TRANSPOSING_ORIENTATIONS, ImageHeader, orient_size, read_header
from ml_backend.images.urls import build_photo_url
from ml_backend.json_objects import Json
from ml_backend.local.box_files.box import (
    DEFAULT_LABEL,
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
from ml_backend.pool.name_index import ImageNameIndex
from ml_backend.pool.table_reader import read_text
from ml_backend.pool.unnamed_classes import parse_unnamed_labels

logger = logging.getLogger(__name__)

# For a file that does not recommend a threshold. It is the one for MegaDetector 5.
MEGADETECTOR_THRESHOLD = 0.2
# The EXIF orientations that mirror the x and the y axis, after any exchange of the two.
_MIRRORS_X = (2, 3, 6, 7)
_MIRRORS_Y = (3, 4, 7, 8)
_INVERSE_ORIENTATIONS = {6: 8, 8: 6}


class _Frame(NamedTuple):
    """The coordinate system that a COCO file uses for one photo."""

    size: tuple[int, int]
    orientation: int  # the EXIF orientation that maps it to the photo as displayed


class _PhotoResolver:
    """Maps the file names in a JSON file to photos, as paths relative to `directory`."""

    def __init__(self, directory: Path, photos: Collection[str]) -> None:
        self.directory = directory
        self._photos = photos

    def resolve_names(self, path: Path, names: Collection[str]) -> dict[str, str]:
        """Return the photo for each of the `names` in the JSON file at `path` that has one."""
        parent = path.parent.relative_to(self.directory).as_posix()
        subset = path.stem.rpartition("_")[2]  # "val2017" in instances_val2017.json
        roots = [parent, f"{parent}/images", f"{parent}/data"]
        if path.parent.name.lower() == "annotations":
            roots += [f"{parent}/../{name}" for name in (f"images/{subset}", subset, "images", ".")]
        # All names share one root: a photo that is missing there is not a namesake elsewhere.
        candidates = ({name: f"{root}/{name}" for name in names} for root in roots)
        photos = max(map(self._match_paths, candidates), key=len) or self._search_names(names)
        # Label Studio names each image by its path on the server, and exports it to `images`.
        exported = {name: f"{parent}/images/{PureWindowsPath(name).name}" for name in names}
        if not photos and len(set(exported.values())) == len(exported):
            photos = self._match_paths(exported)
        if 0 < len(photos) < len(set(names)):
            missing = [name for name in names if name not in photos]
            logger.warning(
                "%s: %d images are not there, such as %r", path, len(missing), missing[0]
            )
        return photos

    def _match_paths(self, paths: dict[str, str]) -> dict[str, str]:
        """Keep the entries of `paths` whose value is a photo, in any letter case."""
        photos = {}
        for name, path in paths.items():
            normalized = posixpath.normpath(path.replace("\\", "/"))
            if normalized in self._photos:
                photos[name] = normalized
            elif photo := self._photos_by_folded_path.get(_fold_path(normalized)):
                photos[name] = photo
        return photos

    def _search_names(self, names: Collection[str]) -> dict[str, str]:
        """Match each name with the one photo anywhere in the directory whose path ends with it."""
        paths, index = self._name_index
        numbers = {name: index.find_task(name) for name in names}
        return {name: paths[number - 1] for name, number in numbers.items() if number}

    @cached_property
    def _photos_by_folded_path(self) -> dict[str, str]:
        return {_fold_path(photo): photo for photo in self._photos}

    @cached_property
    def _name_index(self) -> tuple[list[str], ImageNameIndex]:
        paths = list(self._photos)
        urls = map(build_photo_url, paths)
        images = ((number, url, None) for number, url in enumerate(urls, 1))
        return paths, ImageNameIndex(images, self.directory)


def read_json_files(
    directory: Path, photos: Collection[str], min_confidence: float | None
) -> list[BoxFile]:
    """Read the box files beside or above `photos`, or in an `annotations` directory there."""
    parents = {parent for photo in photos for parent in iter_parent_directories(photo)}
    patterns = ("[!.]*.json", "[Aa]nnotations/[!.]*.json")
    paths = {
        path
        for parent in parents
        for pattern in patterns
        for path in (directory / parent).glob(pattern)
    }
    resolver = _PhotoResolver(directory, photos)
    files = []
    for path in sorted(paths):
        match document := _read_document(path):
            case {"images": list(), "detection_categories": dict()}:
                files.append(_read_megadetector(path, document, resolver, min_confidence))
            # COCO-Stuff describes background areas, such as sky, in the format of objects.
            case {"images": _, "annotations": _} if not path.name.startswith("stuff_"):
                files.append(_read_coco(path, document, resolver, min_confidence))
    return files


def _fold_path(path: str) -> str:
    return unicodedata.normalize("NFC", path).casefold()


def _read_document(path: Path) -> Any:
    """Parse the JSON file at `path`, or return None if it cannot be a box file."""
    text = read_text(path, MAX_FILE_BYTES)
    if '"images"' not in text or not ('"annotations"' in text or '"detections"' in text):
        return None
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BfalError(f"{path} is not valid JSON: {error}") from None


def _read_megadetector(
    path: Path, document: Json, resolver: _PhotoResolver, min_confidence: float | None
) -> BoxFile:
    with _report_malformed(path, "`info` or `images`"):
        if min_confidence is None:
            metadata = document.get("info", {}).get("detector_metadata", {})
            threshold = metadata.get("typical_detection_threshold", MEGADETECTOR_THRESHOLD)
            min_confidence = parse_number(threshold)
        photos = resolver.resolve_names(path, [image["file"] for image in document["images"]])
    boxes: dict[str, list[Box]] = {}
    for image in document["images"]:
        if image["file"] not in photos:
            continue
        with _report_malformed(path, image):
            for number, detection in enumerate(image.get("detections") or (), 1):
                category = document["detection_categories"].get(str(detection["category"]))
                if category is None or parse_number(detection["conf"]) < min_confidence:
                    continue
                # The animals are what is left to sort.
                label = DEFAULT_LABEL if category == "animal" else normalize_label(category)
                x, y, width, height = map(parse_number, detection["bbox"])
                box = Box(str(number), label, "rectangle", build_rectangle(x, y, width, height))
                boxes.setdefault(photos[image["file"]], []).append(box)
    return BoxFile(path, Precedence.MEGADETECTOR, boxes)


def _read_coco(
    path: Path, document: Json, resolver: _PhotoResolver, min_confidence: float | None
) -> BoxFile:
    categories = document.get("categories") or ()
    with _report_malformed(path, "`categories`"):
        labels = {str(entry["id"]): normalize_label(str(entry["name"])) for entry in categories}
    parents = parse_label_parents(document)
    unnamed = parse_unnamed_labels(document)
    with _report_malformed(path, "`images`"):
        images = {str(image["id"]): image for image in document["images"]}
        photos = resolver.resolve_names(path, [image["file_name"] for image in images.values()])
    with _report_malformed(path, "`annotations`"):
        entries = list(enumerate(document["annotations"]))

    entries_by_image = defaultdict[str, list[tuple[int, Json]]](list)
    for index, entry in entries:
        with _report_malformed(path, entry):
            image_id = str(entry["image_id"])
            is_in_pool = image_id in images and images[image_id]["file_name"] in photos
            if is_in_pool and _is_object(entry, min_confidence):
                entries_by_image[image_id].append((index, entry))
    photo_by_id = {image_id: photos[images[image_id]["file_name"]] for image_id in entries_by_image}
    photo_paths = {image_id: resolver.directory / photo for image_id, photo in photo_by_id.items()}

    boxes: dict[str, list[Box]] = {}
    for image_id, frame in _find_frames(path, images, photo_paths).items():
        for index, entry in entries_by_image[image_id]:
            with _report_malformed(path, entry):
                label = labels.get(str(entry.get("category_id")), DEFAULT_LABEL)
                box = _build_coco_box(entry, str(entry.get("id", index)), label, frame)
                box = box._replace(label=unnamed.get(label, label), parent=parents.get(label))
                boxes.setdefault(photo_by_id[image_id], []).append(box)

    return BoxFile(path, _get_coco_precedence(path, document), boxes)


def _get_coco_precedence(path: Path, document: Json) -> Precedence:
    if "with bfal" in str(document.get("info")):
        return Precedence.BFAL_EXPORT
    has_keypoints = [bool(entry.get("keypoints")) for entry in document.get("categories") or ()]
    if "keypoints" in path.stem or (has_keypoints and all(has_keypoints)):
        return Precedence.COCO_KEYPOINTS
    return Precedence.COCO_INSTANCES


def _is_object(entry: Json, min_confidence: float | None) -> bool:
    """Return whether a COCO annotation locates one object: no caption, image label or crowd."""
    attributes = _get_attributes(entry)
    # CVAT, which always writes `occluded`, also sets `iscrowd` on the mask of a single object.
    is_cvat_mask = "occluded" in attributes and isinstance(entry.get("segmentation"), dict)
    is_crowd = attributes.get("is_crowd") if is_cvat_mask else int(entry.get("iscrowd") or 0)
    if is_crowd or int(entry.get("ignore") or 0):
        return False
    if min_confidence and parse_number(entry.get("score", 1)) < min_confidence:
        return False
    return bool(entry.get("bbox") or entry.get("bbox_relative") or _get_polygon_numbers(entry))


def _get_attributes(entry: Json) -> Json:
    attributes = entry.get("attributes")
    return attributes if isinstance(attributes, dict) else {}


def _get_polygon_numbers(entry: Json) -> list[float]:
    """Return the x and y coordinates, in turn, of all polygons of a COCO annotation."""
    polygons = entry.get("segmentation")
    if not isinstance(polygons, list):
        return []
    return [parse_number(number) for polygon in polygons for number in polygon]


def _find_frames(
    path: Path, images: dict[str, Json], photo_paths: dict[str, Path]
) -> dict[str, _Frame]:
    """Return the coordinate system of each photo in `photo_paths`, by COCO image id.

    Tools differ in whether they apply EXIF orientation. The declared size of a photo with a
    transposing orientation shows which, and the rest of the file is assumed to follow it.
    """
    headers: dict[str, ImageHeader] = {}
    sizes: dict[str, tuple[int, int]] = {}
    for image_id, photo_path in photo_paths.items():
        image = images[image_id]
        if image.get("width") and image.get("height"):
            with _report_malformed(path, image):
                width, height = (round(parse_number(image[key])) for key in ("width", "height"))
                if min(width, height) < 1:
                    raise ValueError
            sizes[image_id] = (width, height)
        # An unreadable photo keeps its boxes, so that the pool lists it with the cause.
        headers[image_id] = ImageHeader(sizes.get(image_id, (1, 1)), 1, 1)
        with suppress(ImageError):
            headers[image_id] = read_header(photo_path)

    applies_exif = {
        image_id: _is_transposed(size, headers[image_id].size)
        for image_id, size in sizes.items()
        if headers[image_id].metadata_orientation in TRANSPOSING_ORIENTATIONS and size[0] != size[1]
    }
    file_applies_exif = any(applies_exif.values()) if applies_exif else None
    frames = {}
    for image_id, (stored_size, displayed, in_metadata) in headers.items():
        is_applied = applies_exif.get(image_id, file_applies_exif)
        applied = displayed if is_applied is None else in_metadata if is_applied else 1
        expected_size = orient_size(stored_size, applied)
        size = sizes.get(image_id, expected_size)
        if _is_transposed(size, expected_size):
            logger.warning(
                "Skipping the boxes of %s: it is %d x %d pixels, but %s says %d x %d",
                *(photo_paths[image_id], *expected_size, path, *size),
            )
        elif applied == displayed:
            frames[image_id] = _Frame(size, 1)
        elif applied == 1:
            frames[image_id] = _Frame(size, displayed)
        else:
            frames[image_id] = _Frame(size, _INVERSE_ORIENTATIONS.get(applied, applied))
    return frames


def _is_transposed(size: tuple[int, int], other: tuple[int, int]) -> bool:
    """Return whether `size` has the aspect ratio of `other` rotated by 90 degrees, at any scale."""
    has_other_format = (size[0] - size[1]) * (other[0] - other[1]) < 0
    return has_other_format and math.isclose(size[0] / size[1], other[1] / other[0], rel_tol=0.02)


def _build_coco_box(entry: Json, box_id: str, label: str, frame: _Frame) -> Box:
    """Convert a COCO annotation, in pixels of `frame`, to a rectangle on the displayed photo."""
    x, y, width, height = _read_pixel_box(entry, frame.size)
    attributes = _get_attributes(entry)
    # CVAT rotates a box clockwise about its center.
    rotation = parse_number(attributes.get("rotation") or 0)
    center_x = x + width / 2
    center_y = y + height / 2
    photo_width, photo_height = orient_size(frame.size, frame.orientation)
    if frame.orientation in TRANSPOSING_ORIENTATIONS:
        center_x, center_y = center_y, center_x
        width, height = height, width
        rotation = -rotation
    if frame.orientation in _MIRRORS_X:
        center_x = photo_width - center_x
        rotation = -rotation
    if frame.orientation in _MIRRORS_Y:
        center_y = photo_height - center_y
        rotation = -rotation

    # Label Studio rotates it about its first corner.
    cos = math.cos(math.radians(rotation))
    sin = math.sin(math.radians(rotation))
    rectangle = build_rectangle(
        (center_x - (width * cos - height * sin) / 2) / photo_width,
        (center_y - (width * sin + height * cos) / 2) / photo_height,
        width / photo_width,
        height / photo_height,
        rotation % 360 or 0,
    )
    track_id = entry.get("track_id", attributes.get("track_id", entry.get("instance_id")))
    return Box(
        box_id,
        label,
        "rectangle",
        rectangle,
        track_id=None if track_id in (None, "", -1) else str(track_id),
        photo_size=(photo_width, photo_height) if rectangle["rotation"] else None,
    )


def _read_pixel_box(entry: Json, size: tuple[int, int]) -> tuple[float, float, float, float]:
    """Return the x, y, width and height of a COCO annotation on an image of `size`."""
    if entry.get("bbox"):
        x, y, width, height = map(parse_number, entry["bbox"])
        return x, y, width, height
    if entry.get("bbox_relative"):  # COCO Camera Traps
        x, y, width, height = map(parse_number, entry["bbox_relative"])
        return x * size[0], y * size[1], width * size[0], height * size[1]
    numbers = _get_polygon_numbers(entry)
    xs = numbers[0::2]
    ys = numbers[1::2]
    return min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)


@contextmanager
def _report_malformed(path: Path, entry: object) -> Iterator[None]:
    """Convert an error from reading `entry` of the file at `path` to a BfalError naming both."""
    try:
        yield
    except BfalError as error:
        raise BfalError(f"{path}: {error}") from None
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        cause = f"has no {error}" if isinstance(error, KeyError) else "has a wrong value"
        raise BfalError(f"{path} is malformed: the entry {str(entry)[:200]} {cause}") from None
