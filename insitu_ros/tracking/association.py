"""Assigns matches to tracks with the Hungarian algorithm."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment

from insitu_ros.imaging import boxes
from insitu_ros.stage_records import Match
from insitu_ros.tracking.track import Track

# Affinity is the IoU plus the terms below. Position separates identical objects. Appearance and name re-identify an
# object that was occluded, or that moved while it was.
MIN_AFFINITY = 0.5
PROXIMITY_WEIGHT = 0.4  # of a Gaussian of the center distance, in box sizes
MIN_BOX_SIZE = 0.002  # in fractions of the frame; avoids a division by zero
NEUTRAL_SIMILARITY = 0.45  # the cosine at which appearance counts neither for nor against a pair
MAX_APPEARANCE_PENALTY = 0.3
LABEL_SCORE_WEIGHT = 0.35  # of the match's score for the track's name
MATCHED_TRACK_BONUS = 0.1  # prefers a track that the last inference matched over a lost one at the same position
MIN_IOU_FOR_BONUS = 0.2
GATE_BYPASS_SCORE = 0.3  # a match with this score for the track's name is exempt from the appearance gate


def associate_matches(
    tracks: Sequence[Track], matches: Sequence[Match], match_boxes: np.ndarray, delta: float
) -> dict[int, Track]:
    """Return the track for each index of `matches` that gets one.

    `match_boxes` is (matches, 4) normalized xyxy, propagated to the newest frame. `delta` is the appearance gate.
    """
    if not tracks or not matches:
        return {}
    track_boxes = np.array([track.template.box for track in tracks])[:, None]
    ious = boxes.compute_iou(track_boxes, match_boxes)
    box_sizes = np.maximum(boxes.compute_box_sizes(track_boxes).max(2), boxes.compute_box_sizes(match_boxes).max(1))
    offsets = boxes.compute_centers(track_boxes) - boxes.compute_centers(match_boxes)
    distances = np.linalg.norm(offsets, axis=2) / (box_sizes + MIN_BOX_SIZE)
    track_embeddings = np.array([track.embedding for track in tracks])
    similarities = track_embeddings @ np.array([match.embedding for match in matches]).T
    match_scores = [dict(match.candidates) for match in matches]
    label_scores = np.array(
        [[scores.get(track.label, 0.0) if track.label else 0.0 for scores in match_scores] for track in tracks]
    )
    is_matched = np.array([track.is_matched for track in tracks])[:, None]

    affinity = (
        ious
        + PROXIMITY_WEIGHT * np.exp(-(distances**2))
        + np.clip(similarities - NEUTRAL_SIMILARITY, -MAX_APPEARANCE_PENALTY, 1)
        + LABEL_SCORE_WEIGHT * label_scores
        + np.where(is_matched & (ious > MIN_IOU_FOR_BONUS), MATCHED_TRACK_BONUS, 0)
    )
    affinity[affinity < MIN_AFFINITY] = 0
    for track_index, match_index in np.argwhere((affinity > 0) & (label_scores < GATE_BYPASS_SCORE)):
        if tracks[track_index].exceeds_appearance_gate(matches[match_index], delta):
            affinity[track_index, match_index] = 0

    pairs = zip(*linear_sum_assignment(affinity, maximize=True), strict=True)
    return {
        int(match_index): tracks[track_index]
        for track_index, match_index in pairs
        if affinity[track_index, match_index]
    }
