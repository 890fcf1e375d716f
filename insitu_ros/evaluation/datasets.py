"""Detection of a dataset's format, and reading of its images."""

from pathlib import Path

import numpy as np

from insitu_ros.errors import BadInput
from insitu_ros.evaluation.annotations import AnnotatedImage, Annotation, normalize_label
from insitu_ros.evaluation.bop import list_scenes, read_bop
from insitu_ros.evaluation.coco import read_coco
from insitu_ros.imaging.images import get_image_size
from insitu_ros.io.photos import list_photos, read_photo, sort_naturally

# Relative to the image size. Drawn boxes often cross the border slightly; more suggests xyxy in place of xywh.
MAX_BOX_EXTENT_RATIO = 1.1


def read_labels(path: Path, image_directory: Path | None = None) -> list[AnnotatedImage]:
    """Read a COCO file, a BOP scene or split, or a directory with one subdirectory of photos per object."""
    if not path.is_dir():
        images = read_coco(path, image_directory)
    elif list_scenes(path):
        images = read_bop(path)
    else:
        images = _read_class_directories(path)
    if not any(image.objects for image in images):
        raise BadInput(f"{path} has no annotated images. Give COCO JSON, a BOP split, or a directory per object.")
    return images


def _read_class_directories(root: Path) -> list[AnnotatedImage]:
    """Give each photo an image-level label: the name of its directory."""
    directories = sort_naturally(path for path in root.iterdir() if path.is_dir() and not path.name.startswith("."))
    return [
        AnnotatedImage(path, objects=(Annotation(normalize_label(directory.name), box=None),))
        for directory in directories
        for path in list_photos(directory)
    ]


def read_annotated_image(annotated: AnnotatedImage) -> np.ndarray:
    """Return the BGR image with its EXIF orientation applied. Raise `BadInput` if the annotations do not fit it."""
    image = read_photo(annotated.path)
    width, height = get_image_size(image)
    if annotated.size and annotated.size != (width, height):
        annotated_width, annotated_height = annotated.size
        raise BadInput(
            f"{annotated.path} is {width}×{height} upright, but was annotated at {annotated_width}×{annotated_height}. "
            "It was resized, or the annotation tool ignored its EXIF orientation."
        )
    for annotation in annotated.objects:
        if annotation.box is None:
            continue
        x, y, box_width, box_height = annotation.box
        if x + box_width > MAX_BOX_EXTENT_RATIO * width or y + box_height > MAX_BOX_EXTENT_RATIO * height:
            raise BadInput(
                f"The box {list(annotation.box)} extends far outside {annotated.path}, which is {width}×{height}. "
                "Boxes must be x, y, width and height, not two corners."
            )
    return image
