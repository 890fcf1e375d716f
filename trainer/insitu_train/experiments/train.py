"""Training of a whole-frame embedding: a backbone, a linear head, and one of the loss functions."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from accelerate.utils import gather_object
from pytorch_metric_learning.samplers import MPerClassSampler
from torch import Tensor, nn
from torch.nn import functional

from insitu_ros.network.checkpoint import STORED_TO_MODULE_NAMES, save_module_checkpoint
from insitu_ros.network.modules.whole_frame import BACKBONES, WholeFrame
from insitu_train.config import SAMPLES_PER_OBJECT, TrainingConfig
from insitu_train.experiments.backbones import load_pretrained_backbone
from insitu_train.experiments.batch_loaders import FeatureBatchLoader, ImageBatchLoader
from insitu_train.experiments.losses import METHODS_BY_NAME
from insitu_train.experiments.losses.base import Batch, LossSpec
from insitu_train.experiments.workspace import Workspace, split_into_chunks
from insitu_train.runtime import is_main_process
from insitu_train.training_loop import LossTerms, TrainableModule, train_module

BACKBONE_LEARNING_RATE_FACTORS = {"resnet50": 1.0, "dinov2": 0.01}  # relative to the head's learning rate
SGD_MOMENTUM = 0.9
SGD_WEIGHT_DECAY = 1e-4


class EmbeddingModel(TrainableModule):
    """An embedding that trains on the frames `training_indices` of the workspace's dataset.

    `backbone` is None unless it is fine-tuned. `backbone`, `head` and `method` are keys in training checkpoints.
    """

    def __init__(self, workspace: Workspace, training_indices: np.ndarray, config: TrainingConfig) -> None:
        super().__init__()
        method_type = METHODS_BY_NAME[config.method]
        backbone_type = BACKBONES[config.backbone]
        loader_type = ImageBatchLoader if config.fine_tune else FeatureBatchLoader
        object_labels, class_indices = np.unique(workspace.dataset.labels[training_indices], return_inverse=True)
        self._config = config
        self._accelerator = workspace.accelerator
        self._training_indices = training_indices
        self._labels = torch.from_numpy(class_indices)
        self._object_count = len(object_labels)
        self._loader = loader_type(workspace, training_indices, config, method_type)

        self.backbone = load_pretrained_backbone(config.backbone) if config.fine_tune else None
        torch.manual_seed(config.seed)
        self.head = nn.Linear(backbone_type.feature_dimension, config.dimensions)
        nn.init.orthogonal_(self.head.weight)  # so that training starts from the backbone's own distances
        self.method = method_type(
            LossSpec(config, self._object_count, backbone_type.feature_dimension, backbone_type.feature_map_channels)
        )
        self.register_load_state_dict_pre_hook(_rename_stored_keys)

    def run_training(self, run_directory: Path) -> None:
        """Train, resuming from a checkpoint in `run_directory` if there is one."""
        train_module(self, self._config.epochs, self._config.seed, self._config.precision, run_directory)

    def create_optimizer(self) -> torch.optim.Optimizer:
        learning_rate = self._config.learning_rate
        parameter_groups = [{"params": [*self.head.parameters(), *self.method.parameters()], "lr": learning_rate}]
        if self.backbone is not None:
            backbone_learning_rate = learning_rate * BACKBONE_LEARNING_RATE_FACTORS[self._config.backbone]
            parameter_groups.append({"params": list(self.backbone.parameters()), "lr": backbone_learning_rate})
        return torch.optim.SGD(parameter_groups, momentum=SGD_MOMENTUM, weight_decay=SGD_WEIGHT_DECAY)

    def generate_batches(self, epoch: int) -> Iterator[dict[str, Tensor]]:
        self.method.begin_epoch(epoch, lambda: (self.embed_frames(self._training_indices), self._labels))
        batch_size = self._config.batch
        batch_count = math.ceil(len(self._training_indices) / batch_size / self._accelerator.num_processes)
        sample_count = batch_count * batch_size
        # The sampler rounds its length down to whole passes over the objects, so one more pass is requested.
        requested_count = sample_count + SAMPLES_PER_OBJECT * self._object_count
        sampler = MPerClassSampler(self._labels, SAMPLES_PER_OBJECT, length_before_new_iter=requested_count)
        sampled_indices = np.array(list(sampler))[:sample_count]
        for sample_indices in split_into_chunks(sampled_indices, batch_size):
            yield {"labels": self._labels[sample_indices], **self._loader.load_batch(sample_indices)}

    def forward(
        self,
        labels: Tensor,
        inputs: Tensor,
        perturbed_inputs: Tensor | None = None,
        target_images: Tensor | None = None,
    ) -> LossTerms:
        features, feature_map = self._extract_features(inputs)
        perturbed_features = None
        if perturbed_inputs is not None:
            perturbed_features, _ = self._extract_features(perturbed_inputs)
        with torch.autocast(inputs.device.type, enabled=False):  # angles and small distances need float32
            perturbed_embeddings = None if perturbed_features is None else self.head(perturbed_features)
            batch = Batch(labels, features, self.head(features), feature_map, perturbed_embeddings, target_images)
            return {"loss": self.method(batch)}

    def _extract_features(self, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the features and the last feature map. With a frozen backbone, `inputs` are the features."""
        if self.backbone is None:
            return inputs, None
        with self._accelerator.autocast():
            features, feature_map = self.backbone(inputs)
        return features.float(), feature_map.float()

    @torch.no_grad()
    def embed_frames(self, frame_indices: np.ndarray) -> Tensor:
        """Return L2-normalized embeddings, (frames, dimensions), on the CPU. Every process must make the same call."""
        self.eval()
        indices_by_process = np.array_split(frame_indices, self._accelerator.num_processes)
        embeddings = []
        for chunk in split_into_chunks(indices_by_process[self._accelerator.process_index], self._config.batch):
            inputs = self._loader.load_inputs(chunk).to(self.head.weight.device)
            features, _ = self._extract_features(inputs)
            embeddings.append(functional.normalize(self.head(features), dim=1).cpu())
        return torch.cat(gather_object(embeddings))

    def export_model(self, directory: Path) -> None:
        """Write the model directory that insitu_ros loads."""
        config = self._config
        network = WholeFrame(config.backbone, config.dimensions)
        network.backbone = self.backbone or load_pretrained_backbone(config.backbone)
        network.head = self.head
        network_arguments = {"backbone": config.backbone, "dimensions": config.dimensions}
        save_module_checkpoint(directory, "whole_frame", network.cpu(), config.side, network_arguments)


def _rename_stored_keys(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Accept a training checkpoint that names DINOv2's weights as a model directory does."""
    for stored_name, module_name in STORED_TO_MODULE_NAMES.items():
        for key in list(state):
            if key.startswith(prefix + stored_name):
                state[key.replace(stored_name, module_name, 1)] = state.pop(key)


def train_model(
    data_path: Path, output_directory: Path, config: TrainingConfig, cache_directory: Path | None = None
) -> EmbeddingModel:
    """Train on every frame outside the test split, and write the model to `output_directory`."""
    # `epochs` is left out of the manifest, so that a finished run can be extended.
    workspace = Workspace(data_path, output_directory, config, cache_directory, command="train", epochs=None)
    training_indices = np.flatnonzero(workspace.dataset.roles != "test")
    model = EmbeddingModel(workspace, training_indices, config)
    model.run_training(output_directory)
    if is_main_process():
        model.export_model(output_directory)
    return model
