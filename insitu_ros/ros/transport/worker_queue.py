"""A bounded queue with a worker thread, which keeps slow work off the executor."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

from insitu_ros.ros.transport.cancellation import CancellationToken

Item = TypeVar("Item")

JOIN_TIMEOUT_SECONDS = 0.25  # enough for a frame; an inference cannot be interrupted, so `close` does not wait for it


class WorkerQueue(Generic[Item]):
    """Passes items to `handler` in order, on one thread. `handler` must not raise."""

    def __init__(self, name: str, handler: Callable[[Item], None], capacity: int) -> None:
        self.dropped_count = 0
        self._capacity = capacity
        self._items: deque[Item] = deque()
        self._condition = threading.Condition()
        self._is_closed = False
        self._next_item_future: Future[None] | None = None
        # Only the thread references the handler, so a closed queue does not keep a model or a store alive.
        self._thread = threading.Thread(target=self._process_items, args=(handler,), name=name, daemon=True)
        self._thread.start()

    @property
    def pending_count(self) -> int:
        return len(self._items)

    def get_next_item_future(self) -> Future[None]:
        """Return a future that is done as soon as an item is pending or the queue is closed."""
        with self._condition:
            if self._items or self._is_closed:
                completed: Future[None] = Future()
                completed.set_result(None)
                return completed
            if self._next_item_future is None:
                self._next_item_future = Future()
            return self._next_item_future

    def put_blocking(self, item: Item, cancellation: CancellationToken) -> None:
        """Wait for free capacity, which applies backpressure. Discards `item` on cancellation or `close`."""
        with self._condition:
            cancellation.wait_for_condition(self._condition, lambda: len(self._items) < self._capacity)
            if not cancellation.is_cancelled:
                self.put_drop_oldest(item)

    def put_drop_oldest(self, item: Item) -> None:
        """Add `item` without blocking. A full queue drops its oldest item."""
        with self._condition:
            if self._is_closed:
                return
            if len(self._items) >= self._capacity:
                self._items.popleft()
                self.dropped_count += 1
            self._items.append(item)
            self._notify_waiters()

    def close(self) -> None:
        """Discard the pending items and release blocked producers. The thread exits after its current item."""
        with self._condition:
            self._is_closed = True
            self._items.clear()
            self._notify_waiters()
        self._thread.join(JOIN_TIMEOUT_SECONDS)

    def _notify_waiters(self) -> None:
        self._condition.notify_all()
        if self._next_item_future is not None:
            self._next_item_future.set_result(None)
            self._next_item_future = None

    def _process_items(self, handler: Callable[[Item], None]) -> None:
        while True:
            with self._condition:
                self._condition.wait_for(lambda: self._is_closed or self._items)
                if self._is_closed:
                    return
                item = self._items.popleft()
                self._condition.notify_all()
            handler(item)
