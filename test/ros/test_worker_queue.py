"""The bounded queue between the stages."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from queue import SimpleQueue

import pytest

from insitu_ros.ros.transport.cancellation import CancellationToken
from insitu_ros.ros.transport.worker_queue import WorkerQueue

TIMEOUT_SECONDS = 30


class StalledWorker:
    """A queue of capacity 2 whose handler holds item 0 until `resume` is set."""

    def __init__(self):
        self.resume = threading.Event()
        self._handled = SimpleQueue()
        self.queue = WorkerQueue("stalled", self._handle_item, capacity=2)
        self.queue.put_drop_oldest(0)
        assert self.get_next_item() == 0

    def get_next_item(self):
        return self._handled.get(timeout=TIMEOUT_SECONDS)

    def _handle_item(self, item):
        self._handled.put(item)
        self.resume.wait()


@pytest.fixture
def worker():
    worker = StalledWorker()
    yield worker
    worker.resume.set()
    worker.queue.close()


def test_a_full_queue_drops_the_oldest_item(worker):
    for item in range(1, 10):
        worker.queue.put_drop_oldest(item)
    worker.resume.set()
    assert [worker.get_next_item(), worker.get_next_item()] == [8, 9]
    assert worker.queue.dropped_count == 7


def test_a_blocking_put_loses_nothing():
    handled = SimpleQueue()
    with closing(WorkerQueue("fast", handled.put, capacity=1)) as queue:
        for item in range(200):
            queue.put_blocking(item, CancellationToken())
        assert [handled.get(timeout=TIMEOUT_SECONDS) for _ in range(200)] == list(range(200))


@pytest.mark.parametrize(("cause", "expected_pending_count"), [("cancel", 2), ("close", 0)])
def test_a_blocked_put_ends_and_discards_its_item(worker, cause, expected_pending_count):
    cancellation = CancellationToken()
    for item in (1, 2):
        worker.queue.put_blocking(item, cancellation)
    with ThreadPoolExecutor() as pool:
        blocked_put = pool.submit(worker.queue.put_blocking, 3, cancellation)
        if cause == "cancel":
            cancellation.cancel()
        else:
            worker.queue.close()
        blocked_put.result(TIMEOUT_SECONDS)
    assert (worker.queue.pending_count, worker.queue.dropped_count) == (expected_pending_count, 0)


def test_the_next_item_future_is_done_once_an_item_is_pending(worker):
    future = worker.queue.get_next_item_future()
    assert not future.done()
    worker.queue.put_drop_oldest(1)
    assert future.done()
    assert worker.queue.get_next_item_future().done()


def test_the_next_item_future_is_done_on_close(worker):
    future = worker.queue.get_next_item_future()
    worker.queue.close()
    assert future.done()
