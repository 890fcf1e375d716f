"""Online and offline clustering, on recorded embeddings and on unit vectors with chosen angles."""

import numpy as np
import pytest

from insitu_ros.store.discovery.offline_clustering import UNASSIGNED, cluster_embeddings
from insitu_ros.store.discovery.online_clustering import MAX_CLUSTER_COUNT, Cluster, WorkingMemory

AXES = np.eye(4, dtype=np.float32)  # as moments, these make whitening the identity


def make_vector(cosine):
    """Return a unit vector with that cosine to the first axis."""
    return np.array([cosine, np.sqrt(1 - cosine**2), 0, 0], np.float32)


def get_members(memory):
    return [cluster.members for cluster in memory.clusters]


@pytest.fixture(scope="module")
def embeddings(masked_views):
    """Three views of each of three objects, by name."""
    return {name: [view.pool_embedding() for view in views] for name, views in masked_views.items()}


def test_whitening_matches_its_definition_and_is_invertible(moments, embeddings):
    memory = WorkingMemory(moments)
    first, second, _ = embeddings["red mug"]
    precision = np.linalg.inv(moments + 30 * np.trace(moments) / 512 * np.eye(512))
    expected = first @ precision @ second / np.sqrt((first @ precision @ first) * (second @ precision @ second))
    assert memory.whiten(first) @ memory.whiten(second) == pytest.approx(expected, abs=1e-4)
    assert memory.unwhiten(memory.whiten(first)) == pytest.approx(first, abs=1e-4)


def test_recorded_views_form_one_online_cluster_for_each_object(moments, embeddings):
    memory = WorkingMemory(moments)
    for index in range(3):
        for name, views in embeddings.items():
            memory.add_embedding(views[index], source=index, member=name, prefer_same_source=False)
            memory.merge_clusters()
    assert get_members(memory) == [[name] * 3 for name in embeddings]
    assert [(cluster.count, cluster.source_count) for cluster in memory.clusters] == [(3, 3)] * 3


@pytest.mark.parametrize(
    ("cosine", "source", "prefer_same_source", "expected_count"),
    [(0.56, "b", True, 1), (0.54, "b", True, 2), (0.26, "a", True, 1), (0.24, "a", True, 2), (0.54, "a", False, 2)],
)
def test_the_join_threshold_is_lower_within_a_source(cosine, source, prefer_same_source, expected_count):
    memory = WorkingMemory(AXES)
    memory.add_embedding(AXES[0], "a", 0)
    memory.add_embedding(make_vector(cosine), source, 1, prefer_same_source)
    assert len(memory.clusters) == expected_count


def test_an_updated_cluster_moves_to_the_end_and_keeps_its_latest_members():
    memory = WorkingMemory(AXES, max_member_count=2)
    for member, axis in enumerate([0, 0, 1, 0]):
        cluster = memory.add_embedding(AXES[axis], source=axis, member=member)
    assert get_members(memory) == [[2], [1, 3]]
    assert cluster is memory.clusters[-1]
    assert (cluster.count, cluster.source_count) == (3, 1)
    assert cluster.embedding_sum == pytest.approx(3 * memory.whiten(AXES[0]))


def test_a_full_memory_evicts_the_smallest_cluster_of_the_older_half():
    memory = WorkingMemory(AXES)
    memory.clusters = [Cluster(memory.whiten(AXES[0]), 5, members=[index]) for index in range(MAX_CLUSTER_COUNT)]
    memory.clusters[7].count = 2
    memory.clusters[-1].count = 1
    memory.add_embedding(AXES[1], "a", "new")
    assert get_members(memory) == [[index] for index in range(MAX_CLUSTER_COUNT) if index != 7] + [["new"]]


def test_merging_counts_a_common_source_once():
    memory = WorkingMemory(AXES)
    memory.clusters = [
        Cluster(2 * AXES[0], 2, 2, ["a1", "b1"], {"a", "b"}),
        Cluster(AXES[2], 1, 1, ["d1"], {"d"}),
        Cluster(2 * make_vector(0.61), 2, 2, ["b2", "c1"], {"b", "c"}),
    ]
    memory.merge_clusters()
    assert get_members(memory) == [["d1"], ["a1", "b1", "b2", "c1"]]
    merged = memory.clusters[1]
    assert (merged.count, merged.source_count, merged.sources) == (4, 3, {"a", "b", "c"})
    assert merged.embedding_sum == pytest.approx(2 * AXES[0] + 2 * make_vector(0.61))


def test_clusters_below_the_merge_threshold_stay_apart():
    memory = WorkingMemory(AXES)
    memory.clusters = [Cluster(AXES[0]), Cluster(make_vector(0.59))]
    memory.merge_clusters()
    assert len(memory.clusters) == 2


def test_recorded_views_form_one_offline_cluster_for_each_object(moments, embeddings, clutter):
    background = clutter.patches[0]
    regions = np.vstack([*embeddings.values(), background])
    assignments = cluster_embeddings(regions, np.array([0, 1, 2] * 3 + [0]), moments)
    assert assignments.tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2, UNASSIGNED]


@pytest.mark.parametrize(
    ("image_indices", "expected"),
    [([0, 1, 2], 0), ([1, 3, 4], 0), ([0, 2, 4], UNASSIGNED), ([1, 3, 5], UNASSIGNED), ([0, 0, 1], UNASSIGNED)],
)
def test_an_offline_cluster_needs_three_images_from_both_halves(image_indices, expected):
    assert cluster_embeddings(AXES[[0, 0, 0]], np.array(image_indices), AXES).tolist() == [expected] * 3
