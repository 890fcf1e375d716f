"""Renders the detector's training data: episodes, and sets of single-object images.

An episode is one set of objects in many scenes, with close views of some of them. Its scenes are, in this order:
clutter, demonstrations, and warped photos. Sizes are (width, height) in pixels.
"""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import cv2
import numpy as np

from insitu_ros.network.features import PATCH_SIZE
from insitu_train.rendering import meshes, photos, scene_layout
from insitu_train.rendering.instance_codes import CODE_COUNT, NO_IDENTITY
from insitu_train.rendering.mujoco_scene import MujocoScene, sample_yaw
from insitu_train.rendering.object_sampling import Scan, Theme, sample_objects
from insitu_train.rendering.sensor_noise import simulate_camera

Item = TypeVar("Item")
LabeledImage = tuple[np.ndarray, np.ndarray]  # a BGR image and its instance map

HOLDOUT_PERIOD = 6  # every sixth scan and photo is excluded from training

SCENE_SIZE = (448, 336)
EPISODE_OBJECT_COUNT = 36
CLUTTER_SCENE_COUNT = 24
DEMONSTRATION_SCENE_COUNT = 6
PHOTO_COUNT = 2
SCENES_PER_PHOTO = 2
# Fill fractions and offsets are in image heights: see `scene_layout.arrange_demonstration`.
DEMONSTRATION_HELD_PROBABILITY = 0.8
DEMONSTRATION_FILL_RANGE = (0.2, 0.7)
DEMONSTRATION_OFFSET_STD = 0.12

# Close views resemble the object crops that the store embeds when it learns.
VIEW_SIZE = (168, 168)
VIEWED_OBJECT_COUNT = 12
VIEWS_PER_OBJECT = 5
VIEW_HELD_PROBABILITY = 0.5
VIEW_FILL_RANGE = (0.35, 0.85)
VIEW_OFFSET_STD = 0.03

SINGLE_OBJECT_IMAGE_SIDE = 224
OBJECTS_PER_SET = 20
IMAGES_PER_OBJECT = 10
FIXED_ENVIRONMENT_COUNT = 3  # combinations of background, lighting and camera pose in a fixed-camera set
FIXED_CAMERA_FILL_RANGE = (0.4, 0.8)


@dataclass(frozen=True)
class Assets:
    """The scans and photos of either the training split or the held-out split."""

    scans: list[Scan]
    photos: list[photos.AnnotatedPhoto]

    def create_scene(self, theme: Theme, object_count: int, rng: np.random.Generator) -> MujocoScene:
        images = [photo.image for photo in self.photos]
        return MujocoScene(sample_objects(self.scans, images, theme, object_count, rng), images, rng)


def read_assets(data_directory: Path, is_held_out: bool) -> Assets:
    scan_directories = sorted(path for path in (data_directory / "scans").glob("*") if path.is_dir())
    scans = [meshes.read_scan(path) for path in select_split(scan_directories, HOLDOUT_PERIOD, is_held_out)]
    return Assets(scans, select_split(photos.read_photos(data_directory / "photos"), HOLDOUT_PERIOD, is_held_out))


def select_split(items: Sequence[Item], holdout_period: int, is_held_out: bool) -> list[Item]:
    """Return the last of every `holdout_period` items if `is_held_out`, and otherwise all the others."""
    if is_held_out:
        return [item for number, item in enumerate(items, 1) if number % holdout_period == 0]
    return [item for number, item in enumerate(items, 1) if number % holdout_period != 0]


def render_episode(assets: Assets, seed: int, is_heaped: bool) -> dict[str, np.ndarray]:
    """Return an episode's arrays.

    - `scenes`, `views`: (image_count, height, width, 3) BGR uint8.
    - `scene_instances`, `view_instances`: their instance maps.
    - `identity`: (256,) the identity of each instance code, or `NO_IDENTITY`.
    """
    rng = np.random.default_rng(seed)
    code_identities = np.full(CODE_COUNT, NO_IDENTITY)
    with closing(assets.create_scene("tools" if is_heaped else "mixed", EPISODE_OBJECT_COUNT, rng)) as scene:
        object_identities = [scene_object.identity for scene_object in scene.objects]
        viewed_indices = rng.permutation(np.unique(object_identities))[:VIEWED_OBJECT_COUNT]
        scene_images = _render_scenes(scene, is_heaped)
        view_images = _render_close_views(scene, viewed_indices)
    first_code = len(object_identities) + 1
    code_identities[1:first_code] = object_identities

    for photo_index in rng.permutation(len(assets.photos))[:PHOTO_COUNT]:
        photo = assets.photos[photo_index]
        instance_map = photos.estimate_instance_map(photo, first_code)
        codes = np.arange(first_code, first_code + photos.MAX_INSTANCE_COUNT)
        code_identities[codes] = codes - 1
        first_code += photos.MAX_INSTANCE_COUNT
        for _ in range(SCENES_PER_PHOTO):
            scene_images.append(photos.sample_warped_view(photo.image, instance_map, SCENE_SIZE, rng))

    return {
        "identity": code_identities,
        "scenes": np.stack([simulate_camera(image, rng) for image, _ in scene_images]),
        "scene_instances": np.stack([instance_map for _, instance_map in scene_images]),
        "views": np.stack([simulate_camera(image, rng) for image, _ in view_images]),
        "view_instances": np.stack([instance_map for _, instance_map in view_images]),
    }


