"""The features from which a candidate's score is calibrated."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from insitu_ros.imaging import boxes
from insitu_ros.network.features import TRAINED_EMBEDDING_DIM, pool_color_histogram
from insitu_ros.store.detection.proposals import FrameFeatures, Proposal
from insitu_ros.store.prototypes.descriptor import ObjectDescriptor
from insitu_ros.store.prototypes.faiss_index import IndexedObject
from insitu_ros.store.prototypes.template import CENTROID_ROW, PROTOTYPE_ROWS, l2_normalize

# The checkpoint's calibration was fitted with these values.
LOG_AREA_DIVISOR = 4  # brings the logarithm of an area in patches to about unit scale
COMPETITOR_IOU_THRESHOLD = 0.4  # candidates with more IoU compete for one instance
COMPETITOR_SIMILARITY_MARGIN = 0.1  # a competitor counts from this far below the candidate's own value
COMPETITOR_PREDICTED_IOU_MARGIN = 0.3
TOP_SIMILARITY_COUNT = 6  # other objects


class ScoreFeatures(NamedTuple):
    """The inputs of the checkpoint's `match_score`, in order. Similarities are cosines."""

    max_view_similarity: float  # of the pooled embedding to the object's views
    predicted_iou: float
    log_predicted_iou: float
    mean_view_similarity: float
    view_consistency: float  # the mean similarity of the object's views to its centroid
    prototype_coverage: float  # the mean, over prototypes, of the best patch's similarity; low if a part is missing
    objectness: float
    log_area: float
    # The six similarity maps, pooled over the mask.
    centroid_similarity: float
    discriminant_response: float
    prototype_similarity: float
    negative_prototype_similarity: float
    discriminant_competitor_margin: float
    prototype_competitor_margin: float
    # Further comparisons with the object's views.
    max_trained_similarity: float  # in the trained dimensions alone
    max_color_similarity: float
    mean_color_similarity: float
    # `add_competition_features` sets the rest.
    similarity_competitor_margin: float = 0.0  # hinges against other objects' candidates for the same instance
    predicted_iou_competitor_margin: float = 0.0
    similarity_gap: float = 0.0  # to the best candidate of the same object in the frame
    predicted_iou_gap: float = 0.0
    max_other_object_similarity: float = 0.0  # to the other retrieved objects, which rises as the memory grows
    mean_other_object_similarity: float = 0.0  # to the nearest `TOP_SIMILARITY_COUNT` of them


@dataclass(frozen=True, eq=False)
class Candidate:
    """A proposal that may be an instance of a known object."""

    indexed_object: IndexedObject
    proposal: Proposal
    embedding: np.ndarray  # pooled over the proposal
    score_features: ScoreFeatures


def compute_score_features(
    frame: FrameFeatures,
    proposal: Proposal,
    embedding: np.ndarray,
    similarity_maps: np.ndarray,
    descriptor: ObjectDescriptor,
) -> ScoreFeatures:
    """Return the features that depend on no other candidate. `similarity_maps` is the object's, (patches, 6)."""
    views = descriptor.view_embeddings
    view_similarities = views @ embedding
    trained_views = l2_normalize(views[:, :TRAINED_EMBEDDING_DIM])
    trained_similarities = trained_views @ l2_normalize(embedding[:TRAINED_EMBEDDING_DIM])
    color_similarities = descriptor.color_histograms @ pool_color_histogram(frame.features, proposal.mask_fraction**2)
    prototype_similarities = frame.patches[proposal.inside_indices] @ descriptor.template[PROTOTYPE_ROWS].T
    centroid, discriminant, prototype, negative, discriminant_margin, prototype_margin = proposal.pool_values(
        similarity_maps
    )
    return ScoreFeatures(
        max_view_similarity=view_similarities.max(),
        predicted_iou=proposal.predicted_iou,
        log_predicted_iou=np.log(proposal.predicted_iou),
        mean_view_similarity=view_similarities.mean(),
        view_consistency=(views @ descriptor.template[CENTROID_ROW]).mean(),
        prototype_coverage=prototype_similarities.max(0).mean(),
        objectness=frame.compute_objectness(proposal),
        log_area=np.log1p(proposal.mask_fraction.sum()) / LOG_AREA_DIVISOR,
        centroid_similarity=centroid,
        discriminant_response=discriminant,
        prototype_similarity=prototype,
        negative_prototype_similarity=negative,
        discriminant_competitor_margin=discriminant_margin,
        prototype_competitor_margin=prototype_margin,
        max_trained_similarity=trained_similarities.max(),
        max_color_similarity=color_similarities.max(),
        mean_color_similarity=color_similarities.mean(),
    )


