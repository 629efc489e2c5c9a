"""Set up the pair project of a source project, for `bfal connect` and `bfal up`."""

import socket
import sys
import time
from collections.abc import Collection
from contextlib import closing, suppress
from dataclasses import replace
from urllib.parse import urlsplit

from ml_backend.errors import BfalError
from ml_backend.json_objects import Json
from ml_backend.pool.options import check_files, check_options, check_start_option, get_regions_hint
from ml_backend.pool.start_model import is_same_model
from ml_backend.settings import (
    Options,
    Settings,
    build_extra_params,
    is_serving,
    parse_extra_params,
)
from ml_backend.store import Store, data_dir
from ml_backend.studio import callbacks, projects
from ml_backend.studio.client import StudioClient, StudioError
from ml_backend.studio.pair_template import is_pair_template

SERVER_START_TIMEOUT_SECONDS = 20


def apply_server_connection(settings: Settings, given: Collection[str]) -> Settings:
    """Return `settings` with the secrets and addresses of the data directory's last server.

    `given` names the flags that the user set, which take precedence.
    """
    connection = data_dir.read_connection(settings.data_dir)
    if connection and not {"host", "port", "public_url"} & set(given):
        address = urlsplit(connection["backend_url"])
        settings = replace(
            settings,
            host=address.hostname or settings.host,
            port=address.port or settings.port,
            public_url=connection.get("public_url", ""),
        )
    # Only `bfal up` stores a token. Its Label Studio overrides the environment variables.
    is_local_studio = "studio_token" in connection
    if is_local_studio and not is_serving(settings.data_dir):
        # Another program may have the stored port by now, and must not receive the token.
        raise BfalError(f"the `bfal up` of {settings.data_dir} is not running: start it first")
    if is_local_studio or not settings.studio_url:
        settings = replace(
            settings,
            studio_url=connection.get("studio_url", ""),
            studio_token=connection.get("studio_token", settings.studio_token),
        )
    if not (settings.studio_url and settings.studio_token):
        raise BfalError(
            "set LABEL_STUDIO_URL and LABEL_STUDIO_API_KEY, or give the --data-dir that a running "
            "`bfal up` has printed"
        )
    return data_dir.load_secrets(settings)


def wait_for_server(settings: Settings, given: Collection[str]) -> Settings:
    """Return `apply_server_connection(settings, given)` once the server accepts connections.

    `bfal serve &` takes seconds to start. After SERVER_START_TIMEOUT_SECONDS this returns anyway,
    since a pair project can be set up without the server.
    """
    deadline = time.monotonic() + SERVER_START_TIMEOUT_SECONDS
    connected = apply_server_connection(settings, given)
    if not _is_listening(connected.local_url):
        print(f"Waiting up to {SERVER_START_TIMEOUT_SECONDS} s for `bfal serve`", file=sys.stderr)
    while time.monotonic() < deadline and not _is_listening(connected.local_url):
        time.sleep(0.2)
        # The server writes its address when it is ready.
        connected = apply_server_connection(settings, given)
    return connected


def _is_listening(url: str) -> bool:
    address = urlsplit(url)
    try:
        with socket.create_connection((address.hostname, address.port or 80), timeout=1):
            return True
    except OSError:
        return False


def find_pair_project_options(studio: StudioClient, settings: Settings) -> dict[int, Json]:
    """Return the options of every pair project, by project id.

    Those in a project's database count, unless its description has changed since bfal read it.
    """
    options = projects.find_pair_projects(studio)
    existing_ids = {project["id"] for project in studio.iter_projects()}
    stored_ids = existing_ids.intersection(data_dir.list_stored_projects(settings.data_dir))
    for project_id in stored_ids:
        recorded = options.get(project_id)
        if recorded or is_pair_template(studio.get_label_config(project_id)):
            # A corrupt database is reported when its project opens.
            with suppress(BfalError), closing(_open_store(settings, project_id)) as store:
                if recorded in (None, store.options.get_last_seen("record")):
                    options[project_id] = store.options.require_params()
    return dict(sorted(options.items()))


def merge_stored_options(
    studio: StudioClient,
    settings: Settings,
    source_project: int,
    options: Options,
    given: Collection[str],
) -> tuple[int | None, Json]:
    """Return the id of the source project's pair project, or None, and its new extra params.

    The options named in `given` come from `options`, and the others keep their stored values.
    A project keeps the first model that it is started from.
    """
    candidates = (
        (project_id, params)
        for project_id, params in find_pair_project_options(studio, settings).items()
        if params["source_project"] == source_project
    )
    pair_project, stored_params = next(candidates, (None, {}))
    params = {name: value for name, value in stored_params.items() if name not in given}
    if "start_from" in stored_params:
        # The model may have been deleted since, or overwritten with this project's own.
        params["start_from"] = stored_params["start_from"]
        options = replace(options, start_from=None)
    elif options.start_from:
        check_start_option(options, options.model)
    params |= build_extra_params(settings, source_project, options)
    if pair_project and pair_project in data_dir.list_stored_projects(settings.data_dir):
        with closing(_open_store(settings, pair_project)) as store:
            store.options.check_same_items(params)
    return pair_project, params


def prepare_pair_project(
    studio: StudioClient,
    settings: Settings,
    source_project: int,
    options: Options,
    given: Collection[str],
    picker: bool | None,
) -> tuple[int, Json]:
    """Validate the options, create or repair the pair project, and return its id and params.

    Invalid options raise BfalError before anything is changed. Warnings go to standard error.
    """
    pair_project, params = merge_stored_options(studio, settings, source_project, options, given)
    projects.get_source_project(studio, source_project)
    _, merged_options = parse_extra_params(settings, params)
    check_options(studio, source_project, merged_options)
    file_options = replace(options, image_field=merged_options.image_field)
    for warning in check_files(studio, source_project, file_options, settings.document_root):
        print(warning, file=sys.stderr)
    if options.start_from and not is_same_model(options.start_from, merged_options.start_from):
        print("The project keeps the model that it first started from.", file=sys.stderr)
    if hint := get_regions_hint(studio, source_project, merged_options):
        print(hint, file=sys.stderr)
    if pair_project is None:
        pair_project = projects.ensure_pair_project(studio, source_project, params, picker=picker)
    else:
        projects.repair_pair_project(studio, pair_project, source_project, params, picker=picker)
    return pair_project, params


def register_backend(
    studio: StudioClient, settings: Settings, pair_project: int, params: Json
) -> str | None:
    """Register the webhook and the ML backend. Return advice if bfal has to poll instead."""
    url = settings.backend_url
    try:
        callbacks.ensure_webhook(studio, pair_project, url, settings.webhook_secret)
        callbacks.ensure_ml_backend(studio, pair_project, url, settings.webhook_secret, params)
    except callbacks.BlockedAddressError as error:
        return str(error)
    except StudioError as error:
        if "health check failed" in str(error) or "resolve hostname" in str(error):
            return (
                f"Label Studio cannot reach bfal at {url}: start `bfal serve`. If it is running, "
                "it polls for answers; for webhooks, give it a --host and --public-url that "
                "Label Studio can reach, and connect again."
            )
        if "valid ML backend" in str(error):
            raise BfalError(
                f"the server at {url} refused project {pair_project}: give this command the "
                "--data-dir of that `bfal serve`, and see that server's log"
            ) from None
        raise
    return None


def _open_store(settings: Settings, pair_project: int) -> Store:
    return Store(data_dir.get_database_path(settings.data_dir, pair_project))
