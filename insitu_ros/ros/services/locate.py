"""The filter's `locate` service."""

import copy
import queue
import time
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

from insitu_ros.errors import BadInput, NoSuchObject, StorageError
from insitu_ros.msg import Detection, DetectionArray
from insitu_ros.names import normalize_name, validate_name
from insitu_ros.ros.errors import Ambiguous, Busy, NotSeen, Unavailable
from insitu_ros.ros.nodes.base_node import StageNode
from insitu_ros.ros.startup.node_config import is_same_topic
from insitu_ros.ros.transport.service_calls import SERVICE_QOS, call_service
from insitu_ros.ros.transport.timeouts import MAX_LOCATE_TIMEOUT_SECONDS
from insitu_ros.srv import ListObjects, Locate
from insitu_ros.stage_records import FrameUpdate, MatchResult
from insitu_ros.tracking.track import MIN_SCORE_MARGIN

DEFAULT_TIMEOUT_SECONDS = 2.0
NAME_LOOKUP_TIMEOUT_SECONDS = 1.0  # the lookup only improves the error for a misspelled name, so it must not delay


class _VerifiedFrame(NamedTuple):
    """A frame's detections, with the inference result that confirms them."""

    message: DetectionArray
    inference_result: MatchResult
    capture_time: float  # by `time.monotonic`: when the result is known to have been valid


@dataclass
class _CameraHistory:
    inference_result: MatchResult | None = None  # the latest
    unreported_capture_time: float | None = None  # of that result's frame, until a message includes the result
    last_motion_sequence: int = 0  # of the latest frame that differed from its predecessor


