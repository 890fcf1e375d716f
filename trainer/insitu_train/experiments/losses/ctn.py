"""The Centroids Triplet Network (equations 6.1 to 6.5): S-Triplet, plus triplets of an anchor and two centroids."""

import torch
from torch import Tensor
from torch.nn import functional

from insitu_train.experiments.losses.base import Batch, EmbedTrainingSet, LossSpec
from insitu_train.experiments.losses.s_triplet import STriplet, compute_hinge_loss, sample_true_columns


class Ctn(STriplet):
    centroids: Tensor  # (objects, dimensions), L2-normalized

    def __init__(self, spec: LossSpec) -> None:
        super().__init__(spec)
        self.register_buffer("centroids", torch.zeros(spec.object_count, spec.config.dimensions))

    def begin_epoch(self, epoch: int, embed_training_set: EmbedTrainingSet) -> None:
        if epoch % self.config.renew == 0:
            embeddings, labels = embed_training_set()
            self.centroids.copy_(compute_centroids(embeddings, labels))

    def compute_centroid_loss(self, batch: Batch) -> Tensor:
        """Equation 6.5, with the centroid of one random other object as each anchor's negative."""
        all_labels = torch.arange(len(self.centroids), device=batch.labels.device)
        negative_labels = sample_true_columns(batch.labels[:, None] != all_labels)
        return compute_hinge_loss(
            batch.normalized_embeddings, self.centroids[batch.labels], self.centroids[negative_labels]
        )

    def forward(self, batch: Batch) -> Tensor:
        return (
            self.compute_classification_loss(batch)
            + self.config.alpha * self.compute_triplet_loss(batch)
            + self.config.beta * self.compute_centroid_loss(batch)
        )


def compute_centroids(embeddings: Tensor, labels: Tensor) -> Tensor:
    """Equation 6.6: row k is the L2-normalized sum of the embeddings with label k."""
    sums = embeddings.new_zeros(int(labels.max()) + 1, embeddings.shape[1])
    return functional.normalize(sums.index_add(0, labels, embeddings), dim=1)
