import struct
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from insitu_ros.errors import BadInput, TooLarge
from insitu_ros.io.image_messages import decode_depth, decode_image, is_depth

# Three different smooth gradients, so that demosaicing and chroma subsampling change little.
ROWS, COLUMNS = np.mgrid[:48, :64]
BGR = np.dstack([40 + 2 * COLUMNS, 60 + 2 * ROWS, 220 - COLUMNS - ROWS]).astype(np.uint8)
BLUE, GREEN, RED = BGR.transpose(2, 0, 1).astype(float)
# BT.601 in video range, written out so that the reference is independent of OpenCV.
Y = np.rint(16 + 0.257 * RED + 0.504 * GREEN + 0.098 * BLUE).astype(np.uint8)
U = np.rint(128 - 0.148 * RED - 0.291 * GREEN + 0.439 * BLUE).astype(np.uint8)
V = np.rint(128 + 0.439 * RED - 0.368 * GREEN - 0.071 * BLUE).astype(np.uint8)
MILLIMETERS = (500 + 10 * ROWS + COLUMNS).astype(np.uint16)


def build_bayer_mosaic(pattern):
    channel = np.reshape(["bgr".index(letter) for letter in pattern], (2, 2))
    return BGR[ROWS, COLUMNS, channel[ROWS % 2, COLUMNS % 2]]


PIXELS_BY_LAYOUT = {
    "mono": BGR[..., 1],
    "bgr": BGR,
    "rgb": BGR[..., ::-1],
    "bgra": np.dstack([BGR, Y]),
    "rgba": np.dstack([BGR[..., ::-1], Y]),
    **{f"bayer_{pattern}": build_bayer_mosaic(pattern) for pattern in ("rggb", "bggr", "gbrg", "grbg")},
}
PLANES_BY_ENCODING = {
    **{f"{layout}8": [pixels] for layout, pixels in PIXELS_BY_LAYOUT.items()},
    **{f"{layout}16": [pixels.astype(np.uint16) * 256 + 7] for layout, pixels in PIXELS_BY_LAYOUT.items()},
    "8UC1": [BGR[..., 1]],
    "8UC3": [BGR],
    **{name: [np.dstack([U[:, ::2], Y[:, ::2], V[:, ::2], Y[:, 1::2]])] for name in ("yuv422", "uyvy")},
    **{name: [np.dstack([Y[:, ::2], U[:, ::2], Y[:, 1::2], V[:, ::2]])] for name in ("yuv422_yuy2", "yuyv")},
    "nv12": [Y, np.dstack([U, V])[::2, ::2]],
    "nv21": [Y, np.dstack([V, U])[::2, ::2]],
    "nv24": [Y, np.dstack([U, V]).reshape(96, 64)],
}


def build_raw_message(encoding, planes, padding=0, big_endian=False, **overrides):
    """Build an `Image` stand-in with `padding` extra bytes after each row. `overrides` replace its fields."""
    padding_bytes = b"\xff" * padding
    data = b""
    step = 0
    for plane_index, plane in enumerate(planes):
        dtype = plane.dtype.newbyteorder(">" if big_endian else "<")
        rows = [row.astype(dtype).tobytes() for row in plane]
        step = len(rows[0]) + padding
        if encoding == "nv24" and plane_index == 1:  # a chroma row is two steps long, including twice the padding
            rows = [first + second + padding_bytes for first, second in zip(rows[::2], rows[1::2], strict=True)]
        data += b"".join(row + padding_bytes for row in rows)
    fields = {"height": 48, "width": 64, "encoding": encoding, "is_bigendian": big_endian, "step": step, "data": data}
    return SimpleNamespace(**(fields | overrides))


def build_compressed_message(message_format, pixels, suffix=".png", header=b""):
    return SimpleNamespace(format=message_format, data=header + cv2.imencode(suffix, pixels)[1].tobytes())


def compute_max_error(image, expected):
    """Exclude the border, where demosaicing has no neighbors."""
    return np.abs(image.astype(int) - expected)[1:-1, 1:-1].max()


@pytest.mark.parametrize("big_endian", [False, True])
@pytest.mark.parametrize("padding", [0, 5])
@pytest.mark.parametrize("encoding", PLANES_BY_ENCODING)
def test_every_raw_encoding_decodes_to_the_same_image(encoding, padding, big_endian):
    image = decode_image(build_raw_message(encoding, PLANES_BY_ENCODING[encoding], padding, big_endian))
    expected = BGR[..., [1, 1, 1]] if encoding in ("mono8", "mono16", "8UC1") else BGR
    is_lossy = encoding.startswith(("yu", "uy", "nv", "bayer"))
    assert image.shape == BGR.shape
    assert image.dtype == np.uint8
    assert image.flags.c_contiguous
    assert compute_max_error(image, expected) <= (5 if is_lossy else 0)


@pytest.mark.parametrize(
    "message",
    [
        build_compressed_message("png", BGR),
        build_compressed_message("jpeg", BGR, ".jpg"),
        build_compressed_message("rgb8; jpeg compressed bgr8", BGR, ".jpg"),
        build_compressed_message("bgr8; png compressed rgb8", BGR[..., ::-1]),
        build_compressed_message("bgr16; png compressed bgr16", BGR.astype(np.uint16) * 257),
        build_compressed_message("bayer_grbg8; png compressed ", build_bayer_mosaic("grbg")),
    ],
    ids=lambda message: message.format,
)
def test_every_compressed_format_decodes_to_the_same_image(message):
    assert not is_depth(message)
    assert compute_max_error(decode_image(message), BGR) <= 6


