"""Times the Python API on simulated scenes, at several frame sizes, clip lengths and memory sizes. Prints JSON.

`--device cuda` times the GPU path. No internet access is needed once the backbone is cached.
"""

import argparse
import itertools
import json
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import cv2
import numpy as np
import psutil

from insitu_ros.config import PATCH_COUNTS, Config
from insitu_ros.network.checkpoint import Checkpoint
from insitu_ros.recognizer import Recognizer
from insitu_ros.simulation.scenes import OBJECTS, Clutter, Demonstration
from insitu_ros.store.persistence.database import Database
from insitu_ros.store.persistence.keyframe import THUMBNAIL_SIZE, Keyframe
from insitu_ros.store.prototypes.descriptor import ObjectDescriptor
from insitu_ros.store.prototypes.template import l2_normalize

FPS = 30
CLIP_SECONDS = 3
TEACHING_FPS = 5  # for the objects that fill the memory, whose learning is not timed
FRAME_SIZES = ((640, 480), (1280, 720), (3840, 2160))
RESIZED_FRAME_COUNT = 60  # 1.5 GB at the largest size
CLIP_FRAME_COUNTS = (300, 3000)
OBJECT_COUNTS = (10, 1000, 10_000)
LEARN_CALL_COUNT = 4
SOAK_SAMPLE_COUNT = 10
BLEND_NOISE_NORM = 1.5  # relative to the unit vectors that are blended; keeps synthetic objects distinct
BYTES_PER_MEBIBYTE = 2**20


def measure_mean_ms(function: Callable[[Any], Any], arguments: Iterable[Any]) -> float:
    """Call `function` with each argument. The first call is a warm-up, since it may compile a graph."""
    durations = []
    for argument in arguments:
        start = time.perf_counter()
        function(argument)
        durations.append(time.perf_counter() - start)
    return round(1000 * float(np.mean(durations[1:])), 2)


def measure_tracking_ms(recognizer: Recognizer, frames: list[np.ndarray]) -> float:
    recognizer.reset()
    return measure_mean_ms(lambda index: recognizer.track(frames[index], index / FPS), range(len(frames)))


def measure_learning(recognizer: Recognizer, frames: list[np.ndarray]) -> dict[str, float]:
    names = [f"extra {index}" for index in range(LEARN_CALL_COUNT)]
    return {
        "learn_ms": measure_mean_ms(partial(recognizer.learn, frames=frames), names),
        "forget_ms": measure_mean_ms(recognizer.forget, names),
    }


def measure_frame_size(recognizer: Recognizer, frames: list[np.ndarray], size: tuple[int, int]) -> dict[str, float]:
    resized_frames = [cv2.resize(frame, size) for frame in frames[:RESIZED_FRAME_COUNT]]
    return {
        "detect_ms": measure_mean_ms(recognizer.detect, resized_frames[::2]),
        "classify_ms": measure_mean_ms(recognizer.classify, resized_frames[::2]),
        "track_ms": measure_tracking_ms(recognizer, resized_frames),
    }


