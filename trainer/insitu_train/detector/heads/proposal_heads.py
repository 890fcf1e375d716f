"""Jointly trains the class-agnostic proposal head and the template-conditioned locator."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from insitu_ros.network.features import DISTANCE_CHANNELS, IOU_CHANNEL
from insitu_ros.network.modules.heads import Locator, ProposalHead
from insitu_train.detector.cache.episodes import LABEL_CELLS_PER_PATCH, Episode, dequantize_head_inputs
from insitu_train.detector.heads.proposal_batches import ProposalBatch, sample_proposal_batch
from insitu_train.detector.heads.proposal_losses import ProposalTargets, compute_proposal_losses
from insitu_train.rendering.instance_codes import BACKGROUND_CODE, HAND_CODE, UNLABELED_CODE
from insitu_train.runtime import DEVICE, HAS_GPU
from insitu_train.training_loop import LossTerms, train_head

LEARNING_RATE = 4e-3 if HAS_GPU else 3e-3  # a GPU has larger batches
# The heads start by predicting small boxes with an IoU near 0, which is right for most patches.
INITIAL_OUTPUT_WEIGHT_SCALE = 0.1
INITIAL_IOU_LOGIT = -4

CHANNEL_DROPOUT_PROBABILITY = 0.12
PHOTO_NEGATIVE_WEIGHT = 0.2  # photos contain objects without a label
HAND_LOSS_WEIGHT = 4

# The proposal head is less confident on real clutter than on renders, so the locator must not rely on it.
MAX_LOGIT_SUPPRESSION = 4
CONTEXT_DROPOUT_PROBABILITY = 0.3


def train_proposal_heads(episodes: Sequence[Episode], step_count: int, run_directory: Path) -> nn.ModuleDict:
    """Return the modules `proposal_head` and `locator`."""
    torch.manual_seed(0)
    proposal_head = ProposalHead()
    locator = Locator()
    for output_layer in (proposal_head.output_projection, locator.output_projection):
        output_layer.weight.data *= INITIAL_OUTPUT_WEIGHT_SCALE
        output_layer.bias.data[IOU_CHANNEL] = INITIAL_IOU_LOGIT
    heads = nn.ModuleDict({"proposal_head": proposal_head, "locator": locator})

    def compute_losses(*tensors: Tensor) -> LossTerms:
        batch = ProposalBatch(*tensors)
        inputs = _load_head_inputs(episodes, batch)
        inputs = inputs * (_sample_uniform(len(inputs), inputs.shape[3]) > CHANNEL_DROPOUT_PROBABILITY)
        proposal_map, hand_logits, context = proposal_head(inputs, batch.affinities.float())
        return {
            **_compute_class_agnostic_losses(proposal_map, hand_logits, batch),
            **_compute_localization_losses(locator, proposal_map.detach(), context, batch),
        }

    sample_batch = partial(sample_proposal_batch, episodes)
    train_head(heads, sample_batch, compute_losses, step_count, LEARNING_RATE, run_directory)
    return heads


def _load_head_inputs(episodes: Sequence[Episode], batch: ProposalBatch) -> Tensor:
    tokens = [
        episodes[episode_index].get_patch_tokens("scene")[scene_index].to(DEVICE)
        for episode_index, scene_index in zip(batch.episode_indices.tolist(), batch.scene_indices.tolist(), strict=True)
    ]
    return dequantize_head_inputs(torch.stack(tokens), batch.color_histograms)


def _compute_class_agnostic_losses(proposal_map: Tensor, hand_logits: Tensor, batch: ProposalBatch) -> LossTerms:
    patch_codes = batch.patch_codes.long()
    dominant_codes = patch_codes.repeat_interleave(LABEL_CELLS_PER_PATCH, 1).repeat_interleave(LABEL_CELLS_PER_PATCH, 2)
    is_dominant_instance = (batch.cell_codes == dominant_codes) & (batch.cell_codes != UNLABELED_CODE)
    photo_fractions = _pool_quarter_patches(batch.cell_codes == BACKGROUND_CODE).mean(3)
    negative_weights = 1 - (1 - PHOTO_NEGATIVE_WEIGHT) * photo_fractions
    targets = ProposalTargets(
        patch_codes, batch.mask_fractions, _pool_quarter_patches(is_dominant_instance), batch.boxes, negative_weights
    )
    losses = {f"proposal_{name}": loss for name, loss in compute_proposal_losses(proposal_map, targets).items()}
    hand_fractions = _pool_quarter_patches(batch.cell_codes == HAND_CODE).mean(3)
    hand_loss = functional.binary_cross_entropy_with_logits(hand_logits.float(), hand_fractions, negative_weights)
    return {**losses, "hand": HAND_LOSS_WEIGHT * hand_loss}


def _compute_localization_losses(
    head: nn.Module, proposal_map: Tensor, context: Tensor, batch: ProposalBatch
) -> LossTerms:
    scene_rows = batch.query_scene_rows
    logit_offsets = (_sample_uniform(len(scene_rows)) ** 2 * MAX_LOGIT_SUPPRESSION).repeat(
        1, 1, 1, proposal_map.shape[3]
    )
    logit_offsets[..., DISTANCE_CHANNELS] = 0
    suppressed_map = proposal_map[scene_rows] - logit_offsets
    context = context[scene_rows] * (_sample_uniform(len(scene_rows)) > CONTEXT_DROPOUT_PROBABILITY)
    similarity_maps = batch.query_similarity_maps.float().unflatten(1, proposal_map.shape[1:3])
    instance_map = head(similarity_maps, suppressed_map, context)["proposal_map"]

    quarter_masks = _pool_quarter_patches(batch.query_cell_codes != UNLABELED_CODE)
    patch_codes = functional.max_pool2d(batch.query_cell_codes[:, None].float(), LABEL_CELLS_PER_PATCH)[:, 0].long()
    targets = ProposalTargets(
        patch_codes, quarter_masks.mean(3), quarter_masks, batch.boxes[scene_rows], quarter_masks.new_ones(1)
    )
    return {f"localization_{name}": loss for name, loss in compute_proposal_losses(instance_map, targets).items()}


def _pool_quarter_patches(cell_masks: Tensor) -> Tensor:
    """Average boolean label cells over each quarter of a patch. Return (image_count, rows, columns, 4)."""
    quarter_fractions = functional.avg_pool2d(cell_masks[:, None].float(), LABEL_CELLS_PER_PATCH // 2)
    return functional.pixel_unshuffle(quarter_fractions, 2).permute(0, 2, 3, 1)


def _sample_uniform(image_count: int, channel_count: int = 1) -> Tensor:
    """Return uniform samples that broadcast over the rows and columns of a grid."""
    return torch.rand(image_count, 1, 1, channel_count, device=DEVICE)
