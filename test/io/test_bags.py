import os
from pathlib import Path

import numpy as np
import pytest
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_typestore

from insitu_ros.errors import BadInput
from insitu_ros.io.open_source import open_source

WIDTH = 8
HEIGHT = 6
CAMERA_MATRIX = np.array([50.0, 0, 4, 0, 50, 3, 0, 0, 1])
FIRST_RECORDING_SECOND = 100


class BagBuilder:
    """Collects a camera driver's messages, and writes them 1 s apart as a "ros1", "mcap" or "sqlite3" bag."""

    def __init__(self, directory, storage):
        self._storage = storage
        self._is_ros1 = storage == "ros1"
        self._path = directory / ("run.bag" if self._is_ros1 else "run")
        self._typestore = get_typestore(Stores.ROS1_NOETIC if self._is_ros1 else Stores.ROS2_JAZZY)
        self._messages = []

    def add_image(self, topic, stamp, pixel, encoding="rgb8", missing_byte_count=0, frame_id="camera"):
        """Add an image in which every pixel is `pixel`."""
        dtype = np.uint16 if encoding == "16UC1" else np.uint8
        data = np.tile(np.array(pixel, dtype), WIDTH * HEIGHT).view(np.uint8)
        message = self._create_message(
            "sensor_msgs/msg/Image",
            header=self._create_header(stamp, frame_id),
            height=HEIGHT,
            width=WIDTH,
            encoding=encoding,
            is_bigendian=0,
            step=len(data) // HEIGHT,
            data=data[missing_byte_count:],
        )
        self._messages.append((topic, message))

    def add_camera_info(self, topic, size=(WIDTH, HEIGHT), distortion_model="plumb_bob", camera_matrix=CAMERA_MATRIX):
        calibration = {"d": np.full(5, 0.1), "k": camera_matrix, "r": np.zeros(9), "p": np.zeros(12)}
        if self._is_ros1:
            calibration = {name.upper(): value for name, value in calibration.items()}
        roi = self._create_message(
            "sensor_msgs/msg/RegionOfInterest", x_offset=0, y_offset=0, height=0, width=0, do_rectify=False
        )
        message = self._create_message(
            "sensor_msgs/msg/CameraInfo",
            header=self._create_header(1, "camera"),
            width=size[0],
            height=size[1],
            distortion_model=distortion_model,
            binning_x=0,
            binning_y=0,
            roi=roi,
            **calibration,
        )
        self._messages.append((topic, message))

    def write_bag(self):
        if self._is_ros1:
            writer = rosbag1.Writer(self._path)
            serialize = self._typestore.serialize_ros1
        else:
            writer = rosbag2.Writer(self._path, version=9, storage_plugin=rosbag2.StoragePlugin[self._storage.upper()])
            serialize = self._typestore.serialize_cdr
        connections = {}
        with writer:
            for second, (topic, message) in enumerate(self._messages, start=FIRST_RECORDING_SECOND):
                if topic not in connections:
                    connections[topic] = writer.add_connection(topic, message.__msgtype__, typestore=self._typestore)
                writer.write(connections[topic], second * 10**9, serialize(message, message.__msgtype__))
        return self._path

    def _create_message(self, message_type, **fields):
        return self._typestore.types[message_type](**fields)

    def _create_header(self, stamp, frame_id):
        time = self._create_message("builtin_interfaces/msg/Time", sec=int(stamp), nanosec=round(stamp % 1 * 1e9))
        ros1_fields = {"seq": 0} if self._is_ros1 else {}
        return self._create_message("std_msgs/msg/Header", stamp=time, frame_id=frame_id, **ros1_fields)


@pytest.fixture(params=["ros1", "mcap", "sqlite3"])
def builder(request, tmp_path):
    return BagBuilder(tmp_path, request.param)


def test_color_topic_is_found_and_depth_is_paired_by_stamp(builder):
    builder.add_camera_info("/info")
    builder.add_image("/depth", 1.01, [500], "16UC1")  # recorded before its color frame
    builder.add_image("/color", 1.0, [10, 20, 30])
    builder.add_image("/color", 1.5, [11, 20, 30])
    builder.add_image("/depth", 1.5, [600], "16UC1")  # recorded after its color frame
    builder.add_image("/color", 2.0, [12, 20, 30])  # has no depth
    source = open_source(builder.write_bag(), depth="depth", camera_info="/info")
    frames = list(source)

    assert source.count == 3
    assert [frame.stamp for frame in frames] == [1, 1.5, 2]
    assert [frame.image[-1, -1].tolist() for frame in frames] == [[30, 20, 10], [30, 20, 11], [30, 20, 12]]
    assert frames[0].depth[0, 0] == 0.5
    assert frames[1].depth[0, 0] == pytest.approx(0.6, abs=1e-3)
    assert frames[2].depth is None
    assert frames[0].intrinsics.ravel().tolist() == CAMERA_MATRIX.tolist()
    assert frames[0].distortion.tolist() == [0.1] * 5


