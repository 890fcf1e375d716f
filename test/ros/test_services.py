"""The services, the action and the output topics of one process, in a namespace, with a camera that has depth."""

import sqlite3
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from rcl_interfaces.srv import DescribeParameters
from rclpy.qos import qos_profile_sensor_data
from sensor_msgs.msg import CameraInfo, CompressedImage, Image, RegionOfInterest
from std_msgs.msg import Header
from visualization_msgs.msg import Marker, MarkerArray

from insitu_ros import srv
from insitu_ros.errors import Cancelled, InsituError, NameTaken, NothingShown
from insitu_ros.imaging.boxes import compute_iou, xywh_to_xyxy
from insitu_ros.imaging.images import decode_image_bytes
from insitu_ros.io.image_messages import decode_image
from insitu_ros.ros.conversions import build_compressed_image_message, roi_to_box
from insitu_ros.ros.errors import Ambiguous, NotSeen
from insitu_ros.ros.startup.node_config import get_setting_names
from insitu_ros.store.persistence.database import Database

UNUSUAL_NAME = 'canard <b>"à" l\'eau/2'
TWO_MUGS = ("red mug", "soup can", "red mug")
DUCK_INDEX = 2  # in the default scene
BURST_SIZE = 200


@pytest.fixture(scope="module")
def environment(create_environment, two_object_memory_path):
    with create_environment(two_object_memory_path, "/arm") as environment:
        environment.start_all_nodes(depth="camera/depth", discovery=False, quality="fast")
        yield environment


@pytest.fixture(scope="module")
def client(environment):
    return environment.client


@pytest.fixture(scope="module")
def camera(environment):
    with environment.create_camera() as camera:
        yield camera


@pytest.fixture(scope="module")
def build_depth_companions(environment, scenes):
    """Gives the CameraInfo and the depth to publish with a shot, so that its objects have positions."""
    with (
        environment.create_camera("camera/depth") as depth,
        environment.create_camera("camera/color/camera_info", CameraInfo) as info,
    ):
        yield lambda shot: [(info, scenes.build_camera_info(shot)), (depth, shot.depth)]


@pytest.fixture(autouse=True)
def forget_added_objects(environment):
    yield
    for entry in environment.client.objects().entries:
        if entry.name not in environment.taught_names:
            environment.client.forget(entry.name)


def detect_duck(camera, shot):
    """Return the detection at the duck's true box, whatever its name."""
    expected_box = xywh_to_xyxy(shot.ground_truth[DUCK_INDEX].box)
    detections = camera.publish_until_stable(shot.image).detections
    (duck,) = [each for each in detections if compute_iou(xywh_to_xyxy(roi_to_box(each.box)), expected_box) > 0.5]
    return duck


def test_detections_and_other_calls_continue_during_a_live_demonstration(environment, client, camera, scenes):
    client.learn("can", clip=scenes.render_demonstration("soup can")[::7])
    camera.publish_and_wait(scenes.render_clutter(()).image)  # the first frame compiles the detection heads
    feedback = []
    with camera.stream_frames(scenes.render_demonstration("rubber duck"), fps=5), ThreadPoolExecutor() as pool:
        learning = pool.submit(client.learn, UNUSUAL_NAME, duration=4, progress=feedback.append)
        environment.wait_until(lambda: feedback)
        client.forget("can")
        assert client.detections().camera == "/arm/camera/color/image_raw"
        assert not learning.done()
        lesson = learning.result()
    assert (lesson.entry.name, lesson.entry.kind, lesson.looks_like) == (UNUSUAL_NAME, "taught", None)
    assert len(lesson.views) > 1
    assert decode_image_bytes(lesson.views[0]).ndim == 3
    assert feedback[0].seconds_left > feedback[-1].seconds_left == 0
    assert feedback[0].views < feedback[-1].views
    result = camera.publish_until_stable(scenes.render_clutter().image)
    assert environment.get_names(result) == [UNUSUAL_NAME, *environment.taught_names]


def test_a_roi_selects_the_object_in_a_large_frame_with_zero_stamps(client, camera, scenes):
    shot = scenes.render_clutter(size=(1280, 720))
    with camera.stream_frames([shot.image], header=Header()):
        client.learn("duck", duration=1, roi=shot.ground_truth[DUCK_INDEX].box)
    assert detect_duck(camera, shot).name == "duck"


