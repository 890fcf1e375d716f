"""Creates the runners for a checkpoint's networks.

Imports are deferred: a GPU needs no OpenVINO, and a CPU needs torch only for the first export.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from insitu_ros.config import Config
from insitu_ros.network import features
from insitu_ros.network.checkpoint import Checkpoint
from insitu_ros.network.runtime.device import should_use_cuda

Runner = Callable[..., dict[str, np.ndarray]]  # thread-safe; takes batched arrays, and returns them by output name


def create_encoder_runner(checkpoint: Checkpoint, config: Config) -> tuple[Runner, str]:
    """Return the encoder network's runner, and a description of its device and precision."""
    if should_use_cuda(config.device):
        from insitu_ros.network.modules.encoder_network import build_encoder_network
        from insitu_ros.network.runtime.cuda_runner import CudaRunner

        return CudaRunner(build_encoder_network(checkpoint, config.backbone)), "cuda (float16)"

    from insitu_ros.network.runtime.openvino_runner import get_shared_runner, select_int8_weight_limit

    activation_ranges = checkpoint.get_weights_by_prefix("range.")
    weight_limit = select_int8_weight_limit(config.precision) if activation_ranges else 0
    export = partial(_export_encoder, checkpoint, config.backbone, activation_ranges, weight_limit)
    runner = get_shared_runner(f"{checkpoint.fingerprint} {weight_limit}", export)
    return runner, "cpu (int8)" if weight_limit else "cpu (float)"


def create_head_runner(checkpoint: Checkpoint, name: str, device: str) -> Runner:
    """Return the runner of the `locator` or the `refiner`, which the store calls with a varying batch size."""
    if should_use_cuda(device):
        from insitu_ros.network.modules.encoder_network import build_head
        from insitu_ros.network.runtime.cuda_runner import CudaRunner

        return CudaRunner(build_head(checkpoint, name))

    from insitu_ros.network.runtime.openvino_runner import get_shared_runner

    export = partial(_export_head, checkpoint, name)
    return get_shared_runner(f"{checkpoint.fingerprint} {name}", export, static_shapes=False)


def _export_encoder(
    checkpoint: Checkpoint, backbone: str, activation_ranges: dict[str, np.ndarray], weight_limit: int
) -> Any:
    import torch

    from insitu_ros.network.modules.dinov2 import get_dynamic_image_shape
    from insitu_ros.network.modules.encoder_network import build_encoder_network
    from insitu_ros.network.runtime.openvino_export import export_graph, quantize_graph

    network = build_encoder_network(checkpoint, backbone)
    example = torch.zeros(1, checkpoint.input_size, checkpoint.input_size, 3, dtype=torch.uint8)
    graph = export_graph(network, (example,), get_dynamic_image_shape() if checkpoint.kind == "detector" else None)
    if weight_limit:
        quantize_graph(graph, network, activation_ranges, weight_limit)
    return graph


def _export_head(checkpoint: Checkpoint, name: str) -> Any:
    import torch
    from torch.export import Dim

    from insitu_ros.network.modules.encoder_network import build_head
    from insitu_ros.network.runtime.openvino_export import export_graph

    head = build_head(checkpoint, name)
    dynamic_batch = {0: Dim.AUTO}
    dynamic_grid = {1: Dim.AUTO, 2: Dim.AUTO}
    # The examples' dynamic sizes are arbitrary, but above 1, which the exporter would treat as static.
    if name == "refiner":
        crops = torch.zeros(3, features.REFINER_CROP_SIZE, features.REFINER_CROP_SIZE, features.REFINER_CROP_CHANNELS)
        return export_graph(head, (crops,), (dynamic_batch,))
    examples = (
        torch.zeros(3, 12, 16, features.SIMILARITY_CHANNELS),
        torch.zeros(1, 12, 16, features.PROPOSAL_CHANNELS),
        torch.zeros(1, 12, 16, features.CONTEXT_CHANNELS),
    )
    return export_graph(head, examples, (dynamic_batch | dynamic_grid, dynamic_grid, dynamic_grid))
