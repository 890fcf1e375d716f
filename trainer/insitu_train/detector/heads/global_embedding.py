"""Trains the global embedding on single-object images, as a Centroids Triplet Network (CTN)."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from insitu_ros.network.modules.global_embedding import GlobalEmbedding
from insitu_train.detector.cache.single_object_sets import compute_set_inputs, is_rendered
from insitu_train.detector.cache.storage import Tensors
from insitu_train.detector.heads.centroid_loss import compute_centroid_loss
from insitu_train.detector.heads.whitening import fit_whitening
from insitu_train.training_loop import LossTerms, train_head

ATTENTION_LEARNING_RATE = 3e-3
ATTENTION_BATCH_SIZE = 16  # images
ATTENTION_STEP_DIVISOR = 2  # the attention has few parameters, and needs fewer steps than the projection

PROJECTION_LEARNING_RATE = 1e-3
SETS_PER_BATCH = 2
IDENTITY_OFFSET_PER_SET = 1000  # keeps the identities of different sets distinct
DROPOUT_PROBABILITY = 0.3


def train_global_embedding(image_sets: Sequence[Tensors], step_count: int, run_directory: Path) -> GlobalEmbedding:
    """Train the attention pooling, fit the whitening of the pooled features, and then train their projection."""
    torch.manual_seed(0)
    head = GlobalEmbedding()
    rendered_sets = [image_set for image_set in image_sets if is_rendered(image_set)]
    _train_attention(head, rendered_sets, step_count // ATTENTION_STEP_DIVISOR, run_directory / "attention")
    with torch.no_grad():
        pooled_features = [head.pool_features(*compute_set_inputs(image_set)) for image_set in image_sets]
    fit_whitening(head.whitening, torch.cat(pooled_features))
    identities = [
        image_set["identities"] + IDENTITY_OFFSET_PER_SET * set_index for set_index, image_set in enumerate(image_sets)
    ]
    _train_projection(head, pooled_features, identities, step_count, run_directory / "projection")
    return head


def _train_attention(
    head: GlobalEmbedding, rendered_sets: Sequence[Tensors], step_count: int, run_directory: Path
) -> None:
    """Supervise the attention logits with the foreground object's mask."""

    def sample_batch(rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        image_set = rendered_sets[int(rng.integers(len(rendered_sets)))]
        image_indices = rng.permutation(len(image_set["identities"]))[:ATTENTION_BATCH_SIZE]
        _, patch_inputs = compute_set_inputs(image_set, image_indices)
        return patch_inputs, image_set["mask_fractions"][image_indices]

    def compute_losses(patch_inputs: Tensor, mask_fractions: Tensor) -> LossTerms:
        logits = head.compute_attention_logits(patch_inputs).float()
        return {"attention": functional.binary_cross_entropy_with_logits(logits, mask_fractions)}

    train_head(head, sample_batch, compute_losses, step_count, ATTENTION_LEARNING_RATE, run_directory)


def _train_projection(
    head: GlobalEmbedding,
    features_by_set: Sequence[Tensor],
    identities_by_set: Sequence[Tensor],
    step_count: int,
    run_directory: Path,
) -> None:
    def sample_batch(rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        set_indices = rng.permutation(len(features_by_set))[:SETS_PER_BATCH]
        features = torch.cat([features_by_set[index] for index in set_indices])
        identities = torch.cat([identities_by_set[index] for index in set_indices])
        return features, identities

    def compute_losses(features: Tensor, identities: Tensor) -> LossTerms:
        embeddings = functional.normalize(head.linear(functional.dropout(features, DROPOUT_PROBABILITY)))
        image_ids = torch.arange(len(features), device=features.device)
        return {"centroid": compute_centroid_loss(embeddings, identities, image_ids)}

    train_head(head, sample_batch, compute_losses, step_count, PROJECTION_LEARNING_RATE, run_directory)
