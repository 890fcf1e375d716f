"""Tracking and discovery through `Recognizer`, on simulated scenes."""

import shutil
import sqlite3
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from insitu_ros.imaging.boxes import compute_iou, xywh_to_xyxy
from insitu_ros.recognizer import Recognizer
from insitu_ros.simulation.scenes import OBJECTS, Clutter, Demonstration

TAUGHT_NAMES = OBJECTS[:3]
CLUTTER_NAMES = OBJECTS[:4]  # those and the untaught soup can


def track_shots(recognizer, shots):
    """Return the detections of each shot."""
    return [recognizer.track(shot.image, shot.stamp) for shot in shots]


def track_clips(recognizer, clips):
    """Track each clip with new tracks. Return the detections of the last shot."""
    for shots in clips:
        recognizer.reset()
        history = track_shots(recognizer, shots)
    return history[-1]


def get_matching_detection(detections, shot, true_name):
    """Return the one detection whose box matches the ground truth of `true_name`."""
    [true_box] = [xywh_to_xyxy(instance.box) for instance in shot.ground_truth if instance.name == true_name]
    [match] = [detection for detection in detections if compute_iou(xywh_to_xyxy(detection.box), true_box) > 0.6]
    return match


def list_discovered_names(recognizer):
    return [entry.name for entry in recognizer.objects() if entry.kind == "discovered"]


@pytest.fixture(scope="module")
def clutter_run(taught_memory_path, clutter_frames, tmp_path_factory):
    """A recognizer that has tracked `clutter_frames`, and the detections of each. Only one test may use the former."""
    with Recognizer(shutil.copy(taught_memory_path, tmp_path_factory.mktemp("clutter"))) as recognizer:
        yield SimpleNamespace(recognizer=recognizer, history=track_shots(recognizer, clutter_frames))


@pytest.fixture(scope="module")
def discovery_clips():
    """Three clips that show the untaught soup can from different sides, which is enough to discover it."""
    return [list(Clutter(CLUTTER_NAMES, speed=2, seed=seed).film(2, fps=5)) for seed in range(3)]


@pytest.fixture(scope="module")
def discovery_run(taught_memory_path, discovery_clips, tmp_path_factory):
    """A recognizer that has tracked `discovery_clips`, for one test, and a backup of its memory for any other."""
    directory = tmp_path_factory.mktemp("discovery")
    memory_path = shutil.copy(taught_memory_path, directory)
    backup_path = directory / "backup.db"
    with Recognizer(memory_path) as recognizer:
        last_detections = track_clips(recognizer, discovery_clips)
        with closing(sqlite3.connect(memory_path)) as source, closing(sqlite3.connect(backup_path)) as backup:
            source.backup(backup)
        yield SimpleNamespace(recognizer=recognizer, last_detections=last_detections, backup_path=backup_path)


def test_names_and_track_ids_are_stable_while_the_camera_moves(clutter_run, clutter_frames):
    for name in CLUTTER_NAMES:
        matches = [
            get_matching_detection(detections, shot, name)
            for detections, shot in zip(clutter_run.history, clutter_frames, strict=True)
        ]
        expected_name = name if name in TAUGHT_NAMES else None
        assert len({match.track_id for match in matches}) == 1
        assert {match.name for match in matches if match.kind != "discovered"} == {expected_name}


def test_object_learned_from_a_track_is_detected_in_another_scene(clutter_run, clutter_frames):
    track_id = get_matching_detection(clutter_run.history[-1], clutter_frames[-1], "soup can").track_id
    clutter_run.recognizer.learn_track("soup", track_id)
    shot = Clutter(["soup can", "tea box"], seed=2).shoot(1)
    assert get_matching_detection(clutter_run.recognizer.detect(shot.image), shot, "soup can").name == "soup"


def test_replay_is_deterministic(recognizer, clutter_frames):
    def replay_frames():
        with Recognizer(recognizer.config.memory, discovery=False) as new_recognizer:
            return [
                [(detection.name, detection.track_id, detection.box, detection.score) for detection in detections]
                for detections in track_shots(new_recognizer, clutter_frames[:12])
            ]

    assert replay_frames() == replay_frames()


