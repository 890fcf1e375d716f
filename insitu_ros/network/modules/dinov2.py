"""DINOv2-small (Oquab et al. 2023), in a form that `torch.export` and CUDA graphs can capture."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from insitu_ros.network.features import PATCH_SIZE

WIDTH = 384  # channels of a token
BLOCK_COUNT = 12
HEAD_COUNT = 6
MLP_RATIO = 4
LAYER_NORM_EPSILON = 1e-6
PRETRAINED_GRID_SIZE = 37  # patches a side of the position embedding

# ImageNet's statistics, for RGB from 0 to 1.
MEAN = (0.485, 0.456, 0.406)
DEVIATION = (0.229, 0.224, 0.225)
PIXEL_MIDPOINT = 128  # pixels enter as value / 128 - 1; the rest of the normalization is folded into the weights


class TransformerBlock(nn.Module):
    """A pre-norm block. DINOv2's LayerScale factors are folded into `out` and `fc2`."""

    def __init__(self) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(WIDTH, eps=LAYER_NORM_EPSILON)
        self.norm2 = nn.LayerNorm(WIDTH, eps=LAYER_NORM_EPSILON)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)
        self.fc1 = nn.Linear(WIDTH, MLP_RATIO * WIDTH)
        self.fc2 = nn.Linear(MLP_RATIO * WIDTH, WIDTH)

    def forward(self, tokens: Tensor) -> Tensor:
        query, key, value = self.qkv(self.norm1(tokens)).unflatten(2, (3, HEAD_COUNT, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value)
        tokens = tokens + self.out(attended.transpose(1, 2).flatten(2))
        return tokens + self.fc2(functional.gelu(self.fc1(self.norm2(tokens))))


class Dinov2(nn.Module):
    """The first `depth` blocks of the vision transformer."""

    def __init__(self, depth: int = BLOCK_COUNT) -> None:
        super().__init__()
        self.patch_projection = nn.Linear(PATCH_SIZE * PATCH_SIZE * 3, WIDTH)
        self.cls_token = nn.Parameter(torch.zeros(1, 1, WIDTH))  # includes its position embedding
        self.position_embedding = nn.Parameter(torch.zeros(1, WIDTH, PRETRAINED_GRID_SIZE, PRETRAINED_GRID_SIZE))
        self.blocks = nn.ModuleList(TransformerBlock() for _ in range(depth))
        self.norm = nn.LayerNorm(WIDTH, eps=LAYER_NORM_EPSILON)
        self._position_cache: dict[torch.Size, Tensor] = {}

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return each block's output before `norm`: (batch, 1 + patches, 384), class token first.

        `images` is (batch, height, width, 3), BGR from 0 to 255, with sides that are multiples of 14.
        """
        tokens = self.embed_patches(images)
        block_outputs = []
        for block in self.blocks:
            tokens = block(tokens)
            block_outputs.append(tokens)
        return block_outputs

    def embed_patches(self, images: Tensor) -> Tensor:
        """Return the input of the first block."""
        patches = split_into_patches(images.to(self.position_embedding.dtype))
        tokens = self.patch_projection(patches.flatten(1, 2) / PIXEL_MIDPOINT - 1)
        tokens = tokens + self._interpolate_position_embedding(patches.shape[1:3])
        return torch.cat([self.cls_token.expand(len(tokens), -1, -1), tokens], 1)

    def _interpolate_position_embedding(self, grid_shape: torch.Size) -> Tensor:
        # An export folds the interpolation into a constant, but a CUDA graph would repeat it at each replay.
        is_cacheable = self.position_embedding.is_cuda and not self.position_embedding.requires_grad
        if is_cacheable and grid_shape in self._position_cache:
            return self._position_cache[grid_shape]
        grid = functional.interpolate(self.position_embedding, grid_shape, mode="bicubic")
        embedding = grid.flatten(2).transpose(1, 2)
        if is_cacheable:
            return self._position_cache.setdefault(grid_shape, embedding.contiguous())
        return embedding

    def load_pretrained(self, path: Path) -> "Dinov2":
        """Load the `model.safetensors` of `facebook/dinov2-small`."""
        pretrained = load_file(path)
        state = _convert_embedding_weights(pretrained)
        state["norm.weight"] = pretrained["layernorm.weight"]
        state["norm.bias"] = pretrained["layernorm.bias"]
        for index in range(len(self.blocks)):
            for key, tensor in _convert_block_weights(pretrained, f"encoder.layer.{index}").items():
                state[f"blocks.{index}.{key}"] = tensor
        self.load_state_dict(state)
        return self


def _convert_embedding_weights(pretrained: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Fold the color normalization and the BGR channel order into the patch projection."""
    kernel = pretrained["embeddings.patch_embeddings.projection.weight"].permute(0, 2, 3, 1) / torch.tensor(DEVIATION)
    bias_offset = (kernel * (PIXEL_MIDPOINT / 255 - torch.tensor(MEAN))).sum((1, 2, 3))
    positions = pretrained["embeddings.position_embeddings"]
    grid_shape = (PRETRAINED_GRID_SIZE, PRETRAINED_GRID_SIZE)
    return {
        "patch_projection.weight": kernel.flip(3).flatten(1) * PIXEL_MIDPOINT / 255,
        "patch_projection.bias": pretrained["embeddings.patch_embeddings.projection.bias"] + bias_offset,
        "cls_token": pretrained["embeddings.cls_token"] + positions[:, :1],
        "position_embedding": positions[:, 1:].transpose(1, 2).unflatten(2, grid_shape),
    }


def _convert_block_weights(pretrained: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Fuse the query, key and value projections, and fold each LayerScale into the layer before it."""
    state = {}
    for parameter in ("weight", "bias"):
        state[f"qkv.{parameter}"] = torch.cat(
            [pretrained[f"{prefix}.attention.attention.{name}.{parameter}"] for name in ("query", "key", "value")]
        )
        state[f"norm1.{parameter}"] = pretrained[f"{prefix}.norm1.{parameter}"]
        state[f"norm2.{parameter}"] = pretrained[f"{prefix}.norm2.{parameter}"]
        state[f"fc1.{parameter}"] = pretrained[f"{prefix}.mlp.fc1.{parameter}"]
    for name, pretrained_name, scale_name in (
        ("out", "attention.output.dense", "layer_scale1"),
        ("fc2", "mlp.fc2", "layer_scale2"),
    ):
        scale = pretrained[f"{prefix}.{scale_name}.lambda1"]
        state[f"{name}.weight"] = pretrained[f"{prefix}.{pretrained_name}.weight"] * scale[:, None]
        state[f"{name}.bias"] = pretrained[f"{prefix}.{pretrained_name}.bias"] * scale
    return state


def split_into_patches(images: Tensor) -> Tensor:
    """Reshape (batch, height, width, channels) to (batch, rows, columns, 14 × 14 × channels)."""
    return images.unflatten(2, (-1, PATCH_SIZE)).unflatten(1, (-1, PATCH_SIZE)).transpose(2, 3).flatten(3)


def get_dynamic_image_shape() -> tuple[dict[int, object]]:
    """Return `dynamic_shapes` for `torch.export`: one image input with an even number of patches each way."""
    height = 2 * PATCH_SIZE * torch.export.Dim("rows", min=2)
    width = 2 * PATCH_SIZE * torch.export.Dim("columns", min=2)
    return ({1: height, 2: width},)
