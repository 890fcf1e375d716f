"""Writing of image and video files. Images are BGR uint8, and sizes are (width, height)."""

from pathlib import Path
from typing import Any

import cv2
import numpy as np

from insitu_ros.errors import BadInput
from insitu_ros.imaging.images import get_image_size

FOURCC_BY_SUFFIX = {".mp4": "mp4v", ".mov": "mp4v", ".mkv": "mp4v", ".avi": "MJPG", ".webm": "VP90"}
FPS_DECIMAL_COUNT = 2  # MPEG-4 rejects a frame rate that needs a finer time base


def check_photo_name(path: Path) -> None:
    """Raise `BadInput` unless OpenCV has an encoder for the file's extension."""
    if not cv2.haveImageWriter(path.name):
        raise BadInput(f"{path} does not have an image extension. Use .jpg or .png.")


def write_photo(path: Path, image: np.ndarray) -> None:
    """Write `image` in the format of the file's extension, creating parent directories as needed."""
    check_photo_name(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    _, encoded = cv2.imencode(path.suffix, image)
    path.write_bytes(encoded.tobytes())


def letterbox(image: np.ndarray, size: tuple[int, int], fill_value: int = 0) -> np.ndarray:
    """Scale `image` to fit `size`, keeping its aspect ratio, and center it on a background of gray `fill_value`."""
    output_width, output_height = size
    input_width, input_height = get_image_size(image)
    scale = min(output_width / input_width, output_height / input_height)
    width = max(1, round(input_width * scale))
    height = max(1, round(input_height * scale))
    left = (output_width - width) // 2
    top = (output_height - height) // 2
    output = np.full((output_height, output_width, 3), fill_value, np.uint8)
    output[top : top + height, left : left + width] = cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)
    return output


class Recording:
    """A video file that takes its size from the first frame. Frames of another size are letterboxed."""

    def __init__(self, path: Path, fps: float) -> None:
        if path.suffix.lower() not in FOURCC_BY_SUFFIX:
            raise BadInput(f"{path} does not have a video extension. Use one of {', '.join(FOURCC_BY_SUFFIX)}.")
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path = path
        self._fps = round(fps, FPS_DECIMAL_COUNT)
        self._writer = cv2.VideoWriter()
        self._size = (0, 0)

    def write(self, image: np.ndarray) -> None:
        if not self._writer.isOpened():
            self._open_writer(get_image_size(image))
        if get_image_size(image) != self._size:
            image = letterbox(image, self._size)
        self._writer.write(image)

    def _open_writer(self, image_size: tuple[int, int]) -> None:
        width, height = image_size
        self._size = (width + width % 2, height + height % 2)  # chroma subsampling needs even sides
        fourcc = cv2.VideoWriter.fourcc(*FOURCC_BY_SUFFIX[self._path.suffix.lower()])
        if not self._writer.open(str(self._path.absolute()), cv2.CAP_FFMPEG, fourcc, self._fps, self._size):
            raise BadInput(f"The video {self._path} cannot be written.")

    def __enter__(self) -> "Recording":
        return self

    def __exit__(self, *_: Any) -> None:
        self._writer.release()
