"""Times every feature through Python, the command line and ROS, and prints the tables of docs/benchmarks.md.

Run it on an idle machine, after `make setup .venv/.test-tools`: `.venv/bin/python benchmarks/run.py`.
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

SCRIPT_BY_TITLE = {"Python": "python_api.py", "Command line, in seconds": "command_line.py", "ROS": "ros_stream.py"}


def format_markdown_table(title: str, results: dict[str, Any]) -> str:
    """Each value of `results` is one measurement, or a dictionary of named measurements."""
    lines = [f"| {title} | |", "|---|---|"]
    for case, result in results.items():
        text = ", ".join(f"{name} {value}" for name, value in result.items()) if isinstance(result, dict) else result
        lines.append(f"| {case} | {text} |".replace("_", " "))
    return "\n".join(lines)


def main() -> None:
    for title, script in SCRIPT_BY_TITLE.items():
        output = subprocess.check_output([sys.executable, Path(__file__).with_name(script)])
        print(format_markdown_table(title, json.loads(output)), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
