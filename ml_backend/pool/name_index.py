"""Resolving the file names in users' tables to source tasks, and the names that exports write."""

import hashlib
import os
import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from ml_backend.errors import BfalError
from ml_backend.images import urls
from ml_backend.images.discovery import SUPPORTED_EXTENSION
from ml_backend.pool.image_table import ListedImage

_AMBIGUOUS = -1
# Django truncates an upload's path to 100 characters, the last seven of which are random.
_TRUNCATED_UPLOAD = re.compile(r"(.{55,})_[a-z0-9]{7}(\.\w+)")
_ABSOLUTE_PATH = re.compile(r"/|~/|[A-Za-z]:/")

Normalizer = Callable[[str], str]


class _Match(NamedTuple):
    task_id: int
    prefix: str = ""  # the name's directories above the pool's common directory
    is_verified: bool = True  # whether `prefix` is known to lead to that directory


def get_display_path(url: str, is_local_pool: bool) -> str:
    """Return the file path of `url`; with `is_local_pool`, relative to `bfal up`'s directory."""
    path = urls.parse_local_path(url) if is_local_pool else None
    if path is None:
        return urls.get_file_path(url)
    return path.removeprefix(f"{urls.PHOTOS_DIRECTORY}/")


def get_photo_directory(document_root: Path | None) -> Path | None:
    """Return the directory that local URLs call `photos`, with symbolic links resolved."""
    return (document_root / urls.PHOTOS_DIRECTORY).resolve() if document_root else None


def make_path_getter(images: Iterable[ListedImage], is_local_pool: bool) -> Callable[[str], str]:
    """Return a function that maps an image's URL to a name that no other of `images` has.

    The name is `get_display_path`'s, unless that is empty or several URLs share it.
    """
    remote_urls = {url for _, url, _ in images if "local-files" not in url}
    path_counts = Counter(map(urls.get_file_path, remote_urls))

    def get_path(url: str) -> str:
        path = get_display_path(url, is_local_pool)
        return path if path and path_counts[path] <= 1 else _get_stored_name(url)

    return get_path


