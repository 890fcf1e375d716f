"""Invariance regularization (Eilertsen et al. 2019): softmax, plus the embedding distance to a slightly warped copy."""

from torch import Tensor

from insitu_train.experiments.losses.base import Batch
from insitu_train.experiments.losses.softmax import Softmax
from insitu_train.experiments.losses.stability import compute_consistency_loss

INVARIANCE_LOSS_WEIGHT = 0.95  # α; the classification loss has the weight 1 - α


class Invariance(Softmax):
    perturbation = "motion"

    def forward(self, batch: Batch) -> Tensor:
        classification_loss = self.compute_classification_loss(batch)
        consistency_loss = compute_consistency_loss(batch)
        return (1 - INVARIANCE_LOSS_WEIGHT) * classification_loss + INVARIANCE_LOSS_WEIGHT * consistency_loss
