"""Read a labelled pool from a directory of class subdirectories, or from a .npz file."""

import logging
import posixpath
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rich.progress import Progress

from bfal_core import Learner
from bfal_core.arrays import IndexArray, check_features
from ml_backend.embedding import EmbeddingModel
from ml_backend.errors import BfalError

logger = logging.getLogger(__name__)

FEATURE_KEYS = ("features", "x")
LABEL_KEYS = ("labels", "y")


@dataclass(frozen=True)
class LabelledPool:
    features: NDArray[np.floating]  # (n, d)
    truth: IndexArray  # (n,) classes numbered from 0
    feature_blocks: Sequence[int] | None = None

    @property
    def class_count(self) -> int:
        return int(self.truth.max()) + 1

    def create_learner(self, seed: int = 0, **arguments: Any) -> Learner:
        """Return a `Learner` of the features, which does not see the true classes."""
        return Learner(self.features, seed, feature_blocks=self.feature_blocks, **arguments)


def read_features(path: Path, size: int | None = None, seed: int = 0) -> LabelledPool:
    """Return `size` random rows of a .npz file, or all, in random order."""
    hint = "save it with numpy.savez(file, features=..., labels=...), the labels as numbers or str"
    if not path.exists():
        raise BfalError(f"there is no file or folder {path}")
    if not zipfile.is_zipfile(path):
        raise BfalError(f"{path} is neither a folder of images nor a .npz file: {hint}")
    try:
        with np.load(path, allow_pickle=False) as file:
            keys = {key.lower(): key for key in file.files}
            features, labels = (
                next((file[keys[name]] for name in names if name in keys), None)
                for names in (FEATURE_KEYS, LABEL_KEYS)
            )
            feature_blocks = file["feature_blocks"].tolist() if "feature_blocks" in file else None
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise BfalError(f"cannot read {path} ({error}): {hint}") from None
    if features is None or labels is None:
        raise BfalError(f"{path} must hold `features` and `labels`, or `X` and `y`: {hint}")
    try:
        features = check_features(features, "features")
    except ValueError as error:
        raise BfalError(f"{path}: {error}") from None
    if labels.shape not in ((len(features),), (len(features), 1)):
        raise BfalError(f"{path} has {len(features):,} rows, but labels of shape {labels.shape}")
    if labels.dtype.kind == "f" and np.isnan(labels).any():
        raise BfalError(f"{path} has no label for row {np.isnan(labels).argmax()}")
    rows = _sample_rows(len(features), size, seed)
    return _build_pool(path, features[rows], labels.ravel()[rows], feature_blocks)


def read_image_directory(
    directory: Path, model: EmbeddingModel, size: int | None, progress: Progress
) -> LabelledPool:
    """Embed `size` random images, or all. An image's class is the name of its parent directory."""
    from ml_backend.embedding.folder import embed_files
    from ml_backend.images.discovery import find_images

    paths = find_images(directory)
    names = {path: posixpath.basename(posixpath.dirname(path)) for path in paths if "/" in path}
    if len(set(names.values())) < 2:
        raise BfalError(
            f"{directory} must have a subfolder of images for each of two or more classes"
        )
    if unlabelled_count := len(paths) - len(names):
        logger.warning("Leaving out %d images that are in no subfolder", unlabelled_count)
    labelled = list(names)
    sampled = [labelled[row] for row in _sample_rows(len(labelled), size, seed=0)]
    features, embedded, unreadable = embed_files(directory, sampled, model, progress)
    for path, reason in unreadable.items():
        logger.warning("Leaving out %r: %s", path, reason)
    labels = np.array([names[path] for path in embedded])
    return _build_pool(directory, features, labels, model.feature_blocks)


def _sample_rows(count: int, size: int | None, seed: int) -> IndexArray:
    return np.random.default_rng(seed).permutation(count)[:size]


def _build_pool(
    source: Path,
    features: NDArray[np.floating],
    labels: NDArray[Any],
    feature_blocks: Sequence[int] | None,
) -> LabelledPool:
    classes, truth = np.unique(labels, return_inverse=True)
    if len(classes) < 2:
        raise BfalError(f"the pool from {source} needs two or more classes, and has {len(classes)}")
    return LabelledPool(features, truth, feature_blocks)
