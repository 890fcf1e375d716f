"""The output directory of a run, its dataset, and the cache of the frozen backbone's features."""

import json
import sys
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from insitu_ros.errors import BadInput
from insitu_ros.network.modules.whole_frame import Backbone
from insitu_train.config import FeatureConfig
from insitu_train.experiments.augmentation import augment_images, perturb_images
from insitu_train.experiments.backbones import load_pretrained_backbone
from insitu_train.experiments.datasets import read_collection
from insitu_train.experiments.datasets.clips import compute_digest
from insitu_train.experiments.datasets.frames import load_frame_dataset
from insitu_train.runtime import create_accelerator, is_main_process, show_progress, write_atomically

FRAMES_PER_SHARD = 256  # a shard is one cache file, and the unit of work that an interruption can lose
FRAMES_PER_FORWARD_PASS = 32
MANIFEST_NAME = "run.json"
IDENTIFYING_MANIFEST_KEYS = {"backbone", "every", "data"}  # tell our manifest from another program's run.json


class Workspace:
    """Starts a run in `output_directory`, or resumes the run there if it has the same manifest.

    The manifest consists of `config`, `manifest_overrides` and a signature of the data. Override a field of `config`
    with None to let it change between invocations.
    """

    def __init__(
        self,
        data_path: Path,
        output_directory: Path,
        config: FeatureConfig,
        cache_directory: Path | None = None,
        **manifest_overrides: Any,
    ) -> None:
        self._config = config
        self._cache_directory = cache_directory or output_directory / "cache"
        for directory in (output_directory, self._cache_directory):
            if directory.resolve().is_relative_to(data_path.resolve()):
                raise BadInput(
                    f"{directory} is inside {data_path}, where it would be read as data. Use another directory."
                )
        self.accelerator = create_accelerator(config.precision)
        collection = read_collection(data_path)
        manifest = {**asdict(config), **manifest_overrides, "data": collection.signature}
        with self.accelerator.main_process_first():
            _validate_output_directory(output_directory, manifest)
            self.dataset = load_frame_dataset(collection, config.side, config.every, self._cache_directory)
            if is_main_process():
                with write_atomically(output_directory / MANIFEST_NAME) as temporary_path:
                    temporary_path.write_text(json.dumps(manifest, indent=2))
                object_count = len(self.dataset.object_names)
                frame_count = self.dataset.frame_count
                print(f"Read {object_count} objects in {frame_count} frames from {data_path}.", file=sys.stderr)

    def load_images(self, frame_indices: np.ndarray) -> Tensor:
        """Return (frames, side, side, 3) uint8 BGR on the training device."""
        return torch.from_numpy(self.dataset.images[frame_indices]).to(self.accelerator.device)

    @cached_property
    def unaugmented_features(self) -> Tensor:
        """The features of every frame of the dataset."""
        return self.load_features(np.arange(self.dataset.frame_count))

    def load_features(
        self, frame_indices: np.ndarray, augment: bool = False, perturbation: str | None = None, variant_index: int = 0
    ) -> Tensor:
        """Return the frozen backbone's features, (frames, feature dimension), on the CPU.

        `variant_index` seeds the augmentation and the perturbation. Shards that are not in the cache are divided among
        the processes, so every process must make the same calls.
        """
        cache_key = (
            self.dataset.cache_key,
            self._config.backbone,
            self.accelerator.mixed_precision,
            augment,
            perturbation,
            variant_index,
        )
        shards = split_into_chunks(frame_indices, FRAMES_PER_SHARD)
        paths = [self._cache_directory / f"{compute_digest(cache_key, shard.tolist())}.features" for shard in shards]
        assigned_indices = range(self.accelerator.process_index, len(shards), self.accelerator.num_processes)
        missing_indices = [index for index in assigned_indices if not paths[index].exists()]
        if missing_indices:
            for index in show_progress(missing_indices, "Features"):
                features = [
                    self._compute_features(chunk, augment, perturbation, variant_index)
                    for chunk in split_into_chunks(shards[index], FRAMES_PER_FORWARD_PASS)
                ]
                with write_atomically(paths[index]) as temporary_path:
                    save_file({"features": torch.cat(features)}, temporary_path)
        self.accelerator.wait_for_everyone()
        return torch.cat([load_file(path)["features"] for path in paths])

    @cached_property
    def _backbone(self) -> Backbone:
        return load_pretrained_backbone(self._config.backbone).to(self.accelerator.device)

    @torch.no_grad()
    def _compute_features(
        self, frame_indices: np.ndarray, augment: bool, perturbation: str | None, variant_index: int
    ) -> Tensor:
        backbone = self._backbone  # before seeding, since its first construction consumes random numbers
        images = self.load_images(frame_indices)
        # The seed ignores `perturbation`, so that a frame and its perturbed copy get the same augmentation.
        seed_digest = compute_digest(int(frame_indices[0]), variant_index)
        torch.manual_seed(int(seed_digest, 16) % 2**32)
        if augment:
            images = augment_images(images)
        if perturbation:
            images = perturb_images(images, perturbation)
        with self.accelerator.autocast():
            features, _ = backbone(images)
        return features.float().cpu()


def split_into_chunks(indices: np.ndarray, chunk_size: int) -> list[np.ndarray]:
    """Return consecutive chunks, of which the last may be shorter."""
    return [indices[start : start + chunk_size] for start in range(0, len(indices), chunk_size)]


def _validate_output_directory(directory: Path, manifest: dict[str, Any]) -> None:
    """Reject a directory that contains unrelated files, or the results of a run with another manifest."""
    if not directory.exists():
        return
    entry_names = {path.name for path in directory.iterdir() if not path.match(f"{MANIFEST_NAME}.*.part")}
    entry_names.discard("cache")
    previous_manifest = _read_manifest(directory)
    if entry_names and not previous_manifest:
        raise BadInput(f"{directory} contains files that are not from a run. Use a new or empty directory as --output.")
    # A run that failed before its first checkpoint has no results, so another run may reuse its directory.
    has_results = bool(entry_names - {MANIFEST_NAME, "logs"})
    changed_keys = [key for key, value in manifest.items() if previous_manifest.get(key) != value]
    if has_results and changed_keys:
        raise BadInput(f"{directory} holds a run that differs in: {', '.join(changed_keys)}. Use another --output.")


def _read_manifest(directory: Path) -> dict[str, Any]:
    """Return an empty dictionary if the manifest is missing or was not written by this package."""
    try:
        manifest = json.loads((directory / MANIFEST_NAME).read_bytes())
    except (FileNotFoundError, ValueError):
        return {}
    if isinstance(manifest, dict) and IDENTIFYING_MANIFEST_KEYS.issubset(manifest):
        return manifest
    return {}
