"""The contents of messages: detections, TF, vision_msgs, result codes, and paired depth."""

from dataclasses import replace

import numpy as np
import pytest
from sensor_msgs.msg import CameraInfo, RegionOfInterest
from std_msgs.msg import Header

from insitu_ros import errors
from insitu_ros.io.camera_model import CameraModel, build_camera_model
from insitu_ros.records import Detection
from insitu_ros.ros.camera.depth_synchronizer import DepthSynchronizer
from insitu_ros.ros.conversions import (
    build_detection_array,
    build_image_message,
    compute_roi_center,
    detection_to_message,
    message_to_detection,
    seconds_to_stamp,
)
from insitu_ros.ros.errors import NotSeen, create_error
from insitu_ros.ros.publishers.tf import assign_frame_names, build_transforms
from insitu_ros.ros.publishers.vision_msgs import list_class_scores, select_detections
from insitu_ros.stage_records import FrameInfo, FrameSource

INTRINSICS = np.array([[600.0, 0, 320], [0, 610, 240], [0, 0, 1]])
MUG = Detection("mug", "taught", 0.75, (4, 5, 3, 2), np.array([[1, 0, 1], [0, 1, 1]], bool), track_id=3)
MUG_3D = replace(MUG, position=(0.5, 0.25, 1.0), extent=(0.1, 0.2, 0.3), orientation=(0.0, 1.0, 0.0, 0.0))
UNKNOWN = replace(MUG, name=None, kind="unknown", score=0.25, runner_up="cup", runner_up_score=0.25)


def build_array(*detections):
    frame_info = FrameInfo("/camera", 1.5, (640, 480), source=FrameSource(1, 500_000_001, "optical", 0, None, False))
    return build_detection_array(frame_info, detections, assign_frame_names(detections, "insitu", 0))


@pytest.mark.parametrize("detection", [MUG_3D, replace(UNKNOWN, observed=False)])
def test_a_detection_survives_a_round_trip(detection):
    received = message_to_detection(detection_to_message(detection, Header(), ""))
    assert vars(received) | {"mask": received.mask.tolist()} == vars(detection) | {"mask": detection.mask.tolist()}


def test_a_missing_position_is_not_the_origin():
    message = detection_to_message(MUG, Header(), "")
    assert not message.has_position
    assert np.isnan(message.position.z)


def test_each_instance_and_each_camera_has_its_own_tf_frame():
    detections = [
        replace(MUG_3D, track_id=9),
        MUG_3D,
        replace(MUG_3D, name="/a <b>", track_id=4),
        replace(MUG, track_id=1),
        replace(MUG_3D, name=None, track_id=2),
    ]
    assert assign_frame_names(detections, "insitu", 0) == {3: "insitu/mug", 9: "insitu/mug#9", 4: "insitu//a <b>"}
    assert assign_frame_names([MUG_3D], "arm/insitu", 1) == {3: "arm/insitu_2/mug"}


def test_only_observed_objects_with_a_position_have_a_transform():
    array = build_array(MUG_3D, replace(MUG_3D, track_id=4, observed=False), replace(MUG, track_id=5))
    (stamped,) = build_transforms(array)
    translation = stamped.transform.translation
    assert (stamped.header.stamp.nanosec, stamped.header.frame_id) == (500_000_001, "optical")
    assert stamped.child_frame_id == array.detections[0].tf_frame == "insitu/mug"
    assert (translation.x, translation.y, translation.z) == MUG_3D.position
    assert (stamped.transform.rotation.y, stamped.transform.rotation.w) == (1.0, 0.0)


@pytest.mark.parametrize(("requires_position", "expected_ids"), [(False, [3, 5]), (True, [3])])
def test_vision_msgs_leave_out_predicted_tracks(requires_position, expected_ids):
    array = build_array(MUG_3D, replace(MUG_3D, track_id=4, observed=False), replace(MUG, track_id=5))
    assert [detection.track_id for detection in select_detections(array, requires_position)] == expected_ids


def test_vision_msgs_have_a_hypothesis_for_every_detection_and_centered_boxes():
    mug, unknown = build_array(MUG, UNKNOWN).detections
    assert list_class_scores(mug) == [("mug", 0.75)]
    assert list_class_scores(unknown) == [("unknown", 0.75), ("cup", 0.25)]
    assert compute_roi_center(mug.box) == (5.5, 6.0)


@pytest.mark.parametrize(
    ("code", "expected"),
    [("TOO_LARGE", errors.TooLarge), ("NOT_SEEN", NotSeen), ("FROM_A_NEWER_VERSION", errors.InsituError)],
)
def test_a_result_code_maps_to_its_error(code, expected):
    assert type(create_error(code, "")) is expected


@pytest.mark.parametrize(("stamp", "expected_meters"), [(10.0, 1), (10.04, 2), (10.11, 3), (10.2, None)])
def test_depth_is_paired_by_the_nearest_stamp(stamp, expected_meters):
    synchronizer = DepthSynchronizer()
    for depth_stamp, millimeters in ((10.0, 1000), (10.033, 2000), (10.066, 3000)):
        header = Header(stamp=seconds_to_stamp(depth_stamp))
        synchronizer.add_message(build_image_message(np.full((6, 8), millimeters, np.uint16), header))
    camera_model = CameraModel(INTRINSICS, np.zeros(0), False)
    depth = synchronizer.find_depth(Header(stamp=seconds_to_stamp(stamp)), (640, 480), camera_model)
    assert (None if depth is None else depth.meters[0, 0]) == expected_meters


def test_the_camera_model_follows_cropping_binning_and_rectification():
    projection = [500.0, 0.0, 310.0, 0.0, 0.0, 500.0, 230.0, 0.0, 0.0, 0.0, 1.0, 0.0]
    info = CameraInfo(
        width=640, height=480, k=INTRINSICS.ravel(), d=[0.1] * 4, distortion_model="equidistant", p=projection
    )
    binned = build_camera_model(info, (320, 240), rectified=False)
    assert binned.intrinsics.tolist() == [[300, 0, 160], [0, 305, 120], [0, 0, 1]]
    assert (binned.distortion.tolist(), binned.fisheye) == ([0.1] * 4, True)
    rectified = build_camera_model(info, (640, 480), rectified=True)
    assert (rectified.intrinsics[0].tolist(), rectified.distortion.size) == ([500, 0, 310], 0)
    info.roi = RegionOfInterest(x_offset=100, y_offset=40, width=200, height=200)
    cropped = build_camera_model(info, (200, 200), rectified=False)
    assert cropped.intrinsics.tolist() == [[600, 0, 220], [0, 610, 200], [0, 0, 1]]
