"""Run any image model that transformers can load, on a GPU if PyTorch has one."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from ml_backend.embedding.hub import configure_hub_client, download_file
from ml_backend.embedding.model import IMAGENET_MEAN, IMAGENET_STD, EmbeddingModel, read_config
from ml_backend.errors import BfalError

PREPROCESSOR_FILE = "preprocessor_config.json"


class TorchEncoder:
    def __init__(self, model: EmbeddingModel, thread_count: int) -> None:
        torch.set_num_threads(thread_count)
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        configure_hub_client()
        self._device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
        self.batch_size = 8 if self._device == "cpu" else 32
        try:
            self._load_network(model)
            self([np.zeros((model.resolution, model.resolution, 3), np.uint8)])
        except Exception as error:  # Each architecture raises its own type.
            cause = " ".join(str(error).split())[:300]
            raise BfalError(
                f"cannot embed images of {model.resolution} pixels with {model.name}: {cause}"
            ) from error

    def __call__(self, pixels: Sequence[NDArray[np.uint8]]) -> NDArray[np.float32]:
        with torch.inference_mode():
            values = torch.from_numpy(np.stack(pixels)).to(self._device).permute(0, 3, 1, 2)
            values = (values / 255 - self._mean) / self._std
            forward = getattr(self._network, "get_image_features", self._network)
            output = forward(pixel_values=values.flip(1) if self._is_bgr else values)
            return np.asarray(self._pool_output(output).flatten(1).cpu(), np.float32)

    def _load_network(self, model: EmbeddingModel) -> None:
        revision = None if Path(model.name).is_absolute() else model.digest
        # Pickles and a repository's own code would run with the server's permissions.
        network, report = transformers.AutoModel.from_pretrained(
            model.name,
            revision=revision,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
        # transformers initializes missing weights at random. A classifier's file has no pooler.
        missing_keys = [key for key in report["missing_keys"] if "num_batches_tracked" not in key]
        if required_keys := [key for key in missing_keys if "pooler" not in key]:
            raise ValueError(f"its weights lack {min(required_keys)}")
        self._has_pooler = not missing_keys
        self._network = network.float().eval().to(self._device)

        settings = _read_preprocessing(model, revision, network.config)
        is_normalized = settings.get("do_normalize", True)
        mean = settings.get("image_mean", IMAGENET_MEAN) if is_normalized else [0.0]
        std = settings.get("image_std", IMAGENET_STD) if is_normalized else [1.0]
        self._mean = torch.tensor(mean, device=self._device).view(1, -1, 1, 1)
        self._std = torch.tensor(std, device=self._device).view(1, -1, 1, 1)
        self._is_bgr = model.recipe > 1 and settings.get("do_flip_channel_order", False)

    def _pool_output(self, output: Any) -> Any:
        """Return the pooled output, or else the class token, or else the mean of the tokens."""
        if isinstance(output, torch.Tensor):
            return output
        if self._has_pooler and getattr(output, "pooler_output", None) is not None:
            return output.pooler_output
        states = output.last_hidden_state
        if states.ndim == 4:  # (n, channels, height, width)
            return states.mean((2, 3))
        has_class_token = hasattr(getattr(self._network, "embeddings", None), "cls_token")
        return states[:, 0] if has_class_token else states.mean(1)


def _read_preprocessing(model: EmbeddingModel, revision: str | None, config: Any) -> dict[str, Any]:
    """Return the settings of the model's image processor, under the keys of transformers."""
    if timm_config := getattr(config, "pretrained_cfg", None):
        return {"image_mean": timm_config["mean"], "image_std": timm_config["std"]}
    # A directory may lack the file. A failed download must raise, or the features would change.
    if revision:
        path = download_file(model.name, PREPROCESSOR_FILE, revision)
    else:
        path = Path(model.name, PREPROCESSOR_FILE)
    if not path.exists():
        return {}
    if model.recipe == 1:
        return read_config(path)
    # The processor's class has the defaults for what the file leaves out.
    processor = transformers.AutoImageProcessor.from_pretrained(
        path.parent, trust_remote_code=False
    )
    return {"do_normalize": False, **processor.to_dict()}
