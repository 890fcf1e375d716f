"""One-way channels between the nodes: queues within a process, and topics between processes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from rclpy.node import Node

from insitu_ros.msg import Packet
from insitu_ros.ros.transport.cancellation import CancellationToken
from insitu_ros.ros.transport.serialization import IncompatibleRecord, deserialize_record, serialize_record
from insitu_ros.ros.transport.worker_queue import WorkerQueue

LINK_CAPACITY = 20  # records that may wait for a stage

Sender = Callable[[Any, CancellationToken], None]  # the token ends a send that is blocked by backpressure
ErrorHandler = Callable[[Exception], None]


class QueueLink:
    """Passes records by reference. A full receiver blocks the sender, unless the link `is_lossy`."""

    def __init__(self, is_lossy: bool = False) -> None:
        self._is_lossy = is_lossy
        self._queue: WorkerQueue[Any] | None = None

    def create_sender(self, node: Node) -> Sender:
        return self._send_record

    @contextmanager
    def connect_receiver(self, node: Node, queue: WorkerQueue[Any], on_error: ErrorHandler) -> Iterator[None]:
        self._queue = queue
        try:
            yield
        finally:
            self._queue = None

    def _send_record(self, record: Any, cancellation: CancellationToken) -> None:
        queue = self._queue
        if queue is None:
            return
        if self._is_lossy:
            queue.put_drop_oldest(record)
        else:
            queue.put_blocking(record, cancellation)


class TopicLink:
    """Passes serialized records. A topic has no backpressure, so a full receiver drops its oldest record."""

    def __init__(self, name: str) -> None:
        self._topic = f"insitu/internal/{name}"

    def create_sender(self, node: Node) -> Sender:
        publisher = node.create_publisher(Packet, self._topic, LINK_CAPACITY)
        return lambda record, _: publisher.publish(serialize_record(record))

    @contextmanager
    def connect_receiver(self, node: Node, queue: WorkerQueue[Any], on_error: ErrorHandler) -> Iterator[None]:
        def on_message(packet: Packet) -> None:
            try:
                queue.put_drop_oldest(deserialize_record(packet))
            except IncompatibleRecord as error:
                on_error(error)

        subscription = node.create_subscription(Packet, self._topic, on_message, LINK_CAPACITY)
        try:
            yield
        finally:
            node.destroy_subscription(subscription)


Link = QueueLink | TopicLink


class Links(NamedTuple):
    """The field names are the topic names under insitu/internal/."""

    encoded_frames: Link  # encoder to store: FrameUpdate[EncodedFrame], or a delayed EncodedFrame
    matches: Link  # store to filter: FrameUpdate[MatchResult], or a delayed MatchResult
    summaries: Link  # filter to store: FilterFeedback
    memory_changes: Link  # store to encoder: None, after each change of the memory

    @classmethod
    def create_queues(cls) -> "Links":
        # The backward links are lossy, since blocking on them would stall detection or deadlock the cycle.
        return cls(
            encoded_frames=QueueLink(),
            matches=QueueLink(),
            summaries=QueueLink(is_lossy=True),
            memory_changes=QueueLink(is_lossy=True),
        )

    @classmethod
    def create_topics(cls) -> "Links":
        return cls(*map(TopicLink, cls._fields))
