"""`insitu discover`."""

import json
from argparse import Namespace
from dataclasses import asdict

from insitu_ros.cli.contact_sheet import draw_contact_sheet
from insitu_ros.cli.input_source import open_input_source
from insitu_ros.cli.loading import open_existing_database, open_recognizer
from insitu_ros.cli.tables import format_table
from insitu_ros.io.writers import check_photo_name, write_photo

WEBCAM_SECONDS = 60.0  # long enough for objects to recur


def run_discover(args: Namespace) -> None:
    check_photo_name(args.sheet)
    source = open_input_source(args, "Discovering", WEBCAM_SECONDS)
    with open_recognizer(args) as recognizer:
        entries = recognizer.discover(frame.image for frame in source)
    if entries:
        with open_existing_database(args) as database:
            keyframes_by_name = {entry.name: database.read_keyframes(entry.name) for entry in entries}
        write_photo(args.sheet, draw_contact_sheet(keyframes_by_name))
    if args.json:
        for entry in entries:
            print(json.dumps(asdict(entry)))
    elif entries:
        print(format_table(("NAME", "VIEWS"), [(entry.name, entry.views) for entry in entries]))
        print(f'\nSee them in {args.sheet}, and name one with: insitu rename {entries[0].name} "NAME"')
    else:
        print("No untaught object recurred often enough.")
