"""Exports and imports objects as a zip of their keyframes, which any model can embed.

The archive holds `objects.json`, and `N/K.jpg` and `N/K.png` for keyframe K of the manifest's object N.
"""

import io
import itertools
import json
import os
import tempfile
import zipfile
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Annotated, Any, Literal

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from insitu_ros.config import LIMITS
from insitu_ros.errors import BadInput, NameTaken, TooLarge
from insitu_ros.imaging.images import decode_image_bytes, read_image_size
from insitu_ros.names import normalize_name, validate_name
from insitu_ros.store.persistence.database import Database
from insitu_ros.store.persistence.keyframe import MAX_KEYFRAME_SIZE, Keyframe

FORMAT_VERSION = 1
MANIFEST_NAME = "objects.json"
CLASH_RULES = ("refuse", "skip", "rename", "replace", "merge")
RENAME_SUFFIX_LENGTH = 10  # characters reserved for a suffix such as " (2)"

# Limits on uncompressed sizes, since the manifest, and one object at a time, are held in RAM.
MANIFEST_BYTES = 2**24
OBJECT_BYTES = 2**27

File = os.PathLike[str] | str | IO[bytes]


class _ViewFlags(BaseModel):
    negative: bool
    boxed: bool


class _ManifestEntry(BaseModel):
    name: str
    kind: Literal["taught", "discovered"]
    views: list[_ViewFlags] = Field(min_length=1, fail_fast=True)


# Without `fail_fast`, a manifest with a million invalid entries would build a million errors.
_ENTRY_LIST_ADAPTER = TypeAdapter[list[_ManifestEntry]](Annotated[list[_ManifestEntry], Field(fail_fast=True)])


def export_objects(database: Database, file: File, names: Iterable[str] | None = None) -> list[str]:
    """Write the named objects, or all of them, and return their names."""
    if names is not None and (isinstance(names, str) or not isinstance(names, Iterable)):
        names = [names]
    with database.transaction():
        entries = database.list_entries() if names is None else list(dict.fromkeys(map(database.get_entry, names)))

    manifest_entries: list[_ManifestEntry] = []
    destination = _validate_file(file, database, "write")
    with _open_destination(destination) as stream, zipfile.ZipFile(stream, "w") as archive:
        # No lock is held between objects, so that a long export does not block teaching.
        for entry in entries:
            keyframes = database.read_keyframes_by_id(entry.id)
            if not keyframes:  # the object was forgotten during the export
                continue
            for index, keyframe in enumerate(keyframes):
                jpeg_name, png_name = _format_member_names(len(manifest_entries), index)
                _write_member(archive, jpeg_name, keyframe.jpeg)
                _write_member(archive, png_name, keyframe.png)
            views = [_ViewFlags(negative=keyframe.negative, boxed=keyframe.boxed) for keyframe in keyframes]
            fields = {"name": entry.name, "kind": entry.kind, "views": views}
            manifest_entries.append(_ManifestEntry.model_validate(fields))
        manifest = {"format": FORMAT_VERSION, "objects": _ENTRY_LIST_ADAPTER.dump_python(manifest_entries)}
        _write_member(archive, MANIFEST_NAME, json.dumps(manifest, ensure_ascii=False))
        _validate_sizes(archive)  # a backup that could not be restored must fail when it is made
    return [entry.name for entry in manifest_entries]


