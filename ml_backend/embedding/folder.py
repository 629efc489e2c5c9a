"""The features of a directory of images, without Label Studio or a pool."""

import logging
import os
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from functools import reduce
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import numpy as np
from rich.progress import Progress

from ml_backend.embedding.batch import Batch, FailedImage, ImageOutcome, ImageRequest
from ml_backend.embedding.encoder import Features, join_features
from ml_backend.embedding.model import SMALL_MODEL, EmbeddingModel, find_model
from ml_backend.embedding.workers import LocalWorkers, Workers
from ml_backend.errors import BfalError
from ml_backend.formatting import format_megabytes
from ml_backend.images.discovery import find_images
from ml_backend.images.fetch import ImageFetcher
from ml_backend.images.urls import build_local_url

logger = logging.getLogger(__name__)

BATCH_SIZE = 16


class DirectoryFeatures(NamedTuple):
    features: Features  # (n, d)
    names: list[str]  # each row's path within the directory
    unreadable: dict[str, str]  # the other paths, each with the reason


def embed_folder(
    folder: str | os.PathLike[str], model: str | None = None, resolution: int | None = None
) -> DirectoryFeatures:
    """Compute the features that the images in and below a directory would have in a project.

    Args:
        folder: The directory.
        model: A value of `--model`, or None for the default model.
        resolution: The side of the model's input in pixels, or None for the model's default.

    Raises:
        BfalError: An argument is invalid, or the model cannot be downloaded.
    """
    directory = Path(folder).expanduser()
    embedding_model = find_model(model, resolution)
    return embed_files(directory, find_images(directory), embedding_model, Progress(disable=True))


def embed_files(
    directory: Path, names: Sequence[str], model: EmbeddingModel, progress: Progress
) -> DirectoryFeatures:
    """Embed the files at the relative paths `names`. The rows keep their order."""
    features = np.empty((0, 0), np.float32)
    embedded_names: list[str] = []
    unreadable: dict[str, str] = {}
    for name, result in stream_features(directory, names, model, progress):
        if isinstance(result, str):
            unreadable[name] = result
            continue
        if not embedded_names:
            features = np.empty((len(names), len(result)), np.float32)
        features[len(embedded_names)] = result
        embedded_names.append(name)
    return DirectoryFeatures(features[: len(embedded_names)], embedded_names, unreadable)


def stream_features(
    directory: Path, names: Sequence[str], model: EmbeddingModel, progress: Progress
) -> Iterator[tuple[str, Features | str]]:
    """Yield each of `names`, in order, with its (d,) features or the reason why it has none."""
    for stage_model in model.stages:
        download_model(stage_model, progress)
    fetcher = ImageFetcher("", 0, directory.resolve())
    with closing(LocalWorkers()) as workers:
        results = zip(names, _iter_results(workers, fetcher, names, model.stages), strict=True)
        yield from progress.track(results, len(names), description="Embedding")


def download_model(model: EmbeddingModel, progress: Progress) -> None:
    """Download the weights of `model` if they are missing, with a bar in `progress`."""
    tower = model.tower
    if not tower or tower.path:
        model.download_weights()
        return
    logger.warning("Downloading %s of %s, once", format_megabytes(tower.size), model.name)
    bar = progress.add_task("Downloading", total=tower.size)
    try:
        for byte_count in tower.iter_download():
            progress.update(bar, completed=byte_count)
    except BfalError as error:
        # No fallback: the small model's features would not mix with earlier files.
        raise BfalError(f"{error}; the model {SMALL_MODEL} does without it") from error
    progress.remove_task(bar)


def _iter_results(
    workers: Workers, fetcher: ImageFetcher, names: Sequence[str], models: Sequence[EmbeddingModel]
) -> Iterator[Features | str]:
    # For each batch of names, one future for each model.
    running: deque[list[Future[list[ImageOutcome]]]] = deque()

    def collect_oldest() -> Iterator[Features | str]:
        outcomes_by_model = [future.result() for future in running.popleft()]
        return map(_join_outcomes, zip(*outcomes_by_model, strict=True))

    for batch_names in batched(names, BATCH_SIZE):
        requests = tuple(ImageRequest(build_local_url(name)) for name in batch_names)
        running.append([workers.submit_batch(Batch(model, fetcher, requests)) for model in models])
        if len(running) > workers.capacity:
            yield from collect_oldest()
    while running:
        yield from collect_oldest()


def _join_outcomes(outcomes: Sequence[ImageOutcome]) -> Features | str:
    """Return one image's joined vectors, or the reason for its first failure."""
    vectors = []
    for outcome in outcomes:
        if isinstance(outcome, FailedImage):
            return outcome.reason
        if outcome.vector is not None:
            vectors.append(outcome.vector)
    return reduce(join_features, vectors)
