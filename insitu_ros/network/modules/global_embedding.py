"""The embedding of a whole frame, which `classify` compares."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from insitu_ros.network.modules.backbone import TOKEN_CHANNELS
from insitu_ros.network.modules.heads import HEAD_INPUT_CHANNELS, concatenate_unit_vectors

INITIAL_CENTER_BIAS = 3.0  # logits lost between the center of the frame and the middle of an edge
MIN_ATTENTION_WEIGHT = 0.01  # a frame with no foreground falls back to average pooling


class GlobalEmbedding(nn.Module):
    """Attention pooling of the foreground patches, concatenated with the class token and projected.

    As in `PatchEmbedding`, one part is trained, and the other is the backbone's features, whitened.
    """

    TRAINED_DIM = 128
    WHITENED_DIM = 640
    TRAINED_WEIGHT = 0.3  # of the trained dimensions in a cosine

    def __init__(self) -> None:
        super().__init__()
        self.attention = nn.Linear(HEAD_INPUT_CHANNELS, 1)
        self.center_bias = nn.Parameter(torch.tensor(INITIAL_CENTER_BIAS))
        self.linear = nn.Linear(TOKEN_CHANNELS + HEAD_INPUT_CHANNELS, self.TRAINED_DIM)
        self.whitening = nn.Linear(TOKEN_CHANNELS + HEAD_INPUT_CHANNELS, self.WHITENED_DIM)

    def compute_attention_logits(self, inputs: Tensor) -> Tensor:
        """Return the logit that each patch is on the foreground object: (batch, rows, columns)."""
        squared_y = _compute_centered_coordinates(inputs.shape[1], inputs.device) ** 2
        squared_x = _compute_centered_coordinates(inputs.shape[2], inputs.device) ** 2
        return self.attention(inputs)[..., 0] - self.center_bias * (squared_y[:, None] + squared_x).to(inputs.dtype)

    def pool_features(self, cls_token: Tensor, inputs: Tensor) -> Tensor:
        """Map `cls_token`, (batch, 1152), and `inputs`, (batch, rows, columns, 1200), to (batch, 2352)."""
        weights = torch.sigmoid(self.compute_attention_logits(inputs)).flatten(1)[:, None] + MIN_ATTENTION_WEIGHT
        pooled = weights / weights.sum(2, keepdim=True) @ inputs.flatten(1, 2)
        return torch.cat([cls_token, pooled[:, 0]], 1)

    def forward(self, cls_token: Tensor, inputs: Tensor) -> Tensor:
        pooled = self.pool_features(cls_token, inputs)
        trained = functional.normalize(self.linear(pooled), dim=1)
        whitened = functional.normalize(self.whitening(pooled), dim=1)
        return concatenate_unit_vectors(trained, whitened, self.TRAINED_WEIGHT)


def _compute_centered_coordinates(patch_count: int, device: torch.device) -> Tensor:
    """Return the patch centers along an axis that runs from -1 to 1."""
    return (torch.arange(patch_count, device=device) + 0.5) * 2 / patch_count - 1
