"""Results as Markdown tables and as CSV."""

import csv
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from scipy.stats import sem

from insitu_train.experiments.protocol.scoring import Score

Results = Mapping[str, Sequence[Sequence[Score]]]  # by method, then by seed; every run lists its scores in one order


def format_accuracy(accuracies: Sequence[float]) -> str:
    """Return the mean, with its standard error if there is more than one value."""
    if len(accuracies) == 1:
        return f"{accuracies[0]:.1f}"
    return f"{np.mean(accuracies):.1f} ± {sem(accuracies):.1f}"


def format_markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    separator = ["---"] * len(header)
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, separator, *rows])


def format_method_comparison(results: Results) -> str:
    """Return a table for each classifier, with a row for each method and the unfiltered columns first."""
    first_run = next(iter(results.values()))[0]
    tables = []
    for classifier in dict.fromkeys(score.classifier for score in first_run):
        score_indices = [index for index, score in enumerate(first_run) if score.classifier == classifier]
        score_indices.sort(key=lambda index: first_run[index].filtered)
        header = ["Method", *(_format_column_title(first_run[index]) for index in score_indices)]
        rows = []
        for method_name, runs in results.items():
            cells = [format_accuracy([run[index].accuracy for run in runs]) for index in score_indices]
            rows.append([method_name, *cells])
        tables.append(f"Top-1 accuracy (%) by {classifier}\n\n{format_markdown_table(header, rows)}")
    return "\n".join(tables)


def _format_column_title(score: Score) -> str:
    title = score.objects.title()
    return f"{title}, filtered" if score.filtered else title


def write_csv(results: Results, first_seed: int, path: Path) -> None:
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["method", "seed", *Score._fields])
        for method_name, runs in results.items():
            for seed, scores in enumerate(runs, first_seed):
                writer.writerows([method_name, seed, *score] for score in scores)
