"""Builds the public `Detection` records."""

from collections.abc import Iterable, Mapping

import numpy as np

from insitu_ros.imaging.images import resize_mask
from insitu_ros.records import Box, Detection
from insitu_ros.stage_records import FrameInfo, Label, MatchResult
from insitu_ros.tracking.position import estimate_position

MIN_UNKNOWN_OBJECTNESS = 0.5  # from which a region without a name is reported as unknown


def build_detection(
    box: Box,
    mask: np.ndarray,
    label: Label | None,
    scores: Mapping[Label, float],
    track_id: int | None = None,
    observed: bool = True,
) -> Detection:
    """`mask` spans the box at any resolution. Without a `label`, the best rejected name is the runner-up."""
    runner_up = max((other for other in scores if other != label), key=scores.__getitem__, default=None)
    runner_up_score = scores[runner_up] if runner_up else 0.0
    return Detection(
        name=label.name if label else None,
        kind=label.kind if label else "unknown",
        score=scores.get(label, 0.0) if label else runner_up_score,
        box=box,
        mask=resize_mask(mask, box[2:]),
        track_id=track_id,
        runner_up=runner_up.name if runner_up else None,
        runner_up_score=runner_up_score,
        observed=observed,
    )


def finalize_detections(detections: Iterable[Detection], frame_info: FrameInfo) -> list[Detection]:
    """Add positions, and sort: named detections by descending score, and then the unknown ones."""
    positioned = [estimate_position(detection, frame_info) for detection in detections]
    return sorted(positioned, key=lambda detection: (detection.kind == "unknown", -detection.score))


def build_unfiltered_detections(result: MatchResult, min_score: float) -> list[Detection]:
    """Return one frame's detections without temporal filtering."""
    detections = []
    for match in result.matches:
        scores = dict(match.candidates)
        label = next((label for label, score in scores.items() if score >= min_score), None)
        if label or match.objectness >= MIN_UNKNOWN_OBJECTNESS:
            detections.append(build_detection(match.box, match.mask, label, scores))
        if label is None:
            continue
        for alternative, score in scores.items():
            # An alternative name is right only if the winner is wrong.
            probability = min(score, scores[label]) * (1 - scores[label])
            if alternative != label and probability >= min_score:
                alternative_scores = {**scores, alternative: probability}
                detections.append(build_detection(match.box, match.mask, alternative, alternative_scores))
    return finalize_detections(detections, result.frame_info)
