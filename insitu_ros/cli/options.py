"""Option groups that several subcommands use. The options for settings are generated from `Config`."""

from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Collection
from dataclasses import Field, fields
from typing import Any

from insitu_ros.cli.argument_types import parse_non_negative_float, parse_port, parse_positive_float
from insitu_ros.config import Config

ALL_SETTINGS = tuple(field.name for field in fields(Config))
ENCODER_SETTINGS = ("model", "backbone", "device", "precision", "quality")
RECOGNIZER_SETTINGS = ("memory", *ENCODER_SETTINGS)
DEFAULT_CONSOLE_PORT = 8765


def add_setting_options(parser: ArgumentParser, names: Collection[str] = ALL_SETTINGS, **defaults: Any) -> None:
    """Add an option for each of the `Config` fields in `names`.

    An omitted option parses to None unless it is in `defaults`, so that a parameter file or `Config` decides its value.
    """
    group = parser.add_argument_group("settings")
    for field in fields(Config):
        if field.name not in names:
            continue
        description = field.metadata["description"]
        effective_default = defaults.get(field.name, field.default)
        if effective_default != "":
            description += f" (default: {effective_default})"
        group.add_argument(
            format_flag(field.name),
            help=description.replace("%", "%%"),  # argparse uses help as a format string
            default=defaults.get(field.name),
            **_build_value_arguments(field),
        )


def _build_value_arguments(field: Field[Any]) -> dict[str, Any]:
    """Return the keyword arguments of `add_argument` that define how the field's value is parsed."""
    value_type = type(field.default)
    if value_type is bool:
        return {"action": BooleanOptionalAction}
    if "choices" in field.metadata:
        return {"choices": field.metadata["choices"]}
    return {"type": value_type, "metavar": "PATH" if value_type is str else "N"}


def format_flag(name: str) -> str:
    """Convert `min_score` to `--min-score`."""
    return "--" + name.replace("_", "-")


def get_setting_overrides(args: Namespace) -> dict[str, Any]:
    """Return the settings that the command line specifies, by their field names in `Config`."""
    return {name: value for name, value in vars(args).items() if name in ALL_SETTINGS and value is not None}


def build_config(args: Namespace) -> Config:
    return Config.of(**get_setting_overrides(args))


def add_source_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "source",
        nargs="+",
        metavar="SOURCE",
        help="a video, a directory or a list of photos, a ROS bag, or a webcam index",
    )
    group = parser.add_argument_group("reading the source")
    group.add_argument(
        "--start",
        type=parse_non_negative_float,
        default=0.0,
        metavar="SECONDS",
        help="skip the frames before this time",
    )
    group.add_argument("--duration", type=parse_positive_float, metavar="SECONDS", help="read at most this duration")
    group.add_argument("--fps", type=parse_positive_float, metavar="N", help="read photos as a clip at this frame rate")
    group.add_argument("--topic", help="the color topic, if a bag has several")


def add_json_option(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON lines, for scripts")


def add_namespace_option(parser: ArgumentParser) -> None:
    parser.add_argument("--namespace", default="", help="the ROS namespace of the nodes")


def add_console_address_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--port", type=parse_port, default=DEFAULT_CONSOLE_PORT, help="the console's port (default: %(default)s)"
    )
    parser.add_argument(
        "--host",
        default="127.0.0.1",
        help="the console's address; any but loopback requires a token (default: %(default)s)",
    )
