"""Executor threads. Each node has a single-threaded executor: rclpy's multi-threaded one uses several times the CPU."""

import threading
import traceback
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from rclpy.context import Context
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from rclpy.parameter import Parameter

ERROR_LOG_INTERVAL_SECONDS = 5  # a failing subscription callback would otherwise log at the frame rate


@contextmanager
def spin_in_thread(node: Node) -> Iterator[Node]:
    """Run the node's callbacks on a new thread, and destroy the node on exit."""
    executor = SingleThreadedExecutor(context=node.context)
    executor.add_node(node)
    stop = threading.Event()

    def run_executor() -> None:
        while not stop.is_set() and node.context.ok():
            try:
                executor.spin_once()
            except Exception:  # one failed callback must not stop the node
                if node.context.ok():
                    node.get_logger().error(traceback.format_exc(), throttle_duration_sec=ERROR_LOG_INTERVAL_SECONDS)

    thread = threading.Thread(target=run_executor, name=f"{node.get_name()}_executor", daemon=True)
    thread.start()
    try:
        yield node
    finally:
        executor.create_task(stop.set)
        thread.join()
        executor.shutdown()
        node.destroy_node()


@contextmanager
def create_private_node(purpose: str, namespace: str = "", context: Context | None = None) -> Iterator[Node]:
    """Create a hidden, spinning node, whose calls do not depend on the executors of the process's other nodes.

    Without a `context` it creates its own, and so neither needs nor affects `rclpy.init`.
    """
    with ExitStack() as exit_stack:
        if context is None:
            context = Context()
            context.init(args=[])
            exit_stack.callback(context.try_shutdown)
        name = f"_insitu_{purpose}_{uuid.uuid4().hex[:8]}"
        node = Node(
            name,
            namespace=namespace,
            context=context,
            # Inherit the process's namespace and remappings, but not its node name or simulated time.
            cli_args=["--ros-args", "-r", f"__node:={name}"],
            parameter_overrides=[Parameter("use_sim_time", value=False)],
            start_parameter_services=False,
            enable_rosout=False,
        )
        yield exit_stack.enter_context(spin_in_thread(node))
