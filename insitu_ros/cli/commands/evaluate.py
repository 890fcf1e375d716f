"""`insitu eval`."""

import json
from argparse import Namespace
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from tqdm import tqdm

from insitu_ros.cli.evaluation_report import format_name_list, format_report
from insitu_ros.cli.loading import open_existing_database, open_recognizer
from insitu_ros.cli.options import build_config
from insitu_ros.errors import BadInput
from insitu_ros.evaluation.annotations import AnnotatedImage, normalize_label
from insitu_ros.evaluation.average_precision import WHOLE_IMAGE_BOX, ImageResult, Prediction
from insitu_ros.evaluation.datasets import read_annotated_image, read_labels
from insitu_ros.evaluation.metrics import compute_report

if TYPE_CHECKING:
    from insitu_ros.recognizer import Recognizer


def run_eval(args: Namespace) -> None:
    with open_existing_database(args) as database:
        entries = database.list_entries()
    taught_names = [entry.name for entry in entries if entry.kind == "taught"]
    discovered_names = {entry.name for entry in entries if entry.kind == "discovered"}

    annotated_images = read_labels(args.labels, args.images)
    labels = {annotation.name for image in annotated_images for annotation in image.objects}
    name_by_label = _map_labels_to_names(labels, taught_names, args.alias)
    if not discovered_names and set(name_by_label.values()).isdisjoint(taught_names):
        raise BadInput(
            f"No label is the name of a taught object. Labels: {format_name_list(sorted(labels))}. "
            f"Taught: {format_name_list(taught_names)}. Map them with --alias LABEL=NAME."
        )

    results = []
    with open_recognizer(args) as recognizer:
        for image in tqdm(annotated_images, desc="Evaluating", leave=False, unit=" images", disable=None):
            ground_truth = [replace(annotation, name=name_by_label[annotation.name]) for annotation in image.objects]
            results.append(ImageResult(ground_truth, _predict_objects(recognizer, image)))
    min_score = build_config(args).min_score
    report = compute_report(results, taught_names, discovered_names, min_score)
    print(json.dumps(asdict(report)) if args.json else format_report(report, min_score))


def _map_labels_to_names(labels: set[str], taught_names: list[str], aliases: list[tuple[str, str]]) -> dict[str, str]:
    """Return each label's name in the memory. A label that matches no taught object maps to itself."""
    taught_name_by_key = {normalize_label(name): name for name in taught_names}
    name_by_label = {label: taught_name_by_key.get(label, label) for label in labels}
    for label, name in aliases:
        label_key = normalize_label(label)
        name_key = normalize_label(name)
        if label_key not in labels:
            raise BadInput(f'There is no label "{label}". The labels are {format_name_list(sorted(labels))}.')
        if name_key not in taught_name_by_key:
            raise BadInput(f'There is no taught object "{name}". The objects are {format_name_list(taught_names)}.')
        name_by_label[label_key] = taught_name_by_key[name_key]
    return name_by_label


def _predict_objects(recognizer: "Recognizer", annotated_image: AnnotatedImage) -> list[Prediction]:
    """Return the named detections at every score, which average precision needs."""
    image = read_annotated_image(annotated_image)
    is_classification = any(annotation.box is None for annotation in annotated_image.objects)
    if is_classification:
        detections = [recognizer.classify(image, min_score=0.0)]
    else:
        detections = recognizer.detect(image, min_score=0.0)
    return [
        Prediction(
            detection.name,
            detection.score,
            WHOLE_IMAGE_BOX if is_classification else detection.box,
            detection.runner_up,
            detection.runner_up_score,
        )
        for detection in detections
        if detection.name
    ]
