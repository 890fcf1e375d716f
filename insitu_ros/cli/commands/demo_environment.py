"""What the demo runs on: the real nodes in a child process, a simulated camera that publishes to them, and a client."""

import os
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from queue import Empty, SimpleQueue
from tempfile import TemporaryDirectory
from threading import Event
from typing import Any

import numpy as np

from insitu_ros.cli.options import format_flag
from insitu_ros.errors import InsituError
from insitu_ros.records import Detection
from insitu_ros.ros.client import Client
from insitu_ros.ros.errors import Unavailable
from insitu_ros.ros.publishers.simulated_camera import CameraPublisher
from insitu_ros.ros.results import Sighting

DOMAIN_IDS = range(60, 100)  # far from the default domain 0, and within the 0 to 101 that is safe on Linux
SUBSCRIBER_TIMEOUT_SECONDS = 30.0  # for the encoder to subscribe to the camera
RESULT_TIMEOUT_SECONDS = 10.0  # for one frame's detections on a slow machine
PUBLISH_ATTEMPT_COUNT = 3  # a new subscription misses the results that are published before DDS has matched it
MAX_STAMP_DIFFERENCE_SECONDS = 1e-3  # covers the rounding of a stamp in a message header
STARTUP_POLL_SECONDS = 1.0  # between checks that the starting process is still alive
SHUTDOWN_TIMEOUT_SECONDS = 10.0  # between SIGTERM and SIGKILL


class DemoEnvironment(AbstractContextManager["DemoEnvironment"]):
    """Has its own namespace and a temporary memory, so that it cannot affect a real robot's.

    `settings` are fields of `Config`. The constructor returns when the nodes are ready for frames and calls.
    """

    def __init__(self, settings: Mapping[str, Any]) -> None:
        os.environ.setdefault("ROS_AUTOMATIC_DISCOVERY_RANGE", "LOCALHOST")
        os.environ.setdefault("ROS_DOMAIN_ID", str(DOMAIN_IDS[os.getpid() % len(DOMAIN_IDS)]))
        self.namespace = f"/demo_{os.getpid()}"
        image_topic = f"{self.namespace}/camera/image_raw"
        self._process: subprocess.Popen[bytes] | None = None
        with ExitStack() as exit_stack:
            self.memory_path = Path(exit_stack.enter_context(TemporaryDirectory())) / "objects.db"
            self._options = {**settings, "memory": self.memory_path, "namespace": self.namespace, "image": image_topic}
            exit_stack.callback(self.stop_nodes)
            self._camera = exit_stack.enter_context(CameraPublisher(image_topic))
            self.client = exit_stack.enter_context(Client(self.namespace))
            self.start_nodes()
            self._exit_stack = exit_stack.pop_all()

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()

    def start_nodes(self) -> None:
        """Run `insitu serve` and wait until it is ready. There is no timeout, since a first start downloads a model."""
        options = [f"{format_flag(name)}={value}" for name, value in self._options.items()]
        command = [sys.executable, "-m", "insitu_ros.cli", "serve", *options, "--ros-args", "--log-level", "warn"]
        self._process = subprocess.Popen(command)
        while not self._wait_for_services(STARTUP_POLL_SECONDS):
            if self._process.poll() is not None:
                raise InsituError("The nodes could not start. Their error message is above.")
        self._camera.wait(SUBSCRIBER_TIMEOUT_SECONDS)

    def stop_nodes(self) -> None:
        if self._process is None:
            return
        self._process.terminate()
        try:
            self._process.wait(SHUTDOWN_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    @contextmanager
    def stream_images(self, images: Iterable[np.ndarray], fps: float) -> Iterator[None]:
        """Publish BGR images from a background thread until the block ends."""
        stop_event = Event()

        def publish_images() -> None:
            next_publish_time = time.monotonic()
            for image in images:
                self._camera.publish(image)
                # After a delay, resume from the current time instead of catching up with a burst.
                next_publish_time = max(next_publish_time + 1 / fps, time.monotonic())
                if stop_event.wait(next_publish_time - time.monotonic()):
                    return

        with ThreadPoolExecutor(max_workers=1) as executor:
            future = executor.submit(publish_images)
            try:
                yield
            finally:
                stop_event.set()
            future.result()  # re-raises the thread's exception

    def process_frame(self, image: np.ndarray, stamp: float) -> list[Detection]:
        """Publish one BGR image and wait for its detections, so that no frame is dropped on a slow machine."""
        results = self._results  # subscribe before publishing
        for _ in range(PUBLISH_ATTEMPT_COUNT):
            self._camera.publish(image, stamp)
            with suppress(Empty):
                while True:
                    result = results.get(timeout=RESULT_TIMEOUT_SECONDS)
                    if abs(result.stamp - stamp) <= MAX_STAMP_DIFFERENCE_SECONDS:
                        return result.detections
        total_seconds = PUBLISH_ATTEMPT_COUNT * RESULT_TIMEOUT_SECONDS
        raise InsituError(f"Timed out after {total_seconds:.0f} s waiting for the detections of a frame.")

    @cached_property
    def _results(self) -> SimpleQueue[Sighting]:
        """Subscribed on first use, since the queue would grow without bound in a live demo, which never reads it."""
        results: SimpleQueue[Sighting] = SimpleQueue()
        self.client.on_detections(results.put)
        return results

    def _wait_for_services(self, timeout_seconds: float) -> bool:
        try:
            self.client.wait(timeout_seconds)
        except Unavailable:
            return False
        return True
