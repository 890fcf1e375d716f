"""A camera's recent frames, kept for teaching, discovery and debug images."""

import threading
from collections import deque

from insitu_ros.stage_records import BufferedFrame

MAX_BUFFERED_SECONDS = 4.0  # longer than a default demonstration
MAX_BUFFERED_FRAMES = 130  # bounds the memory use of a fast camera to about 120 MB
MAX_BUFFERED_IMAGE_SIZE = 640  # pixels a side, which is also the size of a keyframe


class FrameBuffer:
    """Thread-safe."""

    def __init__(self) -> None:
        self._entries: deque[tuple[float, BufferedFrame]] = deque(maxlen=MAX_BUFFERED_FRAMES)
        self._lock = threading.Lock()

    def add_frame(self, frame: BufferedFrame, time: float) -> None:
        """`time` is in seconds, and must advance even where the frames' stamps do not."""
        with self._lock:
            self._entries.append((time, frame))
            while time - self._entries[0][0] > MAX_BUFFERED_SECONDS:
                self._entries.popleft()

    def get_frames(self, first: int = 0, last: int | None = None) -> list[BufferedFrame]:
        """Return the frames with sequence numbers from `first` to `last` inclusive, oldest first."""
        with self._lock:
            frames = [frame for _, frame in self._entries]
        return [frame for frame in frames if frame.sequence >= first and (last is None or frame.sequence <= last)]
