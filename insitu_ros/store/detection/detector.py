"""Detects the known objects, and the unknown ones, in one frame's features."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from insitu_ros.config import Config
from insitu_ros.imaging import boxes
from insitu_ros.network.checkpoint import Checkpoint
from insitu_ros.network.runtime.factory import create_head_runner
from insitu_ros.stage_records import Label, Match
from insitu_ros.store.detection.calibration import predict_probability
from insitu_ros.store.detection.nms import compute_suppression_matrix, group_proposals, suppress_enclosing_duplicates
from insitu_ros.store.detection.proposals import DensePrediction, FrameFeatures
from insitu_ros.store.detection.refinement import refine_proposals
from insitu_ros.store.detection.score_features import (
    Candidate,
    add_competition_features,
    compute_score_features,
    compute_taught_mask,
)
from insitu_ros.store.prototypes.descriptor import ObjectDescriptor
from insitu_ros.store.prototypes.faiss_index import IndexedObject
from insitu_ros.store.prototypes.template import (
    DISCRIMINANT_CHANNEL,
    DISCRIMINANT_MARGIN_CHANNEL,
    append_competitor_margins,
    compute_similarity_maps,
)

# These bound the work in a frame, whatever the size of the memory.
MAX_RETRIEVED_OBJECTS = 32  # whose templates are compared with the patches
MAX_LOCALIZED_OBJECTS = 20  # of those, for which the locator runs
MAX_INSTANCES_PER_OBJECT = 8
MAX_LABELS_PER_MATCH = 3

MIN_PEAK_RESPONSE = 0.2  # of the discriminant, less its competitor margin; below it the locator is skipped
MIN_PREDICTED_IOU = 0.12  # of a candidate
MIN_PREDICTED_IOU_RATIO = 0.3  # of the same object's best candidate
FULL_SCORE_OBJECTNESS = 0.6  # below it, a discovered object's score is scaled down in proportion

# NMS priorities. A candidate's is its score.
TAUGHT_PRIORITY_BONUS = 1  # from `min_score` on, a taught object outranks a discovered one, which may be a view of it
CLASS_AGNOSTIC_PRIORITY_SCALE = 0.35  # times the predicted IoU, so that only weak candidates rank lower

BOX_MATCH_IOU_THRESHOLD = 0.5  # for `classify_box`
NOMINAL_FRAME_SIDE = 1000  # pixels; `classify_box` has no frame size, and a match's box is in whole pixels


class InstanceDetector:
    """Thread-safe. In each method, `objects` are those that the index retrieved for the frame."""

    def __init__(self, checkpoint: Checkpoint, device: str) -> None:
        self._locator = create_head_runner(checkpoint, "locator", device)
        self.refiner = create_head_runner(checkpoint, "refiner", device)
        self._calibration = checkpoint.get_weights_by_prefix("match_score.")

    def detect_instances(
        self,
        frame_features: FrameFeatures,
        objects: Sequence[IndexedObject],
        size: tuple[int, int],
        min_score: float = Config.min_score,
    ) -> list[Match]:
        """Return one match for each instance, with its box in pixels of a frame of `size`, (width, height).

        `min_score` is the score from which a match will be named. It affects only NMS: lower scores are returned too.
        """
        candidates = self.find_candidates(frame_features, objects)
        proposals = [candidate.proposal for candidate in candidates] + frame_features.class_agnostic_proposals
        embeddings = [candidate.embedding for candidate in candidates] + frame_features.proposal_embeddings
        if not proposals:
            return []
        labels = [candidate.indexed_object.label for candidate in candidates]
        is_taught = compute_taught_mask([candidate.indexed_object for candidate in candidates])

        scores = self.score_candidates(candidates)
        for index in np.flatnonzero(~is_taught):
            # Discovery requires high objectness, so a region without it is unlikely to be a discovered object.
            scores[index] *= min(1, candidates[index].score_features.objectness / FULL_SCORE_OBJECTNESS)

        is_confident = scores >= min_score
        candidate_priorities = np.where(is_taught & is_confident, scores + TAUGHT_PRIORITY_BONUS, scores)
        class_agnostic_priorities = CLASS_AGNOSTIC_PRIORITY_SCALE * frame_features.predicted_ious
        suppression_matrix = compute_suppression_matrix(proposals)
        suppress_enclosing_duplicates(suppression_matrix, [label.id for label in labels], is_confident)
        groups = group_proposals(suppression_matrix, np.concatenate([candidate_priorities, class_agnostic_priorities]))

        refined = refine_proposals(self.refiner, frame_features, [proposals[group.kept_index] for group in groups])
        matches = []
        for (kept_index, member_indices), (normalized_box, mask) in zip(groups, refined, strict=True):
            is_candidate = member_indices < len(candidates)
            label_scores: dict[Label, float] = {}
            for index in sorted(member_indices[is_candidate], key=lambda member: -candidate_priorities[member]):
                label_scores.setdefault(labels[index], float(scores[index]))
            class_agnostic_ious = [proposals[index].predicted_iou for index in member_indices[~is_candidate]]
            match = Match(
                box=boxes.xyxy_to_clipped_xywh(normalized_box * np.tile(size, 2), size),
                mask=mask,
                objectness=max([*class_agnostic_ious, *label_scores.values()]),
                embedding=embeddings[kept_index],
                candidates=tuple(label_scores.items())[:MAX_LABELS_PER_MATCH],
            )
            matches.append(match)
        return matches

    def classify_box(
        self,
        frame_features: FrameFeatures,
        objects: Sequence[IndexedObject],
        normalized_box: np.ndarray,
        min_score: float = Config.min_score,
    ) -> tuple[tuple[Label, float], ...]:
        """Return the labels and scores of the match at `normalized_box`, which is xyxy as fractions of the frame."""
        size = (NOMINAL_FRAME_SIDE, NOMINAL_FRAME_SIDE)
        box = NOMINAL_FRAME_SIDE * normalized_box
        for match in self.detect_instances(frame_features, objects, size, min_score):
            if boxes.compute_iou(boxes.xywh_to_xyxy(match.box), box) > BOX_MATCH_IOU_THRESHOLD:
                return match.candidates
        return ()

    def find_candidates(self, frame_features: FrameFeatures, objects: Sequence[IndexedObject]) -> list[Candidate]:
        """Return each object's proposals with their score features, before NMS across objects."""
        if not objects:
            return []
        descriptors = [_convert_to_float32(item.descriptor) for item in objects]
        similarity_maps = _compute_locator_inputs(frame_features, descriptors, compute_taught_mask(objects))
        object_indices = _select_objects_to_localize(similarity_maps)
        if not object_indices:
            return []
        predictions = self.predict_instance_maps(frame_features, similarity_maps[object_indices])

        candidates = []
        for index, prediction in zip(object_indices, predictions, strict=True):
            min_predicted_iou = max(MIN_PREDICTED_IOU, MIN_PREDICTED_IOU_RATIO * prediction.predicted_iou.max())
            for proposal in prediction.decode_proposals(min_predicted_iou, MAX_INSTANCES_PER_OBJECT):
                embedding = proposal.pool_embedding(frame_features.patches)
                if _is_nearest_to_negative(embedding, descriptors[index]):
                    continue
                score_features = compute_score_features(
                    frame_features, proposal, embedding, similarity_maps[index], descriptors[index]
                )
                candidates.append(Candidate(objects[index], proposal, embedding, score_features))
        index_prototypes = np.array([descriptor.index_prototypes for descriptor in descriptors])
        return add_competition_features(candidates, objects, index_prototypes)

    def score_candidates(self, candidates: Sequence[Candidate]) -> np.ndarray:
        """Return the calibrated probability that each candidate is correct."""
        if not candidates:
            return np.zeros(0)
        score_features = np.array([candidate.score_features for candidate in candidates], float)
        return predict_probability(self._calibration, score_features)

    def predict_instance_maps(
        self, frame_features: FrameFeatures, similarity_maps: np.ndarray
    ) -> list[DensePrediction]:
        """Run the locator on `similarity_maps`, (objects, patches, 6), and return a prediction for each object."""
        grids = np.ascontiguousarray(similarity_maps).reshape(len(similarity_maps), *frame_features.grid_shape, -1)
        proposal_map = frame_features.features["proposal_map"][None].astype(np.float32)
        context = frame_features.features["context"][None].astype(np.float32)
        outputs = self._locator(grids, proposal_map, context)
        return [DensePrediction(instance_map) for instance_map in outputs["proposal_map"]]


