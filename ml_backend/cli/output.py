"""Writing the API's exports to standard output, files, directories and Label Studio."""

import io
import json
import shlex
import sys
import tempfile
import time
import zipfile
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import Progress

from ml_backend.atomic_write import open_atomic
from ml_backend.cli.client import ApiError
from ml_backend.cli.discovery import RemoteProject
from ml_backend.errors import BfalError, ImageError
from ml_backend.formatting import format_count
from ml_backend.settings import MANIFEST_FILE

POLL_SECONDS = 0.3
MAX_LISTED = 10
# A smaller file takes less time to decode than to hand to a thread.
MAX_INLINE_DECODE_BYTES = 20_000


def print_message(line: str) -> None:
    """Print `line` to standard error, since standard output may carry an export."""
    print(line, file=sys.stderr)


def write_to_stdout(chunks: Iterable[bytes]) -> None:
    """Write `chunks` to standard output."""
    sys.stdout.buffer.writelines(chunks)
    sys.stdout.buffer.flush()


def write_to_file(chunks: Iterable[bytes], path: Path, overwrite: bool) -> None:
    """Write `chunks` to `path` atomically. An existing file is replaced only with `overwrite`."""
    if path.is_dir():
        raise BfalError(f"{path} is a directory: name a file, or use --format folders")
    if path.exists() and not overwrite:
        raise BfalError(f"{path} exists: name a new file, or add --overwrite")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open_atomic(path) as file:
            file.writelines(chunks)
    except OSError as error:
        raise BfalError(f"cannot write {path}: {error.strerror}") from None
    print_message(f"Wrote {path}")


def print_export_warnings(project: RemoteProject, format: str, filters: dict[str, Any]) -> None:
    """Print what the server advises before training on an export with these parameters."""
    for warning in project.client.get(
        project.get_route("export/warnings"), format=format, **filters
    ):
        print_message(warning)


def check_yolo_photos(path: Path) -> None:
    """Raise BfalError if the YOLO archive at `path` lists photos that could not be fetched."""
    missing_file = zipfile.Path(path, "missing.txt")
    if missing_file.exists():
        _raise_copy_failures(missing_file.read_text("utf-8").splitlines())


def write_class_directories(project: RemoteProject, root: Path, filters: dict[str, Any]) -> None:
    """Copy the images whose labels pass `filters` into a directory for each class below `root`.

    Unless `filters` ask for a split, only the training images of the latest split are copied.
    """
    from ml_backend.export.image_dataset import require_empty_directory, write_image_dataset

    require_empty_directory(root)
    route = project.get_route("export")
    chunks = project.client.iter_bytes(
        route, format="jsonl", paths=True, keep_split=True, **filters
    )
    try:
        # The labels are downloaded first, so that slow copying does not stall their stream.
        with tempfile.TemporaryFile() as label_file, create_progress_bar() as progress:
            line_count = 0
            for chunk in chunks:
                label_file.write(chunk)
                line_count += chunk.count(b"\n")
            label_file.seek(0)
            lines = progress.track(label_file, line_count, description="Copying")
            fetch = partial(_fetch_training_files, project)
            train_only = filters.keys().isdisjoint(("split", "split_by"))
            report = write_image_dataset(root, map(json.loads, lines), fetch, train_only)
    except OSError as error:
        raise BfalError(f"cannot write in {root}: {error.strerror}") from None
    counts = report.image_counts
    directories = format_count(len(counts), "directory", "directories")
    print_message(f"Copied {format_count(counts.total(), 'image')} into {directories} in {root}")
    class_names = {name for _, name in counts}
    for split in sorted({split for split, _ in counts if split}):
        if empty := sorted(name for name in class_names if (split, name) not in counts):
            subject = f"{len(empty):,} classes, such as" if len(empty) > 1 else "the class"
            print_message(
                f"{split} has only an empty directory for {subject} {empty[0]!r}: torchvision's "
                "ImageFolder needs allow_empty=True for it"
            )
    if report.held_out_count:
        print_message(
            f"Left out the {report.held_out_count:,} validation and test images of the latest "
            "split: --split gives them directories of their own"
        )
    if report.unlabelled_count:
        print_message(f"Left out {format_count(report.unlabelled_count, 'image')} without a class")
    if report.failures:
        _raise_copy_failures(report.failures)