def test_a_track_is_taught_and_its_views_are_replaced(client, camera, scenes):
    shot = scenes.render_clutter()
    duck = detect_duck(camera, shot)
    assert duck.kind == "unknown"
    client.learn("toy", track_id=duck.track_id)
    assert detect_duck(camera, shot).name == "toy"
    client.learn("toy", clip=scenes.render_demonstration("soup can")[::7], replace=True)
    assert detect_duck(camera, shot).name == ""


def test_a_correction_removes_the_name_from_a_track(environment, client, camera, scenes):
    shot = scenes.render_clutter()
    client.learn("toy", clip=scenes.render_demonstration("soup can")[::7])
    client.learn("toy", clip=scenes.render_demonstration("rubber duck")[::3])  # mislabeled, to cause a false positive
    duck = detect_duck(camera, shot)
    assert duck.name == "toy"
    client.correct("toy", duck.track_id)
    assert environment.get_names(camera.publish_until_stable(shot.image)) == environment.taught_names


def test_a_duplicate_object_is_reported_and_locate_is_ambiguous(client, camera, scenes):
    assert client.learn("second mug", clip=scenes.render_demonstration("red mug")).looks_like == "red mug"
    image = scenes.render_clutter().image
    camera.publish_until_stable(image)
    with camera.stream_frames([image]), pytest.raises(Ambiguous, match="look alike"):
        client.locate("red mug", 3)


def test_a_cancelled_demonstration_stores_nothing(environment, client, camera, scenes):
    cancel = threading.Event()
    with camera.stream_frames(scenes.render_demonstration("rubber duck")), pytest.raises(Cancelled):
        client.learn("duck", duration=60, progress=lambda _: cancel.set(), cancel=cancel)
    assert client.objects().total == len(environment.taught_names)


def test_a_demonstration_without_an_object_is_rejected(client, camera, scenes):
    with camera.stream_frames([scenes.render_clutter(()).image]), pytest.raises(NothingShown):
        client.learn("air", duration=0.5)


def test_a_demonstration_completes_after_its_caller_is_killed(environment, client, camera, scenes):
    script = "from insitu_ros.ros.client import Client; Client('/arm').learn('duck', duration=1, progress=print)"
    with camera.stream_frames(scenes.render_demonstration("rubber duck"), fps=5):
        caller = environment.start_process(sys.executable, "-u", "-c", script)
        caller.wait_for_log("seconds_left")
        caller.kill()
        environment.wait_until(lambda: client.objects(containing="DUCK").total)
    assert detect_duck(camera, scenes.render_clutter()).name == "duck"


def test_a_recurring_unknown_object_is_discovered_and_can_be_named(environment, client, camera, scenes, clutter_frames):
    def find_discovered_duck():
        for shot in clutter_frames[::5]:  # different viewpoints
            duck = detect_duck(camera, shot)
            if duck.kind == "discovered":
                return duck
        camera.publish_and_wait(clutter_frames[0].image[:48, :64])  # a change of size starts new tracks
        return None

    assert environment.set_parameter("centroid_store", "discovery", True).successful
    try:
        duck = environment.wait_until(find_discovered_duck)
    finally:
        assert environment.set_parameter("centroid_store", "discovery", False).successful
    assert (duck.name, "discovered") in [(entry.name, entry.kind) for entry in client.objects().entries]
    client.rename(duck.name, "duck")
    renamed = detect_duck(camera, clutter_frames[0])
    assert (renamed.name, renamed.kind) == ("duck", "taught")


