"""Selects subsets of episodes and of patches."""

import math
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

Item = TypeVar("Item")


def subsample_with_stride(items: Sequence[Item], max_count: int) -> Sequence[Item]:
    """Return every nth item, with the smallest n that leaves at most `max_count`."""
    stride = math.ceil(len(items) / max_count)
    return items[::stride]


def sample_mask_indices(
    mask: Tensor, max_count: int, rng: np.random.Generator, weights: Tensor | None = None
) -> Tensor:
    """Sample true elements of `mask` without replacement, in proportion to `weights`. Return (count, mask.ndim)."""
    indices = mask.nonzero()
    # The smallest exponential variates, each divided by its weight, are a weighted sample.
    keys = torch.from_numpy(rng.exponential(size=len(indices)))
    if weights is not None:
        keys = keys / weights[mask]
    return indices[keys.argsort()[:max_count]]
