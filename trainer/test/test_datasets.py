import json

import cv2
import numpy as np
import pytest
from synthetic_images import OBJECT_COLORS, draw_object, write_image

from insitu_ros.errors import BadInput
from insitu_ros.imaging.images import encode_jpeg
from insitu_ros.store.persistence.database import Database
from insitu_ros.store.persistence.keyframe import Keyframe
from insitu_train.experiments.datasets import read_collection
from insitu_train.experiments.datasets.frames import load_frame_dataset

SIDE = 28


def create_gray_image(gray_level):
    """The tests identify a frame by its gray level."""
    return np.full((20, 30, 3), gray_level, np.uint8)


def load_dataset(path, stride=1):
    return load_frame_dataset(read_collection(path), SIDE, stride, path.parent / "cache")


def get_center_pixels(dataset):
    return dataset.images[:, SIDE // 2, SIDE // 2]


def get_gray_levels(dataset):
    return get_center_pixels(dataset)[:, 0]


def split_gray_levels(dataset):
    """Return the gray levels of the teaching frames and of the test frames."""
    return [get_gray_levels(dataset)[indices].tolist() for indices in dataset.split_indices()]


@pytest.fixture
def root(tmp_path):
    return tmp_path / "data"


def test_photos_are_sorted_naturally_and_split_in_half_and_other_files_are_ignored(root):
    for name in ("mug 10", "mug 9"):
        for number in (1, 2, 10):
            write_image(root / name / f"frame{number}.PNG", create_gray_image(number))
        (root / name / "notes.txt").write_text("text")
        (root / name / "._frame1.PNG").write_text("macOS metadata")
    (root / "__MACOSX").mkdir()
    (root / ".git").mkdir()
    (root / "README").write_text("text")
    dataset = load_dataset(root)
    assert dataset.object_names == ["mug 9", "mug 10"]
    assert not dataset.is_sequential.any()
    assert split_gray_levels(dataset) == [[1, 2, 1, 2], [10, 10]]


def test_each_video_is_a_clip_that_stays_within_one_split(root):
    for name in "ab":
        (root / name).mkdir(parents=True)
        for video_index, frame_count in enumerate((8, 2)):
            path = root / name / f"{video_index}.avi"
            video = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), 10, (30, 20))
            for frame_index in range(frame_count):
                video.write(create_gray_image(100 * video_index + 10 * frame_index))
            video.release()
    dataset = load_dataset(root, stride=2)
    teaching_levels, test_levels = split_gray_levels(dataset)
    assert dataset.is_sequential.all()
    assert teaching_levels == pytest.approx([0, 20, 40, 60] * 2, abs=3)
    assert test_levels == pytest.approx([100] * 2, abs=3)


@pytest.mark.parametrize("test_split", ["test", "val"])
def test_train_and_test_directories_define_the_split(root, test_split):
    for gray_level, path in enumerate(["train/a/1.png", "train/a/2.png", "train/b/1.png", f"{test_split}/b/1.png"]):
        write_image(root / path, create_gray_image(gray_level))
    assert split_gray_levels(load_dataset(root)) == [[0, 1, 2], [3]]


def test_a_changed_photo_invalidates_the_cache(root):
    for name in "ab":
        write_image(root / name / "1.png", create_gray_image(1))
    assert get_gray_levels(load_dataset(root)).tolist() == [1, 1]
    write_image(root / "b" / "1.png", create_gray_image(200))
    assert get_gray_levels(load_dataset(root)).tolist() == [1, 200]


def test_core50_is_split_as_in_the_thesis(root):
    for session in range(1, 12):
        for object_id in (1, 3, 10):
            for frame_index in range(2):
                path = root / f"s{session}/o{object_id}/C_{session:02}_{object_id:02}_{frame_index:03}.png"
                write_image(path, create_gray_image(session))
    dataset = load_dataset(root)
    assert dataset.object_names == ["o1", "o3", "o10"]
    assert dataset.novel_labels.tolist() == [0, 2]
    assert dataset.is_sequential.all()
    assert split_gray_levels(dataset) == [[1] * 6, [3] * 6 + [7] * 6 + [10] * 6]


def write_bop_scene(directory, instances, suffix=".png"):
    """Write three identical images of a row of squares. `instances` lists (obj_id, visib_fract) from left to right."""
    image = np.zeros((40, 50 * len(instances), 3), np.uint8)
    poses = []
    visibilities = []
    for index, (object_id, visible_fraction) in enumerate(instances):
        left = 50 * index + 10
        box = [left, 5, 30, 30]
        image[5:35, left : left + 30] = OBJECT_COLORS[object_id]
        poses.append({"obj_id": object_id, "cam_R_m2c": np.eye(3).ravel().tolist(), "cam_t_m2c": [0, 0, 500]})
        visible_box = box if visible_fraction > 0 else [-1] * 4
        visibilities.append({"bbox_obj": box, "bbox_visib": visible_box, "visib_fract": visible_fraction})
    image_ids = (1, 2, 10)
    for image_id in image_ids:
        write_image(directory / "rgb" / f"{image_id:06}{suffix}", image)
    (directory / "scene_gt.json").write_text(json.dumps(dict.fromkeys(image_ids, poses)))
    (directory / "scene_gt_info.json").write_text(json.dumps(dict.fromkeys(image_ids, visibilities)))


