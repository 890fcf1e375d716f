"""One physical object over time: moving averages of its embedding and scores, its label, and its templates."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from insitu_ros.config import Config
from insitu_ros.imaging import boxes
from insitu_ros.records import Detection
from insitu_ros.stage_records import Label, Match
from insitu_ros.tracking.detections import build_detection
from insitu_ros.tracking.flow_propagation import TrackTemplate

# Moving averages.
GAMMA_RATE_HZ = 30  # `gamma` is the decay per frame at this rate
MAX_DECAY_SECONDS = 0.35  # a longer gap between inferences decays the past no further
OBJECTNESS_WEIGHT_EXPONENT = 4  # so that a half-occluded view has little weight
MAX_SCORED_LABEL_COUNT = 4

# The appearance gate scales with the mean cosine distance between a track and its matches.
INITIAL_COSINE_DISTANCE = 0.1
MIN_COSINE_DISTANCE = 0.06
COSINE_DISTANCE_UPDATE_RATIO = 0.5  # it adapts at this fraction of the embedding's rate

# Naming.
MIN_SCORE_MARGIN = 0.15  # by which a name must beat the next one before a track takes it
LABEL_HYSTERESIS_RATIO = 0.6  # a name is kept down to this fraction of `min_score`, so that it does not flicker

# An object whose colors have changed, but that the network still finds at its position, is rotating.
ROTATION_PHOTOMETRIC_ERROR = 0.6
ROTATION_MIN_IOU = 0.3

# While new matches are much smaller, an older template is kept, to restore the box when an occluder moves away.
OCCLUDED_AREA_RATIO = 0.8
UNOCCLUDED_TEMPLATE_SECONDS = 1.5
MIN_REVEALED_FRACTION = 0.15  # of that template must become visible again before it is reported


class Track:
    """Times are the camera's monotonic time, in seconds."""

    def __init__(self, track_id: int, match: Match, template: TrackTemplate, time: float, config: Config) -> None:
        self.id = track_id
        self.label: Label | None = None
        self.scores: dict[Label, float] = {}
        self.embedding = match.embedding
        self.objectness = 0.0
        self.match = match
        self.hit_count = 0
        self.last_match_time = time
        self.first_miss_time = math.inf  # of the current run of inferences that did not match it
        self.last_summary_time = -math.inf
        self.is_matched = True  # by the last inference
        self.is_replaced = False  # whether a match of another object has taken its position since
        self.stale_object_ids: set[int] = set()  # objects whose descriptors changed, which voids their past scores
        self.latest_template = template
        self.unoccluded_template = template
        self._unoccluded_time = time
        self._unoccluded_visible_fraction = 1.0  # at the last match
        self._mean_cosine_distance = INITIAL_COSINE_DISTANCE
        self._total_weight = 0.0
        self._previous_min_score = config.min_score
        self.add_match(match, template, time, config)

    @property
    def template(self) -> TrackTemplate:
        """The visible part. After an occluder has moved on, that is more than the last match covered."""
        if self.unoccluded_template.visible_fraction > self._unoccluded_visible_fraction + MIN_REVEALED_FRACTION:
            return self.unoccluded_template
        return self.latest_template

    def exceeds_appearance_gate(self, match: Match, delta: float) -> bool:
        cosine_distance = 1 - match.embedding @ self.embedding
        return bool(cosine_distance > delta * max(self._mean_cosine_distance, MIN_COSINE_DISTANCE))

    def add_match(self, match: Match, template: TrackTemplate, time: float, config: Config) -> None:
        """Update the exponential moving averages. They are bias-corrected, so a new track follows its first matches."""
        elapsed_seconds = min(time - self.last_match_time, MAX_DECAY_SECONDS)
        past_weight = self._total_weight * config.gamma ** (GAMMA_RATE_HZ * elapsed_seconds)
        self._total_weight = past_weight + match.objectness**OBJECTNESS_WEIGHT_EXPONENT + 1e-6
        update_weight = 1 - past_weight / self._total_weight
        self._update_scores(dict(match.candidates), update_weight)
        self._update_appearance(match, update_weight)
        self._update_templates(template, time)
        self._update_label(config.min_score)
        self.match = match
        self.last_match_time = time
        self.hit_count += 1
        self.is_matched = True
        self.is_replaced = False

    def mark_missed(self, time: float) -> None:
        if self.is_matched:
            self.first_miss_time = time
        self.is_matched = False

    def apply_label_changes(self, changes: Mapping[Label, Label | None]) -> None:
        """Follow the memory's renames, merges and deletions."""
        scores: dict[Label, float] = {}
        for old_label, score in self.scores.items():
            if new_label := changes.get(old_label, old_label):
                scores[new_label] = max(score, scores.get(new_label, 0))
        self.scores = scores
        if self.label:
            self.label = changes.get(self.label, self.label)

    def to_detection(self, frame_size: tuple[int, int]) -> Detection:
        template = self.template
        box = boxes.xyxy_to_clipped_xywh(template.box * (frame_size * 2), frame_size)
        return build_detection(box, template.visible_mask, self.label, self.scores, self.id, self.is_matched)

    def _update_scores(self, new_scores: dict[Label, float], update_weight: float) -> None:
        scores = {}
        for label in self.scores | new_scores:
            weight = 1 if label.id in self.stale_object_ids else update_weight
            scores[label] = (1 - weight) * self.scores.get(label, 0) + weight * new_scores.get(label, 0)
        self.stale_object_ids.clear()
        self.scores = dict(sorted(scores.items(), key=lambda item: -item[1])[:MAX_SCORED_LABEL_COUNT])

    def _update_appearance(self, match: Match, update_weight: float) -> None:
        if self.hit_count:
            cosine_distance = 1 - float(match.embedding @ self.embedding)
            rate = COSINE_DISTANCE_UPDATE_RATIO * update_weight
            self._mean_cosine_distance += rate * (cosine_distance - self._mean_cosine_distance)
        embedding = (1 - update_weight) * self.embedding + update_weight * match.embedding
        self.embedding = embedding / (np.linalg.norm(embedding) + 1e-9)
        self.objectness += update_weight * (match.objectness - self.objectness)

    def _update_templates(self, template: TrackTemplate, time: float) -> None:
        if (
            self.is_matched
            and self.latest_template.photometric_error > ROTATION_PHOTOMETRIC_ERROR
            and boxes.compute_iou(self.latest_template.full_box, template.full_box) > ROTATION_MIN_IOU
        ):
            template = replace(template, moves_independently=True)
        self.latest_template = template
        unoccluded_area = boxes.compute_areas(self.unoccluded_template.full_box)
        is_occluded = boxes.compute_areas(template.full_box) <= OCCLUDED_AREA_RATIO * unoccluded_area
        if not is_occluded or time - self._unoccluded_time > UNOCCLUDED_TEMPLATE_SECONDS:
            self.unoccluded_template = template
            self._unoccluded_time = time
        self._unoccluded_visible_fraction = self.unoccluded_template.visible_fraction

    def _update_label(self, min_score: float) -> None:
        """Take the best name if it leads by `MIN_SCORE_MARGIN`, or if its competitor passes `min_score` too."""

        def is_accepted_taught(label: Label) -> bool:
            return label.kind == "taught" and self.scores[label] >= min_score

        # Hysteresis does not apply when the user has just raised the threshold.
        keep_score = min_score if min_score > self._previous_min_score else min_score * LABEL_HYSTERESIS_RATIO
        self._previous_min_score = min_score
        best = max(self.scores, key=lambda label: (is_accepted_taught(label), self.scores[label]), default=None)
        if best is not None and self.scores[best] >= min_score:
            competitors = [label for label in self.scores if label != best and label.kind == best.kind == "taught"]
            competitor_score = max((self.scores[label] for label in competitors), default=0)
            if self.scores[best] - competitor_score >= MIN_SCORE_MARGIN or competitor_score >= min_score:
                self.label = best
                return
        if self.label and self.scores.get(self.label, 0) < keep_score:
            self.label = None
