"""Non-maximum suppression across the proposals of all objects, so that each instance in a frame gives one match."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from insitu_ros.imaging import boxes
from insitu_ros.store.detection.proposals import Proposal

NMS_IOU_THRESHOLD = 0.55
PART_OVERLAP_RATIO = 0.7  # a proposal with more of its mask inside another's mask is a part of that one


class ProposalGroup(NamedTuple):
    """The proposals of one instance."""

    kept_index: int
    member_indices: np.ndarray  # ascending, including `kept_index`


def compute_suppression_matrix(proposals: Sequence[Proposal]) -> np.ndarray:
    """Return (count, count) booleans: [i, j] is set if j has a similar box to i, or is a part of i."""
    proposal_boxes = np.array([proposal.box for proposal in proposals])
    masks = np.array([proposal.mask_fraction for proposal in proposals])
    is_overlapping = boxes.compute_iou(proposal_boxes[:, None], proposal_boxes) > NMS_IOU_THRESHOLD
    is_part = masks @ masks.T > PART_OVERLAP_RATIO * (masks**2).sum(1)
    return is_overlapping | is_part | np.eye(len(proposals), dtype=bool)


def suppress_enclosing_duplicates(
    suppression_matrix: np.ndarray, object_ids: Sequence[int], is_confident: np.ndarray
) -> None:
    """Let a proposal also suppress a confident one of the same object that encloses it. The matrix is modified.

    Otherwise an object would be reported a second time, together with its surroundings. `object_ids` and
    `is_confident` describe the leading proposals, and the remaining ones are class-agnostic.
    """
    count = len(object_ids)
    block = suppression_matrix[:count, :count]
    block |= block.T & np.equal.outer(object_ids, object_ids) & is_confident


def group_proposals(suppression_matrix: np.ndarray, priorities: np.ndarray) -> list[ProposalGroup]:
    """Apply greedy NMS in descending order of priority. Each proposal ends in exactly one group."""
    groups = []
    is_remaining = np.ones(len(priorities), bool)
    for index in np.argsort(-priorities, kind="stable"):
        if is_remaining[index]:
            member_indices = np.flatnonzero(suppression_matrix[index] & is_remaining)
            is_remaining[member_indices] = False
            groups.append(ProposalGroup(int(index), member_indices))
    return groups
