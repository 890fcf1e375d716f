"""CORe50 (Lomonaco and Maltoni 2017) as published: `s1/o1/C_01_01_000.png` is session 1, object 1, frame 0."""

from pathlib import Path

from insitu_train.experiments.datasets.clips import ClipCollection, Role, create_image_clip

OBJECT_COUNT = 50
# The thesis's training session and novel objects, with CORe50's own test sessions.
SESSION_ROLES: dict[int, Role] = {1: "teach", 3: "test", 7: "test", 10: "test"}
NOVEL_OBJECT_IDS = (1, 2, 10, 11, 13, 20, 22, 23, 28, 31, 33, 38, 39, 43, 44, 50)


def matches_layout(root: Path) -> bool:
    return any(root.glob("s*/o*/C_??_??_???.png"))


def read_collection(root: Path) -> ClipCollection:
    clips = []
    for session, role in SESSION_ROLES.items():
        for object_id in range(1, OBJECT_COUNT + 1):
            paths = sorted(root.glob(f"s{session}/o{object_id}/C_*.png"))
            if paths:
                clips.append(create_image_clip(f"o{object_id}", role, is_sequential=True, paths=paths))
    return ClipCollection(clips, frozenset(f"o{object_id}" for object_id in NOVEL_OBJECT_IDS))
