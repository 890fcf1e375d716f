"""Estimates which region of a demonstration is the demonstrated object, when the user gives no box."""

from collections.abc import Sequence

import cv2
import numpy as np
from scipy.special import expit

from insitu_ros.imaging import boxes
from insitu_ros.store.detection.proposals import CELLS_PER_SIDE, FrameFeatures, Proposal
from insitu_ros.store.learning.keyframe_selection import Clip, compute_pixel_differences

MOTION_DIFFERENCE = 22  # gray levels
MIN_DIFFERING_FRAME_FRACTION = 0.3  # a pixel is moving if it differs from more than this fraction of the keyframes
MIN_MOVING_PIXEL_FRACTION = 0.003  # below it, the scene is static
UNSTABLE_PIXEL_RANGE = 11  # gray levels over the whole clip
MAX_UNSTABLE_PIXEL_FRACTION = 0.5  # from it on, the camera itself is moving

MOTION_MASK_THRESHOLD = 0.5
MOTION_PROPOSAL_PREDICTED_IOU = 0.25  # lower than that of any class-agnostic proposal

# The square root of the box's fraction of the frame, from which size no longer adds saliency.
FULL_SALIENCY_VIDEO_SIZE = 0.16
FULL_SALIENCY_PHOTO_SIZE = 0.5
# The depth factor rises from the first value by the second, with the fraction of the region that is nearer than the
# frame's median depth.
MIN_DEPTH_FACTOR = 0.6
DEPTH_FACTOR_GAIN = 0.4
# The motion factor rises likewise with the fraction that moves, up to 1.
MIN_MOTION_FACTOR = 0.05
MOTION_FACTOR_GAIN = 2
# The squared distance from the center, in fractions of the frame, at which saliency falls to 1/e.
CENTER_FALLOFF = 0.06
CENTER_FALLOFF_WITH_MOTION = 0.25  # wider, since motion is the stronger signal


class SaliencyEstimator:
    """`frame_features` has an entry for each of the clip's frames."""

    def __init__(self, clip: Clip, frame_features: Sequence[FrameFeatures]) -> None:
        self._clip = clip
        self._frame_features = frame_features
        self._motion_masks = compute_motion_masks(clip)

    def compute_saliency(self, frame_index: int, proposal: Proposal) -> float:
        """Return 0 to 1: high for a region that is central, large, near, moving if anything is, and not a hand."""
        box = proposal.normalized_box
        full_size = FULL_SALIENCY_VIDEO_SIZE if self._clip.is_video else FULL_SALIENCY_PHOTO_SIZE
        size_factor = min(1.0, float(np.sqrt(boxes.compute_areas(box))) / full_size)
        hand_probabilities = expit(self._get_hand_logits(frame_index)).ravel()
        saliency = size_factor * (1 - proposal.pool_values(hand_probabilities))

        depth = self._clip.frames[frame_index].depth
        if depth is not None and (depth > 0).any():
            is_near = (depth > 0) & (depth <= np.median(depth[depth > 0]))
            near_fraction = proposal.pool_values(self._resize_to_grid(frame_index, is_near).ravel())
            saliency *= MIN_DEPTH_FACTOR + DEPTH_FACTOR_GAIN * near_fraction

        squared_offset = np.sum((boxes.compute_centers(box) - 0.5) ** 2)
        if self._motion_masks is None:
            return float(saliency * np.exp(-squared_offset / CENTER_FALLOFF))
        motion = self._resize_to_grid(frame_index, self._motion_masks[frame_index]).ravel()
        motion_factor = min(1.0, MIN_MOTION_FACTOR + MOTION_FACTOR_GAIN * proposal.pool_values(motion))
        return float(saliency * motion_factor * np.exp(-squared_offset / CENTER_FALLOFF_WITH_MOTION))

    def propose_moving_region(self, frame_index: int) -> Proposal | None:
        """Return the largest moving component that is not a hand, in case the proposal head misses the object."""
        if self._motion_masks is None:
            return None
        hand_logits = cv2.resize(self._get_hand_logits(frame_index), None, fx=CELLS_PER_SIDE, fy=CELLS_PER_SIDE)
        motion = self._resize_to_grid(frame_index, self._motion_masks[frame_index], CELLS_PER_SIDE)
        soft_mask = motion * (1 - expit(hand_logits))
        binary_mask = (soft_mask > MOTION_MASK_THRESHOLD).astype(np.uint8)
        label_count, labels, statistics, _ = cv2.connectedComponentsWithStats(binary_mask)
        if label_count < 2:  # label 0 is the background
            return None
        largest = 1 + statistics[1:, cv2.CC_STAT_AREA].argmax()
        box = boxes.xywh_to_xyxy(statistics[largest, :4]) / CELLS_PER_SIDE
        return Proposal(box, MOTION_PROPOSAL_PREDICTED_IOU, np.where(labels == largest, soft_mask, 0))

    def _get_hand_logits(self, frame_index: int) -> np.ndarray:
        return self._frame_features[frame_index].features["hand_logits"].astype(np.float32)

    def _resize_to_grid(self, frame_index: int, mask: np.ndarray, samples_per_side: int = 1) -> np.ndarray:
        row_count, column_count = self._frame_features[frame_index].grid_shape
        size = (column_count * samples_per_side, row_count * samples_per_side)
        return cv2.resize(mask.astype(np.float32), size, interpolation=cv2.INTER_AREA)


def compute_motion_masks(clip: Clip) -> list[np.ndarray] | None:
    """Return a downsampled boolean mask for each frame, or None unless the camera is static and the scene is not."""
    if not clip.is_video:
        return None
    images = [frame.downsampled_image for frame in clip.frames]
    masks = []
    for image in images:
        differs = [compute_pixel_differences(image, other) > MOTION_DIFFERENCE for other in images]
        masks.append(np.mean(differs, 0) > MIN_DIFFERING_FRAME_FRACTION)
    is_unstable = np.ptp(images, axis=0).max(2) > UNSTABLE_PIXEL_RANGE
    if np.mean(masks) > MIN_MOVING_PIXEL_FRACTION and is_unstable.mean() < MAX_UNSTABLE_PIXEL_FRACTION:
        return masks
    return None
