"""The read-only checks of `bfal doctor`. Each failure message names its fix."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from ml_backend.cli.client import ApiClient, ApiError
from ml_backend.errors import BfalError
from ml_backend.images.decode import decode_image
from ml_backend.images.fetch import ImageFetcher
from ml_backend.json_objects import Json
from ml_backend.pool.listing import find_image_field, get_image_url
from ml_backend.pool.options import check_options, get_regions_hint
from ml_backend.project.connect import find_pair_project_options
from ml_backend.settings import Settings, parse_extra_params
from ml_backend.studio import callbacks, projects
from ml_backend.studio.client import StudioClient, StudioError
from ml_backend.studio.pair_template import is_pair_template
from ml_backend.studio.pairs import ANSWER_TAG, CHOICES

IMAGE_SAMPLE_SIZE = 10


@dataclass(frozen=True)
class CheckResult:
    level: Literal["ok", "warning", "failed"]
    subject: str
    text: str


class CheckWarning(BfalError):
    """Raised by a check if bfal works with reduced function. Any other BfalError is a failure."""


def run_checks(settings: Settings, source_project: int | None = None) -> Iterator[CheckResult]:
    """Check both servers, and then every pair project or only those of `source_project`."""
    studio = StudioClient(settings.studio_url, settings.studio_token)
    token_result = _run_check("Label Studio and token", lambda: _check_token(studio))
    yield token_result
    backend_result = _run_check("bfal", lambda: _check_backend(settings))
    yield backend_result
    if token_result.level == "failed":
        return
    params_by_project = {
        project_id: params
        for project_id, params in find_pair_project_options(studio, settings).items()
        if source_project in (None, params["source_project"])
    }
    if not params_by_project:
        fix = f"run `bfal connect --source-project {source_project or 'ID'}`"
        yield CheckResult("failed", "pair project", f"there is none: {fix}")
    for pair_project, params in params_by_project.items():
        checker = _ProjectChecker(studio, settings, pair_project, params)
        checks = {
            "template": checker.check_template,
            "settings": checker.check_settings,
            "webhook": checker.check_webhook,
            "model": checker.check_ml_backend,
            "images": checker.check_images,
        }
        if backend_result.level == "ok":
            checks["labeling"] = checker.check_status
        for subject, check in checks.items():
            yield _run_check(f"project {pair_project}, {subject}", check)


def _run_check(subject: str, check: Callable[[], str]) -> CheckResult:
    """Call `check`, which returns a success message or raises BfalError."""
    try:
        return CheckResult("ok", subject, check())
    except CheckWarning as warning:
        return CheckResult("warning", subject, str(warning))
    except BfalError as error:
        return CheckResult("failed", subject, str(error))


def _check_token(studio: StudioClient) -> str:
    try:
        user = studio.call_sdk(lambda sdk: sdk.users.whoami())
    except StudioError as error:
        if error.status is None:
            raise BfalError(f"{error}: start it, or correct LABEL_STUDIO_URL") from None
        raise
    return f"{studio.url} accepts the token of {user.email}"


def _check_backend(settings: Settings) -> str:
    _get_from_backend(settings, "projects")
    return f"running at {settings.local_url}"


def _get_from_backend(settings: Settings, route: str) -> Any:
    """Return the JSON of a route of bfal's API."""
    url = settings.local_url
    try:
        return ApiClient(url, settings.api_token).get(route)
    except ApiError as error:
        if error.status is None:
            raise BfalError(f"no bfal at {url}: start `bfal serve`, or give its --port") from None
        if error.status == 401:
            raise BfalError(f"the bfal at {url} has other secrets: give its --data-dir") from None
        raise BfalError(f"{error}: see the log of `bfal serve`") from None


