"""Subscribes to one camera's topics, decodes its frames, and reports missing or unusable input."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

import numpy as np
from sensor_msgs.msg import CameraInfo

from insitu_ros.errors import BadInput
from insitu_ros.imaging.images import get_image_size
from insitu_ros.io.camera_model import MAX_STAMP_DIFFERENCE_SECONDS, CameraModel, build_camera_model, is_rectified
from insitu_ros.io.image_messages import decode_image
from insitu_ros.ros.camera.adaptive_subscription import AdaptiveSubscription, list_image_topics
from insitu_ros.ros.camera.depth_synchronizer import DepthSynchronizer
from insitu_ros.ros.conversions import stamp_to_seconds
from insitu_ros.ros.nodes.base_node import StageNode
from insitu_ros.ros.nodes.rate_monitor import RateMonitor
from insitu_ros.ros.startup.node_config import CameraTopics, get_camera_info_topic
from insitu_ros.ros.transport.fastdds import format_frame_loss_hint
from insitu_ros.stage_records import Depth, FrameSource

FRAME_QUEUE_CAPACITY = 20  # enough for the frames that arrive during the first inference on a slow CPU
TOPIC_TIMEOUT_SECONDS = 3.0  # without a message, after which a topic is reported as silent
STARTUP_DEPTH_MESSAGE_COUNT = 3  # up to this count, unpaired depth may only mean that its stream started first
MAX_TOLERATED_LOSS_COUNT = 2  # frames in each diagnostic period


class CameraFrame(NamedTuple):
    image: np.ndarray  # (height, width, 3) BGR uint8
    stamp: float  # seconds
    camera: str  # the image topic
    depth: Depth | None
    source: FrameSource


FrameHandler = Callable[[CameraFrame, Future[None]], None]  # the future is done as soon as a newer frame is queued


class CameraSubscriber:
    """Calls `on_frame` on the camera's own worker thread, until `exit_stack` is closed."""

    def __init__(
        self, node: StageNode[Any], index: int, topics: CameraTopics, on_frame: FrameHandler, exit_stack: ExitStack
    ) -> None:
        self._node = node
        self._index = index
        self._on_frame = on_frame
        self._requires_camera_info = bool(topics.depth or topics.camera_info)
        self._camera_info: CameraInfo | None = None
        self._depth_synchronizer = DepthSynchronizer()
        self._pairing_monitor = RateMonitor()
        self._unreadable_count = 0
        self._reported_loss_count = 0
        self._frame_queue = node.start_worker(
            f"camera_{index}", self._process_message, FRAME_QUEUE_CAPACITY, exit_stack
        )

        def add_subscription(topic: str, callback: Callable[[Any], None], message_type: Any = None) -> Any:
            return exit_stack.enter_context(closing(AdaptiveSubscription(node, topic, callback, message_type)))

        self._image_subscription = add_subscription(topics.image, self._frame_queue.put_drop_oldest)
        self.image_topic: str = self._image_subscription.topic
        info_topic = topics.camera_info or get_camera_info_topic(self.image_topic)
        self._info_subscription = add_subscription(info_topic, self._on_camera_info, CameraInfo)
        self._depth_subscription: AdaptiveSubscription | None = None
        if topics.depth:
            self._depth_subscription = add_subscription(topics.depth, self._depth_synchronizer.add_message)

    def match_publishers(self) -> None:
        for subscription in (self._image_subscription, self._info_subscription, self._depth_subscription):
            if subscription is not None:
                subscription.match_publisher_qos()

    def collect_diagnostics(self) -> dict[str, Any]:
        """Report silent topics and lost frames, and return the camera's diagnostic values."""
        images = self._image_subscription
        if _is_silent(images):
            self._report_warning("silence", f"No frames on {self.image_topic}. {self._format_silence_hint(images)}")
        elif images.rate_monitor.event_count:
            self._report_missing_3d_input()
        new_loss_count = images.lost_count - self._reported_loss_count
        if new_loss_count > MAX_TOLERATED_LOSS_COUNT and not images.is_reliable:
            self._report_warning(
                "loss", f"Frames on {self.image_topic} are being lost in transport. {format_frame_loss_hint()}"
            )
        self._reported_loss_count = images.lost_count
        values = {
            "rate (Hz)": images.rate_monitor.measure_rate(),
            "received": images.rate_monitor.event_count,
            "dropped": self._frame_queue.dropped_count,
            "unreadable": self._unreadable_count,
            "lost in transport": images.lost_count,
        }
        return {f"{self.image_topic} {name}": value for name, value in values.items()}

    def _report_missing_3d_input(self) -> None:
        info = self._info_subscription
        if self._requires_camera_info and self._camera_info is None and _is_silent(info):
            self._report_warning("info", f"No CameraInfo on {info.topic}, so there are no 3D positions.")
        depth = self._depth_subscription
        if depth is not None and _is_silent(depth):
            hint = self._format_silence_hint(depth)
            self._report_warning("depth", f"No depth on {depth.topic}, so there are no 3D positions. {hint}")

    def _on_camera_info(self, message: CameraInfo) -> None:
        self._camera_info = message

    def _process_message(self, message: Any) -> None:
        try:
            frame = self._decode_frame(message)
            self._on_frame(frame, self._frame_queue.get_next_item_future())
        except BadInput as error:
            self._unreadable_count += 1
            self._report_warning("frame", f"Skipped a frame on {self.image_topic}: {error}")

    def _decode_frame(self, message: Any) -> CameraFrame:
        image = decode_image(message)
        size = get_image_size(image)
        header = message.header
        camera_model = self._build_camera_model(size)
        source = FrameSource(
            stamp_sec=header.stamp.sec,
            stamp_nanosec=header.stamp.nanosec,
            frame_id=header.frame_id,
            camera_index=self._index,
            intrinsics=camera_model.intrinsics if camera_model else None,
            has_backlog=self._frame_queue.pending_count > 0,
        )
        depth = self._find_depth(header, size, camera_model) if camera_model else None
        return CameraFrame(image, stamp_to_seconds(header.stamp), self.image_topic, depth, source)

    def _build_camera_model(self, size: tuple[int, int]) -> CameraModel | None:
        if self._camera_info is None:
            return None
        try:
            return build_camera_model(self._camera_info, size, is_rectified(self.image_topic))
        except BadInput as error:
            if self._requires_camera_info:
                topic = self._info_subscription.topic
                self._report_warning("info", f"The CameraInfo on {topic} gives no 3D positions: {error}.")
            return None

    def _find_depth(self, header: Any, size: tuple[int, int], camera_model: CameraModel) -> Depth | None:
        subscription = self._depth_subscription
        if subscription is None:
            return None
        try:
            depth = self._depth_synchronizer.find_depth(header, size, camera_model)
            if depth is not None:
                self._pairing_monitor.record_event()
            elif self._is_never_paired(subscription):
                raise BadInput(f"its stamps are never within {MAX_STAMP_DIFFERENCE_SECONDS} s of the color frames'")
        except BadInput as error:
            self._report_warning("depth", f"The depth on {subscription.topic} is rejected: {error}.")
            return None
        return depth

    def _is_never_paired(self, depth_subscription: AdaptiveSubscription) -> bool:
        """Whether depth keeps arriving although none has matched a recent frame."""
        return (
            self._pairing_monitor.seconds_since_last_event > TOPIC_TIMEOUT_SECONDS
            and not _is_silent(depth_subscription)
            and depth_subscription.rate_monitor.event_count > STARTUP_DEPTH_MESSAGE_COUNT
        )

    def _format_silence_hint(self, subscription: AdaptiveSubscription) -> str:
        if not subscription.is_reliable and self._node.count_publishers(subscription.topic):
            return f"Its best-effort publisher is idle, or all its frames are lost. {format_frame_loss_hint()}"
        topics = list_image_topics(self._node)
        return f"The image topics are {', '.join(topics)}." if topics else "No image topic has a publisher."

    def _report_warning(self, key: str, message: str) -> None:
        self._node.diagnostics.report_warning(f"{self.image_topic} {key}", message)


def _is_silent(subscription: AdaptiveSubscription) -> bool:
    return subscription.rate_monitor.seconds_since_last_event > TOPIC_TIMEOUT_SECONDS
