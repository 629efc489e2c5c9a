"""SigLIP's two towers as ONNX graphs, from the weights as transformers saves them."""

import math

import numpy as np
from onnx import TensorProto, helper

from ml_backend.embedding import transformer
from ml_backend.embedding.model import INTERMEDIATE_BLOCK_DIVISOR, EmbeddingModel
from ml_backend.embedding.transformer import (
    Array,
    Block,
    GraphBuilder,
    Linear,
    PatchEmbedding,
    TransformerLayers,
    Weights,
    add_patch_embedding,
    fold_norm_into_linear,
    get_linear,
    make_pixel_input,
    make_rotation,
    rotate_output,
)

CHANNEL_MEAN = CHANNEL_STD = (0.5, 0.5, 0.5)
# The intermediate blocks are pooled after this fraction of the layers: layer 8 of 12.
INTERMEDIATE_DEPTH = 2 / 3


def build_image_graph(model: EmbeddingModel, weights: Weights, int8: bool) -> bytes:
    """Return a graph from (n, resolution, resolution, 3) bytes to features.

    Recipe 1 gives the model's (n, width) output. Recipe 2 gives four blocks of unit length: three
    from an intermediate layer, and then the output with its attention weighted to the center.
    """
    graph = GraphBuilder(int8)
    convolution = get_linear(weights, "vision_model.embeddings.patch_embedding")
    positions = weights["vision_model.embeddings.position_embedding.weight"]
    rotation = make_rotation(positions.shape[1])
    layers = _make_layers(graph, model, len(rotation))
    embedding = PatchEmbedding(convolution, positions, CHANNEL_MEAN, CHANNEL_STD)
    patches, offsets = add_patch_embedding(graph, embedding, model.resolution, rotation)
    tokens = graph.add("Add", patches, offsets)
    blocks = _read_blocks(weights, "vision_model", rotation)

    if model.recipe == 1:
        tokens = layers.add_blocks(tokens, blocks)
        features = _add_attention_pooling(layers, tokens, weights, rotation)
        return graph.serialize_model(make_pixel_input(model.resolution), features)

    grid_size = math.isqrt(len(offsets))
    early_count = round(INTERMEDIATE_DEPTH * len(blocks))
    tokens = layers.add_blocks(tokens, blocks[:early_count])
    intermediate = _add_intermediate_blocks(layers, tokens, grid_size, rotation)

    tokens = layers.add_blocks(tokens, blocks[early_count:])
    logits = transformer.compute_center_logits(grid_size)
    output = _add_attention_pooling(layers, tokens, weights, rotation, logits)
    features = graph.add(
        "Concat", *intermediate, *transformer.add_unit_blocks(graph, output), axis=1
    )
    return graph.serialize_model(make_pixel_input(model.resolution), features)


def build_text_graph(model: EmbeddingModel, weights: Weights, int8: bool) -> bytes:
    """Return a graph from (n, length, width) token embeddings to (n, width) features.

    The table of token embeddings is too large for a graph, so the caller looks them up.
    """
    graph = GraphBuilder(int8)
    positions = weights["text_model.embeddings.position_embedding.weight"]
    rotation = make_rotation(positions.shape[1])
    layers = _make_layers(graph, model, len(rotation))
    tokens = graph.add("MatMul", graph.add("Add", "tokens", positions), rotation)
    blocks = _read_blocks(weights, "text_model", rotation)
    last_token = layers.add_blocks(tokens, blocks, output_index=-1)
    norm = get_linear(weights, "text_model.final_layer_norm")
    head = fold_norm_into_linear(get_linear(weights, "text_model.head"), norm, rotation)
    features = graph.add("Flatten", graph.add_linear(layers.add_norm(last_token), *head))
    shape: list[str | int] = ["n", *positions.shape]
    graph_input = helper.make_tensor_value_info("tokens", TensorProto.FLOAT, shape)
    return graph.serialize_model(graph_input, features)


def _make_layers(graph: GraphBuilder, model: EmbeddingModel, width: int) -> TransformerLayers:
    return TransformerLayers(graph, width, model.head_count, model.epsilon, has_outlier_tokens=True)


