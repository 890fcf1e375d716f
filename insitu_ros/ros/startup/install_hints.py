"""Installation hints for a missing module. This module imports only the standard library."""

import shlex
import sys
from pathlib import Path

INTERFACE_MODULES = ("insitu_ros.msg", "insitu_ros.srv", "insitu_ros.action")
REQUIREMENTS_PATHS = ("requirements.txt", "share/insitu_ros/requirements.txt")  # in a checkout; in a colcon prefix
MAX_PREFIX_DEPTH = 4  # the package's parent directory, up to the prefix above lib/pythonX.Y/site-packages


def format_install_hint(error: ModuleNotFoundError) -> str:
    """Return one line that names the missing module and the command that installs it."""
    module_name = error.name or ""
    if module_name == "rclpy" or module_name.endswith("_msgs") or module_name in INTERFACE_MODULES:
        return (
            f"The ROS nodes need {module_name}: source a colcon workspace in which insitu_ros is built, "
            "or run `make setup` in a checkout and use its .venv"
        )
    requirements_path = _find_requirements_file()
    targets = ["-r", str(requirements_path)] if requirements_path else [module_name]
    command = shlex.join([sys.executable, "-m", "pip", "install", *targets])
    return f"The Python library {module_name} is missing: {command}"


def _find_requirements_file() -> Path | None:
    package_directory = Path(__file__).parents[2]
    for directory in package_directory.parents[:MAX_PREFIX_DEPTH]:
        for relative_path in REQUIREMENTS_PATHS:
            if (directory / relative_path).is_file():
                return directory / relative_path
    return None
