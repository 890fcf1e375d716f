"""Decodes a proposal map (see `network/features.py`) into proposals with boxes, masks and pooled embeddings.

Boxes are xyxy in patch units. A cell is a quarter of a patch, and masks have one value a cell.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import cv2
import numpy as np
from scipy.special import expit

from insitu_ros.imaging import boxes
from insitu_ros.network.features import DISTANCE_CHANNELS, IOU_CHANNEL, MASK_CHANNELS, dequantize_patches
from insitu_ros.stage_records import Features
from insitu_ros.store.prototypes.template import l2_normalize

CELLS_PER_SIDE = 2  # of a patch
MIN_INSIDE_FRACTION_RATIO = 0.3  # of a proposal's largest mask fraction; patches below it are left out of pooling

MAX_LOG_DISTANCE = 5  # about 150 patches, which exceeds any frame; the limit prevents overflow
MIN_BOX_SIZE = 0.2  # patches; a smaller box is degenerate
VOTING_IOU_THRESHOLD = 0.55  # a patch votes if its box has more IoU than this with the best one
VOTING_WEIGHT_EXPONENT = 3  # concentrates the vote on the most confident patches

# A proposal suppresses the patches whose boxes overlap its best box, those under its mask, and those whose boxes are
# nested with its own and are much less confident, which are parts of the object or include its surroundings.
SUPPRESSION_IOU_THRESHOLD = 0.4
SUPPRESSION_MASK_THRESHOLD = 0.3
NESTED_AREA_RATIO = 0.8  # intersection over the smaller area
NESTED_CONFIDENCE_RATIO = 0.75

# A patch's mask is weighted by the IoU of its own box with the proposal's, on a linear ramp.
MASK_RAMP_START_IOU = 0.15
MASK_RAMP_IOU_WIDTH = 0.25
MIN_MASK_WEIGHT = 0.02  # so that no mask is empty

MIN_CLASS_AGNOSTIC_PREDICTED_IOU = 0.35
MAX_CLASS_AGNOSTIC_PROPOSALS = 24  # in a frame
PEAK_QUERY_COUNT = 8  # single patches that query the index, in addition to the proposals


@dataclass(frozen=True, eq=False)
class Proposal:
    box: np.ndarray
    predicted_iou: float  # of the box with the true box
    soft_mask: np.ndarray  # (2 × rows, 2 × columns) over the whole frame, from 0 to 1

    @cached_property
    def mask_fraction(self) -> np.ndarray:
        """(rows × columns,): the fraction of each patch that the mask covers."""
        return cv2.resize(self.soft_mask, self._grid_size, interpolation=cv2.INTER_AREA).ravel()

    @cached_property
    def inside_indices(self) -> np.ndarray:
        """The flat indices of the patches that belong to the proposal. There is at least one."""
        return np.flatnonzero(self.mask_fraction >= MIN_INSIDE_FRACTION_RATIO * self.mask_fraction.max())

    @property
    def normalized_box(self) -> np.ndarray:
        """xyxy as fractions of the frame."""
        return self.box / np.tile(self._grid_size, 2)

    @property
    def _grid_size(self) -> tuple[int, int]:
        height, width = self.soft_mask.shape
        return width // CELLS_PER_SIDE, height // CELLS_PER_SIDE

    def pool_values(self, values: np.ndarray) -> np.ndarray:
        """Average `values`, (rows × columns, ...), weighted by the squared mask fraction."""
        weights = self.mask_fraction[self.inside_indices] ** 2 + 1e-6
        return weights @ values[self.inside_indices] / weights.sum()

    def pool_embedding(self, patches: np.ndarray) -> np.ndarray:
        return l2_normalize(self.pool_values(patches))


@lru_cache(16)
def _compute_patch_centers(row_count: int, column_count: int) -> np.ndarray:
    """Return (rows × columns, 4) float32: each patch's center as a box of zero size."""
    y, x = np.indices((row_count, column_count), np.float32).reshape(2, -1) + 0.5
    return np.stack([x, y, x, y], 1)


