"""The five baselines that pytorch-metric-learning implements."""

import math

from pytorch_metric_learning import losses
from torch import Tensor, nn

from insitu_train.experiments.losses.base import Batch, LossSpec, Method

CONTRASTIVE_NEGATIVE_MARGIN = 1  # Euclidean distance between normalized embeddings
TRIPLET_MARGIN = 0.2  # in the same unit
COSFACE_COSINE_MARGIN = 0.35
ARCFACE_MARGIN_RADIANS = 0.5
SPHEREFACE_ANGLE_MULTIPLIER = 4
ANGULAR_LOGIT_SCALE = 30  # the thesis's s, for all three angular margins


class MetricLearningMethod(Method):
    """Applies a loss of the library to the normalized embeddings."""

    def __init__(self, spec: LossSpec, loss: losses.BaseMetricLossFunction) -> None:
        super().__init__(spec)
        self.loss = loss

    def forward(self, batch: Batch) -> Tensor:
        return self.loss(batch.normalized_embeddings, batch.labels)


class Contrastive(MetricLearningMethod):
    """The contrastive loss (Hadsell et al. 2006; equation 5.1), over every pair in the batch."""

    def __init__(self, spec: LossSpec) -> None:
        super().__init__(spec, losses.ContrastiveLoss(pos_margin=0, neg_margin=CONTRASTIVE_NEGATIVE_MARGIN))


class Triplet(MetricLearningMethod):
    """The triplet loss (Schroff et al. 2015; equation 5.4), over the triplets in the batch that violate the margin."""

    def __init__(self, spec: LossSpec) -> None:
        super().__init__(spec, losses.TripletMarginLoss(margin=TRIPLET_MARGIN))


class CosFace(MetricLearningMethod):
    """CosFace (Wang et al. 2018): a margin is subtracted from the cosine."""

    def __init__(self, spec: LossSpec) -> None:
        super().__init__(spec, _create_angular_loss(losses.CosFaceLoss, spec, COSFACE_COSINE_MARGIN))


class ArcFace(MetricLearningMethod):
    """ArcFace (Deng et al. 2019): a margin is added to the angle."""

    def __init__(self, spec: LossSpec) -> None:
        super().__init__(spec, _create_angular_loss(losses.ArcFaceLoss, spec, math.degrees(ARCFACE_MARGIN_RADIANS)))


class SphereFace(MetricLearningMethod):
    """SphereFace (Liu et al. 2017): the angle is multiplied by a margin."""

    def __init__(self, spec: LossSpec) -> None:
        super().__init__(spec, _create_angular_loss(losses.SphereFaceLoss, spec, SPHEREFACE_ANGLE_MULTIPLIER))


def _create_angular_loss(loss_type: type, spec: LossSpec, margin: float) -> losses.BaseMetricLossFunction:
    """Return one of the three losses of equation 6.9."""
    return loss_type(
        num_classes=spec.object_count,
        embedding_size=spec.config.dimensions,
        margin=margin,
        scale=ANGULAR_LOGIT_SCALE,
        # The library's default initialization gives class weights of so large a norm that SGD barely rotates them.
        weight_init_func=nn.init.xavier_uniform_,
    )
