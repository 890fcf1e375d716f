"""Runs a torch module on a GPU in float16, replaying one CUDA graph for each input shape."""

import threading
from collections import OrderedDict

import numpy as np
import torch

MAX_GRAPH_COUNT = 32  # for each runner; the least recently used graph is evicted
WARMUP_RUN_COUNT = 2  # cuDNN and cuBLAS select kernels and allocate on first use, which a capture cannot include

InputLayout = tuple[tuple[int, ...], torch.dtype]

_capture_lock = threading.Lock()  # torch supports one capture at a time in a process
# torch hands out 32 streams in rotation, so two runners can get the same one. They then share its lock, since work
# that one launched would become part of the other's capture.
_stream_locks: dict[int, threading.Lock] = {}


class CudaRunner:
    """Calls a module with NumPy arrays, on one CUDA stream. Thread-safe.

    The first input's batch is padded to a power of two, so that a varying object count needs few graphs.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        self._stream = torch.cuda.Stream()
        self._lock = _stream_locks.setdefault(self._stream.cuda_stream, threading.Lock())
        self._graphs: OrderedDict[tuple[InputLayout, ...], _CapturedGraph] = OrderedDict()
        with self._lock, torch.cuda.stream(self._stream):
            self._module = module.half().cuda()

    def __call__(self, *inputs: np.ndarray) -> dict[str, np.ndarray]:
        layouts = _get_padded_layouts(inputs)
        with self._lock, torch.cuda.stream(self._stream):
            if layouts not in self._graphs:
                self._graphs[layouts] = _CapturedGraph(self._module, layouts, self._stream)
                if len(self._graphs) > MAX_GRAPH_COUNT:
                    self._graphs.popitem(last=False)
            self._graphs.move_to_end(layouts)
            return self._graphs[layouts].replay_with(inputs)


def _get_padded_layouts(inputs: tuple[np.ndarray, ...]) -> tuple[InputLayout, ...]:
    shapes = [array.shape for array in inputs]
    padded_batch_size = 1 << (len(inputs[0]) - 1).bit_length()
    shapes[0] = (padded_batch_size, *shapes[0][1:])
    dtypes = [torch.uint8 if array.dtype == np.uint8 else torch.float32 for array in inputs]
    return tuple(zip(shapes, dtypes, strict=True))


class _CapturedGraph:
    """A CUDA graph with its static tensors and pinned host buffers. `stream` must be current during every call."""

    @torch.no_grad()
    def __init__(self, module: torch.nn.Module, layouts: tuple[InputLayout, ...], stream: torch.cuda.Stream) -> None:
        self._module = module
        self._stream = stream
        self._graph = torch.cuda.CUDAGraph()
        self._host_inputs = [torch.zeros(shape, dtype=dtype, pin_memory=True) for shape, dtype in layouts]
        self._device_inputs = [tensor.cuda() for tensor in self._host_inputs]
        for _ in range(WARMUP_RUN_COUNT):
            self._run_module()
        stream.synchronize()
        # Not `torch.cuda.graph`, which synchronizes the whole device and so stalls the other runners.
        with _capture_lock:
            self._graph.capture_begin(capture_error_mode="thread_local")
            try:
                self._device_outputs = self._run_module()
            finally:
                self._graph.capture_end()
        self._host_outputs = {
            name: torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
            for name, tensor in self._device_outputs.items()
        }

    def replay_with(self, inputs: tuple[np.ndarray, ...]) -> dict[str, np.ndarray]:
        for array, host_tensor, device_tensor in zip(inputs, self._host_inputs, self._device_inputs, strict=True):
            host_tensor.numpy()[: len(array)] = array
            device_tensor.copy_(host_tensor, non_blocking=True)
        self._graph.replay()
        for name, device_tensor in self._device_outputs.items():
            self._host_outputs[name].copy_(device_tensor, non_blocking=True)
        self._stream.synchronize()
        batch_size = len(inputs[0])
        return {name: tensor.numpy()[:batch_size].copy() for name, tensor in self._host_outputs.items()}

    def _run_module(self) -> dict[str, torch.Tensor]:
        inputs = [tensor.half() if tensor.is_floating_point() else tensor for tensor in self._device_inputs]
        outputs = self._module(*inputs)
        return {name: tensor.float() if tensor.is_floating_point() else tensor for name, tensor in outputs.items()}
