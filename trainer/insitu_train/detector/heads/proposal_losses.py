"""The losses of a proposal map, whose channels `insitu_ros.network.features` describes."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from insitu_ros.network.features import DISTANCE_CHANNELS, IOU_CHANNEL, MASK_CHANNELS, PATCH_SIZE
from insitu_train.rendering.instance_codes import CODE_COUNT
from insitu_train.training_loop import LossTerms

MIN_POSITIVE_MASK_FRACTION = 0.1  # of a patch that must predict its instance's box
AREA_BALANCING_EXPONENT = 0.7  # at 1, small and large instances would have the same total weight
MAX_LOG_DISTANCE = 4.5  # about 90 patches; bounds the exponential early in training
UNION_EPSILON = 1e-6

BOX_LOSS_WEIGHT = 2
LOG_DISTANCE_LOSS_WEIGHT = 0.5  # relative to the IoU term of the box loss
POSITIVE_IOU_WEIGHT = 2
NEGATIVE_IOU_WEIGHT = 0.5
MIN_NEGATIVE_FOCAL_WEIGHT = 0.04  # a negative's weight grows with its predicted IoU, as in the focal loss
MASK_LOSS_WEIGHT = 2
DISTANT_MASK_WEIGHT = 0.1  # of the patches that are not adjacent to an instance
MASK_NORMALIZER_OFFSET = 10  # patches; bounds the loss of a batch with few instances


class ProposalTargets(NamedTuple):
    patch_codes: Tensor  # (image_count, rows, columns): each patch's instance code
    mask_fractions: Tensor  # (image_count, rows, columns): the fraction of the patch that this instance covers
    quarter_masks: Tensor  # (image_count, rows, columns, 4): the same for each quarter of the patch
    boxes: Tensor  # (image_count, 256, 4): each code's box, as xyxy in pixels
    negative_weights: Tensor  # the confidence that a patch without a label is background; broadcast over patches


def compute_proposal_losses(proposal_map: Tensor, targets: ProposalTargets) -> LossTerms:
    """Return the `iou`, `box` and `mask` losses of `proposal_map`, (image_count, rows, columns, 9)."""
    proposal_map = proposal_map.float()
    positives = (targets.mask_fractions > MIN_POSITIVE_MASK_FRACTION).nonzero().unbind(1)
    images, rows, columns = positives
    instance_indices = images * CODE_COUNT + targets.patch_codes[positives]
    instance_boxes = targets.boxes.flatten(0, 1) / PATCH_SIZE

    fractions = targets.mask_fractions[positives]
    instance_areas = fractions.new_zeros(len(instance_boxes)).index_add(0, instance_indices, fractions)
    weights = fractions / (instance_areas[instance_indices] + 1) ** AREA_BALANCING_EXPONENT
    normalizer = weights.sum() + 1

    patch_centers = torch.stack([columns, rows], 1) + 0.5
    boxes = instance_boxes[instance_indices]
    target_distances = torch.cat([patch_centers - boxes[:, :2], boxes[:, 2:] - patch_centers], 1)
    log_distances = proposal_map[positives][:, DISTANCE_CHANNELS]
    predicted_distances = log_distances.clamp(max=MAX_LOG_DISTANCE).exp() - 1
    ious = _compute_iou(target_distances, predicted_distances)
    box_losses = 1 - ious + LOG_DISTANCE_LOSS_WEIGHT * (log_distances - target_distances.log1p()).abs().mean(1)

    iou_logits = proposal_map[..., IOU_CHANNEL]
    iou_targets = torch.zeros_like(targets.mask_fractions).index_put(positives, ious.detach())
    focal_weights = MIN_NEGATIVE_FOCAL_WEIGHT + iou_logits.detach().sigmoid()
    iou_weights = targets.negative_weights * focal_weights * NEGATIVE_IOU_WEIGHT
    iou_weights = iou_weights.index_put(positives, POSITIVE_IOU_WEIGHT * weights)
    iou_losses = functional.binary_cross_entropy_with_logits(iou_logits, iou_targets, reduction="none")
    return {
        "iou": (iou_losses * iou_weights).sum() / normalizer,
        "box": BOX_LOSS_WEIGHT * (box_losses * weights).sum() / normalizer,
        "mask": _compute_mask_loss(proposal_map[..., MASK_CHANNELS], targets),
    }


def _compute_mask_loss(mask_logits: Tensor, targets: ProposalTargets) -> Tensor:
    dilated_fractions = functional.max_pool2d(targets.mask_fractions[:, None], kernel_size=3, stride=1, padding=1)
    is_near_instance = dilated_fractions[:, 0] > 0
    weights = is_near_instance.float() + DISTANT_MASK_WEIGHT * targets.negative_weights
    losses = functional.binary_cross_entropy_with_logits(mask_logits, targets.quarter_masks, reduction="none").mean(3)
    return MASK_LOSS_WEIGHT * (losses * weights).sum() / (is_near_instance.sum() + MASK_NORMALIZER_OFFSET)


def _compute_iou(first_distances: Tensor, second_distances: Tensor) -> Tensor:
    """Each row has the distances from one common point to the left, top, right and bottom of a box."""
    intersections = _compute_areas(torch.minimum(first_distances, second_distances))
    unions = _compute_areas(first_distances) + _compute_areas(second_distances) - intersections
    return intersections / (unions + UNION_EPSILON)


def _compute_areas(side_distances: Tensor) -> Tensor:
    return (side_distances[:, :2] + side_distances[:, 2:]).clamp(min=0).prod(1)
