"""The server side of service calls. A handler's error becomes the result code of the response."""

import threading
import traceback
from collections.abc import Callable
from typing import Any

from rclpy.callback_groups import ReentrantCallbackGroup
from rclpy.node import Node
from rclpy.task import Future

from insitu_ros.errors import InsituError
from insitu_ros.ros.errors import Busy
from insitu_ros.ros.transport.service_calls import SERVICE_QOS

Handler = Callable[[Any, Any], str]  # takes the request, fills in the response, and returns its `message`
MAX_CONCURRENT_CALLS = 64  # for each node; each call occupies a thread


class ThreadedServiceServer:
    """Runs each of a node's requests on its own thread, so a slow one delays neither frames nor other requests."""

    def __init__(self, node: Node) -> None:
        self.callback_group = ReentrantCallbackGroup()
        self._node = node
        self._active_call_count = 0  # accessed only by the executor thread

    def add_service(self, service_type: Any, name: str, handler: Handler) -> None:
        """Serve `insitu/<name>`."""

        async def on_request(request: Any, response: Any) -> Any:
            return await self.handle_request(handler, request, response)

        self._node.create_service(
            service_type, f"insitu/{name}", on_request, qos_profile=SERVICE_QOS, callback_group=self.callback_group
        )

    async def handle_request(self, handler: Handler, request: Any, response: Any) -> Any:
        if self._active_call_count >= MAX_CONCURRENT_CALLS:
            response.code = Busy.code
            response.message = f"The limit of {MAX_CONCURRENT_CALLS} concurrent calls is reached"
            return response
        executor = self._node.executor
        completion = Future(executor=executor)

        def complete_request() -> None:
            self._run_handler(handler, request, response)
            completion.set_result(None)
            executor.wake()  # older executors do not notice a future that another thread completes

        threading.Thread(target=complete_request, name="service_call", daemon=True).start()
        self._active_call_count += 1
        await completion
        self._active_call_count -= 1
        return response

    def _run_handler(self, handler: Handler, request: Any, response: Any) -> None:
        try:
            response.message = handler(request, response)
            response.success = True
            response.code = "OK"
        except InsituError as error:
            response.code = error.code
            response.message = str(error)
        except Exception as error:
            self._node.get_logger().error(traceback.format_exc())
            response.code = InsituError.code
            response.message = repr(error)
