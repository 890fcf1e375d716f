"""NMS across objects. Boxes are xyxy in patch units."""

import numpy as np
import pytest

from insitu_ros.store.detection.nms import compute_suppression_matrix, group_proposals, suppress_enclosing_duplicates
from insitu_ros.store.detection.proposals import Proposal


def make_proposal(box, mask_box=None):
    left, top, right, bottom = 2 * np.array(mask_box or box)
    soft_mask = np.zeros((24, 32), np.float32)
    soft_mask[top:bottom, left:right] = 1
    return Proposal(np.array(box, float), 1.0, soft_mask)


def list_groups(suppression_matrix, priorities):
    groups = group_proposals(np.array(suppression_matrix, bool), np.array(priorities))
    return [(group.kept_index, group.member_indices.tolist()) for group in groups]


@pytest.mark.parametrize(("width", "is_suppressed"), [(6, True), (5, False)])
def test_boxes_suppress_each_other_above_the_iou_threshold(width, is_suppressed):
    # The masks are disjoint, so only the IoU of 0.6 or 0.5 counts.
    proposals = [make_proposal((0, 0, 10, 4), (0, 0, 1, 1)), make_proposal((0, 0, width, 4), (2, 2, 3, 3))]
    assert compute_suppression_matrix(proposals).tolist() == [[True, is_suppressed], [is_suppressed, True]]


def test_an_object_suppresses_its_part_but_not_the_reverse():
    proposals = [make_proposal((0, 0, 10, 10)), make_proposal((2, 2, 4, 4))]
    assert compute_suppression_matrix(proposals).tolist() == [[True, True], [False, True]]


def test_an_object_inside_the_box_of_another_but_outside_its_mask_is_kept():
    proposals = [make_proposal((0, 0, 10, 10), (0, 0, 10, 5)), make_proposal((2, 6, 4, 8))]
    assert compute_suppression_matrix(proposals).tolist() == [[True, False], [False, True]]


@pytest.mark.parametrize(
    ("object_ids", "is_confident", "expected"),
    [
        ([7, 7], [True, True], [(1, [0, 1])]),
        ([7, 7], [False, True], [(1, [1]), (0, [0])]),
        ([7, 8], [True, True], [(1, [1]), (0, [0])]),
    ],
)
def test_an_object_is_not_named_again_with_its_surroundings(object_ids, is_confident, expected):
    matrix = compute_suppression_matrix([make_proposal((0, 0, 10, 10)), make_proposal((2, 2, 4, 4))])
    suppress_enclosing_duplicates(matrix, object_ids, np.array(is_confident))
    assert list_groups(matrix, [0.6, 0.9]) == expected


def test_a_suppressed_proposal_suppresses_no_other():
    chain = [[1, 1, 0], [1, 1, 1], [0, 1, 1]]
    assert list_groups(chain, [0.9, 0.8, 0.7]) == [(0, [0, 1]), (2, [2])]
    assert list_groups(chain, [0.8, 0.9, 0.7]) == [(1, [0, 1, 2])]


def test_the_lower_index_wins_a_tie():
    assert list_groups(np.ones((40, 40)), [0.5] * 40) == [(0, list(range(40)))]
