"""Decoding of `sensor_msgs` `Image` and `CompressedImage` messages, from rclpy or from a bag reader."""

import string
import struct
from typing import Any, NamedTuple

import cv2
import numpy as np

from insitu_ros.config import LIMITS
from insitu_ros.errors import BadInput, TooLarge
from insitu_ros.imaging.images import decode_image_bytes


class _PixelFormat(NamedTuple):
    """An encoding whose channels are interleaved in one plane."""

    channel_count: int
    conversion: int | None  # the cv2.cvtColor code that gives BGR, or None if the data is BGR
    bytes_per_channel: int = 1


# OpenCV names a Bayer pattern by the second and third pixels of the second row, and ROS by the top left 2×2 block.
_BAYER_CONVERSIONS = {
    "bayer_rggb": cv2.COLOR_BayerBG2BGR,
    "bayer_bggr": cv2.COLOR_BayerRG2BGR,
    "bayer_gbrg": cv2.COLOR_BayerGR2BGR,
    "bayer_grbg": cv2.COLOR_BayerGB2BGR,
}
# Each of these exists with the suffixes 8 and 16.
_CHANNEL_LAYOUTS = {
    "mono": _PixelFormat(1, cv2.COLOR_GRAY2BGR),
    "bgr": _PixelFormat(3, None),
    "rgb": _PixelFormat(3, cv2.COLOR_RGB2BGR),
    "bgra": _PixelFormat(4, cv2.COLOR_BGRA2BGR),
    "rgba": _PixelFormat(4, cv2.COLOR_RGBA2BGR),
    **{layout: _PixelFormat(1, conversion) for layout, conversion in _BAYER_CONVERSIONS.items()},
}
_YUV422_FORMATS = {
    "yuv422": _PixelFormat(2, cv2.COLOR_YUV2BGR_UYVY),
    "uyvy": _PixelFormat(2, cv2.COLOR_YUV2BGR_UYVY),
    "yuv422_yuy2": _PixelFormat(2, cv2.COLOR_YUV2BGR_YUY2),
    "yuyv": _PixelFormat(2, cv2.COLOR_YUV2BGR_YUY2),
}
_PACKED_FORMATS = {
    "8UC1": _CHANNEL_LAYOUTS["mono"],
    "8UC3": _CHANNEL_LAYOUTS["bgr"],
    "8UC4": _CHANNEL_LAYOUTS["bgra"],
    **_YUV422_FORMATS,
    **{f"{name}8": layout for name, layout in _CHANNEL_LAYOUTS.items()},
    **{f"{name}16": layout._replace(bytes_per_channel=2) for name, layout in _CHANNEL_LAYOUTS.items()},
}
_YUV420_CONVERSIONS = {"nv12": cv2.COLOR_YUV2BGR_NV12, "nv21": cv2.COLOR_YUV2BGR_NV21}
_DEPTH_DTYPES = {"16UC1": "u2", "mono16": "u2", "32FC1": "f4"}
# compressedDepth's header: a format number, then A and B of the quantization `value = A / depth + B`.
_COMPRESSED_DEPTH_HEADER = struct.Struct("<iff")


def is_depth(message: Any) -> bool:
    """Return whether the encoding denotes depth. mono16 is ambiguous, and counts as an intensity image."""
    encoding = message.format if _is_compressed(message) else message.encoding
    return encoding.startswith(("16UC1", "32FC1")) or "compressedDepth" in encoding


def decode_image(message: Any) -> np.ndarray:
    """Return (height, width, 3) BGR uint8. The array may be a view of the message's buffer."""
    if is_depth(message):
        raise BadInput("The message holds depth, not a color image")
    if _is_compressed(message):
        return _decode_compressed_image(message)
    if message.encoding in _PACKED_FORMATS:
        return _decode_packed_image(message)
    if message.encoding in _YUV420_CONVERSIONS:
        return _decode_yuv420_image(message)
    if message.encoding == "nv24":
        return _decode_nv24_image(message)
    raise BadInput(f"The image encoding {message.encoding!r} is unknown")


def decode_depth(message: Any) -> np.ndarray:
    """Return (height, width) uint16 millimeters or float32 meters. Zero, NaN and infinities mark invalid pixels."""
    if _is_compressed(message):
        return _decode_compressed_depth(message)
    if message.encoding not in _DEPTH_DTYPES:
        raise BadInput(f"Depth must be encoded as 16UC1 or 32FC1, not as {message.encoding!r}")
    dtype = _DEPTH_DTYPES[message.encoding]
    pixels = _view_pixels(message, dtype, channel_count=1, row_count=message.height)
    return np.ascontiguousarray(pixels[..., 0], dtype)  # also converts to native byte order


def _is_compressed(message: Any) -> bool:
    return hasattr(message, "format")


