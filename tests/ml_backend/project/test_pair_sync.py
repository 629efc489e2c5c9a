"""The full sync of a pair project, with a list in place of Label Studio."""

from types import SimpleNamespace

import pytest

from ml_backend.periodic_thread import PeriodicThread
from ml_backend.project.pair_sync import PairProjectSync
from ml_backend.project.polling import Activity
from ml_backend.project.recording import record_task
from ml_backend.studio.client import StudioError
from tests.ml_backend.project.payloads import make_task


def test_a_reused_task_id_is_reconciled_once_even_after_a_failed_listing(store):
    for task in (make_task(1), make_task(2), make_task(1, pair_id="after the restore")):
        record_task(store, task, store.pairs.get_revision())
    # The counts are equal, so only the reused id shows that task 2 may be gone.
    responses = [StudioError("no reply"), [{"id": 1, "is_labeled": True}], []]

    def iter_tasks(*_, **__):
        if isinstance(response := responses.pop(0), StudioError):
            raise response
        return response

    studio = SimpleNamespace(
        iter_tasks=iter_tasks, count_tasks=lambda *_, **__: len(store.pairs.get_task_ids())
    )
    sync = PairProjectSync(PeriodicThread("sync"), studio, 1, store, None, Activity(int), None)
    with pytest.raises(StudioError):
        sync._reconcile_task_ids()
    sync._reconcile_task_ids()
    assert store.pairs.get_task_ids() == {1}
    sync._reconcile_task_ids()  # Another listing would find no response left.
