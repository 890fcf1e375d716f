"""Builds templates for an episode's objects as the store does, and caches their similarity maps in its scenes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from insitu_ros.network.modules.heads import PatchEmbedding, compute_affinities
from insitu_ros.store.prototypes.template import compute_similarity_maps, fit_template
from insitu_train.detector.cache import storage
from insitu_train.detector.cache.episodes import IMAGE_KINDS, PHOTO_SCENE_INDICES, Episode, ImageKind
from insitu_train.detector.sampling import subsample_with_stride
from insitu_train.runtime import autocast_bfloat16

SIMILARITY_QUANTIZATION_SCALE = 100  # int8 levels per unit
FOLD_COUNT = 2  # scene k is in fold k % 2, and a template is never built from the fold that it is applied to

MAX_MOMENT_EPISODE_COUNT = 50
MOMENT_SCENE_INDICES = [0, 1, *PHOTO_SCENE_INDICES]  # as many clutter scenes as photos

CLOSE_VIEW_PROBABILITY = 0.85  # that an object with close views is taught from them instead of from scenes
MIN_MASK_FRACTION = 0.25  # of a patch that belongs to the object
MIN_OBJECT_PATCH_COUNT = 3  # in a teaching image
TEACHING_IMAGE_COUNTS = (1, 2, 3, 5, 8, 12, 12)


class _LabeledPatches(NamedTuple):
    embeddings: np.ndarray  # (image_count, rows, columns, 512)
    identities: np.ndarray  # (image_count, rows, columns)
    mask_fractions: np.ndarray  # (image_count, rows, columns)


@torch.no_grad()
def compute_patch_moments(head: PatchEmbedding, episodes: Sequence[Episode]) -> torch.Tensor:
    """Return the (512, 512) second-moment matrix of patch embeddings, which models the background."""
    embeddings = torch.cat(
        [
            head(episode.compute_head_inputs("scene", MOMENT_SCENE_INDICES)).flatten(0, 2)
            for episode in subsample_with_stride(episodes, MAX_MOMENT_EPISODE_COUNT)
        ]
    )
    return embeddings.T @ embeddings / len(embeddings)


@torch.no_grad()
def cache_similarity_maps(head: PatchEmbedding, patch_moments: np.ndarray, episode: Episode, seed: int) -> None:
    """Write the tensors of `episode.similarity_cache`.

    - `affinities`: (scene_count, rows, columns, 4), the cosines between neighboring patches.
    - `identities_F`: the objects that have a template for fold F.
    - `similarity_maps_F`: (fold_scene_count, object_count, 4, rows × columns) int8.
    """
    rng = np.random.default_rng(seed)
    with autocast_bfloat16():
        embeddings = {kind: head(episode.compute_head_inputs(kind)).float() for kind in IMAGE_KINDS}
    patches_by_kind = {
        kind: _LabeledPatches(
            embeddings[kind].numpy(),
            episode.get_patch_identities(kind).numpy(),
            episode.get_mask_fractions(kind).numpy(),
        )
        for kind in IMAGE_KINDS
    }
    tensors = {"affinities": compute_affinities(embeddings["scene"]).half()}
    for fold in range(FOLD_COUNT):
        templates = {}
        for identity in episode.identities:
            template = _sample_template(patches_by_kind, identity, fold, patch_moments, rng)
            if template is not None:
                templates[identity] = template
        scenes = patches_by_kind["scene"].embeddings[fold::FOLD_COUNT]
        maps = compute_similarity_maps(np.stack(list(templates.values())), scenes.reshape(-1, scenes.shape[3]))
        quantized_maps = np.rint(maps * SIMILARITY_QUANTIZATION_SCALE).clip(-127, 127).astype(np.int8)
        maps_by_scene = torch.from_numpy(quantized_maps).unflatten(2, (len(scenes), -1)).permute(2, 0, 1, 3)
        tensors[f"similarity_maps_{fold}"] = maps_by_scene
        tensors[f"identities_{fold}"] = torch.tensor(list(templates))
    storage.save_tensors(tensors, episode.get_path(storage.SIMILARITY_DIRECTORY))


def get_scene_similarity_maps(episode: Episode, scene_index: int) -> tuple[np.ndarray, torch.Tensor]:
    """Return the scene's int8 maps, (object_count, 4, rows × columns), and the identities of those objects."""
    index_in_fold, fold = divmod(scene_index, FOLD_COUNT)
    cache = episode.similarity_cache
    return cache[f"similarity_maps_{fold}"][index_in_fold].numpy(), cache[f"identities_{fold}"]


def _sample_template(
    patches_by_kind: Mapping[ImageKind, _LabeledPatches],
    identity: int,
    excluded_fold: int,
    patch_moments: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray | None:
    """Build a template from a random subset of the object's images. Return None if it has no usable image."""
    has_close_views = (patches_by_kind["view"].identities == identity).any()
    uses_close_views = has_close_views and rng.random() < CLOSE_VIEW_PROBABILITY
    patches = patches_by_kind["view" if uses_close_views else "scene"]
    is_object = (patches.identities == identity) & (patches.mask_fractions > MIN_MASK_FRACTION)
    is_usable = is_object.sum((1, 2)) >= MIN_OBJECT_PATCH_COUNT
    if not uses_close_views:
        is_usable[excluded_fold::FOLD_COUNT] = False
    if not is_usable.any():
        return None
    shuffled_indices = rng.permutation(np.flatnonzero(is_usable))
    image_indices = shuffled_indices[: rng.choice(TEACHING_IMAGE_COUNTS)]
    embeddings = patches.embeddings[image_indices]
    is_object = is_object[image_indices]
    is_background = patches.identities[image_indices] != identity
    weights = patches.mask_fractions[image_indices] / np.sqrt(is_object.sum((1, 2), keepdims=True))
    return fit_template(embeddings[is_object], weights[is_object], embeddings[is_background], patch_moments)
