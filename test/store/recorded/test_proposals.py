"""Decoding of proposal maps. Boxes are xyxy in patch units."""

import math

import numpy as np
import pytest
from scipy.special import logit

from insitu_ros.imaging.boxes import compute_iou
from insitu_ros.store.detection.proposals import PEAK_QUERY_COUNT, DensePrediction, FrameFeatures, Proposal

SATURATED_LOGIT = 20


def build_proposal_map(*instances):
    """Return an ideal 12×16 map for (box, predicted IoU) pairs. Later instances occlude earlier ones."""
    proposal_map = np.zeros((12, 16, 9), np.float32)
    proposal_map[..., [0, 5, 6, 7, 8]] = -SATURATED_LOGIT
    for box, predicted_iou in instances:
        for row in range(box[1], box[3]):
            for column in range(box[0], box[2]):
                set_prediction(proposal_map, row, column, box, predicted_iou)
    return proposal_map


def set_prediction(proposal_map, row, column, box, predicted_iou):
    x = column + 0.5
    y = row + 0.5
    distances = [x - box[0], y - box[1], box[2] - x, box[3] - y]
    proposal_map[row, column] = [logit(predicted_iou), *np.log1p(distances), *[SATURATED_LOGIT] * 4]


def decode_boxes(proposal_map, min_predicted_iou=0.3, max_count=10):
    proposals = DensePrediction(proposal_map).decode_proposals(min_predicted_iou, max_count)
    return [tuple(proposal.box.round(3).tolist()) for proposal in proposals]


def test_predicted_boxes_match_a_plain_loop(recording):
    proposal_map = recording["clutter"]["proposal_map"]
    prediction = DensePrediction(proposal_map)
    for index, (row, column) in enumerate(np.ndindex(proposal_map.shape[:2])):
        iou_logit, *log_distances = proposal_map[row, column, :5].tolist()
        left, top, right, bottom = map(math.expm1, log_distances)
        expected = [column + 0.5 - left, row + 0.5 - top, column + 0.5 + right, row + 0.5 + bottom]
        assert prediction.predicted_boxes[index] == pytest.approx(expected, abs=1e-4)
        assert prediction.predicted_iou[index] == pytest.approx(1 / (1 + math.exp(-iou_logit)), abs=1e-6)


def test_each_instance_gives_one_proposal_in_order_of_confidence():
    proposal_map = build_proposal_map(((1, 1, 5, 4), 0.6), ((5, 1, 9, 7), 0.9), ((11, 8, 16, 12), 0.4))
    assert decode_boxes(proposal_map) == [(5, 1, 9, 7), (1, 1, 5, 4), (11, 8, 16, 12)]
    assert decode_boxes(proposal_map, min_predicted_iou=0.5) == [(5, 1, 9, 7), (1, 1, 5, 4)]
    assert decode_boxes(proposal_map, max_count=1) == [(5, 1, 9, 7)]
    assert decode_boxes(proposal_map, min_predicted_iou=0.95) == []


def test_box_voting_trusts_each_patch_on_its_near_side():
    proposal_map = build_proposal_map()
    set_prediction(proposal_map, 4, 2, (2, 2, 11, 7), 0.9)
    set_prediction(proposal_map, 4, 9, (1, 2, 10, 7), 0.8)
    # A weight is (predicted IoU × IoU with the best box)³ / (1 + distance to the side).
    first = 0.9**3
    second = (0.8 * 8 / 10) ** 3
    left = np.average([2, 1], weights=[first / 1.5, second / 9.5])
    right = np.average([11, 10], weights=[first / 9.5, second / 1.5])
    [box] = decode_boxes(proposal_map)
    assert box == pytest.approx((left, 2, right, 7), abs=1e-3)


@pytest.mark.parametrize(("inner_predicted_iou", "expected_count"), [(0.5, 1), (0.8, 2)])
def test_a_nested_box_survives_only_if_it_is_confident(inner_predicted_iou, expected_count):
    proposal_map = build_proposal_map(((1, 1, 11, 11), 0.9), ((4, 4, 6, 6), inner_predicted_iou))
    assert len(decode_boxes(proposal_map)) == expected_count


def test_a_degenerate_box_is_dropped_and_decoding_terminates():
    proposal_map = build_proposal_map(((1, 1, 5, 4), 0.6))
    set_prediction(proposal_map, 8, 8, (8.5, 8.5, 8.5, 8.5), 0.9)
    assert decode_boxes(proposal_map) == [(1, 1, 5, 4)]


def test_a_box_is_clipped_to_the_frame_and_a_huge_distance_does_not_overflow():
    proposal_map = build_proposal_map(((3, 3, 4, 4), 0.9))
    proposal_map[3, 3, 1:5] = 1000
    with np.errstate(over="raise"):
        assert decode_boxes(proposal_map) == [(0, 0, 16, 12)]


def test_a_mask_has_row_major_cells_and_excludes_an_occluder():
    proposal_map = build_proposal_map(((2, 1, 10, 7), 0.9), ((8, 5, 10, 7), 0.9))
    proposal_map[1, 2, 6] = -SATURATED_LOGIT  # the top right cell of the top left patch
    proposal = DensePrediction(proposal_map).build_proposal(np.array([2.0, 1, 10, 7]), 0.9)
    expected = np.zeros((24, 32), bool)
    expected[2:14, 4:20] = True
    expected[10:14, 16:20] = False
    expected[2, 5] = False
    assert np.array_equal(proposal.soft_mask > 0.5, expected)
    assert proposal.normalized_box == pytest.approx([2 / 16, 1 / 12, 10 / 16, 7 / 12])


def test_pooling_weights_patches_by_their_squared_mask_fraction():
    soft_mask = np.array([[1, 1, 1, 0, 1, 0], [1, 1, 1, 0, 0, 0]], np.float32)
    proposal = Proposal(np.array([0.0, 0, 3, 1]), 1.0, soft_mask)
    assert proposal.mask_fraction.tolist() == [1, 0.5, 0.25]
    assert proposal.inside_indices.tolist() == [0, 1]
    assert proposal.pool_values(np.array([10.0, 20, 1000])) == pytest.approx((10 + 20 / 4) / 1.25, abs=1e-3)


def test_each_recorded_object_has_exactly_one_class_agnostic_proposal(clutter, true_boxes):
    proposed = np.array([proposal.normalized_box for proposal in clutter.class_agnostic_proposals])
    for box in true_boxes.values():
        ious = compute_iou(proposed, box)
        assert (ious > 0.5).sum() == 1
        assert ious.max() > 0.75


def test_objectness_is_high_on_an_object_and_zero_on_the_background(clutter):
    best = clutter.class_agnostic_proposals[0]
    corner = clutter.dense_prediction.build_proposal(np.array([0.0, 0, 2, 2]), 1.0)
    assert clutter.compute_objectness(best) == pytest.approx(best.predicted_iou)
    assert clutter.compute_objectness(corner) == 0


def test_a_peak_that_is_too_weak_for_a_proposal_still_queries_the_index(recording):
    proposal_map = build_proposal_map(((1, 1, 5, 4), 0.9), ((9, 6, 10, 7), 0.2))
    frame = FrameFeatures({"patches": recording["clutter"]["patches"][:12, :16], "proposal_map": proposal_map})
    queries = frame.compute_queries()
    assert queries.shape == (1 + PEAK_QUERY_COUNT, 512)
    assert np.array_equal(queries[0], frame.proposal_embeddings[0])
    assert np.array_equal(queries[1], frame.patches[6 * 16 + 9])
