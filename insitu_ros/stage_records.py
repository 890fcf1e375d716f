"""Records that pass between the three stages, and the interfaces through which later stages use the encoder.

Images are BGR uint8, sizes are (width, height), lengths are in meters and times in seconds.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from insitu_ros.records import Box, Kind

DEFAULT_FRAME_RATE_HZ = 30  # assumed for a camera whose stamps do not advance

# The network's outputs for one image, by name. Every model gives `global_embedding`, and `network/features.py`
# describes the rest.
Features = Mapping[str, np.ndarray]


def compute_frame_interval(previous_stamp: float, stamp: float) -> float:
    """Return the seconds between two consecutive frames. The result is always positive."""
    return stamp - previous_stamp if stamp > previous_stamp else 1 / DEFAULT_FRAME_RATE_HZ


class Label(NamedTuple):
    """An object in the memory. Its id never changes and is never reused."""

    id: int
    name: str
    kind: Kind


@dataclass(frozen=True, eq=False)
class Depth:
    """A subsampled depth map, registered to the color frame and covering all of it."""

    meters: np.ndarray  # (rows, columns) float16, 0 where there is no reading
    intrinsics: np.ndarray  # 3×3, for the color frame at its full size
    distortion: np.ndarray  # OpenCV's coefficients; empty for none
    fisheye: bool = False  # whether the coefficients are of the equidistant model


@dataclass(frozen=True, eq=False)
class FrameSource:
    """What a transport needs in order to publish a frame's results. The stages pass it on unchanged."""

    stamp_sec: int  # the exact stamp, which a float cannot hold
    stamp_nanosec: int
    frame_id: str
    camera_index: int  # in the order of the `image` parameter
    intrinsics: np.ndarray | None = None  # 3×3
    has_backlog: bool = False  # whether newer frames were queued when the encoder took this one


@dataclass(frozen=True, eq=False)
class FrameInfo:
    """What every stage knows about one frame, whether or not the network runs on it."""

    camera: str
    stamp: float
    size: tuple[int, int]
    sequence: int = 0  # counts the camera's frames, since stamps may repeat or jump back
    # (rows, columns, 2) float16: the displacement since the previous frame, in fractions of the width and height.
    # None if this frame does not continue the previous one.
    optical_flow: np.ndarray | None = None
    depth: Depth | None = None
    source: FrameSource | None = None
    downsampled_image: np.ndarray = field(default_factory=lambda: np.zeros((1, 1, 3), np.uint8))


@dataclass(frozen=True, eq=False)
class EncodedFrame:
    """An inference result, from the encoder to the store."""

    frame_info: FrameInfo
    fingerprint: str  # of the model
    features: Features


@dataclass(frozen=True, eq=False)
class Match:
    """One region of a frame, and the objects that it may be."""

    box: Box
    mask: np.ndarray  # booleans that span the box; the resolution may be lower than the frame's
    objectness: float  # from 0 to 1: the confidence that the region is an object of any kind
    embedding: np.ndarray  # float32, L2-normalized
    candidates: tuple[tuple[Label, float], ...]  # with calibrated scores, best first; may be empty


@dataclass(frozen=True, eq=False)
class MemoryState:
    """The memory's recent changes. Every frame carries them, so a dropped frame loses none."""

    version: int = 0  # differs whenever the searchable objects do
    # The current label of each object that was renamed or absorbed, or None if it was forgotten.
    label_changes: Mapping[Label, Label | None] = field(default_factory=dict)
    # By object id, the `version` at which its descriptor was replaced. Earlier scores for it are void.
    descriptor_versions: Mapping[int, int] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class MatchResult:
    """An inference result after matching, from the store to the filter."""

    frame_info: FrameInfo
    matches: Sequence[Match]
    memory: MemoryState = field(default_factory=MemoryState)


InferenceResult = TypeVar("InferenceResult", EncodedFrame, MatchResult)


@dataclass(frozen=True, eq=False)
class FrameUpdate(Generic[InferenceResult]):
    """Passes through the stages once for every frame, in order.

    An inference result that finishes after its frame has moved on follows later as a record of its own.
    """

    frame_info: FrameInfo
    result: InferenceResult | None = None  # for this frame, if the network ran on it and finished in time
    memory: MemoryState = field(default_factory=MemoryState)  # set by the store


@dataclass(frozen=True, eq=False)
class TrackSummary:
    """A track's latest match, from the filter back to the store, for discovery and for teaching by track id."""

    track_id: int
    camera: str
    sequence: int  # `FrameInfo.sequence` of the matched frame
    stamp: float
    match: Match
    label: Label | None  # None while the track is unknown
    hit_count: int  # inference results that have matched the track


@dataclass(frozen=True, eq=False)
class FilterFeedback:
    """From the filter node to the store node."""

    summaries: Sequence[TrackSummary]
    min_score: float  # a parameter of the filter node, which the store's matching and learning follow


@dataclass(frozen=True, eq=False)
class BufferedFrame:
    """A recent frame that the encoder keeps, at most 640 pixels a side."""

    sequence: int
    stamp: float
    size: tuple[int, int]  # of the original frame
    image: np.ndarray
    depth: np.ndarray | None = None  # as `Depth.meters`


class Embedder(Protocol):
    """Runs the network for the store, by a direct call or through a service. Thread-safe."""

    @property
    def fingerprint(self) -> str:
        """Identifies the model, regardless of device and precision."""

    def embed_images(self, images: Sequence[np.ndarray]) -> list[Features]:
        """Run the network on each image without resizing it. Live frames have priority."""


class FrameProvider(Protocol):
    """Gives access to the encoder's frame buffers. Thread-safe."""

    def get_recent_frames(self, camera: str, first: int = 0, last: int | None = None) -> list[BufferedFrame]:
        """Return the buffered frames with sequence numbers from `first` to `last` inclusive, oldest first."""
