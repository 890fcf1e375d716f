"""Each node in its own process."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from insitu_ros.msg import Packet
from rclpy.serialization import deserialize_message, serialize_message
from rosbags.rosbag2 import Reader, Writer
from rosbags.typesys import Stores, get_typestore
from sensor_msgs.msg import Image
from std_msgs.msg import Header

from insitu_ros.errors import NoSuchObject
from insitu_ros.recognizer import Recognizer
from insitu_ros.ros.conversions import build_image_message, message_to_sighting
from insitu_ros.ros.errors import Unavailable
from insitu_ros.ros.startup.node_config import NODES
from insitu_ros.ros.transport import serialization
from insitu_ros.simulation.scenes import Clutter


@pytest.fixture(scope="module")
def environment(create_environment, two_object_memory_path):
    with create_environment(two_object_memory_path) as environment:
        environment.processes = {}
        for node_name in NODES:
            start_node(environment, node_name)
        environment.processes["encoder"].wait_for_log("Watching", 600)
        environment.client.wait()
        yield environment


@pytest.fixture(scope="module")
def camera(environment):
    with environment.create_camera() as camera:
        yield camera


def start_node(environment, node_name):
    environment.processes[node_name] = environment.start_executable(node_name, discovery=False, device="cpu")


def round_trip_through_bag(path, frames):
    with Writer(path, version=9) as writer:
        topic = writer.add_connection("/camera", "sensor_msgs/msg/Image", typestore=get_typestore(Stores.ROS2_JAZZY))
        for index, frame in enumerate(frames):
            writer.write(topic, index * 10**8, serialize_message(build_image_message(frame, Header())))
    with Reader(path) as reader:
        return [deserialize_message(bytes(data), Image) for _, _, data in reader.messages()]


def test_the_detections_equal_those_of_the_python_api(environment, camera, two_object_memory_path, clutter_frames):
    def summarize_detections(detections):
        return [(detection.name, detection.box, detection.mask.sum()) for detection in detections]

    with Recognizer(two_object_memory_path, discovery=False, device="cpu") as recognizer:
        # Connects every link, and leaves no tracks.
        camera.publish_until_stable(Clutter((), size=(64, 48)).shoot(0).image)
        for shot in clutter_frames[::4]:
            sighting = message_to_sighting(camera.publish_and_wait(shot.image))
            expected = recognizer.track(shot.image, stamp=sighting.stamp)
            assert summarize_detections(sighting.detections) == summarize_detections(expected)
            scores = [detection.score for detection in sighting.detections]
            assert scores == pytest.approx([detection.score for detection in expected], abs=1e-4)
    assert {"red mug", "cereal box"} <= {detection.name for detection in expected}


def test_teach_locate_rename_restart_and_forget(environment, camera, scenes, tmp_path):
    client = environment.client
    shot = scenes.render_clutter()
    feedback = []
    demonstration = round_trip_through_bag(tmp_path / "demonstration", scenes.render_demonstration("rubber duck"))
    with camera.stream_frames(demonstration, fps=5):
        assert client.learn("duck", progress=feedback.append).entry.name == "duck"
    assert feedback[-1].seconds_left == 0

    with camera.stream_frames(round_trip_through_bag(tmp_path / "clutter", [shot.image])):
        environment.wait_until(lambda: len(client.detections().detections) >= 3)
        (duck,) = client.locate("duck", 30).detections
        assert duck.box == pytest.approx(shot.ground_truth[2].box, abs=20)
        client.rename("duck", "toy")
        assert client.locate("toy", 30).detections[0].track_id == duck.track_id

        environment.processes["centroid_store"].stop_gracefully()
        start_node(environment, "centroid_store")
        client.wait()
        assert client.locate("toy", 30).detections[0].box == pytest.approx(duck.box, abs=20)

        client.forget("toy")
        with pytest.raises(NoSuchObject):
            client.locate("toy")
    assert environment.get_names(camera.publish_until_stable(shot.image)) == environment.taught_names


def test_a_rename_or_a_forget_triggers_an_inference_on_a_static_scene(environment, camera, scenes):
    client = environment.client
    image = scenes.render_clutter().image
    client.learn("can", clip=scenes.render_demonstration("soup can")[:1])
    with environment.record_topic(Packet, "insitu/internal/encoded_frames") as packets:
        environment.wait_until(lambda: camera.publish_and_wait(image) and packets)

        def is_frame_inferred():
            stamp = message_to_sighting(camera.publish_and_wait(image)).stamp
            environment.wait_until(lambda: serialization.deserialize_record(packets[-1]).frame_info.stamp == stamp)
            return serialization.deserialize_record(packets[-1]).result is not None

        def count_frames_to_inference():
            frame_count = 1
            while not is_frame_inferred():
                frame_count += 1
            return frame_count

        static_interval = 12  # frames: 3 s of stamps
        for change_memory in (lambda: client.rename("can", "tin"), lambda: client.forget("tin")):
            environment.wait_until(lambda: count_frames_to_inference() == static_interval)
            change_memory()
            assert count_frames_to_inference() < static_interval


def test_the_preview_comes_from_the_process_of_the_encoder(environment, camera, scenes):
    jpegs = []
    unsubscribe = environment.client.on_preview(lambda _, jpeg: jpegs.append(jpeg))
    with camera.stream_frames([scenes.render_clutter().image]):
        assert environment.wait_until(lambda: jpegs)[0].startswith(b"\xff\xd8")
    unsubscribe()


def test_a_record_of_another_version_is_reported(environment, monkeypatch):
    monkeypatch.setattr(serialization, "FORMAT_VERSION", 999)
    publisher = environment.node.create_publisher(Packet, "insitu/internal/matches", 1)

    def get_warning():
        publisher.publish(serialization.serialize_record(None))
        message, _ = environment.wait_for_diagnostic("temporal_filter")
        return message != "Running" and message

    assert "a record of format version 999" in environment.wait_until(get_warning)
    environment.node.destroy_publisher(publisher)


@pytest.mark.parametrize("node_name", NODES)
def test_detections_resume_and_calls_end_after_a_node_is_killed(environment, camera, scenes, node_name):
    def has_taught_names():
        return environment.get_names(camera.publish_until_stable(image)) == environment.taught_names

    image = scenes.render_clutter().image
    calls = {
        "centroid_store": lambda: environment.client.forget("red mug"),
        "temporal_filter": lambda: environment.client.locate("red mug", 100),
    }
    environment.processes[node_name].kill()
    environment.processes[node_name].wait()
    with ThreadPoolExecutor() as pool:
        call = pool.submit(calls[node_name]) if node_name in calls else None
        start_node(environment, node_name)
    if call is not None:
        assert isinstance(call.exception(), Unavailable)
        assert "was lost" in str(call.exception())
    assert environment.wait_until(has_taught_names)  # so the `forget` was not repeated
