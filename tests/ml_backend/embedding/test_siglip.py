"""Both towers against the model's definition, written out plainly."""

from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
from scipy.special import softmax
from scipy.stats import zscore

from bfal_core.projection import normalize_rows
from ml_backend.embedding.siglip import build_image_graph, build_text_graph
from ml_backend.embedding.text import embed_texts
from tests.models import (
    DEPTH,
    GRID,
    HEADS,
    LENGTH,
    PATCH,
    WIDTH,
    make_siglip_weights,
    make_tiny_siglip,
)

IMAGES = np.random.default_rng(1).integers(0, 256, (3, 16, 16, 3), np.uint8)
TOKENS = np.random.default_rng(2).normal(size=(3, LENGTH, WIDTH)).astype(np.float32)


def apply_linear(w, x, name):
    return x @ w[f"{name}.weight"].reshape(-1, x.shape[1]).T + w[f"{name}.bias"]


def apply_norm(w, x, name):
    x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-6)
    return x * w[f"{name}.weight"] + w[f"{name}.bias"]


def apply_attention(*parts):
    heads = zip(*(np.hsplit(part, HEADS) for part in parts), strict=True)
    return np.hstack([softmax(q @ k.T / 4, axis=1) @ v for q, k, v in heads])


def apply_mlp(w, x, name):
    x = apply_linear(w, x, f"{name}.mlp.fc1")
    x = x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))
    return apply_linear(w, x, f"{name}.mlp.fc2")


def run_encoder(w, x, tower, depth=DEPTH):
    x = x + w[f"{tower}.embeddings.position_embedding.weight"]
    for block in (f"{tower}.encoder.layers.{number}" for number in range(depth)):
        normalized = apply_norm(w, x, f"{block}.layer_norm1")
        parts = (apply_linear(w, normalized, f"{block}.self_attn.{part}_proj") for part in "qkv")
        x = x + apply_linear(w, apply_attention(*parts), f"{block}.self_attn.out_proj")
        x = x + apply_mlp(w, apply_norm(w, x, f"{block}.layer_norm2"), block)
    return x


def embed_patches(w, pixels):
    patches = (pixels / 127.5 - 1).reshape(GRID, PATCH, GRID, PATCH, 3).transpose(0, 2, 4, 1, 3)
    return apply_linear(w, patches.reshape(GRID**2, -1), "vision_model.embeddings.patch_embedding")


def run_first_image_layer(w, pixels):
    return zscore(run_encoder(w, embed_patches(w, pixels), "vision_model", depth=1), axis=1)


def run_image_tower(w, pixels):
    x = run_encoder(w, embed_patches(w, pixels), "vision_model")
    x = apply_norm(w, x, "vision_model.post_layernorm")
    head = "vision_model.head"
    packed = np.vstack([w[f"{head}.probe"][0], x]) @ w[f"{head}.attention.in_proj_weight"].T
    q, k, v = np.hsplit(packed + w[f"{head}.attention.in_proj_bias"], 3)
    x = apply_linear(w, apply_attention(q[:1], k[1:], v[1:]), f"{head}.attention.out_proj")
    return (x + apply_mlp(w, apply_norm(w, x, f"{head}.layernorm"), head))[0]


def run_text_tower(w, tokens):
    x = apply_norm(w, run_encoder(w, tokens, "text_model"), "text_model.final_layer_norm")
    return apply_linear(w, x, "text_model.head")[-1]


def run_graph(graph, inputs):
    session = onnxruntime.InferenceSession(graph)
    return session.run(None, {session.get_inputs()[0].name: inputs})[0]


@pytest.mark.parametrize(
    ("build", "run_reference", "inputs"),
    [(build_image_graph, run_image_tower, IMAGES), (build_text_graph, run_text_tower, TOKENS)],
)
def test_onnx_output_matches_reference(tmp_path, build, run_reference, inputs):
    model = replace(make_tiny_siglip(tmp_path), recipe=1)
    weights = make_siglip_weights()
    expected = np.array([run_reference(weights, one) for one in inputs])
    assert np.allclose(run_graph(build(model, weights, int8=False), inputs), expected, atol=1e-3)
    rounded = run_graph(build(model, weights, int8=True), inputs)
    assert (normalize_rows(rounded) * normalize_rows(expected)).sum(axis=1).min() > 0.995


def test_recipe_2_pools_an_intermediate_layer_and_the_output(tmp_path):
    model = make_tiny_siglip(tmp_path)
    weights = make_siglip_weights()
    graph = build_image_graph(model, weights, int8=False)
    features = run_graph(graph, IMAGES)
    *intermediate, output = np.hsplit(features, np.cumsum(model.feature_blocks)[:-1])

    # The four patches are equally far from the center, so they have equal weights.
    expected = np.array([run_image_tower(weights, pixels) for pixels in IMAGES])
    assert np.allclose(output, normalize_rows(expected), atol=1e-4)
    tokens = np.array([run_first_image_layer(weights, pixels) for pixels in IMAGES])
    statistics = [tokens.std(axis=1), tokens.mean(axis=1), tokens.reshape(len(IMAGES), -1)]
    for seed, (block, statistic) in enumerate(zip(intermediate, statistics, strict=True)):
        gaussian = np.random.default_rng(seed).standard_normal((statistic.shape[1], WIDTH // 3))
        assert np.allclose(block, normalize_rows(statistic @ np.linalg.qr(gaussian).Q), atol=1e-4)
    assert np.allclose(run_graph(graph, IMAGES[:1]), features[:1], atol=1e-5)


def test_a_text_is_the_mean_of_its_prompts_padded_or_cut(tmp_path, own_cache):
    weights = make_siglip_weights()
    table = weights["text_model.embeddings.token_embedding.weight"]
    # "a photo of green apple <eos>", whose full stop does not fit, and "green apple <eos>".
    prompts = [3, 4, 5, 7, 8, 1], [7, 8, 1, 0, 0, 0]
    expected = normalize_rows(
        sum(normalize_rows(run_text_tower(weights, table[ids])) for ids in prompts)
    )
    same, other = embed_texts(make_tiny_siglip(tmp_path), ["Green-Apple", "pear"]) @ expected
    assert same > 0.999 > other
