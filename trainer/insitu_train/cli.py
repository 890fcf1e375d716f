"""The `insitu-train` command. Each handler validates its options before it imports torch, which takes seconds."""

import argparse
import sys
from collections.abc import Callable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import TypeVar

from insitu_ros.errors import InsituError
from insitu_train.config import (
    METHOD_NAMES,
    ComparisonConfig,
    FeatureConfig,
    FilmConfig,
    FilterConfig,
    RecipeConfig,
    SequenceConfig,
    TrainingConfig,
    ValidatedConfig,
    format_option_name,
)

ConfigType = TypeVar("ConfigType", bound=ValidatedConfig)
Handler = Callable[[argparse.Namespace], str]  # returns the text to print; its docstring is the command's help

OBJECT_DATA_HELP = "A directory with a subdirectory per object, a memory file, or the root of CORe50 or a BOP data set."
SCAN_DATA_HELP = "A directory that contains scans/ and photos/."
INTERRUPTED_EXIT_CODE = 130  # the shell's convention: 128 + SIGINT


def run_train(options: argparse.Namespace) -> str:
    """Train a whole-frame model that insitu_ros loads."""
    config = _read_config(TrainingConfig, options)
    from insitu_train.experiments.train import train_model

    train_model(options.data, options.output, config, options.cache)
    return f"Wrote the model {options.output}. Pass it to insitu as --model, or to the launch file as model:=.\n"


def run_protocol(options: argparse.Namespace) -> str:
    """Compare methods on known and novel objects, as the thesis does."""
    training_config = _read_config(TrainingConfig, options)
    filter_config = _read_config(FilterConfig, options)
    seed_count = _read_config(ComparisonConfig, options).seeds
    from insitu_train.experiments.protocol.methods import compare_methods

    return compare_methods(
        options.data, options.output, training_config, filter_config, options.methods, seed_count, options.cache
    )


def run_filters(options: argparse.Namespace) -> str:
    """Train the BLSTM, and compare the temporal filters on clips."""
    feature_config = _read_config(FeatureConfig, options)
    sequence_config = _read_config(SequenceConfig, options)
    seed_count = _read_config(ComparisonConfig, options).seeds
    from insitu_train.experiments.protocol.filters import compare_filters

    return compare_filters(options.data, options.output, feature_config, sequence_config, seed_count, options.cache)


def run_film(options: argparse.Namespace) -> str:
    """Render clips of textured scans, as data for the other commands."""
    config = _read_config(FilmConfig, options)
    from insitu_train.rendering.clips import render_clips

    render_clips(options.data, options.output, config.frames)
    return f"Wrote clips to {options.output}.\n"


def run_recipe(options: argparse.Namespace) -> str:
    """Build the detector's heads, as they are shipped, from scans and photos."""
    config = _read_config(RecipeConfig, options)
    from insitu_train.detector.pipeline import build_model

    build_model(options.data, options.work, options.output, config.episodes, config.steps)
    return f"Wrote the model {options.output}.\n"


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="insitu-train", description="Train and compare models for insitu_ros.")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(name: str, handler: Handler, data_help: str) -> argparse.ArgumentParser:
        command = subparsers.add_parser(name, help=handler.__doc__, description=handler.__doc__)
        command.set_defaults(handler=handler)
        command.add_argument("data", type=Path, metavar="DATA", help=data_help)
        command.add_argument("--output", type=Path, required=True, metavar="DIR", help="The directory to write.")
        return command

    def add_experiment_command(name: str, handler: Handler) -> argparse.ArgumentParser:
        command = add_command(name, handler, OBJECT_DATA_HELP)
        cache_help = "The directory for decoded frames and features. Default: OUTPUT/cache"
        command.add_argument("--cache", type=Path, metavar="DIR", help=cache_help)
        return command

    train = add_experiment_command("train", run_train)
    _add_config_options(train, TrainingConfig)

    protocol = add_experiment_command("protocol", run_protocol)
    _add_config_options(protocol, TrainingConfig, FilterConfig, ComparisonConfig, excluded_field="method")
    protocol.add_argument(
        "--methods",
        nargs="+",
        choices=METHOD_NAMES,
        default=METHOD_NAMES,
        metavar="METHOD",
        help=f"The methods to compare. The figures show the first. Default: {' '.join(METHOD_NAMES)}",
    )

    filters = add_experiment_command("filters", run_filters)
    _add_config_options(filters, FeatureConfig, SequenceConfig, ComparisonConfig)

    film = add_command("film", run_film, SCAN_DATA_HELP)
    _add_config_options(film, FilmConfig)

    recipe = add_command("recipe", run_recipe, SCAN_DATA_HELP)
    recipe.add_argument("--work", type=Path, required=True, metavar="DIR", help="The directory for stage results.")
    _add_config_options(recipe, RecipeConfig)
    return parser


def _add_config_options(
    command: argparse.ArgumentParser, *config_types: type[ValidatedConfig], excluded_field: str | None = None
) -> None:
    for config_type in config_types:
        for config_field in fields(config_type):
            if config_field.name == excluded_field:
                continue
            option = format_option_name(config_field.name)
            default = config_field.default
            description = config_field.metadata["description"]
            if isinstance(default, bool):
                command.add_argument(option, action="store_true", help=description)
            else:
                command.add_argument(
                    option,
                    type=type(default),
                    default=default,
                    choices=config_field.metadata["choices"],
                    help=f"{description} Default: {default}",
                )


def _read_config(config_type: type[ConfigType], options: argparse.Namespace) -> ConfigType:
    """A field for which the command has no option keeps its default."""
    field_names = {config_field.name for config_field in fields(config_type)}
    return config_type(**{name: value for name, value in vars(options).items() if name in field_names})


def main(arguments: Sequence[str] | None = None) -> int:
    options = build_parser().parse_args(arguments)
    try:
        message = options.handler(options)
    except (InsituError, OSError) as error:
        print(f"insitu-train: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted. Run the same command again to resume from the last checkpoint.", file=sys.stderr)
        return INTERRUPTED_EXIT_CODE
    from insitu_train.runtime import is_main_process

    if is_main_process():
        print(message, end="")
    return 0
