"""The confusion matrix and the t-SNE plot. An asterisk marks the name of a novel object."""

from pathlib import Path

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.figure import Figure
from sklearn.manifold import TSNE
from sklearn.metrics import ConfusionMatrixDisplay

from insitu_train.experiments.datasets.frames import FrameDataset
from insitu_train.experiments.protocol.classifiers import NearestCentroid

DOTS_PER_INCH = 130
FONT_SIZE_POINTS = 7
MIN_MATRIX_INCHES = 4
MAX_MATRIX_INCHES = 30
MATRIX_ROWS_PER_INCH = 8  # leaves room for one object name per row
COLORBAR_INCHES = 1
TSNE_FIGURE_INCHES = 9
MAX_TSNE_POINT_COUNT = 1500  # more points would overlap, and t-SNE would be slow
MAX_TSNE_PERPLEXITY = 30  # scikit-learn's default
TSNE_NEIGHBORS_PER_PERPLEXITY = 3  # t-SNE uses this many neighbors, which a small dataset must be able to supply


def save_figures(embeddings: np.ndarray, dataset: FrameDataset, method_name: str, directory: Path) -> None:
    """`embeddings` is (frames, dimensions), L2-normalized, for every frame of `dataset`."""
    display_names = [
        f"{name} *" if label in dataset.novel_labels else name for label, name in enumerate(dataset.object_names)
    ]
    # An object name may contain "$", which must not be parsed as mathtext.
    with rc_context({"text.parse_math": False, "font.size": FONT_SIZE_POINTS}):
        confusion_figure = _plot_confusion_matrix(embeddings, dataset, display_names, method_name)
        confusion_figure.savefig(directory / f"{method_name}-confusion.png", dpi=DOTS_PER_INCH)
        tsne_figure = _plot_tsne(embeddings, dataset, display_names, method_name)
        tsne_figure.savefig(get_tsne_path(directory, method_name), dpi=DOTS_PER_INCH)


def get_tsne_path(directory: Path, method_name: str) -> Path:
    """Return the path of the figure that `save_figures` writes last."""
    return directory / f"{method_name}-tsne.png"


def _plot_confusion_matrix(
    embeddings: np.ndarray, dataset: FrameDataset, display_names: list[str], method_name: str
) -> Figure:
    teaching_indices, test_indices = dataset.split_indices()
    classifier = NearestCentroid().fit(embeddings[teaching_indices], dataset.labels[teaching_indices])
    side_inches = min(MIN_MATRIX_INCHES + len(display_names) / MATRIX_ROWS_PER_INCH, MAX_MATRIX_INCHES)
    figure = Figure((side_inches + COLORBAR_INCHES, side_inches), layout="constrained")
    ConfusionMatrixDisplay.from_predictions(
        dataset.labels[test_indices],
        classifier.predict(embeddings[test_indices]),
        labels=range(len(display_names)),
        display_labels=display_names,
        normalize="true",
        include_values=False,
        xticks_rotation="vertical",
        cmap="Blues",
        ax=figure.add_subplot(title=f"{method_name}, by nearest centroid (* novel)"),
    )
    return figure


def _plot_tsne(embeddings: np.ndarray, dataset: FrameDataset, display_names: list[str], method_name: str) -> Figure:
    frame_indices = np.random.default_rng(0).permutation(len(embeddings))[:MAX_TSNE_POINT_COUNT]
    perplexity = min(MAX_TSNE_PERPLEXITY, (len(frame_indices) - 1) / TSNE_NEIGHBORS_PER_PERPLEXITY)
    points = TSNE(perplexity=perplexity, random_state=0).fit_transform(embeddings[frame_indices])
    labels = dataset.labels[frame_indices]
    teaching_indices, _ = dataset.split_indices()
    is_teaching = np.isin(frame_indices, teaching_indices)
    colormap = colormaps["tab20"]

    figure = Figure((TSNE_FIGURE_INCHES, TSNE_FIGURE_INCHES), layout="constrained")
    axes = figure.add_subplot(title=f"{method_name} (+ taught, ● tested, * novel)", xticks=[], yticks=[])
    for mask, marker in ((is_teaching, "+"), (~is_teaching, ".")):
        colors = colormap(labels[mask] % colormap.N)
        axes.scatter(points[mask, 0], points[mask, 1], color=colors, marker=marker, linewidths=0.8)
    for label in np.unique(labels):
        center = np.median(points[labels == label], axis=0)
        axes.annotate(display_names[label], tuple(center), ha="center")
    return figure
