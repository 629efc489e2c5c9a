"""Every setting, defined once for flags, the environment and Label Studio's extra parameters.

This module imports nothing heavy, because `bfal --help` needs it.
"""

# ruff: noqa: RUF009 (`define_setting` returns a field)

import difflib
import fcntl
import functools
import hashlib
import math
import re
from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast

from platformdirs import user_data_path

from ml_backend.atomic_write import open_atomic
from ml_backend.embedding.model import BUILT_IN, HUB_NAME, find_model
from ml_backend.errors import BfalError
from ml_backend.json_objects import Json, parse_json_object

if TYPE_CHECKING:
    from pydantic import BaseModel

    from bfal_core.options import StrategyOptions


# Each server writes its addresses and tokens to this file of its data directory.
CONNECTION_FILE = "connection.json"
DEFAULT_STUDIO_PORT = 8080  # of `bfal up`, unless it is given another

Costs = dict[str, dict[str, float]]

PAGE_MODES = ("pairs", "mixed")

FILE_OPTIONS = ("labels", "features", "classes", "metadata", "start_from")
START_MODEL_PREFIX = "start-model-"
# The files of an exported model.
MANIFEST_FILE = "model.json"
WEIGHTS_FILE = "classifier.safetensors"
_PLAIN_NAME = re.compile(r"[^./\\\0][^/\\\0]{0,254}")


def define_setting[T](default: T, help: str, **metadata: object) -> T:
    """Return a dataclass field with a default and a help text.

    `metadata` may have `env` (the environment variable), `within` (minimum and maximum) and
    `secret` (the setting gets no flag, and is left out of the repr).
    """
    is_secret = metadata.get("secret", False)
    return field(default=default, repr=not is_secret, metadata={"help": help, **metadata})


def get_environment_variable(spec: Field[Any]) -> str:
    """Return the name of the environment variable that sets a field."""
    return str(spec.metadata.get("env", f"BFAL_{spec.name.upper()}"))


@functools.cache
def _build_settings_model(kind: type) -> type[BaseModel]:
    """Build a pydantic model with the fields of `kind`, lazily since pydantic loads slowly."""
    import pydantic
    from pydantic_settings import BaseSettings, SettingsConfigDict

    class Base(BaseSettings):
        model_config = SettingsConfigDict(
            case_sensitive=True, env_ignore_empty=True, enable_decoding=False
        )

        @pydantic.field_validator("costs", mode="before", check_fields=False)
        @classmethod
        def _parse_costs(cls, value: object) -> object:
            return parse_json_object(value, "costs") if isinstance(value, str) else value

    specs: dict[str, Any] = {
        spec.name: (
            spec.type,
            pydantic.Field(spec.default, validation_alias=get_environment_variable(spec)),
        )
        for spec in fields(kind)
    }
    return pydantic.create_model(kind.__name__, __base__=Base, **specs)


@dataclass(frozen=True)
class Loadable:
    """Base class of the settings and the options: loading, range checks and path resolution."""

    @classmethod
    def load(cls, /, **given: object) -> Self:
        """Return a validated instance from `given`, then the environment, then the defaults."""
        from pydantic import ValidationError

        names = [spec.name for spec in fields(cls)]
        for name in given.keys() - set(names):
            suggestions = difflib.get_close_matches(name, names) or names
            raise BfalError(f"there is no option {name!r}: try {', '.join(suggestions)}")
        names_by_variable = {get_environment_variable(spec): spec.name for spec in fields(cls)}
        values = {
            key: given[name]
            for key, name in names_by_variable.items()
            if given.get(name) is not None
        }
        try:
            return cls(**dict(_build_settings_model(cast("type", cls))(**values)))
        except ValidationError as error:
            first = error.errors()[0]
            location = ".".join(
                str(names_by_variable.get(str(part), part)) for part in first["loc"]
            )
            raise BfalError(f"{location}: {first['msg'].lower()}, not {first['input']!r}") from None

    def __post_init__(self) -> None:
        for spec in fields(self):
            value = getattr(self, spec.name)
            if isinstance(value, Path):
                object.__setattr__(self, spec.name, value.expanduser().resolve())
            if value is not None and "within" in spec.metadata:
                minimum, maximum = spec.metadata["within"]
                if not minimum <= value <= maximum:
                    bounds = f"from {minimum:,} to {maximum:,}"
                    raise BfalError(f"{spec.name} must be {bounds}, not {value}")


