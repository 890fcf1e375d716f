"""Keeps BLAS single-threaded while the network runs.

Idle BLAS threads spin, which competes with the inference runtime for cores and doubles the time of a frame.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

from threadpoolctl import ThreadpoolController

_lock = threading.Lock()
_active_limit = ExitStack()
_user_count = 0


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread.

    The limit is process-wide, so it is reference-counted: the first thread to enter sets it and the last to leave
    restores it. It covers the libraries that are loaded at the first call, so import the store before that.
    """
    global _user_count
    with _lock:
        if _user_count == 0:
            _active_limit.enter_context(_get_controller().limit(limits=1, user_api="blas"))
        _user_count += 1
    try:
        yield
    finally:
        with _lock:
            _user_count -= 1
            if _user_count == 0:
                _active_limit.close()


@cache
def _get_controller() -> ThreadpoolController:
    return ThreadpoolController()  # scans the loaded libraries, which takes milliseconds
