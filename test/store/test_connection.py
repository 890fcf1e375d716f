"""Whatever is wrong with the file or the disk, the error names the cause and the file is left as it was."""

import os
import resource
import shutil
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing

import pytest

from insitu_ros.errors import MemoryLocked, StorageError
from insitu_ros.store.persistence.connection import limit_lock_timeout
from insitu_ros.store.persistence.database import Database


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def assert_refused(path, cause):
    before = read_files(path.parent)
    with pytest.raises(StorageError, match=cause) as refusal:
        Database(path)
    assert str(path) in str(refusal.value)
    assert read_files(path.parent) == before


def run_sql(path, script):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)


def test_a_missing_or_empty_file_becomes_a_memory(tmp_path, make_keyframe):
    (tmp_path / "empty.db").touch()
    for path in (tmp_path / "new" / "directories" / "what? #1 100% é.db", tmp_path / "empty.db"):
        with Database(path) as database:
            database.add_keyframes("mug", [make_keyframe(1)])
        with Database(path) as database:
            assert database.read_keyframes("mug") == [make_keyframe(1)]


@pytest.mark.parametrize("data", [b"\n", b"my notes\n", b"\xff\xd8\xff" + bytes(range(256)) * 40, bytes(4096)], ids=len)
def test_a_file_that_is_not_a_database(tmp_path, data):
    (tmp_path / "file").write_bytes(data)
    assert_refused(tmp_path / "file", "is not an insitu_ros memory")


@pytest.mark.parametrize(
    "script",
    [
        "CREATE TABLE objects (name); INSERT INTO objects VALUES ('mug')",
        "PRAGMA journal_mode = WAL; CREATE TABLE messages (data)",
        "PRAGMA user_version = 1",
    ],
)
def test_another_program_s_database(tmp_path, script):
    run_sql(tmp_path / "bag.db3", script)
    assert_refused(tmp_path / "bag.db3", "is not an insitu_ros memory")


def test_a_memory_from_a_newer_version(database):
    run_sql(database.path, "PRAGMA user_version = 2; DROP TABLE state")
    assert_refused(database.path, r"from a newer insitu_ros \(format 2")


def test_a_memory_truncated_at_any_length(database):
    database.close()
    data = database.path.read_bytes()
    for length in [100, *range(512, len(data), 512), len(data) - 1]:
        database.path.write_bytes(data[:length])
        assert_refused(database.path, "is damaged or cut short")


def test_a_path_that_cannot_be_a_file(tmp_path):
    (tmp_path / "file").touch()
    os.mkfifo(tmp_path / "pipe")
    for path, cause in [
        (tmp_path, "is a directory"),
        (tmp_path / "pipe", "or a device"),
        (tmp_path / "file" / "objects.db", "File exists"),
        (tmp_path / ("long" * 100), "too long|unable to open"),
        (tmp_path / "a\0b", "null"),
    ]:
        with pytest.raises(StorageError, match=cause):
            Database(path)


@pytest.mark.parametrize(("directory_mode", "file_mode"), [(0o555, 0o666), (0o555, 0o444), (0o777, 0o444)])
def test_a_read_only_memory_is_read_and_not_changed(
    database, public_directory, drop_privileges, read_contents, make_keyframe, directory_mode, file_mode
):
    path = shutil.copy(database.path, public_directory / "objects.db")
    path.chmod(file_mode)
    public_directory.chmod(directory_mode)
    before = read_files(public_directory)
    with drop_privileges(), Database(path) as memory:
        for change in (lambda: memory.add_keyframes("cup", [make_keyframe(1)]), lambda: memory.delete_object("mug")):
            with pytest.raises(StorageError, match=r"is read-only|write access to its directory"):
                change()
        assert read_contents(memory) == read_contents(database)
    assert read_files(public_directory) == before


def test_no_memory_is_made_in_a_read_only_directory(public_directory, drop_privileges):
    public_directory.chmod(0o555)
    with drop_privileges():
        assert_refused(public_directory / "objects.db", "write access to its directory")
        with pytest.raises(StorageError, match="Permission denied"):
            Database(public_directory / "new" / "objects.db")


FULL_DISK_PROGRAM = """
import os, shutil, sys
from contextlib import suppress
from pathlib import Path
import pytest
from insitu_ros.errors import BadInput, StorageError
from insitu_ros.store.persistence.database import Database
from insitu_ros.store.persistence.archive import export_objects
from insitu_ros.store.persistence.keyframe import Keyframe

disk = Path(sys.argv[2])
database = Database(shutil.copy(sys.argv[1], disk))
export_objects(database, disk / "backup.zip", ["box"])
before = database.path.read_bytes(), (disk / "backup.zip").read_bytes()
with suppress(OSError):
    (disk / "logs").write_bytes(bytes(10**6))
with pytest.raises(BadInput, match="No space left"):
    export_objects(database, disk / "backup.zip")
for freed in range(0, 90_000, 8192):  # the disk runs out in the journal at first, and later in the file itself
    with pytest.raises(StorageError, match="the disk is full"):
        database.add_keyframes("mug", [Keyframe(bytes(200_000), b"")], replace=True)
    assert (database.path.read_bytes(), (disk / "backup.zip").read_bytes()) == before
    assert sorted(os.listdir(disk)) == ["backup.zip", "logs", "objects.db"]
    os.truncate(disk / "logs", (disk / "logs").stat().st_size - 8192)
(disk / "logs").unlink()
assert database.add_keyframes("mug", [Keyframe(bytes(200_000), b"")]).views == 3
"""


