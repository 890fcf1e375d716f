"""Measures 3D position error and mask IoU on real RGB-D frames. Prints JSON.

    python benchmarks/positions.py TASK

TASK is a directory with a task.json, in which `teach` lists {name, video} and `test` lists {frames, truth}. Each
annotation in `truth` has `name`, `box` (xywh), `ignore` and `centre_m`, the object's center in meters. A frame NN.jpg
is used if NN-depth-mm.png, NN-mask.png and camera.json are next to it. In the mask, the k-th taught object has the
value k, counting from 1.
"""

import argparse
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import cv2
import numpy as np

from insitu_ros.evaluation.matching import MATCH_IOU_THRESHOLD
from insitu_ros.imaging.boxes import compute_iou, xywh_to_xyxy
from insitu_ros.imaging.depth import build_depth
from insitu_ros.imaging.images import decode_image_bytes, get_image_size
from insitu_ros.io.photos import read_photo
from insitu_ros.io.video import read_video
from insitu_ros.recognizer import Recognizer
from insitu_ros.records import Detection, Vector
from insitu_ros.stage_records import FrameInfo
from insitu_ros.tracking.position import estimate_position

CENTIMETERS_PER_METER = 100
DEPTH_SUFFIX = "-depth-mm.png"
MASK_SUFFIX = "-mask.png"


@dataclass(frozen=True)
class Measurement:
    """The result for one annotated object. The optional fields are None if it was not detected."""

    true_mask_error_cm: float  # of the position estimated from the ground-truth mask
    error_cm: float | None = None
    mask_iou: float | None = None


def get_sidecar_path(frame_path: Path, suffix: str) -> Path:
    return frame_path.with_name(frame_path.stem + suffix)


def read_sidecar_image(frame_path: Path, suffix: str) -> np.ndarray:
    return decode_image_bytes(get_sidecar_path(frame_path, suffix).read_bytes(), cv2.IMREAD_UNCHANGED)


def compute_error_cm(position: Vector | None, true_center: Vector) -> float:
    if position is None:
        return np.inf
    return CENTIMETERS_PER_METER * float(np.linalg.norm(np.subtract(position, true_center)))


def compute_mask_iou(detection: Detection, true_mask: np.ndarray) -> float:
    """`true_mask` covers the whole frame."""
    x, y, width, height = detection.box
    intersection = (detection.mask & true_mask[y : y + height, x : x + width]).sum()
    return float(intersection / (detection.mask.sum() + true_mask.sum() - intersection))


def estimate_mask_position(mask: np.ndarray, frame_info: FrameInfo) -> Vector | None:
    x, y, width, height = cv2.boundingRect(mask.astype(np.uint8))
    detection = Detection(None, "unknown", 1.0, (x, y, width, height), mask[y : y + height, x : x + width])
    return estimate_position(detection, frame_info).position


def find_true_positive(detections: list[Detection], annotation: dict[str, Any]) -> Detection | None:
    true_box = xywh_to_xyxy(annotation["box"])
    for detection in detections:
        iou = compute_iou(xywh_to_xyxy(detection.box), true_box)
        if detection.name == annotation["name"] and iou >= MATCH_IOU_THRESHOLD:
            return detection
    return None


def measure_frame(
    recognizer: Recognizer, frame_path: Path, annotations: list[dict[str, Any]], taught_names: list[str]
) -> Iterator[Measurement]:
    image = read_photo(frame_path)
    depth = read_sidecar_image(frame_path, DEPTH_SUFFIX)
    label_map = read_sidecar_image(frame_path, MASK_SUFFIX)
    intrinsics = np.array(json.loads(frame_path.with_name("camera.json").read_bytes())["K"])
    size = get_image_size(image)
    frame_info = FrameInfo(camera="", stamp=0.0, size=size, depth=build_depth(depth, size, intrinsics))
    detections = recognizer.detect(image, depth=depth, intrinsics=intrinsics)

    for annotation in annotations:
        if annotation["ignore"]:
            continue
        true_center = annotation["centre_m"]
        true_mask = label_map == taught_names.index(annotation["name"]) + 1
        true_mask_error_cm = compute_error_cm(estimate_mask_position(true_mask, frame_info), true_center)
        detection = find_true_positive(detections, annotation)
        if detection is None:
            yield Measurement(true_mask_error_cm)
        else:
            error_cm = compute_error_cm(detection.position, true_center)
            yield Measurement(true_mask_error_cm, error_cm, compute_mask_iou(detection, true_mask))


def measure_task(task_directory: Path, memory_path: Path) -> list[Measurement]:
    task = json.loads((task_directory / "task.json").read_bytes())
    taught_names = [demonstration["name"] for demonstration in task["teach"]]
    measurements: list[Measurement] = []
    with Recognizer(memory_path) as recognizer:
        for demonstration in task["teach"]:
            frames = read_video(task_directory / demonstration["video"])
            recognizer.learn(demonstration["name"], (frame.image for frame in frames))
        for scene in task["test"]:
            for relative_path, annotations in zip(scene["frames"], scene["truth"], strict=True):
                frame_path = task_directory / relative_path
                if get_sidecar_path(frame_path, DEPTH_SUFFIX).exists():
                    measurements.extend(measure_frame(recognizer, frame_path, annotations, taught_names))
    return measurements


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", type=Path)
    task_directory = parser.parse_args().task
    with TemporaryDirectory() as directory:
        measurements = measure_task(task_directory, Path(directory, "objects.db"))

    errors_cm = [measurement.error_cm for measurement in measurements if measurement.error_cm is not None]
    mask_ious = [measurement.mask_iou for measurement in measurements if measurement.mask_iou is not None]
    summary = {
        "objects": len(measurements),
        "found": len(errors_cm),
        "median_cm": np.median(errors_cm),
        "mean_mask_iou": np.mean(mask_ious),
        "median_cm_given_true_masks": np.median([measurement.true_mask_error_cm for measurement in measurements]),
    }
    print(json.dumps({name: round(value, 3) for name, value in summary.items()}))


if __name__ == "__main__":
    main()
