"""A ray caster that renders primitives on an infinite table, with depth and ground truth.

Lengths are in meters. The world frame has z up, with the table at z = 0. The optical frame has y down and z forward.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from insitu_ros.records import Box, Vector
from insitu_ros.simulation.primitives import UNIT_CUBE_CORNERS, Primitive
from insitu_ros.simulation.textures import generate_wood

FOCAL_LENGTH_RATIO = 1.25  # relative to the image's shorter side, across which the field of view is 44°
BLUR_KERNEL_SIZE = (3, 3)  # pixels; the blur replaces antialiasing
BLUR_SIGMA_PIXELS = 0.6

# Blinn-Phong shading with one directional light. The diffuse term is not clamped, so unlit sides still show shape.
LIGHT_DIRECTION = np.array([-0.42, -0.5, 0.757])  # toward the light, in the world frame
AMBIENT_GAIN = 0.66
DIFFUSE_GAIN = 0.36
SPECULAR_GRAY_LEVELS = 45
SPECULAR_EXPONENT = 32

# The table's texture is centered on the origin, and mirrored beyond its edges.
TABLE_SIDE_PIXELS = 1024
TABLE_SIDE_METERS = 1.6
TABLE_FROM_WORLD = np.array(  # the homography from (x, y) on the table to texture pixels
    [
        [1, 0, TABLE_SIDE_METERS / 2],
        [0, 1, TABLE_SIDE_METERS / 2],
        [0, 0, TABLE_SIDE_METERS / TABLE_SIDE_PIXELS],
    ]
)

# A primitive's shadow is that of its bounding box, narrowed so that it also suits round shapes.
SHADOW_WIDTH_RATIO = 0.88
SHADOW_LENGTH_RATIO = 0.6  # relative to the geometrically correct length
SHADOW_OPACITY = 90  # out of 255
SHADOW_DOWNSAMPLING_FACTOR = 4  # shadows are blurred, so they need less resolution than the texture
SHADOW_BLUR_SIGMA_PIXELS = 2  # at that lower resolution


class Instance(NamedTuple):
    """A model in a scene."""

    name: str | None  # None for the gripper, which has no ground truth
    primitives: list[Primitive]

    def apply_pose(self, pose: np.ndarray) -> "Instance":
        """Return a copy moved by a 4×4 transform."""
        return Instance(self.name, [primitive.apply_pose(pose) for primitive in self.primitives])


@dataclass(frozen=True, eq=False)
class GroundTruth:
    """An object that is at least partly visible in a shot."""

    name: str
    box: Box  # xywh of the visible part
    mask: np.ndarray  # booleans, (box height, box width)
    center: Vector  # of the whole object's 3D bounding box, in the optical frame


@dataclass(frozen=True, eq=False)
class Shot:
    """One rendered frame."""

    image: np.ndarray  # (height, width, 3) BGR uint8
    depth: np.ndarray  # (height, width) float32 meters
    intrinsics: np.ndarray  # 3×3 camera matrix
    stamp: float  # seconds
    ground_truth: list[GroundTruth]


def build_view_matrix(target: Vector, distance: float, azimuth: float, elevation: float) -> np.ndarray:
    """Return the 4×4 transform from the world to a camera that faces `target`.

    Angles are in degrees. At azimuth 0 the camera faces +y, and at a positive elevation it faces downward.
    """
    yaw, pitch = np.radians([azimuth, elevation])
    forward = np.array([-np.sin(yaw) * np.cos(pitch), np.cos(yaw) * np.cos(pitch), -np.sin(pitch)])
    right = np.array([np.cos(yaw), np.sin(yaw), 0])
    down = np.cross(forward, right)
    camera_position = target - distance * forward
    view_matrix = np.eye(4)
    view_matrix[:3, :3] = [right, down, forward]
    view_matrix[:3, 3] = -view_matrix[:3, :3] @ camera_position
    return view_matrix


def bake_table_texture(instances: Sequence[Instance], seed: int) -> np.ndarray:
    """Return a BGR wood texture with the soft shadows of `instances`."""
    shadow_side = TABLE_SIDE_PIXELS // SHADOW_DOWNSAMPLING_FACTOR
    shadow_map = np.zeros((shadow_side, shadow_side), np.uint8)
    for instance in instances:
        for primitive in instance.primitives:
            cv2.fillConvexPoly(shadow_map, _compute_shadow_polygon(primitive), (SHADOW_OPACITY,))
    light_map = 255 - cv2.GaussianBlur(shadow_map, (0, 0), SHADOW_BLUR_SIGMA_PIXELS)
    light_map = cv2.resize(light_map, (TABLE_SIDE_PIXELS, TABLE_SIDE_PIXELS))
    wood = generate_wood(seed, TABLE_SIDE_PIXELS)
    return cv2.multiply(wood, cv2.cvtColor(light_map, cv2.COLOR_GRAY2BGR), scale=1 / 255)


def _compute_shadow_polygon(primitive: Primitive) -> np.ndarray:
    """Project the bounding box onto the table along the light. Return its convex hull in shadow map pixels."""
    narrowed_corners = UNIT_CUBE_CORNERS * [[SHADOW_WIDTH_RATIO], [SHADOW_WIDTH_RATIO], [1], [1]]
    corners = (primitive.transform @ narrowed_corners)[:3]
    x, y, _ = corners - SHADOW_LENGTH_RATIO * np.outer(LIGHT_DIRECTION / LIGHT_DIRECTION[2], corners[2])
    homogeneous = TABLE_FROM_WORLD @ [x, y, np.ones_like(x)]
    pixels = homogeneous[:2] / homogeneous[2] / SHADOW_DOWNSAMPLING_FACTOR
    return cv2.convexHull(pixels.T.round().astype(np.int32))


def render_shot(
    instances: Sequence[Instance],
    table_texture: np.ndarray,
    view_matrix: np.ndarray,
    size: tuple[int, int],
    stamp: float,
) -> Shot:
    """Render at `size` (width, height). The camera must point down steeply enough to keep the horizon out of view."""
    width, height = size
    focal_length = FOCAL_LENGTH_RATIO * min(size)
    intrinsics = np.array([[focal_length, 0, (width - 1) / 2], [0, focal_length, (height - 1) / 2], [0, 0, 1]])
    image, depth = _render_table(table_texture, view_matrix, intrinsics, size)

    light_direction = view_matrix[:3, :3] @ LIGHT_DIRECTION
    instance_map = np.zeros((height, width), np.uint8)  # 0 is the table
    for instance_id, instance in enumerate(instances, start=1):
        for primitive in instance.apply_pose(view_matrix).primitives:
            pixels, depths, colors = _cast_rays(primitive, intrinsics, depth, light_direction)
            image[pixels] = colors
            depth[pixels] = depths
            instance_map[pixels] = instance_id

    ground_truth = _extract_ground_truth(instances, instance_map, view_matrix)
    return Shot(cv2.GaussianBlur(image, BLUR_KERNEL_SIZE, BLUR_SIGMA_PIXELS), depth, intrinsics, stamp, ground_truth)


def _render_table(
    texture: np.ndarray, view_matrix: np.ndarray, intrinsics: np.ndarray, size: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the image and the depth of the plane z = 0, from its homography."""
    width, height = size
    world_from_pixel = np.linalg.inv(intrinsics @ view_matrix[:3, [0, 1, 3]])
    image = cv2.warpPerspective(
        texture,
        TABLE_FROM_WORLD @ world_from_pixel,
        size,
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REFLECT,
    )
    # The inverse depth of a plane is affine in the pixel coordinates.
    column_slope, row_slope, offset = world_from_pixel[2].tolist()
    columns = np.arange(width, dtype=np.float32)
    rows = np.arange(height, dtype=np.float32)[:, None]
    return image, 1 / (column_slope * columns + row_slope * rows + offset)


