"""Fits the parts of the frozen backbone that depend on data: detail probe, channel statistics and int8 ranges."""

from collections.abc import Sequence

import torch
from sklearn.linear_model import Ridge
from torch import Tensor

from insitu_ros.network.download import get_backbone_path
from insitu_ros.network.features import PATCH_SIZE
from insitu_ros.network.modules.backbone import TokenMergingBackbone, compute_detail_features, group_tokens
from insitu_train.detector.cache.episodes import Episode
from insitu_train.detector.cache.patch_labels import count_code_pixels
from insitu_train.detector.cache.storage import Tensors
from insitu_train.detector.quantization import measure_activation_ranges
from insitu_train.detector.sampling import subsample_with_stride
from insitu_train.rendering.instance_codes import BACKGROUND_CODE
from insitu_train.rendering.render import CLUTTER_SCENE_COUNT

# The prefixes of the results' names in a checkpoint.
WEIGHT_PREFIX = "backbone."
RANGE_PREFIX = "range.backbone."

MAX_PROBE_EPISODE_COUNT = 20
STATISTICS_EPISODE_COUNT = 10  # the first of those
# One clutter scene, one demonstration, and the two photos that end an episode.
STATISTICS_SCENE_INDICES = [0, CLUTTER_SCENE_COUNT + 1, -4, -1]
PROBE_SCENE_INDICES = [0, 1, CLUTTER_SCENE_COUNT + 1, -4, -1]
MEASUREMENT_STD = 10  # keeps the raw tokens inside the backbone's clamp while their statistics are measured

RIDGE_PENALTY = 300
GROUP_PIXEL_COUNT = 4 * PATCH_SIZE**2  # of a 2×2 token group
SMALL_OBJECT_SIDE_GROUPS = 2.5  # an object up to this size has the highest target
AREA_EPSILON = 1e-3
MIN_OBJECT_FRACTION = 0.05  # of a group that contains the object
MIN_INTERIOR_FRACTION = 0.9  # of a group that is not on the object's boundary
PHOTO_WEIGHT_REDUCTION = 0.9  # photos contain objects without a label


def load_pretrained_backbone() -> TokenMergingBackbone:
    backbone = TokenMergingBackbone().requires_grad_(False)
    backbone.dinov2.load_pretrained(get_backbone_path())
    return backbone


def fit_backbone_statistics(episodes: Sequence[Episode]) -> Tensors:
    """Return the fitted tensors under their checkpoint names."""
    episodes = subsample_with_stride(episodes, MAX_PROBE_EPISODE_COUNT)
    backbone = load_pretrained_backbone()
    backbone.detail_probe.weight.copy_(_fit_detail_probe(backbone, episodes))

    images = []
    for episode in episodes[:STATISTICS_EPISODE_COUNT]:
        images += [*episode.read_images("scene")[STATISTICS_SCENE_INDICES], episode.read_images("view")[0]]
    backbone.std.fill_(MEASUREMENT_STD)
    tokens = MEASUREMENT_STD * torch.cat([backbone(image[None])["tokens"][0] for image in images])
    weights = {"mean": tokens.mean(0), "std": tokens.std(0), "detail_probe.weight": backbone.detail_probe.weight}
    ranges = measure_activation_ranges(backbone, images)
    return {
        **{WEIGHT_PREFIX + name: tensor for name, tensor in weights.items()},
        **{RANGE_PREFIX + name: torch.from_numpy(bounds) for name, bounds in ranges.items()},
    }


def _fit_detail_probe(backbone: TokenMergingBackbone, episodes: Sequence[Episode]) -> Tensor:
    """Fit a ridge regression that predicts which token groups to leave unmerged."""
    features = []
    targets = []
    sample_weights = []
    for episode in episodes:
        images = episode.read_images("scene")[PROBE_SCENE_INDICES]
        instance_maps = episode.read_instance_maps("scene")[PROBE_SCENE_INDICES]
        for image, instance_map in zip(images, instance_maps, strict=True):
            _, token_groups = backbone.run_early_blocks(image[None])
            features.append(compute_detail_features(token_groups)[0])
            code_fractions = group_tokens(count_code_pixels(instance_map[None])).sum(2)[0] / GROUP_PIXEL_COUNT
            targets.append(_compute_detail_targets(code_fractions[:, episode.is_object_code]))
            sample_weights.append(1 - PHOTO_WEIGHT_REDUCTION * code_fractions[:, BACKGROUND_CODE])
    regression = Ridge(RIDGE_PENALTY).fit(torch.cat(features), torch.cat(targets), torch.cat(sample_weights))
    return torch.from_numpy(regression.coef_)


def _compute_detail_targets(object_fractions: Tensor) -> Tensor:
    """From (group_count, object_count), return values in [0, 1] that are high on small objects and on boundaries."""
    object_sides = (object_fractions.sum(0) + AREA_EPSILON).sqrt()
    interior_targets = (SMALL_OBJECT_SIDE_GROUPS / object_sides).clamp(max=1)
    targets = torch.where(object_fractions < MIN_INTERIOR_FRACTION, interior_targets.sqrt(), interior_targets)
    return torch.where(object_fractions > MIN_OBJECT_FRACTION, targets, 0).amax(1)
