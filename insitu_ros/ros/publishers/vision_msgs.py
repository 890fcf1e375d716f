"""Publishes detections as `vision_msgs` arrays."""

from typing import Any

from rclpy.node import Node
from std_msgs.msg import Header

from insitu_ros.msg import Detection, DetectionArray
from insitu_ros.ros.conversions import build_pose, compute_roi_center

try:
    import vision_msgs.msg as vision_msgs
except ImportError:  # the pip wheels of ROS do not include it
    vision_msgs = None

QUEUE_DEPTH = 10


class VisionMsgsPublisher:
    """Does nothing if `vision_msgs` is not installed."""

    def __init__(self, node: Node) -> None:
        self.is_available = vision_msgs is not None
        if self.is_available:
            self._publisher_2d = node.create_publisher(
                vision_msgs.Detection2DArray, "insitu/detections_2d", QUEUE_DEPTH
            )
            self._publisher_3d = node.create_publisher(
                vision_msgs.Detection3DArray, "insitu/detections_3d", QUEUE_DEPTH
            )

    def publish_detections(self, message: DetectionArray) -> None:
        if not self.is_available:
            return
        header = message.header
        if self._publisher_2d.get_subscription_count():
            selected = select_detections(message, requires_position=False)
            detections = [_build_detection_2d(detection, header) for detection in selected]
            self._publisher_2d.publish(vision_msgs.Detection2DArray(header=header, detections=detections))
        if self._publisher_3d.get_subscription_count():
            selected = select_detections(message, requires_position=True)
            detections = [_build_detection_3d(detection, header) for detection in selected]
            self._publisher_3d.publish(vision_msgs.Detection3DArray(header=header, detections=detections))


def select_detections(message: DetectionArray, requires_position: bool) -> list[Detection]:
    """Leave out tracks that are only predicted, since `vision_msgs` cannot mark them as such."""
    observed = [detection for detection in message.detections if detection.observed]
    return [detection for detection in observed if detection.has_position or not requires_position]


def list_class_scores(detection: Detection) -> list[tuple[str, float]]:
    """Return (class_id, score) pairs. Never empty, since RViz's plugin reads the first without a check."""
    # An unknown's `score` is that of its best name, which was too low.
    score = detection.score if detection.name else 1 - detection.score
    class_scores = [(detection.name or Detection.UNKNOWN, score)]
    if detection.runner_up:
        class_scores.append((detection.runner_up, detection.runner_up_score))
    return class_scores


def _build_detection_2d(detection: Detection, header: Header) -> Any:
    box = vision_msgs.BoundingBox2D(size_x=float(detection.box.width), size_y=float(detection.box.height))
    box.center.position.x, box.center.position.y = compute_roi_center(detection.box)
    results = _build_hypotheses(detection)
    return vision_msgs.Detection2D(header=header, id=str(detection.track_id), results=results, bbox=box)


def _build_detection_3d(detection: Detection, header: Header) -> Any:
    box = vision_msgs.BoundingBox3D(center=build_pose(detection), size=detection.extent)
    results = _build_hypotheses(detection)
    return vision_msgs.Detection3D(header=header, id=str(detection.track_id), results=results, bbox=box)


def _build_hypotheses(detection: Detection) -> list[Any]:
    results = []
    for class_id, score in list_class_scores(detection):
        hypothesis = vision_msgs.ObjectHypothesis(class_id=class_id, score=score)
        result = vision_msgs.ObjectHypothesisWithPose(hypothesis=hypothesis)
        if detection.has_position:
            result.pose.pose = build_pose(detection)
        results.append(result)
    return results
