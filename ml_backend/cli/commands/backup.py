"""`bfal backup` and `bfal restore`"""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from ml_backend.cli.flags import add_flags
from ml_backend.settings import CONNECTION_FILE, Settings


@add_flags(Settings, "data_dir")
def run_backup(
    file: Annotated[Path, typer.Argument(help="The zip file to write.")], settings: Settings
) -> None:
    """Save all that the projects need apart from their images. bfal may be running."""
    from ml_backend.store.backup import write_backup

    projects = write_backup(settings.data_dir, file.expanduser())
    typer.echo(f"Saved to {file}: pair project {', '.join(map(str, projects))}")


@add_flags(Settings, "data_dir")
def run_restore(
    file: Annotated[Path, typer.Argument(help="A file made by `bfal backup`.")],
    settings: Settings,
    project: Annotated[int | None, typer.Option(help="Restore only this pair project.")] = None,
    into_project: Annotated[
        int | None, typer.Option(help="Move it into this pair project, as of a new Label Studio.")
    ] = None,
) -> None:
    """Restore a backup, even while bfal runs. Later answers return from Label Studio."""
    from ml_backend.store.backup import restore_backup

    directory = settings.data_dir
    backup = restore_backup(file.expanduser(), directory, project, into_project)
    typer.echo(f"Restored into {directory}: pair project {', '.join(map(str, backup.projects))}")
    if not (directory / CONNECTION_FILE).exists():
        arguments = ["bfal", "up" if backup.has_studio else "serve"]
        if image_directory := backup.settings.get("folder"):
            arguments.append("FOLDER")
        for name in ("model", "resolution"):
            if value := backup.settings.get(name):
                arguments += [f"--{name}", str(value)]
        typer.echo(f"Start it with: {shlex.join([*arguments, '--data-dir', str(directory)])}")
        if image_directory:
            typer.echo(f"FOLDER holds the images that were in {image_directory}")
        if not backup.has_studio:
            typer.echo(
                "That needs the Label Studio that the backup came from. Without it, start a new "
                "project on the images, and restore into its --data-dir."
            )