@pytest.mark.parametrize(
    ("service", "service_type", "fields", "code", "cause"),
    [
        ("learn_object", srv.LearnObject, {"name": " "}, "BAD_INPUT", "name"),
        ("learn_object", srv.LearnObject, {"name": "x" * 1000}, "TOO_LARGE", "200"),
        ("learn_object", srv.LearnObject, {"name": "x", "duration": float("nan")}, "BAD_INPUT", "duration"),
        ("learn_object", srv.LearnObject, {"name": "x", "duration": 1e6}, "TOO_LARGE", "60 s"),
        ("learn_object", srv.LearnObject, {"name": "x", "roi": RegionOfInterest(width=5)}, "BAD_INPUT", "no area"),
        (
            "learn_object",
            srv.LearnObject,
            {"name": "x", "clip": [build_compressed_image_message(b"?")]},
            "BAD_INPUT",
            "image",
        ),
        ("learn_object", srv.LearnObject, {"name": "x", "track_id": 10**9}, "NO_SUCH_TRACK", "1000000000"),
        ("learn_object", srv.LearnObject, {"name": "x", "camera": "/rear"}, "NO_CAMERA", "/rear"),
        ("forget", srv.Forget, {"name": "unicorn"}, "NO_SUCH_OBJECT", "unicorn"),
        ("rename", srv.Rename, {"name": "red mug", "new_name": "cereal box"}, "NAME_TAKEN", "cereal box"),
        ("correct", srv.Correct, {"name": "red mug"}, "BAD_INPUT", "track_id"),
        ("import_objects", srv.ImportObjects, {"data": [1, 2, 3]}, "BAD_INPUT", "as an export"),
        ("locate", srv.Locate, {"name": "unicorn"}, "NO_SUCH_OBJECT", "unicorn"),
        ("locate", srv.Locate, {"name": "red mug", "timeout": -1.0}, "BAD_INPUT", "timeout"),
        ("locate", srv.Locate, {"name": "red mug", "timeout": 0.2}, "NOT_SEEN", "No frames"),
    ],
)
def test_an_invalid_request_gets_a_code_and_the_cause(environment, service, service_type, fields, code, cause):
    response = environment.call_service(service_type, f"insitu/{service}", **fields)
    assert (response.success, response.code) == (False, code)
    assert cause in response.message


@pytest.mark.parametrize(
    ("call", "expected_code"),
    [
        pytest.param(lambda client: client.objects(), "OK", id="list_objects"),
        pytest.param(lambda client: client.locate("red mug", 0.2), "NOT_SEEN", id="locate"),
        pytest.param(lambda client: client.learn("x", track_id=10**9, progress=print), "NO_SUCH_TRACK", id="teach"),
    ],
)
def test_every_call_of_a_burst_gets_its_response_or_busy(client, call, expected_code):
    barrier = threading.Barrier(BURST_SIZE)

    def get_result_code(_):
        barrier.wait()
        try:
            call(client)
        except InsituError as error:
            return error.code
        return "OK"

    with ThreadPoolExecutor(BURST_SIZE) as pool:
        codes = Counter(pool.map(get_result_code, range(BURST_SIZE)))
    assert codes[expected_code] > 0
    assert codes[expected_code] + codes["BUSY"] == BURST_SIZE


@pytest.mark.parametrize("lock_mode", ["IMMEDIATE", "EXCLUSIVE"])
def test_a_write_lock_of_another_process_blocks_only_writes(environment, client, camera, scenes, lock_mode):
    image = scenes.render_clutter().image
    camera.publish_until_stable(scenes.render_clutter(()).image)  # so that the names need a new match
    with ThreadPoolExecutor() as pool, closing(sqlite3.connect(environment.memory_path)) as connection:
        connection.execute(f"BEGIN {lock_mode}")
        renaming = pool.submit(client.rename, "cereal box", "carton")
        assert environment.get_names(camera.publish_until_stable(image)) == environment.taught_names
        with camera.stream_frames([image]):
            assert client.locate(" red mug ", 30).detections[0].name == "red mug"
        assert not renaming.done()
        connection.rollback()
        renaming.result()
    client.rename("carton", "cereal box")


def test_objects_are_listed_in_pages_with_thumbnails(environment, client, camera, scenes):
    pages = [client.objects(offset, 1, thumbnails=True) for offset in range(3)]
    assert [page.total for page in pages] == [2, 2, 2]
    assert sorted(entry.name for page in pages for entry in page.entries) == environment.taught_names
    first_entry = pages[0].entries[0]
    assert pages[0].thumbnails == {first_entry.id: client.thumbnail(first_entry.name)}
    assert not client.objects().thumbnails

    def get_last_seen():
        camera.publish_until_stable(scenes.render_clutter().image)
        return client.objects(containing="mug").entries[0].last_seen

    assert environment.wait_until(get_last_seen) > 1000


def test_an_import_restores_a_forgotten_object(environment, client, camera, scenes):
    image = scenes.render_clutter().image
    archive = client.export(["red mug"])
    with pytest.raises(NameTaken):
        client.import_(archive)
    client.forget("red mug")
    assert environment.get_names(camera.publish_until_stable(image)) == ["cereal box"]
    assert client.import_(archive) == ["red mug"]
    assert environment.wait_until(lambda: "red mug" in environment.get_names(camera.publish_until_stable(image)))


