"""Keyframe selection, and the steps of segmentation that need no network."""

import numpy as np
import pytest

from insitu_ros.errors import BadInput
from insitu_ros.store.learning.keyframe_selection import (
    MAX_CLIP_KEYFRAMES,
    MAX_PHOTO_KEYFRAMES,
    count_distinct_views,
    normalize_box,
    prepare_frames,
    select_keyframes,
)
from insitu_ros.store.learning.saliency import compute_motion_masks
from insitu_ros.store.learning.segmentation import remove_distant_pixels, segment_demonstration
from insitu_ros.store.prototypes.sampling import sample_evenly

BOX = (8, 6, 40, 30)


def make_image(gray_level=100, square_left=None):
    image = np.full((60, 80, 3), gray_level, np.uint8)
    if square_left is not None:
        image[20:40, square_left : square_left + 10] = 255
    return image


def select_clip(images, boxes=None):
    return select_keyframes(prepare_frames(images, boxes))


def get_indices(clip):
    return [frame.index for frame in clip.frames]


def test_sample_evenly_includes_both_ends_and_never_repeats():
    assert sample_evenly("abcdef", 4) == ["a", "c", "d", "f"]
    assert sample_evenly("abcdef", 4, np.floor) == ["a", "b", "d", "f"]
    assert sample_evenly("abc", 10) == ["a", "b", "c"]
    assert sample_evenly("abc", 0) == sample_evenly("", 4) == []


def test_a_video_gives_evenly_spaced_keyframes():
    clip = select_clip([make_image()] * 46)
    assert clip.is_video
    assert get_indices(clip) == list(range(0, 46, 5))


def test_a_long_video_is_covered_from_start_to_end():
    indices = get_indices(select_clip(make_image() for _ in range(1000)))
    assert len(indices) == MAX_CLIP_KEYFRAMES
    assert indices[0] == 0
    assert indices[-1] > 980
    assert np.diff(indices) == pytest.approx(111, abs=16)  # the buffer ends with a stride of 16


def test_unrelated_photos_give_more_keyframes():
    clip = select_clip([make_image(50), make_image(200)] * 20)
    assert not clip.is_video
    assert len(clip.frames) == MAX_PHOTO_KEYFRAMES


@pytest.mark.parametrize(("frame_count", "is_video"), [(1, False), (4, False), (5, True)])
def test_a_few_similar_frames_are_photos(frame_count, is_video):
    clip = select_clip([make_image()] * frame_count)
    assert (clip.is_video, len(clip.frames)) == (is_video, frame_count)


def test_frames_with_a_box_are_selected_first():
    boxes = [BOX if index in (3, 4, 101) else None for index in range(200)]
    clip = select_clip([make_image()] * 200, boxes)
    assert [frame.index for frame in clip.frames if frame.box is not None] == [3, 4, 101]
    assert get_indices(clip) == sorted(get_indices(clip))
    assert len(clip.frames) == MAX_CLIP_KEYFRAMES


def test_an_empty_demonstration_and_surplus_boxes_are_rejected():
    with pytest.raises(BadInput, match="no frames"):
        select_clip([])
    with pytest.raises(BadInput, match=r"more boxes \(3\) than frames"):
        select_clip([make_image()] * 2, [BOX, None, None])


def test_a_large_frame_is_downscaled_and_its_box_is_normalized():
    images = [np.zeros((960, 1280, 3), np.uint8)] * 2
    first, second = prepare_frames(images, [(320, 240, 640, 480)], [np.full((960, 1280), 500, np.uint16)])
    assert first.image.shape == (480, 640, 3)
    assert first.box.tolist() == [0.25, 0.25, 0.75, 0.75]
    assert np.unique(first.depth).tolist() == [0.5]
    assert second.box is None
    assert second.depth is None


def test_a_box_is_clipped_to_the_frame_and_must_overlap_it():
    assert normalize_box((-10, 30, 50, 100), (80, 60)).tolist() == [0, 0.5, 0.5, 1]
    with pytest.raises(BadInput, match="covers under 2×2 pixels of the 80×60 frame"):
        normalize_box((79, 0, 10, 10), (80, 60))


def test_distinct_views_ignore_repeats_and_small_changes():
    assert count_distinct_views([make_image(100), make_image(110)]) == 1
    assert count_distinct_views(make_image(square_left=left) for left in (0, 30, 0, 60, 30)) == 3
    assert count_distinct_views(make_image(level) for level in range(0, 256, 21)) == MAX_CLIP_KEYFRAMES


def test_motion_masks_mark_an_object_that_moves_before_a_static_camera():
    positions = range(0, 70, 14)
    masks = compute_motion_masks(select_clip([make_image(square_left=left) for left in positions]))
    for left, mask in zip(positions, masks, strict=True):
        assert mask[20:40, left : left + 10].all()
        assert mask.sum() <= 22 * 12  # the blur adds a pixel on each side


def test_there_are_no_motion_masks_if_nothing_or_everything_changes():
    assert compute_motion_masks(select_clip([make_image()] * 6)) is None
    changing = select_clip([make_image(level) for level in range(100, 160, 10)])
    assert changing.is_video
    assert compute_motion_masks(changing) is None


def test_depth_removes_the_background_from_a_mask_and_keeps_pixels_without_a_reading():
    mask = np.zeros((60, 80), bool)
    mask[20:40, 20:40] = True  # a quarter of the frame's width, which is 0.25 m at 1 m
    depth = np.ones((60, 80), np.float16)
    depth[20] = 1.3
    depth[21] = 1.2
    depth[22] = 0
    expected = mask.copy()
    expected[20] = False
    assert np.array_equal(remove_distant_pixels(mask, depth), expected)
    assert np.array_equal(remove_distant_pixels(mask, np.zeros_like(depth)), mask)


@pytest.mark.parametrize(
    ("boxes", "expected_boxes"), [(None, [[0, 0, 1, 1]] * 2), ([None, BOX], [[0.1, 0.1, 0.6, 0.6]])]
)
def test_without_a_detector_the_masks_are_the_boxes_or_the_whole_frames(boxes, expected_boxes):
    frames = prepare_frames([make_image(), make_image(square_left=10)], boxes)
    keyframes, features = segment_demonstration(frames, None, None, live=False, require_object=False)
    assert [keyframe.compute_normalized_box().tolist() for keyframe in keyframes] == expected_boxes
    assert {keyframe.boxed for keyframe in keyframes} == {boxes is not None}
    assert features == {}
