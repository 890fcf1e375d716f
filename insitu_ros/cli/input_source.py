"""A subcommand's SOURCE argument, trimmed to `--start` and `--duration` and read with a progress bar."""

from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace

from tqdm import tqdm

from insitu_ros.errors import BadInput
from insitu_ros.io.open_source import open_source
from insitu_ros.io.source import Frame, Source

TIME_DECIMALS = 4  # times are rounded to 0.1 ms, so that floating-point error cannot move a frame across a boundary


def open_input_source(args: Namespace, progress_label: str, webcam_seconds: float | None = None) -> Source:
    """Without `--duration`, a webcam is read for `webcam_seconds`, or until Ctrl-C if that is None."""
    topics = {name: getattr(args, name, None) for name in ("topic", "depth", "camera_info")}
    source = open_source(*args.source, fps=args.fps, **topics)
    duration = args.duration
    if duration is None and source.count is None:
        duration = webcam_seconds
    if source.fps is None and (args.start or duration):
        raise BadInput("Photos have no time stamps for --start or --duration. Pass --fps to read them as a clip.")

    def read_frames() -> Iterator[Frame]:
        # A generator, so that the progress bar appears with the first frame and not while the model loads.
        yield from tqdm(
            _trim_frames(source, args.start, duration),
            desc=progress_label,
            total=_estimate_frame_count(source, args.start, duration),
            leave=False,
            unit=" frames",
            disable=None,  # shown on a terminal only
        )

    return replace(source, frames=read_frames())


def _estimate_frame_count(source: Source, start_seconds: float, duration_seconds: float | None) -> int | None:
    """Return the number of frames after trimming, or None if it is unbounded."""
    if not source.fps:
        return source.count
    upper_bounds = []
    if source.count is not None:
        upper_bounds.append(max(0, source.count - round(start_seconds * source.fps)))
    if duration_seconds:
        upper_bounds.append(round(duration_seconds * source.fps))
    return min(upper_bounds, default=None)


def _trim_frames(source: Source, start_seconds: float, duration_seconds: float | None) -> Iterator[Frame]:
    """Yield the frames in a time range, where time 0 is the first frame's stamp."""
    first_stamp = None
    is_empty = True
    for frame in source:
        if first_stamp is None:
            first_stamp = frame.stamp
        seconds_since_start = round(frame.stamp - first_stamp - start_seconds, TIME_DECIMALS)
        if duration_seconds and seconds_since_start >= duration_seconds:
            break
        # Without --start, keep a frame even if its stamp is out of order and precedes the first one.
        if seconds_since_start >= 0 or not start_seconds:
            is_empty = False
            yield frame
    if is_empty:
        raise BadInput(f"The source has no frames from {start_seconds:g} s on.")
