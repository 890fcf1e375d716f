"""Converts a torch module to an OpenVINO graph, and quantizes its linear layers to int8."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from insitu_ros.network.runtime.openvino_import import openvino, ops

MAX_ACTIVATION_LEVEL = 255  # activations are uint8
MAX_INT8_WEIGHT = 127


class _QuantizedLinear(NamedTuple):
    input_low: np.ndarray  # (inputs,): the activation that maps to level 0
    input_high: np.ndarray  # (inputs,): the activation that maps to level 255
    weight: np.ndarray  # (outputs, inputs) int8
    weight_scale: np.ndarray  # (outputs, 1)
    bias: np.ndarray  # (outputs,)


def export_graph(
    module: torch.nn.Module, examples: tuple[torch.Tensor, ...], dynamic_shapes: Any = None
) -> openvino.Model:
    """Export a module whose `forward` returns a dictionary. Its keys become the graph's output names."""
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        output_names = list(module.eval()(*examples))
        program = torch.export.export(module, examples, dynamic_shapes=dynamic_shapes, strict=False)
        graph = openvino.convert_model(program)
    for index, port in enumerate(graph.inputs):  # an output that has an input's name would lose it when saved
        port.get_tensor().set_names({f"input{index}"})
    for output, name in zip(graph.outputs, output_names, strict=True):
        output.get_tensor().set_names({name})
    return graph


def quantize_graph(
    graph: openvino.Model, module: torch.nn.Module, activation_ranges: Mapping[str, np.ndarray], weight_limit: int
) -> None:
    """Quantize the linear layers named in `activation_ranges` in place, to weights within ±`weight_limit`.

    A range is (2, inputs): the lowest and the highest value to represent in each input channel.
    """
    unmatched_layers = {
        _get_weight_signature(module.get_parameter(f"{name}.weight").detach().numpy()): name
        for name in activation_ranges
    }
    build_layer = _build_matmul if weight_limit == MAX_INT8_WEIGHT else _build_convolution
    for matmul in [node for node in graph.get_ordered_ops() if node.get_type_name() == "MatMul"]:
        weight = _find_source_node(matmul.input_value(1))
        if weight.get_type_name() != "Constant":
            continue
        name = unmatched_layers.pop(_get_weight_signature(weight.data), None)
        if name is None:
            continue
        [addition] = [consumer.get_node() for consumer in matmul.output(0).get_target_inputs()]
        bias_port = 1 if addition.input_value(0).get_node().get_name() == matmul.get_name() else 0
        bias = np.ravel(_find_source_node(addition.input_value(bias_port)).data)
        layer = _quantize_linear(weight.data, bias, activation_ranges[name], weight_limit)
        openvino.utils.replace_node(addition, build_layer(matmul.input_value(0), layer))
    if unmatched_layers:
        raise RuntimeError(f"The exported graph lacks the layers {', '.join(unmatched_layers.values())}")
    graph.validate_nodes_and_infer_types()


def _quantize_linear(
    weight: np.ndarray, bias: np.ndarray, activation_range: np.ndarray, weight_limit: int
) -> _QuantizedLinear:
    """Scale each input channel separately and fold the scale into the weights, which handles outlier channels."""
    low, high = activation_range.astype(np.float32)
    activation_step = (high - low) / MAX_ACTIVATION_LEVEL
    scaled_weight = weight * activation_step
    weight_scale = np.abs(scaled_weight).max(1, keepdims=True) / weight_limit
    int8_weight = np.round(scaled_weight / weight_scale).astype(np.int8)
    # The zero point's offset joins the bias, so that the runtime sees one addition and fuses it.
    offset = ((int8_weight * weight_scale) @ (low / activation_step)).astype(np.float32)
    return _QuantizedLinear(low, high, int8_weight, weight_scale, bias + offset)


def _build_matmul(inputs: Any, layer: _QuantizedLinear) -> Any:
    channel_shape = (1,) * (len(inputs.get_partial_shape()) - 1) + (-1,)
    weight = _dequantize_weight(layer.weight, layer.weight_scale)
    product = ops.matmul(_quantize_activations(inputs, layer, channel_shape), weight, False, True)
    return ops.add(product, ops.constant(layer.bias.reshape(channel_shape)))


def _build_convolution(inputs: Any, layer: _QuantizedLinear) -> Any:
    """Build the layer as a 1×1 convolution. Without VNNI, that is over twice as fast as an int8 MatMul."""
    channel_shape = (1, -1, 1, 1)
    is_grid = len(inputs.get_partial_shape()) == 4
    grid = ops.transpose(inputs if is_grid else ops.unsqueeze(inputs, 1), [0, 3, 1, 2])
    kernel = _dequantize_weight(layer.weight[..., None, None], layer.weight_scale[..., None, None])
    grid = ops.convolution(_quantize_activations(grid, layer, channel_shape), kernel, [1, 1], [0, 0], [0, 0], [1, 1])
    grid = ops.transpose(ops.add(grid, ops.constant(layer.bias.reshape(channel_shape))), [0, 2, 3, 1])
    return grid if is_grid else ops.squeeze(grid, 1)


def _quantize_activations(inputs: Any, layer: _QuantizedLinear, channel_shape: tuple[int, ...]) -> Any:
    bounds = (layer.input_low, layer.input_high, 0, MAX_ACTIVATION_LEVEL)
    constants = [ops.constant(np.float32(bound).reshape(channel_shape)) for bound in bounds]
    return ops.fake_quantize(inputs, *constants, MAX_ACTIVATION_LEVEL + 1)


def _dequantize_weight(int8_weight: np.ndarray, scale: np.ndarray) -> Any:
    return ops.multiply(ops.convert(ops.constant(int8_weight), np.float32), ops.constant(scale))


def _find_source_node(value: Any) -> Any:
    """Follow first inputs back to a constant, or to the graph's input if there is none."""
    node = value.get_node()
    while node.get_type_name() != "Constant" and node.get_input_size():
        node = node.input_value(0).get_node()
    return node


def _get_weight_signature(weight: np.ndarray) -> tuple[tuple[int, ...], bytes]:
    """Identify a layer by its weights, since the conversion does not keep module names."""
    return weight.shape, weight.ravel()[:16].tobytes()
