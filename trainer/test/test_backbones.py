import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from safetensors.numpy import save_file
from safetensors.torch import load_file

from insitu_ros.network.checkpoint import Checkpoint
from insitu_ros.network.modules.encoder_network import build_encoder_network
from insitu_train.experiments.backbones import download_resnet_weights, load_pretrained_backbone

# For each backbone, from commit 0697364: `model.json`, the shape of each stored weight, and the embeddings that its
# network computes from `generate_weights` and `generate_images`.
RELEASED_MODELS = json.loads(Path(__file__).with_name("released_models.json").read_text())


def generate_weights(shapes):
    """Return reproducible weights, scaled so that activations neither vanish nor overflow."""
    rng = np.random.RandomState(0)  # unlike `Generator`, it gives the same values in every version of NumPy
    weights = {}
    for name, shape in shapes.items():
        values = rng.uniform(-1, 1, shape)
        if len(shape) > 1:
            values *= np.sqrt(3 / np.prod(shape[1:]))
        elif name.endswith(".deviation"):
            values = 58 + 5 * values
        elif name.endswith(".mean"):
            values = 128 + 5 * values
        elif name.endswith((".weight", ".running_var")):
            values = 1 + 0.1 * values
        else:
            values *= 0.1
        weights[name] = np.asarray(values, np.int64 if name.endswith(".num_batches_tracked") else np.float32)
    return weights


def generate_images(side):
    return torch.from_numpy(np.random.RandomState(1).randint(256, size=(2, side, side, 3), dtype=np.uint8))


@pytest.mark.parametrize("backbone", ["dinov2", "resnet50"])
def test_a_model_from_the_released_trainer_gives_the_same_embeddings(backbone, tmp_path):
    released = RELEASED_MODELS[backbone]
    (tmp_path / "model.json").write_text(json.dumps(released["model.json"]))
    save_file(generate_weights(released["shapes"]), tmp_path / "weights.safetensors")
    checkpoint = Checkpoint.read(str(tmp_path))
    network = build_encoder_network(checkpoint, "")
    embeddings = network(generate_images(checkpoint.input_size))["global_embedding"]
    np.testing.assert_allclose(embeddings, released["embeddings"], atol=1e-5)


def test_the_resnet_backbone_matches_torchvisions_preprocessing_and_pooling():
    reference = torchvision.models.resnet50().eval()
    reference.load_state_dict(load_file(download_resnet_weights()))
    reference.fc = torch.nn.Identity()
    preprocess = torchvision.models.ResNet50_Weights.DEFAULT.transforms(crop_size=64, resize_size=64)
    bgr_images = generate_images(64)
    with torch.no_grad():
        features, feature_map = load_pretrained_backbone("resnet50")(bgr_images)
        expected = reference(preprocess(bgr_images.flip(3).movedim(3, 1)))
    torch.testing.assert_close(features, expected, atol=1e-3, rtol=1e-3)
    assert features.max() > 0.5
    assert feature_map.shape == (2, 2048, 2, 2)
