"""Reading the files of an exported model: its manifest, and its classifier's weights."""

import hashlib
import json
from dataclasses import replace
from operator import not_
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self

import numpy as np
import safetensors.numpy
from pydantic import BaseModel, Field, ValidationError

from ml_backend.embedding import DEFAULT_MODEL, EmbeddingModel, find_model
from ml_backend.errors import BfalError
from ml_backend.settings import MANIFEST_FILE, WEIGHTS_FILE

if TYPE_CHECKING:  # scikit-learn takes a second to import
    from bfal_core.classifier import Classifier

FORMAT_VERSION = 1


class EncoderRecord(BaseModel):
    """The arguments of `find_model`, and the identities of the models that it must return."""

    name: str
    resolution: int
    identities: list[str]

    @classmethod
    def from_model(cls, model: EmbeddingModel) -> Self:
        """Describe `model`, including its second model if it has one."""
        identities = [stage.identity for stage in model.stages]
        name = DEFAULT_MODEL if model.second else model.name
        return cls(name=name, resolution=model.resolution, identities=identities)

    def find_model(self) -> EmbeddingModel:
        """Return the model with the recorded identities, whichever recipe made them."""
        stages = find_model(self.name, self.resolution).stages
        matches = list(map(EmbeddingModel.match_identity, stages, self.identities, strict=False))
        matched_stages = [stage for stage in matches if stage]
        is_complete = len(matched_stages) == len(stages) == len(self.identities)
        if not is_complete or matched_stages[0].resolution != self.resolution:
            raise BfalError(
                f"the encoder {self.name} gives other features than this model was made with: "
                "name the project's encoder with --encoder"
            )
        first, *others = matched_stages
        return replace(first, second=others[0] if others else None)


class NamedClass(BaseModel):
    id: int
    name: str
    parent: str | None = Field(None, exclude_if=not_)


class HoldoutScore(BaseModel):
    """How often the most probable class equals the project's label, on one held-out split."""

    images: int
    accuracy: float
    checked_images: int  # those whose label a person has checked
    checked_accuracy: float | None


class Manifest(BaseModel):
    format: Literal["bfal-model"] = "bfal-model"
    version: int = FORMAT_VERSION
    encoder: EncoderRecord | None  # None: trained on a user's own features
    classes: list[NamedClass] = Field(min_length=1)  # in the order of the weights' columns
    weights_sha256: str
    scores: dict[str, HoldoutScore] = {}  # by split


def read_model_files(directory: Path) -> tuple[Manifest, Classifier]:
    """Read the model in `directory`, or raise BfalError if it is missing, damaged or too new."""
    from bfal_core.classifier import FITTED_ATTRIBUTES, Classifier

    manifest = read_manifest(directory)
    weights = read_bytes(directory / WEIGHTS_FILE)
    if hashlib.sha256(weights).hexdigest() != manifest.weights_sha256:
        cause = f"{WEIGHTS_FILE} does not match the checksum in {MANIFEST_FILE}"
        raise _make_corruption_error(directory, cause)
    classifier = Classifier()
    for name, array in safetensors.numpy.load(weights).items():
        if name in FITTED_ATTRIBUTES:
            setattr(classifier, name, array)
    class_ids = list(dict.fromkeys(class_.id for class_ in manifest.classes))
    if not len(class_ids) == len(manifest.classes) == classifier.weights_.shape[1]:
        cause = f"{MANIFEST_FILE} lists other classes than {WEIGHTS_FILE} has"
        raise _make_corruption_error(directory, cause)
    classifier.classes_ = np.array(class_ids)
    classifier.n_features_in_ = len(classifier.centre_)
    return manifest, classifier


def read_manifest(directory: Path) -> Manifest:
    """Read only the manifest of the model in `directory`."""
    if not (directory / MANIFEST_FILE).exists():
        raise BfalError(
            f"{directory} has no {MANIFEST_FILE}: make one with `bfal export --format model`"
        )
    try:
        content = json.loads(read_bytes(directory / MANIFEST_FILE))
        # Checked first, since a later version may have another schema.
        if (version := content["version"]) > FORMAT_VERSION:
            raise BfalError(
                f"{directory} is a model of version {version}, and this bfal reads up to "
                f"{FORMAT_VERSION}: upgrade bfal"
            )
        return Manifest.model_validate(content)
    except ValidationError, ValueError, LookupError, TypeError:
        raise _make_corruption_error(directory, f"{MANIFEST_FILE} is invalid") from None


def read_bytes(path: Path) -> bytes:
    """Read a file, or raise BfalError with the cause."""
    try:
        return path.read_bytes()
    except OSError as error:
        raise BfalError(f"cannot read {path}: {error.strerror}") from None


def _make_corruption_error(directory: Path, cause: str) -> BfalError:
    return BfalError(f"the model in {directory} is damaged ({cause}): copy or export it again")
