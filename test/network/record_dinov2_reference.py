"""Writes `dinov2_reference.json`: a sample of the outputs of the published DINOv2 implementation on a seeded image.

It needs `transformers`, which is not a dependency, so run it in a separate environment:

    pip install transformers && python test/network/record_dinov2_reference.py
"""

import json
from pathlib import Path

import numpy as np
import torch
import transformers

from insitu_ros.network.download import get_backbone_path

IMAGE_SEED = 0
IMAGE_SHAPE = (112, 168, 3)  # not square, so that transposed position embeddings would show
TOKEN_INDICES = [0, 1, 12, 13, 50, 96]  # the class token, and patches including three corners
CHANNEL_INDICES = [0, 77, 154, 231, 308, 383]
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


def sample_tokens(tokens):
    return tokens[0, TOKEN_INDICES][:, CHANNEL_INDICES].double().numpy().round(5).ravel().tolist()


def compute_reference():
    config = transformers.Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518, patch_size=14)
    model = transformers.Dinov2Model.from_pretrained(get_backbone_path().parent, config=config).eval()
    bgr = np.random.default_rng(IMAGE_SEED).integers(0, 256, IMAGE_SHAPE, np.uint8)
    normalized_rgb = (bgr[..., ::-1] / 255 - IMAGENET_MEAN) / IMAGENET_STD
    with torch.no_grad():
        outputs = model(torch.from_numpy(normalized_rgb).float().permute(2, 0, 1)[None], output_hidden_states=True)
    return {
        "source": f"Dinov2Model of transformers {transformers.__version__}, through {Path(__file__).name}",
        "image_seed": IMAGE_SEED,
        "image_shape": IMAGE_SHAPE,
        "token_indices": TOKEN_INDICES,
        "channel_indices": CHANNEL_INDICES,
        "block_4": sample_tokens(outputs.hidden_states[4]),
        "block_8": sample_tokens(outputs.hidden_states[8]),
        "final_norm": sample_tokens(outputs.last_hidden_state),
    }


if __name__ == "__main__":
    lines = [f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in compute_reference().items()]
    Path(__file__).with_name("dinov2_reference.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
