"""`bfal export`"""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from ml_backend.cli.flags import DataDirFlag, PairProjectFlag, UrlFlag
from ml_backend.errors import BfalError


class ExportFormat(StrEnum):
    CSV = "csv"
    JSONL = "jsonl"
    TASKS = "label-studio"
    TEMPLATE = "template"
    CLASS_DIRECTORIES = "folders"
    MODEL = "model"
    FEATURES = "features"
    COCO = "coco"
    YOLO = "yolo"
    REPORT = "report"


class Source(StrEnum):
    CONFIRMED = "confirmed"
    INFERRED = "inferred"
    NONE = "none"


FORMAT_BY_SUFFIX = {
    ".csv": ExportFormat.CSV,
    ".jsonl": ExportFormat.JSONL,
    ".ndjson": ExportFormat.JSONL,
    ".json": ExportFormat.TASKS,
    ".xml": ExportFormat.TEMPLATE,
    ".npz": ExportFormat.FEATURES,
    ".html": ExportFormat.REPORT,
}
FORMATS_WITH_A_ROUTE = (ExportFormat.TEMPLATE, ExportFormat.REPORT)


def run_export(
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="File or directory to write, or else standard output."),
    ] = None,
    format: Annotated[
        ExportFormat | None,
        typer.Option(
            help="If not given: by the suffix (.csv .jsonl .json .xml .npz .html), or else csv."
        ),
    ] = None,
    min_confidence: Annotated[
        float, typer.Option(min=0, max=1, help="Leave out unchecked labels of lower confidence.")
    ] = 0.0,
    source: Annotated[
        list[Source] | None, typer.Option(help="Keep only these labels; can be repeated.")
    ] = None,
    where: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN=VALUE", help="Keep only this metadata; can be repeated."),
    ] = None,
    paths: Annotated[
        bool, typer.Option("--paths", help="Give files' paths in place of their URLs.")
    ] = False,
    split: Annotated[
        str | None, typer.Option(help="Divide into train, validation and test, as in 80/10/10.")
    ] = None,
    split_by: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="Keep each value of this metadata in one split."),
    ] = None,
    hold_out: Annotated[
        list[str] | None,
        typer.Option(metavar="VALUE", help="With --split-by: test on this; can be repeated."),
    ] = None,
    checked: Annotated[
        bool, typer.Option("--checked", help="With --split: only checked labels outside train.")
    ] = False,
    ask: Annotated[
        bool, typer.Option("--ask", help="With --split: queue the questions that --checked needs.")
    ] = False,
    changed: Annotated[
        bool, typer.Option("--changed", help="Only the imported labels that were changed.")
    ] = False,
    answers: Annotated[
        bool, typer.Option("--answers", help="Export the raw answers instead of the labels.")
    ] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the file.")] = False,
    to_label_studio: Annotated[
        bool,
        typer.Option("--to-label-studio", help="Write predictions on the source project instead."),
    ] = False,
    extend_template: Annotated[
        bool,
        typer.Option("--extend-template", help="Add missing classes to its template."),
    ] = False,
    data_dir: DataDirFlag = None,
    url: UrlFlag = None,
    project: PairProjectFlag = None,
) -> None:
    """Write the labels as CSV, JSONL, Label Studio tasks, predictions, folders, model or report."""
    from ml_backend.cli import output as writer
    from ml_backend.cli.discovery import open_project

    output = None if output is None or str(output) == "-" else output.expanduser()
    if to_label_studio and (output or format or paths or answers):
        raise BfalError("--to-label-studio writes no file: export the file in a second command")
    if extend_template and not to_label_studio:
        raise BfalError("--extend-template goes with --to-label-studio")
    format = format or _infer_format(output)
    if answers and (
        format not in (ExportFormat.CSV, ExportFormat.JSONL) or source or min_confidence or paths
    ):
        raise BfalError("--answers gives all answers, as csv or jsonl, and takes no filter")
    if changed and (
        to_label_studio or answers or format in (ExportFormat.MODEL, ExportFormat.TEMPLATE)
    ):
        raise BfalError("--changed filters files of labels or features, and folders")
    if where and (answers or format is ExportFormat.TEMPLATE):
        raise BfalError("--where filters images, and applies to neither answers nor the template")
    if hold_out and not split_by:
        raise BfalError("--hold-out goes with --split-by")
    split_flags = {"split": split, "split_by": split_by, "hold_out": hold_out or None}
    split_parameters = {name: value for name, value in split_flags.items() if value is not None}
    if (checked or ask) and not split_parameters:
        raise BfalError("--checked and --ask go with --split")
    if split_parameters and (to_label_studio or answers or format is ExportFormat.TEMPLATE):
        raise BfalError("--split applies to files of labels or features, folders and models")
    if format is ExportFormat.FEATURES and output is None:
        raise BfalError("--format features needs --output, a .npz file")
    if format in (ExportFormat.CLASS_DIRECTORIES, ExportFormat.MODEL) and output is None:
        raise BfalError(f"--format {format} needs --output, a new or empty directory")
    if format is ExportFormat.MODEL and (source or min_confidence or paths or checked):
        raise BfalError("--format model takes no filter but --where and --split")
    if format is ExportFormat.REPORT and (
        source or min_confidence or paths or changed or split_parameters
    ):
        raise BfalError("--format report takes only --where, and uses the project's latest split")
    if format is ExportFormat.YOLO and (output is None or output.suffix.lower() != ".zip"):
        raise BfalError("--format yolo needs --output, a file whose name ends in .zip")

    filters: dict[str, object] = {
        "min_confidence": min_confidence,
        "source": [str(kind) for kind in source or ()],
    }
    filters |= {**split_parameters, "checked": checked} if split_parameters else {}
    filters |= {"changed": True} if changed else {}
    where_parameters = {"where": where} if where else {}
    filters |= where_parameters
    with open_project(data_dir, url, project) as remote:
        if remote.restart_command and to_label_studio:
            raise BfalError(
                f"--to-label-studio needs bfal running: start it with\n  {remote.restart_command}"
            )
        if remote.restart_command:
            writer.print_message("bfal is stopped: these are its labels as of then.")
        if ask:
            body = split_parameters | where_parameters
            reply = remote.client.post(remote.get_route("export/checks"), body)
            writer.print_message(writer.format_queued_checks(reply["images"]))
            if output is None:
                return
        if to_label_studio:
            writer.write_predictions(remote, filters, extend_template)
        elif format is ExportFormat.CLASS_DIRECTORIES and output:
            writer.print_export_warnings(remote, "jsonl", filters)
            writer.write_class_directories(remote, output, filters)
        elif format is ExportFormat.MODEL and output:
            writer.write_model_directory(
                remote, output, overwrite, split_parameters | where_parameters
            )
            if split_parameters:
                writer.print_export_warnings(remote, "jsonl", split_parameters)
        else:
            route = f"export/{format}" if format in FORMATS_WITH_A_ROUTE else "export"
            route = remote.get_route("answers" if answers else route)
            chunks = remote.client.iter_bytes(route, format=format, paths=paths, **filters)
            if output:
                writer.write_to_file(chunks, output, overwrite)
            else:
                writer.write_to_stdout(chunks)
            if split_parameters or format in (ExportFormat.COCO, ExportFormat.YOLO):
                writer.print_export_warnings(remote, format, filters)
            if format is ExportFormat.YOLO and output:
                writer.check_yolo_photos(output)


def _infer_format(output: Path | None) -> ExportFormat:
    """Return the format that the suffix of `output` denotes, or CSV for standard output."""
    if output is None:
        return ExportFormat.CSV
    if output.suffix.lower() not in FORMAT_BY_SUFFIX:
        formats = ", ".join(ExportFormat)
        raise BfalError(f"the name {output} gives no format: add --format with one of {formats}")
    return FORMAT_BY_SUFFIX[output.suffix.lower()]
