"""The choice of embedding model: its weights, its identity and its blocks of features."""

import hashlib
import json
import logging
import re
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from ml_backend.embedding.hub import WEIGHTS_FILE, Tower, download_file, find_cached_file
from ml_backend.errors import BfalError, format_install_command
from ml_backend.formatting import format_megabytes

logger = logging.getLogger(__name__)

# The small model first, and the large one joined to it once it has embedded the pool.
DEFAULT_MODEL = "default"
SMALL_MODEL = "facebook/dinov2-small"
LARGE_MODEL = "google/siglip2-base-patch16-224"
PIXELS = "pixels"
BUILT_IN = (DEFAULT_MODEL, SMALL_MODEL, LARGE_MODEL, PIXELS)
HUB_NAME = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)
DEFAULT_RESOLUTION = 182  # of DINOv2
LARGE_MODEL_RESOLUTION = 224
MAX_RESOLUTION = 1036
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
# SigLIP's width, divided by this, is the width of each block from its intermediate layer.
INTERMEDIATE_BLOCK_DIVISOR = 3

# Pinned, so that these models are known without the network and never change under a pool.
_SMALL_REVISION = "ed25f3a31f01632728cabb09d1542f84ab7b0056"
_SMALL_DIGEST = "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1"
_SMALL_BYTES = 88_249_960
_LARGE_REVISION = "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2"
IMAGE_TOWER = Tower(
    LARGE_MODEL,
    _LARGE_REVISION,
    "vision_model",
    371_536_896,
    "18961e504f32bb65c0c1bb0ae3d0b23b7b2d587c733644d3df1be655b4a52fb5",
)
TEXT_TOWER = Tower(
    LARGE_MODEL,
    _LARGE_REVISION,
    "text_model",
    1_129_214_976,
    "3603bc231e76de98d0788015815ef63dc1e893dea80c742c1b8e5e7565a5ff5a",
)
# Raise this when decoding or the graph changes enough that old and new features must not mix.
LATEST_RECIPE = 2


@dataclass(frozen=True)
class EmbeddingModel:
    """An encoder at one resolution. `name` is `PIXELS`, a name on the hub or a directory."""

    name: str
    resolution: int
    digest: str = ""
    head_count: int = 6
    epsilon: float = 1e-6
    kind: Literal["pixels", "dinov2", "siglip", "torch"] = "dinov2"
    # A slower model, whose features are joined to this one's when they are ready.
    second: EmbeddingModel | None = field(default=None, compare=False)
    # The version of the preprocessing and pooling. Stored features keep the one that made them.
    recipe: int = LATEST_RECIPE
    width: int = 0  # of a token, or 0 if it is not known

    @property
    def stages(self) -> tuple[EmbeddingModel, ...]:
        """This model, followed by `second` if it has one."""
        return (self, self.second) if self.second else (self,)

    @property
    def feature_blocks(self) -> tuple[int, ...] | None:
        """The widths of a row's blocks of columns, `second` included, or None for one block."""
        blocks = self.block_descriptions
        return tuple(width for width, _ in blocks) or None

    @property
    def block_descriptions(self) -> list[tuple[int, str]]:
        """Each block's width and what it describes, `second` included. Empty for one block."""
        if self.recipe == 1 or not self.width:
            return []
        if self.kind == "dinov2":
            blocks = [(self.width, "overall appearance"), (self.width, "the central object")]
        else:
            reduced_width = self.width // INTERMEDIATE_BLOCK_DIVISOR
            blocks = [
                (reduced_width, "local details"),
                (reduced_width, "central texture and shape"),
                (reduced_width, "spatial layout"),
                (self.width, "the kind of object"),
            ]
        return blocks + (self.second.block_descriptions if self.second else [])

    @property
    def identity(self) -> str:
        """A string that is equal for two models exactly when their features can be mixed."""
        kind = PIXELS if self.kind == PIXELS else f"{self.kind}-{self.digest[:16]}"
        return f"{kind}-{self.resolution}px-v{self.recipe}"

    @property
    def tower(self) -> Tower | None:
        """The download of the weights, if it is one that reports its progress."""
        return IMAGE_TOWER if self.name == LARGE_MODEL else None

    def match_identity(self, identity: str) -> EmbeddingModel | None:
        """Return this stage alone with the resolution and recipe of `identity`.

        Returns None if `identity` belongs to other weights, or to a recipe of a later version.
        """
        match = re.search(r"-(\d+)px-v(\d+)$", identity)
        if not match or int(match[2]) > LATEST_RECIPE:
            return None
        variant = replace(self, resolution=int(match[1]), recipe=int(match[2]), second=None)
        return variant if variant.identity == identity else None

    def download_weights(self) -> None:
        """Fetch the weights now if they are not here yet, so that a failure shows at once."""
        if self.kind in ("dinov2", "siglip"):
            self.get_weights_path()

    def get_weights_path(self) -> Path:
        """Return the path of the safetensors file, downloading it if necessary."""
        if self.tower:
            return self.tower.download_weights()
        if self.name != SMALL_MODEL:
            return Path(self.name, WEIGHTS_FILE)
        if not find_cached_file(SMALL_MODEL, WEIGHTS_FILE, _SMALL_REVISION):
            logger.warning("Downloading %s, once: %s", SMALL_MODEL, format_megabytes(_SMALL_BYTES))
        try:
            return download_file(SMALL_MODEL, WEIGHTS_FILE, _SMALL_REVISION)
        except BfalError as error:
            raise BfalError(
                f"{error}: check the network, or pass --model a directory with its config.json and "
                f"{WEIGHTS_FILE}"
            ) from error


