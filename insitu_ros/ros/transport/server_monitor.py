"""Detects that a serving node has stopped or restarted.

The ROS graph cannot show this: a killed process stays in it for 20 s, and its replacement serves the same names, so a
request that was lost in between would wait for its whole deadline. Each server therefore latches a random instance id
on a topic with a liveliness lease. The middleware renews the lease on its own thread, whatever Python is doing.
"""

import threading
import time
import uuid
from collections.abc import Callable
from typing import Any

from rclpy.duration import Duration
from rclpy.node import Node, SubscriptionEventCallbacks
from rclpy.qos import DurabilityPolicy, LivelinessPolicy, QoSProfile
from std_msgs.msg import String

from insitu_ros.ros.errors import Unavailable
from insitu_ros.ros.transport.cancellation import CancellationToken

LEASE_SECONDS = 6  # Fast DDS renews at two thirds of the lease, which tolerates a network delay of 2 s
GRAPH_POLL_SECONDS = 0.02  # rclpy has no event for a change of the ROS graph
INSTANCE_QOS = QoSProfile(
    depth=1,
    durability=DurabilityPolicy.TRANSIENT_LOCAL,
    liveliness=LivelinessPolicy.AUTOMATIC,
    liveliness_lease_duration=Duration(seconds=LEASE_SECONDS),
)


def announce_server(node: Node, server_name: str) -> None:
    """Publish a new instance id for the lifetime of `node`. Call this once, after creating its services."""
    publisher = node.create_publisher(String, _get_instance_topic(server_name), INSTANCE_QOS)
    publisher.publish(String(data=uuid.uuid4().hex))


def wait_for_graph(predicate: Callable[[], bool], timeout: float) -> bool:
    """Poll a condition on the ROS graph for up to `timeout` seconds, and return whether it became true."""
    deadline = time.monotonic() + timeout
    while not predicate():
        if time.monotonic() >= deadline:
            return False
        time.sleep(GRAPH_POLL_SECONDS)
    return True


class ServerMonitor:
    """Follows the instances of one serving node on behalf of a client."""

    def __init__(self, node: Node, server_name: str) -> None:
        self._node = node
        self._topic = _get_instance_topic(server_name)
        self._lock = threading.Lock()
        self._instance_id: str | None = None
        self._is_closed = False
        self._connection = CancellationToken()  # cancelled unless `_instance_id` names a live instance
        self._connection.cancel()
        self._subscription = self._create_subscription()

    def wait_for_server(self, is_ready: Callable[[], bool], service_name: str, timeout: float) -> CancellationToken:
        """Wait until the server is alive and `is_ready`. The returned token is cancelled when that instance is lost."""

        def is_available() -> bool:
            if self._is_closed:
                raise Unavailable(f"Cannot call {service_name}: the client is closed")
            return not self._connection.is_cancelled and is_ready()

        if not wait_for_graph(is_available, timeout):
            raise Unavailable(f"Nothing serves {service_name}. Are the nodes running in this ROS domain and namespace?")
        return self._connection

    def close(self) -> None:
        """End the calls in progress, whose responses can no longer be received."""
        with self._lock:
            self._is_closed = True
            self._connection.cancel()

    def _create_subscription(self) -> Any:
        events = SubscriptionEventCallbacks(liveliness=self._on_liveliness_changed)
        return self._node.create_subscription(
            String, self._topic, self._on_announcement, INSTANCE_QOS, event_callbacks=events
        )

    def _on_announcement(self, message: String) -> None:
        with self._lock:
            if self._is_closed or message.data == self._instance_id:
                return
            self._connection.cancel()  # the server may have restarted before the previous lease expired
            self._connection = CancellationToken()
            self._instance_id = message.data

    def _on_liveliness_changed(self, event: Any) -> None:
        if event.alive_count == 0 and self._instance_id is not None:
            self._instance_id = None
            self._connection.cancel()
            # The server may only be stalled. A latched id is delivered once for each subscription, so renew that.
            self._node.executor.create_task(self._renew_subscription)

    def _renew_subscription(self) -> None:
        self._node.destroy_subscription(self._subscription)
        self._subscription = self._create_subscription()


def _get_instance_topic(server_name: str) -> str:
    return f"insitu/internal/{server_name}/instance"
