"""Bind a data directory of `bfal up` to one image directory and one Label Studio account."""

import hashlib
import re
import secrets
from dataclasses import asdict, replace
from pathlib import Path

from platformdirs import user_data_path

from ml_backend.embedding.model import BUILT_IN
from ml_backend.errors import BfalError
from ml_backend.json_objects import read_json_object
from ml_backend.local.studio import Owner
from ml_backend.settings import Settings
from ml_backend.store.data_dir import list_stored_projects, read_connection, write_private_json

BINDING_FILE = "local.json"
DEMO_SOURCE = "the demo"
OWNER_EMAIL = "admin@bfal.localhost"


def get_default_data_dir(image_directory: Path | None) -> Path:
    """Return a data directory that is unique to `image_directory`, which is None for the demo."""
    if image_directory is None:
        return user_data_path("bfal") / "demo"
    slug = re.sub(r"[^A-Za-z0-9]+", "-", image_directory.name).strip("-")[:40] or "images"
    digest = hashlib.sha256(bytes(image_directory)).hexdigest()[:8]
    return user_data_path("bfal") / f"{slug}-{digest}"


def check_not_nested(image_directory: Path, data_dir: Path) -> None:
    """Raise BfalError if `data_dir` is inside `image_directory`."""
    if data_dir.is_relative_to(image_directory):
        raise BfalError(
            f"the data directory {data_dir} is inside {image_directory}, which bfal serves and "
            "never writes to: choose another with --data-dir"
        )


def check_binding(data_dir: Path, image_directory: Path | None) -> None:
    """Raise BfalError if `data_dir` belongs to another image directory, or to `bfal serve`."""
    actual = read_json_object(data_dir / BINDING_FILE).get("folder")
    expected = str(image_directory or DEMO_SOURCE)
    if actual not in (None, expected):
        raise BfalError(
            f"{data_dir} was made for {actual}, not {expected}: choose another --data-dir, or, "
            f"if the images have moved, correct `folder` in its {BINDING_FILE}"
        )
    if list_stored_projects(data_dir) and not (actual or (data_dir / "studio").exists()):
        raise BfalError(f"{data_dir} belongs to `bfal serve`: choose another --data-dir")


def bind_data_dir(data_dir: Path, image_directory: Path | None) -> Owner:
    """Create or check the binding of `data_dir`, and return the Label Studio account in it."""
    check_binding(data_dir, image_directory)
    binding = read_json_object(data_dir / BINDING_FILE)
    if not binding:
        owner = Owner(OWNER_EMAIL, password=secrets.token_hex(10), token=secrets.token_hex(20))
        binding = {"folder": str(image_directory or DEMO_SOURCE), "owner": asdict(owner)}
        write_private_json(data_dir / BINDING_FILE, binding)
    return Owner(**binding["owner"])


def apply_stored_model(settings: Settings) -> Settings:
    """Return `settings` with the previous run's `model` and `resolution` where they are unset.

    The stored resolution applies only to the stored model. A model's directory becomes absolute,
    since the next run may have another working directory.
    """
    connection = read_connection(settings.data_dir)
    model = settings.model or connection.get("model")
    if model and model not in BUILT_IN and (directory := Path(model).expanduser()).is_dir():
        model = str(directory.resolve())
    stored_resolution = connection.get("resolution") if model == connection.get("model") else None
    return replace(settings, model=model, resolution=settings.resolution or stored_resolution)
