"""The recipe's first stages: render the images, and cache their labels and backbone tokens."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from insitu_train.detector.cache import single_object_sets, storage
from insitu_train.detector.cache.backbone_statistics import fit_backbone_statistics
from insitu_train.detector.cache.episodes import Episode, list_episodes
from insitu_train.detector.cache.features import FeatureExtractor, cache_tokens
from insitu_train.detector.cache.patch_labels import cache_patch_labels
from insitu_train.rendering import render
from insitu_train.runtime import map_in_processes

# The validation split, which calibrates the scores, and the test split both use the held-out scans and photos.
FIRST_SEED_BY_SPLIT = {"train": 0, "validation": 100_000, "test": 500_000}
SINGLE_OBJECT_SEED_OFFSET = 200_000

TRAINING_EPISODES_PER_HELD_OUT_EPISODE = 15
TRAINING_EPISODES_PER_SET = 20
MIN_HELD_OUT_SET_COUNT = 2  # one with varied environments, and one with a fixed camera
PRODUCE_HOLDOUT_PERIOD = 3
MIN_PRODUCE_CLASS_COUNT = 2

# Each worker process loads these once.
_read_cached_assets = lru_cache(maxsize=2)(render.read_assets)
_get_cached_extractor = lru_cache(maxsize=1)(FeatureExtractor)


class _PendingFile(NamedTuple):
    path: Path
    seed: int
    is_held_out: bool
    is_in_second_half: bool  # of its split


def prepare_cache(data_directory: Path, work_directory: Path, episode_count: int) -> None:
    """Write the files that `work_directory` lacks. `episode_count` is the size of the training split."""
    held_out_count = max(1, episode_count // TRAINING_EPISODES_PER_HELD_OUT_EPISODE)
    episode_counts = {"train": episode_count, "validation": held_out_count, "test": held_out_count}
    pending_files = _list_pending_files(work_directory / storage.RENDER_DIRECTORY, episode_counts)
    map_in_processes("Rendering episodes", _render_episode, [(data_directory, file) for file in pending_files])

    statistics_path = work_directory / storage.BACKBONE_STATISTICS_FILE
    storage.load_or_compute(statistics_path, lambda: fit_backbone_statistics(list_episodes(work_directory, "train")))

    episodes = [episode for split in FIRST_SEED_BY_SPLIT for episode in list_episodes(work_directory, split)]
    map_in_processes("Caching tokens", _cache_episode, [(statistics_path, episode) for episode in episodes])

    set_count = episode_count // TRAINING_EPISODES_PER_SET
    set_counts = {
        "train": max(1, set_count),
        "validation": max(MIN_HELD_OUT_SET_COUNT, set_count),
        "test": MIN_HELD_OUT_SET_COUNT,
    }
    set_directory = work_directory / storage.SINGLE_OBJECT_DIRECTORY
    jobs = [(data_directory, statistics_path, file) for file in _list_pending_files(set_directory, set_counts)]
    map_in_processes("Rendering single objects", _render_single_object_set, jobs)
    _cache_produce_photos(data_directory, statistics_path, set_directory)


def _list_pending_files(directory: Path, counts_by_split: Mapping[str, int]) -> Iterator[_PendingFile]:
    for split, count in counts_by_split.items():
        for index in range(count):
            path = directory / f"{split}-{index:04d}.safetensors"
            if not path.exists():
                seed = FIRST_SEED_BY_SPLIT[split] + index
                yield _PendingFile(path, seed, is_held_out=split != "train", is_in_second_half=index >= count / 2)


def _render_episode(data_directory: Path, file: _PendingFile) -> None:
    assets = _read_cached_assets(data_directory, file.is_held_out)
    storage.save_tensors(render.render_episode(assets, file.seed, is_heaped=file.is_in_second_half), file.path)


def _cache_episode(statistics_path: Path, episode: Episode) -> None:
    if not episode.get_path(storage.PATCH_LABEL_DIRECTORY).exists():
        cache_patch_labels(episode)
    if not episode.get_path(storage.TOKEN_DIRECTORY).exists():
        cache_tokens(_get_cached_extractor(statistics_path), episode)


def _render_single_object_set(data_directory: Path, statistics_path: Path, file: _PendingFile) -> None:
    assets = _read_cached_assets(data_directory, file.is_held_out)
    has_fixed_camera = file.is_held_out and file.is_in_second_half
    arrays = render.render_single_object_set(assets, SINGLE_OBJECT_SEED_OFFSET + file.seed, has_fixed_camera)
    single_object_sets.cache_set(_get_cached_extractor(statistics_path), arrays, file.path)


def _cache_produce_photos(data_directory: Path, statistics_path: Path, set_directory: Path) -> None:
    class_directories = sorted(path for path in (data_directory / "produce").glob("*") if path.is_dir())
    for split in ("train", "validation"):
        split_directories = render.select_split(class_directories, PRODUCE_HOLDOUT_PERIOD, is_held_out=split != "train")
        path = set_directory / f"{split}-{single_object_sets.PRODUCE_SET_NAME}.safetensors"
        if len(split_directories) >= MIN_PRODUCE_CLASS_COUNT and not path.exists():
            arrays = single_object_sets.read_produce_photos(split_directories)
            single_object_sets.cache_set(_get_cached_extractor(statistics_path), arrays, path)
