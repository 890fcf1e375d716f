"""Reduces an episode's images and instance maps to the resolution of patches. `Episode` describes each result."""

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from insitu_ros.network.features import PATCH_SIZE
from insitu_ros.network.modules.color_histogram import ColorHistogram
from insitu_ros.network.modules.dinov2 import split_into_patches
from insitu_train.detector.cache import storage
from insitu_train.detector.cache.episodes import IMAGE_KINDS, LABEL_CELLS_PER_PATCH, Episode
from insitu_train.rendering.instance_codes import CODE_COUNT


def cache_patch_labels(episode: Episode) -> None:
    labels = {}
    for kind in IMAGE_KINDS:
        object_pixel_counts = count_code_pixels(episode.read_instance_maps(kind)) * episode.is_object_code
        dominant_pixel_counts, dominant_codes = object_pixel_counts.max(3)
        labels[f"{kind}_codes"] = dominant_codes.to(torch.uint8)
        labels[f"{kind}_mask_fractions"] = (dominant_pixel_counts / PATCH_SIZE**2).half()
        labels[f"{kind}_color_histograms"] = ColorHistogram()(episode.read_images(kind)).half()
    instance_maps = episode.read_instance_maps("scene")
    labels["scene_boxes"] = _compute_instance_boxes(instance_maps)
    labels["scene_cell_codes"] = _sample_cell_centers(instance_maps)
    storage.save_tensors(labels, episode.get_path(storage.PATCH_LABEL_DIRECTORY))


def count_code_pixels(instance_maps: Tensor) -> Tensor:
    """Return (image_count, rows, columns, 256) uint8: the histogram of instance codes in each patch."""
    codes = split_into_patches(instance_maps[..., None]).long()
    counts = torch.zeros(*codes.shape[:3], CODE_COUNT, dtype=torch.uint8)
    return counts.scatter_add_(3, codes, torch.ones_like(codes, dtype=torch.uint8))


def _compute_instance_boxes(instance_maps: Tensor) -> Tensor:
    boxes = np.zeros((len(instance_maps), CODE_COUNT, 4), np.float32)
    for image_index, instance_map in enumerate(instance_maps.numpy()):
        for code, slices in enumerate(ndimage.find_objects(instance_map), 1):
            if slices is not None:
                rows, columns = slices
                boxes[image_index, code] = columns.start, rows.start, columns.stop, rows.stop
    return torch.from_numpy(boxes)


def _sample_cell_centers(instance_maps: Tensor) -> Tensor:
    cell_side = PATCH_SIZE / LABEL_CELLS_PER_PATCH
    _, height, width = instance_maps.shape
    rows = torch.arange(cell_side / 2, height, cell_side).long()
    columns = torch.arange(cell_side / 2, width, cell_side).long()
    return instance_maps[:, rows][:, :, columns]
