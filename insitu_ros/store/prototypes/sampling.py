"""Evenly spaced sampling of a sequence."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

Item = TypeVar("Item")


def sample_evenly(
    items: Sequence[Item], max_count: int, rounding: Callable[[np.ndarray], np.ndarray] = np.round
) -> list[Item]:
    """Return at most `max_count` items, from the first to the last. `rounding` is applied to fractional indices."""
    positions = np.linspace(0, len(items) - 1, min(max_count, len(items)))
    return [items[index] for index in rounding(positions).astype(int)]
