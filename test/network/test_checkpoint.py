"""Model directories keep their stored keys, whatever the torch attributes are called."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from insitu_ros.errors import ModelError
from insitu_ros.network.checkpoint import Checkpoint, save_module_checkpoint, write_checkpoint
from insitu_ros.network.modules.encoder_network import EncoderNetwork, build_encoder_network, build_head


@pytest.fixture(scope="module")
def checkpoint():
    return Checkpoint.read()


def list_stored_whole_frame_shapes():
    """Return the keys and shapes of format 1 for a whole-frame model with DINOv2 and 8 dimensions."""
    layers = {"head": (8, 768), "backbone.body.patches": (384, 588), "backbone.body.norm": (384,)}
    block_layers = {
        "norm1": (384,),
        "norm2": (384,),
        "qkv": (1152, 384),
        "out": (384, 384),
        "fc1": (1536, 384),
        "fc2": (384, 1536),
    }
    for index in range(12):
        layers |= {f"backbone.body.blocks.{index}.{name}": shape for name, shape in block_layers.items()}
    shapes = {"backbone.body.summary": (1, 1, 384), "backbone.body.places": (1, 384, 37, 37)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return shapes


def test_the_shipped_model_keeps_its_fingerprint(checkpoint):
    """A new fingerprint makes every memory recompute its descriptors, so only new weights may change it."""
    assert checkpoint.fingerprint == "37004749878fe84a"


def test_writing_the_shipped_model_reproduces_its_files(checkpoint, tmp_path):
    write_checkpoint(tmp_path, checkpoint.kind, checkpoint.weights, checkpoint.input_size, checkpoint.network_arguments)
    for name in ("model.json", "weights.safetensors"):
        assert (tmp_path / name).read_bytes() == (checkpoint.directory / name).read_bytes()


def test_every_shipped_weight_and_int8_range_belongs_to_a_module(checkpoint):
    network = EncoderNetwork()
    expected = {key for key in network.state_dict() if not key.startswith("backbone.dinov2.")}
    for name in ("locator", "refiner"):
        expected |= {f"{name}.{key}" for key in build_head(checkpoint, name).state_dict()}
    other_prefixes = ("range.", "match_score.", "frame_score.", "presence_score.", "patch_moments")
    assert {key for key in checkpoint.weights if not key.startswith(other_prefixes)} == expected

    ranges = checkpoint.get_weights_by_prefix("range.")
    assert len(ranges) == 12 * 4 + 4  # four linear layers in each block, and the first layers of the heads
    for name, bounds in ranges.items():
        assert bounds.shape == (2, network.get_submodule(name).in_features)


def test_a_whole_frame_model_is_read_and_written_with_its_stored_keys(tmp_path):
    shapes = list_stored_whole_frame_shapes()
    stored = {key: np.full(shape, index, np.float32) for index, (key, shape) in enumerate(shapes.items())}
    arguments = {"backbone": "dinov2", "dimensions": 8}
    save_file(stored, tmp_path / "weights.safetensors")
    metadata = {"format": 1, "kind": "whole_frame", "side": 112, "network": arguments}
    (tmp_path / "model.json").write_text(json.dumps(metadata))

    network = build_encoder_network(Checkpoint.read(str(tmp_path)), "")
    assert np.array_equal(network.backbone.body.cls_token, stored["backbone.body.summary"])
    save_module_checkpoint(tmp_path, "whole_frame", network, 112, arguments)
    rewritten = load_file(tmp_path / "weights.safetensors")
    assert rewritten.keys() == stored.keys()
    assert all(np.array_equal(rewritten[key], array) for key, array in stored.items())


def test_missing_or_misshapen_weights_are_reported(checkpoint):
    key = "locator.output_projection.bias"
    incomplete = {name: array for name, array in checkpoint.weights.items() if name != key}
    with pytest.raises(ModelError, match=r"lack output_projection\.bias"):
        build_head(replace(checkpoint, weights=incomplete), "locator")
    with pytest.raises(ModelError, match="do not fit the network"):
        build_head(replace(checkpoint, weights=incomplete | {key: np.zeros(3, np.float32)}), "locator")


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ('{"format": 2, "kind": "detector"}', "needs a newer insitu_ros"),
        ('{"format": 1, "kind": "tracker"}', "needs a newer insitu_ros"),
        ('{"format": 1, "kind": "detector"}', "is not a model directory"),
        ("{", "is not a model directory"),
    ],
)
def test_unknown_or_damaged_metadata_is_rejected(checkpoint, tmp_path, metadata, message):
    shutil.copy(checkpoint.directory / "weights.safetensors", tmp_path)
    (tmp_path / "model.json").write_text(metadata)
    with pytest.raises(ModelError, match=message):
        Checkpoint.read(str(tmp_path))
