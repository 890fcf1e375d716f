"""`insitu detect`."""

import itertools
import json
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from tqdm import tqdm

from insitu_ros.cli.input_source import open_input_source
from insitu_ros.cli.loading import open_recognizer, require_memory_file
from insitu_ros.cli.options import build_config
from insitu_ros.errors import BadInput
from insitu_ros.imaging.drawing import draw_detections
from insitu_ros.io.photos import PHOTO_SUFFIXES
from insitu_ros.io.source import Frame, Source
from insitu_ros.io.writers import Recording, write_photo
from insitu_ros.records import Detection

if TYPE_CHECKING:
    from insitu_ros.recognizer import Recognizer

FrameWriter = Callable[[Frame, np.ndarray], None]  # takes a source frame and its annotated BGR image

PHOTO_VIDEO_FPS = 1  # of a video that is written from photos, which have no frame rate
JSON_FIELDS = tuple(field.name for field in fields(Detection) if field.name != "mask")


def run_detect(args: Namespace) -> None:
    config = build_config(args)
    if not config.discovery:
        require_memory_file(config)
    source = open_input_source(args, "Detecting")
    args.runs_until_interrupted = source.count is None
    is_sequence = source.fps is not None
    writer_context = _open_frame_writer(args.output, source, args.source) if args.output else nullcontext()
    with writer_context as write_frame, open_recognizer(args) as recognizer:
        previous_names = None
        for frame_index, frame in enumerate(source):
            detections = _process_frame(recognizer, frame, is_sequence)
            names = sorted(detection.name for detection in detections if detection.name)
            if args.json:
                _print_line(_format_json_line(frame_index, frame, detections))
            elif not is_sequence:
                _print_line(f"{frame.file}: {_format_detections(detections)}")
            elif names != previous_names:  # one line per frame would be too many to read
                _print_line(f"frame {frame_index}: {_format_detections(detections)}")
            previous_names = names
            if write_frame:
                write_frame(frame, draw_detections(frame.image, detections))


def _process_frame(recognizer: "Recognizer", frame: Frame, is_sequence: bool) -> list[Detection]:
    if is_sequence:
        return recognizer.track(
            frame.image, frame.stamp, depth=frame.depth, intrinsics=frame.intrinsics, distortion=frame.distortion
        )
    if recognizer.config.whole_frame:
        return [recognizer.classify(frame.image)]
    return recognizer.detect(frame.image)


@contextmanager
def _open_frame_writer(output_path: Path, source: Source, source_names: list[str]) -> Iterator[FrameWriter]:
    """Write to one image, a video, or numbered images in a directory, according to the suffix of `output_path`."""
    for name in source_names:
        source_path = Path(name).expanduser().resolve()
        if output_path.resolve() in (source_path, source_path.parent):
            raise BadInput(f"Writing to {output_path} would overwrite the source. Pass another --output.")
    if output_path.suffix.lower() in PHOTO_SUFFIXES:
        if source.count != 1:
            raise BadInput(f"{output_path} can hold only one image. Pass a video or a directory as --output.")
        yield lambda _, image: write_photo(output_path, image)
    elif output_path.suffix and not output_path.is_dir():
        with Recording(output_path, source.fps or PHOTO_VIDEO_FPS) as video:
            yield lambda _, image: video.write(image)
    else:
        frame_indices = itertools.count()

        def write_numbered_image(frame: Frame, image: np.ndarray) -> None:
            stem = f"{next(frame_indices):06d}"
            if frame.file:
                stem += f"-{frame.file.stem}"
            write_photo(output_path / f"{stem}.jpg", image)

        yield write_numbered_image


def _print_line(line: str) -> None:
    tqdm.write(line)  # prints above the progress bar
    sys.stdout.flush()  # a script that reads a webcam's results through a pipe needs each line without delay


def _format_json_line(frame_index: int, frame: Frame, detections: list[Detection]) -> str:
    return json.dumps(
        {
            "frame": frame_index,
            "stamp": frame.stamp,
            "file": str(frame.file) if frame.file else None,
            "detections": [{name: getattr(detection, name) for name in JSON_FIELDS} for detection in detections],
        }
    )


def _format_detections(detections: list[Detection]) -> str:
    parts = [
        f"{detection.name} {detection.score:.0%} at {','.join(map(str, detection.box))}"
        for detection in detections
        if detection.name
    ]
    unknown_count = len(detections) - len(parts)
    if unknown_count:
        parts.append(f"{unknown_count} unknown")
    return "; ".join(parts) or "nothing"
