"""Simulated scenes. Each is a pure function of time, so the same stamp always gives the same shot."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from insitu_ros.simulation.assets import build_gripper, get_object_models
from insitu_ros.simulation.primitives import build_pose
from insitu_ros.simulation.renderer import Instance, Shot, bake_table_texture, build_view_matrix, render_shot


class _Sinusoid(NamedTuple):
    mean: float
    amplitude: float
    angular_frequency: float  # radians per second; the axes of one motion differ, so that poses do not repeat

    def get_value(self, seconds: float) -> float:
        return self.mean + self.amplitude * np.sin(self.angular_frequency * seconds)


OBJECTS = ("red mug", "cereal box", "rubber duck", "soup can", "soap bottle", "tea box", "striped ball")
DEFAULT_SIZE = (640, 480)  # width and height in pixels

# A held demonstration: the camera is fixed, and the gripper turns and wobbles. Units are meters and degrees.
HELD_CAMERA_TARGET = (0, 0, 0.255)
HELD_CAMERA_DISTANCE = 0.46
HELD_CAMERA_ELEVATION = 34
GRIPPER_DEGREES_PER_SECOND = 120  # a full turn in 3 s
GRIPPER_X = _Sinusoid(mean=0, amplitude=0.035, angular_frequency=2.1)
GRIPPER_Z = _Sinusoid(mean=0.2, amplitude=0.012, angular_frequency=3.3)
GRIPPER_X_ANGLE = _Sinusoid(mean=0, amplitude=9, angular_frequency=2.7)
GRIPPER_Y_ANGLE = _Sinusoid(mean=0, amplitude=8, angular_frequency=1.7)

# A demonstration on the table: the camera orbits the object.
ORBIT_TARGET = (0, 0, 0.065)
ORBIT_DISTANCE = 0.45
ORBIT_DEGREES_PER_SECOND = 60  # half a turn in 3 s
ORBIT_ELEVATION = _Sinusoid(mean=36, amplitude=8, angular_frequency=2)

# Clutter: the camera sways in front of the table.
CLUTTER_CAMERA_TARGET = (0, 0.015, 0.062)
CLUTTER_CAMERA_DISTANCE = _Sinusoid(mean=0.62, amplitude=0.03, angular_frequency=0.5)
CLUTTER_CAMERA_AZIMUTH = _Sinusoid(mean=0, amplitude=24, angular_frequency=0.6)
CLUTTER_CAMERA_ELEVATION = _Sinusoid(mean=37, amplitude=5, angular_frequency=0.9)
MAX_OBJECT_YAW_DEGREES = 35
# The position of each object in turn. In the order of OBJECTS, the tall ones are at the back.
CLUTTER_POSITIONS = (
    (-0.125, -0.05, 0),
    (-0.03, 0.13, 0),
    (0.06, -0.09, 0),
    (0.19, 0.02, 0),
    (0.125, 0.16, 0),
    (-0.21, 0.12, 0),
    (-0.05, -0.17, 0),
)


class Scene:
    size: tuple[int, int]  # width and height of a shot in pixels

    def shoot(self, stamp: float) -> Shot:
        """Render the scene at `stamp` seconds."""
        raise NotImplementedError

    def film(self, seconds: float, fps: float = 10.0) -> Iterator[Shot]:
        """Render a clip lazily, starting at stamp 0."""
        return (self.shoot(index / fps) for index in range(round(seconds * fps)))


class Demonstration(Scene):
    """One of `OBJECTS`, turned in a gripper if `held`, or else orbited by the camera. `seed` varies the table."""

    def __init__(self, name: str, held: bool = True, size: tuple[int, int] = DEFAULT_SIZE, seed: int = 1) -> None:
        self.held = held
        self.size = size
        self._instance = Instance(name, get_object_models()[name])
        self._table_texture = bake_table_texture([] if held else [self._instance], seed)

    def shoot(self, stamp: float) -> Shot:
        if self.held:
            position = (GRIPPER_X.get_value(stamp), 0, GRIPPER_Z.get_value(stamp))
            z_angle = GRIPPER_DEGREES_PER_SECOND * stamp
            angles = (GRIPPER_X_ANGLE.get_value(stamp), GRIPPER_Y_ANGLE.get_value(stamp), z_angle)
            pose = build_pose(position, angles)
            instances = [self._instance.apply_pose(pose), Instance(None, build_gripper()).apply_pose(pose)]
            view_matrix = build_view_matrix(HELD_CAMERA_TARGET, HELD_CAMERA_DISTANCE, 0, HELD_CAMERA_ELEVATION)
        else:
            instances = [self._instance]
            azimuth = ORBIT_DEGREES_PER_SECOND * stamp
            view_matrix = build_view_matrix(ORBIT_TARGET, ORBIT_DISTANCE, azimuth, ORBIT_ELEVATION.get_value(stamp))
        return render_shot(instances, self._table_texture, view_matrix, self.size, stamp)


class Clutter(Scene):
    """Up to seven of `OBJECTS` on a table. `names` may repeat.

    `speed` scales the camera's motion, and 0 holds it still. `seed` varies the table and the objects' yaw.
    """

    def __init__(
        self,
        names: Sequence[str] = OBJECTS[:4],
        speed: float = 1.0,
        size: tuple[int, int] = DEFAULT_SIZE,
        seed: int = 0,
    ) -> None:
        self.speed = speed
        self.size = size
        rng = np.random.default_rng(seed)
        yaws = rng.uniform(-MAX_OBJECT_YAW_DEGREES, MAX_OBJECT_YAW_DEGREES, len(CLUTTER_POSITIONS))
        self._instances = []
        for index, name in enumerate(names):
            pose = build_pose(CLUTTER_POSITIONS[index], angles=(0, 0, yaws[index]))
            self._instances.append(Instance(name, get_object_models()[name]).apply_pose(pose))
        self._table_texture = bake_table_texture(self._instances, seed)

    def shoot(self, stamp: float) -> Shot:
        seconds = self.speed * stamp
        view_matrix = build_view_matrix(
            CLUTTER_CAMERA_TARGET,
            distance=CLUTTER_CAMERA_DISTANCE.get_value(seconds),
            azimuth=CLUTTER_CAMERA_AZIMUTH.get_value(seconds),
            elevation=CLUTTER_CAMERA_ELEVATION.get_value(seconds),
        )
        return render_shot(self._instances, self._table_texture, view_matrix, self.size, stamp)