@dataclass(frozen=True)
class _ProjectChecker:
    studio: StudioClient
    settings: Settings
    project_id: int
    params: Json

    @property
    def connect_command(self) -> str:
        return f"bfal connect --source-project {self.params['source_project']}"

    def check_template(self) -> str:
        project = self.studio.get_project(self.project_id)
        control = (project["parsed_label_config"] or {}).get(ANSWER_TAG, {})
        if not is_pair_template(project["label_config"]):
            cause = "it does not show both $query and $sample"
        elif control.get("type") != "Choices" or set(control["labels"]) != set(CHOICES):
            cause = f"it needs Choices named {ANSWER_TAG}, with the values {', '.join(CHOICES)}"
        else:
            return "shows both images and takes the three answers"
        raise BfalError(f"{cause}: `{self.connect_command} --no-picker` restores bfal's template")

    def check_settings(self) -> str:
        project = self.studio.get_project(self.project_id)
        if projects.read_recorded_options(project) is None:
            raise CheckWarning(
                f"its description lacks the `bfal:` line: `{self.connect_command}` restores it"
            )
        if expected := projects.diff_fields(project, projects.PROJECT_SETTINGS):
            causes = ", ".join(f"{name} should be {value}" for name, value in expected.items())
            raise BfalError(f"{causes}: run `{self.connect_command}`")
        return "all have the required values"

    def check_webhook(self) -> str:
        secret = self.settings.webhook_secret
        expected = callbacks.build_webhook_settings(self.settings.backend_url, secret)
        webhook = callbacks.find_webhook(self.studio, self.project_id, expected["url"])
        if webhook is None:
            if callbacks.is_blocked(self.studio, expected["url"]):
                raise CheckWarning(callbacks.POLLING_ADVICE)
            raise CheckWarning(
                f"there is none, so bfal polls for answers: run `{self.connect_command}`"
            )
        if fields := projects.diff_fields(webhook, expected):
            names = ", ".join(fields).replace("headers", "secret")
            raise BfalError(f"it differs from bfal's in {names}: run `{self.connect_command}`")
        return f"goes to {webhook['url']}, with the secret"

    def check_ml_backend(self) -> str:
        backend = callbacks.find_ml_backend(self.studio, self.project_id, self.settings.backend_url)
        if backend is None:
            raise CheckWarning(
                "there is none, so whether Label Studio reaches bfal is untested: "
                f"run `{self.connect_command}` once webhooks are allowed and bfal runs"
            )
        if backend["state"] == "DI":  # disconnected
            raise BfalError(
                f"Label Studio cannot reach bfal at {backend['url']}: start `bfal serve` with a "
                f"--host and --public-url that it can reach, and run `{self.connect_command}`"
            )
        if backend["state"] == "ER":  # error
            raise BfalError(
                f"bfal refuses the model's password or options ({backend['error_message']}): "
                f"run `{self.connect_command}`"
            )
        return f"Label Studio reaches bfal at {backend['url']}"

    def check_images(self) -> str:
        source_project, options = parse_extra_params(self.settings, self.params)
        projects.get_source_project(self.studio, source_project)
        check_options(self.studio, source_project, options)
        field = find_image_field(self.studio, source_project, options.image_field)
        tasks = self.studio.sample_tasks(source_project, IMAGE_SAMPLE_SIZE)
        if not tasks:
            raise BfalError(f"project {source_project} has no tasks: import images into it")
        fetcher = ImageFetcher(self.studio.url, source_project, self.settings.document_root)
        failures = []
        for task in tasks:
            try:
                url = get_image_url(task["data"], field)
                decode_image(fetcher.fetch_file(url, self.studio.get_auth_headers()).data, 64)
            except BfalError as error:
                failures.append(f"task {task['id']}: {error}")
        if failures:
            error_type = BfalError if len(failures) == len(tasks) else CheckWarning
            raise error_type(
                f"{len(failures)} of {len(tasks)} sampled images cannot be read ({failures[0]}): "
                f"open that task in project {source_project}, and correct its file, its storage "
                "or image_field"
            )
        if hint := get_regions_hint(self.studio, source_project, options):
            raise CheckWarning(hint)
        return f"{len(tasks)} sampled from project {source_project} can be read"

    def check_status(self) -> str:
        status = _get_from_backend(self.settings, f"projects/{self.project_id}/status")
        if status["problems"]:
            raise BfalError("; ".join(status["problems"]))
        if status["not_asking"] and not status["waiting"]:
            raise CheckWarning(status["not_asking"])
        return f"{status['embedded']:,} of {status['images']:,} images embedded, pairs waiting"
