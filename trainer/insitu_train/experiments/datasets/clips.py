"""The representation that every data layout is read into: clips whose frames are decoded on demand."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from insitu_ros.io.photos import read_photo
from insitu_ros.records import Box

# The split of a clip; "either" leaves it to `FrameDataset.split_indices`. The values are hashed into `run.json`.
Role = Literal["teach", "test", "either"]

CROP_SCALE = 1.2  # side of a crop relative to the longer side of its box, which leaves some context


@dataclass(frozen=True)
class Clip:
    """Frames of one object."""

    object_name: str
    role: Role
    is_sequential: bool  # whether the frames are consecutive in time, so that a temporal filter applies
    signature: str  # changes when the frames change
    read_frames: Callable[[int], Iterable[np.ndarray]]  # takes a stride; yields (height, width, 3) uint8 BGR


@dataclass(frozen=True)
class ClipCollection:
    clips: list[Clip]
    novel_names: frozenset[str] | None = None  # the objects held out from training, for a data set of the thesis

    @property
    def signature(self) -> str:
        return compute_digest(
            [(clip.object_name, clip.role, clip.is_sequential, clip.signature) for clip in self.clips]
        )


def create_image_clip(
    object_name: str, role: Role, is_sequential: bool, paths: Sequence[Path], boxes: Sequence[Box] | None = None
) -> Clip:
    """Return a clip of image files. With `boxes`, xywh in pixels, each image is cropped around its box."""

    def read_frames(stride: int) -> Iterator[np.ndarray]:
        for index in range(0, len(paths), stride):
            image = read_photo(paths[index])
            yield image if boxes is None else crop_around_box(image, boxes[index])

    signature = compute_digest([get_file_signature(path) for path in paths], boxes)
    return Clip(object_name, role, is_sequential, signature, read_frames)


def crop_around_box(image: np.ndarray, box: Box) -> np.ndarray:
    """Return the square centered on `box`, xywh in pixels, clipped to the image."""
    x, y, width, height = box
    center_x = x + width / 2
    center_y = y + height / 2
    half_side = CROP_SCALE / 2 * max(width, height)
    left = max(0, round(center_x - half_side))
    top = max(0, round(center_y - half_side))
    right = round(center_x + half_side)
    bottom = round(center_y + half_side)
    return image[top:bottom, left:right]


def get_file_signature(path: Path) -> tuple[str, int, int]:
    status = path.stat()
    return path.name, status.st_size, status.st_mtime_ns


def compute_digest(*values: object) -> str:
    """Return 16 hexadecimal digits. `values` must have a stable `repr`: strings, bytes, numbers and their sequences."""
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]
