"""Opens the memory and the recognizer that a subcommand's options specify."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from insitu_ros.cli.options import build_config, get_setting_overrides
from insitu_ros.config import Config
from insitu_ros.errors import BadInput
from insitu_ros.store.persistence.database import Database

if TYPE_CHECKING:
    from insitu_ros.recognizer import Recognizer


def require_memory_file(config: Config) -> None:
    """Raise `BadInput` if the file is missing. Opening a mistyped path would create an empty memory there."""
    if not config.memory_path.exists():
        raise BadInput(f"There is no memory at {config.memory_path}. Teach an object first: insitu learn NAME SOURCE")


def open_existing_database(args: Namespace) -> Database:
    config = build_config(args)
    require_memory_file(config)
    return Database(config.memory_path)


@contextmanager
def open_recognizer(args: Namespace) -> Iterator["Recognizer"]:
    """Load the model, and keep BLAS single-threaded until the block ends.

    The imports take seconds, so validate the subcommand's input before calling this.
    """
    from insitu_ros.blas import limit_blas_threads
    from insitu_ros.recognizer import Recognizer

    with limit_blas_threads(), Recognizer(**get_setting_overrides(args)) as recognizer:
        yield recognizer
