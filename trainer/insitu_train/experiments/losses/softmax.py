"""Cross-entropy of a linear classifier on the embedding (equation 6.3). Several other methods add a term to it."""

from torch import Tensor, nn
from torch.nn import functional

from insitu_train.experiments.losses.base import Batch, LossSpec, Method


class Softmax(Method):
    def __init__(self, spec: LossSpec, has_two_branches: bool = False) -> None:
        """With `has_two_branches`, the classifier reads the backbone's features (the thesis's figure 5.4b)."""
        super().__init__(spec)
        self._has_two_branches = has_two_branches
        input_size = spec.feature_dimension if has_two_branches else spec.config.dimensions
        self.classifier = nn.Linear(input_size, spec.object_count)

    def compute_classification_loss(self, batch: Batch) -> Tensor:
        logits = self.classifier(batch.features if self._has_two_branches else batch.embeddings)
        return functional.cross_entropy(logits, batch.labels)

    def forward(self, batch: Batch) -> Tensor:
        return self.compute_classification_loss(batch)
