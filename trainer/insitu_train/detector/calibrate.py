"""Fits the score models on the validation split, to score features that the product's own code computes."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from safetensors.torch import load_file
from scipy.special import logit
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import StandardScaler

from insitu_ros.imaging.boxes import compute_iou, xywh_to_xyxy
from insitu_ros.store.detection.calibration import predict_probability
from insitu_ros.store.detection.classifier import GLOBAL_FEATURE_COUNT, Classifier
from insitu_ros.store.detection.detector import MAX_RETRIEVED_OBJECTS
from insitu_ros.store.detection.proposals import FrameFeatures
from insitu_ros.store.prototypes.faiss_index import IndexedObject, PrototypeIndex
from insitu_train.detector.cache.episodes import Episode, list_episodes
from insitu_train.detector.cache.single_object_sets import is_rendered, list_set_paths
from insitu_train.detector.cached_recognizer import QUERY_SCENES, CachedFeatureRecognizer, collect_distractors
from insitu_train.runtime import map_in_processes

TRIALS_PER_SCENE = 3
TAUGHT_OBJECT_COUNTS = (1, 4, 12, 22, 32)
DISTRACTOR_TRIAL_PERIOD = 4  # every fourth trial has a large memory
DISTRACTOR_STRIDES = (1, 3, 10)
# A detection of the right object with an IoU between these is ambiguous, and is left out.
MAX_NEGATIVE_IOU = 0.3
MIN_POSITIVE_IOU = 0.5

TAUGHT_FRACTIONS = (0.05, 0.2, 0.5, 0.7, 0.7, 0.85)  # of a single-object set's objects, in each trial
TEACHING_IMAGE_COUNTS = (3, 5, 7, 7)
MIN_UNTAUGHT_QUERY_COUNT = 20
MIN_BOX_MASK_FRACTION = 0.25  # of a patch that the ground-truth box must include

MATCH_HIDDEN_UNIT_COUNT = 12
MATCH_L2_PENALTY = 10
MATCH_MAX_ITERATION_COUNT = 3000
MATCH_TOLERANCE = 1e-3
PRESENCE_MISS_RATE = 0.05  # the fraction of correct classifications with a presence score below 0.5


class ScoreExample(NamedTuple):
    features: np.ndarray
    is_correct: bool


class _SetExamples(NamedTuple):
    detections: list[ScoreExample]
    classifications: list[ScoreExample]
    has_fixed_camera: bool


def fit_score_models(recognizer: CachedFeatureRecognizer, work_directory: Path) -> dict[str, np.ndarray]:
    """Return the weights of the three score models under their checkpoint names."""
    distractors = collect_distractors(recognizer, list_episodes(work_directory, "train"))
    episodes = list_episodes(work_directory, "validation")
    episode_jobs = [(recognizer, episode, distractors, seed) for seed, episode in enumerate(episodes)]
    detections = []
    for examples in map_in_processes("Scoring episodes", _collect_episode_examples, episode_jobs):
        detections += examples

    set_jobs = [(recognizer, path, seed) for seed, path in enumerate(list_set_paths(work_directory, "validation"))]
    varied_classifications = []
    fixed_camera_classifications = []
    for set_examples in map_in_processes("Scoring single objects", _collect_set_examples, set_jobs):
        detections += set_examples.detections
        if set_examples.has_fixed_camera:
            fixed_camera_classifications += set_examples.classifications
        else:
            varied_classifications += set_examples.classifications

    models = {
        "match_score": _fit_match_score(detections),
        "frame_score": _fit_frame_score(varied_classifications),
        "presence_score": _fit_presence_score(varied_classifications, fixed_camera_classifications),
    }
    return {f"{prefix}.{name}": array for prefix, weights in models.items() for name, array in weights.items()}


def _collect_episode_examples(
    recognizer: CachedFeatureRecognizer, episode: Episode, distractors: Sequence[IndexedObject], seed: int
) -> list[ScoreExample]:
    """Label the detection candidates in the query scenes, with memories of random sizes."""
    rng = np.random.default_rng(seed)
    frames = recognizer.encode_episode(episode)
    objects = recognizer.build_descriptors(episode, frames, view_count_rng=rng)
    scene_indices = list(range(len(frames))[QUERY_SCENES])
    examples = []
    for trial_index, scene_index in enumerate(scene_indices * TRIALS_PER_SCENE):
        frame = frames[scene_index]
        shuffled_objects = [objects[index] for index in rng.permutation(len(objects))]
        taught_objects = shuffled_objects[: rng.choice(TAUGHT_OBJECT_COUNTS)]
        if trial_index % DISTRACTOR_TRIAL_PERIOD == 0:
            index = PrototypeIndex([*taught_objects, *distractors[:: rng.choice(DISTRACTOR_STRIDES)]])
            taught_objects = index.search_top_k(frame.compute_queries(), MAX_RETRIEVED_OBJECTS)
        boxes = episode.get_patch_boxes(scene_index)
        for candidate in recognizer.detector.find_candidates(frame, taught_objects):
            instance_boxes = boxes[episode.code_identities == candidate.indexed_object.label.id]
            iou = compute_iou(instance_boxes, candidate.proposal.box).max(initial=0)
            if not MAX_NEGATIVE_IOU < iou < MIN_POSITIVE_IOU:
                examples.append(ScoreExample(np.array(candidate.score_features), iou >= MIN_POSITIVE_IOU))
    return examples


def _collect_set_examples(recognizer: CachedFeatureRecognizer, path: Path, seed: int) -> _SetExamples:
    """Label classifications and detections of large, similar objects, which are rare in the clutter scenes."""
    rng = np.random.default_rng(seed)
    image_set = load_file(path)
    frames = recognizer.encode_set(image_set)
    identities = image_set["identities"].numpy()
    examples = _SetExamples([], [], has_fixed_camera=bool(image_set.get("has_fixed_camera", False)))
    for taught_fraction in TAUGHT_FRACTIONS:
        teaching_indices, query_indices = _sample_trial(identities, taught_fraction, rng)
        objects = [recognizer.build_set_descriptor(image_set, frames, indices) for indices in teaching_indices]
        classifier = Classifier(recognizer.checkpoint, objects)
        for index in query_indices:
            ranking, score_features = classifier.compute_score_features(frames[index].features)
            is_correct = classifier.labels[ranking[0]].id == identities[index]
            examples.classifications.append(ScoreExample(score_features[0], is_correct))
            if is_rendered(image_set):
                mask = image_set["mask_fractions"][index].numpy()
                examples.detections.extend(
                    _label_foreground_candidates(recognizer, frames[index], objects, identities[index], mask)
                )
    return examples


def _sample_trial(
    identities: np.ndarray, taught_fraction: float, rng: np.random.Generator
) -> tuple[list[np.ndarray], np.ndarray]:
    """Return each taught object's image indices, and query indices of which about half show untaught objects."""
    shuffled_identities = rng.permutation(np.unique(identities))
    image_count = rng.choice(TEACHING_IMAGE_COUNTS)
    taught_count = max(1, round(taught_fraction * len(shuffled_identities)))
    taught_identities = shuffled_identities[:taught_count]
    teaching_indices = [
        rng.permutation(np.flatnonzero(identities == identity))[:image_count] for identity in taught_identities
    ]
    unused_indices = np.setdiff1d(np.arange(len(identities)), np.concatenate(teaching_indices))
    is_taught = np.isin(identities[unused_indices], taught_identities)
    taught_queries = unused_indices[is_taught]
    untaught_count = max(len(taught_queries), MIN_UNTAUGHT_QUERY_COUNT)
    untaught_queries = rng.permutation(unused_indices[~is_taught])[:untaught_count]
    return teaching_indices, np.concatenate([taught_queries, untaught_queries])


