"""The filter stage: a causal multi-object tracker for each camera."""

import itertools
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce

import numpy as np

from insitu_ros.config import Config
from insitu_ros.imaging import boxes
from insitu_ros.records import Detection
from insitu_ros.stage_records import (
    FrameInfo,
    FrameUpdate,
    MatchResult,
    MemoryState,
    TrackSummary,
    compute_frame_interval,
)
from insitu_ros.tracking.association import associate_matches
from insitu_ros.tracking.detections import MIN_UNKNOWN_OBJECTNESS, finalize_detections
from insitu_ros.tracking.flow_propagation import TrackTemplate, propagate_with_flow
from insitu_ros.tracking.track import Track

MAX_TRACK_COUNT = 200  # for each camera
MAX_DELAY_FRAMES = 120  # an inference result that is older is discarded
MIN_MATCH_OBJECTNESS = 0.15  # a weaker match cannot even continue a track
REPLACEMENT_IOU = 0.5  # with another object's match, from which a missed track counts as replaced
SUMMARY_INTERVAL_SECONDS = 0.25  # the minimum between a track's summaries

# When a track is reported.
MIN_IN_FRAME_FRACTION = 0.3  # of its box
MIN_VISIBLE_FRACTION = 0.3  # of its template, if the last inference matched it
MIN_COASTING_VISIBLE_FRACTION = 0.7  # if the last inference missed it
COAST_SECONDS = 0.35  # for which a named track is still reported after a miss
MIN_HITS_TO_COAST = 4

_NORMALIZED_FRAME_BOX = np.array([0, 0, 1, 1])


@dataclass
class _CameraState:
    frames: deque[FrameInfo]  # from the frame of the last inference result to the newest
    time: float = 0.0  # in seconds; advances even if the stamps do not
    tracks: list[Track] = field(default_factory=list)
    descriptor_versions: Mapping[int, int] = field(default_factory=dict)  # as of the last inference result


