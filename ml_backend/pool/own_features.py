"""Features that users supply in a .npz or .npy file, keyed by file name or by task id."""

import hashlib
import zipfile
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ml_backend.embedding.batch import DOWNLOAD_THREADS, EmbeddedImage, FailedImage, ImageOutcome
from ml_backend.errors import BfalError
from ml_backend.images.fetch import ImageFile
from ml_backend.images.fingerprint import compute_fingerprint
from ml_backend.pool.intake import Intake, Job
from ml_backend.pool.name_index import ImageNameIndex
from ml_backend.pool.table_reader import MAX_TABLE_BYTES, read_text

Array = NDArray[Any]

BATCH_SIZE = 512
# After this many unreachable files in a row, the remaining ones are not fetched.
MAX_CONSECUTIVE_FAILURES = 64
# Two feature vectors of one file differ by at most this fraction of their norm.
MAX_RELATIVE_DISTANCE = 0.05
MAX_FEATURE_WIDTH = 16_384


class OwnFeatures(NamedTuple):
    """`features` is (n, d). `keys` has each row's file name, or else its task id."""

    features: Array
    keys: list[int] | list[str]
    task_ids: list[int] | None = None  # if the file has them beside the names


def get_file_identity(path: Path) -> str:
    """Return a string that changes whenever the features file does, without reading it."""
    if not path.is_file():
        raise BfalError(f"there is no features file {path}")
    statuses = [file.stat() for file in (path, _get_names_path(path)) if file.exists()]
    signature = repr([(status.st_size, status.st_mtime_ns) for status in statuses])
    return f"own-{hashlib.sha256(signature.encode()).hexdigest()[:16]}"


def get_change_notice(path: Path, identity_in_use: str) -> str | None:
    """Return a message if the file at `path` no longer has `identity_in_use`."""
    with suppress(BfalError, OSError):  # Imported rows do not need the file any more.
        if get_file_identity(path) != identity_in_use:
            return f"{path} has changed: restart bfal to use its new features"
    return None


def read_own_features(path: Path) -> OwnFeatures:
    """Read and validate a features file, or raise BfalError with the cause."""
    with _open_arrays(path) as arrays:
        features = np.asarray(arrays.get("features", ()))
        key_arrays = {key: arrays[key] for key in ("names", "task_ids") if key in arrays}
        array_names = ", ".join(arrays)
    is_matrix = features.ndim == 2 and features.dtype.kind in "biuf"
    if not (is_matrix and 0 < features.shape[1] <= MAX_FEATURE_WIDTH):
        raise BfalError(
            f"{path} must hold `features`: numbers of shape (images, 1 to {MAX_FEATURE_WIDTH:,}). "
            f"Its arrays are: {array_names}"
        )
    if not key_arrays:
        raise BfalError(
            f"{path} does not say which image each row is: add `names` or `task_ids` to a .npz, "
            f"or list the file names, one a line, in {_get_names_path(path).name}"
        )
    texts = {}
    for key, array in key_arrays.items():
        if array.shape != features.shape[:1]:
            raise BfalError(
                f"{path} has {len(features):,} rows of features and {array.size:,} {key}"
            )
        texts[key] = [
            value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)
            for value in array.tolist()
        ]
    if (blocks := read_feature_blocks(path)) and sum(blocks) != features.shape[1]:
        raise BfalError(
            f"{path}: `feature_blocks` must add up to the {features.shape[1]:,} columns of "
            f"`features`, got {sum(blocks):,}"
        )
    task_ids = [_parse_task_id(path, text) for text in texts.get("task_ids", ())]
    if "names" in texts:
        return OwnFeatures(features, texts["names"], task_ids or None)
    return OwnFeatures(features, task_ids)


def read_feature_blocks(path: Path) -> tuple[int, ...] | None:
    """Return the widths of the file's column blocks, or None, without loading its features."""
    if path.suffix.lower() == ".npy":
        return None
    with _open_arrays(path) as arrays:
        blocks = arrays.get("feature_blocks")
    if blocks is None:
        return None
    if blocks.ndim != 1 or blocks.dtype.kind not in "iu" or not blocks.size or blocks.min() < 1:
        raise BfalError(
            f"{path}: `feature_blocks` must be a list of positive integers, got {blocks!s:.80}"
        )
    return tuple(blocks.tolist())


def match_feature_rows(
    path: Path, own_features: OwnFeatures, name_index: ImageNameIndex
) -> tuple[dict[int, int], list[object]]:
    """Return the file's row index for each task id, and the keys that identify no task.

    Names decide, since a task id means another image in another project.
    """
    keys = own_features.keys
    names = [key for key in keys if isinstance(key, str)]
    task_ids = name_index.find_tasks(path, names, "row {}".format) or [int(key) for key in keys]
    row_by_task: dict[int, int] = {}
    unmatched: list[object] = []
    for row, task_id in enumerate(task_ids):
        if task_id is None or task_id not in name_index.urls:
            unmatched.append(keys[row])
            continue
        # Only its id tells a task from others with the same URL.
        stated_id = own_features.task_ids[row] if own_features.task_ids else task_id
        if name_index.urls.get(stated_id) == name_index.urls[task_id]:
            task_id = stated_id
        earlier_row = row_by_task.setdefault(task_id, row)
        if earlier_row != row and not np.array_equal(*own_features.features[[earlier_row, row]]):
            raise BfalError(f"{path} has two rows for task {task_id}, the second as {keys[row]!r}")
    if not row_by_task:
        raise BfalError(f"{path} names no image of the project; it starts with {keys[:1]}")
    return row_by_task, unmatched


