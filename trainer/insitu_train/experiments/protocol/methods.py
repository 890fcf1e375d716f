"""Chapter 6's protocol: train on two thirds of the objects, teach all of them, and test on other frames."""

import json
import shutil
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
from torch.nn import functional

from insitu_train.config import FilterConfig, TrainingConfig
from insitu_train.experiments.protocol import figures, tables
from insitu_train.experiments.protocol.scoring import Score, compute_scores, create_evaluation_splits
from insitu_train.experiments.train import EmbeddingModel
from insitu_train.experiments.workspace import Workspace
from insitu_train.runtime import is_main_process, show_progress, write_atomically

UNTRAINED_METHOD = "untrained"  # the baseline: the backbone's features, without a head


def compare_methods(
    data_path: Path,
    output_directory: Path,
    config: TrainingConfig,
    filter_config: FilterConfig,
    method_names: Sequence[str],
    seed_count: int,
    cache_directory: Path | None = None,
) -> str:
    """Write the tables and the first method's figures, and return the tables. Finished runs are not repeated."""
    workspace = Workspace(
        data_path, output_directory, config, cache_directory, command="protocol", **asdict(filter_config)
    )
    training_indices = create_evaluation_splits(workspace.dataset)["known"].teaching_indices
    seeds = range(config.seed, config.seed + seed_count)
    runs = [(method_name, seed) for method_name in dict.fromkeys(method_names) for seed in seeds]
    runs.append((UNTRAINED_METHOD, config.seed))

    results: dict[str, list[list[Score]]] = {}
    for method_name, seed in show_progress(runs, "Runs"):
        run_directory = output_directory / "runs" / f"{method_name}-{seed}"
        scores_path = run_directory / "scores.json"
        is_first_run = (method_name, seed) == runs[0]
        needs_figures = is_first_run and not figures.get_tsne_path(output_directory, method_name).exists()
        needs_training = needs_figures or not scores_path.exists()
        workspace.accelerator.wait_for_everyone()  # every process must check the files before the main one writes them
        if needs_training:
            embeddings = _train_and_embed(workspace, training_indices, config, method_name, seed, run_directory)
            if is_main_process():
                if needs_figures:
                    figures.save_figures(embeddings, workspace.dataset, method_name, output_directory)
                with write_atomically(scores_path) as temporary_path:
                    temporary_path.write_text(json.dumps(compute_scores(embeddings, workspace.dataset, filter_config)))
                shutil.rmtree(run_directory / "checkpoints", ignore_errors=True)
        workspace.accelerator.wait_for_everyone()
        scores = [Score(*row) for row in json.loads(scores_path.read_text())]
        results.setdefault(method_name, []).append(scores)

    markdown = tables.format_method_comparison(results)
    if is_main_process():
        (output_directory / "table.md").write_text(markdown, encoding="utf-8")
        tables.write_csv(results, config.seed, output_directory / "scores.csv")
    return markdown


def _train_and_embed(
    workspace: Workspace,
    training_indices: np.ndarray,
    config: TrainingConfig,
    method_name: str,
    seed: int,
    run_directory: Path,
) -> np.ndarray:
    """Return the L2-normalized embeddings of every frame of the dataset, (frames, dimensions)."""
    if method_name == UNTRAINED_METHOD:
        return functional.normalize(workspace.unaugmented_features, dim=1).numpy()
    model = EmbeddingModel(workspace, training_indices, replace(config, method=method_name, seed=seed))
    model.run_training(run_directory)
    return model.embed_frames(np.arange(workspace.dataset.frame_count)).numpy()
