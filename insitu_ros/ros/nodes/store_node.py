"""The `centroid_store` node: matches encoded frames against the memory, and serves the calls that use the memory."""

from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

from insitu_ros.blas import limit_blas_threads
from insitu_ros.config import STORE
from insitu_ros.ros.nodes.base_node import StageNode
from insitu_ros.ros.services.learn_object import LearnObjectServer
from insitu_ros.ros.services.live_capture import LiveCapture
from insitu_ros.ros.services.object_management import ObjectManagementServer
from insitu_ros.ros.transport.links import LINK_CAPACITY, Links
from insitu_ros.stage_records import Embedder, EncodedFrame, FilterFeedback, FrameProvider, FrameUpdate
from insitu_ros.store.centroid_store import CentroidStore


class StoreNode(StageNode[CentroidStore]):
    def __init__(
        self, settings: dict[str, Any], links: Links, embedder: Embedder, frame_provider: FrameProvider
    ) -> None:
        super().__init__(STORE, settings)
        self._links = links
        self._embedder = embedder
        self._frame_provider = frame_provider
        self._send_to_filter = links.matches.create_sender(self)
        self._send_to_encoder = links.memory_changes.create_sender(self)
        self._live_capture = LiveCapture(frame_provider)

    def create_stage(self, exit_stack: ExitStack) -> CentroidStore:
        exit_stack.enter_context(limit_blas_threads())
        store = CentroidStore(self.config, self._embedder, self._frame_provider, self._signal_memory_change)
        exit_stack.enter_context(closing(store))
        self.get_logger().info(f"Objects in {self.config.memory_path}: {len(store.list_objects())}")
        return store

    def start_processing(self, exit_stack: ExitStack) -> None:
        # A capacity of 1 coalesces requests.
        self._maintenance_queue = self.start_worker("maintenance", self._synchronize_memory, 1, exit_stack)
        # Delayed results have their own thread, so that newer frames do not wait while they are matched.
        self._delayed_results = self.start_worker(
            "delayed_matches", self._match_delayed_result, LINK_CAPACITY, exit_stack
        )
        self._encoded_frames = self.start_receiver(
            "encoded_frames", self._links.encoded_frames, self._on_encoder_record, exit_stack
        )
        self.start_receiver("summaries", self._links.summaries, self._on_filter_feedback, exit_stack)
        self._request_maintenance()

    def create_services(self) -> None:
        LearnObjectServer(self, self._live_capture).add_services()
        ObjectManagementServer(self, self._request_maintenance).add_services()

    def collect_diagnostics(self) -> dict[str, Any]:
        self._request_maintenance()  # SQLite has no notification of changes by other processes
        return {
            "memory": self.config.memory_path,
            "revision": self.stage.revision,
            "dropped": self._encoded_frames.dropped_count,
        }

    def _on_encoder_record(self, record: FrameUpdate[EncodedFrame] | EncodedFrame) -> None:
        if isinstance(record, EncodedFrame):
            self._delayed_results.put_drop_oldest(record)
            return
        activation = self.activation
        self._live_capture.on_frame(record.frame_info)
        self._send_to_filter(self.stage.match_update(record), activation)

    def _match_delayed_result(self, encoded_frame: EncodedFrame) -> None:
        activation = self.activation
        self._send_to_filter(self.stage.match(encoded_frame), activation)

    def _on_filter_feedback(self, feedback: FilterFeedback) -> None:
        self.stage.config = replace(self.config, min_score=feedback.min_score)
        self.stage.process_track_summaries(feedback.summaries)
        self._request_maintenance()  # a discovered object needs a descriptor

    def _request_maintenance(self) -> None:
        self._maintenance_queue.put_drop_oldest(None)

    def _synchronize_memory(self, _: None) -> None:
        """Embed one object at a time, so that deactivation stops the work. A StorageError becomes a warning."""
        pending_count = self.stage.synchronize(max_count=1)
        if pending_count:
            self.diagnostics.report_warning(
                "pending", f"Embedding objects that are discovered, imported or of another model: {pending_count} left"
            )
            self._request_maintenance()

    def _signal_memory_change(self) -> None:
        self._send_to_encoder(None, self.activation)
