"""Atomic file writes: after a crash or a power loss, a file is either complete or unchanged."""

import glob
import os
import secrets
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

# A temporary file that is unmodified for this long was left by a killed process.
STALE_TEMP_FILE_SECONDS = 3600


@contextmanager
def open_atomic(target: Path, mode: int = 0o666, *, is_cache: bool = False) -> Iterator[BinaryIO]:
    """Yield a binary file that replaces `target` when the block ends without an exception.

    Of concurrent writers, the last to finish wins. On Linux the file has no name until then.
    Elsewhere a killed process leaves a hidden file, which a later write of `target` removes.

    Args:
        target: The path to write.
        mode: The file's permissions, before the umask.
        is_cache: Skip the flushes that only keep a finished write from being lost.
    """
    prefix = f".{target.name[:50]}"
    temporary_path = target.with_name(f"{prefix}.{secrets.token_hex(8)}.part")
    descriptor = _open_unnamed_file(target.parent, mode)
    is_unnamed = descriptor is not None
    if descriptor is None:
        _remove_stale_temp_files(target.parent.glob(f"{glob.escape(prefix)}.{'?' * 16}.part"))
        flags = os.O_CREAT | os.O_EXCL | os.O_RDWR | getattr(os, "O_BINARY", 0)
        descriptor = os.open(temporary_path, flags, mode)
    try:
        with os.fdopen(descriptor, "w+b") as file:
            yield file
            file.flush()
            flush_to_disk = os.fsync if is_cache else _sync_to_disk
            flush_to_disk(descriptor)
            if is_unnamed:
                # Only with a directory's descriptor does Python ask the kernel to follow the link.
                with _open_descriptor(Path("/proc/self/fd")) as descriptors:
                    os.link(str(descriptor), temporary_path, src_dir_fd=descriptors)
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)
    if not is_cache:
        sync_path(target.parent)


def write_atomic(path: Path, data: bytes) -> None:
    """Write `data` atomically to a cache file, and create its directory if needed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with open_atomic(path, is_cache=True) as file:
        file.write(data)


def sync_path(path: Path) -> None:
    """Flush a file, or the renames in a directory, to disk if the file system supports it."""
    with suppress(OSError), _open_descriptor(path) as descriptor:
        _sync_to_disk(descriptor)


def _remove_stale_temp_files(paths: Iterable[Path]) -> None:
    for path in paths:
        with suppress(OSError):
            if path.stat().st_mtime < time.time() - STALE_TEMP_FILE_SECONDS:
                path.unlink()


def _open_unnamed_file(directory: Path, mode: int) -> int | None:
    if sys.platform == "linux" and Path("/proc/self/fd").is_dir():
        with suppress(OSError):
            return os.open(directory, os.O_TMPFILE | os.O_RDWR, mode)
    return None


@contextmanager
def _open_descriptor(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _sync_to_disk(descriptor: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "darwin":  # where fsync leaves the data in the drive's cache
        import fcntl

        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
