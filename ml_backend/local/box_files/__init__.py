"""Read the boxes of a directory's photos from COCO, MegaDetector and YOLO files."""

from collections.abc import Collection
from pathlib import Path

from ml_backend.errors import BfalError
from ml_backend.images.shapes import MIN_SAME_OBJECT_IOU, compute_iou
from ml_backend.local.box_files.box import DEFAULT_LABEL, Box, BoxFile
from ml_backend.local.box_files.json_files import read_json_files
from ml_backend.local.box_files.yolo import read_yolo_files

__all__ = ["Box", "find_boxes"]


def find_boxes(
    directory: Path, photos: Collection[str], min_confidence: float | None = None
) -> dict[str, list[Box]]:
    """Return the boxes of each of `photos`, which are paths relative to `directory`.

    A photo's boxes come from the files of the best `Precedence` that have any for it. Detections
    below `min_confidence` are dropped: by default only MegaDetector's, at its own threshold.
    Raises BfalError if a file is malformed, two files disagree, or there is no box.
    """
    files = read_json_files(directory, photos, min_confidence)
    files.append(read_yolo_files(directory, photos, min_confidence))
    boxes: dict[str, list[Box]] = {}
    first_files: dict[str, BoxFile] = {}
    for file in sorted(files, key=lambda file: file.precedence):
        for photo, file_boxes in file.boxes.items():
            first_file = first_files.setdefault(photo, file)
            if first_file.precedence != file.precedence:
                continue
            known = boxes.get(photo, [])
            sources = f"{first_file.path} and {file.path}"
            added = [box for box in file_boxes if not _is_duplicate(box, known, photo, sources)]
            boxes[photo] = known + added
    if not boxes:
        raise BfalError(
            f"--regions found no boxes in {directory}: it takes a COCO or MegaDetector file that "
            "names these photos, or a YOLO text file for each"
        )
    return {photo: _make_ids_unique(photo_boxes) for photo, photo_boxes in boxes.items()}


def _is_duplicate(box: Box, known: list[Box], photo: str, sources: str) -> bool:
    """Return whether `known` has this object. Raises BfalError if it has it under another label."""
    labels = {
        other.label
        for other in known
        if compute_iou(box.shape.frame_key, other.shape.frame_key) >= MIN_SAME_OBJECT_IOU
    }
    if labels and box.label not in {*labels, DEFAULT_LABEL} and DEFAULT_LABEL not in labels:
        raise BfalError(
            f"{sources} label the same box of {photo} as {min(labels)!r} and as {box.label!r}: "
            "move one of the files out of the directory"
        )
    return bool(labels)


def _make_ids_unique(boxes: list[Box]) -> list[Box]:
    """Rename repeated ids, which Label Studio's editor would treat as one region."""
    boxes_by_id: dict[str, Box] = {}
    for index, box in enumerate(boxes):
        while box.id in boxes_by_id:
            box = box._replace(id=f"{box.id}-{index}")
        boxes_by_id[box.id] = box
    return list(boxes_by_id.values())
