"""Listing and reading of image files."""

from collections.abc import Collection, Iterable
from pathlib import Path

import numpy as np
from natsort import natsorted, ns

from insitu_ros.errors import BadInput
from insitu_ros.imaging.images import decode_image_bytes
from insitu_ros.io.source import Frame, Source

# OpenCV cannot decode HEIF. It is listed so that a phone's photos raise an error, and are not skipped silently.
HEIF_SUFFIXES = {".heic", ".heif"}
PHOTO_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".ppm", ".pgm"} | HEIF_SUFFIXES


def sort_naturally(paths: Iterable[Path]) -> list[Path]:
    """Sort frame2 before frame10, ignoring case. The inner sort makes the order of ties deterministic."""
    return natsorted(sorted(paths), alg=ns.PATH | ns.IGNORECASE)


def list_files(directory: Path, suffixes: Collection[str]) -> list[Path]:
    """List the files with one of the lowercase `suffixes` in natural order, without hidden files or recursion."""
    visible_paths = (path for path in directory.iterdir() if not path.name.startswith("."))
    return sort_naturally(path for path in visible_paths if path.suffix.lower() in suffixes and path.is_file())


def list_photos(directory: Path) -> list[Path]:
    return list_files(directory, PHOTO_SUFFIXES)


def read_photo(path: Path) -> np.ndarray:
    """Return (height, width, 3) BGR uint8, with the EXIF orientation applied."""
    if path.suffix.lower() in HEIF_SUFFIXES:
        raise BadInput(f"{path} is a HEIF photo, which cannot be read. Export it as JPEG.")
    try:
        return decode_image_bytes(path.read_bytes())
    except BadInput as error:
        raise type(error)(f"{path}: {error}") from error  # keeps the subclass, such as TooLarge


def open_photos(paths: list[Path], fps: float | None = None) -> Source:
    """With `fps`, the photos are the frames of a clip. Without it, their stamps are 1 s apart."""
    frames = (Frame(read_photo(path), index / (fps or 1), path) for index, path in enumerate(paths))
    return Source(frames, len(paths), fps)
