"""Computes the model card's tables, on episodes that neither training nor calibration used. Values are in percent."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from safetensors.torch import load_file

from insitu_ros.evaluation.average_precision import ImageResult, compute_average_precision
from insitu_ros.store.detection.classifier import Classifier
from insitu_ros.store.prototypes.template import l2_normalize
from insitu_train.detector import detection_trials
from insitu_train.detector.cache.episodes import list_episodes
from insitu_train.detector.cache.single_object_sets import (
    PRODUCE_SET_NAME,
    compute_set_inputs,
    is_rendered,
    list_set_paths,
)
from insitu_train.detector.cached_recognizer import CachedFeatureRecognizer, collect_distractors
from insitu_train.detector.clustering_baselines import compare_clustering_methods
from insitu_train.detector.sampling import subsample_with_stride
from insitu_train.runtime import map_in_processes

Result = TypeVar("Result")

MAX_MEMORY_SIZE_EPISODE_COUNT = 4


def compute_report(recognizer: CachedFeatureRecognizer, work_directory: Path) -> dict[str, object]:
    episodes = list_episodes(work_directory, "test")
    photo_set_paths = list_set_paths(work_directory, "validation", PRODUCE_SET_NAME)
    set_paths = [*list_set_paths(work_directory, "test"), *photo_set_paths]
    distractors = collect_distractors(recognizer, list_episodes(work_directory, "train"))

    episode_jobs = [(recognizer, episode) for episode in episodes]
    ablations = _merge_results(map_in_processes("Ablations", detection_trials.run_ablations, episode_jobs))
    clusterings = _merge_results(map_in_processes("Clustering", compare_clustering_methods, episode_jobs))
    false_positive_jobs = [(recognizer, episodes, index, photo_set_paths) for index in range(len(episodes))]
    false_positives = _merge_results(
        map_in_processes("False positives", detection_trials.run_false_positive_trials, false_positive_jobs)
    )
    memory_sizes = _merge_results(
        detection_trials.run_memory_size_trials(recognizer, episode, distractors)
        for episode in subsample_with_stride(episodes, MAX_MEMORY_SIZE_EPISODE_COUNT)
    )
    classifications = _merge_results(_run_classification_trials(recognizer, path) for path in set_paths)
    return {
        "AP50 and AP": _compute_precision_table(ablations),
        "AP50 and AP by memory size": _compute_precision_table(memory_sizes),
        "percent of images with a false positive": {
            f"{len(outcomes)} {condition}": _compute_percentage(outcomes)
            for condition, outcomes in false_positives.items()
        },
        "whole-frame top-1 accuracy": {
            variant: _compute_percentage(outcomes) for variant, outcomes in classifications.items()
        },
        "discovery: purity-coverage area, and objects per episode": {
            method: np.mean(rows, axis=0).round(1).tolist() for method, rows in clusterings.items()
        },
    }


def _merge_results(tables: Iterable[Mapping[str, list[Result]]]) -> dict[str, list[Result]]:
    """Concatenate the lists that have the same key."""
    merged: dict[str, list[Result]] = defaultdict(list)
    for table in tables:
        for key, results in table.items():
            merged[key] += results
    return merged


def _compute_percentage(outcomes: Sequence[bool]) -> float:
    return round(100 * float(np.mean(outcomes)), 1)


def _compute_precision_table(results_by_variant: Mapping[str, list[ImageResult]]) -> dict[str, list[float]]:
    class_name = detection_trials.POOLED_CLASS_NAME
    table = {}
    for variant, results in results_by_variant.items():
        precisions = compute_average_precision(results, [class_name])[class_name]
        table[variant] = [round(100 * precision, 1) for precision in precisions]
    return table


@torch.no_grad()
def _run_classification_trials(recognizer: CachedFeatureRecognizer, set_path: Path) -> dict[str, list[bool]]:
    """Teach from every second image of each object, and return whether each other image is classified correctly."""
    image_set = load_file(set_path)
    identities = image_set["identities"].numpy()
    classes = np.unique(identities)
    teaching_indices = [np.flatnonzero(identities == identity)[::2] for identity in classes]
    query_indices = np.setdiff1d(np.arange(len(identities)), np.concatenate(teaching_indices))

    head = recognizer.network.global_embedding
    cls_tokens, patch_inputs = compute_set_inputs(image_set)
    global_embeddings = head(cls_tokens, patch_inputs).numpy()
    embeddings_by_variant = {
        "frozen class token": cls_tokens.numpy(),
        "attention pooling and whitening": global_embeddings[:, head.TRAINED_DIM :],
        "trained embedding": global_embeddings,
    }
    predictions_by_variant = {}
    for variant, embeddings in embeddings_by_variant.items():
        centroids = l2_normalize(np.array([l2_normalize(embeddings[indices]).mean(0) for indices in teaching_indices]))
        predictions_by_variant[variant] = classes[(embeddings[query_indices] @ centroids.T).argmax(1)]

    frames = recognizer.encode_set(image_set)
    objects = [recognizer.build_set_descriptor(image_set, frames, indices) for indices in teaching_indices]
    classifier = Classifier(recognizer.checkpoint, objects)
    top_ranks = [classifier.rank_objects(frames[index].features)[0] for index in query_indices]
    predictions_by_variant["within-class whitening"] = np.array([label.id for label, _ in top_ranks])

    source = "renders" if is_rendered(image_set) else "photos"
    return {
        f"{variant}, {source}": (predictions == identities[query_indices]).tolist()
        for variant, predictions in predictions_by_variant.items()
    }
