"""Persistent state apart from features: one SQLite database per pair project."""

from ml_backend.store.audits import Audit, Draw
from ml_backend.store.log import Edit, UnknownEditError
from ml_backend.store.pairs import RawAnswer
from ml_backend.store.store import MetadataKey, Store

__all__ = ["Audit", "Draw", "Edit", "MetadataKey", "RawAnswer", "Store", "UnknownEditError"]
