"""The text that `insitu eval` prints without `--json`."""

from insitu_ros.cli.tables import format_table
from insitu_ros.evaluation.discovery import Discovery
from insitu_ros.evaluation.metrics import Metrics, Report

# These limits keep the text readable in a terminal. `--json` has everything.
MAX_CONFUSION_MATRIX_OBJECT_COUNT = 30
MAX_CONFUSED_PAIR_COUNT = 10
MAX_LISTED_NAME_COUNT = 12


def format_report(report: Report, min_score: float) -> str:
    sections = []
    if report.objects:
        sections.append(f"{report.pictures} images. Percentages, with precision and recall at a score of {min_score}.")
        sections.append(_format_metrics_table(report))
    if report.untaught:
        sections.append(f"Labels that name no taught object: {format_name_list(report.untaught)}.")
    if 0 < len(report.objects) <= MAX_CONFUSION_MATRIX_OBJECT_COUNT:
        sections.append(_format_confusion_matrix(report))
    if report.mix_ups:
        sections.append(_format_confused_pairs(report))
    if report.discovery:
        sections.append(_format_discovery(report.discovery))
    return "\n\n".join(sections)


def format_name_list(names: list[str]) -> str:
    items = [f'"{name}"' for name in names[:MAX_LISTED_NAME_COUNT]]
    if len(names) > MAX_LISTED_NAME_COUNT:
        items.append("...")
    return ", ".join(items) or "none"


def _format_metrics_table(report: Report) -> str:
    rows = [_build_metrics_row(name, metrics) for name, metrics in report.objects.items()]
    rows.append(_build_metrics_row("(all)", report.overall))
    return format_table(("OBJECT", "LABELS", "AP50", "AP", "PRECISION", "RECALL"), rows)


def _build_metrics_row(name: str, metrics: Metrics) -> list[object]:
    fractions = (metrics.ap50, metrics.ap, metrics.precision, metrics.recall)
    return [name, metrics.labelled, *map(_format_percentage, fractions)]


def _format_confusion_matrix(report: Report) -> str:
    """The label None is the background, and the prediction None is a miss. Columns are numbered to stay narrow."""
    counts = {(label, predicted_name): count for label, predicted_name, count in report.confusion}
    taught_names = list(report.objects)

    def build_row(title: str, label: str | None) -> list[object]:
        return [title, *(counts.get((label, predicted_name), ".") for predicted_name in [*taught_names, None])]

    rows = [build_row(f"{number} {name}", name) for number, name in enumerate(taught_names, start=1)]
    for label in report.untaught:
        if any((label, name) in counts for name in taught_names):
            rows.append(build_row(label, label))
    rows.append(build_row("(background)", None))
    header = ["", *(str(index + 1) for index in range(len(taught_names))), "(none)"]
    return "Confusion: a row for each label, a column for each prediction.\n" + format_table(header, rows)


def _format_confused_pairs(report: Report) -> str:
    rows = [(*pair.names, pair.mistakes, pair.close_calls) for pair in report.mix_ups[:MAX_CONFUSED_PAIR_COUNT]]
    header = ("OBJECT", "WITH", "MISTAKES", "CLOSE CALLS")
    return "Most often confused:\n" + format_table(header, rows, text_column_count=2)


def _format_discovery(discovery: Discovery) -> str:
    curve = zip(discovery.purity, discovery.coverage, strict=True)
    rows = [
        (cluster_count, _format_percentage(purity), _format_percentage(coverage))
        for cluster_count, (purity, coverage) in enumerate(curve, start=1)
    ]
    area = _format_percentage(discovery.area)
    summary = f"Objects discovered: {discovery.objects}. Area under purity against coverage: {area}."
    return summary + "\n\n" + format_table(("PUREST CLUSTERS", "PURITY", "COVERAGE"), rows, text_column_count=0)


def _format_percentage(fraction: float | None) -> str:
    return "-" if fraction is None else f"{100 * fraction:.1f}"
