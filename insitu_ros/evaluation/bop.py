"""Reader for the BOP benchmark's layout: scene_gt.json, scene_gt_info.json and rgb/ or gray/ in each scene."""

from pathlib import Path

from pydantic import BaseModel

from insitu_ros.errors import BadInput
from insitu_ros.evaluation.annotations import AnnotatedImage, Annotation, FloatBox, read_json
from insitu_ros.io.photos import list_photos

MIN_VISIBLE_FRACTION = 0.1  # BOP's rule: an instance that is less visible is ignored
POSE_FILE = "scene_gt.json"
VISIBILITY_FILE = "scene_gt_info.json"


class _InstancePose(BaseModel):
    obj_id: int


class _InstanceVisibility(BaseModel):
    bbox_visib: FloatBox
    visib_fract: float


def list_scenes(directory: Path) -> list[Path]:
    """Return `directory` itself if it is a scene, or its scenes if it is a split."""
    pose_paths = [*directory.glob(POSE_FILE), *directory.glob(f"*/{POSE_FILE}")]
    return sorted(path.parent for path in pose_paths)


def read_bop(directory: Path) -> list[AnnotatedImage]:
    """Read a scene or a split, ordered by scene and image id. Object 5 is named obj_000005, like its model file."""
    scene_directories = list_scenes(directory)
    if not scene_directories:
        raise BadInput(f"{directory} is no BOP scene or split: there is no {POSE_FILE} in it or in a subdirectory.")
    return [image for scene_directory in scene_directories for image in _read_scene(scene_directory)]


def _read_scene(directory: Path) -> list[AnnotatedImage]:
    poses_by_image = read_json(directory / POSE_FILE, dict[int, list[_InstancePose]])
    visibilities_by_image = read_json(directory / VISIBILITY_FILE, dict[int, list[_InstanceVisibility]])
    image_paths = _find_image_paths(directory)
    images = []
    for image_id in sorted(poses_by_image):
        poses = poses_by_image[image_id]
        visibilities = visibilities_by_image.get(image_id, [])
        if image_id not in image_paths:
            raise BadInput(f"{directory} has annotations for image {image_id}, but no such image in rgb/ or gray/.")
        if len(visibilities) != len(poses):
            raise BadInput(
                f"{directory}: {POSE_FILE} and {VISIBILITY_FILE} disagree on the objects in image {image_id}."
            )
        annotations = tuple(
            _build_annotation(pose, visibility)
            for pose, visibility in zip(poses, visibilities, strict=True)
            if min(visibility.bbox_visib[2:]) > 0  # a fully occluded instance has the box (-1, -1, -1, -1)
        )
        images.append(AnnotatedImage(image_paths[image_id], annotations))
    return images


def _find_image_paths(scene_directory: Path) -> dict[int, Path]:
    """Map image ids to files. rgb/ takes precedence over gray/."""
    image_paths: dict[int, Path] = {}
    for directory in (scene_directory / "gray", scene_directory / "rgb"):
        if directory.is_dir():
            image_paths.update({int(path.stem): path for path in list_photos(directory) if path.stem.isdecimal()})
    return image_paths


def _build_annotation(pose: _InstancePose, visibility: _InstanceVisibility) -> Annotation:
    return Annotation(
        name=f"obj_{pose.obj_id:06d}",
        box=visibility.bbox_visib,
        ignore=visibility.visib_fract < MIN_VISIBLE_FRACTION,
        visible_fraction=visibility.visib_fract,
    )
