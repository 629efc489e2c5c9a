"""Download files from the Hugging Face hub, or only the tensors of one tower of a model."""

import hashlib
import json
import logging
import os
import shutil
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from platformdirs import user_cache_path

from ml_backend.errors import BfalError
from ml_backend.formatting import format_megabytes

if TYPE_CHECKING:
    import httpx2


WEIGHTS_FILE = "model.safetensors"
CHUNK_BYTES = 1 << 20
MAX_HEADER_BYTES = 1 << 20
MAX_TIMEOUT_SECONDS = 600
# Reserved for the graph that is built from the weights, and for the answer log.
MIN_FREE_BYTES = 500_000_000


def get_cache_directory() -> Path:
    return user_cache_path("bfal")


def find_cached_file(repository: str, name: str, revision: str | None = None) -> Path | None:
    """Return the path of a file in the hub client's cache, or None. Makes no request."""
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(repository, name, revision=revision)
    return Path(path) if isinstance(path, str) else None


def download_file(repository: str, name: str, revision: str | None = None) -> Path:
    """Return the local path of a hub file. A cached file is returned without any request."""
    from huggingface_hub import hf_hub_download

    if path := find_cached_file(repository, name, revision):
        return path
    configure_hub_client()
    try:
        return Path(hf_hub_download(repository, name, revision=revision))
    except Exception as error:  # The types depend on the HTTP library of the installed version.
        raise _make_download_error(repository, _describe_failure(error)) from error


@cache
def configure_hub_client() -> None:
    """Apply bfal's TLS and proxy configuration to the hub client of this process."""
    import httpx2
    from huggingface_hub import constants, get_session, set_client_factory

    from ml_backend.http_config import create_ssl_context, is_loopback

    context = create_ssl_context()
    event_hooks = get_session().event_hooks
    event_hooks["request"].append(_limit_timeouts)
    set_client_factory(
        lambda: httpx2.Client(
            verify=context,
            trust_env=not is_loopback(constants.ENDPOINT),
            event_hooks=event_hooks,
            follow_redirects=True,
            timeout=None,
        )
    )
    # Xet has an HTTP stack of its own, which this configuration would not reach.
    constants.HF_HUB_DISABLE_XET = True
    # Offline, the client logs a warning for each retry. The BfalError reports the failure once.
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)


def _limit_timeouts(request: httpx2.Request) -> None:
    """Cap the timeouts of `request`, since a huge HF_HUB_ETAG_TIMEOUT overflows the selector."""
    request.extensions["timeout"] = {
        name: min(seconds or MAX_TIMEOUT_SECONDS, MAX_TIMEOUT_SECONDS)
        for name, seconds in request.extensions["timeout"].items()
    }


