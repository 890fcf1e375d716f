"""Past a limit the refusal is cheap. Below it, memory and work grow no faster than the job."""

import io
import itertools
import json
import resource
import struct
import tracemalloc
import zipfile
import zlib
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from insitu_ros.config import LIMITS
from insitu_ros.errors import BadInput, TooLarge
from insitu_ros.imaging.images import decode_image_bytes
from insitu_ros.recognizer import Recognizer
from insitu_ros.store.learning.keyframe_selection import prepare_frames, select_keyframes
from insitu_ros.store.persistence.archive import MANIFEST_BYTES, OBJECT_BYTES, export_objects, import_objects
from insitu_ros.store.persistence.database import Database

PIXEL = np.zeros((1, 1, 3), np.uint8)
ONE_OBJECT = {"format": 1, "objects": [{"name": "a", "kind": "taught", "views": [{"negative": 0, "boxed": 0}]}]}


@contextmanager
def limit_address_space(megabytes=64):
    """Allocating more than `megabytes` inside the block raises MemoryError."""
    before = resource.getrlimit(resource.RLIMIT_AS)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + megabytes * 2**20, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def measure_peak_bytes(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def build_png_header(width, height):
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0), b"IDAT" + zlib.compress(b""), b"IEND"]
    encoded_chunks = (
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(encoded_chunks)


def test_the_limits_of_the_python_api(encoder, tmp_path):
    huge = np.broadcast_to(PIXEL[..., 0], (10_000, 10_000))
    with Recognizer(tmp_path / "objects.db") as recognizer:
        for call, limit in [
            (lambda: recognizer.detect(huge), "50,000,000 pixels"),
            (lambda: recognizer.track(huge), "50,000,000 pixels"),
            (lambda: recognizer.learn("a", [huge]), "50,000,000 pixels"),
            (lambda: recognizer.learn("a", [PIXEL] * (LIMITS.clip_frames + 1)), "10,000 frames"),
            (lambda: recognizer.learn("a", itertools.repeat(PIXEL)), "10,000 frames"),
            (lambda: recognizer.learn("a" * 201, [PIXEL]), "limit of 200"),
            (lambda: recognizer.forget("a" * 10**7), "limit of 200"),
        ]:
            with pytest.raises(TooLarge, match=limit), limit_address_space():
                call()
        assert recognizer.objects() == []


@pytest.mark.filterwarnings("ignore:::PIL")
@pytest.mark.parametrize("side", [7100, 10_000, 2**31 - 1])
def test_an_image_file_is_rejected_by_its_header(side):
    with pytest.raises(TooLarge), limit_address_space():
        decode_image_bytes(build_png_header(side, side))


def test_a_side_that_opencv_refuses():
    with pytest.raises(BadInput, match="broken image"):
        decode_image_bytes(b"P5 2000000 1 255 " + bytes(2_000_000))


def build_zip_bomb(name, megabytes, declared_size=None):
    """An export in which `name` unpacks to that much."""
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        with archive.open(name, "w") as member:
            for _ in range(megabytes):
                member.write(bytes(2**20))
        archive.getinfo(name).file_size = declared_size or megabytes * 2**20
        if name != "objects.json":
            archive.writestr("objects.json", json.dumps(ONE_OBJECT))
    return file


@pytest.mark.parametrize(
    ("name", "megabytes", "declared_size", "cause"),
    [
        ("0/0.jpg", OBJECT_BYTES // 2**20 + 1, None, "One object of an export may unpack to"),
        ("objects.json", MANIFEST_BYTES // 2**20 + 1, None, "objects.json to"),
        ("0/0.jpg", 1, 2**50, "may unpack to 2,147,483,648 bytes"),
        ("0/0.jpg", 200, 1000, "Bad CRC"),
    ],
)
def test_a_zip_bomb(database, name, megabytes, declared_size, cause):
    file = build_zip_bomb(name, megabytes, declared_size)
    before = database.revision
    with pytest.raises(BadInput, match=cause), limit_address_space():
        import_objects(database, file)
    assert database.revision == before


def test_a_manifest_of_very_many_faults_stops_at_the_first(database):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("objects.json", json.dumps({"format": 1, "objects": [0] * 10**6}))
    with pytest.raises(BadInput, match=r"objects\.0"), limit_address_space():
        import_objects(database, file)


def test_an_export_that_could_not_be_imported_is_not_written(database, tmp_path, monkeypatch):
    monkeypatch.setattr("insitu_ros.store.persistence.archive.LIMITS", replace(LIMITS, import_bytes=3000))
    with pytest.raises(TooLarge, match="Export fewer objects"):
        export_objects(database, tmp_path / "all.zip")
    assert list(tmp_path.iterdir()) == [database.path]
    assert export_objects(database, tmp_path / "one.zip", ["box"]) == ["box"]


def test_a_memory_at_its_limit_accepts_keyframes_but_no_more_objects(
    database, read_contents, make_keyframe, monkeypatch
):
    monkeypatch.setattr("insitu_ros.store.persistence.database.LIMITS", replace(LIMITS, objects=4))
    export_objects(database, file := io.BytesIO())
    before = read_contents(database)
    with pytest.raises(TooLarge, match="limit of 4 objects"):
        import_objects(database, file, "rename")
    assert read_contents(database) == before
    database.add_keyframes("cup", [make_keyframe(1)])
    assert database.add_keyframes("cup", [make_keyframe(2)]).views == 2


def test_a_demonstration_ten_times_as_long_takes_no_more_memory():
    def generate_frames(count):
        return (np.full((480, 640, 3), index % 256, np.uint8) for index in range(count))

    usual, long = (
        measure_peak_bytes(lambda count=count: select_keyframes(prepare_frames(generate_frames(count), None)))
        for count in (90, 900)
    )
    assert long < 1.1 * usual


def test_export_and_import_hold_one_object_at_a_time(tmp_path, make_keyframe):
    keyframe = make_keyframe(1, side=400)
    with Database(tmp_path / "a.db") as source, Database(tmp_path / "b.db") as target:
        with source.transaction(write=True):
            for index in range(50):
                source.add_keyframes(f"part {index}", [keyframe])
        assert measure_peak_bytes(lambda: export_objects(source, tmp_path / "all.zip")) < 10 * len(
            keyframe.jpeg + keyframe.png
        )
        assert measure_peak_bytes(lambda: import_objects(target, tmp_path / "all.zip")) < 20 * len(
            keyframe.jpeg + keyframe.png
        )


def test_the_cost_of_a_change_is_independent_of_the_object_count(database, make_keyframe):
    def count_sqlite_instructions(count):
        steps = []
        with database.transaction(write=True) as connection:
            for _ in range(count - len(database.list_entries())):
                database.add_keyframes(None, [make_keyframe(1)])
            revision = database.revision
            connection.set_progress_handler(lambda: steps.append(1), 1)
            database.add_keyframes("cup", [make_keyframe(1)])
            database.rename_object("cup", "beaker")
            database.delete_object("beaker")
            database.list_versions(revision)
            database.list_deletions(revision)
            connection.set_progress_handler(None, 1)
        return len(steps)

    assert count_sqlite_instructions(100) * 1.3 > count_sqlite_instructions(1000)
