"""The source project's images and their features."""

from ml_backend.pool.image_table import ImageCounts, UnreadableImage
from ml_backend.pool.pool import Pool

__all__ = ["ImageCounts", "Pool", "UnreadableImage"]
