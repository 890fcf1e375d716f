"""The encoder network, and the builders that load a checkpoint's weights. `features.py` describes the outputs."""

import torch
from torch import Tensor, nn

from insitu_ros.errors import ModelError
from insitu_ros.network.checkpoint import Checkpoint
from insitu_ros.network.download import get_backbone_path
from insitu_ros.network.features import COLOR_BIN_COUNT, EMBEDDING_QUANTIZATION_SCALE
from insitu_ros.network.modules.backbone import TokenMergingBackbone
from insitu_ros.network.modules.color_histogram import ColorHistogram
from insitu_ros.network.modules.global_embedding import GlobalEmbedding
from insitu_ros.network.modules.heads import (
    COLOR_OFFSET,
    COLOR_SCALE,
    Locator,
    PatchEmbedding,
    ProposalHead,
    build_head_inputs,
    compute_affinities,
)
from insitu_ros.network.modules.refiner import Refiner

INT8_MAX = 127
HEAD_CLASSES = {"locator": Locator, "refiner": Refiner}
MAX_REPORTED_KEY_COUNT = 3


class EncoderNetwork(nn.Module):
    """Gives patch embeddings, class-agnostic proposals and a global embedding in one forward pass."""

    def __init__(self) -> None:
        super().__init__()
        self.backbone = TokenMergingBackbone()
        self.color_histogram = ColorHistogram()
        self.patch_embedding = PatchEmbedding()
        self.proposal_head = ProposalHead()
        self.global_embedding = GlobalEmbedding()

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """`images` is (batch, height, width, 3) BGR uint8, with sides that are multiples of 28."""
        tokens = self.backbone(images)["tokens"]
        color_histograms = self.color_histogram(images)
        patch_tokens = tokens[:, 1:].unflatten(1, color_histograms.shape[1:3])
        inputs = build_head_inputs(patch_tokens, color_histograms)
        return {**self.run_patch_heads(inputs), "global_embedding": self.global_embedding(tokens[:, 0], inputs)}

    def run_patch_heads(self, inputs: Tensor) -> dict[str, Tensor]:
        """Return the per-patch outputs for the result of `build_head_inputs`, which the trainer caches."""
        embeddings = self.patch_embedding(inputs)
        proposal_map, hand_logits, context = self.proposal_head(inputs, compute_affinities(embeddings))
        scaled_histograms = (inputs[..., -COLOR_BIN_COUNT:] + COLOR_OFFSET) * (INT8_MAX / COLOR_SCALE)
        return {
            "patches": (embeddings * EMBEDDING_QUANTIZATION_SCALE).clamp(-INT8_MAX, INT8_MAX).round().to(torch.int8),
            "color_histograms": scaled_histograms.clamp(0, INT8_MAX).round().to(torch.int8),
            "proposal_map": proposal_map,
            "hand_logits": hand_logits,
            "context": context,
        }


def build_encoder_network(checkpoint: Checkpoint, backbone: str) -> nn.Module:
    """Return the checkpoint's image network, frozen. `backbone` is the value of `Config.backbone`."""
    if checkpoint.kind == "whole_frame":
        from insitu_ros.network.modules.whole_frame import WholeFrame

        return _load_weights(WholeFrame(**checkpoint.network_arguments), checkpoint)
    network = EncoderNetwork()
    network.backbone.dinov2.load_pretrained(get_backbone_path(backbone))
    return _load_weights(network, checkpoint, pretrained_prefixes=("backbone.dinov2.",))


def build_head(checkpoint: Checkpoint, name: str) -> nn.Module:
    """Return the "locator" or the "refiner", frozen."""
    return _load_weights(HEAD_CLASSES[name](), checkpoint, prefix=f"{name}.")


def _load_weights(
    module: nn.Module, checkpoint: Checkpoint, prefix: str = "", pretrained_prefixes: tuple[str, ...] = ()
) -> nn.Module:
    """Load the weights under `prefix`. Only keys with one of the `pretrained_prefixes` may be missing."""
    state = {key: torch.from_numpy(array.copy()) for key, array in checkpoint.get_weights_by_prefix(prefix).items()}
    try:
        result = module.load_state_dict(state, strict=False)
    except RuntimeError as error:
        raise ModelError(f"The weights in {checkpoint.directory} do not fit the network: {error}") from error
    missing_keys = [key for key in result.missing_keys if not key.startswith(pretrained_prefixes)]
    if missing_keys:
        listed_keys = ", ".join(missing_keys[:MAX_REPORTED_KEY_COUNT])
        raise ModelError(f"The weights in {checkpoint.directory} lack {listed_keys}")
    return module.eval().requires_grad_(False)
