"""Segmentation of rendered demonstrations with the real networks, and its effect on teaching."""

import numpy as np
import pytest

from insitu_ros.config import PATCH_COUNTS, Config
from insitu_ros.errors import NothingShown
from insitu_ros.imaging.boxes import compute_iou, xywh_to_xyxy
from insitu_ros.imaging.images import get_image_size
from insitu_ros.network.checkpoint import Checkpoint
from insitu_ros.simulation.scenes import OBJECTS, Clutter, Demonstration
from insitu_ros.store.detection.detector import InstanceDetector
from insitu_ros.store.learning.keyframe_selection import prepare_frames
from insitu_ros.store.learning.segmentation import segment_demonstration
from insitu_ros.store.prototypes.extractor import DescriptorExtractor

MIN_IOU = 0.65


@pytest.fixture(scope="module")
def segment_shots(encoder):
    """A function from shots to keyframes. As in the store, a live demonstration must show an object."""
    checkpoint = Checkpoint.read()
    extractor = DescriptorExtractor(checkpoint, encoder, PATCH_COUNTS[Config.quality])
    detector = InstanceDetector(checkpoint, Config.device)

    def compute_keyframes(shots, boxes=None, live=False):
        frames = prepare_frames(get_images(shots), boxes)
        return segment_demonstration(frames, extractor, detector, live=live, require_object=live).keyframes

    return compute_keyframes


def get_images(shots):
    return [shot.image for shot in shots]


def get_true_box(shot, name):
    [box] = [instance.box for instance in shot.ground_truth if instance.name == name]
    return box


def compute_keyframe_ious(keyframes, shots, name):
    """Return the IoU of each keyframe's mask box with the true box in the shot that it came from."""
    ious = []
    for keyframe in keyframes:
        image = keyframe.decode_image().astype(int)
        source = min(shots, key=lambda shot: np.abs(shot.image[::8, ::8] - image[::8, ::8]).sum())
        box = keyframe.compute_normalized_box() * np.tile(get_image_size(image), 2)
        ious.append(compute_iou(box, xywh_to_xyxy(get_true_box(source, name))))
    return ious


@pytest.mark.parametrize("name", OBJECTS[:3])
def test_the_object_is_segmented_without_the_gripper_or_table(segment_shots, demonstrations, name):
    keyframes = segment_shots(demonstrations[name], live=True)
    assert len(keyframes) >= 6
    assert min(compute_keyframe_ious(keyframes, demonstrations[name], name)) > MIN_IOU


def test_a_box_in_the_first_frame_is_propagated_through_clutter(segment_shots, clutter_frames):
    keyframes = segment_shots(clutter_frames, [get_true_box(clutter_frames[0], "soup can")])
    assert len(keyframes) >= 6
    assert min(compute_keyframe_ious(keyframes, clutter_frames, "soup can")) > MIN_IOU


@pytest.mark.parametrize("camera_speed", [0, 1])
def test_a_live_demonstration_of_an_empty_table_is_rejected(segment_shots, camera_speed):
    with pytest.raises(NothingShown, match="No object was shown"):
        segment_shots(Clutter((), camera_speed).film(3, fps=3), live=True)


def test_a_live_demonstration_of_several_static_objects_is_rejected(segment_shots):
    with pytest.raises(NothingShown, match="Several objects are in view"):
        segment_shots([Clutter(OBJECTS, 0).shoot(0)] * 9, live=True)


def test_a_photo_without_a_salient_object_is_kept_whole(segment_shots):
    [keyframe] = segment_shots([Clutter(()).shoot(0)])
    assert keyframe.decode_mask().all()


def test_a_rejected_demonstration_stores_nothing(recognizer):
    before = recognizer.objects()
    with pytest.raises(NothingShown):
        recognizer._store.learn("air", [Clutter(()).shoot(0).image], live=True)  # only the nodes teach live
    assert recognizer.objects() == before


def test_objects_in_the_background_of_a_demonstration_keep_their_scores(recognizer, clutter_frames):
    def detect_scores():
        detections = recognizer.detect(clutter_frames[3].image)
        return {detection.name: detection.score for detection in detections if detection.name}

    before = detect_scores()
    assert before.keys() == set(OBJECTS[:3])
    boxes = [get_true_box(shot, "soup can") for shot in clutter_frames]
    recognizer.learn("soup can", get_images(clutter_frames), boxes)
    after = detect_scores()
    assert after.pop("soup can") > 0.5
    assert after == pytest.approx(before, abs=0.05)


def test_a_similar_taught_object_is_reported(recognizer):
    def learn_demonstration(name, simulated_name):
        return recognizer.learn(name, get_images(Demonstration(simulated_name, seed=5).film(3, fps=3)))

    assert learn_demonstration("tea box", "tea box").looks_like is None
    lesson = learn_demonstration("my mug", "red mug")
    assert lesson.looks_like == "red mug"
    assert '"red mug"' in lesson.message


def test_teaching_again_adds_views_unless_replace_is_set(recognizer, demonstrations):
    photos = get_images(demonstrations["red mug"][::5])
    view_counts = [recognizer.learn("cup", photos, replace=replace).entry.views for replace in (False, False, True)]
    assert view_counts == [3, 6, 3]
