"""Reading of video files and webcams."""

import logging
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import cv2

from insitu_ros.errors import BadInput
from insitu_ros.io.source import DEFAULT_FPS, Frame, Source

VIDEO_SUFFIXES = {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".mts", ".wmv", ".ogv"}
MAX_PLAUSIBLE_FPS = 1000  # some containers report their time base as the frame rate
# A container's duration is an estimate, so a video counts as truncated only if it falls short by both margins.
MIN_DECODED_DURATION_RATIO = 0.9
DURATION_TOLERANCE_SECONDS = 1.0

log = logging.getLogger(__name__)


def open_video(path: Path) -> Source:
    """Open a video file. Stamps are presentation times, in seconds from its start."""
    # With an absolute path, FFmpeg never parses a file name that contains a colon as a URL.
    capture = cv2.VideoCapture(str(path.absolute()), cv2.CAP_FFMPEG)
    capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)  # the default differs between OpenCV releases
    # Fail before the caller spends seconds loading the model.
    if not capture.grab():
        raise BadInput(f"{path} cannot be read as a video: it is damaged, or of an unknown format.")
    frame_count = max(0, int(capture.get(cv2.CAP_PROP_FRAME_COUNT)))
    fps = _get_fps(capture)
    frames = _read_frames(capture, lambda: capture.get(cv2.CAP_PROP_POS_MSEC) / 1000)
    return Source(_warn_if_truncated(frames, path, frame_count / fps), frame_count, fps)


def read_video(path: Path) -> Iterator[Frame]:
    return open_video(path).frames


def open_webcam(index: int) -> Source:
    """Open a camera by its OpenCV index. Stamps are in seconds since this call."""
    capture = cv2.VideoCapture(index)
    capture.set(cv2.CAP_PROP_BUFFERSIZE, 1)  # a slow reader gets the newest frame, not a backlog
    start_time = time.monotonic()
    if not capture.grab():
        raise BadInput(f"Webcam {index} gives no frames: it does not exist, is in use, or this user lacks permission.")
    frames = _read_frames(capture, lambda: time.monotonic() - start_time)
    return Source(frames, count=None, fps=_get_fps(capture))


def _get_fps(capture: cv2.VideoCapture) -> float:
    fps = capture.get(cv2.CAP_PROP_FPS)
    return fps if 0 < fps < MAX_PLAUSIBLE_FPS else DEFAULT_FPS


def _read_frames(capture: cv2.VideoCapture, get_stamp: Callable[[], float]) -> Iterator[Frame]:
    """Yield the frame that the caller has grabbed and all later ones, and then release `capture`."""
    try:
        has_frame, image = capture.retrieve()
        while has_frame:
            yield Frame(image, get_stamp())
            has_frame, image = capture.read()
    finally:
        capture.release()


def _warn_if_truncated(frames: Iterator[Frame], path: Path, duration_seconds: float) -> Iterator[Frame]:
    """Pass `frames` through, and compare durations, since OpenCV reports a decoding failure as the end of file."""
    decoded_seconds = 0.0
    for frame in frames:
        decoded_seconds = max(decoded_seconds, frame.stamp)
        yield frame
    if decoded_seconds < MIN_DECODED_DURATION_RATIO * duration_seconds - DURATION_TOLERANCE_SECONDS:
        log.warning(
            "%s could be read for only %.1f of its %.1f s. It may be truncated.",
            path,
            decoded_seconds,
            duration_seconds,
        )
