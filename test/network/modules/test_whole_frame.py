"""The trainer's tests, whose environment has torchvision, cover the outputs of these networks."""

import sys

import pytest

from insitu_ros.errors import ModelError
from insitu_ros.network.checkpoint import write_checkpoint
from insitu_ros.network.modules.whole_frame import WholeFrame
from insitu_ros.recognizer import Recognizer


@pytest.fixture(autouse=True)
def hide_torchvision(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchvision", None)
    monkeypatch.setitem(sys.modules, "torchvision.models", None)


def test_a_resnet_model_without_torchvision_says_what_to_install(tmp_path):
    write_checkpoint(tmp_path / "model", "whole_frame", {}, 64, {"backbone": "resnet50", "dimensions": 8})
    with pytest.raises(ModelError, match="pip install torchvision"):
        Recognizer(tmp_path / "objects.db", model=tmp_path / "model")


def test_a_dinov2_model_does_not_need_torchvision():
    assert WholeFrame("dinov2", dimensions=8).head.weight.shape == (8, 768)
