"""A typed Python client of the nodes."""

import array
import queue
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from typing import Any

import numpy as np
from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus

from insitu_ros import srv
from insitu_ros.action import Teach
from insitu_ros.config import FILTER, LIMITS, STORE
from insitu_ros.errors import BadInput, NoSuchObject
from insitu_ros.imaging.images import encode_jpeg
from insitu_ros.imaging.validation import validate_image
from insitu_ros.msg import DetectionArray, Preview
from insitu_ros.records import Box, Lesson
from insitu_ros.ros import conversions
from insitu_ros.ros.errors import NoCamera
from insitu_ros.ros.results import Page, Progress, Sighting, Status
from insitu_ros.ros.transport import timeouts
from insitu_ros.ros.transport.executors import create_private_node
from insitu_ros.ros.transport.server_monitor import ServerMonitor
from insitu_ros.ros.transport.service_calls import ActionCaller, ServiceCaller

Unsubscribe = Callable[[], object]

# The name under insitu/ and the serving node of each service.
SERVICES = {
    srv.LearnObject: ("learn_object", STORE),
    srv.Forget: ("forget", STORE),
    srv.Rename: ("rename", STORE),
    srv.Correct: ("correct", STORE),
    srv.ListObjects: ("list_objects", STORE),
    srv.ExportObjects: ("export_objects", STORE),
    srv.ImportObjects: ("import_objects", STORE),
    srv.Locate: ("locate", FILTER),
}
DETECTION_QUEUE_DEPTH = 30  # one second at a typical frame rate
DIAGNOSTIC_QUEUE_DEPTH = 10


