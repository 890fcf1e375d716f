"""Drawing of detections on BGR frames, for RViz, annotated videos and contact sheets."""

import zlib
from collections.abc import Sequence

import cv2
import numpy as np

from insitu_ros.records import Detection

Color = tuple[int, int, int]  # blue, green, red

PALETTE: tuple[Color, ...] = (
    (248, 189, 56), (182, 114, 244), (36, 191, 251), (191, 212, 45), (250, 139, 167), (128, 222, 74),
    (60, 146, 251), (53, 230, 163), (133, 113, 251), (249, 232, 103), (249, 121, 232), (71, 224, 253),
)  # fmt: skip
UNKNOWN_COLOR: Color = (225, 213, 203)
TEXT_COLOR: Color = (32, 22, 15)
MASK_OPACITY = 0.16  # low, so that the object stays visible
FONT = cv2.FONT_HERSHEY_SIMPLEX  # OpenCV 5 draws this with a Unicode font; OpenCV 4 has ASCII only

# These sizes apply up to the reference size, and grow in proportion to the frame's shorter side beyond it.
REFERENCE_SIDE_PIXELS = 540
FONT_SCALE = 0.5
LABEL_PADDING_PIXELS = 5  # left, right and below the text; half of it above
THICK_LINE_PIXELS = 2  # the box of a named and observed object
THIN_LINE_PIXELS = 1


def get_label_color(name: str | None) -> Color:
    """Return the same color for a name in every process, which the salted built-in `hash` would not."""
    if name is None:
        return UNKNOWN_COLOR
    return PALETTE[zlib.crc32(name.encode()) % len(PALETTE)]


def draw_detections(frame: np.ndarray, detections: Sequence[Detection]) -> np.ndarray:
    """Return a copy of `frame` with each detection's mask, box and label. A coasting track is drawn without a mask."""
    image = frame.copy()
    scale = max(1.0, min(image.shape[:2]) / REFERENCE_SIDE_PIXELS)
    # Named detections with high scores are drawn last, and so on top.
    detections = sorted(detections, key=lambda detection: (detection.name is not None, detection.score))
    for detection in detections:
        x, y, width, height = detection.box
        color = get_label_color(detection.name)
        if detection.observed:
            _draw_mask(image[y : y + height, x : x + width], detection.mask, color)
        thickness = THICK_LINE_PIXELS if detection.name and detection.observed else THIN_LINE_PIXELS
        cv2.rectangle(image, (x, y), (x + width - 1, y + height - 1), color, round(scale * thickness))
    # A second pass, so that no box crosses a label.
    for detection in detections:
        text = f"{detection.name}  {detection.score:.0%}" if detection.name else "unknown"
        draw_label(image, text, detection.box[:2], get_label_color(detection.name), scale)
    return image


def draw_label(
    image: np.ndarray, text: str, bottom_left: tuple[int, int], color: Color = UNKNOWN_COLOR, scale: float = 1.0
) -> None:
    """Draw `text` on a filled rectangle, in place. The rectangle is shifted from `bottom_left` (x, y) to fit."""
    font_scale = FONT_SCALE * scale
    thickness = round(scale)
    padding = round(LABEL_PADDING_PIXELS * scale)
    (text_width, text_height), _ = cv2.getTextSize(text, FONT, font_scale, thickness)
    width = text_width + 2 * padding
    height = text_height + round(padding + padding / 2)
    x, y = bottom_left
    left = max(0, min(x - thickness, image.shape[1] - width))
    bottom = max(y, height)
    cv2.rectangle(image, (left, bottom - height), (left + width, bottom), color, cv2.FILLED)
    cv2.putText(image, text, (left + padding, bottom - padding), FONT, font_scale, TEXT_COLOR, thickness, cv2.LINE_AA)


def _draw_mask(crop: np.ndarray, mask: np.ndarray, color: Color) -> None:
    """Blend `color` into `crop` where `mask` is true, and draw the mask's contours, in place."""
    clipped_mask = mask[: crop.shape[0], : crop.shape[1]].astype(np.uint8)
    if not clipped_mask.size:
        return
    blue, green, red = (MASK_OPACITY * channel for channel in color)
    blended = cv2.add(cv2.convertScaleAbs(crop, alpha=1 - MASK_OPACITY), (blue, green, red, 0))
    cv2.copyTo(blended, clipped_mask, crop)
    contours, _ = cv2.findContours(clipped_mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    cv2.drawContours(crop, contours, contourIdx=-1, color=color, thickness=1, lineType=cv2.LINE_AA)
