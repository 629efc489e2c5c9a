"""The geometry of the overview's SVG charts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

CHART_WIDTH = 640
CHART_HEIGHT = 220
MAX_CHART_POINTS = 400


@dataclass(frozen=True)
class Chart:
    path: str
    x_ticks: list[tuple[float, int]]  # position and value
    y_ticks: list[tuple[float, int]]
    target_y: float | None = None  # the position of the target line
    width: int = CHART_WIDTH
    height: int = CHART_HEIGHT


def build_step_chart(points: Sequence[tuple[int, int]], end: int) -> Chart:
    """Build a step chart from (x, y) `points` in ascending order of x, extended to `end`."""
    points = [
        *points[:: math.ceil(len(points) / MAX_CHART_POINTS)],
        points[-1],
        (end, points[-1][1]),
    ]
    x_values = _compute_ticks(end)
    y_values = _compute_ticks(max(y for _, y in points))

    def scale_x(x: int) -> float:
        return round(CHART_WIDTH * x / x_values[-1], 1)

    def scale_y(y: int) -> float:
        return round(CHART_HEIGHT * (1 - y / y_values[-1]), 1)

    steps = "".join(f"H{scale_x(x)}V{scale_y(y)}" for x, y in points)
    path = f"M{scale_x(points[0][0])} {scale_y(points[0][1])}{steps}"
    return Chart(path, [(scale_x(x), x) for x in x_values], [(scale_y(y), y) for y in y_values])


def build_band_chart(points: Sequence[tuple[int, float, float]], target: float | None) -> Chart:
    """Build a band from (x, low, high) `points`, on a percent axis that ends at 100."""
    x_values = _compute_ticks(points[-1][0])
    min_accuracy = min(target or 1, *(low for _, low, _ in points))
    error_percents = _compute_ticks(math.ceil(100 * (1 - min_accuracy)))

    def scale_y(accuracy: float) -> float:
        return round(CHART_HEIGHT * 100 * (1 - accuracy) / error_percents[-1], 1)

    outline = [(x, high) for x, _, high in points] + [(x, low) for x, low, _ in reversed(points)]
    path = "L".join(f"{CHART_WIDTH * x / x_values[-1]:.1f} {scale_y(y)}" for x, y in outline)
    x_ticks = [(round(CHART_WIDTH * x / x_values[-1], 1), x) for x in x_values]
    y_ticks = [(scale_y(1 - error / 100), 100 - error) for error in error_percents]
    return Chart(f"M{path}Z", x_ticks, y_ticks, scale_y(target) if target else None)


def _compute_ticks(maximum: int) -> range:
    """Return up to six evenly spaced round numbers from 0 to at least `maximum`."""
    power = 10 ** max(len(str(maximum)) - 2, 0)
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if 5 * power * factor >= maximum)
    return range(0, max(maximum, 1) + step, step)