def test_track_ids_survive_one_second_of_black_frames(recognizer, clutter_frames):
    black_indices = range(8, 23)
    history = []
    for index, shot in enumerate(clutter_frames):
        frame = np.zeros_like(shot.image) if index in black_indices else shot.image
        history.append(recognizer.track(frame, shot.stamp))
    assert history[17] == []
    for name in TAUGHT_NAMES:
        first_match = get_matching_detection(history[0], clutter_frames[0], name)
        last_match = get_matching_detection(history[-1], clutter_frames[-1], name)
        assert last_match.track_id == first_match.track_id


def test_recurring_untaught_object_is_discovered_once_and_can_be_renamed(discovery_run, discovery_clips):
    recognizer = discovery_run.recognizer
    last_shot = discovery_clips[-1][-1]
    [discovered_name] = list_discovered_names(recognizer)
    assert get_matching_detection(discovery_run.last_detections, last_shot, "soup can").name == discovered_name

    recognizer.rename(discovered_name, "soup")
    detections = recognizer.track(last_shot.image, last_shot.stamp + 0.01)
    assert get_matching_detection(detections, last_shot, "soup can").name == "soup"
    assert [entry.kind for entry in recognizer.objects()] == ["taught"] * 4


def test_learn_absorbs_the_matching_discovered_object(discovery_run, tmp_path):
    with Recognizer(shutil.copy(discovery_run.backup_path, tmp_path)) as recognizer:
        [discovered_name] = list_discovered_names(recognizer)
        lesson = recognizer.learn("soup can", [shot.image for shot in Demonstration("soup can").film(3, fps=3)])
        assert lesson.absorbed == (discovered_name,)
        assert list_discovered_names(recognizer) == []


def test_nothing_is_discovered_when_discovery_is_disabled(recognizer, discovery_clips):
    with Recognizer(recognizer.config.memory, discovery=False) as tracking_recognizer:
        track_clips(tracking_recognizer, discovery_clips)
    assert list_discovered_names(recognizer) == []


@pytest.mark.parametrize(
    ("names", "max_discovered_count"), [((), 0), (CLUTTER_NAMES, 1)], ids=["empty table", "one untaught object"]
)
def test_static_scene_adds_no_spurious_tracks_or_discoveries(recognizer, names, max_discovered_count):
    rng = np.random.default_rng(0)
    image = Clutter(names).shoot(0).image
    noisy_images = [np.clip(image + rng.normal(0, 3, image.shape), 0, 255).astype(np.uint8) for _ in range(5)]
    track_ids = set()
    for index in range(30):  # ten minutes in steps of 20 s
        detections = recognizer.track(noisy_images[index % len(noisy_images)], stamp=20.0 * index)
        track_ids.update(detection.track_id for detection in detections)
    assert len(track_ids) == len(names)
    assert len(list_discovered_names(recognizer)) <= max_discovered_count


def test_discover_finds_the_untaught_objects_in_unordered_photos(recognizer):
    layouts = np.random.default_rng(0).permuted(np.tile(["soup can", "red mug", "striped ball"], (8, 1)), axis=1)
    shots = [Clutter(names.tolist(), seed=index).shoot(index) for index, names in enumerate(layouts)]
    assert len(recognizer.discover(shot.image for shot in shots)) == 2

    detections = recognizer.detect(shots[0].image)
    assigned_names = {get_matching_detection(detections, shots[0], name).name for name in ("soup can", "striped ball")}
    assert assigned_names == set(list_discovered_names(recognizer))


def test_whole_frame_mode_gives_one_filtered_label_per_frame(recognizer, demonstrations):
    frames = [shot.image for name in ("red mug", "rubber duck") for shot in demonstrations[name][:8]]
    with Recognizer(recognizer.config.memory, whole_frame=True) as whole_frame_recognizer:
        history = [whole_frame_recognizer.track(frame, index / 5) for index, frame in enumerate(frames)]
    names = [detection.name for [detection] in history]
    assert names[:8] == ["red mug"] * 8
    assert names[10:] == ["rubber duck"] * 6  # the label may lag the change by two frames
