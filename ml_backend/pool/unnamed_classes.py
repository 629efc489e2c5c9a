"""Mark the placeholders of unnamed classes in an export, so that an import names no class by them.

The name alone is ambiguous: a data set may really have a class called "class 13".
"""

import os
from contextlib import suppress
from pathlib import Path

from bfal_core.partition.names import UNNAMED_PREFIX
from ml_backend.json_objects import Json

# The key of a COCO file or a `data.yaml` that lists the placeholders among its class names.
UNNAMED_KEY = "unnamed"
# An extended attribute, since programs expect only images in an exported class directory.
_ATTRIBUTE = "user.bfal.unnamed"


def parse_unnamed_labels(document: Json) -> dict[str, str]:
    """Return the label to import for each placeholder in a COCO or `data.yaml` document."""
    names = document.get(UNNAMED_KEY)
    if not isinstance(names, list):
        return {}
    return {name: UNNAMED_PREFIX + name for name in names if isinstance(name, str)}


def mark_unnamed_directory(directory: Path) -> None:
    """Record that the name of `directory` is a placeholder, if its file system can store that."""
    with suppress(OSError, AttributeError):  # Only Linux has `os.setxattr`.
        os.setxattr(directory, _ATTRIBUTE, os.fsencode(directory.name))


def is_unnamed_directory(directory: Path) -> bool:
    """Return whether `directory` was marked, and has not been renamed since."""
    with suppress(OSError, AttributeError):
        return os.getxattr(directory, _ATTRIBUTE) == os.fsencode(directory.name)
    return False
