"""The evaluation report. Ratios are from 0 to 1, and the dataclasses' field names are the keys of `--json`."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from statistics import fmean

from insitu_ros.evaluation.average_precision import ImageResult, Prediction, compute_average_precision
from insitu_ros.evaluation.discovery import Discovery, purity_against_coverage
from insitu_ros.evaluation.matching import MATCH_IOU_THRESHOLD, compute_iou_matrix, match_predictions

CLOSE_CALL_SCORE_MARGIN = 0.2  # a true positive with a smaller lead over its runner-up is reported as a close call

# Counts by (ground-truth name, predicted name). None is the background in the first, and a miss in the second.
ConfusionCounts = Counter[tuple[str | None, str | None]]
PairCounts = Counter[frozenset[str]]  # counts by unordered pair of names


@dataclass(frozen=True)
class Metrics:
    """The metrics of one object or of all. A ratio is None if its denominator is zero."""

    labelled: int  # the number of annotations that are not ignored
    ap50: float | None
    ap: float | None
    precision: float | None
    recall: float | None


@dataclass(frozen=True)
class ConfusedPair:
    names: tuple[str, str]
    mistakes: int  # misclassifications in either direction
    close_calls: int


@dataclass(frozen=True)
class Report:
    pictures: int  # the number of images
    overall: Metrics  # AP is macro-averaged over objects; precision and recall are micro-averaged
    objects: dict[str, Metrics]
    untaught: list[str]  # ground-truth names that no taught object has
    confusion: list[tuple[str | None, str | None, int]]  # the keys of ConfusionCounts with their counts, descending
    mix_ups: list[ConfusedPair]  # most confused first
    discovery: Discovery | None  # None if the memory has no discovered objects


def compute_report(
    results: Sequence[ImageResult], taught_names: Sequence[str], discovered_names: Collection[str], min_score: float
) -> Report:
    """AP uses every prediction. The other metrics use those that score `min_score` or more, as a user would get."""
    taught_name_set = set(taught_names)
    confusion, close_calls = _count_outcomes(results, taught_name_set, min_score)
    annotation_counts: Counter[str | None] = Counter()
    prediction_counts: Counter[str | None] = Counter()
    for (true_name, predicted_name), count in confusion.items():
        annotation_counts[true_name] += count
        prediction_counts[predicted_name] += count
    evaluated_names = [name for name in taught_names if annotation_counts[name] or prediction_counts[name]]
    average_precisions = compute_average_precision(results, evaluated_names)

    def compute_metrics(names: Sequence[str]) -> Metrics:
        true_positive_count = sum(confusion[name, name] for name in names)
        annotation_count = sum(annotation_counts[name] for name in names)
        prediction_count = sum(prediction_counts[name] for name in names)
        per_object = [average_precisions[name] for name in names if name in average_precisions]
        return Metrics(
            labelled=annotation_count,
            ap50=fmean(value.ap50 for value in per_object) if per_object else None,
            ap=fmean(value.ap for value in per_object) if per_object else None,
            precision=true_positive_count / prediction_count if prediction_count else None,
            recall=true_positive_count / annotation_count if annotation_count else None,
        )

    discovery = None
    if discovered_names:
        discovery = _evaluate_discovery(results, taught_name_set, discovered_names, min_score)
    return Report(
        pictures=len(results),
        overall=compute_metrics(evaluated_names),
        objects={name: compute_metrics([name]) for name in evaluated_names},
        untaught=sorted(name for name in annotation_counts if name is not None and name not in taught_name_set),
        confusion=[(*names, count) for names, count in confusion.most_common()],
        mix_ups=_rank_confused_pairs(confusion, close_calls),
        discovery=discovery,
    )


def _select_predictions(result: ImageResult, names: Collection[str], min_score: float) -> list[Prediction]:
    return [
        prediction for prediction in result.predictions if prediction.name in names and prediction.score >= min_score
    ]


def _count_outcomes(
    results: Sequence[ImageResult], taught_names: set[str], min_score: float
) -> tuple[ConfusionCounts, PairCounts]:
    """Return the confusion matrix, and the close calls between each true positive and its runner-up."""
    confusion: ConfusionCounts = Counter()
    close_calls: PairCounts = Counter()
    for result in results:
        predictions = _select_predictions(result, taught_names, min_score)
        for annotation, prediction in match_predictions(predictions, result.ground_truth):
            true_name = annotation.name if annotation else None
            predicted_name = prediction.name if prediction else None
            confusion[true_name, predicted_name] += 1
            if prediction is None or predicted_name != true_name:
                continue
            if prediction.runner_up and prediction.score - prediction.runner_up_score < CLOSE_CALL_SCORE_MARGIN:
                close_calls[frozenset((prediction.name, prediction.runner_up))] += 1
    return confusion, close_calls


def _rank_confused_pairs(confusion: ConfusionCounts, close_calls: PairCounts) -> list[ConfusedPair]:
    mistakes: PairCounts = Counter()
    for (true_name, predicted_name), count in confusion.items():
        if true_name and predicted_name and true_name != predicted_name:
            mistakes[frozenset((true_name, predicted_name))] += count
    pairs = [
        ConfusedPair((min(names), max(names)), mistakes[names], close_calls[names])
        for names in mistakes.keys() | close_calls.keys()
    ]
    return sorted(pairs, key=lambda pair: (-pair.mistakes, -pair.close_calls, pair.names))


def _evaluate_discovery(
    results: Sequence[ImageResult], taught_names: set[str], discovered_names: Collection[str], min_score: float
) -> Discovery:
    """Treat each discovered object's detections as a cluster, and score the clusters on the untaught annotations."""
    clusters = []
    true_names = []
    instances = []
    instance_count = 0
    for image_index, result in enumerate(results):
        ground_truth = [
            annotation
            for annotation in result.ground_truth
            if annotation.name not in taught_names and not annotation.ignore
        ]
        predictions = _select_predictions(result, discovered_names, min_score)
        instance_count += len(ground_truth)
        for prediction, ious in zip(predictions, compute_iou_matrix(predictions, ground_truth), strict=True):
            annotation_index = int(ious.argmax()) if ious.max(initial=0) >= MATCH_IOU_THRESHOLD else None
            clusters.append(prediction.name)
            true_names.append(None if annotation_index is None else ground_truth[annotation_index].name)
            instances.append((image_index, annotation_index))
    return purity_against_coverage(clusters, true_names, instances, instance_count)
