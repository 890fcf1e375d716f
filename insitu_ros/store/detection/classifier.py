"""Nearest-centroid classification of whole frames, in a space whitened by the within-object covariance."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import faiss
import numpy as np
from scipy.linalg import cho_factor, solve_triangular

from insitu_ros.network.checkpoint import Checkpoint
from insitu_ros.network.features import dequantize_patches, pool_color_histogram
from insitu_ros.stage_records import Features, Label
from insitu_ros.store.detection.calibration import predict_probability
from insitu_ros.store.prototypes.descriptor import ObjectDescriptor
from insitu_ros.store.prototypes.faiss_index import IndexedObject, search_index
from insitu_ros.store.prototypes.template import DISCRIMINANT_ROW, l2_normalize

MAX_RANKED_OBJECTS = 3
MAX_COVARIANCE_VIEW_COUNT = 4000  # approximate; objects are skipped past it, which bounds the time to rebuild
PRIOR_VIEW_COUNT = 300  # the weight, in views, of an isotropic prior on the covariance
PRIOR_SQUARED_DISTANCE = 0.4  # of a view from its centroid, under that prior
ORIGIN_PRIOR_OBJECT_COUNT = 4  # shrinks the mean centroid towards zero, since that of a few objects is mostly signal

# The patches that count as the object's: those with this ratio of the highest discriminant response, with the
# threshold held between two quantiles of the responses.
PRESENCE_RESPONSE_RATIO = 0.6
PRESENCE_QUANTILE_RANGE = (0.75, 0.98)
FULL_PRESENCE_PROBABILITY = 0.5  # a lower probability scales the score down in proportion


class GlobalScoreFeatures(NamedTuple):
    """The inputs of the checkpoint's `frame_score`, in order. They compare global embeddings."""

    centroid_similarity: float  # in the whitened space
    competitor_similarity: float  # to the nearest other centroid, or 0
    max_view_similarity: float
    mean_view_similarity: float
    inverse_object_count: float  # 1 / (objects + 1)
    inverse_view_count: float


class PresenceFeatures(NamedTuple):
    """The inputs of the checkpoint's `presence_score`, in order. They describe the patches that match the object."""

    mean_discriminant_response: float
    max_view_similarity: float
    mean_view_similarity: float
    max_color_similarity: float


GLOBAL_FEATURE_COUNT = len(GlobalScoreFeatures._fields)

# For a checkpoint without `frame_score`: a score of 0.5 at a similarity of 0.6, when the competitor has 0.3.
DEFAULT_CALIBRATION = {
    "0.weight": np.array(GlobalScoreFeatures(12.0, -6.0, 0.0, 0.0, 0.0, 0.0))[:, None],
    "0.bias": np.array([-5.4]),
}


