"""The store stage: a facade over matching, learning, discovery and persistence."""

import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from insitu_ros.config import PATCH_COUNTS, Config
from insitu_ros.errors import BadInput, MemoryLocked, ModelError, StorageError
from insitu_ros.imaging.images import get_image_size, limit_image_size
from insitu_ros.imaging.validation import validate_images
from insitu_ros.names import validate_name
from insitu_ros.network.checkpoint import Checkpoint
from insitu_ros.records import Entry, Lesson
from insitu_ros.stage_records import (
    BufferedFrame,
    Embedder,
    EncodedFrame,
    FrameProvider,
    FrameUpdate,
    Match,
    MatchResult,
    TrackSummary,
)
from insitu_ros.store.descriptor_cache import DescriptorCache
from insitu_ros.store.discovery.discoverer import Discoverer
from insitu_ros.store.learning.keyframe_selection import prepare_frames
from insitu_ros.store.learning.learner import Learner
from insitu_ros.store.learning.segmentation import segment_demonstration
from insitu_ros.store.learning.track_history import TrackHistory
from insitu_ros.store.matcher import Matcher
from insitu_ros.store.persistence import archive
from insitu_ros.store.persistence.connection import limit_lock_timeout
from insitu_ros.store.persistence.database import Database
from insitu_ros.store.persistence.keyframe import MAX_KEYFRAME_SIZE
from insitu_ros.store.prototypes.extractor import DescriptorExtractor

BACKGROUND_LOCK_TIMEOUT_SECONDS = 0.02  # outlasts another thread's short query; after that the work is deferred
CLOSE_LOCK_TIMEOUT_SECONDS = 0.25  # for the final save, which holds only last-seen times and unpromoted clusters
SUMMARIES_PER_SAVE = 2000  # about 90 s of a cluttered scene
CORRECTION_CROP_COUNT = 2  # of a track's latest crops, stored when it is corrected


