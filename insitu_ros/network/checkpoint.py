"""Reads and writes a model directory: its metadata in `model.json`, and its weights in `weights.safetensors`."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from insitu_ros.errors import ModelError

FORMAT_VERSION = 1
MODEL_KINDS = ("detector", "whole_frame")
METADATA_FILE_NAME = "model.json"
WEIGHTS_FILE_NAME = "weights.safetensors"
FINGERPRINT_LENGTH = 16  # hexadecimal digits
PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
QUANTIZATION_RANGE_PREFIX = "range."  # followed by the path of the linear layer that runs in int8

# The keys in a weights file are part of its format, so they are independent of the torch attribute names. Each row
# maps the leading components of a stored key to those of a `state_dict` key. Any other key is stored as it is.
STORED_TO_MODULE_NAMES = {
    # A detector. DINOv2's weights are not stored in it, but the int8 ranges of its blocks are.
    "trunk.backbone": "backbone.dinov2",
    "trunk.detail": "backbone.detail_probe",
    "trunk.mean": "backbone.mean",
    "trunk.deviation": "backbone.std",
    "embedding.direct": "patch_embedding.linear",
    "embedding.deep": "patch_embedding.mlp",
    "embedding.whitened": "patch_embedding.whitening",
    "frame.attention": "global_embedding.attention",
    "frame.focus": "global_embedding.center_bias",
    "frame.direct": "global_embedding.linear",
    "frame.whitened": "global_embedding.whitening",
    "outliner.entry": "proposal_head.input_projection",
    "outliner.edges": "proposal_head.affinity_projection",
    "outliner.tower": "proposal_head.residual_stack",
    "outliner.exit": "proposal_head.output_projection",
    "locator.scene": "locator.context_projection",
    "locator.entry": "locator.input_projection",
    "locator.tower": "locator.residual_stack",
    "locator.exit": "locator.output_projection",
    "refiner.fine": "refiner.stem",
    "refiner.down": "refiner.downsample",
    "refiner.tower": "refiner.residual_stack",
    "refiner.up": "refiner.up_projection",
    "refiner.join": "refiner.fusion",
    "refiner.exit": "refiner.output_projection",
    # A whole-frame model, which stores its own DINOv2.
    "backbone.body.patches": "backbone.body.patch_projection",
    "backbone.body.summary": "backbone.body.cls_token",
    "backbone.body.places": "backbone.body.position_embedding",
}
MODULE_TO_STORED_NAMES = {module_name: stored_name for stored_name, module_name in STORED_TO_MODULE_NAMES.items()}


@dataclass(frozen=True)
class Checkpoint:
    directory: Path
    kind: str  # "detector", or "whole_frame" for a model that serves only `classify`
    input_size: int  # side, in pixels, of the square image from which a global embedding is computed
    network_arguments: Mapping[str, Any]  # for the network's constructor
    weights: Mapping[str, np.ndarray]  # by `state_dict` key
    fingerprint: str  # a hash of both files, under which descriptors and exported graphs are cached

    @classmethod
    def read(cls, directory: str = "") -> "Checkpoint":
        """Read the model in `directory`. An empty string selects the shipped model."""
        path = Path(directory).expanduser() if directory else _find_shipped_model()
        try:
            metadata = json.loads((path / METADATA_FILE_NAME).read_bytes())
            weight_bytes = (path / WEIGHTS_FILE_NAME).read_bytes()
            if metadata["format"] != FORMAT_VERSION or metadata["kind"] not in MODEL_KINDS:
                raise ModelError(f"The model in {path} is of a format or kind that needs a newer insitu_ros")
            digest = hashlib.sha256(json.dumps(metadata, sort_keys=True).encode() + weight_bytes).hexdigest()
            return cls(
                directory=path,
                kind=metadata["kind"],
                input_size=metadata["side"],
                network_arguments=metadata["network"],
                weights={_rename_key(key, STORED_TO_MODULE_NAMES): array for key, array in load(weight_bytes).items()},
                fingerprint=digest[:FINGERPRINT_LENGTH],
            )
        except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
            raise ModelError(
                f"{path} is not a model directory with {METADATA_FILE_NAME} and {WEIGHTS_FILE_NAME}: {error}"
            ) from error

    def get_weights_by_prefix(self, prefix: str) -> dict[str, np.ndarray]:
        """Return the arrays whose keys start with `prefix`, with the prefix removed."""
        return {key.removeprefix(prefix): array for key, array in self.weights.items() if key.startswith(prefix)}

    def require_detector(self) -> None:
        if self.kind != "detector":
            raise ModelError(
                f"The model in {self.directory} only embeds whole frames, so it cannot say where an object is. "
                "Use `classify`, or set `whole_frame`."
            )


def write_checkpoint(
    directory: Path, kind: str, weights: Mapping[str, np.ndarray], input_size: int, network_arguments: Mapping[str, Any]
) -> None:
    """Write a model directory. The arguments are those of `Checkpoint`, so `weights` has `state_dict` keys."""
    directory.mkdir(parents=True, exist_ok=True)
    stored = {_rename_key(key, MODULE_TO_STORED_NAMES): np.asarray(array, order="C") for key, array in weights.items()}
    (directory / WEIGHTS_FILE_NAME).write_bytes(save(stored))
    metadata = {"format": FORMAT_VERSION, "kind": kind, "side": input_size, "network": dict(network_arguments)}
    (directory / METADATA_FILE_NAME).write_text(json.dumps(metadata, indent=2) + "\n")


def save_module_checkpoint(
    directory: Path, kind: str, module: Any, input_size: int, network_arguments: Mapping[str, Any]
) -> None:
    """Write a torch module's whole `state_dict` as a model directory."""
    weights = {key: tensor.detach().cpu().numpy() for key, tensor in module.state_dict().items()}
    write_checkpoint(Path(directory), kind, weights, input_size, network_arguments)


def _find_shipped_model() -> Path:
    """`models/` is inside the package when that is installed, and beside it in a checkout."""
    installed = PACKAGE_DIRECTORY / "models"
    return installed if installed.is_dir() else PACKAGE_DIRECTORY.parent / "models"


def _rename_key(key: str, names: Mapping[str, str]) -> str:
    if key.startswith(QUANTIZATION_RANGE_PREFIX):
        return QUANTIZATION_RANGE_PREFIX + _rename_key(key.removeprefix(QUANTIZATION_RANGE_PREFIX), names)
    for source, target in names.items():
        if key == source or key.startswith(f"{source}."):
            return target + key.removeprefix(source)
    return key
