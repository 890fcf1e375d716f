"""Queries on the memory file. Its keyframes are the source of truth, from which all else is derived.

The stored names are those of format 1: a keyframe is a row of `views`, and a descriptor one of `descriptions`.
"""

from __future__ import annotations

import difflib
import os
import zlib
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from insitu_ros.config import LIMITS
from insitu_ros.errors import BadInput, NameTaken, NoSuchObject, TooLarge
from insitu_ros.names import normalize_name, validate_name
from insitu_ros.records import Entry, Kind
from insitu_ros.stage_records import Label
from insitu_ros.store.persistence.connection import MemoryFile

if TYPE_CHECKING:
    from insitu_ros.store.persistence.keyframe import Keyframe

NAME_BUCKET_COUNT = 4096  # a 12-bit hash narrows a lookup, and is too short to recover an erased name from

_SELECT_ENTRIES = "SELECT id, name, kind, views, last_seen FROM objects"
_LAST_KEYFRAME_LENGTH = "(SELECT length(jpeg) FROM views WHERE object = objects.id ORDER BY id DESC LIMIT 1)"


class ContentVersion(NamedTuple):
    """Identifies an object's set of keyframes."""

    revision: int  # of the last change to them
    last_keyframe_length: int  # in bytes; distinguishes equal revisions when one memory file replaces another


class ObjectVersion(NamedTuple):
    label: Label
    content: ContentVersion


