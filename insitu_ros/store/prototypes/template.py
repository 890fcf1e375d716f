"""An object's template: the vectors with which a frame's patch embeddings are compared.

A template is computed in closed form from the object's own views. It depends on no other object, so forgetting an
object is exact, and teaching one changes no other template.
"""

import numpy as np
from scipy.linalg import cho_factor, cho_solve

PROTOTYPE_COUNT = 12
NEGATIVE_PROTOTYPE_COUNT = 4

# The rows of a template.
CENTROID_ROW = 0
DISCRIMINANT_ROW = 1
PROTOTYPE_ROWS = slice(2, 2 + PROTOTYPE_COUNT)
NEGATIVE_PROTOTYPE_ROWS = slice(PROTOTYPE_ROWS.stop, PROTOTYPE_ROWS.stop + NEGATIVE_PROTOTYPE_COUNT)
TEMPLATE_ROW_COUNT = NEGATIVE_PROTOTYPE_ROWS.stop

# Channels of the similarity maps. `append_competitor_margins` lists all six.
DISCRIMINANT_CHANNEL = 1
CONTESTED_CHANNELS = slice(1, 3)  # the discriminant and the nearest prototype
DISCRIMINANT_MARGIN_CHANNEL = 4

KMEANS_ITERATION_COUNT = 3
KMEANS_CENTER_WEIGHT = 1e-3  # of the previous center, so that an empty cluster keeps it

MIN_CORE_WEIGHT_RATIO = 0.5  # of the largest patch weight; patches below it are on the object's boundary
MAX_NEGATIVE_QUANTILE = 0.6  # of the core patches' similarities to the centroid
HARD_NEGATIVE_COUNT = 400  # patches mined in each round
CLUSTERED_NEGATIVE_COUNT = 128  # the hardest of those, which give the negative prototypes

# Terms of the ridge regression, relative to the object's patches, whose weights sum to 1.
BACKGROUND_PRIOR_WEIGHT = 10
HARD_NEGATIVE_WEIGHT = 4
RIDGE_PENALTY = 0.04

DISCRIMINANT_SCALE = 0.7  # brings its response, which averages 1 on the object, to the range of the cosines
COMPETITOR_MARGIN = 0.15  # a competitor's similarity counts from this far below the object's own


def l2_normalize(vectors: np.ndarray) -> np.ndarray:
    """Normalize along the last axis. A zero vector stays zero."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-9)


def fit_spherical_kmeans(vectors: np.ndarray, cluster_count: int) -> np.ndarray:
    """Return (cluster_count, dimensions) unit centers, which repeat if there are fewer vectors than clusters.

    The initial centers are evenly spaced rows. For so few vectors, FAISS's setup would cost more than the iterations.
    """
    centers = vectors[np.linspace(0, len(vectors) - 1, cluster_count).astype(int)]
    for _ in range(KMEANS_ITERATION_COUNT):
        assignments = (vectors @ centers.T).argmax(1)
        membership = np.equal.outer(np.arange(cluster_count), assignments).astype(np.float32)
        centers = l2_normalize(membership @ vectors + KMEANS_CENTER_WEIGHT * centers)
    return centers


def fit_template(
    patches: np.ndarray, weights: np.ndarray, background: np.ndarray, moments: np.ndarray, mining_round_count: int = 2
) -> np.ndarray:
    """Return (TEMPLATE_ROW_COUNT, 512) float32.

    `patches`, (count, 512), are the object's embeddings, with a weight each, and `background` are those around it.
    `moments`, (512, 512), is the second-moment matrix of patch embeddings in general. The discriminant is a ridge
    regression towards 1 on the object and 0 on hard negatives, which are mined from `background`.
    """
    centroid = l2_normalize(weights @ patches)
    core_patches = patches[weights >= MIN_CORE_WEIGHT_RATIO * weights.max()]
    normalized_weights = (weights / weights.sum()).astype(np.float32)
    mean_patch = normalized_weights @ patches
    scatter = (patches.T * normalized_weights) @ patches + BACKGROUND_PRIOR_WEIGHT * moments
    scatter[np.diag_indices_from(scatter)] += RIDGE_PENALTY

    # Background that is as similar as the object itself is another instance, or a part that the mask missed.
    max_negative_similarity = np.quantile(core_patches @ centroid, MAX_NEGATIVE_QUANTILE)
    negative_indices = np.flatnonzero(background @ centroid < max_negative_similarity)

    discriminant = centroid
    for _ in range(mining_round_count):
        if len(negative_indices):
            responses = (background @ discriminant)[negative_indices]
            hard_negatives = background[negative_indices[np.argsort(-responses)[:HARD_NEGATIVE_COUNT]]]
        else:
            hard_negatives = np.zeros_like(patches[:1])
        scatter += hard_negatives.T @ hard_negatives * (HARD_NEGATIVE_WEIGHT / mining_round_count / len(hard_negatives))
        discriminant = cho_solve(cho_factor(scatter, check_finite=False), mean_patch, check_finite=False)
    discriminant /= mean_patch @ discriminant

    prototypes = fit_spherical_kmeans(core_patches, PROTOTYPE_COUNT)
    negative_prototypes = fit_spherical_kmeans(hard_negatives[:CLUSTERED_NEGATIVE_COUNT], NEGATIVE_PROTOTYPE_COUNT)
    return np.vstack([centroid, discriminant, prototypes, negative_prototypes]).astype(np.float32)


def compute_similarity_maps(templates: np.ndarray, patches: np.ndarray) -> np.ndarray:
    """Compare `templates`, (objects, TEMPLATE_ROW_COUNT, 512), with `patches`, (patches, 512).

    The result is (objects, 4, patches): the similarity to the centroid, the discriminant, the nearest prototype and
    the nearest negative prototype.
    """
    similarities = templates.reshape(-1, templates.shape[2]) @ patches.T
    similarities = similarities.reshape(len(templates), TEMPLATE_ROW_COUNT, -1)
    channels = [
        similarities[:, CENTROID_ROW],
        similarities[:, DISCRIMINANT_ROW] * DISCRIMINANT_SCALE,
        similarities[:, PROTOTYPE_ROWS].max(1),
        similarities[:, NEGATIVE_PROTOTYPE_ROWS].max(1),
    ]
    return np.stack(channels, 1)


def append_competitor_margins(similarity_maps: np.ndarray) -> np.ndarray:
    """Map (objects, 4, patches) to (objects, patches, 6), the locator's input.

    The channels are the four of `compute_similarity_maps`, and then, for the discriminant and for the nearest
    prototype, the hinge max(0, best other object's similarity - own similarity + COMPETITOR_MARGIN).
    """
    own = similarity_maps[:, CONTESTED_CHANNELS]
    is_best = np.arange(len(own))[:, None, None] == own.argmax(0)
    second_best = np.where(is_best, -1, own).max(0)
    best_competitor = np.where(is_best, second_best, own.max(0))
    margins = np.maximum(best_competitor - own + COMPETITOR_MARGIN, 0)
    return np.concatenate([similarity_maps, margins], 1).transpose(0, 2, 1)
