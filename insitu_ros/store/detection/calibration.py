"""Maps score features to the probability that a match is correct, with weights from the checkpoint."""

from collections.abc import Mapping

import numpy as np
from scipy.special import expit


def predict_probability(weights: Mapping[str, np.ndarray], score_features: np.ndarray) -> np.ndarray:
    """Apply a multilayer perceptron with tanh activations to (count, features), and return (count,).

    `weights` has the keys `0.weight`, `0.bias`, `1.weight` and so on, and a weight is (inputs, outputs). With one
    layer, this is a logistic regression.
    """
    values = score_features
    for layer in range(len(weights) // 2):
        if layer > 0:
            values = np.tanh(values)
        values = values @ weights[f"{layer}.weight"] + weights[f"{layer}.bias"]
    return expit(values[:, 0])
