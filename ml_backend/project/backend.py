"""Open, configure, discover and close the projects of one data directory."""

import logging
import threading
import time
from contextlib import ExitStack
from typing import Self

from ml_backend.errors import BfalError
from ml_backend.json_objects import Json
from ml_backend.periodic_thread import PeriodicThread
from ml_backend.pool.options import POOL_OPTIONS, build_pool, check_options
from ml_backend.project.learner_thread import NotReady
from ml_backend.project.project import Project
from ml_backend.settings import Options, Settings, build_extra_params, parse_extra_params
from ml_backend.store import Store, backup, data_dir
from ml_backend.store.store import OptionsSource
from ml_backend.studio.client import StudioClient
from ml_backend.studio.projects import check_pair_project, find_pair_projects

logger = logging.getLogger(__name__)

DISCOVERY_INTERVAL_SECONDS = 5.0
REJECTED_RETRY_SECONDS = 15.0
RESTORE_INTERVAL_SECONDS = 0.5


class UnknownProject(BfalError):
    """The backend does not serve the pair project."""


class Backend:
    """A context manager that locks the data directory, and runs the projects stored there.

    Args:
        settings: on entering, `self.settings` gains the secrets that were not given.
        discover: also open each pair project whose description in Label Studio has a record.
        only: the ids of the pair projects to serve. If empty, all are served.
        offline: open what is stored, and make no requests.
    """

    def __init__(
        self,
        settings: Settings,
        *,
        discover: bool = False,
        only: frozenset[int] = frozenset(),
        offline: bool = False,
    ) -> None:
        if not (settings.studio_url and settings.studio_token):
            raise BfalError("set LABEL_STUDIO_URL and LABEL_STUDIO_API_KEY")
        self.studio = StudioClient(settings.studio_url, settings.studio_token)
        self.settings = settings
        self._allowed_ids = only
        self._is_offline = offline
        self._projects: dict[int, Project] = {}
        self._problems: dict[int, str] = {}
        self._discovered_ids: set[int] = set()
        self._rejections: dict[int, tuple[Json | None, float]] = {}  # the options, and when
        self._lock = threading.RLock()
        self._exit_stack = ExitStack()
        # Separate threads, so that a slow Label Studio does not delay a restore.
        self._threads = [PeriodicThread("backup restore")]
        self._threads[0].add_step("restoring a backup", self._activate_staged_backups)
        if discover:
            self._threads.append(PeriodicThread("project discovery"))
            self._threads[1].add_step("looking for pair projects", self._discover_projects)

    def __enter__(self) -> Self:
        directory = self.settings.data_dir
        with ExitStack() as stack:
            stack.enter_context(data_dir.lock_directory(directory))
            data_dir.maintain_disk_reserve(directory)
            backup.remove_scratch_directory(directory)
            self.settings = data_dir.load_secrets(self.settings)
            stack.callback(self._stop_all)
            for project_id in filter(self._is_allowed, data_dir.list_stored_projects(directory)):
                self._try_open_project(project_id, None)
            for thread in self._threads:
                thread.start()
            self._exit_stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()

    def get_project(self, project_id: int) -> Project:
        """Return a running pair project. Raises NotReady if it failed, or else UnknownProject."""
        if project := self._projects.get(project_id):
            return project
        with self._lock:  # It may be in the middle of being reopened.
            if project_id in self._projects:
                return self._projects[project_id]
            if project_id in self._problems:
                raise NotReady(f"project {project_id} is not running: {self._problems[project_id]}")
        raise UnknownProject(f"bfal serves no pair project {project_id}")

    def list_projects(self) -> list[Project]:
        """Return the running projects, ordered by id."""
        return [project for _, project in sorted(self._projects.copy().items())]

    def list_projects_for_source(self, source_project: int) -> list[Project]:
        """Return the running pair projects of `source_project` that have not been deleted."""
        return [
            project
            for project in self.list_projects()
            if project.source_project == source_project and not project.is_deleted
        ]

    def get_problems(self) -> dict[int, str]:
        """Return, by project id, why it could not be opened or could not take its new options."""
        return self._problems.copy()

    def open_project(self, project_id: int, source_project: int, options: Options) -> Project:
        """Start serving a pair project, or give a running one `options`. Returns at once."""
        params = build_extra_params(self.settings, source_project, options)
        return self._configure_project(project_id, params)

    def change_options(self, project_id: int, changes: Json) -> None:
        """Apply `changes` to a running project's options. None restores an option's default."""
        with self._lock:
            params = self.get_project(project_id).store.options.require_params() | changes
            params = {name: value for name, value in params.items() if value is not None}
            self._configure_project(project_id, params).setup.publish_options(params)

    def apply_options(self, project_id: int, params: Json, source: OptionsSource) -> None:
        """Validate and apply the `params` read from `source`, if that copy has changed."""
        if not self._is_allowed(project_id):
            raise BfalError(f"this bfal was started for other projects than {project_id}")
        project = self._projects.get(project_id)
        if project and not project.setup.has_options_changed(source, params):
            return
        # Validated before anything is stored, so that a mistake changes nothing.
        source_project, options = parse_extra_params(self.settings, params)
        if project:
            project.store.options.check_same_items(params)
        check_pair_project(self.studio, project_id, source_project)
        check_options(self.studio, source_project, options)
        with self._lock:
            self._configure_project(project_id, params).setup.record_options(source, params)

    def _configure_project(self, project_id: int, params: Json) -> Project:
        """Save `params` and put them into effect, reopening the project if its pool changes."""
        source_project, options = parse_extra_params(self.settings, params)
        params = params | {"source_project": source_project}
        with self._lock:
            project = self._projects.get(project_id)
            if project is None:
                return self._start_project(project_id, params)
            project.store.options.check_same_items(params)
            has_same_pool = source_project == project.source_project and all(
                getattr(options, name) == getattr(project.options, name) for name in POOL_OPTIONS
            )
            if not has_same_pool:
                self._stop_project(project_id)
                return self._start_project(project_id, params)
            project.store.options.save(params)
            project.set_options(options)
            self._problems.pop(project_id, None)
            return project

    def _start_project(self, project_id: int, params: Json | None) -> Project:
        """Open the store and start the project, with `params` or else its stored options."""
        with self._lock, ExitStack() as on_failure:
            store = Store(data_dir.get_database_path(self.settings.data_dir, project_id))
            on_failure.callback(store.close)
            params = params or store.options.require_params()
            source_project, options = parse_extra_params(self.settings, params)
            store.options.save(params)
            other_pools = [project.pool for project in self._projects.values()]
            pool = build_pool(
                self.settings, self.studio, source_project, options, project_id, other_pools
            )
            count_projects = self._projects.__len__
            project = Project(self.settings, self.studio, project_id, store, pool, count_projects)
            project.start(self._is_offline)
            on_failure.pop_all()
            # The new project may replace one that has just been deleted.
            for other in self.list_projects_for_source(source_project):
                other.request_existence_check()
            self._projects[project_id] = project
            self._problems.pop(project_id, None)
        logger.info("serving pair project %d, for source project %d", project_id, source_project)
        return project

    def _try_open_project(self, project_id: int, recorded_params: Json | None) -> None:
        """Open or reconfigure a project. A failure is kept as its problem, and is not raised."""
        try:
            if recorded_params is None:
                self._start_project(project_id, None)
            else:
                self.apply_options(project_id, recorded_params, "record")
        except Exception as error:
            if self._problems.get(project_id) != str(error):
                is_unexpected = not isinstance(error, BfalError)
                logger.warning("project %d: %s", project_id, error, exc_info=is_unexpected)
            self._problems[project_id] = str(error)
            if getattr(error, "status", 400) in (400, 404):
                self._rejections[project_id] = (recorded_params, time.monotonic())

    def _stop_project(self, project_id: int) -> None:
        with self._lock:
            if project := self._projects.pop(project_id, None):
                project.stop()

    def _stop_all(self) -> None:
        for thread in self._threads:
            thread.stop()
            thread.join()
        for project in self.list_projects():
            self._stop_project(project.id)

    def _is_allowed(self, project_id: int) -> bool:
        return not self._allowed_ids or project_id in self._allowed_ids

    def _discover_projects(self) -> float:
        """Apply each pair project's record. Return the seconds until the next discovery."""
        params_by_id = find_pair_projects(self.studio)
        for project in self.list_projects():
            if project.id in self._discovered_ids and project.id not in params_by_id:
                project.request_existence_check()
        self._discovered_ids = set(params_by_id)
        for project_id, params in params_by_id.items():
            self._threads[-1].raise_if_stopped()
            rejected_params, rejected_at = self._rejections.get(project_id, (None, 0.0))
            is_retry_due = time.monotonic() - rejected_at > REJECTED_RETRY_SECONDS
            if self._is_allowed(project_id) and (params != rejected_params or is_retry_due):
                self._try_open_project(project_id, params)
        return DISCOVERY_INTERVAL_SECONDS

    def _activate_staged_backups(self) -> float:
        """Reopen each project that `bfal restore` has staged. Return the poll interval."""
        for project_id in backup.list_staged_projects(self.settings.data_dir):
            with self._lock:
                self._stop_project(project_id)
                backup.activate_staged_database(self.settings.data_dir, project_id)
                if self._is_allowed(project_id):
                    self._try_open_project(project_id, None)
        return RESTORE_INTERVAL_SECONDS
