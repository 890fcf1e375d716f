"""Validation and subsampling of depth maps."""

from typing import Any

import numpy as np

from insitu_ros.errors import BadInput
from insitu_ros.imaging.images import compute_limited_size, get_image_size
from insitu_ros.stage_records import Depth

MAX_DEPTH_MAP_SIZE = 160  # pixels a side; positions sample only 20×20 points of each box
MAX_ASPECT_RATIO_ERROR = 0.03  # relative; allows for sizes that a driver has rounded
MAX_NEAREST_READING_METERS = 100  # float depth with no nearer reading is assumed to be in millimeters
MAX_READING_METERS = 1000  # drivers mark invalid pixels with larger values
DISTORTION_COEFFICIENT_COUNTS = (0, 4, 5, 8, 12, 14)  # the models that OpenCV supports
FISHEYE_COEFFICIENT_COUNTS = (0, 4)


def subsample_depth(depth: Any, size: tuple[int, int]) -> np.ndarray:
    """Convert uint16 millimeters or float meters to `Depth.meters`. `size` is the color frame's (width, height)."""
    if not isinstance(depth, np.ndarray) or depth.ndim < 2 or depth.shape[2:] not in ((), (1,)) or not depth.size:
        raise BadInput(f"Depth must be an array of shape (height, width), not {getattr(depth, 'shape', type(depth))}")
    is_float = depth.dtype.kind == "f"
    if depth.dtype.type is not np.uint16 and not is_float:
        raise BadInput(f"Depth must be uint16 millimetres or float32 metres, not {depth.dtype}")
    width, height = get_image_size(depth)
    if abs(width * size[1] / (height * size[0]) - 1) > MAX_ASPECT_RATIO_ERROR:
        raise BadInput(
            f"Depth of {width}×{height} is not registered to colour of {size[0]}×{size[1]}: their aspect ratios differ"
        )

    # Nearest-neighbor sampling: averaging across a depth edge would give a point on neither surface.
    column_count, row_count = compute_limited_size((width, height), MAX_DEPTH_MAP_SIZE)
    columns = ((np.arange(column_count) + 0.5) * width / column_count).astype(int)
    rows = ((np.arange(row_count) + 0.5) * height / row_count).astype(int)
    samples = np.ma.filled(depth[np.ix_(rows, columns)], 0).reshape(row_count, column_count)

    meters = samples if is_float else samples * 0.001
    nearest = float(meters[meters > 0].min(initial=np.inf))
    if MAX_NEAREST_READING_METERS < nearest < 2**16:
        raise BadInput(f"Float depth must be in metres, but its nearest reading is {nearest:g}. Is it in millimetres?")
    return np.where((meters > 0) & (meters < MAX_READING_METERS), meters, 0).astype(np.float16)


def build_depth(
    depth: Any, size: tuple[int, int], intrinsics: Any, distortion: Any = None, fisheye: bool = False
) -> Depth:
    """Validate a depth map. `size`, `intrinsics` (3×3) and `distortion` are those of the color frame."""
    matrix = _to_float_vector(intrinsics)
    if matrix is None or matrix.size != 9:
        raise BadInput("Depth needs `intrinsics`, the colour camera's 3×3 matrix")
    matrix = matrix.reshape(3, 3)
    if not np.isfinite(matrix).all() or min(matrix[0, 0], matrix[1, 1]) <= 0:
        raise BadInput(f"The intrinsics hold no focal length, so the camera is not calibrated: {matrix.tolist()}")
    if matrix[2, :2].any():
        raise BadInput(f"The intrinsics look transposed, since their last row is not 0, 0, 1: {matrix.tolist()}")
    coefficients = _to_float_vector(() if distortion is None else distortion)
    counts = FISHEYE_COEFFICIENT_COUNTS if fisheye else DISTORTION_COEFFICIENT_COUNTS
    if coefficients is None or len(coefficients) not in counts or not np.isfinite(coefficients).all():
        raise BadInput(f"Distortion must be {' or '.join(map(str, counts[1:]))} numbers, not {distortion!r}")
    return Depth(subsample_depth(depth, size), matrix, coefficients, fisheye)


def _to_float_vector(values: Any) -> np.ndarray | None:
    try:
        with np.errstate(all="ignore"):  # a value that overflows becomes infinite, which the caller rejects
            return np.asarray(values).astype(float, casting="same_kind").ravel()
    except (TypeError, ValueError, OverflowError):
        return None
