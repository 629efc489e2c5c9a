"""Find the server and project that a command refers to, by each server's connection.json."""

import os
import shlex
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from platformdirs import user_data_path

from ml_backend.cli.client import ApiClient
from ml_backend.errors import BfalError
from ml_backend.json_objects import Json, read_json_object
from ml_backend.settings import CONNECTION_FILE, DEFAULT_STUDIO_PORT, Settings, is_serving

MAX_LISTED_DIRECTORIES = 5


@dataclass(frozen=True)
class RemoteProject:
    """A pair project, and a client of the server that has it."""

    client: ApiClient
    project: int
    description: str  # the ids and titles of the pair project and its source project
    flags: str  # those that select it among several
    restart_command: str | None = None  # set if the server is stopped

    def get_route(self, route: str) -> str:
        """Return the API path of one of this project's routes."""
        return f"projects/{self.project}/{route}"


@contextmanager
def open_projects(
    data_dir: Path | None, url: str | None, project: int | None
) -> Iterator[list[RemoteProject]]:
    """Yield the projects that match the flags --data-dir, --url and --project.

    If no server runs and just one stopped server matches, it is served for the length of the block.
    """
    with ExitStack() as stack:
        if url:
            if not (token := os.environ.get("BFAL_API_TOKEN")):
                raise BfalError("--url needs that bfal's token in BFAL_API_TOKEN")
            remotes = _list_projects(ApiClient(url, token), "")
        else:
            remotes = _find_local_projects(data_dir and data_dir.expanduser().resolve(), stack)
        if not remotes:
            raise BfalError("bfal is running, but serves no project yet: run `bfal connect`")
        matches = [remote for remote in remotes if project in (None, remote.project)]
        if not matches:
            ids = ", ".join(map(str, sorted({remote.project for remote in remotes})))
            choices = _format_choices(remotes)
            raise BfalError(f"bfal serves no pair project {project}, only {ids}:{choices}")
        yield matches


@contextmanager
def open_project(
    data_dir: Path | None, url: str | None, project: int | None
) -> Iterator[RemoteProject]:
    """Yield the one project that matches the flags, as `open_projects` finds it."""
    with open_projects(data_dir, url, project) as remotes:
        if len(remotes) > 1:
            raise BfalError(
                f"there are several projects; choose one with{_format_choices(remotes)}"
            )
        yield remotes[0]


def build_restart_command(data_dir: Path, connection: Json, default_parent: Path) -> str:
    """Return the shell command that starts a server with the settings in its `connection`.

    Default values are left out, such as a `data_dir` in `default_parent`. So are the options,
    which each project stores itself.
    """
    image_directory = connection.get("folder")
    arguments = ["bfal", "up" if image_directory else "serve"]
    flags: Json = {}
    # The demo's images are inside its data directory, and it chooses its own model.
    if not (image_directory and Path(image_directory).is_relative_to(data_dir)):
        arguments += [image_directory] if image_directory else []
        flags = {"model": connection.get("model"), "resolution": connection.get("resolution")}
    flags["host"] = connection.get("host")
    flags["port"] = urlsplit(connection["backend_url"]).port
    if image_directory:
        flags["studio-port"] = urlsplit(connection.get("studio_url", "")).port
    else:
        flags["public-url"] = connection.get("public_url")
        flags["document-root"] = connection.get("document_root")
    if data_dir.parent != default_parent:
        flags["data-dir"] = data_dir
    defaults = {
        "host": Settings.host,
        "port": Settings.port,
        "studio-port": DEFAULT_STUDIO_PORT,
        "public-url": connection["backend_url"],
    }
    for name, value in flags.items():
        if value and value != defaults.get(name):
            arguments += [f"--{name}", str(value)]
    return shlex.join(arguments)


def _format_choices(remotes: list[RemoteProject]) -> str:
    width = max(len(remote.flags) for remote in remotes)
    return "".join(f"\n  {remote.flags:<{width}}  # {remote.description}" for remote in remotes)


def _list_projects(
    client: ApiClient, server_flag: str, restart_command: str | None = None
) -> list[RemoteProject]:
    remotes = []
    for project in client.get("projects"):
        project_id = project["pair_project"]
        description = _describe_project("pair project", project_id, project.get("title"))
        if source_id := project["source_project"]:
            source = _describe_project("source project", source_id, project.get("source_title"))
            description += f" for {source}"
        flags = f"{server_flag} --project {project_id}".strip()
        remotes.append(RemoteProject(client, project_id, description, flags, restart_command))
    return remotes


def _describe_project(kind: str, project_id: int, title: str | None) -> str:
    # The repr escapes control characters, which any user of Label Studio can put in a title.
    return f"{kind} {project_id} {title!r}" if title else f"{kind} {project_id}"


def _find_local_projects(path: Path | None, stack: ExitStack) -> list[RemoteProject]:
    """Return the projects of this machine's running servers, or else of the one stopped server."""
    connections = _find_connections(path)
    if not connections:
        condition = f"has used {path}" if path else "is running"
        raise BfalError(
            f"no bfal {condition}: start `bfal up FOLDER` or `bfal serve`. "
            "If one runs with --data-dir, give the same here."
        )
    flags = {}
    for directory, connection in connections.items():
        name = (path is None and connection.get("folder")) or str(directory)
        flags[directory] = f"--data-dir {shlex.quote(name)}"
    # A stopped server's token is never sent: another program may have its port by now.
    if running := list(filter(is_serving, connections)):
        remotes = []
        for directory in running:
            connection = connections[directory]
            title = connection.get("folder", "")
            client = ApiClient(connection["backend_url"], connection["backend_token"], title)
            remotes += _list_projects(client, flags[directory])
        return remotes
    if len(connections) > 1:
        choices = "".join(f"\n  {flag}" for flag in list(flags.values())[:MAX_LISTED_DIRECTORIES])
        raise BfalError(f"no bfal is running, and several have run; choose one with{choices}")

    from ml_backend.cli.stopped import serve_stopped_directory

    ((directory, connection),) = connections.items()
    restart_command = build_restart_command(directory, connection, user_data_path("bfal"))
    client = stack.enter_context(serve_stopped_directory(directory, connection, restart_command))
    return _list_projects(client, flags[directory], restart_command)


def _find_connections(path: Path | None) -> dict[Path, Json]:
    """Return connection files by data directory, newest first.

    `path` is a data directory or the images of a `bfal up`. None matches all default directories.
    """
    if path and (path / CONNECTION_FILE).exists():
        return {path: _read_connection(path / CONNECTION_FILE)}
    files = sorted(user_data_path("bfal").glob(f"*/{CONNECTION_FILE}"), key=os.path.getmtime)
    connections = {file.parent: _read_connection(file) for file in reversed(files)}
    return {
        directory: connection
        for directory, connection in connections.items()
        if path is None or connection.get("folder") == str(path)
    }


def _read_connection(path: Path) -> Json:
    connection = read_json_object(path)
    if not {"backend_url", "backend_token"} <= connection.keys():
        raise BfalError(f"{path} is not bfal's: it has no backend_url and backend_token")
    return connection
