"""Trains the refiner on crops around the proposal head's own proposals, so that it learns their errors."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from insitu_ros.imaging.boxes import compute_box_sizes, compute_iou
from insitu_ros.imaging.images import get_image_size
from insitu_ros.network.features import REFINER_CROP_CHANNELS, REFINER_CROP_SIZE
from insitu_ros.network.modules.refiner import Refiner
from insitu_ros.store.detection.refinement import build_refiner_inputs, compute_crop_windows, crop_image
from insitu_train.detector.cache.episodes import Episode
from insitu_train.detector.cached_recognizer import CachedFeatureRecognizer
from insitu_train.runtime import DEVICE, HAS_GPU
from insitu_train.training_loop import LossTerms, train_head

LEARNING_RATE = 6e-3
BATCH_SIZE = 192 if HAS_GPU else 64
MASK_LOSS_WEIGHT = 4
DISTRIBUTION_LOSS_WEIGHT = 0.5
BOX_LOSS_WEIGHT = 10

MIN_PROPOSAL_IOU = 0.35  # with the ground truth
BOX_JITTER_STD = 0.06  # a fraction of the box's sides; proposals are less accurate on real clutter than on renders
CROP_QUANTIZATION_SCALE = 24  # int8 levels per unit
FLIP_PROBABILITY = 0.5
COLOR_CHANNEL_COUNT = 3  # the first channels of a crop
SIDE_BIN_COUNT = REFINER_CROP_SIZE // 2  # of the predicted distribution over each box side's position


class RefinerExample(NamedTuple):
    crop: np.ndarray  # (48, 48, 5) int8
    mask: np.ndarray  # (48, 48) uint8, from 0 to 255
    box: np.ndarray  # xyxy, normalized to the crop


def collect_refiner_examples(recognizer: CachedFeatureRecognizer, episode: Episode, seed: int) -> list[RefinerExample]:
    """Return an example for each proposal that overlaps an object. About half of them have a jittered window."""
    rng = np.random.default_rng(seed)
    instance_maps = episode.read_instance_maps("scene").numpy()
    examples = []
    for scene_index, frame in enumerate(recognizer.encode_episode(episode)):
        instance_map = instance_maps[scene_index]
        normalized_boxes = episode.get_pixel_boxes(scene_index).numpy() / np.tile(get_image_size(instance_map), 2)
        ious = compute_iou(frame.proposal_boxes[:, None], episode.get_patch_boxes(scene_index))
        ious[:, ~episode.is_object_code.numpy()] = 0
        for proposal_index in np.flatnonzero(ious.max(1) > MIN_PROPOSAL_IOU):
            proposal = frame.class_agnostic_proposals[proposal_index]
            code = ious[proposal_index].argmax()
            window = compute_crop_windows(_jitter_box(proposal.normalized_box, rng))
            crop = build_refiner_inputs(frame, [proposal], window[None])[0]
            quantized_crop = np.rint(crop * CROP_QUANTIZATION_SCALE).clip(-127, 127).astype(np.int8)
            mask = crop_image(
                (instance_map == code).astype(np.uint8) * 255, window, (REFINER_CROP_SIZE, REFINER_CROP_SIZE)
            )
            box = (normalized_boxes[code] - np.tile(window[:2], 2)) / np.tile(compute_box_sizes(window), 2)
            examples.append(RefinerExample(quantized_crop, mask, box.astype(np.float32)))
    return examples


def _jitter_box(box: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    offsets = rng.normal(0, BOX_JITTER_STD, 4) * np.tile(compute_box_sizes(box), 2)
    is_jittered = rng.choice([False, True])
    return box + offsets if is_jittered else box


def train_refiner(examples: Sequence[RefinerExample], step_count: int, run_directory: Path) -> Refiner:
    torch.manual_seed(0)
    head = Refiner()
    all_crops = torch.from_numpy(np.stack([example.crop for example in examples]))
    all_masks = torch.from_numpy(np.stack([example.mask for example in examples]))
    all_boxes = torch.from_numpy(np.stack([example.box for example in examples]))
    bin_centers = (torch.arange(SIDE_BIN_COUNT, device=DEVICE) + 0.5) / SIDE_BIN_COUNT

    def sample_batch(rng: np.random.Generator) -> tuple[Tensor, Tensor, Tensor]:
        indices = rng.integers(len(examples), size=BATCH_SIZE)
        return _augment_batch(all_crops[indices], all_masks[indices], all_boxes[indices], rng)

    def compute_losses(crops: Tensor, masks: Tensor, boxes: Tensor) -> LossTerms:
        outputs = head(crops / CROP_QUANTIZATION_SCALE)
        boxes = boxes.clamp(bin_centers[0], bin_centers[-1])
        log_probabilities = outputs["sides"].float().log_softmax(2)
        # As in the distribution focal loss, the target interpolates linearly between the two nearest bins.
        target_probabilities = (1 - (boxes[..., None] - bin_centers).abs() * SIDE_BIN_COUNT).clamp(min=0)
        mask_loss = functional.binary_cross_entropy_with_logits(outputs["mask"].float(), masks / 255)
        distribution_loss = -(target_probabilities * log_probabilities).sum(2).mean()
        predicted_boxes = (log_probabilities.exp() * bin_centers).sum(2)
        return {
            "mask": MASK_LOSS_WEIGHT * mask_loss,
            "side_distribution": DISTRIBUTION_LOSS_WEIGHT * distribution_loss,
            "box": BOX_LOSS_WEIGHT * (predicted_boxes - boxes).abs().mean(),
        }

    train_head(head, sample_batch, compute_losses, step_count, LEARNING_RATE, run_directory)
    return head


def _augment_batch(
    crops: Tensor, masks: Tensor, boxes: Tensor, rng: np.random.Generator
) -> tuple[Tensor, Tensor, Tensor]:
    """Flip the whole batch horizontally at random, and permute its color channels."""
    if rng.random() < FLIP_PROBABILITY:
        crops = crops.flip(2)
        masks = masks.flip(2)
        left, top, right, bottom = boxes.unbind(1)
        boxes = torch.stack([1 - right, top, 1 - left, bottom], 1)
    channel_order = [*rng.permutation(COLOR_CHANNEL_COUNT), *range(COLOR_CHANNEL_COUNT, REFINER_CROP_CHANNELS)]
    return crops[..., channel_order], masks, boxes
