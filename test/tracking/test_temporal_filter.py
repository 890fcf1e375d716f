"""The filter on scripted matches, so that each rule is tested in isolation."""

import cv2
import numpy as np
import pytest

from insitu_ros.config import Config
from insitu_ros.encoder.camera_stream import CameraStream
from insitu_ros.stage_records import FrameInfo, FrameUpdate, Label, Match, MatchResult, MemoryState
from insitu_ros.tracking.temporal_filter import TemporalFilter

SIZE = (640, 480)
LABELS = {"mug": Label(1, "mug", "taught"), "cup": Label(2, "cup", "taught")}
EMBEDDINGS = np.eye(8, dtype=np.float32)
UNCHANGED_MEMORY = MemoryState()


def make_match(x, appearance=0, **scores):
    candidates = tuple((LABELS[name], score) for name, score in scores.items())
    return Match((round(x), 100, 60, 60), np.ones((2, 2), bool), 0.9, EMBEDDINGS[appearance], candidates)


def process_frame(tracker, frame_info, matches=None, memory=UNCHANGED_MEMORY):
    """Return the frame's detections. Without `matches`, the network has skipped it."""
    result = None if matches is None else MatchResult(frame_info, matches, memory)
    detections, _ = tracker.update(FrameUpdate(frame_info, result, memory))
    return detections


def run_script(get_matches, seconds, fps=15, tracker=None):
    """Return the detections by stamp. `get_matches` takes a stamp."""
    tracker = tracker or TemporalFilter(Config())
    stamps = (np.arange(round(seconds * fps)) / fps).tolist()
    return {stamp: process_frame(tracker, FrameInfo("", stamp, SIZE), get_matches(stamp)) for stamp in stamps}


def get_names(detections):
    return [detection.name for detection in detections]


def test_identical_objects_side_by_side_keep_their_ids():
    def get_matches(stamp):
        matches = [make_match(200 + 90 * stamp + gap, mug=0.9) for gap in (0, 65)]
        return matches if stamp % 0.4 < 0.2 else matches[::-1]

    ids_from_left_to_right = {
        tuple(detection.track_id for detection in sorted(detections, key=lambda detection: detection.box))
        for detections in run_script(get_matches, 2).values()
    }
    assert ids_from_left_to_right == {(1, 2)}


@pytest.mark.parametrize("fps", [5, 15, 60])
def test_an_occluded_object_is_soon_dropped_and_returns_with_its_id(fps):
    history = run_script(
        lambda stamp: [] if 1 <= stamp < 3 else [make_match(300 if stamp >= 3 else 100, mug=0.9)], 4, fps
    )
    assert not any(detection.observed for stamp in history if 1 <= stamp < 3 for detection in history[stamp])
    assert not any(history[stamp] for stamp in history if 1.5 <= stamp < 3)
    assert history[3.0][0].track_id == history[0.0][0].track_id


def test_an_object_that_is_absent_for_longer_than_lost_seconds_gets_a_new_id():
    history = run_script(lambda stamp: [] if 1 <= stamp < 8 else [make_match(100, mug=0.9)], 9)
    assert history[8.0][0].track_id != history[0.0][0].track_id


@pytest.mark.parametrize("fps", [5, 15, 60])
def test_an_object_that_replaces_another_is_named_within_half_a_second(fps):
    history = run_script(
        lambda stamp: [make_match(100, 0, mug=0.9) if stamp < 2 else make_match(100, 1, cup=0.9)], 3, fps
    )
    assert all(get_names(history[stamp]) == ["cup"] for stamp in history if stamp >= 2.5)
    assert all(len(detections) == 1 for detections in history.values())


def test_scores_converge_at_the_same_rate_at_any_frame_rate():
    def get_matches(stamp):
        return [make_match(100, mug=0.95 if stamp <= 2 else 0.55)]

    [slow] = run_script(get_matches, 3, fps=5)[2.6]
    [fast] = run_script(get_matches, 3, fps=60)[2.6]
    assert 0.6 < slow.score < 0.9
    assert slow.score == pytest.approx(fast.score, abs=0.02)


def test_a_score_that_fluctuates_around_the_threshold_does_not_flicker():
    rng = np.random.default_rng(0)
    history = run_script(lambda stamp: [make_match(100, mug=rng.uniform(0.25, 0.75) if stamp else 0.8)], 10)
    assert all(get_names(detections) == ["mug"] for detections in history.values())


def test_two_objects_that_score_alike_are_both_reported_or_neither():
    [neither] = run_script(lambda _: [make_match(100, mug=0.52, cup=0.47)], 1)[0.8]
    assert neither.kind == "unknown"
    [both] = run_script(lambda _: [make_match(100, mug=0.8, cup=0.78)], 1)[0.8]
    assert (both.name, both.runner_up, both.runner_up_score) == ("mug", "cup", pytest.approx(0.78))


def test_optical_flow_propagates_a_box_between_inferences():
    tracker = TemporalFilter(Config())
    flow = np.full((60, 80, 2), (8 / 640, 0), np.float16)
    process_frame(tracker, FrameInfo("", 0, SIZE), [make_match(100, mug=0.9)])
    for sequence in range(1, 5):
        [detection] = process_frame(tracker, FrameInfo("", sequence / 30, SIZE, sequence, flow))
    assert detection.box == (132, 100, 60, 60)


