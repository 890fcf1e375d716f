"""The object discovery metrics of Dual Memory (Rambhatla, Chellappa and Shrivastava, ICCV 2021)."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

MAJORITY_PURITY = 0.5  # a class counts as discovered if it makes up more than this fraction of some cluster
NOISE_LABEL = -1  # scikit-learn's label for a sample in no cluster


@dataclass(frozen=True)
class Discovery:
    """A purity-coverage curve, whose k-th point is for the k purest clusters. The field names are `--json` keys."""

    purity: list[float]  # the mean purity of those clusters, from 0 to 1
    coverage: list[float]  # the fraction of ground-truth instances that they cover
    area: float  # under the curve
    objects: int  # the number of classes that are the majority of some cluster


class _Region(NamedTuple):
    label: Hashable  # the ground-truth class
    instance: Hashable  # the ground-truth box


class _ClusterSummary(NamedTuple):
    purity: float
    dominant_label: Hashable
    instances: set[Hashable]


def purity_against_coverage(
    clusters: Iterable[Hashable],
    truths: Iterable[Hashable],
    instances: Iterable[Hashable] | None = None,
    total: int | None = None,
    smallest: int = 5,
) -> Discovery:
    """Score a clustering of regions. The iterables have one item per region.

    Args:
        clusters: Cluster ids. None or -1 is a region in no cluster.
        truths: Ground-truth classes. None or -1 is background.
        instances: Ids of the ground-truth boxes, if several regions can lie on one. By default all are distinct.
        total: The number of ground-truth boxes, if some have no region.
        smallest: The minimum cluster size. The paper drops small clusters, since a singleton is always pure.
    """
    if instances is None:
        instances = itertools.count()
    regions_by_cluster: dict[Hashable, list[_Region]] = defaultdict(list)
    foreground_instances = set()
    for (cluster, label), instance in zip(zip(clusters, truths, strict=True), instances):
        regions_by_cluster[cluster].append(_Region(label, instance))
        if _is_assigned(label):
            foreground_instances.add(instance)
    instance_count = len(foreground_instances) if total is None else total

    summaries = [
        _summarize_cluster(regions)
        for cluster, regions in regions_by_cluster.items()
        if _is_assigned(cluster) and len(regions) >= smallest
    ]
    summaries.sort(key=lambda summary: (-summary.purity, -len(summary.instances)))
    return _compute_curve(summaries, max(instance_count, 1))


def _is_assigned(label: Hashable) -> bool:
    return label is not None and label != NOISE_LABEL


def _summarize_cluster(regions: list[_Region]) -> _ClusterSummary:
    """Background regions lower the purity, and are never the dominant class."""
    foreground = [region for region in regions if _is_assigned(region.label)]
    if not foreground:
        return _ClusterSummary(purity=0.0, dominant_label=None, instances=set())
    dominant_label, dominant_count = Counter(region.label for region in foreground).most_common(1)[0]
    return _ClusterSummary(dominant_count / len(regions), dominant_label, {region.instance for region in foreground})


def _compute_curve(summaries: list[_ClusterSummary], instance_count: int) -> Discovery:
    """Accumulate clusters in the order given, which is by descending purity."""
    covered_instances: set[Hashable] = set()
    mean_purities = []
    coverages = []
    purity_sum = 0.0
    area = 0.0
    for cluster_count, summary in enumerate(summaries, start=1):
        purity_sum += summary.purity
        mean_purity = purity_sum / cluster_count
        area += mean_purity * len(summary.instances - covered_instances) / instance_count
        covered_instances |= summary.instances
        mean_purities.append(mean_purity)
        coverages.append(len(covered_instances) / instance_count)
    discovered_labels = {summary.dominant_label for summary in summaries if summary.purity > MAJORITY_PURITY}
    return Discovery(mean_purities, coverages, area, len(discovered_labels))
