"""Run a pair project: record its answers, update its learner, and send the next questions.

One answer passes through web/protocol.py and then this package's recording.py, learner_thread.py,
question_scheduler.py and sender.py.
"""

from ml_backend.project.backend import Backend, UnknownProject
from ml_backend.project.learner_thread import NotReady
from ml_backend.project.project import Project
from ml_backend.project.snapshot import Snapshot
from ml_backend.project.status import Status

__all__ = ["Backend", "NotReady", "Project", "Snapshot", "Status", "UnknownProject"]
