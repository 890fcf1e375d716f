"""Trains the patch embedding on episodes, as a Centroids Triplet Network (CTN)."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from insitu_ros.network.features import COLOR_BIN_COUNT
from insitu_ros.network.modules.dinov2 import WIDTH
from insitu_ros.network.modules.heads import PatchEmbedding
from insitu_train.detector.cache.episodes import (
    IMAGE_KINDS,
    PHOTO_SCENE_INDICES,
    Episode,
    ImageKind,
    dequantize_head_inputs,
)
from insitu_train.detector.cache.single_object_sets import compute_set_inputs
from insitu_train.detector.cache.storage import Tensors
from insitu_train.detector.heads.centroid_loss import compute_centroid_loss
from insitu_train.detector.heads.whitening import fit_whitening
from insitu_train.detector.sampling import sample_mask_indices, subsample_with_stride
from insitu_train.training_loop import LossTerms, train_head

LEARNING_RATE = 1.5e-3
CHANNEL_DROPOUT_PROBABILITY = 0.1
COLOR_DROPOUT_PROBABILITY = 0.2  # of all color channels at once, since color alone separates most rendered objects

# The maximum numbers of patches in one batch.
OBJECT_PATCH_COUNTS = {"scene": 1500, "view": 400}
BACKGROUND_PATCH_COUNTS = {"scene": 500, "view": 60}
FIRST_IMAGE_IDS = {"scene": 0, "view": 100}  # keeps the ids of scenes and views distinct
MIN_MASK_FRACTION = 0.3  # of an object patch
AREA_BALANCING_EXPONENT = 0.7  # at 1, small and large objects would be sampled equally often

LAYER_WEIGHTS = (0.55, 0.8, 1.0)  # of the backbone's output layers; late layers separate real objects best
MAX_WHITENING_EPISODE_COUNT = 90
# Subsampling of the three sources of whitening data.
RENDER_PATCH_STRIDE = 7
PHOTO_PATCH_STRIDE = 6
PRODUCE_PATCH_STRIDE = 4
PRODUCE_IMAGE_STRIDE = 2


class _PatchBatch(NamedTuple):
    tokens: Tensor  # (patch_count, 1152) int8
    color_histograms: Tensor  # (patch_count, 48)
    identities: Tensor
    image_ids: Tensor


def train_patch_embedding(
    episodes: Sequence[Episode], produce_sets: Sequence[Tensors], step_count: int, run_directory: Path
) -> PatchEmbedding:
    """Fit the whitened dimensions, then train the others. `produce_sets` add real patches to the whitening data."""
    torch.manual_seed(0)
    head = PatchEmbedding()
    channel_weights = torch.cat([torch.tensor(LAYER_WEIGHTS).repeat_interleave(WIDTH), torch.ones(COLOR_BIN_COUNT)])
    fit_whitening(head.whitening, _collect_whitening_inputs(episodes, produce_sets), channel_weights)

    def sample_batch(rng: np.random.Generator) -> _PatchBatch:
        return _sample_patches(episodes[int(rng.integers(len(episodes)))], rng)

    def compute_losses(tokens: Tensor, color_histograms: Tensor, identities: Tensor, image_ids: Tensor) -> LossTerms:
        inputs = dequantize_head_inputs(tokens, color_histograms)
        is_channel_kept = torch.rand(inputs.shape[1]) > CHANNEL_DROPOUT_PROBABILITY
        if torch.rand(1) <= COLOR_DROPOUT_PROBABILITY:
            is_channel_kept[-COLOR_BIN_COUNT:] = False
        embeddings = head.embed_trained(inputs * is_channel_kept.to(inputs))
        return {"centroid": compute_centroid_loss(embeddings, identities, image_ids)}

    train_head(head, sample_batch, compute_losses, step_count, LEARNING_RATE, run_directory)
    return head


def _collect_whitening_inputs(episodes: Sequence[Episode], produce_sets: Sequence[Tensors]) -> Tensor:
    rng = np.random.default_rng(0)
    episodes = subsample_with_stride(episodes, MAX_WHITENING_EPISODE_COUNT)
    inputs = []
    for episode in episodes:
        batch = _sample_patches(episode, rng)
        inputs.append(dequantize_head_inputs(batch.tokens, batch.color_histograms)[::RENDER_PATCH_STRIDE])
    for episode in episodes:
        photo_inputs = episode.compute_head_inputs("scene", list(PHOTO_SCENE_INDICES))
        inputs.append(photo_inputs.flatten(0, 2)[::PHOTO_PATCH_STRIDE])
    for produce_set in produce_sets:
        _, produce_inputs = compute_set_inputs(produce_set, slice(None, None, PRODUCE_IMAGE_STRIDE))
        inputs.append(produce_inputs.flatten(0, 2)[::PRODUCE_PATCH_STRIDE])
    return torch.cat(inputs)


def _sample_patches(episode: Episode, rng: np.random.Generator) -> _PatchBatch:
    batches = [_sample_patches_of_kind(episode, kind, rng) for kind in IMAGE_KINDS]
    return _PatchBatch(*(torch.cat(tensors) for tensors in zip(*batches, strict=True)))


def _sample_patches_of_kind(episode: Episode, kind: ImageKind, rng: np.random.Generator) -> _PatchBatch:
    mask_fractions = episode.get_mask_fractions(kind)
    identities = episode.get_patch_identities(kind)
    is_object = mask_fractions > MIN_MASK_FRACTION
    object_areas = torch.bincount(identities[is_object])
    patch_object_areas = object_areas[identities.clamp(0, len(object_areas) - 1)]
    weights = mask_fractions / patch_object_areas**AREA_BALANCING_EXPONENT
    object_indices = sample_mask_indices(is_object, OBJECT_PATCH_COUNTS[kind], rng, weights)
    background_indices = sample_mask_indices(mask_fractions == 0, BACKGROUND_PATCH_COUNTS[kind], rng)
    images, rows, columns = torch.cat([object_indices, background_indices]).unbind(1)
    return _PatchBatch(
        tokens=episode.get_patch_tokens(kind)[images, rows, columns],
        color_histograms=episode.get_color_histograms(kind)[images, rows, columns],
        identities=identities[images, rows, columns],
        image_ids=images + FIRST_IMAGE_IDS[kind],
    )