class CentroidStore:
    """Thread-safe.

    `match` and `match_update` read an immutable snapshot, so they never wait for SQLite or for learning. Changes made
    through this object publish a new snapshot before they return, except that imports and discoveries need
    `synchronize`, as do other processes' changes. `on_memory_changed` is called after each new snapshot.
    """

    def __init__(
        self,
        config: Config,
        embedder: Embedder,
        frame_provider: FrameProvider,
        on_memory_changed: Callable[[], None] = lambda: None,
    ) -> None:
        self.config = config
        self._embedder = embedder
        self._checkpoint = Checkpoint.read(config.model)
        self._matcher = Matcher(self._checkpoint, config.device)
        self._extractor = DescriptorExtractor(self._checkpoint, embedder, PATCH_COUNTS[config.quality])
        self.database = Database(config.memory_path)
        self._cache = DescriptorCache(self.database, self._extractor, on_memory_changed)
        self._learner = Learner(self.database, self._cache, self._extractor, self._matcher)
        self._track_history = TrackHistory(frame_provider)
        self._discoverer = Discoverer(self.database, self._cache, self._checkpoint)
        self._discovery_lock = threading.Lock()
        self._unsaved_last_seen: dict[int, float] = {}  # stamps by object id
        self._unsaved_summary_count = 0

    @property
    def revision(self) -> int:
        """The database's revision as of the last synchronization."""
        return self._cache.revision

    def match(self, encoded: EncodedFrame, whole_frame: bool | None = None) -> MatchResult:
        """Match an inference result. `whole_frame` overrides the setting of that name."""
        self._validate_fingerprint(encoded.fingerprint)
        snapshot = self._cache.snapshot
        size = encoded.frame_info.size
        if self.config.whole_frame if whole_frame is None else whole_frame:
            matches = [self._matcher.classify_frame(snapshot, encoded.features, size)]
        else:
            matches = self._matcher.detect_instances(snapshot, encoded.features, size, self.config.min_score)
        return MatchResult(encoded.frame_info, matches, snapshot.state)

    def match_update(self, update: FrameUpdate[EncodedFrame]) -> FrameUpdate[MatchResult]:
        result = None if update.result is None else self.match(update.result)
        return FrameUpdate(update.frame_info, result, result.memory if result else self._cache.snapshot.state)

    def synchronize(self, max_count: int | None = None) -> int:
        """Follow the file, and embed up to `max_count` pending objects. Return how many more can be embedded now.

        Objects are pending after an import, a discovery or a change of model. A locked memory defers the work.
        """
        with suppress(MemoryLocked), limit_lock_timeout(BACKGROUND_LOCK_TIMEOUT_SECONDS):
            return self._update_snapshot(max_count)
        return 0

    def learn(
        self,
        name: str,
        frames: Iterable[np.ndarray],
        boxes: Iterable[Any] | None = None,
        *,
        replace: bool = False,
        depths: Iterable[Any] | None = None,
        live: bool = False,
        is_cancelled: Callable[[], bool] | None = None,
    ) -> Lesson:
        """See `Recognizer.learn`. A `live` demonstration yields keyframes only, and fails if it shows no object."""
        _validate_learn_request(name, replace)
        self.synchronize(max_count=0)  # report a closed or unusable memory before the demonstration
        self._validate_fingerprint(self._embedder.fingerprint)
        keyframes, features = segment_demonstration(
            prepare_frames(frames, boxes, depths),
            self._extractor,
            self._matcher.detector,
            live=live,
            require_object=live and not self.config.whole_frame,
        )
        self._update_snapshot()
        lesson = self._learner.add_positive_keyframes(
            name, keyframes, features, replace=replace, min_score=self.config.min_score, is_cancelled=is_cancelled
        )
        self._publish_change()
        return lesson

    def learn_track(self, name: str, track_id: int, replace: bool = False) -> Lesson:
        """Teach from the recent crops of a live track."""
        _validate_learn_request(name, replace)
        crops, label = self._track_history.get_crops(track_id)
        lesson = self._learner.add_positive_keyframes(
            name, crops, {}, replace=replace, min_score=self.config.min_score, track_label=label
        )
        self._publish_change()
        return lesson

    def correct(self, name: str, frame: np.ndarray, box: Sequence[float]) -> None:
        """Store the object in `box` (x, y, width, height) as a negative example of `name`."""
        self._checkpoint.require_detector()
        self.database.get_entry(name)  # reject a wrong name before running the network
        if box is None:
            raise BadInput("A correction needs the box of the wrongly named object")
        keyframes, _ = segment_demonstration(
            prepare_frames([frame], [box]), self._extractor, self._matcher.detector, live=False, require_object=False
        )
        self._learner.add_negative_keyframes(name, keyframes)
        self._publish_change()

    def correct_track(self, name: str, track_id: int) -> None:
        """Store a live track as a negative example of `name`."""
        self._checkpoint.require_detector()
        crops, _ = self._track_history.get_crops(track_id)
        keyframes = crops[-CORRECTION_CROP_COUNT:]
        if latest_keyframe := self._track_history.find_latest_keyframe(track_id):
            keyframes.append(latest_keyframe)
        self._learner.add_negative_keyframes(name, keyframes)
        self._publish_change()

    def process_track_summaries(self, summaries: Sequence[TrackSummary]) -> None:
        """Update the track history and run online discovery. A locked, full or read-only memory only defers that."""
        with self._discovery_lock, limit_lock_timeout(BACKGROUND_LOCK_TIMEOUT_SECONDS):
            for summary in summaries:
                if summary.label:
                    self._unsaved_last_seen[summary.label.id] = summary.stamp
                crop = self._track_history.add_summary(summary)
                if crop and self.config.discovery and not self.config.whole_frame:
                    with suppress(StorageError):
                        self._discoverer.add_track_view(summary, crop, self.config.max_discovered)
            self._unsaved_summary_count += len(summaries)
            if self._unsaved_summary_count >= SUMMARIES_PER_SAVE:
                self._save_tracking_state()

    def discover(self, frames: Iterable[np.ndarray]) -> list[Entry]:
        """See `Recognizer.discover`."""
        self._checkpoint.require_detector()
        self._update_snapshot()
        with self._discovery_lock:
            images = map(self._match_image, validate_images(frames))
            return self._discoverer.discover_offline(images, self.config.max_discovered, self.config.min_score)

    def forget(self, name: str) -> None:
        self.database.delete_object(name)
        self._publish_change(max_embed_count=0)

    def rename(self, old_name: str, new_name: str) -> None:
        self.database.rename_object(old_name, new_name)
        self._publish_change(max_embed_count=0)

    def list_objects(self) -> list[Entry]:
        last_seen = self._unsaved_last_seen
        entries = self.database.list_entries()
        return [replace(entry, last_seen=last_seen.get(entry.id, entry.last_seen)) for entry in entries]

    def get_thumbnail(self, name: str) -> bytes:
        return self.database.read_thumbnail(name)

    def export_objects(self, file: Path | str | IO[bytes], names: Iterable[str] | None = None) -> list[str]:
        return archive.export_objects(self.database, file, names)

    def import_objects(self, file: Path | str | IO[bytes], on_clash: str = "refuse") -> list[str]:
        names = archive.import_objects(self.database, file, on_clash)
        self._publish_change(max_embed_count=0)
        return names

    def close(self) -> None:
        with limit_lock_timeout(CLOSE_LOCK_TIMEOUT_SECONDS):
            self._save_tracking_state()
        self.database.close()

    def _update_snapshot(self, max_embed_count: int | None = None) -> int:
        self._cache.refresh()
        for _ in self._cache.pending_ids[:max_embed_count]:
            self._validate_fingerprint(self._embedder.fingerprint)
            self._cache.embed_next_object()
        return len(self._cache.pending_ids)

    def _publish_change(self, max_embed_count: int | None = None) -> None:
        with suppress(MemoryLocked):  # the change is committed, so the call has succeeded; `synchronize` follows it
            self._update_snapshot(max_embed_count)

    def _match_image(self, image: np.ndarray) -> tuple[BufferedFrame, list[Match]]:
        frame = BufferedFrame(0, 0.0, get_image_size(image), limit_image_size(image, MAX_KEYFRAME_SIZE))
        [features] = self._extractor.embed_scenes([frame.image])
        return frame, self._matcher.detect_instances(self._cache.snapshot, features, frame.size, self.config.min_score)

    def _save_tracking_state(self) -> None:
        self._unsaved_summary_count = 0
        with suppress(StorageError):  # the next save includes what this one could not write
            if self._unsaved_last_seen:
                self.database.save_last_seen(self._unsaved_last_seen.copy())
                self._unsaved_last_seen = {}
            self._discoverer.save_working_memory()

    def _validate_fingerprint(self, encoder_fingerprint: str) -> None:
        if encoder_fingerprint != self._checkpoint.fingerprint:
            raise ModelError(
                f"The encoder runs model {encoder_fingerprint} and the store {self._checkpoint.fingerprint}: "
                "give both the same `model`"
            )


def _validate_learn_request(name: str, replace: bool) -> None:
    validate_name(name)
    if replace not in (True, False):
        raise BadInput(f"`replace` must be True or False, not {replace!r}")
