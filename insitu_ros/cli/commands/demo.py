"""`insitu demo`: teaching, detection and forgetting through the real nodes, checked against simulated ground truth."""

import time
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from insitu_ros.cli.commands.demo_environment import DemoEnvironment
from insitu_ros.cli.options import get_setting_overrides
from insitu_ros.cli.tables import format_table
from insitu_ros.errors import BadInput, InsituError
from insitu_ros.evaluation.annotations import Annotation
from insitu_ros.evaluation.average_precision import ImageResult, Prediction
from insitu_ros.evaluation.metrics import compute_report
from insitu_ros.imaging.drawing import draw_detections, draw_label
from insitu_ros.io.open_source import open_source
from insitu_ros.io.writers import Recording, write_photo
from insitu_ros.simulation.renderer import Shot
from insitu_ros.simulation.scenes import OBJECTS, Clutter, Demonstration

TAUGHT_NAMES = OBJECTS[:3]
SCENE_NAMES = OBJECTS[:5]
FPS = 15
PHOTO_FPS = 1  # for a --source of photos, which have no frame rate
DEMONSTRATION_SECONDS = 3
SECONDS_BEFORE_FORGETTING = 6
SECONDS_AFTER_FORGETTING = 3
WARMUP_FRAME_COUNT = FPS // 2  # not scored, since a track takes several frames to gain or lose a name
MIN_PRECISION_AND_RECALL = 0.8  # for each taught object
CAPTION_MARGIN_PIXELS = 12
CAPTION_SCALE = 1.3
SWEEP_SECONDS = 5.0  # of one camera sweep in the live demo
SWEEP_AMPLITUDE_SECONDS = 0.8  # a sweep covers the scene times from minus this to plus this


def run_demo(args: Namespace) -> None:
    if args.live:
        args.runs_until_interrupted = True
        _run_live_demo(args)
    elif args.source:
        raise BadInput("--source requires --live: the scripted demo needs the simulation's ground truth.")
    else:
        _run_scripted_demo(args)


def render_camera_sweep() -> Iterator[np.ndarray]:
    """Return an endless stream of BGR images from a camera that sweeps back and forth over the scene."""
    scene = Clutter(SCENE_NAMES)
    phases = np.linspace(0, np.pi, round(SWEEP_SECONDS * FPS))
    return _loop_forward_and_backward([scene.shoot(-SWEEP_AMPLITUDE_SECONDS * np.cos(phase)).image for phase in phases])


def _run_scripted_demo(args: Namespace) -> None:
    video = Recording(args.output, FPS)
    still_path = args.output.with_suffix(".jpg")
    # Rendered before the nodes start, since they warn about a camera that publishes nothing.
    clips = {
        name: [shot.image for shot in Demonstration(name).film(DEMONSTRATION_SECONDS, FPS)] for name in TAUGHT_NAMES
    }
    with video, _start_environment(args) as environment:
        for name, images in clips.items():
            _teach_object(environment, video, name, images)
        failures = _check_recognition(environment, video, still_path)
    print(f"\nWrote {args.output} and {still_path}.")
    if failures:
        raise InsituError(f"Recognition failed: {'; '.join(failures)}.")
    print("Recognition worked. Now teach something yourself: insitu demo --live")


def _start_environment(args: Namespace) -> DemoEnvironment:
    print(
        "Starting the nodes. The first start downloads and compiles the model, which takes a minute or two.", flush=True
    )
    return DemoEnvironment(get_setting_overrides(args))


def _teach_object(environment: DemoEnvironment, video: Recording, name: str, images: list[np.ndarray]) -> None:
    environment.process_frame(images[0], time.time())  # flushes the previous object's frames from the pipeline
    with environment.stream_images(_loop_forward_and_backward(images), FPS):
        print(environment.client.learn(name).message, flush=True)
    for image in images:
        video.write(_draw_caption(image, f'Teaching "{name}"'))


