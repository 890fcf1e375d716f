"""Models of the simulated objects and the gripper, as lists of primitives. Lengths are in meters.

Each object stands on z = 0 at the origin and faces -y. Its first primitive is its body.
"""

from functools import cache

import numpy as np

from insitu_ros.simulation.primitives import Primitive, build_box, build_cylinder, build_ellipsoid, build_pose
from insitu_ros.simulation.textures import draw_dots, draw_product_label

# Blue, green, red.
WHITE = (238, 242, 244)
BLACK = (38, 34, 32)
DARK_GRAY = (88, 84, 82)
STEEL = (190, 186, 182)
DARK_STEEL = (160, 156, 152)
RED = (44, 42, 208)
ORANGE = (30, 130, 245)
YELLOW = (40, 208, 250)
DARK_YELLOW = (30, 190, 244)
GREEN = (84, 150, 44)
BLUE = (190, 104, 28)
PURPLE = (150, 62, 112)
BROWN = (24, 38, 66)


@cache
def get_object_models() -> dict[str, list[Primitive]]:
    """Return every object that a scene can contain, by name."""
    return {
        "red mug": _build_mug(),
        "cereal box": _build_cereal_box(),
        "rubber duck": _build_duck(),
        "soup can": _build_can(),
        "soap bottle": _build_bottle(),
        "tea box": _build_tea_box(),
        "striped ball": _build_ball(),
    }


def build_gripper() -> list[Primitive]:
    """Build an arm that points up, with its fingertips at the origin, where an object's base is."""
    fingers = [build_box(size=(0.014, 0.022, 0.06), center=(x, 0, -0.022), texture=BLACK) for x in (-0.028, 0.028)]
    palm = build_box(size=(0.085, 0.04, 0.03), center=(0, 0, -0.06), texture=DARK_GRAY)
    arm = build_cylinder(diameter=0.055, height=0.36, center_z=-0.255, texture=STEEL)
    return [*fingers, palm, arm]


def _build_mug() -> list[Primitive]:
    body = build_cylinder(diameter=0.096, height=0.105, center_z=0.0525, texture=draw_dots(RED, WHITE))
    coffee = build_cylinder(diameter=0.083, height=0.002, center_z=0.1045, texture=BROWN)
    segment = build_ellipsoid(size=(0.014, 0.018, 0.026), center=(0.03, 0, 0), texture=RED)
    handle = [
        segment.apply_pose(build_pose(position=(0.046, 0, 0.054), angles=(0, degrees, 0)))
        for degrees in (-75, -50, -25, 0, 25, 50, 75)
    ]
    return [body, coffee, *handle]


def _build_cereal_box() -> list[Primitive]:
    label = draw_product_label("OATS", BLUE, WHITE, YELLOW, size=(160, 240), repeat_count=4)
    return [build_box(size=(0.125, 0.06, 0.185), center=(0, 0, 0.0925), texture=label)]


def _build_duck() -> list[Primitive]:
    body = build_ellipsoid(size=(0.125, 0.095, 0.075), center=(0, 0, 0.036), texture=YELLOW)
    tail = build_ellipsoid(size=(0.06, 0.045, 0.03), center=(0.05, 0, 0.06), texture=YELLOW, angles=(0, -40, 0))
    wings = build_ellipsoid(size=(0.07, 0.108, 0.036), center=(0.008, 0, 0.043), texture=DARK_YELLOW)
    head = build_ellipsoid(size=(0.064, 0.06, 0.06), center=(-0.03, 0, 0.088), texture=YELLOW)
    beak = build_ellipsoid(size=(0.042, 0.036, 0.015), center=(-0.063, 0, 0.082), texture=ORANGE)
    eyes = [build_ellipsoid(size=(0.011, 0.011, 0.011), center=(-0.045, y, 0.1), texture=BLACK) for y in (-0.02, 0.02)]
    return [body, tail, wings, head, beak, *eyes]


def _build_can() -> list[Primitive]:
    label = draw_product_label("SOUP", WHITE, GREEN, ORANGE, size=(180, 160), repeat_count=2)
    body = build_cylinder(diameter=0.08, height=0.11, center_z=0.06, texture=label)
    rims = [build_cylinder(diameter=0.083, height=0.006, center_z=z, texture=STEEL) for z in (0.003, 0.117)]
    lid = build_cylinder(diameter=0.068, height=0.002, center_z=0.1195, texture=DARK_STEEL)
    return [body, *rims, lid]


def _build_bottle() -> list[Primitive]:
    label = draw_product_label("SOAP", PURPLE, WHITE, YELLOW, size=(160, 180), repeat_count=2)
    body = build_cylinder(diameter=0.07, height=0.125, center_z=0.0625, texture=label)
    shoulder = build_ellipsoid(size=(0.07, 0.07, 0.08), center=(0, 0, 0.125), texture=PURPLE)
    cap = build_cylinder(diameter=0.03, height=0.03, center_z=0.175, texture=WHITE)
    return [body, shoulder, cap]


def _build_tea_box() -> list[Primitive]:
    label = draw_product_label("TEA", GREEN, YELLOW, RED, size=(160, 120), repeat_count=4)
    return [build_box(size=(0.11, 0.07, 0.075), center=(0, 0, 0.0375), texture=label)]


def _build_ball() -> list[Primitive]:
    stripes = np.array([[ORANGE, WHITE, BLACK, WHITE] * 3])  # one row, one pixel per stripe
    return [build_ellipsoid(size=(0.09, 0.09, 0.09), center=(0, 0, 0.045), texture=stripes, angles=(35, 20, 0))]
