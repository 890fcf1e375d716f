"""Selection of the reader for the paths or the webcam index given on the command line."""

from pathlib import Path

from insitu_ros.errors import BadInput
from insitu_ros.io.photos import PHOTO_SUFFIXES, list_photos, open_photos, sort_naturally
from insitu_ros.io.source import Source
from insitu_ros.io.video import open_video, open_webcam

BAG_SUFFIXES = {".bag", ".mcap", ".db3"}
BAG_METADATA_FILE = "metadata.yaml"  # marks a directory as a ROS 2 bag


def open_source(
    *names: str | Path,
    fps: float | None = None,
    topic: str | None = None,
    depth: str | None = None,
    camera_info: str | None = None,
) -> Source:
    """Open a video, a directory or list of photos, a bag, or a webcam by its index.

    With `fps`, photos are the frames of a clip. `topic`, `depth` and `camera_info` select topics of a bag.
    """
    paths = [Path(name).expanduser() for name in names]
    first_path = paths[0]
    is_single_path = len(paths) == 1
    is_webcam = is_single_path and str(names[0]).isdecimal() and not first_path.exists()
    for path in paths:
        if not path.exists() and not is_webcam:
            raise BadInput(f"There is no file or directory {path}.")

    is_bag = is_single_path and _is_bag(first_path)
    is_photos = not is_bag and (not is_single_path or _is_photo(first_path) or first_path.is_dir())
    if (topic or depth or camera_info) and not is_bag:
        raise BadInput(f"Only a bag has topics to choose from, and {first_path} is not a bag.")
    if fps and not is_photos:
        raise BadInput(f"Only photos can be given a frame rate: {first_path} has its own.")

    if is_photos:
        return open_photos(_collect_photo_paths(paths), fps)
    if is_bag:
        from insitu_ros.io.bags import open_bag  # deferred, since rosbags is slow to import

        return open_bag(first_path, topic, depth, camera_info)
    if is_webcam:
        return open_webcam(int(first_path.name))
    return open_video(first_path)


def _is_bag(path: Path) -> bool:
    return path.suffix.lower() in BAG_SUFFIXES or (path / BAG_METADATA_FILE).is_file()


def _is_photo(path: Path) -> bool:
    return path.suffix.lower() in PHOTO_SUFFIXES


def _collect_photo_paths(paths: list[Path]) -> list[Path]:
    """List one directory, or filter a list of files, such as a shell glob that also matched other files."""
    if len(paths) == 1 and paths[0].is_dir():
        photo_paths = list_photos(paths[0])
        if not photo_paths:
            raise BadInput(f"There are no photos in the directory {paths[0]}. Subdirectories are not searched.")
        return photo_paths
    photo_paths = sort_naturally(filter(_is_photo, paths))
    if not photo_paths:
        raise BadInput("Give one video, bag or directory at a time. Only photos can be given as a list.")
    return photo_paths
