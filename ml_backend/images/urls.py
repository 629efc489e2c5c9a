"""Build, parse and classify the image URLs of Label Studio's tasks."""

import base64
import os
import posixpath
import re
from urllib.parse import quote, unquote, unquote_to_bytes, urlsplit

# Below Label Studio's document root: the link to the images of `bfal up`, and copies for browsers.
PHOTOS_DIRECTORY = "photos"
COPIES_DIRECTORY = "copies"

_STUDIO_FILE = re.compile(r"/(data/upload/|data/local-files/?\?|storage-data/uploaded/\?).*")
_UPLOAD = re.compile(r"(?:^|[/=])upload/\d+/(?:[0-9a-f]{8}-)?([^/]+)$")
_NAMED_UPLOAD = re.compile(r"(?:^|/data/|\?filepath=)upload/\d+/[0-9a-f]{8}-[^/]+$")
_LOCAL_FILE = re.compile(r"/data/local-files/?\?(?:[^#]*&)?d=([^&#]*)")
# One whose path needs neither decoding nor normalizing, which take five times as long.
_PLAIN_LOCAL_FILE = re.compile(r"/data/local-files/\?d=((?:\w[\w.-]*+/)*+\w[\w.-]*+)", re.ASCII)
_CLOUD_SCHEMES = ("s3://", "gs://", "azure-blob://", "azure-spi://")


def build_local_url(path: str) -> str:
    """Return the URL at which Label Studio serves `path`, relative to its document root."""
    return "/data/local-files/?d=" + quote(os.fsencode(path))


def build_photo_url(path: str) -> str:
    """Return the URL at which the Label Studio of `bfal up` serves the image at relative `path`."""
    return build_local_url(f"{PHOTOS_DIRECTORY}/{path}")


def parse_local_path(url: str) -> str | None:
    """Return the path in a local-files URL, confined to the root, or None for other URLs."""
    if match := _PLAIN_LOCAL_FILE.fullmatch(url):
        return match[1]
    if not (match := _LOCAL_FILE.search(url)):
        return None
    path = os.fsdecode(unquote_to_bytes(match[1].replace("+", " ")))
    return posixpath.normpath("/" + path).lstrip("/")


def is_inline(url: str) -> bool:
    """Return whether `url` is a data: URI."""
    return url[:5].lower() == "data:"


def is_web(url: str) -> bool:
    """Return whether `url` is an absolute HTTP or HTTPS URL."""
    return url[:8].lower().startswith(("http://", "https://"))


def is_immutable(url: str) -> bool:
    """Return whether the content can never change. Label Studio names each upload uniquely."""
    return is_inline(url) or bool(_NAMED_UPLOAD.search(url))


def get_origin(url: str) -> tuple[str, str | None, int]:
    """Return the scheme, host and port of `url`."""
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)


def get_studio_path(url: str, source_project: int) -> str | None:
    """Return the path at which Label Studio serves this image to any project, or else None.

    A full URL counts too, whatever its host: the name under which Label Studio knows itself is
    often not the one under which bfal reaches it.
    """
    if url.startswith(_CLOUD_SCHEMES):
        encoded = quote(base64.urlsafe_b64encode(url.encode()))
        name = quote(posixpath.basename(url))
        # Newer versions call this /resolve/, but all of them accept the older name.
        return f"/projects/{source_project}/presign/?fileuri={encoded}&name={name}"
    if url.startswith("upload/"):
        return "/data/" + quote(url)
    if is_web(url):
        match = _STUDIO_FILE.search(url)
        return match[0] if match else None
    return url if url.startswith("/") else None


def is_upload(url: str) -> bool:
    """Return whether `url` refers to a file that was uploaded to Label Studio."""
    return not is_inline(url) and bool(_UPLOAD.search(url))


def get_file_path(url: str) -> str:
    """Return the image's decoded path, without the prefix that Label Studio adds to an upload."""
    if is_inline(url):
        return ""
    if (path := parse_local_path(url)) is not None:
        return path
    if url.startswith(_CLOUD_SCHEMES):
        return url.partition("://")[2]
    if (is_web(url) or url.startswith("/")) and "?filepath=" not in url:
        url = re.split("[?#]", url)[0]
    path = unquote(url.split("://")[-1])
    upload = _UPLOAD.search(path)
    return upload[1] if upload else path
