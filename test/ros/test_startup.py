"""How the executables start, reject bad settings, and exit."""

import importlib.util
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from rcl_interfaces.srv import GetParameters
from rosgraph_msgs.msg import Clock

from insitu_ros.errors import Cancelled
from insitu_ros.ros.conversions import seconds_to_stamp, stamp_to_seconds
from insitu_ros.ros.errors import Unavailable

pytestmark = pytest.mark.integration


@pytest.fixture
def environment(create_environment):
    with create_environment() as environment:
        yield environment


def assert_fails_with(process, cause):
    assert process.wait(300) == 1
    assert cause in process.log


def get_parameters(environment, node_name, *names):
    return environment.call_service(GetParameters, f"{node_name}/get_parameters", names=list(names)).values


def interrupt_demonstration(environment, camera, scenes, signal_number):
    feedback = []
    process = environment.bringup_process
    with camera.stream_frames(scenes.render_demonstration("rubber duck")), ThreadPoolExecutor() as pool:
        learning = pool.submit(environment.client.learn, "duck", duration=60, progress=feedback.append)
        environment.wait_until(lambda: feedback)
        process.send_signal(signal_number)
        assert process.wait(10) == 0
        assert isinstance(learning.exception(), Cancelled | Unavailable)
    assert process.log.count("Watching") == 1


@pytest.mark.parametrize(
    ("program", "arguments", "cause"),
    [
        ("temporal_filter", ["-p", "min_scor:=0.7"], "Did you mean 'min_score'?"),
        ("temporal_filter", ["-p", "min_score:=7"], "min_score must be from 0.0 to 1.0"),
        ("temporal_filter", ["--params-file", "nowhere.yaml"], "nowhere.yaml"),
        ("bringup", ["-p", "encoder:quality:=fast"], "The nodes must agree on quality"),
        ("encoder", ["-p", "image:=/a camera"], "'/a camera' is not a valid topic name"),
    ],
)
def test_a_bad_setting_is_rejected(environment, program, arguments, cause):
    assert_fails_with(environment.start_executable(program, *arguments), cause)


def test_cuda_without_a_gpu_is_an_error(environment):
    encoder = environment.start_executable("encoder", device="cuda", env={"CUDA_VISIBLE_DEVICES": ""})
    assert_fails_with(encoder, "device is cuda, but")


def test_a_file_that_is_not_a_memory_is_not_modified(environment):
    environment.memory_path.write_text("my thesis")
    assert_fails_with(environment.start_executable("centroid_store"), str(environment.memory_path))
    assert environment.memory_path.read_text() == "my thesis"


def test_a_missing_library_gives_one_line_with_the_install_command(environment):
    script = "import sys; sys.modules['cv2'] = None; from insitu_ros.ros.startup.main import main; main('bringup')"
    process = environment.start_process(sys.executable, "-c", script)
    assert_fails_with(process, f"cv2 is missing: {sys.executable} -m pip install -r ")
    assert len(process.log.splitlines()) == 1


def test_a_parameter_file_with_a_bom_crlf_and_integers_is_read(environment):
    path = environment.directory / "my params.yaml"
    lines = ["# für den Arm", "/**:", "  ros__parameters:", "    min_score: 1", "    lost_seconds: 7", ""]
    path.write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    environment.start_executable("temporal_filter", "--params-file", path, autostart=False)
    values = get_parameters(environment, "temporal_filter", "min_score", "lost_seconds")
    assert [value.double_value for value in values] == [1.0, 7.0]


def test_the_device_of_one_node_applies_to_both_and_sigint_interrupts_a_demonstration(environment, scenes):
    environment.start_all_nodes("-p", "encoder:device:=cpu")
    assert get_parameters(environment, "centroid_store", "device")[0].string_value == "cpu"
    with environment.create_camera() as camera:
        interrupt_demonstration(environment, camera, scenes, signal.SIGINT)


def test_whole_frame_mode_on_simulated_time_until_sigterm(environment, scenes):
    frames = scenes.render_demonstration("rubber duck")
    environment.start_all_nodes(whole_frame=True, use_sim_time=True)
    with environment.create_camera() as camera:
        with camera.stream_frames(frames):  # the demonstration ends although nothing publishes /clock
            environment.client.learn("duck", duration=1.5)
        (detection,) = camera.publish_until_stable(frames[2]).detections
        assert (detection.name, detection.box.width, detection.box.height) == ("duck", 640, 480)

        clock_publisher = environment.node.create_publisher(Clock, "/clock", 1)
        header = environment.create_header()

        def has_expected_latency():
            clock_publisher.publish(Clock(clock=seconds_to_stamp(stamp_to_seconds(header.stamp) + 2)))
            _, values = environment.wait_for_diagnostic("temporal_filter")
            return values["latency (ms)"] == "2000"

        with camera.stream_frames(frames, header=header):
            environment.wait_until(has_expected_latency)
        interrupt_demonstration(environment, camera, scenes, signal.SIGTERM)


@pytest.mark.skipif(not importlib.util.find_spec("launch_ros"), reason="launch_ros has no wheel")
@pytest.mark.parametrize("separate", [False, True])
def test_the_launch_file(create_environment, two_object_memory_path, scenes, separate):
    with create_environment(two_object_memory_path, "/arm") as environment, environment.create_camera("/rgb") as camera:
        arguments = {
            "image": "/rgb",
            "memory": environment.memory_path,
            "namespace": "arm",
            "params_file": Path(__file__).parents[2] / "config/params.yaml",
            "gamma": 0.9,
            "separate": separate,
        }
        command = ["ros2", "launch", "--noninteractive", "insitu_ros", "bringup.launch.py"]
        launch = environment.start_process(*command, *(f"{name}:={value}" for name, value in arguments.items()))
        environment.client.wait(600)
        result = camera.publish_until_stable(scenes.render_clutter().image)
        assert environment.get_names(result) == environment.taught_names
        values = get_parameters(environment, "temporal_filter", "min_score", "gamma")
        assert [value.double_value for value in values] == [0.6, 0.9]
        launch.send_signal(signal.SIGINT)
        assert launch.wait(30) == 0
