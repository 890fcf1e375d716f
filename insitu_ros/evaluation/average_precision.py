"""COCO average precision, computed by pycocotools, and the per-image records that it takes."""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any, NamedTuple

from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from insitu_ros.evaluation.annotations import Annotation, FloatBox

# The box of image-level labels and predictions. Any two have an IoU of 1, so classification is scored as detection.
WHOLE_IMAGE_BOX: FloatBox = (0, 0, 1, 1)
MAX_DETECTIONS_PER_IMAGE = 100  # COCO's standard; pycocotools applies it to each category

# pycocotools ignores an annotation whose area is out of range, and still matches it by IoU. With `iscrowd` it would
# use another overlap measure. So the area field is used only as a flag.
_AREA_RANGE = [0, 2]
_COUNTED_AREA = 1
_IGNORED_AREA = -1


class Prediction(NamedTuple):
    """A detection without its mask, so that those of a whole dataset fit in memory."""

    name: str
    score: float
    box: FloatBox
    runner_up: str | None = None
    runner_up_score: float = 0.0


class ImageResult(NamedTuple):
    """One image's annotations, and its predictions at all scores."""

    ground_truth: Sequence[Annotation]
    predictions: Sequence[Prediction]


class AveragePrecision(NamedTuple):
    ap50: float  # at an IoU threshold of 0.5
    ap: float  # the mean over IoU thresholds from 0.5 to 0.95


def compute_average_precision(results: Sequence[ImageResult], names: Sequence[str]) -> dict[str, AveragePrecision]:
    """Return the AP, from 0 to 1, of each of `names` that has an annotation that is not ignored."""
    if not names:
        return {}
    ground_truth_records = [
        {
            "image_id": image_id,
            "name": annotation.name,
            "bbox": list(annotation.box or WHOLE_IMAGE_BOX),
            "area": _IGNORED_AREA if annotation.ignore else _COUNTED_AREA,
            "iscrowd": 0,
        }
        for image_id, result in enumerate(results)
        for annotation in result.ground_truth
    ]
    prediction_records = [
        {
            "image_id": image_id,
            "name": prediction.name,
            "bbox": list(prediction.box),
            "area": _COUNTED_AREA,
            "score": prediction.score,
        }
        for image_id, result in enumerate(results)
        for prediction in result.predictions
    ]
    with redirect_stdout(io.StringIO()):  # pycocotools prints its progress
        ground_truth = _build_coco_dataset(ground_truth_records, len(results), names)
        predictions = _build_coco_dataset(prediction_records, len(results), names)
        evaluator = COCOeval(ground_truth, predictions, "bbox")
        evaluator.params.areaRng = [_AREA_RANGE]
        evaluator.params.maxDets = [MAX_DETECTIONS_PER_IMAGE]
        evaluator.evaluate()
        evaluator.accumulate()

    # The axes are (IoU threshold, recall, category, area range, detection limit).
    precision = evaluator.eval["precision"]
    average_precisions = {}
    for category_id, name in enumerate(names):
        curves = precision[:, :, category_id, 0, 0]
        if curves.min() >= 0:  # -1 marks a category without ground truth
            average_precisions[name] = AveragePrecision(ap50=float(curves[0].mean()), ap=float(curves.mean()))
    return average_precisions


def _build_coco_dataset(records: list[dict[str, Any]], image_count: int, names: Sequence[str]) -> COCO:
    """Index the records whose name is in `names`. A category's id is its index in `names`."""
    category_ids = {name: index for index, name in enumerate(names)}
    coco: Any = COCO()
    coco.dataset = {
        "images": [{"id": image_id} for image_id in range(image_count)],
        "categories": [{"id": category_id} for category_id in category_ids.values()],
        "annotations": [
            {"id": record_id, "category_id": category_ids[record["name"]], **record}
            for record_id, record in enumerate(records, start=1)  # pycocotools uses the id 0 for "unmatched"
            if record["name"] in category_ids
        ],
    }
    coco.createIndex()
    return coco
