"""Checks the CUDA path on simulated scenes, and times it. It needs neither a network connection nor ROS.

    make gpu-check [BACKBONE=DIRECTORY]

The exit status is 0 only if a GPU is usable and every check passes. The times are reported, not checked.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from insitu_ros.config import PATCH_COUNTS
from insitu_ros.errors import InsituError
from insitu_ros.imaging import boxes
from insitu_ros.imaging.images import resize_image
from insitu_ros.network import features
from insitu_ros.network.checkpoint import Checkpoint
from insitu_ros.network.modules.encoder_network import build_encoder_network
from insitu_ros.network.runtime import cuda_runner
from insitu_ros.network.runtime.device import find_cuda_problem
from insitu_ros.recognizer import Recognizer
from insitu_ros.records import Detection
from insitu_ros.simulation.scenes import OBJECTS, Clutter, Demonstration

TAUGHT_NAMES = OBJECTS[:3]
CONCURRENTLY_TAUGHT_NAMES = OBJECTS[4:]  # none of them is in the tracked scene
FRAME_RATE_HZ = 30
LONG_CLIP_FRAME_COUNT = 300
TIMED_CALL_COUNT = 200

# Tolerances of float16 against float32.
MIN_EMBEDDING_COSINE = 0.99
MIN_BOX_IOU = 0.9
MAX_SCORE_DIFFERENCE = 0.05


class CheckFailed(Exception):
    pass


class Float32Runner:
    """The reference for `CudaRunner`: the same module in plain torch, in float32 on the CPU."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module

    @torch.no_grad()
    def __call__(self, *inputs: np.ndarray) -> dict[str, np.ndarray]:
        outputs = self._module(*map(torch.from_numpy, inputs))
        return {name: tensor.numpy() for name, tensor in outputs.items()}


def report_check(has_passed: bool, description: str) -> None:
    print(f"{'ok    ' if has_passed else 'FAILED'} {description}", flush=True)
    if not has_passed:
        raise CheckFailed(description)


def check_feature_parity(backbone: str, frame: np.ndarray) -> None:
    checkpoint = Checkpoint.read()
    reference = Float32Runner(build_encoder_network(checkpoint, backbone))
    runner = cuda_runner.CudaRunner(build_encoder_network(checkpoint, backbone))
    images = {quality: features.resize_to_patch_grid(frame, count) for quality, count in PATCH_COUNTS.items()}
    images["whole frame"] = resize_image(frame, (checkpoint.input_size,) * 2)
    for name, image in images.items():
        expected = reference(image[None])
        actual = runner(image[None])
        patch_cosines = (features.dequantize_patches(actual) * features.dequantize_patches(expected)).sum(1)
        global_cosine = actual["global_embedding"][0] @ expected["global_embedding"][0]
        report_check(
            min(patch_cosines.mean(), global_cosine) >= MIN_EMBEDDING_COSINE,
            f"features ({name}): mean patch cosine {patch_cosines.mean():.4f}, global cosine {global_cosine:.4f}",
        )


def check_detection_parity(recognizer: Recognizer, reference: Recognizer, frames: Sequence[np.ndarray]) -> None:
    ious = []
    score_differences = []
    for frame in frames:
        expected = {detection.name: detection for detection in reference.detect(frame) if detection.name}
        actual = {detection.name: detection for detection in recognizer.detect(frame) if detection.name}
        if not actual.keys() == expected.keys() == set(TAUGHT_NAMES):
            report_check(False, f"detections: float16 names {sorted(actual)}, float32 names {sorted(expected)}")
        for name, detection in actual.items():
            ious.append(boxes.compute_iou(boxes.xywh_to_xyxy(detection.box), boxes.xywh_to_xyxy(expected[name].box)))
            score_differences.append(abs(detection.score - expected[name].score))
    report_check(
        float(min(ious)) >= MIN_BOX_IOU and max(score_differences) <= MAX_SCORE_DIFFERENCE,
        f"{len(ious)} detections: the same names, IoU {min(ious):.3f} or more, "
        f"scores within {max(score_differences):.4f}",
    )


