"""Propagates tracks between inferences with optical flow, and detects their occlusion photometrically.

Flow measures the motion that a Kalman filter would have to predict, and prediction fails where it matters most: when
the camera shakes or reverses. Points are (x, y) and boxes xyxy, both in fractions of the frame.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from insitu_ros.imaging import boxes
from insitu_ros.imaging.images import resize_mask
from insitu_ros.stage_records import FrameInfo, Match

GRID_SIZE = 12  # cells along each side of a template
FULL_BOUNDS = (0, 0, GRID_SIZE, GRID_SIZE)
MIN_CELL_COVERAGE = 0.6  # for a cell to be on the object, relative to the best-covered cell
OCCLUSION_THRESHOLD_LEVELS = 28  # the color change from which a cell counts as occluded
MIN_LINE_VISIBLE_FRACTION = 0.3  # of a row's or column's object cells, for it to stay in the box
BOUNDS_TOLERANCE_CELLS = 1  # edge cells change color with any drift, so a side moves only by more than this
CROPPED_MASK_PIXELS_PER_CELL = 4

# An object moves independently if its own flow gives a photometric error this much lower than the camera's motion,
INDEPENDENT_MOTION_MARGIN = 0.1
INDEPENDENT_MOTION_VISIBLE_FRACTION = 0.5  # and more than this fraction of it is visible.

AFFINE_FIT_SCALE = 1000  # OpenCV's robust estimator expects coordinates of pixel magnitude

_CELL_CENTERS = ((np.indices((GRID_SIZE, GRID_SIZE))[::-1].reshape(2, -1).T + 0.5) / GRID_SIZE).astype(np.float32)
_CAMERA_MOTION_POINTS = np.stack(np.meshgrid(np.linspace(0.05, 0.95, 12), np.linspace(0.05, 0.95, 9)), 2).reshape(
    1, -1, 2
)
# A local search of half a pixel of the downsampled image, which keeps flow errors from accumulating.
_SEARCH_OFFSETS = (np.array([(0, 0), (1, 0), (-1, 0), (0, 1), (0, -1)]) / (320, 240)).astype(np.float32)


@dataclass(frozen=True, eq=False)
class TrackTemplate:
    """A match's mask and a grid of its colors, at its current position. Cell arrays are flat, in row-major order."""

    full_box: np.ndarray  # including the occluded part
    mask: np.ndarray  # booleans that span `full_box`
    object_cells: np.ndarray  # booleans
    colors: np.ndarray  # (cells, 3) BGR, at the time of the match
    visible_cells: np.ndarray  # booleans: object cells that still have their color
    # As in a hand. Such an object rotates and blurs, so a color change does not indicate occlusion.
    moves_independently: bool = False
    photometric_error: float = 0.0  # from 0 to 1
    visible_bounds: tuple[int, int, int, int] = FULL_BOUNDS  # xyxy in cells

    @classmethod
    def from_match(cls, match: Match, frame: FrameInfo) -> "TrackTemplate":
        box = boxes.xywh_to_xyxy(match.box) / (frame.size * 2)
        coverage = cv2.resize(match.mask.astype(np.float32), (GRID_SIZE, GRID_SIZE), interpolation=cv2.INTER_AREA)
        object_cells = coverage.ravel() >= MIN_CELL_COVERAGE * coverage.max()
        [colors] = _sample_image(frame.downsampled_image, _compute_cell_centers(box[None]))
        return cls(box, match.mask, object_cells, colors, object_cells)

    @cached_property
    def box(self) -> np.ndarray:
        """The box of the visible part."""
        left, top, right, bottom = self.full_box.tolist()
        origin = np.array([left, top] * 2)
        size = np.array([right - left, bottom - top] * 2)
        return origin + size * self.visible_bounds / GRID_SIZE

    @cached_property
    def visible_fraction(self) -> float:
        return np.count_nonzero(self.visible_cells) / np.count_nonzero(self.object_cells)

    @property
    def visible_mask(self) -> np.ndarray:
        """Booleans that span `box`."""
        if self.visible_bounds == FULL_BOUNDS:
            return self.mask
        left, top, right, bottom = (CROPPED_MASK_PIXELS_PER_CELL * bound for bound in self.visible_bounds)
        return resize_mask(self.mask, (CROPPED_MASK_PIXELS_PER_CELL * GRID_SIZE,) * 2)[top:bottom, left:right]


