"""Stability training (Zheng et al. 2016): softmax, plus the embedding distance between a frame and a noisy copy."""

from torch import Tensor
from torch.nn import functional

from insitu_train.experiments.losses.base import Batch
from insitu_train.experiments.losses.softmax import Softmax

STABILITY_LOSS_WEIGHT = 0.01  # α


class Stability(Softmax):
    perturbation = "noise"

    def forward(self, batch: Batch) -> Tensor:
        return self.compute_classification_loss(batch) + STABILITY_LOSS_WEIGHT * compute_consistency_loss(batch)


def compute_consistency_loss(batch: Batch) -> Tensor:
    """Return the mean Euclidean distance between the normalized embeddings of the frames and their perturbed copies."""
    assert batch.perturbed_embeddings is not None
    embeddings = batch.normalized_embeddings
    perturbed_embeddings = functional.normalize(batch.perturbed_embeddings, dim=1)
    return functional.pairwise_distance(embeddings, perturbed_embeddings).mean()
