"""Resizing, encoding and decoding of images. Color images are BGR uint8, and sizes are (width, height)."""

import io
from contextlib import suppress

import cv2
import numpy as np

from insitu_ros.config import LIMITS
from insitu_ros.errors import BadInput, TooLarge
from insitu_ros.imaging.validation import validate_image_size

DEFAULT_JPEG_QUALITY = 88


def get_image_size(image: np.ndarray) -> tuple[int, int]:
    return image.shape[1], image.shape[0]


def compute_limited_size(size: tuple[int, int], max_side: int) -> tuple[int, int]:
    """Scale `size` down, keeping its aspect ratio, until neither side exceeds `max_side` pixels."""
    scale = min(1.0, max_side / max(size))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def limit_image_size(image: np.ndarray, max_side: int) -> np.ndarray:
    """Return a copy that is at most `max_side` pixels wide and high."""
    return resize_image(image, compute_limited_size(get_image_size(image), max_side))


def resize_image(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resize with little aliasing. Repeated halving is many times faster than area averaging by other factors."""
    while image.shape[1] >= 2 * size[0] and image.shape[0] >= 2 * size[1]:
        image = downsample_by_two(image)
    return cv2.resize(image, size, interpolation=cv2.INTER_LINEAR)


def downsample_by_two(image: np.ndarray) -> np.ndarray:
    return cv2.resize(image, (image.shape[1] // 2, image.shape[0] // 2), interpolation=cv2.INTER_LINEAR)


def resize_mask(mask: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resize a boolean mask bilinearly, which gives smooth edges."""
    return cv2.resize(mask.astype(np.uint8) * 255, size) > 127


def encode_jpeg(image: np.ndarray, quality: int = DEFAULT_JPEG_QUALITY) -> bytes:
    return cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes()


def read_image_size(data: bytes, formats: tuple[str, ...] | None = None) -> tuple[int, int]:
    """Return the size in an image file's header. `formats` has Pillow's names of the formats to accept."""
    from PIL import Image

    try:
        with Image.open(io.BytesIO(data), formats=formats) as header:
            return header.size
    except Image.DecompressionBombError as error:
        raise TooLarge(f"An image is past the limit of {LIMITS.frame_pixels:,} pixels") from error
    except Exception as error:  # each of Pillow's parsers has its own exception types
        raise BadInput(f"These {len(data)} bytes are not a readable {' or '.join(formats or ['image'])}") from error


def decode_image_bytes(data: bytes, flags: int = cv2.IMREAD_COLOR) -> np.ndarray:
    """Decode an image file, by default to BGR with its EXIF rotation applied. The size is validated first."""
    validate_image_size(*read_image_size(data))
    with suppress(cv2.error):  # raised for a side of more than 2²⁰ pixels
        image = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
        if image is not None:
            return image
    raise BadInput(f"These {len(data)} bytes are a broken image")
