"""Dual Memory's working memory: online clustering of the regions that match no known object, in bounded space."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np

from insitu_ros.store.prototypes.template import l2_normalize

Member = TypeVar("Member")

MAX_CLUSTER_COUNT = 200
MAX_MEMBER_COUNT = 12  # the latest members that a cluster keeps
JOIN_SIMILARITY_THRESHOLD = 0.55  # cosine of a region with a centroid
MERGE_SIMILARITY_THRESHOLD = 0.6  # cosine of two centroids
SAME_SOURCE_BONUS = 0.3  # added to the cosine, since the views of one track are usually of one object
# Added to each eigenvalue, in multiples of their mean. The embedding is nearly white already, so only its strongest
# directions are damped.
WHITENING_SHRINKAGE = 30


@dataclass(eq=False)
class Cluster(Generic[Member]):
    embedding_sum: np.ndarray  # of the regions' whitened embeddings
    count: int = 0  # of regions
    source_count: int = 0  # of distinct tracks or photos
    members: list[Member] = field(default_factory=list)  # the caller's payloads, oldest first
    sources: set[Hashable] = field(default_factory=set)  # a bounded subset of those counted

    @property
    def centroid(self) -> np.ndarray:
        return l2_normalize(self.embedding_sum)


class WorkingMemory(Generic[Member]):
    """`moments`, (512, 512), are the background's second moments.

    Whitening by them keeps the components that are common to all regions from joining different objects.
    """

    def __init__(self, moments: np.ndarray, max_member_count: int = MAX_MEMBER_COUNT) -> None:
        eigenvalues, eigenvectors = np.linalg.eigh(moments)
        shrinkage = WHITENING_SHRINKAGE * eigenvalues.sum() / max(len(eigenvalues), 1)
        self._whitening = eigenvectors / np.sqrt(eigenvalues + shrinkage)
        self._max_member_count = max_member_count
        self.clusters: list[Cluster[Member]] = []  # least recently used first

    def whiten(self, embeddings: np.ndarray) -> np.ndarray:
        """Map unit embeddings, (..., 512), to unit vectors in the space of the centroids."""
        return l2_normalize(embeddings.astype(np.float32) @ self._whitening)

    def unwhiten(self, vector: np.ndarray) -> np.ndarray:
        """Invert `whiten` for one vector."""
        return l2_normalize(np.linalg.solve(self._whitening.T, vector))

    def add_embedding(
        self, embedding: np.ndarray, source: Hashable, member: Member, prefer_same_source: bool = True
    ) -> Cluster[Member]:
        """Add a region to the nearest cluster or to a new one, which becomes the last of `clusters`.

        `source` identifies the track or photo. Clear `prefer_same_source` if a source can hold several objects.
        """
        vector = self.whiten(embedding)
        similarities = []
        for cluster in self.clusters:
            bonus = SAME_SOURCE_BONUS if prefer_same_source and source in cluster.sources else 0.0
            similarities.append(cluster.centroid @ vector + bonus)
        if max(similarities, default=0) >= JOIN_SIMILARITY_THRESHOLD:
            cluster = self.clusters.pop(int(np.argmax(similarities)))
        else:
            cluster = Cluster(np.zeros_like(vector))

        cluster.embedding_sum = cluster.embedding_sum + vector
        cluster.count += 1
        if source not in cluster.sources:
            cluster.source_count += 1
        cluster.sources = {source, *list(cluster.sources)[: self._max_member_count]}
        cluster.members = [*cluster.members, member][-self._max_member_count :]

        if len(self.clusters) >= MAX_CLUSTER_COUNT:
            older_half = self.clusters[: MAX_CLUSTER_COUNT // 2]
            self.clusters.remove(min(older_half, key=lambda older: older.count))
        self.clusters.append(cluster)
        return cluster

    def merge_clusters(self) -> None:
        """Merge the closest pair into its more recently used cluster, until no pair reaches the threshold."""
        while len(self.clusters) > 1:
            centroids = np.array([cluster.centroid for cluster in self.clusters])
            similarities = np.triu(centroids @ centroids.T, 1)
            older_index, newer_index = np.unravel_index(similarities.argmax(), similarities.shape)
            if similarities[older_index, newer_index] < MERGE_SIMILARITY_THRESHOLD:
                return
            newer = self.clusters[newer_index]
            older = self.clusters.pop(older_index)
            newer.embedding_sum = newer.embedding_sum + older.embedding_sum
            newer.count += older.count
            newer.source_count += older.source_count - len(newer.sources & older.sources)
            newer.sources = newer.sources | older.sources
            newer.members = (older.members + newer.members)[-self._max_member_count :]
