"""`bfal simulate`"""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ml_backend.cli.flags import add_flags
from ml_backend.errors import BfalError
from ml_backend.settings import Settings


def _build_baseline_option(help: str) -> Any:
    return Option(help=help, rich_help_panel="Strategies other than voi")


@add_flags(Settings, "model", "resolution")
def run_simulate(
    data: Annotated[
        Path,
        Argument(help="A folder with a subfolder per class, or a .npz of features and labels."),
    ],
    settings: Settings,
    strategy: Annotated[
        list[str] | None, Option(help="One or more, with commas.", show_default="voi,random")
    ] = None,
    feedback: Annotated[
        list[str] | None, Option(help="yes-no, pick (a class), or both.", show_default="yes-no")
    ] = None,
    pages: Annotated[
        str, Option(help="mixed also runs lineups and sheets, for as long as the pairs take.")
    ] = "pairs",
    tile_seconds: Annotated[float, Option(help="With mixed pages: the time for one tile.")] = 0.6,
    answers: Annotated[int, Option(min=1, help="Answers in each run.")] = 500,
    seeds: Annotated[int, Option(min=1, help="Runs of each strategy.")] = 3,
    pool_size: Annotated[int, Option(min=2, help="Use at most this many random images.")] = 5000,
    error_rate: Annotated[
        float | None, Option(help="Share of wrong answers.", show_default="the user study's")
    ] = None,
    lookalike_errors: Annotated[
        bool, Option("--lookalike-errors", help="Confuse only look-alike classes.")
    ] = False,
    in_flight: Annotated[int, Option(min=1, help="Questions open at a time.")] = 1,
    index: Annotated[str, Option(help="How neighbours are found.")] = "auto",
    output: Annotated[Path, Option(help="Folder for the table and the plot.")] = Path("simulation"),
    kernel: Annotated[str, _build_baseline_option("rbf, linear or polynomial.")] = "rbf",
    subsample: Annotated[
        int | None, _build_baseline_option("Score only this many random images.")
    ] = None,
    switch_after: Annotated[
        int | None, _build_baseline_option("Plain uncertainty after so many labels.")
    ] = None,
    random_share: Annotated[
        float, _build_baseline_option("Share of queries picked at random.")
    ] = 0.0,
) -> None:
    """See what to expect: run strategies on labelled data, with a simulated annotator."""
    from rich.console import Console
    from rich.progress import Progress

    from bfal_core import StrategyOptions
    from ml_backend.embedding import DEFAULT_MODEL, find_model
    from ml_backend.simulation.comparison import (
        Comparison,
        build_summary_table,
        translate_write_errors,
        write_csv,
        write_plot,
    )
    from ml_backend.simulation.data import read_features, read_image_directory

    try:
        options = StrategyOptions(kernel, subsample, switch_after, random_share)
    except ValueError as error:
        raise BfalError(str(error)) from None
    comparison = Comparison(
        _split_names(strategy or (["voi"] if pages == "mixed" else ["voi", "random"])),
        _split_names(feedback or ["yes-no"]),
        answers,
        seeds,
        error_rate,
        lookalike_errors,
        in_flight,
        index,
        options,
        pages,
        tile_seconds,
    )
    data = data.expanduser()
    output = output.expanduser()
    with Progress(console=Console(stderr=True)) as progress:
        if data.is_dir():
            model = find_model(settings.model or DEFAULT_MODEL, settings.resolution)
            pool = read_image_directory(data, model, pool_size, progress)
        else:
            pool = read_features(data, pool_size)
        with translate_write_errors(output):  # Fail before the runs, not after.
            output.mkdir(parents=True, exist_ok=True)
        curves = comparison.run(pool, progress)
    title = f"{len(pool.truth):,} images in {pool.class_count:,} classes, simulated annotator"
    console = Console(markup=False, highlight=False)
    table = build_summary_table(curves, by_time=pages == "mixed")
    console.print(title, *comparison.describe_conditions(pool), table, sep="\n")
    with translate_write_errors(output):
        write_csv(curves, output / "curves.csv")
        write_plot(curves, title, output / "curves.png")
    console.print(f"Wrote curves.csv and curves.png to {output}", soft_wrap=True)


def _split_names(values: list[str]) -> list[str]:
    return list(
        dict.fromkeys(name.strip().lower() for names in values for name in names.split(","))
    )
