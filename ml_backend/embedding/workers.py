"""Embedding on this machine, in worker processes of low priority.

Threads are unsuitable: one of low priority that holds the GIL stalls the server's threads, and a
decoder that crashes on a bad file would end the server.
"""

import logging
import math
import os
import queue
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from typing import Any, Protocol
from weakref import WeakSet

from ml_backend.embedding.batch import (
    Batch,
    FailedImage,
    ImageOutcome,
    embed_batch,
    encode_prepared,
    prepare_batch,
)
from ml_backend.errors import BfalError

NICENESS = 10
PAUSE_SECONDS = 0.6
# A process with no handler ignores this signal. Unlike SIGSTOP, it cannot leave one stopped.
_PAUSE_SIGNAL = signal.SIGURG
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # loky would mistake the loading of a second model for a memory leak, and restart the process.
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e12",
}

# Each process holds its own copy of the model; further cores go to threads within them.
MAX_PROCESSES = 8
# For this long after an answer, workers also yield to other programs. At other times a busy
# machine would starve them.
LOW_PRIORITY_SECONDS = 30
# With so few cores, even work of low priority slows a browser: they share caches and pipelines.
MAX_CORES_FOR_PAUSE = 4

# Shared by all projects, since they share the machine.
_answered_at = -math.inf
_paused_at = -math.inf


class WorkerCrashError(BfalError):
    """A worker process died during a call."""


class WorkerProcess:
    """One child process. It starts on demand, also after a crash, and ends with its parent."""

    def __init__(self, idle_seconds: float | None = None) -> None:
        self._idle_seconds = idle_seconds
        self._executor: Any = None
        self._pid: Future[int] | None = None
        self._lock = threading.Lock()
        self._is_closed = False

    def call_function[T](self, function: Callable[..., T], *arguments: object) -> T:
        """Return `function(*arguments)`, run in the process. Raises WorkerCrashError."""
        from loky import BrokenProcessPool, ProcessPoolExecutor
        from loky.process_executor import ShutdownExecutorError

        try:
            with self._lock:
                if self._is_closed:
                    raise ShutdownExecutorError
                if self._executor is None:
                    self._executor = ProcessPoolExecutor(
                        1,
                        timeout=self._idle_seconds,
                        initializer=_initialize_worker,
                        initargs=(os.getpid(),),
                        env=_ENVIRONMENT,
                    )
                    self._pid = self._executor.submit(os.getpid)
                executor = self._executor
                future = executor.submit(function, *arguments)
            result: T = future.result()
        except ShutdownExecutorError:
            raise BfalError("embedding was stopped") from None
        except BrokenProcessPool:
            with self._lock:
                if self._executor is executor:
                    self._executor = None
            executor.shutdown(kill_workers=True)
            raise WorkerCrashError(
                "the embedding process died: is the machine out of memory?"
            ) from None
        return result

    def request_pause(self) -> None:
        """Make the process sleep for `PAUSE_SECONDS`, after its current image."""
        if self._executor and (pid := self._pid) and pid.done():
            with suppress(Exception):  # It has died, which the next call detects.
                os.kill(pid.result(), _PAUSE_SIGNAL)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            executor = self._executor
            self._executor = None
        if executor:
            executor.shutdown(kill_workers=True)


def call_with_priority[T](is_low: bool, function: Callable[..., T], *arguments: object) -> T:
    """Call `function` in a worker. If `is_low`, also yield the CPU to programs such as a browser.

    Linux divides CPU time between sessions first, so niceness alone counts only within bfal.
    """
    if sys.platform == "linux":
        with suppress(OSError):
            if is_low and os.getsid(0) != os.getpid():
                os.setsid()
            if os.getsid(0) == os.getpid():
                Path("/proc/self/autogroup").write_text(str(NICENESS if is_low else 0))
    return function(*arguments)


