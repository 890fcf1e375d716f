"""The `Embedder` and `FrameProvider` interfaces as services, for nodes outside the encoder's process."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from rclpy.node import Node

from insitu_ros.imaging.images import decode_image_bytes, encode_jpeg
from insitu_ros.ros.transport import timeouts
from insitu_ros.ros.transport.serialization import deserialize_record, serialize_record
from insitu_ros.ros.transport.server_monitor import ServerMonitor
from insitu_ros.ros.transport.service_calls import ServiceCaller
from insitu_ros.ros.transport.service_server import ThreadedServiceServer
from insitu_ros.srv import Embed, Recall
from insitu_ros.stage_records import BufferedFrame, Embedder, Features, FrameProvider

EMBED_SERVICE = "internal/embed"
RECALL_SERVICE = "internal/recall"
DISCOVERY_TIMEOUT_SECONDS = 5.0  # for the encoder to appear
NEWEST_SEQUENCE = -1  # as `last` in a Recall request


def add_encoder_services(server: ThreadedServiceServer, embedder: Embedder, frame_provider: FrameProvider) -> None:
    def embed_images(request: Any, response: Any) -> str:
        images = deserialize_record(request.images)
        response.fingerprint = embedder.fingerprint
        response.features = serialize_record(embedder.embed_images(images))
        return ""

    def get_recent_frames(request: Any, response: Any) -> str:
        last = None if request.last == NEWEST_SEQUENCE else request.last
        frames = frame_provider.get_recent_frames(request.camera, request.first, last)
        # Uncompressed, a demonstration would need the camera's full bandwidth.
        compressed = [replace(frame, image=np.frombuffer(encode_jpeg(frame.image), np.uint8)) for frame in frames]
        response.snapshots = serialize_record(compressed)
        return ""

    server.add_service(Embed, EMBED_SERVICE, embed_images)
    server.add_service(Recall, RECALL_SERVICE, get_recent_frames)


class RemoteEmbedder:
    """`node` must spin on a thread that does not call this."""

    def __init__(self, node: Node, monitor: ServerMonitor) -> None:
        self._caller = ServiceCaller(node, Embed, EMBED_SERVICE, monitor)

    @property
    def fingerprint(self) -> str:
        """Not cached, since the encoder may restart with another model."""
        return self._call_embed([], timeouts.QUERY_TIMEOUT_SECONDS).fingerprint

    def embed_images(self, images: Sequence[np.ndarray]) -> list[Features]:
        response = self._call_embed(images, timeouts.compute_inference_timeout(len(images)))
        return deserialize_record(response.features)

    def _call_embed(self, images: Sequence[np.ndarray], timeout: float) -> Any:
        request = Embed.Request(images=serialize_record(list(images)))
        return self._caller.send_request(request, DISCOVERY_TIMEOUT_SECONDS, timeout)


class RemoteFrameProvider:
    """`node` must spin on a thread that does not call this."""

    def __init__(self, node: Node, monitor: ServerMonitor) -> None:
        self._caller = ServiceCaller(node, Recall, RECALL_SERVICE, monitor)

    def get_recent_frames(self, camera: str, first: int = 0, last: int | None = None) -> list[BufferedFrame]:
        request = Recall.Request(camera=camera, first=first, last=NEWEST_SEQUENCE if last is None else last)
        response = self._caller.send_request(request, DISCOVERY_TIMEOUT_SECONDS, timeouts.QUERY_TIMEOUT_SECONDS)
        frames = deserialize_record(response.snapshots)
        return [replace(frame, image=decode_image_bytes(frame.image.tobytes())) for frame in frames]
