"""The Supervised Residual Autoencoder (equation 4.1): softmax, plus reconstruction of the frame from its embedding."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.resnet import Bottleneck, conv1x1

from insitu_train.experiments.losses.base import Batch, LossSpec
from insitu_train.experiments.losses.softmax import Softmax

# Each stage doubles the resolution, and is given as (output channels, bottleneck blocks).
RESNET_DECODER_STAGES = ((1024, 6), (512, 4), (256, 3), (64, 3))
THUMBNAIL_DECODER_STAGES = ((32, 1), (16, 1))
THUMBNAIL_INPUT_CHANNELS = 64
THUMBNAIL_INPUT_SIZE = 4  # cells a side; two stages give a thumbnail of 16 pixels


class ResnetDecoder(nn.Module):
    """ResNet-50 in reverse, with a skip connection from the backbone's last feature map (the thesis's figure 4.2)."""

    def __init__(self, dimensions: int, feature_map_channels: int) -> None:
        super().__init__()
        self.widen = nn.Linear(dimensions, feature_map_channels)
        self.body = _build_upsampler(feature_map_channels, RESNET_DECODER_STAGES)

    def forward(self, batch: Batch) -> Tensor:
        return self.body(self.widen(batch.embeddings)[..., None, None] + batch.feature_map)


class ThumbnailDecoder(nn.Module):
    """For a frozen backbone, where a skip connection would train nothing and let the decoder ignore the embedding."""

    def __init__(self, dimensions: int) -> None:
        super().__init__()
        self.widen = nn.Sequential(
            nn.Linear(dimensions, THUMBNAIL_INPUT_CHANNELS * THUMBNAIL_INPUT_SIZE**2),
            nn.Unflatten(1, (THUMBNAIL_INPUT_CHANNELS, THUMBNAIL_INPUT_SIZE, THUMBNAIL_INPUT_SIZE)),
        )
        self.body = _build_upsampler(THUMBNAIL_INPUT_CHANNELS, THUMBNAIL_DECODER_STAGES)

    def forward(self, batch: Batch) -> Tensor:
        return self.body(self.widen(batch.embeddings))


class SRae(Softmax):
    reconstructs_images = True

    def __init__(self, spec: LossSpec) -> None:
        super().__init__(spec)
        self.decoder: nn.Module
        if spec.config.fine_tune:
            self.decoder = ResnetDecoder(spec.config.dimensions, spec.feature_map_channels)
        else:
            self.decoder = ThumbnailDecoder(spec.config.dimensions)

    def reconstruct_images(self, batch: Batch) -> Tensor:
        """Return the decoder's estimate of `batch.target_images / 255`, in the same shape."""
        assert batch.target_images is not None
        target_size = batch.target_images.shape[1:3]
        return functional.interpolate(self.decoder(batch), target_size, mode="bilinear").movedim(1, 3)

    def forward(self, batch: Batch) -> Tensor:
        assert batch.target_images is not None
        reconstruction_loss = functional.mse_loss(self.reconstruct_images(batch), batch.target_images / 255)
        return reconstruction_loss + self.compute_classification_loss(batch)


def _build_upsampler(input_channels: int, stages: Sequence[tuple[int, int]]) -> nn.Sequential:
    """Return a network from a (batch, input_channels, rows, columns) map to a three-channel image."""
    layers: list[nn.Module] = []
    channels = input_channels
    for output_channels, block_count in stages:
        layers.append(nn.Upsample(scale_factor=2))
        layers.append(_build_residual_stage(channels, output_channels, block_count))
        channels = output_channels
    return nn.Sequential(*layers, nn.Conv2d(channels, 3, kernel_size=3, padding=1))


def _build_residual_stage(input_channels: int, output_channels: int, block_count: int) -> nn.Sequential:
    bottleneck_channels = output_channels // Bottleneck.expansion
    first_block = Bottleneck(input_channels, bottleneck_channels)
    first_block.downsample = nn.Sequential(conv1x1(input_channels, output_channels), nn.BatchNorm2d(output_channels))
    other_blocks = [Bottleneck(output_channels, bottleneck_channels) for _ in range(block_count - 1)]
    return nn.Sequential(first_block, *other_blocks)
