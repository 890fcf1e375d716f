"""The detector recipe. Most tests share one small end-to-end run on simulated scans and photos."""

import builtins
import json

import cv2
import numpy as np
import pytest
import torch
import trimesh
from safetensors.numpy import load_file
from threadpoolctl import threadpool_limits
from torch.nn import functional

from insitu_ros.errors import BadInput
from insitu_ros.imaging.boxes import compute_iou, xywh_to_xyxy
from insitu_ros.network.checkpoint import WEIGHTS_FILE_NAME, Checkpoint
from insitu_ros.network.modules.encoder_network import build_head
from insitu_ros.network.modules.global_embedding import GlobalEmbedding
from insitu_ros.network.modules.heads import PatchEmbedding
from insitu_ros.recognizer import Recognizer
from insitu_ros.simulation.scenes import OBJECTS, Clutter, Demonstration
from insitu_train import runtime
from insitu_train.cli import main
from insitu_train.detector.cache.episodes import list_episodes
from insitu_train.detector.cache.single_object_sets import compute_set_inputs, list_set_paths
from insitu_train.detector.cached_recognizer import CachedFeatureRecognizer
from insitu_train.detector.clustering_baselines import generate_finch_partitions
from insitu_train.detector.heads import proposal_batches, refiner
from insitu_train.detector.heads.centroid_loss import NEGATIVE_LOGIT_OFFSET, compute_centroid_loss
from insitu_train.detector.pipeline import build_model
from insitu_train.rendering import render
from insitu_train.rendering.instance_codes import NO_IDENTITY

IMAGE_SIZE = (320, 240)
TAUGHT_NAMES = OBJECTS[:2]


def test_centroid_loss_equals_its_definition():
    torch.manual_seed(0)
    embeddings = functional.normalize(torch.randn(14, 5))
    identities = torch.tensor([0, 0, 0, 4, 4, 4, 4, 7, 7, 9, NO_IDENTITY, NO_IDENTITY, 0, 7])
    image_ids = torch.arange(14) % 3
    temperature = 0.5

    def compute_exp_logit(sample_index, is_in_centroid):
        centroid = functional.normalize(embeddings[is_in_centroid].sum(0), dim=0)
        return np.exp(float(embeddings[sample_index] @ centroid) / temperature)

    anchor_losses = []
    for anchor_index, identity in enumerate(identities.tolist()):
        is_same_object = identities == identity
        is_positive = is_same_object & (image_ids != image_ids[anchor_index])
        if identity == NO_IDENTITY or not is_positive.any():
            continue
        positive = compute_exp_logit(anchor_index, is_positive)
        other_centroids = sum(
            compute_exp_logit(anchor_index, identities == other) for other in {0, 4, 7, 9} - {identity}
        )
        other_samples = sum(compute_exp_logit(index, is_same_object) for index in np.flatnonzero(~is_same_object))
        other_samples *= np.exp(-NEGATIVE_LOGIT_OFFSET)
        anchor_losses.append(np.log1p(other_centroids / positive) + np.log1p(other_samples / positive))

    loss = compute_centroid_loss(embeddings, identities, image_ids, temperature)
    assert loss.item() == pytest.approx(np.mean(anchor_losses), rel=1e-4)


def test_finch_merges_first_neighbors_at_each_level():
    angles = np.array([0, 0.01, 0.2, 0.21, 2, 2.01, 2.2, 2.21])
    vectors = np.column_stack([np.cos(angles), np.sin(angles)])
    partitions = [partition.tolist() for partition in generate_finch_partitions(vectors)]
    assert partitions == [[0, 0, 1, 1, 2, 2, 3, 3], [0] * 4 + [1] * 4, [0] * 8]


def test_data_directory_without_scans_is_rejected(tmp_path):
    with pytest.raises(BadInput, match="no subdirectory scans"):
        build_model(tmp_path, tmp_path / "work", tmp_path / "model", episode_count=2, step_count=120)