class ImageNameIndex:
    """Finds an image by its URL, its path, or a trailing part of its path that is unique.

    A name's directories must not contradict the image's: `val/2.jpg` never matches `train/2.jpg`.

    Args:
        images: (task id, URL, row) of each image.
        photo_directory: the directory given to `bfal up`, which local URLs call `photos`.
    """

    def __init__(self, images: Iterable[ListedImage], photo_directory: Path | None = None) -> None:
        self.urls = {task_id: url for task_id, url, _ in images}
        # Tasks with one URL show one image, for which the first of them stands.
        self._task_by_url = {url: task_id for task_id, url in reversed(self.urls.items())}
        paths = {task_id: urls.get_file_path(url) for url, task_id in self._task_by_url.items()}
        common_prefix = posixpath.commonprefix([path for path in paths.values() if path])
        root = common_prefix[: common_prefix.rfind("/") + 1]
        self._relative_paths = {task_id: path.removeprefix(root) for task_id, path in paths.items()}
        top_directory, _, subdirectory = root.partition("/")
        if photo_directory and top_directory == urls.PHOTOS_DIRECTORY:
            root = (photo_directory / subdirectory).as_posix()
        self._root = root.rstrip("/")
        self._indexes: dict[Normalizer, tuple[dict[str, int], dict[str, int]]] = {}
        self._resolve_path = cache(os.path.realpath)

    def get_relative_path(self, task_id: int) -> str:
        """Return the image's path below the directory that contains the whole pool."""
        return self._relative_paths[self._task_by_url[self.urls[task_id]]]

    def find_task(self, name: str) -> int | None:
        """Return the id of the task that `name` identifies, or None.

        Raises:
            BfalError: if `name` matches several images.
        """
        match = self._match_name(name, None)
        return match.task_id if match else None

    def find_tasks(
        self, path: Path, names: Sequence[str], locate: Callable[[int], str]
    ) -> list[int | None]:
        """Return `find_task` of each of the `names` in the file at `path`.

        Args:
            locate: describes the position in the file of an index in `names`, as in "line 7".

        Raises:
            BfalError: if a name matches several images, or if the names have several directories
                that could each be the pool's.
        """
        task_ids: list[int | None] = []
        first_matches: dict[int | None, tuple[int, _Match]] = {}
        for index, name in enumerate(names):
            try:
                match = self._match_name(name, path.parent)
            except BfalError as error:
                raise BfalError(f"{path}, {locate(index)}: {error}") from None
            task_ids.append(match.task_id if match else None)
            if match and match.prefix:
                # Each upload may come from a directory of its own.
                scope = match.task_id if urls.is_upload(self.urls[match.task_id]) else None
                first_index, first = first_matches.setdefault(scope, (index, match))
                if first.prefix != match.prefix and not (first.is_verified and match.is_verified):
                    raise BfalError(
                        f"{path}, {locate(index)}: {name!r} and {names[first_index]!r} are in "
                        "different directories, and either could be the project's: keep only the "
                        "rows of the project's images"
                    )
        return task_ids

    def _match_name(self, name: str, base_directory: Path | None) -> _Match | None:
        task_id = self._task_by_url.get(name) or self._task_by_relative_path.get(name)
        if task_id and task_id != _AMBIGUOUS:
            return _Match(task_id)
        is_url = "://" in name or name.startswith(("/data/local-files", "/data/upload/"))
        path = get_display_path(name, is_local_pool=True) if is_url else name
        match = self._match_path(path, base_directory) or self._match_upload(path)
        if match and match.task_id == _AMBIGUOUS:
            raise BfalError(
                f"{name!r} matches several images: add its directory, or give its URL instead"
            )
        return match

    def _match_path(self, path: str, base_directory: Path | None) -> _Match | None:
        posix_path = posixpath.normpath(path.replace("\\", "/")) if path else ""
        for normalize in (str, _fold_path, _fold_stem):
            # A different extension means a different file, unless the name has none.
            if normalize is _fold_stem and SUPPORTED_EXTENSION.search(path):
                break
            by_path, by_suffix = self._get_indexes(normalize)
            for spelling in dict.fromkeys([path, posix_path]):
                for prefix, suffix in _iter_path_splits(spelling):
                    task_id = by_path.get(normalize(suffix))
                    if task_id and (match := self._check_prefix(task_id, prefix, base_directory)):
                        return match
                if task_id := by_suffix.get(normalize(spelling)):
                    return _Match(task_id)
        return None

    def _check_prefix(
        self, task_id: int, prefix: str, base_directory: Path | None
    ) -> _Match | None:
        """Return a match unless `prefix` names another directory than the pool's."""
        if not prefix:
            return _Match(task_id)
        root = _fold_path(f"/{self._root.lstrip('/')}") if self._root else ""
        directory = _fold_path("/" + re.sub(r"^(\.\./)*/?", "", prefix))
        if root.endswith(directory):
            return _Match(task_id, prefix)
        if self._root.startswith("/") and base_directory and "\0" not in prefix:
            resolved = self._resolve_path(base_directory / prefix)
            if resolved == self._root:
                return _Match(task_id, prefix)
            if os.path.isdir(resolved):  # noqa: PTH112 (it never raises)
                return None
        # A data set that has moved keeps at least the name of its directory.
        has_moved = posixpath.basename(directory) == posixpath.basename(root)
        if directory.endswith(root) or (has_moved and _ABSOLUTE_PATH.match(prefix)):
            return _Match(task_id, prefix, is_verified=False)
        return None

    def _match_upload(self, path: str) -> _Match | None:
        """Match an upload, whose directory, special characters and long tail Label Studio drops."""
        if task_id := self._task_by_stored_name.get(path):
            return _Match(task_id)
        by_name, by_truncated_name, truncated_lengths = self._upload_indexes
        prefix, file_name = posixpath.split(path.replace("\\", "/"))
        # macOS uploads accents as combining characters, which are then dropped too.
        for form in ("NFC", "NFD") if by_name else ():
            key = _sanitize_upload_name(unicodedata.normalize(form, file_name))
            stem, extension = posixpath.splitext(key)
            truncated = (by_truncated_name.get(stem[:n] + extension) for n in truncated_lengths)
            if task_id := by_name.get(key) or next(filter(None, truncated), None):
                return _Match(task_id, prefix, is_verified=False)
        return None

    def _get_indexes(self, normalize: Normalizer) -> tuple[dict[str, int], dict[str, int]]:
        """Return task ids by relative path, and by each shorter trailing part of that path."""
        if normalize not in self._indexes:
            paths = [(normalize(path), task) for task, path in self._relative_paths.items() if path]
            suffixes = (
                (suffix, task_id)
                for path, task_id in paths
                for prefix, suffix in _iter_path_splits(path)
                if prefix
            )
            self._indexes[normalize] = _build_index(paths), _build_index(suffixes)
        return self._indexes[normalize]

    @cached_property
    def _task_by_relative_path(self) -> dict[str, int]:
        """The usual spelling of a name, which needs none of the other indexes."""
        return _build_index((path, task) for task, path in self._relative_paths.items() if path)

    @cached_property
    def _task_by_stored_name(self) -> dict[str, int]:
        return _build_index(
            (_get_stored_name(url), task_id)
            for url, task_id in self._task_by_url.items()
            if urls.is_inline(url) or urls.is_upload(url)
        )

    @cached_property
    def _upload_indexes(self) -> tuple[dict[str, int], dict[str, int], list[int]]:
        """Task ids by file name and by truncated name, and the lengths of the truncated stems."""
        names = [
            (urls.get_file_path(url).casefold(), task_id)
            for url, task_id in self._task_by_url.items()
            if urls.is_upload(url)
        ]
        stems = [(SUPPORTED_EXTENSION.sub("", name), task_id) for name, task_id in names]
        truncated = [
            (match, task_id)
            for name, task_id in names
            if (match := _TRUNCATED_UPLOAD.fullmatch(name))
        ]
        by_truncated_name = _build_index((match[1] + match[2], task) for match, task in truncated)
        lengths = sorted({len(match[1]) for match, _ in truncated}, reverse=True)
        return _build_index(names + stems), by_truncated_name, lengths


