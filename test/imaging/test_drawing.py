import cv2
import numpy as np
import pytest

from insitu_ros.imaging.drawing import draw_detections, get_label_color
from insitu_ros.records import Detection

GRAY_LEVEL = 100
FRAME = np.full((240, 320, 3), GRAY_LEVEL, np.uint8)


def draw_detection(name="mug", box=(100, 100, 80, 60), observed=True):
    """Draw one detection whose mask is the left half of its box."""
    _, _, width, height = box
    mask = np.zeros((height, width), bool)
    mask[:, : width // 2] = True
    return draw_detections(FRAME, [Detection(name, "taught", 0.9, box, mask, observed=observed)])


def test_box_and_mask_are_drawn_on_a_copy():
    image = draw_detection()
    assert (FRAME == GRAY_LEVEL).all()
    assert tuple(image[159, 170]) == get_label_color("mug")  # on the box's bottom edge
    assert (image[130, 120] != GRAY_LEVEL).any()  # inside the mask
    assert (image[130, 160] == GRAY_LEVEL).all()  # inside the box, outside the mask


def test_coasting_track_is_drawn_without_its_mask():
    assert (draw_detection(observed=False)[130, 120] == GRAY_LEVEL).all()


@pytest.mark.parametrize("box", [(0, 0, 4, 4), (316, 236, 4, 4), (0, 0, 320, 240)])
def test_label_at_the_border_stays_inside_the_frame(box):
    def count_label_pixels(box):
        return (draw_detection("red mug", box) == get_label_color("red mug")).all(axis=2).sum()

    assert count_label_pixels(box) >= 0.9 * count_label_pixels((99, 99, 4, 4))


@pytest.mark.skipif(cv2.__version__.startswith("4."), reason="OpenCV 4 has no Unicode font")
def test_accented_letters_have_their_own_glyphs():
    names = ("café", "cafè", "cafe", "caf?", "caf??")
    text_masks = [draw_detection(name)[80:98, 104:150].max(axis=2) < 90 for name in names]
    assert len({mask.tobytes() for mask in text_masks}) == len(names)
