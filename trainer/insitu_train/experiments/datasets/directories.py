"""A directory per object. Each video or subdirectory in it is a clip, and the photos directly in it are unordered.

If the root contains `train/` and a test split such as `test/` or `val/`, each of the two contains object directories.
"""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from insitu_ros.errors import BadInput
from insitu_ros.io.photos import list_files, list_photos, sort_naturally
from insitu_ros.io.video import VIDEO_SUFFIXES, read_video
from insitu_train.experiments.datasets.clips import (
    Clip,
    ClipCollection,
    Role,
    compute_digest,
    create_image_clip,
    get_file_signature,
)

TEST_SPLITS = ("test", "val", "valid", "validation")  # in order of preference
IGNORED_PREFIXES = (".", "__MACOSX")  # directories that file managers and archivers create


def read_collection(root: Path) -> ClipCollection:
    clips = []
    for role, split_directory in _select_splits(root).items():
        for object_directory in _list_subdirectories(split_directory):
            clips.extend(_read_object_clips(object_directory, role))
    return ClipCollection(clips)


def _select_splits(root: Path) -> dict[Role, Path]:
    test_splits = [root / name for name in TEST_SPLITS if (root / name).is_dir()]
    # Without a test split, `train/` may be an object of that name.
    if test_splits and (root / "train").is_dir():
        return {"teach": root / "train", "test": test_splits[0]}
    return {"either": root}


def _list_subdirectories(directory: Path) -> list[Path]:
    return sort_naturally(
        path for path in directory.iterdir() if path.is_dir() and not path.name.startswith(IGNORED_PREFIXES)
    )


def _read_object_clips(object_directory: Path, role: Role) -> list[Clip]:
    object_name = object_directory.name
    clips = []
    for directory in (object_directory, *_list_subdirectories(object_directory)):
        photo_paths = list_photos(directory)
        if photo_paths:
            is_sequential = directory != object_directory
            clips.append(create_image_clip(object_name, role, is_sequential, photo_paths))
        for video_path in list_files(directory, VIDEO_SUFFIXES):
            clips.append(_create_video_clip(object_name, role, video_path))
    if not clips:
        raise BadInput(f"The object directory {object_directory} contains no photos or videos")
    return clips


def _create_video_clip(object_name: str, role: Role, path: Path) -> Clip:
    def read_frames(stride: int) -> Iterator[np.ndarray]:
        return (frame.image for frame in islice(read_video(path), 0, None, stride))

    signature = compute_digest(get_file_signature(path))
    return Clip(object_name, role, is_sequential=True, signature=signature, read_frames=read_frames)