def test_a_change_by_another_process_reaches_the_nodes(environment, camera, scenes):
    def wait_for_name(name):
        image = scenes.render_clutter().image
        return environment.wait_until(lambda: name in environment.get_names(camera.publish_and_wait(image)))

    with Database(environment.memory_path) as database:
        database.rename_object("red mug", "cup")
        try:
            assert wait_for_name("cup")
        finally:
            database.rename_object("cup", "red mug")
    assert wait_for_name("red mug")


def test_locate_returns_every_instance_from_a_new_frame(environment, client, camera, scenes, build_depth_companions):
    def count_positions():
        return sum(detection.position is not None for detection in client.locate("red mug", 30).detections)

    shot = scenes.render_clutter(TWO_MUGS)
    camera.publish_until_stable(shot.image)
    with pytest.raises(NotSeen):
        client.locate("red mug", 0.3)  # it is in the last frame, which is older than the request
    with camera.stream_frames([shot.image], companions=build_depth_companions(shot)):
        environment.wait_until(lambda: count_positions() == 2)
        sighting = client.locate("red mug", 30)
        with pytest.raises(Ambiguous, match="There are 2"):
            client.locate("red mug", 30, unique=True)
        with pytest.raises(NotSeen):
            client.locate("cereal box", 0.5)
    assert sighting.frame_id == "optical"
    assert [detection.name for detection in sighting.detections] == ["red mug", "red mug"]


def test_the_client_works_inside_the_callback_of_another_node(environment, client):
    totals = []
    timer = environment.node.create_timer(0.05, lambda: totals.append(client.objects().total))
    assert environment.wait_until(lambda: totals)[0] == len(environment.taught_names)
    timer.cancel()


def test_the_pick_loop_example(environment, client, camera, scenes, build_depth_companions):
    shot = scenes.render_clutter(("red mug",))
    example_path = Path(__file__).parents[2] / "examples/pick_loop.py"
    with camera.stream_frames([shot.image], companions=build_depth_companions(shot)):
        environment.wait_until(lambda: client.locate("red mug", 30).detections[0].position)
        example = environment.start_process(
            sys.executable, example_path, "--namespace", "/arm", "red mug", "cereal box"
        )
        assert example.wait(120) == 0
    picked_line, skipped_line = example.log.splitlines()
    position = np.array(picked_line.split()[4:7], float)
    assert np.linalg.norm(position - shot.ground_truth[0].center) < 0.03
    assert skipped_line.startswith("Skipping cereal box")