def add_competition_features(
    candidates: Sequence[Candidate], objects: Sequence[IndexedObject], index_prototypes: np.ndarray
) -> list[Candidate]:
    """Return the candidates with their last six features set. `index_prototypes` is (objects, 3, 512) float32."""
    if not candidates:
        return []
    candidate_objects = [candidate.indexed_object for candidate in candidates]
    candidate_boxes = np.array([candidate.proposal.box for candidate in candidates])
    object_ids = np.array([item.label.id for item in candidate_objects])
    is_same_object = object_ids[:, None] == object_ids
    is_overlapping = boxes.compute_iou(candidate_boxes[:, None], candidate_boxes) > COMPETITOR_IOU_THRESHOLD
    is_competitor = is_overlapping & _compute_competitor_matrix(candidate_objects, candidate_objects)

    similarities = np.array([candidate.score_features.max_view_similarity for candidate in candidates], float)
    predicted_ious = np.array([candidate.score_features.predicted_iou for candidate in candidates], float)
    similarity_margins = _compute_competitor_margins(similarities, is_competitor, COMPETITOR_SIMILARITY_MARGIN)
    predicted_iou_margins = _compute_competitor_margins(predicted_ious, is_competitor, COMPETITOR_PREDICTED_IOU_MARGIN)
    similarity_gaps = _compute_masked_max(similarities, is_same_object) - similarities
    predicted_iou_gaps = _compute_masked_max(predicted_ious, is_same_object) - predicted_ious

    embeddings = np.array([candidate.embedding for candidate in candidates])
    object_similarities = (index_prototypes @ embeddings.T).max(1).T
    object_similarities[~_compute_competitor_matrix(candidate_objects, objects)] = 0
    padded = np.pad(object_similarities, ((0, 0), (0, TOP_SIMILARITY_COUNT)))
    top_similarities = np.sort(padded)[:, -TOP_SIMILARITY_COUNT:]
    mean_top_similarities = top_similarities.mean(1)

    results = []
    for index, candidate in enumerate(candidates):
        score_features = candidate.score_features._replace(
            similarity_competitor_margin=similarity_margins[index],
            predicted_iou_competitor_margin=predicted_iou_margins[index],
            similarity_gap=similarity_gaps[index],
            predicted_iou_gap=predicted_iou_gaps[index],
            max_other_object_similarity=top_similarities[index, -1],
            mean_other_object_similarity=mean_top_similarities[index],
        )
        results.append(replace(candidate, score_features=score_features))
    return results


def compute_taught_mask(objects: Sequence[IndexedObject]) -> np.ndarray:
    return np.array([item.label.kind == "taught" for item in objects], bool)


def _compute_competitor_matrix(objects: Sequence[IndexedObject], others: Sequence[IndexedObject]) -> np.ndarray:
    """Return (objects, others) booleans. A discovered object may be a view of a taught one, so it cannot lower that."""
    is_different = np.not_equal.outer([item.label.id for item in objects], [item.label.id for item in others])
    is_exempt = compute_taught_mask(objects)[:, None] & ~compute_taught_mask(others)
    return is_different & ~is_exempt


def _compute_competitor_margins(values: np.ndarray, is_competitor: np.ndarray, margin: float) -> np.ndarray:
    """Return max(0, best competitor's value - own value + margin), or 0 for a candidate without competitors."""
    hinges = np.maximum(_compute_masked_max(values, is_competitor) - values + margin, 0)
    return np.where(is_competitor.any(1), hinges, 0)


def _compute_masked_max(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return the maximum of `values` for each row of `mask`, with excluded values counted as 0."""
    return np.where(mask, values, 0).max(1)
