"""DINOv2 as an ONNX graph, from the weights as transformers saves them."""

import math

import numpy as np

from ml_backend.embedding.model import IMAGENET_MEAN, IMAGENET_STD, EmbeddingModel
from ml_backend.embedding.transformer import (
    Array,
    Block,
    GraphBuilder,
    Linear,
    PatchEmbedding,
    TransformerLayers,
    Weights,
    add_center_mean,
    add_patch_embedding,
    add_unit_blocks,
    fold_norm_into_linear,
    get_linear,
    make_pixel_input,
    make_rotation,
    rotate_output,
)


def build_graph(model: EmbeddingModel, weights: Weights, int8: bool) -> bytes:
    """Return a graph from (n, resolution, resolution, 3) bytes to features.

    Recipe 1 gives the (n, width) class token. Recipe 2 gives two blocks of unit length: the class
    token, and the center-weighted mean of the patch tokens.
    """
    graph = GraphBuilder(int8)
    gain, shift = get_linear(weights, "layernorm")
    rotation = make_rotation(len(gain))
    convolution = get_linear(weights, "embeddings.patch_embeddings.projection")
    positions = weights["embeddings.position_embeddings"][0]
    embedding = PatchEmbedding(convolution, positions[1:], IMAGENET_MEAN, IMAGENET_STD)
    patches, offsets = add_patch_embedding(graph, embedding, model.resolution, rotation)
    class_token = (weights["embeddings.cls_token"][0] + positions[:1]) @ rotation
    tokens = graph.add("Pad", patches, np.array([0, 1, 0, 0, 0, 0]))
    tokens = graph.add("Add", tokens, np.concatenate([class_token, offsets]))

    depth = sum(name.endswith(".norm1.weight") for name in weights)
    blocks = [_read_block(weights, f"encoder.layer.{index}", rotation) for index in range(depth)]
    layers = TransformerLayers(
        graph, len(gain), model.head_count, model.epsilon, has_exact_gelu=True
    )
    tokens = layers.add_blocks(tokens, blocks, output_index=0 if model.recipe == 1 else None)
    tokens = graph.add("MatMul", tokens, rotation.T)
    tokens = graph.add("LayerNormalization", tokens, gain, shift, epsilon=model.epsilon)

    features = graph.add("Gather", tokens, np.array(0), axis=1)
    if model.recipe > 1:
        patches = graph.add("Gather", tokens, 1 + np.arange(len(offsets)), axis=1)
        center_mean = add_center_mean(graph, patches, math.isqrt(len(offsets)))
        features = graph.add("Concat", *add_unit_blocks(graph, features, center_mean), axis=1)
    return graph.serialize_model(make_pixel_input(model.resolution), features)


def _read_block(weights: Weights, name: str, rotation: Array) -> Block:
    def read_input_layer(layer: str, norm: str) -> Linear:
        linear = get_linear(weights, f"{name}.{layer}")
        return fold_norm_into_linear(linear, get_linear(weights, f"{name}.{norm}"), rotation)

    def read_output_layer(layer: str, scale: str) -> Linear:
        linear = get_linear(weights, f"{name}.{layer}")
        return rotate_output(linear, rotation, weights[f"{name}.{scale}.lambda1"])

    return Block(
        query=read_input_layer("attention.attention.query", "norm1"),
        key=read_input_layer("attention.attention.key", "norm1"),
        value=read_input_layer("attention.attention.value", "norm1"),
        attention_output=read_output_layer("attention.output.dense", "layer_scale1"),
        mlp_up=read_input_layer("mlp.fc1", "norm2"),
        mlp_down=read_output_layer("mlp.fc2", "layer_scale2"),
    )
