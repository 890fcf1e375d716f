"""Procedural textures for objects and tables. Images are BGR uint8, and sizes are (width, height)."""

import string
from collections.abc import Sequence

import cv2
import numpy as np

Color = tuple[int, ...]  # BGR

TEXTURE_SIDE = 256  # pixels
TEXTURE_SIZE = (TEXTURE_SIDE, TEXTURE_SIDE)
TABLE_TEXTURE_SIZE = (512, 512)
HUE_COUNT = 180  # of OpenCV's 8-bit HSV
DEFAULT_GRAY_PROBABILITY = 0.35  # many products are near black, gray or white

# The smallest photo crop, as a fraction of the photo's side.
MIN_LABEL_CROP_FRACTION = 0.15
MIN_TABLE_CROP_FRACTION = 0.3

PHOTO_LABEL_PROBABILITY = 0.2  # that a label's background is a photo instead of one color
LABEL_WHITE = (240, 240, 240)
LABEL_BLACK = (25, 25, 25)
FONT_COUNT = 5  # the first of OpenCV's Hershey fonts
FONT_SCALES = (0.35, 0.6, 1.0, 1.5, 2.0)
MAX_MULTILINE_FONT_SCALE = 0.9  # larger text is a one-line brand name
LINE_HEIGHT_PIXELS = 30  # at a font scale of 1

# Cumulative probabilities of a label's graphic elements. The remainder are text.
PHOTO_ELEMENT_CUMULATIVE_PROBABILITY = 0.2
STRIPE_ELEMENT_CUMULATIVE_PROBABILITY = 0.35
ELLIPSE_ELEMENT_CUMULATIVE_PROBABILITY = 0.5

MAX_PLAIN_TEXTURE_STD = 25  # intensity levels; such a texture has no pattern for a variant to keep
VARIANT_ELEMENT_COUNT = 3

# Cumulative probabilities of the table textures. The remainder are one color with noise, like wood or stone.
PHOTO_TABLE_CUMULATIVE_PROBABILITY = 0.25
LABEL_TABLE_CUMULATIVE_PROBABILITY = 0.35
TILED_TABLE_CUMULATIVE_PROBABILITY = 0.5
RANDOM_TILES_PROBABILITY = 0.5  # the other tiled tables are checkerboards
TILE_GRAYS = ((235, 235, 235), (20, 20, 20))


def sample_color(rng: np.random.Generator, gray_probability: float = DEFAULT_GRAY_PROBABILITY) -> Color:
    is_gray = rng.random() < gray_probability
    hue = rng.integers(HUE_COUNT)
    saturation = rng.integers(25) if is_gray else rng.integers(90, 256)
    value = rng.integers(15, 256) if is_gray else rng.integers(70, 256)
    hsv_pixel = np.array([[[hue, saturation, value]]], np.uint8)
    return tuple(cv2.cvtColor(hsv_pixel, cv2.COLOR_HSV2BGR)[0, 0].tolist())


def sample_photo_crop(
    photos: Sequence[np.ndarray], size: tuple[int, int], min_fraction: float, rng: np.random.Generator
) -> np.ndarray:
    """Crop at least `min_fraction` of each side of a random photo, flip it at random, and resize it to `size`."""
    photo = photos[int(rng.integers(len(photos)))]
    height, width = (np.array(photo.shape[:2]) * rng.uniform(min_fraction, 1)).astype(int)
    top = rng.integers(photo.shape[0] - height + 1)
    left = rng.integers(photo.shape[1] - width + 1)
    crop = photo[top : top + height, left : left + width]
    if rng.choice([False, True]):
        crop = np.fliplr(crop)
    return cv2.resize(crop, size)


def generate_label_texture(photos: Sequence[np.ndarray], rng: np.random.Generator) -> np.ndarray:
    """Return a package label with stripes, logos, text and photos."""
    brand_colors = [sample_color(rng) for _ in range(3)]
    palette = [*brand_colors, LABEL_WHITE, LABEL_BLACK]
    background_colors = [brand_colors[0], brand_colors[0], LABEL_WHITE]
    texture = np.full((*TEXTURE_SIZE, 3), rng.choice(background_colors), np.uint8)
    if rng.random() < PHOTO_LABEL_PROBABILITY:
        texture = sample_photo_crop(photos, TEXTURE_SIZE, MIN_LABEL_CROP_FRACTION, rng)
    element_count = rng.integers(5, 14)
    for _ in range(element_count):
        _draw_label_element(texture, palette, photos, rng)
    return texture


