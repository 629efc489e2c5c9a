"""The errors that a user can act on, whose messages name the cause and the fix."""

import shlex
import sys
from importlib.util import find_spec


class BfalError(Exception):
    """A failure whose message names the cause and the fix. It is shown without a traceback."""


class DiskFullError(BfalError):
    """A write failed because the disk is full. Nothing of it was stored."""

    def __init__(self, directory: object) -> None:
        super().__init__(f"the disk of {directory} is full, so nothing was saved: free some space")


class ImageError(BfalError):
    """An image cannot be fetched or decoded. A transient failure, such as a timeout, is retried."""

    def __init__(self, reason: str, is_transient: bool = False) -> None:
        super().__init__(reason)
        self.is_transient = is_transient


class FileTooLargeError(ImageError):
    def __init__(self, max_bytes: int) -> None:
        super().__init__(f"the file is larger than the limit of {max_bytes / 1e6:g} MB")


class TooManyPixelsError(ImageError):
    def __init__(self, max_pixels: int) -> None:
        super().__init__(f"the image is larger than the limit of {max_pixels // 10**6} megapixels")


class ImageReplacedError(ImageError):
    def __init__(self) -> None:
        super().__init__("its file was deleted, or now holds another picture")


def format_install_command(extra: str) -> str:
    """Return a shell command that installs bfal's `extra` into the running Python environment.

    It names the requirements, so it works from any directory and however bfal was installed.
    """
    from importlib import metadata  # slow to import, and every command imports this module

    entries = (entry.partition(";") for entry in metadata.requires("bfal") or ())
    requirements = [name.strip() for name, _, marker in entries if f"'{extra}'" in marker]
    # Environments created by uv or pipx have no pip, but bfal depends on uv.
    installer = ["pip"] if find_spec("pip") else ["uv", "pip"]
    return shlex.join([sys.executable, "-m", *installer, "install", *requirements])
