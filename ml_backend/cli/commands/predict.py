"""`bfal predict`"""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

COLUMNS = ("image", "class_name", "confidence", "error")


def run_predict(
    model: Annotated[Path, typer.Argument(help="A folder from `bfal export --format model`.")],
    folder: Annotated[Path, typer.Argument(help="The images, in it and below it.")],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="A .csv or .jsonl file, or else standard output."),
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the file.")] = False,
    encoder: Annotated[
        str | None, typer.Option(help="The project's --model, if that was a folder and has moved.")
    ] = None,
) -> None:
    """Classify a folder of images with an exported model. It needs no project and no server."""
    from ml_backend.cli import output as writer
    from ml_backend.export.model import ImageClassifier
    from ml_backend.export.streaming import stream_csv, stream_jsonl
    from ml_backend.pool.table_reader import JSON_LINES_SUFFIXES

    classifier = ImageClassifier.load(model, encoder)
    columns = (*COLUMNS, "parent_name") if classifier.parents else COLUMNS
    counts = Counter(named=0, unknown=0, unreadable=0)

    def iter_records() -> Iterator[tuple[object, ...]]:
        with writer.create_progress_bar() as progress:
            for path, prediction in classifier.predict_folder(folder, progress):
                outcome = "named" if prediction.class_name else "unknown"
                counts["unreadable" if prediction.error else outcome] += 1
                yield path, *(getattr(prediction, column) for column in columns[1:])

    if output is None or str(output) == "-":
        writer.write_to_stdout(stream_csv(columns, iter_records()))
    else:
        stream_table = stream_jsonl if output.suffix.lower() in JSON_LINES_SUFFIXES else stream_csv
        writer.write_to_file(stream_table(columns, iter_records()), output.expanduser(), overwrite)
    writer.print_message(", ".join(f"{count:,} {outcome}" for outcome, count in counts.items()))
    if counts["unreadable"] == counts.total():
        raise typer.Exit(1)