def check_learning_beside_tracking(
    recognizer: Recognizer, clips: dict[str, list[np.ndarray]], frames: Sequence[np.ndarray]
) -> None:
    """Learning captures new CUDA graphs while tracking replays others. Neither may disturb the other."""

    def learn_objects() -> list[tuple[bytes, ...]]:
        return [recognizer.learn(name, clips[name], replace=True).views for name in CONCURRENTLY_TAUGHT_NAMES]

    tracked: list[list[Detection]] = []
    sweep = [*frames, *reversed(frames)]
    with ThreadPoolExecutor(1) as executor:
        learning = executor.submit(learn_objects)
        while not learning.done():
            tracked.append(recognizer.track(sweep[len(tracked) % len(sweep)], len(tracked) / FRAME_RATE_HZ))
    complete_count = sum({detection.name for detection in result} >= set(TAUGHT_NAMES) for result in tracked)
    report_check(
        complete_count == len(tracked) > 0,
        f"tracking during learning: every object named in {complete_count} of {len(tracked)} frames",
    )
    report_check(learning.result() == learn_objects(), "learning during tracking: the same keyframes as without it")


def print_times(description: str, calls: Sequence[Callable[[], object]]) -> None:
    """Make each call once to capture its graphs, and once more to time it."""
    for call in calls:
        call()
    milliseconds = []
    for call in calls:
        start = time.perf_counter()
        call()
        milliseconds.append(1000 * (time.perf_counter() - start))
    median, p95 = np.percentile(milliseconds, [50, 95])
    print(f"time   {description}: median {median:.1f} ms, p95 {p95:.1f} ms, {len(calls)} calls", flush=True)


def run_checks(backbone: str, directory: Path) -> None:
    frames = [shot.image for shot in Clutter(OBJECTS[:4]).film(1, FRAME_RATE_HZ)]
    clips = {
        name: [shot.image for shot in Demonstration(name).film(3, fps=5)]
        for name in TAUGHT_NAMES + CONCURRENTLY_TAUGHT_NAMES
    }
    open_recognizer = partial(Recognizer, backbone=backbone, device="cuda", discovery=False)
    check_feature_parity(backbone, frames[0])
    with mock.patch.object(cuda_runner, "CudaRunner", Float32Runner):
        reference = open_recognizer(directory / "float32.db")
    with reference, open_recognizer(directory / "float16.db") as recognizer:
        for name in TAUGHT_NAMES:
            reference.learn(name, clips[name])
            recognizer.learn(name, clips[name])
        check_detection_parity(recognizer, reference, frames[::5])

    with open_recognizer(directory / "float16.db") as recognizer:  # a new one, which has captured no graph yet
        check_learning_beside_tracking(recognizer, clips, frames)
        timed_frames = [frames[index % len(frames)] for index in range(TIMED_CALL_COUNT)]
        conditions = f"640×480, {len(recognizer.objects())} objects taught"
        print_times(f"detect, {conditions}", [partial(recognizer.detect, frame) for frame in timed_frames])
        print_times(f"classify, {conditions}", [partial(recognizer.classify, frame) for frame in timed_frames])
        long_clips = {
            name: [clip[index * len(clip) // LONG_CLIP_FRAME_COUNT] for index in range(LONG_CLIP_FRAME_COUNT)]
            for name, clip in clips.items()
        }
        print_times(
            f"learn, {LONG_CLIP_FRAME_COUNT} frames",
            [partial(recognizer.learn, name, clip, replace=True) for name, clip in long_clips.items()],
        )
    report_check("openvino" not in sys.modules, "OpenVINO was not imported")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backbone", default="", help="a directory with DINOv2-small's model.safetensors")
    arguments = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    if problem := find_cuda_problem():
        sys.exit(f"There is no usable GPU: {problem}.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {os.cpu_count()} CPU cores", flush=True)
    try:
        with tempfile.TemporaryDirectory() as directory:
            run_checks(arguments.backbone, Path(directory))
    except (CheckFailed, InsituError) as error:
        sys.exit(f"The GPU check failed: {error}")


if __name__ == "__main__":
    main()
