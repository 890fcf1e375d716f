"""Accuracy floors on fixed subsets of the benchmark tasks under INSITU_TEST_DATA, with default settings.

The floors catch regressions. They are not targets: never tune a weight or a threshold on these tasks.

Each comment gives the values measured on an AVX2 CPU in float32, and in int8 with 7-bit weights. A floor lies 5 to 10
points below the lower one, since the subsets are small and other CPUs round differently.
"""

import json
import os
import shutil
from collections import Counter, defaultdict
from itertools import islice
from pathlib import Path
from statistics import fmean

import pytest

from insitu_ros.config import Config
from insitu_ros.evaluation.annotations import Annotation
from insitu_ros.evaluation.average_precision import WHOLE_IMAGE_BOX, ImageResult, Prediction
from insitu_ros.evaluation.matching import match_predictions
from insitu_ros.evaluation.metrics import compute_report
from insitu_ros.io.photos import read_photo
from insitu_ros.io.video import read_video
from insitu_ros.recognizer import Recognizer

pytestmark = pytest.mark.skipif(
    not os.environ.get("INSITU_TEST_DATA"), reason="INSITU_TEST_DATA does not name the benchmark tasks' directory"
)


def read_task(name):
    """Return a task's directory and its parsed task.json."""
    directory = Path(os.environ["INSITU_TEST_DATA"], name)
    return directory, json.loads((directory / "task.json").read_bytes())


def parse_annotations(records):
    return [Annotation(record["name"], tuple(record["box"]), record["ignore"]) for record in records]


def convert_detections(detections):
    return [Prediction(detection.name, detection.score, detection.box) for detection in detections if detection.name]


def compute_metrics(recognizer, results):
    """Annotations of objects that were not taught stay in the images as distractors."""
    taught_names = [entry.name for entry in recognizer.objects() if entry.kind == "taught"]
    return compute_report(results, taught_names, (), Config.min_score).overall


def evaluate_detection(recognizer, task_name, frame_stride):
    """Run `detect` on every `frame_stride`-th frame of each scene, with a `min_score` of 0 as AP needs."""
    directory, task = read_task(task_name)
    results = []
    for scene in task["test"]:
        for path, records in zip(scene["frames"][::frame_stride], scene["truth"][::frame_stride], strict=True):
            detections = recognizer.detect(read_photo(directory / path), min_score=0.0)
            results.append(ImageResult(parse_annotations(records), convert_detections(detections)))
    return compute_metrics(recognizer, results)


def compute_id_consistency(track_counts_by_instance):
    """Return the fraction of true positives that have the most frequent track id of their ground-truth instance."""
    consistent_count = sum(max(track_counts.values()) for track_counts in track_counts_by_instance.values())
    return consistent_count / sum(track_counts.total() for track_counts in track_counts_by_instance.values())


@pytest.fixture(scope="module")
def ycb_memory_path(encoder, tmp_path_factory):
    """A memory taught from every second clip of `tabletop`, without boxes. `ycbv` uses the same clips."""
    directory, task = read_task("tabletop")
    path = tmp_path_factory.mktemp("ycb") / "objects.db"
    with Recognizer(path) as recognizer:
        for demonstration in task["teach"][1::2]:
            frames = read_video(directory / demonstration["video"])
            recognizer.learn(demonstration["name"], (frame.image for frame in frames))
    return path


@pytest.fixture
def ycb_recognizer(ycb_memory_path, tmp_path):
    """A recognizer on a private copy of that memory, since tracking adds discovered objects to it."""
    with Recognizer(shutil.copy(ycb_memory_path, tmp_path / "objects.db")) as recognizer:
        yield recognizer


@pytest.fixture
def empty_recognizer(encoder, tmp_path):
    with Recognizer(tmp_path / "objects.db") as recognizer:
        yield recognizer


