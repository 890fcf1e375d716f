"""Conversions between the core's records and ROS messages."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from builtin_interfaces.msg import Time
from geometry_msgs.msg import Point, Pose, Quaternion, Vector3
from sensor_msgs.msg import CompressedImage, Image, RegionOfInterest
from std_msgs.msg import Header

from insitu_ros import msg
from insitu_ros.imaging.boxes import xywh_to_xyxy, xyxy_to_clipped_xywh
from insitu_ros.imaging.images import get_image_size
from insitu_ros.records import Box, Detection, Entry, Lesson, Vector
from insitu_ros.ros.results import Sighting
from insitu_ros.stage_records import BufferedFrame, FrameInfo, FrameSource

MAX_NANOSECONDS = 999_999_999
MISSING_VECTOR = (math.nan, math.nan, math.nan)  # not zeros, which a consumer could take for a position
IDENTITY_QUATERNION = (0, 0, 0, 1)
# By (dtype, number of dimensions).
IMAGE_ENCODINGS = {("uint8", 3): "bgr8", ("uint8", 2): "mono8", ("uint16", 2): "16UC1", ("float32", 2): "32FC1"}


def stamp_to_seconds(stamp: Time) -> float:
    return stamp.sec + stamp.nanosec * 1e-9


def seconds_to_stamp(seconds: float) -> Time:
    return Time(sec=int(seconds), nanosec=min(round(seconds % 1 * 1e9), MAX_NANOSECONDS))


def get_frame_source(frame_info: FrameInfo) -> FrameSource:
    """Return `frame_info.source`, which the encoder node sets on every frame."""
    assert frame_info.source is not None
    return frame_info.source


def build_header(source: FrameSource) -> Header:
    """Rebuild the image's header, exact to the nanosecond."""
    return Header(stamp=Time(sec=source.stamp_sec, nanosec=source.stamp_nanosec), frame_id=source.frame_id)


def build_geometry_message(message_type: Any, components: Iterable[Any]) -> Any:
    """Build a Point, Vector3 or Quaternion. The generated classes reject NumPy scalars."""
    return message_type(**dict(zip("xyzw", map(float, components))))


def build_pose(detection: msg.Detection) -> Pose:
    return Pose(position=detection.position, orientation=detection.orientation)


def build_image_message(pixels: np.ndarray, header: Header) -> Image:
    """`pixels` is (height, width, 3) BGR uint8, or (height, width) as a uint8 mask, uint16 depth or float32 depth."""
    pixels = np.ascontiguousarray(pixels)
    height, width = pixels.shape[:2]
    encoding = IMAGE_ENCODINGS[pixels.dtype.name, pixels.ndim]
    message = Image(header=header, height=height, width=width, encoding=encoding, step=pixels[:1].nbytes)
    message.data.frombytes(pixels.reshape(-1).view(np.uint8))  # assignment would validate each byte
    return message


def build_compressed_image_message(data: bytes, header: Header | None = None, format: str = "jpeg") -> CompressedImage:
    message = CompressedImage(header=header or Header(), format=format)
    message.data.frombytes(data)
    return message


def box_to_roi(box: Box | None) -> RegionOfInterest:
    """None gives the all-zero region, which requests use for "no box"."""
    x, y, width, height = map(int, box or (0, 0, 0, 0))
    return RegionOfInterest(x_offset=x, y_offset=y, width=width, height=height)


def roi_to_box(roi: RegionOfInterest) -> Box:
    return roi.x_offset, roi.y_offset, roi.width, roi.height


def compute_roi_center(roi: RegionOfInterest) -> tuple[float, float]:
    return roi.x_offset + roi.width / 2, roi.y_offset + roi.height / 2


def scale_box_to_buffered_frame(box: Box, frame: BufferedFrame) -> Box:
    """Convert (x, y, width, height) from the camera's pixels, which messages use, to those of `frame.image`."""
    size = get_image_size(frame.image)
    return xyxy_to_clipped_xywh(xywh_to_xyxy(box) * size[0] / frame.size[0], size)


def detection_to_message(detection: Detection, header: Header, tf_frame: str) -> msg.Detection:
    return msg.Detection(
        name=detection.name or "",
        kind=detection.kind,
        score=float(detection.score),
        track_id=int(detection.track_id or 0),
        observed=bool(detection.observed),
        runner_up=detection.runner_up or "",
        runner_up_score=float(detection.runner_up_score),
        box=box_to_roi(detection.box),
        mask=build_image_message(detection.mask * np.uint8(255), header),
        has_position=detection.position is not None,
        position=build_geometry_message(Point, detection.position or MISSING_VECTOR),
        orientation=build_geometry_message(Quaternion, detection.orientation or IDENTITY_QUATERNION),
        extent=build_geometry_message(Vector3, detection.extent or MISSING_VECTOR),
        tf_frame=tf_frame,
    )


def message_to_detection(message: msg.Detection) -> Detection:
    has_position = message.has_position
    rotation = message.orientation
    return Detection(
        name=message.name or None,
        kind=message.kind,
        score=message.score,
        box=roi_to_box(message.box),
        mask=np.reshape(message.mask.data, (message.mask.height, message.mask.width)) > 0,
        track_id=message.track_id or None,
        position=_message_to_vector(message.position) if has_position else None,
        extent=_message_to_vector(message.extent) if has_position else None,
        orientation=(rotation.x, rotation.y, rotation.z, rotation.w) if has_position else None,
        runner_up=message.runner_up or None,
        runner_up_score=message.runner_up_score,
        observed=message.observed,
    )


def build_detection_array(
    frame_info: FrameInfo, detections: Iterable[Detection], tf_frames: dict[int | None, str]
) -> msg.DetectionArray:
    """`tf_frames` maps track ids to TF frame names."""
    header = build_header(get_frame_source(frame_info))
    width, height = map(int, frame_info.size)
    messages = [
        detection_to_message(detection, header, tf_frames.get(detection.track_id, "")) for detection in detections
    ]
    return msg.DetectionArray(header=header, camera=frame_info.camera, width=width, height=height, detections=messages)


def message_to_sighting(message: msg.DetectionArray) -> Sighting:
    return Sighting(
        camera=message.camera,
        stamp=stamp_to_seconds(message.header.stamp),
        frame_id=message.header.frame_id,
        size=(message.width, message.height),
        detections=[message_to_detection(detection) for detection in message.detections],
    )


def entry_to_message(entry: Entry) -> msg.ObjectInfo:
    last_seen = math.nan if entry.last_seen is None else float(entry.last_seen)
    return msg.ObjectInfo(id=entry.id, name=entry.name, kind=entry.kind, views=entry.views, last_seen=last_seen)


def message_to_entry(message: msg.ObjectInfo) -> Entry:
    last_seen = None if math.isnan(message.last_seen) else message.last_seen
    return Entry(message.id, message.name, message.kind, message.views, last_seen)


def response_to_lesson(response: Any) -> Lesson:
    """`response` is a LearnObject response or a Teach result, which have the same fields."""
    views = tuple(bytes(view.data) for view in response.views)
    return Lesson(message_to_entry(response.object), views, response.looks_like or None, tuple(response.absorbed))


def _message_to_vector(message: Point | Vector3) -> Vector:
    return message.x, message.y, message.z