class Classifier:
    """Immutable. It is rebuilt from the descriptors after any change, which keeps forgetting exact."""

    def __init__(self, checkpoint: Checkpoint, objects: Iterable[IndexedObject]) -> None:
        taught = sorted((item for item in objects if item.label.kind == "taught"), key=lambda item: item.label.id)
        self.labels = [item.label for item in taught]
        self._descriptors = [item.descriptor for item in taught]
        self._global_calibration = checkpoint.get_weights_by_prefix("frame_score.") or DEFAULT_CALIBRATION
        self._presence_calibration = checkpoint.get_weights_by_prefix("presence_score.")
        if not taught:
            return
        embeddings_by_object = [descriptor.global_embeddings.astype(np.float32) for descriptor in self._descriptors]
        centroids = np.array([embeddings.mean(0) for embeddings in embeddings_by_object])
        self._whitening = _fit_whitening(embeddings_by_object)
        self._origin = centroids.sum(0) / (len(centroids) + ORIGIN_PRIOR_OBJECT_COUNT)
        self._index = faiss.IndexFlatIP(centroids.shape[1])
        self._index.add(self._whiten_embeddings(centroids))

    def rank_objects(self, features: Features) -> tuple[tuple[Label, float], ...]:
        """Return the nearest objects with their scores, best first."""
        if not self.labels:
            return ()
        indices, score_features = self.compute_score_features(features)
        scores = predict_probability(self._global_calibration, score_features[:, :GLOBAL_FEATURE_COUNT])
        if self._presence_calibration:
            # Presence can only lower a score, since it does not separate similar objects.
            presence = predict_probability(self._presence_calibration, score_features[:, GLOBAL_FEATURE_COUNT:])
            scores *= np.minimum(1, presence / FULL_PRESENCE_PROBABILITY)
        scores = np.minimum.accumulate(scores)  # a farther centroid never outscores a nearer one
        return tuple((self.labels[index], float(score)) for index, score in zip(indices, scores, strict=True))

    def compute_score_features(self, features: Features) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices in `labels` of the nearest centroids, and a row of features for each.

        A row is `GlobalScoreFeatures`, followed by `PresenceFeatures` if `features` has patches.
        """
        embedding = features["global_embedding"]
        patches = dequantize_patches(features) if "patches" in features else None
        query = self._whiten_embeddings(embedding[None])
        [similarities], [indices] = search_index(self._index, query, MAX_RANKED_OBJECTS)
        rows = []
        for rank, index in enumerate(indices):
            descriptor = self._descriptors[index]
            view_similarities = descriptor.global_embeddings.astype(np.float32) @ embedding
            row: tuple[float, ...] = GlobalScoreFeatures(
                centroid_similarity=similarities[rank],
                competitor_similarity=np.delete(similarities, rank).max(initial=0),
                max_view_similarity=view_similarities.max(),
                mean_view_similarity=view_similarities.mean(),
                inverse_object_count=1 / (len(self.labels) + 1),
                inverse_view_count=1 / len(view_similarities),
            )
            if patches is not None:
                row += _compute_presence_features(features, patches, descriptor)
            rows.append(row)
        return indices, np.array(rows)

    def _whiten_embeddings(self, embeddings: np.ndarray) -> np.ndarray:
        return l2_normalize((embeddings - self._origin) @ self._whitening)


def _fit_whitening(embeddings_by_object: Sequence[np.ndarray]) -> np.ndarray:
    """Return the inverse Cholesky factor of the regularized within-object scatter matrix."""
    dimension_count = embeddings_by_object[0].shape[1]
    stride = math.ceil(sum(map(len, embeddings_by_object)) / MAX_COVARIANCE_VIEW_COUNT)
    residuals = np.vstack([embeddings - embeddings.mean(0) for embeddings in embeddings_by_object[::stride]])
    identity = np.eye(dimension_count, dtype=np.float32)
    scatter = residuals.T @ residuals + identity * PRIOR_VIEW_COUNT * PRIOR_SQUARED_DISTANCE / dimension_count
    return solve_triangular(cho_factor(scatter)[0], identity)


def _compute_presence_features(
    features: Features, patches: np.ndarray, descriptor: ObjectDescriptor
) -> PresenceFeatures:
    """With a fixed camera, global embeddings are similar whatever the object is, so the patches must confirm it."""
    responses = patches @ descriptor.template[DISCRIMINANT_ROW].astype(np.float32)
    min_threshold, max_threshold = np.quantile(responses, PRESENCE_QUANTILE_RANGE)
    threshold = np.clip(PRESENCE_RESPONSE_RATIO * responses.max(), min_threshold, max_threshold)
    weights = (responses >= threshold).astype(np.float32)
    view_similarities = descriptor.view_embeddings.astype(np.float32) @ l2_normalize(weights @ patches)
    color_similarities = descriptor.color_histograms.astype(np.float32) @ pool_color_histogram(features, weights)
    return PresenceFeatures(
        mean_discriminant_response=weights @ responses / weights.sum(),
        max_view_similarity=view_similarities.max(),
        mean_view_similarity=view_similarities.mean(),
        max_color_similarity=color_similarities.max(),
    )
