"""A memory file of insitu_ros. The keyframes of each taught object form one unordered clip."""

from pathlib import Path

import cv2
import numpy as np

from insitu_ros.store.persistence.database import Database
from insitu_train.experiments.datasets.clips import Clip, ClipCollection, compute_digest, crop_around_box


def read_collection(path: Path) -> ClipCollection:
    # Discovered objects are excluded: two of them may be the same object, which training would then separate.
    with Database(path) as database:
        taught_names = [entry.name for entry in database.list_entries() if entry.kind == "taught"]
        return ClipCollection([_read_keyframe_clip(database, name) for name in taught_names])


def _read_keyframe_clip(database: Database, object_name: str) -> Clip:
    crops = []
    for keyframe in database.read_keyframes(object_name):
        if not keyframe.negative:
            x, y, width, height = cv2.boundingRect(keyframe.decode_mask().astype(np.uint8))
            crops.append(crop_around_box(keyframe.decode_image(), (x, y, width, height)))
    signature = compute_digest([compute_digest(crop.tobytes()) for crop in crops])
    return Clip(
        object_name, "either", is_sequential=False, signature=signature, read_frames=lambda stride: crops[::stride]
    )
