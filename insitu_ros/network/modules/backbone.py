"""The frozen backbone: DINOv2 with token merging, whose outputs at three layers are concatenated and standardized.

Much of a frame is table, wall or the interior of a large object. After the first output layer, each group of 2×2
tokens with little detail is averaged into one token, which halves the work of the remaining blocks.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from insitu_ros.network.features import PATCH_SIZE
from insitu_ros.network.modules.dinov2 import WIDTH, Dinov2

OUTPUT_LAYERS = (4, 8, 12)  # counted from 1; early layers keep texture and edges, and late ones are semantic
TOKEN_CHANNELS = len(OUTPUT_LAYERS) * WIDTH
MAX_STANDARD_SCORE = 6  # standard deviations; clipping keeps outliers within the heads' int8 ranges

# This many groups stay unmerged, and as many again for each `GROUP_COUNT_STEP` groups in the image. A 224×224 image
# has exactly this many, so nothing is merged in it.
MIN_UNMERGED_GROUP_COUNT = 64
GROUP_COUNT_STEP = 256
GROUP_COUNT_UPPER_BOUND = 2**20


def group_tokens(grid: Tensor) -> Tensor:
    """Reshape (batch, rows, columns, channels) to 2×2 groups: (batch, rows × columns / 4, 4, channels)."""
    return grid.unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).transpose(2, 3).flatten(3, 4).flatten(1, 2)


def compute_detail_features(groups: Tensor) -> Tensor:
    """Return each group's mean and mean absolute deviation after layer normalization: (batch, groups, 768)."""
    normalized = functional.layer_norm(groups, (WIDTH,))
    mean = normalized.mean(2, keepdim=True)
    return torch.cat([mean[:, :, 0], (normalized - mean).abs().mean(2)], 2)


class TokenMergingBackbone(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.dinov2 = Dinov2(OUTPUT_LAYERS[-1])
        self.detail_probe = nn.Linear(2 * WIDTH, 1, bias=False)  # high on small objects and on the edges of large ones
        self.register_buffer("mean", torch.zeros(TOKEN_CHANNELS))
        self.register_buffer("std", torch.ones(TOKEN_CHANNELS))

    def run_early_blocks(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the first output layer: the class token, (batch, 1, 384), and the groups, (batch, groups, 4, 384)."""
        tokens = self.dinov2.embed_patches(images)
        for block in self.dinov2.blocks[: OUTPUT_LAYERS[0]]:
            tokens = block(tokens)
        row_count = images.shape[1] // PATCH_SIZE
        return tokens[:, :1], group_tokens(tokens[:, 1:].unflatten(1, (row_count, -1)))

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """Return `tokens`: (batch, 1 + patches, 1152), the class token and then the patches in row-major order."""
        cls_token, groups = self.run_early_blocks(images)
        merged_patches, grouped_indices = self._merge_tokens(groups)
        merged_input = torch.cat([cls_token, merged_patches], 1)

        group_row_count = images.shape[1] // PATCH_SIZE // 2
        first_layer = torch.cat([cls_token, _ungroup_tokens(groups, group_row_count)], 1)
        # The class token takes index 0, which shifts the others.
        token_indices = functional.pad(_ungroup_tokens(grouped_indices, group_row_count) + 1, (1, 0))

        layers = [first_layer]
        tokens = merged_input
        for depth, block in enumerate(self.dinov2.blocks[OUTPUT_LAYERS[0] :], OUTPUT_LAYERS[0] + 1):
            tokens = block(tokens)
            if depth in OUTPUT_LAYERS:
                # To unmerge, each patch adds the residual of its merged token to its own early features.
                layers.append(first_layer + _gather_rows(tokens - merged_input, token_indices))
        tokens = torch.cat([functional.layer_norm(layer, (WIDTH,)) for layer in layers], 2)
        return {"tokens": ((tokens - self.mean) / self.std).clamp(-MAX_STANDARD_SCORE, MAX_STANDARD_SCORE)}

    def _merge_tokens(self, groups: Tensor) -> tuple[Tensor, Tensor]:
        """Return the merged tokens, and the index among them of each patch: (batch, groups, 4).

        The tokens are one for each group, followed by the other three of each unmerged group. Their count depends only
        on the image's shape, so nothing here synchronizes with the host.
        """
        group_count = groups.shape[1]
        by_detail = self.detail_probe(compute_detail_features(groups))[..., 0].topk(group_count).indices
        group_indices = torch.arange(group_count, device=groups.device)
        # The inverse permutation of `by_detail`: (batch, groups, 1).
        detail_ranks = ((by_detail[:, :, None] == group_indices) * group_indices[:, None]).sum(1)[..., None]

        # Not a slice: some versions of torch and OpenVINO fix the end of a slice at its value in the export's example.
        unmerged_ranks = torch.arange(_count_unmerged_groups(group_count), device=groups.device)
        unmerged_indices = by_detail.index_select(1, unmerged_ranks)
        is_unmerged = detail_ranks < unmerged_indices.shape[1]

        corners = torch.arange(4, device=groups.device)
        extra_tokens = _gather_rows(groups[:, :, 1:].flatten(2), unmerged_indices)
        extra_tokens = extra_tokens.unflatten(2, (3, WIDTH)).flatten(1, 2)
        is_extra = is_unmerged & (corners > 0)
        token_indices = torch.where(is_extra, group_count + 3 * detail_ranks + corners - 1, group_indices[:, None])
        first_tokens = torch.where(is_unmerged, groups[:, :, 0], groups.mean(2))
        return torch.cat([first_tokens, extra_tokens], 1), token_indices


def _count_unmerged_groups(group_count: int) -> int:
    # `group_count` is symbolic during an export, where `min` or an `if` would be fixed at the example's branch.
    # This division gives 1 if `group_count` is below `MIN_UNMERGED_GROUP_COUNT`, and otherwise 0.
    is_small = (GROUP_COUNT_UPPER_BOUND + MIN_UNMERGED_GROUP_COUNT - 1 - group_count) // GROUP_COUNT_UPPER_BOUND
    budget = MIN_UNMERGED_GROUP_COUNT * (1 + group_count // GROUP_COUNT_STEP)
    return budget + is_small * (group_count - MIN_UNMERGED_GROUP_COUNT)


def _ungroup_tokens(groups: Tensor, group_row_count: int) -> Tensor:
    """Reshape (batch, groups, 4, ...) to (batch, patches, ...) in row-major order."""
    return groups.unflatten(2, (2, 2)).unflatten(1, (group_row_count, -1)).transpose(2, 3).flatten(1, 4)


def _gather_rows(rows: Tensor, indices: Tensor) -> Tensor:
    """Return `rows[b, indices[b]]` for each batch index `b`, as a single lookup of whole rows."""
    offsets = torch.arange(len(rows), device=rows.device)[:, None] * rows.shape[1]
    return functional.embedding(indices + offsets, rows.flatten(0, 1))
