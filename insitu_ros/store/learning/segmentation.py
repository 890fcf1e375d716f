"""Segments the demonstrated object in each keyframe, excluding the hand, the table and the background."""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import cv2
import numpy as np

from insitu_ros.errors import NothingShown
from insitu_ros.imaging import boxes
from insitu_ros.imaging.images import decode_image_bytes, get_image_size
from insitu_ros.stage_records import Features
from insitu_ros.store.detection.detector import InstanceDetector
from insitu_ros.store.detection.proposals import CELLS_PER_SIDE, DensePrediction, FrameFeatures, Proposal
from insitu_ros.store.detection.refinement import refine_proposals
from insitu_ros.store.learning.keyframe_selection import Clip, ClipFrame, count_distinct_views, select_keyframes
from insitu_ros.store.learning.saliency import SaliencyEstimator
from insitu_ros.store.persistence.keyframe import Keyframe, paste_mask
from insitu_ros.store.prototypes.descriptor import MaskedPatches, fit_template_to_views
from insitu_ros.store.prototypes.extractor import DescriptorExtractor
from insitu_ros.store.prototypes.template import append_competitor_margins, compute_similarity_maps

# The initial proposal. Proposals in other frames support it in proportion to a linear ramp of their cosine.
MIN_SALIENCY = 0.1
SUPPORT_RAMP_START = 0.2
SUPPORT_RAMP_WIDTH = 0.5
AMBIGUOUS_SALIENCY_RATIO = 0.6  # in a static scene, a separate region this salient makes the choice ambiguous

# A user's box. If the networks segment little of it, the inscribed ellipse is added to the mask.
MIN_MASK_TO_ELLIPSE_RATIO = 0.3  # of their areas
ELLIPSE_PADDING = 0.25  # patches added to each semi-axis, so that a tiny box covers a cell
ELLIPSE_EDGE_SLOPE = 3  # the mask falls from 1 to 0 over the outer third of the radius

# Propagation to the other frames.
TEMPLATE_REFIT_RATIO = 1.6  # the template is refitted when the number of segmented frames has grown by this factor
MIN_LOCATED_PREDICTED_IOU = 0.15
MAX_LOCATED_PROPOSALS = 4  # in a frame
FULL_MATCH_SIMILARITY = 0.7  # cosine from which appearance no longer raises the propagation score
MIN_PROPAGATION_SCORE = 0.12
# In a video, the score is scaled by the first value, plus the second times a Gaussian of displacement and growth.
MIN_CONTINUITY_FACTOR = 0.15
CONTINUITY_FACTOR_GAIN = 0.85
DISPLACEMENT_SIZE_OFFSET = 0.05  # fraction of the frame added to the box's size, so that a small box may move too
LOG_AREA_RATIO_FALLOFF = 3  # the squared logarithm at which the Gaussian falls to 1/e


class Segmentation(NamedTuple):
    keyframes: list[Keyframe]
    features: dict[bytes, Features]  # the results of `embed_scenes`, by `Keyframe.jpeg`


def segment_demonstration(
    frames: Iterable[ClipFrame],
    extractor: DescriptorExtractor,
    detector: InstanceDetector | None,
    *,
    live: bool,
    require_object: bool,
) -> Segmentation:
    """Select a demonstration's keyframes, and give each a mask of the object.

    `live` frames are keyframes already, and each is embedded while the next is awaited. If there is no box and no
    salient object, `require_object` raises NothingShown, and otherwise whole frames are kept. `detector` is None for a
    whole-frame model, whose masks are the boxes or the whole frames.
    """
    is_video = True
    if not live:
        frames, is_video = select_keyframes(frames)
    if detector is None:
        all_frames = list(frames)
        boxed_frames = [frame for frame in all_frames if frame.box is not None]
        keyframes = [_build_unsegmented_keyframe(frame) for frame in boxed_frames or all_frames]
        return Segmentation(keyframes, {})

    clip_frames, features = _embed_frames(frames, extractor, has_boxes=not live and _has_boxes(frames))
    segmenter = ForegroundSegmenter(Clip(clip_frames, is_video), features, detector, extractor.moments)
    return Segmentation(segmenter.segment_keyframes(require_object), features)


def _has_boxes(frames: Iterable[ClipFrame]) -> bool:
    return any(frame.box is not None for frame in frames)


