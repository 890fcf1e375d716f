import numpy as np
import pytest

from insitu_ros.evaluation.discovery import purity_against_coverage


def test_curve_matches_a_worked_example():
    # Cluster 0 is 3/4 "a"; cluster 1 is pure "b"; cluster 2 is background; one "c" is in no cluster.
    clusters = [0, 0, 0, 0, 1, 1, 2, 2, None]
    true_labels = ["a", "a", "a", "b", "b", "b", None, None, "c"]
    discovery = purity_against_coverage(clusters, true_labels, smallest=2)
    assert discovery.purity == pytest.approx([1, 1.75 / 2, 1.75 / 3])
    assert discovery.coverage == pytest.approx([2 / 7, 6 / 7, 6 / 7])
    assert discovery.area == pytest.approx(2 / 7 + 1.75 / 2 * 4 / 7)
    assert discovery.objects == 2


def test_area_ranks_perfect_merged_and_degenerate_clusterings():
    true_labels = np.repeat(np.arange(4), 10)
    assert purity_against_coverage(true_labels + 7, true_labels).area == pytest.approx(1)
    assert purity_against_coverage(np.zeros(40, int), true_labels).area == pytest.approx(0.25)
    assert purity_against_coverage(np.arange(40), true_labels).area == 0  # singleton clusters are dropped
    assert purity_against_coverage(np.full(40, -1), true_labels).area == 0


def test_several_regions_on_one_box_cover_it_once():
    assert purity_against_coverage([0] * 6, ["a"] * 6, instances=[1, 1, 1, 2, 2, 2], total=8).coverage == [0.25]
