"""Cached sets of images that each show one foreground object: renders, or photos of produce.

A set has the keys of `render.render_single_object_set`, with `tokens` and `color_histograms` instead of `images`.
A set of photos has no `mask_fractions` and no `has_fixed_camera`.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor

from insitu_ros.imaging.images import resize_image
from insitu_ros.network.modules.color_histogram import ColorHistogram
from insitu_train.detector.cache import storage
from insitu_train.detector.cache.episodes import TOKEN_QUANTIZATION_SCALE, dequantize_head_inputs
from insitu_train.detector.cache.features import FeatureExtractor
from insitu_train.detector.cache.storage import Tensors
from insitu_train.rendering import render

PRODUCE_SET_NAME = "produce"  # rendered sets have a number instead


def list_set_paths(work_directory: Path, split: str, set_name: str = "*") -> list[Path]:
    return sorted((work_directory / storage.SINGLE_OBJECT_DIRECTORY).glob(f"{split}-{set_name}.safetensors"))


def read_produce_photos(class_directories: Sequence[Path]) -> dict[str, np.ndarray]:
    """Return `images` and `identities`, with one identity per directory. Skip files that are not images."""
    images = []
    identities = []
    for identity, directory in enumerate(class_directories):
        for path in sorted(directory.glob("*")):
            image = cv2.imread(str(path))
            if image is not None:
                images.append(resize_image(image, (render.SINGLE_OBJECT_IMAGE_SIDE, render.SINGLE_OBJECT_IMAGE_SIDE)))
                identities.append(identity)
    return {"images": np.stack(images), "identities": np.array(identities)}


def cache_set(extractor: FeatureExtractor, arrays: dict[str, np.ndarray], path: Path) -> None:
    images = arrays["images"]
    labels = {name: array for name, array in arrays.items() if name != "images"}
    color_histograms = ColorHistogram()(torch.from_numpy(images)).half()
    tokens = extractor.extract_tokens(images)
    storage.save_tensors({**labels, "tokens": tokens, "color_histograms": color_histograms}, path)


def is_rendered(image_set: Tensors) -> bool:
    return "mask_fractions" in image_set


def compute_set_inputs(image_set: Tensors, index: Any = slice(None)) -> tuple[Tensor, Tensor]:
    """Return the class tokens and the heads' patch inputs of the images that `index` selects."""
    tokens = image_set["tokens"][index]
    color_histograms = image_set["color_histograms"][index]
    cls_tokens = tokens[:, 0].float() / TOKEN_QUANTIZATION_SCALE
    patch_tokens = tokens[:, 1:].unflatten(1, color_histograms.shape[1:3])
    return cls_tokens, dequantize_head_inputs(patch_tokens, color_histograms)
