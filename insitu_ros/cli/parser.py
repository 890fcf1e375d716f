"""Every subcommand and its options. This module imports no large library, which keeps `--help` fast."""

from argparse import REMAINDER, ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path

from insitu_ros.cli.argument_types import parse_alias, parse_box
from insitu_ros.cli.options import (
    ENCODER_SETTINGS,
    RECOGNIZER_SETTINGS,
    add_console_address_options,
    add_json_option,
    add_namespace_option,
    add_setting_options,
    add_source_options,
)


def parse_arguments(argv: Sequence[str]) -> Namespace:
    """Return the options, with `handler` and `runs_until_interrupted` as `_Subcommands.add_command` defines them."""
    parser = ArgumentParser(
        prog="insitu",
        description="Show an object for three seconds, and find it in clutter.",
        epilog="Try `insitu demo` first. `insitu COMMAND --help` describes a command.",
    )
    subcommands = _Subcommands(parser)
    _add_ros_commands(subcommands)
    _add_recognition_commands(subcommands)
    _add_memory_commands(subcommands)
    return parser.parse_args(argv or ["--help"])


class _Subcommands:
    def __init__(self, parser: ArgumentParser) -> None:
        self._subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add_command(
        self, name: str, handler: str, summary: str, runs_until_interrupted: bool = False
    ) -> ArgumentParser:
        """`handler` is `module:function` in `commands/`. With `runs_until_interrupted`, Ctrl-C gives exit status 0."""
        parser = self._subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        parser.set_defaults(handler=handler, runs_until_interrupted=runs_until_interrupted)
        return parser


def _add_ros_commands(subcommands: _Subcommands) -> None:
    demo = subcommands.add_command(
        "demo", "demo:run_demo", "Teach and find objects with the real nodes and a simulated camera."
    )
    demo.add_argument("--output", type=Path, default=Path("demo.mp4"), metavar="VIDEO", help="(default: %(default)s)")
    demo.add_argument("--live", action="store_true", help="serve the console on a running camera instead")
    demo.add_argument("--source", help="with --live: a webcam index, a video or a bag that replaces the simulation")
    add_console_address_options(demo)
    add_setting_options(demo, ENCODER_SETTINGS)

    serve = subcommands.add_command(
        "serve", "serve:run_serve", "Run the three ROS 2 nodes in this process.", runs_until_interrupted=True
    )
    serve.add_argument("--image", default="", metavar="TOPIC", help="the color topic; commas separate several")
    serve.add_argument("--depth", default="", metavar="TOPIC", help="depth that is registered to color, for positions")
    serve.add_argument("--camera-info", default="", metavar="TOPIC", help="(default: camera_info beside the image)")
    add_namespace_option(serve)
    serve.add_argument("--ros-args", nargs=REMAINDER, default=[], help="all arguments after this are passed to ROS")
    add_setting_options(serve)

    console = subcommands.add_command(
        "console",
        "serve:run_console",
        "Serve a web page on which to see, teach and name objects.",
        runs_until_interrupted=True,
    )
    add_console_address_options(console)
    add_namespace_option(console)


def _add_recognition_commands(subcommands: _Subcommands) -> None:
    learn = subcommands.add_command(
        "learn", "learn:run_learn", "Teach an object from a demonstration, or add views to it."
    )
    learn.add_argument("name", metavar="NAME")
    add_source_options(learn)
    learn.add_argument(
        "--box", type=parse_box, metavar="X,Y,W,H", help="the object's box in the first frame, in pixels"
    )
    learn.add_argument("--replace", action="store_true", help="delete the existing views of this name")
    add_json_option(learn)
    add_setting_options(learn, RECOGNIZER_SETTINGS)

    detect = subcommands.add_command("detect", "detect:run_detect", "Find the taught objects in a source.")
    add_source_options(detect)
    detect.add_argument("--depth", metavar="TOPIC", help="a bag's depth topic, for positions")
    detect.add_argument("--camera-info", metavar="TOPIC", help="a bag's camera info topic, for positions")
    detect.add_argument("--output", type=Path, metavar="PATH", help="draw into a video, an image or a directory")
    add_json_option(detect)
    add_setting_options(detect, discovery=False)  # by default, reading a file must not change the memory

    discover = subcommands.add_command(
        "discover", "discover:run_discover", "Store the untaught objects that recur in a source."
    )
    add_source_options(discover)
    discover.add_argument(
        "--sheet",
        type=Path,
        default=Path("discovered.jpg"),
        metavar="IMAGE",
        help="the contact sheet to write (default: %(default)s)",
    )
    add_json_option(discover)
    add_setting_options(discover, (*RECOGNIZER_SETTINGS, "max_discovered"))

    evaluate = subcommands.add_command("eval", "evaluate:run_eval", "Evaluate the memory on annotated images.")
    evaluate.add_argument(
        "labels", type=Path, metavar="LABELS", help="COCO JSON, a BOP split, or a directory per object"
    )
    evaluate.add_argument("--images", type=Path, metavar="DIRECTORY", help="the directory of a COCO file's images")
    evaluate.add_argument(
        "--alias", type=parse_alias, action="append", default=[], metavar="LABEL=NAME", help="a label's taught name"
    )
    add_json_option(evaluate)
    add_setting_options(evaluate, (*RECOGNIZER_SETTINGS, "min_score"))


def _add_memory_commands(subcommands: _Subcommands) -> None:
    list_ = subcommands.add_command("list", "objects:run_list", "List the objects in the memory.")
    add_json_option(list_)

    rename = subcommands.add_command(
        "rename", "objects:run_rename", "Rename an object. A discovered one becomes a taught one."
    )
    rename.add_argument("old_name", metavar="OLD")
    rename.add_argument("new_name", metavar="NEW")

    forget = subcommands.add_command("forget", "objects:run_forget", "Delete an object and its images.")
    forget.add_argument("name", metavar="NAME")

    export = subcommands.add_command(
        "export", "objects:run_export", "Write objects to a file that another robot can import."
    )
    export.add_argument("file", type=Path, metavar="FILE")
    export.add_argument("names", nargs="*", default=[], metavar="NAME", help="(default: every object)")
    export.add_argument("--force", action="store_true", help="overwrite FILE if it is an earlier export")

    import_ = subcommands.add_command(
        "import", "objects:run_import", "Add the objects in an exported file to the memory."
    )
    import_.add_argument("file", type=Path, metavar="FILE")
    import_.add_argument(
        "--on-clash",
        choices=("refuse", "skip", "rename", "replace", "merge"),
        default="refuse",
        help="how to handle a name that already exists (default: %(default)s, which imports nothing)",
    )

    for parser in (list_, rename, forget, export, import_):
        add_setting_options(parser, ["memory"])
