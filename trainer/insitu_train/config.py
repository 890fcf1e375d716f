"""The settings of every command, with their defaults and limits.

Each field name is a command-line option and a key of `run.json`, so renaming one breaks both.
"""

import math
from dataclasses import dataclass, field, fields
from typing import Any

from insitu_ros.errors import BadInput
from insitu_ros.network.features import PATCH_SIZE

METHOD_NAMES = (
    "ctn", "s-triplet", "s-rae", "softmax", "contrastive", "triplet", "center", "cosface", "sphereface", "arcface",
    "stability", "invariance",
)  # fmt: skip
SAMPLES_PER_OBJECT = 4  # in a batch, so that every anchor has positives


def define_option(
    default: Any,
    description: str,
    *,
    choices: tuple[str, ...] | None = None,
    minimum: float | None = None,
    maximum: float | None = None,
) -> Any:
    """Return a dataclass field with its --help text and its inclusive limits."""
    metadata = {"description": description, "choices": choices, "minimum": minimum, "maximum": maximum}
    return field(default=default, metadata=metadata)


def format_option_name(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


@dataclass(frozen=True)
class ValidatedConfig:
    """Raises `BadInput` on construction if a value is outside the limits from `define_option`."""

    def __post_init__(self) -> None:
        for config_field in fields(self):
            option = format_option_name(config_field.name)
            value = getattr(self, config_field.name)
            choices = config_field.metadata["choices"]
            minimum = config_field.metadata["minimum"]
            maximum = config_field.metadata["maximum"]
            if choices is not None and value not in choices:
                raise BadInput(f"{option} must be one of {', '.join(choices)}, not {value!r}")
            if minimum is not None and not (math.isfinite(value) and value >= minimum):
                raise BadInput(f"{option} must be at least {minimum}, not {value}")
            if maximum is not None and value > maximum:
                raise BadInput(f"{option} must be at most {maximum}, not {value}")


@dataclass(frozen=True)
class FeatureConfig(ValidatedConfig):
    """Feature extraction from frames."""

    backbone: str = define_option("dinov2", "DINOv2-small, or the thesis's ResNet-50.", choices=("dinov2", "resnet50"))
    side: int = define_option(224, "Frames are resized to a square of this many pixels.", minimum=28, maximum=1036)
    every: int = define_option(1, "Keep every nth frame of a clip.", minimum=1)
    precision: str = define_option(
        "auto", "Mixed precision. auto enables it on a GPU only.", choices=("auto", "no", "bf16", "fp16")
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.backbone == "dinov2" and self.side % PATCH_SIZE != 0:
            valid_side = self.side - self.side % PATCH_SIZE
            raise BadInput(f"--side must be a multiple of {PATCH_SIZE} for DINOv2, such as {valid_side}")


@dataclass(frozen=True)
class TrainingConfig(FeatureConfig):
    """Training of a whole-frame embedding. Where the thesis recommends a value, that is the default."""

    method: str = define_option("ctn", "The loss function.", choices=METHOD_NAMES)
    seed: int = define_option(0, "Seed of the initial weights, the batches and the augmentation.", minimum=0)
    fine_tune: bool = define_option(False, "Train the backbone too. Otherwise its features are computed once.")
    dimensions: int = define_option(512, "Size of the embedding.", minimum=2, maximum=8192)
    epochs: int = define_option(30, "Passes over the training frames.", minimum=1)
    batch: int = define_option(64, "Frames per step in each process.", minimum=2 * SAMPLES_PER_OBJECT)
    learning_rate: float = define_option(0.001, "Learning rate of SGD with momentum 0.9.", minimum=0)
    augment: bool = define_option(False, "Apply random crops, rotations, blur and color jitter to training frames.")
    draws: int = define_option(2, "Augmented or perturbed versions cached per frame, for a frozen backbone.", minimum=1)
    alpha: float = define_option(0.001, "CTN's α: the weight of its triplet loss.", minimum=0)
    beta: float = define_option(0.001, "CTN's β: the weight of its centroid loss.", minimum=0)
    renew: int = define_option(1, "Epochs between updates of CTN's centroids.", minimum=1)


@dataclass(frozen=True)
class FilterConfig(ValidatedConfig):
    """The weighted average, an exponential moving average that resets on large changes."""

    gamma: float = define_option(
        0.95, "The weighted average's γ: the weight of the previous average.", minimum=0, maximum=0.999
    )
    delta: float = define_option(
        2.0, "The weighted average's δ: it resets after a step of δ times the median step between frames.", minimum=0
    )


@dataclass(frozen=True)
class SequenceConfig(FilterConfig):
    """The weighted average, and the cumulative average and the BLSTM of the thesis's chapter 3."""

    window: int = define_option(25, "Frames in the cumulative average.", minimum=1)
    length: int = define_option(300, "Frames in each input sequence of the BLSTM.", minimum=2)
    hidden: int = define_option(200, "Hidden units of the BLSTM in each direction.", minimum=1)
    epochs: int = define_option(30, "Training epochs of the BLSTM, each of 10 steps.", minimum=1)


@dataclass(frozen=True)
class ComparisonConfig(ValidatedConfig):
    """Repetition in a comparison of methods or filters."""

    seeds: int = define_option(3, "Runs with consecutive seeds to average.", minimum=1)


@dataclass(frozen=True)
class FilmConfig(ValidatedConfig):
    """Rendering of clips from scans."""

    frames: int = define_option(60, "Frames in each clip.", minimum=1)


@dataclass(frozen=True)
class RecipeConfig(ValidatedConfig):
    """Training of the detector's heads. The defaults are those of the shipped model."""

    episodes: int = define_option(120, "Training episodes to render.", minimum=1)
    steps: int = define_option(4800, "Training steps of the proposal heads. Other heads get a fraction.", minimum=1)
