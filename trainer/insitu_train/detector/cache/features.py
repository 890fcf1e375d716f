"""Runs the frozen backbone over images, with the runtime and precision that the product uses on this machine."""

from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

from insitu_ros.network.modules.backbone import TokenMergingBackbone
from insitu_ros.network.modules.dinov2 import get_dynamic_image_shape
from insitu_ros.network.runtime.openvino_export import export_graph, quantize_graph
from insitu_ros.network.runtime.openvino_runner import OpenVinoRunner, select_int8_weight_limit
from insitu_train.detector.cache import storage
from insitu_train.detector.cache.backbone_statistics import RANGE_PREFIX, WEIGHT_PREFIX, load_pretrained_backbone
from insitu_train.detector.cache.episodes import IMAGE_KINDS, TOKEN_QUANTIZATION_SCALE, Episode
from insitu_train.detector.cache.storage import Tensors
from insitu_train.runtime import HAS_GPU

GPU_BATCH_SIZE = 20  # images
EXPORT_EXAMPLE_SHAPE = (1, 336, 448, 3)  # the exported graph accepts any image size


class FeatureExtractor:
    def __init__(self, statistics_path: Path) -> None:
        """`statistics_path` has the result of `fit_backbone_statistics`."""
        statistics = load_file(statistics_path)
        backbone = load_pretrained_backbone()
        backbone.load_state_dict(_select_by_prefix(statistics, WEIGHT_PREFIX), strict=False)
        if HAS_GPU:
            self._backbone = backbone.cuda().half()
        else:
            self._runner = _create_openvino_runner(backbone, _select_by_prefix(statistics, RANGE_PREFIX))

    def extract_tokens(self, images: np.ndarray) -> np.ndarray:
        """From (image_count, height, width, 3) BGR uint8, return (image_count, 1 + patch_count, 1152) int8."""
        if HAS_GPU:
            batches = torch.from_numpy(images).split(GPU_BATCH_SIZE)
            outputs = (self._backbone(batch.cuda())["tokens"] for batch in batches)
        else:
            outputs = (torch.from_numpy(self._runner(image[None])["tokens"]) for image in images)
        quantized_outputs = [(tokens * TOKEN_QUANTIZATION_SCALE).round().to(torch.int8).cpu() for tokens in outputs]
        return torch.cat(quantized_outputs).numpy()


def cache_tokens(extractor: FeatureExtractor, episode: Episode) -> None:
    tokens = {f"{kind}s": extractor.extract_tokens(episode.read_images(kind).numpy()) for kind in IMAGE_KINDS}
    storage.save_tensors(tokens, episode.get_path(storage.TOKEN_DIRECTORY))


def _create_openvino_runner(backbone: TokenMergingBackbone, activation_ranges: Tensors) -> OpenVinoRunner:
    example_images = torch.zeros(EXPORT_EXAMPLE_SHAPE, dtype=torch.uint8)
    graph = export_graph(backbone, (example_images,), get_dynamic_image_shape())
    weight_limit = select_int8_weight_limit("auto")
    if weight_limit:
        ranges = {name: bounds.numpy() for name, bounds in activation_ranges.items()}
        quantize_graph(graph, backbone, ranges, weight_limit)
    return OpenVinoRunner(graph)


def _select_by_prefix(tensors: Tensors, prefix: str) -> Tensors:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
