"""Find, create or repair the pair project. Every operation is idempotent."""

import json
import re
from collections.abc import Mapping
from typing import Any

import label_config
from ml_backend.errors import BfalError
from ml_backend.json_objects import Json
from ml_backend.studio.client import StudioClient, StudioError
from ml_backend.studio.pair_template import (
    add_tile_pages,
    build_hidden_picker_template,
    is_pair_template,
    supports_tile_pages,
    upgrade_template,
)
from ml_backend.studio.pairs import parse_pair_task

PROJECT_SETTINGS: Json = {
    "sampling": "Sequential sampling",
    # Otherwise a skipped pair still looks pending, while a single annotator's queue is empty.
    "skip_queue": "IGNORE_SKIPPED",
    # Otherwise every next pair waits for three calls to the backend.
    "show_collab_predictions": False,
    "evaluate_predictions_automatically": False,
    # One-key answers need it.
    "enable_empty_annotation": True,
    "maximum_annotations": 1,
    # With a server flag (docs/administering.md), every labeling view then respects task locks.
    "show_overlap_first": True,
}
MAX_TITLE_LENGTH = 50
DESCRIPTION = "Open this project, press Label All Tasks, and answer: same category, yes or no?"

# The description is the only free-form field that a project has without an ML backend.
_OPTIONS_LINE = re.compile(r"^bfal: (\{.*\})\s*$", re.MULTILINE)


def read_recorded_options(project: Json) -> Json | None:
    """Return the options in a pair project's description, including `source_project`, or None."""
    match = _OPTIONS_LINE.search(project.get("description") or "")
    try:
        options: Json = json.loads(match[1]) if match else {}
    except ValueError:
        return None
    source = options.get("source_project")
    return options if isinstance(source, int) and source != project.get("id") else None


def find_pair_projects(studio: StudioClient) -> dict[int, Json]:
    """Return the recorded options of every pair project, in order of project id."""
    projects = sorted(studio.iter_projects(), key=lambda project: project["id"])
    options_by_id = {project["id"]: read_recorded_options(project) for project in projects}
    return {project_id: options for project_id, options in options_by_id.items() if options}


def find_pair_project(studio: StudioClient, source_project: int) -> int | None:
    """Return the id of the oldest pair project of `source_project`, or None."""
    for project_id, options in find_pair_projects(studio).items():
        if options["source_project"] == source_project:
            return project_id
    return None


def get_source_project(studio: StudioClient, project: int) -> Json:
    """Return the project with this id, or raise BfalError if it is a pair project."""
    source = studio.get_project(project)
    if read_recorded_options(source):
        raise BfalError(f"project {project} is a pair project: name the one with the images")
    return source


def check_pair_project(studio: StudioClient, pair_project: int, source_project: int) -> Json:
    """Return the pair project, or raise BfalError unless it is one and the source is not.

    Call this before changing a project or adding pairs to it.
    """
    if pair_project == source_project:
        raise BfalError(
            f"project {source_project} cannot be its own source: questions go into a project of "
            f"their own, which `bfal connect --source-project {source_project}` makes"
        )
    project = studio.get_project(pair_project)
    # An admin may have broken the template, which `connect` must then be able to restore.
    if not (is_pair_template(project["label_config"]) or _has_pair_tasks(studio, project)):
        raise BfalError(
            f"project {pair_project} is not a pair project, so bfal leaves it alone: its template "
            "does not show $query and $sample. `bfal connect --source-project ID` makes one"
        )
    get_source_project(studio, source_project)
    return project


def _has_pair_tasks(studio: StudioClient, project: Json) -> bool:
    """Return whether `project` has recorded options, and is empty or starts with a pair task."""
    if read_recorded_options(project) is None:
        return False
    first = next(studio.iter_tasks(project["id"], page_size=1), None)
    return first is None or parse_pair_task(first["data"]) is not None


def make_project_url(studio_url: str, pair_project: int) -> str:
    """Return the Data Manager's URL. On a stock server, only its Label All Tasks locks tasks."""
    return f"{studio_url}/projects/{pair_project}/data"


def make_labeling_url(studio_url: str, pair_project: int) -> str:
    """Return the editor's URL, for the Label Studio of `bfal up`."""
    return f"{studio_url}/projects/{pair_project}/data/?labeling=1"


def ensure_pair_project(
    studio: StudioClient,
    source_project: int,
    options: Mapping[str, Any] | None = None,
    *,
    picker: bool | None = None,
) -> int:
    """Create or repair the pair project of `source_project`, and return its id.

    `options` replace the recorded ones; None keeps those. `picker` selects a template; None keeps
    the current one, which the admin may have edited.
    """
    source = get_source_project(studio, source_project)
    pair_project = find_pair_project(studio, source_project)
    if pair_project is not None:
        repair_pair_project(studio, pair_project, source_project, options, picker=picker)
        return pair_project
    template = label_config.load_template(picker=bool(picker))
    body = PROJECT_SETTINGS | {
        "title": f"Yes or no: {source['title']}"[:MAX_TITLE_LENGTH],
        "description": _format_description(
            "", {**(options or {}), "source_project": source_project}
        ),
        "label_config": add_tile_pages(template) if uses_mixed_pages(options or {}) else template,
    }
    return studio.create_project(**body)


def repair_pair_project(
    studio: StudioClient,
    pair_project: int,
    source_project: int,
    options: Mapping[str, Any] | None = None,
    *,
    picker: bool | None = None,
) -> None:
    """Apply bfal's settings, options and template to an existing pair project.

    `options` and `picker` are as in `ensure_pair_project`.
    """
    project = check_pair_project(studio, pair_project, source_project)
    if options is None:
        options = read_recorded_options(project) or {}
    options = {**options, "source_project": source_project}
    template = upgrade_template(project["label_config"])
    # Answered lineups and sheets still need their tags, to be viewed and edited.
    needs_tile_pages = uses_mixed_pages(options) or supports_tile_pages(template)
    if picker is not None:
        template = label_config.load_template(picker=picker).strip()
    expected = PROJECT_SETTINGS | {
        "description": _format_description(project["description"] or "", options),
        "label_config": add_tile_pages(template) if needs_tile_pages else template,
    }
    if changes := diff_fields(project, expected):
        try:
            studio.update_project(pair_project, **changes)
        except StudioError as error:
            if error.status != 400 or picker is not False:
                raise
            # Label Studio refuses a template that lacks a control which some annotation uses.
            template = build_hidden_picker_template()
            changes["label_config"] = add_tile_pages(template) if needs_tile_pages else template
            studio.update_project(pair_project, **changes)


def uses_mixed_pages(options: Mapping[str, Any]) -> bool:
    return options.get("pages") == "mixed"


def diff_fields(actual: Json, expected: Json) -> Json:
    """Return the items of `expected` whose value in `actual` differs."""
    return {key: value for key, value in expected.items() if actual.get(key) != value}


def _format_description(description: str, options: Json) -> str:
    """Return `description` with its `bfal:` line replaced by one for `options`."""
    text = _OPTIONS_LINE.sub("", description).strip() or DESCRIPTION
    return f"{text}\nbfal: {json.dumps(options, sort_keys=True)}"