@lru_cache(4 * MAX_RETRIEVED_OBJECTS)
def _convert_to_float32(descriptor: ObjectDescriptor) -> ObjectDescriptor:
    """Cached, since conversion costs as much as use, and consecutive frames retrieve nearly the same objects."""
    return descriptor.convert_dtype(np.float32)


def _compute_locator_inputs(
    frame_features: FrameFeatures, descriptors: Sequence[ObjectDescriptor], is_taught: np.ndarray
) -> np.ndarray:
    """Return (objects, patches, 6) similarity maps with competitor margins."""
    templates = np.array([descriptor.template for descriptor in descriptors])
    similarity_maps = compute_similarity_maps(templates, frame_features.patches)
    inputs = append_competitor_margins(similarity_maps)
    if is_taught.any() and not is_taught.all():
        # A discovered object may be a view of a taught one, so taught objects compete only with each other.
        inputs[is_taught] = append_competitor_margins(similarity_maps[is_taught])
    return inputs


def _select_objects_to_localize(similarity_maps: np.ndarray) -> list[int]:
    responses = similarity_maps[..., DISCRIMINANT_CHANNEL] - similarity_maps[..., DISCRIMINANT_MARGIN_CHANNEL]
    peaks = responses.max(1)
    strongest = np.argsort(-peaks, kind="stable")[:MAX_LOCALIZED_OBJECTS]
    return [index for index in strongest if peaks[index] >= MIN_PEAK_RESPONSE]


def _is_nearest_to_negative(embedding: np.ndarray, descriptor: ObjectDescriptor) -> bool:
    """Return whether `embedding` is nearer to one of the user's corrections than to any view of the object."""
    negative_similarity = (descriptor.negative_embeddings @ embedding).max(initial=-1)
    return negative_similarity > (descriptor.view_embeddings @ embedding).max()
