"""The commands that start the nodes, or that change the memory of running nodes."""

import asyncio
import signal
import subprocess
import sys
from itertools import repeat

import aiohttp
import pytest

from insitu_ros.io.open_source import open_source

pytest.importorskip("rclpy")
pytestmark = pytest.mark.integration

INSITU_COMMAND = [sys.executable, "-m", "insitu_ros.cli"]
RESULT_TIMEOUT_SECONDS = 60


@pytest.fixture(autouse=True)
def isolated_ros_domain(monkeypatch):
    monkeypatch.setenv("ROS_AUTOMATIC_DISCOVERY_RANGE", "LOCALHOST")
    monkeypatch.setenv("ROS_DOMAIN_ID", "61")


async def receive_first_frame(console_url):
    async with aiohttp.ClientSession(console_url) as session, session.ws_connect("/api/live") as websocket:
        while True:
            await websocket.send_str("")
            update = await websocket.receive_json()
            if update["frame"]:
                return update["frame"]


def receive_detected_names(client):
    return {detection.name for detection in client.detections().detections}


def test_demo_recognizes_the_objects_and_writes_its_video(tmp_path):
    # `timeout` sends SIGTERM first, which lets the demo stop its child process.
    command = ["timeout", "-k", "15", "900", *INSITU_COMMAND, "demo", "--output", tmp_path / "demo.mp4"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert 'Forgot "red mug"' in result.stdout
    assert "Traceback" not in result.stderr
    expected_seconds = 3 * 3 + 9  # three demonstrations, then the cluttered table
    assert open_source(tmp_path / "demo.mp4").count == expected_seconds * 15
    assert (tmp_path / "demo.jpg").exists()


def test_live_demo_streams_its_source_until_sigint(media_directory):
    command = [*INSITU_COMMAND, "demo", "--live", "--port", "0", "--source", media_directory / "table.mp4"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            console_url = next(line for line in process.stdout if "http://" in line).split()[-1]
            frame = asyncio.run(asyncio.wait_for(receive_first_frame(console_url), timeout=120))
        finally:
            process.send_signal(signal.SIGINT)
        _, stderr = process.communicate(timeout=60)
    assert frame["size"] == [640, 480]
    assert process.returncode == 0
    assert "Traceback" not in stderr


@pytest.mark.usefixtures("encoder")
def test_learn_rename_and_forget_reach_running_nodes(run_insitu, media_directory, table_shots):
    from insitu_ros.cli.commands.demo_environment import DemoEnvironment

    with DemoEnvironment({}) as environment, environment.stream_images(repeat(table_shots[0].image), fps=5):
        client = environment.client
        memory_option = f"--memory={environment.memory_path}"
        run_insitu("learn", "red mug", media_directory / "mug.mp4", memory_option)
        [original] = client.locate("red mug", timeout=RESULT_TIMEOUT_SECONDS).detections

        run_insitu("rename", "red mug", "my mug", memory_option)
        [renamed] = client.locate("my mug", timeout=RESULT_TIMEOUT_SECONDS).detections
        assert renamed.track_id == original.track_id
        assert all("my mug" in receive_detected_names(client) for _ in range(5))

        run_insitu("forget", "my mug", memory_option)
        # The nodes poll the file, so the name may remain for a few frames. It must then be absent from every frame.
        assert any("my mug" not in receive_detected_names(client) for _ in range(10))
        assert all("my mug" not in receive_detected_names(client) for _ in range(10))
