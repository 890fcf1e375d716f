"""Export and import: round trips, the rules for name clashes, and damaged or malicious files."""

import io
import json
import os
import random
import struct
import zipfile
from collections import Counter

import cv2
import numpy as np
import pytest

from insitu_ros.errors import BadInput, NameTaken, NoSuchObject, TooLarge
from insitu_ros.store.persistence.archive import export_objects, import_objects
from insitu_ros.store.persistence.database import Database

FUZZ_CASES = int(os.environ.get("INSITU_FUZZ_CASES", "600"))


@pytest.fixture
def target(tmp_path):
    """An empty memory to import into."""
    with Database(tmp_path / "target" / "objects.db") as database:
        yield database


def export_to_buffer(database, names=None):
    file = io.BytesIO()
    export_objects(database, file, names)
    return file


def read_members(file):
    with zipfile.ZipFile(file) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def build_zip(members, compression=zipfile.ZIP_DEFLATED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, compression)
    return file


def test_a_round_trip_preserves_all_objects(database, target, read_contents, tmp_path):
    assert export_objects(database, tmp_path / "all.zip") == ["mug", "box", "object_3"]
    assert import_objects(target, str(tmp_path / "all.zip")) == ["mug", "box", "object_3"]
    assert read_contents(target) == read_contents(database)
    assert export_to_buffer(target).getvalue() == (tmp_path / "all.zip").read_bytes()


@pytest.mark.parametrize(
    ("names", "expected"),
    [("mug", ["mug"]), (["box", "mug", "box "], ["box", "mug"]), (iter(["box"]), ["box"]), ([], [])],
)
def test_only_the_named_objects_are_exported(database, target, names, expected):
    assert import_objects(target, export_to_buffer(database, names)) == expected


@pytest.mark.parametrize(
    ("rule", "expected_names", "expected_seeds"),
    [
        ("skip", ["cup"], {"box": [8]}),
        ("rename", ["cup", "box (2)"], {"box": [8], "box (2)": [4]}),
        ("replace", ["cup", "box"], {"box": [4]}),
        ("merge", ["cup", "box"], {"box": [8, 4]}),
    ],
)
def test_each_clash_rule_gives_its_names_and_keyframes(
    database, target, read_contents, make_keyframe, rule, expected_names, expected_seeds
):
    database.add_keyframes("cup", [make_keyframe(7)])
    box = target.add_keyframes("box", [make_keyframe(8)])
    assert import_objects(target, export_to_buffer(database, ["cup", "box"]), rule) == expected_names
    seeds_by_name = {"cup": [7], **expected_seeds}
    expected = {name: ("taught", list(map(make_keyframe, seeds))) for name, seeds in seeds_by_name.items()}
    assert read_contents(target) == expected
    assert target.get_entry("box").id == box.id


def test_by_default_a_clash_refuses_the_whole_import(database, target, make_keyframe):
    target.add_keyframes("box", [make_keyframe(8)])
    before = target.path.read_bytes()
    with pytest.raises(NameTaken, match='"box" is already in the memory, so nothing was imported'):
        import_objects(target, export_to_buffer(database))
    assert target.path.read_bytes() == before


def test_generated_names_avoid_the_names_in_the_export(database, target, make_keyframe):
    database.add_keyframes("mug (2)", [make_keyframe(6)])
    database.add_keyframes("object_3 ", [make_keyframe(7)], replace=True)
    database.add_keyframes(None, [make_keyframe(8)], "discovered")
    target.add_keyframes("mug", [make_keyframe(9)])
    file = export_to_buffer(database, ["mug", "object_5", "object_3", "mug (2)"])
    assert import_objects(target, file, "rename") == ["mug (3)", "object_5", "object_3", "mug (2)"]


def test_an_export_overwrites_only_an_earlier_export(database, tmp_path):
    (tmp_path / "photos.zip").write_bytes(build_zip({"1.jpg": b"user data"}).getvalue())
    (tmp_path / "notes.txt").write_text("user data")
    (tmp_path / "link").symlink_to(database.path)
    export_objects(database, tmp_path / "backup.zip", ["box"])
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for name in ("photos.zip", "notes.txt", "objects.db", "link", "."):
        with pytest.raises(BadInput, match=r"not an earlier export|the memory itself"):
            export_objects(database, tmp_path / name)
    with pytest.raises(NoSuchObject):
        export_objects(database, tmp_path / "backup.zip", ["mug", "nothing"])
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    export_objects(database, tmp_path / "backup.zip")
    assert (tmp_path / "backup.zip").read_bytes() == export_to_buffer(database).getvalue()


def test_an_export_continues_while_objects_are_forgotten_and_renamed(database, target):
    class InterferingStream(io.BytesIO):
        def write(self, data):
            if database.find_entry("box"):
                database.delete_object("box")
                database.rename_object("object_3", "duck")
            return super().write(data)

    file = InterferingStream()
    assert export_objects(database, file) == ["mug", "object_3"]
    assert len(import_objects(target, file)) == 2


