"""Build a transformer's ONNX graph: the parts that DINOv2 and SigLIP's two towers share.

A few channels are far larger than the rest, and use up the range of a byte. Tokens are therefore in
a rotated basis, which spreads those over all channels as in QuaRot, so that int8 quantization loses
less. Every part that reads or writes tokens takes weights that are rotated to match. This needs no
calibration, and no time at inference.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, ValueInfoProto, helper, numpy_helper

Array = NDArray[Any]
RUNTIME_DOMAIN = "com.microsoft"  # of onnxruntime's fused operators

Weights = Mapping[str, Array]
# A layer's weight, of shape (outputs, inputs) or for a normalization (outputs,), and its bias.
Linear = tuple[Array, Array]

# A patch's weight is exp(-CENTER_DECAY * r²), where r is 1 at the middle of the image's edge.
CENTER_DECAY = 2.0


class GraphBuilder:
    """Collects nodes. A value is a name, and an array given as an input becomes a constant.

    Args:
        int8: Whether linear layers are quantized to 8 bits.
    """

    def __init__(self, int8: bool) -> None:
        self._int8 = int8
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []

    def add(self, operator: str, *inputs: str | Array, **attributes: Any) -> str:
        """Append a node, and return the name of its output."""
        output = f"value{len(self._nodes)}"
        names = [item if isinstance(item, str) else self._add_constant(item) for item in inputs]
        self._nodes.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def add_linear(self, value: str, weight: Array, bias: Array) -> str:
        """Append `value @ weight.T + bias`, for a `weight` of shape (outputs, inputs)."""
        if not self._int8:
            return self.add("Add", self.add("MatMul", value, weight.T), bias)
        # Without VNNI, x86 adds two neighbouring products in 16 bits, which must not overflow.
        pair_sums = weight[:, ::2] + weight[:, 1::2]
        scale = np.abs(np.hstack([weight, pair_sums])).max(axis=1, initial=1e-12) / 127
        quantized = np.rint(weight.T / scale).astype(np.int8)
        return self.add(
            "DynamicQuantizeMatMul", value, quantized, scale, "", bias, domain=RUNTIME_DOMAIN
        )

    def add_per_token_linear(self, value: str, weight: Array, bias: Array) -> str:
        """Append a linear layer on a GELU's output, quantized with one scale for each token."""
        if not self._int8:
            return self.add_linear(value, weight, bias)
        scale = self.add("Max", self.add("ReduceMax", value, axes=[-1]), np.array(1.0))
        product = self.add_linear(self.add("Div", value, scale), weight, np.zeros_like(bias))
        return self.add("Add", self.add("Mul", product, scale), bias)

    def add_gelu(self, value: str, is_exact: bool) -> str:
        """Append a GELU. An int8 graph always takes the tanh form, whose error is far smaller."""
        operator = "Gelu" if is_exact and not self._int8 else "FastGelu"
        return self.add(operator, value, domain=RUNTIME_DOMAIN)

    def serialize_model(self, graph_input: onnx.ValueInfoProto, output_name: str) -> bytes:
        """Return the bytes of an ONNX model with one input and one output."""
        output = helper.make_tensor_value_info(output_name, onnx.TensorProto.FLOAT, None)
        graph = helper.make_graph(self._nodes, "encoder", [graph_input], [output], self._constants)
        versions = [helper.make_opsetid("", 17), helper.make_opsetid(RUNTIME_DOMAIN, 1)]
        model = helper.make_model(graph, opset_imports=versions, ir_version=8)
        return bytes(model.SerializeToString())

    def _add_constant(self, array: Array) -> str:
        name = f"constant{len(self._constants)}"
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        self._constants.append(numpy_helper.from_array(array.copy(order="C"), name))
        return name


@dataclass(frozen=True)
class Block:
    """A transformer block's linear layers, with its normalizations and layer scales folded in."""

    query: Linear
    key: Linear
    value: Linear
    attention_output: Linear
    mlp_up: Linear
    mlp_down: Linear


def make_rotation(width: int) -> Array:
    """Return a fixed orthogonal matrix that keeps (1, ..., 1), so it commutes with LayerNorm."""
    generator = np.random.default_rng(0)

    def draw_basis() -> Array:
        columns = np.column_stack([np.ones(width), generator.standard_normal((width, width - 1))])
        basis: Array = np.linalg.qr(columns).Q
        return basis if basis[0, 0] > 0 else -basis

    return np.asarray(draw_basis() @ draw_basis().T, np.float32)


