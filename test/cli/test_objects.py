"""`insitu list`, `rename`, `forget`, `export` and `import`."""

import numpy as np
import pytest

from insitu_ros.imaging.images import encode_jpeg
from insitu_ros.store.persistence.database import Database
from insitu_ros.store.persistence.keyframe import Keyframe

SPECIAL_CHARACTER_NAME = 'tasse à café / "<b>" \'; [red]%s'


@pytest.fixture
def synthetic_memory_option(tmp_path):
    """`--memory` with two objects that have one blank keyframe each, which needs no network."""
    keyframe = Keyframe.from_mask(encode_jpeg(np.zeros((56, 56, 3), np.uint8)), np.ones((56, 56), bool))
    with Database(tmp_path / "objects.db") as database:
        for name in ("red mug", "cereal box"):
            database.add_keyframes(name, [keyframe])
    return f"--memory={tmp_path / 'objects.db'}"


def list_names(run_insitu, memory_option):
    return {entry["name"] for entry in run_insitu("list", "--json", memory_option).parse_json_lines()}


def test_rename_list_and_forget_preserve_special_characters(run_insitu, synthetic_memory_option):
    memory_option = synthetic_memory_option
    run_insitu("rename", "red mug", SPECIAL_CHARACTER_NAME, memory_option)
    assert list_names(run_insitu, memory_option) == {SPECIAL_CHARACTER_NAME, "cereal box"}
    assert f"\n{SPECIAL_CHARACTER_NAME}  taught" in run_insitu("list", memory_option).stdout
    name_clash = run_insitu("rename", SPECIAL_CHARACTER_NAME, "cereal box", memory_option, expected_status=1)
    assert "cereal box" in name_clash.stderr

    run_insitu("forget", SPECIAL_CHARACTER_NAME, memory_option)
    assert list_names(run_insitu, memory_option) == {"cereal box"}
    assert "red mug" in run_insitu("forget", "red mug", memory_option, expected_status=1).stderr


def test_exported_object_is_detected_with_another_memory(run_insitu, media_directory, memory_option, tmp_path):
    archive_path = tmp_path / "mug.insitu"
    other_memory_option = f"--memory={tmp_path / 'other.db'}"
    run_insitu("export", archive_path, "red mug", memory_option)
    assert run_insitu("import", archive_path, other_memory_option).stdout == 'Imported "red mug".\n'
    [line] = run_insitu("detect", media_directory / "table/0.jpg", "--json", other_memory_option).parse_json_lines()
    assert [detection["name"] for detection in line["detections"] if detection["name"]] == ["red mug"]

    assert "red mug" in run_insitu("import", archive_path, other_memory_option, expected_status=1).stderr
    run_insitu("import", archive_path, "--on-clash", "rename", other_memory_option)
    assert len(list_names(run_insitu, other_memory_option)) == 2


def test_export_overwrites_an_earlier_export_only_with_force(run_insitu, synthetic_memory_option, tmp_path):
    archive_path = tmp_path / "objects.insitu"
    run_insitu("export", archive_path, "red mug", synthetic_memory_option)
    original_bytes = archive_path.read_bytes()

    without_force = run_insitu("export", archive_path, "cereal box", synthetic_memory_option, expected_status=1)
    assert "--force" in without_force.stderr
    assert archive_path.read_bytes() == original_bytes

    unknown_name = run_insitu("export", archive_path, "teapot", "--force", synthetic_memory_option, expected_status=1)
    assert "teapot" in unknown_name.stderr
    assert archive_path.read_bytes() == original_bytes

    run_insitu("export", archive_path, "cereal box", "--force", synthetic_memory_option)
    assert run_insitu("import", archive_path, f"--memory={tmp_path / 'other.db'}").stdout == 'Imported "cereal box".\n'


def test_export_never_overwrites_another_kind_of_file(run_insitu, synthetic_memory_option, tmp_path):
    text_path = tmp_path / "notes.txt"
    text_path.write_text("original content")
    assert "--force" in run_insitu("export", text_path, synthetic_memory_option, expected_status=1).stderr
    with_force = run_insitu("export", text_path, "--force", synthetic_memory_option, expected_status=1)
    assert "earlier export" in with_force.stderr
    assert text_path.read_text() == "original content"


def test_export_never_overwrites_the_memory(run_insitu, synthetic_memory_option, tmp_path):
    output = run_insitu("export", tmp_path / "objects.db", "--force", synthetic_memory_option, expected_status=1)
    assert "the memory itself" in output.stderr
    assert list_names(run_insitu, synthetic_memory_option) == {"red mug", "cereal box"}
