"""The route that exports the report."""

from fastapi import Response

from ml_backend.web.api.classes import WhereDependency
from ml_backend.web.api.routing import (
    PROJECT_PATH,
    ProjectDependency,
    create_api_router,
    describe_file_response,
)
from ml_backend.web.api.status import build_full_status
from ml_backend.web.report.document import render_report

router = create_api_router("Export")


@router.get(f"{PROJECT_PATH}/export/report", **describe_file_response("text/html"))
def export_report(project: ProjectDependency, where: WhereDependency) -> Response:
    """Return one HTML file with sizes, examples, the map, quality and the model's held-out score.

    The score uses the project's latest split, or else a temporary one. No split is stored.
    """
    headers = {"Content-Disposition": 'attachment; filename="report.html"'}
    text = render_report(project, build_full_status(project), where)
    return Response(text, media_type="text/html", headers=headers)
