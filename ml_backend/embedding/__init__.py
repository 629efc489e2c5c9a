"""From pixels to features. Importing the package is cheap: numpy and onnxruntime load on use."""

from ml_backend.embedding.model import (
    DEFAULT_MODEL,
    LARGE_MODEL,
    PIXELS,
    SMALL_MODEL,
    EmbeddingModel,
    find_model,
)

__all__ = [
    "DEFAULT_MODEL",
    "LARGE_MODEL",
    "PIXELS",
    "SMALL_MODEL",
    "EmbeddingModel",
    "find_model",
]
