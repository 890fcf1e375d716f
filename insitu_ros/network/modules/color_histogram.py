"""A soft color histogram for each patch. DINOv2 is trained with color jitter, so its features hold little color."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from insitu_ros.network.features import PATCH_SIZE


class HueRing(NamedTuple):
    """Bin centers at evenly spaced hues. `chroma` and `value` are from 0 to 1."""

    chroma: float
    value: float
    bin_count: int


GRAY_BIN_VALUES = (0.04, 0.16, 0.3, 0.45, 0.62, 0.8, 0.97)
HUE_RINGS = (HueRing(0.25, 0.3, 7), HueRing(0.25, 0.75, 8), HueRing(0.65, 0.3, 12), HueRing(0.7, 0.75, 14))
SAMPLES_PER_SIDE = 4  # of a patch
VALUE_OFFSET = 0.1  # added to the divisor of chroma, so that noise in dark pixels gives little chroma
SINE_60_DEGREES = 0.87  # projects green and blue onto the second chroma axis
INVERSE_TEMPERATURE = 25  # of the softmax over negative squared distances to the bin centers
SQUARE_ROOT_EPSILON = 1e-4


class ColorHistogram(nn.Module):
    """Soft assignment to fixed bins in a space of two chroma axes and HSV's value. It has no parameters."""

    bin_centers: Tensor  # (3, 48)

    def __init__(self) -> None:
        super().__init__()
        centers = [(0.0, 0.0, value) for value in GRAY_BIN_VALUES]
        for ring in HUE_RINGS:
            for index in range(ring.bin_count):
                hue = 2 * math.pi * index / ring.bin_count
                centers.append((ring.chroma * math.cos(hue), ring.chroma * math.sin(hue), ring.value))
        self.register_buffer("bin_centers", torch.tensor(centers).T.contiguous(), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        """Map (batch, height, width, 3) BGR uint8 to the histograms' square roots: (batch, rows, columns, 48)."""
        sample_shape = (
            images.shape[1] // PATCH_SIZE * SAMPLES_PER_SIDE,
            images.shape[2] // PATCH_SIZE * SAMPLES_PER_SIDE,
        )
        channels_first = images.permute(0, 3, 1, 2).to(self.bin_centers.dtype)
        blue, green, red = (functional.interpolate(channels_first, sample_shape, mode="bilinear") / 255).unbind(1)
        value = torch.maximum(torch.maximum(red, green), blue)
        chroma_x = (red - (green + blue) / 2) / (value + VALUE_OFFSET)
        chroma_y = SINE_60_DEGREES * (green - blue) / (value + VALUE_OFFSET)
        colors = torch.stack([chroma_x, chroma_y, value], 3)
        # The negative squared distance, without the color's own squared norm, which the softmax cancels.
        logits = 2 * colors @ self.bin_centers - (self.bin_centers**2).sum(0)
        assignments = torch.softmax(INVERSE_TEMPERATURE * logits, 3)
        histograms = functional.avg_pool2d(assignments.permute(0, 3, 1, 2), SAMPLES_PER_SIDE).permute(0, 2, 3, 1)
        return (histograms + SQUARE_ROOT_EPSILON).sqrt()
