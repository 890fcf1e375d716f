"""Measures the nodes through ROS, with a 640×480 camera at 30 Hz in another process and 20 objects taught.

Prints JSON. Run it on an idle machine: `python benchmarks/ros_stream.py [--seconds 10] [--separate]`.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import psutil
from insitu_ros.msg import Packet
from sensor_msgs.msg import Image

from insitu_ros.ros.client import Client
from insitu_ros.ros.publishers.simulated_camera import CameraPublisher
from insitu_ros.ros.results import Sighting
from insitu_ros.ros.startup.node_config import NODES
from insitu_ros.ros.transport.executors import create_private_node
from insitu_ros.simulation.scenes import OBJECTS, Clutter, Demonstration

FPS = 30
OBJECT_COUNT = 20
DEMONSTRATION_SECONDS = 3
CLIP_FPS = 5  # enough for the keyframes that a clip gives
SENSOR_NOISE_STD = 2  # gray levels, typical of a real camera
NOISE_FRAME_COUNT = 8
DRAIN_SECONDS = 1.0  # for the results of the last frames to arrive
INITIAL_OBJECT_COUNT = 3  # in view before a new object appears
APPEARANCE_FRAME_INDEX = 45
STARTUP_TIMEOUT_SECONDS = 600  # a first start downloads and exports the model
FIRST_DETECTION_TIMEOUT_SECONDS = 120

Frames = Sequence[np.ndarray]


class ReceivedSighting(NamedTuple):
    arrival_time: float
    sighting: Sighting


@contextmanager
def run_executables(programs: Iterable[str], memory_path: Path) -> Iterator[list[psutil.Process]]:
    arguments = ["--ros-args", "-p", f"memory:={memory_path}", "--log-level", "error"]
    with ExitStack() as exit_stack:
        processes = []
        for program in programs:
            script = f"from insitu_ros.ros.startup.main import main; main({program!r})"
            process = exit_stack.enter_context(subprocess.Popen([sys.executable, "-c", script, *arguments]))
            exit_stack.callback(process.terminate)
            processes.append(psutil.Process(process.pid))
        yield processes


@contextmanager
def record_message_sizes(message_type: Any, topic: str) -> Iterator[list[int]]:
    """Yield a list that receives the size in bytes of each message."""
    sizes: list[int] = []
    with create_private_node("benchmark") as node:
        node.create_subscription(message_type, topic, lambda data: sizes.append(len(data)), 10, raw=True)
        yield sizes


class StreamBenchmark:
    def __init__(self, client: Client, camera: CameraPublisher) -> None:
        self.processes: list[psutil.Process] = []
        self._camera = camera
        self._received: list[ReceivedSighting] = []
        client.on_detections(lambda sighting: self._received.append(ReceivedSighting(time.time(), sighting)))

    def publish_frames(self, frames: Frames, seconds: float | None = None) -> list[float]:
        """Publish at FPS, once through or in a loop for `seconds`, and return the stamps."""
        frame_count = len(frames) if seconds is None else round(seconds * FPS)
        start_time = time.monotonic()
        stamps = []
        for index in range(frame_count):
            time.sleep(max(start_time + index / FPS - time.monotonic(), 0))
            stamps.append(self._camera.publish(frames[index % len(frames)]))
        return stamps

    def wait_for_first_name(self, frame: np.ndarray) -> None:
        deadline = time.monotonic() + FIRST_DETECTION_TIMEOUT_SECONDS
        while not any(detection.name for _, sighting in self._received for detection in sighting.detections):
            if time.monotonic() > deadline:
                sys.exit(f"Timed out after {FIRST_DETECTION_TIMEOUT_SECONDS} s waiting for a named detection")
            self.publish_frames([frame, frame])

    def measure_stream(self, frames: Frames, seconds: float) -> dict[str, float]:
        self.publish_frames(frames)  # a warm-up that ends where the loop begins
        start_cpu_seconds = self._get_cpu_seconds()
        stamps = self.publish_frames(frames, seconds)
        core_count = (self._get_cpu_seconds() - start_cpu_seconds) / seconds
        time.sleep(DRAIN_SECONDS)
        latencies_ms = [
            1000 * (arrival_time - sighting.stamp)
            for arrival_time, sighting in self._received
            if sighting.stamp >= stamps[0]
        ]
        return {
            "answered_percent": round(100 * len(latencies_ms) / len(stamps), 1),
            "latency_median_ms": round(float(np.median(latencies_ms)), 1),
            "latency_p95_ms": round(float(np.percentile(latencies_ms, 95)), 1),
            "cores": round(core_count, 3),
        }

    def measure_naming_delay(self, name: str, frames_before: Frames, frames_after: Frames) -> float | None:
        """Return the seconds from the first frame that shows the object to the first result that names it."""
        appearance_stamp = self.publish_frames([*frames_before, *frames_after])[len(frames_before)]
        time.sleep(DRAIN_SECONDS / 2)
        for arrival_time, sighting in self._received:
            if sighting.stamp >= appearance_stamp and any(detection.name == name for detection in sighting.detections):
                return round(arrival_time - appearance_stamp, 3)
        return None

    def _get_cpu_seconds(self) -> float:
        cpu_times = [process.cpu_times() for process in self.processes]
        return sum(times.user + times.system for times in cpu_times)


def teach_objects(client: Client) -> None:
    """Teach the simulator's objects, then copies with rotated color channels, up to OBJECT_COUNT."""
    clips = {name: render_demonstration(name, CLIP_FPS) for name in OBJECTS}
    for shift, name in itertools.islice(itertools.product(range(3), OBJECTS), OBJECT_COUNT):
        clip = [np.roll(frame, shift, axis=2) for frame in clips[name]]
        client.learn(f"{name} {shift}" if shift else name, clip=clip)