def _embed_frames(
    frames: Iterable[ClipFrame], extractor: DescriptorExtractor, has_boxes: bool
) -> tuple[list[ClipFrame], dict[bytes, Features]]:
    """Consume `frames` while a worker thread embeds them. `has_boxes` is what is known before the first frame."""
    received = []
    futures: dict[bytes, Future[list[Features]]] = {}
    executor = ThreadPoolExecutor(1)
    try:
        for frame in frames:
            received.append(frame)
            has_boxes = has_boxes or frame.box is not None
            if frame.jpeg not in futures:
                # The decoded JPEG is embedded, so that the stored keyframe gives the same features later.
                images = [decode_image_bytes(frame.jpeg)]
                futures[frame.jpeg] = executor.submit(extractor.embed_scenes, images, is_unprompted=not has_boxes)
        return received, {jpeg: future.result()[0] for jpeg, future in futures.items()}
    finally:
        executor.shutdown(cancel_futures=True)


class ForegroundSegmenter:
    """Starts from the user's boxes or the most salient proposal, and propagates the mask to the other frames.

    Proposals are held in dictionaries by the index of their frame in the clip.
    """

    def __init__(
        self, clip: Clip, features: Mapping[bytes, Features], detector: InstanceDetector, moments: np.ndarray
    ) -> None:
        self._clip = clip
        self._detector = detector
        self._moments = moments
        self._has_boxes = _has_boxes(clip.frames)
        self._frame_features = [FrameFeatures(features[frame.jpeg]) for frame in clip.frames]
        self._saliency = SaliencyEstimator(clip, self._frame_features)
        self._template = np.zeros(0)
        self._template_frame_count = 0

    def segment_keyframes(self, require_object: bool) -> list[Keyframe]:
        """Return the keyframes in the order in which they were segmented, so the most reliable one is first."""
        frames = self._clip.frames
        proposals = self._segment_boxes() if self._has_boxes else self._select_initial_proposal(require_object)
        if not proposals:
            return [_build_unsegmented_keyframe(frame) for frame in frames]

        missed_indices = []
        for index in _order_by_distance(list(proposals), len(frames)):
            proposal = self._propagate_mask(proposals, index)
            if proposal is None:
                missed_indices.append(index)
            else:
                proposals[index] = proposal
        keyframes = [self._build_keyframe(index, proposal) for index, proposal in proposals.items()]
        if not (self._clip.is_video or self._has_boxes or require_object):
            # Each photo was taken to show the object, so one in which segmentation failed is kept whole.
            keyframes += [_build_unsegmented_keyframe(frames[index]) for index in missed_indices]
        return keyframes

    def _select_initial_proposal(self, require_object: bool) -> dict[int, Proposal]:
        """Return the most salient proposal that recurs across the frames, if there is one."""
        candidates = []
        for index, frame_features in enumerate(self._frame_features):
            candidates += [(index, proposal) for proposal in frame_features.class_agnostic_proposals]
            moving_region = self._saliency.propose_moving_region(index)
            if moving_region is not None:
                candidates.append((index, moving_region))

        if candidates:
            saliencies = np.array(
                [proposal.predicted_iou * self._saliency.compute_saliency(i, proposal) for i, proposal in candidates]
            )
            clip_saliencies = self._compute_clip_saliencies(candidates, saliencies)
            best = int((clip_saliencies * np.sqrt(saliencies)).argmax())
            if require_object and self._is_ambiguous(candidates, saliencies, best):
                raise NothingShown(
                    "Several objects are in view and none of them moved. Move the object, or give a box."
                )
            if clip_saliencies[best] >= MIN_SALIENCY:
                index, proposal = candidates[best]
                return {index: proposal}
        if require_object:
            raise NothingShown(
                "No object was shown. Hold it up and turn it, or keep it in the middle of the image, or give a box."
            )
        return {}

    def _compute_clip_saliencies(
        self, candidates: Sequence[tuple[int, Proposal]], saliencies: np.ndarray
    ) -> np.ndarray:
        """Return, for each candidate, the mean over frames of the best saliency of a similar proposal."""
        frame_indices = np.array([index for index, _ in candidates])
        embeddings = self._pool_embeddings(candidates)
        support = np.clip((embeddings @ embeddings.T - SUPPORT_RAMP_START) / SUPPORT_RAMP_WIDTH, 0, 1) * saliencies
        support_by_frame = [support[:, frame_indices == index].max(1) for index in set(frame_indices)]
        return np.sum(support_by_frame, 0) / len(self._clip.frames)

    def _is_ambiguous(self, candidates: Sequence[tuple[int, Proposal]], saliencies: np.ndarray, best: int) -> bool:
        """Return whether the scene is static, and a separate region is nearly as salient as the best candidate."""
        if saliencies[best] < MIN_SALIENCY or count_distinct_views(frame.image for frame in self._clip.frames) != 1:
            return False
        best_index, best_proposal = candidates[best]
        return any(
            index == best_index
            and boxes.compute_intersection_area(proposal.box, best_proposal.box) == 0
            and saliency > AMBIGUOUS_SALIENCY_RATIO * saliencies[best]
            for (index, proposal), saliency in zip(candidates, saliencies, strict=True)
        )

    def _segment_boxes(self) -> dict[int, Proposal]:
        """Segment each box with the proposal head, and again with the locator, using a template from the first pass."""
        user_boxes = {}
        for index, frame in enumerate(self._clip.frames):
            if frame.box is not None:
                row_count, column_count = self._frame_features[index].grid_shape
                user_boxes[index] = frame.box * (column_count, row_count, column_count, row_count)
        class_agnostic_masks = {
            index: self._frame_features[index].dense_prediction.build_proposal(box, 1.0).soft_mask
            for index, box in user_boxes.items()
        }
        first_pass = {index: _build_box_proposal(box, class_agnostic_masks[index]) for index, box in user_boxes.items()}

        proposals = {}
        for index, box in user_boxes.items():
            located_mask = self._locate_object(first_pass, index).build_proposal(box, 1.0).soft_mask
            proposals[index] = _build_box_proposal(box, np.maximum(class_agnostic_masks[index], located_mask))
        return proposals

    def _locate_object(self, proposals: Mapping[int, Proposal], frame_index: int) -> DensePrediction:
        """Run the locator on one frame, with a template that is fitted to `proposals`."""
        if len(proposals) > TEMPLATE_REFIT_RATIO * self._template_frame_count:
            views = [
                MaskedPatches.from_features(self._frame_features[index].features, proposal.mask_fraction)
                for index, proposal in proposals.items()
            ]
            # Rounded to float16, as the template of a stored descriptor is.
            self._template = fit_template_to_views(views, self._moments).astype(np.float16).astype(np.float32)
            self._template_frame_count = len(proposals)
        frame_features = self._frame_features[frame_index]
        similarity_maps = compute_similarity_maps(self._template[None], frame_features.patches)
        [prediction] = self._detector.predict_instance_maps(frame_features, append_competitor_margins(similarity_maps))
        return prediction

    def _propagate_mask(self, proposals: Mapping[int, Proposal], frame_index: int) -> Proposal | None:
        """Find the object in another frame by its appearance and, in a video, by its box in the nearest frame."""
        frame_features = self._frame_features[frame_index]
        nearest_index = min(proposals, key=lambda index: abs(index - frame_index))
        known_embeddings = self._pool_embeddings(proposals.items())

        def score_proposal(proposal: Proposal) -> float:
            similarity = (known_embeddings @ proposal.pool_embedding(frame_features.patches)).max()
            score = proposal.predicted_iou * np.clip(similarity / FULL_MATCH_SIMILARITY, 0, 1) ** 2
            if not self._has_boxes:
                score = score * np.sqrt(self._saliency.compute_saliency(frame_index, proposal))
            if self._clip.is_video:
                score = score * _compute_continuity(proposals[nearest_index].normalized_box, proposal.normalized_box)
            return float(score)

        prediction = self._locate_object(proposals, frame_index)
        located = prediction.decode_proposals(MIN_LOCATED_PREDICTED_IOU, MAX_LOCATED_PROPOSALS)
        best = max(frame_features.class_agnostic_proposals + located, key=score_proposal, default=None)
        if best is None or score_proposal(best) < MIN_PROPAGATION_SCORE:
            return None
        return best

    def _pool_embeddings(self, proposals: Iterable[tuple[int, Proposal]]) -> np.ndarray:
        return np.array([proposal.pool_embedding(self._frame_features[index].patches) for index, proposal in proposals])

    def _build_keyframe(self, frame_index: int, proposal: Proposal) -> Keyframe:
        frame = self._clip.frames[frame_index]
        [(normalized_box, box_mask)] = refine_proposals(
            self._detector.refiner, self._frame_features[frame_index], [proposal], keep_boxes=frame.box is not None
        )
        return _encode_keyframe(frame, normalized_box, box_mask, self._has_boxes)


