"""The `encoder` node: reads the cameras and runs the network."""

from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing
from typing import Any

import numpy as np

from insitu_ros.config import ENCODER
from insitu_ros.encoder.encoder import Encoder
from insitu_ros.ros.camera.subscriber import CameraFrame, CameraSubscriber
from insitu_ros.ros.nodes.base_node import StageNode
from insitu_ros.ros.services.encoder_services import add_encoder_services
from insitu_ros.ros.transport.links import LINK_CAPACITY, Links
from insitu_ros.stage_records import BufferedFrame, EncodedFrame, Features


class EncoderNode(StageNode[Encoder]):
    """Also the `Embedder` and `FrameProvider` of the other nodes, delegating to the currently configured encoder."""

    def __init__(self, settings: dict[str, Any], links: Links) -> None:
        super().__init__(ENCODER, settings)
        self._links = links
        self._send_to_store = links.encoded_frames.create_sender(self)
        self._cameras: list[CameraSubscriber] = []

    def create_stage(self, exit_stack: ExitStack) -> Encoder:
        self.config.parse_camera_topics()  # reject invalid topic lists before the slow model load
        return exit_stack.enter_context(closing(Encoder(self.config)))

    def start_processing(self, exit_stack: ExitStack) -> None:
        exit_stack.callback(self.stage.reset)  # releases the buffered frames
        exit_stack.callback(self._cameras.clear)
        self.start_receiver("memory_changes", self._links.memory_changes, self._on_memory_changed, exit_stack)
        self._delayed_results = self.start_worker(
            "delayed_results", self._send_delayed_result, LINK_CAPACITY, exit_stack
        )
        for index, topics in enumerate(self.config.parse_camera_topics()):
            self._cameras.append(CameraSubscriber(self, index, topics, self._encode_frame, exit_stack))
        image_topics = ", ".join(camera.image_topic for camera in self._cameras)
        self.get_logger().info(f"Watching {image_topics} on {self.stage.device}")

    def create_services(self) -> None:
        add_encoder_services(self.service_server, embedder=self, frame_provider=self)

    def collect_diagnostics(self) -> dict[str, Any]:
        values = {"device": self.stage.device}
        for camera in self._cameras:
            camera.match_publishers()
            values |= camera.collect_diagnostics()
        return values

    @property
    def fingerprint(self) -> str:
        return self.stage.fingerprint

    def embed_images(self, images: Sequence[np.ndarray]) -> list[Features]:
        return self.stage.embed_images(images)

    def get_recent_frames(self, camera: str, first: int = 0, last: int | None = None) -> list[BufferedFrame]:
        return self.stage.get_recent_frames(camera, first, last)

    def _encode_frame(self, frame: CameraFrame, next_frame: Future[None]) -> None:
        activation = self.activation
        update, delayed_result = self.stage.encode_live_frame(
            frame.image, frame.stamp, frame.camera, frame.depth, frame.source, next_frame
        )
        self._send_to_store(update, activation)
        if delayed_result is not None:
            # Through a queue, since the callback runs on the inference thread, which a full link must not block.
            delayed_result.add_done_callback(self._delayed_results.put_drop_oldest)

    def _send_delayed_result(self, result: Future[EncodedFrame]) -> None:
        if not result.cancelled():
            self._send_to_store(result.result(), self.activation)

    def _on_memory_changed(self, _: None) -> None:
        self.stage.request_inference()  # a static scene may contain the changed object
