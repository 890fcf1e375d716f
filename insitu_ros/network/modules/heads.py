"""The trained heads on the backbone's patch tokens. Grids are (batch, rows, columns, channels)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from insitu_ros.network.features import (
    COLOR_BIN_COUNT,
    CONTEXT_CHANNELS,
    DISTANCE_CHANNELS,
    EMBEDDING_DIM,
    IOU_CHANNEL,
    MASK_CHANNELS,
    PROPOSAL_CHANNELS,
    SIMILARITY_CHANNELS,
    TRAINED_EMBEDDING_DIM,
)
from insitu_ros.network.modules.backbone import TOKEN_CHANNELS

HEAD_INPUT_CHANNELS = TOKEN_CHANNELS + COLOR_BIN_COUNT
NEIGHBOR_DISTANCES = (1, 2)  # patches
AFFINITY_CHANNELS = 2 * len(NEIGHBOR_DISTANCES)

# Fixed affine maps that bring inputs and outputs to about unit scale. The weights were trained with these values.
COLOR_SCALE = 12
COLOR_OFFSET = 1
COSINE_SCALE = 8
AFFINITY_OFFSET = 4
SIMILARITY_OFFSET = 2
PROPOSAL_MAP_DIVISOR = 3
CONTEXT_LOGIT_DIVISOR = 4
CONTEXT_SCALE = 2
DISTANCE_RESIDUAL_DIVISOR = 4
GATE_LOGIT_OFFSET = 1


def build_head_inputs(tokens: Tensor, color_histograms: Tensor) -> Tensor:
    """Concatenate the backbone's patch tokens and the rescaled output of `ColorHistogram` into 1200 channels."""
    return torch.cat([tokens, COLOR_SCALE * color_histograms - COLOR_OFFSET], -1)


def concatenate_unit_vectors(first: Tensor, second: Tensor, first_weight: float) -> Tensor:
    """Return unit vectors whose cosine is the weighted mean of the cosines of the two parts."""
    return torch.cat([first * first_weight**0.5, second * (1 - first_weight) ** 0.5], -1)


class PatchEmbedding(nn.Module):
    """Unit vectors that are similar within an object and dissimilar between objects.

    A quarter of the dimensions are trained. The others are the backbone's features, whitened, which keeps information
    that training on rendered images would discard.
    """

    TRAINED_WEIGHT = 0.45  # of the trained dimensions in a cosine

    def __init__(self, hidden_dim: int = 384) -> None:
        super().__init__()
        self.linear = nn.Linear(HEAD_INPUT_CHANNELS, TRAINED_EMBEDDING_DIM)
        self.whitening = nn.Linear(HEAD_INPUT_CHANNELS, EMBEDDING_DIM - TRAINED_EMBEDDING_DIM)
        self.mlp = nn.Sequential(
            nn.Linear(HEAD_INPUT_CHANNELS, hidden_dim), nn.ReLU(), nn.Linear(hidden_dim, TRAINED_EMBEDDING_DIM)
        )

    def embed_trained(self, inputs: Tensor) -> Tensor:
        """Return only the trained dimensions, normalized."""
        return functional.normalize(self.linear(inputs) + self.mlp(inputs), dim=-1)

    def forward(self, inputs: Tensor) -> Tensor:
        whitened = functional.normalize(self.whitening(inputs), dim=-1)
        return concatenate_unit_vectors(self.embed_trained(inputs), whitened, self.TRAINED_WEIGHT)


def compute_affinities(embeddings: Tensor) -> Tensor:
    """Return each patch's cosine with the patches to its right and below it, which marks edges in any domain."""
    maps = []
    for offset in NEIGHBOR_DISTANCES:
        horizontal = (embeddings[:, :, offset:] * embeddings[:, :, :-offset]).sum(3)
        maps.append(functional.pad(horizontal, (0, offset)))
        vertical = (embeddings[:, offset:] * embeddings[:, :-offset]).sum(3)
        maps.append(functional.pad(vertical, (0, 0, 0, offset)))
    return torch.stack(maps, 3)