def _decode_packed_image(message: Any) -> np.ndarray:
    pixel_format = _PACKED_FORMATS[message.encoding]
    if message.encoding in _YUV422_FORMATS:
        _require_even_sides(message, message.width)
    pixels = _view_pixels(message, f"u{pixel_format.bytes_per_channel}", pixel_format.channel_count, message.height)
    if pixel_format.bytes_per_channel == 2:
        pixels = (pixels >> 8).astype(np.uint8)  # keep the high byte
    if pixel_format.conversion is None:
        return np.ascontiguousarray(pixels)
    return cv2.cvtColor(pixels, pixel_format.conversion)


def _decode_yuv420_image(message: Any) -> np.ndarray:
    """Decode a luma plane followed by an interleaved chroma plane of half its height."""
    _require_even_sides(message, message.width, message.height)
    planes = _view_pixels(message, "u1", channel_count=1, row_count=message.height * 3 // 2)
    return cv2.cvtColor(planes, _YUV420_CONVERSIONS[message.encoding])


def _decode_nv24_image(message: Any) -> np.ndarray:
    """Decode a luma plane followed by an interleaved chroma plane whose rows are twice as long."""
    width = message.width
    height = message.height
    planes = _view_pixels(message, "u1", channel_count=1, row_count=3 * height)
    luma = planes[:height, :, 0]
    chroma = np.ndarray(
        (height, width, 2), np.uint8, message.data, offset=height * message.step, strides=(2 * message.step, 2, 1)
    )
    # OpenCV has no video-range conversion for 4:4:4, so each pixel is doubled into a YUYV pair and converted as 4:2:2.
    yuyv = np.dstack([luma, chroma[..., 0], luma, chroma[..., 1]]).reshape(height, 2 * width, 2)
    doubled_image = cv2.cvtColor(yuyv, cv2.COLOR_YUV2BGR_YUY2)
    return np.ascontiguousarray(doubled_image[:, ::2])


def _require_even_sides(message: Any, *sides: int) -> None:
    """Chroma subsampling needs an even number of pixels along each subsampled side."""
    if any(side % 2 for side in sides):
        raise BadInput(f"A {message.encoding} image cannot have the odd size {message.width}×{message.height}")


def _view_pixels(message: Any, dtype: str, channel_count: int, row_count: int) -> np.ndarray:
    """Validate the message's geometry. Return a (row_count, width, channel_count) view without the row padding."""
    width = message.width
    height = message.height
    step = message.step
    channel_dtype = np.dtype(dtype).newbyteorder(">" if message.is_bigendian else "<")
    bytes_per_pixel = channel_count * channel_dtype.itemsize

    subject = f"The {width}×{height} {message.encoding} image"
    if width == 0 or height == 0:
        raise BadInput(f"{subject} is empty")
    if width * height > LIMITS.frame_pixels:
        raise TooLarge(f"{subject} is past the limit of {LIMITS.frame_pixels:,} pixels")
    if step < width * bytes_per_pixel:
        raise BadInput(f"{subject} has a step of {step} bytes, but a row needs {width * bytes_per_pixel}")
    if len(message.data) < row_count * step:
        raise BadInput(f"{subject} has {len(message.data)} bytes of data, but needs {row_count * step}")
    strides = (step, bytes_per_pixel, channel_dtype.itemsize)
    return np.ndarray((row_count, width, channel_count), channel_dtype, message.data, strides=strides)


def _decode_compressed_image(message: Any) -> np.ndarray:
    """image_transport's format is like "rgb8; jpeg compressed bgr8": the source encoding, then the stored one."""
    image = decode_image_bytes(bytes(message.data))
    source_encoding, _, stored_format = message.format.partition(";")
    if source_encoding.startswith("bayer") and source_encoding in _PACKED_FORMATS and "bgr" not in stored_format:
        mosaic = image[..., 0]  # stored as grayscale, without demosaicing
        return cv2.cvtColor(mosaic, _BAYER_CONVERSIONS[source_encoding.rstrip(string.digits)])
    if "compressed rgb" in stored_format:
        return cv2.cvtColor(image, cv2.COLOR_RGB2BGR)
    return image


def _decode_compressed_depth(message: Any) -> np.ndarray:
    if "rvl" in message.format:
        raise BadInput("Depth compressed as RVL is not supported: set the publisher's compressedDepth format to png")
    data = bytes(message.data)
    has_header = "compressedDepth" in message.format
    header_size = _COMPRESSED_DEPTH_HEADER.size if has_header else 0
    values = decode_image_bytes(data[header_size:], cv2.IMREAD_UNCHANGED)
    if values.dtype != np.uint16 or values.ndim != 2:
        raise BadInput(f"Compressed depth must be a 16-bit grayscale PNG, and this {message.format!r} message is not")
    is_inverse_depth = has_header and message.format.startswith("32FC1")
    if not is_inverse_depth:
        return values
    _, scale, offset = _COMPRESSED_DEPTH_HEADER.unpack_from(data)
    with np.errstate(all="ignore"):  # a division by zero gives an infinity, which marks an invalid pixel
        meters = scale / (values.astype(np.float32) - offset)
        return np.where(values > 0, meters, np.nan).astype(np.float32)
