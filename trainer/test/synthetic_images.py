"""Small images of six objects that differ in color and shape."""

import cv2
import numpy as np

OBJECT_COLORS = [(30, 30, 220), (30, 200, 30), (220, 60, 30), (20, 210, 230), (200, 40, 200), (210, 210, 40)]  # BGR


def draw_object(label, rng, side=48):
    """Return a square (even labels) or a disk (odd labels) near the center of a gray noise background."""
    image = rng.integers(90, 140, (side, side, 3), dtype=np.uint8)
    center = rng.integers(side * 0.4, side * 0.6, 2)
    radius = side // 3
    color = OBJECT_COLORS[label]
    if label % 2 == 1:
        return cv2.circle(image, center.tolist(), radius, color, cv2.FILLED)
    return cv2.rectangle(image, (center - radius).tolist(), (center + radius).tolist(), color, cv2.FILLED)


def write_image(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    _, encoded = cv2.imencode(path.suffix.lower(), image)
    path.write_bytes(encoded.tobytes())
