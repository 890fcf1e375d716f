"""The camera model of a `CameraInfo` message, and the conditions under which depth applies to a color frame."""

from typing import Any, NamedTuple

import numpy as np

from insitu_ros.errors import BadInput

MAX_STAMP_DIFFERENCE_SECONDS = 0.05  # between a color frame and its depth: half the period of a 10 Hz camera
FISHEYE_DISTORTION_MODELS = ("equidistant", "fisheye")


class CameraModel(NamedTuple):
    intrinsics: np.ndarray  # 3×3 camera matrix
    distortion: np.ndarray  # OpenCV's coefficients; empty for a rectified image
    fisheye: bool


def is_rectified(image_topic: str) -> bool:
    """Apply image_pipeline's naming convention, since an `Image` message does not say."""
    return "image_rect" in image_topic


def build_camera_model(info: Any, size: tuple[int, int], rectified: bool) -> CameraModel:
    """Adapt a `CameraInfo` to frames of `size` (width, height), which may be cropped, binned or resized."""
    camera_matrix = np.reshape(_get_calibration_field(info, "k"), (3, 3))
    projection_matrix = np.reshape(_get_calibration_field(info, "p"), (3, 4))
    use_projection = rectified and projection_matrix[0, 0] > 0  # some drivers leave P at zero
    intrinsics = np.array(projection_matrix[:, :3] if use_projection else camera_matrix, float)
    if not (np.isfinite(intrinsics).all() and intrinsics[0, 0] > 0 and intrinsics[1, 1] > 0):
        raise BadInput("its K has no focal length, so the camera is not calibrated")

    width, height = size
    intrinsics[0, 2] -= info.roi.x_offset
    intrinsics[1, 2] -= info.roi.y_offset
    intrinsics[0] *= width / (info.roi.width or info.width or width)
    intrinsics[1] *= height / (info.roi.height or info.height or height)
    if use_projection:
        return CameraModel(intrinsics, distortion=np.zeros(0), fisheye=False)
    distortion = np.array(_get_calibration_field(info, "d"), float)
    return CameraModel(intrinsics, distortion, fisheye=info.distortion_model in FISHEYE_DISTORTION_MODELS)


def _get_calibration_field(info: Any, name: str) -> Any:
    """ROS 1 spells the fields K, D and P in upper case."""
    return getattr(info, name if hasattr(info, name) else name.upper())


def check_registered(color_header: Any, depth_header: Any) -> None:
    """Raise `BadInput` if the headers name different TF frames. An empty `frame_id` matches any other."""
    color_frame_id = color_header.frame_id.lstrip("/")
    depth_frame_id = depth_header.frame_id.lstrip("/")
    if color_frame_id and depth_frame_id and color_frame_id != depth_frame_id:
        raise BadInput(
            f"it is not registered to color: its frame_id is {depth_frame_id!r} but the color image's is "
            f"{color_frame_id!r}. Use the driver's aligned depth, or depth_image_proc's register node"
        )
