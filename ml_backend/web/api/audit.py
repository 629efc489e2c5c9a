"""Routes for audits."""

from datetime import UTC, datetime
from typing import Annotated

from fastapi import Query
from pydantic import BaseModel, Field

from ml_backend.project import Project
from ml_backend.review import audit
from ml_backend.review.accuracy_interval import compute_sample_size
from ml_backend.review.audit_score import Measure, score_draws
from ml_backend.review.classes import get_class_overview
from ml_backend.review.errors import NotFoundError
from ml_backend.store import Audit
from ml_backend.web.api.class_list import DuplicateClasses, list_duplicates
from ml_backend.web.api.routing import (
    PROJECT_PATH,
    ProjectDependency,
    RequestBody,
    create_api_router,
)

router = create_api_router("Audit")


class NewAudit(RequestBody):
    size: int = Field(
        audit.DEFAULT_AUDIT_SIZE, ge=1, le=audit.MAX_AUDIT_SIZE, description="Images to draw."
    )


class AuditScore(BaseModel):
    id: int
    drawn_at: datetime
    answers: int = Field(description="Answers in force at the draw.")
    images: int = Field(description="Labelled images at the draw.")
    measure: Measure = Field(
        description="What `accuracy` measures: one-to-one accuracy, or purity in audits that were "
        "stored in formats 1 and 2. Purity does not count a category in several classes as wrong."
    )
    right: int
    wrong: int
    unsure: int
    waiting: int = Field(description="Drawn images that still wait for an answer.")
    unasked: int = Field(description="Of `right`, those with no image to be compared with.")
    duplicated: int = Field(description="Of `wrong`, those that also matched a larger class.")
    accuracy: float | None = Field(None, description="The estimated fraction of right labels.")
    low: float | None = Field(None, description="The lower bound of its 95% interval.")
    high: float | None = None


class AuditReport(AuditScore):
    duplicates: list[DuplicateClasses]


class AuditPlan(BaseModel):
    draws: int | None = Field(
        description="Null if the largest audit of this pool would not be enough."
    )


def build_audit_score(project: Project, record: Audit) -> AuditScore:
    """Score the answers that the audit `record` has received so far."""
    score = score_draws(audit.load_valid_draws(project, record), record.repeats)
    return AuditScore(
        id=record.id,
        drawn_at=datetime.fromtimestamp(record.at, UTC),
        answers=record.answers,
        images=record.images,
        measure=score.measure,
        right=score.right,
        wrong=score.wrong,
        unsure=score.unsure,
        waiting=score.waiting,
        unasked=score.unasked,
        duplicated=score.duplicated,
        **dict(zip(("accuracy", "low", "high"), score.accuracy or (), strict=False)),
    )


def get_latest_audit_score(project: Project) -> AuditScore | None:
    audits = project.list_audits()
    return build_audit_score(project, audits[-1]) if audits else None


@router.post(f"{PROJECT_PATH}/audit", status_code=201)
def start_audit(project: ProjectDependency, body: NewAudit) -> AuditScore:
    """Draw random images, and put questions about each in the queue. Ends any earlier audit.

    Each image is compared with its own class and with up to three larger ones. An answer against
    its label is asked again.
    """
    return build_audit_score(project, audit.start_audit(project, body.size))


@router.get(f"{PROJECT_PATH}/audit")
def get_audit(project: ProjectDependency) -> AuditReport:
    """Get the latest audit's results so far, and the classes that may be duplicates."""
    if (score := get_latest_audit_score(project)) is None:
        raise NotFoundError("no audit has been started")
    duplicates = list_duplicates(project, get_class_overview(project))
    return AuditReport(**dict(score), duplicates=duplicates)


@router.get(f"{PROJECT_PATH}/audit/plan")
def plan_audit(
    project: ProjectDependency,
    claim: Annotated[float, Query(gt=0, lt=1, description="The accuracy to demonstrate.")],
    accuracy: Annotated[
        float, Query(gt=0, le=1, description="The accuracy that you expect.")
    ] = 1.0,
) -> AuditPlan:
    """Compute the draws needed for the lower bound to reach `claim` with a power of 80%."""
    classes = get_class_overview(project)
    max_size = audit.get_max_audit_size(classes)
    detection_rate = audit.compute_detection_rate(classes)
    return AuditPlan(draws=compute_sample_size(claim, accuracy, max_size, detection_rate))
