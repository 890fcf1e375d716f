"""Top-1 accuracy on known objects, on novel objects, and on both together."""

from typing import NamedTuple

import numpy as np

from insitu_ros.errors import BadInput
from insitu_train.config import FilterConfig
from insitu_train.experiments.datasets.frames import FrameDataset
from insitu_train.experiments.filters.averages import compute_weighted_average
from insitu_train.experiments.protocol.classifiers import CLASSIFIER_FACTORIES


class Score(NamedTuple):
    """The field names are columns of `scores.csv`, and their order is that of a row in `scores.json`."""

    classifier: str
    objects: str  # the evaluation split: "known", "novel" or "both"
    filtered: bool
    accuracy: float  # percent of the test frames


class EvaluationSplit(NamedTuple):
    teaching_indices: np.ndarray
    test_indices: np.ndarray


def create_evaluation_splits(dataset: FrameDataset) -> dict[str, EvaluationSplit]:
    """Return the splits "known", "novel" and "both". A classifier chooses only among the objects of its split."""
    teaching_indices, test_indices = dataset.split_indices()
    is_novel = np.isin(dataset.labels, dataset.novel_labels)
    frame_masks = {"known": ~is_novel, "novel": is_novel, "both": np.ones_like(is_novel)}
    splits = {}
    for name, is_included in frame_masks.items():
        if len(np.unique(dataset.labels[is_included])) < 2:
            raise BadInput(
                f"The protocol needs two {name} objects. Every third object is novel, so provide at least six."
            )
        if not is_included[test_indices].any():
            raise BadInput(f"No {name} object has a test frame")
        splits[name] = EvaluationSplit(
            teaching_indices[is_included[teaching_indices]], test_indices[is_included[test_indices]]
        )
    return splits


def compute_scores(embeddings: np.ndarray, dataset: FrameDataset, filter_config: FilterConfig) -> list[Score]:
    """Score every classifier on every split. `embeddings` is (frames, dimensions), L2-normalized.

    The weighted average is scored too if all test frames are sequential.
    """
    _, all_test_indices = dataset.split_indices()
    can_filter = dataset.is_sequential[all_test_indices].all()
    scores = []
    for split_name, (teaching_indices, test_indices) in create_evaluation_splits(dataset).items():
        test_embeddings = embeddings[test_indices]
        test_inputs = [(False, test_embeddings)]
        if can_filter:
            averages = compute_weighted_average(test_embeddings, filter_config.gamma, filter_config.delta)
            test_inputs.append((True, averages))
        for classifier_name, create_classifier in CLASSIFIER_FACTORIES.items():
            classifier = create_classifier(len(teaching_indices))
            classifier.fit(embeddings[teaching_indices], dataset.labels[teaching_indices])
            for is_filtered, inputs in test_inputs:
                accuracy = 100 * classifier.score(inputs, dataset.labels[test_indices])
                scores.append(Score(classifier_name, split_name, is_filtered, accuracy))
    return scores
