"""The runner's streams, padding and graph cache, with CUDA replaced by the CPU. `make gpu-check` tests a real GPU."""

import itertools
from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
import torch

from insitu_ros.network.runtime import cuda_runner

STREAM_POOL_SIZE = 32


class AddOffset(torch.nn.Module):
    def forward(self, batch, offset):
        return {"sum": batch + offset}


@pytest.fixture
def cuda(monkeypatch):
    """Return the mock of `torch.cuda`. A replay runs the module again, into the static outputs."""

    class ReplayedGraph(cuda_runner._CapturedGraph):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self._graph.replay = lambda: self._device_outputs.update(self._run_module())

    def ignore_pinning(allocate):
        return lambda *shape, pin_memory=False, **options: allocate(*shape, **options)

    stream_ids = itertools.cycle(range(STREAM_POOL_SIZE))
    cuda = mock.Mock()
    cuda.Stream.side_effect = lambda: mock.Mock(cuda_stream=next(stream_ids))
    cuda.CUDAGraph.side_effect = lambda: mock.Mock()
    cuda.stream.side_effect = nullcontext
    monkeypatch.setattr(torch, "cuda", cuda)
    monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor, *_: tensor.clone())
    monkeypatch.setattr(torch, "zeros", ignore_pinning(torch.zeros))
    monkeypatch.setattr(torch, "empty", ignore_pinning(torch.empty))
    monkeypatch.setattr(cuda_runner, "_CapturedGraph", ReplayedGraph)
    return cuda


def test_any_batch_size_runs_on_one_stream_with_few_graphs(cuda):
    runner = cuda_runner.CudaRunner(AddOffset())
    offset = np.float32([[1, 2]])
    batches = [np.full((size, 2), size, np.float32) for size in range(1, 65)]
    outputs = [runner(batch, offset)["sum"] for batch in batches]  # kept, since a later call must not overwrite one
    for batch, output in zip(batches, outputs, strict=True):
        np.testing.assert_array_equal(output, batch + offset, strict=True)
    assert (cuda.Stream.call_count, cuda.CUDAGraph.call_count) == (1, 7)


def test_the_least_recently_used_graph_is_evicted(cuda):
    runner = cuda_runner.CudaRunner(AddOffset())
    limit = cuda_runner.MAX_GRAPH_COUNT
    for width in [*range(1, limit + 1), 1, limit + 1, 1, 2]:
        runner(np.zeros((1, width), np.float32), np.zeros(1, np.float32))
    assert cuda.CUDAGraph.call_count == limit + 2


def test_runners_that_get_the_same_stream_use_the_same_lock(cuda):
    runners = [cuda_runner.CudaRunner(AddOffset()) for _ in range(STREAM_POOL_SIZE + 1)]
    assert runners[0]._lock is runners[-1]._lock is not runners[1]._lock
