"""Chapter 3's protocol: a linear classifier on frozen features labels the concatenated test clips."""

from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from sklearn.model_selection import cross_val_predict
from torch.nn import functional

from insitu_ros.errors import BadInput
from insitu_train.config import FeatureConfig, SequenceConfig
from insitu_train.experiments.datasets.frames import FrameDataset
from insitu_train.experiments.filters.averages import compute_cumulative_average, compute_weighted_average
from insitu_train.experiments.filters.blstm import Blstm
from insitu_train.experiments.protocol import tables
from insitu_train.experiments.protocol.classifiers import create_logistic_regression
from insitu_train.experiments.workspace import Workspace
from insitu_train.runtime import is_main_process
from insitu_train.training_loop import train_module

FOLD_COUNT = 2  # of the cross-validation that produces the BLSTM's training inputs


def compare_filters(
    data_path: Path,
    output_directory: Path,
    feature_config: FeatureConfig,
    config: SequenceConfig,
    seed_count: int,
    cache_directory: Path | None = None,
) -> str:
    """Write the accuracy of each filter to `table.md`, and return that table."""
    workspace = Workspace(
        data_path, output_directory, feature_config, cache_directory, command="filters", **asdict(config)
    )
    dataset = workspace.dataset
    teaching_indices, test_indices = _split_and_validate(dataset)
    features = functional.normalize(workspace.unaugmented_features, dim=1).numpy()
    teaching_features = features[teaching_indices]
    teaching_labels = dataset.labels[teaching_indices]
    test_features = features[test_indices]
    test_labels = dataset.labels[test_indices]

    classifier = create_logistic_regression().fit(teaching_features, teaching_labels)
    test_logits = classifier.predict_log_proba(test_features)
    averaged_features = compute_weighted_average(test_features, config.gamma, config.delta)

    # A classifier makes no errors on its own training frames, so the BLSTM trains on out-of-fold predictions.
    out_of_fold_probabilities = cross_val_predict(
        create_logistic_regression(), teaching_features, teaching_labels, cv=FOLD_COUNT, method="predict_proba"
    )
    blstm_logits = []
    for seed in range(seed_count):
        torch.manual_seed(seed)
        blstm = Blstm(out_of_fold_probabilities, teaching_labels, dataset.clip_indices[teaching_indices], config)
        train_module(blstm, config.epochs, seed, feature_config.precision, output_directory / "runs" / f"blstm-{seed}")
        blstm_logits.append(blstm.predict_logits(np.exp(test_logits)))

    logits_by_filter = {
        "none": [test_logits],
        "cumulative average": [compute_cumulative_average(test_logits, config.window)],
        "weighted average": [classifier.predict_log_proba(averaged_features)],
        "BLSTM": blstm_logits,
    }
    rows = []
    for filter_name, runs in logits_by_filter.items():
        accuracies = [100 * np.mean(logits.argmax(axis=1) == test_labels) for logits in runs]
        rows.append([filter_name, tables.format_accuracy(accuracies)])
    markdown = tables.format_markdown_table(["Filter", "Top-1 accuracy (%)"], rows)
    if is_main_process():
        (output_directory / "table.md").write_text(markdown, encoding="utf-8")
    return markdown


def _split_and_validate(dataset: FrameDataset) -> tuple[np.ndarray, np.ndarray]:
    """Return the teaching and test indices, or raise `BadInput` if the filters cannot be compared on them."""
    teaching_indices, test_indices = dataset.split_indices()
    unordered_labels = dataset.labels[~dataset.is_sequential]
    if unordered_labels.size > 0:
        name = dataset.object_names[unordered_labels[0]]
        raise BadInput(f'Filters need a video or a subdirectory of frames per clip, and "{name}" has unordered photos')
    if test_indices.size == 0:
        raise BadInput("The data has no test frames")
    frame_counts = np.bincount(dataset.labels[teaching_indices])
    if frame_counts.min() < FOLD_COUNT:
        name = dataset.object_names[frame_counts.argmin()]
        raise BadInput(f'"{name}" needs at least {FOLD_COUNT} teaching frames, and has {frame_counts.min()}')
    return teaching_indices, test_indices
