"""Embeds keyframes and computes an object's descriptor."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import cycle
from typing import NamedTuple

import cv2
import numpy as np

from insitu_ros.imaging.images import get_image_size, read_image_size, resize_image
from insitu_ros.network.checkpoint import Checkpoint
from insitu_ros.network.features import OBJECT_CROP_SIZE, resize_to_patch_grid
from insitu_ros.stage_records import Embedder, Features
from insitu_ros.store.persistence.keyframe import MAX_CROP_SIZE, Keyframe, compute_crop_window
from insitu_ros.store.prototypes.descriptor import MaskedPatches, ObjectDescriptor
from insitu_ros.store.prototypes.sampling import sample_evenly

MAX_EMBEDDED_KEYFRAMES = 48  # positive ones, and as many negative ones; this bounds the time to compute a descriptor
MIN_GLOBAL_EMBEDDING_COUNT = 2  # kept even if they are duplicates
DUPLICATE_FRAME_SIMILARITY = 0.85  # a keyframe with this cosine to an earlier one adds no global embedding
CLOSE_UP_SCALES = (1.4, 2.6)  # crop side over object side; keyframes alternate, since the object may be near or far
WHOLE_FRAME_CROP_SCALE = 1.5  # crop side over object side, for the global embedding of a boxed object
MAX_UNPROMPTED_PATCH_COUNT = 432  # an object that is demonstrated without a box is large enough for a coarse grid
CROP_CACHE_SIZE = 100  # keyframes; a discovered object's descriptor is recomputed each time that it gains a few


class ViewFeatures(NamedTuple):
    """The result of embedding one keyframe."""

    views: list[MaskedPatches]  # in the full frame, unless the keyframe is a crop, and in a close-up
    global_embedding: np.ndarray  # a by-product, at another resolution than `embed_whole_frame` uses
    is_crop: bool


class DescriptorExtractor:
    """Embeds each keyframe as a scene, as a close-up of the object, and as a whole frame for `classify`."""

    def __init__(self, checkpoint: Checkpoint, embedder: Embedder, patch_count: int) -> None:
        self.checkpoint = checkpoint
        self.moments = checkpoint.weights.get("patch_moments", np.zeros(0, np.float32))
        self._embedder = embedder
        self._patch_count = patch_count
        self._embed_crop_cached = lru_cache(CROP_CACHE_SIZE)(self._embed_crop)

    def embed_scenes(self, images: Sequence[np.ndarray], is_unprompted: bool = False) -> list[Features]:
        """Embed BGR images at the resolution of detection. `is_unprompted` is for a demonstration without boxes."""
        patch_count = min(self._patch_count, MAX_UNPROMPTED_PATCH_COUNT) if is_unprompted else self._patch_count
        return self._embedder.embed_images([resize_to_patch_grid(image, patch_count) for image in images])

    def embed_whole_frame(self, keyframe: Keyframe) -> np.ndarray:
        """Return the global embedding that `classify` would compute for a frame of this object."""
        image = keyframe.decode_image()
        if keyframe.boxed:
            image = image[compute_crop_window(keyframe.decode_mask(get_image_size(image)), WHOLE_FRAME_CROP_SCALE)]
        return self._embed_square(image, self.checkpoint.input_size)["global_embedding"]

    def compute_descriptor(
        self, keyframes: Sequence[Keyframe], scene_features: Mapping[bytes, Features] | None = None
    ) -> ObjectDescriptor:
        """`scene_features` has any results of `embed_scenes` that the caller already holds, by `Keyframe.jpeg`."""
        positives = [keyframe for keyframe in keyframes if not keyframe.negative]
        positives = sample_evenly(positives, MAX_EMBEDDED_KEYFRAMES, np.floor)
        if self.checkpoint.kind != "detector":
            global_embeddings = np.array([self.embed_whole_frame(keyframe) for keyframe in positives])
            return ObjectDescriptor.from_views(global_embeddings, [], [], self.moments)

        latest_negatives = [keyframe for keyframe in keyframes if keyframe.negative][-MAX_EMBEDDED_KEYFRAMES:]
        positive_features = self._embed_keyframes(positives, scene_features or {})
        negative_features = self._embed_keyframes(latest_negatives, scene_features or {})
        return ObjectDescriptor.from_views(
            global_embeddings=self._embed_distinct_frames(positives, positive_features),
            positive_views=[view for features in positive_features for view in features.views],
            negative_views=[view for features in negative_features for view in features.views],
            moments=self.moments,
        )

    def _embed_distinct_frames(
        self, keyframes: Sequence[Keyframe], view_features: Sequence[ViewFeatures]
    ) -> np.ndarray:
        """Return global embeddings. The by-products identify duplicates, which saves an inference for each."""
        embeddings: list[np.ndarray] = []
        accepted = np.zeros((0, len(view_features[0].global_embedding)))
        for keyframe, features in zip(keyframes, view_features, strict=True):
            is_required = len(embeddings) < MIN_GLOBAL_EMBEDDING_COUNT
            if is_required or (accepted @ features.global_embedding).max() < DUPLICATE_FRAME_SIMILARITY:
                embeddings.append(features.global_embedding if features.is_crop else self.embed_whole_frame(keyframe))
                accepted = np.vstack([accepted, features.global_embedding])
        return np.array(embeddings)

    def _embed_keyframes(
        self, keyframes: Sequence[Keyframe], scene_features: Mapping[bytes, Features]
    ) -> list[ViewFeatures]:
        results = []
        for keyframe, scale in zip(keyframes, cycle(CLOSE_UP_SCALES)):
            if keyframe.boxed and max(read_image_size(keyframe.jpeg)) <= MAX_CROP_SIZE:
                results.append(self._embed_crop_cached(keyframe, scale))
            else:
                results.append(self._embed_full_frame(keyframe, scene_features.get(keyframe.jpeg), scale))
        return results

    def _embed_full_frame(self, keyframe: Keyframe, features: Features | None, close_up_scale: float) -> ViewFeatures:
        image = keyframe.decode_image()
        mask = keyframe.decode_mask(get_image_size(image))
        if features is None:
            [features] = self.embed_scenes([image], is_unprompted=not keyframe.boxed)
        close_up, close_up_embedding = self._embed_close_up(image, mask, close_up_scale)
        global_embedding = close_up_embedding if keyframe.boxed else features["global_embedding"]
        return ViewFeatures([_apply_mask(features, mask), close_up], global_embedding, is_crop=False)

    def _embed_crop(self, keyframe: Keyframe, close_up_scale: float) -> ViewFeatures:
        image = keyframe.decode_image()
        mask = keyframe.decode_mask(get_image_size(image))
        close_up, global_embedding = self._embed_close_up(image, mask, close_up_scale)
        return ViewFeatures([close_up], global_embedding, is_crop=True)

    def _embed_close_up(self, image: np.ndarray, mask: np.ndarray, scale: float) -> tuple[MaskedPatches, np.ndarray]:
        """Return the view in a square crop around `mask`, and that crop's global embedding."""
        window = compute_crop_window(mask, scale)
        features = self._embed_square(image[window], OBJECT_CROP_SIZE)
        return _apply_mask(features, mask[window]), features["global_embedding"]

    def _embed_square(self, image: np.ndarray, side: int) -> Features:
        [features] = self._embedder.embed_images([resize_image(image, (side, side))])
        return features


def _apply_mask(features: Features, mask: np.ndarray) -> MaskedPatches:
    """`mask` is boolean, and covers the embedded image at any resolution."""
    row_count, column_count = features["patches"].shape[:2]
    mask_fraction = cv2.resize(mask.astype(np.float32), (column_count, row_count), interpolation=cv2.INTER_AREA)
    return MaskedPatches.from_features(features, mask_fraction.ravel())