def test_calibration_at_another_resolution_is_scaled(builder):
    builder.add_camera_info("/info", size=(2 * WIDTH, 2 * HEIGHT))
    builder.add_image("/color", 1, [1, 2, 3])
    builder.add_image("/depth", 1, [500], "16UC1")
    [frame] = open_source(builder.write_bag(), depth="/depth", camera_info="/info")
    assert frame.intrinsics.diagonal().tolist() == [25, 25, 1]


@pytest.mark.parametrize(
    ("info_overrides", "depth_overrides", "expected_warning"),
    [
        ({"camera_matrix": np.zeros(9)}, {}, "not calibrated"),
        ({"distortion_model": "equidistant"}, {}, "fisheye"),
        ({}, {"frame_id": "depth_camera"}, "not registered to color: its frame_id is 'depth_camera'"),
        ({}, {"stamp": 2}, "within 0.05 s"),
        ({}, {"missing_byte_count": 9}, "87 bytes of data, but needs 96"),
    ],
)
def test_unusable_depth_keeps_the_frame_and_logs_the_cause(
    tmp_path, caplog, info_overrides, depth_overrides, expected_warning
):
    builder = BagBuilder(tmp_path, "mcap")
    builder.add_camera_info("/info", **info_overrides)
    builder.add_image("/color", 1, [1, 2, 3])
    builder.add_image("/depth", **{"stamp": 1, "pixel": [500], "encoding": "16UC1", **depth_overrides})
    [frame] = open_source(builder.write_bag(), depth="/depth", camera_info="/info")
    assert frame.depth is None
    assert expected_warning in caplog.text


def test_several_color_topics_require_a_selection(builder):
    builder.add_image("/left", 1, [1, 1, 1])
    builder.add_image("/right", 1, [2, 2, 2])
    path = builder.write_bag()
    with pytest.raises(BadInput, match=r"several color image topics.*/left, /right"):
        open_source(path)
    with pytest.raises(BadInput, match=r"no color image topic /rihgt.*/left, /right"):
        open_source(path, topic="/rihgt")
    assert [frame.image.max() for frame in open_source(path, topic="/right")] == [2]


def test_corrupt_frame_is_skipped_and_zero_stamps_become_recording_times(builder, caplog):
    for missing_byte_count in (0, 9, 0):
        builder.add_image("/color", 0, [1, 2, 3], missing_byte_count=missing_byte_count)
    stamps = [frame.stamp for frame in open_source(builder.write_bag())]
    assert stamps == [FIRST_RECORDING_SECOND, FIRST_RECORDING_SECOND + 2]
    assert "Skipped 1 broken frame" in caplog.text


@pytest.mark.parametrize(("storage", "suffix"), [("mcap", "mcap"), ("sqlite3", "db3")])
def test_storage_file_is_read_without_its_bag_directory(tmp_path, storage, suffix):
    builder = BagBuilder(tmp_path, storage)
    builder.add_image("/color", 1, [7, 7, 7])
    [storage_path] = builder.write_bag().glob(f"*.{suffix}")
    moved_path = storage_path.rename(tmp_path / storage_path.name)
    assert [frame.image.max() for frame in open_source(moved_path)] == [7]


@pytest.mark.skipif(not os.environ.get("INSITU_TEST_DATA"), reason="INSITU_TEST_DATA is not set")
def test_real_raw_and_compressed_bags_give_the_same_frame():
    directory = Path(os.environ["INSITU_TEST_DATA"], "inputs")
    [raw] = open_source(directory / "raw.bag", topic="/spot/camera/hand_color/image")
    [compressed] = open_source(directory / "compressed.bag", topic="/spot/camera/hand_color/image/compressed")
    assert raw.image.shape == (480, 640, 3)
    assert raw.stamp == compressed.stamp == pytest.approx(1648052479.617, abs=1e-3)
    # Compare the means of 16×16 blocks, since JPEG removes sensor noise.
    block_differences = (raw.image.astype(int) - compressed.image).reshape(30, 16, 40, 16, 3).mean(axis=(1, 3))
    assert np.abs(block_differences).mean() < 1
    with pytest.raises(BadInput, match="no color image topic"):
        open_source(directory / "compressedDepth.bag")
