from dataclasses import asdict

import pytest

from insitu_ros.config import Config
from insitu_ros.evaluation.annotations import Annotation
from insitu_ros.evaluation.average_precision import WHOLE_IMAGE_BOX, ImageResult, Prediction
from insitu_ros.evaluation.metrics import ConfusedPair, Metrics, compute_report

# Disjoint boxes.
BOX_A = (0, 0, 50, 50)
BOX_B = (100, 0, 50, 50)
BOX_C = (200, 0, 50, 50)
BOX_D = (300, 0, 50, 50)


def test_report_counts_every_kind_of_outcome():
    ground_truth = [
        Annotation("mug", BOX_A),
        Annotation("cup", BOX_B),
        Annotation("can", BOX_C),
        Annotation("mug", BOX_D, ignore=True),
    ]
    predictions = [
        Prediction("mug", 0.9, BOX_A, runner_up="cup", runner_up_score=0.8),  # a true positive and a close call
        Prediction("mug", 0.8, BOX_B),  # on another taught object
        Prediction("cup", 0.7, BOX_C),  # on an untaught object
        Prediction("mug", 0.95, BOX_D),  # on an ignored annotation
        Prediction("cup", 0.6, (0, 300, 9, 9)),  # on the background
        Prediction("cup", 0.2, BOX_B),  # correct, but below min_score
    ]
    results = [ImageResult(ground_truth, predictions), ImageResult([Annotation("mug", BOX_A)], [])]
    report = compute_report(results, ["mug", "cup", "absent"], (), Config.min_score)

    assert set(report.confusion) == {
        ("mug", "mug", 1),
        ("cup", "mug", 1),
        ("can", "cup", 1),
        (None, "cup", 1),
        ("mug", None, 1),
    }
    mug_ap = pytest.approx(51 / 101)  # COCO samples precision at 101 recall values
    cup_ap = pytest.approx(1 / 3)
    assert report.objects == {
        "mug": Metrics(labelled=2, ap50=mug_ap, ap=mug_ap, precision=0.5, recall=0.5),
        "cup": Metrics(labelled=1, ap50=cup_ap, ap=cup_ap, precision=0, recall=0),
    }
    assert report.overall.precision == 1 / 4
    assert report.overall.recall == 1 / 3
    assert report.overall.ap50 == pytest.approx((51 / 101 + 1 / 3) / 2)
    assert report.mix_ups == [
        ConfusedPair(("cup", "mug"), mistakes=1, close_calls=1),
        ConfusedPair(("can", "cup"), mistakes=1, close_calls=0),
    ]
    assert report.untaught == ["can"]
    assert report.discovery is None


def test_loose_box_lowers_ap_and_duplicate_box_lowers_precision():
    predictions = [Prediction("mug", 0.9, (0, 0, 50, 36)), Prediction("mug", 0.8, (0, 0, 50, 30))]  # IoU 0.72 and 0.6
    report = compute_report([ImageResult([Annotation("mug", BOX_A)], predictions)], ["mug"], (), Config.min_score)
    assert asdict(report.overall) == pytest.approx({"labelled": 1, "ap50": 1, "ap": 0.5, "precision": 0.5, "recall": 1})


def test_precision_is_undefined_without_predictions():
    report = compute_report([ImageResult([Annotation("mug", BOX_A)], [])], ["mug"], (), Config.min_score)
    assert report.overall == Metrics(labelled=1, ap50=0, ap=0, precision=None, recall=0)


def test_image_level_labels_are_scored_as_classification():
    results = [
        ImageResult([Annotation("mug", None)], [Prediction("mug", 0.9, WHOLE_IMAGE_BOX)]),
        ImageResult([Annotation("can", None)], [Prediction("mug", 0.3, WHOLE_IMAGE_BOX)]),
    ]
    report = compute_report(results, ["mug"], (), Config.min_score)
    assert asdict(report.overall) == pytest.approx({"labelled": 1, "ap50": 1, "ap": 1, "precision": 1, "recall": 1})
    assert set(report.confusion) == {("mug", "mug", 1), ("can", None, 1)}


def test_discovered_objects_are_scored_on_the_untaught_annotations():
    ground_truth = [Annotation("mug", BOX_A), Annotation("can", BOX_B), Annotation("box", BOX_C)]
    results = [
        ImageResult(ground_truth, [Prediction("mug", 1, BOX_A), Prediction("object_1", 1, discovered_box)])
        for discovered_box in (BOX_D, BOX_B, BOX_B, BOX_B, BOX_B)
    ]
    report = compute_report(results, ["mug"], ["object_1"], Config.min_score)
    assert asdict(report.discovery) == {"purity": [0.8], "coverage": [0.4], "area": pytest.approx(0.32), "objects": 1}
    assert report.overall.precision == 1
