"""Activation ranges for the linear layers that the product runs in int8. A range is (2, channels): low, then high."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from insitu_ros.network.features import COLOR_BIN_COUNT
from insitu_ros.network.modules.backbone import TOKEN_CHANNELS
from insitu_ros.network.modules.heads import build_head_inputs
from insitu_train.detector.cache.episodes import TOKEN_QUANTIZATION_SCALE

# Quantiles over the images' extremes, which ignore the outliers of a few images.
LOW_QUANTILE = 0.1
HIGH_QUANTILE = 0.9
MIN_CHANNEL_SPAN = 0.05
SMOOTHING_EXPONENT = 0.6  # at 1, each channel would keep its own span
WIDE_CHANNEL_QUANTILE = 0.9  # over the channels' spans; narrower channels are widened toward this one
RANGE_MARGIN_RATIO = 1.1
QUANTIZATION_STEP_COUNT = 255

HEAD_INPUT_LAYERS = (
    "patch_embedding.linear",
    "patch_embedding.whitening",
    "patch_embedding.mlp.0",
    "proposal_head.input_projection",
)


def compute_head_input_ranges() -> dict[str, Tensor]:
    """Return the ranges of the heads' first layers, which are those of the int8 token cache that they trained on."""
    token_bounds = torch.tensor(
        [[-128 / TOKEN_QUANTIZATION_SCALE] * TOKEN_CHANNELS, [127 / TOKEN_QUANTIZATION_SCALE] * TOKEN_CHANNELS]
    )
    histogram_bounds = torch.tensor([[0.0] * COLOR_BIN_COUNT, [1.0] * COLOR_BIN_COUNT])
    return {f"range.{layer}": build_head_inputs(token_bounds, histogram_bounds) for layer in HEAD_INPUT_LAYERS}


def measure_activation_ranges(backbone: nn.Module, images: Sequence[Tensor]) -> dict[str, np.ndarray]:
    """Return the input range of each linear layer in the transformer blocks, over (height, width, 3) BGR images."""
    extremes_by_layer: dict[str, list[Tensor]] = defaultdict(list)

    def record_extremes(layer_name: str, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        extremes_by_layer[layer_name].append(torch.stack(inputs[0].flatten(0, -2).aminmax(dim=0)))

    hooks = [
        layer.register_forward_pre_hook(partial(record_extremes, name))
        for name, layer in backbone.named_modules()
        if "blocks" in name and isinstance(layer, nn.Linear)
    ]
    with torch.no_grad():
        for image in images:
            backbone(image[None])
    for hook in hooks:
        hook.remove()
    return {name: _compute_range(torch.stack(extremes).numpy()) for name, extremes in extremes_by_layer.items()}


def _compute_range(extremes: np.ndarray) -> np.ndarray:
    """`extremes` is (image_count, 2, channels): each image's minimum and maximum.

    Channel scales are folded into the weights, so exact ranges would make the weights too uneven to quantize. As in
    SmoothQuant (Xiao et al. 2023), narrow channels therefore get a wider range than they need.
    """
    low = np.quantile(extremes[:, 0], LOW_QUANTILE, axis=0)
    high = np.quantile(extremes[:, 1], HIGH_QUANTILE, axis=0)
    spans = np.maximum(high - low, MIN_CHANNEL_SPAN)
    wide_spans = np.maximum(spans, np.quantile(spans, WIDE_CHANNEL_QUANTILE))
    widths = spans**SMOOTHING_EXPONENT * wide_spans ** (1 - SMOOTHING_EXPONENT) * RANGE_MARGIN_RATIO
    step_sizes = widths / QUANTIZATION_STEP_COUNT
    lower_bounds = (low + high - widths) / 2
    lower_bounds = np.round(lower_bounds / step_sizes) * step_sizes  # makes zero exactly representable
    return np.stack([lower_bounds, lower_bounds + widths]).astype(np.float32)