def _add_intermediate_blocks(
    layers: TransformerLayers, tokens: str, grid_size: int, rotation: Array
) -> list[str]:
    """Append the patch tokens' standard deviation, center-weighted mean and quadrant sums."""
    graph = layers.graph
    # A standard deviation depends on the basis, so the rotation is undone.
    tokens = graph.add_linear(layers.add_norm(tokens), rotation, np.zeros(layers.width))
    blocks_and_widths = [
        (transformer.add_standard_deviation(graph, tokens), layers.width),
        (transformer.add_center_mean(graph, tokens, grid_size), layers.width),
        (transformer.add_quadrant_sums(graph, tokens, grid_size), 4 * layers.width),
    ]
    output_width = layers.width // INTERMEDIATE_BLOCK_DIVISOR
    projected = [
        transformer.add_random_projection(graph, block, input_width, output_width, seed)
        for seed, (block, input_width) in enumerate(blocks_and_widths)
    ]
    return transformer.add_unit_blocks(graph, *projected)


def _add_attention_pooling(
    layers: TransformerLayers,
    tokens: str,
    weights: Weights,
    rotation: Array,
    logits: Array | None = None,
) -> str:
    """Append SigLIP's head, whose one learned query attends to `tokens` with `logits` as bias."""
    graph = layers.graph
    context = layers.add_norm(tokens)
    head = _read_pooling_block(weights, rotation)
    query_weight, query_bias = head.query
    query = weights["vision_model.head.probe"] @ query_weight.T + query_bias
    batch_size = graph.add("Shape", context, end=1)
    queries = graph.add("Expand", query, graph.add("Concat", batch_size, np.array([1, 1]), axis=0))
    pooled = layers.add_mlp(layers.add_attention(queries, context, head, logits), head)
    return graph.add("MatMul", graph.add("Flatten", pooled), rotation.T)


def _read_blocks(weights: Weights, tower: str, rotation: Array) -> list[Block]:
    depth = sum(key.startswith(tower) and key.endswith(".layer_norm1.bias") for key in weights)
    names = (f"{tower}.encoder.layers.{index}" for index in range(depth))
    return [_read_block(weights, name, rotation) for name in names]


def _read_block(weights: Weights, name: str, rotation: Array) -> Block:
    def read_input_layer(layer: str, norm: str) -> Linear:
        linear = get_linear(weights, f"{name}.{layer}")
        return fold_norm_into_linear(linear, get_linear(weights, f"{name}.{norm}"), rotation)

    return Block(
        query=read_input_layer("self_attn.q_proj", "layer_norm1"),
        key=read_input_layer("self_attn.k_proj", "layer_norm1"),
        value=read_input_layer("self_attn.v_proj", "layer_norm1"),
        attention_output=rotate_output(get_linear(weights, f"{name}.self_attn.out_proj"), rotation),
        mlp_up=read_input_layer("mlp.fc1", "layer_norm2"),
        mlp_down=rotate_output(get_linear(weights, f"{name}.mlp.fc2"), rotation),
    )


def _read_pooling_block(weights: Weights, rotation: Array) -> Block:
    name = "vision_model.head"
    attention_norm = get_linear(weights, "vision_model.post_layernorm")
    mlp_norm = get_linear(weights, f"{name}.layernorm")
    matrices = np.split(weights[f"{name}.attention.in_proj_weight"], 3)
    biases = np.split(weights[f"{name}.attention.in_proj_bias"], 3)
    query, key, value = zip(matrices, biases, strict=True)
    return Block(
        query=query,
        key=fold_norm_into_linear(key, attention_norm, rotation),
        value=fold_norm_into_linear(value, attention_norm, rotation),
        attention_output=rotate_output(get_linear(weights, f"{name}.attention.out_proj"), rotation),
        mlp_up=fold_norm_into_linear(get_linear(weights, f"{name}.mlp.fc1"), mlp_norm, rotation),
        mlp_down=rotate_output(get_linear(weights, f"{name}.mlp.fc2"), rotation),
    )