def import_own_features(
    path: Path, intake: Intake, fetch: Callable[[str], ImageFile], photo_directory: Path | None
) -> Iterator[bool]:
    """Give each pending image its row of the file at `path`. Yield True after each batch."""
    table = intake.table
    own_features = read_own_features(path)
    if notice := get_change_notice(path, table.directory.name):
        raise BfalError(notice)
    name_index = ImageNameIndex(table.iter_images(), photo_directory)
    row_by_task, unmatched = match_feature_rows(path, own_features, name_index)
    image_count = table.get_counts().images
    # Unmatched rows matter only if they could be meant for images that have no row.
    notice = ""
    if unmatched and len(row_by_task) < image_count:
        notice = (
            f"{len(unmatched):,} rows of {path} name no image of the project, "
            f"first {unmatched[0]!r}"
        )
    table.database.set_metadata("notice", notice)
    failure_count = 0

    def identify_file(job: Job) -> EmbeddedImage:
        """Return the digest of the job's file, or no digest if it is unreachable."""
        nonlocal failure_count
        try:
            if failure_count < MAX_CONSECUTIVE_FAILURES:
                file = fetch(job.url)
                failure_count = 0
                fingerprint = compute_fingerprint(file.data)
                return EmbeddedImage(
                    None, file.digest, file.etag, file.browser_url, fingerprint=fingerprint
                )
        except BfalError:
            failure_count += 1
        return EmbeddedImage(None, None)

    with ThreadPoolExecutor(DOWNLOAD_THREADS) as executor:
        while jobs := intake.get_due_jobs(BATCH_SIZE):
            # Images that are added meanwhile wait for the next call, which indexes their names.
            if table.get_counts().images != image_count:
                return
            vector_by_digest: dict[str, Array] = {}
            outcomes = []
            for job, file in zip(jobs, executor.map(identify_file, jobs), strict=True):
                row = row_by_task.get(job.id)
                with np.errstate(over="ignore"):
                    vector = None if row is None else own_features.features[row].astype(np.float32)
                outcomes.append(_get_outcome(intake, job, file, vector, vector_by_digest))
            intake.record_outcomes(jobs, outcomes)
            yield True


def _get_outcome(
    intake: Intake,
    job: Job,
    file: EmbeddedImage,
    vector: Array | None,
    vector_by_digest: dict[str, Array],
) -> ImageOutcome:
    """Decide whether `file` is a known item, a new item with `vector`, or unreadable.

    `vector_by_digest` accumulates the first vector of each digest in the current batch.
    """
    items = intake.items
    pool_row = items.get_row_for_digest(file.digest)
    is_finite = vector is not None and np.isfinite(vector).all()
    if vector is not None and is_finite and file.digest and not items.has_digest(job.id):
        first_vector = vector_by_digest.setdefault(
            file.digest, vector if pool_row is None else intake.features.read_row(pool_row)
        )
        # Tasks that share a placeholder picture differ only in their features.
        distance = np.linalg.norm(vector - first_vector)
        if distance > MAX_RELATIVE_DISTANCE * np.linalg.norm(first_vector):
            return replace(file, vector=vector, digest=None)
    if pool_row is not None or file.fingerprint in intake.get_past_fingerprints(job.url):
        return file
    if vector is None:
        return FailedImage("it has no row in the features file", False, file.etag)
    if not is_finite:
        return FailedImage("its features are not all finite numbers", False, file.etag)
    if any(items.get_cached_digests(job.url).values()):
        reason = "it changed after the features file was made: save that again"
        return FailedImage(reason if file.digest else "its file is missing", False, file.etag)
    return replace(file, vector=vector)


@contextmanager
def _open_arrays(path: Path) -> Iterator[Mapping[str, Array]]:
    """Yield the file's arrays by key. Those of a .npz file are loaded on access."""
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            yield {"features": loaded} | _read_key_file(_get_names_path(path))
        else:
            with loaded:
                yield loaded
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise BfalError(
            f"cannot read {path} as arrays of numbers and text ({error}): save it with "
            "numpy.savez, with names as numpy.array(names, dtype=str)"
        ) from None


def _read_key_file(path: Path) -> dict[str, Array]:
    """Read the file names, or the task ids below the line "task_id", that go with a .npy file."""
    if not path.exists():
        return {}
    lines = list(filter(None, map(str.strip, read_text(path, MAX_TABLE_BYTES).split("\n"))))
    if lines and lines[0].lower() == "task_id":
        return {"task_ids": np.array(lines[1:], object)}
    return {"names": np.array(lines, object)}


def _parse_task_id(path: Path, text: str) -> int:
    if not (digits := text.removesuffix(".0")).isdecimal():
        raise BfalError(f"{path}: `task_ids` must be integers, got {text!r:.80}")
    return int(digits)


def _get_names_path(path: Path) -> Path:
    return path.resolve().with_suffix(".txt")
