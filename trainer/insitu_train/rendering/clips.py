"""Renders video clips of textured scans, as a data set for the whole-frame experiments."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from insitu_ros.errors import BadInput
from insitu_ros.imaging.images import encode_jpeg
from insitu_train.rendering import meshes, photos, scene_layout
from insitu_train.rendering.mujoco_scene import MujocoScene
from insitu_train.rendering.object_sampling import SceneObject
from insitu_train.rendering.sensor_noise import apply_sensor_noise
from insitu_train.runtime import show_progress, write_atomically

FRAME_SIZE = (224, 224)
JPEG_QUALITY = 95
OBJECT_SIZE_METERS = 0.15  # the longest side
DISTANCE_RANGE = (1.5, 2.6)  # in object sizes
HELD_ELEVATION_RANGE_RADIANS = (-0.1, 0.6)
TABLE_ELEVATION_RANGE_RADIANS = (0.3, 1.1)
CAMERA_SHAKE_STD_METERS = 0.005


def render_clips(data_directory: Path, output_directory: Path, frame_count: int) -> None:
    """Write four clips of each scan, as `{train,test}/SCAN/{table,held}/N.jpg`, each in a different environment."""
    scan_directories = sorted(path.parent for path in data_directory.glob("scans/*/mesh.obj"))
    if not scan_directories:
        raise BadInput(f"The data directory {data_directory} must contain scans/NAME/mesh.obj")
    if output_directory.exists() and any(output_directory.iterdir()):
        raise BadInput(f"{output_directory} is not empty. Pass a new directory as --output.")
    backgrounds = [photo.image for photo in photos.read_photos(data_directory / "photos")]
    output_directory.mkdir(parents=True, exist_ok=True)
    # An interrupted run must not leave a partial data set.
    with write_atomically(output_directory.resolve()) as temporary_directory:
        for seed, scan_directory in enumerate(show_progress(scan_directories, "Rendering clips")):
            _write_scan_clips(scan_directory, backgrounds, temporary_directory, frame_count, seed)


def _write_scan_clips(
    scan_directory: Path, backgrounds: Sequence[np.ndarray], output_directory: Path, frame_count: int, seed: int
) -> None:
    mesh, texture = meshes.read_scan(scan_directory)
    scene_object = SceneObject(mesh.scale_to_size(OBJECT_SIZE_METERS), texture, identity=0)
    with closing(MujocoScene([scene_object], backgrounds, np.random.default_rng(seed))) as scene:
        for split in ("train", "test"):
            for clip_name in ("table", "held"):
                clip_directory = output_directory / split / scan_directory.name / clip_name
                clip_directory.mkdir(parents=True)
                for frame_index, frame in enumerate(_render_orbit(scene, clip_name == "held", frame_count)):
                    (clip_directory / f"{frame_index}.jpg").write_bytes(encode_jpeg(frame, JPEG_QUALITY))


def _render_orbit(scene: MujocoScene, is_held: bool, frame_count: int) -> Iterator[np.ndarray]:
    """Yield BGR frames of a 180° orbit, during which distance and elevation change linearly."""
    rng = scene.rng
    # The orbit replaces the camera pose that `fill_fraction` and `offset_std` determine.
    scene_layout.arrange_demonstration(scene, 0, is_held, fill_fraction=1.0, offset_std=0.0)
    start_azimuth = rng.uniform(0, 2 * np.pi)
    distances = OBJECT_SIZE_METERS * rng.uniform(*DISTANCE_RANGE, 2)
    elevation_range = HELD_ELEVATION_RANGE_RADIANS if is_held else TABLE_ELEVATION_RANGE_RADIANS
    elevations = rng.uniform(*elevation_range, 2)
    start_pose = (distances[0], start_azimuth, elevations[0])
    end_pose = (distances[1], start_azimuth + np.pi, elevations[1])
    for distance, azimuth, elevation in np.linspace(start_pose, end_pose, frame_count):
        target = scene.get_body_position(0) + rng.normal(0, CAMERA_SHAKE_STD_METERS, 3)
        scene.aim_camera(target, distance, azimuth, elevation)
        image, _ = scene.render_image(FRAME_SIZE)
        yield apply_sensor_noise(image, rng)
