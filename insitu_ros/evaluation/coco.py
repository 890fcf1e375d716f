"""Reader for COCO JSON, as CVAT, Label Studio, Roboflow and FiftyOne export it."""

import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath
from typing import Annotated

from pydantic import BaseModel, Field

from insitu_ros.errors import BadInput
from insitu_ros.evaluation.annotations import AnnotatedImage, Annotation, FloatBox, normalize_label, read_json
from insitu_ros.names import validate_name

# Tools mix 7, 7.0 and "7", which must compare equal, and some use non-numeric strings.
CocoId = Annotated[int | str, Field(union_mode="left_to_right")]


class _CocoImage(BaseModel):
    id: CocoId
    file_name: str
    width: int | None = None
    height: int | None = None


class _CocoCategory(BaseModel):
    id: CocoId
    name: str | int


class _CocoAnnotation(BaseModel):
    image_id: CocoId
    category_id: CocoId
    bbox: FloatBox
    iscrowd: bool | None = None
    ignore: bool | None = None


class _CocoFile(BaseModel):
    images: list[_CocoImage]
    categories: list[_CocoCategory]
    annotations: list[_CocoAnnotation]


def read_coco(path: Path, image_directory: Path | None = None) -> list[AnnotatedImage]:
    """Read and validate an annotation file. Without `image_directory`, the conventional directories are searched."""
    coco = read_json(path, _CocoFile)
    _require_unique(path, "image id", (image.id for image in coco.images))
    _require_unique(path, "category id", (category.id for category in coco.categories))
    if coco.annotations and all(max(annotation.bbox) <= 1 for annotation in coco.annotations):
        raise BadInput(f"{path} has normalized boxes, from 0 to 1. COCO boxes are x, y, width and height in pixels.")
    annotations_by_image = _group_annotations_by_image(path, coco)

    search_directories = [image_directory] if image_directory else _list_conventional_directories(path)
    images = [
        AnnotatedImage(
            path=_find_image_file(image.file_name, search_directories),
            objects=tuple(annotations_by_image[image.id]),
            size=(image.width, image.height) if image.width and image.height else None,
        )
        for image in coco.images
    ]
    _require_unique(path, "image file", (str(image.path) for image in images))
    return images


def _group_annotations_by_image(path: Path, coco: _CocoFile) -> dict[CocoId, list[Annotation]]:
    names_by_category = {category.id: normalize_label(str(category.name)) for category in coco.categories}
    annotations_by_image: dict[CocoId, list[Annotation]] = {image.id: [] for image in coco.images}
    for index, annotation in enumerate(coco.annotations):
        location = f"{path}, at annotations/{index}"
        if annotation.image_id not in annotations_by_image:
            raise BadInput(f"{location}: there is no image with the id {annotation.image_id!r}.")
        if annotation.category_id not in names_by_category:
            raise BadInput(f"{location}: there is no category with the id {annotation.category_id!r}.")
        name = names_by_category[annotation.category_id]
        try:
            validate_name(name)  # an invalid name could never match an object, and the cause may be unprintable
        except BadInput as error:
            raise BadInput(f"{location}: the category name is invalid. {error}.") from error
        if min(annotation.bbox[2:]) <= 0:
            raise BadInput(f"{location}: the box {list(annotation.bbox)} has no positive width and height.")
        ignore = bool(annotation.iscrowd or annotation.ignore)
        annotations_by_image[annotation.image_id].append(Annotation(name, annotation.bbox, ignore))
    return annotations_by_image


def _list_conventional_directories(annotation_path: Path) -> list[Path]:
    directory = annotation_path.parent
    dataset_root = annotation_path.absolute().parent.parent
    split_name = annotation_path.stem.rpartition("_")[2]  # annotations/instances_val2017.json belongs to val2017/
    return [
        directory,
        directory / "images",
        directory / "data",
        dataset_root / split_name,
        dataset_root / "images" / split_name,
        dataset_root / "images",
    ]


def _find_image_file(file_name: str, directories: list[Path]) -> Path:
    """Try the whole path, and then its last component, since exports often keep another machine's directories."""
    stated_path = PureWindowsPath(file_name)  # splits at both slashes and backslashes
    for candidate in (stated_path.as_posix(), stated_path.name):
        for directory in directories:
            if os.path.isfile(directory / candidate):  # unlike Path.is_file, does not raise for an overlong name
                return directory / candidate
    raise BadInput(f"The image {file_name!r} is not in {directories[0]}. Give the image directory with --images.")


def _require_unique(path: Path, description: str, values: Iterable[CocoId]) -> None:
    for value, count in Counter(values).most_common():
        if count > 1:
            raise BadInput(f"{path} lists the {description} {value!r} {count} times.")
