"""Response deadlines of service calls.

They apply to a node that is alive but does not respond: `ServerMonitor` ends a call much sooner if the node stops.
Each is therefore sized for the slowest valid request on a slow, loaded CPU.
"""

from insitu_ros.config import LIMITS

QUERY_TIMEOUT_SECONDS = 15.0  # for a request that uses neither SQLite nor the network
DATABASE_TIMEOUT_SECONDS = 120.0  # a write may wait 30 s for another process's lock, and queue behind other writes
INFERENCE_TIMEOUT_SECONDS = 600.0  # the first inference at a new input size compiles the network
TIMEOUT_SECONDS_PER_IMAGE = 5.0  # one inference, behind those of the live cameras
MIN_TRANSFER_BYTES_PER_SECOND = 1e6  # transport, validation and storage of an archive
MAX_LOCATE_TIMEOUT_SECONDS = 10 * LIMITS.demonstration_seconds  # the largest `timeout` of a Locate request


def compute_inference_timeout(image_count: int) -> float:
    return INFERENCE_TIMEOUT_SECONDS + image_count * TIMEOUT_SECONDS_PER_IMAGE


def compute_transfer_timeout(byte_count: int) -> float:
    return DATABASE_TIMEOUT_SECONDS + byte_count / MIN_TRANSFER_BYTES_PER_SECOND