def measure_resident_memory(recognizer: Recognizer, frames: list[np.ndarray], minutes: float) -> list[int]:
    """Track `minutes` of video as fast as possible. Return the resident set size in MiB at even intervals."""
    looped_frames = loop_back_and_forth(frames)
    all_stamps = np.arange(minutes * 60 * FPS) / FPS
    resident_sizes = []
    for stamps in np.array_split(all_stamps, SOAK_SAMPLE_COUNT):
        for stamp in stamps.tolist():
            recognizer.track(next(looped_frames), stamp)
        resident_sizes.append(psutil.Process().memory_info().rss // BYTES_PER_MEBIBYTE)
    return resident_sizes


def loop_back_and_forth(frames: list[np.ndarray]) -> Iterator[np.ndarray]:
    """Repeat a clip endlessly, without a scene cut."""
    return itertools.cycle(frames + frames[::-1])


def blend_descriptors(first: ObjectDescriptor, second: ObjectDescriptor, rng: np.random.Generator) -> ObjectDescriptor:
    """Return a noisy sum of two descriptors, which is similar enough to both to compete with them."""
    blended = {}
    for field_name, vectors in vars(first).items():
        other_vectors = np.resize(getattr(second, field_name), vectors.shape)
        noise = BLEND_NOISE_NORM * l2_normalize(rng.normal(size=vectors.shape[1]))
        blended[field_name] = l2_normalize(vectors + other_vectors + noise)
    return ObjectDescriptor(**blended).convert_dtype(np.float16)


def fill_memory(memory_path: Path, object_count: int) -> None:
    """Add synthetic objects up to `object_count`. They are written directly, since `learn` would take hours."""
    rng = np.random.default_rng(object_count)
    fingerprint = Checkpoint.read().fingerprint
    with Database(memory_path) as database, database.transaction(write=True):
        entries = database.list_entries()
        taught_descriptors = [
            ObjectDescriptor.deserialize(database.read_descriptor(entry.id, fingerprint) or b"")
            for entry in entries[: len(OBJECTS)]
        ]
        full_mask = np.ones((THUMBNAIL_SIZE, THUMBNAIL_SIZE), bool)
        placeholder_keyframe = Keyframe.from_mask(database.read_thumbnail(OBJECTS[0]), full_mask)
        for index in range(len(entries), object_count):
            first_index, second_index = rng.permutation(len(taught_descriptors))[:2]
            descriptor = blend_descriptors(taught_descriptors[first_index], taught_descriptors[second_index], rng)
            entry = database.add_keyframes(f"blend {index}", [placeholder_keyframe])
            content_version = database.read_content_version(entry.id)
            database.save_descriptor(entry.id, content_version, fingerprint, descriptor.serialize())


def run_benchmarks(memory_path: Path, device: str, soak_minutes: float) -> dict[str, Any]:
    clutter_frames = [shot.image for shot in Clutter(OBJECTS).film(CLIP_SECONDS, FPS)]
    demonstration_frames = [shot.image for shot in Demonstration("tea box", seed=2).film(CLIP_SECONDS, FPS)]
    detection_frames = clutter_frames[::3]
    results: dict[str, Any] = {}

    with Recognizer(memory_path, device=device) as recognizer:
        for name in OBJECTS:
            recognizer.learn(name, [shot.image for shot in Demonstration(name).film(CLIP_SECONDS, TEACHING_FPS)])
        results["device"] = recognizer.device
        results["bytes_per_object"] = memory_path.stat().st_size // len(OBJECTS)
        for width, height in FRAME_SIZES:
            results[f"{width}×{height}"] = measure_frame_size(recognizer, clutter_frames, (width, height))
        for frame_count in CLIP_FRAME_COUNTS:
            long_clip = list(itertools.islice(loop_back_and_forth(demonstration_frames), frame_count))
            results[f"{frame_count} frames"] = measure_learning(recognizer, long_clip)
        if soak_minutes:
            resident_sizes = measure_resident_memory(recognizer, clutter_frames, soak_minutes)
            results["resident_mb_by_tenth_of_the_soak"] = resident_sizes

    for quality in PATCH_COUNTS:
        with Recognizer(memory_path, device=device, quality=quality) as recognizer:
            results[quality] = {
                "detect_ms": measure_mean_ms(recognizer.detect, detection_frames),
                "track_ms": measure_tracking_ms(recognizer, clutter_frames),
            }

    for object_count in OBJECT_COUNTS:
        fill_memory(memory_path, object_count)
        with Recognizer(memory_path, device=device) as recognizer:
            results[f"{object_count} objects"] = {
                "detect_ms": measure_mean_ms(recognizer.detect, detection_frames),
                **measure_learning(recognizer, demonstration_frames),
            }
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default=Config.device)
    parser.add_argument(
        "--soak", type=float, default=0, metavar="MINUTES", help="also sample resident memory while tracking this long"
    )
    arguments = parser.parse_args()
    with TemporaryDirectory() as directory:
        results = run_benchmarks(Path(directory, "objects.db"), arguments.device, arguments.soak)
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
