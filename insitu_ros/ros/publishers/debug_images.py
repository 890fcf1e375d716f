"""Publishes the annotated image and the console's preview, from the encoder's buffered frames and only on demand."""

import math
import time
from dataclasses import replace
from typing import Any, NamedTuple

from rclpy.node import Node
from sensor_msgs.msg import CompressedImage, Image

from insitu_ros.imaging.drawing import draw_detections
from insitu_ros.imaging.images import encode_jpeg, get_image_size, resize_mask
from insitu_ros.msg import DetectionArray, Preview
from insitu_ros.records import Detection
from insitu_ros.ros.conversions import (
    build_compressed_image_message,
    build_image_message,
    get_frame_source,
    scale_box_to_buffered_frame,
)
from insitu_ros.ros.startup.node_config import add_camera_suffix
from insitu_ros.stage_records import BufferedFrame, FrameInfo, FrameProvider

MIN_PREVIEW_INTERVAL_SECONDS = 0.06  # every second frame at 30 Hz
QUEUE_DEPTH = 1  # a viewer needs only the newest image


class DebugImageJob(NamedTuple):
    frame_info: FrameInfo
    detections: list[Detection]
    message: DetectionArray


class ImagePublishers(NamedTuple):
    """The publishers of one camera's annotated image."""

    raw: Any
    compressed: Any

    @property
    def has_subscribers(self) -> bool:
        return bool(self.raw.get_subscription_count() or self.compressed.get_subscription_count())


class DebugImagePublisher:
    def __init__(self, node: Node, frame_provider: FrameProvider) -> None:
        self._node = node
        self._frame_provider = frame_provider
        self._preview_publisher = node.create_publisher(Preview, "insitu/preview", QUEUE_DEPTH)
        self._preview_times: dict[int, float] = {}  # by camera index
        # The number of cameras is a setting of the encoder, so the others' topics appear with their first frames.
        self._image_publishers = {0: self._create_image_publishers(0)}

    def is_image_due(self, camera_index: int) -> bool:
        if camera_index not in self._image_publishers:
            self._image_publishers[camera_index] = self._create_image_publishers(camera_index)
        return self._image_publishers[camera_index].has_subscribers or self._is_preview_due(camera_index)

    def publish_images(self, job: DebugImageJob) -> None:
        """Call only after `is_image_due`."""
        frame_info = job.frame_info
        frames = self._frame_provider.get_recent_frames(frame_info.camera, frame_info.sequence, frame_info.sequence)
        if not frames:  # already evicted from the buffer
            return
        camera_index = get_frame_source(frame_info).camera_index
        if self._is_preview_due(camera_index):
            self._preview_times[camera_index] = time.monotonic()
            image = build_compressed_image_message(encode_jpeg(frames[0].image), job.message.header)
            self._preview_publisher.publish(Preview(image=image, result=job.message))
        publishers = self._image_publishers[camera_index]
        if publishers.has_subscribers:
            _publish_annotated_image(publishers, frames[0], job)

    def _is_preview_due(self, camera_index: int) -> bool:
        elapsed = time.monotonic() - self._preview_times.get(camera_index, -math.inf)
        return elapsed >= MIN_PREVIEW_INTERVAL_SECONDS and self._preview_publisher.get_subscription_count() > 0

    def _create_image_publishers(self, camera_index: int) -> ImagePublishers:
        topic = add_camera_suffix("insitu/detections/image", camera_index)
        return ImagePublishers(
            raw=self._node.create_publisher(Image, topic, QUEUE_DEPTH),
            compressed=self._node.create_publisher(CompressedImage, f"{topic}/compressed", QUEUE_DEPTH),
        )


def _publish_annotated_image(publishers: ImagePublishers, frame: BufferedFrame, job: DebugImageJob) -> None:
    image = draw_detections(frame.image, [_scale_detection(detection, frame) for detection in job.detections])
    if publishers.raw.get_subscription_count():
        publishers.raw.publish(build_image_message(image, job.message.header))
    if publishers.compressed.get_subscription_count():
        publishers.compressed.publish(build_compressed_image_message(encode_jpeg(image), job.message.header))


def _scale_detection(detection: Detection, frame: BufferedFrame) -> Detection:
    if get_image_size(frame.image) == frame.size:
        return detection
    box = scale_box_to_buffered_frame(detection.box, frame)
    return replace(detection, box=box, mask=resize_mask(detection.mask, box[2:]))