def find_model(name: str | None = None, resolution: int | None = None) -> EmbeddingModel:
    """Return the model that `--model` and `--resolution` select, or raise `BfalError`.

    Only the first use of a hub model that is not built in needs the network.
    """
    name = name or DEFAULT_MODEL
    if name == PIXELS:
        return EmbeddingModel(
            PIXELS, _check_resolution(resolution or 8, step=1, maximum=64), kind="pixels"
        )
    if name == LARGE_MODEL:
        resolution = _check_resolution(resolution or LARGE_MODEL_RESOLUTION, step=16)
        return EmbeddingModel(
            name, resolution, IMAGE_TOWER.digest, head_count=12, kind="siglip", width=768
        )
    if name in (DEFAULT_MODEL, SMALL_MODEL):
        second = find_model(LARGE_MODEL) if name == DEFAULT_MODEL else None
        resolution = _check_resolution(resolution or DEFAULT_RESOLUTION, step=14)
        return EmbeddingModel(SMALL_MODEL, resolution, _SMALL_DIGEST, second=second, width=384)
    directory = Path(name).expanduser().resolve()
    if (directory / "config.json").is_file():
        return _find_directory_model(directory, resolution)
    if directory.exists() or not HUB_NAME.fullmatch(name):
        raise BfalError(
            f"the model must be {DEFAULT_MODEL}, {PIXELS}, a name on the Hugging Face hub such as "
            f"{SMALL_MODEL}, or a directory with config.json and {WEIGHTS_FILE}, not {name!r}"
        )
    _require_torch(name)
    config = download_file(name, "config.json")
    # The hub's cache keeps a file in a directory that is named for its commit.
    return _make_torch_model(name, config.parent.name, read_config(config), resolution)


def read_config(path: Path) -> dict[str, Any]:
    """Read a model's JSON configuration file."""
    try:
        return dict(json.loads(path.read_bytes()))
    except OSError, ValueError, TypeError:
        raise BfalError(f"{path} is not a model's configuration") from None


def compute_file_digest(path: Path) -> str:
    """Return the file's SHA-256 in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _find_directory_model(directory: Path, resolution: int | None) -> EmbeddingModel:
    config = read_config(directory / "config.json")
    try:
        digests = [
            compute_file_digest(file) for file in sorted(directory.glob("model*.safetensors"))
        ]
    except OSError as error:
        raise BfalError(f"cannot read {error.filename}: {error.strerror}") from None
    if not digests:
        raise BfalError(f"{directory} has no {WEIGHTS_FILE}")
    if config.get("model_type") != "dinov2" or config.get("use_swiglu_ffn") or len(digests) > 1:
        _require_torch(str(directory))
        digest = hashlib.sha256("".join(digests).encode()).hexdigest()
        return _make_torch_model(str(directory), digest, config, resolution)
    try:
        patch_size = int(config["patch_size"])
        default_resolution = DEFAULT_RESOLUTION // patch_size * patch_size
        return EmbeddingModel(
            str(directory),
            _check_resolution(resolution or default_resolution, step=patch_size),
            digests[0],
            head_count=int(config["num_attention_heads"]),
            epsilon=float(config.get("layer_norm_eps", 1e-6)),
            width=int(config.get("hidden_size", 0)),
        )
    except ValueError, KeyError, TypeError, ZeroDivisionError:
        raise BfalError(f"{directory / 'config.json'} is not a model's configuration") from None


def _make_torch_model(
    name: str, digest: str, config: dict[str, Any], resolution: int | None
) -> EmbeddingModel:
    vision = config.get("vision_config") or config
    size = vision.get("image_size") or config.get("pretrained_cfg", {}).get("input_size") or 224
    trained_resolution = size[-1] if isinstance(size, list) else size
    resolution = _check_resolution(resolution or trained_resolution, step=1)
    return EmbeddingModel(name, resolution, digest, kind="torch")


def _require_torch(name: str) -> None:
    if not (find_spec("torch") and find_spec("transformers")):
        command = format_install_command("torch")
        raise BfalError(f"the model {name} needs the extra `torch`: run {command}")


def _check_resolution(resolution: int, step: int, maximum: int = MAX_RESOLUTION) -> int:
    if resolution % step or not step <= resolution <= maximum:
        raise BfalError(
            f"the resolution must be a multiple of {step} up to {maximum}, not {resolution}"
        )
    return resolution
