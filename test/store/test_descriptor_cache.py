"""The snapshots follow the database, whichever process changes it."""

import os
import shutil

import numpy as np
import pytest
from safetensors.numpy import save

from insitu_ros.config import PATCH_COUNTS
from insitu_ros.errors import MemoryUnreadable, StorageError
from insitu_ros.imaging.images import decode_image_bytes, encode_jpeg
from insitu_ros.network.checkpoint import Checkpoint
from insitu_ros.network.features import EMBEDDING_DIM
from insitu_ros.stage_records import Label
from insitu_ros.store.descriptor_cache import DescriptorCache
from insitu_ros.store.persistence.database import Database
from insitu_ros.store.persistence.keyframe import Keyframe
from insitu_ros.store.prototypes.extractor import DescriptorExtractor
from insitu_ros.store.snapshot import MAX_RECENT_CHANGE_COUNT

MUG = Label(1, "mug", "taught")
BOX = Label(2, "box", "taught")
DISCOVERED = Label(3, "object_3", "discovered")


@pytest.fixture(scope="module")
def create_cache(encoder):
    extractor = DescriptorExtractor(Checkpoint.read(), encoder, PATCH_COUNTS["fast"])
    return lambda database: DescriptorCache(database, extractor)


def embed_pending_objects(cache):
    cache.refresh()
    while cache.pending_ids:
        cache.embed_next_object()
    return cache


def list_indexed_names(cache):
    return [indexed.label.name for indexed in cache.snapshot.index.search_top_k(np.ones((1, EMBEDDING_DIM)), 10)]


def test_the_cache_follows_another_connection_and_earlier_snapshots_stay_unchanged(
    database, create_cache, make_keyframe
):
    cache = embed_pending_objects(create_cache(database))
    earlier = cache.snapshot
    assert (list_indexed_names(cache), earlier.state.label_changes) == (["mug", "box", "object_3"], {})
    with Database(database.path) as other:
        other.rename_object("mug", "cup")
        other.delete_object("box")
        other.delete_object("object_3", successor=other.add_keyframes("duck", [make_keyframe(6)]).id)
    assert list_indexed_names(embed_pending_objects(cache)) == ["cup", "duck"]
    expected_changes = {MUG: Label(1, "cup", "taught"), BOX: None, DISCOVERED: Label(4, "duck", "taught")}
    assert cache.snapshot.state.label_changes == expected_changes
    assert not create_cache(database).pending_ids
    earlier_objects = earlier.index.search_top_k(np.ones((1, EMBEDDING_DIM)), 10)
    assert [indexed.label for indexed in earlier_objects] == [MUG, BOX, DISCOVERED]


def test_a_chain_of_renames_resolves_to_the_current_label(database, create_cache):
    cache = embed_pending_objects(create_cache(database))
    for old_name, new_name in [("mug", "cup"), ("cup", "beaker"), ("beaker", "mug")]:
        database.rename_object(old_name, new_name)
        cache.refresh()
    assert cache.snapshot.state.label_changes == {MUG._replace(name=name): MUG for name in ("cup", "beaker")}


def test_an_extended_object_keeps_its_descriptor_until_the_new_one_is_computed(database, create_cache, make_keyframe):
    cache = embed_pending_objects(create_cache(database))
    database.add_keyframes("box", [make_keyframe(7)])
    database.rename_object("box", "crate")
    cache.refresh()
    assert cache.pending_ids == [2]
    assert list_indexed_names(cache) == ["mug", "crate", "object_3"]
    snapshot = embed_pending_objects(cache).snapshot
    assert len(snapshot.index.objects[2].descriptor.global_embeddings) == 2
    assert snapshot.state.descriptor_versions == {2: snapshot.state.version}


def test_every_change_of_a_large_batch_is_reported(database, create_cache, make_keyframe):
    cache = create_cache(database)
    with database.transaction(write=True):
        names = [f"part {index}" for index in range(MAX_RECENT_CHANGE_COUNT + 20)]
        labels = [Label(database.add_keyframes(name, [make_keyframe(1)]).id, name, "taught") for name in names]
    cache.refresh()
    with database.transaction(write=True):
        for name in names:
            database.delete_object(name)
    cache.refresh()
    assert cache.snapshot.state.label_changes == dict.fromkeys(labels)


