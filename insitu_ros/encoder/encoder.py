"""The encoder stage, which is the only one that reads live frames."""

import math
import numbers
import threading
from collections.abc import Hashable, Sequence
from concurrent.futures import Future
from functools import partial

import numpy as np

from insitu_ros.config import PATCH_COUNTS, Config
from insitu_ros.encoder.camera_stream import CameraStream
from insitu_ros.encoder.inference_worker import InferenceWorker, Priority
from insitu_ros.encoder.scheduler import Workload
from insitu_ros.errors import BadInput
from insitu_ros.imaging.images import downsample_by_two, get_image_size, resize_image
from insitu_ros.imaging.validation import validate_image
from insitu_ros.network.checkpoint import Checkpoint
from insitu_ros.network.features import resize_to_patch_grid
from insitu_ros.network.runtime.factory import create_encoder_runner
from insitu_ros.stage_records import (
    BufferedFrame,
    Depth,
    EncodedFrame,
    Features,
    FrameInfo,
    FrameSource,
    FrameUpdate,
)

FLOAT16_OUTPUTS = ("proposal_map", "hand_logits", "context")  # halves the bytes sent between nodes


class Encoder:
    """Encodes frames, and implements `Embedder` and `FrameProvider`.

    Thread-safe, provided that each camera's frames come from one thread at a time.
    """

    def __init__(self, config: Config) -> None:
        self.config = config
        self._checkpoint = Checkpoint.read(config.model)
        self._runner, self.device = create_encoder_runner(self._checkpoint, config)
        self._worker = InferenceWorker()
        self._streams: dict[str, CameraStream] = {}
        self._active_embed_count = 0
        self._lock = threading.Lock()

    @property
    def fingerprint(self) -> str:
        return self._checkpoint.fingerprint

    def encode_frame(self, image: np.ndarray, depth: Depth | None = None, whole_frame: bool = False) -> EncodedFrame:
        """Run the network on a frame that belongs to no camera stream, for detection or for classification."""
        image = validate_image(image)
        frame_info = FrameInfo("", 0.0, get_image_size(image), depth=depth)
        return self._submit_frame(image, frame_info, whole_frame).result()

    def encode_live_frame(
        self,
        image: np.ndarray,
        stamp: float,
        camera: str = "",
        depth: Depth | None = None,
        source: FrameSource | None = None,
        next_frame: Future[None] | None = None,
    ) -> tuple[FrameUpdate[EncodedFrame], Future[EncodedFrame] | None]:
        """Ingest a camera's next frame, and run the network on it if its `InferenceScheduler` says so.

        `next_frame` completes when a newer frame is queued. If that happens during inference, the update goes ahead
        without the result, and the second value is the delayed result. Without `next_frame` that value is None.
        """
        image = validate_image(image)
        if not isinstance(stamp, numbers.Real) or not math.isfinite(stamp):
            raise BadInput(f"A stamp must be a number of seconds, not {stamp!r}")
        stream = self._get_stream(camera)
        frame_info = stream.ingest_frame(image, stamp, depth, source)
        workload = Workload(self.config.look_interval, self._active_embed_count > 0, self.device.startswith("cuda"))
        submit = partial(self._submit_frame, image, frame_info, self.config.whole_frame)
        inference = stream.scheduler.schedule_inference(submit, workload, next_frame)
        if inference is not None and inference.done():
            return FrameUpdate(frame_info, inference.result()), None
        return FrameUpdate(frame_info), inference

    def embed_images(self, images: Sequence[np.ndarray]) -> list[Features]:
        with self._lock:
            self._active_embed_count += 1
        try:
            jobs = (partial(self._run_network, image) for image in images)
            return [self._worker.submit(job, Priority.LEARNING).result() for job in jobs]
        finally:
            with self._lock:
                self._active_embed_count -= 1

    def get_recent_frames(self, camera: str, first: int = 0, last: int | None = None) -> list[BufferedFrame]:
        stream = self._streams.get(camera)
        return stream.buffer.get_frames(first, last) if stream else []

    def request_inference(self) -> None:
        """Signal that the memory has changed, so that static scenes are encoded and matched again."""
        with self._lock:
            for stream in self._streams.values():
                stream.scheduler.request_inference()

    def reset(self, camera: str | None = None) -> None:
        """Drop the history of one camera, or of all. Sequence numbers continue, so that each stays unique."""
        with self._lock:
            for name, stream in self._streams.items():
                if camera in (None, name):
                    self._streams[name] = CameraStream(name, stream.next_sequence)

    def close(self) -> None:
        self._worker.close()

    def _get_stream(self, camera: str) -> CameraStream:
        if not isinstance(camera, Hashable):
            raise BadInput(f"`camera` must be the name of one camera, not {camera!r}")
        with self._lock:
            if camera not in self._streams:
                self._streams[camera] = CameraStream(camera)
            return self._streams[camera]

    def _submit_frame(self, image: np.ndarray, frame_info: FrameInfo, whole_frame: bool) -> Future[EncodedFrame]:
        if whole_frame:
            network_input = resize_image(image, (self._checkpoint.input_size,) * 2)
        else:
            self._checkpoint.require_detector()
            network_input = resize_to_patch_grid(image, PATCH_COUNTS[self.config.quality])
        return self._worker.submit(
            lambda: EncodedFrame(frame_info, self.fingerprint, self._run_network(network_input)), Priority.LIVE_FRAME
        )

    def _run_network(self, image: np.ndarray) -> Features:
        outputs = self._runner(np.ascontiguousarray(image[None]))
        features = {
            name: batch[0].astype(np.float16) if name in FLOAT16_OUTPUTS else batch[0]
            for name, batch in outputs.items()
        }
        if self._checkpoint.kind == "detector":
            features["half_resolution_image"] = downsample_by_two(image)
        return features
