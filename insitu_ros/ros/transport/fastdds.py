"""Configures Fast DDS to deliver large frames.

Between processes, Fast DDS writes to a 0.5 MB shared-memory ring buffer that the sender owns. A larger frame overwrites
its own first fragments, so a best-effort frame is lost. A receiver cannot enlarge that buffer, but it can request UDP
instead, with a socket buffer that holds a whole frame.
"""

import os
from pathlib import Path

PROFILE_PATH = Path(__file__).parents[1] / "fastdds.xml"  # users export this path, so it must not move
MIN_SOCKET_BUFFER_BYTES = 4 * 2**20  # below this, UDP loses more frames than shared memory
RECOMMENDED_SOCKET_BUFFER_BYTES = 16 * 2**20  # the profile's receiveBufferSize
SOCKET_BUFFER_LIMIT_PATH = Path("/proc/sys/net/core/rmem_max")

FASTRTPS_PROFILE_VARIABLE = "FASTRTPS_DEFAULT_PROFILES_FILE"  # up to Jazzy
FASTDDS_PROFILE_VARIABLE = "FASTDDS_DEFAULT_PROFILES_FILE"
TRANSPORT_VARIABLES = (FASTRTPS_PROFILE_VARIABLE, FASTDDS_PROFILE_VARIABLE, "FASTDDS_BUILTIN_TRANSPORTS")


def select_profile() -> None:
    """Select the package's profile, unless the user has configured transports. Call before creating any node."""
    has_user_configuration = (
        any(os.environ.get(name) for name in TRANSPORT_VARIABLES)
        or os.environ.get("ROS_LOCALHOST_ONLY") == "1"  # Humble implements this with its own transport
        or any(Path().glob("DEFAULT_FAST*_PROFILES.xml"))
    )
    if allows_large_socket_buffer() and not has_user_configuration:
        os.environ[_get_profile_variable()] = str(PROFILE_PATH)


def allows_large_socket_buffer() -> bool:
    return SOCKET_BUFFER_LIMIT_PATH.exists() and int(SOCKET_BUFFER_LIMIT_PATH.read_text()) >= MIN_SOCKET_BUFFER_BYTES


def format_frame_loss_hint() -> str:
    hint = (
        "Have the camera publish reliably or compressed, "
        f"or run `sudo sysctl net.core.rmem_max={RECOMMENDED_SOCKET_BUFFER_BYTES}` and restart this node"
    )
    if allows_large_socket_buffer():
        return f"{hint}."
    return f"{hint}, or start the camera with {_get_profile_variable()}={PROFILE_PATH}."


def _get_profile_variable() -> str:
    is_jazzy_or_older = os.environ.get("ROS_DISTRO", "jazzy") <= "jazzy"  # distributions are named alphabetically
    return FASTRTPS_PROFILE_VARIABLE if is_jazzy_or_older else FASTDDS_PROFILE_VARIABLE
