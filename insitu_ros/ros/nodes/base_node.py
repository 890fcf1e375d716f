"""The lifecycle, parameters and worker threads of a node that wraps one stage of the core."""

import gc
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any, Generic, TypeVar

from rcl_interfaces.msg import SetParametersResult
from rclpy.clock import Clock, ClockType
from rclpy.lifecycle import LifecycleNode, TransitionCallbackReturn
from rclpy.parameter import Parameter

from insitu_ros.errors import BadInput
from insitu_ros.ros.errors import Unavailable
from insitu_ros.ros.nodes.diagnostics import DIAGNOSTIC_PERIOD_SECONDS, Diagnostics, format_error
from insitu_ros.ros.startup.node_config import SETTINGS
from insitu_ros.ros.startup.parameters import declare_settings
from insitu_ros.ros.transport.cancellation import CancellationToken
from insitu_ros.ros.transport.links import LINK_CAPACITY, Link
from insitu_ros.ros.transport.server_monitor import announce_server
from insitu_ros.ros.transport.service_server import ThreadedServiceServer
from insitu_ros.ros.transport.worker_queue import WorkerQueue

Stage = TypeVar("Stage")
Item = TypeVar("Item")


class StageNode(LifecycleNode, Generic[Stage]):
    """A subclass registers what it acquires on an ExitStack, which the reverse transition closes."""

    def __init__(self, name: str, settings: dict[str, Any]) -> None:
        super().__init__(name, parameter_overrides=[Parameter(key, value=value) for key, value in settings.items()])
        self.config = declare_settings(self, name)
        self.add_on_set_parameters_callback(self._apply_parameters)
        self.service_server = ThreadedServiceServer(self)
        self.diagnostics = Diagnostics(self, name)
        self.has_failed_transition = False
        # Cancelled while the node is inactive. Every blocking wait takes it, so that deactivation ends the wait.
        self.activation = CancellationToken()
        self.activation.cancel()
        self._stage_name = name
        self._stage: Any = None
        self._has_services = False
        self._configured_resources = ExitStack()
        self._active_resources = ExitStack()

    def create_stage(self, exit_stack: ExitStack) -> Stage:
        """Called on configure. Cleanup closes `exit_stack`."""
        raise NotImplementedError

    def start_processing(self, exit_stack: ExitStack) -> None:
        """Called on activate. Deactivation closes `exit_stack`."""
        raise NotImplementedError

    def create_services(self) -> None:
        """Called on the first activation, so that a client that waits for the services finds an active node.

        The services then remain, and respond UNAVAILABLE while the node is inactive.
        """
        raise NotImplementedError

    def collect_diagnostics(self) -> dict[str, Any]:
        """Called once a second while active, to report warnings and return the values of the status."""
        raise NotImplementedError

    @property
    def stage(self) -> Stage:
        stage = self._stage
        if stage is None:
            raise Unavailable(f"The {self._stage_name} node is not configured")
        return stage

    @property
    def active_stage(self) -> Stage:
        self.require_active(self.activation)
        return self.stage

    def require_active(self, activation: CancellationToken) -> None:
        if activation.is_cancelled:
            raise Unavailable(f"The {self._stage_name} node is not active")

    def start_worker(
        self, name: str, handler: Callable[[Item], None], capacity: int, exit_stack: ExitStack
    ) -> WorkerQueue[Item]:
        """Start a worker that reports a failed item as a warning and continues with the next."""
        activation = self.activation

        def handle_item(item: Item) -> None:
            try:
                handler(item)
            except Exception as error:
                if not activation.is_cancelled:  # otherwise the cause is a resource that was released under it
                    self._report_error(name, error)

        return exit_stack.enter_context(closing(WorkerQueue(name, handle_item, capacity)))

    def start_receiver(
        self, name: str, link: Link, handler: Callable[[Any], None], exit_stack: ExitStack
    ) -> WorkerQueue[Any]:
        queue = self.start_worker(name, handler, LINK_CAPACITY, exit_stack)
        exit_stack.enter_context(link.connect_receiver(self, queue, partial(self._report_error, name)))
        return queue

    def on_configure(self, state: Any) -> TransitionCallbackReturn:
        return self._run_transition(self._configure_stage, roll_back=self._release_stage)

    def on_activate(self, state: Any) -> TransitionCallbackReturn:
        return self._run_transition(self._activate_stage, roll_back=self._stop_processing)

    def on_deactivate(self, state: Any) -> TransitionCallbackReturn:
        self._stop_processing()
        return TransitionCallbackReturn.SUCCESS

    def on_cleanup(self, state: Any) -> TransitionCallbackReturn:
        self._release_stage()
        gc.collect()  # reference cycles would keep the model's memory until the next full collection
        return TransitionCallbackReturn.SUCCESS

    def on_shutdown(self, state: Any) -> TransitionCallbackReturn:
        self._release_stage()
        return TransitionCallbackReturn.SUCCESS

    def on_error(self, state: Any) -> TransitionCallbackReturn:
        return self.on_cleanup(state)

    def _run_transition(
        self, transition: Callable[[], None], roll_back: Callable[[], None]
    ) -> TransitionCallbackReturn:
        self.has_failed_transition = False
        try:
            transition()
        except Exception as error:  # rclpy would discard it without logging
            self.has_failed_transition = True
            self.get_logger().error(format_error(error))
            roll_back()
            return TransitionCallbackReturn.FAILURE
        return TransitionCallbackReturn.SUCCESS

    def _configure_stage(self) -> None:
        self._stage = self.create_stage(self._configured_resources)

    def _activate_stage(self) -> None:
        self.activation = CancellationToken()
        self.start_processing(self._active_resources)
        # A steady clock keeps the diagnostics running while simulated time is paused.
        clock = Clock(clock_type=ClockType.STEADY_TIME)
        timer = self.create_timer(DIAGNOSTIC_PERIOD_SECONDS, self._publish_diagnostics, clock=clock)
        self._active_resources.callback(self.destroy_timer, timer)
        if not self._has_services:
            self._has_services = True
            self.create_services()
            announce_server(self, self._stage_name)

    def _stop_processing(self) -> None:
        self.activation.cancel()  # first, to unblock the workers that closing joins
        self._active_resources.close()

    def _release_stage(self) -> None:
        self._stop_processing()
        self._stage = None
        self._configured_resources.close()

    def _apply_parameters(self, parameters: list[Parameter]) -> SetParametersResult:
        values = {parameter.name: parameter.value for parameter in parameters if parameter.name in SETTINGS}
        is_configured = self._stage is not None
        try:
            config = replace(self.config, **values)
            for name, value in values.items():
                is_changed = value != getattr(self.config, name)
                if is_configured and is_changed and not SETTINGS[name].metadata.get("live"):
                    raise BadInput(f"{name} changes only while the node is unconfigured: deactivate and clean it up")
        except BadInput as error:
            return SetParametersResult(successful=False, reason=str(error))
        self.config = config
        if is_configured:
            self._stage.config = config
        return SetParametersResult(successful=True)

    def _report_error(self, key: str, error: Exception) -> None:
        self.diagnostics.report_warning(key, format_error(error))

    def _publish_diagnostics(self) -> None:
        self.diagnostics.publish_status(self.collect_diagnostics())
