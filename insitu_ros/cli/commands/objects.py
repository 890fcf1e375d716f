"""`insitu list`, `rename`, `forget`, `export` and `import`, which need the memory file but no model."""

import json
from argparse import Namespace
from dataclasses import asdict

from insitu_ros.cli.loading import open_existing_database, require_memory_file
from insitu_ros.cli.options import build_config
from insitu_ros.cli.tables import format_table
from insitu_ros.errors import BadInput
from insitu_ros.store.persistence.database import Database

MAX_PRINTED_NAME_COUNT = 10  # more names than this are reported as a count


def run_list(args: Namespace) -> None:
    entries = []
    # The default memory does not exist before the first object is taught, which is not an error.
    if args.memory or build_config(args).memory_path.exists():
        with open_existing_database(args) as database:
            entries = database.list_entries()
    if args.json:
        for entry in entries:
            print(json.dumps(asdict(entry)))
    elif entries:
        rows = [(entry.name, entry.kind, entry.views) for entry in entries]
        print(format_table(("NAME", "KIND", "VIEWS"), rows, text_column_count=2))
    else:
        print("No objects yet. Teach one: insitu learn NAME SOURCE")


def run_rename(args: Namespace) -> None:
    with open_existing_database(args) as database:
        database.rename_object(args.old_name, args.new_name)
    print(f'Renamed "{args.old_name}" to "{args.new_name}".')


def run_forget(args: Namespace) -> None:
    with open_existing_database(args) as database:
        database.delete_object(args.name)
    print(f'Forgot "{args.name}".')


def run_export(args: Namespace) -> None:
    from insitu_ros.store.persistence.archive import export_objects  # here, to keep the other subcommands fast

    config = build_config(args)
    require_memory_file(config)
    if args.file.exists():
        if args.file.samefile(config.memory_path):
            raise BadInput(f"{args.file} is the memory itself. Export to another file.")
        if not args.force:
            raise BadInput(f"{args.file} already exists. Pass --force to overwrite an earlier export.")
    with Database(config.memory_path) as database:
        names = export_objects(database, args.file, args.names or None)
    print(f"Exported {_summarize_names(names)} to {args.file}.")


def run_import(args: Namespace) -> None:
    from insitu_ros.store.persistence.archive import import_objects  # here, to keep the other subcommands fast

    # The archive is opened first, so that a missing one does not create an empty memory.
    with args.file.open("rb") as archive, Database(build_config(args).memory_path) as database:
        names = import_objects(database, archive, args.on_clash)
    print(f"Imported {_summarize_names(names)}.")


def _summarize_names(names: list[str]) -> str:
    if 0 < len(names) <= MAX_PRINTED_NAME_COUNT:
        return ", ".join(f'"{name}"' for name in names)
    return f"{len(names)} objects"
