"""The unit of work of a local or remote worker: URLs in, features out."""

import math
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field, replace
from itertools import batched
from typing import NamedTuple

from ml_backend.embedding.encoder import Features, Pixels, load_encoder, preprocess_image
from ml_backend.embedding.model import EmbeddingModel
from ml_backend.errors import ImageError
from ml_backend.images.decode import decode_image, encode_jpeg
from ml_backend.images.fetch import ImageFetcher
from ml_backend.images.fingerprint import compute_fingerprint
from ml_backend.images.shapes import Shape, compute_decode_side, crop_region

DOWNLOAD_THREADS = 8
THUMBNAIL_SIDE = 256
# A photo of this many pixels takes long enough to decode that its thumbnail is made right away,
# unless it was decoded at less than MIN_THUMBNAIL_SIDE.
MIN_PIXELS_FOR_THUMBNAIL = 1_000_000
MIN_THUMBNAIL_SIDE = 224


class ImageRequest(NamedTuple):
    """The photo at `url`, or with a `shape` one region of it.

    `known_hashes` is given for a pool's first read of an image. The outcome then has the file's
    fingerprint, and no vector if the set contains the file's digest or fingerprint.
    """

    url: str
    shape: str = ""
    known_hashes: frozenset[str] | None = None


@dataclass(frozen=True)
class Batch:
    model: EmbeddingModel
    fetcher: ImageFetcher
    requests: tuple[ImageRequest, ...]
    # The longer side of the JPEG copies for browsers, or None to make no copies.
    copy_side: int | None = None
    auth_headers: Mapping[str, str] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class EmbeddedImage:
    # None for a known file, which is not passed to the model.
    vector: Features | None
    # None for a file that cannot be read, but has features from its user.
    digest: str | None
    etag: str = ""
    # Where a browser can reach the original, and whether it shows it correctly.
    browser_url: str | None = None
    is_browser_ready: bool | None = None
    # A JPEG for browsers, if making it later would mean decoding a slow format again.
    copy: bytes | None = None
    size: tuple[int, int] | None = None
    fingerprint: str | None = None
    thumbnail: bytes | None = None  # a JPEG, for a large photo


@dataclass(frozen=True)
class FailedImage:
    reason: str
    is_transient: bool
    # Empty if the file could not be reached.
    etag: str = ""


ImageOutcome = EmbeddedImage | FailedImage


class PreparedImage(NamedTuple):
    """The outcome so far of the request at `position`, and the model's input if it is needed."""

    position: int
    outcome: ImageOutcome
    pixels: Pixels | None = None


def embed_batch(batch: Batch, threads: int = 1) -> list[ImageOutcome]:
    """Return one outcome for each request. Images are fetched while earlier ones are encoded."""
    return encode_prepared(batch.model, _iter_prepared(batch, threads), threads)


def prepare_batch(batch: Batch, threads: int) -> list[PreparedImage]:
    """Fetch and decode a batch, for `encode_prepared` in another process."""
    return list(_iter_prepared(batch, threads))


def encode_prepared(
    model: EmbeddingModel, images: Iterable[PreparedImage], threads: int
) -> list[ImageOutcome]:
    """Run `model` on the images that have pixels. Return all outcomes in the order of requests."""
    encoder = load_encoder(model, threads)
    outcomes: dict[int, ImageOutcome] = {}
    for group in batched(images, encoder.batch_size):
        inputs = [image.pixels for image in group if image.pixels is not None]
        vectors = iter(encoder(inputs) if inputs else ())
        for position, outcome, pixels in group:
            if isinstance(outcome, EmbeddedImage) and pixels is not None:
                outcome = replace(outcome, vector=next(vectors))
            outcomes[position] = outcome
    return [outcomes[position] for position in sorted(outcomes)]


def _iter_prepared(batch: Batch, threads: int) -> Iterator[PreparedImage]:
    """Yield the batch's images in the order in which they become ready."""
    # Many downloads may wait at once, but each decode can take hundreds of megabytes.
    decode_slots = threading.Semaphore(threads)
    requests_by_url = defaultdict[str, dict[int, ImageRequest]](dict)
    for position, request in enumerate(batch.requests):
        requests_by_url[request.url][position] = request
    with ThreadPoolExecutor(max(DOWNLOAD_THREADS, threads)) as executor:
        futures = [
            executor.submit(_prepare_file, batch, url, requests, decode_slots)
            for url, requests in requests_by_url.items()
        ]
        for future in as_completed(futures):
            yield from future.result()


def _prepare_file(
    batch: Batch, url: str, requests: dict[int, ImageRequest], decode_slots: threading.Semaphore
) -> list[PreparedImage]:
    """Fetch and decode the file at `url` once, for all `requests` (by position) that name it."""
    etag = batch.fetcher.get_local_etag(url)
    try:
        file = batch.fetcher.fetch_file(url, batch.auth_headers)
        etag = file.etag
        outcome = EmbeddedImage(None, file.digest, etag, file.browser_url)
        with decode_slots:
            if any(request.known_hashes is not None for request in requests.values()):
                outcome = replace(outcome, fingerprint=compute_fingerprint(file.data))
            hashes = {outcome.digest, outcome.fingerprint}
            new_requests = {
                position: request
                for position, request in requests.items()
                if hashes.isdisjoint(request.known_hashes or ())
            }
            images = [
                PreparedImage(position, outcome) for position in requests.keys() - new_requests
            ]
            if new_requests:
                images += _decode_file(batch, new_requests, file.data, outcome)
        return images
    except ImageError as error:
        failure = FailedImage(str(error), error.is_transient, etag)
        return [PreparedImage(position, failure) for position in requests]


def _decode_file(
    batch: Batch, requests: dict[int, ImageRequest], data: bytes, outcome: EmbeddedImage
) -> Iterator[PreparedImage]:
    shapes = {
        position: Shape.parse(request.shape)
        for position, request in requests.items()
        if request.shape
    }
    decoded = decode_image(data, compute_decode_side(shapes.values(), batch.model.resolution))
    outcome = replace(outcome, is_browser_ready=decoded.is_browser_ready, size=decoded.size)
    needs_copy = not shapes and not (decoded.is_browser_ready and outcome.browser_url)
    if batch.copy_side and needs_copy and decoded.is_slow_to_decode:
        outcome = replace(outcome, copy=encode_jpeg(decoded.image, batch.copy_side))
    is_large = math.prod(decoded.size) >= MIN_PIXELS_FOR_THUMBNAIL
    if (
        batch.copy_side
        and is_large
        and not shapes
        and max(decoded.image.size) >= MIN_THUMBNAIL_SIDE
    ):
        outcome = replace(outcome, thumbnail=encode_jpeg(decoded.image, THUMBNAIL_SIDE))
    for position in requests:
        try:
            image = decoded.image
            if position in shapes:
                image = crop_region(image, shapes[position])
            yield PreparedImage(position, outcome, preprocess_image(batch.model, image))
        except ImageError as error:
            yield PreparedImage(position, FailedImage(str(error), False, outcome.etag))
