"""All settings and limits. ROS parameters, command-line options and the parameter page are generated from these."""

import difflib
from collections.abc import Iterable
from dataclasses import Field, dataclass, field, fields
from pathlib import Path, PurePath
from typing import Any

from insitu_ros.errors import BadInput

# Node names.
ENCODER = "encoder"
STORE = "centroid_store"
FILTER = "temporal_filter"

PATCH_COUNTS = {"fast": 432, "balanced": 768, "accurate": 1530}  # patches a frame, by `quality`


@dataclass(frozen=True)
class Limits:
    """Input past these is refused with `TooLarge`."""

    frame_pixels: int = 50_000_000
    clip_frames: int = 10_000
    demonstration_seconds: float = 60.0
    name_characters: int = 200
    objects: int = 100_000
    import_bytes: int = 2**31


LIMITS = Limits()


def define_setting(default: Any, nodes: tuple[str, ...], description: str, **rules: Any) -> Any:
    """Define a field that `nodes` read. Rules: `range` (low, high), `choices`, `live` if it may change at run time."""
    return field(default=default, metadata={"nodes": nodes, "description": description, **rules})


@dataclass(frozen=True)
class Config:
    """The settings of all three stages. Assign to a stage's `config` attribute to change live settings."""

    memory: str = define_setting(
        "", (STORE,), "Path of the SQLite memory file. Empty means objects.db in the user's data directory."
    )
    model: str = define_setting(
        "", (ENCODER, STORE), "A model directory written by insitu-train. Empty means the shipped model."
    )
    backbone: str = define_setting(
        "",
        (ENCODER,),
        "A directory with DINOv2-small's model.safetensors. Empty downloads it once from Hugging Face.",
    )
    device: str = define_setting(
        "auto",
        (ENCODER, STORE),
        "The inference device. auto uses CUDA if a test kernel runs on it, and otherwise logs why and uses the CPU.",
        choices=("auto", "cpu", "cuda"),
    )
    precision: str = define_setting(
        "auto",
        (ENCODER,),
        "Numeric precision on a CPU. auto uses int8 if the CPU has VNNI. A GPU always uses float16.",
        choices=("auto", "int8", "float"),
    )
    quality: str = define_setting(
        "balanced",
        (ENCODER, STORE),
        f"Input resolution: {', '.join(map(str, PATCH_COUNTS.values()))} patches of 14×14 pixels a frame. "
        "A higher one finds smaller objects and takes longer.",
        choices=tuple(PATCH_COUNTS),
    )
    look_interval: float = define_setting(
        0.3,
        (ENCODER,),
        "Seconds between inferences while tracking on a CPU; optical flow covers the frames between. "
        "Inference runs sooner after a sudden change. 0 runs it on every frame, as a GPU does.",
        range=(0.0, 2.0),
        live=True,
    )
    whole_frame: bool = define_setting(
        False,
        (ENCODER, STORE, FILTER),
        "Classify each frame as a whole instead of detecting, for a camera that sees a single object.",
    )
    min_score: float = define_setting(
        0.5,
        (FILTER,),
        "The score from which an object is named. Below it, the object is unknown.",
        range=(0.0, 1.0),
        live=True,
    )
    gamma: float = define_setting(
        0.95,
        (FILTER,),
        "Decay γ of a track's moving average, per 1/30 s. Higher gives steadier names and slower changes.",
        range=(0.0, 0.999),
        live=True,
    )
    delta: float = define_setting(
        4.0,
        (FILTER,),
        "Appearance gate δ, in multiples of a track's mean cosine distance. A more distant match starts a new track.",
        range=(1.0, 100.0),
        live=True,
    )
    lost_seconds: float = define_setting(
        5.0,
        (FILTER,),
        "Seconds for which an unmatched track keeps its id.",
        range=(0.0, 60.0),
        live=True,
    )
    discovery: bool = define_setting(
        True, (STORE,), "Store unknown objects that recur. This saves small image crops of them.", live=True
    )
    max_discovered: int = define_setting(
        100,
        (STORE,),
        "The maximum number of discovered objects. The least recently seen is evicted.",
        range=(1, 10_000),
        live=True,
    )

    def __post_init__(self) -> None:
        for setting in fields(self):
            _validate_value(setting, getattr(self, setting.name))

    @classmethod
    def of(cls, **settings: Any) -> "Config":
        """Build a config from a user's values: None means the default, and paths and NumPy scalars are accepted."""
        validate_setting_names(settings, [setting.name for setting in fields(cls)])
        return cls(**{name: _to_builtin(value) for name, value in settings.items() if value is not None})

    @property
    def memory_path(self) -> Path:
        from platformdirs import user_data_path  # `ros2 launch` imports this module without pip's libraries

        return Path(self.memory).expanduser() if self.memory else user_data_path("insitu_ros") / "objects.db"


def _validate_value(setting: Field[Any], value: Any) -> None:
    expected_type = type(setting.default)
    if not isinstance(value, (int, float) if expected_type is float else expected_type):
        raise BadInput(f"{setting.name} must be of type {expected_type.__name__}, not {value!r}")
    choices = setting.metadata.get("choices")
    if choices and value not in choices:
        raise BadInput(f"{setting.name} must be one of {', '.join(choices)}, not {value!r}")
    if "range" in setting.metadata:
        low, high = setting.metadata["range"]
        if not low <= value <= high:
            raise BadInput(f"{setting.name} must be from {low} to {high}, not {value}")


def _to_builtin(value: Any) -> Any:
    if isinstance(value, PurePath):
        return str(value)
    return value.item() if getattr(value, "shape", None) == () else value


def validate_setting_names(names: Iterable[str], valid_names: list[str]) -> None:
    """Reject an unknown setting, and suggest the closest valid name."""
    for name in names:
        if name not in valid_names:
            suggestions = difflib.get_close_matches(name, valid_names, 1)
            hint = f"Did you mean {suggestions[0]!r}?" if suggestions else f"The settings are {', '.join(valid_names)}."
            raise BadInput(f"There is no setting {name!r}. {hint}")
