"""Every way of running the network gives the torch module's results."""

import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch

from insitu_ros.config import Config
from insitu_ros.network.checkpoint import Checkpoint
from insitu_ros.network.features import dequantize_patches, resize_to_patch_grid
from insitu_ros.network.modules.encoder_network import build_encoder_network
from insitu_ros.network.runtime.device import find_cuda_problem
from insitu_ros.network.runtime.factory import create_encoder_runner
from insitu_ros.network.runtime.openvino_runner import get_core
from insitu_ros.recognizer import Recognizer

pytestmark = pytest.mark.usefixtures("encoder")


@pytest.fixture(scope="module")
def reference_outputs(clutter_frames):
    """Images with and without token merging, each with torch's float32 outputs."""
    network = build_encoder_network(Checkpoint.read(), "")
    images = [resize_to_patch_grid(clutter_frames[0].image, patch_count)[None] for patch_count in (144, 768)]
    return [
        (image, {name: tensor.numpy() for name, tensor in network(torch.from_numpy(image)).items()}) for image in images
    ]


def compute_min_cosines(precision, reference_outputs):
    """Return the lowest median patch cosine and the lowest global cosine between the export and torch."""
    runner, device = create_encoder_runner(Checkpoint.read(), Config(device="cpu", precision=precision))
    assert device == f"cpu ({precision})"
    cosines = []
    for image, expected in reference_outputs:
        actual = runner(image)
        patch_cosines = (dequantize_patches(actual) * dequantize_patches(expected)).sum(1)
        cosines.append((np.median(patch_cosines), actual["global_embedding"][0] @ expected["global_embedding"][0]))
    return np.min(cosines, axis=0)


def test_the_float_export_agrees_with_torch(reference_outputs):
    is_float32 = get_core().get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name() == "f32"
    assert compute_min_cosines("float", reference_outputs).min() > (0.999 if is_float32 else 0.98)


def test_the_int8_export_agrees_with_torch(reference_outputs):
    patch_cosine, global_cosine = compute_min_cosines("int8", reference_outputs)
    assert patch_cosine > 0.96
    assert global_cosine > 0.93


def test_users_in_one_process_share_a_runner_and_the_last_one_frees_it():
    checkpoint = Checkpoint.read()
    is_default_int8 = create_encoder_runner(checkpoint, Config(device="cpu"))[1] == "cpu (int8)"
    config = Config(device="cpu", precision="float" if is_default_int8 else "int8")  # one that no fixture holds
    runner, _ = create_encoder_runner(checkpoint, config)
    assert create_encoder_runner(checkpoint, config)[0] is runner
    reference = weakref.ref(runner)
    del runner
    assert reference() is None


def test_a_warm_start_on_a_cpu_does_not_import_torch(taught_memory_path):
    program = """
import sys, numpy
from insitu_ros.recognizer import Recognizer
Recognizer(sys.argv[1], device="cpu").detect(numpy.zeros((480, 640, 3), "uint8"))
sys.exit("torch" in sys.modules)"""
    command = [sys.executable, "-c", program, taught_memory_path]
    Recognizer(taught_memory_path, device="cpu").close()  # fills the export cache
    assert subprocess.run(command).returncode == 0


def test_the_gpu_check_passes_with_a_gpu_and_fails_with_the_reason_without_one(pytestconfig):
    result = subprocess.run(
        [sys.executable, pytestconfig.rootpath / "benchmarks/gpu_check.py"], capture_output=True, text=True
    )
    problem = find_cuda_problem()
    assert result.returncode == (1 if problem else 0), result.stdout + result.stderr
    assert problem is None or f"There is no usable GPU: {problem}" in result.stderr
