"""The route that returns the map of the pool."""

from typing import Annotated

from fastapi import Query
from pydantic import BaseModel, Field

from ml_backend.review import pool_map
from ml_backend.review.classes import filter_class_overview, get_class_overview
from ml_backend.web.api.classes import WhereDependency
from ml_backend.web.api.routing import PROJECT_PATH, ProjectDependency, create_api_router

router = create_api_router("Map")

POSITION_DECIMALS = 5


class PoolMap(BaseModel):
    total: int = Field(description="Labelled images. The map has a sample if there are too many.")
    final: bool = Field(description="False while the layout for the current metric is computed.")
    revision: int = Field(description="For edits that are based on this map.")
    groups: list[pool_map.MapGroup] = Field(description="The legend. A group may be empty.")
    images: list[int] = Field(description="The task id of each point, or a region's image id.")
    x: list[float] = Field(description="From 0 to 1, as is `y`.")
    y: list[float]
    group: list[int] = Field(description="The index of each point in `groups`.")


@router.get(f"{PROJECT_PATH}/map")
def get_map(
    project: ProjectDependency,
    where: WhereDependency,
    color_by: pool_map.ColorBy = "class",
    column: Annotated[str | None, Query(description="Metadata to group by instead.")] = None,
    wait: Annotated[bool, Query(description="For the latest answers and the final layout.")] = True,
) -> PoolMap:
    """Get a position for up to 100,000 labelled images, near those that bfal finds similar.

    Identical files are one point. Distances between clusters mean little.
    """
    overview = get_class_overview(project, recent=not wait)
    classes = filter_class_overview(project, overview, where, recent=not wait)
    points = pool_map.compute_map_points(project, classes, wait)
    grouping = pool_map.group_points(project, classes, points.rows, color_by, column, where)
    x, y = points.positions.astype(float).round(POSITION_DECIMALS).T.tolist()
    return PoolMap(
        total=points.total,
        final=points.is_final,
        revision=classes.snapshot.revision,
        groups=pool_map.describe_groups(grouping, points.positions),
        images=project.pool.get_task_ids()[points.rows].tolist(),
        x=x,
        y=y,
        group=grouping.indices.tolist(),
    )
