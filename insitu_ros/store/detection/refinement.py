"""Runs the refiner, which moves proposals' boxes and masks from the patch grid to the edges in the image.

Boxes and windows here are xyxy as fractions of the frame.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from scipy.special import softmax

from insitu_ros.imaging import boxes
from insitu_ros.imaging.images import get_image_size
from insitu_ros.network.features import REFINER_CROP_CHANNELS, REFINER_CROP_SIZE
from insitu_ros.network.runtime.factory import Runner
from insitu_ros.store.detection.proposals import FrameFeatures, Proposal

CROP_SCALE = 1.6  # crop side over box side, which leaves space for the box to grow

# The scaling of the input channels, with which the refiner was trained.
CONTRAST_OFFSET = 10  # gray levels added to the standard deviation, so that noise in a flat crop is not amplified
MASK_INPUT_SCALE = 2
SIMILARITY_INPUT_SCALE = 3

MIN_REFINED_SIZE_RATIO = 0.1  # of the proposal's width and height; a smaller refined box is discarded
MIN_MASK_SIZE = 4  # pixels a side
MAX_MASK_SIZE = 64
MASK_LOGIT_MARGIN = 1  # pixels this close to the highest logit are always in the mask, so that it is never empty


class RefinedProposal(NamedTuple):
    normalized_box: np.ndarray
    mask: np.ndarray  # boolean, covering the box at a resolution of its own


def crop_image(image: np.ndarray, window: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resample `window` bilinearly to `size`, (width, height). Pixels outside `image` are zero."""
    left, top, right, bottom = (window * np.tile(get_image_size(image), 2)).tolist()
    step_x = (right - left) / size[0]
    step_y = (bottom - top) / size[1]
    transform = np.array([[step_x, 0, left + step_x / 2 - 0.5], [0, step_y, top + step_y / 2 - 0.5]])
    return cv2.warpAffine(image, transform, size, flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)


def compute_crop_windows(normalized_boxes: np.ndarray) -> np.ndarray:
    """Enlarge the boxes by `CROP_SCALE` about their centers. The windows may extend past the frame."""
    margins = boxes.compute_box_sizes(normalized_boxes) * (CROP_SCALE - 1) / 2
    return normalized_boxes + np.concatenate([-margins, margins], -1)


def build_refiner_inputs(frame: FrameFeatures, proposals: Sequence[Proposal], windows: np.ndarray) -> np.ndarray:
    """Return (count, 48, 48, 5) float32: standardized BGR, the soft mask, and the similarity to the proposal."""
    size = (REFINER_CROP_SIZE, REFINER_CROP_SIZE)
    similarity_maps = np.array([proposal.pool_embedding(frame.patches) for proposal in proposals]) @ frame.patches.T
    inputs = np.empty((len(proposals), *size, REFINER_CROP_CHANNELS), np.float32)
    for destination, proposal, similarities, window in zip(inputs, proposals, similarity_maps, windows, strict=True):
        pixels = crop_image(frame.features["half_resolution_image"], window, size)
        mean, std = cv2.meanStdDev(pixels.reshape(-1))
        colors = (pixels - np.float32(mean.item())) * np.float32(1 / (std.item() + CONTRAST_OFFSET))
        mask = crop_image(MASK_INPUT_SCALE * proposal.soft_mask, window, size)
        similarity = crop_image(SIMILARITY_INPUT_SCALE * similarities.reshape(frame.grid_shape), window, size)
        cv2.merge([colors, mask, similarity], destination)
    return inputs


def refine_proposals(
    refiner: Runner, frame: FrameFeatures, proposals: Sequence[Proposal], keep_boxes: bool = False
) -> list[RefinedProposal]:
    """With `keep_boxes`, only the masks are refined."""
    if not proposals:
        return []
    normalized_boxes = np.array([proposal.normalized_box for proposal in proposals])
    windows = compute_crop_windows(normalized_boxes)
    outputs = refiner(build_refiner_inputs(frame, proposals, windows))
    window_origins = np.tile(windows[:, :2], 2)
    window_sizes = np.tile(boxes.compute_box_sizes(windows), 2)

    if not keep_boxes:
        # Each side is the expectation of its distribution over positions in the window.
        bin_centers = (np.arange(REFINER_CROP_SIZE // 2) + 0.5) * 2 / REFINER_CROP_SIZE
        refined_boxes = np.clip(window_origins + softmax(outputs["sides"], 2) @ bin_centers * window_sizes, 0, 1)
        min_sizes = MIN_REFINED_SIZE_RATIO * boxes.compute_box_sizes(normalized_boxes)
        is_valid = (boxes.compute_box_sizes(refined_boxes) > min_sizes).all(1, keepdims=True)
        normalized_boxes = np.where(is_valid, refined_boxes, normalized_boxes)

    half_resolution_size = get_image_size(frame.features["half_resolution_image"])
    pixel_sizes = boxes.compute_box_sizes(normalized_boxes) * half_resolution_size * 2
    mask_sizes = np.clip(pixel_sizes, MIN_MASK_SIZE, MAX_MASK_SIZE).astype(int).tolist()
    boxes_in_windows = (normalized_boxes - window_origins) / window_sizes
    results = []
    for index, (width, height) in enumerate(mask_sizes):
        logits = crop_image(outputs["mask"][index], boxes_in_windows[index], (width, height))
        results.append(RefinedProposal(normalized_boxes[index], logits >= min(0, logits.max() - MASK_LOGIT_MARGIN)))
    return results
