"""Loads and computes descriptors, and publishes them as snapshots that follow the database."""

import threading
from collections.abc import Callable
from contextlib import suppress

from safetensors import SafetensorError

from insitu_ros.errors import BadInput, MemoryLocked, MemoryUnreadable, StorageError
from insitu_ros.stage_records import Label
from insitu_ros.store.persistence.connection import FileSignature
from insitu_ros.store.persistence.database import Database, ObjectVersion
from insitu_ros.store.prototypes.descriptor import ObjectDescriptor
from insitu_ros.store.prototypes.extractor import DescriptorExtractor
from insitu_ros.store.prototypes.faiss_index import IndexedObject
from insitu_ros.store.snapshot import MemorySnapshot


class DescriptorCache:
    """Thread-safe. `snapshot` is replaced atomically, and `on_change` is called after each replacement."""

    def __init__(
        self, database: Database, extractor: DescriptorExtractor, on_change: Callable[[], None] = lambda: None
    ) -> None:
        self.snapshot = MemorySnapshot(extractor.checkpoint)
        self.revision = -1  # of the database, as of the last refresh
        self.pending_ids: list[int] = []  # objects whose current keyframes this model has not embedded yet
        self._database = database
        self._extractor = extractor
        self._fingerprint = extractor.checkpoint.fingerprint
        self._on_change = on_change
        self._versions: dict[int, ObjectVersion] = {}
        self._file_generation = -1
        self._file_signature: FileSignature | None = None
        self._lock = threading.Lock()  # never held while waiting for the database or the network
        self.refresh()

    def refresh(self) -> None:
        """Follow the changes of any process. While the file is unchanged, this costs one `stat` and no query."""
        file = self._database.file
        file.require_open()
        signature = file.read_signature()
        if signature is None:
            raise MemoryUnreadable(
                f"The memory {file.path} was deleted or moved while open. Detection continues with the loaded "
                "objects, but nothing can be stored until the file is back."
            )
        if signature == self._file_signature:
            return
        previous_snapshot = self.snapshot
        try:
            with self._database.transaction(), self._lock:
                if (self._database.revision, file.generation) != (self.revision, self._file_generation):
                    self._load_changes()
                self._file_signature = file.read_stable_signature()
        except MemoryLocked:
            raise
        except StorageError as error:
            raise MemoryUnreadable(f"{error}. Detection continues with the loaded objects.") from error
        if self.snapshot is not previous_snapshot:
            self._on_change()

    def embed_next_object(self) -> None:
        """Compute, store and publish the descriptor of the first pending object."""
        with self._lock:
            if not self.pending_ids:
                return
            label, content = self._versions[self.pending_ids[0]]
        with self._database.transaction():
            is_current = self._database.read_content_version(label.id) == content
            keyframes = self._database.read_keyframes_by_id(label.id)
        if not is_current:
            self.refresh()
            return
        try:
            descriptor = self._extractor.compute_descriptor(keyframes)
        except BadInput as error:
            with self._lock:
                self._remove_pending_id(label.id)  # so that it does not block the other objects
            raise StorageError(
                f'A keyframe of "{label.name}" in {self._database.path} is damaged. Forget it and teach it again.'
            ) from error
        with suppress(StorageError):  # a read-only memory works too, and is embedded again at each start
            self._database.save_descriptor(label.id, content, self._fingerprint, descriptor.serialize())
        with self._lock:
            version = self._versions.get(label.id)
            if version is None or version.content != content or label.id not in self.pending_ids:
                return  # another thread has deleted, changed or embedded it meanwhile
            self.snapshot = self.snapshot.apply_changes([IndexedObject(version.label, descriptor)])
            self._remove_pending_id(label.id)
        self._on_change()

    def _remove_pending_id(self, object_id: int) -> None:
        self.pending_ids = [pending_id for pending_id in self.pending_ids if pending_id != object_id]

    def _load_changes(self) -> None:
        """Publish the next snapshot. The caller holds a transaction and `_lock`."""
        # After an external change the file may be a different memory, so its revisions prove nothing.
        is_external = self._database.file.generation != self._file_generation
        listed = self._database.list_versions(-1 if is_external else self.revision)
        changed = {version.label.id: version for version in listed if version != self._versions.get(version.label.id)}
        successor_ids = self._database.list_deletions(self.revision)
        if is_external:
            removed_ids = self._versions.keys() - {version.label.id for version in listed}
            removed_ids |= {key for key, version in changed.items() if self._is_different_object(version)}
        else:
            removed_ids = self._versions.keys() & successor_ids.keys()
        kept_versions = {key: version for key, version in self._versions.items() if key not in removed_ids}
        versions = kept_versions | changed

        label_changes: dict[Label, Label | None] = {}
        for object_id in removed_ids:
            successor = versions.get(successor_ids.get(object_id) or -1)
            label_changes[self._versions[object_id].label] = successor.label if successor else None

        updated = []
        pending_ids = dict.fromkeys(key for key in self.pending_ids if key not in removed_ids)
        for object_id, (label, content) in changed.items():
            previous = kept_versions.get(object_id)
            if previous and previous.label != label:
                label_changes[previous.label] = label
            # An object keeps its previous descriptor until the new one is computed.
            indexed = self.snapshot.index.objects.get(object_id) if previous else None
            descriptor = indexed.descriptor if indexed else None
            if previous is None or previous.content != content:
                if stored_descriptor := self._read_descriptor(object_id):
                    descriptor = stored_descriptor
                    pending_ids.pop(object_id, None)
                else:
                    pending_ids[object_id] = None
            if descriptor:
                updated.append(IndexedObject(label, descriptor))

        self.revision = self._database.revision
        self._file_generation = self._database.file.generation
        self._versions = versions
        self.pending_ids = list(pending_ids)
        if updated or removed_ids:
            self.snapshot = self.snapshot.apply_changes(updated, removed_ids, label_changes)

    def _is_different_object(self, version: ObjectVersion) -> bool:
        """Return whether only the id is unchanged, as when another memory has replaced the file."""
        previous = self._versions.get(version.label.id)
        return previous is not None and previous.label != version.label and previous.content != version.content

    def _read_descriptor(self, object_id: int) -> ObjectDescriptor | None:
        """Return None if it is missing, damaged or in another version's layout. It is only a cache."""
        with suppress(SafetensorError, TypeError):
            return ObjectDescriptor.deserialize(self._database.read_descriptor(object_id, self._fingerprint) or b"")
        return None
