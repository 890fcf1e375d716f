"""Recent crops of each live track, for teaching and correcting by track id. They are held in RAM only."""

import threading
from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np

from insitu_ros.errors import NoSuchTrack
from insitu_ros.stage_records import BufferedFrame, FrameProvider, Label, TrackSummary
from insitu_ros.store.persistence.keyframe import Keyframe

MAX_TRACK_COUNT = 200  # the least recently seen track is evicted
MAX_CROPS_PER_TRACK = 8
DUPLICATE_VIEW_SIMILARITY = 0.93  # cosine from which a view adds nothing to an earlier one
UNFILTERED_SUMMARY_COUNT = 2  # a track's first summaries always give a crop, since discovery ignores the very first


@dataclass
class TrackRecord:
    latest_summary: TrackSummary
    summary_count: int = 0
    crops: list[tuple[np.ndarray, Keyframe]] = field(default_factory=list)  # each with its embedding


class TrackHistory:
    """Thread-safe."""

    def __init__(self, frame_provider: FrameProvider) -> None:
        self._frame_provider = frame_provider
        self._records: dict[int, TrackRecord] = {}  # least recently seen first
        self._lock = threading.Lock()

    def add_summary(self, summary: TrackSummary) -> Keyframe | None:
        """Record a summary. Return its crop, unless that duplicates an earlier view or the frame is gone."""
        with self._lock:
            record = self._records.pop(summary.track_id, None)
            if record is None or summary.hit_count == 1:  # a restarted filter reuses its track ids
                record = TrackRecord(summary)
            record.latest_summary = summary
            record.summary_count += 1
            self._records[summary.track_id] = record
            if len(self._records) > MAX_TRACK_COUNT:
                del self._records[next(iter(self._records))]

        embedding = summary.match.embedding
        is_duplicate = any(embedding @ earlier > DUPLICATE_VIEW_SIMILARITY for earlier, _ in record.crops)
        if is_duplicate and record.summary_count > UNFILTERED_SUMMARY_COUNT:
            return None
        frame = self._find_frame(summary)
        if frame is None:
            return None
        crop = Keyframe.from_crop(frame, summary.match)
        record.crops = [*record.crops, (embedding, crop)][-MAX_CROPS_PER_TRACK:]
        return crop

    def get_crops(self, track_id: int) -> tuple[list[Keyframe], Label | None]:
        """Return the track's crops, oldest first, and its current label."""
        record = self._get_record(track_id)
        return [crop for _, crop in record.crops], record.latest_summary.label

    def find_latest_keyframe(self, track_id: int) -> Keyframe | None:
        """Return the track's latest match in its whole frame, if the encoder still has that frame."""
        summary = self._get_record(track_id).latest_summary
        frame = self._find_frame(summary)
        return Keyframe.from_frame(frame, summary.match) if frame else None

    def _get_record(self, track_id: int) -> TrackRecord:
        with self._lock:
            record = self._records.get(track_id) if isinstance(track_id, Hashable) else None
        if record is None or not record.crops:
            raise NoSuchTrack(f"No track {track_id} has been seen lately")
        return record

    def _find_frame(self, summary: TrackSummary) -> BufferedFrame | None:
        frames = self._frame_provider.get_recent_frames(summary.camera, summary.sequence, summary.sequence)
        return frames[0] if frames else None
