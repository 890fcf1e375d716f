"""The wire format of records between nodes in separate processes.

A packet is a version header followed by MessagePack. Records are maps keyed by field name. Deserialization constructs
only the types listed here.
"""

import dataclasses
import struct
from collections.abc import Callable, Mapping
from typing import Any

import msgpack
import numpy as np

from insitu_ros import stage_records
from insitu_ros.errors import InsituError
from insitu_ros.msg import Packet

FORMAT_VERSION = 1  # increment when a field of a record is added, removed or changes its meaning
MAGIC = b"INSR"
HEADER = struct.Struct("<4sH")  # MAGIC, FORMAT_VERSION
TYPE_KEY = "__type__"
VERSION_HINT = "Run the same version of insitu_ros for all three nodes."

RECORD_TYPES = (
    stage_records.BufferedFrame,
    stage_records.Depth,
    stage_records.EncodedFrame,
    stage_records.FilterFeedback,
    stage_records.FrameInfo,
    stage_records.FrameSource,
    stage_records.FrameUpdate,
    stage_records.Label,
    stage_records.Match,
    stage_records.MatchResult,
    stage_records.MemoryState,
    stage_records.TrackSummary,
)
CONSTRUCTORS: dict[str, Callable[..., Any]] = {
    **{record_type.__name__: record_type for record_type in RECORD_TYPES},
    "tuple": lambda items: tuple(items),
    "ndarray": lambda dtype, shape, data: np.frombuffer(data, dtype).reshape(shape).copy(),
}


class IncompatibleRecord(InsituError):
    """A packet has another format version, or is malformed."""


def serialize_record(record: Any) -> Packet:
    packet = Packet()
    packet.data.frombytes(HEADER.pack(MAGIC, FORMAT_VERSION))
    packet.data.frombytes(msgpack.packb(record, default=_encode_value, strict_types=True))
    return packet


def deserialize_record(packet: Packet) -> Any:
    data = memoryview(packet.data)
    _validate_header(data)
    try:
        return msgpack.unpackb(data[HEADER.size :], object_hook=_decode_map, strict_map_key=False)
    except (KeyError, TypeError, ValueError) as error:
        raise IncompatibleRecord(f"Cannot decode a record from another node: {error!r}. {VERSION_HINT}") from None


def _validate_header(data: memoryview) -> None:
    if len(data) < HEADER.size or data[: len(MAGIC)] != MAGIC:
        received = "without a format version"
    else:
        _, version = HEADER.unpack_from(data)
        if version == FORMAT_VERSION:
            return
        received = f"of format version {version}"
    raise IncompatibleRecord(
        f"Received a record {received}, but this node uses format version {FORMAT_VERSION}. {VERSION_HINT}"
    )


def _encode_value(value: Any) -> Any:
    """Convert a value that MessagePack does not support, or whose exact type it would lose."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Mapping):
        return dict(value)
    fields: dict[str, Any]
    if isinstance(value, np.ndarray):
        fields = {"dtype": value.dtype.str, "shape": list(value.shape), "data": value.tobytes()}
    elif isinstance(value, stage_records.Label):
        fields = value._asdict()
    elif isinstance(value, tuple):
        fields = {"items": list(value)}
    else:
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return {TYPE_KEY: type(value).__name__, **fields}


def _decode_map(fields: dict[Any, Any]) -> Any:
    if TYPE_KEY not in fields:
        return fields
    constructor = CONSTRUCTORS[fields.pop(TYPE_KEY)]
    return constructor(**fields)
