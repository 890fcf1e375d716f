"""The entry point: parse the arguments, run one subcommand, and report a failure in one line."""

import io
import logging
import os
import signal
import sys
from collections.abc import Sequence
from pkgutil import resolve_name

from insitu_ros.cli.parser import parse_arguments
from insitu_ros.errors import InsituError
from insitu_ros.ros.startup.install_hints import format_install_hint

EXIT_SUCCESS = 0
EXIT_FAILURE = 1
EXIT_INTERRUPTED = 128 + signal.SIGINT  # the shell's convention


def main(argv: Sequence[str] | None = None) -> int:
    """Return the exit status. A usage error raises `SystemExit(2)`, from argparse."""
    args = parse_arguments(sys.argv[1:] if argv is None else argv)
    _configure_output()
    # Unwind on SIGTERM as on Ctrl-C, so that video files are finalized and child processes are stopped.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        run_command = resolve_name(f"insitu_ros.cli.commands.{args.handler}")
        run_command(args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return EXIT_SUCCESS if args.runs_until_interrupted else EXIT_INTERRUPTED
    except BrokenPipeError:
        # As in `insitu detect ... | head`. Without the redirection, the flush at exit would raise again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except ModuleNotFoundError as error:
        _print_error(format_install_hint(error))
        return EXIT_FAILURE
    except (InsituError, OSError) as error:
        _print_error(str(error))
        return EXIT_FAILURE
    return EXIT_SUCCESS


def _configure_output() -> None:
    logging.basicConfig(format="%(message)s")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the terminal's encoding may not cover an object's name
    # The readers raise their own error for a corrupt source, so these logs would only repeat it.
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")  # FFmpeg's AV_LOG_QUIET


def _print_error(message: str) -> None:
    print(f"insitu: {message}", file=sys.stderr)
