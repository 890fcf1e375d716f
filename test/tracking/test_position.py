from dataclasses import replace

import cv2
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from insitu_ros.imaging.depth import build_depth
from insitu_ros.records import Detection
from insitu_ros.simulation.scenes import OBJECTS, Clutter
from insitu_ros.stage_records import FrameInfo
from insitu_ros.tracking.position import estimate_position

SIZE = (640, 480)
INTRINSICS = np.array([[500.0, 0, 319.5], [0, 500, 239.5], [0, 0, 1]])
WALL_DEPTH_METERS = 1.5


def make_frame(depth, intrinsics=INTRINSICS, **distortion_model):
    return FrameInfo("", 0.0, SIZE, depth=build_depth(depth, SIZE, intrinsics, **distortion_model))


def estimate_from_mask(frame_mask, depth, **distortion_model):
    box = cv2.boundingRect(frame_mask.astype(np.uint8))
    x, y, width, height = box
    detection = Detection("object", "taught", 1.0, box, frame_mask[y : y + height, x : x + width].astype(bool))
    return estimate_position(detection, make_frame(depth, **distortion_model))


def render_sphere(center, radius=0.05, normalized_points=None):
    """Return the mask and depth of a sphere in front of a wall."""
    if normalized_points is None:
        normalized_points = (np.indices(SIZE).T - INTRINSICS[:2, 2]) / INTRINSICS[0, 0]
    rays = np.dstack([normalized_points, np.ones(SIZE[::-1])])
    squared_lengths = (rays**2).sum(axis=2)
    projections = rays @ center
    discriminant = projections**2 - squared_lengths * (np.dot(center, center) - radius**2)
    depth = np.where(discriminant > 0, (projections - np.sqrt(abs(discriminant))) / squared_lengths, WALL_DEPTH_METERS)
    return discriminant > 0, depth.astype(np.float32)


def compute_error(detection, center):
    return np.linalg.norm(np.subtract(detection.position, center))


def test_the_position_is_the_center_and_not_the_surface():
    detection = estimate_from_mask(*render_sphere((0.2, -0.1, 0.8)))
    assert compute_error(detection, (0.2, -0.1, 0.8)) < 0.006
    assert detection.extent == pytest.approx((0.1, 0.1, 0.1), abs=0.015)


def test_positions_of_objects_in_clutter():
    errors = []
    for shot in Clutter(OBJECTS).film(6, fps=0.5):
        frame = make_frame(shot.depth, shot.intrinsics)
        for instance in shot.ground_truth:
            detection = estimate_position(Detection(instance.name, "taught", 1, instance.box, instance.mask), frame)
            errors.append(compute_error(detection, instance.center))
    assert np.median(errors) < 0.015
    assert max(errors) < 0.04


def test_the_position_is_independent_of_the_unit_and_resolution_of_depth():
    mask, meters = render_sphere((0.1, 0.1, 0.7))
    subsampled_millimeters = (meters[1::2, 1::2] * 1000).round().astype(np.uint16)
    expected = estimate_from_mask(mask, meters).position
    assert compute_error(estimate_from_mask(mask, subsampled_millimeters), expected) < 0.002


def test_holes_and_background_at_the_boundary_are_rejected():
    mask, depth = render_sphere((0, 0, 0.7))
    random_values = np.random.default_rng(0).random(depth.shape)
    depth[random_values < 0.2] = np.nan
    depth[random_values > 0.8] = np.inf
    depth[~cv2.erode(mask.astype(np.uint8), np.ones((7, 7))).astype(bool)] = WALL_DEPTH_METERS
    detection = estimate_from_mask(cv2.dilate(mask.astype(np.uint8), np.ones((9, 9))), depth)
    assert compute_error(detection, (0, 0, 0.7)) < 0.01
    assert max(detection.extent) < 0.12


def test_too_little_depth_gives_no_position():
    mask, depth = render_sphere((0, 0, 0.7))
    detection = estimate_from_mask(mask, np.where(mask, 0, depth))
    assert (detection.position, detection.extent, detection.orientation) == (None, None, None)
    assert estimate_position(detection, FrameInfo("", 0.0, SIZE)).position is None
    without_mask = replace(detection, mask=np.zeros_like(detection.mask))
    assert estimate_position(without_mask, make_frame(depth)).position is None


@pytest.mark.parametrize(("distortion", "fisheye"), [((-0.25, 0.06, 0, 0, 0), False), ((0.02, 0, 0, 0), True)])
def test_lens_distortion_is_corrected(distortion, fisheye):
    center = (0.42, 0.25, 0.8)
    pixels = np.indices(SIZE, float).T.reshape(-1, 1, 2).copy()
    points = (cv2.fisheye if fisheye else cv2).undistortPoints(pixels, INTRINSICS, np.array(distortion))
    mask, depth = render_sphere(center, normalized_points=points.reshape(480, 640, 2))
    assert compute_error(estimate_from_mask(mask, depth, distortion=distortion, fisheye=fisheye), center) < 0.01
    assert compute_error(estimate_from_mask(mask, depth), center) > 0.03


def test_the_first_axis_lies_along_an_elongated_object():
    mask = cv2.line(np.zeros(SIZE[::-1], np.uint8), (240, 160), (400, 320), 1, 20)
    detection = estimate_from_mask(mask, np.full(mask.shape, 0.5, np.float32))
    assert Rotation.from_quat(detection.orientation).apply([1, 0, 0]) == pytest.approx([0.707, 0.707, 0], abs=0.02)
    assert detection.extent[:2] == pytest.approx((0.24, 0.02), abs=0.015)


def test_any_mask_and_depth_give_a_finite_position_or_none():
    rng = np.random.default_rng(1)
    for _ in range(200):
        mask = np.zeros(SIZE[::-1], bool)
        x = rng.integers(630)
        y = rng.integers(470)
        width, height = np.exp(rng.uniform(0, 6, 2)).astype(int)
        window = mask[y : y + height, x : x + width]
        window[...] = rng.random(window.shape) < rng.random()
        mask[y, x] = True
        depth = rng.uniform(0.3, 3) + rng.random((48, 64)) * rng.random()
        depth[rng.random((48, 64)) >= rng.random()] = 0
        detection = estimate_from_mask(mask, depth)
        if detection.position is not None:
            assert np.isfinite([*detection.position, *detection.extent]).all()
            assert detection.position[2] > 0.25
