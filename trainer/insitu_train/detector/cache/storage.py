"""The layout of the recipe's work directory. A file in it is always complete, so its stage can be skipped."""

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from insitu_train.runtime import write_atomically

Tensors = dict[str, Tensor]

# Each of these has one file per episode, named SPLIT-NUMBER.safetensors.
RENDER_DIRECTORY = "episodes"
TOKEN_DIRECTORY = "tokens"
PATCH_LABEL_DIRECTORY = "patch_labels"
SIMILARITY_DIRECTORY = "similarity_maps"

SINGLE_OBJECT_DIRECTORY = "single_object_sets"
BACKBONE_STATISTICS_FILE = "backbone.safetensors"
WEIGHT_DIRECTORY = "weights"  # the result of each training stage
RUN_DIRECTORY = "training_runs"  # checkpoints and TensorBoard logs
UNCALIBRATED_MODEL_DIRECTORY = "uncalibrated"
REPORT_FILE = "report.json"


def save_tensors(tensors: Mapping[str, Tensor | np.ndarray], path: Path) -> None:
    with write_atomically(path) as temporary_path:
        save_file({name: torch.as_tensor(tensor).contiguous() for name, tensor in tensors.items()}, temporary_path)


def load_or_compute(path: Path, compute_tensors: Callable[[], Mapping[str, Tensor | np.ndarray]]) -> Tensors:
    if not path.exists():
        save_tensors(compute_tensors(), path)
    return load_file(path)