@pytest.mark.parametrize("replace_file", [os.replace, shutil.copyfile], ids=["renamed over", "copied over"])
def test_a_different_memory_with_the_same_ids_and_revisions_is_followed(
    database, create_cache, make_keyframe, tmp_path, replace_file
):
    cache = embed_pending_objects(create_cache(database))
    with Database(tmp_path / "other.db") as other:
        other.add_keyframes("mug", [make_keyframe(11, side=32)])
        other.add_keyframes("can", [make_keyframe(12, side=32)])
        other.add_keyframes("can", [make_keyframe(13, side=32)])
        assert other.revision == database.revision
        expected = embed_pending_objects(create_cache(other)).snapshot.index.objects
    replace_file(other.path, database.path)
    cache.refresh()
    assert list_indexed_names(cache) == ["mug", "can"]
    for object_id, indexed in cache.snapshot.index.objects.items():
        assert indexed.descriptor.serialize() == expected[object_id].descriptor.serialize()
    assert cache.snapshot.state.label_changes == {BOX: None, DISCOVERED: None}


@pytest.mark.parametrize(
    ("contents", "cause"),
    [(None, "deleted or moved"), (b"", "cut short"), (b"notes" * 999, "not an insitu_ros memory")],
)
def test_an_unreadable_file_is_reported_until_a_backup_is_restored(database, create_cache, contents, cause):
    cache = embed_pending_objects(create_cache(database))
    backup = database.path.read_bytes()
    database.delete_object("box")
    cache.refresh()
    if contents is None:
        database.path.unlink()
    else:
        database.path.write_bytes(contents)
    for _ in range(2):
        with pytest.raises(MemoryUnreadable, match=cause):
            cache.refresh()
    assert list_indexed_names(cache) == ["mug", "object_3"]
    database.path.write_bytes(backup)
    cache.refresh()
    assert list_indexed_names(cache) == ["mug", "box", "object_3"]
    assert cache.snapshot.state.label_changes == {}


@pytest.mark.parametrize("data", [b"damaged", save({"of_another_version": np.zeros(3)})], ids=["damaged", "foreign"])
def test_an_unreadable_descriptor_is_recomputed(database, create_cache, encoder, data):
    embed_pending_objects(create_cache(database))
    before = database.read_descriptor(2, encoder.fingerprint)
    with database.transaction(write=True) as connection:
        connection.execute("UPDATE descriptions SET arrays = ? WHERE object = 2", (data,))
    assert list_indexed_names(embed_pending_objects(create_cache(database))) == ["mug", "box", "object_3"]
    assert database.read_descriptor(2, encoder.fingerprint) == before


def test_a_damaged_keyframe_is_reported_and_does_not_block_the_other_objects(database, create_cache):
    with database.transaction(write=True) as connection:
        connection.execute("UPDATE views SET jpeg = zeroblob(500) WHERE object = 1")
    cache = create_cache(database)
    with pytest.raises(StorageError, match='A keyframe of "mug"'):
        embed_pending_objects(cache)
    assert list_indexed_names(embed_pending_objects(cache)) == ["box", "object_3"]


def test_a_read_only_memory_is_embedded(database, create_cache, public_directory, drop_privileges):
    path = shutil.copy(database.path, public_directory / "objects.db")
    path.chmod(0o444)
    with drop_privileges():
        read_only = Database(path)
    with read_only:
        assert list_indexed_names(embed_pending_objects(create_cache(read_only))) == ["mug", "box", "object_3"]
    assert path.read_bytes() == database.path.read_bytes()


@pytest.mark.parametrize(("shape", "mask_area"), [((1, 1), 1), ((1, 200), 200), ((200, 200), 1), ((200, 200), 0)])
def test_any_keyframe_that_an_import_accepts_can_be_embedded(tmp_path, create_cache, shape, mask_area):
    """FAISS returns the id -1 for a vector that is not finite."""
    mask = (np.arange(np.prod(shape)) < mask_area).reshape(shape)
    keyframe = Keyframe.from_mask(encode_jpeg(np.zeros((*shape, 3), np.uint8)), mask, boxed=True)
    with Database(tmp_path / "objects.db") as database:
        database.add_keyframes("speck", [keyframe])
        cache = embed_pending_objects(create_cache(database))
        assert all(np.isfinite(array).all() for array in vars(cache.snapshot.index.objects[1].descriptor).values())
        assert list_indexed_names(cache) == ["speck"]
        assert decode_image_bytes(database.read_thumbnail("speck")).max() == 0
