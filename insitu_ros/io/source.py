"""The records that every frame source returns."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

DEFAULT_FPS = 30.0  # for a video, camera or bag that reports no usable frame rate


@dataclass(frozen=True, eq=False)
class Frame:
    image: np.ndarray  # (height, width, 3) BGR uint8, with any rotation metadata applied
    stamp: float  # seconds
    file: Path | None = None  # set for photos only
    depth: np.ndarray | None = None  # float meters, 0 where invalid; may have a lower resolution than the image
    intrinsics: np.ndarray | None = None  # 3×3 camera matrix
    distortion: np.ndarray | None = None  # OpenCV's coefficients


@dataclass(frozen=True, eq=False)
class Source:
    """A lazy sequence of frames that can be iterated only once."""

    frames: Iterator[Frame]
    count: int | None  # None for a live camera; a video container's frame count may be an estimate
    fps: float | None  # None for unordered photos

    def __iter__(self) -> Iterator[Frame]:
        return self.frames
