"""Dual Memory's offline schedule: clusters the unknown regions of a set of images, validating on alternate halves."""

import numpy as np

from insitu_ros.store.discovery.online_clustering import WorkingMemory
from insitu_ros.store.prototypes.template import l2_normalize

UNASSIGNED = -1
MIN_IMAGE_COUNT = 3  # in which a cluster must have a region
ASSIGNMENT_SIMILARITY_THRESHOLD = 0.33  # cosine of a region with its centroid


def cluster_embeddings(
    embeddings: np.ndarray, image_indices: np.ndarray, moments: np.ndarray, round_count: int = 4
) -> np.ndarray:
    """Return a cluster index, or `UNASSIGNED`, for each of `embeddings`, (regions, 512).

    `image_indices` gives each region's image. In each round, a working memory clusters the unassigned regions of the
    even images, or of the odd ones. A cluster is confirmed, and enters the paper's semantic memory, only if it also
    has members in the other half, where a chance similarity is unlikely to repeat.
    """
    assignments = np.full(len(embeddings), UNASSIGNED)
    confirmed_centroids = np.zeros((0, len(moments)), np.float32)
    for round_index in range(round_count):
        working_memory = WorkingMemory[int](moments, max_member_count=len(embeddings))
        vectors = working_memory.whiten(embeddings)
        is_in_half = image_indices % 2 == round_index % 2
        for index in np.flatnonzero(is_in_half & (assignments == UNASSIGNED)).tolist():
            working_memory.add_embedding(embeddings[index], int(image_indices[index]), index, prefer_same_source=False)
        working_memory.merge_clusters()

        proposed_centroids = np.vstack([confirmed_centroids, *(item.centroid for item in working_memory.clusters)])
        assignments = _assign_to_centroids(vectors, proposed_centroids)
        confirmed = []
        for cluster_index in range(len(proposed_centroids)):
            is_member = assignments == cluster_index
            if (is_member & ~is_in_half).any() and len(set(image_indices[is_member])) >= MIN_IMAGE_COUNT:
                confirmed.append(l2_normalize(vectors[is_member].sum(0)))
        confirmed_centroids = np.array(confirmed, np.float32).reshape(-1, len(moments))
        assignments = _assign_to_centroids(vectors, confirmed_centroids)
    return assignments


def _assign_to_centroids(vectors: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    """The paper's refinement step: each region goes to its nearest centroid, if that is near enough."""
    if not len(centroids):
        return np.full(len(vectors), UNASSIGNED)
    similarities = (vectors @ centroids.T).astype(float)
    return np.where(similarities.max(1) > ASSIGNMENT_SIMILARITY_THRESHOLD, similarities.argmax(1), UNASSIGNED)
