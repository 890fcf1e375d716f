"""Chooses between the GPU and the CPU."""

import ctypes
import logging
from functools import cache

from insitu_ros.errors import ModelError

NO_DRIVER = "no NVIDIA driver is installed"

logger = logging.getLogger(__name__)


def should_use_cuda(device: str) -> bool:
    """Resolve the `device` setting. `cpu` touches neither the driver nor torch."""
    if device == "cpu":
        return False
    problem = find_cuda_problem()
    if problem is None:
        return True
    if device == "cuda":
        raise ModelError(f"device is cuda, but {problem}. Use device auto or cpu to run without a GPU.")
    _log_fallback(problem)
    return False


@cache
def find_cuda_problem() -> str | None:
    """Return why the GPU cannot be used, or None if a test kernel gives the right result on it.

    `torch.cuda.is_available` is not enough: it is also true for a GPU that this build of torch has no kernels for, or
    whose memory is full.
    """
    try:
        ctypes.CDLL("libcuda.so.1")  # importing torch takes seconds, which a machine without a driver can save
    except OSError:
        return NO_DRIVER
    import torch

    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA; install a CUDA build of torch"
    try:
        # cuDNN, cuBLAS and torch's own kernels are compiled separately, and each may lack this architecture.
        ones = torch.ones(1, 1, 8, 8, dtype=torch.float16, device="cuda")
        total = (torch.nn.functional.conv2d(ones, ones[..., :1, :1]) @ ones).sum().item()
    except Exception as error:  # torch raises several unrelated types while it initializes CUDA
        first_line = str(error).strip().partition("\n")[0]
        return f"torch {torch.__version__} cannot run a kernel on the GPU ({first_line})"
    return None if total == 8**3 else f"a test kernel on the GPU gave {total} instead of {8**3}"


@cache  # once a process, although each network asks
def _log_fallback(problem: str) -> None:
    logger.log(logging.INFO if problem == NO_DRIVER else logging.WARNING, "Using the CPU, because %s.", problem)
