"""Embed texts in the space of SigLIP's image features, in a project's worker process."""

import logging
from collections.abc import Generator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from bfal_core.projection import normalize_rows
from ml_backend.embedding.encoder import (
    CPU_PROVIDER,
    Features,
    create_session,
    encode,
    get_or_build_graph,
    read_weights,
)
from ml_backend.embedding.hub import BackgroundDownload, Tower, download_file, find_cached_file
from ml_backend.embedding.model import LARGE_MODEL, TEXT_TOWER, EmbeddingModel
from ml_backend.embedding.workers import WorkerProcess
from ml_backend.errors import BfalError
from ml_backend.formatting import format_megabytes

logger = logging.getLogger(__name__)

TOKENIZER = "tokenizer.json"
TOKENIZER_BYTES = 34_363_039
# The mean of several prompts is slightly more accurate than any one of them.
PROMPTS = ("a photo of {}.", "{}")
MAX_TEXT_LENGTH = 1000
_TOKEN_TABLE = "text_model.embeddings.token_embedding.weight"

# After this the process exits, which frees the memory of its models.
IDLE_TIMEOUT_SECONDS = 600


def find_text_model(model: EmbeddingModel | None) -> EmbeddingModel | None:
    """Return the stage of `model` that can embed text, if any. It makes a row's last columns."""
    last_stage = model and model.stages[-1]
    return last_stage if last_stage and last_stage.kind == "siglip" else None


def get_text_tower(model: EmbeddingModel) -> Tower | None:
    """Return the text encoder's download, or None for a model directory, which has both towers."""
    return TEXT_TOWER if model.name == LARGE_MODEL else None


def count_missing_bytes(model: EmbeddingModel) -> int:
    """Return how many bytes must be downloaded before `model` can embed text."""
    if not (tower := get_text_tower(model)):
        return 0
    has_tokenizer = find_cached_file(model.name, TOKENIZER, tower.revision) is not None
    return (0 if tower.path else tower.size) + (0 if has_tokenizer else TOKENIZER_BYTES)


def get_tokenizer_path(model: EmbeddingModel) -> Path:
    """Return the path of the tokenizer's file, downloading it if necessary."""
    if tower := get_text_tower(model):
        return download_file(model.name, TOKENIZER, tower.revision)
    return Path(model.name, TOKENIZER)


def embed_texts(model: EmbeddingModel, texts: Sequence[str]) -> Features:
    """Return (n, d) unit vectors for n texts.

    The first call holds the GIL for seconds, so a server calls this in a worker process.
    """
    encoder = _load_text_encoder(model)
    sums = [
        sum(encoder(prompt.format(text)) for prompt in PROMPTS)
        for text in map(_normalize_text, texts)
    ]
    return normalize_rows(np.array(sums))


def _normalize_text(text: str) -> str:
    """Lower the case, as in the model's training, and turn a file name's separators to spaces."""
    words = text[:MAX_TEXT_LENGTH].replace("_", " ").replace("-", " ").split()
    return " ".join(words).lower()


class _TextEncoder:
    def __init__(self, model: EmbeddingModel) -> None:
        from safetensors import safe_open
        from tokenizers import Tokenizer

        from ml_backend.embedding.siglip import build_text_graph

        tower = get_text_tower(model)
        weights_path = tower.download_weights() if tower else model.get_weights_path()

        def build_graph() -> bytes:
            weights = read_weights(
                weights_path, lambda name: name.startswith("text_") and name != _TOKEN_TABLE
            )
            return build_text_graph(model, weights, int8=True)

        graph_path = get_or_build_graph(f"siglip-{model.digest[:16]}-text-v1", build_graph)
        self._session = create_session(graph_path, 1, CPU_PROVIDER)
        self._sequence_length: int = self._session.get_inputs()[0].shape[1]
        # Memory-mapped, so that only the rows of the tokens in use are read.
        tensors: Any = safe_open(weights_path, "numpy")
        self._token_table = tensors.get_slice(_TOKEN_TABLE)
        tokenizer: Any = Tokenizer.from_file(str(get_tokenizer_path(model)))
        # From tokenizers 1.0 on, a tokenizer is compiled before use.
        self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer

    def __call__(self, text: str) -> Features:
        ids = list(self._tokenizer.encode(text).ids)
        del ids[self._sequence_length - 1 : -1]  # Truncation keeps the end-of-sequence token.
        ids += [0] * (self._sequence_length - len(ids))
        tokens = np.vstack([self._token_table[token : token + 1] for token in ids])
        (features,) = self._session.run(None, {"tokens": tokens[None].astype(np.float32)})
        return normalize_rows(features[0])


_load_text_encoder = cache(_TextEncoder)


class TextModel:
    """Downloads the text encoder, and embeds texts and reference photos in a worker process."""

    def __init__(self) -> None:
        self._process = WorkerProcess(IDLE_TIMEOUT_SECONDS)
        self._download = BackgroundDownload()
        self._download_size = 0

    @property
    def progress(self) -> str | None:
        """A sentence on the download, while it runs."""
        if (byte_count := self._download.byte_count) is None:
            return None
        total = format_megabytes(self._download_size)
        return f"Downloading the text model: {byte_count / 1e6:,.0f} of {total}"

    def prepare_weights(self, model: EmbeddingModel) -> bool:
        """Return whether the text weights of `model` are here, and if not start their download.

        Raises BfalError if the last download has failed.
        """
        tower = get_text_tower(model)
        if tower is None or not (missing_bytes := count_missing_bytes(model)):
            return True
        if not self._download_size:
            self._download_size = missing_bytes
            size = format_megabytes(missing_bytes)
            logger.warning("Downloading the part of %s that reads text, once: %s", model.name, size)

        def iter_download() -> Generator[int]:
            yield from tower.iter_download()
            get_tokenizer_path(model)

        self._download.ensure_started(iter_download)
        return False

    def encode_texts(self, model: EmbeddingModel, texts: Sequence[str]) -> Features:
        """Return (len(texts), d) unit vectors in the space of the model's image features."""
        return self._process.call_function(embed_texts, model, texts)

    def encode_photo(self, model: EmbeddingModel, path: Path) -> Features:
        """Return the (d,) features of the image file at `path`."""
        try:
            return self._process.call_function(encode, model, path.read_bytes())
        except (OSError, BfalError) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            raise BfalError(f"cannot use the reference photo {path}: {reason}") from None

    def close(self) -> None:
        self._download.stop()
        self._process.close()
