import functools
import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from insitu_ros.imaging.images import encode_jpeg
from insitu_ros.store.persistence.database import Database
from insitu_ros.store.persistence.keyframe import Keyframe

NOBODY_UID = 65534


@pytest.fixture(scope="session")
def make_keyframe():
    """A factory of small keyframes of noise, a different one for each seed."""

    @functools.cache
    def create_keyframe(seed, side=24, negative=False, boxed=False):
        pixels = np.random.default_rng(seed).integers(0, 256, (side, side, 3), np.uint8)
        return Keyframe.from_mask(encode_jpeg(pixels), pixels[..., 0] > 100, negative, boxed)

    return create_keyframe


@pytest.fixture(scope="session")
def read_contents():
    """Reads a database as {name: (kind, keyframes)}."""
    return lambda database: {
        entry.name: (entry.kind, database.read_keyframes(entry.name)) for entry in database.list_entries()
    }


@pytest.fixture
def database(tmp_path, make_keyframe):
    """A memory with a mug that has been corrected once, a box, and a discovered object."""
    with Database(tmp_path / "objects.db") as database:
        database.add_keyframes(
            "mug", [make_keyframe(1), make_keyframe(2, boxed=True), make_keyframe(3, negative=True, boxed=True)]
        )
        database.add_keyframes("box", [make_keyframe(4)])
        database.add_keyframes(None, [make_keyframe(5, boxed=True)], "discovered")
        yield database


@pytest.fixture
def public_directory():
    """A directory that any user can access, which `tmp_path` is not."""
    with tempfile.TemporaryDirectory() as directory:
        os.chmod(directory, 0o755)
        yield Path(directory)


@pytest.fixture
def drop_privileges():
    """A context manager in which file permissions apply, also when the tests run as root."""

    @contextmanager
    def switch_user():
        user = os.geteuid()
        os.seteuid(user or NOBODY_UID)
        try:
            yield
        finally:
            os.seteuid(user)

    return switch_user
