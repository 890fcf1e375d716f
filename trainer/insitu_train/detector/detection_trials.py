"""Runs the detector and its ablations on test episodes. Boxes are xyxy in patch units."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from safetensors.torch import load_file

from insitu_ros.blas import limit_blas_threads
from insitu_ros.evaluation.annotations import Annotation
from insitu_ros.evaluation.average_precision import ImageResult, Prediction
from insitu_ros.imaging.boxes import xywh_to_xyxy
from insitu_ros.network.features import PATCH_SIZE, TRAINED_EMBEDDING_DIM
from insitu_ros.store.detection.detector import MAX_RETRIEVED_OBJECTS, InstanceDetector
from insitu_ros.store.detection.proposals import FrameFeatures
from insitu_ros.store.prototypes.faiss_index import IndexedObject, PrototypeIndex
from insitu_ros.store.prototypes.template import CENTROID_ROW, DISCRIMINANT_ROW, l2_normalize
from insitu_train.detector.cache.episodes import LABEL_CELLS_PER_PATCH, Episode
from insitu_train.detector.cached_recognizer import DISTRACTOR_ID_STRIDE, QUERY_SCENES, CachedFeatureRecognizer
from insitu_train.rendering.instance_codes import CODE_COUNT
from insitu_train.rendering.render import CLUTTER_SCENE_COUNT

TEST_SCENE_INDICES = range(CLUTTER_SCENE_COUNT)[QUERY_SCENES]
POOLED_CLASS_NAME = ""  # all objects count as one class, so that AP holds them to one threshold
MIN_INSTANCE_AREA_PIXELS = 150  # a smaller instance is neither a miss nor a false positive
COMPONENT_THRESHOLD_RATIO = 0.6  # of the highest discriminant response
INTERMEDIATE_DISTRACTOR_COUNT = 100  # between none and all
FALSE_POSITIVE_MEMORY_SIZES = (1, 30)
MIN_FALSE_POSITIVE_SCORE = 0.5


class _Detection(NamedTuple):
    object_id: int
    score: float
    box: np.ndarray


def run_ablations(recognizer: CachedFeatureRecognizer, episode: Episode) -> dict[str, list[ImageResult]]:
    """Return the results of each variant. Every variant adds one component to the one before."""
    detector = recognizer.detector
    frames = recognizer.encode_episode(episode)
    objects = recognizer.build_descriptors(episode, frames)
    untrained_objects = recognizer.build_descriptors(episode, frames, first_dimension=TRAINED_EMBEDDING_DIM)
    results: dict[str, list[ImageResult]] = defaultdict(list)
    for scene_index in TEST_SCENE_INDICES:
        frame = frames[scene_index]
        candidates = detector.find_candidates(frame, objects)
        uncalibrated_detections = [
            _Detection(candidate.indexed_object.label.id, candidate.proposal.predicted_iou, candidate.proposal.box)
            for candidate in candidates
        ]
        calibrated_detections = [
            detection._replace(score=score)
            for detection, score in zip(uncalibrated_detections, detector.score_candidates(candidates), strict=True)
        ]
        detections_by_variant = {
            "frozen features, connected components": _detect_components(
                frame, untrained_objects, TRAINED_EMBEDDING_DIM
            ),
            "trained embedding": _detect_components(frame, objects, first_dimension=0),
            "proposal head, nearest centroid": _classify_proposals(frame, objects),
            "locator": uncalibrated_detections,
            "score calibration": calibrated_detections,
            "NMS and refiner": _detect_instances(detector, frame, objects),
        }
        for variant, detections in detections_by_variant.items():
            results[variant] += _pair_with_ground_truth(episode, scene_index, objects, detections)
    return results


def run_memory_size_trials(
    recognizer: CachedFeatureRecognizer, episode: Episode, distractors: Sequence[IndexedObject]
) -> dict[str, list[ImageResult]]:
    """Return the results with increasing numbers of `distractors` in the memory. Detecting one is a false positive."""
    frames = recognizer.encode_episode(episode)
    objects = recognizer.build_descriptors(episode, frames)
    results: dict[str, list[ImageResult]] = defaultdict(list)
    for count in sorted({0, min(INTERMEDIATE_DISTRACTOR_COUNT, len(distractors)), len(distractors)}):
        index = PrototypeIndex([*distractors[:count], *objects])
        for scene_index in TEST_SCENE_INDICES:
            frame = frames[scene_index]
            with limit_blas_threads():
                retrieved_objects = index.search_top_k(frame.compute_queries(), MAX_RETRIEVED_OBJECTS)
                detections = _detect_instances(recognizer.detector, frame, retrieved_objects)
            results[f"{count} distractors"] += _pair_with_ground_truth(episode, scene_index, objects, detections)
    return results


def run_false_positive_trials(
    recognizer: CachedFeatureRecognizer,
    episodes: Sequence[Episode],
    episode_index: int,
    photo_set_paths: Sequence[Path],
) -> dict[str, list[bool]]:
    """Return whether each image has a detection although none of the taught objects is present.

    The images are the test scenes of one episode, and one shard of the photos. The taught objects are absent objects
    of the same episode, which include hard negatives, and then objects of the previous episode.
    """
    rng = np.random.default_rng(episode_index)
    episode = episodes[episode_index]
    frames = recognizer.encode_episode(episode)
    objects = recognizer.build_descriptors(episode, frames)
    trials = []
    for scene_index in TEST_SCENE_INDICES:
        visible_identities = episode.get_visible_identities(scene_index)
        absent_objects = [entry for entry in objects if entry.label.id not in visible_identities]
        trials.append(("renders", frames[scene_index], absent_objects))
    for path in photo_set_paths:
        shard = {name: tensor[episode_index :: len(episodes)] for name, tensor in load_file(path).items()}
        trials += [("photos", frame, objects) for frame in recognizer.encode_set(shard)]

    distractors = recognizer.build_distractors(episodes[episode_index - 1], DISTRACTOR_ID_STRIDE)
    results = defaultdict(list)
    for source, frame, absent_objects in trials:
        for memory_size in FALSE_POSITIVE_MEMORY_SIZES:
            shuffled_objects = [absent_objects[index] for index in rng.permutation(len(absent_objects))]
            taught_objects = [*shuffled_objects, *distractors][:memory_size]
            detections = _detect_instances(recognizer.detector, frame, taught_objects)
            has_false_positive = any(detection.score >= MIN_FALSE_POSITIVE_SCORE for detection in detections)
            results[f"{source}, {memory_size} taught"].append(has_false_positive)
    return results


def _detect_components(
    frame: FrameFeatures, objects: Sequence[IndexedObject], first_dimension: int
) -> list[_Detection]:
    """Threshold each object's discriminant response, and take the boxes of the connected components."""
    patches = l2_normalize(frame.patches[:, first_dimension:])
    detections = []
    for entry in objects:
        responses = patches @ entry.descriptor.template[DISCRIMINANT_ROW]
        responses = responses.reshape(frame.dense_prediction.row_count, -1)
        mask = responses > COMPONENT_THRESHOLD_RATIO * responses.max()
        label_count, labels, statistics, _ = cv2.connectedComponentsWithStats(mask.astype(np.uint8))
        for label in range(1, label_count):  # label 0 is the background
            score = float(responses[labels == label].max())
            detections.append(_Detection(entry.label.id, score, xywh_to_xyxy(statistics[label])))
    return detections


