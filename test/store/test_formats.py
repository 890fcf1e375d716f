"""A memory in each released format opens whole, with whatever model is shipped now."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from insitu_ros.recognizer import Recognizer
from insitu_ros.store.persistence.database import Database


@pytest.mark.usefixtures("encoder")
@pytest.mark.parametrize(
    "fixture", sorted(Path(__file__).parents[1].glob("memory/format-*.db")), ids=lambda path: path.name
)
def test_a_released_memory_opens_whole_with_another_model(fixture, clutter_frames, tmp_path):
    path = Path(shutil.copyfile(fixture, tmp_path / "objects.db"))
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("UPDATE descriptions SET fingerprint = 'an earlier model'")
    with Recognizer(path) as recognizer:
        assert [(entry.id, entry.name, entry.kind) for entry in recognizer.objects()] == [
            (1, "red mug", "taught"),
            (2, "canard en caoutchouc é", "taught"),
        ]
        assert {detection.name for detection in recognizer.detect(clutter_frames[0].image)} == {
            "red mug",
            "canard en caoutchouc é",
            None,
        }
    with Database(path) as database:
        assert [keyframe.negative for keyframe in database.read_keyframes("red mug")] == [False] * 3 + [True]