@pytest.mark.parametrize(("new_label", "expected_name"), [(Label(1, "my mug", "taught"), "my mug"), (None, None)])
def test_rename_and_forget_reach_a_track_before_the_next_inference(new_label, expected_name):
    tracker = TemporalFilter(Config())
    run_script(lambda _: [make_match(100, mug=0.9)], 1, tracker=tracker)
    memory = MemoryState(version=1, label_changes={LABELS["mug"]: new_label})
    assert get_names(process_frame(tracker, FrameInfo("", 1, SIZE), memory=memory)) == [expected_name]


def test_track_ids_are_unique_across_cameras_and_across_a_jump_back_in_time():
    tracker = TemporalFilter(Config())
    frames = [FrameInfo(camera, stamp, SIZE) for camera, stamp in [("a", 5), ("b", 5), ("a", 5.1), ("a", 0)]]
    history = [process_frame(tracker, frame, [make_match(100, mug=0.9)]) for frame in frames]
    assert [detection.track_id for [detection] in history] == [1, 2, 1, 3]


def track_images(images, matches_by_index, delay=0):
    """Return each image's detections, with real optical flow. Inference results arrive `delay` frames late."""
    stream = CameraStream("")
    tracker = TemporalFilter(Config())
    frames = []
    history = []
    for index, image in enumerate(images):
        frames.append(stream.ingest_frame(image, index / 30))
        if delay and index - delay in matches_by_index:
            tracker.add_delayed_result(MatchResult(frames[index - delay], matches_by_index[index - delay]))
        history.append(process_frame(tracker, frames[index], None if delay else matches_by_index.get(index)))
    return history


def render_square(x, occluder_right=None):
    """Draw a green square at `x` on a textured background, and optionally a gray bar in front of it."""
    rng = np.random.default_rng(0)
    image = cv2.resize(rng.integers(40, 120, (30, 40, 3), np.uint8), SIZE)
    image[100:160, x : x + 60] = cv2.resize(rng.integers(0, 70, (5, 5, 3), np.uint8), (60, 60)) + np.uint8([0, 180, 0])
    if occluder_right:
        image[:, max(occluder_right - 100, 0) : occluder_right] = 150
    return image


def test_a_box_shrinks_and_grows_as_an_occluder_passes_between_inferences():
    images = [render_square(300, occluder_right) for occluder_right in range(270, 500, 10)]
    history = track_images(images, {0: [make_match(300, mug=0.9)]})
    assert history[6][0].box == pytest.approx((330, 100, 30, 60), abs=7)
    assert history[11] == []
    assert history[-1][0].box == pytest.approx((300, 100, 60, 60), abs=4)


def test_a_removed_object_is_dropped_before_the_next_inference():
    history = track_images([render_square(300), render_square(300), render_square(20)], {0: [make_match(300, mug=0.9)]})
    assert [get_names(detections) for detections in history] == [["mug"], ["mug"], []]


def test_a_delayed_result_is_propagated_to_the_newest_frame():
    matches_by_index = {index: [make_match(200 + 4 * index, mug=0.9)] for index in (0, 9)}
    history = track_images([render_square(200 + 4 * index) for index in range(20)], matches_by_index, delay=8)
    assert history[7] == []
    for index in range(8, 20):
        [detection] = history[index]
        assert (detection.track_id, detection.box) == (1, pytest.approx((200 + 4 * index, 100, 60, 60), abs=6))


def test_a_delayed_result_from_before_a_jump_in_time_is_ignored():
    tracker = TemporalFilter(Config())
    frame_before_jump = FrameInfo("", 9, SIZE, 0)
    process_frame(tracker, frame_before_jump)
    process_frame(tracker, FrameInfo("", 0, SIZE, 1))
    tracker.add_delayed_result(MatchResult(frame_before_jump, [make_match(100, mug=0.9)]))
    assert process_frame(tracker, FrameInfo("", 0.1, SIZE, 2)) == []


def test_past_scores_are_dropped_for_every_object_whose_descriptor_changed():
    tracker = TemporalFilter(Config())
    run_script(lambda _: [make_match(100, 0, mug=0.9), make_match(300, 1, cup=0.9)], 1, tracker=tracker)
    weak_matches = [make_match(100, 0, mug=0.1), make_match(300, 1, cup=0.1)]
    memory = MemoryState(version=6, descriptor_versions={1: 5, 2: 6})
    assert get_names(process_frame(tracker, FrameInfo("", 1, SIZE), weak_matches, memory)) == [None, None]


def test_an_independently_moving_object_is_kept_while_its_colors_change():
    images = [render_square(200 + 8 * index) for index in range(9)]
    for index, image in enumerate(images):
        image[100:160, 200 + 8 * index : 260 + 8 * index, 2] += 10 * index
    [detection] = track_images(images, {0: [make_match(200, mug=0.9)]})[-1]
    assert detection.box == pytest.approx((264, 100, 60, 60), abs=12)
