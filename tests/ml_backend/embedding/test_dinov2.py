"""The graph against the model's definition, written out plainly, and against transformers."""

import json
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file
from scipy.special import erf, softmax
from sklearn.datasets import load_sample_image

from bfal_core.projection import normalize_rows
from ml_backend.embedding import find_model
from ml_backend.embedding.dinov2 import build_graph
from ml_backend.embedding.encoder import OnnxEncoder, load_encoder, preprocess_image
from ml_backend.errors import BfalError
from ml_backend.pool.model_files import EncoderRecord

WIDTH = 32
HEADS = 2
PATCH = 7
GRID = 3
DEPTH = 2
CONFIG = {
    "model_type": "dinov2",
    "patch_size": PATCH,
    "num_attention_heads": HEADS,
    "hidden_size": WIDTH,
}
# Every 32nd number that transformers' Dinov2Model gives for scikit-learn's flower at 154 pixels.
REFERENCE = [4.22, 0.14, -2.27, 1.82, 0.37, 0.32, -1.1, -1.65, -3.27, -1.34, 2.0, -0.09]


def make_random_weights(seed=0):
    layers = {"layernorm": (WIDTH,)}
    layers["embeddings.patch_embeddings.projection"] = (WIDTH, 3, PATCH, PATCH)
    shapes = {"embeddings.cls_token": (1, 1, WIDTH)}
    shapes["embeddings.position_embeddings"] = (1, GRID**2 + 1, WIDTH)
    for block in (f"encoder.layer.{number}" for number in range(DEPTH)):
        for name in ("attention.query", "attention.key", "attention.value", "output.dense"):
            layers[f"{block}.attention.{name}"] = (WIDTH, WIDTH)
        layers |= {f"{block}.mlp.fc1": (64, WIDTH), f"{block}.mlp.fc2": (WIDTH, 64)}
        layers |= {f"{block}.norm{half}": (WIDTH,) for half in (1, 2)}
        shapes |= {f"{block}.layer_scale{half}.lambda1": (WIDTH,) for half in (1, 2)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    random = np.random.default_rng(seed)
    return {
        name: random.normal(0, 1 if len(shape) == 1 else 0.15, shape).astype(np.float32)
        for name, shape in shapes.items()
    }


def run_reference_model(weights, pixels):
    def apply_linear(x, name):
        return x @ weights[f"{name}.weight"].reshape(-1, x.shape[1]).T + weights[f"{name}.bias"]

    def apply_norm(x, name):
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-6)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    image = (pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    patches = image.reshape(GRID, PATCH, GRID, PATCH, 3).transpose(0, 2, 4, 1, 3)
    x = apply_linear(patches.reshape(GRID**2, -1), "embeddings.patch_embeddings.projection")
    x = np.vstack([weights["embeddings.cls_token"][0], x])
    x += weights["embeddings.position_embeddings"][0]
    for block in (f"encoder.layer.{number}" for number in range(DEPTH)):
        parts = (
            np.hsplit(
                apply_linear(apply_norm(x, f"{block}.norm1"), f"{block}.attention.attention.{p}"),
                HEADS,
            )
            for p in ("query", "key", "value")
        )
        heads = [softmax(q @ k.T / 4, axis=1) @ v for q, k, v in zip(*parts, strict=True)]
        update = apply_linear(np.hstack(heads), f"{block}.attention.output.dense")
        x += update * weights[f"{block}.layer_scale1.lambda1"]
        hidden = apply_linear(apply_norm(x, f"{block}.norm2"), f"{block}.mlp.fc1")
        update = apply_linear(hidden * (1 + erf(hidden / 2**0.5)) / 2, f"{block}.mlp.fc2")
        x += update * weights[f"{block}.layer_scale2.lambda1"]
    return apply_norm(x, "layernorm")


def compute_reference_blocks(weights, pixels):
    class_token, *patches = run_reference_model(weights, pixels)
    squared_radii = np.add.outer(*[np.array([4 / 9, 0, 4 / 9])] * 2).ravel()
    center_mean = np.exp(-2 * squared_radii) @ np.array(patches)
    return np.concatenate([normalize_rows(class_token), normalize_rows(center_mean)])


def compute_cosine(a, b):
    return np.dot(a, b) / np.linalg.norm(a) / np.linalg.norm(b)


def save_model(directory, weights, config=CONFIG):
    directory.mkdir(exist_ok=True)
    (directory / "config.json").write_text(json.dumps(config))
    save_file(weights, directory / "model.safetensors")
    return find_model(str(directory), GRID * PATCH)


IMAGES = np.random.default_rng(1).integers(0, 256, (3, 21, 21, 3), np.uint8)


def run_float_graph(model, weights, images):
    session = onnxruntime.InferenceSession(build_graph(model, weights, int8=False))
    return session.run(None, {"pixels": images})[0]


def test_onnx_output_matches_reference(tmp_path):
    weights = make_random_weights()
    model = save_model(tmp_path, weights)
    expected = [compute_reference_blocks(weights, pixels) for pixels in IMAGES]
    assert model.feature_blocks == (WIDTH, WIDTH)
    assert np.allclose(run_float_graph(model, weights, IMAGES), expected, atol=1e-4)


def test_recipe_1_gives_the_class_token(tmp_path):
    weights = make_random_weights()
    model = replace(save_model(tmp_path, weights), recipe=1)
    expected = [run_reference_model(weights, pixels)[0] for pixels in IMAGES]
    assert model.feature_blocks is None
    assert np.allclose(run_float_graph(model, weights, IMAGES), expected, atol=1e-3)


def test_a_model_directory_runs_in_int8_and_its_graph_is_kept(tmp_path, own_cache):
    weights = make_random_weights()
    model = save_model(tmp_path, weights)
    first = OnnxEncoder(model, 1)(IMAGES[:1])[0]
    assert compute_cosine(first, compute_reference_blocks(weights, IMAGES[0])) > 0.995
    (tmp_path / "model.safetensors").unlink()
    assert np.array_equal(OnnxEncoder(model, 1)(IMAGES[:1])[0], first)


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_gpu_provider_that_does_not_start_is_reported(tmp_path, own_cache, monkeypatch, caplog):
    if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        pytest.skip("this onnxruntime has a GPU provider")
    model = save_model(tmp_path, make_random_weights())
    expected = OnnxEncoder(model, 1)(IMAGES[:1])
    listed = ["CUDAExecutionProvider", "CPUExecutionProvider"]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: listed)
    preloaded = []
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: preloaded.append(True))
    assert np.array_equal(OnnxEncoder(model, 1)(IMAGES[:1]), expected)
    assert preloaded
    assert "CUDAExecutionProvider did not start" in caplog.text


