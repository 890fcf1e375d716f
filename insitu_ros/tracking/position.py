"""Estimates a detection's 3D center and oriented box from the depth inside its mask."""

from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from insitu_ros.records import Detection
from insitu_ros.stage_records import Depth, FrameInfo

SAMPLE_GRID_SIZE = 20  # samples along each side of the box, so that every object costs the same
MIN_DEPTH_SAMPLE_COUNT = 8  # with fewer valid readings there is no position
MAX_DEPTH_DEVIATION_RATIO = 0.8  # of an inlier from the median depth, relative to the object's length in the image
# The center's distance behind the visible surface, relative to the silhouette's narrow side. It is 1/3 for a sphere,
# 0.39 for a cylinder, and less for a flat box.
CENTER_OFFSET_RATIO = 0.3
EXTENT_QUANTILE = 0.97  # of the points' offsets along an axis; the rest are treated as outliers


class _DepthSamples(NamedTuple):
    rays: np.ndarray  # (count, 3), with z = 1
    depths: np.ndarray  # meters; 0 where there is no reading
    edge_distances: np.ndarray  # from the mask's boundary, in grid steps


def estimate_position(detection: Detection, frame: FrameInfo) -> Detection:
    """Return the detection with `position`, `extent` and `orientation`, or unchanged if it has too little depth."""
    if frame.depth is None or not detection.mask.size:
        return detection
    samples = _sample_depth(detection, frame.depth, frame.size)
    if np.count_nonzero(samples.depths) < MIN_DEPTH_SAMPLE_COUNT:
        return detection
    inliers = _find_inliers(samples)
    if inliers.sum() < MIN_DEPTH_SAMPLE_COUNT:
        return detection

    surface_points = samples.rays[inliers] * samples.depths[inliers, None]
    surface_depth = samples.depths[inliers].mean()
    minor_variance = abs(np.linalg.eigvalsh(np.cov(samples.rays[:, :2].T))[0])
    narrow_side = 4 * np.sqrt(minor_variance) * surface_depth  # a filled ellipse spans four standard deviations
    center = samples.rays.mean(axis=0) * (surface_depth + CENTER_OFFSET_RATIO * narrow_side)
    extent, axes = _fit_oriented_box(surface_points - center)
    x, y, z, w = Rotation.from_matrix(axes).as_quat().tolist()
    return replace(detection, position=tuple(center.tolist()), extent=tuple(extent.tolist()), orientation=(x, y, z, w))


def _sample_depth(detection: Detection, depth: Depth, frame_size: tuple[int, int]) -> _DepthSamples:
    x, y, width, height = detection.box
    mask = cv2.resize(detection.mask.astype(np.uint8), (SAMPLE_GRID_SIZE,) * 2, interpolation=cv2.INTER_NEAREST_EXACT)
    rows, columns = np.nonzero(mask)
    if not len(rows):
        return _DepthSamples(np.empty((0, 3)), np.empty(0), np.empty(0))
    edge_distances = cv2.distanceTransform(np.pad(mask, 1), cv2.DIST_L2, 3)[1:-1, 1:-1]
    pixels = np.column_stack(
        [x + (columns + 0.5) * width / SAMPLE_GRID_SIZE, y + (rows + 0.5) * height / SAMPLE_GRID_SIZE]
    )
    depth_size = depth.meters.shape[::-1]
    depth_columns, depth_rows = (pixels / frame_size * depth_size).astype(int).clip(0, np.subtract(depth_size, 1)).T

    undistort_points = cv2.fisheye.undistortPoints if depth.fisheye else cv2.undistortPoints
    distortion = depth.distortion if depth.distortion.size else np.zeros(4)
    normalized_points = undistort_points(pixels[:, None] - 0.5, depth.intrinsics, distortion).reshape(-1, 2)
    return _DepthSamples(
        np.column_stack([normalized_points, np.ones(len(pixels))]),
        depth.meters[depth_rows, depth_columns].astype(float),
        edge_distances[rows, columns],
    )


def _find_inliers(samples: _DepthSamples) -> np.ndarray:
    """Reject holes and background at the mask's boundary, by comparison with the median depth of its interior."""
    is_valid = samples.depths > 0
    is_interior = is_valid & (samples.edge_distances >= np.median(samples.edge_distances[is_valid]))
    median_depth = np.median(samples.depths[is_interior])
    object_length = np.ptp(samples.rays[:, :2], axis=0).max() * median_depth
    return is_valid & (abs(samples.depths - median_depth) < MAX_DEPTH_DEVIATION_RATIO * object_length)


def _fit_oriented_box(offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return side lengths and right-handed principal axes (columns), major axis first, for offsets from the center.

    The hidden half of the object is assumed to mirror the visible half.
    """
    axes = np.linalg.eigh(offsets.T @ offsets)[1][:, ::-1]
    # Make each axis's largest component positive, so that signs do not flip between frames.
    largest_components = axes[abs(axes[:, :2]).argmax(axis=0), [0, 1]]
    axes[:, :2] *= np.sign(largest_components)
    axes[:, 2] = np.cross(axes[:, 0], axes[:, 1])
    return 2 * np.quantile(abs(offsets @ axes), EXTENT_QUANTILE, axis=0), axes
