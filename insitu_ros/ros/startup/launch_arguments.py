"""The arguments of the launch file, and their translation into process options.

`ros2 launch` imports this module, so it must not import any library that comes from pip. ROS itself provides PyYAML.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import yaml

from insitu_ros.ros.startup.node_config import NODES, SETTINGS

OPTION_DESCRIPTIONS = {
    "params_file": "A ROS parameter file. Launch arguments override it.",
    "namespace": "A namespace for the nodes and for all names under insitu/.",
    "use_sim_time": "Take the time from /clock.",
    "console_port": "The port of the console.",
    "rviz_frame": "RViz's fixed frame. The default is camera_color_optical_frame.",
}
FLAG_DESCRIPTIONS = {
    "separate": "Run each node in its own process, and restart a process that exits.",
    "rviz": "Open RViz with the annotated image and the markers.",
    "console": "Serve the browser console on this machine's loopback address.",
}


class LaunchArgument(NamedTuple):
    name: str
    default: str
    description: str


@dataclass(frozen=True)
class LaunchOptions:
    namespace: str
    is_separate: bool
    node_arguments: list[str]
    node_parameters: list[Any]  # file paths and dicts, as `launch_ros.actions.Node` takes them
    console_arguments: list[str] | None  # of the `insitu` command; None for no console
    rviz_arguments: list[str] | None  # None for no RViz
    rviz_parameters: list[Any]

    @property
    def executables(self) -> tuple[str, ...]:
        return NODES if self.is_separate else ("bringup",)


def list_launch_arguments() -> list[LaunchArgument]:
    """A setting defaults to empty and is then not passed on, so the node's default or a parameter file applies."""
    arguments = [LaunchArgument(name, "", description) for name, description in OPTION_DESCRIPTIONS.items()]
    for name, setting in SETTINGS.items():
        description = f"{setting.metadata['description']} The default is {setting.default!r}."
        arguments.append(LaunchArgument(name, "", description))
    arguments += [LaunchArgument(name, "false", description) for name, description in FLAG_DESCRIPTIONS.items()]
    return arguments


def parse_launch_arguments(configurations: Mapping[str, str]) -> LaunchOptions:
    values = {name: value for name, value in configurations.items() if value}
    flags = {name for name in FLAG_DESCRIPTIONS if values.get(name, "").lower() in ("true", "1")}
    settings = {name: _parse_setting(name, values[name]) for name in SETTINGS if name in values}
    parameter_files = [values["params_file"]] if "params_file" in values else []
    clock_parameters = [{"use_sim_time": yaml.safe_load(values["use_sim_time"])}] if "use_sim_time" in values else []
    rviz_arguments = ["-f", values["rviz_frame"]] if "rviz_frame" in values else []
    return LaunchOptions(
        namespace=values.get("namespace", ""),
        is_separate="separate" in flags,
        # Not passed as parameters, since ROS would rank those below a parameter file's section for one node.
        node_arguments=["--settings", json.dumps(settings, default=str)],
        node_parameters=[*parameter_files, *clock_parameters],
        console_arguments=_build_console_arguments(values) if "console" in flags else None,
        rviz_arguments=rviz_arguments if "rviz" in flags else None,
        rviz_parameters=clock_parameters,
    )


def _parse_setting(name: str, text: str) -> object:
    """Keep a string setting as text, such as a file named 2024. Parse any other as YAML; the node validates it."""
    return text if isinstance(SETTINGS[name].default, str) else yaml.safe_load(text)


def _build_console_arguments(values: Mapping[str, str]) -> list[str]:
    # The console is not a node, so it does not inherit `ros_namespace`, which an including launch file may push.
    parts = [values.get(name, "").strip("/") for name in ("ros_namespace", "namespace")]
    arguments = ["console", "--namespace", "/".join(part for part in parts if part)]
    if "console_port" in values:
        arguments += ["--port", values["console_port"]]
    return arguments