def test_detect_on_ycb_video(ycb_recognizer):
    metrics = evaluate_detection(ycb_recognizer, "ycbv", frame_stride=1)
    assert metrics.labelled == 40
    assert metrics.ap50 > 0.80  # 0.88, 0.86
    assert metrics.ap > 0.51  # 0.57, 0.57
    assert metrics.precision > 0.80  # 0.89, 0.87
    assert metrics.recall > 0.76  # 0.85, 0.85


def test_track_on_tabletop_videos(ycb_recognizer):
    directory, task = read_task("tabletop")
    frame_count = 3 * task["fps"]
    results = []
    track_counts_by_instance = defaultdict(Counter)
    for scene in task["test"][::4]:
        ycb_recognizer.reset()
        frames = islice(read_video(directory / scene["video"]), frame_count)
        for frame, records in zip(frames, scene["truth"][:frame_count], strict=True):
            detections = [detection for detection in ycb_recognizer.track(frame.image, frame.stamp) if detection.name]
            result = ImageResult(parse_annotations(records), convert_detections(detections))
            results.append(result)
            for annotation, prediction in match_predictions(result.predictions, result.ground_truth):
                if annotation and prediction and annotation.name == prediction.name:
                    instance_id = records[result.ground_truth.index(annotation)]["id"]
                    track_id = detections[result.predictions.index(prediction)].track_id
                    track_counts_by_instance[scene["video"], instance_id][track_id] += 1
    metrics = compute_metrics(ycb_recognizer, results)
    assert metrics.labelled == 285
    assert metrics.precision > 0.50  # 0.57, 0.65
    assert metrics.recall > 0.48  # 0.55, 0.64
    assert compute_id_consistency(track_counts_by_instance) > 0.88  # 0.96, 0.96


def test_detect_on_linemod_occluded(empty_recognizer):
    directory, task = read_task("lmo")
    for demonstration in task["teach"][::2]:
        photos = [read_photo(directory / path) for path in demonstration["frames"][::5]]
        empty_recognizer.learn(demonstration["name"], photos, demonstration["boxes"][::5])
    metrics = evaluate_detection(empty_recognizer, "lmo", frame_stride=5)
    assert metrics.labelled == 64
    assert metrics.ap50 > 0.52  # 0.58, 0.60
    assert metrics.ap > 0.29  # 0.34, 0.35
    assert metrics.precision > 0.78  # 0.85, 0.88
    assert metrics.recall > 0.57  # 0.64, 0.66


def test_classify_on_grocery_cartons(empty_recognizer):
    directory, task = read_task("grocery")
    demonstrations = task["teach"][::4]
    for demonstration in demonstrations:
        photos = [read_photo(directory / path) for path in demonstration["frames"][::7]]
        empty_recognizer.learn(demonstration["name"], photos)

    # Test on the taught cartons, and on those that the task itself leaves untaught.
    taught_names = {demonstration["name"] for demonstration in demonstrations}
    skipped_names = {demonstration["name"] for demonstration in task["teach"]} - taught_names
    [scene] = task["test"]
    samples = [sample for sample in zip(scene["frames"], scene["truth"], strict=True) if sample[1] not in skipped_names]
    results = []
    is_top1_correct = []
    for path, true_name in samples[::3]:
        detection = empty_recognizer.classify(read_photo(directory / path), min_score=0.0)
        prediction = Prediction(detection.name, detection.score, WHOLE_IMAGE_BOX)
        results.append(ImageResult([Annotation(true_name, box=None)], [prediction]))
        if true_name in taught_names:
            is_top1_correct.append(detection.name == true_name)
    metrics = compute_metrics(empty_recognizer, results)
    assert metrics.labelled == 25
    assert fmean(is_top1_correct) > 0.90  # 1.00 in int8
    assert metrics.ap > 0.90  # 0.99 in int8
    assert metrics.precision > 0.85  # 0.94 in int8
    assert metrics.recall > 0.50  # 0.60 in int8
