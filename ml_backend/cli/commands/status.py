"""`bfal status`"""

import json
from collections.abc import Iterator
from typing import Annotated

import typer

from ml_backend.cli.flags import DataDirFlag, PairProjectFlag, UrlFlag
from ml_backend.formatting import format_count, format_interval
from ml_backend.json_objects import Json


def run_status(
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the API's reply, one line for each project.")
    ] = False,
    data_dir: DataDirFlag = None,
    url: UrlFlag = None,
    project: PairProjectFlag = None,
) -> None:
    """Show how far the labeling has come, and whether to go on."""
    from ml_backend.cli.client import ApiError
    from ml_backend.cli.discovery import open_projects

    has_failed = False
    with open_projects(data_dir, url, project) as remotes:
        for remote in remotes:
            try:
                status = remote.client.get(remote.get_route("status"))
            except ApiError as error:
                # One broken project does not hide the others.
                typer.echo(f"bfal: {error}", err=True)
                has_failed = True
                continue
            if as_json:
                typer.echo(json.dumps(status))
                continue
            lines = list(format_status(status, is_running=not remote.restart_command))
            if remote.restart_command:
                lines.append(("Start", remote.restart_command))
            else:
                lines.append(("Review", f"{remote.client.url}/projects/{remote.project}/"))
            typer.secho(f"{remote.client.title}, {remote.description}", bold=True)
            for heading, text in lines:
                typer.echo(f"  {heading:<9}{text}")
    raise typer.Exit(int(has_failed))


def format_status(status: Json, is_running: bool = True) -> Iterator[tuple[str, str]]:
    """Yield a heading and a text for each line that describes the API's `status` reply."""
    yield "Images", _format_image_counts(status)
    is_polling = is_running and not status["by_webhook"]
    answers = f"{status['answers']:,}{' (by polling)' if is_polling else ''}"
    waiting = format_count(status["waiting"], "page" if status["pages"] == "mixed" else "pair")
    yield "Answers", f"{answers}, {waiting} waiting"
    for statistics in status["formats"]:
        yield f"{statistics['format'].capitalize()}s", _format_page_statistics(statistics)
    yield "Classes", f"{status['classes']:,}, {status['named']:,} named"
    if blocks := status["feature_weights"][:2]:
        parts = (f"{block['description']} ({block['weight']:.0%})" for block in blocks)
        yield "Features", f"the classes depend most on {', and on '.join(parts)}"
    if estimate := status["estimate"]:
        yield "Accuracy", _format_estimate(estimate, status["forecast"])
    yield "Audit", _format_audit(status["audit"])
    yield "Advice", f"{status['advice']['headline']}. {status['advice']['reason']}"
    for problem in status["problems"]:
        yield "Problem", problem


def _format_image_counts(status: Json) -> str:
    parts = [f"{status['images']:,}"]
    if pending_count := status["images"] - status["embedded"] - status["unreadable"]:
        parts.append(f"{pending_count:,} still to embed")
    if status["unreadable"]:
        parts.append(f"{status['unreadable']:,} unreadable")
    if imported_count := status["imported"]:
        parts.append(f"{max(status['confirmed'] - imported_count, 0):,} confirmed by a person")
        parts.append(f"{imported_count:,} imported and not checked")
    else:
        parts.append(f"{status['confirmed']:,} confirmed")
    return ", ".join(parts)


def _format_page_statistics(statistics: Json) -> str:
    text = f"{statistics['seconds']:.1f} s"
    if statistics["format"] != "pair":
        text += f" for {statistics['answers']:g} answers"
    if error_rate := statistics["error_rate"]:
        interval = format_interval(error_rate["low"], error_rate["high"], 1)
        text += f", {error_rate['mean']:.1%} wrong (90% interval {interval})"
    return text


def _format_estimate(estimate: Json, forecast: Json | None) -> str:
    interval = format_interval(estimate["low"], estimate["high"], 1)
    text = f"{interval} of the labels, by bfal's estimate"
    if forecast:
        min_answers, max_answers = forecast["answers"]
        target = f"{100 * forecast['target']:g}%"
        text += f"; {target} in {min_answers:,} to {max_answers:,} more answers"
    if forecast and forecast["minutes"]:
        min_minutes, max_minutes = forecast["minutes"]
        lower_bound = f"{min_minutes:,} to" if min_minutes else "under"
        text += f" ({lower_bound} {format_count(max_minutes, 'minute')})"
    return text


def _format_audit(audit: Json | None) -> str:
    if audit is None:
        return "none yet"
    parts = []
    if audit["accuracy"] is not None:
        interval = format_interval(audit["low"], audit["high"], 1)
        total = audit["right"] + audit["wrong"] + audit["unsure"]
        parts.append(
            f"{audit['measure']} {interval} (95% interval; {audit['right']:,} of {total:,} drawn "
            f"labels right) at {audit['answers']:,} answers"
        )
    if audit["waiting"]:
        parts.append(f"{audit['waiting']:,} to go")
    return ", ".join(parts) or "no yes or no was given"
