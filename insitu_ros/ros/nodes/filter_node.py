"""The `temporal_filter` node: tracks the matches, publishes the detections, and serves `locate`."""

import statistics
import time
from collections import deque
from contextlib import ExitStack
from typing import Any

from insitu_ros.config import FILTER
from insitu_ros.msg import DetectionArray
from insitu_ros.records import Detection
from insitu_ros.ros.conversions import build_detection_array, get_frame_source
from insitu_ros.ros.nodes.base_node import StageNode
from insitu_ros.ros.nodes.rate_monitor import RateMonitor
from insitu_ros.ros.publishers.debug_images import DebugImageJob, DebugImagePublisher
from insitu_ros.ros.publishers.markers import MarkerPublisher
from insitu_ros.ros.publishers.tf import TfPublisher
from insitu_ros.ros.publishers.vision_msgs import VisionMsgsPublisher
from insitu_ros.ros.services.locate import LocateServer
from insitu_ros.ros.transport.links import Links
from insitu_ros.stage_records import FilterFeedback, FrameInfo, FrameProvider, FrameUpdate, MatchResult, TrackSummary
from insitu_ros.tracking.temporal_filter import TemporalFilter

MAX_LATENCY_SECONDS = 10.0  # an older stamp comes from another clock, such as a bag's or the camera's own
LATENCY_WINDOW_FRAMES = 30
DETECTION_QUEUE_DEPTH = 10
DEBUG_IMAGE_QUEUE_CAPACITY = 2  # a viewer needs the newest frame, not every frame


class FilterNode(StageNode[TemporalFilter]):
    def __init__(self, settings: dict[str, Any], links: Links, frame_provider: FrameProvider) -> None:
        super().__init__(FILTER, settings)
        self._links = links
        self._send_to_store = links.summaries.create_sender(self)
        self._detection_publisher = self.create_publisher(DetectionArray, "insitu/detections", DETECTION_QUEUE_DEPTH)
        self._tf_publisher = TfPublisher(self)
        self._vision_msgs_publisher = VisionMsgsPublisher(self)
        self._marker_publisher = MarkerPublisher(self)
        self._debug_image_publisher = DebugImagePublisher(self, frame_provider)
        self._locate_server = LocateServer(self)
        self._rate_monitor = RateMonitor()
        self._latencies: deque[float | None] = deque(maxlen=LATENCY_WINDOW_FRAMES)

    def create_stage(self, exit_stack: ExitStack) -> TemporalFilter:
        return TemporalFilter(self.config)

    def start_processing(self, exit_stack: ExitStack) -> None:
        exit_stack.callback(self._locate_server.clear_history)
        self._debug_image_queue = self.start_worker(
            "debug_images", self._debug_image_publisher.publish_images, DEBUG_IMAGE_QUEUE_CAPACITY, exit_stack
        )
        self._matches = self.start_receiver("matches", self._links.matches, self._on_matches, exit_stack)

    def create_services(self) -> None:
        self._locate_server.add_services()

    def collect_diagnostics(self) -> dict[str, Any]:
        latencies = [latency for latency in self._latencies.copy() if latency is not None]
        packages = {
            "tf2_msgs": self._tf_publisher.is_available,
            "vision_msgs": self._vision_msgs_publisher.is_available,
        }
        missing_packages = [name for name, is_installed in packages.items() if not is_installed]
        return {
            "rate (Hz)": self._rate_monitor.measure_rate(),
            "latency (ms)": round(1000 * statistics.median(latencies)) if latencies else "unknown",
            "dropped": self._matches.dropped_count,
            "not installed": ", ".join(missing_packages) or "nothing",
        }

    def _on_matches(self, record: FrameUpdate[MatchResult] | MatchResult) -> None:
        if isinstance(record, MatchResult):
            summaries = self.stage.add_delayed_result(record)
            capture_time = _estimate_capture_time(self._measure_latency(record.frame_info))
            self._locate_server.on_inference_result(record, capture_time)
            self._send_summaries(summaries)
        else:
            detections, summaries = self.stage.update(record)
            self._send_summaries(summaries)  # first, so that the store knows a track before a client can name it
            self._publish_detections(record, detections)

    def _send_summaries(self, summaries: list[TrackSummary]) -> None:
        if summaries:
            self._send_to_store(FilterFeedback(summaries, self.config.min_score), self.activation)

    def _publish_detections(self, update: FrameUpdate[MatchResult], detections: list[Detection]) -> None:
        frame_info = update.frame_info
        source = get_frame_source(frame_info)
        latency = self._measure_latency(frame_info)
        capture_time = _estimate_capture_time(latency)
        tf_frames = self._tf_publisher.assign_frames(detections, source.camera_index)
        message = build_detection_array(frame_info, detections, tf_frames)

        self._detection_publisher.publish(message)
        self._latencies.append(latency)
        self._rate_monitor.record_event()
        self._locate_server.on_detections(message, update, capture_time)
        self._tf_publisher.publish_transforms(message)
        self._vision_msgs_publisher.publish_detections(message)
        self._marker_publisher.publish_markers(message, source)
        if self._debug_image_publisher.is_image_due(source.camera_index):
            self._debug_image_queue.put_drop_oldest(DebugImageJob(frame_info, detections, message))

    def _measure_latency(self, frame_info: FrameInfo) -> float | None:
        """Return the age of the frame in seconds, or None if its stamp is not from the node's clock."""
        latency = self.get_clock().now().nanoseconds * 1e-9 - frame_info.stamp
        return latency if 0 < latency < MAX_LATENCY_SECONDS else None


def _estimate_capture_time(latency: float | None) -> float:
    """Return the capture time by `time.monotonic`. A frame of unknown latency counts as captured now."""
    return time.monotonic() - (latency or 0.0)
