"""The one thread that runs the encoder network."""

import itertools
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from enum import IntEnum
from queue import PriorityQueue
from typing import Any, TypeVar

from insitu_ros.errors import Cancelled

Result = TypeVar("Result")
CLOSED_MESSAGE = "The encoder has been closed"


class Priority(IntEnum):
    """Lower values run first. Jobs of equal priority run in the order of submission."""

    STOP = 0
    LIVE_FRAME = 1
    LEARNING = 2


@dataclass(order=True)
class _Job:
    priority: Priority
    sequence: int
    function: Callable[[], Any] = field(compare=False, default=lambda: None)
    future: Future[Any] = field(compare=False, default_factory=Future)


class InferenceWorker:
    """A priority queue with one worker thread. A running job is never preempted. Thread-safe."""

    def __init__(self) -> None:
        self._queue: PriorityQueue[_Job] = PriorityQueue()
        self._sequence = itertools.count()
        self._lock = threading.Lock()
        thread = threading.Thread(target=_process_jobs, args=(self._queue,), name="insitu-inference", daemon=True)
        thread.start()
        # Also runs at exit, where the interpreter would otherwise be torn down under a running network.
        self._stop = weakref.finalize(self, _stop_thread, self._queue, thread)

    def submit(self, function: Callable[[], Result], priority: Priority) -> Future[Result]:
        job = _Job(priority, next(self._sequence), function)
        with self._lock:
            if not self._stop.alive:
                raise Cancelled(CLOSED_MESSAGE)
            self._queue.put(job)
        return job.future

    def close(self) -> None:
        """Wait for the running job. The queued jobs fail with `Cancelled`."""
        with self._lock:
            self._stop()


def _process_jobs(queue: PriorityQueue[_Job]) -> None:
    while _run_job(queue.get()):
        pass
    while not queue.empty():
        queue.get().future.set_exception(Cancelled(CLOSED_MESSAGE))


def _run_job(job: _Job) -> bool:
    """Return whether to continue. As a separate function, it keeps no reference to a finished job."""
    try:
        job.future.set_result(job.function())
    except Exception as error:
        job.future.set_exception(error)
    return job.priority != Priority.STOP


def _stop_thread(queue: PriorityQueue[_Job], thread: threading.Thread) -> None:
    queue.put(_Job(Priority.STOP, 0))
    if thread is not threading.current_thread():  # garbage collection can run on any thread
        thread.join()
