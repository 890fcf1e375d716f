"""Random image transforms: augmentation for any method, and the perturbations that define two baselines.

Both functions take and return (batch, side, side, 3) uint8 BGR.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torchvision.transforms import InterpolationMode, v2

NOISE_STANDARD_DEVIATION = 0.04  # on intensities from 0 to 1; the thesis's value
PERTURBATIONS = {
    "noise": v2.Compose(
        [
            v2.ToDtype(torch.float32, scale=True),
            v2.GaussianNoise(sigma=NOISE_STANDARD_DEVIATION),
            v2.ToDtype(torch.uint8, scale=True),
        ]
    ),
    # About the motion between consecutive video frames.
    "motion": v2.RandomAffine(
        degrees=1, translate=(0.01, 0.01), scale=(0.97, 1.03), shear=1, interpolation=InterpolationMode.BILINEAR
    ),
}


def augment_images(images: Tensor) -> Tensor:
    """Rotate, crop, color-jitter and blur. Flips and hue shifts are left out: text and hue identify an object."""
    transforms = [
        v2.RandomRotation(degrees=15, interpolation=InterpolationMode.BILINEAR),
        v2.RandomResizedCrop(size=images.shape[1:3], scale=(0.5, 1.0)),
        v2.ColorJitter(brightness=0.3, contrast=0.3, saturation=0.15),
        v2.RandomApply([v2.GaussianBlur(kernel_size=5)], p=0.3),
    ]
    return _transform_each_image(v2.Compose(transforms), images)


def perturb_images(images: Tensor, perturbation: str) -> Tensor:
    return _transform_each_image(PERTURBATIONS[perturbation], images)


def _transform_each_image(transform: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    """One call per image, because torchvision samples one set of parameters for a whole batch."""
    rgb_channels_first = images.flip(3).movedim(3, 1)
    transformed = torch.stack([transform(image) for image in rgb_channels_first])
    return transformed.movedim(1, 3).flip(3)
