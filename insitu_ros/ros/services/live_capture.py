"""Captures the keyframes of a live demonstration from the encoder's frame buffer."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator

import numpy as np

from insitu_ros.errors import Cancelled
from insitu_ros.ros.conversions import get_frame_source
from insitu_ros.ros.errors import NoCamera
from insitu_ros.ros.results import Progress
from insitu_ros.ros.startup.node_config import is_same_topic
from insitu_ros.ros.transport.cancellation import CancellationToken
from insitu_ros.stage_records import BufferedFrame, FrameInfo, FrameProvider
from insitu_ros.store.learning.keyframe_selection import MAX_CLIP_KEYFRAMES, count_distinct_views

CAMERA_TIMEOUT_SECONDS = 5.0  # for the frame at which a demonstration starts
FIRST_FRAME_GRACE_SECONDS = 3.0  # past the end of a short demonstration, since an inference may delay its first frame
PROGRESS_INTERVAL_SECONDS = 0.25
START_FRAME_COUNT = 2  # the first frame to arrive after a request may have been in transit before it

ProgressCallback = Callable[[Progress], None]


class LiveCapture:
    def __init__(self, frame_provider: FrameProvider) -> None:
        self._frame_provider = frame_provider
        self._condition = threading.Condition()
        self._latest_frames: dict[str, FrameInfo] = {}  # by camera
        self._timely_frame_counts = Counter[str]()  # by camera: frames that the encoder read without a backlog

    def on_frame(self, frame_info: FrameInfo) -> None:
        with self._condition:
            self._latest_frames[frame_info.camera] = frame_info
            if not get_frame_source(frame_info).has_backlog:
                self._timely_frame_counts[frame_info.camera] += 1
            self._condition.notify_all()

    def wait_for_start_frame(self, camera: str, cancellation: CancellationToken) -> FrameInfo:
        """Return a frame captured after this call. An empty `camera` selects the first camera."""
        with self._condition:
            previous_frames = dict(self._latest_frames)
            previous_counts = self._timely_frame_counts.copy()

            def find_new_frame() -> FrameInfo | None:
                for frame_info in self._latest_frames.values():
                    if _is_from_camera(frame_info, camera) and frame_info is not previous_frames.get(frame_info.camera):
                        return frame_info
                return None

            def has_drained_backlog() -> bool:
                frame_info = find_new_frame()
                if frame_info is None:
                    return False
                new_count = self._timely_frame_counts[frame_info.camera] - previous_counts[frame_info.camera]
                return new_count >= START_FRAME_COUNT

            cancellation.wait_for_condition(self._condition, has_drained_backlog, CAMERA_TIMEOUT_SECONDS)
            start_frame = find_new_frame()  # after a timeout, accept any new frame
        _raise_if_cancelled(cancellation)
        if start_frame is None:
            hint = f"Frames have come from {', '.join(previous_frames)}" if previous_frames else "See /diagnostics"
            raise NoCamera(f"No frames are coming from {camera or 'the camera'}. {hint}.")
        return start_frame

    def capture_keyframes(
        self,
        start_frame: FrameInfo,
        duration: float,
        cancellation: CancellationToken,
        on_progress: ProgressCallback | None,
    ) -> Iterator[BufferedFrame]:
        """Yield the frame after `start_frame`, then keyframes at even intervals, each as soon as it is captured.

        `duration` is in seconds of wall time, so the capture ends regardless of the stamps and of simulated time.
        """
        camera = start_frame.camera
        end_time = time.monotonic() + duration
        keyframe_times = np.linspace(end_time - duration, end_time, MAX_CLIP_KEYFRAMES)[1:].tolist()
        next_sequence = start_frame.sequence + 1
        has_frames = False
        distinct_views: list[np.ndarray] = []
        while True:
            self._wait_for_keyframe(camera, min(keyframe_times, default=end_time), cancellation)
            _raise_if_cancelled(cancellation)
            now = time.monotonic()
            frames = self._frame_provider.get_recent_frames(camera, next_sequence)
            if frames:
                newest = frames[-1]
                next_sequence = newest.sequence + 1
                if not has_frames:
                    has_frames = True
                    yield frames[0]  # the frame that a `roi` refers to
                    frames = frames[1:]
                if frames and keyframe_times and keyframe_times[0] <= now:
                    keyframe_times = [keyframe_time for keyframe_time in keyframe_times if keyframe_time > now]
                    yield newest
                if on_progress and count_distinct_views([*distinct_views, newest.image]) > len(distinct_views):
                    distinct_views.append(newest.image)
            if on_progress:
                on_progress(Progress(max(end_time - now, 0.0), len(distinct_views)))
            if has_frames and now >= end_time:
                return
            if now >= end_time + FIRST_FRAME_GRACE_SECONDS:
                raise NoCamera(f"No frames came from {camera} during the demonstration")

    def _wait_for_keyframe(self, camera: str, keyframe_time: float, cancellation: CancellationToken) -> None:
        """Wait until `keyframe_time`, or for a new frame if that has passed, but at most one progress interval."""
        delay = keyframe_time - time.monotonic()
        if delay > 0:
            cancellation.wait(min(delay, PROGRESS_INTERVAL_SECONDS))
            return
        with self._condition:
            previous_frame = self._latest_frames[camera]
            cancellation.wait_for_condition(
                self._condition, lambda: self._latest_frames[camera] is not previous_frame, PROGRESS_INTERVAL_SECONDS
            )


def _is_from_camera(frame_info: FrameInfo, camera: str) -> bool:
    if camera:
        return is_same_topic(frame_info.camera, camera)
    return get_frame_source(frame_info).camera_index == 0


def _raise_if_cancelled(cancellation: CancellationToken) -> None:
    if cancellation.is_cancelled:
        raise Cancelled("The demonstration was cancelled, and nothing was learned")
