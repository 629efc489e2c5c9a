"""Imported labels from a table or from directory names, as {source task id: class name}."""

import logging
import posixpath
import re
import unicodedata
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from bfal_core.partition.names import UNNAMED_PREFIX, get_name_key
from ml_backend.errors import BfalError
from ml_backend.images.discovery import SUPPORTED_EXTENSION
from ml_backend.json_objects import replace_surrogates
from ml_backend.pool.image_table import ListedImage
from ml_backend.pool.name_index import ImageNameIndex, get_display_path
from ml_backend.pool.table_reader import (
    MISSING_VALUES,
    PARENT_HEADERS,
    Table,
    normalize_header,
    read_table,
)
from ml_backend.pool.unnamed_classes import is_unnamed_directory

logger = logging.getLogger(__name__)

TASK_HEADERS = ("taskid", "task")
PATH_HEADERS = (
    *("path", "filepath", "imagepath", "file", "filename", "imagefile", "imagename"),
    *("url", "imageurl", "photo", "picture", "img"),
)
# A path precedes a task id, which means another image in another project.
IMAGE_HEADERS = (("image",), PATH_HEADERS, TASK_HEADERS, ("imageid", "name"))
_COLUMNS = {
    "image": IMAGE_HEADERS,
    "label": (
        ("label",),
        ("labels", "labelname", "classname"),
        ("class", "category", "choice", "species"),
    ),
    "class_id": (("classid",),),
    "parent": (PARENT_HEADERS,),
    "region_id": (("regionid",),),
}
_UNPRINTABLE = re.compile(r"\x1b\[[\d;]*m|[\x00-\x1f\x7f]")
# pandas writes integers as 12.0 in a column that has empty cells.
_INTEGER = re.compile(r"(\d{1,18})(?:\.0)?")


class LabelFile(NamedTuple):
    """The labelled rows of a table, by column. `images` holds task ids if `has_task_ids`."""

    lines: list[int]
    images: list[str]
    labels: list[str]
    has_task_ids: bool
    parents: dict[str, str]  # by label


def get_directory_labels(
    images: Iterable[ListedImage], photo_directory: Path | None = None
) -> dict[int, str]:
    """Label each image with its directory's name. Images in the top directory get no label.

    Below `photo_directory`, the exported directory of an unnamed class gives a class with no name.
    """
    name_index = ImageNameIndex(images)
    labels = {}
    spellings: dict[str, str] = {}
    label_by_directory: dict[str, str] = {}
    for task_id, url in name_index.urls.items():
        directory = posixpath.dirname(name_index.get_relative_path(task_id))
        if directory not in label_by_directory:
            name = clean_class_name(posixpath.basename(directory))
            path = photo_directory and photo_directory / get_display_path(url, is_local_pool=True)
            is_unnamed = name and path and is_unnamed_directory(path.parent)
            label_by_directory[directory] = UNNAMED_PREFIX + name if is_unnamed else name
        if label := label_by_directory[directory]:
            labels[task_id] = spellings.setdefault(get_name_key(label), label)
    if not labels:
        raise BfalError("folder_labels needs subdirectories: all images are in one directory")
    return labels


def read_labels(
    path: Path,
    images: Iterable[ListedImage],
    warn: Callable[[str], None] = logger.warning,
    photo_directory: Path | None = None,
) -> dict[int, str]:
    """Read the table at `path`, and return the label of each of `images` that it names.

    Args:
        warn: called once if some rows name no image.
        photo_directory: see `ImageNameIndex`.

    Raises:
        BfalError: if the table is malformed or ambiguous, or labels none of `images`.
    """
    return match_labels(path, parse_label_file(path), ImageNameIndex(images, photo_directory), warn)


def parse_label_file(path: Path) -> LabelFile:
    """Read the rows of `path` that have a label, with one spelling for each class."""
    table = read_table(path, _COLUMNS, ("image", "label"), _infer_header)
    if table is None:
        raise BfalError(
            f"{path} needs a column headed `image` (or `task_id`) and one headed `label`, "
            "separated by commas, semicolons or tabs"
        )
    if table.is_export and "region_id" in table.columns:
        raise BfalError(
            f"{path} labels regions, not whole images: export --format coco or yolo instead, "
            "and open that with `bfal up --regions`"
        )
    has_task_ids = normalize_header(table.header[table.columns["image"]]) in TASK_HEADERS
    label_file = LabelFile([], [], [], has_task_ids, {})
    spellings: dict[str, str] = {}
    for line, cells in table.rows:
        if not (label := _get_label(table, cells)):
            continue
        image = table.get_cell(cells, "image")
        if has_task_ids and not _INTEGER.fullmatch(image):
            raise BfalError(f"{path}, line {line}: {image!r} is not a task id")
        label_file.lines.append(line)
        label_file.images.append(image)
        label_file.labels.append(spellings.setdefault(get_name_key(label), label))
        parent = table.get_cell(cells, "parent")
        if parent and (table.is_export or parent not in MISSING_VALUES):
            label_file.parents.setdefault(label_file.labels[-1], clean_class_name(parent))
    if not label_file.labels:
        raise BfalError(f"{path} labels nothing: no row has a label")
    return label_file


def match_labels(
    path: Path, label_file: LabelFile, name_index: ImageNameIndex, warn: Callable[[str], None]
) -> dict[int, str]:
    """Return the labels of `label_file` by task id. See `read_labels`."""
    lines, names, row_labels, has_task_ids, _ = label_file
    if has_task_ids:
        task_ids: list[int | None] = [int(name.removesuffix(".0")) for name in names]
    else:
        task_ids = name_index.find_tasks(path, names, lambda index: f"line {lines[index]}")
    labels: dict[int, str] = {}
    unmatched = []
    for line, name, label, task_id in zip(lines, names, row_labels, task_ids, strict=True):
        if task_id is None or task_id not in name_index.urls:
            unmatched.append(f"{name[:200]!r} on line {line}")
        elif labels.setdefault(task_id, label) != label:
            raise BfalError(
                f"{path}, line {line}: {name!r} is labelled both {labels[task_id]!r} and {label!r}"
            )
    if not labels:
        raise BfalError(f"{path} labels nothing: the project has no image {unmatched[0]}")
    if unmatched:
        warn(
            f"{len(unmatched):,} rows of {path} name no image of the project, first {unmatched[0]}"
        )
    return labels


def clean_class_name(name: str) -> str:
    """Return `name` in NFC form, without control characters or repeated spaces."""
    printable = _UNPRINTABLE.sub(" ", replace_surrogates(name))
    return " ".join(unicodedata.normalize("NFC", printable).split())


def _get_label(table: Table, cells: list[str]) -> str:
    """Return the class name in a row's `cells`, or "" if the row has none."""
    label = clean_class_name(table.get_cell(cells, "label"))
    class_id = _INTEGER.fullmatch(table.get_cell(cells, "class_id")) if table.is_export else None
    if class_id and normalize_header(table.header[table.columns["label"]]) == "classname":
        # The row has a class, even if that is unnamed or is called "NA".
        return label or f"{UNNAMED_PREFIX}class {class_id[1]}"
    if label in MISSING_VALUES:
        return ""
    return number[1] if (number := _INTEGER.fullmatch(label)) else label


def _infer_header(cells: list[str]) -> list[str] | None:
    """Return the header of a row that consists of an image file's name and one other value."""
    header = [cell and ("image" if SUPPORTED_EXTENSION.search(cell) else "label") for cell in cells]
    return header if sorted(filter(None, header)) == ["image", "label"] else None
