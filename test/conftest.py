"""Fixtures shared by all tests: rendered scenes, the real encoder, and a memory that is taught once."""

import shutil
import signal

import pytest

from insitu_ros.config import Config
from insitu_ros.encoder.encoder import Encoder
from insitu_ros.recognizer import Recognizer
from insitu_ros.simulation.scenes import OBJECTS, Clutter, Demonstration

# A shell ignores SIGINT for a background job, and the programs that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark every test that depends on the real encoder, directly or through another fixture."""
    for item in items:
        if "encoder" in item.fixturenames:
            item.add_marker(pytest.mark.integration)


@pytest.fixture(scope="session")
def encoder():
    """The real encoder. While it is alive, every `Recognizer` in this process reuses its compiled graphs."""
    return Encoder(Config())


@pytest.fixture(scope="session")
def demonstrations():
    """Frames of the first three objects, by name. Two are turned in a gripper, and the camera orbits the third."""
    return {name: list(Demonstration(name, held=index != 1).film(3, fps=5)) for index, name in enumerate(OBJECTS[:3])}


@pytest.fixture(scope="session")
def clutter_frames():
    """Two seconds of those three objects and an untaught soup can, from a moving camera."""
    return list(Clutter(OBJECTS[:4]).film(2, fps=15))


@pytest.fixture(scope="session")
def taught_memory_path(encoder, demonstrations, tmp_path_factory):
    """A memory file with the three demonstrated objects. Copy it before changing it."""
    path = tmp_path_factory.mktemp("taught") / "objects.db"
    with Recognizer(path) as recognizer:
        for name, shots in demonstrations.items():
            recognizer.learn(name, [shot.image for shot in shots])
    return path


@pytest.fixture
def recognizer(taught_memory_path, tmp_path):
    """A recognizer on a private copy of that memory."""
    with Recognizer(shutil.copy(taught_memory_path, tmp_path / "objects.db")) as recognizer:
        yield recognizer
