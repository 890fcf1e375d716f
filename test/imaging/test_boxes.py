import numpy as np
import pytest

from insitu_ros.imaging.boxes import compute_centers, compute_iou, xywh_to_xyxy, xyxy_to_clipped_xywh


def test_conversion_to_xyxy_keeps_the_center():
    box = xywh_to_xyxy((10, 20, 30, 40))
    assert box.tolist() == [10, 20, 40, 60]
    assert compute_centers(box).tolist() == [25, 40]


@pytest.mark.parametrize(
    ("box", "expected"),
    [
        ((10.4, 19.6, 30.6, 40.4), (10, 20, 21, 20)),
        ((-5, -5, 200, 200), (0, 0, 64, 48)),
        ((100, 100, 120, 120), (63, 47, 1, 1)),
        ((30, 30, 10, 10), (30, 30, 1, 1)),
    ],
    ids=["rounded", "larger than the frame", "outside the frame", "inverted"],
)
def test_clipped_box_is_inside_the_frame_and_not_empty(box, expected):
    assert xyxy_to_clipped_xywh(np.array(box, float), (64, 48)) == expected


def test_iou_broadcasts_and_is_zero_for_disjoint_or_empty_boxes():
    boxes = np.array([[0, 0, 2, 2], [1, 0, 3, 2], [5, 5, 6, 6], [1, 1, 1, 1]], float)
    expected = np.array([[1, 1 / 3, 0, 0], [1 / 3, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 0]])
    assert compute_iou(boxes[:, None], boxes[None]) == pytest.approx(expected)
