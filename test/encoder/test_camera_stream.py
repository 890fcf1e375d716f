import numpy as np
import pytest

from insitu_ros.encoder.camera_stream import CameraStream
from insitu_ros.encoder.frame_buffer import MAX_BUFFERED_SECONDS


def test_optical_flow_is_in_fractions_of_the_frame(clutter_frames):
    stream = CameraStream("")
    image = clutter_frames[0].image
    assert stream.ingest_frame(image, 0).optical_flow is None
    flow = stream.ingest_frame(np.roll(image, (6, -12), (0, 1)), 0.1).optical_flow
    assert np.median(flow, (0, 1)) * (640, 480) == pytest.approx((-12, 6), abs=1)


@pytest.mark.parametrize(("shape", "stamp"), [((48, 64, 3), 0.9), ((24, 32, 3), 1.1)], ids=["time", "size"])
def test_there_is_no_flow_across_a_discontinuity(shape, stamp):
    stream = CameraStream("")
    stream.ingest_frame(np.zeros((48, 64, 3), np.uint8), 1)
    assert stream.ingest_frame(np.zeros(shape, np.uint8), stamp).optical_flow is None


def test_only_the_last_seconds_are_buffered():
    stream = CameraStream("")
    for index in range(300):
        stream.ingest_frame(np.zeros((48, 64, 3), np.uint8), index / 30)
    assert len(stream.buffer.get_frames()) == pytest.approx(30 * MAX_BUFFERED_SECONDS, abs=1)
    assert [frame.sequence for frame in stream.buffer.get_frames(290, 292)] == [290, 291, 292]
