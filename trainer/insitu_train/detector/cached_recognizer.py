"""Runs the product's heads and detector on cached backbone tokens, so that thousands of trials take minutes."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import cast

import numpy as np
from torch import Tensor

from insitu_ros.imaging.images import downsample_by_two
from insitu_ros.network.checkpoint import Checkpoint
from insitu_ros.network.features import PATCH_SIZE
from insitu_ros.network.modules.encoder_network import EncoderNetwork, build_encoder_network
from insitu_ros.stage_records import Label
from insitu_ros.store.detection.detector import InstanceDetector
from insitu_ros.store.detection.proposals import FrameFeatures
from insitu_ros.store.prototypes.descriptor import MaskedPatches, ObjectDescriptor
from insitu_ros.store.prototypes.faiss_index import IndexedObject
from insitu_ros.store.prototypes.template import l2_normalize
from insitu_train.detector.cache.episodes import Episode, ImageKind
from insitu_train.detector.cache.single_object_sets import compute_set_inputs, is_rendered
from insitu_train.detector.cache.storage import Tensors
from insitu_train.detector.sampling import subsample_with_stride
from insitu_train.runtime import map_in_processes

# Even scenes teach the objects that have no close views, and odd scenes are the queries.
TEACHING_SCENES = slice(0, None, 2)
QUERY_SCENES = slice(1, None, 2)

MIN_OBJECT_AREA_PATCHES = 2  # in a teaching image
MIN_VIEW_COUNT = 2
MAX_VIEW_COUNT = 12
RANDOM_VIEW_COUNTS = (2, 4, MAX_VIEW_COUNT, MAX_VIEW_COUNT)
MIN_PHOTO_PROPOSAL_AREA_FRACTION = 0.1  # of the image, for a proposal to be its foreground object

MAX_DISTRACTOR_EPISODE_COUNT = 10
DISTRACTOR_ID_STRIDE = 1000  # exceeds every identity within an episode


class CachedFeatureRecognizer:
    """An object's id is its identity in the episode or in the single-object set."""

    def __init__(self, model_directory: Path) -> None:
        self.checkpoint = Checkpoint.read(str(model_directory))
        self.network = cast(EncoderNetwork, build_encoder_network(self.checkpoint, ""))
        self.detector = InstanceDetector(self.checkpoint, "cpu")
        self.patch_moments = self.checkpoint.weights["patch_moments"]

    def __reduce__(self) -> tuple:
        """Pickle as a reference, so that each worker process loads the model once."""
        return _load_cached_recognizer, (self.checkpoint.directory, self.checkpoint.fingerprint)

    def encode_episode(self, episode: Episode, kind: ImageKind = "scene") -> list[FrameFeatures]:
        outputs = self.network.run_patch_heads(episode.compute_head_inputs(kind))
        return _split_frames(outputs, episode.read_images(kind).numpy())

    def encode_set(self, image_set: Tensors) -> list[FrameFeatures]:
        """A set has no pixels, so the refiner sees black images. That affects boxes, but not labels or scores."""
        cls_tokens, patch_inputs = compute_set_inputs(image_set)
        outputs = self.network.run_patch_heads(patch_inputs)
        outputs["global_embedding"] = self.network.global_embedding(cls_tokens, patch_inputs)
        image_count, rows, columns, _ = patch_inputs.shape
        return _split_frames(outputs, np.zeros((image_count, rows * PATCH_SIZE, columns * PATCH_SIZE, 3), np.uint8))

    def build_descriptors(
        self,
        episode: Episode,
        scene_frames: Sequence[FrameFeatures],
        view_count_rng: np.random.Generator | None = None,
        first_dimension: int = 0,
    ) -> list[IndexedObject]:
        """Describe each object from its close views, or else from the teaching scenes, with ground-truth masks.

        `view_count_rng` randomizes the number of views. Embedding dimensions before `first_dimension` are dropped.
        """
        view_frames = self.encode_episode(episode, "view")
        moments = self.patch_moments[first_dimension:, first_dimension:]
        objects = []
        for identity in episode.identities:
            masked_frames = _select_object_frames(view_frames, _compute_masks(episode, "view", identity))
            if not masked_frames:
                scene_masks = _compute_masks(episode, "scene", identity)
                masked_frames = _select_object_frames(scene_frames[TEACHING_SCENES], scene_masks[TEACHING_SCENES])
            if len(masked_frames) < MIN_VIEW_COUNT:
                continue
            view_count = MAX_VIEW_COUNT if view_count_rng is None else view_count_rng.choice(RANDOM_VIEW_COUNTS)
            views = [MaskedPatches.from_features(frame.features, mask) for frame, mask in masked_frames[:view_count]]
            if first_dimension > 0:
                views = [view._replace(patches=l2_normalize(view.patches[:, first_dimension:])) for view in views]
            objects.append(_create_object(identity, ObjectDescriptor.from_views(np.zeros(0), views, [], moments)))
        return objects

    def build_distractors(self, episode: Episode, first_id: int) -> list[IndexedObject]:
        """Return the episode's objects with consecutive ids from `first_id`, for the memory of another episode."""
        objects = self.build_descriptors(episode, self.encode_episode(episode))
        return [_create_object(object_id, entry.descriptor) for object_id, entry in enumerate(objects, first_id)]

    def build_set_descriptor(
        self, image_set: Tensors, frames: Sequence[FrameFeatures], image_indices: np.ndarray
    ) -> IndexedObject:
        """Describe the one object that the images at `image_indices` show."""
        views = []
        for index in image_indices:
            if is_rendered(image_set):
                mask = image_set["mask_fractions"][index].numpy().ravel()
            else:
                mask = _estimate_foreground_mask(frames[index])
            views.append(MaskedPatches.from_features(frames[index].features, mask))
        global_embeddings = np.array([frames[index].features["global_embedding"] for index in image_indices])
        descriptor = ObjectDescriptor.from_views(global_embeddings, views, [], self.patch_moments)
        return _create_object(int(image_set["identities"][image_indices[0]]), descriptor)


