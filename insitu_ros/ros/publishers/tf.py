"""Publishes a TF frame for each named object that has a position."""

from collections.abc import Sequence

from geometry_msgs.msg import Transform, TransformStamped, Vector3
from rclpy.node import Node

from insitu_ros.msg import DetectionArray
from insitu_ros.records import Detection
from insitu_ros.ros.startup.node_config import add_camera_suffix

try:
    from tf2_msgs.msg import TFMessage
except ImportError:  # the pip wheels of ROS do not include it
    TFMessage = None

QUEUE_DEPTH = 100  # as in tf2_ros's broadcaster


class TfPublisher:
    """Does nothing if `tf2_msgs` is not installed."""

    def __init__(self, node: Node) -> None:
        self.is_available = TFMessage is not None
        self._prefix = node.resolve_topic_name("insitu").lstrip("/")
        if self.is_available:
            self._publisher = node.create_publisher(TFMessage, "/tf", QUEUE_DEPTH)

    def assign_frames(self, detections: Sequence[Detection], camera_index: int) -> dict[int | None, str]:
        return assign_frame_names(detections, self._prefix, camera_index) if self.is_available else {}

    def publish_transforms(self, message: DetectionArray) -> None:
        transforms = build_transforms(message)
        if transforms:
            self._publisher.publish(TFMessage(transforms=transforms))


def assign_frame_names(detections: Sequence[Detection], prefix: str, camera_index: int) -> dict[int | None, str]:
    """Return frame names by track id: `insitu/mug` for the oldest track, and `insitu/mug#7` for another instance.

    A TF frame has one parent, so each camera has its own prefix, such as `insitu_2`.
    """
    frame_names: dict[int | None, str] = {}
    for detection in sorted(detections, key=lambda detection: detection.track_id or 0):
        if detection.name and detection.position:
            frame_name = f"{add_camera_suffix(prefix, camera_index)}/{detection.name}"
            if frame_name in frame_names.values():
                frame_name += f"#{detection.track_id}"
            frame_names[detection.track_id] = frame_name
    return frame_names


def build_transforms(message: DetectionArray) -> list[TransformStamped]:
    """Leave out tracks that are only predicted, since TF cannot mark them as such."""
    transforms = []
    for detection in message.detections:
        if detection.observed and detection.tf_frame:
            position = detection.position
            translation = Vector3(x=position.x, y=position.y, z=position.z)
            transform = Transform(translation=translation, rotation=detection.orientation)
            transforms.append(
                TransformStamped(header=message.header, child_frame_id=detection.tf_frame, transform=transform)
            )
    return transforms
