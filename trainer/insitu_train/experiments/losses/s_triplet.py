"""The Supervised Triplet loss (equation 5.5): softmax, with random triplets as a regularizer."""

import torch
from torch import Tensor
from torch.nn import functional

from insitu_train.experiments.losses.base import Batch, LossSpec
from insitu_train.experiments.losses.softmax import Softmax

TRIPLET_LOSS_WEIGHT = 0.0001  # λ


class STriplet(Softmax):
    def __init__(self, spec: LossSpec) -> None:
        # The two branches are connected only through the backbone. If it is frozen, a separate classification branch
        # could not affect the embedding, so the classifier reads the embedding instead.
        super().__init__(spec, has_two_branches=spec.config.fine_tune)

    def compute_triplet_loss(self, batch: Batch) -> Tensor:
        """Equations 5.4 and 6.4, with a random positive and a random negative from the batch for each anchor."""
        has_same_label = batch.labels[:, None] == batch.labels
        is_positive = has_same_label.clone().fill_diagonal_(False)
        is_negative = ~has_same_label
        is_anchor = is_positive.any(dim=1) & is_negative.any(dim=1)
        embeddings = batch.normalized_embeddings
        anchors = embeddings[is_anchor]
        positives = embeddings[sample_true_columns(is_positive[is_anchor])]
        negatives = embeddings[sample_true_columns(is_negative[is_anchor])]
        return compute_hinge_loss(anchors, positives, negatives)

    def forward(self, batch: Batch) -> Tensor:
        return self.compute_classification_loss(batch) + TRIPLET_LOSS_WEIGHT * self.compute_triplet_loss(batch)


def sample_true_columns(mask: Tensor) -> Tensor:
    """For each row of a boolean matrix, return the index of one True column, chosen uniformly."""
    random_scores = torch.rand(mask.shape, device=mask.device)
    return torch.where(mask, random_scores + 1, random_scores).argmax(dim=1)


def compute_hinge_loss(anchors: Tensor, positives: Tensor, negatives: Tensor) -> Tensor:
    """Return [d(anchor, positive) − d(anchor, negative)]₊ for Euclidean d, summed as the thesis's author does."""
    positive_distances = functional.pairwise_distance(anchors, positives)
    negative_distances = functional.pairwise_distance(anchors, negatives)
    return (positive_distances - negative_distances).relu().sum()
