import math
import threading
from contextlib import contextmanager
from unittest import mock

from ml_backend.errors import BfalError
from ml_backend.periodic_thread import PeriodicThread

TIMEOUT_SECONDS = 60


@contextmanager
def run_thread(thread):
    thread.start()
    try:
        yield
    finally:
        thread.stop(TIMEOUT_SECONDS)
        thread.join()


def test_a_failing_step_is_retried_and_does_not_block_the_others(caplog):
    thread = PeriodicThread("test")
    function = mock.Mock(side_effect=BfalError("no reply"))
    failing_step = thread.add_step("failing", function, max_retry_delay=0.01)
    healthy_step = thread.add_step("healthy", lambda: math.inf)
    with run_thread(thread):
        for _ in range(2):
            assert not failing_step.wait_for_run(TIMEOUT_SECONDS)
            assert healthy_step.wait_for_run(TIMEOUT_SECONDS)
        assert thread.problem == "no reply"
        function.side_effect = lambda: math.inf
        assert failing_step.wait_for_run(TIMEOUT_SECONDS)
        assert thread.problem is None
    assert caplog.messages == ["failing: no reply"]


def test_stop_aborts_a_long_step_without_a_problem():
    thread = PeriodicThread("test")
    has_started = threading.Event()

    def run_forever():
        has_started.set()
        while True:
            thread.raise_if_stopped()

    thread.add_step("long", run_forever)
    with run_thread(thread):
        has_started.wait(TIMEOUT_SECONDS)
    assert "test" not in [thread.name for thread in threading.enumerate()]
    assert thread.problem is None
