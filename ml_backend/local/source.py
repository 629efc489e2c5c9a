"""Synchronize the source project of `bfal up` with its image directory, one task per image."""

import hashlib
import json
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from ml_backend.errors import BfalError
from ml_backend.images.discovery import find_images
from ml_backend.images.urls import (
    COPIES_DIRECTORY,
    PHOTOS_DIRECTORY,
    build_photo_url,
    parse_local_path,
)
from ml_backend.json_objects import replace_surrogates
from ml_backend.local.studio import LocalStudio
from ml_backend.periodic_thread import PeriodicThread, PollInterval
from ml_backend.store.data_dir import write_private_json
from ml_backend.studio.projects import MAX_TITLE_LENGTH

MAX_IMAGES = 1_000_000  # the local Label Studio runs on SQLite
# A larger fraction of missing images suggests an accident, or a drive that is not mounted.
MAX_MISSING_FRACTION = 0.1

SOURCE_PROJECT_ID = 1
SOURCE_TEMPLATE = """<View>
  <Image name="image" value="$image"/>
  <TextArea name="class_name" toName="image" rows="1" placeholder="Class"/>
</View>"""
TASKS_PER_IMPORT = 5000
MIN_SCAN_INTERVAL_SECONDS = 3.0
MAX_SCAN_INTERVAL_SECONDS = 3600
MAX_SCAN_TIME_FRACTION = 0.01
_NO_MANIFEST = "bfal manifest none"


class ChangeCounts(NamedTuple):
    new: int
    moved: int
    gone: int


@dataclass(frozen=True)
class DirectoryChanges:
    """The differences between an image directory and its manifest. Paths are relative to it."""

    new: list[str]
    moved: dict[str, str]  # old path to new path
    gone: list[str]
    signatures: dict[str, str]  # path to size and modification time, for every present image
    manifest_path: Path
    is_first_import: bool

    @property
    def has_changes(self) -> bool:
        return bool(self.new or self.moved or self.gone)

    def defer_removals(self) -> DirectoryChanges:
        """Return a copy that treats missing files as present, unless new files may replace them."""
        if len(self.gone) <= len(self.new):
            return self
        manifest = json.loads(self.manifest_path.read_text())
        missing = {path: manifest[path] for path in self.gone}
        return replace(self, gone=[], signatures=self.signatures | missing)

    def count_by_content(
        self, old_digests: Mapping[str, str], new_digests: Mapping[str, str]
    ) -> ChangeCounts:
        """Count the changes, treating content that reappears under another path as moved.

        Both arguments map image URLs to content digests. A file with no digest counts by its path.
        """
        removed = Counter(old_digests.get(build_photo_url(path), path) for path in self.gone)
        added = Counter(new_digests.get(build_photo_url(path), path) for path in self.new)
        for path in self.signatures.keys() - {*self.new, *self.moved.values()}:
            url = build_photo_url(path)
            old_digest = old_digests.get(url)
            new_digest = new_digests.get(url)
            if old_digest and new_digest and old_digest != new_digest:
                removed[old_digest] += 1
                added[new_digest] += 1
        return ChangeCounts(
            new=(added - removed).total(),
            moved=len(self.moved) + (removed & added).total(),
            gone=(removed - added).total(),
        )

    def save_manifest(self) -> None:
        write_private_json(self.manifest_path, self.signatures)


def find_changes(
    directory: Path, manifest_path: Path, *, forget_missing: bool = False
) -> DirectoryChanges:
    """Compare the images in `directory` with the manifest, which need not exist.

    Raises BfalError if more than MAX_MISSING_FRACTION are missing, unless `forget_missing` is set.
    """
    paths = find_images(directory)
    if len(paths) > MAX_IMAGES:
        raise BfalError(f"`bfal up` takes {MAX_IMAGES:,} images at most, not {len(paths):,}")
    manifest: dict[str, str] = {}
    if manifest_path.exists():
        manifest = json.loads(manifest_path.read_text())
    signatures = {
        path: manifest.get(path) or _compute_signature(directory / path) for path in paths
    }
    added = {path: value for path, value in signatures.items() if path not in manifest}
    removed = {path: value for path, value in manifest.items() if path not in signatures}

    # Answers follow content anyway, but a task that moves with its file keeps its annotations.
    old_paths = _index_by_signature(removed)
    new_paths = _index_by_signature(added)
    moved = {old_paths[key]: new_paths[key] for key in old_paths.keys() & new_paths.keys()}
    gone = sorted(removed.keys() - moved.keys())
    new = sorted(added.keys() - set(moved.values()))
    if len(gone) - len(new) > max(1, MAX_MISSING_FRACTION * len(manifest)) and not forget_missing:
        raise BfalError(
            f"{len(gone):,} of {len(manifest):,} images are gone, including {gone[0]!r}: restore "
            "them, or pass --forget-missing to remove them from the pool"
        )
    return DirectoryChanges(
        new, moved, gone, signatures, manifest_path, is_first_import=not manifest
    )


def _index_by_signature(signatures: dict[str, str]) -> dict[str, str]:
    """Map unique keys to paths. A key is the signature, plus the file name if that is shared."""
    signature_counts = Counter(signatures.values())
    keys = {
        path: value if signature_counts[value] == 1 else f"{value} {path.rpartition('/')[2]}"
        for path, value in signatures.items()
    }
    key_counts = Counter(keys.values())
    return {key: path for path, key in keys.items() if key_counts[key] == 1}


