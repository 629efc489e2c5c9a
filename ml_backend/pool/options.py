"""Validate a project's options against its source project, and build the pool that they select."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ml_backend.embedding.model import BUILT_IN, EmbeddingModel, find_model
from ml_backend.errors import BfalError
from ml_backend.images.urls import PHOTOS_DIRECTORY, build_local_url
from ml_backend.pool.class_catalogue import read_catalogue
from ml_backend.pool.format1 import is_upgrade_pending
from ml_backend.pool.image_table import ImageTable
from ml_backend.pool.labels import match_labels, parse_label_file, read_labels
from ml_backend.pool.listing import PAGE_SIZE, find_image_field, get_image_url
from ml_backend.pool.metadata_file import read_metadata_file
from ml_backend.pool.metadata_table import DERIVED_COLUMNS, check_column
from ml_backend.pool.model_files import read_manifest
from ml_backend.pool.name_index import ImageNameIndex, get_photo_directory
from ml_backend.pool.own_features import match_feature_rows, read_own_features
from ml_backend.pool.pool import Pool
from ml_backend.pool.start_model import check_start_model, find_start_encoder
from ml_backend.settings import FILE_OPTIONS, Options, Settings
from ml_backend.studio.class_tags import fetch_region_tags, find_class_tag, has_region_tags
from ml_backend.studio.client import StudioClient

SAMPLE_TASK_COUNT = 3

# The options whose change needs a new pool.
POOL_OPTIONS = ("image_field", "features", "model", "resolution", "regions", "start_from")


def check_options(studio: StudioClient, source_project: int, options: Options) -> None:
    """Validate `options`, within the 3 s that Label Studio gives a model to set up."""
    field = find_image_field(studio, source_project, options.image_field)
    if options.image_field:
        data = [task["data"] for task in studio.sample_tasks(source_project, SAMPLE_TASK_COUNT)]
        if data and not any(get_image_url(item, field) for item in data):
            raise BfalError(
                f"image_field: the tasks of project {source_project} have no image in {field!r}. "
                f"Their fields are {', '.join(sorted({name for item in data for name in item}))}"
            )
    if options.regions:
        fetch_region_tags(studio, source_project, options.label_tag, options.image_field)
    else:
        # Also refuses a template with several candidate tags, whose labels could not be read.
        find_class_tag(studio, source_project, options.label_tag, options.image_field)
    _check_files_exist(options)
    if options.start_from:
        read_manifest(options.start_from)
    if options.classes:
        read_catalogue(options.classes)
    if options.model in BUILT_IN:
        find_model(options.model, options.resolution)


def get_regions_hint(studio: StudioClient, source_project: int, options: Options) -> str | None:
    template = studio.get_label_config(source_project)
    if options.regions or not has_region_tags(template):
        return None
    return (
        f"The template of project {source_project} has regions, but bfal sorts its whole images. "
        "To sort the regions instead, run `bfal connect` with --regions."
    )


def check_files(
    studio: StudioClient, source_project: int, options: Options, document_root: Path | None
) -> list[str]:
    """Validate the model and the files of features, labels and metadata, and return any warnings.

    With labels this lists the whole source project, which is slow.
    """
    warnings: list[str] = []
    if options.model:
        find_model(options.model, options.resolution)
    if options.features:
        read_own_features(options.features)
    if options.metadata:
        read_metadata_file(options.metadata)
    if options.labels:
        field = find_image_field(studio, source_project, options.image_field)
        tasks = studio.iter_tasks(source_project, page_size=PAGE_SIZE)
        images = [(task["id"], get_image_url(task["data"], field), None) for task in tasks]
        if images:
            photo_directory = get_photo_directory(document_root)
            read_labels(options.labels, images, warnings.append, photo_directory)
    return warnings


def check_local_files(
    options: Options, directory: Path | None, paths: Iterable[str], is_resumed: bool = False
) -> None:
    """Validate the files that `options` name, before `bfal up` starts any server.

    Args:
        directory: the directory of images, or None to check only the files' own content.
        paths: the images' paths, relative to `directory`.
        is_resumed: whether the project exists, and so may have a stored metadata file. Without
            `options.metadata`, the caller must then call `check_local_columns` with that file.
    """
    _check_files_exist(options)
    if options.classes:
        read_catalogue(options.classes)
    if not (options.metadata or is_resumed):
        check_local_columns(options, None)
    if not (options.labels or options.features or options.metadata):
        return
    urls = (build_local_url(f"{PHOTOS_DIRECTORY}/{path}") for path in paths)
    name_index = ImageNameIndex(((n, url, None) for n, url in enumerate(urls, 1)), directory)
    # Task ids cannot be checked yet, since Label Studio assigns them.
    if options.labels:
        label_file = parse_label_file(options.labels)
        if directory and not label_file.has_task_ids:
            match_labels(options.labels, label_file, name_index, warn=lambda _: None)
    if options.features:
        own_features = read_own_features(options.features)
        if directory and any(isinstance(key, str) for key in own_features.keys[:1]):
            match_feature_rows(options.features, own_features, name_index)
    if options.metadata:
        metadata_file = read_metadata_file(options.metadata)
        _check_column_names(options, metadata_file.columns)
        if directory and not any(metadata_file.match_images(name_index)):
            raise BfalError(
                f"{options.metadata} names no image in {directory}, such as "
                f"{metadata_file.image_names[0][:200]!r} on line {metadata_file.lines[0]}"
            )


def check_start_option(options: Options, encoder_name: str | None) -> None:
    """Validate `options.start_from`, if set, against the chosen encoder or features."""
    if options.start_from:
        own_width = (
            read_own_features(options.features).features.shape[1] if options.features else None
        )
        check_start_model(options.start_from, encoder_name, own_width)


def check_local_columns(options: Options, metadata_path: Path | None) -> None:
    """Validate `same_class` and `shown_columns` against the project's metadata file, if any."""
    if options.same_class or options.shown_columns:
        file_columns = read_metadata_file(metadata_path).columns if metadata_path else []
        _check_column_names(options, file_columns)