class DilatedResidualStack(nn.Module):
    """One residual 3×3 convolution for each dilation."""

    def __init__(self, width: int, dilations: tuple[int, ...]) -> None:
        super().__init__()
        self.layers = nn.ModuleList()
        for dilation in dilations:
            convolution = nn.Conv2d(width, width, 3, padding=dilation, dilation=dilation, bias=False)
            self.layers.append(nn.Sequential(convolution, nn.BatchNorm2d(width), nn.ReLU()))

    def forward(self, grid: Tensor) -> Tensor:
        grid = grid.permute(0, 3, 1, 2)
        for layer in self.layers:
            grid = grid + layer(grid)
        return grid.permute(0, 2, 3, 1)


class ProposalHead(nn.Module):
    """Predicts a class-agnostic box and mask at each patch, and segments hands and grippers."""

    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.input_projection = nn.Linear(HEAD_INPUT_CHANNELS, width)
        self.affinity_projection = nn.Linear(AFFINITY_CHANNELS, width, bias=False)
        self.residual_stack = DilatedResidualStack(width, dilations=(1, 2, 4, 1, 3, 1))
        self.output_projection = nn.Linear(width, PROPOSAL_CHANNELS + 1 + CONTEXT_CHANNELS)

    def forward(self, inputs: Tensor, affinities: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return `proposal_map`, `hand_logits` and `context`, as described in `features.py`."""
        hidden = self.input_projection(inputs) + self.affinity_projection(COSINE_SCALE * affinities - AFFINITY_OFFSET)
        outputs = self.output_projection(self.residual_stack(torch.relu(hidden)))
        proposal_map = outputs[..., :PROPOSAL_CHANNELS]
        hand_logits = outputs[..., PROPOSAL_CHANNELS]
        context = torch.tanh(outputs[..., PROPOSAL_CHANNELS + 1 :] / CONTEXT_LOGIT_DIVISOR)
        return proposal_map, hand_logits, context


class Locator(nn.Module):
    """Predicts the proposal map of one known object from its similarity maps. The store runs it."""

    def __init__(self, width: int = 48) -> None:
        super().__init__()
        self.context_projection = nn.Linear(PROPOSAL_CHANNELS + CONTEXT_CHANNELS, width)
        self.input_projection = nn.Linear(SIMILARITY_CHANNELS, width, bias=False)
        self.residual_stack = DilatedResidualStack(width, dilations=(1, 2, 4, 2, 3, 1))
        self.output_projection = nn.Linear(width, PROPOSAL_CHANNELS + 1)

    def forward(self, similarity_maps: Tensor, proposal_map: Tensor, context: Tensor) -> dict[str, Tensor]:
        """`similarity_maps` has a grid for each object. The other inputs have the same batch size, or 1."""
        frame_inputs = torch.cat([proposal_map / PROPOSAL_MAP_DIVISOR, CONTEXT_SCALE * context], 3)
        frame_hidden = self.context_projection(frame_inputs)
        hidden = self.input_projection(COSINE_SCALE * similarity_maps - SIMILARITY_OFFSET) + frame_hidden
        outputs = self.output_projection(self.residual_stack(torch.relu(hidden)))

        # The box is a residual on the class-agnostic box, which the gate can discard.
        gate = torch.sigmoid(outputs[..., PROPOSAL_CHANNELS:] + GATE_LOGIT_OFFSET)
        iou_logits = outputs[..., IOU_CHANNEL : IOU_CHANNEL + 1]
        residuals = outputs[..., DISTANCE_CHANNELS] / DISTANCE_RESIDUAL_DIVISOR
        log_distances = residuals + gate * proposal_map[..., DISTANCE_CHANNELS]
        return {"proposal_map": torch.cat([iou_logits, log_distances, outputs[..., MASK_CHANNELS]], 3)}
