"""Compares offline discovery with K-means and FINCH, on the same class-agnostic proposals."""

from collections.abc import Iterator

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components
from sklearn.cluster import KMeans

from insitu_ros.evaluation.discovery import purity_against_coverage
from insitu_ros.imaging.boxes import compute_iou
from insitu_ros.store.discovery.discoverer import MIN_OBJECTNESS
from insitu_ros.store.discovery.offline_clustering import cluster_embeddings
from insitu_ros.store.prototypes.template import l2_normalize
from insitu_train.detector.cache.episodes import Episode
from insitu_train.detector.cached_recognizer import CachedFeatureRecognizer
from insitu_train.rendering.instance_codes import NO_IDENTITY
from insitu_train.rendering.render import CLUTTER_SCENE_COUNT

MIN_MATCH_IOU = 0.5  # of a proposal that takes an instance's identity
KMEANS_RESTART_COUNT = 4


def generate_finch_partitions(vectors: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the cluster indices at each level of FINCH (Sarfraz et al. 2019), finest first.

    Each level links every cluster to its first neighbor by cosine, and merges the connected components.
    """
    assignments = np.arange(len(vectors))
    cluster_count = len(vectors)
    while cluster_count > 1:
        cluster_indices = np.arange(cluster_count)
        means = l2_normalize(np.array([vectors[assignments == index].mean(0) for index in cluster_indices]))
        similarities = means @ means.T
        np.fill_diagonal(similarities, -np.inf)
        first_neighbors = similarities.argmax(1)
        links = csr_array((np.ones(cluster_count), (cluster_indices, first_neighbors)), similarities.shape)
        cluster_count, components = connected_components(links, directed=False)
        assignments = components[assignments]
        yield assignments


def compare_clustering_methods(
    recognizer: CachedFeatureRecognizer, episode: Episode
) -> dict[str, list[tuple[float, int]]]:
    """Return one row per method: the area under the purity-coverage curve in percent, and the objects discovered."""
    embeddings, scene_indices, identities = _collect_proposals(recognizer, episode)
    kmeans = KMeans(n_clusters=len(set(identities)), n_init=KMEANS_RESTART_COUNT, random_state=0)
    partitions_by_method = {
        "insitu discover": [cluster_embeddings(embeddings, scene_indices, recognizer.patch_moments)],
        "K-means": [kmeans.fit_predict(embeddings)],
        "FINCH, best level": list(generate_finch_partitions(embeddings)),
    }
    rows_by_method = {}
    for method, partitions in partitions_by_method.items():
        curves = [purity_against_coverage(partition.tolist(), identities.tolist()) for partition in partitions]
        rows_by_method[method] = [max((100 * curve.area, curve.objects) for curve in curves)]
    return rows_by_method


def _collect_proposals(
    recognizer: CachedFeatureRecognizer, episode: Episode
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the embedding, scene index and identity of each proposal in the clutter scenes that discovery accepts."""
    embeddings = []
    scene_indices = []
    identities = []
    for scene_index, frame in enumerate(recognizer.encode_episode(episode)[:CLUTTER_SCENE_COUNT]):
        boxes = episode.get_patch_boxes(scene_index)
        for proposal, embedding in zip(frame.class_agnostic_proposals, frame.proposal_embeddings, strict=True):
            if proposal.predicted_iou < MIN_OBJECTNESS:
                continue
            ious = compute_iou(boxes, proposal.box)
            is_matched = ious.max() >= MIN_MATCH_IOU
            embeddings.append(embedding)
            scene_indices.append(scene_index)
            identities.append(int(episode.code_identities[ious.argmax()]) if is_matched else NO_IDENTITY)
    return np.array(embeddings), np.array(scene_indices), np.array(identities)