def _label_foreground_candidates(
    recognizer: CachedFeatureRecognizer,
    frame: FrameFeatures,
    objects: Sequence[IndexedObject],
    identity: int,
    mask_fractions: np.ndarray,
) -> Iterator[ScoreExample]:
    """Yield the candidates on the foreground object. The objects behind it have no labels."""
    box = xywh_to_xyxy(cv2.boundingRect((mask_fractions > MIN_BOX_MASK_FRACTION).astype(np.uint8)))
    for candidate in recognizer.detector.find_candidates(frame, objects):
        if compute_iou(candidate.proposal.box, box) > MIN_POSITIVE_IOU:
            yield ScoreExample(np.array(candidate.score_features), candidate.indexed_object.label.id == identity)


def _fit_match_score(examples: Sequence[ScoreExample]) -> dict[str, np.ndarray]:
    perceptron = MLPClassifier(
        hidden_layer_sizes=(MATCH_HIDDEN_UNIT_COUNT,),
        activation="tanh",
        alpha=MATCH_L2_PENALTY,
        solver="lbfgs",
        max_iter=MATCH_MAX_ITERATION_COUNT,
        tol=MATCH_TOLERANCE,
        random_state=0,
    )
    return _fit_estimator(perceptron, *_stack_examples(examples))


def _fit_frame_score(examples: Sequence[ScoreExample]) -> dict[str, np.ndarray]:
    features, is_correct = _stack_examples(examples)
    return _fit_estimator(LogisticRegression(), features[:, :GLOBAL_FEATURE_COUNT], is_correct)


def _fit_presence_score(
    varied_examples: Sequence[ScoreExample], fixed_camera_examples: Sequence[ScoreExample]
) -> dict[str, np.ndarray]:
    """Fit on a fixed camera, where global embeddings are least informative. Then set the bias on all examples."""
    features, is_correct = _stack_examples(fixed_camera_examples)
    weights = _fit_estimator(LogisticRegression(), features[:, GLOBAL_FEATURE_COUNT:], is_correct)
    features, is_correct = _stack_examples([*varied_examples, *fixed_camera_examples])
    correct_scores = predict_probability(weights, features[is_correct, GLOBAL_FEATURE_COUNT:])
    weights["0.bias"] -= logit(np.quantile(correct_scores, PRESENCE_MISS_RATE))
    return weights


def _stack_examples(examples: Sequence[ScoreExample]) -> tuple[np.ndarray, np.ndarray]:
    return np.array([example.features for example in examples]), np.array([example.is_correct for example in examples])


def _fit_estimator(
    estimator: MLPClassifier | LogisticRegression, features: np.ndarray, is_correct: np.ndarray
) -> dict[str, np.ndarray]:
    """Fit on standardized features, and return weights for `predict_probability` on the raw ones."""
    scaler = StandardScaler().fit(features)
    estimator.fit(scaler.transform(features), is_correct)
    if isinstance(estimator, MLPClassifier):
        weights = list(estimator.coefs_)
        biases = list(estimator.intercepts_)
    else:
        weights = [estimator.coef_.T]
        biases = [estimator.intercept_]
    weights[0] = weights[0] / scaler.scale_[:, None]
    biases[0] = biases[0] - scaler.mean_ @ weights[0]
    arrays = {}
    for layer_index, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
        arrays[f"{layer_index}.weight"] = weight.astype(np.float32)
        arrays[f"{layer_index}.bias"] = bias.astype(np.float32)
    return arrays
