"""Publishes arrays as a camera, for the demo, the tests and the benchmarks."""

import time
from contextlib import ExitStack
from typing import Any

import numpy as np
from sensor_msgs.msg import CameraInfo, Image
from std_msgs.msg import Header

from insitu_ros.ros.conversions import build_image_message, seconds_to_stamp, stamp_to_seconds
from insitu_ros.ros.errors import Unavailable
from insitu_ros.ros.startup.node_config import get_camera_info_topic
from insitu_ros.ros.transport.executors import create_private_node
from insitu_ros.ros.transport.server_monitor import wait_for_graph

QUEUE_DEPTH = 5  # as in ROS's sensor data profile


class CameraPublisher(ExitStack):
    """Publishes reliably, with CameraInfo on the encoder's default topic. Close it, or use it in a `with` statement."""

    def __init__(
        self, topic: str = "/camera/color/image_raw", *, depth: str = "", frame_id: str = "camera_optical_frame"
    ) -> None:
        super().__init__()
        node = self.enter_context(create_private_node("camera"))
        self._frame_id = frame_id
        self._image_publisher = node.create_publisher(Image, topic, QUEUE_DEPTH)
        self._info_publisher = node.create_publisher(CameraInfo, get_camera_info_topic(topic), QUEUE_DEPTH)
        self._depth_publisher: Any = node.create_publisher(Image, depth, QUEUE_DEPTH) if depth else None

    def wait(self, timeout: float = 30.0) -> None:
        """Block until the image topic has a subscriber."""
        if not wait_for_graph(lambda: self._image_publisher.get_subscription_count() > 0, timeout):
            raise Unavailable(
                f"Timed out after {timeout:g} s waiting for a subscriber to {self._image_publisher.topic}. "
                "Are the nodes running in this ROS domain?"
            )

    def publish(
        self,
        frame: np.ndarray,
        stamp: float | None = None,
        depth: np.ndarray | None = None,
        intrinsics: np.ndarray | None = None,
    ) -> float:
        """Publish a BGR frame and return its stamp in seconds, by default the current time.

        `depth` is uint16 millimeters or float32 meters, and needs a depth topic. `intrinsics` is 3×3.
        """
        header = Header(stamp=seconds_to_stamp(time.time() if stamp is None else stamp), frame_id=self._frame_id)
        if intrinsics is not None:
            height, width = frame.shape[:2]
            camera_matrix = np.asarray(intrinsics, float).ravel()
            self._info_publisher.publish(CameraInfo(header=header, height=height, width=width, k=camera_matrix))
        if depth is not None and self._depth_publisher is not None:
            self._depth_publisher.publish(build_image_message(depth, header))
        self._image_publisher.publish(build_image_message(frame, header))
        return stamp_to_seconds(header.stamp)