class LocateServer:
    def __init__(self, node: StageNode[Any]) -> None:
        self._node = node
        self._lookup_client = node.create_client(ListObjects, "insitu/internal/find_object", qos_profile=SERVICE_QOS)
        self._request_queues: list[queue.SimpleQueue[_VerifiedFrame | None]] = []
        self._histories: dict[str, _CameraHistory] = {}

    def add_services(self) -> None:
        self._node.service_server.add_service(Locate, "locate", self._handle_request)

    def clear_history(self) -> None:
        self._histories.clear()

    def on_inference_result(self, result: MatchResult, capture_time: float) -> None:
        history = self._histories.setdefault(result.frame_info.camera, _CameraHistory())
        history.inference_result = result
        history.unreported_capture_time = capture_time

    def on_detections(self, message: DetectionArray, update: FrameUpdate[MatchResult], capture_time: float) -> None:
        """Pass the detections to the waiting requests if an inference confirms them.

        Optical flow alone may follow an object that is gone. The detections therefore date from the latest inference,
        unless neither the image nor the memory has changed since.
        """
        frame_info = update.frame_info
        history = self._histories.setdefault(frame_info.camera, _CameraHistory())
        if update.result is not None:
            self.on_inference_result(update.result, capture_time)
        if frame_info.optical_flow is None or frame_info.optical_flow.any():
            history.last_motion_sequence = frame_info.sequence
        result = history.inference_result
        if result is None:
            return
        is_static = history.last_motion_sequence <= result.frame_info.sequence
        is_current = is_static and result.memory.version == update.memory.version
        verified_time = capture_time if is_current else history.unreported_capture_time
        history.unreported_capture_time = None
        if verified_time is not None:
            for request_queue in self._request_queues.copy():
                request_queue.put(_VerifiedFrame(message, result, verified_time))

    def _handle_request(self, request: Any, response: Any) -> str:
        min_score = self._node.active_stage.config.min_score
        timeout = request.timeout or DEFAULT_TIMEOUT_SECONDS
        if not 0 < timeout <= MAX_LOCATE_TIMEOUT_SECONDS:
            raise BadInput(f"The timeout must be from 0 to {MAX_LOCATE_TIMEOUT_SECONDS:g} seconds, not {timeout}")
        name = self._resolve_name(request.name)

        frame_count = 0
        ambiguous_names: list[str] = []
        with closing(self._receive_frames(request.camera, timeout)) as frames:
            for frame in frames:
                frame_count += 1
                tied_names = _find_tied_names(frame.inference_result, name, min_score)
                ambiguous_names = tied_names or ambiguous_names
                certain, ambiguous = _select_detections(frame.message, name, tied_names, min_score)
                if certain or ambiguous:
                    response.result = copy.copy(frame.message)
                    response.result.detections = sorted(certain or ambiguous, key=lambda detection: -detection.score)
                if len(certain) > 1 and request.unique:
                    raise Ambiguous(f'There are {len(certain)} of "{name}" in view')
                if certain:
                    return f'Found {len(certain)} of "{name}".'

        # An ambiguity is reported only after the whole timeout, since a later view may resolve it.
        if response.result.detections:
            best = response.result.detections[0]
            ambiguous_names = [best.name or name, best.runner_up]
        if ambiguous_names:
            raise Ambiguous(f'From this viewpoint "{ambiguous_names[0]}" and "{ambiguous_names[1]}" look alike')
        if frame_count == 0:
            raise NotSeen(
                f"No frames from {request.camera or 'any camera'} newer than the request were processed in "
                f"{timeout:g} s. See the rate and the latency in /diagnostics: the camera's clock may be behind."
            )
        raise NotSeen(f'"{name}" was in none of the {frame_count} frames of the last {timeout:g} s')

    def _receive_frames(self, camera: str, timeout: float) -> Generator[_VerifiedFrame, None, None]:
        """Yield the frames captured from now until `timeout`. Raises Unavailable if the node is deactivated."""
        start_time = time.monotonic()
        activation = self._node.activation
        request_queue: queue.SimpleQueue[_VerifiedFrame | None] = queue.SimpleQueue()
        self._request_queues.append(request_queue)
        try:
            with activation.call_on_cancel(lambda: request_queue.put(None)):
                while (remaining := start_time + timeout - time.monotonic()) > 0:
                    try:
                        frame = request_queue.get(timeout=remaining)
                    except queue.Empty:
                        return
                    self._node.require_active(activation)
                    assert frame is not None
                    if frame.capture_time >= start_time and (not camera or is_same_topic(camera, frame.message.camera)):
                        yield frame
        finally:
            self._request_queues.remove(request_queue)

    def _resolve_name(self, name: str) -> str:
        """Return the name as the store spells it, which distinguishes a misspelled name from an object out of view.

        If the memory is locked or the store does not respond promptly, the search uses `name` as given.
        """
        validate_name(name)
        if not self._lookup_client.service_is_ready():
            return name
        request = ListObjects.Request(name=name)
        try:
            response = call_service(self._lookup_client, request, self._node.activation, NAME_LOOKUP_TIMEOUT_SECONDS)
        except (Unavailable, Busy, StorageError):
            return name
        if not response.objects:
            raise NoSuchObject(f'There is no object "{name}"')
        return response.objects[0].name


def _select_detections(
    message: DetectionArray, name: str, tied_names: list[str], min_score: float
) -> tuple[list[Detection], list[Detection]]:
    """Return the observed detections that are certainly `name`, and those that are ambiguous between it and another."""
    certain = []
    ambiguous = []
    for detection in message.detections:
        if not detection.observed:
            continue
        candidate_names = {detection.name, detection.runner_up}
        has_confident_runner_up = min_score > 0 and detection.runner_up_score >= min_score
        if has_confident_runner_up or candidate_names == set(tied_names):
            if _contains_name(candidate_names, name):
                ambiguous.append(detection)
        elif _contains_name([detection.name], name):
            certain.append(detection)
    return certain, ambiguous


def _find_tied_names(result: MatchResult, name: str, min_score: float) -> list[str]:
    """Return `name` and another object's name if they split a score that would have been enough for either."""
    min_split_score = min_score / 2
    for match in result.matches:
        if len(match.candidates) < 2:
            continue
        (first, first_score), (second, second_score) = match.candidates[:2]
        is_tie = min(first_score, second_score) >= min_split_score > 0 and first_score - second_score < MIN_SCORE_MARGIN
        if is_tie and _contains_name([first.name, second.name], name):
            return [first.name, second.name]
    return []


def _contains_name(names: Iterable[str], name: str) -> bool:
    return normalize_name(name) in map(normalize_name, names)