@pytest.mark.parametrize(
    ("message", "expected_message"),
    [
        (build_raw_message("bgr8", [BGR], step=100), "step of 100 bytes, but a row needs 192"),
        (build_raw_message("bgr8", [BGR], data=bytes(50)), "50 bytes of data, but needs 9216"),
        (build_raw_message("nv12", [Y]), "needs 4608"),
        (build_raw_message("bgr8", [BGR], width=0), "is empty"),
        (build_raw_message("h264", [BGR]), "'h264' is unknown"),
        (build_raw_message("yuyv", [BGR], width=63), "odd size"),
        (build_raw_message("16UC1", [MILLIMETERS]), "holds depth"),
        (SimpleNamespace(format="jpeg", data=b"\xff\xd8\xff broken"), "not a readable image"),
    ],
)
def test_invalid_image_is_rejected_with_its_cause(message, expected_message):
    with pytest.raises(BadInput, match=expected_message):
        decode_image(message)


def test_oversized_image_is_rejected_before_its_data_is_read():
    with pytest.raises(TooLarge):
        decode_image(build_raw_message("bgr8", [BGR], width=100_000, height=100_000))


@pytest.mark.parametrize("big_endian", [False, True])
@pytest.mark.parametrize(("encoding", "depth"), [("16UC1", MILLIMETERS), ("32FC1", np.float32(MILLIMETERS / 1000))])
def test_raw_depth_keeps_the_units_of_its_encoding(encoding, depth, big_endian):
    message = build_raw_message(encoding, [depth], padding=3, big_endian=big_endian)
    assert is_depth(message)
    assert decode_depth(message).dtype == depth.dtype
    np.testing.assert_array_equal(decode_depth(message), depth)


@pytest.mark.parametrize(
    ("message_format", "header"),
    [
        ("16UC1; compressedDepth png", bytes(12)),
        ("16UC1; compressedDepth", b"\xff" * 12),
        ("16UC1; png compressed", b""),
    ],
)
def test_compressed_integer_depth_is_lossless(message_format, header):
    message = build_compressed_message(message_format, MILLIMETERS, header=header)
    np.testing.assert_array_equal(decode_depth(message), MILLIMETERS)


def test_compressed_float_depth_is_quantized_inverse_depth():
    scale = 10100.0
    offset = -1009.0
    values = np.rint(scale / (MILLIMETERS / 1000) + offset).astype(np.uint16)
    values[0, 0] = 0
    header = struct.pack("<iff", 0, scale, offset)
    depth = decode_depth(build_compressed_message("32FC1; compressedDepth png", values, header=header))
    assert np.isnan(depth[0, 0])
    np.testing.assert_allclose(depth[1:], MILLIMETERS[1:] / 1000, atol=1e-4)


@pytest.mark.parametrize(
    ("message", "expected_message"),
    [
        (SimpleNamespace(format="16UC1; compressedDepth rvl", data=bytes(40)), "RVL"),
        (build_compressed_message("jpeg", BGR, ".jpg"), "16-bit grayscale PNG"),
        (build_raw_message("bgr8", [BGR]), "16UC1 or 32FC1"),
    ],
)
def test_invalid_depth_is_rejected_with_its_cause(message, expected_message):
    with pytest.raises(BadInput, match=expected_message):
        decode_depth(message)


@st.composite
def fuzzed_raw_messages(draw):
    return build_raw_message(
        encoding=draw(st.sampled_from([*PLANES_BY_ENCODING, "16UC1", "32FC1", ""])),
        planes=[],
        big_endian=draw(st.booleans()),
        width=draw(st.integers(0, 8)),
        height=draw(st.integers(0, 8)),
        step=draw(st.integers(0, 40)),
        data=bytes(draw(st.integers(0, 600))),
    )


@st.composite
def fuzzed_compressed_messages(draw):
    """Valid image files with up to three bytes changed, and possibly truncated."""
    formats = ["png", "bayer_rggb8; png", "16UC1; compressedDepth", "32FC1; compressedDepth png"]
    message_format = draw(st.sampled_from(formats))
    pixels, suffix = draw(st.sampled_from([(BGR, ".jpg"), (BGR, ".png"), (MILLIMETERS, ".png"), (Y[:1, :1], ".png")]))
    header = bytes(12) if "compressedDepth" in message_format else b""
    data = bytearray(build_compressed_message(message_format, pixels, suffix, header).data)
    for _ in range(draw(st.integers(0, 3))):
        data[draw(st.integers(0, len(data) - 1))] = draw(st.integers(0, 255))
    length = draw(st.none() | st.integers(0, len(data)))
    return SimpleNamespace(format=message_format, data=data[:length])


@settings(max_examples=600, derandomize=True, deadline=None, database=None)
@given(fuzzed_raw_messages() | fuzzed_compressed_messages())
def test_fuzzed_message_is_decoded_or_rejected(message):
    for decode, expected_channel_shape in ((decode_image, (3,)), (decode_depth, ())):
        try:
            pixels = decode(message)
        except BadInput:
            continue
        assert pixels.size > 0
        assert pixels.shape[2:] == expected_channel_shape
