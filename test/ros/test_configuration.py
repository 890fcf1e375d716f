"""Camera lists, parameter files, launch arguments, the transport profile and installation hints."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from insitu_ros.errors import BadInput
from insitu_ros.ros.startup.install_hints import format_install_hint
from insitu_ros.ros.startup.launch_arguments import list_launch_arguments, parse_launch_arguments
from insitu_ros.ros.startup.node_config import NODES, SETTINGS, CameraTopics, NodeConfig, get_camera_info_topic
from insitu_ros.ros.startup.parameters import validate_parameter_files
from insitu_ros.ros.transport import fastdds

ROOT = Path(__file__).parents[2]


def parse_with_defaults(**values):
    return parse_launch_arguments({argument.name: argument.default for argument in list_launch_arguments()} | values)


def test_cameras_are_listed_with_commas():
    cameras = NodeConfig(image="/a/image, /b/image", depth=",/b/depth").parse_camera_topics()
    assert cameras == [CameraTopics("/a/image", "", ""), CameraTopics("/b/image", "/b/depth", "")]
    with pytest.raises(BadInput, match="no more than image"):
        NodeConfig(image="/a", depth="/a_depth,/b_depth").parse_camera_topics()
    with pytest.raises(BadInput, match="twice"):
        NodeConfig(image="/a,/a").parse_camera_topics()


@pytest.mark.parametrize("image_topic", ["/a/image_raw", "/a/image_raw/compressed"])
def test_the_default_camera_info_topic(image_topic):
    assert get_camera_info_topic(image_topic) == "/a/camera_info"


@pytest.mark.parametrize(
    ("section", "setting", "cause"),
    [
        ("temporal_filter", "min_scor", "Did you mean 'min_score'"),
        ("temporal_fitler", "min_score", "Did you mean 'temporal_filter'"),
        ("encoder", "min_score", "min_score is a setting of temporal_filter, not encoder"),
        ("/arm/encoder", "device", "sets nothing for /encoder"),
    ],
)
def test_a_mistake_in_a_parameter_file_is_reported(tmp_path, section, setting, cause):
    path = tmp_path / "params.yaml"
    path.write_text(f"{section}:\n  ros__parameters:\n    {setting}: 1\n")
    with pytest.raises(BadInput, match=cause):
        validate_parameter_files(["--params-file", str(path)], "/")


def test_a_parameter_file_may_include_the_nodes_of_other_packages(tmp_path):
    path = tmp_path / "robot.yaml"
    path.write_text("arm:\n  encoders: {ros__parameters: {ticks: 1}}\n  encoder: {ros__parameters: {device: cpu}}\n")
    arguments = ["--params-file", str(path), "--params-file", str(ROOT / "config/params.yaml")]
    validate_parameter_files(arguments, "/arm")
    with pytest.raises(BadInput, match="sets nothing for /base/encoder"):
        validate_parameter_files(arguments, "/base")


def test_every_setting_is_a_launch_argument_and_none_is_passed_by_default():
    assert {argument.name for argument in list_launch_arguments()} >= set(SETTINGS)
    options = parse_with_defaults()
    assert options.executables == ("bringup",)
    assert (options.node_arguments, options.node_parameters) == (["--settings", "{}"], [])
    assert (options.console_arguments, options.rviz_arguments) == (None, None)


def test_launch_arguments_take_the_types_of_their_settings():
    options = parse_with_defaults(memory="2024", gamma="0.9", discovery="False", max_discovered="7")
    settings = json.loads(options.node_arguments[1])
    assert settings == {"memory": "2024", "gamma": 0.9, "discovery": False, "max_discovered": 7}


@pytest.mark.parametrize(("value", "expected"), [("true", NODES), ("True", NODES), ("1", NODES), ("0", ("bringup",))])
def test_separate_selects_the_executables(value, expected):
    assert parse_with_defaults(separate=value).executables == expected


def test_rviz_gets_the_clock_and_the_frame_but_not_the_parameter_file():
    options = parse_with_defaults(params_file="robot.yaml", use_sim_time="true", rviz="true", rviz_frame="map")
    assert options.node_parameters == ["robot.yaml", {"use_sim_time": True}]
    assert (options.rviz_arguments, options.rviz_parameters) == (["-f", "map"], [{"use_sim_time": True}])
    assert parse_with_defaults(rviz="true").rviz_arguments == []


def test_the_console_gets_the_namespace_of_an_including_launch_file():
    options = parse_with_defaults(console="true", console_port="9000", ros_namespace="/robot", namespace="arm/")
    assert options.console_arguments == ["console", "--namespace", "robot/arm", "--port", "9000"]


def test_the_launch_file_needs_no_library_from_pip():
    script = (
        "import sys, yaml; before = set(sys.modules); import insitu_ros.ros.startup.launch_arguments; "
        "print(*{name.partition('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["insitu_ros"]


@pytest.mark.parametrize(
    ("variables", "buffer_limit", "expected_additions"),
    [
        ({}, 2**22, {"FASTRTPS_DEFAULT_PROFILES_FILE": str(fastdds.PROFILE_PATH)}),
        ({"ROS_DISTRO": "lyrical"}, 2**22, {"FASTDDS_DEFAULT_PROFILES_FILE": str(fastdds.PROFILE_PATH)}),
        ({}, 212_992, {}),
        ({"FASTRTPS_DEFAULT_PROFILES_FILE": "mine.xml"}, 2**22, {}),
        ({"ROS_LOCALHOST_ONLY": "1"}, 2**22, {}),
    ],
)
def test_the_transport_profile_needs_a_large_buffer_and_never_overrides_the_user(
    monkeypatch, tmp_path, variables, buffer_limit, expected_additions
):
    limit_path = tmp_path / "rmem_max"
    limit_path.write_text(f"{buffer_limit}\n")
    monkeypatch.setattr(fastdds, "SOCKET_BUFFER_LIMIT_PATH", limit_path)
    monkeypatch.setattr(fastdds.os, "environ", dict(variables))
    fastdds.select_profile()
    assert fastdds.os.environ == variables | expected_additions


def test_the_install_hint_is_a_command_for_this_interpreter():
    assert f"{sys.executable} -m pip install -r " in format_install_hint(ModuleNotFoundError(name="faiss"))
    assert "colcon" in format_install_hint(ModuleNotFoundError(name="rclpy"))