class Database(AbstractContextManager["Database"]):
    """Each change is one transaction, and increments the memory's revision. Thread-safe."""

    def __init__(self, path: Path | str) -> None:
        self.file = MemoryFile(Path(os.path.expanduser(path)))
        self.path = self.file.path
        self.transaction = self.file.transaction

    def close(self) -> None:
        self.file.close()

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def revision(self) -> int:
        return int(self._fetch_value("SELECT revision FROM state"))

    def list_entries(self) -> list[Entry]:
        return [Entry(*row) for row in self._fetch_rows(f"{_SELECT_ENTRIES} ORDER BY id")]

    def find_entry(self, name: str) -> Entry | None:
        validate_name(name)
        entries = (Entry(*row) for row in self._fetch_rows(f"{_SELECT_ENTRIES} WHERE bucket = ?", _hash_name(name)))
        return next((entry for entry in entries if normalize_name(entry.name) == normalize_name(name)), None)

    def get_entry(self, name: str) -> Entry:
        """Like `find_entry`, but raise `NoSuchObject` with the closest name."""
        if entry := self.find_entry(name):
            return entry
        names = [row[0] for row in self._fetch_rows("SELECT name FROM objects")]
        suggestions = difflib.get_close_matches(name, names, 1)
        hint = f' Did you mean "{suggestions[0]}"?' if suggestions else ""
        raise NoSuchObject(f'There is no object named "{name}".{hint}')

    def read_keyframes(self, name: str) -> list[Keyframe]:
        with self.transaction():
            return self.read_keyframes_by_id(self.get_entry(name).id)

    def read_keyframes_by_id(self, object_id: int, max_count: int = -1) -> list[Keyframe]:
        # This imports OpenCV, which listing and renaming do not need.
        from insitu_ros.store.persistence.keyframe import Keyframe

        query = "SELECT jpeg, png, negative, boxed FROM views WHERE object = ? ORDER BY id LIMIT ?"
        rows = self._fetch_rows(query, object_id, max_count)
        return [Keyframe(jpeg, png, bool(negative), bool(boxed)) for jpeg, png, negative, boxed in rows]

    def read_thumbnail(self, name: str) -> bytes:
        with self.transaction():
            [keyframe] = self.read_keyframes_by_id(self.get_entry(name).id, max_count=1)
        return keyframe.encode_thumbnail()

    def add_keyframes(
        self, name: str | None, keyframes: Sequence[Keyframe], kind: Kind = "taught", replace: bool = False
    ) -> Entry:
        """Add keyframes to an object, which is created if necessary. None generates a name such as `object_7`."""
        with self.transaction(write=True) as connection:
            entry = None if name is None else self.find_entry(name)
            if entry is None:
                entry = self._insert_object(name or self._generate_name(), kind)
            if replace:
                connection.execute("DELETE FROM views WHERE object = ?", (entry.id,))
            connection.executemany(
                "INSERT INTO views (object, negative, boxed, png, jpeg) VALUES (?, ?, ?, ?, ?)",
                [(entry.id, keyframe.negative, keyframe.boxed, keyframe.png, keyframe.jpeg) for keyframe in keyframes],
            )
            connection.execute("DELETE FROM descriptions WHERE object = ?", (entry.id,))
            connection.execute(
                """UPDATE objects SET revision = :revision, content = :revision, kind = :kind,
                   views = (SELECT count(*) FROM views WHERE object = :id AND NOT negative) WHERE id = :id""",
                {
                    "revision": self._increment_revision(),
                    "kind": "taught" if entry.kind == "taught" else kind,
                    "id": entry.id,
                },
            )
            entry = self.get_entry(entry.name)
            if not entry.views:
                raise BadInput(f'"{entry.name}" needs at least one view that shows it')
            return entry

    def rename_object(self, old_name: str, new_name: str) -> None:
        """Rename an object. A discovered object becomes a taught one."""
        with self.transaction(write=True) as connection:
            entry = self.get_entry(old_name)
            existing = self.find_entry(new_name)
            if existing and existing.id != entry.id:
                raise NameTaken(f'There is already an object named "{existing.name}"')
            connection.execute(
                "UPDATE objects SET name = ?, bucket = ?, kind = 'taught', revision = ? WHERE id = ?",
                (new_name, _hash_name(new_name), self._increment_revision(), entry.id),
            )

    def delete_object(self, name: str, successor: int | None = None) -> None:
        """Erase the object, overwriting its bytes. `successor` is the id of the object that absorbs it."""
        with self.transaction(write=True) as connection:
            entry = self.get_entry(name)
            connection.execute("DELETE FROM objects WHERE id = ?", (entry.id,))
            connection.execute(
                "INSERT INTO departures VALUES (?, ?, ?)", (self._increment_revision(), entry.id, successor)
            )

    def list_versions(self, since_revision: int = -1) -> list[ObjectVersion]:
        """List the objects that changed after `since_revision`, in order of id."""
        query = f"SELECT id, name, kind, content, {_LAST_KEYFRAME_LENGTH} FROM objects WHERE revision > ?"
        rows = sorted(self._fetch_rows(query, since_revision))  # ORDER BY id would scan the whole table
        return [ObjectVersion(Label(*row[:3]), ContentVersion(*row[3:])) for row in rows]

    def list_deletions(self, since_revision: int) -> dict[int, int | None]:
        """Map the id of each object that was deleted after `since_revision` to the id of its successor."""
        return dict(self._fetch_rows("SELECT object, successor FROM departures WHERE revision > ?", since_revision))

    def read_content_version(self, object_id: int) -> ContentVersion | None:
        rows = self._fetch_rows(f"SELECT content, {_LAST_KEYFRAME_LENGTH} FROM objects WHERE id = ?", object_id)
        return ContentVersion(*rows[0]) if rows else None

    def read_descriptor(self, object_id: int, fingerprint: str) -> bytes | None:
        query = "SELECT arrays FROM descriptions WHERE object = ? AND fingerprint = ?"
        return self._fetch_value(query, object_id, fingerprint)

    def save_descriptor(self, object_id: int, content: ContentVersion | None, fingerprint: str, data: bytes) -> None:
        """Store a descriptor that was computed from `content`, unless the object's keyframes have changed since."""
        with self.transaction(write=True) as connection:
            if content is not None and content == self.read_content_version(object_id):
                query = "REPLACE INTO descriptions (object, fingerprint, arrays) VALUES (?, ?, ?)"
                connection.execute(query, (object_id, fingerprint, data))

    def save_last_seen(self, stamps_by_id: Mapping[int, float]) -> None:
        with self.transaction(write=True) as connection:
            rows = [(stamp, object_id) for object_id, stamp in stamps_by_id.items()]
            connection.executemany("UPDATE objects SET last_seen = ? WHERE id = ?", rows)

    def read_working_memory(self, fingerprint: str) -> bytes | None:
        return self._fetch_value("SELECT arrays FROM working_memory WHERE fingerprint = ?", fingerprint)

    def save_working_memory(self, fingerprint: str, data: bytes | None) -> None:
        with self.transaction(write=True) as connection:
            connection.execute("DELETE FROM working_memory")
            if data:
                query = "INSERT INTO working_memory (fingerprint, arrays) VALUES (?, ?)"
                connection.execute(query, (fingerprint, data))

    def _insert_object(self, name: str, kind: Kind) -> Entry:
        if self._fetch_value("SELECT count(*) FROM objects") >= LIMITS.objects:
            raise TooLarge(f"The memory is at its limit of {LIMITS.objects:,} objects")
        query = "INSERT INTO objects (name, bucket, kind, revision, content, views) VALUES (?, ?, ?, 0, 0, 0)"
        self._fetch_rows(query, name, _hash_name(name), kind)
        return self.get_entry(name)

    def _generate_name(self) -> str:
        number = 1 + self._fetch_value("SELECT coalesce(max(seq), 0) FROM sqlite_sequence")
        while self.find_entry(f"object_{number}"):
            number += 1
        return f"object_{number}"

    def _increment_revision(self) -> int:
        self._fetch_rows("UPDATE state SET revision = revision + 1")
        return self.revision

    def _fetch_rows(self, query: str, *parameters: Any) -> list[Any]:
        with self.transaction() as connection:
            return connection.execute(query, parameters).fetchall()

    def _fetch_value(self, query: str, *parameters: Any) -> Any:
        """Return the first column of the first row, or None if there is no row."""
        rows = self._fetch_rows(query, *parameters)
        return rows[0][0] if rows else None


def _hash_name(name: str) -> int:
    return zlib.crc32(normalize_name(name).encode()) % NAME_BUCKET_COUNT
