"""The pretrained backbones that training starts from."""

from pathlib import Path

from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from insitu_ros.errors import ModelError
from insitu_ros.network.download import get_backbone_path
from insitu_ros.network.modules.whole_frame import BACKBONES, Backbone, DinoBackbone

RESNET_REPOSITORY = "timm/resnet50.a1_in1k"
RESNET_REVISION = "767268603ca0cb0bfe326fa87277f19c419566ef"


def load_pretrained_backbone(name: str) -> Backbone:
    """Return the backbone in evaluation mode. `name` is a value of --backbone."""
    backbone = BACKBONES[name]()
    if isinstance(backbone, DinoBackbone):
        backbone.body.load_pretrained(get_backbone_path())
    else:
        backbone.load_classifier_weights(load_file(download_resnet_weights()))
    return backbone.eval()


def download_resnet_weights() -> Path:
    """Return the path of the ImageNet weights in Hugging Face's cache, downloading them if they are missing."""
    try:
        return Path(hf_hub_download(RESNET_REPOSITORY, "model.safetensors", revision=RESNET_REVISION))
    except Exception as error:  # the hub client also raises the errors of its HTTP library
        raise ModelError(f"Could not download {RESNET_REPOSITORY} (102 MB, needed once): {error}") from error