def _fetch_training_files(
    project: RemoteProject, image_ids: list[int]
) -> Iterator[tuple[bytes, str] | ImageError]:
    """Yield `encode_for_training` of each image's file in order, or the error that prevents it."""
    from ml_backend.export.originals import map_in_threads, read_originals
    from ml_backend.images.decode import encode_for_training

    def iter_originals() -> Iterator[bytes | ImageError]:
        body = json.dumps({"images": image_ids})
        route = project.get_route("images/originals")
        with project.client.open_response("POST", route, {}, body) as response:
            yield from read_originals(response, len(image_ids))

    def encode_file(original: bytes | ImageError) -> tuple[bytes, str] | ImageError:
        try:
            return original if isinstance(original, ImageError) else encode_for_training(original)
        except ImageError as error:
            return error

    def is_large(original: bytes | ImageError) -> bool:
        return isinstance(original, bytes) and len(original) > MAX_INLINE_DECODE_BYTES

    for use_threads, originals in groupby(iter_originals(), is_large):
        map_files = map_in_threads if use_threads else map
        yield from map_files(encode_file, originals)


def write_model_directory(
    project: RemoteProject, directory: Path, overwrite: bool, parameters: dict[str, Any]
) -> None:
    """Export the project's model to `directory`, and print its scores on held-out images."""
    from ml_backend.export.image_dataset import require_empty_directory

    if not (overwrite and (directory / MANIFEST_FILE).is_file()):
        require_empty_directory(directory)
    chunks = project.client.iter_bytes(project.get_route("export/model"), **parameters)
    archive = zipfile.ZipFile(io.BytesIO(b"".join(chunks)))
    try:
        directory.mkdir(parents=True, exist_ok=True)
        for name in archive.namelist():
            with open_atomic(directory / Path(name).name) as file:
                file.write(archive.read(name))
    except OSError as error:
        raise BfalError(f"cannot write in {directory}: {error.strerror}") from None
    for name, score in json.loads(archive.read(MANIFEST_FILE)).get("scores", {}).items():
        print_message(format_holdout_score(name, score))
    quoted_directory = shlex.quote(str(directory))
    print_message(f"Wrote {directory}. Use it with: bfal predict {quoted_directory} FOLDER")


def format_queued_checks(image_count: int) -> str:
    """Describe the result of `--ask`, which queued `image_count` images, and the next step."""
    if not image_count:
        return "No image of validation and test needs a check: export with --checked."
    return (
        f"Queued {format_count(image_count, 'image')} of validation and test for a check: answer "
        "on the labeling page, then export with --checked."
    )


def format_holdout_score(split_name: str, score: dict[str, Any]) -> str:
    """Describe one entry of `scores` in model.json, and say if its checked images are a subset."""
    image_count = score["images"]
    checked_count = score["checked_images"]
    line = f"Accuracy on {image_count:,} held-out {split_name} images: {score['accuracy']:.1%}"
    if checked_count:
        line += f"; on the {checked_count:,} checked: {score['checked_accuracy']:.1%}"
    if 0 < checked_count < image_count:
        line += " (not a random sample; --ask queues the rest)"
    return line


def write_predictions(
    project: RemoteProject, filters: dict[str, Any], extend_template: bool
) -> None:
    """Start a write-back to the source project, and show its progress until it ends."""
    route = project.get_route("predictions")
    try:
        status = project.client.post(route, filters | {"extend_template": extend_template})
    except ApiError as error:
        hint = " (--extend-template)" if str(error).endswith("extend the template") else ""
        raise BfalError(f"{error}{hint}") from None
    if first_note := status["note"]:
        print_message(first_note)
    with create_progress_bar() as progress:
        bar = progress.add_task("Writing predictions", total=status["tasks"])
        while status["state"] == "running":
            time.sleep(POLL_SECONDS)
            status = project.client.get(route)
            progress.update(bar, completed=status["checked"])
    counts = (f"{status[key]:,} {key}" for key in ("written", "unchanged", "removed"))
    print_message(f"Predictions: {', '.join(counts)}")
    if status["note"] not in (None, first_note):
        print_message(status["note"])
    if status["error"]:
        raise BfalError(f"{status['error']} Run this again to write the rest.")
    if status["left_out"]:
        names = ", ".join(map(repr, status["missing_choices"][:MAX_LISTED]))
        if len(status["missing_choices"]) > MAX_LISTED:
            names += ", ..."
        raise BfalError(
            f"{format_count(status['left_out'], 'image')} got no new prediction: the template has "
            f"no choice for {names}. Name those classes as the template does, or name them and add "
            "--extend-template."
        )


def _raise_copy_failures(failures: list[str]) -> None:
    details = "".join(f"\n  {failure}" for failure in failures[:MAX_LISTED])
    raise BfalError(f"{format_count(len(failures), 'image')} could not be copied:{details}")


def create_progress_bar() -> Progress:
    """Return a transient progress bar on standard error, if that is a terminal."""
    console = Console(stderr=True)
    # Standard output may carry an export, so it is not redirected.
    return Progress(
        console=console, transient=True, disable=not console.is_terminal, redirect_stdout=False
    )
