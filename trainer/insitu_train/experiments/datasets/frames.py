"""The frames of a collection, decoded once into a memory-mapped file, so that a dataset may exceed RAM."""

from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from natsort import natsorted
from safetensors.numpy import load_file, save_file

from insitu_ros.errors import BadInput
from insitu_ros.imaging.images import resize_image
from insitu_train.experiments.datasets.clips import Clip, ClipCollection, compute_digest
from insitu_train.runtime import show_progress, write_atomically

NOVEL_OBJECT_INTERVAL = 3  # every third object is novel, unless the collection names its novel objects


@dataclass(frozen=True)
class FrameDataset:
    """The frames of all clips, concatenated in clip order."""

    cache_key: str  # changes when the frames change
    object_names: list[str]  # indexed by label
    novel_labels: np.ndarray  # the objects that the protocol holds out from training
    images: np.ndarray  # (frames, side, side, 3) uint8 BGR
    labels: np.ndarray  # (frames,)
    clip_indices: np.ndarray  # (frames,)
    roles: np.ndarray  # (frames,) values of `Role`
    is_sequential: np.ndarray  # (frames,)

    @property
    def frame_count(self) -> int:
        return len(self.labels)

    def split_indices(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the teaching frames and of the test frames.

        For the role "either", the first half of an object's clips teach, or the first half of its frames if it has one
        clip. The split is never random, because adjacent frames are near duplicates.
        """
        is_teaching = self.roles != "test"
        for label in range(len(self.object_names)):
            frame_indices = np.flatnonzero((self.labels == label) & (self.roles == "either"))
            clips, clip_ranks = np.unique(self.clip_indices[frame_indices], return_inverse=True)
            ranks = clip_ranks if len(clips) > 1 else np.arange(len(frame_indices))
            is_teaching[frame_indices] = ranks <= ranks.max(initial=0) / 2
        return np.flatnonzero(is_teaching), np.flatnonzero(~is_teaching)


def load_frame_dataset(collection: ClipCollection, side: int, stride: int, cache_directory: Path) -> FrameDataset:
    """Take one in `stride` frames of each clip, resized to `side` × `side` pixels. Decoding is skipped if cached."""
    clips = collection.clips
    cache_key = compute_digest(collection.signature, side, stride)
    images_path = cache_directory / f"{cache_key}.frames"
    index_path = cache_directory / f"{cache_key}.index"
    if not (images_path.exists() and index_path.exists()):
        with write_atomically(images_path) as temporary_path, temporary_path.open("wb") as file:
            frame_counts = [_append_frames(clip, side, stride, file) for clip in show_progress(clips, "Reading")]
        with write_atomically(index_path) as temporary_path:
            save_file({"clips": np.repeat(np.arange(len(clips)), frame_counts)}, temporary_path)

    clip_indices = load_file(index_path)["clips"]
    object_names = natsorted({clip.object_name for clip in clips})
    labels_by_name = {name: label for label, name in enumerate(object_names)}
    if collection.novel_names is None:
        novel_labels = np.arange(NOVEL_OBJECT_INTERVAL - 1, len(object_names), NOVEL_OBJECT_INTERVAL)
    else:
        novel_labels = np.flatnonzero([name in collection.novel_names for name in object_names])
    return FrameDataset(
        cache_key=cache_key,
        object_names=object_names,
        novel_labels=novel_labels,
        images=np.memmap(images_path, np.uint8, "r", shape=(len(clip_indices), side, side, 3)),
        labels=np.array([labels_by_name[clip.object_name] for clip in clips])[clip_indices],
        clip_indices=clip_indices,
        roles=np.array([clip.role for clip in clips])[clip_indices],
        is_sequential=np.array([clip.is_sequential for clip in clips])[clip_indices],
    )


def _append_frames(clip: Clip, side: int, stride: int, file: BinaryIO) -> int:
    """Write the clip's frames, resized as insitu_ros resizes them, and return their count."""
    frame_count = 0
    for frame in clip.read_frames(stride):
        if frame.size == 0:
            raise BadInput(f'A box of "{clip.object_name}" lies outside its image')
        file.write(resize_image(frame, (side, side)).tobytes())
        frame_count += 1
    if frame_count == 0:
        raise BadInput(f'A clip of "{clip.object_name}" has no frames')
    return frame_count
