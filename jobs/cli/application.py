"""Register the commands, and map their failures to exit statuses."""

import gc
import signal
import sys
from typing import Annotated, NoReturn

import typer

from devit_model.errors import UserError
from devit_model.version import __version__
from jobs.cli import bank, dataset, distill, exporting, labeling, models, quality, serve
from jobs.cli.configuration import ConfigurableCommand
from jobs.cli.options import Command
from jobs.terminal import configure_logging

_USER_ERROR_STATUS = 2
_FAILURE_STATUS = 1
_BANK_COMMANDS: dict[str, Command] = {**bank.COMMANDS, **distill.BANK_COMMANDS}
_COMMANDS: dict[str, Command] = {
    **labeling.COMMANDS,
    **dataset.COMMANDS,
    **distill.COMMANDS,
    **exporting.COMMANDS,
    **quality.COMMANDS,
    **serve.COMMANDS,
    **models.COMMANDS,
}

app = typer.Typer(
    help="Label whole collections of images from a few examples.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"max_content_width": 120},
)
_bank_app = typer.Typer(help="Build and inspect prototype banks.", no_args_is_help=True)
app.add_typer(_bank_app, name="bank")
for _group, _commands in ((_bank_app, _BANK_COMMANDS), (app, _COMMANDS)):
    for _name, _function in _commands.items():
        _group.command(_name, cls=ConfigurableCommand)(_function)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"devit {__version__}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print devit's version.")
    ] = False,
) -> None:
    pass


def _exit_with_error(error: Exception, exit_status: int) -> NoReturn:
    print(f"devit: {' '.join(str(error).splitlines())}", file=sys.stderr)
    sys.exit(exit_status)


def main() -> None:
    """Run the command line. The exit status is 0 on success, 2 for a user's mistake, and 1 for any other failure."""
    configure_logging()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # An exception unwinds the stack, so that temporary files are removed.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("devit: terminated by SIGTERM"))
    try:
        app()
    except UserError as error:
        _exit_with_error(error, _USER_ERROR_STATUS)
    except OSError as error:
        _exit_with_error(error, _FAILURE_STATUS)
    finally:
        # Freezing skips the final garbage collection, which can take longer than a short command. Triton needs that
        # collection, or it reports its own objects as leaks.
        if "triton" not in sys.modules:
            gc.freeze()
