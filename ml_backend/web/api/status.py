"""Routes that report the status of projects."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Annotated, Literal

from fastapi import Query
from pydantic import BaseModel

from ml_backend.project import Project, Status
from ml_backend.project.estimates import Forecast, compute_forecast
from ml_backend.review.annotators import (
    AnnotatorReport,
    FormatReport,
    build_annotator_reports,
    build_format_reports,
)
from ml_backend.web.api.audit import AuditScore, get_latest_audit_score
from ml_backend.web.api.routing import (
    MAX_OFFSET,
    PROJECT_PATH,
    ProjectDependency,
    create_api_router,
)
from ml_backend.web.auth import BackendDependency

router = create_api_router("Status")

AdviceKind = Literal["wait", "answer", "stop", "stopped"]
ADVICE_BY_STATE: dict[str, AdviceKind] = {
    "embedding": "wait",
    "waiting": "wait",
    "answering": "answer",
    "enough": "stop",
    "paused": "stopped",
    "finished": "stopped",
}


@dataclass(frozen=True)
class StateAdvice:
    kind: AdviceKind
    headline: str
    reason: str


@dataclass(frozen=True)
class Interval:
    low: float
    high: float


@dataclass(frozen=True)
class PastInterval(Interval):
    answers: int


@dataclass(frozen=True)
class FeatureWeight:
    description: str
    weight: float


@dataclass(frozen=True)
class FullStatus(Status):
    named: int
    confirmed: int
    imported: int | None
    advice: StateAdvice
    audit: AuditScore | None
    estimate: Interval | None
    forecast: Forecast | None
    formats: list[FormatReport]
    feature_weights: list[FeatureWeight]


class ServedProject(BaseModel):
    pair_project: int
    source_project: int | None
    title: str | None = None
    source_title: str | None = None
    problem: str | None = None


class UnreadableImage(BaseModel):
    task_id: int
    image: str
    reason: str


@router.get("/projects")
def list_projects(backend: BackendDependency) -> list[ServedProject]:
    """List the pair projects that this bfal serves. One with a `problem` is not running."""
    running = [
        ServedProject(
            pair_project=project.id,
            source_project=project.source_project,
            title=project.titles[0],
            source_title=project.titles[1],
        )
        for project in backend.list_projects()
    ]
    return running + [
        ServedProject(pair_project=project, source_project=None, problem=problem)
        for project, problem in sorted(backend.get_problems().items())
        if all(project != other.pair_project for other in running)
    ]


@router.get(f"{PROJECT_PATH}/status")
def get_status(project: ProjectDependency) -> FullStatus:
    """Get the counts, the advice to stop, and the latest audit.

    `answers` counts those in force, `waiting` the pages in the queue, `named` classes and
    `confirmed` images. Of those, `imported` have only a label that nobody has checked; it is null
    while the learner is being built. `not_asking` says why the queue gets no more pages.

    `estimate` is a 90% interval of the labels' accuracy. `forecast` has ranges of the `answers`,
    and of one person's `minutes`, until its lower bound reaches a `target`.
    `embedded` counts images with their final features, and `embedding` describes the rest.

    Once lineups or sheets are answered, `formats` has the `answers` and `seconds` of one page of
    each format, and the `error_rate` of its answers with a 90% interval.

    `feature_weights` says how much the classes depend on each block of the model's features,
    highest first. It is empty until the answers have changed the weights.
    """
    return build_full_status(project)


def build_full_status(project: Project, recent: bool = False) -> FullStatus:
    """Extend `project.get_status(recent)` by the estimate, the forecast and the latest audit."""
    status = project.get_status(recent)
    snapshot = project.latest_snapshot
    classes = snapshot.classes
    estimates = project.get_estimates()
    task_counts = project.pool.get_duplicate_counts()
    unchecked_count = sum(task_counts.get(row, 1) for row in snapshot.unchecked_rows)
    model = project.pool.model
    blocks = model.block_descriptions if model else []
    seconds_per_answer = project.annotators.get_seconds_per_answer()
    forecast = compute_forecast(estimates, project.options.target, seconds_per_answer)
    return FullStatus(
        **asdict(status),
        named=sum(class_.name is not None for class_ in classes),
        confirmed=sum(task_counts.get(row, 1) for class_ in classes for row in class_.members),
        imported=unchecked_count if len(snapshot.labels) else None,
        advice=StateAdvice(ADVICE_BY_STATE[status.state], status.headline, status.next_step),
        audit=get_latest_audit_score(project),
        estimate=Interval(estimates[-1].low, estimates[-1].high) if estimates else None,
        forecast=None if status.state == "finished" else forecast,
        formats=build_format_reports(project),
        feature_weights=rank_feature_blocks(blocks, snapshot.block_weights),
    )


def rank_feature_blocks(
    blocks: Sequence[tuple[int, str]], weights: Sequence[float]
) -> list[FeatureWeight]:
    """Pair each (width, description) in `blocks` with its weight, highest first.

    Returns an empty list if `weights` are of other blocks, or still proportional to the widths.
    """
    if len(blocks) != len(weights):
        return []
    total_width = sum(width for width, _ in blocks)
    pairs = list(zip(blocks, weights, strict=True))
    if all(math.isclose(weight, width / total_width) for (width, _), weight in pairs):
        return []
    ranked = [FeatureWeight(description, weight) for (_, description), weight in pairs]
    return sorted(ranked, key=lambda block: -block.weight)


@router.get(f"{PROJECT_PATH}/estimates")
def list_estimates(project: ProjectDependency) -> list[PastInterval]:
    """List the history of `estimate` in the status, oldest first."""
    return [PastInterval(**point._asdict()) for point in project.get_estimates()]


@router.get(f"{PROJECT_PATH}/annotators")
def list_annotators(project: ProjectDependency) -> list[AnnotatorReport]:
    """List each annotator's answer counts and error rates.

    `agreement` is the probability that their answer is right, and `weight` its current weight.
    `set_aside` is the id of the edit to undo, while their answers do not count.
    """
    return build_annotator_reports(project)


@router.get(f"{PROJECT_PATH}/unreadable")
def list_unreadable(
    project: ProjectDependency, limit: Annotated[int, Query(ge=1, le=MAX_OFFSET)] = 10_000
) -> list[UnreadableImage]:
    """List the images that were skipped, with the reason."""
    return [
        UnreadableImage(task_id=task, image=url, reason=reason)
        for task, url, reason in project.pool.get_unreadable_images(limit)
    ]