def is_serving(data_dir: Path) -> bool:
    """Return whether the server that wrote the connection file of `data_dir` is still running.

    A server holds a lock on that file, which a copy of the directory does not inherit.
    """
    try:
        with (data_dir / CONNECTION_FILE).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


@dataclass(frozen=True)
class Settings(Loadable):
    """The server's settings."""

    data_dir: Path = define_setting(
        user_data_path("bfal") / "server", "Directory for all that bfal stores."
    )
    studio_url: str = define_setting("", "Label Studio's URL.", env="LABEL_STUDIO_URL")
    studio_token: str = define_setting(
        "", "A personal access token or a legacy token.", env="LABEL_STUDIO_API_KEY", secret=True
    )
    host: str = define_setting("127.0.0.1", "Address to listen on.")
    port: int = define_setting(9090, "Port to listen on.", within=(1, 65535))
    public_url: str = define_setting(
        "", "URL at which Label Studio reaches bfal, if not host and port."
    )
    api_token: str = define_setting(
        "", "Token for the API and the pages. Random if unset.", secret=True
    )
    webhook_secret: str = define_setting(
        "", "Secret of the webhook, and the model's password. Random if unset.", secret=True
    )
    model: str | None = define_setting(
        None, "The model: default, pixels, a name on the Hugging Face hub, or a folder."
    )
    resolution: int | None = define_setting(
        None, "Side in pixels at which the model sees images.", within=(14, 2048)
    )
    document_root: Path | None = define_setting(
        None, "Label Studio's root of local files, where bfal can read it and write copies to it."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.public_url and not self.public_url.startswith(("http://", "https://")):
            raise BfalError(f"public_url must start with http:// or https://: {self.public_url!r}")
        if self.api_token and self.api_token == self.webhook_secret:
            raise BfalError("api_token must differ from webhook_secret, which annotators can read")

    @property
    def local_url(self) -> str:
        """The URL at which this machine reaches the backend."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"http://[{host}]:{self.port}" if ":" in host else f"http://{host}:{self.port}"

    @property
    def backend_url(self) -> str:
        """The URL at which Label Studio reaches the backend."""
        return self.public_url.rstrip("/") or self.local_url

    @property
    def files_dir(self) -> Path:
        """The directory with the files that options may name, or with links to them."""
        return self.data_dir / "files"


@dataclass(frozen=True)
class Options(Loadable):
    """One project's options."""

    image_field: str | None = define_setting(
        None, "Data field with the image, if there are several."
    )
    regions: bool = define_setting(
        False, "Sort the boxes, ellipses and polygons, not whole images."
    )
    placeholder_labels: str | None = define_setting(
        None, "Regions: the labels that name no class, separated by commas."
    )
    min_box_confidence: float | None = define_setting(
        None, "Regions: skip detections below this confidence in box files.", within=(0, 1)
    )
    instruction: str = define_setting("", "What counts as the same; shown with every pair.")
    pages: str = define_setting(
        "pairs", "pairs, or mixed: pairs, lineups and sheets of several images."
    )
    queue_depth: int = define_setting(
        3, "Pairs to keep waiting beyond what the annotators' pace needs.", within=(1, 500)
    )
    strategy: str = define_setting("voi", "How questions are chosen.")
    index: str = define_setting("auto", "How neighbours are found.")
    seed: int = define_setting(0, "Seed of the learner's random choices.", within=(0, 2**32 - 1))
    kernel: str = define_setting("rbf", "The papers' strategies: rbf, linear or polynomial.")
    subsample: int | None = define_setting(None, "The papers' strategies: random images to score.")
    switch_after: int | None = define_setting(
        None, "The papers' strategies: labels after which plain uncertainty takes over."
    )
    random_share: float = define_setting(0.0, "The papers' strategies: fraction of random queries.")
    costs: Costs | None = define_setting(
        None, 'Costs of errors other than 1, as JSON: {"true class": {"given class": cost}}.'
    )
    answer_cost: float = define_setting(
        0.2, "How many errors one answer is worth.", within=(0, 10**6)
    )
    budget: int | None = define_setting(
        None, "Stop asking after this many answers.", within=(0, 10**9)
    )
    target: float | None = define_setting(
        None, "Ask until the estimated accuracy is at least this, as in 0.98.", within=(0, 1)
    )
    auto_stop: bool = define_setting(False, "Stop asking once no question is worth its cost.")
    new_classes: bool = define_setting(True, "Let bfal open classes that no label names.")
    label_tag: str | None = define_setting(
        None, "The source project's Choices or Taxonomy tag, if there are several."
    )
    labels: Path | None = define_setting(None, "CSV file of image and label, to import.")
    folder_labels: bool = define_setting(False, "Import each image's folder name as its label.")
    features: Path | None = define_setting(
        None, "Your own features (.npy or .npz), instead of a model's."
    )
    classes: Path | None = define_setting(
        None, "A catalogue: a list of class names, or a CSV file."
    )
    metadata: Path | None = define_setting(
        None, "CSV file of image and any other columns, such as plot or date."
    )
    same_class: str | None = define_setting(
        None, "Metadata column, such as a track, whose images are probably of one class."
    )
    shown_columns: str | None = define_setting(
        None, "Metadata columns that annotators see, separated by commas."
    )
    start_from: Path | None = define_setting(
        None, "An exported model whose classes and names a new project starts with."
    )
    model: str | None = define_setting(
        None, "This project's model, instead of the server's.", env="BFAL_PROJECT_MODEL"
    )
    resolution: int | None = define_setting(
        None, "The resolution of that model.", env="BFAL_PROJECT_RESOLUTION", within=(14, 2048)
    )

    def __post_init__(self) -> None:
        from bfal_core import INDEXES, STRATEGIES

        super().__post_init__()
        for name, allowed in (("strategy", STRATEGIES), ("index", INDEXES), ("pages", PAGE_MODES)):
            if (value := getattr(self, name)) not in allowed:
                raise BfalError(f"{name} must be one of {', '.join(allowed)}, not {value!r}")
        if self.pages == "mixed" and self.strategy != "voi":
            raise BfalError(f"the strategy {self.strategy} asks only pairs: pages must be pairs")
        if (self.same_class or self.start_from) and self.strategy != "voi":
            raise BfalError(f"same_class and start_from need the strategy voi, not {self.strategy}")
        if self.resolution and not self.model:
            raise BfalError("a project's resolution needs its model too, such as default")
        if self.regions and (self.labels or self.features):
            raise BfalError("a file of labels or features is about whole images, not regions")
        try:
            self.build_strategy_options()
        except ValueError as error:
            raise BfalError(str(error)) from None
        for true_class, row in (self.costs or {}).items():
            for given_class, cost in row.items():
                if not 0 <= cost < math.inf:
                    classes = f"{true_class!r} as {given_class!r}"
                    raise BfalError(f"costs: {classes} must be 0 or more, not {cost}")

    def list_shown_columns(self) -> list[str]:
        """Return the names in `shown_columns`."""
        return list(filter(None, map(str.strip, (self.shown_columns or "").split(","))))

    def build_strategy_options(self) -> StrategyOptions:
        """Return the options of the papers' strategies, or raise ValueError if they conflict."""
        from bfal_core.options import StrategyOptions, check_options

        # A precomputed kernel has no meaning here, where the pool orders the rows.
        if self.kernel not in ("rbf", "linear", "polynomial"):
            raise ValueError(f"kernel must be rbf, linear or polynomial, not {self.kernel!r}")
        options = StrategyOptions(self.kernel, self.subsample, self.switch_after, self.random_share)
        return check_options(options, self.strategy)


def build_extra_params(settings: Settings, source_project: int, options: Options) -> Json:
    """Return the non-default `options` as JSON. Their files are linked into the data directory."""
    params: Json = {"source_project": source_project}
    for spec in fields(options):
        if (value := getattr(options, spec.name)) != spec.default:
            if spec.name == "start_from":
                value = _copy_start_model(value, settings)
            elif spec.name in FILE_OPTIONS:
                value = _link_file(value, settings)
            params[spec.name] = value
    if options.model:
        params["model"] = _allow_model(options.model, settings)
    return params


def parse_extra_params(settings: Settings, params: Mapping[str, Any]) -> tuple[int, Options]:
    """Return the source project's id and the validated options in a project's `params`."""
    values = dict(params)
    source = values.pop("source_project", None)
    if not (str(source).isascii() and str(source).isdigit() and 0 < int(source) < 2**63):
        raise BfalError('name the project with the images, as in {"source_project": 1}')
    for option in FILE_OPTIONS:
        # Label Studio's users can edit these, and must not be able to read the server's files.
        if (name := values.get(option)) is not None:
            if not (isinstance(name, str) and _PLAIN_NAME.fullmatch(name)):
                raise BfalError(f"{option} must name a file in the data directory's files/ folder")
            values[option] = settings.files_dir / name
    if (model := values.get("model")) is not None:
        values["model"] = _resolve_allowed_model(model, settings)
    return int(source), Options.load(**values)


def _link_file(path: Path, settings: Settings) -> str:
    if not path.is_file():
        raise BfalError(f"there is no file {path}")
    return _create_link(path, settings)


def _copy_start_model(directory: Path, settings: Settings) -> str:
    """Copy a model to the files directory, so that it cannot change, and return its name there."""
    try:
        files = {name: (directory / name).read_bytes() for name in (WEIGHTS_FILE, MANIFEST_FILE)}
    except OSError as error:
        raise BfalError(f"cannot read {error.filename}: {error.strerror}") from None
    name = START_MODEL_PREFIX + hashlib.sha256(files[MANIFEST_FILE]).hexdigest()[:8]
    _make_files_dir(settings)
    (settings.files_dir / name).mkdir(exist_ok=True)
    for file_name, content in files.items():
        with open_atomic(settings.files_dir / name / file_name) as file:
            file.write(content)
    return name


def _allow_model(model: str, settings: Settings) -> str:
    """Record in the files directory that the operator chose `model`, and return its name there."""
    if model in BUILT_IN:
        return model
    if (directory := Path(model).expanduser()).is_dir() or not HUB_NAME.fullmatch(model):
        if not directory.is_dir():
            find_model(model)  # raises, and says what a model can be
        return _create_link(directory.resolve(), settings)
    _make_files_dir(settings)
    _get_hub_marker_path(model, settings).touch()
    return model


def _resolve_allowed_model(name: object, settings: Settings) -> str:
    """Return the model that `name` selects, if it is built in or `_allow_model` has recorded it.

    Label Studio's users must not be able to make the server download a model of their choice.
    """
    if isinstance(name, str):
        if name in BUILT_IN or (
            HUB_NAME.fullmatch(name) and _get_hub_marker_path(name, settings).exists()
        ):
            return name
        if _PLAIN_NAME.fullmatch(name) and (settings.files_dir / name).is_dir():
            return str(settings.files_dir / name)
    raise BfalError(
        f"model must be one of {', '.join(BUILT_IN)}, or have been given to `bfal connect`"
    )


def _make_files_dir(settings: Settings) -> None:
    settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    settings.files_dir.mkdir(exist_ok=True)


def _get_hub_marker_path(model: str, settings: Settings) -> Path:
    return settings.files_dir / f"{model.replace('/', '--')}.model"


def _create_link(path: Path, settings: Settings) -> str:
    """Return the name in the files directory that leads to `path`, creating a link if needed."""
    _make_files_dir(settings)
    for existing in sorted(settings.files_dir.iterdir()):
        if _PLAIN_NAME.fullmatch(existing.name) and existing.resolve() == path.resolve():
            return existing.name
    link = settings.files_dir / f"{hashlib.sha256(bytes(path)).hexdigest()[:8]}-{path.name}"
    link.unlink(missing_ok=True)  # After a restore, it leads to the backup's copy.
    link.symlink_to(path)
    return link.name
