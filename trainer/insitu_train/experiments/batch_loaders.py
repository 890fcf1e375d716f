"""Network inputs for training: images if the backbone is fine-tuned, and cached features if it is frozen.

Both loaders have the same two methods:

- `load_inputs(frame_indices)` returns unaugmented inputs for any frames of the dataset.
- `load_batch(sample_indices)` takes indices into `training_indices`. It returns `inputs`, and also `perturbed_inputs`
  and `target_images` if the method needs them.
"""

import numpy as np
import torch
from torch import Tensor

from insitu_ros.imaging.images import resize_image
from insitu_train.config import TrainingConfig
from insitu_train.experiments.augmentation import augment_images, perturb_images
from insitu_train.experiments.losses.base import Method
from insitu_train.experiments.workspace import Workspace

THUMBNAIL_SIZE = (16, 16)  # pixels; the output size of the decoder that S-RAE uses with a frozen backbone


class ImageBatchLoader:
    """Inputs are (batch, side, side, 3) uint8 BGR, augmented anew in every batch."""

    def __init__(
        self, workspace: Workspace, training_indices: np.ndarray, config: TrainingConfig, method_type: type[Method]
    ) -> None:
        self._workspace = workspace
        self._training_indices = training_indices
        self._augment = config.augment
        self._method_type = method_type

    def load_inputs(self, frame_indices: np.ndarray) -> Tensor:
        return self._workspace.load_images(frame_indices)

    def load_batch(self, sample_indices: np.ndarray) -> dict[str, Tensor]:
        images = self.load_inputs(self._training_indices[sample_indices])
        if self._augment:
            images = augment_images(images)
        batch = {"inputs": images}
        if self._method_type.perturbation:
            batch["perturbed_inputs"] = perturb_images(images, self._method_type.perturbation)
        if self._method_type.reconstructs_images:
            batch["target_images"] = images
        return batch


class FeatureBatchLoader:
    """Inputs are (batch, feature dimension). Each sample is one of `config.draws` precomputed random variants."""

    def __init__(
        self, workspace: Workspace, training_indices: np.ndarray, config: TrainingConfig, method_type: type[Method]
    ) -> None:
        variant_count = config.draws

        def load_variants(perturbation: str | None) -> Tensor:
            variants = [
                workspace.load_features(training_indices, config.augment, perturbation, variant_index)
                for variant_index in range(variant_count)
            ]
            return torch.stack(variants)

        def repeat_for_variants(values: Tensor) -> Tensor:
            return values.expand(variant_count, *values.shape)

        self._variant_count = variant_count
        self._features = workspace.unaugmented_features
        self._variants: dict[str, Tensor] = {}  # each (variants, training frames, ...)
        if config.augment:
            self._variants["inputs"] = load_variants(perturbation=None)
        else:
            self._variants["inputs"] = repeat_for_variants(self._features[training_indices])
        if method_type.perturbation:
            self._variants["perturbed_inputs"] = load_variants(method_type.perturbation)
        if method_type.reconstructs_images:
            thumbnails = [resize_image(workspace.dataset.images[index], THUMBNAIL_SIZE) for index in training_indices]
            self._variants["target_images"] = repeat_for_variants(torch.from_numpy(np.stack(thumbnails)))

    def load_inputs(self, frame_indices: np.ndarray) -> Tensor:
        return self._features[frame_indices]

    def load_batch(self, sample_indices: np.ndarray) -> dict[str, Tensor]:
        variant_indices = torch.randint(self._variant_count, (len(sample_indices),))
        return {name: values[variant_indices, sample_indices] for name, values in self._variants.items()}
