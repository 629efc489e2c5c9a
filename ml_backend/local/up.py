"""`bfal up`: validate the arguments, start and connect both servers, and show their status."""

import time
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from ml_backend.embedding import DEFAULT_MODEL, PIXELS, find_model
from ml_backend.errors import BfalError
from ml_backend.json_objects import Json
from ml_backend.local import data_directory, demo, network, source
from ml_backend.local.box_files import find_boxes
from ml_backend.local.source import DirectoryChanges, find_changes
from ml_backend.local.studio import LocalStudio, ensure_environment, get_template_database_path
from ml_backend.local.terminal import Terminal
from ml_backend.pool.options import check_local_columns, check_local_files, check_start_option
from ml_backend.settings import START_MODEL_PREFIX, Options, Settings, parse_extra_params
from ml_backend.store import data_dir

if TYPE_CHECKING:
    from ml_backend.project import Backend

MANIFEST_FILE = "imported.json"
BOXES_FILE = "boxes.txt"
STATUS_INTERVAL_SECONDS = 0.5
PUBLISHED_STATUS_FIELDS = ("state", "headline", "next_step")


@dataclass(frozen=True)
class UpArguments:
    image_directory: Path | None  # None for the demo
    studio_port: int
    options: Options
    given: Collection[str]  # the names of the options that the user set
    picker: bool | None
    open_browser: bool
    forget_missing: bool


def run_servers(arguments: UpArguments, settings: Settings) -> None:
    """Run Label Studio and bfal until an exception, usually KeyboardInterrupt, stops both."""
    settings = replace(settings, host=network.resolve_host(settings.host), public_url="")
    studio_directory = settings.data_dir / "studio"
    manifest_path = studio_directory / MANIFEST_FILE
    options = arguments.options
    directory = arguments.image_directory
    if not options.start_from:  # That option selects its own encoder.
        settings = data_directory.apply_stored_model(settings)
    with ExitStack() as stack:
        terminal = stack.enter_context(Terminal())
        terminal.show_progress("Looking for images")
        if directory:
            data_directory.check_not_nested(directory, settings.data_dir)
            data_directory.check_binding(settings.data_dir, directory)
            changes = find_changes(
                directory, manifest_path, forget_missing=arguments.forget_missing
            )
            read_boxes = cache(partial(find_boxes, directory, changes.signatures))
            if options.regions:
                read_boxes(options.min_box_confidence)  # to refuse a bad file early
        elif options.regions:
            raise BfalError("--regions needs a folder of photos with their boxes")
        is_resumed = bool(data_dir.list_stored_projects(settings.data_dir))
        check_local_files(options, directory, changes.signatures if directory else (), is_resumed)
        if options.start_from and not any(settings.files_dir.glob(f"{START_MODEL_PREFIX}*")):
            check_start_option(options, settings.model)
        stack.enter_context(data_dir.lock_directory(settings.data_dir))
        _check_ports(settings, arguments.studio_port)
        ensure_environment(terminal.show_install_progress)
        owner = data_directory.bind_data_dir(settings.data_dir, directory)
        must_migrate = not get_template_database_path().exists()
        server = LocalStudio(studio_directory, owner, arguments.studio_port, settings.host)
        stack.enter_context(server)

        # The following steps and slow imports run while Label Studio starts.
        from ml_backend.local import boxes
        from ml_backend.pool.options import read_cached_digests
        from ml_backend.project import Backend, connect
        from ml_backend.web.server import serve_in_thread

        if directory is None:
            directory = settings.data_dir / "digits"
            demo.render_digits(directory)
            changes = find_changes(directory, manifest_path)
            options = replace(options, instruction=options.instruction or demo.INSTRUCTION)
            if settings.model is None:
                settings = replace(settings, model=PIXELS, resolution=demo.RESOLUTION)
        settings = replace(
            settings,
            studio_url=server.url,
            studio_token=owner.token,
            document_root=server.document_root,
        )
        old_digests = None
        if not changes.is_first_import:
            old_digests = read_cached_digests(settings, source.SOURCE_PROJECT_ID)
        model = find_model(settings.model or DEFAULT_MODEL, settings.resolution)
        is_model_needed = not (options.features or options.start_from)
        if is_model_needed and not (settings.data_dir / "pools").exists():
            terminal.show_progress("Getting the model")
            model.download_weights()
        notice = " (half a minute or more, first start only)" if must_migrate else ""
        terminal.show_progress(f"Starting Label Studio{notice}")
        server.wait_until_ready()

        studio = server.client
        source_project = source.ensure_source_project(server, directory)
        has_new_tasks = source.update_tasks(
            server, source_project, changes, terminal.show_import_progress
        )
        _, params = connect.merge_stored_options(
            studio, settings, source_project, options, arguments.given
        )
        if not options.metadata:
            check_local_columns(options, parse_extra_params(settings, params)[1].metadata)
        if params.get("regions"):
            terminal.show_progress("Reading the boxes")
            box_set = read_boxes(params.get("min_box_confidence"))
            boxes.prepare_template(studio, source_project, box_set)
            boxes_path = studio_directory / BOXES_FILE
            boxes.update_boxes(studio, source_project, box_set, boxes_path, has_new_tasks)
        pair_project, params = connect.prepare_pair_project(
            studio, settings, source_project, options, arguments.given, arguments.picker
        )
        backend = stack.enter_context(Backend(settings))
        stack.enter_context(serve_in_thread(backend))
        backend.open_project(pair_project, *parse_extra_params(settings, params))
        if advice := connect.register_backend(studio, backend.settings, pair_project, params):
            terminal.print_line(advice)

        stack.enter_context(
            source.watch_directory(server, source_project, directory, manifest_path)
        )
        connection = _build_connection(backend.settings, server, directory, pair_project)
        stack.enter_context(data_dir.publish_connection(settings.data_dir, connection))
        server.publish_state(_build_page_state(backend.settings, pair_project))
        terminal.print_links(
            server, backend.settings, pair_project, open_browser=arguments.open_browser
        )
        _monitor_project(backend, pair_project, server, terminal, changes, old_digests)


