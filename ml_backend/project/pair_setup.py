"""Complete and repair the pair project's settings, template, webhook and ML backend.

Label Studio has two copies of a project's options: the *record* in the project's description, and
the *model*'s extra parameters. When one changes, the stored options are copied to the other.
"""

import logging
import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from ml_backend.errors import BfalError
from ml_backend.json_objects import Json
from ml_backend.periodic_thread import PeriodicThread
from ml_backend.project.pair_sync import IS_DELETED
from ml_backend.project.polling import Activity
from ml_backend.settings import Settings
from ml_backend.store import MetadataKey, Store
from ml_backend.store.store import PROJECT_CREATED_AT, OptionsSource
from ml_backend.studio import callbacks, projects
from ml_backend.studio.client import StudioClient
from ml_backend.studio.pair_template import add_tile_pages, supports_tile_pages, upgrade_template

logger = logging.getLogger(__name__)

SHOWS_PAGES = MetadataKey[bool]("the template shows pages", False)
PAIR_TITLE = MetadataKey[str | None]("pair project title", None)
SOURCE_TITLE = MetadataKey[str | None]("source project title", None)
CHECK_INTERVAL_SECONDS = 60.0
# Label Studio calls /setup before it saves the model and creates its webhook.
SETUP_CHECK_INTERVAL_SECONDS = 1.0
SETUP_TIMEOUT_SECONDS = 15.0
# Time for a running `bfal connect` to add the model itself, so that it is not added twice.
MODEL_DELAY_SECONDS = 10.0


