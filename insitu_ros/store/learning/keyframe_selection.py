"""Validates a demonstration's frames as they stream in, and selects a few keyframes."""

from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import cv2
import numpy as np

from insitu_ros.config import LIMITS
from insitu_ros.errors import BadInput, TooLarge
from insitu_ros.imaging.boxes import compute_box_sizes, xywh_to_xyxy
from insitu_ros.imaging.depth import subsample_depth
from insitu_ros.imaging.images import encode_jpeg, get_image_size, limit_image_size, resize_image
from insitu_ros.imaging.validation import validate_images
from insitu_ros.store.persistence.keyframe import MAX_KEYFRAME_SIZE
from insitu_ros.store.prototypes.sampling import sample_evenly

MAX_CLIP_KEYFRAMES = 10  # of a video
MAX_PHOTO_KEYFRAMES = 24  # of a set of photos, which are less redundant
MAX_BUFFERED_FRAMES = 64  # with a box, and as many without
MIN_BOX_SIZE = 2  # pixels a side

DOWNSAMPLED_SIZE = (80, 60)  # pixels; frames are compared at this size, after a blur that suppresses noise
BLUR_KERNEL_SIZE = (3, 3)
MIN_VIDEO_FRAME_COUNT = 5
MAX_VIDEO_FRAME_DIFFERENCE = 18  # gray levels; the median difference of consecutive photos is larger
CHANGED_PIXEL_DIFFERENCE = 20  # gray levels
MIN_CHANGED_PIXEL_FRACTION = 0.015  # between two distinct views


@dataclass(frozen=True, eq=False)
class ClipFrame:
    image: np.ndarray  # BGR, at most `MAX_KEYFRAME_SIZE` pixels a side
    box: np.ndarray | None  # xyxy as fractions of the frame
    depth: np.ndarray | None  # as `Depth.meters`
    downsampled_image: np.ndarray
    index: int  # in the demonstration

    @cached_property
    def jpeg(self) -> bytes:
        return encode_jpeg(self.image)


class Clip(NamedTuple):
    frames: list[ClipFrame]
    is_video: bool  # otherwise the frames are unrelated photos


class DecimatingBuffer:
    """Holds evenly spaced frames from a stream of any length, by doubling its stride whenever it is full."""

    def __init__(self) -> None:
        self.frames: list[ClipFrame] = []
        self._stride = 1
        self._received_count = 0

    def add_frame(self, frame: ClipFrame) -> None:
        if self._received_count % self._stride == 0:
            self.frames.append(frame)
        self._received_count += 1
        if len(self.frames) == MAX_BUFFERED_FRAMES:
            self.frames = self.frames[::2]
            self._stride *= 2


def downsample_image(image: np.ndarray) -> np.ndarray:
    return cv2.blur(resize_image(image, DOWNSAMPLED_SIZE), BLUR_KERNEL_SIZE)


def compute_pixel_differences(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return (height, width) uint8: the largest absolute difference of any color channel."""
    return cv2.absdiff(first, second).max(2)


def count_distinct_views(images: Iterable[np.ndarray]) -> int:
    """Count the images that differ visibly from each one counted before them, up to `MAX_CLIP_KEYFRAMES`."""
    distinct: list[np.ndarray] = []
    for image in map(downsample_image, images):
        if len(distinct) < MAX_CLIP_KEYFRAMES and all(_is_distinct(image, earlier) for earlier in distinct):
            distinct.append(image)
    return len(distinct)


def _is_distinct(first: np.ndarray, second: np.ndarray) -> bool:
    is_changed = compute_pixel_differences(first, second) > CHANGED_PIXEL_DIFFERENCE
    return bool(is_changed.mean() > MIN_CHANGED_PIXEL_FRACTION)


def select_keyframes(frames: Iterable[ClipFrame]) -> Clip:
    """Select evenly spaced frames, preferring those with a box. The number of images in memory is bounded."""
    boxed = DecimatingBuffer()
    unboxed = DecimatingBuffer()
    differences = []
    previous = None
    for frame in frames:
        if previous is not None:
            pixel_differences = compute_pixel_differences(frame.downsampled_image, previous.downsampled_image)
            differences.append(np.median(pixel_differences))
        buffer = unboxed if frame.box is None else boxed
        buffer.add_frame(frame)
        previous = frame
    if previous is None:
        raise BadInput("The demonstration has no frames")

    frame_count = len(differences) + 1
    is_video = frame_count >= MIN_VIDEO_FRAME_COUNT and bool(np.median(differences) < MAX_VIDEO_FRAME_DIFFERENCE)
    max_count = MAX_CLIP_KEYFRAMES if is_video else MAX_PHOTO_KEYFRAMES
    selected = sample_evenly(boxed.frames, max_count)
    selected += sample_evenly(unboxed.frames, max_count - len(selected))
    return Clip(sorted(selected, key=lambda frame: frame.index), is_video)


def prepare_frames(
    frames: Iterable[np.ndarray], boxes: Iterable[Any] | None, depths: Iterable[Any] | None = None
) -> Iterator[ClipFrame]:
    """Lazily validate and downscale the arguments of `Recognizer.learn`. `boxes` and `depths` may end early."""
    images = validate_images(frames)
    for name, values in (("boxes", boxes), ("depths", depths)):
        if not isinstance(values, Iterable | None):
            raise BadInput(f"`{name}` must be a list with an entry for each frame, not {values!r}")
    if isinstance(frames, Sized):
        _validate_frame_count(len(frames))

    box_iterator = iter(() if boxes is None else boxes)
    depth_iterator = iter(() if depths is None else depths)
    frame_count = 0
    for index, original in enumerate(images):
        frame_count = index + 1
        _validate_frame_count(frame_count)
        box = next(box_iterator, None)
        depth = next(depth_iterator, None)
        original_size = get_image_size(original)
        image = limit_image_size(original, MAX_KEYFRAME_SIZE)
        yield ClipFrame(
            image=image,
            box=None if box is None else normalize_box(box, original_size),
            depth=None if depth is None else subsample_depth(depth, original_size),
            downsampled_image=downsample_image(image),
            index=index,
        )
    if isinstance(boxes, Sized) and len(boxes) > frame_count:
        raise BadInput(f"There are more boxes ({len(boxes)}) than frames: give one entry a frame")


def _validate_frame_count(frame_count: int) -> None:
    if frame_count > LIMITS.clip_frames:
        raise TooLarge(f"A demonstration may have at most {LIMITS.clip_frames:,} frames")


def normalize_box(box: Sequence[float], size: tuple[int, int]) -> np.ndarray:
    """Validate a user's xywh box in pixels. Return it as xyxy in fractions of the frame, clipped to the frame."""
    try:
        values = np.asarray(box, float)
    except (TypeError, ValueError):
        values = None
    if values is None or values.shape != (4,) or not np.isfinite(values).all():
        raise BadInput(f"A box must be (x, y, width, height), and `boxes` a list with one a frame, not {box!r}")
    limits = np.tile(size, 2)
    clipped = np.clip(xywh_to_xyxy(values.tolist()), 0, limits)
    if compute_box_sizes(clipped).min() < MIN_BOX_SIZE:
        raise BadInput(
            f"The box {tuple(values.tolist())} covers under {MIN_BOX_SIZE}×{MIN_BOX_SIZE} pixels "
            f"of the {size[0]}×{size[1]} frame"
        )
    return clipped / limits