def _render_scenes(scene: MujocoScene, is_heaped: bool) -> list[LabeledImage]:
    rng = scene.rng
    images = []
    for _ in range(CLUTTER_SCENE_COUNT):
        scene_layout.arrange_clutter(scene, is_heaped)
        images.append(scene.render_image(SCENE_SIZE))
    for _ in range(DEMONSTRATION_SCENE_COUNT):
        object_index = int(rng.integers(len(scene.objects)))
        is_held = rng.random() < DEMONSTRATION_HELD_PROBABILITY
        fill_fraction = rng.uniform(*DEMONSTRATION_FILL_RANGE)
        scene_layout.arrange_demonstration(scene, object_index, is_held, fill_fraction, DEMONSTRATION_OFFSET_STD)
        images.append(scene.render_image(SCENE_SIZE))
    return images


def _render_close_views(scene: MujocoScene, object_indices: np.ndarray) -> list[LabeledImage]:
    images = []
    for object_index in object_indices:
        is_held = scene.rng.random() < VIEW_HELD_PROBABILITY
        for _ in range(VIEWS_PER_OBJECT):
            fill_fraction = scene.rng.uniform(*VIEW_FILL_RANGE)
            scene_layout.arrange_demonstration(scene, object_index, is_held, fill_fraction, VIEW_OFFSET_STD)
            images.append(scene.render_image(VIEW_SIZE))
    return images


def render_single_object_set(assets: Assets, seed: int, has_fixed_camera: bool) -> dict[str, np.ndarray]:
    """Return images that each show one foreground object. With a fixed camera, all objects reuse a few environments.

    - `images`: (image_count, side, side, 3) BGR uint8.
    - `identities`: (image_count,) the foreground object's identity.
    - `mask_fractions`: (image_count, rows, columns) the fraction of each patch that it covers.
    - `has_fixed_camera`: (1,) bool.
    """
    rng = np.random.default_rng(seed)
    image_size = (SINGLE_OBJECT_IMAGE_SIDE, SINGLE_OBJECT_IMAGE_SIDE)
    grid_size = (SINGLE_OBJECT_IMAGE_SIDE // PATCH_SIZE, SINGLE_OBJECT_IMAGE_SIDE // PATCH_SIZE)
    images = []
    mask_fractions = []
    with closing(assets.create_scene("product_families", OBJECTS_PER_SET, rng)) as scene:
        for object_index in range(OBJECTS_PER_SET):
            for image_index in range(IMAGES_PER_OBJECT):
                if has_fixed_camera:
                    scene.rng = np.random.default_rng([seed, image_index % FIXED_ENVIRONMENT_COUNT])
                    is_held = scene.rng.random() < VIEW_HELD_PROBABILITY
                    fill_fraction = scene.rng.uniform(*FIXED_CAMERA_FILL_RANGE)
                    scene_layout.arrange_demonstration(scene, object_index, is_held, fill_fraction, VIEW_OFFSET_STD)
                    scene.rotate_body(object_index, sample_yaw(rng))
                else:
                    scene_layout.arrange_close_up(scene, object_index)
                image, instance_map = scene.render_image(image_size)
                images.append(simulate_camera(image, rng))
                mask = (instance_map == object_index + 1).astype(np.float32)
                mask_fractions.append(cv2.resize(mask, grid_size, interpolation=cv2.INTER_AREA))
    return {
        "images": np.stack(images),
        "identities": np.arange(OBJECTS_PER_SET).repeat(IMAGES_PER_OBJECT),
        "mask_fractions": np.stack(mask_fractions),
        "has_fixed_camera": np.array([has_fixed_camera]),
    }
