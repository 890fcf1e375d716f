"""The entry point of the executables in lib/insitu_ros: `bringup` for all three nodes, and one for each node."""

import json
import os
import signal
import sys

from insitu_ros.errors import InsituError
from insitu_ros.ros.startup.install_hints import format_install_hint
from insitu_ros.ros.startup.node_config import NODES


def main(program: str) -> None:
    for signal_number in (signal.SIGINT, signal.SIGTERM):  # there is nothing to release during the slow imports
        signal.signal(signal_number, lambda *_: os._exit(0))
    has_launch_settings = sys.argv[1:2] == ["--settings"]
    settings = json.loads(sys.argv[2]) if has_launch_settings else {}
    try:
        from insitu_ros.ros.startup.bringup import run_nodes

        run_nodes(NODES if program == "bringup" else [program], settings, sys.argv)
    except ModuleNotFoundError as error:
        sys.exit(format_install_hint(error))
    except InsituError as error:
        sys.exit(str(error))
