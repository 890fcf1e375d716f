"""The loss of the Centroids Triplet Network (CTN), with soft hinges and background negatives."""

import torch
from torch import Tensor
from torch.nn import functional

from insitu_train.rendering.instance_codes import NO_IDENTITY

TEMPERATURE = 0.08
MASKED_LOGIT = -1e4  # vanishes in a logsumexp
NEGATIVE_LOGIT_OFFSET = 3  # offsets the sum over the negative samples, which far outnumber the centroids


def compute_centroid_loss(
    embeddings: Tensor, identities: Tensor, image_ids: Tensor, temperature: float = TEMPERATURE
) -> Tensor:
    """Return the mean loss of the unit `embeddings`, (sample_count, dimension), whose object is in several images.

    An anchor's positive is its object's centroid over the other images, just as a query is never a part of the
    demonstration. That similarity must exceed the anchor's similarity to the other centroids. It must also exceed the
    similarity of its centroid to the other objects' samples and to those with `NO_IDENTITY`, because one threshold
    serves all objects.
    """
    with torch.autocast(embeddings.device.type, enabled=False), embeddings.device:
        embeddings = embeddings.float()
        is_object = identities != NO_IDENTITY
        anchors = embeddings[is_object]
        # A group is the samples of one object in one image.
        _, class_indices = identities[is_object].unique(return_inverse=True)
        group_keys = class_indices * (int(image_ids.max()) + 1) + image_ids[is_object]
        _, group_indices = group_keys.unique(return_inverse=True)
        class_sums = _sum_by_index(anchors, class_indices)
        group_sums = _sum_by_index(anchors, group_indices)
        has_other_image = torch.bincount(class_indices)[class_indices] > torch.bincount(group_indices)[group_indices]

        positive_centroids = functional.normalize(class_sums[class_indices] - group_sums[group_indices], dim=1)
        positive_logits = (anchors * positive_centroids).sum(1) / temperature
        samples = torch.cat([anchors, embeddings[~is_object]])
        negative_logits = samples @ functional.normalize(class_sums, dim=1).T / temperature
        anchor_indices = torch.arange(len(anchors))
        negative_logits = negative_logits.index_put((anchor_indices, class_indices), torch.tensor(MASKED_LOGIT))
        other_centroid_logits = negative_logits[: len(anchors)].logsumexp(1)
        other_sample_logits = negative_logits.logsumexp(0)[class_indices] - NEGATIVE_LOGIT_OFFSET

        centroid_losses = functional.softplus(other_centroid_logits - positive_logits)
        sample_losses = functional.softplus(other_sample_logits - positive_logits)
        return (centroid_losses + sample_losses)[has_other_image].mean()


def _sum_by_index(rows: Tensor, indices: Tensor) -> Tensor:
    return rows.new_zeros(int(indices.max()) + 1, rows.shape[1]).index_add(0, indices, rows)
