"""Rebuilds the shipped model from scans and photos. Each stage caches its result, so an interrupted run resumes."""

import json
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np
from safetensors.torch import load_file
from torch import Tensor

from insitu_ros.errors import BadInput
from insitu_ros.network.checkpoint import write_checkpoint
from insitu_ros.network.modules.heads import PatchEmbedding
from insitu_ros.network.modules.refiner import Refiner
from insitu_train.detector.cache import storage
from insitu_train.detector.cache.episodes import list_episodes
from insitu_train.detector.cache.prepare import prepare_cache
from insitu_train.detector.cache.similarity_maps import cache_similarity_maps, compute_patch_moments
from insitu_train.detector.cache.single_object_sets import PRODUCE_SET_NAME, list_set_paths
from insitu_train.detector.cache.storage import Tensors
from insitu_train.detector.cached_recognizer import CachedFeatureRecognizer
from insitu_train.detector.calibrate import fit_score_models
from insitu_train.detector.heads.global_embedding import train_global_embedding
from insitu_train.detector.heads.patch_embedding import train_patch_embedding
from insitu_train.detector.heads.proposal_heads import train_proposal_heads
from insitu_train.detector.heads.refiner import collect_refiner_examples, train_refiner
from insitu_train.detector.quantization import compute_head_input_ranges
from insitu_train.detector.report import compute_report
from insitu_train.rendering import render
from insitu_train.runtime import map_in_processes

# The other heads train for the proposal heads' step count, divided by these.
PATCH_EMBEDDING_STEP_DIVISOR = 4
GLOBAL_EMBEDDING_STEP_DIVISOR = 15
REFINER_STEP_DIVISOR = 2

REFINER_EPISODE_STRIDE = 3
MAX_FLOAT32_ELEMENT_COUNT = 70_000  # larger tensors are stored as float16, which halves the model's size


def build_model(
    data_directory: Path, work_directory: Path, output_directory: Path, episode_count: int, step_count: int
) -> None:
    """Write a model to `output_directory`, and `report.json` to `work_directory`.

    `data_directory` has `scans/`, `photos/` and optionally `produce/`. `step_count` is that of the proposal heads.
    """
    for name in ("scans", "photos"):
        if not (data_directory / name).is_dir():
            raise BadInput(f"The data directory {data_directory} has no subdirectory {name}")
    prepare_cache(data_directory, work_directory, episode_count)

    def run_stage(name: str, compute_weights: Callable[[], Mapping[str, Tensor | np.ndarray]]) -> Tensors:
        path = work_directory / storage.WEIGHT_DIRECTORY / f"{name}.safetensors"
        return storage.load_or_compute(path, compute_weights)

    episodes = list_episodes(work_directory, "train")
    patch_embedding = PatchEmbedding()
    patch_embedding.load_state_dict(
        run_stage("patch_embedding", lambda: _train_patch_embedding(work_directory, step_count))
    )
    moments = run_stage("patch_moments", lambda: {"patch_moments": compute_patch_moments(patch_embedding, episodes)})
    _cache_missing_similarity_maps(work_directory, patch_embedding, moments["patch_moments"].numpy())
    weights = {
        **load_file(work_directory / storage.BACKBONE_STATISTICS_FILE),
        **compute_head_input_ranges(),
        **patch_embedding.state_dict(prefix="patch_embedding."),
        **moments,
        **run_stage("global_embedding", lambda: _train_global_embedding(work_directory, step_count)),
        **run_stage("proposal_heads", lambda: _train_proposal_heads(work_directory, step_count)),
    }

    # The last two stages run the detector. It must load a refiner, but they do not use its output.
    uncalibrated_directory = work_directory / storage.UNCALIBRATED_MODEL_DIRECTORY
    _write_model(uncalibrated_directory, {**weights, **Refiner().state_dict(prefix="refiner.")})
    recognizer = CachedFeatureRecognizer(uncalibrated_directory)
    weights |= run_stage("refiner", lambda: _train_refiner(recognizer, work_directory, step_count))
    weights |= run_stage("score_models", lambda: fit_score_models(recognizer, work_directory))
    _write_model(output_directory, weights)

    report = compute_report(CachedFeatureRecognizer(output_directory), work_directory)
    (work_directory / storage.REPORT_FILE).write_text(json.dumps(report, indent=2) + "\n")


def _train_patch_embedding(work_directory: Path, step_count: int) -> Tensors:
    episodes = list_episodes(work_directory, "train")
    produce_sets = [load_file(path) for path in list_set_paths(work_directory, "train", PRODUCE_SET_NAME)]
    run_directory = work_directory / storage.RUN_DIRECTORY / "patch_embedding"
    head = train_patch_embedding(episodes, produce_sets, step_count // PATCH_EMBEDDING_STEP_DIVISOR, run_directory)
    return head.state_dict()


def _cache_missing_similarity_maps(work_directory: Path, head: PatchEmbedding, patch_moments: np.ndarray) -> None:
    jobs = [
        (episode, seed)
        for seed, episode in enumerate(list_episodes(work_directory, "train"))
        if not episode.get_path(storage.SIMILARITY_DIRECTORY).exists()
    ]
    map_in_processes("Caching similarity maps", partial(cache_similarity_maps, head, patch_moments), jobs)


def _train_global_embedding(work_directory: Path, step_count: int) -> Tensors:
    image_sets = [load_file(path) for path in list_set_paths(work_directory, "train")]
    run_directory = work_directory / storage.RUN_DIRECTORY / "global_embedding"
    head = train_global_embedding(image_sets, step_count // GLOBAL_EMBEDDING_STEP_DIVISOR, run_directory)
    return head.state_dict(prefix="global_embedding.")


def _train_proposal_heads(work_directory: Path, step_count: int) -> Tensors:
    run_directory = work_directory / storage.RUN_DIRECTORY / "proposal_heads"
    return train_proposal_heads(list_episodes(work_directory, "train"), step_count, run_directory).state_dict()


def _train_refiner(recognizer: CachedFeatureRecognizer, work_directory: Path, step_count: int) -> Tensors:
    episodes = list(reversed(list_episodes(work_directory, "train")))[::REFINER_EPISODE_STRIDE]
    jobs = [(recognizer, episode, seed) for seed, episode in enumerate(episodes)]
    examples = []
    for episode_examples in map_in_processes("Cropping proposals", collect_refiner_examples, jobs):
        examples += episode_examples
    run_directory = work_directory / storage.RUN_DIRECTORY / "refiner"
    return train_refiner(examples, step_count // REFINER_STEP_DIVISOR, run_directory).state_dict(prefix="refiner.")


def _write_model(directory: Path, weights: Tensors) -> None:
    arrays = {}
    for name, tensor in weights.items():
        # The moments are inverted, which needs float32.
        is_halved = tensor.numel() > MAX_FLOAT32_ELEMENT_COUNT and name != "patch_moments"
        arrays[name] = (tensor.half() if is_halved else tensor).numpy()
    write_checkpoint(directory, "detector", arrays, render.SINGLE_OBJECT_IMAGE_SIDE, {})
