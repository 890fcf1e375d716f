"""One-to-one matching of an image's predictions to its ground truth."""

from collections.abc import Iterator, Sequence

import numpy as np

from insitu_ros.evaluation.annotations import Annotation
from insitu_ros.evaluation.average_precision import WHOLE_IMAGE_BOX, Prediction
from insitu_ros.imaging.boxes import compute_iou, xywh_to_xyxy

MATCH_IOU_THRESHOLD = 0.5  # the PASCAL VOC criterion, which AP50 uses too


def compute_iou_matrix(predictions: Sequence[Prediction], ground_truth: Sequence[Annotation]) -> np.ndarray:
    """Return an array of shape (len(predictions), len(ground_truth))."""
    predicted_boxes = [xywh_to_xyxy(prediction.box) for prediction in predictions]
    true_boxes = [xywh_to_xyxy(annotation.box or WHOLE_IMAGE_BOX) for annotation in ground_truth]
    return compute_iou(np.reshape(predicted_boxes, (-1, 1, 4)), np.reshape(true_boxes, (1, -1, 4)))


def match_predictions(
    predictions: Sequence[Prediction], ground_truth: Sequence[Annotation]
) -> Iterator[tuple[Annotation | None, Prediction | None]]:
    """Match greedily and across classes, as a confusion matrix needs. An unmatched item is paired with None.

    Ignored annotations are dropped, together with the predictions that match them.
    """
    ious = compute_iou_matrix(predictions, ground_truth)

    def get_sort_key(indices: Sequence[int]) -> tuple[bool, bool, float, float]:
        """Prefer equal names, then annotations that count, then high scores, then high IoU."""
        prediction_index, annotation_index = indices
        prediction = predictions[prediction_index]
        annotation = ground_truth[annotation_index]
        iou = ious[prediction_index, annotation_index]
        return prediction.name != annotation.name, annotation.ignore, -prediction.score, -iou

    candidates = sorted(np.argwhere(ious >= MATCH_IOU_THRESHOLD).tolist(), key=get_sort_key)
    unmatched_predictions = dict(enumerate(predictions))
    unmatched_annotations = dict(enumerate(ground_truth))
    for prediction_index, annotation_index in candidates:
        if prediction_index in unmatched_predictions and annotation_index in unmatched_annotations:
            prediction = unmatched_predictions.pop(prediction_index)
            annotation = unmatched_annotations.pop(annotation_index)
            if not annotation.ignore:
                yield annotation, prediction
    for prediction in unmatched_predictions.values():
        yield None, prediction
    for annotation in unmatched_annotations.values():
        if not annotation.ignore:
            yield annotation, None
