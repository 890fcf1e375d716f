"""A BOP data set, such as T-LESS, LM-O or YCB-V. Each object instance in a scene becomes a clip of crops."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from insitu_ros.errors import BadInput
from insitu_ros.evaluation.bop import list_scenes, read_bop
from insitu_ros.records import Box
from insitu_train.experiments.datasets.clips import Clip, ClipCollection, Role, create_image_clip

# In order of preference: real images come before rendered ones.
TRAINING_SPLITS = ("train_real", "train_primesense", "train", "train_pbr", "train_synt")
TEST_SPLITS = ("test", "test_primesense", "val")
NON_SEQUENTIAL_SPLITS = ("train_pbr", "train_synt")  # rendered from independent viewpoints


def matches_layout(root: Path) -> bool:
    return bool(list_scenes(root)) or any(root.glob("*/*/scene_gt.json"))


def read_collection(root: Path) -> ClipCollection:
    """`root` is a whole data set, one split, or one scene."""
    clips: list[Clip] = []
    for role, split_directory in _select_splits(root.resolve()).items():
        for scene_directory in list_scenes(split_directory):
            clips.extend(_read_scene_clips(scene_directory, role))
    return ClipCollection(clips)


def _select_splits(root: Path) -> dict[Role, Path]:
    training_split = _find_first_split(root, TRAINING_SPLITS)
    test_split = _find_first_split(root, TEST_SPLITS)
    if training_split and test_split:
        return {"teach": training_split, "test": test_split}
    only_split = training_split or test_split
    if only_split:
        return {"either": only_split}
    if list_scenes(root):
        return {"either": root}
    split_names = ", ".join(TRAINING_SPLITS + TEST_SPLITS)
    raise BadInput(f"{root} has none of the BOP splits {split_names}. Pass one of its subdirectories.")


def _find_first_split(root: Path, split_names: Sequence[str]) -> Path | None:
    return next((root / name for name in split_names if list_scenes(root / name)), None)


def _read_scene_clips(scene_directory: Path, role: Role) -> Iterator[Clip]:
    # Instances of one object are identified by their order among each image's annotations.
    frames_by_instance: dict[tuple[str, int], list[tuple[Path, Box]]] = defaultdict(list)
    for image in read_bop(scene_directory):
        instance_counts: Counter[str] = Counter()
        for annotation in image.objects:
            instance_counts[annotation.name] += 1
            if annotation.box and not annotation.ignore:
                x, y, width, height = map(round, annotation.box)
                instance = (annotation.name, instance_counts[annotation.name])
                frames_by_instance[instance].append((image.path, (x, y, width, height)))

    is_sequential = scene_directory.parent.name not in NON_SEQUENTIAL_SPLITS
    for (object_name, _), frames in frames_by_instance.items():
        paths, boxes = zip(*frames)
        yield create_image_clip(object_name, role, is_sequential, paths, boxes)
