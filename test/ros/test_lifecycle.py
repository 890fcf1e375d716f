"""Lifecycle transitions, and changes to the memory file. The nodes run in this process, to inspect their resources."""

import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import rclpy
from rclpy.signals import SignalHandlerOptions

from insitu_ros.errors import Cancelled
from insitu_ros.ros.errors import Unavailable
from insitu_ros.ros.startup.bringup import create_nodes
from insitu_ros.ros.startup.node_config import NODES
from insitu_ros.ros.transport.links import LINK_CAPACITY
from insitu_ros.store.persistence.database import Database


@pytest.fixture(scope="module")
def environment(create_environment, two_object_memory_path):
    with create_environment(two_object_memory_path) as environment:
        rclpy.init(args=[], signal_handler_options=SignalHandlerOptions.NO)
        environment.callback(rclpy.try_shutdown)
        settings = {"memory": str(environment.memory_path), "discovery": False, "quality": "fast"}
        environment.nodes = dict(zip(NODES, create_nodes(NODES, settings, environment)))
        environment.idle_threads = set(threading.enumerate())
        change_all_states(environment, "configure", "activate")
        yield environment


@pytest.fixture(scope="module")
def camera(environment):
    with environment.create_camera() as camera:
        yield camera


def change_all_states(environment, *transitions):
    for transition in transitions:
        for node_name in NODES:
            environment.change_state(node_name, transition)


def get_thread_names():
    return {thread.name for thread in threading.enumerate()}


def is_file_open(path):
    return any(Path(file.path) == path.resolve() for file in psutil.Process().open_files())


def test_transitions_release_and_reacquire_every_resource(environment, camera, scenes):
    image = scenes.render_clutter().image
    camera.publish_until_stable(image)
    stages = [weakref.ref(node.stage) for node in environment.nodes.values()]
    assert is_file_open(environment.memory_path)

    change_all_states(environment, "deactivate")
    for node in environment.nodes.values():
        assert (list(node.subscriptions), list(node.timers)) == ([], [])
    assert environment.nodes["encoder"].get_recent_frames("/camera/color/image_raw") == []
    with pytest.raises(Unavailable, match="not active"):
        environment.client.forget("red mug")

    change_all_states(environment, "cleanup")
    assert not is_file_open(environment.memory_path)
    environment.wait_until(lambda: set(threading.enumerate()) <= environment.idle_threads)
    assert [stage() for stage in stages] == [None, None, None]

    assert environment.set_parameter("encoder", "look_interval", 0.2).successful
    assert environment.set_parameter("encoder", "device", "cpu").successful
    change_all_states(environment, "configure", "activate")
    assert environment.get_names(camera.publish_until_stable(image)) == environment.taught_names


def test_the_store_follows_the_min_score_of_the_filter(environment, camera, scenes):
    store_node = environment.nodes["centroid_store"]
    with camera.stream_frames([scenes.render_clutter().image]):
        for min_score in (0.7, 0.5):
            assert environment.set_parameter("temporal_filter", "min_score", min_score).successful
            environment.wait_until(lambda expected=min_score: store_node.stage.config.min_score == expected)


def test_deactivation_cancels_a_live_demonstration(environment, camera, scenes):
    feedback = []
    with camera.stream_frames(scenes.render_demonstration("rubber duck")), ThreadPoolExecutor() as pool:
        learning = pool.submit(environment.client.learn, "duck", duration=60, progress=feedback.append)
        environment.wait_until(lambda: feedback)
        environment.change_state("centroid_store", "deactivate")
        assert isinstance(learning.exception(), Cancelled)
    environment.change_state("centroid_store", "activate")
    assert feedback[-1].seconds_left > 0
    assert environment.client.objects().total == len(environment.taught_names)


def test_deactivation_ends_a_waiting_locate(environment):
    locate_server = environment.nodes["temporal_filter"]._locate_server
    with ThreadPoolExecutor() as pool:
        locating = pool.submit(environment.client.locate, "red mug", 100)
        environment.wait_until(lambda: locate_server._request_queues)
        environment.change_state("temporal_filter", "deactivate")
        with pytest.raises(Unavailable, match="not active"):
            locating.result()
    environment.change_state("temporal_filter", "activate")


def test_deactivation_ends_a_send_that_is_blocked_by_a_stalled_stage(environment, camera, monkeypatch):
    filter_node = environment.nodes["temporal_filter"]
    store_queue = environment.nodes["centroid_store"]._encoded_frames
    resume = threading.Event()

    def stall_update(_):
        resume.wait()
        return [], []

    monkeypatch.setattr(filter_node.stage, "update", stall_update)
    try:
        with camera.stream_frames([np.zeros((480, 640, 3), np.uint8)], fps=50):
            # Both queues are full, so the encoder and the store are blocked in their sends.
            environment.wait_until(
                lambda: filter_node._matches.pending_count == store_queue.pending_count == LINK_CAPACITY
            )
        environment.change_state("encoder", "deactivate")
        environment.wait_until(lambda: "camera_0" not in get_thread_names())
        environment.change_state("centroid_store", "deactivate")
        environment.wait_until(lambda: "encoded_frames" not in get_thread_names())
        environment.change_state("temporal_filter", "deactivate")
        assert "matches" in get_thread_names()  # no transition waited for the stalled thread
    finally:
        resume.set()
    change_all_states(environment, "activate")


def test_a_replaced_memory_file_is_followed_and_an_unusable_one_is_reported(
    environment, camera, scenes, two_object_memory_path
):
    def get_detected_names():
        return environment.get_names(camera.publish_until_stable(scenes.render_clutter().image))

    def replace_memory(mug_name):
        replacement_path = environment.directory / "replacement.db"
        shutil.copy(two_object_memory_path, replacement_path)
        with Database(replacement_path) as database:
            database.rename_object("red mug", mug_name)
        replacement_path.replace(environment.memory_path)
        environment.wait_until(lambda: get_detected_names() == ["cereal box", mug_name])

    replace_memory("cup")
    assert sorted(entry.name for entry in environment.client.objects().entries) == ["cereal box", "cup"]

    environment.memory_path.unlink()
    deleted_message, _ = environment.wait_for_diagnostic("centroid_store", str(environment.memory_path))
    assert get_detected_names() == ["cereal box", "cup"]

    environment.memory_path.write_text("not a database")
    environment.wait_until(lambda: environment.wait_for_diagnostic("centroid_store")[0] != deleted_message)
    environment.wait_for_diagnostic("centroid_store", str(environment.memory_path))
    assert get_detected_names() == ["cereal box", "cup"]

    replace_memory("red mug")
    environment.wait_for_diagnostic("centroid_store", "Running")
