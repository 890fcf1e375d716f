"""The store's `learn_object` service and `teach` action, which have one implementation."""

import threading
from functools import partial
from itertools import chain, tee
from typing import Any

from rclpy.action import ActionServer, CancelResponse

from insitu_ros.action import Teach
from insitu_ros.config import LIMITS
from insitu_ros.errors import BadInput, Cancelled, TooLarge
from insitu_ros.io.image_messages import decode_image
from insitu_ros.names import validate_name
from insitu_ros.records import Lesson
from insitu_ros.ros.conversions import (
    build_compressed_image_message,
    entry_to_message,
    roi_to_box,
    scale_box_to_buffered_frame,
)
from insitu_ros.ros.errors import Busy
from insitu_ros.ros.nodes.base_node import StageNode
from insitu_ros.ros.results import Progress
from insitu_ros.ros.services.live_capture import LiveCapture, ProgressCallback
from insitu_ros.ros.transport.cancellation import CancellationToken
from insitu_ros.ros.transport.service_calls import ACTION_QOS_OPTIONS
from insitu_ros.srv import LearnObject
from insitu_ros.store.centroid_store import CentroidStore

DEFAULT_DURATION_SECONDS = 3.0
MAX_CONCURRENT_DEMONSTRATIONS = 4  # each live demonstration holds its keyframes and their features in RAM


class LearnObjectServer:
    def __init__(self, node: StageNode[CentroidStore], live_capture: LiveCapture) -> None:
        self._node = node
        self._live_capture = live_capture
        self._demonstration_semaphore = threading.Semaphore(MAX_CONCURRENT_DEMONSTRATIONS)
        self._goal_cancellations: dict[bytes, CancellationToken] = {}  # by goal id; used by the executor thread only

    def add_services(self) -> None:
        server = self._node.service_server
        server.add_service(LearnObject, "learn_object", self._handle_request)
        ActionServer(  # the node keeps the reference
            self._node,
            Teach,
            "insitu/teach",
            self._execute_goal,
            callback_group=server.callback_group,
            cancel_callback=self._cancel_goal,
            **ACTION_QOS_OPTIONS,
        )

    async def _execute_goal(self, goal: Any) -> Teach.Result:
        def publish_progress(progress: Progress) -> None:
            goal.publish_feedback(Teach.Feedback(seconds_left=progress.seconds_left, views=progress.views))

        cancellation = CancellationToken()
        if goal.is_cancel_requested:
            cancellation.cancel()
        goal_id = bytes(goal.goal_id.uuid)
        self._goal_cancellations[goal_id] = cancellation
        handler = partial(self._handle_request, cancellation=cancellation, on_progress=publish_progress)
        result = await self._node.service_server.handle_request(handler, goal.request, Teach.Result())
        del self._goal_cancellations[goal_id]

        if result.success:
            goal.succeed()
        elif result.code == Cancelled.code and goal.is_cancel_requested:
            goal.canceled()
        else:
            goal.abort()
        return result

    def _cancel_goal(self, goal: Any) -> CancelResponse:
        cancellation = self._goal_cancellations.get(bytes(goal.goal_id.uuid))
        if cancellation is not None:
            cancellation.cancel()
        return CancelResponse.ACCEPT

    def _handle_request(
        self,
        request: Any,
        response: Any,
        cancellation: CancellationToken | None = None,
        on_progress: ProgressCallback | None = None,
    ) -> str:
        cancellation = cancellation or CancellationToken()
        with self._node.activation.call_on_cancel(cancellation.cancel):
            lesson = self._learn_object(request, cancellation, on_progress)
        response.object = entry_to_message(lesson.entry)
        if request.thumbnails:
            response.views = [build_compressed_image_message(view) for view in lesson.views]
        response.looks_like = lesson.looks_like or ""
        response.absorbed = list(lesson.absorbed)
        self._node.get_logger().info(lesson.message)
        return lesson.message

    def _learn_object(
        self, request: Any, cancellation: CancellationToken, on_progress: ProgressCallback | None
    ) -> Lesson:
        store = self._node.active_stage
        _validate_request(request)
        if request.track_id:
            return store.learn_track(request.name, request.track_id, replace=request.replace)
        if request.clip:
            box = roi_to_box(request.roi)
            return store.learn(
                request.name,
                map(decode_image, request.clip),
                [box] if any(box) else None,
                replace=request.replace,
                is_cancelled=lambda: cancellation.is_cancelled,
            )
        if not self._demonstration_semaphore.acquire(blocking=False):
            raise Busy(f"The limit of {MAX_CONCURRENT_DEMONSTRATIONS} concurrent live demonstrations is reached")
        try:
            return self._learn_from_camera(store, request, cancellation, on_progress)
        finally:
            self._demonstration_semaphore.release()

    def _learn_from_camera(
        self, store: CentroidStore, request: Any, cancellation: CancellationToken, on_progress: ProgressCallback | None
    ) -> Lesson:
        start_frame = self._live_capture.wait_for_start_frame(request.camera, cancellation)
        box = roi_to_box(request.roi)
        width, height = start_frame.size
        if request.roi.x_offset >= width or request.roi.y_offset >= height:
            raise BadInput(f"The roi {box} lies outside the {width}×{height} frame")
        duration = request.duration or DEFAULT_DURATION_SECONDS
        keyframes = self._live_capture.capture_keyframes(start_frame, duration, cancellation, on_progress)
        first_keyframe = next(keyframes)
        # Lazy, so that the store processes each keyframe while the demonstration continues.
        image_keyframes, depth_keyframes = tee(chain([first_keyframe], keyframes))
        return store.learn(
            request.name,
            (keyframe.image for keyframe in image_keyframes),
            [scale_box_to_buffered_frame(box, first_keyframe)] if any(box) else None,
            replace=request.replace,
            depths=(keyframe.depth for keyframe in depth_keyframes),
            live=True,
            is_cancelled=lambda: cancellation.is_cancelled,
        )


def _validate_request(request: Any) -> None:
    """Reject an invalid request before the user has spent time on the demonstration."""
    validate_name(request.name)
    if not request.duration >= 0:  # also rejects NaN
        raise BadInput(f"The duration must be 0 or more seconds, not {request.duration}")
    if request.duration > LIMITS.demonstration_seconds:
        raise TooLarge(f"A demonstration may last {LIMITS.demonstration_seconds:g} s, not {request.duration:g}")
    if len(request.clip) > LIMITS.clip_frames:
        raise TooLarge(f"A clip may have {LIMITS.clip_frames:,} frames, not {len(request.clip):,}")
    box = roi_to_box(request.roi)
    if any(box) and not (request.roi.width and request.roi.height):
        raise BadInput(f"The roi {box} has no area")
    if request.track_id and (request.clip or any(box)):
        raise BadInput("A track_id replaces the demonstration, so it cannot be combined with a clip or a roi")
