"""Readers for the four layouts of training data. The layout is detected from the contents of the path."""

from pathlib import Path

from insitu_ros.errors import BadInput
from insitu_train.experiments.datasets import bop, core50, directories, memory
from insitu_train.experiments.datasets.clips import ClipCollection


def read_collection(path: Path) -> ClipCollection:
    """Read a memory file, a CORe50 or BOP data set, or a directory with a subdirectory per object."""
    if not path.exists():
        raise BadInput(f"{path} does not exist")
    if path.is_file():
        collection = memory.read_collection(path)
    elif core50.matches_layout(path):
        collection = core50.read_collection(path)
    elif bop.matches_layout(path):
        collection = bop.read_collection(path)
    else:
        collection = directories.read_collection(path)

    trainable_names = {clip.object_name for clip in collection.clips if clip.role != "test"}
    if len(trainable_names) < 2:
        raise BadInput(f"Training needs at least two objects, and {path} has training frames of {len(trainable_names)}")
    test_only_names = {clip.object_name for clip in collection.clips} - trainable_names
    if test_only_names:
        raise BadInput(f"{path} has only test frames of {', '.join(sorted(test_only_names))}")
    return collection
