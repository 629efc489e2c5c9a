"""`bfal embed`"""

from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ml_backend.cli.flags import add_flags, get_given_flags
from ml_backend.errors import BfalError
from ml_backend.settings import Options, Settings, parse_extra_params

if TYPE_CHECKING:
    from ml_backend.pool import Pool

MAX_LISTED_UNREADABLE = 20


@add_flags(Options, "image_field")
@add_flags(Settings, "data_dir", "studio_url", "model", "resolution", "document_root")
def run_embed(
    context: typer.Context,
    settings: Settings,
    options: Options,
    folder: Annotated[
        Path | None, typer.Argument(help="Images to embed into --output, with no Label Studio.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option(help="The .npz file for a folder's features.")
    ] = None,
    source_project: Annotated[
        int | None, typer.Option(help="The project with the images.", min=1)
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(help="A Dask scheduler's address, to use its workers.")
    ] = None,
) -> None:
    """Embed a folder into a file, or a source project ahead of the backend or beside it."""
    if folder is None and output is None:
        pool = _build_project_pool(settings, options, get_given_flags(context), source_project)
        _embed_project(pool, scheduler)
    elif folder is None or output is None:
        raise BfalError("a folder and --output go together: bfal embed FOLDER --output FILE.npz")
    elif source_project or scheduler:
        raise BfalError("--source-project and --scheduler are for a project, not for a folder")
    else:
        _embed_directory(settings, folder.expanduser(), output.expanduser())


def _embed_directory(settings: Settings, directory: Path, output: Path) -> None:
    import numpy as np
    from rich.progress import MofNCompleteColumn, Progress

    from ml_backend.atomic_write import open_atomic
    from ml_backend.embedding import find_model
    from ml_backend.embedding.folder import embed_files
    from ml_backend.images.discovery import find_images

    if output.suffix != ".npz" or output.is_dir():
        raise BfalError(f"--output must be a file whose name ends in .npz, not {output}")
    names = find_images(directory)
    model = find_model(settings.model, settings.resolution)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    try:
        # Opened first, so that an unwritable path fails before the work is done.
        with open_atomic(output) as file, Progress(*columns, transient=True) as progress:
            features, embedded, unreadable = embed_files(directory, names, model, progress)
            for name, reason in islice(unreadable.items(), MAX_LISTED_UNREADABLE):
                typer.echo(f"  {name!r}: {reason}")
            if not embedded:
                raise BfalError(f"no image in {directory} is readable")
            np.savez(
                file,
                features=features,
                names=np.array(embedded, str),
                feature_blocks=model.feature_blocks or [features.shape[1]],
            )
    except OSError as error:
        raise BfalError(f"cannot write {output}: {error.strerror}") from None
    typer.echo(
        f"Wrote the features of {len(embedded):,} images to {output}; "
        f"{len(unreadable):,} are unreadable"
    )


def _embed_project(pool: Pool, scheduler: str | None) -> None:
    from rich.progress import MofNCompleteColumn, Progress

    from ml_backend.embedding.cluster import ClusterWorkers
    from ml_backend.embedding.folder import download_model
    from ml_backend.embedding.workers import LocalWorkers, Workers

    workers: Workers = ClusterWorkers(scheduler) if scheduler else LocalWorkers()
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with closing(workers), Progress(*columns, transient=True) as progress:
        if isinstance(workers, ClusterWorkers) and not workers.thread_count:
            progress.print("The scheduler has no workers yet; waiting for one.")
        bar = progress.add_task("Embedding", total=None)
        for counts in pool.embed_all(workers):
            stage_progress = pool.get_progress()
            fraction = stage_progress.fraction if stage_progress else 1
            progress.update(bar, total=counts.images, completed=round(fraction * counts.images))
        second_model = pool.final_model and pool.final_model.second
        if second_model and pool.get_counts().embedded:
            if not scheduler:  # A cluster's workers fetch the model themselves.
                download_model(second_model, progress)
            progress.reset(bar, total=pool.get_counts().embedded, description="The large model")
            for _ in pool.improve_all(workers):
                progress.update(bar, completed=pool.get_final_count())
    images, embedded, unreadable = pool.get_counts()
    typer.echo(f"{embedded:,} of {images:,} images are embedded, and {unreadable:,} are unreadable")
    for image in pool.get_unreadable_images(MAX_LISTED_UNREADABLE):
        typer.echo(f"  task {image.task_id}, {image.url.partition(',')[0][:120]!r}: {image.reason}")
    if images and not embedded:
        raise typer.Exit(1)


def _build_project_pool(
    settings: Settings, options: Options, given: set[str], source_project: int | None
) -> Pool:
    """Return the pool that the data directory's server uses, with the `given` flags applied."""
    from ml_backend.pool.options import build_pool
    from ml_backend.project.connect import apply_server_connection, merge_stored_options
    from ml_backend.store.data_dir import read_connection
    from ml_backend.studio.client import StudioClient

    settings = apply_server_connection(settings, given)
    server = read_connection(settings.data_dir)
    if (source_project := source_project or server.get("source_project")) is None:
        raise BfalError("name the project with the images: --source-project ID")
    if not given & {"model", "resolution"}:
        settings = replace(settings, model=server.get("model"), resolution=server.get("resolution"))
    if "document_root" not in given and server.get("document_root"):
        settings = replace(settings, document_root=Path(server["document_root"]))
    studio = StudioClient(settings.studio_url, settings.studio_token)
    pair_project, params = merge_stored_options(studio, settings, source_project, options, given)
    _, options = parse_extra_params(settings, params)
    return build_pool(settings, studio, source_project, options, pair_project)
