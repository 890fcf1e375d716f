"""`insitu learn`."""

import json
import sys
import time
from argparse import Namespace
from dataclasses import asdict

from insitu_ros.cli.input_source import open_input_source
from insitu_ros.cli.loading import open_recognizer

WEBCAM_SECONDS = 3.0  # the standard length of a demonstration
COUNTDOWN_SECONDS = 3  # time for the user to pick up the object


def run_learn(args: Namespace) -> None:
    source = open_input_source(args, "Learning", WEBCAM_SECONDS)
    with open_recognizer(args) as recognizer:
        if source.count is None:
            _print_countdown()
        images = (frame.image for frame in source)
        boxes = [args.box] if args.box else None
        lesson = recognizer.learn(args.name, images, boxes, replace=args.replace)
    if args.json:
        print(json.dumps({**asdict(lesson.entry), "looks_like": lesson.looks_like, "absorbed": lesson.absorbed}))
    else:
        print(lesson.message)


def _print_countdown() -> None:
    for remaining_seconds in range(COUNTDOWN_SECONDS, 0, -1):
        line_end = "\r" if remaining_seconds > 1 else "\n"
        print(f"Hold it up and turn it, in {remaining_seconds}", end=line_end, file=sys.stderr)
        time.sleep(1)
