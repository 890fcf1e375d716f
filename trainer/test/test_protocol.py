import csv
import os
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest

from insitu_train.cli import main
from insitu_train.config import FilterConfig
from insitu_train.experiments.datasets import read_collection
from insitu_train.experiments.datasets.frames import FrameDataset
from insitu_train.experiments.protocol.classifiers import CLASSIFIER_FACTORIES
from insitu_train.experiments.protocol.scoring import compute_scores, create_evaluation_splits
from insitu_train.experiments.protocol.tables import format_accuracy


def create_dataset(is_sequential):
    """Six objects, each with a teaching clip and a test clip of ten frames. Objects 2 and 5 are novel."""
    frame_count = 120
    return FrameDataset(
        cache_key="",
        object_names=list("abcdef"),
        novel_labels=np.array([2, 5]),
        images=np.empty(0),
        labels=np.arange(frame_count) // 20,
        clip_indices=np.arange(frame_count) // 10,
        roles=np.full(frame_count, "either"),
        is_sequential=np.full(frame_count, is_sequential),
    )


def test_the_training_split_has_no_novel_object_and_no_test_frame():
    dataset = create_dataset(is_sequential=True)
    split = create_evaluation_splits(dataset)["known"]
    assert set(dataset.clip_indices[split.teaching_indices]) == {0, 2, 6, 8}
    assert set(dataset.clip_indices[split.test_indices]) == {1, 3, 7, 9}


def test_a_classifier_chooses_only_among_the_objects_of_its_split():
    dataset = create_dataset(is_sequential=False)
    embeddings = np.eye(6)[dataset.labels]
    embeddings[dataset.clip_indices == 5] = [0.8, 0, 0.6, 0, 0, 0]  # novel object 2's test clip resembles object 0
    scores = compute_scores(embeddings, dataset, FilterConfig())
    assert len(scores) == 3 * len(CLASSIFIER_FACTORIES)
    for score in scores:
        assert not score.filtered
        assert score.accuracy == pytest.approx(100 * 5 / 6 if score.objects == "both" else 100), score


def test_the_filter_corrects_a_single_misclassified_frame():
    dataset = create_dataset(is_sequential=True)
    embeddings = np.eye(12)[dataset.labels] + np.random.default_rng(0).normal(0, 0.1, (120, 12))
    embeddings[14:17, :2] = [[0.8, 0.35], [0.45, 0.75], [0.8, 0.35]]  # frame 15 of object 0 drifts to object 1
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
    accuracies = {
        (score.classifier, score.objects, score.filtered): score.accuracy
        for score in compute_scores(embeddings, dataset, FilterConfig())
    }
    assert accuracies["nearest centroid", "both", False] == pytest.approx(100 * 59 / 60)
    assert accuracies["nearest centroid", "both", True] == 100


def test_accuracy_is_formatted_as_mean_and_standard_error():
    assert format_accuracy([50, 52, 57]) == "53.0 ± 2.1"
    assert format_accuracy([50]) == "50.0"


def test_the_protocol_writes_tables_and_figures_and_repeats_no_run(data_directory, cache_directory, tmp_path, capsys):
    options = [f"--output={tmp_path}", f"--cache={cache_directory}", "--side=28", "--epochs=5", "--seeds=2"]
    command = ["protocol", str(data_directory), *options]
    assert main([*command, "--methods", "ctn"]) == 0
    scores_path = tmp_path / "runs/ctn-1/scores.json"
    original_inode = scores_path.stat().st_ino
    capsys.readouterr()
    assert main([*command, "--methods", "ctn", "arcface"]) == 0
    assert scores_path.stat().st_ino == original_inode

    with (tmp_path / "scores.csv").open() as file:
        rows = list(csv.DictReader(file))
    run_count = 2 + 2 + 1  # two seeds of each method, and the untrained baseline
    assert len(rows) == run_count * 4 * 3 * 2  # classifiers, splits, and with and without the filter
    selection = {"method": "ctn", "classifier": "nearest centroid", "objects": "known", "filtered": "False"}
    accuracies = [float(row["accuracy"]) for row in rows if selection.items() <= row.items()]
    assert min(accuracies) > 75
    table = (tmp_path / "table.md").read_text(encoding="utf-8")
    assert f"| ctn | {format_accuracy(accuracies)} |" in table
    assert table == capsys.readouterr().out
    for figure_name in ("ctn-confusion.png", "ctn-tsne.png"):
        assert cv2.imread(str(tmp_path / figure_name)).std() > 5

    assert main([*command, "--methods", "arcface", "ctn"]) == 0
    assert (tmp_path / "arcface-tsne.png").exists()
    assert sorted(capsys.readouterr().out.splitlines()) == sorted(table.splitlines())


def test_the_filters_are_compared_on_clips(data_directory, cache_directory, tmp_path):
    disable_averaging = ["--window=1", "--gamma=0"]
    options = [f"--cache={cache_directory}", "--side=28", "--hidden=16", "--epochs=6", "--seeds=1"]
    assert main(["filters", str(data_directory), f"--output={tmp_path}", *options, *disable_averaging]) == 0
    _header, _separator, *lines = (tmp_path / "table.md").read_text().splitlines()
    rows = [line.strip("| ").split(" | ") for line in lines]
    accuracies = {name: float(value) for name, value in rows}
    assert accuracies["none"] == accuracies["cumulative average"] == accuracies["weighted average"]
    assert accuracies["none"] > 75
    assert accuracies["BLSTM"] > 75


@pytest.mark.parametrize(("command", "message"), [("protocol", "at least six"), ("filters", "unordered photos")])
def test_data_that_cannot_be_scored_is_rejected_before_training(data_directory, tmp_path, capsys, command, message):
    for name in "ef":
        shutil.copytree(data_directory / name / "take0", tmp_path / "data" / name)
    assert main([command, str(tmp_path / "data"), f"--output={tmp_path / 'output'}"]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.skipif("INSITU_TEST_DATA" not in os.environ, reason="INSITU_TEST_DATA does not name the test data")
def test_film_renders_teaching_and_test_clips_of_each_scan(tmp_path):
    source_directory = Path(os.environ["INSITU_TEST_DATA"]).resolve() / "train"
    invalid_scan = tmp_path / "scans/zebra"
    invalid_scan.mkdir(parents=True)
    (invalid_scan / "mesh.obj").write_text("not a mesh")
    for relative_path in ("photos", "scans/apple", "scans/tennis_ball"):
        (tmp_path / relative_path).symlink_to(source_directory / relative_path)
    output_directory = tmp_path / "clips"
    command = ["film", str(tmp_path), f"--output={output_directory}", "--frames=3"]
    assert main(command) == 1
    assert not list(output_directory.glob("*"))

    shutil.rmtree(invalid_scan)
    assert main(command) == 0
    clips = read_collection(output_directory).clips
    assert [clip.role for clip in clips] == ["teach"] * 4 + ["test"] * 4
    for clip in clips:
        _, green, red = np.mean([frame[100:124, 100:124] for frame in clip.read_frames(1)], axis=(0, 1, 2))
        is_red = red > 1.25 * green
        assert is_red == (clip.object_name == "apple")
    assert main(command) == 1  # existing clips are not overwritten
