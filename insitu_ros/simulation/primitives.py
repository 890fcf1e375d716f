"""Textured boxes, cylinders and spheres, and their intersections with rays.

Each shape fills the unit cube, from -1 to 1 on each axis with z up. A `Primitive` scales and positions a shape.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy.spatial.transform import Rotation

from insitu_ros.imaging.drawing import Color
from insitu_ros.records import Vector

# Takes a ray origin (3,) and directions (3, n) in unit-cube coordinates. Returns the ray parameter of each first
# intersection (n,), which is NaN for a miss, and the surface normals (3, n).
Intersector = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]

# (4, 8), in homogeneous coordinates.
UNIT_CUBE_CORNERS = np.array([(*corner, 1.0) for corner in itertools.product((-1.0, 1.0), repeat=3)]).T
BOX_SIDE_COUNT = 4


def intersect_box(origin: np.ndarray, directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    entries, exits = _intersect_slabs(origin, directions)
    distances = entries.max(axis=0)
    is_hit = distances < exits.min(axis=0)
    is_entry_axis = entries == distances
    return np.where(is_hit, distances, np.nan), -np.sign(directions) * is_entry_axis


def intersect_cylinder(origin: np.ndarray, directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    cap_entries, cap_exits = _intersect_slabs(origin[2:], directions[2:])
    side_entries, side_exits = _intersect_unit_sphere(origin[:2], directions[:2])
    distances = np.maximum(cap_entries[0], side_entries)
    is_hit = distances < np.minimum(cap_exits[0], side_exits)
    is_on_cap = cap_entries[0] > side_entries
    normals_xy = np.where(is_on_cap, 0, origin[:2, None] + distances * directions[:2])
    normals_z = np.where(is_on_cap, -np.sign(directions[2]), 0)
    return np.where(is_hit, distances, np.nan), np.vstack([normals_xy, normals_z])


def intersect_sphere(origin: np.ndarray, directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    distances, _ = _intersect_unit_sphere(origin, directions)
    return distances, origin[:, None] + distances * directions


def _intersect_slabs(origin: np.ndarray, directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the ray parameters (axes, n) at which rays enter and exit the interval from -1 to 1 on each axis."""
    lower_distances = (-1 - origin[:, None]) / directions
    upper_distances = (1 - origin[:, None]) / directions
    return np.minimum(lower_distances, upper_distances), np.maximum(lower_distances, upper_distances)


def _intersect_unit_sphere(origin: np.ndarray, directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the ray parameters (n,) at entry and exit, by solving a·t² + b·t + c = 0. In 2D the sphere is a circle."""
    a = (directions * directions).sum(axis=0)
    half_b = origin @ directions
    c = origin @ origin - 1
    root = np.sqrt(half_b * half_b - a * c)
    return (-half_b - root) / a, (-half_b + root) / a


def build_pose(position: Vector = (0, 0, 0), angles: Vector = (0, 0, 0)) -> np.ndarray:
    """Return a 4×4 transform that rotates about z, x and y, then translates. `angles` is (x, y, z) in degrees."""
    x_angle, y_angle, z_angle = angles
    pose = np.eye(4)
    pose[:3, :3] = Rotation.from_euler("zxy", [z_angle, x_angle, y_angle], degrees=True).as_matrix()
    pose[:3, 3] = position
    return pose


@dataclass(frozen=True, eq=False)
class Primitive:
    intersector: Intersector
    transform: np.ndarray  # 4×4, from the unit cube to meters
    texture: np.ndarray  # a BGR image wrapped around the z axis; its top left pixel also colors the flat ends

    def apply_pose(self, pose: np.ndarray) -> "Primitive":
        """Return a copy moved by a 4×4 transform."""
        return replace(self, transform=pose @ self.transform)

    def sample_texture(self, points: np.ndarray, normals: np.ndarray) -> np.ndarray:
        """Return (n, 3) BGR for surface points (3, n) with their normals (3, n), in unit-cube coordinates."""
        x, y, z = points
        # The texture coordinate u makes one turn about the z axis from 0 to 1, and v runs from top to bottom.
        if self.intersector is intersect_box:  # an equal part of the texture on each side, undistorted
            side_index = np.round(np.arctan2(normals[0], -normals[1]) / (np.pi / 2))
            position_on_side = (y * normals[0] - x * normals[1] + 1) / 2
            u = (position_on_side + side_index) / BOX_SIDE_COUNT
        else:
            u = np.arctan2(x, -y) / (2 * np.pi) + 1 / 4  # centers the first of two labels on the front
        v = (1 - z) / 2
        row_count, column_count = self.texture.shape[:2]
        rows = (v * row_count).astype(int).clip(0, row_count - 1)
        columns = (u % 1 * column_count).astype(int) % column_count
        is_on_side = (normals[0] != 0) | (normals[1] != 0)
        return self.texture[np.where(is_on_side, rows, 0), np.where(is_on_side, columns, 0)]


def build_box(size: Vector, center: Vector, texture: np.ndarray | Color) -> Primitive:
    return _build_primitive(intersect_box, size, center, texture)


def build_cylinder(diameter: float, height: float, center_z: float, texture: np.ndarray | Color) -> Primitive:
    """Build an upright cylinder on the z axis."""
    return _build_primitive(intersect_cylinder, (diameter, diameter, height), (0, 0, center_z), texture)


def build_ellipsoid(size: Vector, center: Vector, texture: np.ndarray | Color, angles: Vector = (0, 0, 0)) -> Primitive:
    return _build_primitive(intersect_sphere, size, center, texture, angles)


def _build_primitive(
    intersector: Intersector, size: Vector, center: Vector, texture: np.ndarray | Color, angles: Vector = (0, 0, 0)
) -> Primitive:
    """`size` has the full side lengths in meters. `texture` is a BGR image or one color."""
    scaling = np.diag([*np.divide(size, 2), 1])
    return Primitive(intersector, build_pose(center, angles) @ scaling, np.array(texture, np.uint8, ndmin=3))
