"""Random object and camera poses: clutter on a table, and demonstrations. Units are meters and radians."""

import numpy as np
from scipy.spatial.transform import Rotation

from insitu_train.rendering.hands import place_hand
from insitu_train.rendering.mujoco_scene import MujocoScene, sample_yaw

MIN_TALL_ASPECT_RATIO = 3.5  # height over width, above which an object rarely stands upright
TALL_TIPPING_PROBABILITY = 0.85
TIPPING_PROBABILITY = 0.2

# Rejection sampling starts near the origin, and widens after each collision.
INITIAL_POSITION_STD_METERS = 0.03
POSITION_STD_GROWTH = 1.06

CLUTTER_OBJECT_COUNTS = (3, 5, 8, 11, 15, 22, 30)
# Factors on each object's collision radius. Below 1, neighbors may intersect.
SCATTER_SPACING_RANGE = (0.8, 1.7)
HEAP_SPACING_RANGE = (0.5, 0.9)
HEAP_LIFT_PROBABILITY = 0.3
MAX_HEAP_LIFT_METERS = 0.07
OCCLUDING_ARM_PROBABILITY = 0.25
OCCLUDING_ARM_HEIGHT_METERS = 0.25

HELD_OBJECT_HEIGHT_METERS = 0.3
HELD_TILT_STD_RADIANS = 0.45
FOCAL_LENGTH = 1.2  # in image heights, for a vertical field of view of 45°

CLOSE_UP_HELD_PROBABILITY = 0.75
CLOSE_UP_FILL_RANGE = (0.55, 1.05)
CLOSE_UP_OFFSET_STD = 0.06
DISTRACTOR_COUNTS = (0, 8, 16, 16)
MIN_DISTRACTOR_DISTANCE_RATIO = 1.5  # to the foreground object's distance from the camera


def arrange_clutter(scene: MujocoScene, is_heaped: bool) -> None:
    """Put a random subset of the objects on a table, sometimes with an arm above them."""
    rng = scene.rng
    scene.reset_environment()
    scene.place_table()
    shuffled_indices = rng.permutation(len(scene.objects))
    object_indices = shuffled_indices[: rng.choice(CLUTTER_OBJECT_COUNTS)]
    if is_heaped:
        clutter_radius = _heap_objects(scene, object_indices)
    else:
        clutter_radius = _scatter_objects(scene, object_indices, rng.uniform(*SCATTER_SPACING_RANGE))
    if rng.random() < OCCLUDING_ARM_PROBABILITY:
        hand_position = np.append(rng.normal(0, 0.12, 2), OCCLUDING_ARM_HEIGHT_METERS)
        empty_grasp_vertices = np.eye(3) * 0.02
        arm_direction = rng.normal(size=3) * [1, 1, 0.3]
        place_hand(scene, hand_position, empty_grasp_vertices, arm_direction)
    distance = (0.25 + clutter_radius * 1.3) * rng.uniform(0.7, 1.45)
    target = np.append(rng.normal(0, 0.05, 2), 0.04)
    scene.aim_camera(
        target, distance, azimuth=sample_yaw(rng), elevation=rng.uniform(0.3, 1.3), roll=rng.normal(0, 0.15)
    )


def arrange_demonstration(
    scene: MujocoScene, object_index: int, is_held: bool, fill_fraction: float, offset_std: float
) -> None:
    """Show one object, in a hand or on a table.

    Its longest side spans about `fill_fraction` of the image height. `offset_std` is the standard deviation of its
    offset from the image center, in image heights.
    """
    rng = scene.rng
    vertices = scene.objects[object_index].mesh.vertices
    scene.reset_environment()
    if is_held:
        rotation = Rotation.from_euler("zxy", [sample_yaw(rng), *rng.normal(0, HELD_TILT_STD_RADIANS, 2)])
        center = np.array([0, 0, HELD_OBJECT_HEIGHT_METERS])
        scene.place_body(object_index, center, rotation)
        arm_direction = rng.normal([0, 0, -0.8], [0.7, 0.3, 0.5])  # mainly from below
        place_hand(scene, center, rotation.apply(vertices), arm_direction)
        azimuth = rng.normal(0, 0.2)
        elevation = rng.uniform(-0.1, 0.5)
    else:
        rotation = _sample_resting_rotation(vertices, rng)
        center = np.array([0, 0, -rotation.apply(vertices)[:, 2].min()])
        scene.place_body(object_index, center, rotation)
        scene.place_table()
        azimuth = sample_yaw(rng)
        elevation = rng.uniform(0.3, 1.1)
    size = np.ptp(vertices, axis=0).max()
    target = center + rng.normal(0, offset_std * size / fill_fraction, 3)
    scene.aim_camera(target, FOCAL_LENGTH * size / fill_fraction, azimuth, elevation, roll=rng.normal(0, 0.1))


