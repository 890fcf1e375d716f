"""A subscription that adopts the message type and QoS of its publishers, so that cameras need no configuration."""

from collections.abc import Callable
from typing import Any, NamedTuple

from rclpy.exceptions import NameValidationException
from rclpy.node import Node, SubscriptionEventCallbacks
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy
from sensor_msgs.msg import CameraInfo, CompressedImage, Image

from insitu_ros.errors import BadInput
from insitu_ros.ros.nodes.rate_monitor import RateMonitor

IMAGE_TYPES = {"sensor_msgs/msg/Image": Image, "sensor_msgs/msg/CompressedImage": CompressedImage}
QUEUE_DEPTH = 5  # as in ROS's sensor data profile


class _SubscriptionOptions(NamedTuple):
    message_type: Any
    is_reliable: bool
    is_latched: bool


class AdaptiveSubscription:
    """Subscribes immediately with the likeliest type, since some drivers publish only while they have a subscriber."""

    def __init__(self, node: Node, topic: str, callback: Callable[[Any], None], message_type: Any = None) -> None:
        try:
            self.topic = node.resolve_topic_name(topic)
        except (NameValidationException, RuntimeError, ValueError):
            raise BadInput(f"{topic!r} is not a valid topic name") from None
        self.rate_monitor = RateMonitor()
        self.lost_count = 0  # messages that were published but never arrived
        self._node = node
        self._callback = callback
        if message_type is None:
            message_type = CompressedImage if "/compressed" in self.topic else Image
        self._create_subscription(_SubscriptionOptions(message_type, is_reliable=True, is_latched=False))
        self.match_publisher_qos()

    @property
    def is_reliable(self) -> bool:
        return self._options.is_reliable

    def match_publisher_qos(self) -> None:
        """Resubscribe if the type or the QoS of the publishers has changed."""
        publishers = self._node.get_publishers_info_by_topic(self.topic)
        if not publishers:
            return
        profiles = [publisher.qos_profile for publisher in publishers]
        # A best-effort subscription would also match a reliable publisher, but would lose frames.
        is_reliable = all(profile.reliability == ReliabilityPolicy.RELIABLE for profile in profiles)
        if self._options.message_type is CameraInfo:
            is_latched = all(profile.durability == DurabilityPolicy.TRANSIENT_LOCAL for profile in profiles)
            options = _SubscriptionOptions(CameraInfo, is_reliable, is_latched)
        else:
            message_type = IMAGE_TYPES.get(publishers[-1].topic_type, self._options.message_type)
            options = _SubscriptionOptions(message_type, is_reliable, is_latched=False)
        if options != self._options:
            self.close()
            self._create_subscription(options)

    def close(self) -> None:
        self._node.destroy_subscription(self._subscription)

    def _create_subscription(self, options: _SubscriptionOptions) -> None:
        profile = QoSProfile(
            depth=QUEUE_DEPTH,
            reliability=ReliabilityPolicy.RELIABLE if options.is_reliable else ReliabilityPolicy.BEST_EFFORT,
            durability=DurabilityPolicy.TRANSIENT_LOCAL if options.is_latched else DurabilityPolicy.VOLATILE,
        )
        # The default callbacks would log the QoS mismatch that `match_publisher_qos` is about to resolve.
        events = SubscriptionEventCallbacks(message_lost=self._on_message_lost, use_default_callbacks=False)
        self._subscription = self._node.create_subscription(
            options.message_type, self.topic, self._on_message, profile, event_callbacks=events
        )
        self._options = options  # last, so that `match_publisher_qos` retries after a failure

    def _on_message(self, message: Any) -> None:
        self.rate_monitor.record_event()
        self._callback(message)

    def _on_message_lost(self, event: Any) -> None:
        self.lost_count += event.total_count_change


def list_image_topics(node: Node) -> list[str]:
    """Return the image topics that have a publisher, except for the package's own debug images."""
    return sorted(
        topic
        for topic, type_names in node.get_topic_names_and_types()
        if IMAGE_TYPES.keys() & type_names and node.count_publishers(topic) and "insitu/detections" not in topic
    )
