"""Result types of the client, in addition to `insitu_ros.records`. This module imports no ROS."""

from dataclasses import dataclass

from insitu_ros.records import Detection, Entry


@dataclass(frozen=True)
class Sighting:
    """The detections in one frame."""

    camera: str  # the image topic
    stamp: float  # of the image, in seconds
    frame_id: str  # the coordinate frame of the positions
    size: tuple[int, int]  # (width, height) of the image in pixels
    detections: list[Detection]


@dataclass(frozen=True)
class Progress:
    """Feedback during a live demonstration."""

    seconds_left: float
    views: int  # the number of distinct views captured so far


@dataclass(frozen=True)
class Page:
    """One page of the object list."""

    total: int  # the number of objects on all pages
    entries: list[Entry]
    thumbnails: dict[int, bytes]  # JPEG by entry id; empty unless requested


@dataclass(frozen=True)
class Status:
    """One node's diagnostic status."""

    node: str
    ok: bool
    message: str
    values: dict[str, str]