def arrange_close_up(scene: MujocoScene, object_index: int) -> None:
    """Fill much of the image with one object, as in the input of `classify`, often with distractors behind it."""
    rng = scene.rng
    is_held = rng.random() < CLOSE_UP_HELD_PROBABILITY
    arrange_demonstration(scene, object_index, is_held, rng.uniform(*CLOSE_UP_FILL_RANGE), CLOSE_UP_OFFSET_STD)
    camera_position = scene.get_camera_position()
    center = scene.get_body_position(object_index)
    view_ray = center - camera_position
    distance = np.linalg.norm(view_ray)
    shuffled_indices = rng.permutation(len(scene.objects))
    for distractor_index in shuffled_indices[: rng.choice(DISTRACTOR_COUNTS)]:
        if distractor_index == object_index:
            continue
        position = center + view_ray * rng.uniform(0.8, 1.6) + rng.normal(0, 0.7, 3) * distance
        if np.linalg.norm(position - camera_position) > MIN_DISTRACTOR_DISTANCE_RATIO * distance:
            scene.place_body(distractor_index, position, Rotation.from_euler("z", sample_yaw(rng)))


def _sample_resting_rotation(vertices: np.ndarray, rng: np.random.Generator) -> Rotation:
    """Return a rotation that leaves the object upright or on its widest side."""
    x_extent, y_extent, height = np.ptp(vertices, axis=0)
    is_tall = height > MIN_TALL_ASPECT_RATIO * min(x_extent, y_extent)
    is_tipped = rng.random() < (TALL_TIPPING_PROBABILITY if is_tall else TIPPING_PROBABILITY)
    tipping_angle = rng.choice([-1, 1]) * np.pi / 2
    roll = 0.0
    pitch = 0.0
    if is_tipped and x_extent < y_extent:
        pitch = tipping_angle
    elif is_tipped:
        roll = tipping_angle
    return Rotation.from_euler("xyz", [roll, pitch, sample_yaw(rng)])


def _scatter_objects(scene: MujocoScene, object_indices: np.ndarray, spacing: float) -> float:
    """Rest objects on the table near the origin. Return the distance of the farthest one from the origin."""
    occupied_centers = np.zeros((0, 2))
    occupied_radii = np.zeros(0)
    for object_index in object_indices:
        vertices = scene.objects[object_index].mesh.vertices
        rotation = _sample_resting_rotation(vertices, scene.rng)
        vertices = rotation.apply(vertices)
        radius = np.ptp(vertices, axis=0)[:2].mean() / 2 * spacing
        position_std = INITIAL_POSITION_STD_METERS
        while True:
            center = scene.rng.normal(0, position_std, 2)
            if (np.linalg.norm(occupied_centers - center, axis=1) > occupied_radii + radius).all():
                break
            position_std *= POSITION_STD_GROWTH
        occupied_centers = np.vstack([occupied_centers, center])
        occupied_radii = np.append(occupied_radii, radius)
        scene.place_body(object_index, np.append(center, -vertices[:, 2].min()), rotation)
    return float(np.linalg.norm(occupied_centers, axis=1).max(initial=0))


def _heap_objects(scene: MujocoScene, object_indices: np.ndarray) -> float:
    """Like `_scatter_objects`, but objects overlap and intersect, so that occlusion splits many masks."""
    rng = scene.rng
    clutter_radius = _scatter_objects(scene, object_indices, rng.uniform(*HEAP_SPACING_RANGE))
    is_lifted = rng.random(len(object_indices)) < HEAP_LIFT_PROBABILITY
    for object_index in object_indices[is_lifted]:
        position = scene.get_body_position(object_index)
        position[2] += rng.uniform(0, MAX_HEAP_LIFT_METERS)
        scene.place_body(object_index, position, Rotation.random(random_state=rng))
    return clutter_radius
