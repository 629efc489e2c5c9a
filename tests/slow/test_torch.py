"""Models that run through PyTorch, on a GPU if there is one. They need the extra `torch`."""

import numpy as np
import pytest
from PIL import Image

from ml_backend.embedding.encoder import preprocess_image
from ml_backend.embedding.folder import embed_folder
from ml_backend.embedding.model import find_model

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
timm = pytest.importorskip("timm")

SIDE = 64
LAYERS = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
VISION = {**LAYERS, "image_size": SIDE, "patch_size": 16}


# Each saves a network with random weights, and returns its reference feature function.


def save_vit_classifier(directory):
    network = transformers.ViTForImageClassification(transformers.ViTConfig(**VISION)).eval()
    network.save_pretrained(directory)
    return lambda pixels: network.vit(pixels).last_hidden_state[:, 0]


def save_resnet(directory):
    config = transformers.ResNetConfig(hidden_sizes=[32, 64], depths=[1, 1])
    network = transformers.ResNetModel(config).eval()
    network.save_pretrained(directory)
    return lambda pixels: network(pixels).pooler_output.flatten(1)


def save_clip(directory):
    config = transformers.CLIPConfig(text_config=LAYERS, vision_config=VISION)
    network = transformers.CLIPModel(config).eval()
    network.save_pretrained(directory)
    return lambda pixels: network.visual_projection(network.vision_model(pixels).pooler_output)


def save_timm_resnet(directory):
    network = timm.create_model("resnet18").eval()
    timm.models.save_for_hf(network, directory, safe_serialization=True)
    return lambda pixels: network.forward_head(network.forward_features(pixels), pre_logits=True)


@pytest.mark.parametrize("save", [save_vit_classifier, save_resnet, save_clip, save_timm_resnet])
def test_the_features_are_those_of_the_network_on_the_cpu(tmp_path, save):
    torch.manual_seed(0)
    (directory := tmp_path / "model").mkdir()
    (photos := tmp_path / "photos").mkdir()
    network = save(directory)
    rng = np.random.default_rng(0)
    for number in range(70):
        blocks = Image.fromarray(rng.integers(256, size=(3, 3, 3), dtype=np.uint8))
        blocks.resize((SIDE, SIDE)).save(photos / f"{number}.png")
    (photos / "broken.png").write_bytes(b"not an image")

    features, names, unreadable = embed_folder(photos, str(directory), SIDE)

    assert (len(names), list(unreadable)) == (70, ["broken.png"])
    model = find_model(str(directory), SIDE)
    pixels = np.stack([preprocess_image(model, Image.open(photos / name)) for name in names]) / 255
    pixels = (pixels - timm.data.IMAGENET_DEFAULT_MEAN) / timm.data.IMAGENET_DEFAULT_STD
    with torch.inference_mode():
        expected = network(torch.tensor(pixels).float().permute(0, 3, 1, 2)).numpy()
    # Random weights give all images much the same vector, so errors count against what differs.
    error = features - expected
    spread = expected - expected.mean(axis=0)
    assert np.linalg.norm(error, axis=1).max() < 0.05 * np.linalg.norm(spread, axis=1).mean()
