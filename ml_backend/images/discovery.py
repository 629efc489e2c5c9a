"""Find the image files in a directory tree.

Label Studio's own environment imports this module, so it uses only the standard library.
"""

import logging
import os
import re
from collections import deque
from pathlib import Path

from ml_backend.errors import BfalError

logger = logging.getLogger(__name__)

SUPPORTED_EXTENSION = re.compile(
    r"\.(jpe?g|jpe|jfif|mpo|a?png|gif|bmp|webp|tiff?|btf|hei[cf]|hif|avif|jp2|j2k|p[bgpn]m|tga|ico)$",
    re.IGNORECASE,
)
_UNSUPPORTED_FORMATS = (
    "3fr|arw|cr[23w]|dng|iiq|nef|nrw|orf|pef|raf|raw|rw2|sr2|srw|x3f",  # camera raw
    r"dcm|dicom|ima|mh[ad]|nii|nii\.gz|nrrd",  # medical
    "czi|dm[34]|ims|lif|lsm|mrc|mrxs|nd2|ndpi|oi[bfr]|stk|svs|vsi|zvi",  # microscopy
    "ecw|fits?|fts|sid",  # astronomy and remote sensing
    "dds|eps|exr|hdr|jxl|jxr|pcx|ps[bd]|qoi|svg|xcf",  # graphics
)
# These files join the pool too, so that they are listed as unreadable and not silently missing.
UNSUPPORTED_EXTENSION = re.compile(rf"\.({'|'.join(_UNSUPPORTED_FORMATS)})$", re.IGNORECASE)
# JPEG, PNG, GIF, TIFF, WebP, HEIC, AVIF and DICOM, for files without an extension.
_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8|II[*+]\0|MM\0[*+]|RIFF....WEBP|....ftyp(hei[cx]|mif1|avif)"
    rb"|.{128}DICM",
    re.DOTALL,
)
_SIGNATURE_BYTES = 132
_SYSTEM_DIRECTORIES = {
    "#recycle",
    "$recycle.bin",
    "@eadir",
    "@recycle",
    "__macosx",
    "lost+found",
    "system volume information",
}


def find_images(directory: Path) -> list[str]:
    """Return the images in and below `directory`, as sorted relative paths with forward slashes.

    Hidden files and system directories are skipped. Raises BfalError if there is no image.
    """
    if not directory.is_dir():
        raise BfalError(f"{directory} is not a folder")
    paths = []
    visited = set()
    pending = deque([(directory, "")])
    while pending:
        current, prefix = pending.popleft()
        try:
            resolved = current.resolve()
            if resolved in visited:
                continue
            visited.add(resolved)
            entries = sorted(os.scandir(current), key=lambda entry: entry.name)
        except OSError as error:
            if not prefix:
                raise BfalError(f"cannot read {directory}: {error.strerror}") from None
            logger.warning("Skipping the directory %s: %s", current, error.strerror)
            continue
        for entry in entries:
            name = entry.name
            if name.startswith(".") or name.lower() in _SYSTEM_DIRECTORIES:
                continue
            if entry.is_dir(follow_symlinks=False):
                pending.appendleft((Path(entry.path), f"{prefix}{name}/"))
            elif entry.is_symlink() and Path(entry.path).is_dir():
                # Links come last, so that a directory that is reachable both ways keeps its own
                # name. A link to an ancestor would add the directory's siblings.
                if not resolved.is_relative_to(Path(entry.path).resolve()):
                    pending.append((Path(entry.path), f"{prefix}{name}/"))
            elif _is_image_file(entry):
                paths.append(prefix + name)
    if not paths:
        raise BfalError(f"there are no images in {directory} or its subfolders")
    return sorted(paths)


def has_image_signature(path: Path) -> bool:
    """Return whether `path` is a readable file that starts with an image format's signature."""
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return bool(_SIGNATURE.match(file.read(_SIGNATURE_BYTES)))
    except OSError:
        return False


def _is_image_file(entry: os.DirEntry[str]) -> bool:
    if SUPPORTED_EXTENSION.search(entry.name) or UNSUPPORTED_EXTENSION.search(entry.name):
        return True
    # DICOM files are often named by a UID, such as 1.2.840.113619.
    _, dot, extension = entry.name.rpartition(".")
    return (not dot or extension.isdecimal()) and has_image_signature(Path(entry.path))
