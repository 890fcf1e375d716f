"""Validation of the frames that users pass in."""

from collections.abc import Iterable, Iterator
from typing import Any

import cv2
import numpy as np

from insitu_ros.config import LIMITS
from insitu_ros.errors import BadInput, TooLarge


def validate_image(frame: Any) -> np.ndarray:
    """Return `frame` as (height, width, 3) BGR uint8. Grayscale and BGRA are converted."""
    if not isinstance(frame, np.ndarray):
        hint = " (cv2.imread gives None for a file that it cannot read)" if frame is None else ""
        raise BadInput(f"A frame must be a NumPy array, not {type(frame).__name__}{hint}")
    if frame.dtype != np.uint8:
        raise BadInput(f"A frame must be uint8, not {frame.dtype}")
    channel_shape = frame.shape[2:]
    if frame.ndim not in (2, 3) or channel_shape not in ((), (1,), (3,), (4,)) or not frame.size:
        raise BadInput(f"A frame must have the shape (height, width, 3), not {frame.shape}")
    validate_image_size(frame.shape[1], frame.shape[0])
    frame = np.asarray(frame)  # drop a subclass such as a masked array, whose arithmetic differs
    if channel_shape == (3,):
        return frame
    return cv2.cvtColor(frame, cv2.COLOR_BGRA2BGR if channel_shape == (4,) else cv2.COLOR_GRAY2BGR)


def validate_images(frames: Any) -> Iterator[np.ndarray]:
    """Apply `validate_image` lazily. A single image is rejected, since iterating over it would yield its rows."""
    if isinstance(frames, np.ndarray) and (frames.ndim < 3 or (frames.ndim == 3 and frames.shape[2] <= 4)):
        raise BadInput("`frames` must be a list of frames. For a single photo, give [frame].")
    if isinstance(frames, str | bytes) or not isinstance(frames, Iterable):
        raise BadInput(f"`frames` must be a list of BGR arrays, not {type(frames).__name__}")
    return map(validate_image, frames)


def validate_image_size(width: int, height: int) -> None:
    if width * height > LIMITS.frame_pixels:
        raise TooLarge(f"A frame of {width}×{height} is past the limit of {LIMITS.frame_pixels:,} pixels")
