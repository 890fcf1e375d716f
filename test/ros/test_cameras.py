"""Camera input of every type, QoS and encoding. One process subscribes to two cameras, the first with depth."""

import time

import cv2
import numpy as np
import pytest
from insitu_ros.msg import DetectionArray
from rclpy.qos import DurabilityPolicy, QoSProfile
from sensor_msgs.msg import CameraInfo, CompressedImage, Image
from std_msgs.msg import Header

from insitu_ros.imaging.boxes import compute_iou, xywh_to_xyxy
from insitu_ros.imaging.images import encode_jpeg
from insitu_ros.ros.conversions import build_compressed_image_message, build_image_message, roi_to_box, seconds_to_stamp
from insitu_ros.ros.transport import fastdds

FRONT_IMAGE = "/front/image_raw"
FRONT_DEPTH = "/front/depth"
FRONT_INFO = "/front/camera_info"
WRIST_IMAGE = "/wrist/image_raw"
MIN_IOU = 0.5


@pytest.fixture(scope="module")
def environment(create_environment, two_object_memory_path):
    with create_environment(two_object_memory_path) as environment:
        environment.start_all_nodes(
            image=f"{FRONT_IMAGE},{WRIST_IMAGE}", depth=FRONT_DEPTH, discovery=False, quality="fast"
        )
        yield environment


def assert_detected(result, shot, names):
    expected_boxes = {instance.name: instance.box for instance in shot.ground_truth}
    for name in names:
        boxes = [roi_to_box(detection.box) for detection in result.detections if detection.name == name]
        assert len(boxes) == 1, name
        assert compute_iou(xywh_to_xyxy(boxes[0]), xywh_to_xyxy(expected_boxes[name])) > MIN_IOU


def get_mug(result):
    return next(detection for detection in result.detections if detection.name == "red mug")


def wait_for_mug_position(environment, camera, shot, companions):
    def find_position():
        mug = get_mug(camera.publish_until_stable(shot.image, companions))
        return mug.has_position and (mug.position.x, mug.position.y, mug.position.z)

    return np.array(environment.wait_until(find_position))


def test_a_silent_topic_is_reported_with_the_available_topics(environment):
    with environment.create_camera("/usb_cam/image_raw"):
        message, _ = environment.wait_for_diagnostic("encoder", "The image topics are /usb_cam/image_raw.")
    assert f"No frames on {FRONT_IMAGE}" in message
    assert f"No frames on {FRONT_IMAGE}" in environment.bringup_process.log


def test_2d_detection_continues_without_depth_or_camera_info(environment, scenes):
    shot = scenes.render_clutter()
    with environment.create_camera(FRONT_IMAGE) as camera:
        result = camera.publish_until_stable(shot.image)
        with camera.stream_frames([shot.image]):
            message, values = environment.wait_for_diagnostic("encoder", f"No CameraInfo on {FRONT_INFO}")
    assert_detected(result, shot, environment.taught_names)
    assert not get_mug(result).has_position
    assert f"No depth on {FRONT_DEPTH}" in message
    assert values["device"].startswith(("cpu", "cuda"))


def test_the_subscription_follows_the_type_and_reliability_of_the_publisher(environment, scenes):
    image = scenes.render_clutter(size=(320, 240)).image
    jpeg = build_compressed_image_message(encode_jpeg(image))
    png = build_compressed_image_message(cv2.imencode(".png", image)[1], format="png")
    cases = [(Image, False, image), (CompressedImage, True, jpeg), (CompressedImage, False, png), (Image, True, image)]
    for message_type, is_reliable, content in cases:
        with environment.create_camera(WRIST_IMAGE, message_type, is_reliable) as camera:
            result = camera.publish_and_wait(content)
        assert (result.camera, result.width, result.height) == (WRIST_IMAGE, 320, 240)
        environment.wait_until(lambda: not environment.node.count_publishers(WRIST_IMAGE))


def test_each_camera_detects_the_taught_objects_with_its_own_tracks(environment, scenes):
    shot = scenes.render_clutter()
    with environment.create_camera(FRONT_IMAGE) as front, environment.create_camera(WRIST_IMAGE) as wrist:
        results = [camera.publish_until_stable(shot.image) for camera in (front, wrist)]
    for result in results:
        assert_detected(result, shot, environment.taught_names)
    track_ids = [detection.track_id for result in results for detection in result.detections]
    assert len(set(track_ids)) == len(track_ids)