def import_objects(database: Database, file: File, on_clash: str = "refuse") -> list[str]:
    """Add an export's objects in one transaction, and return the names that they have in the memory.

    Where a name is taken, `on_clash` may `refuse` the import, `skip` that object, `rename` it to "name (2)", `replace`
    the object in the memory, or `merge` their views. A discovered object always gets a newly generated name.
    """
    if on_clash not in CLASH_RULES:
        raise BadInput(f"on_clash must be one of {', '.join(CLASH_RULES)}, not {on_clash!r}")
    source = _validate_file(file, database, "read")
    try:
        with zipfile.ZipFile(source) as archive:
            return _import_archive(database, archive, on_clash)
    except BadInput:
        raise
    except ValidationError as error:
        first_error = error.errors()[0]
        location = ".".join(map(str, ("objects", *first_error["loc"])))
        raise BadInput(
            f"Cannot read {_get_file_name(source)} as an export: {MANIFEST_NAME}, {location}: {first_error['msg']}"
        ) from error
    except (OSError, EOFError, zipfile.BadZipFile, zlib.error, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise BadInput(f"Cannot read {_get_file_name(source)} as an export: {error}") from error


def _import_archive(database: Database, archive: zipfile.ZipFile, on_clash: str) -> list[str]:
    entries = _read_manifest(archive)
    for index, entry in enumerate(entries):  # decoding is slow, so it is done before the write lock is taken
        _validate_keyframes(entry.name, _read_keyframes(archive, index, entry))

    reserved_names = {normalize_name(entry.name) for entry in entries if entry.kind == "taught"}
    names: list[str | None] = [None] * len(entries)
    with database.transaction(write=True):
        # Taught objects go first, so that a name generated for a discovered object cannot be one of theirs.
        for index, entry in sorted(enumerate(entries), key=lambda pair: pair[1].kind != "taught"):
            keyframes = _read_keyframes(archive, index, entry)
            names[index] = _add_object(database, entry, keyframes, on_clash, reserved_names)
    return [name for name in names if name is not None]


def _add_object(
    database: Database, entry: _ManifestEntry, keyframes: list[Keyframe], on_clash: str, reserved_names: Collection[str]
) -> str | None:
    """Return the object's name, or None if it was skipped. `reserved_names` are the export's own, normalized."""
    if entry.kind == "discovered":
        return database.add_keyframes(None, keyframes, "discovered").name
    name = entry.name
    if database.find_entry(name):
        if on_clash == "refuse":
            alternatives = ", ".join(rule for rule in CLASH_RULES if rule != "refuse")
            raise NameTaken(
                f'"{name}" is already in the memory, so nothing was imported. '
                f"Choose a rule for clashes: {alternatives}."
            )
        if on_clash == "skip":
            return None
        if on_clash == "rename":
            name = _find_unused_name(database, name, reserved_names)
    return database.add_keyframes(name, keyframes, replace=on_clash == "replace").name


def _find_unused_name(database: Database, name: str, reserved_names: Collection[str]) -> str:
    stem = name[: LIMITS.name_characters - RENAME_SUFFIX_LENGTH]
    candidates = (f"{stem} ({number})" for number in itertools.count(2))
    return next(
        candidate
        for candidate in candidates
        if normalize_name(candidate) not in reserved_names and not database.find_entry(candidate)
    )


def _validate_file(file: Any, database: Database, required_method: str) -> Path | IO[bytes]:
    if not isinstance(file, os.PathLike | str):
        if not hasattr(file, required_method) or isinstance(file, io.TextIOBase):
            raise BadInput(f"`file` must be a path or a file opened in binary mode, not {type(file).__name__}")
        return file
    path = Path(os.path.expanduser(file))
    if os.path.exists(path) and os.path.exists(database.path) and path.samefile(database.path):
        raise BadInput(f"{path} is the memory itself, not an export")
    return path


def _get_file_name(file: Path | IO[bytes]) -> str:
    return str(file if isinstance(file, Path) else getattr(file, "name", "the data"))


@contextmanager
def _open_destination(file: Path | IO[bytes]) -> Iterator[IO[bytes]]:
    """Yield a stream to write to. A path is replaced atomically, once the whole export is on the disk."""
    try:
        if not isinstance(file, Path):
            yield file
            return
        if file.exists() and not _is_replaceable(file):
            raise BadInput(f"{file} exists and is not an earlier export, so it was not overwritten")
        target = file.resolve()
        with tempfile.TemporaryDirectory(prefix=".insitu-export-", dir=target.parent) as temporary_directory:
            temporary_path = Path(temporary_directory, "export")
            with temporary_path.open("wb") as stream:
                yield stream
                stream.flush()
                os.fsync(stream)
            os.replace(temporary_path, target)
    except BadInput:
        raise
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise BadInput(f"Cannot write {_get_file_name(file)}: {reason}") from error


def _is_replaceable(path: Path) -> bool:
    """Return whether `path` is an empty file or an earlier export."""
    if not path.is_file():
        return False
    if path.stat().st_size == 0:
        return True
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return MANIFEST_NAME in archive.namelist()
    return False


def _validate_sizes(archive: zipfile.ZipFile) -> None:
    sizes = Counter[str]()  # by the first component of the path, which is an object's index or the manifest
    for member in archive.infolist():
        sizes[member.filename.partition("/")[0]] += member.file_size
    if sizes.total() > LIMITS.import_bytes or sizes[MANIFEST_NAME] > MANIFEST_BYTES:
        raise TooLarge(
            f"An export may unpack to {LIMITS.import_bytes:,} bytes, and its {MANIFEST_NAME} to {MANIFEST_BYTES:,}. "
            "Export fewer objects at a time."
        )
    if max(sizes.values(), default=0) > OBJECT_BYTES:
        raise TooLarge(f"One object of an export may unpack to {OBJECT_BYTES:,} bytes")


def _read_manifest(archive: zipfile.ZipFile) -> list[_ManifestEntry]:
    _validate_sizes(archive)
    if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in archive.infolist()):
        raise BadInput("An export must be a plain zip: stored or deflated")
    manifest = json.loads(_read_member(archive, MANIFEST_NAME))
    if manifest["format"] != FORMAT_VERSION:
        raise BadInput(
            f"The export has format {manifest['format']!r:.20}, and this insitu_ros reads format {FORMAT_VERSION}"
        )
    entries = _ENTRY_LIST_ADAPTER.validate_python(manifest["objects"])
    for entry in entries:
        validate_name(entry.name)
    for name, count in Counter(normalize_name(entry.name) for entry in entries).items():
        if count > 1:
            raise BadInput(f'The export lists "{name}" {count} times')
    return entries