def _classify_proposals(frame: FrameFeatures, objects: Sequence[IndexedObject]) -> list[_Detection]:
    """Label each class-agnostic proposal with its nearest centroid."""
    centroids = np.array([entry.descriptor.template[CENTROID_ROW] for entry in objects], np.float32)
    detections = []
    for embedding, box in zip(frame.proposal_embeddings, frame.proposal_boxes, strict=True):
        similarities = centroids @ embedding
        detections.append(_Detection(objects[similarities.argmax()].label.id, float(similarities.max()), box))
    return detections


def _detect_instances(
    detector: InstanceDetector, frame: FrameFeatures, objects: Sequence[IndexedObject]
) -> list[_Detection]:
    """Run the product's complete detector, and keep the best label of each match."""
    grid = frame.dense_prediction
    image_size = (grid.column_count * PATCH_SIZE, grid.row_count * PATCH_SIZE)
    detections = []
    for match in detector.detect_instances(frame, objects, image_size):
        if match.candidates:
            label, score = match.candidates[0]
            detections.append(_Detection(label.id, score, xywh_to_xyxy(match.box) / PATCH_SIZE))
    return detections


def _pair_with_ground_truth(
    episode: Episode, scene_index: int, objects: Sequence[IndexedObject], detections: Sequence[_Detection]
) -> Iterator[ImageResult]:
    """Yield a separate result for each object, so that a detection can match only its own object's instances."""
    boxes = episode.get_patch_boxes(scene_index)
    cell_counts = np.bincount(episode.get_cell_codes(scene_index).ravel(), minlength=CODE_COUNT)
    pixel_areas = cell_counts * (PATCH_SIZE / LABEL_CELLS_PER_PATCH) ** 2
    for object_id in {entry.label.id for entry in objects} | {detection.object_id for detection in detections}:
        visible_codes = np.flatnonzero((episode.code_identities == object_id).numpy() & (pixel_areas > 0))
        annotations = [
            Annotation(POOLED_CLASS_NAME, _xyxy_to_xywh(boxes[code]), pixel_areas[code] < MIN_INSTANCE_AREA_PIXELS)
            for code in visible_codes
        ]
        predictions = [
            Prediction(POOLED_CLASS_NAME, detection.score, _xyxy_to_xywh(detection.box))
            for detection in detections
            if detection.object_id == object_id
        ]
        yield ImageResult(annotations, predictions)


def _xyxy_to_xywh(box: np.ndarray) -> tuple[float, float, float, float]:
    left, top, right, bottom = box.tolist()
    return left, top, right - left, bottom - top