def _cast_rays(
    primitive: Primitive, intrinsics: np.ndarray, depth_buffer: np.ndarray, light_direction: np.ndarray
) -> tuple[tuple[np.ndarray, np.ndarray], np.ndarray, np.ndarray]:
    """Find where a primitive in the optical frame passes the depth test.

    Return those pixels as (rows, columns), their depths (n,) and their BGR colors (n, 3).
    """
    height, width = depth_buffer.shape
    homogeneous = intrinsics @ (primitive.transform @ UNIT_CUBE_CORNERS)[:3]
    corner_pixels = (homogeneous[:2] / homogeneous[2]).T.clip(0, (width, height))
    left, top = corner_pixels.min(axis=0).astype(int)
    right, bottom = np.ceil(corner_pixels.max(axis=0)).astype(int)
    rows, columns = np.mgrid[top:bottom, left:right].reshape(2, -1)

    # Each direction has z = 1 in the optical frame, so its ray parameter is the depth.
    cube_from_camera = np.linalg.inv(primitive.transform).astype(np.float32)
    origin = cube_from_camera[:3, 3]
    linear_part = cube_from_camera[:3, :3]
    direction_from_pixel = (linear_part @ np.linalg.inv(intrinsics)).astype(np.float32)
    directions = direction_from_pixel @ np.array([columns, rows, np.ones_like(columns)], np.float32)
    with np.errstate(divide="ignore", invalid="ignore"):  # a miss gives NaN, which fails the depth test
        depths, cube_normals = primitive.intersector(origin, directions)

    visible = np.flatnonzero(depths < depth_buffer[top:bottom, left:right].ravel())
    depths = depths[visible]
    cube_normals = cube_normals[:, visible]
    albedo = primitive.sample_texture(origin[:, None] + depths * directions[:, visible], cube_normals)
    normals = linear_part.T @ cube_normals
    normals /= np.linalg.norm(normals, axis=0)
    return (rows[visible], columns[visible]), depths, _apply_shading(albedo, normals, light_direction)


