"""Flags that commands share. Those of settings and options are generated from their fields."""

import functools
import inspect
from collections.abc import Callable, Collection
from dataclasses import Field, fields
from pathlib import Path
from typing import Annotated, Any, Optional

import typer

from ml_backend.settings import Loadable, get_environment_variable

Command = Callable[..., None]

SERVER_PANEL = "Which bfal, if several run"
# The sections of --help, in order, with their flags.
PANELS = {
    "Images and regions": "image_field metadata forget_missing regions placeholder_labels "
    "min_box_confidence",
    "Existing labels and names": "labels folder_labels label_tag classes same_class start_from "
    "new_classes",
    "Labeling page": "instruction shown_columns pages picker queue_depth",
    "When to stop": "budget target auto_stop answer_cost costs",
    "Features and learner": "model resolution features index seed",
    "Storage and network": "data_dir document_root studio_url host port studio_port public_url "
    "browser",
    "The papers' strategies": "strategy kernel subsample switch_after random_share",
}
PANEL_BY_FLAG = {name: title for title, names in PANELS.items() for name in names.split()}

DataDirFlag = Annotated[
    Path | None,
    typer.Option(
        envvar="BFAL_DATA_DIR",
        help="Its data directory, if it was started with one, or its folder of images.",
        rich_help_panel=SERVER_PANEL,
    ),
]
UrlFlag = Annotated[
    str | None,
    typer.Option(
        envvar="BFAL_URL",
        help="Its address, if it is on another machine. Needs BFAL_API_TOKEN.",
        rich_help_panel=SERVER_PANEL,
    ),
]
PairProjectFlag = Annotated[
    int | None, typer.Option(help="The pair project's id.", rich_help_panel=SERVER_PANEL)
]
PickerFlag = Annotated[
    bool | None,
    typer.Option(
        help="Use the template with, or without, a class picker and a name field.",
        show_default=False,
        rich_help_panel=PANEL_BY_FLAG["picker"],
    ),
]


def get_given_flags(context: typer.Context) -> set[str]:
    """Return the names of the flags that were set, on the command line or in the environment."""
    return {name for name, value in context.params.items() if value is not None}


def add_flags(
    kind: type[Loadable], *names: str, exclude: Collection[str] = ()
) -> Callable[[Command], Command]:
    """Return a decorator that adds a flag for each field of `kind`, or for each in `names`.

    The command receives the loaded result as its parameter `settings` or `options`. Secrets get no
    flag, since other users of the machine can read a command line.
    """
    parameter_name = kind.__name__.lower()
    specs = [s for s in fields(kind) if not s.metadata.get("secret")]
    specs = [s for s in specs if (s.name in names or not names) and s.name not in exclude]

    def decorator(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(**arguments: Any) -> None:
            given = {spec.name: arguments.pop(spec.name) for spec in specs}
            command(**arguments, **{parameter_name: kind.load(**given)})

        parameters = [
            p.replace(kind=p.KEYWORD_ONLY)
            for p in inspect.signature(command).parameters.values()
            if p.name != parameter_name
        ]
        # Typer orders the sections of --help by their first parameter.
        ranks = {name: rank for rank, name in enumerate(PANEL_BY_FLAG)}
        parameters += map(_build_flag, specs)
        parameters.sort(key=lambda p: ranks.get(p.name, -1))
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {p.name: p.annotation for p in parameters}
        return wrapper

    return decorator


def _build_flag(spec: Field[Any]) -> inspect.Parameter:
    shown_default = False if spec.default in (None, "") else str(spec.default)
    option = typer.Option(
        None,
        help=spec.metadata["help"],
        envvar=get_environment_variable(spec),
        show_default=shown_default,
        rich_help_panel=PANEL_BY_FLAG.get(spec.name),
    )
    annotation: Any = str if spec.name == "costs" else spec.type
    return inspect.Parameter(
        spec.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=option,
        annotation=Optional[annotation],  # noqa: UP045
    )