def _get_stored_name(url: str) -> str:
    """Return a unique name: an upload's name on the server, an inline image's hash, or the URL."""
    if urls.is_inline(url):
        return f"inline-{hashlib.sha256(url.encode(errors='replace')).hexdigest()[:16]}"
    return posixpath.basename(unquote(url)) if urls.is_upload(url) else url


def _fold_path(path: str) -> str:
    """Remove differences in letter case, Unicode normalization, and spaces against underscores."""
    return unicodedata.normalize("NFKC", path).casefold().replace(" ", "_")


def _fold_stem(path: str) -> str:
    return SUPPORTED_EXTENSION.sub("", _fold_path(path))


def _sanitize_upload_name(name: str) -> str:
    """Apply Django's `get_valid_filename` to a name whose quotes a browser has escaped."""
    return re.sub(r"[^-\w.]", "", name.strip().replace(" ", "_").replace('"', "22")).casefold()


def _iter_path_splits(path: str) -> Iterator[tuple[str, str]]:
    """Yield ("", "a/b/c"), ("a", "b/c") and ("a/b", "c") for "a/b/c"."""
    yield "", path
    for separator in re.finditer("/", path):
        yield path[: separator.start()], path[separator.end() :]


def _build_index(entries: Iterable[tuple[str, int]]) -> dict[str, int]:
    """Map each key to its task id, or to _AMBIGUOUS if several tasks have it."""
    index: dict[str, int] = {}
    for key, task_id in entries:
        if index.setdefault(key, task_id) != task_id:
            index[key] = _AMBIGUOUS
    return index
