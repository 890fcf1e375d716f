"""Single-frame detection and classification through `Recognizer`, on simulated scenes."""

import cv2
import numpy as np
import pytest

from insitu_ros.config import Config
from insitu_ros.imaging.boxes import compute_iou, xywh_to_xyxy
from insitu_ros.recognizer import Recognizer
from insitu_ros.simulation.scenes import OBJECTS, Clutter, Demonstration

TAUGHT_NAMES = OBJECTS[:3]


def compute_xywh_iou(box_a, box_b):
    return compute_iou(xywh_to_xyxy(box_a), xywh_to_xyxy(box_b))


def compute_mask_iou(instance_a, instance_b, frame_shape):
    """Each instance has a `box`, and a `mask` over that box."""
    masks = np.zeros((2, *frame_shape[:2]), bool)
    for mask, instance in zip(masks, (instance_a, instance_b), strict=True):
        x, y, width, height = instance.box
        mask[y : y + height, x : x + width] = instance.mask
    return masks.all(axis=0).sum() / masks.any(axis=0).sum()


def summarize_detections(detections):
    """Convert to tuples, which compare by value."""
    return [
        (detection.name, detection.kind, detection.box, detection.score, detection.runner_up, detection.mask.tobytes())
        for detection in detections
    ]


def detect_named(recognizer, image, min_score=None):
    return [detection for detection in recognizer.detect(image, min_score) if detection.name]


def assert_similar_but_not_identical(detections_a, detections_b):
    """Expect each taught object in both lists. Equal scores would mean that one configuration ran twice."""
    by_name_a = {detection.name: detection for detection in detections_a}
    by_name_b = {detection.name: detection for detection in detections_b}
    assert by_name_a.keys() == by_name_b.keys() == set(TAUGHT_NAMES)
    for name in TAUGHT_NAMES:
        assert compute_xywh_iou(by_name_a[name].box, by_name_b[name].box) > 0.7
    assert any(by_name_a[name].score != by_name_b[name].score for name in TAUGHT_NAMES)


@pytest.fixture(scope="module")
def soup_can_frames():
    return [shot.image for shot in Demonstration("soup can").film(3, fps=3)]


def test_taught_objects_get_names_boxes_and_masks_and_an_untaught_one_is_unknown(recognizer, clutter_frames):
    for shot in clutter_frames[::10]:
        detections = recognizer.detect(shot.image)
        assert sorted(detection.name for detection in detections if detection.name) == sorted(TAUGHT_NAMES)
        for instance in shot.ground_truth:
            match = max(detections, key=lambda detection: compute_xywh_iou(detection.box, instance.box))
            expected = (instance.name, "taught") if instance.name in TAUGHT_NAMES else (None, "unknown")
            assert (match.name, match.kind) == expected
            assert compute_xywh_iou(match.box, instance.box) > 0.7
            assert compute_mask_iou(match, instance, shot.image.shape) > 0.65


def test_two_identical_instances_are_both_detected(recognizer):
    shot = Clutter(["red mug", "cereal box", "red mug"]).shoot(0)
    detected_boxes = [detection.box for detection in recognizer.detect(shot.image) if detection.name == "red mug"]
    true_boxes = [instance.box for instance in shot.ground_truth if instance.name == "red mug"]
    assert len(detected_boxes) == len(true_boxes) == 2
    for true_box in true_boxes:
        assert max(compute_xywh_iou(box, true_box) for box in detected_boxes) > 0.6


@pytest.mark.parametrize("untaught_names", [(), OBJECTS[3:]], ids=["empty table", "untaught objects"])
def test_scene_without_taught_objects_yields_no_name(recognizer, untaught_names):
    detections = recognizer.detect(Clutter(untaught_names, seed=3).shoot(1).image)
    assert [detection.name for detection in detections] == [None] * len(untaught_names)