def _compute_signature(path: Path) -> str:
    try:
        status = path.stat()
    except OSError:  # A broken link, which the pool lists as unreadable.
        return str(path)
    return f"{status.st_size}-{status.st_mtime_ns}"


def ensure_source_project(server: LocalStudio, image_directory: Path) -> int:
    """Create the source project and the storages that serve `image_directory`. Return its id."""
    studio = server.client
    link = server.document_root / PHOTOS_DIRECTORY
    link.unlink(missing_ok=True)
    link.symlink_to(image_directory, target_is_directory=True)
    (server.document_root / COPIES_DIRECTORY).mkdir(exist_ok=True)

    # It is identified by id, so users may rename it and add other projects.
    project_id = min((project["id"] for project in studio.iter_projects()), default=None)
    if project_id is None:
        name = replace_surrogates(image_directory.name)
        title = f"Images in {name}"[:MAX_TITLE_LENGTH]
        project_id = studio.create_project(title=title, label_config=SOURCE_TEMPLATE)
    if project_id != SOURCE_PROJECT_ID:
        raise BfalError(
            "the source project was deleted in Label Studio: restore a backup, or start again "
            "with another --data-dir"
        )
    storage_paths = {storage["path"] for storage in studio.list_local_storages(project_id)}
    for name in (PHOTOS_DIRECTORY, COPIES_DIRECTORY):
        path = str(server.document_root / name)
        if path not in storage_paths:
            # bfal creates the tasks, so Label Studio's Sync button must match no file.
            studio.add_local_storage(
                project_id,
                title=name,
                description=_NO_MANIFEST,
                path=path,
                use_blob_urls=True,
                regex_filter="^$",
            )
    return SOURCE_PROJECT_ID


def update_tasks(
    server: LocalStudio,
    project: int,
    changes: DirectoryChanges,
    report_progress: Callable[[int, int], None],
) -> bool:
    """Apply `changes` to the project's tasks, save the manifest, and return whether any differed.

    A task that was deleted in Label Studio is not created again, unless the database was replaced,
    for example by an older copy. To detect that, the storage's description holds a digest of the
    manifest. `report_progress` receives the numbers of imported and of new images.
    """
    studio = server.client
    storage_path = str(server.document_root / PHOTOS_DIRECTORY)
    storages = studio.list_local_storages(project)
    storage = next(storage for storage in storages if storage["path"] == storage_path)
    digest = _hash_manifest(changes.manifest_path)
    if storage["description"] == digest and not changes.has_changes:
        return False
    # Earlier versions of bfal left the description empty.
    is_replaced = (storage["description"] or digest) != digest
    task_ids = {
        parse_local_path(str(task["data"].get("image"))): task["id"]
        for task in studio.iter_tasks(project, page_size=TASKS_PER_IMPORT)
    }

    def find_task_id(path: str) -> int | None:
        return task_ids.get(f"{PHOTOS_DIRECTORY}/{path}")

    for old_path, new_path in changes.moved.items():
        if task_id := find_task_id(old_path):
            studio.update_task(task_id, {"image": build_photo_url(new_path)})
            task_ids[f"{PHOTOS_DIRECTORY}/{new_path}"] = task_id
    # An interrupted import may have created some of the tasks.
    candidates = changes.signatures if is_replaced else changes.new
    new_paths = [path for path in candidates if find_task_id(path) is None]
    for start in range(0, len(new_paths), TASKS_PER_IMPORT):
        report_progress(start, len(new_paths))
        batch = new_paths[start : start + TASKS_PER_IMPORT]
        studio.import_tasks(project, [{"image": build_photo_url(path)} for path in batch])
    studio.delete_tasks(project, list(filter(None, map(find_task_id, changes.gone))))
    changes.save_manifest()
    fields = {"project": project, "path": storage_path}
    studio.update_local_storage(
        storage["id"], description=_hash_manifest(changes.manifest_path), **fields
    )
    return changes.has_changes or is_replaced


def _hash_manifest(path: Path) -> str:
    if not path.exists():
        return _NO_MANIFEST
    return f"bfal manifest {hashlib.sha256(path.read_bytes()).hexdigest()[:16]}"


@contextmanager
def watch_directory(
    server: LocalStudio, project: int, image_directory: Path, manifest_path: Path
) -> Iterator[None]:
    """Create and update the tasks of added and renamed files, in a background thread.

    A missing file keeps its task until the next start, since its drive may only be unmounted.
    """
    interval = PollInterval(
        MIN_SCAN_INTERVAL_SECONDS, MAX_SCAN_TIME_FRACTION, max_seconds=MAX_SCAN_INTERVAL_SECONDS
    )
    previous_changes = None

    def scan_directory() -> float:
        nonlocal previous_changes
        started_at = time.monotonic()
        changes = find_changes(image_directory, manifest_path, forget_missing=True).defer_removals()
        # Two equal scans in a row indicate that copying or renaming has finished.
        if changes.has_changes and changes == previous_changes:
            update_tasks(server, project, changes, lambda *_: None)
        previous_changes = changes if changes.has_changes else None
        return interval.get_delay(started_at)

    thread = PeriodicThread("directory watcher")
    thread.add_step("looking for new images", scan_directory, max_retry_delay=30)
    thread.start()
    try:
        yield
    finally:
        thread.stop()
        thread.join()