class TemporalFilter:
    """Not thread-safe."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self._track_ids = itertools.count(1)
        self._memory_version: int | None = None
        self._cameras: dict[str, _CameraState] = {}

    def update(self, update: FrameUpdate[MatchResult]) -> tuple[list[Detection], list[TrackSummary]]:
        """Advance a camera by one frame. Return its detections, and the summaries that are due for the store."""
        self._apply_memory_changes(update.memory)
        camera = self._advance_camera(update.frame_info)
        summaries = [] if update.result is None else self._update_tracks(camera, update.result)
        reported = [track for track in camera.tracks if _should_report(track, camera.time)]
        detections = [track.to_detection(update.frame_info.size) for track in reported]
        return finalize_detections(detections, update.frame_info), summaries

    def add_delayed_result(self, result: MatchResult) -> list[TrackSummary]:
        """Apply an out-of-sequence inference result. Its matches are propagated to the camera's newest frame."""
        self._apply_memory_changes(result.memory)
        camera = self._cameras.get(result.frame_info.camera)
        return self._update_tracks(camera, result) if camera else []

    def reset(self, camera: str | None = None) -> None:
        """Drop the tracks of one camera, or of all. Their ids are not reused."""
        self._cameras = {name: state for name, state in self._cameras.items() if camera not in (None, name)}

    def _apply_memory_changes(self, memory: MemoryState) -> None:
        if memory.version == self._memory_version:
            return
        self._memory_version = memory.version
        for camera in self._cameras.values():
            for track in camera.tracks:
                track.apply_label_changes(memory.label_changes)

    def _advance_camera(self, frame: FrameInfo) -> _CameraState:
        """Propagate the camera's tracks to `frame`. A jump back in time or a change of size drops them."""
        camera = self._cameras.get(frame.camera)
        if camera is None or frame.stamp < camera.frames[-1].stamp or frame.size != camera.frames[-1].size:
            camera = _CameraState(deque([frame], MAX_DELAY_FRAMES))
            self._cameras[frame.camera] = camera
        camera.time += compute_frame_interval(camera.frames[-1].stamp, frame.stamp)
        camera.frames.append(frame)

        # A track's two templates are usually one object, which is propagated once.
        pairs = [(track.latest_template, track.unoccluded_template) for track in camera.tracks]
        templates = list(dict.fromkeys(itertools.chain.from_iterable(pairs)))
        propagated = dict(zip(templates, self._propagate_templates(templates, [frame]), strict=True))
        for track in camera.tracks:
            track.latest_template = propagated[track.latest_template]
            track.unoccluded_template = propagated[track.unoccluded_template]
        return camera

    def _propagate_templates(self, templates: list[TrackTemplate], frames: Sequence[FrameInfo]) -> list[TrackTemplate]:
        return templates if self.config.whole_frame else reduce(propagate_with_flow, frames, templates)

    def _update_tracks(self, camera: _CameraState, result: MatchResult) -> list[TrackSummary]:
        frame = result.frame_info
        if all(kept.sequence != frame.sequence for kept in camera.frames):
            return []  # it predates a jump in time, or a newer inference result
        later_frames = [kept for kept in camera.frames if kept.sequence > frame.sequence]
        camera.frames = deque([frame, *later_frames], MAX_DELAY_FRAMES)
        matches = [match for match in result.matches if match.objectness >= MIN_MATCH_OBJECTNESS]
        templates = [TrackTemplate.from_match(match, frame) for match in matches]
        templates = self._propagate_templates(templates, later_frames)

        self._prune_tracks(camera)
        new_versions = result.memory.descriptor_versions.items() - camera.descriptor_versions.items()
        camera.descriptor_versions = result.memory.descriptor_versions
        for track in camera.tracks:
            track.stale_object_ids.update(object_id for object_id, _ in new_versions)

        match_boxes = np.array([template.box for template in templates])
        assignments = associate_matches(camera.tracks, matches, match_boxes, self.config.delta)
        for track in camera.tracks:
            if track not in assignments.values():
                track.mark_missed(camera.time)
                if any(boxes.compute_iou(box, track.template.box) > REPLACEMENT_IOU for box in match_boxes):
                    track.is_replaced = True
        for index, (match, template) in enumerate(zip(matches, templates, strict=True)):
            if index in assignments:
                assignments[index].add_match(match, template, camera.time, self.config)
            elif match.objectness >= MIN_UNKNOWN_OBJECTNESS:
                camera.tracks.append(Track(next(self._track_ids), match, template, camera.time, self.config))
        return _collect_summaries(camera, frame)

    def _prune_tracks(self, camera: _CameraState) -> None:
        # Keep tracks matched by the last inference, since a static scene may exceed `lost_seconds` between inferences.
        tracks = [
            track
            for track in camera.tracks
            if track.is_matched or camera.time - track.last_match_time <= self.config.lost_seconds
        ]
        tracks.sort(key=lambda track: -track.last_match_time)
        camera.tracks = tracks[: 1 if self.config.whole_frame else MAX_TRACK_COUNT]


def _collect_summaries(camera: _CameraState, frame: FrameInfo) -> list[TrackSummary]:
    summaries = []
    for track in camera.tracks:
        if track.is_matched and camera.time - track.last_summary_time >= SUMMARY_INTERVAL_SECONDS:
            track.last_summary_time = camera.time
            summaries.append(
                TrackSummary(
                    track.id, frame.camera, frame.sequence, frame.stamp, track.match, track.label, track.hit_count
                )
            )
    return summaries


def _should_report(track: Track, time: float) -> bool:
    template = track.template
    in_frame_area = boxes.compute_intersection_area(template.box, _NORMALIZED_FRAME_BOX)
    if in_frame_area < MIN_IN_FRAME_FRACTION * boxes.compute_areas(template.box):
        return False
    if track.is_matched:
        is_object = track.label is not None or track.objectness >= MIN_UNKNOWN_OBJECTNESS
        return is_object and template.visible_fraction >= MIN_VISIBLE_FRACTION
    return (
        track.label is not None
        and not track.is_replaced
        and track.hit_count >= MIN_HITS_TO_COAST
        and time - track.first_miss_time < COAST_SECONDS
        and template.visible_fraction >= MIN_COASTING_VISIBLE_FRACTION
    )
