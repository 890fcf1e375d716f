"""The torch modules with their real weights."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from insitu_ros.network.checkpoint import Checkpoint
from insitu_ros.network.features import resize_to_patch_grid
from insitu_ros.network.modules.backbone import MIN_UNMERGED_GROUP_COUNT, OUTPUT_LAYERS, compute_detail_features
from insitu_ros.network.modules.encoder_network import build_encoder_network
from insitu_ros.simulation.scenes import Clutter

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def backbone():
    return build_encoder_network(Checkpoint.read(), "").backbone


def render_batch(patch_count, stamps=(0,)):
    scene = Clutter()
    return torch.from_numpy(np.stack([resize_to_patch_grid(scene.shoot(stamp).image, patch_count) for stamp in stamps]))


def standardize_layers(backbone, layers):
    tokens = torch.cat([torch.layer_norm(layer, [384]) for layer in layers], -1)
    return ((tokens - backbone.mean) / backbone.std).clamp(-6, 6)


def test_dinov2_matches_the_published_implementation(backbone):
    reference = json.loads(Path(__file__).with_name("dinov2_reference.json").read_text())
    image = np.random.default_rng(reference["image_seed"]).integers(0, 256, reference["image_shape"], np.uint8)
    block_outputs = backbone.dinov2(torch.from_numpy(image)[None])
    outputs = {
        "block_4": block_outputs[3],
        "block_8": block_outputs[7],
        "final_norm": backbone.dinov2.norm(block_outputs[-1]),
    }
    for name, tokens in outputs.items():
        sample = tokens[0, reference["token_indices"]][:, reference["channel_indices"]]
        assert sample.ravel().tolist() == pytest.approx(reference[name], abs=1e-3), name


def test_with_no_group_merged_the_backbone_is_plain_dinov2(backbone):
    images = render_batch(4 * MIN_UNMERGED_GROUP_COUNT - 30)
    block_outputs = backbone.dinov2(images)
    expected = standardize_layers(backbone, [block_outputs[depth - 1] for depth in OUTPUT_LAYERS])
    assert torch.allclose(backbone(images)["tokens"], expected, atol=0.01)


def test_token_merging_matches_a_plain_loop(backbone):
    images = render_batch(320, stamps=(0, 2))
    column_count = images.shape[2] // 14
    cls_token, groups = backbone.run_early_blocks(images[1:])
    details = backbone.detail_probe(compute_detail_features(groups))[0, :, 0]
    unmerged = details.topk(MIN_UNMERGED_GROUP_COUNT).indices.tolist()
    assert len(unmerged) < len(details)

    # Attention does not depend on the order of the tokens, so any order will do.
    sequence = [cls_token[0, 0]]
    sources = {-1: (cls_token[0, 0], 0)}  # by patch index: its early token, and its index in the sequence
    for group_index, group in enumerate(groups[0]):
        group_row, group_column = divmod(group_index, column_count // 2)
        if group_index not in unmerged:
            sequence.append(group.mean(0))
        for corner, token in enumerate(group):
            if group_index in unmerged:
                sequence.append(token)
            patch_index = (2 * group_row + corner // 2) * column_count + 2 * group_column + corner % 2
            sources[patch_index] = (token, len(sequence) - 1)
    early_tokens, sequence_indices = zip(*(sources[index] for index in sorted(sources)), strict=True)

    layers = [torch.stack(early_tokens)]
    tokens = torch.stack(sequence)
    for depth in range(5, 13):
        tokens = backbone.dinov2.blocks[depth - 1](tokens[None])[0]
        if depth in OUTPUT_LAYERS:
            layers.append(layers[0] + (tokens - torch.stack(sequence))[list(sequence_indices)])
    assert torch.allclose(backbone(images)["tokens"][1], standardize_layers(backbone, layers), atol=0.01)
