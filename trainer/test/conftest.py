import numpy as np
import pytest
import torch
from synthetic_images import draw_object, write_image

torch.set_num_threads(1)  # the tensors in these tests are too small to benefit from threads

OBJECT_NAMES = ["a $x^$", "b <b>", "c é", "d, 'd'", "e", "f"]  # with characters that plots and tables may misread


@pytest.fixture(scope="session")
def data_directory(tmp_path_factory):
    """Six objects, each with two clips of six frames."""
    root = tmp_path_factory.mktemp("clips")
    rng = np.random.default_rng(0)
    for label, name in enumerate(OBJECT_NAMES):
        for clip_index in range(2):
            for frame_index in range(6):
                write_image(root / name / f"take{clip_index}" / f"{frame_index}.png", draw_object(label, rng))
    return root


@pytest.fixture(scope="session")
def cache_directory(tmp_path_factory):
    """Shared by all tests, so that each feature is computed once."""
    return tmp_path_factory.mktemp("cache")
