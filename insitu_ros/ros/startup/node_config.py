"""The nodes' settings: those of the core, plus those that exist only in ROS.

The launch file imports this module, so it must not import any library that comes from pip.
"""

import re
from dataclasses import Field, dataclass, fields
from itertools import zip_longest
from typing import Any, NamedTuple

from insitu_ros.config import ENCODER, FILTER, STORE, Config, define_setting
from insitu_ros.errors import BadInput

NODES = (ENCODER, STORE, FILTER)


class CameraTopics(NamedTuple):
    """An empty string means that the topic is not set."""

    image: str
    depth: str
    camera_info: str


@dataclass(frozen=True)
class NodeConfig(Config):
    image: str = define_setting(
        "camera/color/image_raw", (ENCODER,), "The Image or CompressedImage topic. Commas separate several cameras."
    )
    depth: str = define_setting(
        "", (ENCODER,), "The topic of depth registered to each image. Empty means no 3D positions."
    )
    camera_info: str = define_setting(
        "", (ENCODER,), "Each image's CameraInfo topic. Empty means camera_info in the image topic's namespace."
    )
    autostart: bool = define_setting(True, NODES, "Configure and activate at startup, without a lifecycle manager.")

    def parse_camera_topics(self) -> list[CameraTopics]:
        topic_lists = [_split_topics(topics) for topics in (self.image, self.depth, self.camera_info)]
        cameras = [CameraTopics(*topics) for topics in zip_longest(*topic_lists, fillvalue="")]
        if not all(camera.image for camera in cameras):
            raise BadInput("Every camera needs an image topic, and depth and camera_info may list no more than image")
        if len({camera.image for camera in cameras}) < len(cameras):
            raise BadInput(f"image lists a topic twice: {self.image}")
        return cameras


SETTINGS: dict[str, Field[Any]] = {setting.name: setting for setting in fields(NodeConfig)}


def get_setting_names(node_name: str) -> list[str]:
    return [name for name, setting in SETTINGS.items() if node_name in setting.metadata["nodes"]]


def get_camera_info_topic(image_topic: str) -> str:
    """Apply image_transport's convention: /a/image_raw and /a/image_raw/compressed give /a/camera_info."""
    return re.sub(r"[^/]+(/compressed)?$", "camera_info", image_topic, count=1)


def add_camera_suffix(name: str, camera_index: int) -> str:
    """Return `name` for the first camera, `name_2` for the second, and so on."""
    return f"{name}_{camera_index + 1}" if camera_index else name


def is_same_topic(first: str, second: str) -> bool:
    """Requests may omit the leading slash of a camera's topic."""
    return first.strip("/") == second.strip("/")


def _split_topics(topics: str) -> list[str]:
    return [topic.strip() for topic in topics.split(",")]
