"""The immutable view of the memory against which frames are matched."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeVar

from insitu_ros.network.checkpoint import Checkpoint
from insitu_ros.stage_records import Label, MemoryState
from insitu_ros.store.detection.classifier import Classifier
from insitu_ros.store.prototypes.faiss_index import IndexedObject, PrototypeIndex

MAX_RECENT_CHANGE_COUNT = 64  # repeated with every frame, in case the filter missed the frames in between

Key = TypeVar("Key")
Value = TypeVar("Value")


@dataclass(frozen=True, eq=False)
class MemorySnapshot:
    checkpoint: Checkpoint
    index: PrototypeIndex = field(default_factory=PrototypeIndex)
    state: MemoryState = field(default_factory=MemoryState)

    @cached_property
    def classifier(self) -> Classifier:
        return Classifier(self.checkpoint, self.index.objects.values())

    def apply_changes(
        self,
        updated: Collection[IndexedObject],
        removed_ids: Collection[int] = (),
        label_changes: Mapping[Label, Label | None] | None = None,
    ) -> "MemorySnapshot":
        """Return the next snapshot."""
        label_changes = label_changes or {}
        version = self.state.version + 1
        replaced_descriptors = {
            indexed.label.id: version
            for indexed in updated
            if self.index.objects.get(indexed.label.id, indexed).descriptor is not indexed.descriptor
        }
        # Resolve chains of renames, and drop the entry of a label that is in use again.
        current_labels = {indexed.label for indexed in updated}
        earlier_label_changes = {
            old: new and label_changes.get(new, new)
            for old, new in self.state.label_changes.items()
            if old not in current_labels
        }
        state = MemoryState(
            version,
            _merge_recent_changes(earlier_label_changes, label_changes),
            _merge_recent_changes(self.state.descriptor_versions, replaced_descriptors),
        )
        return replace(self, index=self.index.copy_with_changes(updated, removed_ids), state=state)


def _merge_recent_changes(earlier: Mapping[Key, Value], latest: Mapping[Key, Value]) -> dict[Key, Value]:
    """Keep all of `latest`, and the newest of `earlier` up to `MAX_RECENT_CHANGE_COUNT` in total."""
    items = [item for item in earlier.items() if item[0] not in latest] + list(latest.items())
    return dict(items[-max(MAX_RECENT_CHANGE_COUNT, len(latest)) :])
