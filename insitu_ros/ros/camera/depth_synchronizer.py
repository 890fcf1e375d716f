"""Pairs a live color frame with its depth, which may arrive slightly later on another thread."""

import threading
from typing import Any

from insitu_ros.io.camera_model import CameraModel
from insitu_ros.io.depth_pairing import DepthBuffer, decode_registered_depth
from insitu_ros.ros.conversions import stamp_to_seconds
from insitu_ros.stage_records import Depth

SAME_EXPOSURE_SECONDS = 0.017  # half a period at 30 Hz: no later message can be a closer match
MAX_DEPTH_LAG_SECONDS = 0.25  # a stream that lags further has stopped, so frames do not wait for it
DEPTH_TIMEOUT_SECONDS = 0.03  # about one period at 30 Hz


class DepthSynchronizer:
    def __init__(self) -> None:
        self._buffer = DepthBuffer()
        self._condition = threading.Condition()

    def add_message(self, message: Any) -> None:
        with self._condition:
            self._buffer.add_message(message, stamp_to_seconds(message.header.stamp))
            self._condition.notify()

    def find_depth(self, color_header: Any, size: tuple[int, int], camera_model: CameraModel) -> Depth | None:
        """Return the depth of a frame of `size` (width, height), or None. Raises BadInput for unusable depth."""
        stamp = stamp_to_seconds(color_header.stamp)
        with self._condition:
            self._condition.wait_for(lambda: not self._is_depth_expected(stamp), DEPTH_TIMEOUT_SECONDS)
            message = self._buffer.find_nearest(stamp)
        if message is None:
            return None
        return decode_registered_depth(message, color_header, size, camera_model)

    def _is_depth_expected(self, stamp: float) -> bool:
        newest_stamp = self._buffer.newest_stamp
        return newest_stamp is not None and SAME_EXPOSURE_SECONDS < stamp - newest_stamp < MAX_DEPTH_LAG_SECONDS
