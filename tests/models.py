"""A tiny SigLIP with random weights, and a fake hub that serves it."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from safetensors.numpy import save

from ml_backend.embedding import EmbeddingModel
from ml_backend.embedding.hub import Tower

WIDTH = 32
HEADS = 2
PATCH = 8
GRID = 2
DEPTH = 2
LENGTH = 6
WORDS = 20

VOCABULARY = ["<pad>", "<eos>", "<unk>", "a", "photo", "of", ".", "green", "apple", "pear"]
_END = {"SpecialToken": {"id": "<eos>", "type_id": 0}}
TOKENIZER = {
    "version": "1.0",
    "added_tokens": [],
    "pre_tokenizer": {"type": "Whitespace"},
    "post_processor": {
        "type": "TemplateProcessing",
        "single": [{"Sequence": {"id": "A", "type_id": 0}}, _END],
        "pair": [{"Sequence": {"id": part, "type_id": 0}} for part in "AB"],
        "special_tokens": {"<eos>": {"id": "<eos>", "ids": [1], "tokens": ["<eos>"]}},
    },
    "model": {
        "type": "WordLevel",
        "vocab": {word: number for number, word in enumerate(VOCABULARY)},
        "unk_token": "<unk>",
    },
}


def make_siglip_weights():
    layers = {"vision_model.embeddings.patch_embedding": (WIDTH, 3, PATCH, PATCH)}
    square = ["text_model.head", "vision_model.head.attention.out_proj"]
    norms = ["text_model.final_layer_norm", "vision_model.post_layernorm"]
    norms.append("vision_model.head.layernorm")
    blocks = [f"{t}_model.encoder.layers.{n}" for t in ("text", "vision") for n in range(DEPTH)]
    for block in blocks:
        square += [f"{block}.self_attn.{part}_proj" for part in ("q", "k", "v", "out")]
        norms += [f"{block}.layer_norm{half}" for half in (1, 2)]
    for block in [*blocks, "vision_model.head"]:
        layers |= {f"{block}.mlp.fc1": (64, WIDTH), f"{block}.mlp.fc2": (WIDTH, 64)}
    layers |= dict.fromkeys(square, (WIDTH, WIDTH)) | dict.fromkeys(norms, (WIDTH,))
    shapes = {
        "vision_model.embeddings.position_embedding.weight": (GRID**2, WIDTH),
        "vision_model.head.probe": (1, 1, WIDTH),
        "vision_model.head.attention.in_proj_weight": (3 * WIDTH, WIDTH),
        "vision_model.head.attention.in_proj_bias": (3 * WIDTH,),
        "text_model.embeddings.position_embedding.weight": (LENGTH, WIDTH),
        "text_model.embeddings.token_embedding.weight": (WORDS, WIDTH),
    }
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    random = np.random.default_rng(0)
    return {
        name: random.normal(name.removesuffix(".weight") in norms, 0.15, shape).astype(np.float32)
        for name, shape in shapes.items()
    }


def make_tiny_siglip(directory):
    directory.mkdir(exist_ok=True)
    (directory / "model.safetensors").write_bytes(save(make_siglip_weights()))
    (directory / "tokenizer.json").write_text(json.dumps(TOKENIZER))
    return EmbeddingModel(str(directory), GRID * PATCH, "tiny", HEADS, kind="siglip", width=WIDTH)


def describe_tower(file, prefix):
    length = int.from_bytes(file[:8], "little")
    tensors = json.loads(file[8 : 8 + length])
    ends = [end for k, v in tensors.items() if k.startswith(prefix) for end in v["data_offsets"]]
    data = file[8 + length :][min(ends) : max(ends)]
    return Tower("tiny/siglip", "0" * 40, prefix, len(data), hashlib.sha256(data).hexdigest())


class _RangeHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        start, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        body = hub.file if hub.status == 200 else hub.file[start : last + 1]
        is_authorized = not hub.token or self.headers["Authorization"] == f"Bearer {hub.token}"
        self.send_response(hub.status if is_authorized else 401)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        hub.sent_bytes += len(body[: hub.max_bytes])
        with suppress(ConnectionError):  # the client disconnects once it has its range
            self.wfile.write(body[: hub.max_bytes])

    def log_message(self, *_):
        pass


@contextmanager
def run_fake_hub(monkeypatch):
    """Serve `.file` with `.status`; 200 ignores Range. It can require `.token`, and disconnect
    after `.max_bytes`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _RangeHandler) as hub:
        hub.file = save(make_siglip_weights())
        hub.status = 206
        hub.token = None
        hub.max_bytes = None
        hub.sent_bytes = 0
        url = f"http://127.0.0.1:{hub.server_port}/model.safetensors"
        monkeypatch.setattr("huggingface_hub.hf_hub_url", lambda *_, **__: url)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
