"""Choose what a browser shows for an item: the original file if it can, otherwise a JPEG copy.

Copies are named after their content, so that no HTTP cache can serve an outdated image. A team's
Label Studio accepts no uploads into a project with several images per task, so there a copy is
embedded in the pair task as a data: URI.
"""

import base64
import hashlib
import logging
import posixpath
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ml_backend.atomic_write import write_atomic
from ml_backend.embedding.batch import THUMBNAIL_SIDE, EmbeddedImage
from ml_backend.errors import BfalError, ImageReplacedError
from ml_backend.images import urls
from ml_backend.images.decode import decode_image, encode_jpeg
from ml_backend.images.fetch import ImageFetcher, ImageFile
from ml_backend.images.shapes import (
    Shape,
    compute_decode_side,
    render_close_up,
    render_with_context,
)
from ml_backend.pool.item_table import StoredItem

logger = logging.getLogger(__name__)

SERVED_SIDE = 1000
INLINE_SIDE = 720
# Increase this when decoding changes, so that cached copies and thumbnails are rendered again.
RENDER_VERSION = 2


class ImageRenderer:
    """Renders and caches copies and thumbnails below `directory`.

    `fetch` returns an item's file, or raises ImageReplacedError.
    """

    def __init__(
        self, directory: Path, fetcher: ImageFetcher, fetch: Callable[[StoredItem], ImageFile]
    ) -> None:
        self._fetcher = fetcher
        self._fetch = fetch
        self._root = fetcher.document_root
        self._copies_directory = (self._root or directory) / urls.COPIES_DIRECTORY
        self._thumbnails_directory = directory / "thumbnails"
        self.copy_side = SERVED_SIDE if self._root else INLINE_SIDE
        # Only the Label Studio of `bfal up` is known to serve the copies directory.
        self._pins_originals = bool(
            self._root and (self._root / urls.PHOTOS_DIRECTORY).is_symlink()
        )

    def get_display_url(self, image: StoredItem, small: bool, reused_url: bool) -> str:
        """Return the URL that a pair task shows for `image`.

        `small` allows a thumbnail. `reused_url` says that the image's URL has held another image,
        which a browser may have cached.
        """
        if _get_shape(image):
            return self._get_region_url(image, small)
        try:
            if original_url := self._get_original_url_or_save_copy(image, reused_url):
                return original_url
            if self._root:
                return _build_copy_url(_build_copy_name(_get_content_id(image), image.url))
            jpeg = self.get_thumbnail(image) if small else self._get_copy_path(image).read_bytes()
        except ImageReplacedError:
            raise
        except (BfalError, OSError) as error:
            # One question with a missing image is better than no questions.
            logger.warning("Cannot make a copy of task %d's image: %s", image.task_id, error)
            if urls.is_web(image.url):
                return image.url
            return urls.get_studio_path(image.url, self._fetcher.source_project) or image.url
        return _build_data_uri(image.url, jpeg)

    def get_thumbnail(self, image: StoredItem) -> bytes:
        """Return a small JPEG of the image or the region, from the cache if it is there."""
        if jpeg := self.get_cached_thumbnail(image):
            return jpeg
        if shape := _get_shape(image):
            decode_side = compute_decode_side([shape], THUMBNAIL_SIDE // 2)
            photo = decode_image(self._fetch(image).data, decode_side).image
            thumbnail = render_close_up(photo, shape, (THUMBNAIL_SIDE, THUMBNAIL_SIDE))
        else:
            copy_path = self._get_copy_path(image)
            data = copy_path.read_bytes() if copy_path.exists() else self._fetch(image).data
            thumbnail = decode_image(data, THUMBNAIL_SIDE).image
        jpeg = encode_jpeg(thumbnail, THUMBNAIL_SIDE)
        self._save_thumbnail(_get_content_id(image), jpeg)
        return jpeg

    def get_cached_thumbnail(self, image: StoredItem) -> bytes | None:
        """Return the thumbnail of `image` if it is in the cache, or None."""
        with suppress(OSError):
            return self._get_thumbnail_path(_get_content_id(image)).read_bytes()
        return None

    def render_view(self, image: StoredItem, side: int) -> bytes:
        """Return a JPEG within a square of `side`: the image, or a region beside its photo."""
        data = self._fetch(image).data
        if shape := _get_shape(image):
            photo = decode_image(data, compute_decode_side([shape], side // 3)).image
            return encode_jpeg(render_with_context(photo, shape, side), side)
        return encode_jpeg(decode_image(data, side).image, side)

    def save_renderings(self, url: str, image: EmbeddedImage) -> None:
        """Cache any copy and thumbnail that were made while the image at `url` was embedded."""
        if image.digest and image.copy:
            write_atomic(self._copies_directory / _build_copy_name(image.digest, url), image.copy)
        if image.digest and image.thumbnail:
            self._save_thumbnail(image.digest, image.thumbnail)

    def _save_thumbnail(self, content_id: str, jpeg: bytes) -> None:
        with suppress(OSError):  # On a full disk it is rendered again next time.
            write_atomic(self._get_thumbnail_path(content_id), jpeg)

    def _get_region_url(self, image: StoredItem, small: bool) -> str:
        """Return the URL of a region's view. The original is no fallback: it has no outline."""
        name = _build_copy_name(_get_content_id(image), image.url, "-small" if small else "")
        path = self._copies_directory / name
        if not path.exists():
            jpeg = self.get_thumbnail(image) if small else self.render_view(image, self.copy_side)
            write_atomic(path, jpeg)
        return (
            _build_copy_url(name) if self._root else _build_data_uri(image.url, path.read_bytes())
        )

    def _get_original_url_or_save_copy(self, image: StoredItem, reused_url: bool) -> str | None:
        """Return the original's URL if a browser can show it. Otherwise ensure a copy exists."""
        if image.is_browser_ready and (url := self._get_original_url(image, reused_url)):
            return url
        if self._get_copy_path(image).exists():
            return None
        # The short side of a 4:3 photo, so that it can be decoded at a quarter of its size.
        decoded = decode_image(self._fetch(image).data, self.copy_side * 3 // 4)
        # With user-supplied features, the image has not been decoded before.
        if decoded.is_browser_ready and (url := self._get_original_url(image, reused_url)):
            return url
        jpeg = encode_jpeg(decoded.image, self.copy_side)
        write_atomic(self._get_copy_path(image), jpeg)
        return None

    def _get_original_url(self, image: StoredItem, reused_url: bool) -> str | None:
        """Return a URL at which a browser gets the original bytes, or None if there is none."""
        if not image.browser_url:
            return None
        if not (self._pins_originals and self._fetcher.get_local_file(image.url)):
            return None if reused_url else image.browser_url
        # A duplicate keeps an old pair intact when the original is replaced or deleted.
        name = f"{_build_cache_stem(_get_content_id(image))}/{urls.parse_local_path(image.url)}"
        if not (self._copies_directory / name).exists():
            write_atomic(self._copies_directory / name, self._fetch(image).data)
        return _build_copy_url(name)

    def _get_thumbnail_path(self, content_id: str) -> Path:
        return self._thumbnails_directory / f"{_build_cache_stem(content_id)}.jpg"

    def _get_copy_path(self, image: StoredItem) -> Path:
        return self._copies_directory / _build_copy_name(_get_content_id(image), image.url)


def is_copy(url: str) -> bool:
    """Return whether `url` refers to a copy, whose content never changes."""
    path = urls.parse_local_path(url) or ""
    return urls.is_inline(url) or path.startswith(f"{urls.COPIES_DIRECTORY}/")


def _get_shape(image: StoredItem) -> Shape | None:
    return Shape.parse(image.shape) if image.shape else None


def _get_content_id(image: StoredItem) -> str:
    """Return a string that changes whenever the rendering of `image` would."""
    if image.digest and not image.shape:
        return image.digest
    return f"{image.item} {image.url} {image.shape}"


def _build_cache_stem(content_id: str) -> str:
    key = hashlib.sha256(f"{RENDER_VERSION} {content_id}".encode()).hexdigest()
    return f"{key[:2]}/{key[2:20]}"


def _build_copy_name(content_id: str, url: str, variant: str = "") -> str:
    return f"{_build_cache_stem(content_id)}{variant}-{_sanitize_file_name(url)}.jpg"


def _build_copy_url(name: str) -> str:
    return urls.build_local_url(f"{urls.COPIES_DIRECTORY}/{name}")


def _build_data_uri(url: str, jpeg: bytes) -> str:
    name = _sanitize_file_name(url).encode("ascii", "replace").decode().replace("?", "_")
    return f"data:image/jpeg;name={name};base64,{base64.b64encode(jpeg).decode()}"


def _sanitize_file_name(url: str) -> str:
    """Return the file's name, made safe for a path and a URL and cut to 200 bytes."""
    name = re.sub(r"[^\w.-]", "_", posixpath.basename(urls.get_file_path(url)))
    return name.encode()[:200].decode(errors="ignore") or "image"
