"""Routes for the quality of each class."""

from pydantic import BaseModel, Field

from ml_backend.review import class_quality
from ml_backend.review.class_quality import ClassQuality, get_class_qualities
from ml_backend.review.classes import get_class_overview
from ml_backend.web.api.classes import ClassesDependency
from ml_backend.web.api.routing import (
    PROJECT_PATH,
    ProjectDependency,
    RequestBody,
    create_api_router,
)

router = create_api_router("Classes")


class NewChecks(RequestBody):
    count: int = Field(
        class_quality.DEFAULT_CHECK_COUNT,
        ge=1,
        le=class_quality.MAX_CHECK_COUNT,
        description="The random checks that should be pending, earlier ones included.",
    )


class ConfusedClass(BaseModel):
    class_id: int
    images: int = Field(description="Predicted as this class, and put in that one by annotators.")


class QualityReport(BaseModel):
    class_id: int
    precision: float = Field(
        description="The estimated fraction of its images that are of its examples' category."
    )
    low: float = Field(description="The lower bound of its 90% interval.")
    high: float
    checks: int = Field(description="Answered random checks: probes, audits and requested ones.")
    pending_checks: int
    confused_with: list[ConfusedClass]


def _describe_quality(class_id: int, quality: ClassQuality) -> QualityReport:
    return QualityReport(
        class_id=class_id,
        precision=quality.precision.estimate,
        low=quality.precision.low,
        high=quality.precision.high,
        checks=quality.check_count,
        pending_checks=quality.pending_check_count,
        confused_with=[
            ConfusedClass(class_id=other_id, images=count) for other_id, count in quality.confusions
        ],
    )


@router.get(f"{PROJECT_PATH}/quality")
def list_qualities(project: ProjectDependency, classes: ClassesDependency) -> list[QualityReport]:
    """List each class's estimated precision, and the classes that it is confused with."""
    qualities = get_class_qualities(project, classes.snapshot)
    return [_describe_quality(class_id, qualities[class_id]) for class_id in classes.summaries]


@router.post(f"{PROJECT_PATH}/classes/{{class_id}}/checks")
def request_checks(project: ProjectDependency, class_id: int, body: NewChecks) -> QualityReport:
    """Queue questions about random unchecked images of a class. They narrow its interval."""
    classes = get_class_overview(project)
    classes.get_summary(class_id)
    class_quality.request_class_checks(project, classes.snapshot, class_id, body.count)
    return _describe_quality(class_id, get_class_qualities(project, classes.snapshot)[class_id])
