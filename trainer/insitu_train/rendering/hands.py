"""Builds a human hand or a robot gripper around an object, from a scene's links. Lengths are in meters."""

from dataclasses import dataclass

import numpy as np

from insitu_train.rendering import textures
from insitu_train.rendering.mujoco_scene import CAPSULE_LINK_COUNT, MujocoScene

HUMAN_HAND_PROBABILITY = 0.45
MAX_GRASP_HALF_WIDTH_METERS = 0.05
FINGER_CLEARANCE_METERS = 0.006

SKIN_COLORS_RGB = np.array([[0.95, 0.76, 0.65], [0.85, 0.62, 0.5], [0.7, 0.48, 0.36], [0.42, 0.28, 0.2]])
FINGER_COUNT = 4  # opposite the thumb
FINGER_SPACING_METERS = 0.019
PALM_LINK = 0
FOREARM_LINK = 1
THUMB_LINK = 2  # the other fingers follow

CROSSBAR_PROBABILITY = 0.6
ROUND_ARM_LINK = 0
SQUARE_ARM_LINK = CAPSULE_LINK_COUNT
CROSSBAR_LINK = CAPSULE_LINK_COUNT + 1
LEFT_JAW_LINK = CAPSULE_LINK_COUNT + 2
RIGHT_JAW_LINK = CAPSULE_LINK_COUNT + 3


@dataclass(frozen=True)
class _Grasp:
    contact_point: np.ndarray
    arm_axis: np.ndarray  # a unit vector from the object to the arm
    closing_axis: np.ndarray  # a unit vector along which the fingers close
    half_width: float


def place_hand(scene: MujocoScene, center: np.ndarray, vertices: np.ndarray, arm_direction: np.ndarray) -> None:
    """Grasp `vertices`, (vertex_count, 3) relative to `center`, with an arm that extends along `arm_direction`."""
    arm_axis = arm_direction / np.linalg.norm(arm_direction)
    closing_axis = np.cross(arm_axis, scene.rng.normal(size=3) * [0.5, 1, 0.5])
    closing_axis /= np.linalg.norm(closing_axis)
    contact_point = center + arm_axis * (vertices @ arm_axis).max()
    half_width = min(np.abs(vertices @ closing_axis).max(), MAX_GRASP_HALF_WIDTH_METERS) + FINGER_CLEARANCE_METERS
    grasp = _Grasp(contact_point, arm_axis, closing_axis, half_width)
    if scene.rng.random() < HUMAN_HAND_PROBABILITY:
        _place_human_hand(scene, grasp)
    else:
        _place_gripper(scene, grasp)


def _place_human_hand(scene: MujocoScene, grasp: _Grasp) -> None:
    rng = scene.rng
    rgb = SKIN_COLORS_RGB[rng.integers(len(SKIN_COLORS_RGB))] * rng.uniform(0.85, 1.05)
    palm = grasp.contact_point + grasp.arm_axis * 0.03
    wrist = palm + grasp.arm_axis * 0.04
    elbow = palm + (grasp.arm_axis + rng.normal(0, 0.2, 3)) * 0.5
    scene.place_link(PALM_LINK, palm, wrist, radius=0.036, rgb=rgb)
    scene.place_link(FOREARM_LINK, palm, elbow, radius=0.028, rgb=rgb)

    lateral_axis = np.cross(grasp.arm_axis, grasp.closing_axis)
    opening = grasp.closing_axis * grasp.half_width
    offsets = [-opening]  # the thumb
    for finger_index in range(FINGER_COUNT):
        centered_index = finger_index - (FINGER_COUNT - 1) / 2
        offsets.append(opening + lateral_axis * centered_index * FINGER_SPACING_METERS)
    for link_index, offset in enumerate(offsets, THUMB_LINK):
        knuckle = palm + offset * 0.7
        fingertip = grasp.contact_point + offset - grasp.arm_axis * rng.uniform(0.02, 0.05)
        scene.place_link(link_index, knuckle, fingertip, radius=0.0095, rgb=rgb)


def _place_gripper(scene: MujocoScene, grasp: _Grasp) -> None:
    rng = scene.rng
    arm_rgb = _sample_gripper_color(rng)
    crossbar_rgb = _sample_gripper_color(rng)
    jaw_rgb = crossbar_rgb * 0.4
    arm_radius = rng.uniform(0.018, 0.04)
    wrist = grasp.contact_point + grasp.arm_axis * rng.uniform(0.01, 0.04)
    arm_link = rng.choice([ROUND_ARM_LINK, ROUND_ARM_LINK, SQUARE_ARM_LINK])
    elbow = wrist + grasp.arm_axis * rng.uniform(0.2, 0.7)
    scene.place_link(arm_link, wrist + grasp.arm_axis * arm_radius, elbow, arm_radius, arm_rgb)
    if rng.random() < CROSSBAR_PROBABILITY:
        opening = grasp.closing_axis * grasp.half_width
        scene.place_link(CROSSBAR_LINK, wrist - opening, wrist + opening, radius=0.014, rgb=crossbar_rgb)
    for link_index, sign in ((LEFT_JAW_LINK, -1), (RIGHT_JAW_LINK, 1)):
        offset = grasp.closing_axis * sign * min(grasp.half_width, rng.uniform(0.02, 0.06))
        jaw_tip = grasp.contact_point + offset - grasp.arm_axis * 0.025
        scene.place_link(link_index, wrist + offset, jaw_tip, radius=0.009, rgb=jaw_rgb)


def _sample_gripper_color(rng: np.random.Generator) -> np.ndarray:
    """Return a desaturated color with channels from 0 to 1."""
    return np.array(textures.sample_color(rng)) / 255 * 0.6 + rng.uniform(0, 0.4)
