"""Runs the real nodes, with cameras and subscribers to drive them. Each environment has its own ROS domain."""

import itertools
import os
import queue
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from insitu_ros.recognizer import Recognizer
from insitu_ros.simulation.scenes import Clutter, Demonstration

try:
    from diagnostic_msgs.msg import DiagnosticArray
    from insitu_ros.msg import DetectionArray
    from lifecycle_msgs.msg import Transition
    from lifecycle_msgs.srv import ChangeState
    from rcl_interfaces.srv import SetParameters
    from rclpy.parameter import Parameter
    from rclpy.qos import QoSProfile, ReliabilityPolicy
    from sensor_msgs.msg import CameraInfo, CompressedImage, Image
    from std_msgs.msg import Header

    from insitu_ros.ros.client import Client
    from insitu_ros.ros.conversions import build_image_message, seconds_to_stamp
    from insitu_ros.ros.transport.executors import create_private_node
except ModuleNotFoundError:  # the core's tests also run without ROS
    collect_ignore_glob = ["test_*.py"]

TIMEOUT_SECONDS = 180  # for any step, on a slow and loaded machine
STARTUP_TIMEOUT_SECONDS = 600  # a first start downloads and exports the model
EXIT_TIMEOUT_SECONDS = 20
POLL_SECONDS = 0.02
REPUBLISH_SECONDS = 3  # a frame is lost if it is published before all links are connected
STAMP_STEP_SECONDS = 0.25  # close to `look_interval`, so that few frames are needed for each inference
STABILIZATION_FRAME_COUNT = 5
FIRST_DOMAIN_ID = 40
DOMAIN_COUNT = 60
TAUGHT_NAMES = ["cereal box", "red mug"]
DEFAULT_SCENE = ("red mug", "cereal box", "rubber duck")

_domain_counter = itertools.count(7 * os.getpid())  # varies by process, so that concurrent runs rarely collide
_stamp_counter = itertools.count(1)


def wait_until(condition, timeout=TIMEOUT_SECONDS):
    """Return the first truthy value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Timed out after {timeout} s waiting for {condition}"
        time.sleep(POLL_SECONDS)
    return value


class LoggedProcess(subprocess.Popen):
    def __init__(self, command, log_path, **options):
        self._log_path = log_path
        with log_path.open("w") as output:
            super().__init__(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, **options)

    @property
    def log(self):
        return self._log_path.read_text()

    def wait_for_log(self, text, timeout=TIMEOUT_SECONDS):
        wait_until(lambda: self.poll() is not None or text in self.log, timeout)
        assert text in self.log

    def stop_gracefully(self):
        """Also checks the log, so that an unexpected exception in any process fails the test or module that ran it."""
        self.send_signal(signal.SIGINT)
        try:
            self.wait(EXIT_TIMEOUT_SECONDS)
        finally:
            self.kill()
            print(self.log)
        assert "Traceback" not in self.log


class FakeCamera:
    """Publishes arrays or messages on one topic. `companions` are (FakeCamera, content) pairs with the same header."""

    def __init__(self, environment, node, topic, message_type, is_reliable):
        self._environment = environment
        reliability = ReliabilityPolicy.RELIABLE if is_reliable else ReliabilityPolicy.BEST_EFFORT
        self.publisher = node.create_publisher(message_type, topic, QoSProfile(depth=5, reliability=reliability))

    def publish_frame(self, content, header=None, companions=()):
        header = header or Header(stamp=seconds_to_stamp(time.time()), frame_id="optical")
        for camera, companion_content in companions:
            camera.publish_frame(companion_content, header)
        message = build_image_message(content, header) if isinstance(content, np.ndarray) else content
        message.header = header
        self.publisher.publish(message)

    def publish_and_wait(self, content, header=None, companions=()):
        """Return the DetectionArray for this frame."""
        header = header or self._environment.create_header()
        wait_until(self.publisher.get_subscription_count)

        def request_result():
            self.publish_frame(content, header, companions)
            return self._environment.wait_for_result(header, REPUBLISH_SECONDS)

        return wait_until(request_result)

    def publish_until_stable(self, content, companions=()):
        """Return the DetectionArray after the tracks have had one second of stamps to converge on this frame."""
        for _ in range(STABILIZATION_FRAME_COUNT):
            result = self.publish_and_wait(content, companions=companions)
        return result

    @contextmanager
    def stream_frames(self, contents, fps=10, header=None, companions=()):
        """Publish in a loop on a background thread, stamped with the current time unless `header` is given."""
        stop = threading.Event()

        def publish_frames():
            for content in itertools.cycle(contents):
                self.publish_frame(content, header, companions)
                if stop.wait(1 / fps):
                    return

        thread = threading.Thread(target=publish_frames)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()


class RosTestEnvironment(ExitStack):
    """Owns processes, cameras and subscriptions, and releases them on exit."""

    wait_until = staticmethod(wait_until)
    taught_names = TAUGHT_NAMES

    def __init__(self, directory, namespace=""):
        super().__init__()
        self.directory = directory
        self.namespace = namespace
        self.memory_path = directory / "objects.db"
        self.node = self.enter_context(create_private_node("test", namespace))
        self.client = self.enter_context(Client(namespace, TIMEOUT_SECONDS))
        self._results = queue.SimpleQueue()
        self.node.create_subscription(DetectionArray, "insitu/detections", self._results.put, 100)
        self._log_counter = itertools.count()

    def start_process(self, *command, **options):
        log_path = self.directory / f"{next(self._log_counter)}.log"
        process = LoggedProcess([str(part) for part in command], log_path, **options)
        self.callback(process.stop_gracefully)
        return process

    def start_executable(self, program, *arguments, env=None, **settings):
        """Start one of the executables that the build installs."""
        prefixes = [*os.environ.get("AMENT_PREFIX_PATH", "").split(os.pathsep), sys.prefix]
        candidates = (Path(prefix, "lib/insitu_ros", program) for prefix in prefixes)
        command = [next(path for path in candidates if path.exists()), "--ros-args"]
        if self.namespace:
            command += ["-r", f"__ns:={self.namespace}"]
        for name, value in {"memory": self.memory_path, **settings}.items():
            command += ["-p", f"{name}:={value}"]
        return self.start_process(*command, *arguments, env=os.environ | (env or {}))

    def start_all_nodes(self, *arguments, **settings):
        self.bringup_process = self.start_executable("bringup", *arguments, **settings)
        self.bringup_process.wait_for_log("Watching", STARTUP_TIMEOUT_SECONDS)
        self.client.wait()

    @contextmanager
    def create_camera(self, topic="camera/color/image_raw", message_type=None, is_reliable=True):
        with ExitStack() as exit_stack:
            node = self.node
            if message_type is CompressedImage:  # Fast DDS allows one type for each topic in a participant
                node = exit_stack.enter_context(create_private_node("camera", self.namespace))
            camera = FakeCamera(self, node, topic, message_type or Image, is_reliable)
            exit_stack.callback(node.destroy_publisher, camera.publisher)
            yield camera

    @staticmethod
    def create_header():
        return Header(stamp=seconds_to_stamp(1000 + next(_stamp_counter) * STAMP_STEP_SECONDS), frame_id="optical")

    def wait_for_result(self, header, timeout=TIMEOUT_SECONDS):
        """Return the next DetectionArray with `header`, or None after `timeout` seconds without any."""
        try:
            while True:
                result = self._results.get(timeout=timeout)
                if result.header == header:
                    return result
        except queue.Empty:
            return None

    @contextmanager
    def record_topic(self, message_type, topic, qos=100):
        """Yield a list that receives the messages published from now on."""
        messages = []
        subscription = self.node.create_subscription(message_type, topic, messages.append, qos)
        try:
            yield messages
        finally:
            self.node.executor.create_task(self.node.destroy_subscription, subscription)

    def wait_for_diagnostic(self, node_name, containing=""):
        """Return the message and the values of the node's next status whose message contains the text."""
        with self.record_topic(DiagnosticArray, "/diagnostics") as arrays:

            def find_status():
                statuses = (status for array in arrays for status in array.status if status.name == node_name)
                return next((status for status in statuses if containing in status.message), None)

            status = wait_until(find_status)
        return status.message, {pair.key: pair.value for pair in status.values}

    def call_service(self, service_type, service_name, **fields):
        """Return the response to a plain rclpy client with the default QoS."""
        client = self.node.create_client(service_type, service_name)
        wait_until(client.service_is_ready)
        future = client.call_async(service_type.Request(**fields))
        wait_until(future.done)
        self.node.executor.create_task(self.node.destroy_client, client)
        return future.result()

    def set_parameter(self, node_name, name, value):
        parameter = Parameter(name, value=value).to_parameter_msg()
        return self.call_service(SetParameters, f"{node_name}/set_parameters", parameters=[parameter]).results[0]

    def change_state(self, node_name, transition):
        response = self.call_service(ChangeState, f"{node_name}/change_state", transition=Transition(label=transition))
        assert response.success, f"{node_name} failed to {transition}"

    @staticmethod
    def get_names(result):
        return sorted(detection.name for detection in result.detections if detection.name and detection.observed)