def write_training_data(data_directory):
    """Write simulated clutter as photos, and spheres with those textures as scans: enough to hold one of each out."""
    sphere = trimesh.creation.icosphere(2)
    sphere.visual = trimesh.visual.TextureVisuals(uv=sphere.vertices[:, :2] / 2 + 0.5)
    photo_directory = data_directory / "photos"
    photo_directory.mkdir(parents=True)
    boxes_by_name = {}
    for index in range(render.HOLDOUT_PERIOD):
        shot = Clutter(OBJECTS[index:], size=IMAGE_SIZE, seed=index).shoot(index)
        cv2.imwrite(str(photo_directory / f"{index}.jpg"), shot.image)
        boxes_by_name[f"{index}.jpg"] = [instance.box for instance in shot.ground_truth]
        scan_directory = data_directory / "scans" / str(index)
        scan_directory.mkdir(parents=True)
        (scan_directory / "mesh.obj").write_text(trimesh.exchange.obj.export_obj(sphere))
        cv2.imwrite(str(scan_directory / "texture.jpg"), shot.image)
    (photo_directory / "boxes.json").write_text(json.dumps(boxes_by_name))


def run_small_recipe(root):
    """Run `insitu-train recipe` on `root/data`, writing `root/work` and `root/model`."""
    # The jobs run in this process, since workers would not see the patched sizes. Like a worker, it uses one thread.
    with pytest.MonkeyPatch.context() as monkeypatch, threadpool_limits(1):
        monkeypatch.setattr(runtime, "_get_process_pool", lambda: builtins)
        monkeypatch.setattr(render, "SCENE_SIZE", (168, 112))
        monkeypatch.setattr(render, "VIEW_SIZE", (112, 112))
        monkeypatch.setattr(render, "VIEWS_PER_OBJECT", 2)
        monkeypatch.setattr(render, "SINGLE_OBJECT_IMAGE_SIDE", 112)
        monkeypatch.setattr(render, "OBJECTS_PER_SET", 4)
        monkeypatch.setattr(proposal_batches, "SCENES_PER_BATCH", 6)
        monkeypatch.setattr(refiner, "BATCH_SIZE", 16)
        directories = [str(root / "data"), f"--work={root / 'work'}", f"--output={root / 'model'}"]
        assert main(["recipe", *directories, "--episodes=2", "--steps=120"]) == 0


@pytest.fixture(scope="module")
def recipe_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("recipe")
    write_training_data(root / "data")
    run_small_recipe(root)
    return root


@pytest.fixture(scope="module")
def cached_recognizer(recipe_root):
    return CachedFeatureRecognizer(recipe_root / "model")


@pytest.fixture(scope="module")
def recognizer(recipe_root):
    """The product with the trained model, taught `TAUGHT_NAMES`."""
    with Recognizer(recipe_root / "objects.db", model=recipe_root / "model", quality="fast") as recognizer:
        for name in TAUGHT_NAMES:
            shots = list(Demonstration(name, held=False, size=IMAGE_SIZE).film(seconds=3, fps=1))
            recognizer.learn(name, [shot.image for shot in shots], [shot.ground_truth[0].box for shot in shots])
        yield recognizer


def test_model_has_the_stored_keys_of_the_shipped_model(recipe_root):
    def read_layout(model_directory):
        arrays = load_file(model_directory / WEIGHTS_FILE_NAME)
        return {key: (array.shape, array.dtype) for key, array in arrays.items()}

    assert read_layout(recipe_root / "model") == read_layout(Checkpoint.read().directory)


def test_model_detects_taught_objects_in_new_scenes(recognizer):
    """The small run learns only objects that span a few patches, hence the padding. Its scores are not calibrated."""
    x_padding, y_padding = IMAGE_SIZE
    ious = []
    for seed in (10, 11, 12):
        shot = Clutter(OBJECTS[:4], size=IMAGE_SIZE, seed=seed).shoot(seed - 10)
        image = np.pad(shot.image, ((y_padding, y_padding), (x_padding, x_padding), (0, 0)), constant_values=128)
        offset = np.tile([x_padding, y_padding], 2)
        expected_boxes = {instance.name: xywh_to_xyxy(instance.box) + offset for instance in shot.ground_truth}
        detections = recognizer.detect(image, min_score=0.0)
        for name in TAUGHT_NAMES:
            named_detections = [detection for detection in detections if detection.name == name]
            assert named_detections, f"No detection of {name!r} in the scene with seed {seed}"
            best_detection = max(named_detections, key=lambda detection: detection.score)
            ious.append(compute_iou(xywh_to_xyxy(best_detection.box), expected_boxes[name]))
    assert np.median(ious) > 0.5, ious


