"""Routes that show the pool's images, and classify new ones."""

import io
import threading
from operator import not_
from typing import Annotated

from fastapi import HTTPException, Query, Response, UploadFile
from PIL import Image
from pydantic import BaseModel, Field

from ml_backend.errors import BfalError, ImageError
from ml_backend.export.originals import MAX_IMAGES_PER_REQUEST, stream_originals
from ml_backend.export.training import get_classifier
from ml_backend.project import Project
from ml_backend.review.errors import ConflictError, NotFoundError, UnknownImageError
from ml_backend.web.api.routing import (
    PROJECT_PATH,
    ProjectDependency,
    RequestBody,
    create_api_router,
    describe_file_response,
)
from ml_backend.web.downloads import FileStream

router = create_api_router("Images")

LARGE_SIDE = 900
SUFFIX_HEADER = "X-Bfal-Suffix"
Large = Annotated[bool, Query(description=f"Up to {LARGE_SIDE} pixels a side.")]
CACHE_HEADERS = {"Cache-Control": "private, max-age=600"}
# A decoded photo can take hundreds of megabytes.
_decode_semaphore = threading.Semaphore(2)


class Classification(BaseModel):
    class_id: int | None
    class_name: str | None
    confidence: float
    parent_name: str | None = Field(None, exclude_if=not_)


class ImageIds(RequestBody):
    images: list[int] = Field(max_length=MAX_IMAGES_PER_REQUEST)


def _require_row(project: Project, task_id: int) -> int:
    if (row := project.pool.get_row_for_task(task_id)) is None:
        raise UnknownImageError(task_id)
    return row


def _render_jpeg(project: Project, row: int, large: bool) -> bytes:
    if not large:
        return project.pool.get_thumbnail(row)
    with _decode_semaphore:
        return project.pool.render_view(row, LARGE_SIDE)


@router.get(f"{PROJECT_PATH}/images/{{task_id}}/thumbnail", **describe_file_response("image/jpeg"))
def get_thumbnail(project: ProjectDependency, task_id: int, large: Large = False) -> Response:
    """Get a small, upright JPEG of an image's current file."""
    return Response(
        _render_jpeg(project, _require_row(project, task_id), large), media_type="image/jpeg"
    )


@router.get(f"{PROJECT_PATH}/items/{{item}}/thumbnail", include_in_schema=False)
def get_item_thumbnail(project: ProjectDependency, item: str, large: Large = False) -> Response:
    """Get a thumbnail for the review pages. The URL identifies the content, so it is cacheable."""
    if (row := project.pool.get_row_for_item(item)) is None:
        raise NotFoundError("the pool has no such image")
    return Response(
        _render_jpeg(project, row, large), media_type="image/jpeg", headers=CACHE_HEADERS
    )


@router.get(
    f"{PROJECT_PATH}/images/{{task_id}}/original",
    **describe_file_response("application/octet-stream"),
)
def get_original(project: ProjectDependency, task_id: int) -> Response:
    """Get an image's unchanged file, or a region's crop. X-Bfal-Suffix has the file suffix."""
    _require_row(project, task_id)
    data = project.pool.fetch_image(task_id)
    try:
        image_format = (Image.open(io.BytesIO(data)).format or "").lower()
    except OSError, ValueError, Image.DecompressionBombError:
        # With users' own features, nothing has checked yet that the URL leads to an image.
        raise ImageError("it is not an image in a supported format") from None
    suffix = {"jpeg": "jpg", "mpo": "jpg", "jpeg2000": "jp2"}.get(image_format, image_format)
    headers = {SUFFIX_HEADER: f".{suffix}", "Content-Disposition": "attachment"}
    return Response(data, media_type="application/octet-stream", headers=headers)


@router.post(f"{PROJECT_PATH}/images/originals", include_in_schema=False)
def get_originals(project: ProjectDependency, body: ImageIds) -> Response:
    """Stream the files of many images, for `bfal export --format folders`."""
    pool = project.pool
    # Handing a local file to a thread takes longer than reading it.
    use_threads = pool.photo_directory is None or pool.regions is not None
    chunks = stream_originals(body.images, pool.fetch_image, use_threads)
    return FileStream(chunks, "application/octet-stream", {})


@router.post(f"{PROJECT_PATH}/classify")
def classify_image(project: ProjectDependency, file: UploadFile) -> Classification:
    """Classify an image from outside the pool. It is neither stored nor learned from.

    An image of no known class gets null for its id and name, and confidence 0.
    """
    try:
        with _decode_semaphore:
            features = project.pool.encode_image(file.file.read())
    except ImageError as error:
        raise HTTPException(415, f"cannot read the file: {error}") from None
    except BfalError as error:
        raise ConflictError(str(error)) from None
    [prediction] = get_classifier(project).predict_features(features[None])
    classes = project.get_snapshot(recent=True).classes
    name = next((class_.name for class_ in classes if class_.id == prediction.class_id), None)
    return Classification(
        class_id=prediction.class_id,
        class_name=name,
        confidence=prediction.confidence,
        parent_name=prediction.parent_name,
    )