def _draw_label_element(
    texture: np.ndarray, palette: Sequence[Color], photos: Sequence[np.ndarray], rng: np.random.Generator
) -> None:
    margin_pixels = 50
    left, top = rng.integers(0, TEXTURE_SIDE - margin_pixels, 2).tolist()
    width = min(int(rng.integers(30, 170)), TEXTURE_SIDE - left)
    height = min(int(rng.integers(20, 120)), TEXTURE_SIDE - top)
    color = palette[int(rng.integers(len(palette)))]
    type_sample = rng.random()
    if type_sample < PHOTO_ELEMENT_CUMULATIVE_PROBABILITY:
        crop = sample_photo_crop(photos, (width, height), MIN_LABEL_CROP_FRACTION, rng)
        texture[top : top + height, left : left + width] = crop
    elif type_sample < STRIPE_ELEMENT_CUMULATIVE_PROBABILITY:
        texture[top : top + height] = color
    elif type_sample < ELLIPSE_ELEMENT_CUMULATIVE_PROBABILITY:
        center = (left + width // 2, top + height // 2)
        cv2.ellipse(texture, center, (width // 2, height // 2), 0, 0, 360, color, cv2.FILLED)
    else:
        _draw_random_text(texture, left // 2, top, color, rng)


def _draw_random_text(texture: np.ndarray, left: int, top: int, color: Color, rng: np.random.Generator) -> None:
    font_scale = rng.choice(FONT_SCALES)
    thickness = int(1 + 2.5 * font_scale)
    line_count = 1 if font_scale > MAX_MULTILINE_FONT_SCALE else rng.integers(2, 7)
    for line_number in range(1, line_count + 1):
        letter_count = rng.integers(3, 12)
        word = "".join(rng.choice(list(string.ascii_letters), letter_count))
        font = int(rng.integers(FONT_COUNT))
        baseline = int(top + LINE_HEIGHT_PIXELS * font_scale * line_number)
        cv2.putText(texture, word, (left, baseline), font, font_scale, color, thickness, cv2.LINE_AA)


def generate_plain_texture(rng: np.random.Generator, gray_probability: float = DEFAULT_GRAY_PROBABILITY) -> np.ndarray:
    """Return 3×3 blocks of one to three colors, with faint multiplicative noise."""
    color_count = rng.choice([1, 1, 2, 3])
    palette = np.array([sample_color(rng, gray_probability) for _ in range(color_count)], np.uint8)
    block_colors = palette[rng.integers(color_count, size=(3, 3))]
    blocks = cv2.resize(block_colors, TEXTURE_SIZE, interpolation=cv2.INTER_NEAREST)
    noise_std = rng.uniform(0, 0.08)
    noise = cv2.resize(rng.normal(1, noise_std, (24, 24)), TEXTURE_SIZE)
    return np.clip(blocks * noise[..., None], 0, 255).astype(np.uint8)


def generate_texture_variant(texture: np.ndarray, photos: Sequence[np.ndarray], rng: np.random.Generator) -> np.ndarray:
    """Return a hard negative of the same product family: shift the hue of some rows, and add graphic elements."""
    if texture.std((0, 1)).max() < MAX_PLAIN_TEXTURE_STD:
        return generate_plain_texture(rng)
    hsv = cv2.cvtColor(texture, cv2.COLOR_BGR2HSV)
    first_row = rng.choice([0, TEXTURE_SIDE // 3, TEXTURE_SIDE // 2])
    hue_shift = rng.integers(20, 160)
    hsv[first_row:, :, 0] = (hsv[first_row:, :, 0].astype(int) + hue_shift) % HUE_COUNT
    variant = cv2.cvtColor(hsv, cv2.COLOR_HSV2BGR)
    for _ in range(VARIANT_ELEMENT_COUNT):
        _draw_label_element(variant, [sample_color(rng)], photos, rng)
    return variant


def generate_table_texture(photos: Sequence[np.ndarray], rng: np.random.Generator) -> np.ndarray:
    """Return a photo, a grid of labels, tiles, or one color with noise."""
    type_sample = rng.random()
    if type_sample < PHOTO_TABLE_CUMULATIVE_PROBABILITY:
        crop = sample_photo_crop(photos, TABLE_TEXTURE_SIZE, MIN_TABLE_CROP_FRACTION, rng)
        brightness = rng.uniform(0.5, 1)
        return (crop * brightness).astype(np.uint8)
    if type_sample < LABEL_TABLE_CUMULATIVE_PROBABILITY:
        grid_size = 3
        rows = [np.hstack([generate_label_texture(photos, rng) for _ in range(grid_size)]) for _ in range(grid_size)]
        return cv2.resize(np.vstack(rows), TABLE_TEXTURE_SIZE)
    if type_sample < TILED_TABLE_CUMULATIVE_PROBABILITY:
        return _generate_tiles(rng)
    noise_std = rng.uniform(0.01, 0.2)
    noise_shape = rng.choice([4, 12, 100, 300], 2)  # unequal sides give streaks
    noise = cv2.resize(rng.normal(1, noise_std, noise_shape), TABLE_TEXTURE_SIZE)
    desaturated_color = np.array(sample_color(rng)) * 0.5 + rng.uniform(10, 110)
    return np.clip(desaturated_color * noise[..., None], 0, 255).astype(np.uint8)


def _generate_tiles(rng: np.random.Generator) -> np.ndarray:
    grid_size = int(rng.integers(8, 70))
    if rng.random() < RANDOM_TILES_PROBABILITY:
        color_indices = rng.integers(2, size=(grid_size, grid_size))
    else:
        color_indices = np.indices((grid_size, grid_size)).sum(0) % 2
    palette = np.array([sample_color(rng), TILE_GRAYS[rng.integers(len(TILE_GRAYS))]], np.uint8)
    return cv2.resize(palette[color_indices], TABLE_TEXTURE_SIZE, interpolation=cv2.INTER_NEAREST)
