"""Dual Memory: unknown regions are clustered in a working memory, and clusters that recur become objects."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from insitu_ros.errors import StorageError
from insitu_ros.network.checkpoint import Checkpoint
from insitu_ros.records import Entry
from insitu_ros.stage_records import BufferedFrame, Label, Match, TrackSummary
from insitu_ros.store.descriptor_cache import DescriptorCache
from insitu_ros.store.discovery.offline_clustering import cluster_embeddings
from insitu_ros.store.discovery.online_clustering import MERGE_SIMILARITY_THRESHOLD, Cluster, WorkingMemory
from insitu_ros.store.persistence.database import Database
from insitu_ros.store.persistence.keyframe import Keyframe

# Which regions are clustered.
MIN_OBJECTNESS = 0.5
MIN_HIT_COUNT = 2  # a track's first match may be spurious
MIN_BOX_SIZE_PIXELS = 16  # of the longer side
MIN_BORDER_DISTANCE = 0.01  # in fractions of the crop; a box that is closer is truncated by the frame's edge
MAX_TAUGHT_SCORE = 0.4  # from this score on, a region is more likely that taught object than a new one
MAX_OFFLINE_REGION_COUNT = 10_000  # past this, offline discovery subsamples its images

# A cluster becomes an object with either of these.
PROMOTION_VIEW_COUNT = 3
PROMOTION_SOURCE_COUNT = 3  # separate tracks
MERGE_CANDIDATE_COUNT = 4  # retrieved objects that a cluster is compared with before it becomes a new one

# How a discovered object grows.
MAX_KEYFRAME_COUNT = 16
MAX_OFFLINE_KEYFRAME_COUNT = 8  # leaves room for live views
NEW_VIEW_SIMILARITY = 0.8  # a view is added if its cosine with every stored one is lower
KEYFRAME_BATCH_SIZE = 2  # added at a time, since each change recomputes the descriptor


class _Region(NamedTuple):
    image_index: int
    embedding: np.ndarray
    crop: Keyframe


class Discoverer:
    """Never changes a taught object. Of the working memory only centroids are saved, no images. Not thread-safe."""

    def __init__(self, database: Database, cache: DescriptorCache, checkpoint: Checkpoint) -> None:
        self._database = database
        self._cache = cache
        self._fingerprint = checkpoint.fingerprint
        self._moments = checkpoint.weights.get("patch_moments", np.zeros((0, 0), np.float32))
        self._working_memory = WorkingMemory[Keyframe](self._moments)
        self._has_unsaved_clusters = False
        self._pending_keyframes: dict[int, list[Keyframe]] = {}  # by object id
        self._recently_seen_ids: dict[int, None] = {}  # an ordered set of discovered objects, the latest last
        self._load_working_memory()

    def add_track_view(self, summary: TrackSummary, crop: Keyframe, max_object_count: int) -> None:
        """Process a new view of a track. At most `max_object_count` discovered objects are kept."""
        match = summary.match
        label = summary.label
        if summary.hit_count < MIN_HIT_COUNT or not _is_clear_view(match, crop):
            return
        if label and label.kind == "discovered":
            self._mark_seen(label.id)
            self._add_view_to_object(label, match.embedding, crop)
        elif label is None and not _may_be_taught(match):
            self._working_memory.add_embedding(match.embedding, summary.track_id, crop)
            self._working_memory.merge_clusters()
            self._has_unsaved_clusters = True
            cluster = self._working_memory.clusters[-1]
            if len(cluster.members) >= PROMOTION_VIEW_COUNT or cluster.source_count >= PROMOTION_SOURCE_COUNT:
                self._working_memory.clusters.remove(cluster)
                try:
                    self._promote_cluster(cluster, max_object_count)
                except StorageError:  # keep the cluster, so that its next view tries again
                    self._working_memory.clusters.append(cluster)
                    self._has_unsaved_clusters = True
                    raise

    def discover_offline(
        self, images: Iterable[tuple[BufferedFrame, Sequence[Match]]], max_object_count: int, min_score: float
    ) -> list[Entry]:
        """Discover objects in unordered images. Return the objects that were created or extended."""
        regions = _collect_unknown_regions(images, min_score)
        if not regions:
            return []
        embeddings = np.array([region.embedding for region in regions])
        _, image_indices = np.unique([region.image_index for region in regions], return_inverse=True)
        assignments = cluster_embeddings(embeddings, image_indices, self._moments)
        entries = {}
        for cluster_index, size in Counter(assignments[assignments >= 0].tolist()).most_common(max_object_count):
            members = np.flatnonzero(assignments == cluster_index)
            crops = [regions[index].crop for index in members[:: math.ceil(size / MAX_OFFLINE_KEYFRAME_COUNT)]]
            cluster = Cluster(self._working_memory.whiten(embeddings[members]).sum(0), members=crops)
            if entry := self._promote_cluster(cluster, max_object_count):
                entries[entry.id] = entry
        return list(entries.values())

    def save_working_memory(self) -> None:
        if not self._has_unsaved_clusters:
            return
        clusters = self._working_memory.clusters
        arrays: dict[str, np.ndarray] = {
            "totals": np.array([cluster.embedding_sum for cluster in clusters], np.float32),
            "counts": np.array([(cluster.count, cluster.source_count) for cluster in clusters], np.int64),
        }
        self._database.save_working_memory(self._fingerprint, save(arrays) if clusters else None)
        self._has_unsaved_clusters = False

    def _load_working_memory(self) -> None:
        with suppress(SafetensorError):  # missing or damaged: the clusters form again
            arrays = load(self._database.read_working_memory(self._fingerprint) or b"")
            self._working_memory.clusters = [
                Cluster(embedding_sum, count, source_count)
                for embedding_sum, (count, source_count) in zip(
                    arrays["totals"], arrays["counts"].tolist(), strict=True
                )
            ]

    def _promote_cluster(self, cluster: Cluster[Keyframe], max_object_count: int) -> Entry | None:
        """Store the cluster as a new object, or add its views to the object that it matches."""
        query = self._working_memory.unwhiten(cluster.centroid)[None]
        neighbors = self._cache.snapshot.index.search_top_k(query, MERGE_CANDIDATE_COUNT)
        similarities = [
            (self._working_memory.whiten(neighbor.descriptor.index_prototypes) @ cluster.centroid).max()
            for neighbor in neighbors
        ]
        with self._database.transaction(write=True):
            self.save_working_memory()
            if max(similarities, default=0) >= MERGE_SIMILARITY_THRESHOLD:
                return self._extend_object(neighbors[int(np.argmax(similarities))].label, cluster.members)
            self._evict_objects(max_object_count - 1)
            entry = self._database.add_keyframes(None, cluster.members[:MAX_KEYFRAME_COUNT], "discovered")
        self._mark_seen(entry.id)
        return entry

    def _evict_objects(self, remaining_count: int) -> None:
        """Delete the least recently seen discovered objects, until `remaining_count` are left."""
        recency = {object_id: rank for rank, object_id in enumerate(self._recently_seen_ids)}
        entries = [entry for entry in self._database.list_entries() if entry.kind == "discovered"]
        entries.sort(key=lambda entry: (recency.get(entry.id, -1), entry.last_seen or 0))
        for entry in entries[: max(0, len(entries) - remaining_count)]:
            self._database.delete_object(entry.name)
            self._recently_seen_ids.pop(entry.id, None)

    def _mark_seen(self, object_id: int) -> None:
        self._recently_seen_ids.pop(object_id, None)
        self._recently_seen_ids[object_id] = None

    def _add_view_to_object(self, label: Label, embedding: np.ndarray, crop: Keyframe) -> None:
        indexed = self._cache.snapshot.index.objects.get(label.id)
        if indexed is None:
            return
        stored_embeddings = indexed.descriptor.view_embeddings
        if len(stored_embeddings) >= MAX_KEYFRAME_COUNT or (stored_embeddings @ embedding).max() >= NEW_VIEW_SIMILARITY:
            return
        self._pending_keyframes.setdefault(label.id, []).append(crop)
        if len(self._pending_keyframes[label.id]) >= KEYFRAME_BATCH_SIZE:
            self._extend_object(label, self._pending_keyframes.pop(label.id))

    def _extend_object(self, label: Label, keyframes: list[Keyframe]) -> Entry | None:
        """Add keyframes to the object, if it is still a discovered one and has room."""
        with self._database.transaction(write=True):
            entry = self._database.find_entry(label.name)
            if entry and entry.id == label.id and entry.kind == "discovered" and entry.views < MAX_KEYFRAME_COUNT:
                free_count = MAX_KEYFRAME_COUNT - entry.views
                return self._database.add_keyframes(entry.name, keyframes[:free_count], "discovered")
        return None


def _collect_unknown_regions(
    images: Iterable[tuple[BufferedFrame, Sequence[Match]]], min_score: float
) -> list[_Region]:
    regions: list[_Region] = []
    stride = 1
    for image_index, (frame, matches) in enumerate(images):
        if image_index % stride:
            continue
        for match in matches:
            if _may_be_taught(match) or any(score >= min_score for _, score in match.candidates):
                continue
            crop = Keyframe.from_crop(frame, match)
            if _is_clear_view(match, crop):
                regions.append(_Region(image_index, match.embedding, crop))
        if len(regions) > MAX_OFFLINE_REGION_COUNT:
            stride *= 2
            regions = [region for region in regions if region.image_index % stride == 0]
    return regions


def _may_be_taught(match: Match) -> bool:
    return any(label.kind == "taught" and score >= MAX_TAUGHT_SCORE for label, score in match.candidates)


def _is_clear_view(match: Match, crop: Keyframe) -> bool:
    """Return whether the region is a confident object that the edge of the frame does not truncate."""
    left, top, right, bottom = crop.compute_normalized_box()
    return (
        match.objectness >= MIN_OBJECTNESS
        and max(match.box[2:]) >= MIN_BOX_SIZE_PIXELS
        and min(left, top, 1 - right, 1 - bottom) > MIN_BORDER_DISTANCE
    )
