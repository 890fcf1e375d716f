"""The thesis's network: a backbone and one linear layer that embed a whole frame. `insitu-train` trains it.

A backbone takes (batch, side, side, 3) uint8 BGR. It returns the pooled features, (batch, `feature_dimension`), and
the last feature map, (batch, `feature_map_channels`, rows, columns).

The names of submodules and buffers are weight keys in trained models. The arguments of `WholeFrame` are stored too.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from insitu_ros.errors import ModelError
from insitu_ros.network.features import PATCH_SIZE
from insitu_ros.network.modules.dinov2 import DEVIATION, MEAN, WIDTH, Dinov2


class DinoBackbone(nn.Module):
    """DINOv2-small. Its features are the class token concatenated with the mean patch token."""

    feature_dimension = 2 * WIDTH
    feature_map_channels = WIDTH

    def __init__(self) -> None:
        super().__init__()
        self.body = Dinov2()

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        tokens = self.body.norm(self.body(images)[-1])
        cls_token = tokens[:, 0]
        patch_tokens = tokens[:, 1:]
        row_count = images.shape[1] // PATCH_SIZE
        feature_map = patch_tokens.transpose(1, 2).unflatten(2, (row_count, -1))
        return torch.cat([cls_token, patch_tokens.mean(dim=1)], dim=1), feature_map


class ResnetBackbone(nn.Module):
    """torchvision's ResNet-50 without its classifier. Its features are the spatial mean of the last feature map."""

    feature_dimension = 2048
    feature_map_channels = 2048

    def __init__(self) -> None:
        super().__init__()
        try:
            from torchvision.models import resnet50  # optional: no other model needs torchvision
        except (ImportError, RuntimeError) as error:  # a torchvision built for another torch raises RuntimeError
            raise ModelError(
                f"A model with the backbone resnet50 needs torchvision, which could not be imported ({error}). "
                f"Install it with `pip install torchvision torch=={torch.__version__.split('+')[0]}`."
            ) from error
        self.body = resnet50()
        del self.body.fc
        self.body.register_buffer("mean", torch.tensor(MEAN) * 255)
        self.body.register_buffer("deviation", torch.tensor(DEVIATION) * 255)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        body = self.body
        rgb = images.to(body.mean.dtype).flip(3)
        normalized = ((rgb - body.mean) / body.deviation).permute(0, 3, 1, 2)
        feature_map = body.maxpool(body.relu(body.bn1(body.conv1(normalized))))
        for stage in (body.layer1, body.layer2, body.layer3, body.layer4):
            feature_map = stage(feature_map)
        return feature_map.mean(dim=(2, 3)), feature_map

    def load_classifier_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Load the state of an ImageNet classifier, except for its last layer."""
        state = {name: weight for name, weight in weights.items() if not name.startswith("fc.")}
        self.body.load_state_dict({"mean": self.body.mean, "deviation": self.body.deviation, **state})


Backbone = DinoBackbone | ResnetBackbone
BACKBONES: dict[str, type[Backbone]] = {"dinov2": DinoBackbone, "resnet50": ResnetBackbone}


class WholeFrame(nn.Module):
    def __init__(self, backbone: str, dimensions: int) -> None:
        super().__init__()
        self.backbone = BACKBONES[backbone]()
        self.head = nn.Linear(self.backbone.feature_dimension, dimensions)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """Return `global_embedding`, (batch, dimensions), L2-normalized."""
        features, _ = self.backbone(images)
        return {"global_embedding": functional.normalize(self.head(features), dim=1)}
