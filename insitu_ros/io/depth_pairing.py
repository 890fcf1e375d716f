"""Pairing of color frames with depth messages by time stamp, for live cameras and for bags."""

from collections import deque
from typing import Any

from insitu_ros.imaging.depth import build_depth
from insitu_ros.io.camera_model import MAX_STAMP_DIFFERENCE_SECONDS, CameraModel, check_registered
from insitu_ros.io.image_messages import decode_depth
from insitu_ros.stage_records import Depth

MAX_BUFFERED_MESSAGES = 25  # 0.8 s at 30 Hz, for color frames that wait in a queue while their depth arrives


class DepthBuffer:
    """The most recent depth messages, undecoded, since only the one that a frame selects is needed. Not thread-safe."""

    def __init__(self) -> None:
        # Newest first, so that the newest message wins a tie, as when a driver leaves every stamp at zero.
        self._entries: deque[tuple[float, Any]] = deque(maxlen=MAX_BUFFERED_MESSAGES)

    @property
    def newest_stamp(self) -> float | None:
        """The stamp of the message that was added last, in seconds."""
        return self._entries[0][0] if self._entries else None

    def add_message(self, message: Any, stamp: float) -> None:
        self._entries.appendleft((stamp, message))

    def find_nearest(self, stamp: float) -> Any | None:
        """Return the message nearest to `stamp` (seconds), or None if none is within the maximum stamp difference."""
        if not self._entries:
            return None
        nearest_stamp, message = min(self._entries, key=lambda entry: abs(entry[0] - stamp))
        if abs(nearest_stamp - stamp) > MAX_STAMP_DIFFERENCE_SECONDS:
            return None
        return message


def decode_registered_depth(message: Any, color_header: Any, size: tuple[int, int], camera_model: CameraModel) -> Depth:
    """Decode the depth of a color frame of `size` (width, height). Raise `BadInput` if it does not fit that frame."""
    check_registered(color_header, message.header)
    depth = decode_depth(message)
    return build_depth(depth, size, camera_model.intrinsics, camera_model.distortion, camera_model.fisheye)
