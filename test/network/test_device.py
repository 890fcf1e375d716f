"""Device selection, with a simulated driver."""

import ctypes
import subprocess
import sys

import pytest
import torch

from insitu_ros.errors import ModelError
from insitu_ros.network.runtime import device


@pytest.fixture(autouse=True)
def clear_caches():
    for function in (device.find_cuda_problem, device._log_fallback):
        function.cache_clear()
    yield
    device.find_cuda_problem.cache_clear()


@pytest.fixture(params=["no driver", "CPU build", "no kernel"])
def expected_reason(request, monkeypatch):
    """Make the GPU unusable in one way, and return what the message must say."""

    def load_library(name):
        if request.param == "no driver":
            raise OSError(name)

    def launch_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nA long hint")

    monkeypatch.setattr(ctypes, "CDLL", load_library)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.version, "cuda", None if request.param == "CPU build" else "13.0")
    monkeypatch.setattr(torch, "ones", launch_kernel)
    reasons = {"no driver": "no NVIDIA driver", "CPU build": "built without CUDA", "no kernel": "no kernel image"}
    return reasons[request.param]


def test_auto_falls_back_to_the_cpu_and_logs_why_once(expected_reason, caplog):
    caplog.set_level("INFO")
    assert [device.should_use_cuda("auto") for _ in range(3)] == [False] * 3
    [message] = caplog.messages
    assert expected_reason in message


def test_cuda_fails_with_the_reason(expected_reason):
    with pytest.raises(ModelError, match=expected_reason):
        device.should_use_cuda("cuda")


def test_cpu_does_not_probe_the_gpu():
    assert not device.should_use_cuda("cpu")
    assert device.find_cuda_problem.cache_info().misses == 0


def test_importing_the_recognizer_loads_neither_runtime():
    program = "import sys, insitu_ros.recognizer; print({'openvino', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
