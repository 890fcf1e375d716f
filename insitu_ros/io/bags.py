"""Reading of ROS 1 bags, and of ROS 2 bags in MCAP or SQLite storage."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from rosbags.highlevel import AnyReader
from rosbags.typesys import Stores, get_typestore

from insitu_ros.errors import BadInput, InsituError
from insitu_ros.imaging.images import get_image_size
from insitu_ros.io.camera_model import MAX_STAMP_DIFFERENCE_SECONDS, build_camera_model, is_rectified
from insitu_ros.io.depth_pairing import DepthBuffer, decode_registered_depth
from insitu_ros.io.image_messages import decode_image, is_depth
from insitu_ros.io.source import DEFAULT_FPS, Frame, Source

IMAGE_TYPES = {"sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage"}
CAMERA_INFO_TYPE = "sensor_msgs/msg/CameraInfo"
NANOSECONDS_PER_SECOND = 1e9
MIN_DURATION_SECONDS = 0.01  # a shorter bag gives no meaningful frame rate

log = logging.getLogger(__name__)


class _BagMessage(NamedTuple):
    topic: str
    message: Any
    stamp: float  # seconds


def open_bag(path: Path, topic: str | None = None, depth: str | None = None, camera_info: str | None = None) -> Source:
    """Open the color frames on `topic`, which is optional if the bag has one color topic.

    `depth` and `camera_info` name the topics from which each frame gets its depth and intrinsics.
    """
    if (depth is None) != (camera_info is None):
        raise BadInput("Positions need both a depth topic and a camera info topic.")
    with _open_reader(path) as reader:
        topics = reader.topics
        image_topics = [name for name, info in topics.items() if info.msgtype in IMAGE_TYPES and info.msgcount]
        depth_topics = [name for name in image_topics if is_depth(next(_read_messages(reader, [name])).message)]
        color_topics = [name for name in image_topics if name not in depth_topics]
        topic = _select_topic(path, "color image", "--topic", topic, color_topics)
        if depth and camera_info:
            info_topics = [name for name, info in topics.items() if info.msgtype == CAMERA_INFO_TYPE]
            depth = _select_topic(path, "depth", "--depth", depth, depth_topics)
            camera_info = _select_topic(path, "camera info", "--camera-info", camera_info, info_topics)
        frame_count = topics[topic].msgcount
        duration_seconds = reader.duration / NANOSECONDS_PER_SECOND

    fps = DEFAULT_FPS
    if frame_count > 1 and duration_seconds > MIN_DURATION_SECONDS:
        fps = (frame_count - 1) / duration_seconds
    return Source(_read_frames(path, topic, depth, camera_info), frame_count, fps)


def _select_topic(path: Path, kind: str, option: str, requested: str | None, available: list[str]) -> str:
    """Return the one topic that matches `requested`. `kind` and `option` are for the error message."""
    if not available:
        raise BadInput(f"{path} has no {kind} topic.")
    matches = [name for name in available if requested is None or name.strip("/") == requested.strip("/")]
    if len(matches) == 1:
        return matches[0]
    problem = f"no {kind} topic {requested}" if requested else f"several {kind} topics"
    raise BadInput(f"{path} has {problem}. Choose one with {option}: {', '.join(available)}")


def _read_frames(path: Path, color_topic: str, depth_topic: str | None, info_topic: str | None) -> Iterator[Frame]:
    """Yield each frame only when the next one is read, since its depth may have been recorded just after it."""
    depth_buffer = DepthBuffer()
    camera_info = None
    pending: tuple[Frame, Any] | None = None  # a frame and its header
    decode_errors: Counter[str] = Counter()
    depth_errors: Counter[str] = Counter()

    def complete_frame(frame: Frame, header: Any) -> Frame:
        if not depth_topic:
            return frame
        try:
            return _attach_depth(frame, header, depth_buffer, camera_info, is_rectified(color_topic))
        except BadInput as error:
            depth_errors[str(error)] += 1
            return frame

    with _open_reader(path) as reader:
        for topic, message, stamp in _read_messages(reader, [color_topic, depth_topic, info_topic]):
            if topic == depth_topic:
                depth_buffer.add_message(message, stamp)
            elif topic == info_topic:
                camera_info = message
            else:
                try:
                    frame = Frame(decode_image(message), stamp)
                except BadInput as error:
                    decode_errors[str(error)] += 1
                    continue
                if pending is not None:
                    yield complete_frame(*pending)
                pending = (frame, message.header)

    if pending is None:
        first_error = next(iter(decode_errors), "")
        raise BadInput(f"No image on {color_topic} in {path} could be decoded. {first_error}")
    yield complete_frame(*pending)
    _log_error_summary("Skipped %d broken frame(s): %s", decode_errors)
    _log_error_summary("No depth for %d frame(s): %s", depth_errors)


def _attach_depth(frame: Frame, header: Any, depth_buffer: DepthBuffer, camera_info: Any, rectified: bool) -> Frame:
    """Return `frame` with depth and intrinsics, or raise `BadInput` with the reason why it has none."""
    depth_message = depth_buffer.find_nearest(frame.stamp)
    if depth_message is None:
        raise BadInput(f"no depth message has a stamp within {MAX_STAMP_DIFFERENCE_SECONDS} s of the frame's")
    if camera_info is None:
        raise BadInput("no CameraInfo message precedes the frame")
    size = get_image_size(frame.image)
    camera_model = build_camera_model(camera_info, size, rectified)
    if camera_model.fisheye:
        raise BadInput("a fisheye camera model needs a rectified image topic, or the ROS nodes")
    depth = decode_registered_depth(depth_message, header, size, camera_model)
    return replace(frame, depth=depth.meters, intrinsics=camera_model.intrinsics, distortion=camera_model.distortion)


def _log_error_summary(template: str, error_counts: Counter[str]) -> None:
    """Log the total count with the most frequent error message."""
    if error_counts:
        message, _ = error_counts.most_common(1)[0]
        log.warning(template, error_counts.total(), message)


@contextmanager
def _open_reader(path: Path) -> Iterator[AnyReader]:
    try:
        # Bags from before ROS 2 Iron contain no message definitions.
        with AnyReader([path], default_typestore=get_typestore(Stores.ROS2_HUMBLE)) as reader:
            yield reader
    except InsituError:
        raise
    except Exception as error:  # a corrupt bag fails in rosbags' parsers, in SQLite or in a decompressor
        raise BadInput(f"{path} cannot be read as a bag: {error}") from error


def _read_messages(reader: AnyReader, topics: list[str | None]) -> Iterator[_BagMessage]:
    """Yield messages in recording order. A header stamp of zero is replaced by the recording time."""
    connections = [connection for connection in reader.connections if connection.topic in topics]
    for connection, recorded_nanoseconds, data in reader.messages(connections):
        message: Any = reader.deserialize(data, connection.msgtype)
        stamp = message.header.stamp.sec + message.header.stamp.nanosec / NANOSECONDS_PER_SECOND
        if stamp == 0:
            stamp = recorded_nanoseconds / NANOSECONDS_PER_SECOND
        yield _BagMessage(connection.topic, message, stamp)
