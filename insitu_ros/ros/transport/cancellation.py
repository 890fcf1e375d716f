"""Interrupts blocking waits without polling."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class CancellationToken:
    """A one-way flag that can also wake a thread that is blocked on a queue, a condition or a future. Thread-safe."""

    def __init__(self) -> None:
        self._event = threading.Event()
        self._lock = threading.Lock()
        self._callbacks: list[Callable[[], object]] = []

    @property
    def is_cancelled(self) -> bool:
        return self._event.is_set()

    def cancel(self) -> None:
        with self._lock:
            self._event.set()
            callbacks = self._callbacks.copy()
        for callback in callbacks:
            callback()

    def wait(self, timeout: float) -> bool:
        """Sleep for `timeout` seconds or until cancellation, and return `is_cancelled`."""
        return self._event.wait(timeout)

    @contextmanager
    def call_on_cancel(self, callback: Callable[[], object]) -> Iterator[None]:
        """Call `callback` if the token is cancelled before or during the block. It must be idempotent."""
        with self._lock:
            self._callbacks.append(callback)
        try:
            if self.is_cancelled:
                callback()
            yield
        finally:
            with self._lock:
                self._callbacks.remove(callback)

    def wait_for_condition(
        self, condition: threading.Condition, predicate: Callable[[], bool], timeout: float | None = None
    ) -> None:
        """Like `condition.wait_for`, but also returns on cancellation. The caller must hold `condition`'s RLock."""

        def notify_waiters() -> None:
            with condition:
                condition.notify_all()

        with self.call_on_cancel(notify_waiters):
            condition.wait_for(lambda: self.is_cancelled or predicate(), timeout)
