"""A node's warnings, in /diagnostics and in the log."""

import math
import time
import traceback
from collections.abc import Mapping
from typing import Any, NamedTuple

from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue
from rclpy.node import Node

from insitu_ros.errors import InsituError
from insitu_ros.ros.startup.install_hints import format_install_hint

DIAGNOSTIC_PERIOD_SECONDS = 1.0
WARNING_LIFETIME_SECONDS = 3.0  # several periods, so a warning that is renewed once a period never flickers
LOG_INTERVAL_SECONDS = 30.0  # between log lines for a persistent warning
QUEUE_DEPTH = 10


class _Warning(NamedTuple):
    message: str
    report_time: float  # by `time.monotonic`


class Diagnostics:
    """Any thread may report a warning."""

    def __init__(self, node: Node, status_name: str) -> None:
        self._node = node
        self._status_name = status_name
        self._warnings: dict[str, _Warning] = {}
        self._log_times: dict[str, float] = {}
        self._publisher = node.create_publisher(DiagnosticArray, "/diagnostics", QUEUE_DEPTH)

    def report_warning(self, key: str, message: str) -> None:
        """Replace the warning for `key`. It expires unless it is reported again. Logging is throttled for each key."""
        now = time.monotonic()
        self._warnings[key] = _Warning(message, now)
        if now - self._log_times.get(key, -math.inf) >= LOG_INTERVAL_SECONDS:
            self._log_times[key] = now
            self._node.get_logger().warning(message)

    def publish_status(self, values: Mapping[str, Any]) -> None:
        expiry_time = time.monotonic() - WARNING_LIFETIME_SECONDS
        messages = [warning.message for warning in list(self._warnings.values()) if warning.report_time > expiry_time]
        status = DiagnosticStatus(
            level=DiagnosticStatus.WARN if messages else DiagnosticStatus.OK,
            name=self._status_name,
            hardware_id=self._node.resolve_topic_name("insitu"),
            message="\n".join(dict.fromkeys(messages)) or "Running",
            values=[KeyValue(key=key, value=str(value)) for key, value in values.items()],
        )
        array = DiagnosticArray(status=[status])
        array.header.stamp = self._node.get_clock().now().to_msg()
        self._publisher.publish(array)


def format_error(error: Exception) -> str:
    """Return the message of an expected error, or the traceback of an unexpected one."""
    if isinstance(error, ModuleNotFoundError):
        return format_install_hint(error)
    if isinstance(error, InsituError):
        return str(error)
    return "".join(traceback.format_exception(error))
