"""Run an embedding model on images. Its ONNX graph is built once, and cached for the user."""

import logging
import threading
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from bfal_core.projection import normalize_rows
from ml_backend.atomic_write import write_atomic
from ml_backend.embedding.hub import get_cache_directory, make_cache_error
from ml_backend.embedding.model import EmbeddingModel, compute_file_digest
from ml_backend.errors import BfalError
from ml_backend.images.decode import decode_image

logger = logging.getLogger(__name__)

Pixels = NDArray[np.uint8]
Features = NDArray[np.float32]

_GPU_PROVIDERS = ("CUDAExecutionProvider", "ROCMExecutionProvider", "DmlExecutionProvider")
GPU_BATCH_SIZE = 32
# The length of the first model's part of a joined row. The second model's part has length 1.
FIRST_WEIGHT = 0.35
# Recipe 1 shows SigLIP a center crop too: its side as a fraction of the shorter one, and weight.
CROP_FRACTION = 0.75
CROP_WEIGHT = 0.6
_load_lock = threading.Lock()

CPU_PROVIDER = "CPUExecutionProvider"


class Encoder(Protocol):
    batch_size: int  # the number of images to pass at once

    def __call__(self, pixels: Sequence[Pixels]) -> Features:
        """Return the (n, d) features of n results of `preprocess_image`."""
        ...