@dataclass(frozen=True)
class Tower:
    """The tensors whose names start with `prefix`, which are contiguous in a model's weights file.

    They are downloaded by a range request, and cached as a safetensors file of their own.
    """

    repository: str
    revision: str
    prefix: str
    size: int  # of the tensors, in bytes
    digest: str  # SHA-256 of the tensors

    @property
    def path(self) -> Path | None:
        """The cached tower, else the whole weights file if the hub's cache has it, else None."""
        if self._cache_path.exists():
            return self._cache_path
        return find_cached_file(self.repository, WEIGHTS_FILE, self.revision)

    def download_weights(self) -> Path:
        """Download the tower unless it is cached, and return the path of its safetensors file."""
        for _ in self.iter_download():
            pass
        return self.path or self._cache_path

    def iter_download(self) -> Generator[int]:
        """Download the tower, yielding the byte count so far. An interrupted download resumes."""
        from filelock import FileLock, Timeout

        partial_path = self._cache_path.with_suffix(".partial")
        while self.path is None:
            try:
                partial_path.parent.mkdir(parents=True, exist_ok=True)
                with FileLock(partial_path.with_suffix(".lock"), timeout=0, thread_local=False):
                    if self.path is None:
                        yield from self._download_into(partial_path)
                        partial_path.replace(self._cache_path)
            except Timeout:  # Another project is downloading it.
                time.sleep(0.2)
                yield min(_get_file_size(partial_path), self.size)
            except OSError as error:
                raise make_cache_error(error) from error

    @property
    def _cache_path(self) -> Path:
        return get_cache_directory() / f"{self.prefix}-{self.digest[:16]}.safetensors"

    def _download_into(self, partial_path: Path) -> Iterator[int]:
        """Append the missing bytes to `partial_path` and verify them, yielding the byte count."""
        required_bytes = self.size - _get_file_size(partial_path) + MIN_FREE_BYTES
        free_bytes = shutil.disk_usage(partial_path.parent).free
        if free_bytes < required_bytes:
            raise BfalError(
                f"{self.repository} needs {format_megabytes(required_bytes)} in "
                f"{partial_path.parent}, which has {format_megabytes(free_bytes)} free: "
                "free some space, or set XDG_CACHE_HOME"
            )
        header, offset = self._fetch_header()
        with partial_path.open("a+b") as file:
            if file.tell() < len(header):
                file.truncate(0)
                file.write(header)
                file.flush()
            byte_count = _get_file_size(partial_path) - len(header)
            yield byte_count
            for chunk in self._iter_range(offset + byte_count, offset + self.size):
                byte_count += file.write(chunk)
                yield byte_count
            file.seek(len(header))
            is_intact = hashlib.file_digest(file, "sha256").hexdigest() == self.digest
            file.flush()
            os.fsync(file.fileno())
        if not is_intact:
            partial_path.unlink()
            raise _make_download_error(self.repository, "damaged download: SHA-256 mismatch")

    def _fetch_header(self) -> tuple[bytes, int]:
        """Return a safetensors header for the tower, and its tensors' offset in the hub's file."""
        length = int.from_bytes(b"".join(self._iter_range(0, 8)), "little")
        try:
            entries = json.loads(b"".join(self._iter_range(8, 8 + min(length, MAX_HEADER_BYTES))))
            tensors = {
                name: entry for name, entry in entries.items() if name.startswith(self.prefix)
            }
            start = min(tensor["data_offsets"][0] for tensor in tensors.values())
        except ValueError, KeyError, AttributeError:
            cause = "damaged download: invalid safetensors header"
            raise _make_download_error(self.repository, cause) from None
        for tensor in tensors.values():
            tensor["data_offsets"] = [offset - start for offset in tensor["data_offsets"]]
        header = json.dumps(tensors).encode()
        header += b" " * (-len(header) % 8)
        return len(header).to_bytes(8, "little") + header, 8 + length + start

    def _iter_range(self, start: int, end: int) -> Iterator[bytes]:
        """Yield the bytes [start, end) of the hub's weights file, through the hub client."""
        import httpx2
        from huggingface_hub import constants, get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        if constants.HF_HUB_OFFLINE:
            raise _make_download_error(self.repository, "HF_HUB_OFFLINE is set")
        if start >= end:
            return
        configure_hub_client()
        url = hf_hub_url(self.repository, WEIGHTS_FILE, revision=self.revision)
        headers = build_hf_headers()
        headers |= {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        try:
            with get_session().stream("GET", url, headers=headers, timeout=timeout) as response:
                response.raise_for_status()
                # A mirror that ignores Range responds with HTTP 200 and the whole file.
                position = start if response.status_code == 206 else 0
                for chunk in response.iter_bytes(CHUNK_BYTES):
                    yield chunk[max(0, start - position) : end - position]
                    position += len(chunk)
                    if position >= end:
                        return
        except httpx2.HTTPError as error:
            raise _make_download_error(self.repository, _describe_failure(error)) from error


def make_cache_error(error: OSError) -> BfalError:
    """Return the error to raise when the model cache cannot be written."""
    return BfalError(
        f"cannot keep the model in {get_cache_directory()} ({error.strerror}): "
        "set XDG_CACHE_HOME to a writable directory"
    )


def _get_file_size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def _describe_failure(error: Exception) -> str:
    """Return the HTTP status or the transport error behind a failed download."""
    from ml_backend.http_config import describe_error

    # The hub client wraps a transport error in "the file is not in the cache".
    cause = error.__cause__ if isinstance(error, FileNotFoundError) else None
    if isinstance(cause, Exception):
        error = cause
    response = getattr(error, "response", None)
    if response is None:
        return describe_error(error)
    hint = "; check the name and HF_TOKEN" if response.status_code in (401, 403) else ""
    return f"HTTP status {response.status_code}{hint}"


def _make_download_error(repository: str, cause: str) -> BfalError:
    return BfalError(f"cannot download {repository} from Hugging Face ({cause})")


class BackgroundDownload:
    """Runs one download in a thread of its own, so that a slow network blocks no other work."""

    def __init__(self) -> None:
        # The bytes received so far, or None while no download runs.
        self.byte_count: int | None = None
        self._error: Exception | None = None
        self._is_stopped = False

    def ensure_started(self, iter_download: Callable[[], Generator[int]]) -> bool:
        """Start `iter_download`, which yields byte counts, unless it runs. Return True if started.

        If the last attempt has failed, its error is raised instead, once.
        """
        if self.byte_count is not None:
            return False
        if error := self._error:
            self._error = None
            raise error
        self.byte_count = 0
        threading.Thread(
            target=self._run, args=[iter_download], name="download", daemon=True
        ).start()
        return True

    def stop(self) -> None:
        self._is_stopped = True

    def _run(self, iter_download: Callable[[], Generator[int]]) -> None:
        try:
            with closing(iter_download()) as byte_counts:
                for byte_count in byte_counts:
                    self.byte_count = byte_count
                    if self._is_stopped:
                        return
        except Exception as error:
            self._error = error
        finally:
            self.byte_count = None
