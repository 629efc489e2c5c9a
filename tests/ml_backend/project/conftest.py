from contextlib import closing

import pytest

from ml_backend.store import Store
from tests.ml_backend.project.rig import Rig


@pytest.fixture
def store(tmp_path):
    with closing(Store(tmp_path / "log.sqlite3")) as store:
        yield store


@pytest.fixture
def rig(store):
    with closing(Rig(store)) as rig:
        yield rig