def preprocess_image(model: EmbeddingModel, image: Image.Image) -> Pixels:
    """Resize the whole image to the model's square input, since a crop could cut off a detail.

    Returns:
        (resolution, resolution, 3) bytes, or two such views for SigLIP in recipe 1.
    """
    size = (model.resolution, model.resolution)
    resample = _get_resampling_filter(model)
    whole_view = np.asarray(image.resize(size, resample))
    if not _has_two_views(model):
        return whole_view
    width, height = image.size
    side = CROP_FRACTION * min(width, height)
    box = (width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2
    return np.stack([whole_view, np.asarray(image.resize(size, resample, box))])


def load_encoder(model: EmbeddingModel, threads: int = 1) -> Encoder:
    """Return this process's encoder for `model`. It may be called from several threads."""
    with _load_lock:
        return _create_encoder(model, threads)


def encode(model: EmbeddingModel, data: bytes) -> Features:
    """Return the (d,) features of one image file's bytes, computed in this process."""
    pixels = preprocess_image(model, decode_image(data, model.resolution).image)
    vector: Features = load_encoder(model)([pixels])[0]
    return join_features(vector, encode(model.second, data)) if model.second else vector


def join_features(first: Features, second: Features) -> Features:
    """Concatenate two models' features, (..., d1) and (..., d2), each scaled to a fixed length."""
    parts = [np.float32(FIRST_WEIGHT) * normalize_rows(first), normalize_rows(second)]
    return np.concatenate(parts, axis=-1)


def find_gpu_provider(available: Sequence[str]) -> str | None:
    """Return the preferred GPU execution provider among `available`, if there is one."""
    return next((name for name in _GPU_PROVIDERS if name in available), None)


class PixelEncoder:
    """Uses the pixels themselves, which is enough for small aligned images such as digits."""

    batch_size = 32

    def __call__(self, pixels: Sequence[Pixels]) -> Features:
        values = np.array(pixels, np.float32).reshape(len(pixels), -1)
        return (values / 255 - 0.5).astype(np.float32)


class OnnxEncoder:
    """Runs the float graph on a GPU, or the int8 graph on the CPU."""

    def __init__(self, model: EmbeddingModel, threads: int) -> None:
        import onnxruntime

        if gpu := find_gpu_provider(onnxruntime.get_available_providers()):
            # Without this, the CUDA and cuDNN libraries that pip installs are not found.
            onnxruntime.preload_dlls()
            self._session = create_session(get_image_graph_path(model, int8=False), threads, gpu)
            self.batch_size = GPU_BATCH_SIZE
            # onnxruntime lists a provider whose drivers are missing, and then uses the CPU.
            if gpu in self._session.get_providers():
                return
            logger.warning(
                "onnxruntime's %s did not start, so bfal embeds on the CPU: check the GPU's "
                "driver and libraries",
                gpu,
            )
        graph_path = get_image_graph_path(model, int8=True)
        self._session = create_session(graph_path, threads, CPU_PROVIDER)
        # int8 takes its scale from the whole batch, so a row would depend on the other images.
        self.batch_size = 1

    def __call__(self, pixels: Sequence[Pixels]) -> Features:
        return np.asarray(self._session.run(None, {"pixels": np.stack(pixels)})[0], np.float32)


class TwoViewEncoder:
    """Averages the features of the whole image and of its center crop."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self.batch_size = encoder.batch_size

    def __call__(self, pixels: Sequence[Pixels]) -> Features:
        whole = normalize_rows(self._encoder([views[0] for views in pixels]))
        crop = normalize_rows(self._encoder([views[1] for views in pixels]))
        return normalize_rows(whole + np.float32(CROP_WEIGHT) * crop)


def _has_two_views(model: EmbeddingModel) -> bool:
    return model.kind == "siglip" and model.recipe == 1


def _get_resampling_filter(model: EmbeddingModel) -> Image.Resampling:
    if model.kind == "pixels":
        return Image.Resampling.BOX
    if model.kind == "siglip" and model.recipe > 1:
        return Image.Resampling.BILINEAR  # as in its preprocessor's configuration
    return Image.Resampling.BICUBIC


@cache
def _create_encoder(model: EmbeddingModel, threads: int) -> Encoder:
    if model.kind == "torch":
        from ml_backend.embedding.torch_encoder import TorchEncoder

        return TorchEncoder(model, threads)
    if model.kind == "pixels":
        return PixelEncoder()
    encoder = OnnxEncoder(model, threads)
    return TwoViewEncoder(encoder) if _has_two_views(model) else encoder


def create_session(graph_path: Path, thread_count: int, provider: str) -> Any:
    """Return an onnxruntime `InferenceSession` of the graph on the execution `provider`."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(graph_path, options, providers=[provider])


def get_image_graph_path(model: EmbeddingModel, int8: bool) -> Path:
    """Return the path of `model`'s cached image graph, building it if necessary."""
    name = f"{model.identity}-{'int8' if int8 else 'float'}"
    return get_or_build_graph(name, lambda: _build_image_graph(model, int8))


def get_or_build_graph(name: str, build: Callable[[], bytes]) -> Path:
    """Return the path of the cached graph `name`. One process at most calls `build` for it."""
    from filelock import FileLock

    path = get_cache_directory() / f"{name}.onnx"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                write_atomic(path, build())
    except OSError as error:
        raise make_cache_error(error) from error
    return path


def read_weights(path: Path, is_selected: Callable[[str], bool]) -> dict[str, Any]:
    """Read the tensors of a safetensors file whose names pass `is_selected`, as float32."""
    from safetensors import safe_open

    with safe_open(path, "numpy") as tensors:
        names = filter(is_selected, tensors.keys())
        return {name: tensors.get_tensor(name).astype(np.float32, copy=False) for name in names}


def _build_image_graph(model: EmbeddingModel, int8: bool) -> bytes:
    from safetensors import SafetensorError

    from ml_backend.embedding import dinov2, siglip

    path = model.get_weights_path()
    try:
        if model.kind == "siglip":
            weights = read_weights(path, lambda name: name.startswith("vision_model."))
            return siglip.build_image_graph(model, weights, int8)
        if compute_file_digest(path) != model.digest:
            raise BfalError(f"{path} is not the file that the pool's features come from")
        # A fine-tuned classifier keeps the same weights under a prefix.
        weights = {
            name.removeprefix("dinov2."): tensor
            for name, tensor in read_weights(path, lambda _: True).items()
        }
        return dinov2.build_graph(model, weights, int8)
    except (SafetensorError, OSError, KeyError, TypeError, ValueError) as error:
        family = "SigLIP" if model.kind == "siglip" else "DINOv2"
        raise BfalError(f"{path} does not hold {family}'s weights ({error!r})") from error
