"""Embedding on a Dask cluster, whose scheduler moves the batches of a lost worker to the others."""

import math
import time
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import Any

from ml_backend.embedding.batch import Batch, ImageOutcome, embed_batch
from ml_backend.embedding.workers import WorkerCrashError, embed_with_crash_isolation
from ml_backend.errors import BfalError, format_install_command

CONNECT_SECONDS = 15
RECOUNT_SECONDS = 2
MAX_BATCHES = 512


class ClusterWorkers:
    """The `Workers` of the Dask scheduler at the address `scheduler`."""

    def __init__(self, scheduler: str) -> None:
        try:
            import distributed
        except ImportError:
            command = format_install_command("dask")
            raise BfalError(f"--scheduler needs the extra `dask`: run {command}") from None
        self._address = scheduler
        self._dask = distributed
        connect: Any = distributed.Client
        try:
            self._client = connect(scheduler, timeout=CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise BfalError(f"cannot reach a Dask scheduler at {scheduler}: {error}") from None
        self._executor = ThreadPoolExecutor(MAX_BATCHES, thread_name_prefix="embed")
        self._thread_count = 0
        self._counted_at = -math.inf

    @property
    def thread_count(self) -> int:
        """The total number of threads of the workers that are connected now."""
        if time.monotonic() - self._counted_at > RECOUNT_SECONDS:
            try:
                self._thread_count = sum(self._client.nthreads().values())
            except OSError, RuntimeError, AttributeError:
                raise self._make_connection_error() from None
            self._counted_at = time.monotonic()
        return self._thread_count

    @property
    def capacity(self) -> int:
        return min(max(2 * self.thread_count, 1), MAX_BATCHES)

    def submit_batch(self, batch: Batch) -> Future[list[ImageOutcome]]:
        return self._executor.submit(embed_with_crash_isolation, self._embed_batch, batch)

    def close(self) -> None:
        self._client.close()
        self._executor.shutdown(cancel_futures=True)

    def _embed_batch(self, batch: Batch) -> list[ImageOutcome]:
        try:
            return list(self._client.submit(embed_batch, batch, pure=False).result())
        except self._dask.KilledWorker:
            raise WorkerCrashError("the Dask workers keep dying: see their logs") from None
        except BfalError as error:
            raise BfalError(f"on a Dask worker: {error}") from None
        except CancelledError:
            raise self._make_connection_error() from None
        except Exception as error:
            raise BfalError(
                f"the Dask cluster failed ({type(error).__name__}: {' '.join(str(error).split())})"
                ": its scheduler and every worker need this version of bfal"
            ) from error

    def _make_connection_error(self) -> BfalError:
        return BfalError(f"lost the Dask scheduler at {self._address}: run this again to resume")
