"""The `bfal` program. Commands import heavy modules only when run, so that it starts quickly."""

import sys

import typer

from ml_backend.cli.commands import backup, embed, export, predict, simulate, status, team, up
from ml_backend.cli.flags import Command
from ml_backend.errors import BfalError

COMMANDS: dict[str, Command] = {
    "up": up.run_up,
    "serve": team.run_serve,
    "connect": team.run_connect,
    "doctor": team.run_doctor,
    "status": status.run_status,
    "export": export.run_export,
    "predict": predict.run_predict,
    "embed": embed.run_embed,
    "simulate": simulate.run_simulate,
    "backup": backup.run_backup,
    "restore": backup.run_restore,
}


def build_app() -> typer.Typer:
    """Return the Typer application with all commands."""
    # Pretty tracebacks print local variables, and those can hold tokens.
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback(help="Sort images into classes with yes/no answers in Label Studio.")(lambda: None)
    for name, command in COMMANDS.items():
        app.command(name)(command)
    return app


def main() -> None:
    """Run the command in `sys.argv`. A BfalError ends it with its message and status 1."""
    try:
        build_app()(prog_name="bfal")
    except BfalError as error:
        sys.exit(f"bfal: {error}")
