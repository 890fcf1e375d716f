"""One process of nodes, one console for them and one headless Chromium, which all console tests use."""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from itertools import cycle

import numpy as np
import pytest

from insitu_ros.imaging.images import encode_jpeg
from insitu_ros.simulation.scenes import Clutter
from insitu_ros.store.persistence.keyframe import Keyframe

SCENE_NAMES = ["red mug", "cereal box", "rubber duck"]
CAMERA_FPS = 6
EXPECT_TIMEOUT_MS = 180_000  # for a slow, busy machine
SHUTDOWN_TIMEOUT_SECONDS = 20


def stop_process(process):
    process.terminate()
    try:
        assert process.wait(SHUTDOWN_TIMEOUT_SECONDS) == 0
    finally:
        process.kill()


@pytest.fixture(scope="package")
def isolated_ros_domain():
    pytest.importorskip("rclpy")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("ROS_AUTOMATIC_DISCOVERY_RANGE", "LOCALHOST")
        monkeypatch.setenv("ROS_DOMAIN_ID", "62")
        yield


@pytest.fixture(scope="package")
def start_console(isolated_ros_domain):
    """A function that starts `insitu console` on a free loopback port, and returns the URL that it prints."""
    with ExitStack() as exit_stack:

        def start_process(namespace, **variables):
            command = [sys.executable, "-m", "insitu_ros.cli", "console", "--port", "0", "--namespace", namespace]
            process = subprocess.Popen(command, env={**os.environ, **variables}, stdout=subprocess.PIPE, text=True)
            exit_stack.enter_context(process)
            exit_stack.callback(stop_process, process)
            return process.stdout.readline().split()[-1]

        yield start_process


@pytest.fixture(scope="package")
def offline_console_url(start_console):
    """A console in a namespace that has no nodes."""
    return start_console("no_nodes")


@pytest.fixture(scope="package")
def environment(isolated_ros_domain):
    """The real nodes, at a quality that leaves CPU time for the browser. Only the `camera` fixture sends frames."""
    from insitu_ros.cli.commands.demo_environment import DemoEnvironment

    with DemoEnvironment({"quality": "fast"}) as environment:
        yield environment


@pytest.fixture(scope="package")
def console_url(start_console, environment):
    return start_console(environment.namespace)


@pytest.fixture(scope="package")
def camera_shots():
    """One period of a camera that oscillates slightly over three objects."""
    scene = Clutter(SCENE_NAMES)
    return [scene.shoot(0.15 * np.sin(phase)) for phase in np.linspace(0, 2 * np.pi, 12, endpoint=False)]


@pytest.fixture(scope="module")
def camera(environment, camera_shots):
    with environment.stream_images(cycle(shot.image for shot in camera_shots), CAMERA_FPS):
        yield


@pytest.fixture(scope="package")
def mug_keyframes():
    """Views of the mug with ground-truth masks, which add it to a memory without a demonstration."""
    keyframes = []
    for seed in range(3):
        shot = Clutter(["red mug"], seed=seed).shoot(seed / 2)
        [instance] = shot.ground_truth
        x, y, width, height = instance.box
        mask = np.zeros(shot.image.shape[:2], bool)
        mask[y : y + height, x : x + width] = instance.mask
        keyframes.append(Keyframe.from_mask(encode_jpeg(shot.image), mask, boxed=True))
    return keyframes


@pytest.fixture
def client(environment):
    """The nodes' client, with no taught object in the memory."""
    for entry in environment.client.objects().entries:
        if entry.kind == "taught":
            environment.client.forget(entry.name)
    return environment.client


@pytest.fixture(scope="package")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    chromium_path = shutil.which("chromium") or shutil.which("google-chrome")
    if chromium_path is None:
        pytest.skip("chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        playwright.expect.set_options(timeout=EXPECT_TIMEOUT_MS)
        yield driver.chromium.launch(executable_path=chromium_path)


@pytest.fixture
def blank_page(browser):
    """A new tab. The test fails if a script raises an error in it."""
    script_errors = []
    with browser.new_context(viewport={"width": 1200, "height": 720}) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: script_errors.append(error))
        yield page
    assert not script_errors
