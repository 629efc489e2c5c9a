"""An exported model: a directory that classifies new images with no project and no Label Studio."""

import hashlib
import io
import json
import os
from collections.abc import Iterator
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple, Self, overload

import numpy as np
import safetensors.numpy
import tifffile
from numpy.typing import ArrayLike, NDArray
from PIL import Image, ImageOps
from rich.progress import Progress

from bfal_core.classifier import FITTED_ATTRIBUTES, Classifier
from ml_backend.embedding import EmbeddingModel
from ml_backend.embedding.encoder import encode
from ml_backend.embedding.folder import stream_features
from ml_backend.errors import BfalError
from ml_backend.images.discovery import find_images
from ml_backend.pool.model_files import (
    EncoderRecord,
    HoldoutScore,
    Manifest,
    NamedClass,
    read_bytes,
    read_model_files,
)
from ml_backend.settings import MANIFEST_FILE, WEIGHTS_FILE

PREDICT_BATCH_SIZE = 256
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")

ImageInput = bytes | str | os.PathLike[str] | Image.Image | NDArray[Any]


class Prediction(NamedTuple):
    """An image of no known class has neither id nor name. `error` says why a file was not read."""

    class_id: int | None = None
    class_name: str | None = None
    confidence: float = 0.0
    error: str | None = None
    parent_name: str | None = None


class ImageClassifier:
    """Classifies images with a project's embedding model and labels.

    Attributes:
        classifier: the scikit-learn classifier of features.
        names: the class names by id.
        parents: the parent class of each id that has one.
        scores: the score on each split that was held out of training.
    """

    def __init__(
        self,
        classifier: Classifier,
        names: dict[int, str],
        encoder: EncoderRecord | None,
        scores: dict[str, HoldoutScore] | None = None,
        parents: dict[int, str] | None = None,
    ) -> None:
        self.parents = parents or {}
        self.classifier = classifier
        self.names = names
        self.scores = scores or {}
        self._encoder = encoder
        self._embedding_model: EmbeddingModel | None = None

    @classmethod
    def load(cls, folder: str | os.PathLike[str], encoder: str | None = None) -> Self:
        """Load an exported model.

        Args:
            folder: the model's directory.
            encoder: the new path of the project's `--model`, if that was a directory and has moved.

        Raises:
            BfalError: if the model is missing, damaged or of a newer format.
        """
        manifest, classifier = read_model_files(Path(folder).expanduser())
        names = {class_.id: class_.name for class_ in manifest.classes}
        if encoder and manifest.encoder:
            manifest.encoder.name = encoder
        parents = {class_.id: class_.parent for class_ in manifest.classes if class_.parent}
        return cls(classifier, names, manifest.encoder, manifest.scores, parents)

    def serialize_files(self) -> dict[str, bytes]:
        """Return the content of each file of the model's directory, by file name."""
        arrays = {
            name: np.array(getattr(self.classifier, name), order="C") for name in FITTED_ATTRIBUTES
        }
        weights = safetensors.numpy.save(arrays)
        manifest = Manifest(
            encoder=self._encoder,
            classes=[
                NamedClass(id=i, name=self.names[i], parent=self.parents.get(i))
                for i in self.classifier.classes_
            ],
            weights_sha256=hashlib.sha256(weights).hexdigest(),
            scores=self.scores,
        )
        manifest_text = json.dumps(manifest.model_dump(), indent=2)
        return {WEIGHTS_FILE: weights, MANIFEST_FILE: manifest_text.encode()}

    @overload
    def predict(self, image: ImageInput) -> Prediction: ...

    @overload
    def predict(self, image: list[Any] | tuple[Any, ...]) -> list[Prediction]: ...

    def predict(
        self, image: ImageInput | list[Any] | tuple[Any, ...]
    ) -> Prediction | list[Prediction]:
        """Classify an image, or each of a list of images.

        An image is a path, a file's bytes, a PIL image, or an array of shape (height, width) or
        (height, width, channels).

        Raises:
            BfalError: if an image cannot be read.
        """
        if isinstance(image, list | tuple):
            return [self.predict(element) for element in image]
        features = encode(self._load_embedding_model(), _convert_to_file(image))
        return self.predict_features(features[None])[0]

    def predict_folder(
        self, folder: str | os.PathLike[str], progress: Progress | None = None
    ) -> Iterator[tuple[str, Prediction]]:
        """Yield the relative path and prediction of each image below `folder`, using all cores."""
        directory = Path(folder).expanduser()
        model = self._load_embedding_model()
        progress = Progress(disable=True) if progress is None else progress
        results = stream_features(directory, find_images(directory), model, progress)
        for batch in batched(results, PREDICT_BATCH_SIZE):
            vectors = [result for _, result in batch if not isinstance(result, str)]
            predictions = iter(self.predict_features(vectors) if vectors else ())
            for path, result in batch:
                is_error = isinstance(result, str)
                yield path, Prediction(error=str(result)) if is_error else next(predictions)

    def predict_features(self, features: ArrayLike) -> list[Prediction]:
        """Classify `features` of shape (m, d), which come from the project's embedding model."""
        probabilities = self.classifier.predict_proba(features)
        class_ids = self.classifier.classes_[probabilities.argmax(axis=1)].tolist()
        confidences = probabilities.max(axis=1).tolist()
        rows = zip(class_ids, confidences, self.classifier.is_known(features), strict=True)
        return [
            Prediction(
                class_id,
                self.names[class_id],
                round(confidence, 4),
                parent_name=self.parents.get(class_id),
            )
            if is_known
            else Prediction()
            for class_id, confidence, is_known in rows
        ]

    def _load_embedding_model(self) -> EmbeddingModel:
        if self._encoder is None:
            raise BfalError(
                "this model was made from a project's own features, so bfal cannot embed images "
                "for it: give such features to ImageClassifier.predict_features"
            )
        if self._embedding_model is None:
            self._embedding_model = self._encoder.find_model()
        return self._embedding_model


def _convert_to_file(image: ImageInput) -> bytes:
    """Return `image` as a lossless file, so that it is decoded exactly as the pool's files were."""
    if isinstance(image, bytes):
        return image
    if isinstance(image, str | os.PathLike):
        return read_bytes(Path(image))
    file = io.BytesIO()
    if isinstance(image, Image.Image):
        upright = ImageOps.exif_transpose(image)
        if upright.mode in _PNG_MODES:
            upright.save(file, "PNG", compress_level=0)
        else:
            upright.save(file, "TIFF")
        return file.getvalue()
    array = np.asarray(image)
    if array.ndim not in (2, 3) or array.dtype.kind not in "buif" or not array.size:
        raise BfalError(
            "an image must be a path, bytes, a PIL image, or a numeric array of shape (height, "
            f"width) or (height, width, channels), got shape {array.shape} of {array.dtype}"
        )
    if array.ndim == 3 and array.shape[2] > min(array.shape[:2]) and array.shape[2] > 4:
        raise BfalError(f"the channels must be an array's last axis, got shape {array.shape}")
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    tifffile.imwrite(
        file,
        array,
        photometric="rgb" if array.shape[2:] in ((3,), (4,)) else "minisblack",
        planarconfig="contig" if array.ndim == 3 else None,
    )
    return file.getvalue()