def get_linear(weights: Weights, name: str) -> Linear:
    """Return the weight and the bias of the layer `name`."""
    return weights[f"{name}.weight"], weights[f"{name}.bias"]


def fold_norm_into_linear(linear: Linear, norm: Linear, rotation: Array) -> Linear:
    """Return a layer that applies `norm`'s gain and shift and then `linear` to rotated tokens."""
    weight, bias = linear
    gain, shift = norm
    return (weight * gain) @ rotation, bias + weight @ shift


def rotate_output(linear: Linear, rotation: Array, layer_scale: Array | None = None) -> Linear:
    """Return a layer that gives the output of `linear`, times `layer_scale`, in the new basis."""
    weight, bias = linear
    if layer_scale is not None:
        weight = weight * layer_scale[:, None]
        bias = bias * layer_scale
    return rotation.T @ weight, bias @ rotation


class PatchEmbedding(NamedTuple):
    """A model's input layer, as published."""

    convolution: Linear  # with a weight of shape (width, 3, patch size, patch size)
    positions: Array  # (patches at the training resolution, width)
    channel_mean: Sequence[float]
    channel_std: Sequence[float]


def make_pixel_input(resolution: int) -> ValueInfoProto:
    """Declare the graph's input `pixels`, of shape (n, resolution, resolution, 3) in bytes."""
    shape: list[str | int] = ["n", resolution, resolution, 3]
    return helper.make_tensor_value_info("pixels", TensorProto.UINT8, shape)


def add_patch_embedding(
    graph: GraphBuilder, embedding: PatchEmbedding, resolution: int, rotation: Array
) -> tuple[str, Array]:
    """Project the input's patches to tokens.

    Returns:
        The (n, patches, width) tokens, and the (patches, width) offsets still to add to them.
    """
    kernel, bias = embedding.convolution
    kernel = kernel.transpose(0, 2, 3, 1)
    width, patch_size = kernel.shape[:2]
    grid_size = resolution // patch_size
    # Normalizing the channels is linear, so it is folded into the projection.
    std = np.array(embedding.channel_std)
    matrix = (kernel / (255 * std)).reshape(width, -1).T
    bias = bias - (kernel * embedding.channel_mean / std).sum(axis=(1, 2, 3))
    trained_size = math.isqrt(len(embedding.positions))
    positions: Array = embedding.positions.reshape(trained_size, trained_size, width)
    for _ in range(2):
        positions = _resize_bicubic(positions, grid_size).swapaxes(0, 1)

    patch_shape = np.array([0, grid_size, patch_size, grid_size, patch_size * 3])
    value = graph.add("Reshape", "pixels", patch_shape)
    value = graph.add("Transpose", value, perm=[0, 1, 3, 2, 4])
    value = graph.add("Reshape", value, np.array([0, grid_size**2, -1]))
    value = graph.add("Cast", value, to=TensorProto.FLOAT)
    tokens = graph.add("MatMul", value, matrix @ rotation)
    return tokens, (positions.reshape(-1, width) + bias) @ rotation


@dataclass(frozen=True)
class TransformerLayers:
    """Appends pre-norm transformer layers to `graph`."""

    graph: GraphBuilder
    width: int
    head_count: int
    epsilon: float
    has_exact_gelu: bool = False
    # Whether a few tokens get activations that would leave the others no range in a byte.
    has_outlier_tokens: bool = False

    def add_blocks(
        self, tokens: str, blocks: Sequence[Block], output_index: int | None = None
    ) -> str:
        """Append `blocks` in order, and return the tokens after the last.

        With `output_index`, the last block computes only that token, which saves most of its work.
        """
        for block in blocks:
            context = self.add_norm(tokens)
            queries = context
            if block is blocks[-1] and output_index is not None:
                tokens = self.graph.add("Gather", tokens, np.array([output_index]), axis=1)
                queries = self.graph.add("Gather", context, np.array([output_index]), axis=1)
            queries = self.graph.add_linear(queries, *block.query)
            tokens = self.graph.add("Add", tokens, self.add_attention(queries, context, block))
            tokens = self.add_mlp(tokens, block)
        return tokens

    def add_norm(self, tokens: str) -> str:
        """Append a LayerNorm without gain or shift."""
        ones = np.ones(self.width)
        return self.graph.add("LayerNormalization", tokens, ones, epsilon=self.epsilon)

    def add_attention(
        self, queries: str, context: str, block: Block, bias: Array | None = None
    ) -> str:
        """Append the attention of `queries` to `context`. The (tokens,) `bias` joins the logits."""
        keys = self.graph.add_linear(context, *block.key)
        values = self.graph.add_linear(context, *block.value)
        inputs: list[str | Array] = [queries, keys, values]
        if bias is not None:
            inputs += ["", "", bias.reshape(1, 1, 1, -1)]  # "" omits an optional input.
        attended = self.graph.add(
            "MultiHeadAttention", *inputs, num_heads=self.head_count, domain=RUNTIME_DOMAIN
        )
        return self.graph.add_linear(attended, *block.attention_output)

    def add_mlp(self, tokens: str, block: Block) -> str:
        """Append the block's MLP with its residual connection."""
        graph = self.graph
        hidden = graph.add_linear(self.add_norm(tokens), *block.mlp_up)
        activations = graph.add_gelu(hidden, self.has_exact_gelu)
        add_linear = graph.add_per_token_linear if self.has_outlier_tokens else graph.add_linear
        update = add_linear(activations, *block.mlp_down)
        return graph.add("Add", tokens, update)


