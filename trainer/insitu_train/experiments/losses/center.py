"""Center loss (Wen et al. 2016): softmax, plus the squared distance to a learned center for each object."""

import torch
from torch import Tensor, nn

from insitu_train.experiments.losses.base import Batch, LossSpec
from insitu_train.experiments.losses.softmax import Softmax

CENTER_LOSS_WEIGHT = 0.1  # λ


class Center(Softmax):
    def __init__(self, spec: LossSpec) -> None:
        super().__init__(spec)
        self.centres = nn.Parameter(torch.zeros(spec.object_count, spec.config.dimensions))  # spelled as it is stored

    def forward(self, batch: Batch) -> Tensor:
        squared_distances = (batch.embeddings - self.centres[batch.labels]).square().sum(dim=1)
        center_loss = squared_distances.mean() / 2
        return self.compute_classification_loss(batch) + CENTER_LOSS_WEIGHT * center_loss
