"""Nearest-neighbor retrieval of objects by their prototypes."""

import copy
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import faiss
import numpy as np

from insitu_ros.network.features import EMBEDDING_DIM
from insitu_ros.stage_records import Label
from insitu_ros.store.prototypes.descriptor import INDEX_PROTOTYPE_COUNT, ObjectDescriptor

# The fraction of a query's best similarity that is subtracted from all of its results, so that one query with many
# near neighbors does not crowd out the best results of the others.
QUERY_NORMALIZATION_WEIGHT = 0.5


@dataclass(frozen=True)
class IndexedObject:
    label: Label
    descriptor: ObjectDescriptor


def search_index(index: faiss.Index, queries: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return inner products and ids, each (queries, at most `count`), best first."""
    faiss.omp_set_num_threads(1)  # applies to the calling thread only; a second pool would compete with the network's
    return index.search(np.ascontiguousarray(queries, np.float32), min(count, index.ntotal))


class PrototypeIndex:
    """Immutable, so any thread can search it without a lock."""

    def __init__(self, objects: Iterable[IndexedObject] = ()) -> None:
        self.objects = {indexed.label.id: indexed for indexed in objects}
        self._prototypes: faiss.Index = faiss.IndexIDMap(faiss.IndexFlatIP(EMBEDDING_DIM))
        self._add_prototypes(self.objects.values())

    def copy_with_changes(self, updated: Collection[IndexedObject], removed_ids: Collection[int]) -> "PrototypeIndex":
        """Return an index without `removed_ids`, and with `updated` added or replaced."""
        index = copy.copy(self)
        index.objects = {key: indexed for key, indexed in self.objects.items() if key not in removed_ids}
        index.objects |= {indexed.label.id: indexed for indexed in updated}
        index._prototypes = faiss.clone_index(self._prototypes)
        stale_ids = [*removed_ids, *(indexed.label.id for indexed in updated)]
        index._prototypes.remove_ids(faiss.IDSelectorBatch(np.array(stale_ids, np.int64)))
        index._add_prototypes(updated)
        return index

    def search_top_k(self, queries: np.ndarray, count: int) -> list[IndexedObject]:
        """Return the `count` objects most similar to any of the (queries, 512) embeddings, in order of id."""
        if not self._prototypes.ntotal:
            return []
        similarities, ids = search_index(self._prototypes, queries, INDEX_PROTOTYPE_COUNT * count)
        normalized = similarities - QUERY_NORMALIZATION_WEIGHT * similarities[:, :1]
        ranked_ids = ids.ravel()[np.argsort(-normalized.ravel(), kind="stable")]
        unique_ids = list(dict.fromkeys(ranked_ids.tolist()))
        return [self.objects[object_id] for object_id in sorted(unique_ids[:count])]

    def _add_prototypes(self, objects: Iterable[IndexedObject]) -> None:
        for indexed in objects:
            prototypes = indexed.descriptor.index_prototypes.astype(np.float32)
            self._prototypes.add_with_ids(prototypes, np.full(len(prototypes), indexed.label.id))
