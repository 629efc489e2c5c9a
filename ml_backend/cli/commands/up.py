"""`bfal up`"""

import signal
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from ml_backend.cli.flags import PANEL_BY_FLAG, PickerFlag, add_flags, get_given_flags
from ml_backend.settings import DEFAULT_STUDIO_PORT, Options, Settings


@add_flags(Options, exclude=("model", "resolution"))
@add_flags(Settings, "host", "port", "model", "resolution")
def run_up(
    context: typer.Context,
    settings: Settings,
    options: Options,
    images: Annotated[
        Path | None,
        typer.Argument(
            metavar="[FOLDER]", help="Your images. Without it, a demo on handwritten digits."
        ),
    ] = None,
    data_dir: Annotated[
        Path | None,
        typer.Option(
            help="Where answers are stored. Each folder has its own.",
            rich_help_panel=PANEL_BY_FLAG["data_dir"],
        ),
    ] = None,
    studio_port: Annotated[
        int,
        typer.Option(
            help="Label Studio's port.",
            min=1,
            max=65535,
            rich_help_panel=PANEL_BY_FLAG["studio_port"],
        ),
    ] = DEFAULT_STUDIO_PORT,
    browser: Annotated[
        bool, typer.Option(help="Open the labeling page.", rich_help_panel=PANEL_BY_FLAG["browser"])
    ] = True,
    picker: PickerFlag = None,
    forget_missing: Annotated[
        bool,
        typer.Option(
            "--forget-missing",
            help="Continue although many images are missing.",
            rich_help_panel=PANEL_BY_FLAG["forget_missing"],
        ),
    ] = False,
) -> None:
    """Label a folder of images in a private Label Studio. Run it again to resume."""
    # Either signal raises KeyboardInterrupt, on which `run_servers` stops both servers.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        from ml_backend.local.data_directory import get_default_data_dir
        from ml_backend.local.up import UpArguments, run_servers

        arguments = UpArguments(
            image_directory=images.expanduser().resolve() if images else None,
            studio_port=studio_port,
            options=options,
            given=get_given_flags(context),
            picker=picker,
            open_browser=browser,
            forget_missing=forget_missing,
        )
        data_dir = data_dir or get_default_data_dir(arguments.image_directory)
        run_servers(arguments, replace(settings, data_dir=data_dir))
