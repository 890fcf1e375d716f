"""Declares the settings as ROS parameters, and rejects the mistakes that ROS would silently ignore."""

import difflib
from collections.abc import Iterable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml
from rcl_interfaces.msg import FloatingPointRange, IntegerRange, ParameterDescriptor
from rclpy.node import Node

from insitu_ros.config import validate_setting_names
from insitu_ros.errors import BadInput
from insitu_ros.ros.startup.node_config import NODES, SETTINGS, NodeConfig, get_setting_names

BUILTIN_PARAMETER_PREFIXES = ("use_sim_time", "start_type_description_service", "qos_overrides")
MIN_NODE_NAME_SIMILARITY = 0.8  # difflib's ratio, from which a section name counts as a misspelled node


def declare_settings(node: Node, node_name: str) -> NodeConfig:
    """Declare the settings of the stage `node_name` as parameters of `node`, and return their values."""
    # Only this private attribute includes parameters that are set but never declared.
    overrides = {name: parameter.value for name, parameter in node._parameter_overrides.items()}
    _validate_parameter_names(overrides)
    setting_names = get_setting_names(node_name)
    config = NodeConfig(**{name: overrides[name] for name in setting_names if name in overrides})
    for name in setting_names:
        value = getattr(config, name)
        if _is_float_setting(name):
            value = float(value)
        node.declare_parameter(name, value, _build_descriptor(name), ignore_override=True)
    return config


def validate_parameter_files(arguments: Sequence[str], namespace: str) -> None:
    """Check each `--params-file` for a misspelled node, a setting under the wrong node, or no section that applies."""
    for flag, path in pairwise(arguments):
        if flag == "--params-file":
            try:
                _validate_parameter_file(Path(path), namespace)
            except (BadInput, yaml.YAMLError) as error:
                raise BadInput(f"{path}: {error}") from None


def _validate_parameter_file(path: Path, namespace: str) -> None:
    sections = _collect_sections(yaml.load(path.read_bytes(), yaml.BaseLoader))
    for section, parameter_names in sections.items():
        _validate_section(section, parameter_names)
    qualified_names = [f"{namespace.rstrip('/')}/{node_name}" for node_name in NODES]
    if sections and not any("*" in section or section in qualified_names for section in sections):
        raise BadInput(f"It sets nothing for {', '.join(qualified_names)}. Use those names, or /** for all.")


def _validate_section(section: str, parameter_names: Sequence[str]) -> None:
    node_name = section.rpartition("/")[2]
    if node_name in NODES:
        _validate_parameter_names(parameter_names)
        for name in parameter_names:
            if name in SETTINGS and name not in get_setting_names(node_name):
                owners = ", ".join(SETTINGS[name].metadata["nodes"])
                raise BadInput(f"{name} is a setting of {owners}, not {node_name}")
        return
    # A section with other parameters belongs to another package's node, however similar its name.
    similar_names = difflib.get_close_matches(node_name, NODES, n=1, cutoff=MIN_NODE_NAME_SIMILARITY)
    if similar_names and set(parameter_names) <= set(SETTINGS):
        raise BadInput(f"There is no node {node_name!r}. Did you mean {similar_names[0]!r}?")


def _validate_parameter_names(names: Iterable[str]) -> None:
    setting_names = [name for name in names if not name.startswith(BUILTIN_PARAMETER_PREFIXES)]
    validate_setting_names(setting_names, list(SETTINGS))


def _collect_sections(tree: Any, prefix: str = "") -> dict[str, list[str]]:
    """Return the parameter names by fully qualified node name. Namespaces may be nested."""
    if not isinstance(tree, dict):
        return {}
    sections: dict[str, list[str]] = {}
    for key, subtree in tree.items():
        if key == "ros__parameters":
            sections[prefix] = list(subtree)
        else:
            sections |= _collect_sections(subtree, f"{prefix}/{key.strip('/')}")
    return sections


def _build_descriptor(name: str) -> ParameterDescriptor:
    metadata = SETTINGS[name].metadata
    constraints = []
    if "choices" in metadata:
        constraints.append(f"One of {', '.join(metadata['choices'])}.")
    if not metadata.get("live"):
        constraints.append("Changes only while the node is unconfigured.")
    descriptor = ParameterDescriptor(
        description=metadata["description"],
        additional_constraints=" ".join(constraints),
        dynamic_typing=_is_float_setting(name),  # accepts 5 as well as 5.0; NodeConfig checks the type
    )
    if "range" in metadata:
        minimum, maximum = metadata["range"]
        if _is_float_setting(name):
            descriptor.floating_point_range = [FloatingPointRange(from_value=minimum, to_value=maximum)]
        else:
            descriptor.integer_range = [IntegerRange(from_value=minimum, to_value=maximum, step=1)]
    return descriptor


def _is_float_setting(name: str) -> bool:
    return isinstance(SETTINGS[name].default, float)