def _check_ports(settings: Settings, studio_port: int) -> None:
    if studio_port == settings.port:
        raise BfalError(f"--port and --studio-port must differ, but both are {studio_port}")
    network.check_port_free(settings.host, settings.port, "--port")
    network.check_port_free(settings.host, studio_port, "--studio-port")


def _monitor_project(
    backend: Backend,
    pair_project: int,
    server: LocalStudio,
    terminal: Terminal,
    changes: DirectoryChanges,
    old_digests: Mapping[str, str] | None,
) -> None:
    """Publish the status to the terminal and the labeling page for as long as Label Studio runs.

    If the last run's `old_digests` are given, also print `changes` once the pool is up to date.
    """
    page_state = _build_page_state(backend.settings, pair_project)
    while True:
        server.check_alive()
        try:
            project = backend.get_project(pair_project)
            status = project.get_status(recent=True)
        except BfalError as error:  # For example, while a backup is being restored.
            terminal.show_progress(str(error))
        else:
            if old_digests is not None and project.pool.is_caught_up:
                terminal.print_changes(
                    changes.count_by_content(old_digests, project.pool.get_digests())
                )
                old_digests = None
            terminal.show_status(status)
            fields = {name: getattr(status, name) for name in PUBLISHED_STATUS_FIELDS}
            fields["class_names"] = sorted(item.name for item in project.classes if item.name)
            server.publish_state(page_state | fields)
        time.sleep(STATUS_INTERVAL_SECONDS)


def _build_page_state(settings: Settings, pair_project: int) -> Json:
    """Return the constant part of the labeling page's state. Only the owner gets the token."""
    return {
        "pair_project": pair_project,
        "review_port": settings.port,
        "review_token": settings.api_token,
    }


def _build_connection(
    settings: Settings, server: LocalStudio, image_directory: Path, pair_project: int
) -> Json:
    """Return the content of connection.json."""
    return {
        "studio_url": server.url,
        "studio_token": server.owner.token,
        "studio_email": server.owner.email,
        "studio_password": server.owner.password,
        "source_project": source.SOURCE_PROJECT_ID,
        "pair_project": pair_project,
        "backend_url": settings.local_url,
        "host": settings.host,
        "backend_token": settings.api_token,
        "folder": str(image_directory),
        "document_root": str(server.document_root),
        "model": settings.model,
        "resolution": settings.resolution,
    }
