"""Publishes RViz markers: a label for each detection, with a box if it has a position and a viewing ray if not."""

import numpy as np
from builtin_interfaces.msg import Duration
from geometry_msgs.msg import Point, Vector3
from rclpy.node import Node
from std_msgs.msg import ColorRGBA
from visualization_msgs.msg import Marker, MarkerArray

from insitu_ros.imaging.drawing import get_label_color
from insitu_ros.msg import Detection, DetectionArray
from insitu_ros.ros.conversions import build_geometry_message, build_pose, compute_roi_center
from insitu_ros.ros.startup.node_config import add_camera_suffix
from insitu_ros.stage_records import FrameSource

RAY_LENGTH_METERS = 1.0  # about the reach of a tabletop arm
RAY_WIDTH_METERS = 0.003
TEXT_HEIGHT_METERS = 0.025
BOX_OPACITY = 0.5  # keeps a point cloud visible inside the box
PREDICTED_OPACITY_RATIO = 1 / 3  # dims a track that is not observed
MARKER_LIFETIME = Duration(sec=1)  # so that markers also disappear when the camera or the node stops
MARKER_ID_MODULUS = 2**31  # ids are int32
QUEUE_DEPTH = 10


class MarkerPublisher:
    def __init__(self, node: Node) -> None:
        self._publisher = node.create_publisher(MarkerArray, "insitu/detections/markers", QUEUE_DEPTH)
        self._previous_keys: dict[int, set[tuple[str, int]]] = {}  # (namespace, id) pairs, by camera index

    def publish_markers(self, message: DetectionArray, source: FrameSource) -> None:
        if not self._publisher.get_subscription_count():
            return
        markers: list[Marker] = []
        for detection in message.detections:
            markers.extend(_build_markers(detection, message, source))
        keys = {(marker.ns, marker.id) for marker in markers}
        for namespace, marker_id in self._previous_keys.get(source.camera_index, set()) - keys:
            markers.append(Marker(header=message.header, ns=namespace, id=marker_id, action=Marker.DELETE))
        self._previous_keys[source.camera_index] = keys
        self._publisher.publish(MarkerArray(markers=markers))


def _build_markers(detection: Detection, message: DetectionArray, source: FrameSource) -> tuple[Marker, Marker]:
    blue, green, red = (channel / 255 for channel in get_label_color(detection.name or None))
    opacity_ratio = 1.0 if detection.observed else PREDICTED_OPACITY_RATIO

    def build_marker(namespace: str, marker_type: int, scale: Vector3, opacity: float = 1.0) -> Marker:
        return Marker(
            header=message.header,
            ns=add_camera_suffix(namespace, source.camera_index),
            id=detection.track_id % MARKER_ID_MODULUS,
            type=marker_type,
            scale=scale,
            color=ColorRGBA(r=red, g=green, b=blue, a=opacity * opacity_ratio),
            lifetime=MARKER_LIFETIME,
        )

    label = build_marker("labels", Marker.TEXT_VIEW_FACING, Vector3(z=TEXT_HEIGHT_METERS))
    label.text = f"{detection.name} {detection.score:.2f}" if detection.name else detection.kind
    if detection.has_position:
        position = detection.position
        extent = detection.extent
        shape = build_marker("boxes", Marker.CUBE, extent, BOX_OPACITY)
        shape.pose = build_pose(detection)
        label_offset = max(extent.x, extent.y, extent.z) / 2 + TEXT_HEIGHT_METERS
        # The y axis of an optical frame points down.
        label.pose.position = build_geometry_message(Point, (position.x, position.y - label_offset, position.z))
    else:
        ray_end = build_geometry_message(Point, RAY_LENGTH_METERS * _compute_ray_direction(detection, message, source))
        shape = build_marker("rays", Marker.LINE_LIST, Vector3(x=RAY_WIDTH_METERS))
        shape.points = [Point(), ray_end]
        label.pose.position = ray_end
    return shape, label


def _compute_ray_direction(detection: Detection, message: DetectionArray, source: FrameSource) -> np.ndarray:
    """Return the unit vector through the center of the box, in the optical frame."""
    intrinsics = source.intrinsics
    if intrinsics is None:
        focal_length = message.width  # assumes a horizontal field of view of 53°
        intrinsics = np.array([[focal_length, 0, message.width / 2], [0, focal_length, message.height / 2], [0, 0, 1]])
    direction = np.linalg.solve(intrinsics, [*compute_roi_center(detection.box), 1])
    return direction / np.linalg.norm(direction)