def test_a_file_that_is_not_an_export_is_refused_with_the_cause(database, tmp_path):
    for file, cause in [
        (tmp_path / "missing.zip", "No such file"),
        (tmp_path, "Is a directory"),
        (database.path, "the memory itself"),
        (io.BytesIO(b"text"), "not a zip file"),
        (build_zip({"1.jpg": b""}), "objects.json"),
        (build_zip({"objects.json": "[" * 10**5}), "Cannot read"),
        (build_zip({"objects.json": '{"format": 2}'}), "has format 2, and this insitu_ros reads format 1"),
        (build_zip(read_members(export_to_buffer(database)), zipfile.ZIP_BZIP2), "stored or deflated"),
        (io.StringIO(), "binary mode"),
        (export_to_buffer(database).getvalue(), "must be a path or a file"),
    ]:
        with pytest.raises(BadInput, match=cause):
            import_objects(database, file)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"name": "mug"}, 'lists "mug" 2 times'),
        ({"name": "a\nb"}, "line break"),
        ({"name": 7}, r"objects\.1\.name"),
        ({"kind": "unknown"}, r"objects\.1\.kind"),
        ({"views": []}, r"objects\.1\.views"),
        ({"views": [{"negative": True, "boxed": True}]}, "is a correction"),
        ({"views": [{"negative": False, "boxed": True}] * 2}, r"1/1\.jpg"),
    ],
)
def test_an_invalid_manifest_imports_nothing(database, target, change, cause):
    members = read_members(export_to_buffer(database))
    manifest = json.loads(members["objects.json"])
    manifest["objects"][1] |= change
    with pytest.raises(BadInput, match=cause):
        import_objects(target, build_zip(members | {"objects.json": json.dumps(manifest)}), "replace")
    assert target.revision == 0


def test_an_invalid_image_imports_nothing(database, target):
    members = read_members(export_to_buffer(database))
    oversized_image = np.zeros((8, 641), np.uint8)
    oversized_png = cv2.imencode(".png", oversized_image)[1].tobytes()
    tiff = cv2.imencode(".tiff", oversized_image)[1].tobytes()
    for change, error, cause in [
        ({"1/0.png": oversized_png}, TooLarge, "640 pixels"),
        ({"1/0.jpg": tiff}, BadInput, "not a readable JPEG"),
        ({"1/0.png": members["1/0.png"][:-40]}, BadInput, "broken image"),
    ]:
        with pytest.raises(error, match=f'View 0 of "box".*{cause}'):
            import_objects(target, build_zip(members | change))
    assert target.revision == 0


def test_an_import_writes_only_to_the_memory_and_executes_nothing(database, target, tmp_path, monkeypatch):
    monkeypatch.chdir(target.path.parent)
    pickled = b"cos\nmkdir\n(Vran\ntR."
    database.rename_object("mug", "../escaped'); DROP TABLE objects; --")
    extra_members = dict.fromkeys(["../escaped", str(tmp_path / "absolute"), "0/../../up", "objects.pkl"], pickled)
    before = set(tmp_path.rglob("*"))
    assert import_objects(target, build_zip(read_members(export_to_buffer(database)) | extra_members)) == [
        entry.name for entry in database.list_entries()
    ]
    for member in ("objects.json", "0/0.jpg", "0/0.png"):
        with pytest.raises(BadInput):
            import_objects(target, build_zip(read_members(export_to_buffer(database)) | {member: pickled}), "merge")
    assert set(tmp_path.rglob("*")) == before


def mutate_bytes(data, rng):
    """Overwrite, insert or truncate at a few offsets."""
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        # Half of the offsets are near the end, where a zip has its central directory.
        first_offset = rng.choice([0, max(0, len(data) - 700)])
        offset = rng.randint(first_offset, len(data))
        boundary_value = struct.pack("<I", rng.choice([0, 1, 2**15, 2**16 - 1, 2**31, 2**32 - 1]))
        replacement = rng.choice([rng.randbytes(1), boundary_value, boundary_value[:2]])
        [removed_count] = rng.choices([len(replacement), 0, len(data)], weights=[8, 1, 1])
        data[offset : offset + removed_count] = replacement
    return bytes(data)


def mutate_json(value, rng):
    """Replace or delete one nested value."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.1:
        return rng.choice([None, True, -1, 1e999, 10**30, "", "mug", "\ud800", "x" * 999, [], [[]], {}, {"a": 1}])
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.1:
        del value[key]
    else:
        value[key] = mutate_json(value[key], rng)
    return value


def mutate_container(members, rng):
    compression = rng.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
    return io.BytesIO(mutate_bytes(build_zip(members, compression).getvalue(), rng))


def mutate_member(members, rng):
    name = rng.choice(list(members))
    return build_zip(members | {name: mutate_bytes(members[name], rng)})


def mutate_manifest(members, rng):
    manifest = mutate_json(json.loads(members["objects.json"]), rng)
    return build_zip(members | {"objects.json": json.dumps(manifest)})


def test_fuzzed_imports_are_atomic(database, target, tmp_path):
    rng = random.Random(0)
    members = read_members(export_to_buffer(database))
    mutators = [mutate_container, mutate_member, mutate_manifest]
    files = set(tmp_path.rglob("*"))
    outcomes = Counter()
    for case_index in range(FUZZ_CASES):
        file = mutators[case_index % len(mutators)](members, rng)
        revision = target.revision
        try:
            names = import_objects(target, file)
        except BadInput:
            outcomes["refused"] += 1
            assert target.revision == revision
            continue
        outcomes["imported"] += 1
        assert sorted(names) == sorted(entry.name for entry in target.list_entries())
        with target.transaction(write=True):
            for name in names:
                assert all(keyframe.encode_thumbnail() for keyframe in target.read_keyframes(name))
                target.delete_object(name)
    assert min(outcomes["refused"], outcomes["imported"]) > FUZZ_CASES / 50, outcomes
    assert set(tmp_path.rglob("*")) == files
