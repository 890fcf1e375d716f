"""Scheduling of inference, with real change detection and optical flow but no network."""

from concurrent.futures import Future

import numpy as np
import pytest

from insitu_ros.encoder.camera_stream import CameraStream
from insitu_ros.encoder.scheduler import Workload

CPU = Workload(interval_seconds=0.2)


def create_done_future():
    future = Future()
    future.set_result(None)
    return future


def is_encoded(stream, frame, stamp, workload=CPU, next_frame=None):
    stream.ingest_frame(frame, stamp)
    return stream.scheduler.schedule_inference(create_done_future, workload, next_frame) is not None


def list_inference_stamps(frames, fps=30, workload=CPU):
    stream = CameraStream("")
    return [index / fps for index, frame in enumerate(frames) if is_encoded(stream, frame, index / fps, workload)]


@pytest.fixture
def image(clutter_frames):
    return clutter_frames[0].image


@pytest.mark.parametrize("fps", [5, 30, 60])
def test_the_inference_rate_of_a_moving_scene_is_independent_of_the_frame_rate(image, fps):
    stamps = list_inference_stamps((np.roll(image, 120 * index // fps, 1) for index in range(2 * fps)), fps)
    assert np.diff(stamps) == pytest.approx([0.2] * 9)


def test_a_static_scene_is_rarely_encoded(image):
    assert np.diff(list_inference_stamps([image] * 300)) == pytest.approx([0.2] * 3 + [3.0] * 3)


def test_a_memory_change_returns_a_static_scene_to_the_full_rate(image):
    stream = CameraStream("")
    encoded_indices = []
    for index in range(30):
        if index == 15:
            stream.scheduler.request_inference()
        if is_encoded(stream, image, index / 10):
            encoded_indices.append(index)
    assert encoded_indices == [0, 2, 4, 6, 15, 17, 19]


def test_a_backlog_throttles_inference_but_does_not_starve_it(image):
    stream = CameraStream("")
    encoded_indices = []
    for index in range(20):
        next_frame = Future() if index == 18 else create_done_future()
        if is_encoded(stream, np.roll(image, 8 * index, 1), index / 10, next_frame=next_frame):
            encoded_indices.append(index)
    assert encoded_indices == [0, 15, 18]


@pytest.mark.parametrize(("is_gpu", "interval"), [(False, 1.5), (True, 0.1)])
def test_learning_throttles_inference_on_a_cpu_only(image, is_gpu, interval):
    frames = [np.roll(image, 8 * index, 1) for index in range(31)]
    stamps = list_inference_stamps(frames, 10, Workload(0.2, is_learning=True, is_gpu=is_gpu))
    assert stamps == pytest.approx(np.arange(0, 3.01, interval))


def test_an_object_that_appears_is_encoded_at_once(image):
    frames = [np.roll(image, 2 * index, 1) for index in range(12)]
    for frame in frames[9:]:
        frame[20:70, 20:70] = (255, 0, 255)
    assert list_inference_stamps(frames) == pytest.approx([0, 6 / 30, 9 / 30])


def test_a_newer_frame_ends_the_wait_and_no_second_inference_starts_meanwhile(image):
    stream = CameraStream("")
    is_encoded(stream, image, 0)
    running = Future()
    next_frame = Future()

    def submit_and_receive_frame():
        next_frame.set_result(None)
        return running

    stream.ingest_frame(image, 1)
    assert stream.scheduler.schedule_inference(submit_and_receive_frame, CPU, next_frame) is running
    assert not is_encoded(stream, image, 5, next_frame=create_done_future())
    running.set_result(None)
    assert is_encoded(stream, image, 6, next_frame=create_done_future())
