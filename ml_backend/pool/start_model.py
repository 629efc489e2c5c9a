"""The model of the option `start_from`: its exemplars, and whether a pool's features match them."""

from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from bfal_core.arrays import Float32Array, IndexArray
from bfal_core.projection import normalize_rows
from ml_backend.embedding import EmbeddingModel
from ml_backend.embedding.encoder import Features
from ml_backend.errors import BfalError
from ml_backend.pool.model_files import Manifest, read_manifest, read_model_files

if TYPE_CHECKING:
    from bfal_core.classifier import Classifier

NORM_SAMPLE_SIZE = 256


@dataclass(frozen=True, eq=False)
class StartModel:
    """An exported model, as the m training rows that its kernel is centred on.

    Attributes:
        features: (m, d), as the earlier project had them.
        class_ids: (m,) the model's class of each.
    """

    manifest: Manifest
    features: Float32Array
    class_ids: IndexArray

    def convert_features(self, model: EmbeddingModel | None, pool: Features) -> Float32Array | None:
        """Return `features` in the space of the pool's current features, or None if they differ.

        Args:
            model: the model that gives the pool's features, or None for a user's own.
            pool: the pool's (n, d') features. They may be only the first stage's columns.
        """
        encoder = self.manifest.encoder
        width = pool.shape[1]
        if model is None or encoder is None:
            return self.features if width == self.features.shape[1] else None
        identities = [stage.identity for stage in model.stages]
        if identities == encoder.identities:
            return self.features
        if identities != encoder.identities[:1]:
            return None
        # Until the second stage is complete, the pool has the first columns at another length.
        norms = np.linalg.norm(pool[:NORM_SAMPLE_SIZE].astype(np.float32), axis=1)
        return np.asarray(normalize_rows(self.features[:, :width]) * norms.mean(), np.float32)


@lru_cache(maxsize=4)
def load_start_model(directory: Path) -> StartModel:
    """Read the model in `directory`, which must not change. Raises BfalError if it is damaged."""
    return build_start_model(*read_model_files(directory))


def build_start_model(manifest: Manifest, classifier: Classifier) -> StartModel:
    """Recover the exemplars of `classifier`, and give each its most probable class."""
    # An infinite scale marks a column that the model ignores.
    scales = np.where(np.isfinite(classifier.scale_), classifier.scale_, 0)
    features = (classifier.exemplars_ * scales + classifier.centre_).astype(np.float32)
    probabilities = classifier.predict_proba(features)
    columns = probabilities.argmax(axis=1)
    columns[probabilities.argmax(axis=0)] = range(len(manifest.classes))  # Every class keeps a row.
    return StartModel(manifest, features, classifier.classes_[columns])


def find_start_encoder(directory: Path, name: str | None, is_required: bool) -> EmbeddingModel:
    """Return the encoder that made the features of the model in `directory`, in that recipe.

    Args:
        name: the encoder that the user chose, which may be the same one in another directory.
        is_required: whether it is an error if `name` gives other features.
    """
    record = read_manifest(directory).encoder
    if record is None:
        raise BfalError(
            "start_from: the model was made from a project's own features, so this project needs "
            "--features of the same kind"
        )
    for candidate in filter(None, [name] if name and is_required else [name, record.name]):
        with suppress(BfalError):
            return record.model_copy(update={"name": candidate}).find_model()
    raise BfalError(
        f"start_from: the model needs the features of the encoder {record.name}: leave out "
        "--model, or give it the directory to which that encoder has moved"
    )


def check_start_model(directory: Path, encoder_name: str | None, own_width: int | None) -> None:
    """Raise BfalError unless the model in `directory` is intact and suits the project's features.

    Args:
        encoder_name: the encoder that the user chose for this project, if any.
        own_width: the column count of the option `features`, if that is set.
    """
    width = read_model_files(directory)[1].n_features_in_
    if own_width is None:
        find_start_encoder(directory, encoder_name, is_required=True)
    elif own_width != width:
        raise BfalError(
            f"start_from: the model takes features of {width:,} columns, but those of --features "
            f"have {own_width:,}"
        )


def is_same_model(directory: Path, other: Path | None) -> bool:
    """Return whether both directories have a readable manifest, and those are equal."""
    try:
        return other is not None and read_manifest(directory) == read_manifest(other)
    except BfalError:
        return False
