"""The store's services that list, edit, export and import objects."""

import io
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from insitu_ros import srv
from insitu_ros.errors import BadInput, NoSuchObject
from insitu_ros.io.image_messages import decode_image
from insitu_ros.names import normalize_name
from insitu_ros.records import Entry
from insitu_ros.ros.conversions import build_compressed_image_message, entry_to_message, roi_to_box
from insitu_ros.ros.nodes.base_node import StageNode
from insitu_ros.store.centroid_store import CentroidStore
from insitu_ros.store.persistence.connection import limit_lock_timeout

NAME_LOOKUP_LOCK_TIMEOUT_SECONDS = 0.1  # outlasts an ordinary commit


class ObjectManagementServer:
    def __init__(self, node: StageNode[CentroidStore], request_maintenance: Callable[[], None]) -> None:
        self._node = node
        self._request_maintenance = request_maintenance

    def add_services(self) -> None:
        server = self._node.service_server
        server.add_service(srv.Forget, "forget", self._forget_object)
        server.add_service(srv.Rename, "rename", self._rename_object)
        server.add_service(srv.Correct, "correct", self._correct_detection)
        server.add_service(srv.ListObjects, "list_objects", self._list_objects)
        server.add_service(srv.ListObjects, "internal/find_object", self._find_object)
        server.add_service(srv.ExportObjects, "export_objects", self._export_objects)
        server.add_service(srv.ImportObjects, "import_objects", self._import_objects)

    def _forget_object(self, request: Any, response: Any) -> str:
        self._node.active_stage.forget(request.name)
        return f'Forgot "{request.name}".'

    def _rename_object(self, request: Any, response: Any) -> str:
        self._node.active_stage.rename(request.name, request.new_name)
        return f'"{request.name}" is now "{request.new_name}".'

    def _correct_detection(self, request: Any, response: Any) -> str:
        if bool(request.track_id) == bool(request.image.data):
            raise BadInput("A correction needs either a track_id, or an image with a roi")
        store = self._node.active_stage
        if request.track_id:
            store.correct_track(request.name, request.track_id)
        else:
            store.correct(request.name, decode_image(request.image), roi_to_box(request.roi))
        return f'Noted that this is not "{request.name}".'

    def _list_objects(self, request: Any, response: Any) -> str:
        store = self._node.active_stage
        entries = _filter_entries(store.list_objects(), request.name, request.containing)
        end = request.offset + request.limit if request.limit else None
        response.total = len(entries)
        response.objects = [entry_to_message(entry) for entry in entries[request.offset : end]]
        if request.thumbnails:
            for info in response.objects:
                with suppress(NoSuchObject):  # forgotten since it was listed
                    info.thumbnail = build_compressed_image_message(store.get_thumbnail(info.name))
        return f"Listed {len(response.objects)} of {response.total}."

    def _find_object(self, request: Any, response: Any) -> str:
        """The name lookup of `locate`, which fails instead of waiting for a locked memory."""
        with limit_lock_timeout(NAME_LOOKUP_LOCK_TIMEOUT_SECONDS):
            return self._list_objects(request, response)

    def _export_objects(self, request: Any, response: Any) -> str:
        archive = io.BytesIO()
        response.names = self._node.active_stage.export_objects(archive, list(request.names) or None)
        response.data.frombytes(archive.getbuffer())
        return f"Exported {len(response.names)}."

    def _import_objects(self, request: Any, response: Any) -> str:
        response.names = self._node.active_stage.import_objects(io.BytesIO(request.data), request.on_clash)
        self._request_maintenance()  # imported objects have no descriptors yet
        return f"Imported {len(response.names)}."


def _filter_entries(entries: list[Entry], name: str, containing: str) -> list[Entry]:
    """Select by exact name and by case-insensitive substring. An empty filter matches all."""
    name_key = normalize_name(name)
    substring = normalize_name(containing).casefold()
    selected = []
    for entry in entries:
        key = normalize_name(entry.name)
        if name_key in ("", key) and substring in key.casefold():
            selected.append(entry)
    return selected
