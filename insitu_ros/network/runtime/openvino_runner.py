"""Runs an exported graph on the CPU. The export is cached on disk, so that a warm start does not import torch."""

import hashlib
import os
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache, partial
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np
from platformdirs import user_cache_path

from insitu_ros.network.runtime.openvino_import import openvino

MAX_COMPILED_SHAPE_COUNT = 5  # detection, classification and learning use four shapes
NETWORK_SOURCE_DIRECTORY = Path(__file__).parents[1]


@cache
def get_core() -> openvino.Core:
    return openvino.Core()


def select_int8_weight_limit(precision: str) -> int:
    """Return the largest int8 weight that cannot overflow on this CPU, or 0 to stay in floating point."""
    if precision == "float" or (precision == "auto" and b"vnni" not in Path("/proc/cpuinfo").read_bytes()):
        return 0  # with AVX2 alone, int8 is no faster than float32, and less accurate
    # Without VNNI, pairs of 8-bit products are summed in 16 bits, and overflow unless the weights have only 7 bits.
    # The runtime does not report whether it uses VNNI, but every CPU on which it uses bfloat16 has VNNI too.
    return 127 if "BF16" in get_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES") else 63


def load_cached_graph(key: str, export: Callable[[], openvino.Model]) -> openvino.Model:
    """Read the graph cached under `key`. Call `export` if it is missing or damaged, or if the source has changed."""
    source = b"".join(path.read_bytes() for path in sorted(NETWORK_SOURCE_DIRECTORY.rglob("*.py")))
    digest = hashlib.sha256(f"{key} {openvino.get_version()}".encode() + source).hexdigest()[:24]
    path = user_cache_path("insitu_ros") / f"{digest}.xml"
    with suppress(RuntimeError):
        return get_core().read_model(path)
    graph = export()
    with suppress(OSError, RuntimeError):  # with a full or read-only disk, only the next start is slower
        _save_graph(graph, path)
        return get_core().read_model(path)  # a reloaded graph rounds differently, and later starts will use that one
    return graph


def _save_graph(graph: openvino.Model, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as temporary_directory:
        temporary_path = Path(temporary_directory, path.name)
        openvino.save_model(graph, temporary_path, compress_to_fp16=False)
        for suffix in (".bin", ".xml"):  # the XML last, so that a reader never finds it without its weights
            os.replace(temporary_path.with_suffix(suffix), path.with_suffix(suffix))


class OpenVinoRunner:
    """Calls a graph with NumPy arrays. Thread-safe.

    A graph that is compiled for static shapes is much faster, so by default one is compiled for each input shape.
    """

    def __init__(self, graph: openvino.Model, static_shapes: bool = True) -> None:
        self._static_shapes = static_shapes
        self._get_request = lru_cache(MAX_COMPILED_SHAPE_COUNT)(partial(_compile_graph, graph))
        self._lock = threading.Lock()

    def __call__(self, *inputs: np.ndarray) -> dict[str, np.ndarray]:
        shapes = tuple(array.shape for array in inputs) if self._static_shapes else ()
        with self._lock:
            results = self._get_request(shapes).infer(list(inputs), share_inputs=True)
        return {output.get_any_name(): array for output, array in results.items()}


def _compile_graph(graph: openvino.Model, shapes: tuple[tuple[int, ...], ...]) -> openvino.InferRequest:
    graph = graph.clone()
    if shapes:
        graph.reshape({index: list(shape) for index, shape in enumerate(shapes)})
    return get_core().compile_model(graph, "CPU", {"ENABLE_CPU_PINNING": False}).create_infer_request()


_live_runners: WeakValueDictionary[str, OpenVinoRunner] = WeakValueDictionary()


def get_shared_runner(key: str, export: Callable[[], openvino.Model], static_shapes: bool = True) -> OpenVinoRunner:
    """Return the runner for `key`. All its users in a process share the compiled graphs, and the last frees them."""
    runner = _live_runners.get(key)
    if runner is None:
        runner = OpenVinoRunner(load_cached_graph(key, export), static_shapes)
        _live_runners[key] = runner
    return runner