def test_model_classifies_whole_frames(recipe_root):
    """Without boxes, the global embeddings are of whole frames, like the queries."""
    images = {name: Demonstration(name, held=False, size=IMAGE_SIZE).shoot(0).image for name in TAUGHT_NAMES}
    with Recognizer(recipe_root / "whole_frames.db", model=recipe_root / "model", quality="fast") as recognizer:
        for name, image in images.items():
            recognizer.learn(name, [image])
        for name, image in images.items():
            assert recognizer.classify(image, min_score=0.0).name == name


@torch.no_grad()
def test_training_lowers_the_loss_of_the_patch_embedding(recipe_root, cached_recognizer):
    """`detect` cannot show this, because the whitened dimensions alone separate a few objects."""
    episode = list_episodes(recipe_root / "work", "train")[0]
    inputs = episode.compute_head_inputs("scene").flatten(0, 2)
    identities = episode.get_patch_identities("scene")
    image_ids = torch.arange(episode.scene_count)[:, None, None].expand_as(identities)

    def compute_loss(head):
        return compute_centroid_loss(head.embed_trained(inputs), identities.flatten(), image_ids.flatten()).item()

    torch.manual_seed(0)
    assert compute_loss(cached_recognizer.network.patch_embedding) < 0.8 * compute_loss(PatchEmbedding())


@torch.no_grad()
def test_training_lowers_the_losses_of_the_global_embedding(recipe_root, cached_recognizer):
    [set_path] = list_set_paths(recipe_root / "work", "train")
    image_set = {key: torch.from_numpy(array) for key, array in load_file(set_path).items()}
    cls_tokens, patch_inputs = compute_set_inputs(image_set)
    trained_head = cached_recognizer.network.global_embedding
    pooled_features = trained_head.pool_features(cls_tokens, patch_inputs)

    def compute_attention_loss(head):
        logits = head.compute_attention_logits(patch_inputs)
        return functional.binary_cross_entropy_with_logits(logits, image_set["mask_fractions"]).item()

    def compute_projection_loss(head):
        embeddings = functional.normalize(head.linear(pooled_features))
        return compute_centroid_loss(embeddings, image_set["identities"], torch.arange(len(embeddings))).item()

    torch.manual_seed(0)
    untrained_head = GlobalEmbedding()
    assert compute_attention_loss(trained_head) < 0.8 * compute_attention_loss(untrained_head)
    assert compute_projection_loss(trained_head) < 0.8 * compute_projection_loss(untrained_head)


@torch.no_grad()
def test_proposals_and_refined_masks_overlap_held_out_objects(recipe_root, cached_recognizer):
    """`detect` cannot show the refiner's training, because it keeps the proposal's box if the refined one collapses."""
    [episode] = list_episodes(recipe_root / "work", "test")
    examples = refiner.collect_refiner_examples(cached_recognizer, episode, seed=0)
    assert len(examples) > episode.scene_count, "Too few proposals overlap an object"
    crops = torch.from_numpy(np.stack([example.crop for example in examples])) / refiner.CROP_QUANTIZATION_SCALE
    expected_masks = np.stack([example.mask for example in examples]) > 127
    masks = build_head(cached_recognizer.checkpoint, "refiner")(crops)["mask"].numpy() > 0
    assert (masks & expected_masks).sum() / (masks | expected_masks).sum() > 0.4  # an untrained refiner has 0.2


def test_report_has_whole_frame_accuracy_above_chance(recipe_root):
    report = json.loads((recipe_root / "work" / "report.json").read_text())
    assert report["whole-frame top-1 accuracy"]["within-class whitening, renders"] > 40


def test_second_run_reuses_every_stage(recipe_root):
    def get_modification_times():
        paths = (recipe_root / "work").rglob("*.safetensors")
        return {path: path.stat().st_mtime_ns for path in paths if path.parent.name != "uncalibrated"}

    weights_path = recipe_root / "model" / WEIGHTS_FILE_NAME
    expected_times = get_modification_times()
    expected_weights = weights_path.read_bytes()
    weights_path.unlink()
    run_small_recipe(recipe_root)
    assert get_modification_times() == expected_times
    assert weights_path.read_bytes() == expected_weights
