"""The client side of service and action calls.

Every call has a deadline, sends its request once, and raises the error for a failed response's code.
None may be made on the thread that spins the client's node.
"""

import threading
import time
from collections.abc import Callable
from typing import Any

from rclpy.action import ActionClient
from rclpy.node import Node
from rclpy.qos import QoSProfile
from rclpy.task import Future

from insitu_ros.ros.errors import Unavailable, create_error
from insitu_ros.ros.transport.cancellation import CancellationToken
from insitu_ros.ros.transport.server_monitor import ServerMonitor

# With ROS's default depth of 10, a burst overwrites requests and responses before the executor takes them.
SERVICE_QOS = QoSProfile(depth=1000)
ACTION_QOS_OPTIONS = {
    "goal_service_qos_profile": SERVICE_QOS,
    "result_service_qos_profile": SERVICE_QOS,
    "cancel_service_qos_profile": SERVICE_QOS,
}
CANCEL_POLL_SECONDS = 0.02  # a caller's `threading.Event` cannot be awaited together with a future
UNKNOWN_OUTCOME_NOTE = "The request was not repeated, and may have been executed."


class ServiceCaller:
    """Calls `insitu/<name>`."""

    def __init__(self, node: Node, service_type: Any, name: str, monitor: ServerMonitor) -> None:
        self._client = node.create_client(service_type, f"insitu/{name}", qos_profile=SERVICE_QOS)
        self._monitor = monitor

    def wait_for_server(self, timeout: float) -> CancellationToken:
        return self._monitor.wait_for_server(self._client.service_is_ready, self._client.srv_name, timeout)

    def send_request(self, request: Any, discovery_timeout: float, response_timeout: float) -> Any:
        return call_service(self._client, request, self.wait_for_server(discovery_timeout), response_timeout)


class ActionCaller:
    """Sends goals to `insitu/<name>`."""

    def __init__(self, node: Node, action_type: Any, name: str, monitor: ServerMonitor) -> None:
        self._name = f"insitu/{name}"
        self._client = ActionClient(node, action_type, self._name, **ACTION_QOS_OPTIONS)
        self._executor = node.executor
        self._monitor = monitor

    def send_goal(
        self,
        goal: Any,
        discovery_timeout: float,
        response_timeout: float,
        on_feedback: Callable[[Any], None],
        cancel: threading.Event | None,
    ) -> Any:
        """Return the goal's successful result. The goal is cancelled when `cancel` is set or the deadline passes."""
        connection = self._monitor.wait_for_server(self._client.server_is_ready, self._name, discovery_timeout)
        call = _PendingCall(self._name, connection, response_timeout)

        def send_request(send_async: Callable[..., Future], *arguments: Any) -> Future:
            # ActionClient registers a request after sending it, so any other thread could miss a fast response.
            return call.wait_for_result(self._executor.create_task(send_async, *arguments))

        acceptance = send_request(self._client.send_goal_async, goal, lambda message: on_feedback(message.feedback))
        goal_handle = call.wait_for_result(acceptance)
        result = send_request(goal_handle.get_result_async)
        if cancel is not None:
            while not result.done() and not call.has_failed:
                if cancel.wait(CANCEL_POLL_SECONDS):
                    send_request(goal_handle.cancel_goal_async)
                    break
        try:
            return _validate_response(call.wait_for_result(result).result)
        except Unavailable:
            if not connection.is_cancelled:
                self._executor.create_task(goal_handle.cancel_goal_async)
            raise


def call_service(client: Any, request: Any, cancellation: CancellationToken, timeout: float) -> Any:
    """Return the successful response of an rclpy client. Raises Unavailable on cancellation or after `timeout` s."""
    call = _PendingCall(client.srv_name, cancellation, timeout)
    return _validate_response(call.wait_for_result(client.call_async(request)))


class _PendingCall:
    """One deadline and one cancellation token for all the steps of a call."""

    def __init__(self, service_name: str, cancellation: CancellationToken, timeout: float) -> None:
        self._service_name = service_name
        self._cancellation = cancellation
        self._timeout = timeout
        self._deadline = time.monotonic() + timeout

    @property
    def has_failed(self) -> bool:
        return self._cancellation.is_cancelled or time.monotonic() >= self._deadline

    def wait_for_result(self, future: Future) -> Any:
        wakeup = threading.Event()
        future.add_done_callback(lambda _: wakeup.set())
        with self._cancellation.call_on_cancel(wakeup.set):
            wakeup.wait(min(self._deadline - time.monotonic(), threading.TIMEOUT_MAX))
        if future.done():
            return future.result()
        future.cancel()  # removes it from rclpy's pending requests
        if self._cancellation.is_cancelled:
            cause = f"The connection to {self._service_name} was lost before it responded"
        else:
            cause = f"Timed out after {self._timeout:g} s waiting for {self._service_name}"
        raise Unavailable(f"{cause}. {UNKNOWN_OUTCOME_NOTE}")


def _validate_response(response: Any) -> Any:
    if response.success:
        return response
    if not response.code:  # rclpy's default result, for a goal that a restarted server does not know
        raise Unavailable(f"The server has no result for the goal. {UNKNOWN_OUTCOME_NOTE}")
    raise create_error(response.code, response.message)
