"""The errors of requests about classes, images and edits."""

from collections.abc import Sequence

from ml_backend.errors import BfalError
from ml_backend.store import Edit

MAX_LISTED_EDITS = 3


class NotFoundError(BfalError):
    """No class, image or audit has the given id."""


class UnknownClassError(NotFoundError):
    def __init__(self, class_id: int) -> None:
        super().__init__(f"there is no class {class_id}: it may have been merged into another")


class UnknownImageError(NotFoundError):
    def __init__(self, task_id: int) -> None:
        super().__init__(f"the pool has no embedded image with task id {task_id}")


class ConflictError(BfalError):
    """The request is valid, but conflicts with the project's current state."""


class TemporaryCopyError(ConflictError):
    """The request has to store `subject`, which a temporary copy of the project would lose."""

    def __init__(self, subject: str) -> None:
        super().__init__(
            f"cannot record {subject}, because the data directory is read-only or not on a local "
            "disk: run this on the writable one that the project goes on in"
        )


class StaleRevisionError(ConflictError):
    """The conflicting `edits` were made or undone after the request's revision."""

    def __init__(self, edits: Sequence[Edit]) -> None:
        super().__init__(
            "this page is out of date, so nothing was changed. Since it was shown: "
            f"{_format_edits(edits)}"
        )
        self.edits = edits


class DependentEditsError(ConflictError):
    """The later `edits` depend on the edit that was to be undone."""

    def __init__(self, edits: Sequence[Edit]) -> None:
        subject = "a later edit depends" if len(edits) == 1 else f"{len(edits)} later edits depend"
        super().__init__(
            f"nothing was undone, because {subject} on this one: {_format_edits(edits)}. "
            "They can be undone together"
        )
        self.edits = edits


def _format_edits(edits: Sequence[Edit]) -> str:
    """Join the summaries of the first MAX_LISTED_EDITS `edits`, and count the others."""
    listed = edits[:MAX_LISTED_EDITS]
    parts = [f"{edit.summary} (undone)" if edit.undone else edit.summary for edit in listed]
    if len(edits) > len(listed):
        parts.append(f"and {len(edits) - len(listed)} more")
    return "; ".join(parts)
