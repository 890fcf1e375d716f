"""The layout of the encoder network's outputs, for code that must not import torch.

`Features` of an image with a grid of (rows, columns) patches:

| key | shape | dtype | content |
|---|---|---|---|
| `patches` | (rows, columns, 512) | int8 | unit embeddings, times `EMBEDDING_QUANTIZATION_SCALE` |
| `color_histograms` | (rows, columns, 48) | int8 | the square root of each patch's histogram, times 127 |
| `proposal_map` | (rows, columns, 9) | float16 | a prediction for the object that each patch lies on |
| `hand_logits` | (rows, columns) | float16 | the logit that the patch is on a hand or a gripper |
| `context` | (rows, columns, 24) | float16 | an input of the locator, from -1 to 1 |
| `half_resolution_image` | (7 × rows, 7 × columns, 3) | uint8 | BGR, an input of the refiner |
| `global_embedding` | (dimensions,) | float32 | the unit embedding of the whole frame |
"""

import math

import numpy as np

from insitu_ros.imaging.images import resize_image
from insitu_ros.stage_records import Features

PATCH_SIZE = 14  # pixels a side
EMBEDDING_DIM = 512
TRAINED_EMBEDDING_DIM = 128  # the leading dimensions; the others are whitened backbone features
EMBEDDING_QUANTIZATION_SCALE = 400.0  # int8 steps per unit, so components saturate at ±0.32
COLOR_BIN_COUNT = 48
CONTEXT_CHANNELS = 24
SIMILARITY_CHANNELS = 6  # of the locator's input for each object
REFINER_CROP_SIZE = 48  # pixels a side
REFINER_CROP_CHANNELS = 5  # blue, green, red, the coarse mask and a similarity map
OBJECT_CROP_SIZE = 168  # pixels a side of the close-up that is embedded when an object is learned

# The channels of a proposal map.
PROPOSAL_CHANNELS = 9
IOU_CHANNEL = 0  # the logit of the predicted box's IoU with the true box
DISTANCE_CHANNELS = slice(1, 5)  # log(1 + patches) from the patch's center to the box's left, top, right and bottom
MASK_CHANNELS = slice(5, 9)  # the mask logits of the patch's 2×2 cells, in row-major order

# Each input shape costs a compilation, so aspect ratios are rounded to a power of this step.
ASPECT_RATIO_STEP = 4 / 3
MAX_ASPECT_RATIO_EXPONENT = 6


def dequantize_patches(features: Features) -> np.ndarray:
    """Return the unit patch embeddings as (rows × columns, 512) float32."""
    quantized = features["patches"].reshape(-1, EMBEDDING_DIM)
    return np.multiply(quantized, 1 / EMBEDDING_QUANTIZATION_SCALE, dtype=np.float32)


def pool_color_histogram(features: Features, weights: np.ndarray) -> np.ndarray:
    """Return the square root of the patches' weighted mean histogram. `weights` is (rows × columns,).

    The result is a unit vector, and the dot product of two is their Bhattacharyya coefficient.
    """
    indices = np.flatnonzero(weights)
    roots = features["color_histograms"].reshape(-1, COLOR_BIN_COUNT)[indices]
    histogram = weights[indices] @ np.square(roots, dtype=np.float32)
    return np.sqrt(histogram / (histogram.sum() + 1e-9))


def resize_to_patch_grid(image: np.ndarray, patch_count: int) -> np.ndarray:
    """Resize to about `patch_count` patches, with an even number of rows and of columns for token merging."""
    exponent = round(math.log(image.shape[1] / image.shape[0], ASPECT_RATIO_STEP))
    aspect_ratio = ASPECT_RATIO_STEP ** np.clip(exponent, -MAX_ASPECT_RATIO_EXPONENT, MAX_ASPECT_RATIO_EXPONENT)
    column_count = _round_to_even(math.sqrt(patch_count * aspect_ratio))
    row_count = _round_to_even(math.sqrt(patch_count * (1 / aspect_ratio)))
    return resize_image(image, (PATCH_SIZE * column_count, PATCH_SIZE * row_count))


def _round_to_even(value: float) -> int:
    return 2 * round(value / 2)
