"""Statistics of the answers: counts, speed and error rates, by annotator and by page format."""

import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass

from ml_backend.project import Project, Snapshot
from ml_backend.project.annotators import TIMING_WINDOW_PAGES, compute_mean_seconds, fit_timing
from ml_backend.store.pairs import AnsweredPage
from ml_backend.studio.formats import FORMATS
from ml_backend.studio.pairs import Tile

# An annotator is flagged when the lower bound of an error rate exceeds this.
POOR_ERROR_RATE = 0.1


@dataclass(frozen=True)
class ErrorRate:
    """An estimated error rate with its 90% interval."""

    mean: float
    low: float
    high: float


@dataclass(frozen=True)
class AnnotatorReport:
    """One annotator's statistics. `agreement` to `weight` are None without a model of them."""

    id: int | None
    name: str
    answers: int
    yes: int
    no: int
    unsure: int
    agreement: float | None  # the probability that one of their answers is correct
    false_yes: ErrorRate | None  # among pairs of different classes
    false_no: ErrorRate | None  # among pairs of the same class
    weight: float | None  # of their answers, from 0 to 1
    poor: bool
    set_aside: int | None  # the id of the edit that excludes their answers
    median_seconds: float | None  # per answer
    careless_sheets: int  # that failed an attention check which the labels do not contradict


@dataclass(frozen=True)
class FormatReport:
    """One page format's statistics over the latest TIMING_WINDOW_PAGES pages."""

    format: str
    pages: int
    answers: float  # per page
    seconds: float  # per page, including loading and attention checks
    error_rate: ErrorRate | None


def build_annotator_reports(project: Project, recent: bool = False) -> list[AnnotatorReport]:
    """Return a report per annotator, by descending answer count. `recent` is `get_snapshot`'s."""
    pages_by_annotator = defaultdict[int | None, list[AnsweredPage]](list)
    for page in reversed(project.list_answered_pages()):
        pages_by_annotator[page.annotator].append(page)
    if not pages_by_annotator:
        return []
    names = project.annotators.get_names([user for user in pages_by_annotator if user])
    exclusions = project.editor.get_excluded_annotators()
    snapshot = project.get_snapshot(recent)
    models = snapshot.reliabilities
    failure_counts = Counter(
        user
        for user, tiles in project.store.pairs.list_failed_sheets()
        if not any(_is_check_contradicted(project, snapshot, tile) for tile in tiles)
    )

    def build_report(user: int | None, pages: list[AnsweredPage]) -> AnnotatorReport:
        verdicts = "".join(page.verdicts for page in pages)
        seconds = [p.seconds / len(p.verdicts) for p in pages if p.seconds for _ in p.verdicts]
        model = None if user in exclusions else models.get(str(user))
        false_yes = _round_error_rate(model.false_yes) if model else None
        false_no = _round_error_rate(model.false_no) if model else None
        return AnnotatorReport(
            id=user,
            name="Unknown" if user is None else names.get(user, f"User {user}"),
            answers=len(verdicts),
            yes=verdicts.count("y"),
            no=verdicts.count("n"),
            unsure=verdicts.count("u"),
            agreement=round(model.right, 4) if model else None,
            false_yes=false_yes,
            false_no=false_no,
            weight=round(model.weight, 2) if model else None,
            poor=any(rate.low > POOR_ERROR_RATE for rate in (false_yes, false_no) if rate),
            set_aside=exclusions.get(user or 0),
            median_seconds=statistics.median(seconds) if seconds else None,
            careless_sheets=failure_counts[user],
        )

    reports = [build_report(user, pages) for user, pages in pages_by_annotator.items()]
    return sorted(reports, key=lambda report: -report.answers)


def build_format_reports(project: Project) -> list[FormatReport]:
    """Return a report for each format among the latest pages, or none if all were pairs."""
    latest_pages = project.list_answered_pages(TIMING_WINDOW_PAGES)
    if all(page.format == "pair" for page in latest_pages):
        return []
    timing = fit_timing(latest_pages)
    rates = project.latest_snapshot.format_errors
    error_rates = {str(format): _round_error_rate(rate) for format, rate in rates.items()}
    reports = []
    for format in ("pair", *FORMATS):
        if pages := [page for page in latest_pages if page.format == format]:
            answers = round(statistics.fmean(len(page.verdicts) for page in pages), 1)
            seconds = round(compute_mean_seconds(pages, timing), 1)
            error_rate = error_rates.get(format)
            reports.append(FormatReport(format, len(pages), answers, seconds, error_rate))
    return reports


def _is_check_contradicted(project: Project, snapshot: Snapshot, tile: Tile) -> bool:
    """Return whether `tile` is an attention check whose expected answer the labels contradict."""
    rows = map(project.pool.get_row_for_item, (tile.query_item, tile.sample_item))
    labels = [
        snapshot.labels.item(row) for row in rows if row is not None and row < len(snapshot.labels)
    ]
    if tile.expected is None or len(labels) < 2 or min(labels) < 0:
        return False
    return bool(tile.expected != (labels[0] == labels[1]))


def _round_error_rate(rate: tuple[float, float, float]) -> ErrorRate:
    return ErrorRate(*(round(value, 4) for value in rate))
