"""PCA whitening, as the frozen weights of a linear layer."""

import torch
from torch import Tensor, nn

WHITENING_EXPONENT = 0.4  # 0.5 would equalize the variances, and amplify the noise of the minor components more
MIN_VARIANCE = 1e-6


def fit_whitening(layer: nn.Linear, inputs: Tensor, channel_weights: Tensor | float = 1.0) -> None:
    """Set `layer` to the leading components of `inputs * channel_weights`, (sample_count, channels), and freeze it."""
    variances, components = torch.linalg.eigh(torch.cov((inputs * channel_weights).T))
    scaled_components = components / variances.clamp(min=MIN_VARIANCE) ** WHITENING_EXPONENT
    leading_components = scaled_components.T.flip(0)[: layer.out_features]  # `eigh` sorts in ascending order
    weight = leading_components * channel_weights
    layer.load_state_dict({"weight": weight, "bias": -weight @ inputs.mean(0)})
    layer.requires_grad_(False)
