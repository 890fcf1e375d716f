"""The detector on a recorded frame: score features, calibration, and the matches after NMS and refinement."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from insitu_ros.imaging.boxes import compute_iou, xywh_to_xyxy
from insitu_ros.network.modules.encoder_network import build_head
from insitu_ros.stage_records import Label
from insitu_ros.store.detection.calibration import predict_probability
from insitu_ros.store.detection.detector import InstanceDetector
from insitu_ros.store.detection.proposals import FrameFeatures, Proposal
from insitu_ros.store.detection.refinement import crop_image, refine_proposals
from insitu_ros.store.detection.score_features import (
    Candidate,
    ScoreFeatures,
    add_competition_features,
    compute_score_features,
)
from insitu_ros.store.prototypes.faiss_index import IndexedObject

FRAME_SIZE = (640, 480)


def create_torch_runner(checkpoint, name, device):
    head = build_head(checkpoint, name)
    return lambda *inputs: {key: value.numpy() for key, value in head(*map(torch.from_numpy, inputs)).items()}


@pytest.fixture(scope="module")
def detector(checkpoint):
    """The shipped locator and refiner, run by torch, which avoids the time of an export."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("insitu_ros.store.detection.detector.create_head_runner", create_torch_runner)
        return InstanceDetector(checkpoint, "cpu")


def find_match(matches, normalized_box):
    """Return the only match that overlaps the box closely."""
    box = normalized_box * np.tile(FRAME_SIZE, 2)
    [match] = [match for match in matches if compute_iou(xywh_to_xyxy(match.box), box) > 0.8]
    return match


def get_confident_names(matches):
    return sorted(match.candidates[0][0].name for match in matches if match.candidates and match.candidates[0][1] > 0.5)


def test_taught_objects_are_named_and_the_untaught_one_is_not(detector, clutter, taught_objects, true_boxes):
    matches = detector.detect_instances(clutter, taught_objects, FRAME_SIZE)
    assert get_confident_names(matches) == ["cereal box", "red mug", "rubber duck"]
    for item in taught_objects:
        assert find_match(matches, true_boxes[item.label.name]).candidates[0][0] == item.label
    assert find_match(matches, true_boxes["soup can"]).objectness > 0.5


def test_an_empty_memory_gives_the_class_agnostic_proposals(detector, clutter, true_boxes):
    matches = detector.detect_instances(clutter, [], FRAME_SIZE)
    assert [find_match(matches, box).candidates for box in true_boxes.values()] == [()] * 4


def test_a_frame_without_proposals_gives_no_matches(detector, clutter):
    features = clutter.features | {"proposal_map": np.full_like(clutter.features["proposal_map"], -10)}
    assert detector.detect_instances(FrameFeatures(features), [], FRAME_SIZE) == []


def test_classify_box_returns_the_labels_of_the_match_at_the_box(detector, clutter, taught_objects, true_boxes):
    assert detector.classify_box(clutter, taught_objects, true_boxes["rubber duck"])[0][0].name == "rubber duck"
    assert detector.classify_box(clutter, taught_objects, np.array([0, 0, 0.1, 0.1])) == ()


def test_a_correction_removes_the_name_from_that_region(detector, clutter, taught_objects, true_boxes):
    mug, *others = taught_objects
    match = find_match(detector.detect_instances(clutter, taught_objects, FRAME_SIZE), true_boxes["red mug"])
    corrected = replace(mug, descriptor=replace(mug.descriptor, negative_embeddings=match.embedding[None]))
    matches = detector.detect_instances(clutter, [corrected, *others], FRAME_SIZE)
    assert get_confident_names(matches) == ["cereal box", "rubber duck"]


def test_a_discovered_duplicate_does_not_change_a_taught_score(detector, clutter, taught_objects, true_boxes):
    duplicate = IndexedObject(Label(9, "object_9", "discovered"), taught_objects[0].descriptor)
    [(label, score), *_] = detector.classify_box(clutter, taught_objects, true_boxes["red mug"])
    candidates = detector.classify_box(clutter, [duplicate, *taught_objects], true_boxes["red mug"])
    assert candidates[0] == (label, pytest.approx(score, abs=1e-4))
    assert candidates[1][0] == duplicate.label


@pytest.mark.parametrize(("min_score", "expected_kind"), [(0.3, "taught"), (0.4, "taught"), (0.5, "discovered")])
def test_a_taught_object_outranks_a_discovered_one_from_min_score_on(
    detector, clutter, taught_objects, true_boxes, monkeypatch, min_score, expected_kind
):
    def score_by_kind(candidates):
        return np.array([0.4 if item.indexed_object.label.kind == "taught" else 0.9 for item in candidates])

    monkeypatch.setattr(detector, "score_candidates", score_by_kind)
    objects = [taught_objects[0], IndexedObject(Label(9, "object_9", "discovered"), taught_objects[0].descriptor)]
    [(label, _), _] = detector.classify_box(clutter, objects, true_boxes["red mug"], min_score)
    assert label.kind == expected_kind


def test_the_refiner_moves_displaced_boxes_towards_the_objects(detector, clutter, true_boxes):
    proposed = np.array([proposal.normalized_box for proposal in clutter.class_agnostic_proposals])
    for true_box in true_boxes.values():
        proposal = clutter.class_agnostic_proposals[compute_iou(proposed, true_box).argmax()]
        displaced = replace(proposal, box=proposal.box + 0.5)
        [refined] = refine_proposals(detector.refiner, clutter, [displaced])
        [kept] = refine_proposals(detector.refiner, clutter, [displaced], keep_boxes=True)
        assert compute_iou(refined.normalized_box, true_box) > compute_iou(displaced.normalized_box, true_box) + 0.05
        assert np.array_equal(kept.normalized_box, displaced.normalized_box)
        assert 0.4 < refined.mask.mean() < 1


