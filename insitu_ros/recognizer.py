"""The Python API: encoder, centroid store and temporal filter, called in sequence. It needs no ROS."""

import logging
import numbers
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO, Any

import numpy as np

from insitu_ros.blas import limit_blas_threads
from insitu_ros.config import Config
from insitu_ros.encoder.encoder import Encoder
from insitu_ros.errors import BadInput, MemoryUnreadable
from insitu_ros.imaging.depth import build_depth
from insitu_ros.imaging.images import get_image_size
from insitu_ros.imaging.validation import validate_image
from insitu_ros.records import Detection, Entry, Lesson
from insitu_ros.stage_records import Depth
from insitu_ros.store.centroid_store import CentroidStore
from insitu_ros.tracking.detections import build_unfiltered_detections
from insitu_ros.tracking.temporal_filter import TemporalFilter

logger = logging.getLogger(__name__)


class Recognizer(AbstractContextManager["Recognizer"]):
    """Learns objects from demonstrations, and detects them.

    Frames are BGR uint8 arrays, and boxes are (x, y, width, height) in their pixels. `memory` is a file, created if it
    is missing; `settings` are those of `config.Config`. Every call is synchronous, so a replay gives the same result.
    """

    def __init__(self, memory: Path | str | None = None, **settings: Any) -> None:
        self.config = Config.of(memory=memory, **settings)
        self._encoder = Encoder(self.config)
        self._store = CentroidStore(self.config, self._encoder, self._encoder, self._encoder.request_inference)
        self._filter = TemporalFilter(self.config)
        self._storage_warning = ""
        self.device = self._encoder.device

    @limit_blas_threads()
    def learn(
        self,
        name: str,
        frames: Iterable[np.ndarray],
        boxes: Iterable[Sequence[float] | None] | None = None,
        replace: bool = False,
        depths: Iterable[np.ndarray | None] | None = None,
    ) -> Lesson:
        """Teach from a clip or from photos. An existing object gains keyframes, unless `replace` is set.

        `boxes` has a box or None for each frame, and a box is propagated to the frames without one. With no boxes, the
        most salient object is learned.
        """
        return self._store.learn(name, frames, boxes, replace=replace, depths=depths)

    @limit_blas_threads()
    def detect(
        self,
        frame: np.ndarray,
        min_score: float | None = None,
        depth: np.ndarray | None = None,
        intrinsics: np.ndarray | None = None,
        distortion: np.ndarray | None = None,
    ) -> list[Detection]:
        """Detect objects in this frame alone: those named with `min_score` or more, best first, then the unknown.

        `depth` is uint16 millimeters or float32 meters. With it and `intrinsics` (3×3), detections get positions.
        """
        self._synchronize_memory()
        encoded = self._encoder.encode_frame(frame, _prepare_depth(frame, depth, intrinsics, distortion))
        result = self._store.match(encoded, whole_frame=False)
        return build_unfiltered_detections(result, self._resolve_min_score(min_score))

    @limit_blas_threads()
    def classify(self, frame: np.ndarray, min_score: float | None = None) -> Detection:
        """Classify the whole frame as one object, by the nearest centroid."""
        self._synchronize_memory()
        encoded = self._encoder.encode_frame(frame, whole_frame=True)
        result = self._store.match(encoded, whole_frame=True)
        return build_unfiltered_detections(result, self._resolve_min_score(min_score))[0]

    @limit_blas_threads()
    def track(
        self,
        frame: np.ndarray,
        stamp: float = 0.0,
        camera: str = "",
        depth: np.ndarray | None = None,
        intrinsics: np.ndarray | None = None,
        distortion: np.ndarray | None = None,
    ) -> list[Detection]:
        """Process a camera's next frame with the temporal filter and discovery. `stamp` is in seconds."""
        self._synchronize_memory()
        depth_record = _prepare_depth(frame, depth, intrinsics, distortion)
        update, _ = self._encoder.encode_live_frame(frame, stamp, camera, depth_record)
        detections, summaries = self._filter.update(self._store.match_update(update))
        if summaries:
            self._store.process_track_summaries(summaries)
            self._synchronize_memory()
        return detections

    def reset(self, camera: str | None = None) -> None:
        """Drop the tracks of one camera, or of all. The memory is kept."""
        self._encoder.reset(camera)
        self._filter.reset(camera)

    @limit_blas_threads()
    def discover(self, frames: Iterable[np.ndarray]) -> list[Entry]:
        """Find the untaught objects that recur in a clip or in unordered photos, and store them as discovered."""
        return self._store.discover(frames)

    @limit_blas_threads()
    def learn_track(self, name: str, track_id: int, replace: bool = False) -> Lesson:
        """Teach the object that `track` reports under `track_id`."""
        return self._store.learn_track(name, track_id, replace)

    @limit_blas_threads()
    def correct(self, name: str, frame: np.ndarray, box: Sequence[float]) -> None:
        """Store the object in `box` as a negative example of `name`."""
        self._store.correct(name, frame, box)

    def rename(self, old: str, new: str) -> None:
        """Rename an object. A discovered object becomes a taught one."""
        self._store.rename(old, new)

    def forget(self, name: str) -> None:
        """Erase an object. Every result is then as if it had never been taught."""
        self._store.forget(name)

    def objects(self) -> list[Entry]:
        return self._store.list_objects()

    def thumbnail(self, name: str) -> bytes:
        """Return a small JPEG of the object."""
        return self._store.get_thumbnail(name)

    def export(self, file: Path | str | IO[bytes], names: Sequence[str] | None = None) -> list[str]:
        """Write the named objects, or all, for another robot to import."""
        return self._store.export_objects(file, names)

    def import_(self, file: Path | str | IO[bytes], on_clash: str = "refuse") -> list[str]:
        """Add an export's objects. For a name that is taken: `refuse`, `skip`, `rename`, `replace` or `merge`."""
        return self._store.import_objects(file, on_clash)

    def close(self) -> None:
        self._store.close()
        self._encoder.close()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _synchronize_memory(self) -> None:
        """Do the work of the store node's maintenance thread. It costs one `stat` call while the file is unchanged."""
        try:
            self._store.synchronize()
            self._storage_warning = ""
        except MemoryUnreadable as error:
            if str(error) != self._storage_warning:
                self._storage_warning = str(error)
                logger.warning(self._storage_warning)

    def _resolve_min_score(self, min_score: float | None) -> float:
        if min_score is None:
            return self.config.min_score
        if not (isinstance(min_score, numbers.Real) and 0 <= min_score <= 1):
            raise BadInput(f"min_score must be from 0 to 1, not {min_score!r}")
        return min_score


def _prepare_depth(frame: np.ndarray, depth: np.ndarray | None, intrinsics: Any, distortion: Any) -> Depth | None:
    if depth is None:
        return None
    return build_depth(depth, get_image_size(validate_image(frame)), intrinsics, distortion)