class DensePrediction:
    """Each patch's prediction for the object that it lies on. Per-patch arrays are flat, in row-major order."""

    def __init__(self, proposal_map: np.ndarray) -> None:
        self.row_count, self.column_count, channel_count = proposal_map.shape
        predictions = proposal_map.reshape(-1, channel_count).astype(np.float32, copy=False)
        self.predicted_iou = expit(predictions[:, IOU_CHANNEL])
        self._mask_logits = predictions.reshape(proposal_map.shape)[..., MASK_CHANNELS]
        self._centers = _compute_patch_centers(self.row_count, self.column_count)
        self._distances_plus_one = np.exp(np.minimum(predictions[:, DISTANCE_CHANNELS], MAX_LOG_DISTANCE))
        side_directions = np.array([-1, -1, 1, 1], np.float32)
        self.predicted_boxes = self._centers + (self._distances_plus_one - 1) * side_directions

    def decode_proposals(self, min_predicted_iou: float, max_count: int) -> list[Proposal]:
        """Apply greedy NMS with box voting. The proposals are in descending order of predicted IoU."""
        patch_indices = np.flatnonzero(self.predicted_iou >= min_predicted_iou)
        predicted_boxes = self.predicted_boxes[patch_indices]
        predicted_areas = boxes.compute_areas(predicted_boxes)
        confidences = self.predicted_iou[patch_indices]  # a copy, in which suppressed patches are set to 0
        cell_x, cell_y = self._centers[patch_indices, :2].T.astype(int) * CELLS_PER_SIDE

        proposals: list[Proposal] = []
        while len(proposals) < max_count and confidences.any():
            best = confidences.argmax()
            ious = boxes.compute_iou(predicted_boxes, predicted_boxes[best])
            ious[best] = 1  # even if its area is zero
            is_voter = (ious > VOTING_IOU_THRESHOLD) & (confidences > 0)
            box = self._vote_on_box(patch_indices[is_voter], (confidences * ious)[is_voter])
            proposal = self.build_proposal(box, float(confidences[best]))
            if boxes.compute_box_sizes(proposal.box).min() > MIN_BOX_SIZE:
                proposals.append(proposal)

            is_overlapping = ious > SUPPRESSION_IOU_THRESHOLD
            is_masked = proposal.soft_mask[cell_y, cell_x] > SUPPRESSION_MASK_THRESHOLD
            smaller_areas = np.minimum(predicted_areas, boxes.compute_areas(box))
            is_nested = boxes.compute_intersection_area(predicted_boxes, box) > NESTED_AREA_RATIO * smaller_areas
            is_weak = confidences < NESTED_CONFIDENCE_RATIO * confidences[best]
            confidences[is_overlapping | is_masked | (is_nested & is_weak)] = 0
        return proposals

    def _vote_on_box(self, patch_indices: np.ndarray, confidences: np.ndarray) -> np.ndarray:
        # A patch predicts a near side of the box more precisely than a far one.
        voting_weights = confidences[:, None] ** VOTING_WEIGHT_EXPONENT / self._distances_plus_one[patch_indices]
        return (self.predicted_boxes[patch_indices] * voting_weights).sum(0) / voting_weights.sum(0)

    def build_proposal(self, box: np.ndarray, predicted_iou: float) -> Proposal:
        """Clip `box` to the frame, and assemble its mask from the patches inside it that predict a similar box."""
        box = np.clip(box, 0, (self.column_count, self.row_count, self.column_count, self.row_count))
        left, top = np.minimum(box[:2].astype(int), (self.column_count - 1, self.row_count - 1))
        right, bottom = np.maximum(np.ceil(box[2:]).astype(int), (left + 1, top + 1))
        window = np.s_[top:bottom, left:right]

        ious = boxes.compute_iou(self.predicted_boxes.reshape(self.row_count, self.column_count, 4)[window], box)
        mask_weights = np.clip((ious - MASK_RAMP_START_IOU) / MASK_RAMP_IOU_WIDTH, MIN_MASK_WEIGHT, 1)
        cells = expit(self._mask_logits[window]) * mask_weights[..., None]

        # Pixel shuffle: axes 1 and 3 are a cell's row and column within its patch.
        soft_mask = np.zeros((self.row_count, CELLS_PER_SIDE, self.column_count, CELLS_PER_SIDE), np.float32)
        cells = cells.reshape(bottom - top, right - left, CELLS_PER_SIDE, CELLS_PER_SIDE)
        soft_mask[top:bottom, :, left:right] = cells.swapaxes(1, 2)
        return Proposal(box, predicted_iou, soft_mask.reshape(CELLS_PER_SIDE * self.row_count, -1))


class FrameFeatures:
    """One frame's features, dequantized, with its class-agnostic proposals."""

    def __init__(self, features: Features) -> None:
        self.features = features
        self.patches = dequantize_patches(features)
        self.dense_prediction = DensePrediction(features["proposal_map"])
        proposals = self.dense_prediction.decode_proposals(
            MIN_CLASS_AGNOSTIC_PREDICTED_IOU, MAX_CLASS_AGNOSTIC_PROPOSALS
        )
        self.class_agnostic_proposals = proposals
        self.proposal_embeddings = [proposal.pool_embedding(self.patches) for proposal in proposals]
        self.proposal_boxes = np.array([proposal.box for proposal in proposals]).reshape(-1, 4)
        self.predicted_ious = np.array([proposal.predicted_iou for proposal in proposals])

    @property
    def grid_shape(self) -> tuple[int, int]:
        """(rows, columns) of patches."""
        return self.dense_prediction.row_count, self.dense_prediction.column_count

    def compute_objectness(self, proposal: Proposal) -> float:
        """Return the highest product of a class-agnostic proposal's predicted IoU and its IoU with `proposal`."""
        return (self.predicted_ious * boxes.compute_iou(self.proposal_boxes, proposal.box)).max(initial=0)

    def compute_queries(self) -> np.ndarray:
        """Return (count, 512) queries for the index.

        They are the proposals' embeddings, and then the patches at the highest local maxima of predicted IoU outside
        the proposals, in case an object has no proposal.
        """
        remaining = self.dense_prediction.predicted_iou.copy()
        for proposal in self.class_agnostic_proposals:
            remaining[proposal.inside_indices] = 0
        remaining = remaining.reshape(self.grid_shape)
        is_peak = remaining == cv2.dilate(remaining, np.ones((3, 3)))
        peak_indices = np.argsort(-np.where(is_peak, remaining, 0).ravel())[:PEAK_QUERY_COUNT]
        return np.vstack([*self.proposal_embeddings, self.patches[peak_indices]])
