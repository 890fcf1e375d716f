"""The thesis's methods and its baselines. Each is a loss function with the interface of `base.Method`."""

from insitu_train.experiments.losses.base import Method
from insitu_train.experiments.losses.center import Center
from insitu_train.experiments.losses.ctn import Ctn
from insitu_train.experiments.losses.invariance import Invariance
from insitu_train.experiments.losses.metric_learning import ArcFace, Contrastive, CosFace, SphereFace, Triplet
from insitu_train.experiments.losses.s_rae import SRae
from insitu_train.experiments.losses.s_triplet import STriplet
from insitu_train.experiments.losses.softmax import Softmax
from insitu_train.experiments.losses.stability import Stability

METHODS_BY_NAME: dict[str, type[Method]] = {
    "ctn": Ctn,
    "s-triplet": STriplet,
    "s-rae": SRae,
    "softmax": Softmax,
    "contrastive": Contrastive,
    "triplet": Triplet,
    "center": Center,
    "cosface": CosFace,
    "sphereface": SphereFace,
    "arcface": ArcFace,
    "stability": Stability,
    "invariance": Invariance,
}