def _order_by_distance(initial_indices: Sequence[int], frame_count: int) -> list[int]:
    """Order the other frames so that each is the nearest to the initial frames and to those before it."""
    visited = list(initial_indices)
    remaining = [index for index in range(frame_count) if index not in visited]
    while remaining:
        nearest = min(remaining, key=lambda index: min(abs(index - other) for other in visited))
        remaining.remove(nearest)
        visited.append(nearest)
    return visited[len(initial_indices) :]


def _build_box_proposal(box: np.ndarray, soft_mask: np.ndarray) -> Proposal:
    """Return a proposal for a user's box, xyxy in patch units. The box is trusted even where the mask fails."""
    y, x = (np.indices(soft_mask.shape) + 0.5) / CELLS_PER_SIDE
    center_x, center_y = boxes.compute_centers(box)
    semi_axis_x, semi_axis_y = boxes.compute_box_sizes(box) / 2 + ELLIPSE_PADDING
    radius = np.hypot((x - center_x) / semi_axis_x, (y - center_y) / semi_axis_y)
    ellipse = np.clip(ELLIPSE_EDGE_SLOPE * (1 - radius), 0, 1).astype(np.float32)
    if soft_mask.sum() <= MIN_MASK_TO_ELLIPSE_RATIO * ellipse.sum():
        soft_mask = np.maximum(soft_mask, ellipse)
    return Proposal(box, 1.0, soft_mask)


