"""A keyframe: an image and a mask, which the memory stores so that any model can compute descriptors from them."""

from dataclasses import dataclass

import cv2
import numpy as np

from insitu_ros.imaging import boxes
from insitu_ros.imaging.images import (
    decode_image_bytes,
    encode_jpeg,
    get_image_size,
    limit_image_size,
    resize_image,
    resize_mask,
)
from insitu_ros.stage_records import BufferedFrame, Match

# Pixels a side.
MAX_KEYFRAME_SIZE = 640
MAX_CROP_SIZE = 224
THUMBNAIL_SIZE = 128
MIN_CROP_WINDOW_SIZE = 8

CROP_SCALE = 2.6  # crop side over object side; it covers the widest close-up that a descriptor uses
THUMBNAIL_CROP_SCALE = 1.25
THUMBNAIL_JPEG_QUALITY = 80


@dataclass(frozen=True)
class Keyframe:
    jpeg: bytes
    png: bytes  # the object's mask, covering the whole image at any resolution
    negative: bool = False  # a correction: the masked region is not this object
    boxed: bool = False  # the object was selected by a box, so it need not be the subject of the whole frame

    @classmethod
    def from_mask(cls, jpeg: bytes, mask: np.ndarray, negative: bool = False, boxed: bool = False) -> "Keyframe":
        png = cv2.imencode(".png", mask.astype(np.uint8) * 255)[1].tobytes()
        return cls(jpeg, png, negative, boxed)

    @classmethod
    def from_frame(cls, frame: BufferedFrame, match: Match) -> "Keyframe":
        return cls.from_mask(encode_jpeg(frame.image), _paste_match_mask(frame, match), boxed=True)

    @classmethod
    def from_crop(cls, frame: BufferedFrame, match: Match) -> "Keyframe":
        """Keep only the match and its immediate surroundings."""
        mask = _paste_match_mask(frame, match)
        window = compute_crop_window(mask, CROP_SCALE)
        image = limit_image_size(frame.image[window], MAX_CROP_SIZE)
        return cls.from_mask(encode_jpeg(image), resize_mask(mask[window], get_image_size(image)), boxed=True)

    def decode_image(self) -> np.ndarray:
        """Return BGR uint8."""
        return decode_image_bytes(self.jpeg)

    def decode_mask(self, size: tuple[int, int] | None = None) -> np.ndarray:
        """Return booleans at `size`, (width, height), which defaults to the image's."""
        mask = decode_image_bytes(self.png, cv2.IMREAD_GRAYSCALE)
        mask = cv2.resize(mask, size or get_image_size(self.decode_image()))
        return mask >= max(1, mask.max() // 2)

    def compute_normalized_box(self) -> np.ndarray:
        """Return the mask's bounding box, xyxy as fractions of the image."""
        mask = decode_image_bytes(self.png, cv2.IMREAD_GRAYSCALE)
        return boxes.xywh_to_xyxy(cv2.boundingRect(mask)) / np.tile(get_image_size(mask), 2)

    def encode_thumbnail(self) -> bytes:
        """Return a square JPEG of the object."""
        image = self.decode_image()
        window = compute_crop_window(self.decode_mask(get_image_size(image)), THUMBNAIL_CROP_SCALE)
        return encode_jpeg(resize_image(image[window], (THUMBNAIL_SIZE, THUMBNAIL_SIZE)), THUMBNAIL_JPEG_QUALITY)


def _paste_match_mask(frame: BufferedFrame, match: Match) -> np.ndarray:
    # The box is in pixels of the original frame, and the buffered image may be smaller.
    normalized_box = boxes.xywh_to_xyxy(match.box) / np.tile(frame.size, 2)
    return paste_mask(match.mask, normalized_box, get_image_size(frame.image))


def paste_mask(box_mask: np.ndarray, normalized_box: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Return a boolean mask of `size`, (width, height), with `box_mask` resized into the xyxy `normalized_box`."""
    x, y, width, height = boxes.xyxy_to_clipped_xywh(normalized_box * np.tile(size, 2), size)
    mask = np.zeros((size[1], size[0]), bool)
    mask[y : y + height, x : x + width] = resize_mask(box_mask, (width, height))
    return mask


def compute_crop_window(mask: np.ndarray, scale: float) -> tuple[slice, slice]:
    """Return the rows and columns of a square around the mask, `scale` times its longer side.

    The square is shifted to lie inside the image, and is clipped where it is larger than the image.
    """
    box = boxes.xywh_to_xyxy(cv2.boundingRect(mask.astype(np.uint8)))
    image_size = np.array(get_image_size(mask))
    side = max(boxes.compute_box_sizes(box).max() * scale, MIN_CROP_WINDOW_SIZE)
    window_size = np.minimum(side, image_size).astype(int)
    left, top = np.clip(boxes.compute_centers(box) - window_size / 2, 0, image_size - window_size).astype(int)
    width, height = window_size
    return np.s_[top : top + height, left : left + width]
