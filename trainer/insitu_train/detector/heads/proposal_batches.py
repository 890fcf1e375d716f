"""Samples the batches of the proposal head and the locator. A query is one taught object in one scene."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from insitu_ros.store.prototypes.template import DISCRIMINANT_CHANNEL, append_competitor_margins
from insitu_train.detector.cache.episodes import Episode
from insitu_train.detector.cache.similarity_maps import SIMILARITY_QUANTIZATION_SCALE, get_scene_similarity_maps
from insitu_train.runtime import HAS_GPU

SCENES_PER_BATCH = 32 if HAS_GPU else 8
MAX_POSITIVE_QUERY_COUNT = 4  # per scene, of objects that are present
NEGATIVE_QUERY_COUNT = 2  # per scene, of the absent objects with the highest responses
EMPTY_SCENE_NEGATIVE_QUERY_COUNT = 1
HARD_NEGATIVE_NOISE_STD = 0.08  # varies which absent objects are selected
EXCLUDED_RESPONSE = -9  # below any similarity

# Real objects match their demonstrations less strongly and less evenly than renders do.
SIMILARITY_GAIN_RANGE = (0.65, 1.08)
GAIN_NOISE_GRID_SHAPE = (8, 11)
MAX_GAIN_NOISE_STD = 0.18

COMPETITOR_FRACTIONS = (0, 0.2, 0.6, 1)  # of the other taught objects, to simulate memories of several sizes
SINGLE_OBJECT_MEMORY_PROBABILITY = 0.2


class ProposalBatch(NamedTuple):
    """The tokens are left out, because they are too large to pass between processes."""

    # One row per scene.
    episode_indices: Tensor
    scene_indices: Tensor
    color_histograms: Tensor
    affinities: Tensor
    cell_codes: Tensor
    boxes: Tensor
    patch_codes: Tensor
    mask_fractions: Tensor
    # One row per query.
    query_scene_rows: Tensor  # indices into the tensors above
    query_similarity_maps: Tensor  # (query_count, rows × columns, 6)
    query_cell_codes: Tensor  # `cell_codes`, with 0 outside the queried object's instances


def sample_proposal_batch(episodes: Sequence[Episode], rng: np.random.Generator) -> ProposalBatch:
    samples = []
    for row, episode_index in enumerate(rng.integers(len(episodes), size=SCENES_PER_BATCH).tolist()):
        episode = episodes[episode_index]
        scene_index = int(rng.integers(episode.scene_count))
        similarity_maps, query_cell_codes = _sample_queries(episode, scene_index, rng)
        samples.append(
            ProposalBatch(
                episode_indices=torch.tensor([episode_index]),
                scene_indices=torch.tensor([scene_index]),
                color_histograms=episode.get_color_histograms("scene")[None, scene_index],
                affinities=episode.similarity_cache["affinities"][None, scene_index],
                cell_codes=episode.get_cell_codes(scene_index)[None],
                boxes=episode.get_pixel_boxes(scene_index)[None],
                patch_codes=episode.get_patch_codes("scene")[None, scene_index],
                mask_fractions=episode.get_mask_fractions("scene")[None, scene_index],
                query_scene_rows=torch.full([len(similarity_maps)], row),
                query_similarity_maps=similarity_maps.half(),
                query_cell_codes=query_cell_codes,
            )
        )
    return ProposalBatch(*(torch.cat(tensors) for tensors in zip(*samples, strict=True)))


def _sample_queries(episode: Episode, scene_index: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Return the similarity maps and the cell codes of some present objects and some hard negatives."""
    quantized_maps, identities = get_scene_similarity_maps(episode, scene_index)
    _, rows, columns = episode.get_patch_codes("scene").shape
    maps = _augment_similarity_maps(quantized_maps, (columns, rows), rng)

    is_present = np.isin(identities, episode.get_visible_identities(scene_index))
    responses = maps[:, DISCRIMINANT_CHANNEL].max(1) + rng.normal(0, HARD_NEGATIVE_NOISE_STD, len(identities))
    positives = rng.permutation(np.flatnonzero(is_present))[:MAX_POSITIVE_QUERY_COUNT]
    negative_count = NEGATIVE_QUERY_COUNT if len(positives) else EMPTY_SCENE_NEGATIVE_QUERY_COUNT
    negatives = np.argsort(-np.where(is_present, EXCLUDED_RESPONSE, responses))[:negative_count]
    queries = np.concatenate([positives, negatives])

    is_competitor = rng.random(len(identities)) < rng.choice(COMPETITOR_FRACTIONS)
    competitors = np.setdiff1d(np.flatnonzero(is_competitor), queries)
    if rng.random() < SINGLE_OBJECT_MEMORY_PROBABILITY:
        query_maps = np.concatenate([append_competitor_margins(maps[[index]]) for index in queries])
    else:
        query_maps = append_competitor_margins(maps[np.concatenate([queries, competitors])])[: len(queries)]

    cell_codes = episode.get_cell_codes(scene_index)
    is_queried_object = episode.code_identities[cell_codes.long()] == identities[queries, None, None]
    return torch.from_numpy(query_maps), torch.where(is_queried_object, cell_codes, 0)


def _augment_similarity_maps(
    quantized_maps: np.ndarray, grid_size: tuple[int, int], rng: np.random.Generator
) -> np.ndarray:
    """Dequantize with one random gain, and apply a smooth random gain field to each object's maps."""
    object_count = len(quantized_maps)
    maps = quantized_maps * np.float32(rng.uniform(*SIMILARITY_GAIN_RANGE) / SIMILARITY_QUANTIZATION_SCALE)
    noise = cv2.resize(rng.standard_normal((*GAIN_NOISE_GRID_SHAPE, object_count), np.float32), grid_size)
    noise_by_object = noise.reshape(-1, object_count).T
    maps *= 1 + rng.uniform(0, MAX_GAIN_NOISE_STD) * noise_by_object[:, None]
    return maps
