"""Fetch the file at a task's image URL: from disk, Label Studio, a web server or a data: URI."""

import binascii
import hashlib
import math
import os
import stat
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from urllib.parse import unquote_to_bytes, urlsplit

from ml_backend.errors import FileTooLargeError, ImageError
from ml_backend.images import urls
from ml_backend.images.discovery import UNSUPPORTED_EXTENSION
from ml_backend.images.download import MAX_FILE_BYTES, Downloader, NotModifiedError, PinnedAdapter

# A data: URI is repeated in every pair task that shows it.
MAX_INLINE_URL_LENGTH = 30_000


@dataclass(frozen=True)
class ImageFile:
    data: bytes
    # The URL at which a browser on Label Studio's pages can load these bytes, if there is one.
    browser_url: str | None
    # Identifies this version of the file on its disk or server. Empty if there is no validator.
    storage_etag: str = ""
    # The file has not changed since this Unix time.
    modified_at: float = math.inf

    @cached_property
    def digest(self) -> str:
        """A hash of the file's bytes."""
        return hashlib.sha256(self.data).hexdigest()[:32]

    @property
    def etag(self) -> str:
        """A string that changes with the file, and can usually be checked without reading it."""
        return self.storage_etag or self.digest


@dataclass(frozen=True)
class ImageFetcher:
    """Fetches a source project's images, from disk if below `document_root`. Picklable."""

    studio_url: str
    source_project: int
    document_root: Path | None = None

    def fetch_file(self, url: str, auth: Mapping[str, str], known_etag: str = "") -> ImageFile:
        """Return the file at `url`. `auth` holds the headers for Label Studio.

        Raises NotModifiedError, without reading the file, if its etag is `known_etag`, and
        ImageError on failure.
        """
        if not url:
            raise ImageError("the task has no image URL")
        if match := UNSUPPORTED_EXTENSION.search(urls.get_file_path(url)):
            raise ImageError(f"{match[1].upper()} files are not supported: convert to TIFF or PNG")
        if urls.is_inline(url):
            browser_url = url if len(url) <= MAX_INLINE_URL_LENGTH else None
            return ImageFile(_decode_data_uri(url), browser_url, modified_at=-math.inf)
        if path := urls.get_studio_path(url, self.source_project):
            sub_path = urlsplit(self.studio_url).path
            path = sub_path + path.removeprefix(sub_path if path.startswith(sub_path + "/") else "")
            if file := self.get_local_file(url):
                return _read_local_file(path, file, known_etag)
            try:
                studio_url = self.studio_url.removesuffix(sub_path) + path
                return self._download_file(studio_url, path, auth, known_etag)
            except ImageError as error:
                if not urls.is_web(url):
                    raise
                try:
                    return self._download_file(url, url, auth, known_etag)
                except ImageError as direct_error:
                    raise ImageError(
                        str(direct_error), direct_error.is_transient or error.is_transient
                    ) from None
        if urls.is_web(url):
            return self._download_file(url, url, auth, known_etag)
        raise ImageError("the URL is not an upload, a local file, cloud storage, http(s) or data:")

    def requires_token(self, url: str) -> bool:
        """Return whether fetching `url` needs Label Studio's token; only then is it passed on."""
        if self.get_local_file(url):
            return False
        if urls.get_studio_path(url, self.source_project):
            return True
        return urls.is_web(url) and (urlsplit(self.studio_url).hostname or "") in url.lower()

    def get_local_etag(self, url: str) -> str:
        """Return the current etag of a file on this disk, or an empty string for other images."""
        try:
            return _format_etag(os.stat(file)) if (file := self.get_local_file(url)) else ""  # noqa: PTH116
        except OSError:
            return ""

    def get_local_file(self, url: str) -> str | None:
        """Return the image's path below `document_root`, or None if it is not read from disk."""
        path = urls.parse_local_path(url) if self.document_root else None
        if not path or "\0" in path:
            return None
        # Not a Path, which would take longer to build than the file takes to look up.
        file = f"{self.document_root}/{path}"
        if url.startswith("/"):
            return file
        # With HOST set, Label Studio stores full URLs. Those may also belong to another server.
        return file if urls.is_web(url) and os.path.exists(file) else None  # noqa: PTH110

    def _download_file(
        self, url: str, browser_url: str, auth: Mapping[str, str], known_etag: str
    ) -> ImageFile:
        download = _get_downloader(self.studio_url).get(url, auth, known_etag)
        modified_at = -math.inf if urls.is_immutable(url) else download.modified_at or math.inf
        return ImageFile(
            download.data,
            browser_url if download.is_browser_accessible else None,
            download.etag,
            modified_at,
        )


def get_size_and_mtime(etag: str) -> str:
    """Return the part of a local file's `etag` that a rename preserves."""
    return etag.partition("/")[0]


@cache
def _get_downloader(studio_url: str) -> Downloader:
    """Return the process's one Downloader, which keeps its connections between batches."""
    return Downloader(studio_url, PinnedAdapter(pool_maxsize=32))


def _decode_data_uri(url: str) -> bytes:
    header, _, body = url.partition(",")
    if len(body) > MAX_FILE_BYTES * 4 // 3:
        raise FileTooLargeError(MAX_FILE_BYTES)
    data = unquote_to_bytes(body)
    try:
        return binascii.a2b_base64(data + b"==") if header.lower().endswith(";base64") else data
    except binascii.Error:
        raise ImageError("the data: URI is not valid base64") from None


def _read_local_file(url: str, file: str, known_etag: str) -> ImageFile:
    try:
        # Stat first, so that a file that changes during the read gets a new etag afterwards.
        status = Path(file).stat()
        if _format_etag(status) == known_etag:
            raise NotModifiedError
        if not stat.S_ISREG(status.st_mode):
            raise ImageError("it is not a regular file")
        if status.st_size > MAX_FILE_BYTES:
            raise FileTooLargeError(MAX_FILE_BYTES)
        data = Path(file).read_bytes()
    except OSError as error:
        # A drive may be unplugged or a share unmounted for a while.
        raise ImageError(f"cannot read the file: {error.strerror}", is_transient=True) from None
    # Label Studio cannot serve a file whose name is not valid UTF-8.
    is_servable = not any("\ud800" <= character <= "\udfff" for character in file)
    return ImageFile(data, url if is_servable else None, _format_etag(status), status.st_ctime)


def _format_etag(status: os.stat_result) -> str:
    # Files out of one archive can share size and time, but swapping them changes the ctime.
    return f"{status.st_size}-{status.st_mtime_ns}/{status.st_ctime_ns}"
