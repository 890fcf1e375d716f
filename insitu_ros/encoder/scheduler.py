"""Decides which of a camera's frames go through the network, and how long a frame waits for the result."""

import threading
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import NamedTuple

import numpy as np

from insitu_ros.encoder.optical_flow import count_changed_pixels
from insitu_ros.stage_records import EncodedFrame

STATIC_INTERVAL_SECONDS = 3.0  # between inferences on a static scene
THROTTLED_INTERVAL_SECONDS = 1.5  # between inferences while frames are queued or a CPU is busy with learning
STAMP_JITTER_SECONDS = 0.005  # a frame this early still counts as due
SETTLING_INFERENCE_COUNT = 3  # run at the full rate after a change, so that tracks can start and end
SCENE_CHANGE_THRESHOLD_LEVELS = 12  # color difference from the last encoded frame that ends a static scene

# A spike in the flow residual means that something appeared or disappeared.
RESIDUAL_DECAY_PER_SECOND = 0.1  # of the recent peak
RESIDUAL_SPIKE_RATIO = 3  # a spike exceeds the recent peak by this factor,
RESIDUAL_SPIKE_MARGIN_PIXELS = 40  # plus this many pixels
RESIDUAL_SPIKE_SPEEDUP = 3  # divides the interval after a spike


class Workload(NamedTuple):
    """The conditions under which a frame is scheduled."""

    interval_seconds: float  # the `look_interval` setting
    is_learning: bool = False  # whether the store is waiting for the network too
    is_gpu: bool = False  # a GPU encodes every frame, and has the capacity to learn meanwhile


class InferenceScheduler:
    """The scheduling policy for one camera. It reads no clock, so a replay is scheduled identically.

    `request_inference` may be called from any thread, and the other methods from the camera's thread only.
    """

    def __init__(self) -> None:
        self.has_scene_changed = True  # since the last inference
        self._time = 0.0
        self._image: np.ndarray | None = None
        self._is_continuous = False
        self._last_inference: Future[EncodedFrame] | None = None
        self._last_inference_time = 0.0
        self._last_inference_image: np.ndarray | None = None
        self._static_inference_count = 0
        self._residual_peak = 0.0
        self._has_residual_spike = False
        self._is_inference_requested = threading.Event()

    def add_frame(self, downsampled_image: np.ndarray, elapsed_seconds: float, is_continuous: bool) -> None:
        """`is_continuous` is False for the first frame, and after a change of size or a jump back in time."""
        self._time += elapsed_seconds
        self._image = downsampled_image
        self._is_continuous = is_continuous
        self._residual_peak *= RESIDUAL_DECAY_PER_SECOND**elapsed_seconds
        if self._is_inference_requested.is_set():
            self._is_inference_requested.clear()
            self._static_inference_count = 0
        if not is_continuous:
            self._last_inference_image = None
        elif self._last_inference_image is None or count_changed_pixels(
            downsampled_image, self._last_inference_image, SCENE_CHANGE_THRESHOLD_LEVELS
        ):
            self._static_inference_count = 0
            self.has_scene_changed = True

    def add_flow_residual(self, pixel_count: int) -> None:
        if pixel_count > RESIDUAL_SPIKE_RATIO * self._residual_peak + RESIDUAL_SPIKE_MARGIN_PIXELS:
            self._has_residual_spike = True
        self._residual_peak = max(self._residual_peak, pixel_count)

    def request_inference(self) -> None:
        """Return to the full rate for `SETTLING_INFERENCE_COUNT` inferences, even if the scene is static."""
        self._is_inference_requested.set()

    def schedule_inference(
        self, submit: Callable[[], Future[EncodedFrame]], workload: Workload, next_frame: Future[None] | None = None
    ) -> Future[EncodedFrame] | None:
        """Call `submit` if the newest frame is due, and wait for its result.

        `next_frame` completes when a newer frame is queued, which ends any wait: the returned future may then be
        unfinished. A camera has at most one inference in flight. Returns None if the frame is skipped.
        """
        has_backlog = next_frame is not None and next_frame.done()
        if not self._is_inference_due(workload, has_backlog) or not self._wait_for_inference(next_frame):
            return None
        if not self.has_scene_changed:
            self._static_inference_count += 1
        self.has_scene_changed = False
        self._has_residual_spike = False
        self._last_inference_image = self._image
        self._last_inference_time = self._time
        self._last_inference = submit()
        self._wait_for_inference(next_frame)
        return self._last_inference

    def _is_inference_due(self, workload: Workload, has_backlog: bool) -> bool:
        if self._last_inference_image is None:
            return True
        interval = 0.0 if workload.is_gpu else workload.interval_seconds
        if interval > 0 and self._static_inference_count >= SETTLING_INFERENCE_COUNT:
            interval = max(interval, STATIC_INTERVAL_SECONDS)
        elif self._has_residual_spike:
            interval /= RESIDUAL_SPIKE_SPEEDUP
        if has_backlog or (workload.is_learning and not workload.is_gpu):
            interval = max(interval, THROTTLED_INTERVAL_SECONDS)
        return self._time - self._last_inference_time + STAMP_JITTER_SECONDS >= interval

    def _wait_for_inference(self, next_frame: Future[None] | None) -> bool:
        """Return whether the last inference has finished."""
        if self._last_inference is None:
            return True
        events: list[Future] = [self._last_inference]
        # Without optical flow there are no tracks to propagate, so the frame needs the network's result.
        if next_frame is not None and self._is_continuous:
            events.append(next_frame)
        wait(events, return_when=FIRST_COMPLETED)
        return self._last_inference.done()
