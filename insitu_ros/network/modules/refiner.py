"""The network that refines a proposal's box and mask from patch resolution to the edges in the image."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from insitu_ros.network.features import REFINER_CROP_CHANNELS
from insitu_ros.network.modules.heads import DilatedResidualStack

# The channels of the output, which has half the crop's resolution.
OUTPUT_CHANNELS = 8
SUBPIXEL_MASK_CHANNELS = slice(0, 4)
LEFT_RIGHT_CHANNELS = slice(4, 6)
TOP_BOTTOM_CHANNELS = slice(6, 8)


def _build_conv_block(in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding=(kernel_size - 1) // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU())


class Refiner(nn.Module):
    """A two-level U-Net over one crop for each proposal. The store runs it."""

    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            _build_conv_block(REFINER_CROP_CHANNELS, width, kernel_size=4, stride=2), _build_conv_block(width, width)
        )
        self.downsample = _build_conv_block(width, 3 * width, kernel_size=4, stride=2)
        self.residual_stack = DilatedResidualStack(3 * width, dilations=(1, 2, 3))
        self.up_projection = nn.Linear(3 * width, width)
        self.fusion = _build_conv_block(width, 2 * width)
        self.output_projection = nn.Conv2d(2 * width, OUTPUT_CHANNELS, 1)

    def forward(self, crops: Tensor) -> dict[str, Tensor]:
        """Map `crops`, (count, size, size, 5), to logits.

        `mask` is (count, size, size). `sides` is (count, 4, size / 2): for the box's left, top, right and bottom, a
        distribution over positions in the crop.
        """
        fine = self.stem(crops.permute(0, 3, 1, 2))
        coarse = self.residual_stack(self.downsample(fine).permute(0, 2, 3, 1))
        coarse = self.up_projection(coarse).permute(0, 3, 1, 2)
        outputs = self.output_projection(self.fusion(fine + functional.interpolate(coarse, scale_factor=2.0)))
        left_right = outputs[:, LEFT_RIGHT_CHANNELS].amax(2)
        top_bottom = outputs[:, TOP_BOTTOM_CHANNELS].amax(3)
        return {
            "mask": functional.pixel_shuffle(outputs[:, SUBPIXEL_MASK_CHANNELS], 2)[:, 0],
            "sides": torch.stack([left_right, top_bottom], 2).flatten(1, 2),
        }