def test_a_full_disk(database, tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    private = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=512k none "$0" && exec "$@"', disk]
    if not shutil.which("unshare") or subprocess.run([*private, "true"], capture_output=True).returncode:
        pytest.skip("a small disk needs user namespaces, which this system does not allow")
    subprocess.run([*private, sys.executable, "-c", FULL_DISK_PROGRAM, database.path, disk], check=True, timeout=600)


def test_a_write_that_the_system_refuses_halfway(database, make_keyframe):
    before = read_files(database.path.parent)
    keyframe = make_keyframe(9, side=400)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (database.path.stat().st_size + 20_000, limits[1]))
    try:
        with pytest.raises(StorageError, match="full"):
            database.add_keyframes("mug", [keyframe], replace=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert read_files(database.path.parent) == before
    assert database.add_keyframes("mug", [keyframe]).views == 3


def test_a_memory_deleted_while_open_acknowledges_nothing(database, make_keyframe):
    database.path.unlink()
    with pytest.raises(StorageError, match="moved while open"):
        database.add_keyframes("cup", [make_keyframe(1)])


def test_a_closed_memory_says_so(database):
    database.close()
    with pytest.raises(StorageError, match="has been closed"):
        database.list_entries()


def test_an_interrupted_change_is_undone_and_the_next_is_kept(database, read_contents):
    before = read_contents(database)
    with pytest.raises(KeyboardInterrupt), database.transaction(write=True):
        database.delete_object("mug")
        raise KeyboardInterrupt
    database.rename_object("box", "crate")
    with Database(database.path) as other:
        assert read_contents(other) == {"mug": before["mug"], "crate": before["box"], "object_3": before["object_3"]}


WRITER_PROGRAM = """
import sys
from types import SimpleNamespace
from insitu_ros.store.persistence.database import Database

print(flush=True), input()
with Database(sys.argv[1]) as database:
    for index in range(15):
        keyframe = SimpleNamespace(jpeg=f"{sys.argv[2]}{index}".encode(), png=b"", negative=False, boxed=False)
        database.add_keyframes("shared", [keyframe])
        database.rename_object(database.add_keyframes(None, [keyframe], "discovered").name, f"{sys.argv[2]}{index}")
"""


def test_processes_that_make_and_write_one_memory_at_once_lose_nothing(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    writers = [
        subprocess.Popen([sys.executable, "-c", WRITER_PROGRAM, tmp_path / "new.db", prefix], **pipes)
        for prefix in "abc"
    ]
    for writer in writers:
        writer.stdout.readline()
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda writer: writer.communicate(b"\n", 600), writers))
    assert [writer.returncode for writer in writers] == [0, 0, 0]
    names = sorted(f"{prefix}{index}" for prefix in "abc" for index in range(15))
    with Database(tmp_path / "new.db") as database:
        assert sorted(keyframe.jpeg.decode() for keyframe in database.read_keyframes("shared")) == names
        assert [database.read_keyframes(name)[0].jpeg.decode() for name in names] == names
        assert database.revision == 3 * len(names)


def test_threads_on_one_connection_lose_nothing(database, make_keyframe):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda seed: database.add_keyframes("shared", [make_keyframe(seed)]), range(20)))
    assert set(database.read_keyframes("shared")) == set(map(make_keyframe, range(20)))


@pytest.fixture
def external_connection(database):
    with closing(sqlite3.connect(database.path, isolation_level=None)) as connection:
        yield connection


def test_a_write_that_waits_for_another_process_does_not_block_reads(database, external_connection):
    external_connection.execute("BEGIN IMMEDIATE")
    with ThreadPoolExecutor(1) as executor:
        rename = executor.submit(database.rename_object, "mug", "cup")
        assert not wait([rename], timeout=0.2).done
        assert database.get_entry("mug").id == 1
        assert not rename.done()
        external_connection.rollback()
        rename.result()
    assert database.get_entry("cup").id == 1


@pytest.mark.parametrize("statements", [["BEGIN EXCLUSIVE"], ["BEGIN IMMEDIATE"], ["BEGIN", "SELECT * FROM state"]])
def test_a_write_that_times_out_changes_nothing(database, external_connection, statements):
    for statement in statements:
        external_connection.execute(statement).fetchall()
    with limit_lock_timeout(0.05), pytest.raises(MemoryLocked, match="held by another process"):
        database.delete_object("mug")
    external_connection.rollback()
    assert database.get_entry("mug").views == 2


def test_closing_ends_a_wait_for_the_lock(database, external_connection):
    external_connection.execute("BEGIN IMMEDIATE")
    with ThreadPoolExecutor(1) as executor:
        deletion = executor.submit(database.delete_object, "mug")
        assert not wait([deletion], timeout=0.2).done
        database.close()
        with pytest.raises(StorageError, match="has been closed"):
            deletion.result()


@pytest.mark.parametrize("replace_file", [os.replace, shutil.copyfile], ids=["renamed over", "copied over"])
def test_a_replaced_file_is_read_and_written(database, make_keyframe, tmp_path, replace_file):
    with Database(tmp_path / "other.db") as other:
        for name in ("a", "b", "c"):
            other.add_keyframes(name, [make_keyframe(7)])
    replace_file(other.path, database.path)
    database.rename_object("a", "d")
    with Database(database.path) as reopened:
        assert [entry.name for entry in reopened.list_entries()] == ["d", "b", "c"]


def test_a_deleted_file_can_still_be_read(database, read_contents):
    before = read_contents(database)
    database.path.unlink()
    assert read_contents(database) == before