def _compute_continuity(previous_box: np.ndarray, box: np.ndarray) -> np.float64:
    """Return a factor that is 1 for equal normalized boxes, and falls with displacement and change of area."""
    distance = np.linalg.norm(boxes.compute_centers(box) - boxes.compute_centers(previous_box))
    displacement = distance / (boxes.compute_box_sizes(previous_box).max() + DISPLACEMENT_SIZE_OFFSET)
    log_area_ratio = np.log(boxes.compute_areas(box) / boxes.compute_areas(previous_box))
    gaussian = np.exp(-(displacement**2) - log_area_ratio**2 / LOG_AREA_RATIO_FALLOFF)
    return MIN_CONTINUITY_FACTOR + CONTINUITY_FACTOR_GAIN * gaussian


def _build_unsegmented_keyframe(frame: ClipFrame) -> Keyframe:
    """Use the frame's box as the mask, or else the whole frame."""
    normalized_box = np.array([0.0, 0.0, 1.0, 1.0]) if frame.box is None else frame.box
    return _encode_keyframe(frame, normalized_box, np.ones((1, 1), bool), boxed=frame.box is not None)


def _encode_keyframe(frame: ClipFrame, normalized_box: np.ndarray, box_mask: np.ndarray, boxed: bool) -> Keyframe:
    mask = paste_mask(box_mask, normalized_box, get_image_size(frame.image))
    if frame.depth is not None:
        mask = remove_distant_pixels(mask, frame.depth)
    return Keyframe.from_mask(frame.jpeg, mask, boxed=boxed)


def remove_distant_pixels(mask: np.ndarray, depth: np.ndarray) -> np.ndarray:
    """Remove the pixels that lie more than the object's length behind its median depth.

    `depth` is in meters, with 0 for no reading, and covers the same frame as `mask` at any resolution.
    """
    depth = cv2.resize(depth.astype(np.float32), get_image_size(mask), interpolation=cv2.INTER_NEAREST)
    readings = depth[mask & (depth > 0)]
    if not readings.size:
        return mask
    median_depth = np.median(readings)
    _, _, width, height = cv2.boundingRect(mask.astype(np.uint8))
    focal_length = mask.shape[1]  # pixels; this assumes a horizontal field of view of 53°
    object_length = median_depth * max(width, height) / focal_length
    return mask & (depth <= median_depth + object_length)
