"""Frames are independent of SQLite, and every change of the memory is signaled."""

import shutil
import sqlite3
import time
from contextlib import closing
from unittest import mock

import numpy as np
import pytest

from insitu_ros.config import Config
from insitu_ros.errors import StorageError
from insitu_ros.network.features import EMBEDDING_DIM
from insitu_ros.recognizer import Recognizer
from insitu_ros.simulation.scenes import OBJECTS
from insitu_ros.stage_records import BufferedFrame, Match, TrackSummary
from insitu_ros.store.centroid_store import CentroidStore
from insitu_ros.store.persistence.connection import TIMESTAMP_RESOLUTION_NS, MemoryFile
from insitu_ros.store.persistence.database import Database
from insitu_ros.store.prototypes.template import l2_normalize

TAUGHT_NAMES = set(OBJECTS[:3])


def get_names(detections):
    return {detection.name for detection in detections if detection.name}


def lock_memory(path, mode):
    connection = sqlite3.connect(path, isolation_level=None)
    connection.execute(f"BEGIN {mode}")
    return closing(connection)


@pytest.fixture
def on_memory_changed():
    return mock.Mock()


@pytest.fixture
def store(encoder, taught_memory_path, clutter_frames, on_memory_changed, tmp_path):
    config = Config.of(memory=shutil.copy(taught_memory_path, tmp_path / "objects.db"))
    frame_provider = mock.Mock()
    frame_provider.get_recent_frames.return_value = [BufferedFrame(0, 0.0, (640, 480), clutter_frames[0].image)]
    with closing(CentroidStore(config, encoder, frame_provider, on_memory_changed)) as store:
        yield store


def test_frames_run_no_query_while_the_file_is_unchanged(recognizer, clutter_frames):
    image = clutter_frames[0].image
    time.sleep(TIMESTAMP_RESOLUTION_NS / 1e9)  # a file that is any newer is read again, to be safe
    recognizer.detect(image)
    with mock.patch.object(MemoryFile, "_try_to_begin", side_effect=AssertionError):
        assert get_names(recognizer.detect(image)) == get_names(recognizer.track(image)) == TAUGHT_NAMES
        recognizer.classify(image)


def test_detection_continues_under_an_exclusive_lock_and_then_follows_the_change(recognizer, clutter_frames):
    image = clutter_frames[0].image
    with Database(recognizer.config.memory) as other:
        other.delete_object(OBJECTS[0])
    with lock_memory(recognizer.config.memory, "EXCLUSIVE"):
        assert get_names(recognizer.detect(image)) == TAUGHT_NAMES
    assert get_names(recognizer.detect(image)) == TAUGHT_NAMES - {OBJECTS[0]}


def test_a_deleted_memory_is_logged_once_and_detection_continues(recognizer, clutter_frames, caplog):
    recognizer.config.memory_path.unlink()
    for _ in range(2):
        assert get_names(recognizer.detect(clutter_frames[0].image)) == TAUGHT_NAMES
    [message] = caplog.messages
    assert "was deleted or moved" in message
    with pytest.raises(StorageError, match="moved while open"):
        recognizer.forget(OBJECTS[0])


def test_a_closed_recognizer_says_so(recognizer, clutter_frames):
    recognizer.close()
    with pytest.raises(StorageError, match="has been closed"):
        recognizer.detect(clutter_frames[0].image)


def test_device_cpu_keeps_every_network_off_the_gpu(encoder, tmp_path):
    forbid_probe = mock.patch("insitu_ros.network.runtime.device.find_cuda_problem", side_effect=AssertionError)
    with forbid_probe, Recognizer(tmp_path / "objects.db", device="cpu") as recognizer:
        assert recognizer.device.startswith("cpu")


def test_each_change_is_signaled_once(store, on_memory_changed):
    def change_externally():
        with Database(store.database.path) as other:
            other.rename_object(OBJECTS[2], "duck")

    for change, expected_count in [
        (store.list_objects, 0),
        (lambda: store.rename(OBJECTS[0], "cup"), 1),
        (lambda: store.forget(OBJECTS[1]), 1),
        (change_externally, 1),
    ]:
        on_memory_changed.reset_mock()
        change()
        store.synchronize()
        assert on_memory_changed.call_count == expected_count


def test_a_write_lock_defers_a_discovery_without_losing_it(store):
    rng = np.random.default_rng(0)
    mean_embedding = l2_normalize(rng.normal(size=EMBEDDING_DIM))

    def add_view(hit_count):
        embedding = l2_normalize(mean_embedding + 0.45 * l2_normalize(rng.normal(size=EMBEDDING_DIM)))
        match = Match((300, 200, 60, 60), np.ones((1, 1), bool), 1.0, embedding.astype(np.float32), ())
        store.process_track_summaries([TrackSummary(1, "", 0, hit_count, match, None, hit_count)])

    with lock_memory(store.database.path, "IMMEDIATE"):
        for hit_count in range(2, 7):
            add_view(hit_count)
    assert len(store.list_objects()) == 3
    add_view(7)
    assert [(entry.kind, entry.views) for entry in store.list_objects()[3:]] == [("discovered", 6)]
