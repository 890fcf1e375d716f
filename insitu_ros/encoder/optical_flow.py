"""Dense optical flow and frame differencing, on downsampled frames."""

from typing import NamedTuple

import cv2
import numpy as np

from insitu_ros.imaging.images import resize_image

DOWNSAMPLED_SIZE = (160, 120)  # (width, height) at which flow is computed
FLOW_SIZE = (80, 60)  # (width, height) of the flow field that the filter gets
RESIDUAL_THRESHOLD_LEVELS = 25  # a color difference after warping that flow errors alone do not reach

_PIXEL_COORDINATES = np.indices(DOWNSAMPLED_SIZE, np.float32).T.copy()


class DownsampledFrame(NamedTuple):
    color: np.ndarray  # BGR, blurred to suppress sensor noise
    gray: np.ndarray


class Flow(NamedTuple):
    field: np.ndarray  # see `FrameInfo.optical_flow`
    residual_pixel_count: int  # pixels whose change the flow does not explain: something appeared or disappeared


def downsample_frame(image: np.ndarray) -> DownsampledFrame:
    small = resize_image(image, DOWNSAMPLED_SIZE)
    return DownsampledFrame(cv2.GaussianBlur(small, (3, 3), 0), cv2.cvtColor(small, cv2.COLOR_BGR2GRAY))


def count_changed_pixels(image: np.ndarray, reference: np.ndarray, threshold_levels: int) -> int:
    """Count the pixels that differ by more than `threshold_levels` in any channel, averaged over 3×3."""
    difference = cv2.blur(cv2.absdiff(image, reference), (3, 3))
    unchanged = cv2.inRange(difference, np.zeros(3), np.full(3, float(threshold_levels)))
    return unchanged.size - cv2.countNonZero(unchanged)


def create_zero_flow() -> np.ndarray:
    return np.zeros((*FLOW_SIZE[::-1], 2), np.float16)


class FlowEstimator:
    """Dense Inverse Search (Kroeger et al. 2016). Not thread-safe."""

    def __init__(self) -> None:
        self._dis = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
        self._dis.setFinestScale(1)  # finer than the preset, since the frames are small already
        self._dis.setPatchStride(3)

    def compute_flow(self, previous: DownsampledFrame, current: DownsampledFrame) -> Flow:
        flow = self._dis.calc(previous.gray, current.gray, None)  # type: ignore[call-overload]
        # Pixels that left the frame keep their previous color, so they do not count as residual.
        warped = cv2.remap(  # type: ignore[call-overload]
            current.color,
            _PIXEL_COORDINATES + flow,
            None,
            cv2.INTER_LINEAR,
            previous.color.copy(),
            cv2.BORDER_TRANSPARENT,
        )
        normalized = cv2.transform(cv2.resize(flow, FLOW_SIZE), np.diag(1 / np.array(DOWNSAMPLED_SIZE)))
        residual_pixel_count = count_changed_pixels(warped, previous.color, RESIDUAL_THRESHOLD_LEVELS)
        return Flow(normalized.astype(np.float16), residual_pixel_count)
