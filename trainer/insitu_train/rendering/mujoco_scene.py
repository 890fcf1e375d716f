"""A MuJoCo scene of objects, tables, hand links, one light and one camera. Units are meters and radians."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from insitu_train.rendering import meshes, textures
from insitu_train.rendering.instance_codes import BACKGROUND_CODE, HAND_CODE, UNLABELED_CODE
from insitu_train.rendering.object_sampling import SceneObject

os.environ.setdefault("MUJOCO_GL", "osmesa")
with suppress(ImportError):
    import triton  # noqa: F401  # torch imports it later, and its LLVM crashes if OSMesa's was loaded first
import mujoco

TABLE_COUNT = 10  # each with its own texture; an image shows one
TABLE_SIDE_METERS = 1.5
TABLE_THICKNESS_METERS = 0.015
TABLE_OFFSET_STD_METERS = 0.12

# Hands and grippers are built from links. The capsules have the lower link indices, and the boxes follow.
CAPSULE_LINK_COUNT = 8
BOX_LINK_COUNT = 4
LINK_COUNT = CAPSULE_LINK_COUNT + BOX_LINK_COUNT
BOX_LINK_ASPECT_RATIO = 0.7

VISIBLE_GEOM_GROUP = 0
HIDDEN_GEOM_GROUP = 5  # MuJoCo does not draw this group by default

MAX_IMAGE_SIZE = (640, 480)  # MuJoCo's default offscreen buffer
MIN_BACKGROUND_CROP_FRACTION = 0.5
SHADOW_PROBABILITY = 0.6
MAX_YAW_RADIANS = 7  # covers a full turn


def sample_yaw(rng: np.random.Generator) -> float:
    return rng.uniform(0, MAX_YAW_RADIANS)


class MujocoScene:
    """All bodies start hidden: place some, aim the camera, and call `render_image`.

    There is no physics. Each body is a mocap body with one geom of the same index: objects, then tables, then links.
    """

    def __init__(self, objects: Sequence[SceneObject], photos: Sequence[np.ndarray], rng: np.random.Generator) -> None:
        self.objects = objects
        self.rng = rng
        self._photos = photos
        self._model = _compile_model(objects, photos, rng)
        self._data = mujoco.MjData(self._model)
        self._renderers: dict[tuple[int, int], mujoco.Renderer] = {}
        self.reset_environment()

    def reset_environment(self) -> None:
        """Hide all bodies, and sample new lighting and a new background."""
        rng = self.rng
        model = self._model
        model.geom_group[:] = HIDDEN_GEOM_GROUP
        light_direction = np.append(rng.normal(0, 0.6, 2), -1)
        model.light_dir[0] = light_direction / np.linalg.norm(light_direction)
        model.light_pos[0] = -2 * model.light_dir[0]
        model.light_diffuse[0] = rng.uniform(0.2, 0.7)
        model.light_castshadow[0] = rng.random() < SHADOW_PROBABILITY
        model.vis.headlight.ambient[:] = rng.uniform(0.15, 0.45)
        model.vis.headlight.diffuse[:] = rng.uniform(0.1, 0.5)
        model.vis.headlight.specular[:] = rng.uniform(0, 0.3)
        self._background = textures.sample_photo_crop(self._photos, MAX_IMAGE_SIZE, MIN_BACKGROUND_CROP_FRACTION, rng)

    def get_body_position(self, body_index: int) -> np.ndarray:
        return self._data.mocap_pos[body_index].copy()

    def get_camera_position(self) -> np.ndarray:
        return self._model.cam_pos[0].copy()

    def place_body(self, body_index: int, position: np.ndarray, rotation: Rotation) -> None:
        """Set the body's pose, and make it visible."""
        self._model.geom_group[body_index] = VISIBLE_GEOM_GROUP
        self._data.mocap_pos[body_index] = position
        self._data.mocap_quat[body_index] = _rotation_to_wxyz(rotation)

    def rotate_body(self, body_index: int, yaw: float) -> None:
        rotation = Rotation.from_euler("z", yaw) * _wxyz_to_rotation(self._data.mocap_quat[body_index])
        self.place_body(body_index, self.get_body_position(body_index), rotation)

    def place_table(self) -> None:
        """Show a random table, with its top at z = 0."""
        rotation = Rotation.from_euler("z", sample_yaw(self.rng))
        body_index = len(self.objects) + int(self.rng.integers(TABLE_COUNT))
        position = np.append(self.rng.normal(0, TABLE_OFFSET_STD_METERS, 2), 0)
        self.place_body(body_index, position, rotation)

    def place_link(self, link_index: int, start: np.ndarray, end: np.ndarray, radius: float, rgb: np.ndarray) -> None:
        """Show a link between the points `start` and `end`. `rgb` is from 0 to 1."""
        body_index = len(self.objects) + TABLE_COUNT + link_index
        half_length = np.linalg.norm(end - start) / 2
        if link_index < CAPSULE_LINK_COUNT:
            self._model.geom_size[body_index] = [radius, half_length, 0]
        else:
            self._model.geom_size[body_index] = [radius, radius * BOX_LINK_ASPECT_RATIO, half_length]
        self._model.geom_rgba[body_index, :3] = rgb
        rotation = Rotation.align_vectors([end - start], [[0, 0, 1]])[0]
        self.place_body(body_index, (start + end) / 2, rotation)

    def aim_camera(
        self, target: np.ndarray, distance: float, azimuth: float, elevation: float, roll: float = 0.0
    ) -> None:
        """Point the camera at `target`. Its vertical field of view is 45°."""
        rotation = Rotation.from_euler("ZXZ", [azimuth, np.pi / 2 - elevation, roll])
        self._model.cam_pos[0] = target + rotation.apply([0, 0, distance])
        self._model.cam_quat[0] = _rotation_to_wxyz(rotation)

    def render_image(self, size: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
        """Return a BGR image and its instance map. `size` is (width, height), up to `MAX_IMAGE_SIZE`."""
        if size not in self._renderers:
            self._renderers[size] = mujoco.Renderer(self._model, height=size[1], width=size[0])
        renderer = self._renderers[size]
        mujoco.mj_kinematics(self._model, self._data)
        mujoco.mj_camlight(self._model, self._data)
        renderer.update_scene(self._data, camera=0)
        image = cv2.cvtColor(renderer.render(), cv2.COLOR_RGB2BGR)
        instance_map = self._render_instance_map(renderer)
        is_background = instance_map == BACKGROUND_CODE
        image[is_background] = cv2.resize(self._background, size)[is_background]
        return image, instance_map

    def _render_instance_map(self, renderer: mujoco.Renderer) -> np.ndarray:
        renderer.enable_segmentation_rendering()
        renderer.scene.flags[mujoco.mjtRndFlag.mjRND_SHADOW] = False
        geom_indices = renderer.render()[..., 0]
        renderer.scene.flags[mujoco.mjtRndFlag.mjRND_SHADOW] = True
        renderer.disable_segmentation_rendering()
        geom_codes = [
            *range(1, len(self.objects) + 1),
            *[UNLABELED_CODE] * TABLE_COUNT,
            *[HAND_CODE] * LINK_COUNT,
            BACKGROUND_CODE,  # a pixel without a geom has the index -1
        ]
        return np.array(geom_codes, np.uint8)[geom_indices]

    def close(self) -> None:
        for renderer in self._renderers.values():
            renderer.close()


def _compile_model(
    objects: Sequence[SceneObject], photos: Sequence[np.ndarray], rng: np.random.Generator
) -> mujoco.MjModel:
    spec = mujoco.MjSpec()
    # Low quality settings, since OSMesa renders on the CPU.
    spec.visual.quality.offsamples = 0
    spec.visual.quality.shadowsize = 512
    spec.visual.quality.numslices = 12
    spec.visual.quality.numstacks = 6
    # The clipping planes are in multiples of the extent, so fix that at 1 m.
    spec.stat.extent = 1.0
    spec.stat.center = np.zeros(3)
    spec.visual.map.znear = 0.03
    spec.visual.map.shadowclip = 0.7

    table_mesh = _create_table_mesh()
    textured_meshes = [(scene_object.mesh, scene_object.texture) for scene_object in objects]
    textured_meshes += [(table_mesh, textures.generate_table_texture(photos, rng)) for _ in range(TABLE_COUNT)]
    for body_index, (mesh, texture) in enumerate(textured_meshes):
        _add_textured_body(spec, str(body_index), mesh, texture, rng)
    for link_index in range(LINK_COUNT):
        geom_type = mujoco.mjtGeom.mjGEOM_CAPSULE if link_index < CAPSULE_LINK_COUNT else mujoco.mjtGeom.mjGEOM_BOX
        spec.worldbody.add_body(mocap=True).add_geom(type=geom_type, size=[0.01] * 3, contype=0, conaffinity=0)
    spec.worldbody.add_light(type=mujoco.mjtLightType.mjLIGHT_DIRECTIONAL)
    spec.worldbody.add_camera()
    return spec.compile()


def _create_table_mesh() -> meshes.Mesh:
    """Return a slab whose top is at z = 0 and shows the whole texture."""
    axis_scales = np.array([TABLE_THICKNESS_METERS / TABLE_SIDE_METERS, 1, 1])
    slab = meshes.create_cube().scale_to_size(TABLE_SIDE_METERS, axis_scales)
    vertices = Rotation.from_euler("y", np.pi / 2).apply(slab.vertices)
    return replace(slab, vertices=vertices - [0, 0, TABLE_THICKNESS_METERS / 2])


def _add_textured_body(
    spec: mujoco.MjSpec, name: str, mesh: meshes.Mesh, texture: np.ndarray, rng: np.random.Generator
) -> None:
    height, width = texture.shape[:2]
    texture_spec = spec.add_texture(
        name=name, type=mujoco.mjtTexture.mjTEXTURE_2D, width=width, height=height, nchannel=3
    )
    texture_spec.data = cv2.cvtColor(texture, cv2.COLOR_BGR2RGB).tobytes()
    material_spec = spec.add_material(name=name, specular=rng.uniform(0, 0.6), shininess=rng.uniform(0.1, 0.9))
    material_spec.textures[mujoco.mjtTextureRole.mjTEXROLE_RGB] = name
    mesh_spec = spec.add_mesh(name=name, inertia=mujoco.mjtMeshInertia.mjMESH_INERTIA_SHELL)
    mesh_spec.uservert = mesh.vertices.ravel()
    mesh_spec.userface = mesh.faces.ravel()
    mesh_spec.usertexcoord = mesh.uv.ravel()
    spec.worldbody.add_body(mocap=True).add_geom(
        type=mujoco.mjtGeom.mjGEOM_MESH, meshname=name, material=name, contype=0, conaffinity=0
    )


def _rotation_to_wxyz(rotation: Rotation) -> np.ndarray:
    x, y, z, w = rotation.as_quat()
    return np.array([w, x, y, z])


def _wxyz_to_rotation(quaternion: np.ndarray) -> Rotation:
    w, x, y, z = quaternion
    return Rotation.from_quat([x, y, z, w])
