"""Names, ids and erasure in the database."""

import random
import re
import unicodedata

import pytest

from insitu_ros.errors import BadInput, NameTaken, NoSuchObject
from insitu_ros.store.persistence.database import Database
from insitu_ros.store.persistence.keyframe import Keyframe


def test_an_id_is_never_reused(database, make_keyframe):
    last = database.get_entry("object_3").id
    database.delete_object("object_3")
    assert database.add_keyframes(None, [make_keyframe(1)], "discovered").name == "object_4"
    assert database.get_entry("object_4").id == last + 1


def test_a_generated_name_avoids_one_that_the_user_chose(database, make_keyframe):
    database.rename_object("box", "object_4")
    assert database.add_keyframes(None, [make_keyframe(1)], "discovered").name == "object_5"
    assert database.get_entry("object_4").views == 1


def test_a_wrong_name_suggests_the_right_one(database):
    with pytest.raises(NoSuchObject, match='Did you mean "mug"'):
        database.delete_object("mugs")


def test_equivalent_names_are_one_object_and_are_stored_as_typed(database, make_keyframe):
    composed, decomposed = (unicodedata.normalize(form, "café") for form in ("NFC", "NFD"))
    first = database.add_keyframes(decomposed, [make_keyframe(1)])
    again = database.add_keyframes(f" {composed} ", [make_keyframe(2)])
    assert (again.id, again.name, again.views) == (first.id, decomposed, 2)
    with pytest.raises(NameTaken):
        database.rename_object("mug", composed)
    database.rename_object(composed, composed)
    assert database.get_entry(decomposed).name == composed
    assert database.find_entry("Café") is None


def test_an_object_cannot_be_left_without_a_positive_keyframe(database, read_contents, make_keyframe):
    before = read_contents(database)
    for name, keyframes in [("cup", []), ("mug", []), ("mug", [make_keyframe(1, negative=True)])]:
        with pytest.raises(BadInput, match="at least one view"):
            database.add_keyframes(name, keyframes, replace=True)
    assert read_contents(database) == before


def test_a_descriptor_of_outdated_keyframes_is_not_saved(database, make_keyframe):
    [(mug, content), *_] = database.list_versions()
    database.save_descriptor(mug.id, content, "model", b"old")
    assert (database.read_descriptor(mug.id, "model"), database.read_descriptor(mug.id, "other")) == (b"old", None)
    database.add_keyframes("mug", [make_keyframe(9)])
    database.save_descriptor(mug.id, content, "model", b"late")
    assert database.read_descriptor(mug.id, "model") is None


def test_forgetting_leaves_no_byte_of_the_object_in_a_file_that_has_churned(tmp_path):
    """With `secure_delete` alone, a few names and arrays in a thousand stay behind."""
    rng = random.Random(0)
    live = {}
    with Database(tmp_path / "objects.db") as database:
        for round_index in range(40):
            with database.transaction(write=True):
                for number in range(40 * round_index, 40 * round_index + 40):
                    marker = f"<{number:05}>"
                    keyframes = [Keyframe(*(marker.encode() * rng.randrange(10, 600) for _ in "jp")) for _ in range(2)]
                    entry = database.add_keyframes(f"{rng.random():.2f}{marker}{'x' * rng.randrange(60)}", keyframes)
                    database.save_descriptor(
                        entry.id,
                        database.read_content_version(entry.id),
                        "model",
                        marker.encode() * rng.randrange(10, 800),
                    )
                    live[entry.name] = marker.encode()
                for name in rng.sample(sorted(live), 10):
                    new_name = name[:11] + "y" * rng.randrange(60)
                    live[new_name] = live.pop(name)
                    database.rename_object(name, new_name)
                for name in rng.sample(sorted(live), 20 if round_index < 20 else 55):
                    database.delete_object(name)
                    del live[name]
            if round_index % 8 == 7:
                [file] = tmp_path.iterdir()
                assert set(re.findall(rb"<\d{5}>", file.read_bytes())) == set(live.values())