def _check_recognition(environment: DemoEnvironment, video: Recording, still_path: Path) -> list[str]:
    """Track the taught objects in clutter, before and after one is forgotten. Return a message for each failure."""
    shots = Clutter(SCENE_NAMES).film(SECONDS_BEFORE_FORGETTING + SECONDS_AFTER_FORGETTING, FPS)
    start_stamp = time.time()

    print(f"\nLooking for them among {len(SCENE_NAMES) - len(TAUGHT_NAMES)} objects that were never taught.")
    first_shots = islice(shots, SECONDS_BEFORE_FORGETTING * FPS)
    results, annotated_images = _track_objects(environment, video, first_shots, start_stamp, "Found in clutter")
    write_photo(still_path, annotated_images[len(annotated_images) // 2])
    failures = _report_accuracy(results, TAUGHT_NAMES)

    forgotten_name, *remaining_names = TAUGHT_NAMES
    environment.client.forget(forgotten_name)
    print(f'\nForgot "{forgotten_name}".')
    results, _ = _track_objects(environment, video, shots, start_stamp, f'After forgetting "{forgotten_name}"')
    failures += _report_accuracy(results, remaining_names)
    if any(prediction.name == forgotten_name for result in results for prediction in result.predictions):
        failures.append(f'"{forgotten_name}" was still named after it was forgotten')
    return failures


def _track_objects(
    environment: DemoEnvironment, video: Recording, shots: Iterable[Shot], start_stamp: float, caption: str
) -> tuple[list[ImageResult], list[np.ndarray]]:
    """Return the results of the frames after the warm-up, and the annotated BGR images of all frames."""
    results = []
    annotated_images = []
    for shot in shots:
        detections = environment.process_frame(shot.image, start_stamp + shot.stamp)
        ground_truth = [Annotation(instance.name, instance.box) for instance in shot.ground_truth]
        predictions = [
            Prediction(detection.name, detection.score, detection.box) for detection in detections if detection.name
        ]
        results.append(ImageResult(ground_truth, predictions))
        annotated_image = draw_detections(shot.image, detections)
        annotated_images.append(annotated_image)
        video.write(_draw_caption(annotated_image, caption))
    return results[WARMUP_FRAME_COUNT:], annotated_images


def _report_accuracy(results: list[ImageResult], names: Sequence[str]) -> list[str]:
    """Print each object's recall and precision, and return a message for each object that is below the minimum."""
    report = compute_report(results, names, (), min_score=0.0)  # the nodes have already applied their threshold
    rows = []
    failures = []
    for name, metrics in report.objects.items():
        recall = metrics.recall or 0.0
        precision = metrics.precision or 0.0
        rows.append((name, f"{recall:.0%}", f"{precision:.0%}"))
        if min(recall, precision) < MIN_PRECISION_AND_RECALL:
            failures.append(f'the precision or recall of "{name}" is below {MIN_PRECISION_AND_RECALL:.0%}')
    print(format_table(("OBJECT", "RECALL", "PRECISION"), rows), flush=True)
    return failures


def _draw_caption(image: np.ndarray, text: str) -> np.ndarray:
    """Return a copy with `text` in its bottom-left corner."""
    captioned_image = image.copy()
    origin = (CAPTION_MARGIN_PIXELS, image.shape[0] - CAPTION_MARGIN_PIXELS)
    draw_label(captioned_image, text, origin, scale=CAPTION_SCALE)
    return captioned_image


def _run_live_demo(args: Namespace) -> None:
    from insitu_ros.console.server import run_server  # here, since the scripted demo needs no web server

    images, fps = _open_looped_source(args.source) if args.source else (render_camera_sweep(), FPS)
    with _start_environment(args) as environment, environment.stream_images(images, fps):
        print("What you teach here is deleted at exit, unless you export it from the page.")
        run_server(environment.client, args.host, args.port)


def _open_looped_source(source_name: str) -> tuple[Iterator[np.ndarray], float]:
    """Return an endless stream of the source's BGR images, and its frame rate."""
    first_pass = open_source(source_name)  # opened here, so that a bad source fails before the nodes start

    def read_images() -> Iterator[np.ndarray]:
        source = first_pass
        while True:
            for frame in source:
                yield frame.image
            source = open_source(source_name)

    return read_images(), first_pass.fps or PHOTO_FPS


def _loop_forward_and_backward(images: list[np.ndarray]) -> Iterator[np.ndarray]:
    """Repeat a clip without a cut between its last and first frames."""
    return cycle([*images, *reversed(images)])