def _initialize_worker(parent_pid: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C, and ends the worker.
    signal.signal(_PAUSE_SIGNAL, lambda *_: time.sleep(PAUSE_SECONDS))
    os.nice(NICENESS)
    # Pillow's warnings about unusual files are of no use on the user's terminal.
    warnings.simplefilter("ignore")
    logging.basicConfig(format="bfal: %(message)s")
    threading.Thread(target=_exit_with_parent, args=(parent_pid,), daemon=True).start()


def _exit_with_parent(parent_pid: int) -> None:
    """Exit when the parent does. loky's workers would outlive one that gets SIGKILL."""
    while os.getppid() == parent_pid:
        time.sleep(0.25)
    os._exit(0)


_embedding_processes = WeakSet[WorkerProcess]()


def record_answer_time() -> None:
    """Lower the priority of embedding, and on few cores pause it while the next page loads."""
    global _answered_at, _paused_at
    _answered_at = time.monotonic()
    # However many people answer, embedding keeps half of its time.
    is_pause_due = _answered_at - _paused_at > 2 * PAUSE_SECONDS
    if _embedding_processes and is_pause_due and count_cpus() <= MAX_CORES_FOR_PAUSE:
        _paused_at = _answered_at
        for process in _embedding_processes.copy():
            process.request_pause()


class Workers(Protocol):
    """Runs `embed_batch` somewhere else."""

    @property
    def capacity(self) -> int:
        """The number of batches to keep submitted."""
        ...

    def submit_batch(self, batch: Batch) -> Future[list[ImageOutcome]]: ...

    def close(self) -> None: ...


def embed_with_crash_isolation(
    embed: Callable[[Batch], list[ImageOutcome]], batch: Batch
) -> list[ImageOutcome]:
    """Return `embed(batch)`. After a crash, retry each image alone, so that only one fails."""
    try:
        return embed(batch)
    except WorkerCrashError:
        # If a worker crashes without any image, no image is the cause, and this raises.
        embed(replace(batch, requests=()))
    if len(batch.requests) == 1:
        return [FailedImage("the image crashed its decoder", is_transient=True)]
    single_batches = (replace(batch, requests=(request,)) for request in batch.requests)
    return [embed_with_crash_isolation(embed, single)[0] for single in single_batches]


class LocalWorkers:
    """The `Workers` of this machine: up to MAX_PROCESSES processes that share `cores` cores."""

    def __init__(self, cores: int | None = None) -> None:
        self._core_count = cores or count_cpus()
        process_count = min(self._core_count, MAX_PROCESSES)
        self.capacity = 2 * process_count
        self._threads_per_process = self._core_count // process_count
        self._executor = ThreadPoolExecutor(process_count, thread_name_prefix="embed")
        self._has_gpu_runtime = _has_gpu_runtime()
        self._model_process = WorkerProcess()
        self._processes = [self._model_process]
        self._idle_processes: queue.LifoQueue[WorkerProcess] = queue.LifoQueue()
        for _ in range(process_count):
            self._processes.append(WorkerProcess())
            self._idle_processes.put(self._processes[-1])
        _embedding_processes.update(self._processes)

    def submit_batch(self, batch: Batch) -> Future[list[ImageOutcome]]:
        return self._executor.submit(embed_with_crash_isolation, self._embed_batch, batch)

    def close(self) -> None:
        for process in self._processes:
            process.close()
        self._executor.shutdown(cancel_futures=True)

    def _embed_batch(self, batch: Batch) -> list[ImageOutcome]:
        if batch.model.kind != "torch" and not self._has_gpu_runtime:
            return self._call_idle_process(embed_batch, batch)
        # The model may be large, or on a GPU: one process holds it, and the others decode for it.
        images = self._call_idle_process(prepare_batch, batch)
        arguments = (batch.model, images, self._core_count)
        return _call_process(self._model_process, encode_prepared, *arguments)

    def _call_idle_process[T](self, function: Callable[[Batch, int], T], batch: Batch) -> T:
        process = self._idle_processes.get()
        try:
            return _call_process(process, function, batch, self._threads_per_process)
        finally:
            self._idle_processes.put(process)


def _call_process[T](process: WorkerProcess, function: Callable[..., T], *arguments: object) -> T:
    is_low_priority = time.monotonic() - _answered_at < LOW_PRIORITY_SECONDS
    return process.call_function(partial(call_with_priority, is_low_priority, function), *arguments)


def count_cpus() -> int:
    """Return the number of usable cores, within the CPU affinity and a container's CPU quota."""
    import loky

    return int(loky.cpu_count())


@cache
def _has_gpu_runtime() -> bool:
    """Return whether a GPU build of onnxruntime is installed, without loading it."""
    builds = ("onnxruntime-gpu", "onnxruntime-rocm", "onnxruntime-directml")
    return any(list(metadata.distributions(name=build)) for build in builds)