def test_debug_images_are_annotated_and_have_the_header_of_the_frame(environment, client, camera, scenes):
    shot = scenes.render_clutter(size=(1280, 720))
    camera.publish_until_stable(shot.image)
    previews = []
    headers = []
    unsubscribe = client.on_preview(lambda *preview: previews.append(preview))
    with (
        environment.record_topic(Image, "insitu/detections/image") as raw_images,
        environment.record_topic(CompressedImage, "insitu/detections/image/compressed") as compressed_images,
    ):

        def has_all_images():
            headers.append(camera.publish_and_wait(shot.image).header)
            return raw_images and compressed_images and previews

        environment.wait_until(has_all_images)
    unsubscribe()
    sighting, jpeg = previews[0]
    preview = decode_image_bytes(jpeg)
    assert (sighting.size, preview.shape) == ((1280, 720), (360, 640, 3))
    mug = next(detection for detection in sighting.detections if detection.name == "red mug")
    x, y, width, height = (value // 2 for value in mug.box)
    for message in (raw_images[0], compressed_images[0]):
        difference = np.abs(decode_image(message).astype(int) - preview).mean(axis=2)
        assert message.header in headers
        assert difference[y : y + height, x : x + width].mean() > 10 > difference[-20:].mean()


def test_markers_are_boxes_or_rays_and_are_deleted_with_the_object(environment, camera, scenes, build_depth_companions):
    shot = scenes.render_clutter(("red mug",))
    companions = build_depth_companions(shot)
    with environment.record_topic(MarkerArray, "insitu/detections/markers") as arrays:

        def find_marker(image, marker_type, companions=()):
            camera.publish_until_stable(image, companions)
            markers = arrays[-1].markers if arrays else []
            return next((marker for marker in markers if marker.type == marker_type), None)

        box = environment.wait_until(lambda: find_marker(shot.image, Marker.CUBE, companions))
        assert find_marker(shot.image, Marker.TEXT_VIEW_FACING, companions).text.startswith("red mug")
        ray = environment.wait_until(lambda: find_marker(shot.image, Marker.LINE_LIST))
        environment.wait_until(lambda: not find_marker(scenes.render_clutter(()).image, Marker.LINE_LIST))
    center = np.array(shot.ground_truth[0].center)
    ray_end = ray.points[1]
    assert abs(box.pose.position.z - center[2]) < 0.03
    assert np.dot([ray_end.x, ray_end.y, ray_end.z], center / np.linalg.norm(center)) > 0.999
    deleted = {(marker.ns, marker.id) for array in arrays for marker in array.markers if marker.action == Marker.DELETE}
    assert {(box.ns, box.id), (ray.ns, ray.id)} <= deleted


def test_vision_msgs_arrays_are_published(environment, camera, scenes, build_depth_companions):
    vision_msgs = pytest.importorskip("vision_msgs.msg", reason="vision_msgs has no wheel")
    shot = scenes.render_clutter()
    mug = shot.ground_truth[0]
    with (
        environment.record_topic(
            vision_msgs.Detection2DArray, "insitu/detections_2d", qos_profile_sensor_data
        ) as arrays_2d,
        environment.record_topic(vision_msgs.Detection3DArray, "insitu/detections_3d") as arrays_3d,
    ):

        def has_all_objects():
            camera.publish_until_stable(shot.image, build_depth_companions(shot))
            return arrays_2d and arrays_3d and len(arrays_3d[-1].detections) == 3

        environment.wait_until(has_all_objects)
    by_name = {detection.results[0].hypothesis.class_id: detection for detection in arrays_2d[-1].detections}
    assert sorted(by_name) == ["cereal box", "red mug", "unknown"]
    x, _, width, _ = mug.box
    assert abs(by_name["red mug"].bbox.center.position.x - (x + width / 2)) < 15
    mug_3d = next(detection for detection in arrays_3d[-1].detections if detection.id == by_name["red mug"].id)
    assert abs(mug_3d.bbox.center.position.z - mug.center[2]) < 0.03


def test_tf_has_a_frame_for_each_instance_while_it_is_in_view(environment, camera, scenes, build_depth_companions):
    tf2_msgs = pytest.importorskip("tf2_msgs.msg", reason="tf2_msgs has no wheel")

    def publish_scene(names):
        shot = scenes.render_clutter(names)
        return camera.publish_until_stable(shot.image, build_depth_companions(shot))

    with environment.record_topic(tf2_msgs.TFMessage, "/tf") as messages:
        environment.wait_until(lambda: publish_scene(TWO_MUGS) and messages and len(messages[-1].transforms) == 2)
        first_frame, second_frame = sorted(transform.child_frame_id for transform in messages[-1].transforms)
        publish_scene(())
        message_count = len(messages)
        publish_scene(())
        assert len(messages) == message_count
    assert first_frame == second_frame.partition("#")[0] == "arm/insitu/red mug"


def test_parameters_are_described_and_validated_and_live_ones_take_effect(environment, camera, scenes):
    names = get_setting_names("temporal_filter")
    response = environment.call_service(DescribeParameters, "temporal_filter/describe_parameters", names=names)
    assert all(descriptor.description for descriptor in response.descriptors)
    assert response.descriptors[names.index("min_score")].floating_point_range[0].to_value == 1.0
    for node_name, name, value, cause in (
        ("temporal_filter", "min_score", 1.5, "range"),
        ("temporal_filter", "min_score", "high", "type"),
        ("encoder", "device", "cpu", "only while the node is unconfigured"),
    ):
        assert cause in environment.set_parameter(node_name, name, value).reason
    image = scenes.render_clutter().image
    assert environment.set_parameter("temporal_filter", "min_score", 1).successful
    assert environment.get_names(camera.publish_until_stable(image)) == []
    assert environment.set_parameter("temporal_filter", "min_score", 0.5).successful
    assert environment.get_names(camera.publish_until_stable(image)) == environment.taught_names