def _apply_shading(albedo: np.ndarray, normals: np.ndarray, light_direction: np.ndarray) -> np.ndarray:
    """Shade (n, 3) BGR colors. The unit normals (3, n) and the light direction are in the optical frame."""
    halfway = light_direction + np.array([0, 0, -1])  # the second term points toward the camera
    halfway /= np.linalg.norm(halfway)
    diffuse = AMBIENT_GAIN + DIFFUSE_GAIN * (light_direction @ normals)
    specular = SPECULAR_GRAY_LEVELS * (halfway @ normals).clip(0) ** SPECULAR_EXPONENT
    return (albedo * diffuse[:, None] + specular[:, None]).clip(0, 255)


def _extract_ground_truth(
    instances: Sequence[Instance], instance_map: np.ndarray, view_matrix: np.ndarray
) -> list[GroundTruth]:
    ground_truth = []
    for instance_id, instance in enumerate(instances, start=1):
        mask = instance_map == instance_id
        x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
        if instance.name and width > 0:
            box_mask = mask[y : y + height, x : x + width]
            center = _compute_center(instance.primitives, view_matrix)
            ground_truth.append(GroundTruth(instance.name, (x, y, width, height), box_mask, center))
    return ground_truth


def _compute_center(primitives: list[Primitive], view_matrix: np.ndarray) -> Vector:
    """Return the center, in the optical frame, of the bounding box aligned with the first primitive: the body."""
    world_from_body = primitives[0].transform
    world_corners = np.hstack([primitive.transform @ UNIT_CUBE_CORNERS for primitive in primitives])
    body_corners = np.linalg.solve(world_from_body, world_corners)
    body_center = (body_corners.min(axis=1) + body_corners.max(axis=1)) / 2
    x, y, z, _ = (view_matrix @ world_from_body @ body_center).tolist()
    return x, y, z