def collect_distractors(recognizer: CachedFeatureRecognizer, episodes: Sequence[Episode]) -> list[IndexedObject]:
    """Return up to a few hundred objects of `episodes`, to simulate a large memory."""
    jobs = [
        (recognizer, episode, DISTRACTOR_ID_STRIDE * number)
        for number, episode in enumerate(subsample_with_stride(episodes, MAX_DISTRACTOR_EPISODE_COUNT), 1)
    ]
    objects_by_episode = map_in_processes("Building distractors", CachedFeatureRecognizer.build_distractors, jobs)
    return [entry for objects in objects_by_episode for entry in objects]


@lru_cache(maxsize=1)
def _load_cached_recognizer(model_directory: Path, fingerprint: str) -> CachedFeatureRecognizer:
    """`fingerprint` is only a part of the cache key, so that a rewritten model is loaded again."""
    return CachedFeatureRecognizer(model_directory)


def _split_frames(outputs: dict[str, Tensor], images: np.ndarray) -> list[FrameFeatures]:
    frames = []
    for index, image in enumerate(images):
        features = {name: tensor[index].numpy() for name, tensor in outputs.items()}
        features["half_resolution_image"] = downsample_by_two(image)
        frames.append(FrameFeatures(features))
    return frames


def _compute_masks(episode: Episode, kind: ImageKind, identity: int) -> np.ndarray:
    """Return (image_count, rows × columns): the fraction that the object covers of each patch that it dominates."""
    is_object = episode.get_patch_identities(kind) == identity
    return episode.get_mask_fractions(kind).where(is_object, 0).flatten(1).numpy()


def _select_object_frames(frames: Sequence[FrameFeatures], masks: np.ndarray) -> list[tuple[FrameFeatures, np.ndarray]]:
    return [(frame, mask) for frame, mask in zip(frames, masks, strict=True) if mask.sum() > MIN_OBJECT_AREA_PATCHES]


def _estimate_foreground_mask(frame: FrameFeatures) -> np.ndarray:
    """Return the mask of the best large proposal, or else of the whole image."""
    for proposal in frame.class_agnostic_proposals:
        if proposal.mask_fraction.mean() > MIN_PHOTO_PROPOSAL_AREA_FRACTION:
            return proposal.mask_fraction
    return np.ones(len(frame.patches), np.float32)


def _create_object(object_id: int, descriptor: ObjectDescriptor) -> IndexedObject:
    return IndexedObject(Label(object_id, str(object_id), "taught"), descriptor)