# The 4K frame is upscaled, since rendering it is slow.
@pytest.mark.parametrize(("size", "scale"), [((320, 240), 1), ((1280, 720), 1), ((960, 540), 4), ((600, 800), 1)])
def test_boxes_and_masks_are_in_the_pixels_of_the_input_frame(recognizer, size, scale):
    shot = Clutter(TAUGHT_NAMES, size=size).shoot(0)
    frame = cv2.resize(shot.image, None, fx=scale, fy=scale)
    detections_by_name = {detection.name: detection for detection in recognizer.detect(frame)}
    for instance in shot.ground_truth:
        detection = detections_by_name[instance.name]
        _, _, width, height = detection.box
        assert compute_xywh_iou(detection.box, np.multiply(instance.box, scale)) > 0.6
        assert detection.mask.shape == (height, width)


@pytest.mark.parametrize("shape", [(1, 1, 3), (2, 900, 3), (900, 2, 3), (480, 640, 3)])
def test_blank_frame_of_any_shape_has_no_detections(recognizer, shape):
    frame = np.full(shape, 90, np.uint8)
    assert recognizer.detect(frame) == []
    assert recognizer.track(frame) == []
    assert recognizer.classify(frame).kind == "unknown"


def test_lower_min_score_only_appends_weaker_detections(recognizer, clutter_frames):
    confident = detect_named(recognizer, clutter_frames[0].image)
    unfiltered = detect_named(recognizer, clutter_frames[0].image, min_score=0.0)
    assert summarize_detections(unfiltered[: len(confident)]) == summarize_detections(confident)
    assert all(0 <= detection.score < Config.min_score for detection in unfiltered[len(confident) :])


def test_classify_names_a_new_view_and_rejects_an_untaught_object(recognizer):
    for name in TAUGHT_NAMES:
        new_view = Demonstration(name, held=name != "cereal box").shoot(0.5).image
        assert recognizer.classify(new_view).name == name
    untaught_view = Demonstration("soap bottle", seed=4).shoot(0.5).image
    assert recognizer.classify(untaught_view).kind == "unknown"
    assert recognizer.classify(untaught_view, min_score=0.0).name in TAUGHT_NAMES


def test_forget_restores_the_exact_results_from_before_learn(recognizer, clutter_frames, soup_can_frames):
    def compute_results():
        frame = clutter_frames[5].image
        detections = [*recognizer.detect(frame, min_score=0.0), recognizer.classify(frame, min_score=0.0)]
        return summarize_detections(detections)

    initial_results = compute_results()
    recognizer.learn("soup can", soup_can_frames)
    assert compute_results() != initial_results
    recognizer.forget("soup can")
    assert compute_results() == initial_results


def test_correct_removes_the_false_positive_and_keeps_the_true_one(recognizer, clutter_frames, soup_can_frames):
    def find_instances_named_duck(shot):
        duck_boxes = [detection.box for detection in recognizer.detect(shot.image) if detection.name == "rubber duck"]
        return {
            instance.name
            for instance in shot.ground_truth
            if any(compute_xywh_iou(box, instance.box) > 0.5 for box in duck_boxes)
        }

    first_shot = clutter_frames[0]
    recognizer.learn("rubber duck", soup_can_frames)  # mislabeled, to cause the false positive
    assert find_instances_named_duck(first_shot) == {"rubber duck", "soup can"}

    [can_box] = [instance.box for instance in first_shot.ground_truth if instance.name == "soup can"]
    recognizer.correct("rubber duck", first_shot.image, can_box)
    assert find_instances_named_duck(first_shot) == {"rubber duck"}
    assert find_instances_named_duck(clutter_frames[8]) == {"rubber duck"}


@pytest.mark.parametrize("quality", ["fast", "accurate"])
def test_other_quality_detects_the_same_objects_as_the_default(recognizer, clutter_frames, quality):
    image = clutter_frames[0].image
    with Recognizer(recognizer.config.memory, quality=quality) as other_recognizer:
        assert_similar_but_not_identical(detect_named(other_recognizer, image), detect_named(recognizer, image))


def test_int8_detects_the_same_objects_as_float(recognizer, clutter_frames):
    # Both precisions are explicit, since "auto" selects either one, depending on the CPU.
    detections_by_precision = {}
    for precision in ("int8", "float"):
        with Recognizer(recognizer.config.memory, device="cpu", precision=precision) as other_recognizer:
            assert precision in other_recognizer.device
            detections_by_precision[precision] = detect_named(other_recognizer, clutter_frames[0].image)
    assert_similar_but_not_identical(detections_by_precision["int8"], detections_by_precision["float"])
