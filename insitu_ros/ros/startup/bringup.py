"""Runs the nodes of one process: all three connected by queues, or one connected to the others by topics."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NoReturn

import rclpy
from rclpy.parameter import Parameter
from rclpy.signals import SignalHandlerOptions

from insitu_ros.config import ENCODER, FILTER, STORE, validate_setting_names
from insitu_ros.errors import BadInput
from insitu_ros.ros.nodes.base_node import StageNode
from insitu_ros.ros.services.encoder_services import RemoteEmbedder, RemoteFrameProvider
from insitu_ros.ros.startup.node_config import NODES, SETTINGS
from insitu_ros.ros.startup.parameters import validate_parameter_files
from insitu_ros.ros.transport import fastdds
from insitu_ros.ros.transport.executors import create_private_node, spin_in_thread
from insitu_ros.ros.transport.links import Links
from insitu_ros.ros.transport.server_monitor import ServerMonitor
from insitu_ros.stage_records import Embedder, FrameProvider

SHUTDOWN_TIMEOUT_SECONDS = 1.0  # for releasing resources before the process exits
INDEPENDENT_SETTINGS = {"autostart", "device"}  # may differ between the nodes of one process


def serve(
    settings: dict[str, Any], *, image: str = "", depth: str = "", camera_info: str = "", ros_args: Sequence[str] = ()
) -> NoReturn:
    """Implement `insitu serve`. A setting of None keeps its default, and `ros_args` are those after `--ros-args`."""
    validate_setting_names(settings, list(SETTINGS))
    topics = {"image": image or None, "depth": depth or None, "camera_info": camera_info or None}
    overrides = {}
    for name, value in (settings | topics).items():
        if value is not None:
            overrides[name] = str(value) if isinstance(value, os.PathLike) else value
    run_nodes(NODES, overrides, ["insitu", "--ros-args", *ros_args])


def run_nodes(node_names: Sequence[str], settings: dict[str, Any], arguments: Sequence[str]) -> NoReturn:
    """Exit with status 0 on SIGINT or SIGTERM, and 1 if a node fails to start. Raises BadInput for a bad setting."""
    exit_request = _ExitRequest()
    fastdds.select_profile()
    try:
        rclpy.init(args=list(arguments), signal_handler_options=SignalHandlerOptions.NO)
    except RuntimeError as error:
        raise BadInput(f"ROS rejected its arguments: {error}") from None

    with ExitStack() as exit_stack:
        exit_stack.callback(rclpy.try_shutdown)
        nodes = create_nodes(node_names, settings, exit_stack)
        validate_parameter_files(arguments, nodes[0].get_namespace())
        _validate_common_settings(nodes)
        _propagate_device(nodes)
        resources = exit_stack.pop_all()

    threading.Thread(target=_autostart_nodes, args=(nodes, exit_request.report_failure), daemon=True).start()
    exit_status = exit_request.wait_for_status()

    # An inference cannot be interrupted, and a normal interpreter exit would wait for it or crash under it.
    # Exiting without finalization is safe for the memory, since every change is one transaction.
    shutdown_thread = threading.Thread(target=resources.close, daemon=True)
    shutdown_thread.start()
    shutdown_thread.join(SHUTDOWN_TIMEOUT_SECONDS)
    sys.stdout.flush()
    os._exit(exit_status)


def create_nodes(node_names: Sequence[str], settings: dict[str, Any], exit_stack: ExitStack) -> list[StageNode[Any]]:
    """Create spinning, unconfigured nodes in pipeline order. Each is imported only if needed, with its libraries."""
    links = Links.create_queues() if len(node_names) == len(NODES) else Links.create_topics()
    nodes: list[StageNode[Any]] = []

    def add_node(node: StageNode[Any]) -> None:
        exit_stack.enter_context(spin_in_thread(node))
        exit_stack.callback(_run_on_executor, node, partial(node.on_shutdown, None))
        nodes.append(node)

    embedder: Embedder
    frame_provider: FrameProvider
    if ENCODER in node_names:
        from insitu_ros.ros.nodes.encoder_node import EncoderNode

        encoder_node = EncoderNode(settings, links)
        add_node(encoder_node)
        embedder = encoder_node
        frame_provider = encoder_node
    else:
        client_node = exit_stack.enter_context(
            create_private_node("encoder_client", context=rclpy.get_default_context())
        )
        monitor = ServerMonitor(client_node, ENCODER)
        embedder = RemoteEmbedder(client_node, monitor)
        frame_provider = RemoteFrameProvider(client_node, monitor)
    if STORE in node_names:
        from insitu_ros.ros.nodes.store_node import StoreNode

        add_node(StoreNode(settings, links, embedder, frame_provider))
    if FILTER in node_names:
        from insitu_ros.ros.nodes.filter_node import FilterNode

        add_node(FilterNode(settings, links, frame_provider))

    # On exit, deactivate all nodes from the encoder on before destroying any, so that none outlives a dependency.
    for node in reversed(nodes):
        exit_stack.callback(_run_on_executor, node, partial(node.on_deactivate, None))
    return nodes


class _ExitRequest:
    """Wakes the main thread through a pipe, which works whichever thread the kernel delivers a signal to."""

    def __init__(self) -> None:
        self._has_failed = False
        self._read_descriptor, self._write_descriptor = os.pipe()
        os.set_blocking(self._write_descriptor, False)
        signal.set_wakeup_fd(self._write_descriptor)
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, lambda *_: None)

    def report_failure(self) -> None:
        self._has_failed = True
        os.write(self._write_descriptor, b"\0")

    def wait_for_status(self) -> int:
        os.read(self._read_descriptor, 1)
        return 1 if self._has_failed else 0


def _validate_common_settings(nodes: Sequence[StageNode[Any]]) -> None:
    for name in SETTINGS.keys() - INDEPENDENT_SETTINGS:
        values = {node.get_name(): getattr(node.config, name) for node in nodes if node.has_parameter(name)}
        if len(set(values.values())) > 1:
            raise BadInput(f"The nodes must agree on {name}, but have {values}. Set it under /** for all.")


def _propagate_device(nodes: Sequence[StageNode[Any]]) -> None:
    """Give a node left on `auto` the other's device, so that `cpu` under one node keeps the process off the GPU."""
    device_nodes = [node for node in nodes if node.has_parameter("device")]
    explicit_devices = [node.config.device for node in device_nodes if node.config.device != "auto"]
    for node in device_nodes:
        if explicit_devices and node.config.device == "auto":
            node.set_parameters([Parameter("device", value=explicit_devices[0])])


def _autostart_nodes(nodes: Sequence[StageNode[Any]], on_failure: Callable[[], None]) -> None:
    nodes = [node for node in nodes if node.config.autostart]
    transitions = [(node, node.trigger_configure) for node in nodes]
    # Activate downstream nodes first, so that the first frame passes through all stages.
    transitions += [(node, node.trigger_activate) for node in reversed(nodes)]
    for node, trigger in transitions:
        _run_on_executor(node, trigger)
        if node.has_failed_transition:
            on_failure()
            return


def _run_on_executor(node: StageNode[Any], function: Callable[[], Any]) -> None:
    """Run a transition on the node's executor thread, as a lifecycle request would, and wait for it."""
    done = threading.Event()
    node.executor.create_task(function).add_done_callback(lambda _: done.set())
    done.wait()
