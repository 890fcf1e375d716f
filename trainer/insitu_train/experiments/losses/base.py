"""The interface of a training method, and its inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor, nn
from torch.nn import functional

from insitu_train.config import TrainingConfig

# Returns the L2-normalized embeddings, (frames, dimensions), and the labels of all training frames.
EmbedTrainingSet = Callable[[], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class LossSpec:
    """The settings and sizes that a method is constructed from."""

    config: TrainingConfig
    object_count: int
    feature_dimension: int  # of the backbone's pooled features
    feature_map_channels: int  # of the backbone's last feature map


@dataclass(frozen=True)
class Batch:
    """The labels and the network's outputs for one batch."""

    labels: Tensor  # (batch,)
    features: Tensor  # (batch, feature dimension), from the backbone
    embeddings: Tensor  # (batch, dimensions), from the linear head, not normalized
    feature_map: Tensor | None = None  # (batch, channels, rows, columns); None if the backbone is frozen
    perturbed_embeddings: Tensor | None = None  # like `embeddings`; set if the method has a `perturbation`
    target_images: Tensor | None = None  # (batch, height, width, 3) uint8 BGR; set if it `reconstructs_images`

    @property
    def normalized_embeddings(self) -> Tensor:
        """L2-normalized, as insitu_ros compares them."""
        return functional.normalize(self.embeddings, dim=1)


class Method(nn.Module):
    """A loss function, with the weights that only training needs. Their names are keys in training checkpoints."""

    perturbation: ClassVar[str | None] = None  # a key of `augmentation.PERTURBATIONS`
    reconstructs_images: ClassVar[bool] = False

    def __init__(self, spec: LossSpec) -> None:
        super().__init__()
        self.config = spec.config

    def begin_epoch(self, epoch: int, embed_training_set: EmbedTrainingSet) -> None:
        """Update any state that depends on the whole training set."""

    def forward(self, batch: Batch) -> Tensor:
        """Return the scalar loss."""
        raise NotImplementedError