def test_every_frame_of_a_fast_reliable_camera_is_processed_or_counted_as_dropped(environment, scenes):
    frames = [scenes.render_clutter(size=(1280, 720)).image, np.full((720, 1280, 3), 128, np.uint8)]
    with (
        environment.record_topic(DetectionArray, "insitu/detections") as results,
        environment.create_camera(WRIST_IMAGE) as camera,
    ):
        camera.publish_and_wait(frames[0])
        _, before = environment.wait_for_diagnostic("encoder")
        headers = [environment.create_header() for _ in range(60)]  # more inferences are due than can be run
        for index, header in enumerate(headers):
            camera.publish_frame(frames[index % 2], header)
            camera.publisher.wait_for_all_acked()
            time.sleep(0.01)  # an acknowledged frame may still be in the subscription's queue, of depth 5
        environment.wait_until(lambda: results and results[-1].header == headers[-1])
        _, after = environment.wait_for_diagnostic("encoder")

    def get_increase(counter):
        return int(after[f"{WRIST_IMAGE} {counter}"]) - int(before[f"{WRIST_IMAGE} {counter}"])

    assert get_increase("lost in transport") == 0
    assert get_increase("received") == len(headers)
    assert sum(result.header in headers for result in results) == len(headers) - get_increase("dropped")


@pytest.mark.skipif(not fastdds.allows_large_socket_buffer(), reason="net.core.rmem_max is under 4 MB")
def test_best_effort_frames_larger_than_the_shared_memory_segment_arrive(environment, scenes):
    frame = scenes.render_clutter(size=(1280, 720)).image
    with environment.create_camera(WRIST_IMAGE, is_reliable=False) as camera:
        camera.publish_and_wait(frame[:90, :160])
        for _ in range(10):  # each is published only once
            header = environment.create_header()
            camera.publish_frame(frame, header)
            assert environment.wait_for_result(header).width == 1280


def test_a_silent_best_effort_camera_gets_the_transport_hint(environment):
    with environment.create_camera(FRONT_IMAGE, is_reliable=False):
        message, _ = environment.wait_for_diagnostic("encoder", f"No frames on {FRONT_IMAGE}. Its best-effort")
    assert "net.core.rmem_max" in message


def test_encodings_give_the_same_detections(environment, scenes):
    shot = scenes.render_clutter()
    rgb = cv2.cvtColor(shot.image, cv2.COLOR_BGR2RGB)
    padded_rgb = build_image_message(np.pad(rgb, ((0, 0), (0, 3), (0, 0))), Header())
    padded_rgb.encoding = "rgb8"
    padded_rgb.width = 640
    yuyv = Image(height=480, width=640, encoding="yuv422_yuy2", step=1280)
    yuyv.data.frombytes(cv2.cvtColor(shot.image, cv2.COLOR_BGR2YUV_YUY2).tobytes())
    with environment.create_camera(WRIST_IMAGE) as camera:
        for message in (padded_rgb, yuyv):
            assert_detected(camera.publish_until_stable(message), shot, environment.taught_names)


def test_unreadable_frames_are_skipped_counted_and_logged_once(environment, scenes):
    image = scenes.render_clutter().image
    truncated = Image(height=480, width=640, encoding="bgr8", step=1920)
    with environment.create_camera(WRIST_IMAGE) as camera:
        camera.publish_and_wait(image)
        for message in (truncated, truncated, Image(encoding="h264")):
            camera.publish_frame(message)
            camera.publish_and_wait(image)
        camera.publish_frame(Image(encoding="bgr8"))
        _, values = environment.wait_for_diagnostic("encoder", "is empty")
    assert values[f"{WRIST_IMAGE} unreadable"] == "4"
    assert environment.bringup_process.log.count("has 0 bytes of data, but needs 921600") == 1


@pytest.mark.parametrize(
    ("rendered_size", "scale"), [((1280, 720), 1), ((480, 640), 1), ((1280, 720), 3), ((640, 480), 1)]
)
def test_boxes_are_in_the_pixels_of_each_frame(environment, scenes, rendered_size, scale):
    shot = scenes.render_clutter(("red mug",), rendered_size)
    image = cv2.resize(shot.image, None, fx=scale, fy=scale)
    with environment.create_camera(WRIST_IMAGE) as camera:
        result = camera.publish_until_stable(image)
    mug = get_mug(result)
    assert (result.height, result.width) == image.shape[:2]
    assert compute_iou(xywh_to_xyxy(roi_to_box(mug.box)), scale * xywh_to_xyxy(shot.ground_truth[0].box)) > MIN_IOU
    assert (mug.mask.width, mug.mask.height, mug.mask.encoding) == (mug.box.width, mug.box.height, "mono8")


