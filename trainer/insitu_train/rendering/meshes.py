"""The triangle mesh type, its geometric primitives, and the reader for textured scans."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from insitu_ros.errors import BadInput
from insitu_train.rendering.textures import TEXTURE_SIZE

DECIMATION_GRID_SIZE = 28  # voxels along a scan's longest side; the decimated scan renders five times as fast


@dataclass(frozen=True)
class Mesh:
    """A triangle mesh with z up."""

    vertices: np.ndarray  # (vertex_count, 3)
    uv: np.ndarray  # (vertex_count, 2) texture coordinates, with the origin at the top left
    faces: np.ndarray  # (face_count, 3) vertex indices

    def scale_to_size(self, size: float, axis_scales: np.ndarray | float = 1.0) -> "Mesh":
        """Multiply by `axis_scales`, center the bounding box, and scale its longest side to `size`."""
        vertices = self.vertices * axis_scales
        vertices = vertices - (vertices.min(0) + vertices.max(0)) / 2
        return replace(self, vertices=vertices * size / np.ptp(vertices, axis=0).max())


def read_scan(directory: Path) -> tuple[Mesh, np.ndarray]:
    """Return the decimated `mesh.obj`, and `texture.jpg` as a BGR image of `TEXTURE_SIZE`."""
    import trimesh

    texture = cv2.imread(str(directory / "texture.jpg"))
    if texture is None or not (directory / "mesh.obj").is_file():
        raise BadInput(f"The scan directory {directory} must contain mesh.obj and a readable texture.jpg")
    scan = trimesh.load_mesh(directory / "mesh.obj", process=False, skip_materials=True)
    uv = np.array(scan.visual.uv)  # type: ignore[union-attr]
    uv[:, 1] = 1 - uv[:, 1]  # OBJ has its origin at the bottom left
    mesh = _decimate_mesh(Mesh(np.asarray(scan.vertices), uv, np.asarray(scan.faces)))
    return mesh, cv2.resize(texture, TEXTURE_SIZE, interpolation=cv2.INTER_AREA)


def _decimate_mesh(mesh: Mesh) -> Mesh:
    """Apply vertex clustering: move each vertex to the mean of its voxel, and drop the degenerate faces."""
    voxels = np.floor(mesh.vertices / np.ptp(mesh.vertices, axis=0).max() * DECIMATION_GRID_SIZE)
    _, voxel_indices = np.unique(voxels, axis=0, return_inverse=True)
    voxel_sums = np.stack([np.bincount(voxel_indices, coordinates) for coordinates in mesh.vertices.T], 1)
    voxel_means = voxel_sums / np.bincount(voxel_indices)[:, None]
    face_voxels = voxel_indices[mesh.faces]
    has_distinct_corners = (face_voxels != np.roll(face_voxels, 1, axis=1)).all(1)
    used_vertices, faces = np.unique(mesh.faces[has_distinct_corners], return_inverse=True)
    return Mesh(voxel_means[voxel_indices[used_vertices]], mesh.uv[used_vertices], faces.reshape(-1, 3))


def revolve_profile(radii: np.ndarray, heights: np.ndarray, exponent: float = 2.0, segment_count: int = 24) -> Mesh:
    """Sweep a profile around z. The cross section is a superellipse: a circle at `exponent` 2, squarer above."""
    ring_size = segment_count + 1  # the seam has two vertices, with different texture coordinates
    angles = np.linspace(0, 2 * np.pi, ring_size)
    ring = np.stack([np.cos(angles), np.sin(angles)], 1)
    ring /= (np.abs(ring) ** exponent).sum(1, keepdims=True) ** (1 / exponent)
    vertices = np.dstack([radii[:, None, None] * ring, np.repeat(heights[:, None], ring_size, 1)])

    arc_lengths = np.append(0, np.hypot(np.diff(radii), np.diff(heights)).cumsum())
    uv = np.dstack(np.meshgrid(angles / np.pi, 1 - arc_lengths / arc_lengths[-1]))

    lower_left = (np.arange(len(radii) - 1)[:, None] * ring_size + np.arange(segment_count)).ravel()
    lower_right = lower_left + 1
    upper_left = lower_left + ring_size
    upper_right = upper_left + 1
    lower_faces = np.column_stack([lower_left, lower_right, upper_right])
    upper_faces = np.column_stack([lower_left, upper_right, upper_left])
    return Mesh(vertices.reshape(-1, 3), uv.reshape(-1, 2), np.vstack([lower_faces, upper_faces]))


def create_cube() -> Mesh:
    """Return a cube of side 2, with the whole texture on its front and back, and a strip of it on each other side."""
    front_vertices = np.array([[-1, 1, -1], [-1, -1, -1], [-1, -1, 1], [-1, 1, 1]], float)
    faces = np.array([[0, 1, 2], [0, 2, 3]])
    sides = [  # Euler angles in degrees, and the texture window as xyxy
        ((0, 0, 0), (0, 0, 1, 1)),
        ((0, 0, 180), (0, 0, 1, 1)),
        ((0, 0, 90), (0, 0, 0.4, 1)),
        ((0, 0, 270), (0.6, 0, 1, 1)),
        ((0, 90, 0), (0, 0, 1, 0.3)),
        ((0, 270, 0), (0, 0.7, 1, 1)),
    ]
    parts = []
    for angles, (left, top, right, bottom) in sides:
        vertices = Rotation.from_euler("xyz", angles, degrees=True).apply(front_vertices)
        uv = np.array([[left, bottom], [right, bottom], [right, top], [left, top]])
        parts.append(Mesh(vertices, uv, faces))
    return merge_meshes(parts)


def create_cylinder(exponent: float = 2.0) -> Mesh:
    """Return a beveled cylinder of radius 1 and height 2. See `revolve_profile` for `exponent`."""
    radii = np.array([0, 0.95, 1, 1, 0.95, 0])
    heights = np.array([-1, -1, -0.95, 0.95, 1, 1])
    return revolve_profile(radii, heights, exponent, segment_count=16)


def create_sphere() -> Mesh:
    angles = np.linspace(0, np.pi, 9)
    return revolve_profile(np.sin(angles), -np.cos(angles), segment_count=12)


def create_torus(tube_radius: float) -> Mesh:
    """Return a torus around z with a major radius of 1."""
    angles = np.linspace(0, 2 * np.pi, 7)
    return revolve_profile(1 + tube_radius * np.cos(angles), tube_radius * np.sin(angles), segment_count=14)


def merge_meshes(parts: Sequence[Mesh]) -> Mesh:
    faces = []
    vertex_count = 0
    for part in parts:
        faces.append(part.faces + vertex_count)
        vertex_count += len(part.vertices)
    vertices = np.vstack([part.vertices for part in parts])
    uv = np.vstack([part.uv for part in parts])
    return Mesh(vertices, uv, np.vstack(faces))
