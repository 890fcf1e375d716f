"""The results that the public API returns."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

Box = tuple[int, int, int, int]  # x, y, width, height in pixels
Vector = tuple[float, float, float]  # meters
Kind = Literal["taught", "discovered", "unknown"]


@dataclass(frozen=True, eq=False)
class Detection:
    """An object in a frame."""

    name: str | None  # None when unknown
    kind: Kind
    score: float  # from 0 to 1. For an unknown object, the score of the best rejected name
    box: Box  # of the visible part, clipped to the frame
    mask: np.ndarray  # booleans, (box height, box width)
    track_id: int | None = None
    position: Vector | None = None  # of the center, in the camera's optical frame
    extent: Vector | None = None  # side lengths of the oriented box
    orientation: tuple[float, float, float, float] | None = None  # of the oriented box, as a quaternion x, y, z, w
    runner_up: str | None = None
    runner_up_score: float = 0.0
    observed: bool = True  # False while a track is only predicted


@dataclass(frozen=True)
class Entry:
    """An object as the memory lists it."""

    id: int
    name: str
    kind: Kind
    views: int  # keyframes that show it
    last_seen: float | None = None  # the stamp of the frame in which it was last tracked


@dataclass(frozen=True)
class Lesson:
    """The result of teaching an object."""

    entry: Entry
    views: tuple[bytes, ...]  # a JPEG thumbnail of each new keyframe
    looks_like: str | None = None  # an object taught earlier that this one may be confused with
    absorbed: tuple[str, ...] = ()  # discovered objects that were merged into this one

    @property
    def message(self) -> str:
        noun = "view" if len(self.views) == 1 else "views"
        text = f'Learned "{self.entry.name}" from {len(self.views)} {noun}.'
        if self.absorbed:
            text += f" It was known as {', '.join(self.absorbed)}."
        if self.looks_like:
            text += f' It looks like "{self.looks_like}", which is already taught.'
        return text
