import subprocess
import sys
import threading
from functools import partial

import pytest

from insitu_ros.encoder.inference_worker import InferenceWorker, Priority
from insitu_ros.errors import Cancelled

TIMEOUT_SECONDS = 60


def occupy_worker(worker):
    """Start a job that runs until the returned event is set."""
    has_started = threading.Event()
    may_finish = threading.Event()
    future = worker.submit(lambda: has_started.set() or may_finish.wait(TIMEOUT_SECONDS), Priority.LEARNING)
    assert has_started.wait(TIMEOUT_SECONDS)
    return future, may_finish


def test_live_frames_run_before_learning_and_each_in_order():
    worker = InferenceWorker()
    _, may_finish = occupy_worker(worker)
    order = []
    priorities = [Priority.LEARNING, Priority.LIVE_FRAME, Priority.LEARNING, Priority.LIVE_FRAME]
    futures = [worker.submit(partial(order.append, index), priority) for index, priority in enumerate(priorities)]
    may_finish.set()
    for future in futures:
        future.result(TIMEOUT_SECONDS)
    assert order == [1, 3, 0, 2]


def test_a_failed_job_raises_in_its_caller_and_the_next_one_runs():
    worker = InferenceWorker()
    with pytest.raises(ZeroDivisionError):
        worker.submit(lambda: 1 / 0, Priority.LIVE_FRAME).result(TIMEOUT_SECONDS)
    assert worker.submit(lambda: 7, Priority.LIVE_FRAME).result(TIMEOUT_SECONDS) == 7


def test_closing_finishes_the_running_job_and_fails_the_others():
    worker = InferenceWorker()
    running, may_finish = occupy_worker(worker)
    queued = worker.submit(lambda: None, Priority.LIVE_FRAME)
    threading.Timer(0.5, may_finish.set).start()
    worker.close()
    assert running.result(0)
    assert isinstance(queued.exception(0), Cancelled)
    with pytest.raises(Cancelled, match="closed"):
        worker.submit(lambda: None, Priority.LIVE_FRAME)


def test_an_unreferenced_worker_ends_its_thread():
    threads_before = set(threading.enumerate())
    worker = InferenceWorker()
    [thread] = set(threading.enumerate()) - threads_before
    del worker
    assert not thread.is_alive()


def test_a_thread_can_use_the_worker_after_the_main_thread_has_returned():
    program = """
import threading
from insitu_ros.encoder.inference_worker import InferenceWorker, Priority
worker = InferenceWorker()
def submit_job():
    threading.main_thread().join()
    print(worker.submit(lambda: 7, Priority.LIVE_FRAME).result())
threading.Thread(target=submit_job).start()"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True, timeout=TIMEOUT_SECONDS) == "7\n"