class PairProjectSetup:
    """Checks the pair project in a step of `thread`, and calls `on_change` after each check.

    Attributes, which are None before the first check:
        member_count: the number of Label Studio users, each of whom can hold a task.
        has_webhook: whether the project has an active webhook to this server.
    """

    def __init__(
        self,
        thread: PeriodicThread,
        studio: StudioClient,
        settings: Settings,
        project_id: int,
        store: Store,
        activity: Activity,
        on_change: Callable[[], None],
    ) -> None:
        self._studio = studio
        self._secret = settings.webhook_secret
        self._backend_url = settings.backend_url
        self._project_id = project_id
        self._store = store
        self._activity = activity
        self._on_change = on_change
        self._setup_called_at = -math.inf
        self._model_outdated_since: float | None = None
        self._params_sent_to_model: Json | None = None
        # Not stored: after a restart, it could overwrite options that were given meanwhile.
        self._unsynced_change: tuple[OptionsSource | None, Json] | None = None
        self._record_lock = threading.Lock()  # makes writing the record and its last value atomic
        self.member_count: int | None = None
        self.has_webhook: bool | None = None
        self.step = thread.add_step(f"project {project_id}, checking the set-up", self._check_setup)

    def has_options_changed(self, source: OptionsSource, params: Json) -> bool:
        """Return whether `params`, which were read from `source`, are a new edit of that copy."""
        if params == self._store.options.get_last_seen(source):
            return False
        if source == "model":
            return True
        # `params` may have been read before bfal's own last write of the record.
        with self._record_lock:
            project = self._studio.get_project(self._project_id, include=["description"])
            is_current = projects.read_recorded_options(project) == params
            return is_current and params != self._store.options.get_last_seen(source)

    def record_options(self, source: OptionsSource, params: Json) -> None:
        """Record that `source` holds `params`, and have the other copy updated."""
        self._store.options.set_last_seen(source, params)
        self._unsynced_change = (source, params)
        self.step.wake_up()

    def publish_options(self, params: Json) -> None:
        """Have both copies updated to `params`, which were changed in the store."""
        self._unsynced_change = (None, params)
        self.step.wake_up()

    def record_setup_call(self, url: str | None) -> None:
        """Record that Label Studio called /setup, at the base `url` if that is known."""
        self._backend_url = (url or self._backend_url).rstrip("/")
        self._setup_called_at = time.monotonic()
        if not self.has_webhook:
            self.step.wake_up()

    def _check_setup(self) -> float:
        """Check and repair each part of the set-up. Return the seconds until the next check."""
        if self._store.get_metadata(IS_DELETED):
            return CHECK_INTERVAL_SECONDS
        member_count = self.member_count or 1
        is_in_setup = time.monotonic() - self._setup_called_at < SETUP_TIMEOUT_SECONDS
        try:
            member_count = len(self._studio.list_users()) or 1
            webhook = self._find_and_repair_webhook()
            self._set_webhook_state(bool(webhook and webhook["is_active"]), is_in_setup)
            project = self._studio.get_project(
                self._project_id, include=["title", "description", "label_config", "created_at"]
            )
            self._repair_template(project)
            self._repair_settings(project)
        finally:
            self.member_count = member_count
            self._on_change()
        self._record_titles(project)
        if webhook is None:
            is_incomplete = is_in_setup
        else:
            is_incomplete = self._update_model_after_delay(webhook["url"].removesuffix("/webhook"))
        return SETUP_CHECK_INTERVAL_SECONDS if is_incomplete else CHECK_INTERVAL_SECONDS

    def _set_webhook_state(self, has_webhook: bool, is_in_setup: bool) -> None:
        if has_webhook == self.has_webhook:
            return
        self.has_webhook = self._activity.has_webhook = has_webhook
        if not has_webhook and not is_in_setup:
            logger.info(
                "project %d has no webhook to bfal: bfal polls for its answers; "
                "`bfal doctor` says how to get webhooks.",
                self._project_id,
            )

    def _repair_settings(self, project: Json) -> None:
        """Correct the project's settings after a change of options, and restore its record."""
        change = self._unsynced_change
        if change is None:
            # Rewriting the description drops the record, by which the project is discovered.
            if self._is_own_project(project) and not projects.read_recorded_options(project):
                self._write_record()
            return
        if change[0] != "record":
            self._write_record()
        else:
            source_project = self._store.options.get_source_project()
            projects.repair_pair_project(self._studio, self._project_id, source_project)
        if self._unsynced_change is change:
            self._unsynced_change = None

    def _write_record(self) -> None:
        params = self._store.options.require_params()
        source_project = params["source_project"]
        with self._record_lock:
            projects.repair_pair_project(self._studio, self._project_id, source_project, params)
            self._store.options.set_last_seen("record", params)

    def _repair_template(self, project: Json) -> None:
        """Upgrade the template, add lineups and sheets if needed, and update `SHOWS_PAGES`."""
        template = project["label_config"]
        uses_mixed_pages = projects.uses_mixed_pages(self._store.options.require_params())
        if self._is_own_project(project):
            template = upgrade_template(template)
            if uses_mixed_pages and not supports_tile_pages(template):
                template = add_tile_pages(template)
        if template != project["label_config"]:
            self._store.set_metadata(SHOWS_PAGES, False)  # until the update has succeeded
            self._studio.update_project(self._project_id, label_config=template)
        if uses_mixed_pages or self._store.get_metadata(SHOWS_PAGES):
            self._store.set_metadata(SHOWS_PAGES, supports_tile_pages(template))

    def _record_titles(self, project: Json) -> None:
        """Store both projects' titles, so that the status has them without Label Studio."""
        if not self._is_own_project(project):
            return
        with suppress(BfalError):  # The source sync reports a missing source project.
            self._store.set_metadata(PAIR_TITLE, project["title"])
            source_project = self._store.options.get_source_project()
            title = self._studio.get_project(source_project, include=["title"])["title"]
            self._store.set_metadata(SOURCE_TITLE, title)

    def _is_own_project(self, project: Json) -> bool:
        """Return whether the full sync has identified `project` as this store's pair project."""
        return bool(project["created_at"] == self._store.get_metadata(PROJECT_CREATED_AT))

    def _find_and_repair_webhook(self) -> Json | None:
        """Return this server's webhook, adding the secret to it. Another server's is ignored."""
        url = self._backend_url
        expected = callbacks.build_webhook_settings(url, self._secret)
        webhook = callbacks.find_webhook(self._studio, self._project_id, expected["url"])
        if webhook is None:
            return None
        headers = webhook["headers"] or {}
        if headers.get(callbacks.SECRET_HEADER) == self._secret:
            return webhook
        if webhook["url"] != expected["url"]:
            return None
        if callbacks.SECRET_HEADER in headers:
            self._update_model(url)  # Its password is the same outdated secret.
        callbacks.ensure_webhook(self._studio, self._project_id, url, self._secret)
        return expected

    def _update_model_after_delay(self, url: str) -> bool:
        """Update the model once it has been outdated for long enough. Return whether it waits."""
        options = self._store.options
        current_params = (options.get_last_seen("model"), self._params_sent_to_model)
        if url != self._backend_url or options.require_params() in current_params:
            self._model_outdated_since = None
            return False
        self._model_outdated_since = self._model_outdated_since or time.monotonic()
        if time.monotonic() - self._model_outdated_since < MODEL_DELAY_SECONDS:
            return True
        self._update_model(url)
        return False

    def _update_model(self, url: str) -> None:
        """Add the model at `url`, or give it the current options and secret."""
        params = self._params_sent_to_model = self._store.options.require_params()
        try:
            callbacks.ensure_ml_backend(self._studio, self._project_id, url, self._secret, params)
        except BfalError as error:
            # Labeling works without the model, so this is not retried.
            logger.warning("project %d: cannot add bfal as its model: %s", self._project_id, error)