def propagate_with_flow(templates: Sequence[TrackTemplate], frame: FrameInfo) -> list[TrackTemplate]:
    """Move templates from the previous frame to `frame`.

    Each follows its own flow or the camera's motion, whichever gives the lower photometric error: an occluder that
    passes in front drags the local flow along.
    """
    if not templates or frame.optical_flow is None:
        return list(templates)
    full_boxes = np.array([template.full_box for template in templates])
    object_cells = np.array([template.object_cells for template in templates])
    colors = np.array([template.colors for template in templates])
    visible_cells = np.array([template.visible_cells for template in templates])
    moves_independently = np.array([template.moves_independently for template in templates])
    cell_centers = _compute_cell_centers(full_boxes)
    flow = frame.optical_flow.astype(np.float32)
    indices = np.arange(len(templates))

    def compute_errors(shifts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For (templates, shifts, 2), return each cell's color change in levels, and each photometric error."""
        sampled = _sample_image(frame.downsampled_image, cell_centers[:, None] + shifts[:, :, None])
        blue, green, red = np.moveaxis(np.abs(np.subtract(sampled, colors[:, None], dtype=np.int16)), 3, 0)
        changes = np.maximum(np.maximum(blue, green), red)  # faster than a reduction over the short last axis
        totals = (np.minimum(changes, OCCLUSION_THRESHOLD_LEVELS) * object_cells[:, None]).sum(2)
        return changes, totals / (OCCLUSION_THRESHOLD_LEVELS * object_cells.sum(1)[:, None])

    shifts = np.zeros((len(templates), 1, 2), np.float32)
    if flow.any():
        own_shifts = _compute_median_flow(flow, cell_centers, visible_cells)
        camera_shifts = _estimate_camera_motion(flow, boxes.compute_centers(full_boxes))
        own_errors, camera_errors = compute_errors(np.stack([own_shifts, camera_shifts], 1))[1].T
        is_mostly_visible = visible_cells.sum(1) > INDEPENDENT_MOTION_VISIBLE_FRACTION * object_cells.sum(1)
        moves_independently |= (camera_errors - own_errors > INDEPENDENT_MOTION_MARGIN) & is_mostly_visible
        follows_own_flow = moves_independently | (own_errors <= camera_errors)
        shifts = np.where(follows_own_flow[:, None], own_shifts, camera_shifts)[:, None] + _SEARCH_OFFSETS

    changes, errors = compute_errors(shifts)
    best = indices, errors.argmin(1)
    full_boxes = full_boxes + np.tile(shifts[best], 2)
    visible_cells = object_cells & ((changes[best] < OCCLUSION_THRESHOLD_LEVELS) | moves_independently[:, None])
    visible_bounds = _compute_visible_bounds(object_cells, visible_cells).tolist()
    best_errors = errors[best]
    return [
        TrackTemplate(
            full_boxes[index],
            template.mask,
            template.object_cells,
            template.colors,
            visible_cells[index],
            bool(moves_independently[index]),
            best_errors[index],
            tuple(visible_bounds[index]),
        )
        for index, template in enumerate(templates)
    ]


def _compute_cell_centers(full_boxes: np.ndarray) -> np.ndarray:
    """Return (boxes, cells, 2) points."""
    sizes = boxes.compute_box_sizes(full_boxes)
    return (full_boxes[:, None, :2] + sizes[:, None] * _CELL_CENTERS).astype(np.float32)


def _sample_image(image: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Interpolate `image` at (..., count, 2) points, giving (..., count, channels)."""
    point_rows = points.reshape(-1, *points.shape[-2:]).astype(np.float32, copy=False)
    pixels = cv2.transform(point_rows, np.array([[image.shape[1], 0, -0.5], [0, image.shape[0], -0.5]]))
    values = cv2.remap(image, pixels, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)  # type: ignore[call-overload]
    return values.reshape(*points.shape[:-1], -1)


def _compute_median_flow(flow: np.ndarray, cell_centers: np.ndarray, visible_cells: np.ndarray) -> np.ndarray:
    """Return (templates, 2): the median flow over each template's visible cells, or zero if it has none."""
    # Occluded cells get a flow of one whole frame, which sorts last.
    sorted_flow = np.sort(np.where(visible_cells[..., None], _sample_image(flow, cell_centers), 1), 1)
    medians = sorted_flow[np.arange(len(sorted_flow)), visible_cells.sum(1) // 2]
    return np.where(visible_cells.any(1, keepdims=True), medians, 0)


def _estimate_camera_motion(flow: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Fit an affine transform to the flow by least median of squares, and return its shift at (count, 2) points."""
    targets = _CAMERA_MOTION_POINTS + _sample_image(flow, _CAMERA_MOTION_POINTS)
    affine, _ = cv2.estimateAffine2D(
        AFFINE_FIT_SCALE * _CAMERA_MOTION_POINTS,
        AFFINE_FIT_SCALE * targets,
        method=cv2.LMEDS,
        maxIters=30,
        refineIters=1,
    )
    moved = points if affine is None else points @ affine[:, :2].T + affine[:, 2] / AFFINE_FIT_SCALE
    return (moved - points).astype(np.float32)


def _compute_visible_bounds(object_cells: np.ndarray, visible_cells: np.ndarray) -> np.ndarray:
    """Return (templates, 4) xyxy in cells, without the occluded outer rows and columns."""
    object_counts = _count_cells_per_line(object_cells)
    has_object = object_counts > 0
    is_visible = _count_cells_per_line(visible_cells) >= MIN_LINE_VISIBLE_FRACTION * object_counts
    bounds = _compute_bounds(is_visible & has_object)
    return np.where(np.abs(bounds - _compute_bounds(has_object)) > BOUNDS_TOLERANCE_CELLS, bounds, FULL_BOUNDS)


def _count_cells_per_line(cells: np.ndarray) -> np.ndarray:
    """Return (templates, 2, GRID_SIZE): the counts in each column, and in each row."""
    grids = cells.reshape(-1, GRID_SIZE, GRID_SIZE)
    return np.stack([grids.sum(1), grids.sum(2)], 1)


def _compute_bounds(marked_lines: np.ndarray) -> np.ndarray:
    """Return (templates, 4) xyxy in cells around the marked columns and rows."""
    return np.concatenate([marked_lines.argmax(2), GRID_SIZE - marked_lines[..., ::-1].argmax(2)], 1)