class RenderedScenes:
    """Renders each scene once."""

    @staticmethod
    @cache
    def render_demonstration(name):
        return [shot.image for shot in Demonstration(name).film(3, fps=5)]

    @staticmethod
    @cache
    def render_clutter(names=DEFAULT_SCENE, size=(640, 480)):
        return Clutter(names, size=size).shoot(0.0)

    @staticmethod
    def build_camera_info(shot):
        height, width = shot.image.shape[:2]
        return CameraInfo(height=height, width=width, k=shot.intrinsics.ravel())


@pytest.fixture(scope="session")
def scenes():
    return RenderedScenes


@pytest.fixture(scope="session")
def two_object_memory_path(taught_memory_path, tmp_path_factory):
    """A memory of TAUGHT_NAMES, which leaves the rubber duck for the tests to teach."""
    path = tmp_path_factory.mktemp("two_objects") / "objects.db"
    shutil.copy(taught_memory_path, path)
    with Recognizer(path) as recognizer:
        recognizer.forget("rubber duck")
    return path


@pytest.fixture(scope="session")
def create_environment(tmp_path_factory):
    """A context manager for a RosTestEnvironment, with an empty memory or a copy of `memory_path`."""

    @contextmanager
    def open_environment(memory_path=None, namespace=""):
        directory = tmp_path_factory.mktemp("ros")
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("ROS_AUTOMATIC_DISCOVERY_RANGE", "LOCALHOST")
            if os.environ.get("ROS_DISTRO") == "humble":  # which has no discovery range
                patch.setenv("ROS_LOCALHOST_ONLY", "1")
            patch.setenv("ROS_DOMAIN_ID", str(FIRST_DOMAIN_ID + next(_domain_counter) % DOMAIN_COUNT))
            patch.setenv("ROS_LOG_DIR", str(directory))
            with RosTestEnvironment(directory, namespace) as environment:
                if memory_path:
                    shutil.copy(memory_path, environment.memory_path)
                yield environment

    return open_environment