@pytest.mark.parametrize(
    ("training_split", "test_split", "suffix"),
    [("train_primesense", "test_primesense", ".png"), ("train", "test", ".png"), ("train_pbr", "test", ".jpg")],
)
def test_bop_gives_a_clip_of_crops_for_each_visible_instance(root, training_split, test_split, suffix):
    for object_id in (1, 5):
        write_bop_scene(root / training_split / f"{object_id:06}", [(object_id, 1.0)], suffix)
    write_bop_scene(root / test_split / "000002", [(5, 0.9), (1, 0.0), (1, 0.5), (5, 0.05), (5, 0.8)])
    dataset = load_dataset(root)
    teaching_indices, test_indices = dataset.split_indices()
    assert dataset.object_names == ["obj_000001", "obj_000005"]
    assert dataset.labels[teaching_indices].tolist() == [0] * 3 + [1] * 3
    assert dataset.labels[test_indices].tolist() == [1] * 3 + [0] * 3 + [1] * 3
    assert len(set(dataset.clip_indices[test_indices])) == 3
    assert dataset.is_sequential[teaching_indices].all() == (training_split != "train_pbr")
    expected_colors = np.array([OBJECT_COLORS[1], OBJECT_COLORS[5]])[dataset.labels]
    assert get_center_pixels(dataset) == pytest.approx(expected_colors, abs=8)


@pytest.mark.parametrize("relative_path", ["", "test", "test/000002"])
def test_a_single_bop_split_is_divided_and_its_scenes_are_not_read_as_objects(tmp_path, root, relative_path):
    for scene_name in ("000002", "000003"):
        write_bop_scene(root / "test" / scene_name, [(1, 1.0), (5, 1.0)])
    dataset = load_frame_dataset(read_collection(root / relative_path), SIDE, 1, tmp_path / "cache")
    assert dataset.object_names == ["obj_000001", "obj_000005"]
    for indices in dataset.split_indices():
        assert set(dataset.labels[indices]) == {0, 1}


def create_keyframe(label, negative=False):
    """Return a keyframe whose object is in a corner, so that only a correct crop has it at the center."""
    image = np.full((240, 320, 3), 110, np.uint8)
    image[20:116, 200:296] = draw_object(label, np.random.default_rng(0), side=96)
    mask = (image == OBJECT_COLORS[label]).all(axis=2)
    return Keyframe.from_mask(encode_jpeg(image), mask, negative=negative)


def test_a_memory_file_gives_crops_of_the_positive_keyframes_of_taught_objects(tmp_path):
    with Database(tmp_path / "objects.db") as database:
        database.add_keyframes("red/box", [create_keyframe(0), create_keyframe(2, negative=True)])
        database.add_keyframes("green ball", [create_keyframe(1), create_keyframe(1)])
        database.add_keyframes(None, [create_keyframe(3)], kind="discovered")
    dataset = load_dataset(tmp_path / "objects.db")
    assert dataset.object_names == ["green ball", "red/box"]
    assert dataset.labels.tolist() == [1, 0, 0]
    expected_colors = np.array([OBJECT_COLORS[1], OBJECT_COLORS[0]])[dataset.labels]
    assert get_center_pixels(dataset) == pytest.approx(expected_colors, abs=20)


@pytest.mark.parametrize(
    ("file_names", "message"),
    [
        ([], "does not exist"),
        (["a/1.png"], "at least two objects"),
        (["a/1.png", "b/1.png", "c/notes.txt"], "c contains no photos or videos"),
        (["a/1.png", "b/broken.jpg"], "broken.jpg"),
        (["a/1.png", "b/broken.mp4"], "broken.mp4"),
        (["train/a/1.png", "train/b/1.png", "test/B/1.png"], "only test frames of B"),
    ],
)
def test_invalid_data_is_rejected_with_its_cause_and_nothing_is_cached(root, file_names, message):
    for file_name in file_names:
        path = root / file_name
        if path.suffix == ".png":
            write_image(path, create_gray_image(0))
        else:
            path.parent.mkdir(parents=True)
            path.write_text("not an image")
    with pytest.raises(BadInput, match=message):
        load_dataset(root)
    assert not list(root.parent.glob("cache/*"))