def test_identity_follows_the_weights_and_resolution_not_the_directory(tmp_path):
    first, moved = (save_model(tmp_path / name, make_random_weights()) for name in "ab")
    other = save_model(tmp_path / "c", make_random_weights(seed=1))
    assert first.identity == moved.identity
    assert len({first.identity, other.identity, replace(first, resolution=28).identity}) == 3


def test_bad_models_are_named(tmp_path, own_cache, monkeypatch):
    with pytest.raises(BfalError, match=r"directory with config\.json"):
        find_model(str(tmp_path / "nowhere"))
    with pytest.raises(BfalError, match="multiple of 14"):
        find_model(resolution=200)
    monkeypatch.setattr("ml_backend.embedding.model.find_spec", lambda _: None)
    with pytest.raises(BfalError, match="needs the extra `torch`"):
        find_model("microsoft/resnet-50")
    with pytest.raises(BfalError, match="needs the extra `torch`"):
        save_model(tmp_path, make_random_weights(), CONFIG | {"model_type": "resnet"})
    with pytest.raises(BfalError, match="does not hold DINOv2's weights"):
        OnnxEncoder(save_model(tmp_path, {"other": np.zeros(3)}), 1)
    model = save_model(tmp_path, make_random_weights())
    save_model(tmp_path, make_random_weights(seed=1))
    with pytest.raises(BfalError, match="not the file"):
        OnnxEncoder(model, 1)


def test_the_default_model_agrees_with_transformers():
    model = replace(find_model(resolution=154), recipe=1)
    pixels = preprocess_image(model, Image.fromarray(load_sample_image("flower.jpg")))[None]
    (exact,) = run_float_graph(model, load_file(model.get_weights_path()), pixels)
    assert np.allclose(exact[::32], REFERENCE, atol=0.05)
    assert compute_cosine(load_encoder(model)(pixels)[0], exact) > 0.98


def test_a_model_exported_with_recipe_1_gets_its_own_encoder():
    identities = ["dinov2-ae1e99fcefd534ed-182px-v1", "siglip-18961e504f32bb65-224px-v1"]
    model = EncoderRecord(name="default", resolution=182, identities=identities).find_model()
    assert [model.identity, model.second.identity] == identities
    for invalid in (identities[:1], [identities[0], identities[1].replace("v1", "v99")]):
        with pytest.raises(BfalError, match="gives other features"):
            EncoderRecord(name="default", resolution=182, identities=invalid).find_model()
