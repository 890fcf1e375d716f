"""Deadlines, restarts and overload, between the real client and a minimal server that counts its requests."""

import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from insitu_ros.action import Teach
from rclpy.action import ActionServer, CancelResponse
from rclpy.task import Future

from insitu_ros import srv
from insitu_ros.config import LIMITS
from insitu_ros.ros.client import Client
from insitu_ros.ros.errors import Busy, Unavailable
from insitu_ros.ros.transport import timeouts
from insitu_ros.ros.transport.executors import create_private_node
from insitu_ros.ros.transport.server_monitor import announce_server
from insitu_ros.ros.transport.service_server import MAX_CONCURRENT_CALLS, ThreadedServiceServer

pytestmark = pytest.mark.integration

BURST_SIZE = 200
RESTART_SECONDS = 2
# Responds to `forget`, except for the name "slow".
SERVER_SCRIPT = """
import signal, threading
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])  # before any import starts a thread
from insitu_ros.srv import Forget
from insitu_ros.ros.transport.executors import create_private_node
from insitu_ros.ros.transport.server_monitor import announce_server
from insitu_ros.ros.transport.service_server import ThreadedServiceServer

def handle_request(request, response):
    print("received", request.name, flush=True)
    if request.name == "slow":
        threading.Event().wait()
    return ""

with create_private_node("server") as node:
    ThreadedServiceServer(node).add_service(Forget, "forget", handle_request)
    announce_server(node, "centroid_store")
    print("ready", flush=True)
    signal.sigwait([signal.SIGINT])
"""


@pytest.fixture
def environment(create_environment):
    with create_environment() as environment:
        yield environment


@pytest.fixture
def blocked_requests(environment):
    """Serves `forget` in this process. Handlers append their request to the list, and block until `release` is set."""
    requests = []
    environment.release = threading.Event()

    def handle_request(request, response):
        requests.append(request)
        environment.release.wait()
        return ""

    node = environment.enter_context(create_private_node("server"))
    ThreadedServiceServer(node).add_service(srv.Forget, "forget", handle_request)
    announce_server(node, "centroid_store")
    yield requests
    environment.release.set()


def start_server(environment):
    server = environment.start_process(sys.executable, "-c", SERVER_SCRIPT)
    server.wait_for_log("ready")
    return server


def test_calls_past_the_limit_get_busy_and_the_others_complete(environment, blocked_requests):
    with ThreadPoolExecutor(BURST_SIZE) as pool:
        calls = [pool.submit(environment.client.forget, "mug") for _ in range(BURST_SIZE)]
        environment.wait_until(lambda: sum(call.done() for call in calls) == BURST_SIZE - MAX_CONCURRENT_CALLS)
        environment.release.set()
    errors = [call.exception() for call in calls]
    assert errors.count(None) == len(blocked_requests) == MAX_CONCURRENT_CALLS
    assert sum(isinstance(error, Busy) for error in errors) == BURST_SIZE - MAX_CONCURRENT_CALLS


def test_a_burst_from_a_client_with_the_default_qos_is_received_in_full(environment):
    requests = []
    resume = threading.Event()
    node = environment.enter_context(create_private_node("server"))
    ThreadedServiceServer(node).add_service(srv.Forget, "forget", lambda request, _: requests.append(request) or "")
    client = environment.node.create_client(srv.Forget, "insitu/forget")
    environment.wait_until(client.service_is_ready)
    # Until the server has discovered the client too, requests stay in the client's own queue, of depth 10.
    environment.wait_until(client.call_async(srv.Forget.Request()).done)
    requests.clear()
    node.executor.create_task(resume.wait)  # the executor is busy for the whole burst
    for index in range(MAX_CONCURRENT_CALLS):
        client.call_async(srv.Forget.Request(name=str(index)))
    resume.set()
    environment.wait_until(lambda: len(requests) == MAX_CONCURRENT_CALLS)
    assert sorted(int(request.name) for request in requests) == list(range(MAX_CONCURRENT_CALLS))


def test_a_call_ends_at_its_deadline(environment, blocked_requests):
    with Client(response_timeout=0.2) as client, pytest.raises(Unavailable, match=r"Timed out after 0\.2 s"):
        client.forget("mug")
    assert len(environment.wait_until(lambda: blocked_requests)) == 1


@pytest.mark.parametrize("cancel", [None, threading.Event()])
def test_a_goal_is_cancelled_at_its_deadline(environment, cancel):
    cancelled_goals = []

    async def execute_goal(_):
        await Future()

    def cancel_goal(goal):
        cancelled_goals.append(goal.request.name)
        return CancelResponse.ACCEPT

    node = environment.enter_context(create_private_node("server"))
    ActionServer(node, Teach, "insitu/teach", execute_goal, cancel_callback=cancel_goal)
    announce_server(node, "centroid_store")
    with Client(response_timeout=1) as client:
        with pytest.raises(Unavailable, match="Timed out after 1 s waiting for insitu/teach"):
            client.learn("mug", progress=print, cancel=cancel)
        assert environment.wait_until(lambda: cancelled_goals) == ["mug"]


def test_deadlines_grow_with_the_request():
    assert timeouts.compute_inference_timeout(LIMITS.clip_frames) > timeouts.compute_inference_timeout(0) + 3600
    assert timeouts.compute_transfer_timeout(LIMITS.import_bytes) > timeouts.compute_transfer_timeout(0) + 1800


def test_closing_the_client_ends_its_calls(environment, blocked_requests):
    with ThreadPoolExecutor() as pool, ExitStack() as exit_stack:
        client = exit_stack.enter_context(Client())
        call = pool.submit(client.forget, "mug")
        environment.wait_until(lambda: blocked_requests)
    assert isinstance(call.exception(), Unavailable)
    with pytest.raises(Unavailable, match="closed"):
        client.forget("mug")


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_calls_during_a_restart_end_and_are_not_repeated(environment, signal_number):
    client = environment.client
    server = start_server(environment)
    client.forget("first")
    with ThreadPoolExecutor() as pool:
        interrupted_call = pool.submit(client.forget, "slow")
        server.wait_for_log("received slow")
        server.send_signal(signal_number)
        server.wait()
        call_during_restart = pool.submit(client.forget, "during")
        time.sleep(RESTART_SECONDS)
        server = start_server(environment)
    assert "was lost" in str(interrupted_call.exception())
    client.forget("last")
    assert "received slow" not in server.log
    if call_during_restart.exception() is None:
        assert server.log.count("received during") == 1
    else:
        assert "was lost" in str(call_during_restart.exception())
        assert "received during" not in server.log


def test_a_call_ends_when_a_killed_server_does_not_return(environment):
    server = start_server(environment)
    environment.client.forget("first")
    server.kill()
    server.wait()
    with pytest.raises(Unavailable, match="was lost"):
        environment.client.forget("second")


def test_a_restart_is_detected_after_the_server_has_stalled_and_recovered(environment):
    server = start_server(environment)
    environment.client.forget("first")
    with ThreadPoolExecutor() as pool:
        stalled_call = pool.submit(environment.client.forget, "slow")
        server.wait_for_log("received slow")
        server.send_signal(signal.SIGSTOP)
        try:
            assert "was lost" in str(stalled_call.exception())
        finally:
            server.send_signal(signal.SIGCONT)
        environment.client.forget("recovered")

        server.kill()
        server.wait()
        interrupted_call = pool.submit(environment.client.forget, "second")
        start_server(environment)
        assert "was lost" in str(interrupted_call.exception())