def test_crop_image_is_aligned_to_pixels_and_pads_with_zeros():
    image = np.arange(1, 33, dtype=np.float32).reshape(4, 8)
    assert np.array_equal(crop_image(image, np.array([0.25, 0.5, 0.75, 1]), (4, 2)), image[2:, 2:6])
    assert crop_image(image, np.array([-0.25, 0, 0.25, 0.25]), (4, 1)).tolist() == [[0, 0, 1, 2]]


def test_score_features_match_plain_loops_in_the_calibration_order(clutter, taught_objects):
    def compute_cosine(first, second):
        return first @ second / np.linalg.norm(first) / np.linalg.norm(second)

    descriptor = taught_objects[0].descriptor.convert_dtype(np.float32)
    proposal = clutter.class_agnostic_proposals[0]
    embedding = clutter.proposal_embeddings[0]
    similarity_maps = np.random.default_rng(0).random((len(clutter.patches), 6))
    fractions = proposal.mask_fraction
    inside = [index for index, fraction in enumerate(fractions) if fraction >= 0.3 * fractions.max()]
    roots = clutter.features["color_histograms"].reshape(-1, 48).astype(float)
    histogram = sum(fraction**2 * root**2 for fraction, root in zip(fractions, roots, strict=True))
    colors = [row @ np.sqrt(histogram / histogram.sum()) for row in descriptor.color_histograms]
    views = [view @ embedding for view in descriptor.view_embeddings]
    expected = [
        max(views),
        proposal.predicted_iou,
        math.log(proposal.predicted_iou),
        np.mean(views),
        np.mean([view @ descriptor.template[0] for view in descriptor.view_embeddings]),
        np.mean([max(clutter.patches[index] @ row for index in inside) for row in descriptor.template[2:14]]),
        proposal.predicted_iou,  # the objectness of the best class-agnostic proposal
        math.log(1 + fractions.sum()) / 4,
        *np.average(similarity_maps[inside], 0, fractions[inside] ** 2),
        max(compute_cosine(view[:128], embedding[:128]) for view in descriptor.view_embeddings),
        max(colors),
        np.mean(colors),
        *[0] * 6,
    ]
    score_features = compute_score_features(clutter, proposal, embedding, similarity_maps, descriptor)
    assert list(score_features) == pytest.approx(expected, abs=1e-4)


def test_competition_features_of_overlapping_and_repeated_candidates():
    def make_candidate(indexed_object, left, similarity, predicted_iou):
        proposal = Proposal(np.array([left, 0, left + 4.0, 4]), predicted_iou, np.zeros((2, 2)))
        score_features = ScoreFeatures(similarity, predicted_iou, *[0] * 15)
        return Candidate(indexed_object, proposal, np.array([0.2, 0.4, 0.6]), score_features)

    mug = IndexedObject(Label(1, "mug", "taught"), None)
    cup = IndexedObject(Label(2, "cup", "taught"), None)
    discovered = IndexedObject(Label(3, "object_3", "discovered"), None)
    candidates = [
        make_candidate(mug, 0, similarity=0.8, predicted_iou=0.9),
        make_candidate(cup, 1, similarity=0.6, predicted_iou=0.7),
        make_candidate(discovered, 0, similarity=0.85, predicted_iou=1.0),
        make_candidate(mug, 20, similarity=0.05, predicted_iou=0.2),
    ]
    index_prototypes = np.eye(3)[:, None]  # each embedding has 0.2 to the mug, 0.4 to the cup and 0.6 to the third
    results = add_competition_features(candidates, [mug, cup, discovered], index_prototypes)
    expected = [
        [0, 0.1, 0, 0, 0.4, 0.4 / 6],  # the discovered object counts against neither taught one
        [0.3, 0.5, 0, 0, 0.2, 0.2 / 6],
        [0.05, 0.2, 0, 0, 0.4, 0.6 / 6],
        [0, 0, 0.75, 0.7, 0.4, 0.4 / 6],  # no competitor here, but the mug fits better elsewhere
    ]
    np.testing.assert_allclose([result.score_features[-6:] for result in results], expected, atol=1e-9)


def test_the_calibration_matches_a_plain_loop(checkpoint, detector, clutter, taught_objects):
    weights = checkpoint.get_weights_by_prefix("match_score.")
    assert len(weights["0.weight"]) == len(ScoreFeatures._fields) == 23
    candidates = detector.find_candidates(clutter, taught_objects)
    assert len(candidates) >= 3
    for candidate, score in zip(candidates, detector.score_candidates(candidates), strict=True):
        output = float(weights["1.bias"][0])
        for unit, bias in enumerate(weights["0.bias"]):
            activation = math.tanh(np.dot(candidate.score_features, weights["0.weight"][:, unit]) + bias)
            output += activation * weights["1.weight"][unit, 0]
        assert score == pytest.approx(1 / (1 + math.exp(-output)), abs=1e-5)


def test_a_calibration_with_one_layer_is_a_logistic_regression():
    weights = {"0.weight": np.array([[2.0], [-1.0]]), "0.bias": np.array([math.log(3)])}
    assert predict_probability(weights, np.array([[1.0, 2.0], [-1000, 0]])) == pytest.approx([0.75, 0])