class Client(ExitStack):
    """Calls the nodes' services and subscribes to their topics. Close it, or use it in a `with` statement.

    It has its own ROS context and executor thread, so any thread may call it, including another node's callback.
    Its own callbacks run on that executor thread, and must not call it.

    Calls block, and a failed call raises the error for its result code. A call waits up to `timeout` seconds for the
    node to appear. It then raises `Unavailable` if the node stops or restarts, or if the response misses its deadline.
    The deadline depends on the request (see `transport.timeouts`), unless `response_timeout` gives one in seconds for
    all calls. A request is never sent twice.
    """

    def __init__(self, namespace: str = "", timeout: float = 30.0, response_timeout: float | None = None) -> None:
        super().__init__()
        self._timeout = timeout
        self._response_timeout = response_timeout
        self._node = self.enter_context(create_private_node("client", namespace))
        monitors = {name: self.enter_context(closing(ServerMonitor(self._node, name))) for name in (STORE, FILTER)}
        self._callers = {
            service_type: ServiceCaller(self._node, service_type, name, monitors[server_name])
            for service_type, (name, server_name) in SERVICES.items()
        }
        self._teach_caller = ActionCaller(self._node, Teach, "teach", monitors[STORE])

    def wait(self, timeout: float | None = None) -> None:
        """Block until the services are available. A first start downloads and exports the model, taking minutes."""
        for caller in self._callers.values():
            caller.wait_for_server(self._timeout if timeout is None else timeout)

    def learn(
        self,
        name: str,
        *,
        duration: float = 0.0,
        roi: Box | None = None,
        clip: Iterable[np.ndarray] = (),
        track_id: int | None = None,
        camera: str = "",
        replace: bool = False,
        progress: Callable[[Progress], None] | None = None,
        cancel: threading.Event | None = None,
    ) -> Lesson:
        """Learn from `duration` seconds of the camera (0 means 3), from a `clip` of BGR frames, or from a track.

        `roi` is the object's (x, y, width, height) in the first frame.
        """
        if min(roi or (0,)) < 0 or (track_id or 0) < 0:
            raise BadInput("Neither a roi nor a track_id can be negative")
        images = [conversions.build_compressed_image_message(encode_jpeg(validate_image(frame))) for frame in clip]
        fields = {
            "name": name,
            "duration": float(duration),
            "roi": conversions.box_to_roi(roi),
            "clip": images,
            "track_id": track_id or 0,
            "camera": camera,
            "replace": replace,
            "thumbnails": True,
        }
        deadline = timeouts.compute_inference_timeout(len(images))
        deadline += _clamp_seconds(float(duration), LIMITS.demonstration_seconds)
        if not progress and not cancel:
            return conversions.response_to_lesson(self._call_service(srv.LearnObject, deadline, **fields))

        def on_feedback(feedback: Teach.Feedback) -> None:
            if progress:
                progress(Progress(feedback.seconds_left, feedback.views))

        result = self._teach_caller.send_goal(
            Teach.Goal(**fields), self._timeout, self._get_response_timeout(deadline), on_feedback, cancel
        )
        return conversions.response_to_lesson(result)

    def locate(self, name: str, timeout: float = 2.0, *, camera: str = "", unique: bool = False) -> Sighting:
        """Return every instance in a frame captured after this call, best first. Raises NotSeen or Ambiguous."""
        timeout = float(timeout)
        deadline = _clamp_seconds(timeout, timeouts.MAX_LOCATE_TIMEOUT_SECONDS) + timeouts.QUERY_TIMEOUT_SECONDS
        response = self._call_service(srv.Locate, deadline, name=name, timeout=timeout, camera=camera, unique=unique)
        return conversions.message_to_sighting(response.result)

    def forget(self, name: str) -> None:
        self._call_service(srv.Forget, timeouts.DATABASE_TIMEOUT_SECONDS, name=name)

    def rename(self, old: str, new: str) -> None:
        self._call_service(srv.Rename, timeouts.DATABASE_TIMEOUT_SECONDS, name=old, new_name=new)

    def correct(self, name: str, track_id: int) -> None:
        """Store the track as a negative example of `name`."""
        self._call_service(srv.Correct, timeouts.INFERENCE_TIMEOUT_SECONDS, name=name, track_id=track_id)

    def objects(self, offset: int = 0, limit: int = 0, *, thumbnails: bool = False, containing: str = "") -> Page:
        """Return a page of the object list. A `limit` of 0 means no limit."""
        response = self._list_objects(offset=offset, limit=limit, thumbnails=thumbnails, containing=containing)
        entries = [conversions.message_to_entry(info) for info in response.objects]
        jpegs = {info.id: bytes(info.thumbnail.data) for info in response.objects if info.thumbnail.data}
        return Page(response.total, entries, jpegs)

    def thumbnail(self, name: str) -> bytes:
        """Return a JPEG of the object."""
        # An empty name would disable the filter and list every object.
        matches = self._list_objects(name=name, thumbnails=True).objects if name else []
        if not matches:
            raise NoSuchObject(f'There is no object "{name}"')
        return bytes(matches[0].thumbnail.data)

    def export(self, names: Iterable[str] = ()) -> bytes:
        """Return the archive that `insitu export` would write. Empty `names` exports all objects."""
        deadline = timeouts.compute_transfer_timeout(LIMITS.import_bytes)  # the size is not known in advance
        return bytes(self._call_service(srv.ExportObjects, deadline, names=list(names)).data)

    def import_(self, data: bytes, on_clash: str = "refuse") -> list[str]:
        """Import an archive, and return the names of the imported objects."""
        deadline = timeouts.compute_transfer_timeout(len(data))
        response = self._call_service(srv.ImportObjects, deadline, data=array.array("B", data), on_clash=on_clash)
        return list(response.names)

    def detections(self, timeout: float | None = None) -> Sighting:
        """Return the detections of the next frame."""
        timeout = self._timeout if timeout is None else timeout
        sightings: queue.SimpleQueue[Sighting] = queue.SimpleQueue()
        unsubscribe = self.on_detections(sightings.put)
        try:
            return sightings.get(timeout=timeout)
        except queue.Empty:
            raise NoCamera(
                f"No detections arrived in {timeout:g} s. If the nodes are running, /diagnostics gives the cause."
            ) from None
        finally:
            unsubscribe()

    def on_detections(self, callback: Callable[[Sighting], None]) -> Unsubscribe:
        """Call `callback` for every frame, until the returned function is called."""

        def on_message(message: DetectionArray) -> None:
            callback(conversions.message_to_sighting(message))

        return self._add_subscription(DetectionArray, "insitu/detections", on_message, DETECTION_QUEUE_DEPTH)

    def on_preview(self, callback: Callable[[Sighting, bytes], None]) -> Unsubscribe:
        """Call `callback` at about 15 Hz with a frame's detections and a downscaled JPEG of that frame."""

        def on_message(message: Preview) -> None:
            callback(conversions.message_to_sighting(message.result), bytes(message.image.data))

        return self._add_subscription(Preview, "insitu/preview", on_message, queue_depth=1)

    def on_status(self, callback: Callable[[Status], None]) -> Unsubscribe:
        """Call `callback` once a second for each active node in the client's namespace."""
        hardware_id = self._node.resolve_topic_name("insitu")

        def on_message(message: DiagnosticArray) -> None:
            for status in message.status:
                if status.hardware_id == hardware_id:
                    values = {pair.key: pair.value for pair in status.values}
                    callback(Status(status.name, status.level == DiagnosticStatus.OK, status.message, values))

        return self._add_subscription(DiagnosticArray, "/diagnostics", on_message, DIAGNOSTIC_QUEUE_DEPTH)

    def _list_objects(self, **fields: Any) -> Any:
        return self._call_service(srv.ListObjects, timeouts.DATABASE_TIMEOUT_SECONDS, **fields)

    def _call_service(self, service_type: Any, deadline_seconds: float, **fields: Any) -> Any:
        request = service_type.Request(**fields)
        response_timeout = self._get_response_timeout(deadline_seconds)
        return self._callers[service_type].send_request(request, self._timeout, response_timeout)

    def _get_response_timeout(self, default_seconds: float) -> float:
        return default_seconds if self._response_timeout is None else self._response_timeout

    def _add_subscription(
        self, message_type: Any, topic: str, callback: Callable[[Any], None], queue_depth: int
    ) -> Unsubscribe:
        subscription = self._node.create_subscription(message_type, topic, callback, queue_depth)

        def remove_subscription() -> None:
            # rclpy's executor fails if another thread destroys a subscription that it is waiting on.
            executor = self._node.executor
            if executor:
                executor.create_task(self._node.destroy_subscription, subscription)

        return remove_subscription


def _clamp_seconds(seconds: float, max_seconds: float) -> float:
    """Limit a requested time to [0, max_seconds], with 0 for NaN. The node rejects values outside that range."""
    return min(seconds, max_seconds) if seconds > 0 else 0.0
