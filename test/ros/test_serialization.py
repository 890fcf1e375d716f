"""The wire format of records between nodes."""

from types import MappingProxyType

import msgpack
import numpy as np
import pytest
from insitu_ros.msg import Packet

from insitu_ros.ros.transport.serialization import (
    FORMAT_VERSION,
    HEADER,
    MAGIC,
    IncompatibleRecord,
    deserialize_record,
    serialize_record,
)
from insitu_ros.stage_records import Depth, FrameInfo, FrameSource, FrameUpdate, Label, Match, MatchResult, MemoryState


def build_packet(payload, header=None):
    header = HEADER.pack(MAGIC, FORMAT_VERSION) if header is None else header
    packet = Packet()
    packet.data.frombytes(header + msgpack.packb(payload))
    return packet


def test_a_frame_update_survives_a_round_trip():
    label = Label(7, "tasse à café", "taught")
    label_changes = {Label(7, "cup", "discovered"): label, Label(8, "box", "taught"): None}
    memory = MemoryState(4, MappingProxyType(label_changes), {7: 3})
    frame_info = FrameInfo(
        camera="/camera",
        stamp=1.5,
        size=(640, 480),
        sequence=9,
        optical_flow=np.ones((2, 2, 2), np.float16),
        depth=Depth(np.ones((2, 3), np.float16), np.eye(3), np.zeros(0)),
        source=FrameSource(1, 500_000_000, "optical", 1, None, True),
    )
    mask = np.array([[1, 0, 1], [0, 1, 1]], bool)
    match = Match((1, np.int64(2), 3, 4), mask, np.float32(0.5), np.arange(3, dtype=np.float32), ((label, 0.9),))

    update = FrameUpdate(frame_info, MatchResult(frame_info, [match], memory), memory)
    received = deserialize_record(serialize_record(update))

    assert (received.memory.version, received.memory.descriptor_versions) == (4, {7: 3})
    assert received.memory.label_changes == label_changes
    assert received.frame_info.size == (640, 480)
    assert vars(received.frame_info.source) == vars(frame_info.source)
    assert received.frame_info.depth.meters.dtype == np.float16
    (received_match,) = received.result.matches
    assert (received_match.box, received_match.candidates[0][0].name) == ((1, 2, 3, 4), label.name)
    np.testing.assert_array_equal(received_match.mask, mask)


def test_fields_are_matched_by_name():
    packet = build_packet({"kind": "taught", "name": "mug", "id": 7, "__type__": "Label"})
    assert deserialize_record(packet) == Label(7, "mug", "taught")


@pytest.mark.parametrize(
    ("packet", "cause"),
    [
        (
            build_packet(None, HEADER.pack(MAGIC, 999)),
            f"version 999, but this node uses format version {FORMAT_VERSION}",
        ),
        (build_packet({"": "Label", "parts": [7, "mug", "taught"]}, header=b""), "without a format version"),
        (Packet(), "without a format version"),
        (build_packet({"__type__": "Label", "id": 7, "name": "mug", "kind": "taught", "color": 1}), "'color'"),
        (build_packet({"__type__": "Path"}), "'Path'"),
    ],
)
def test_an_incompatible_record_is_rejected_with_the_cause(packet, cause):
    with pytest.raises(IncompatibleRecord, match=cause):
        deserialize_record(packet)