def render_demonstration(name: str, fps: float) -> list[np.ndarray]:
    return [shot.image for shot in Demonstration(name).film(DEMONSTRATION_SECONDS, fps)]


def render_clutter(names: Sequence[str], frame_indices: Iterable[int]) -> list[np.ndarray]:
    scene = Clutter(names)
    return [scene.shoot(index / FPS).image for index in frame_indices]


def measure_streams(benchmark: StreamBenchmark, client: Client, seconds: float, is_separate: bool) -> dict[str, Any]:
    forward_frames = render_clutter(OBJECTS, range(2 * FPS))
    moving_frames = forward_frames + forward_frames[::-1]  # loops without a jump
    noise = np.random.default_rng(0).normal(0, SENSOR_NOISE_STD, (NOISE_FRAME_COUNT, *forward_frames[0].shape))
    noisy_frames = list(np.clip(forward_frames[0] + noise, 0, 255).astype(np.uint8))
    static_frames = noisy_frames * 8  # about 2 s, so that the warm-up reaches the static inference rate

    results: dict[str, Any] = {"moving": benchmark.measure_stream(moving_frames, seconds)}
    with record_message_sizes(Image, "insitu/detections/image"):
        results["moving_with_drawn_image"] = benchmark.measure_stream(moving_frames, seconds)
    unsubscribe = client.on_preview(lambda *_: None)
    results["moving_with_preview"] = benchmark.measure_stream(moving_frames, seconds)
    unsubscribe()
    results["still"] = benchmark.measure_stream(static_frames, seconds)
    if is_separate:
        with record_message_sizes(Packet, "insitu/internal/encoded_frames") as sizes:
            benchmark.publish_frames(moving_frames, seconds)
        results["encoded_frames_megabytes_per_second"] = round(sum(sizes) / seconds / 1e6, 2)
    return results


def measure_naming_delays(benchmark: StreamBenchmark) -> dict[str, float | None]:
    initial_names = OBJECTS[:INITIAL_OBJECT_COUNT]
    frames_before = render_clutter(initial_names, range(APPEARANCE_FRAME_INDEX))
    indices_after = range(APPEARANCE_FRAME_INDEX, APPEARANCE_FRAME_INDEX + FPS)
    return {
        name: benchmark.measure_naming_delay(name, frames_before, render_clutter([*initial_names, name], indices_after))
        for name in OBJECTS[INITIAL_OBJECT_COUNT:]
    }


def measure_learning_delay(benchmark: StreamBenchmark, client: Client) -> float:
    """Return the seconds from the end of a live demonstration to the response."""
    frames = render_demonstration(OBJECTS[0], FPS)
    with ThreadPoolExecutor() as pool:
        publishing = pool.submit(benchmark.publish_frames, frames, 2 * DEMONSTRATION_SECONDS)
        start_time = time.monotonic()
        client.learn("live", duration=DEMONSTRATION_SECONDS)
        delay = time.monotonic() - start_time - DEMONSTRATION_SECONDS
        publishing.result()
    return round(delay, 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=10.0, help="the duration of each stream")
    parser.add_argument("--separate", action="store_true", help="run the nodes as three processes")
    arguments = parser.parse_args()
    os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "LOCALHOST"
    os.environ["ROS_DOMAIN_ID"] = str(1 + os.getpid() % 8)  # not the default domain, where it would teach a real robot
    programs = NODES if arguments.separate else ["bringup"]

    with (
        TemporaryDirectory() as directory,
        Client(timeout=STARTUP_TIMEOUT_SECONDS) as client,
        CameraPublisher() as camera,
    ):
        memory_path = Path(directory) / "objects.db"
        benchmark = StreamBenchmark(client, camera)
        with run_executables(programs, memory_path):
            camera.wait(STARTUP_TIMEOUT_SECONDS)
            teach_objects(client)
        (first_frame,) = render_clutter(OBJECTS, [0])
        # Restart, to time a warm start and to exclude teaching from the resident memory.
        start_time = time.monotonic()
        with run_executables(programs, memory_path) as processes:
            benchmark.processes = processes
            benchmark.wait_for_first_name(first_frame)
            results: dict[str, Any] = {"first_detection_s": round(time.monotonic() - start_time, 2)}
            results |= measure_streams(benchmark, client, arguments.seconds, arguments.separate)
            results["new_object_named_s"] = measure_naming_delays(benchmark)
            results["answer_after_demonstration_s"] = measure_learning_delay(benchmark, client)
            results["resident_mb"] = round(sum(process.memory_info().rss for process in processes) / 2**20)
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
