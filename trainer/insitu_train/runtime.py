"""The execution environment of a run: device and precision, processes, progress bars and atomic writes."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import cache
from multiprocessing import get_context
from pathlib import Path
from typing import Any, TypeVar

import cv2
import torch
from accelerate import Accelerator
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from insitu_ros.errors import BadInput

Result = TypeVar("Result")

CPU_CORE_COUNT = len(os.sched_getaffinity(0))
HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"


def create_accelerator(precision: str) -> Accelerator:
    """Use `DEVICE` and every process that `torchrun` started. `precision` is a value of --precision."""
    if precision == "fp16" and not HAS_GPU:
        raise BadInput("--precision fp16 needs a GPU, and torch.cuda.is_available() is False")
    if precision == "auto" and HAS_GPU:
        precision = "bf16" if _has_native_bfloat16("cuda") else "fp16"
    elif precision == "auto":
        precision = "no"
    return Accelerator(cpu=not HAS_GPU, mixed_precision=precision)


def autocast_bfloat16(device: str = "cpu") -> torch.autocast:
    """Return a bfloat16 autocast context, which is disabled if `device` would only emulate that type."""
    return torch.autocast(device, torch.bfloat16, enabled=_has_native_bfloat16(device))


def _has_native_bfloat16(device: str) -> bool:
    if device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return "BF16" in _get_openvino_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def _get_openvino_core() -> Any:
    # Imported on demand, because the whole-frame experiments do not use OpenVINO.
    from insitu_ros.network.runtime.openvino_runner import get_core

    return get_core()


def is_main_process() -> bool:
    """Under `torchrun`, only rank 0 prints and writes results."""
    return os.environ.get("RANK", "0") == "0"


def show_progress(items: Iterable[Any], title: str, total: int | None = None) -> tqdm:
    """Wrap `items` in a progress bar that only the main process draws."""
    return tqdm(items, title, total, leave=False, disable=not is_main_process(), mininterval=1, miniters=0)


def map_in_processes(title: str, function: Callable[..., Result], argument_tuples: Sequence[tuple]) -> list[Result]:
    """Return `function(*arguments)` for each tuple, in order, from one single-threaded process per CPU core."""
    if not argument_tuples:
        return []
    argument_columns = zip(*argument_tuples, strict=True)
    results = _get_process_pool().map(function, *argument_columns)
    return list(show_progress(results, title, len(argument_tuples)))


@cache
def _get_process_pool() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(CPU_CORE_COUNT, get_context("spawn"), initializer=_limit_to_one_thread)


def _limit_to_one_thread() -> None:
    import scipy.linalg  # noqa: F401  # SciPy bundles its own BLAS, which must be loaded before it can be limited

    threadpool_limits(1)
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    _get_openvino_core().set_property("CPU", {"INFERENCE_NUM_THREADS": 1})


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path at which to create a file or a directory, and rename it to `path` on success."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f"{path.name}.{os.getpid()}.part")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        if temporary_path.is_dir():
            shutil.rmtree(temporary_path)
        else:
            temporary_path.unlink(missing_ok=True)
