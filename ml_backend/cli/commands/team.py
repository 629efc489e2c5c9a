"""`bfal serve`, `bfal connect` and `bfal doctor`: the commands for a team's Label Studio."""

import logging
import signal
import sys
import threading
from typing import Annotated

import typer

from ml_backend.cli.flags import PickerFlag, add_flags, get_given_flags
from ml_backend.errors import BfalError
from ml_backend.settings import CONNECTION_FILE, Options, Settings

LEVEL_COLORS = {"ok": "green", "warning": "yellow", "failed": "red"}


@add_flags(Settings)
def run_serve(
    settings: Settings,
    project: Annotated[
        list[int] | None, typer.Option(help="Serve only this pair project; can be repeated.")
    ] = None,
) -> None:
    """Run the backend for the pair projects at LABEL_STUDIO_URL, with LABEL_STUDIO_API_KEY."""
    from ml_backend.project import Backend
    from ml_backend.store.data_dir import publish_connection
    from ml_backend.web.server import serve_in_thread

    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("ml_backend").setLevel(logging.INFO)
    stop_event = threading.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: stop_event.set())

    with (
        Backend(settings, discover=True, only=frozenset(project or ())) as backend,
        serve_in_thread(backend),
    ):
        connection = {
            "studio_url": backend.studio.url,
            "backend_url": settings.local_url,
            "host": settings.host,
            "public_url": settings.backend_url,
            "backend_token": backend.settings.api_token,
            "model": settings.model,
            "resolution": settings.resolution,
            "document_root": settings.document_root and str(settings.document_root),
        }
        with publish_connection(settings.data_dir, connection):
            studio_url = backend.studio.url
            typer.echo(f"bfal is at {settings.backend_url}, for Label Studio at {studio_url}")
            connection_path = settings.data_dir / CONNECTION_FILE
            typer.echo(f"Sign in to the review pages with backend_token in {connection_path}")
            stop_event.wait()


@add_flags(Options)
@add_flags(Settings, "data_dir", "studio_url", "host", "port", "public_url")
def run_connect(
    context: typer.Context,
    settings: Settings,
    options: Options,
    source_project: Annotated[int, typer.Option(help="Id of the project with the images.", min=1)],
    picker: PickerFlag = None,
    unset: Annotated[
        list[str] | None,
        typer.Option(
            metavar="OPTION", help="Reset an option to its default, as in --unset budget."
        ),
    ] = None,
) -> None:
    """Create or repair the pair project for a project of images. Options not given are kept."""
    from ml_backend.project.connect import prepare_pair_project, register_backend, wait_for_server
    from ml_backend.studio.client import StudioClient
    from ml_backend.studio.projects import make_project_url

    given = get_given_flags(context)
    unset_names = {name.lstrip("-").replace("-", "_") for name in unset or ()}
    Options.load(**dict.fromkeys(unset_names))  # raises for a name that is not an option
    if conflicts := unset_names & given:
        raise BfalError(f"{min(conflicts)} is both given and unset")
    given |= unset_names
    settings = wait_for_server(settings, given)
    studio = StudioClient(settings.studio_url, settings.studio_token)
    pair_project, params = prepare_pair_project(
        studio, settings, source_project, options, given, picker
    )
    advice = register_backend(studio, settings, pair_project, params)
    review_url = f"{settings.local_url}/projects/{pair_project}/"
    if sys.stdout.isatty():
        review_url += f"#token={settings.api_token}"
    else:
        review_url += f"  (backend_token in {settings.data_dir / CONNECTION_FILE})"
    typer.echo(f"Project {pair_project} asks about the images of project {source_project}.")
    typer.echo(f"Label at   {make_project_url(studio.url, pair_project)}  (press Label All Tasks)")
    typer.echo(f"Review at  {review_url}")
    if advice:
        typer.echo(advice)


@add_flags(Settings, "data_dir", "studio_url", "host", "port", "public_url")
def run_doctor(
    context: typer.Context,
    settings: Settings,
    source_project: Annotated[
        int | None, typer.Option(help="Check only this project of images.", min=1)
    ] = None,
) -> None:
    """Check the token, both servers, the projects and some images, and name each fix."""
    from ml_backend.cli.diagnostics import run_checks
    from ml_backend.project.connect import apply_server_connection

    settings = apply_server_connection(settings, get_given_flags(context))
    has_failure = False
    for result in run_checks(settings, source_project):
        level = typer.style(f"{result.level:<8}", fg=LEVEL_COLORS[result.level], bold=True)
        typer.echo(f"{level} {result.subject}: {result.text}")
        has_failure |= result.level == "failed"
    raise typer.Exit(int(has_failure))
