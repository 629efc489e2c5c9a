"""A directory for each class, as image-classification loaders expect."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import batched, product
from pathlib import Path, PurePosixPath

from ml_backend.errors import BfalError, ImageError
from ml_backend.export.originals import MAX_IMAGES_PER_REQUEST
from ml_backend.formatting import format_class_label
from ml_backend.json_objects import Json
from ml_backend.pool.unnamed_classes import mark_unnamed_directory

MAX_FILE_NAME_BYTES = 200  # of the 255 that file systems allow
_FORBIDDEN_CHARACTERS = re.compile(r'[\x00-\x1f\x7f<>:"/\\|?*\ud800-\udfff]')
_WINDOWS_DEVICE_NAME = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)
_EQUIVALENT_EXTENSIONS = {".jpeg": ".jpg", ".tiff": ".tif"}

# An image's file content and the extension of its format, or why it is unavailable.
FetchResult = tuple[bytes, str] | ImageError
# Returns one result for each of the given ids in the API, in order.
ImageGetter = Callable[[list[int]], Iterable[FetchResult]]


@dataclass
class DatasetReport:
    """`image_counts` is by split and class directory."""

    image_counts: Counter[tuple[str | None, str]] = field(default_factory=Counter)
    unlabelled_count: int = 0
    held_out_count: int = 0  # the validation and test images that `train_only` left out
    failures: list[str] = field(default_factory=list)


def require_empty_directory(path: Path) -> None:
    """Raise BfalError unless `path` is new or empty, so that no stale file stays in a class."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise BfalError(f"{path} exists and is not an empty directory: name a new one")


def write_image_dataset(
    root: Path, labels: Iterable[Json], fetch: ImageGetter, train_only: bool = False
) -> DatasetReport:
    """Write each labelled image to `root`/[split/]class/. Classes of one name share a directory.

    Args:
        labels: the records of a JSON Lines export with paths.
        train_only: leave out validation and test, and write no directory for the split.
    """
    require_empty_directory(root)
    report = DatasetReport()
    if train_only:
        labels = _iter_training_labels(labels, report)
    class_directories = _ClassDirectoryNames()
    for label, content, format_extension in _iter_fetched_images(labels, fetch, report):
        class_directory = class_directories.get_name(label["class_id"], label["class_name"])
        split = label.get("split")
        directory = root.joinpath(split or "", class_directory)
        if (split, class_directory) not in report.image_counts:
            directory.mkdir(parents=True, exist_ok=True)
            if not label["class_name"]:
                mark_unnamed_directory(directory)
        stem = PurePosixPath(label["image"]).stem
        if "region_id" in label:
            stem = f"{sanitize_file_name(stem)[:40]} {label['region_id']}"
        stem = sanitize_file_name(stem)
        extension = choose_extension(label["image"], format_extension)
        while not _create_file(directory / (stem + extension), content):
            stem += f"-{label['task_id']}"
        report.image_counts[split, class_directory] += 1
    # Loaders number each split's classes separately, so every split needs every directory.
    splits = {split for split, _ in report.image_counts if split}
    for split, class_directory in product(splits, {name for _, name in report.image_counts}):
        (root / split / class_directory).mkdir(exist_ok=True)
    return report


def sanitize_file_name(text: str) -> str:
    """Return one path component that Linux, macOS and Windows accept, and no loader skips."""
    name = _FORBIDDEN_CHARACTERS.sub("_", unicodedata.normalize("NFC", text))
    name = name.encode()[:MAX_FILE_NAME_BYTES].decode(errors="ignore").strip(". ")
    if not name or name.startswith("-") or _WINDOWS_DEVICE_NAME.match(name):
        name = f"_{name}"
    # Hugging Face skips directories such as `__background__`.
    return re.sub("^__+", "_", name)


def choose_extension(path: str, format_extension: str) -> str:
    """Return the extension of `path` if it denotes the format of `format_extension`, else that."""
    extension = PurePosixPath(path).suffix
    formats = {_EQUIVALENT_EXTENSIONS.get(e, e) for e in (extension.lower(), format_extension)}
    return extension if len(formats) == 1 else format_extension


def _iter_training_labels(labels: Iterable[Json], report: DatasetReport) -> Iterator[Json]:
    """Yield the records that are not held out, without their split, and count the rest."""
    for label in labels:
        if label.get("split") in (None, "train"):
            yield label | {"split": None}
        else:
            report.held_out_count += 1


def _iter_fetched_images(
    labels: Iterable[Json], fetch: ImageGetter, report: DatasetReport
) -> Iterator[tuple[Json, bytes, str]]:
    """Yield each labelled image's record, content and extension in order, and report the rest."""
    for batch in batched(labels, MAX_IMAGES_PER_REQUEST):
        labelled = [label for label in batch if label["class_id"] is not None]
        report.unlabelled_count += len(batch) - len(labelled)
        results = fetch([label.get("image_id") or label["task_id"] for label in labelled])
        for label, result in zip(labelled, results, strict=True):
            if isinstance(result, ImageError):
                report.failures.append(f"task {label['task_id']}: {result}")
            else:
                yield label, *result


def _create_file(path: Path, content: bytes) -> bool:
    """Write `content` to a new file at `path`. Return False if one exists there."""
    try:
        with path.open("xb") as file:
            file.write(content)
    except FileExistsError:
        return False
    return True


class _ClassDirectoryNames:
    def __init__(self) -> None:
        self._name_by_class: dict[str | int, str] = {}
        self._folded_names: set[str] = set()

    def get_name(self, class_id: int, class_name: str | None) -> str:
        """Return a directory name for the class that is unique even where case is ignored."""
        key = class_name or class_id
        if key not in self._name_by_class:
            name = sanitize_file_name(format_class_label(class_id, class_name))
            while name.casefold() in self._folded_names:
                name += f"-{class_id}"
            self._folded_names.add(name.casefold())
            self._name_by_class[key] = name
        return self._name_by_class[key]