def test_an_empty_result_is_published_with_the_exact_header_of_the_image(environment):
    header = Header(stamp=seconds_to_stamp(5.0), frame_id="/odd frame")
    header.stamp.nanosec = 123_456_789
    with environment.create_camera(WRIST_IMAGE) as camera:
        result = camera.publish_and_wait(np.full((240, 320, 3), 128, np.uint8), header)
    assert (result.header, result.detections) == (header, [])


def test_names_return_after_stamps_jump_back_or_stay_at_zero(environment, scenes):
    shot = scenes.render_clutter()
    with environment.create_camera(WRIST_IMAGE) as camera:
        camera.publish_until_stable(shot.image)
        for stamps in ([1, 1.25, 1.5, 1.75, 2], [0] * 40):
            results = [camera.publish_and_wait(shot.image, Header(stamp=seconds_to_stamp(stamp))) for stamp in stamps]
            assert_detected(results[-1], shot, environment.taught_names)


def test_every_depth_format_gives_the_same_position(environment, scenes):
    shot = scenes.render_clutter()
    millimeters = np.uint16(np.rint(np.clip(shot.depth, 0, 60) * 1000))
    with_holes = np.where(np.random.default_rng(0).random(shot.depth.shape) < 0.3, np.float32("nan"), shot.depth)
    compressed_depth_header = bytes(12)
    png = compressed_depth_header + cv2.imencode(".png", millimeters)[1].tobytes()
    contents_by_type = {
        Image: [shot.depth, millimeters, with_holes, millimeters[::2, ::2]],
        CompressedImage: [build_compressed_image_message(png, format="16UC1; compressedDepth")],
    }
    with environment.create_camera(FRONT_IMAGE) as camera, environment.create_camera(FRONT_INFO, CameraInfo) as info:
        for message_type, contents in contents_by_type.items():
            with environment.create_camera(FRONT_DEPTH, message_type) as depth:
                for content in contents:
                    companions = [(info, scenes.build_camera_info(shot)), (depth, content)]
                    position = wait_for_mug_position(environment, camera, shot, companions)
                    assert np.linalg.norm(position - shot.ground_truth[0].center) < 0.03


def test_unusable_depth_is_rejected_with_the_cause(environment, scenes):
    shot = scenes.render_clutter()
    with (
        environment.create_camera(FRONT_IMAGE) as camera,
        environment.create_camera(FRONT_INFO, CameraInfo) as info,
        environment.create_camera(FRONT_DEPTH) as depth,
    ):
        with camera.stream_frames([shot.image], companions=[(info, CameraInfo()), (depth, shot.depth)]):
            environment.wait_for_diagnostic("encoder", "its K has no focal length")
        cropped_depth = [(info, scenes.build_camera_info(shot)), (depth, shot.depth[:360])]
        with camera.stream_frames([shot.image], companions=cropped_depth):
            environment.wait_for_diagnostic("encoder", "Depth of 640×360 is not registered")
        stamp = seconds_to_stamp(7.0)
        with depth.stream_frames([shot.depth], header=Header(stamp=stamp, frame_id="depth_frame")):
            with camera.stream_frames([shot.image], header=Header(stamp=stamp, frame_id="optical")):
                environment.wait_for_diagnostic("encoder", "is 'depth_frame' but the color image's is 'optical'")
            with camera.stream_frames([shot.image]):
                environment.wait_for_diagnostic("encoder", "its stamps are never within")
        result = camera.publish_until_stable(shot.image, [(depth, np.zeros_like(shot.depth))])
    assert not get_mug(result).has_position


def test_latched_camera_info_is_received(environment, scenes):
    shot = scenes.render_clutter()
    with environment.create_camera(FRONT_IMAGE) as camera, environment.create_camera(FRONT_DEPTH) as depth:
        with (
            environment.create_camera(FRONT_INFO, CameraInfo) as info,
            camera.stream_frames([shot.image], companions=[(info, CameraInfo())]),
        ):
            environment.wait_for_diagnostic("encoder", "its K has no focal length")
        profile = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
        latched_publisher = environment.node.create_publisher(CameraInfo, FRONT_INFO, profile)
        latched_publisher.publish(scenes.build_camera_info(shot))
        position = wait_for_mug_position(environment, camera, shot, [(depth, shot.depth)])
        environment.node.destroy_publisher(latched_publisher)
    assert np.linalg.norm(position - shot.ground_truth[0].center) < 0.03
