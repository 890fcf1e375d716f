"""The two temporal filters that need no training."""

import numpy as np


def compute_weighted_average(embeddings: np.ndarray, gamma: float, delta: float) -> np.ndarray:
    """Equation 6.8: an exponential moving average of (frames, dimensions) embeddings, L2-normalized.

    `gamma` is the weight of the previous average. The average resets where the distance between consecutive embeddings
    reaches `delta` times its median, so that one value of `delta` suits embeddings of any scale.
    """
    step_distances = np.linalg.norm(np.diff(embeddings, axis=0), axis=1)
    nonzero_distances = step_distances[step_distances > 0]  # repeated frames would pull the median to zero
    averages = embeddings.copy()
    if nonzero_distances.size > 0:
        reset_distance = delta * np.median(nonzero_distances)
        for index, distance in enumerate(step_distances, start=1):
            if distance < reset_distance:
                averages[index] = (1 - gamma) * embeddings[index] + gamma * averages[index - 1]
    return averages / np.linalg.norm(averages, axis=1, keepdims=True)


def compute_cumulative_average(logits: np.ndarray, window: int) -> np.ndarray:
    """Equation 3.5: the mean of (frames, objects) logits over the last `window` frames, or fewer at the start."""
    cumulative_sums = np.cumsum(logits, axis=0, dtype=np.float64)
    window_sums = cumulative_sums.copy()
    window_sums[window:] -= cumulative_sums[:-window]
    window_lengths = np.arange(1, len(logits) + 1).clip(max=window)
    return window_sums / window_lengths[:, None]
