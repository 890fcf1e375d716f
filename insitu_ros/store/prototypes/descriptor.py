"""An object's descriptor: everything that recognition needs, computed from its keyframes with one model."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike
from safetensors.numpy import load, save

from insitu_ros.network.features import EMBEDDING_DIM, dequantize_patches, pool_color_histogram
from insitu_ros.stage_records import Features
from insitu_ros.store.prototypes.template import fit_spherical_kmeans, fit_template, l2_normalize

INDEX_PROTOTYPE_COUNT = 3
MIN_FOREGROUND_MASK_FRACTION = 0.3  # of a patch
MAX_BACKGROUND_MASK_FRACTION = 0.03  # patches between the two are on the boundary, and are not used
MISLABELED_VIEW_SIMILARITY = 0.78  # a positive view with this cosine to a correction was taught by mistake


class MaskedPatches(NamedTuple):
    """One view of an object."""

    patches: np.ndarray  # (patches, 512) embeddings of the whole image
    mask_fraction: np.ndarray  # (patches,) the fraction of each patch that the object covers
    color_histogram: np.ndarray  # (48,) of the object

    @classmethod
    def from_features(cls, features: Features, mask_fraction: np.ndarray) -> "MaskedPatches":
        return cls(dequantize_patches(features), mask_fraction, pool_color_histogram(features, mask_fraction**2))

    def pool_embedding(self) -> np.ndarray:
        return l2_normalize((self.mask_fraction**2 + 1e-9) @ self.patches)


@dataclass(frozen=True, eq=False)
class ObjectDescriptor:
    """Matrices with one vector a row, in float16. A whole-frame model fills only `global_embeddings`."""

    global_embeddings: np.ndarray  # of the keyframes as whole frames
    template: np.ndarray  # see `template.py`
    view_embeddings: np.ndarray  # pooled over the mask in each view
    color_histograms: np.ndarray  # likewise
    index_prototypes: np.ndarray  # cluster centers of `view_embeddings`, which the FAISS index holds
    negative_embeddings: np.ndarray  # of the regions that the user marked as not this object

    def serialize(self) -> bytes:
        return save(asdict(self))

    @classmethod
    def deserialize(cls, data: bytes) -> "ObjectDescriptor":
        """Raises SafetensorError if `data` is damaged, and TypeError if it has other fields."""
        return cls(**load(data))

    def convert_dtype(self, dtype: DTypeLike) -> "ObjectDescriptor":
        return ObjectDescriptor(**{name: array.astype(dtype) for name, array in vars(self).items()})

    @classmethod
    def from_views(
        cls,
        global_embeddings: np.ndarray,
        positive_views: Sequence[MaskedPatches],
        negative_views: Sequence[MaskedPatches],
        moments: np.ndarray,
    ) -> "ObjectDescriptor":
        """`moments` is as in `fit_template`."""
        if not positive_views:
            empty = np.zeros((0, EMBEDDING_DIM))
            return cls(global_embeddings, empty, empty, empty, empty, empty).convert_dtype(np.float16)

        view_embeddings = np.array([view.pool_embedding() for view in positive_views], np.float32)
        negative_embeddings = np.array([view.pool_embedding() for view in negative_views], np.float32)
        color_histograms = np.array([view.color_histogram for view in positive_views])
        if negative_views:
            is_valid = (view_embeddings @ negative_embeddings.T).max(1) < MISLABELED_VIEW_SIMILARITY
            if is_valid.any():
                view_embeddings = view_embeddings[is_valid]
                color_histograms = color_histograms[is_valid]
        return cls(
            global_embeddings=global_embeddings,
            template=fit_template_to_views(positive_views, moments),
            view_embeddings=view_embeddings,
            color_histograms=color_histograms,
            index_prototypes=fit_spherical_kmeans(view_embeddings, INDEX_PROTOTYPE_COUNT),
            negative_embeddings=negative_embeddings.reshape(-1, EMBEDDING_DIM),
        ).convert_dtype(np.float16)


def fit_template_to_views(views: Sequence[MaskedPatches], moments: np.ndarray) -> np.ndarray:
    """Split each view into foreground and background patches, and fit one template to all of them."""
    foreground = []
    weights = []
    background = []
    for view in views:
        is_foreground = view.mask_fraction >= min(MIN_FOREGROUND_MASK_FRACTION, view.mask_fraction.max())
        foreground.append(view.patches[is_foreground])
        # The square root keeps a close view, with its many patches, from outweighing the distant ones.
        weights.append(view.mask_fraction[is_foreground] / np.sqrt(is_foreground.sum()) + 1e-6)
        background.append(view.patches[view.mask_fraction < MAX_BACKGROUND_MASK_FRACTION])
    return fit_template(np.vstack(foreground), np.concatenate(weights), np.vstack(background), moments)
