"""The page's HTTP API. Each handler forwards a request to the nodes, on a thread, since `Client` calls block."""

import asyncio
import json
import threading
from collections.abc import Callable
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

from aiohttp import WSMsgType, web
from pydantic import BaseModel, Field

from insitu_ros.console.preview_stream import PreviewStream, encode_data_url
from insitu_ros.errors import InsituError
from insitu_ros.ros.results import Progress

if TYPE_CHECKING:
    from insitu_ros.ros.client import Client

DEFAULT_PAGE_SIZE = 24  # objects
MAX_PAGE_SIZE = 200
HEARTBEAT_SECONDS = 10  # between WebSocket pings, which detect a page that disconnected without closing
MAX_WEBSOCKET_MESSAGE_BYTES = 4096  # the page sends only a camera's topic name

NonNegativeInt32 = Annotated[int, Field(ge=0, lt=2**31)]  # fits the integer fields of the ROS interfaces


class ListQuery(BaseModel):
    offset: NonNegativeInt32 = 0
    limit: int = Field(DEFAULT_PAGE_SIZE, ge=1, le=MAX_PAGE_SIZE)
    containing: str = ""


class ForgetRequest(BaseModel):
    name: str


class RenameRequest(BaseModel):
    name: str
    to: str


class CorrectRequest(BaseModel):
    name: str
    track_id: NonNegativeInt32


class TeachRequest(BaseModel):
    name: str
    roi: tuple[NonNegativeInt32, NonNegativeInt32, NonNegativeInt32, NonNegativeInt32] | None = None  # xywh, pixels
    track_id: NonNegativeInt32 | None = None
    camera: str = ""


class Api:
    def __init__(self, client: "Client") -> None:
        self._client = client
        self._preview_stream = PreviewStream(client)

    def build_routes(self) -> list[web.RouteDef]:
        """Object names may contain any character, so they are passed in queries and bodies, never in paths."""
        return [
            web.get("/api/live", self._stream_preview),
            web.get("/api/objects", self._list_objects),
            web.get("/api/thumbnail", self._get_thumbnail),
            web.get("/api/export", self._export_objects),
            web.post("/api/teach", self._teach_object),
            web.post("/api/rename", self._rename_object),
            web.post("/api/forget", self._forget_object),
            web.post("/api/correct", self._correct_track),
        ]

    async def _stream_preview(self, request: web.Request) -> web.StreamResponse:
        """Reply to each WebSocket message, which is a camera's name, with its next frame and the nodes' health.

        The page requests each frame, so a slow one receives fewer frames and builds no backlog.
        """
        websocket = web.WebSocketResponse(
            heartbeat=HEARTBEAT_SECONDS, compress=False, max_msg_size=MAX_WEBSOCKET_MESSAGE_BYTES
        )
        await websocket.prepare(request)
        frame = None
        with self._preview_stream.hold_subscriptions():
            async for message in websocket:
                if message.type is WSMsgType.TEXT:
                    frame = await self._preview_stream.wait_for_frame(message.data, previous_frame=frame)
                    health = self._preview_stream.summarize_health()
                    await websocket.send_json({**health, "frame": frame.payload if frame else None})
        return websocket

    async def _list_objects(self, request: web.Request) -> web.Response:
        query = ListQuery.model_validate(dict(request.query))
        page = await asyncio.to_thread(self._client.objects, query.offset, query.limit, containing=query.containing)
        return web.json_response({"total": page.total, "entries": [asdict(entry) for entry in page.entries]})

    async def _get_thumbnail(self, request: web.Request) -> web.Response:
        jpeg = await asyncio.to_thread(self._client.thumbnail, request.query.get("name", ""))
        return web.Response(body=jpeg, content_type="image/jpeg", headers={"Cache-Control": "no-store"})

    async def _export_objects(self, request: web.Request) -> web.Response:
        archive = await asyncio.to_thread(self._client.export, request.query.getall("name", []))
        return web.Response(body=archive, content_type="application/octet-stream")

    async def _rename_object(self, request: web.Request) -> web.Response:
        body = RenameRequest.model_validate_json(await request.read())
        await asyncio.to_thread(self._client.rename, body.name, body.to)
        return web.json_response({})

    async def _forget_object(self, request: web.Request) -> web.Response:
        body = ForgetRequest.model_validate_json(await request.read())
        await asyncio.to_thread(self._client.forget, body.name)
        return web.json_response({})

    async def _correct_track(self, request: web.Request) -> web.Response:
        body = CorrectRequest.model_validate_json(await request.read())
        await asyncio.to_thread(self._client.correct, body.name, body.track_id)
        return web.json_response({})

    async def _teach_object(self, request: web.Request) -> web.StreamResponse:
        """Stream JSON lines: progress updates, then a lesson or an error. Disconnecting cancels the demonstration."""
        body = TeachRequest.model_validate_json(await request.read())
        loop = asyncio.get_running_loop()
        cancel_event = threading.Event()
        progress_queue: asyncio.Queue[Progress | None] = asyncio.Queue()  # None marks the end

        def enqueue_progress(progress: Progress) -> None:
            loop.call_soon_threadsafe(progress_queue.put_nowait, progress)

        response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
        await response.prepare(request)
        learn_task = asyncio.create_task(asyncio.to_thread(self._learn_object, body, enqueue_progress, cancel_event))
        learn_task.add_done_callback(lambda _: progress_queue.put_nowait(None))
        try:
            while progress := await progress_queue.get():
                await _write_json_line(response, {"seconds_left": progress.seconds_left, "views": progress.views})
            await _write_json_line(response, await learn_task)
        finally:
            cancel_event.set()
        return response

    def _learn_object(
        self, body: TeachRequest, on_progress: Callable[[Progress], None], cancel_event: threading.Event
    ) -> dict[str, Any]:
        """Return the stream's last line. An error is part of it, since the HTTP status has already been sent."""
        try:
            lesson = self._client.learn(
                body.name,
                roi=body.roi,
                track_id=body.track_id,
                camera=body.camera,
                progress=on_progress,
                cancel=cancel_event,
            )
        except InsituError as error:
            return {"error": str(error)}
        view_urls = [encode_data_url(jpeg) for jpeg in lesson.views]
        return {"lesson": {"message": lesson.message, "looks_like": lesson.looks_like, "views": view_urls}}


async def _write_json_line(response: web.StreamResponse, value: dict[str, Any]) -> None:
    await response.write(json.dumps(value).encode() + b"\n")
