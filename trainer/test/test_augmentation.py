import numpy as np
import pytest
import torch

from insitu_train.experiments.augmentation import augment_images, perturb_images


def test_noise_has_the_standard_deviation_of_the_thesis():
    torch.manual_seed(0)
    noisy = perturb_images(torch.full((2, 64, 64, 3), 128, dtype=torch.uint8), "noise")
    assert noisy.float().std().item() / 255 == pytest.approx(0.04, rel=0.05)


def test_augmentation_differs_between_images_and_preserves_hue():
    torch.manual_seed(0)
    blue_images = torch.tensor([200, 60, 20], dtype=torch.uint8).expand(8, 32, 32, 3)
    center_pixels = augment_images(blue_images)[:, 16, 16].numpy()
    assert len(np.unique(center_pixels, axis=0)) == 8
    assert (np.argsort(center_pixels, axis=1) == [2, 1, 0]).all()
