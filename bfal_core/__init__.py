"""The learner: arrays in, arrays out."""

from importlib import import_module
from typing import TYPE_CHECKING

from bfal_core.hyperparameters import Hyperparameters
from bfal_core.indexes import INDEXES
from bfal_core.log import (
    Advice,
    Answer,
    Basis,
    Close,
    Decision,
    Divide,
    Entry,
    Join,
    Junk,
    Label,
    Merge,
    Metric,
    ModelEntry,
    Move,
    Name,
    Open,
    Rename,
    RestoreJunk,
    SetAside,
    SetParent,
    Split,
)
from bfal_core.options import StrategyOptions
from bfal_core.partition import Joined
from bfal_core.questions.question import Page, Question, Timing

# These load SciPy, which an embedding worker that only normalizes vectors must not wait for.
if TYPE_CHECKING:
    from bfal_core import edits
    from bfal_core.learner import Learner
    from bfal_core.strategies import STRATEGIES
    from bfal_core.view import Class
else:

    def __getattr__(name: str) -> object:
        if name == "edits":
            return import_module("bfal_core.edits")
        modules = {"Learner": "learner", "STRATEGIES": "strategies", "Class": "view"}
        if name not in modules:
            raise AttributeError(f"module 'bfal_core' has no attribute {name!r}")
        return getattr(import_module(f"bfal_core.{modules[name]}"), name)


__all__ = [
    "INDEXES",
    "STRATEGIES",
    "Advice",
    "Answer",
    "Basis",
    "Class",
    "Close",
    "Decision",
    "Divide",
    "Entry",
    "Hyperparameters",
    "Join",
    "Joined",
    "Junk",
    "Label",
    "Learner",
    "Merge",
    "Metric",
    "ModelEntry",
    "Move",
    "Name",
    "Open",
    "Page",
    "Question",
    "Rename",
    "RestoreJunk",
    "SetAside",
    "SetParent",
    "Split",
    "StrategyOptions",
    "Timing",
    "edits",
]
