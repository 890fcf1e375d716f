"""The latest preview frames and node diagnostics, subscribed to only while a page is connected."""

import asyncio
import base64
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np

from insitu_ros.config import ENCODER, FILTER, STORE
from insitu_ros.imaging.drawing import get_label_color
from insitu_ros.records import Detection
from insitu_ros.ros.results import Sighting, Status

if TYPE_CHECKING:
    from insitu_ros.ros.client import Client

STALE_TIMEOUT_SECONDS = 4.0  # without a message, a node or camera counts as offline; nodes report once a second
FRAME_TIMEOUT_SECONDS = 1.0  # bounds the wait for a frame, so that a page gets health updates without a camera
CONTOUR_TOLERANCE_PIXELS = 1.0  # of polygon simplification, which leaves a few dozen points
RATE_KEY = "rate (Hz)"  # in the temporal filter's diagnostic values


@dataclass(frozen=True, eq=False)
class PreviewFrame:
    result: Sighting
    jpeg: bytes
    arrival_time: float  # seconds, on the monotonic clock

    @cached_property
    def payload(self) -> dict[str, Any]:
        """The frame as JSON values. Computed once for all pages, and never for a frame that they all skip."""
        return {
            "camera": self.result.camera,
            "stamp": self.result.stamp,
            "size": self.result.size,
            "image": encode_data_url(self.jpeg),
            "detections": [_serialize_detection(detection) for detection in self.result.detections],
        }


class PreviewStream:
    """Not thread-safe: call it from the event loop only."""

    def __init__(self, client: "Client") -> None:
        self._client = client
        self._page_count = 0
        self._subscription_time = 0.0
        self._unsubscribe_callbacks: list[Callable[[], object]] = []
        self._frame_by_camera: dict[str, PreviewFrame] = {}
        self._status_by_node: dict[str, tuple[Status, float]] = {}  # with its arrival time
        self._frame_event = asyncio.Event()

    @contextmanager
    def hold_subscriptions(self) -> Iterator[None]:
        """Stay subscribed while any page is inside this block. The nodes encode previews only for subscribers."""
        if self._page_count == 0:
            self._subscribe_to_topics()
        self._page_count += 1
        try:
            yield
        finally:
            self._page_count -= 1
            if self._page_count == 0:
                for unsubscribe in self._unsubscribe_callbacks:
                    unsubscribe()

    async def wait_for_frame(self, camera: str, previous_frame: PreviewFrame | None) -> PreviewFrame | None:
        """Return the camera's latest frame once it differs from `previous_frame`, or else on timeout."""

        async def wait_for_change() -> None:
            while self._get_latest_frame(camera) is previous_frame:
                self._frame_event.clear()
                await self._frame_event.wait()

        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(wait_for_change(), FRAME_TIMEOUT_SECONDS)
        return self._get_latest_frame(camera)

    def summarize_health(self) -> dict[str, Any]:
        """Return the warnings to display, the rate of results in Hz, and the names of the active cameras."""
        statuses = {
            node: status for node, (status, arrival_time) in self._status_by_node.items() if _is_recent(arrival_time)
        }
        rate = statuses[FILTER].values.get(RATE_KEY) if FILTER in statuses else None
        return {"warnings": self._collect_warnings(statuses), "rate": rate, "cameras": self._list_active_cameras()}

    def _collect_warnings(self, statuses: dict[str, Status]) -> list[str]:
        warnings = [status.message for status in statuses.values() if not status.ok]
        if _is_recent(self._subscription_time):
            return warnings  # a running node may not have reported yet
        if not statuses:
            return ["The nodes do not respond. Start them with “insitu serve”, in this ROS domain and namespace."]
        offline_nodes = [node for node in (ENCODER, STORE, FILTER) if node not in statuses]
        if offline_nodes:
            warnings.insert(0, f"No diagnostics from the node {' or '.join(offline_nodes)}.")
        return warnings

    def _list_active_cameras(self) -> list[str]:
        return sorted(camera for camera, frame in self._frame_by_camera.items() if _is_recent(frame.arrival_time))

    def _get_latest_frame(self, camera: str) -> PreviewFrame | None:
        """Falls back to the first active camera if `camera` is not active."""
        active_cameras = self._list_active_cameras()
        if not active_cameras:
            return None
        return self._frame_by_camera[camera if camera in active_cameras else active_cameras[0]]

    def _subscribe_to_topics(self) -> None:
        # The client runs callbacks on its own thread.
        call_in_event_loop: Callable[..., Any] = asyncio.get_running_loop().call_soon_threadsafe
        self._subscription_time = time.monotonic()
        self._unsubscribe_callbacks = [
            self._client.on_preview(partial(call_in_event_loop, self._on_preview)),
            self._client.on_status(partial(call_in_event_loop, self._on_status)),
        ]

    def _on_preview(self, result: Sighting, jpeg: bytes) -> None:
        self._frame_by_camera[result.camera] = PreviewFrame(result, jpeg, time.monotonic())
        self._frame_event.set()

    def _on_status(self, status: Status) -> None:
        self._status_by_node[status.node] = (status, time.monotonic())


def encode_data_url(jpeg: bytes) -> str:
    return "data:image/jpeg;base64," + base64.b64encode(jpeg).decode()


def _is_recent(monotonic_time: float) -> bool:
    return time.monotonic() - monotonic_time < STALE_TIMEOUT_SECONDS


def _serialize_detection(detection: Detection) -> dict[str, Any]:
    blue, green, red = get_label_color(detection.name)
    return {
        "track_id": detection.track_id,
        "name": detection.name,
        "kind": detection.kind,
        "score": detection.score,
        "box": detection.box,
        "observed": detection.observed,
        "color": f"#{red:02x}{green:02x}{blue:02x}",
        "mask_path": _encode_mask_path(detection) if detection.observed else "",
    }


def _encode_mask_path(detection: Detection) -> str:
    """Return the mask's contours as SVG path data in frame pixels, which is compact and sharp at any scale."""
    x, y, _, _ = detection.box
    mask = detection.mask.astype(np.uint8)
    contours, _ = cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE, offset=(x, y))
    polygons = (cv2.approxPolyDP(contour, CONTOUR_TOLERANCE_PIXELS, closed=True) for contour in contours)
    return "".join(f"M{' '.join(map(str, polygon.ravel()))}Z" for polygon in polygons)