def _read_keyframes(archive: zipfile.ZipFile, object_index: int, entry: _ManifestEntry) -> list[Keyframe]:
    keyframes = []
    for index, flags in enumerate(entry.views):
        jpeg_name, png_name = _format_member_names(object_index, index)
        jpeg = _read_member(archive, jpeg_name)
        png = _read_member(archive, png_name)
        keyframes.append(Keyframe(jpeg, png, flags.negative, flags.boxed))
    return keyframes


def _validate_keyframes(name: str, keyframes: list[Keyframe]) -> None:
    if keyframes[0].negative:
        raise BadInput(f'The first view of "{name}" must show it, and is a correction')
    for index, keyframe in enumerate(keyframes):
        try:
            for data, image_format in ((keyframe.jpeg, "JPEG"), (keyframe.png, "PNG")):
                if max(read_image_size(data, (image_format,))) > MAX_KEYFRAME_SIZE:
                    raise TooLarge(f"A keyframe may be at most {MAX_KEYFRAME_SIZE} pixels a side")
                decode_image_bytes(data)
        except BadInput as error:
            raise type(error)(f'View {index} of "{name}": {error}') from error


def _format_member_names(object_index: int, keyframe_index: int) -> tuple[str, str]:
    return f"{object_index}/{keyframe_index}.jpg", f"{object_index}/{keyframe_index}.png"


def _read_member(archive: zipfile.ZipFile, name: str) -> bytes:
    # `archive.read` could decompress more than the size in the header, which is all that was validated.
    with archive.open(name) as member:
        return member.read(archive.getinfo(name).file_size)


def _write_member(archive: zipfile.ZipFile, name: str, data: bytes | str) -> None:
    # A bare ZipInfo has a fixed date, so equal memories give equal bytes.
    archive.writestr(zipfile.ZipInfo(name), data)
