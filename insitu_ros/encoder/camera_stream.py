"""The encoder's state for one camera."""

import numpy as np

from insitu_ros.encoder.frame_buffer import MAX_BUFFERED_IMAGE_SIZE, FrameBuffer
from insitu_ros.encoder.optical_flow import (
    DownsampledFrame,
    FlowEstimator,
    count_changed_pixels,
    create_zero_flow,
    downsample_frame,
)
from insitu_ros.encoder.scheduler import InferenceScheduler
from insitu_ros.imaging.images import get_image_size, limit_image_size
from insitu_ros.stage_records import BufferedFrame, Depth, FrameInfo, FrameSource, compute_frame_interval

NOISE_THRESHOLD_LEVELS = 4  # consecutive frames that differ by no more than this have zero flow


class CameraStream:
    """Only one thread at a time may call `ingest_frame`."""

    def __init__(self, camera: str, first_sequence: int = 0) -> None:
        self.buffer = FrameBuffer()
        self.scheduler = InferenceScheduler()
        self.next_sequence = first_sequence
        self._camera = camera
        self._flow_estimator = FlowEstimator()
        self._time = 0.0  # advances even if the stamps do not
        self._previous: tuple[BufferedFrame, DownsampledFrame] | None = None

    def ingest_frame(
        self, image: np.ndarray, stamp: float, depth: Depth | None = None, source: FrameSource | None = None
    ) -> FrameInfo:
        """Do the work that every frame gets: buffering, optical flow and change detection."""
        size = get_image_size(image)
        small_image = limit_image_size(image, MAX_BUFFERED_IMAGE_SIZE)
        frame = BufferedFrame(self.next_sequence, stamp, size, small_image, depth.meters if depth else None)
        downsampled = downsample_frame(small_image)

        elapsed_seconds = 0.0
        reference = None
        if self._previous is not None:
            previous_frame, previous_downsampled = self._previous
            elapsed_seconds = compute_frame_interval(previous_frame.stamp, stamp)
            if stamp >= previous_frame.stamp and size == previous_frame.size:
                reference = previous_downsampled
        self._previous = frame, downsampled
        self._time += elapsed_seconds
        self.next_sequence += 1

        self.buffer.add_frame(frame, self._time)
        self.scheduler.add_frame(downsampled.color, elapsed_seconds, is_continuous=reference is not None)
        flow = None if reference is None else self._compute_flow(reference, downsampled)
        return FrameInfo(self._camera, stamp, size, frame.sequence, flow, depth, source, downsampled.color)

    def _compute_flow(self, previous: DownsampledFrame, current: DownsampledFrame) -> np.ndarray:
        if not self.scheduler.has_scene_changed:
            return create_zero_flow()
        if not count_changed_pixels(current.color, previous.color, NOISE_THRESHOLD_LEVELS):
            return create_zero_flow()
        flow = self._flow_estimator.compute_flow(previous, current)
        self.scheduler.add_flow_residual(flow.residual_pixel_count)
        return flow.field