def _check_column_names(options: Options, file_columns: list[str]) -> None:
    """Refuse a column that neither the metadata file nor a directory of images can have."""
    columns = [*file_columns, *DERIVED_COLUMNS]
    for column in filter(None, [options.same_class, *options.list_shown_columns()]):
        check_column(column, columns)


def _check_files_exist(options: Options) -> None:
    for name in FILE_OPTIONS:
        path = getattr(options, name)
        if path and name != "start_from" and not path.is_file():
            raise BfalError(f"{name}: there is no file {path}")


def build_pool(
    settings: Settings,
    studio: StudioClient,
    source_project: int,
    options: Options,
    pair_project: int | None = None,
    others: Iterable[Pool] = (),
) -> Pool:
    """Return a project's pool, not yet started. Its directory is a cache that can be rebuilt.

    Pair projects on one source project share the cache, unless one of the running pools `others`
    reads another data field into it. A project that has its own cache keeps using that.
    """
    shared_directory = _get_shared_directory(settings, source_project)
    own_directory = shared_directory.with_name(f"{source_project}-for-{pair_project}")
    has_conflict = any(
        pool.directory == shared_directory and pool.image_field != options.image_field
        for pool in others
    )
    model_source = options if options.model else settings
    model: str | EmbeddingModel | None = model_source.model
    if options.start_from and not options.features:
        model = find_start_encoder(options.start_from, model_source.model, bool(options.model))
    return Pool(
        own_directory if has_conflict or own_directory.exists() else shared_directory,
        studio,
        source_project,
        image_field=options.image_field,
        features=options.features,
        model=model,
        resolution=model_source.resolution,
        document_root=settings.document_root,
        regions=options.regions,
    )


def read_cached_digests(settings: Settings, source_project: int) -> dict[str, str]:
    """Return `Pool.get_digests` from the cache that was written last, without opening a pool."""
    paths = _get_shared_directory(settings, source_project).glob("*/pool.sqlite*")
    latest_path = max(paths, key=os.path.getmtime, default=None)
    if latest_path and not is_upgrade_pending(latest_path.parent):
        with suppress(BfalError):  # A damaged cache is reported by the pool that needs it.
            return ImageTable(latest_path.parent).get_digests()
    return {}


def _get_shared_directory(settings: Settings, source_project: int) -> Path:
    return settings.data_dir / "pools" / str(source_project)
