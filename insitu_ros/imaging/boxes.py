"""Box geometry. Unless a name says xywh, boxes are xyxy: arrays of shape (..., 4) of left, top, right and bottom.

Functions of two box arrays broadcast their leading dimensions.
"""

from collections.abc import Sequence

import numpy as np

from insitu_ros.records import Box

IOU_EPSILON = 1e-12  # gives two empty boxes an IoU of 0, not NaN


def xywh_to_xyxy(box: Sequence[float]) -> np.ndarray:
    """Convert one box to (4,) float64. Further values, as in OpenCV's component stats, are ignored."""
    x, y, width, height = box[:4]
    return np.array([x, y, x + width, y + height], float)


def xyxy_to_clipped_xywh(box: np.ndarray, size: tuple[int, int]) -> Box:
    """Round one box to whole pixels and clip it to a frame of `size` (width, height). The result is at least 1×1."""
    frame_width, frame_height = size
    left, top, right, bottom = (round(value) for value in box.tolist())
    left = min(max(left, 0), frame_width - 1)
    top = min(max(top, 0), frame_height - 1)
    right = min(right, frame_width)
    bottom = min(bottom, frame_height)
    return left, top, max(right - left, 1), max(bottom - top, 1)


def compute_box_sizes(boxes: np.ndarray) -> np.ndarray:
    """Return (..., 2) widths and heights. An inverted side has length 0."""
    return np.maximum(boxes[..., 2:] - boxes[..., :2], 0)


def compute_centers(boxes: np.ndarray) -> np.ndarray:
    """Return (..., 2) x and y."""
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def compute_areas(boxes: np.ndarray) -> np.ndarray:
    sizes = compute_box_sizes(boxes)
    return sizes[..., 0] * sizes[..., 1]


def compute_intersection_area(boxes_a: np.ndarray, boxes_b: np.ndarray) -> np.ndarray:
    top_left = np.maximum(boxes_a[..., :2], boxes_b[..., :2])
    bottom_right = np.minimum(boxes_a[..., 2:], boxes_b[..., 2:])
    sizes = np.maximum(bottom_right - top_left, 0)
    return sizes[..., 0] * sizes[..., 1]


def compute_iou(boxes_a: np.ndarray, boxes_b: np.ndarray) -> np.ndarray:
    intersection = compute_intersection_area(boxes_a, boxes_b)
    union = compute_areas(boxes_a) + compute_areas(boxes_b) - intersection
    return intersection / (union + IOU_EPSILON)