def _resize_bicubic(values: Array, size: int) -> Array:
    """Resize the first axis by Keys' cubic convolution with a = -3/4, as PyTorch does."""
    coordinates = (np.arange(size) + 0.5) * len(values) / size - 0.5
    result = np.zeros((size, *values.shape[1:]))
    for offset in (-1, 0, 1, 2):
        source = np.floor(coordinates).astype(int) + offset
        distance = np.abs(coordinates - source)
        inner_weight = np.polyval([1.25, -2.25, 0, 1], distance)
        outer_weight = np.polyval([-0.75, 3.75, -6, 3], distance)
        weight = np.where(distance <= 1, inner_weight, outer_weight)
        result += weight[:, None, None] * values.take(source, axis=0, mode="clip")
    return result


def compute_center_logits(grid_size: int) -> Array:
    """Return the (patches,) log weights that favour the image's center, in row-major order."""
    coordinates = _get_patch_coordinates(grid_size)
    return -CENTER_DECAY * np.add.outer(coordinates**2, coordinates**2).ravel()


def add_center_mean(graph: GraphBuilder, tokens: str, grid_size: int) -> str:
    """Append the center-weighted mean of (n, patches, width) `tokens`, of shape (n, width)."""
    weights = np.exp(compute_center_logits(grid_size))
    return graph.add("Flatten", graph.add("MatMul", weights[None] / weights.sum(), tokens))


def add_standard_deviation(graph: GraphBuilder, tokens: str) -> str:
    """Append each channel's standard deviation over the patches, of shape (n, width).

    It responds to a small or local detail wherever that lies.
    """
    deviations = graph.add("Sub", tokens, graph.add("ReduceMean", tokens, axes=[1]))
    squares = graph.add("Mul", deviations, deviations)
    return graph.add("Sqrt", graph.add("ReduceMean", squares, axes=[1], keepdims=0))


def add_quadrant_sums(graph: GraphBuilder, tokens: str, grid_size: int) -> str:
    """Append the sums over the image's four quadrants, of shape (n, 4 * width)."""
    in_second_half = (np.sign(_get_patch_coordinates(grid_size)) + 1) / 2
    halves = np.stack([1 - in_second_half, in_second_half])
    return graph.add("Flatten", graph.add("MatMul", np.kron(halves, halves), tokens))


def add_unit_blocks(graph: GraphBuilder, *blocks: str) -> list[str]:
    """Scale the rows of each (n, width) block to unit length."""
    return [graph.add("Div", block, graph.add("ReduceL2", block, axes=[1])) for block in blocks]


def add_random_projection(
    graph: GraphBuilder, block: str, input_width: int, output_width: int, seed: int
) -> str:
    """Reduce a block by a fixed orthonormal projection, so a row depends on no other image."""
    gaussian = np.random.default_rng(seed).standard_normal((input_width, output_width))
    return graph.add("MatMul", block, np.linalg.qr(gaussian).Q)


def _get_patch_coordinates(grid_size: int) -> Array:
    """Return the centers of the patches along one axis, which runs from -1 to 1."""
    return (2 * np.arange(grid_size) + 1 - grid_size) / grid_size
