"""Procedural BGR uint8 textures for the simulated objects and the table."""

from functools import cache

import cv2
import numpy as np

from insitu_ros.imaging.drawing import FONT, Color

# The layout of a product label, from top to bottom, in fractions of its height.
TEXT_BASELINE_FRACTION = 5 / 16
BAND_TOP_FRACTION = 9 / 16
EMBLEM_CENTER_FRACTION = 10 / 16
BAND_BOTTOM_FRACTION = 11 / 16
EMBLEM_RING_RADIUS_RATIO = 0.82  # relative to the emblem's outer radius
EMBLEM_HOLE_RADIUS_RATIO = 0.35
MAX_TEXT_WIDTH_FRACTION = 0.8
LABEL_HEIGHT_PER_FONT_SCALE = 110  # pixels; keeps short text above the band
TEXT_THICKNESS_PIXELS = 3

DOT_COUNT = 16
DOT_SPACING_PIXELS = 16
DOT_RADIUS_PIXELS = 7
DOT_ROW_SPACING_PIXELS = 32

WOOD_COLOR: Color = (88, 112, 138)
WOOD_GAIN_RANGE = (0.85, 1.05)  # of the overall brightness, between seeds
MAX_WOOD_COLOR_OFFSET = 3  # gray levels per channel, between seeds
# (amplitude, grid shape) of each layer of noise. A grid with few columns gives horizontal grain.
WOOD_NOISE_LAYERS = ((0.035, (400, 14)), (0.025, (90, 6)), (0.012, (500, 300)))
PLANK_COUNT = 12
PLANK_BRIGHTNESS_STD = 0.03
PLANK_GAP_BRIGHTNESS = 0.8


def draw_product_label(
    text: str, background: Color, foreground: Color, accent: Color, size: tuple[int, int], repeat_count: int
) -> np.ndarray:
    """Draw `text` above a band with a round emblem, at `size` (width, height), and tile it horizontally."""
    width, height = size
    label = np.full((height, width, 3), background, np.uint8)
    band_top_left = (0, int(height * BAND_TOP_FRACTION))
    band_bottom_right = (width, int(height * BAND_BOTTOM_FRACTION))
    cv2.rectangle(label, band_top_left, band_bottom_right, foreground, cv2.FILLED)

    center = (width // 2, int(height * EMBLEM_CENTER_FRACTION))
    radius = min(height // 5, width // 3)
    cv2.circle(label, center, radius, foreground, cv2.FILLED, cv2.LINE_AA)
    cv2.circle(label, center, round(radius * EMBLEM_RING_RADIUS_RATIO), accent, cv2.FILLED, cv2.LINE_AA)
    cv2.circle(label, center, round(radius * EMBLEM_HOLE_RADIUS_RATIO), background, cv2.FILLED, cv2.LINE_AA)

    font_scale = min(
        MAX_TEXT_WIDTH_FRACTION * width / _measure_text_width(text, 1), height / LABEL_HEIGHT_PER_FONT_SCALE
    )
    text_origin = ((width - _measure_text_width(text, font_scale)) // 2, int(height * TEXT_BASELINE_FRACTION))
    cv2.putText(label, text, text_origin, FONT, font_scale, foreground, TEXT_THICKNESS_PIXELS, cv2.LINE_AA)
    return np.tile(label, (1, repeat_count, 1))


def _measure_text_width(text: str, font_scale: float) -> int:
    (width, _), _ = cv2.getTextSize(text, FONT, font_scale, TEXT_THICKNESS_PIXELS)
    return width


def draw_dots(background: Color, foreground: Color) -> np.ndarray:
    """Draw dots that alternate between two rows."""
    texture = np.full((3 * DOT_ROW_SPACING_PIXELS, DOT_COUNT * DOT_SPACING_PIXELS, 3), background, np.uint8)
    for index in range(DOT_COUNT):
        x = index * DOT_SPACING_PIXELS + DOT_SPACING_PIXELS // 2
        y = (1 + index % 2) * DOT_ROW_SPACING_PIXELS
        cv2.circle(texture, (x, y), DOT_RADIUS_PIXELS, foreground, cv2.FILLED, cv2.LINE_AA)
    return texture


@cache
def generate_wood(seed: int, side_pixels: int) -> np.ndarray:
    """Generate a square texture of horizontal planks. The result is cached, so do not modify it."""
    rng = np.random.default_rng(seed)
    plank_index_by_row = np.arange(side_pixels) * PLANK_COUNT // side_pixels
    plank_offsets = rng.normal(size=PLANK_COUNT)[plank_index_by_row, None]

    grain = np.ones((side_pixels, side_pixels), np.float32)
    for amplitude, grid_shape in WOOD_NOISE_LAYERS:
        noise = rng.normal(size=grid_shape).astype(np.float32)
        grain += amplitude * cv2.resize(noise, (side_pixels, side_pixels), interpolation=cv2.INTER_CUBIC)
    brightness = grain + PLANK_BRIGHTNESS_STD * plank_offsets
    gap_rows = np.arange(PLANK_COUNT) * side_pixels // PLANK_COUNT
    brightness[gap_rows] *= PLANK_GAP_BRIGHTNESS

    color = np.array(WOOD_COLOR) * rng.uniform(*WOOD_GAIN_RANGE)
    color += rng.uniform(-MAX_WOOD_COLOR_OFFSET, MAX_WOOD_COLOR_OFFSET, 3)
    return (brightness[..., None] * color).clip(0, 255).astype(np.uint8)
