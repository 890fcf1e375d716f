"""Real photos as training scenes: instance maps from their boxes, and views through random homographies."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from insitu_ros.errors import BadInput
from insitu_ros.imaging.images import get_image_size
from insitu_train.rendering.instance_codes import BACKGROUND_CODE, UNLABELED_CODE

MAX_INSTANCE_COUNT = 8  # in one photo
MIN_BOX_SIDE_PIXELS = 20
MAX_BOX_AREA_FRACTION = 0.4  # of the photo

# GrabCut runs on a small crop, in which the box is a square with a margin of background.
GRABCUT_BOX_SIDE = 64
GRABCUT_MARGIN = 16
GRABCUT_ITERATION_COUNT = 2
GRABCUT_MODEL_SHAPE = (1, 65)  # fixed by OpenCV
MIN_MASK_FRACTION = 0.3  # of the box; below this GrabCut has failed, and a disk is added
FALLBACK_DISK_RADIUS = 28

LOG_ZOOM_RANGE = (-0.25, 0.7)
VIEW_CENTER_RANGE = (0.35, 0.65)  # fractions of the photo's sides
CORNER_JITTER_STD = 0.05  # a fraction of the view's width


@dataclass(frozen=True)
class AnnotatedPhoto:
    image: np.ndarray  # BGR uint8
    boxes: Sequence[Sequence[float]]  # xywh in pixels


def read_photos(directory: Path) -> list[AnnotatedPhoto]:
    """Read the photos that `boxes.json` lists, sorted by file name."""
    annotation_path = directory / "boxes.json"
    if not annotation_path.is_file():
        raise BadInput(f"The directory {directory} must contain photos and boxes.json")
    boxes_by_name = json.loads(annotation_path.read_text(encoding="utf-8-sig"))
    photos = []
    for name, boxes in sorted(boxes_by_name.items()):
        image = cv2.imread(str(directory / name))
        if image is None:
            raise BadInput(f"boxes.json lists {name}, which is not a readable image in {directory}")
        photos.append(AnnotatedPhoto(image, boxes))
    return photos


def estimate_instance_map(photo: AnnotatedPhoto, first_code: int) -> np.ndarray:
    """Segment the largest boxes of an acceptable size, and give them consecutive codes from `first_code`."""
    instance_map = np.full(photo.image.shape[:2], BACKGROUND_CODE, np.uint8)
    max_area = MAX_BOX_AREA_FRACTION * instance_map.size
    boxes = [box for box in photo.boxes if min(box[2:]) >= MIN_BOX_SIDE_PIXELS and _compute_area(box) < max_area]
    boxes.sort(key=_compute_area, reverse=True)
    for code, box in enumerate(boxes[:MAX_INSTANCE_COUNT], first_code):
        left, top, width, height = map(int, box)
        mask = _segment_box(photo.image, left, top, width, height)
        window = instance_map[top : top + height, left : left + width]
        window[cv2.resize(mask, get_image_size(window), interpolation=cv2.INTER_NEAREST) > 0] = code
    return instance_map


def _compute_area(box: Sequence[float]) -> float:
    return box[2] * box[3]


def _segment_box(image: np.ndarray, left: int, top: int, width: int, height: int) -> np.ndarray:
    """Return the box's foreground by GrabCut, as a square uint8 mask of 0 and 1."""
    side = GRABCUT_BOX_SIDE
    margin = GRABCUT_MARGIN
    crop_size = (side + 2 * margin, side + 2 * margin)
    transform = np.array(
        [
            [side / width, 0, margin - side * left / width],
            [0, side / height, margin - side * top / height],
        ]
    )
    crop = cv2.warpAffine(image, transform, crop_size, borderMode=cv2.BORDER_REPLICATE)
    labels = np.zeros(crop_size, np.uint8)
    cv2.grabCut(
        crop,
        labels,
        (margin, margin, side, side),
        np.zeros(GRABCUT_MODEL_SHAPE),
        np.zeros(GRABCUT_MODEL_SHAPE),
        GRABCUT_ITERATION_COUNT,
        cv2.GC_INIT_WITH_RECT,
    )
    box_labels = labels[margin:-margin, margin:-margin]
    mask = np.isin(box_labels, [cv2.GC_FGD, cv2.GC_PR_FGD]).astype(np.uint8)
    center = side // 2
    if mask.mean() < MIN_MASK_FRACTION:
        cv2.circle(mask, (center, center), FALLBACK_DISK_RADIUS, 1, cv2.FILLED)
    # Add a cross, so that the mask's bounding box equals the annotated box.
    mask[center - 1 : center + 1, :] = 1
    mask[:, center - 1 : center + 1] = 1
    return mask


def sample_warped_view(
    image: np.ndarray, instance_map: np.ndarray, size: tuple[int, int], rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Warp an image and its instance map to `size`, (width, height), with one random homography."""
    scale = size[0] / image.shape[1] * np.exp(rng.uniform(*LOG_ZOOM_RANGE))
    center = np.array(get_image_size(image)) * rng.uniform(*VIEW_CENTER_RANGE, 2)
    corner_offsets = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * size / 2
    jitter = rng.normal(0, CORNER_JITTER_STD * size[0], corner_offsets.shape)
    source_corners = center + (corner_offsets + jitter) / scale
    target_corners = corner_offsets + np.array(size) / 2
    homography = cv2.getPerspectiveTransform(source_corners.astype(np.float32), target_corners.astype(np.float32))
    mean_color = image.mean((0, 1)).tolist()
    return (
        cv2.warpPerspective(image, homography, size, borderValue=mean_color),
        cv2.warpPerspective(instance_map, homography, size, flags=cv2.INTER_NEAREST, borderValue=UNLABELED_CODE),
    )
