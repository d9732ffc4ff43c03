"""Options that several commands share, and options derived from settings classes."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any

from pydantic.fields import FieldInfo
from typer import Argument, Context, Option

from jobs.cli.help_panels import AUTHORS_PANEL, get_field_panel
from prototypes.storage.schema import Record

Command = Callable[..., None]
JsonOption = Annotated[bool, Option("--json", help="Print the result as JSON.")]
OutputArgument = Annotated[str, Argument(metavar="OUT", help="The output directory of `devit label`.")]
CheckpointOption = Annotated[
    str | None, Option("--model", metavar="FILE", help="The checkpoint.", rich_help_panel=AUTHORS_PANEL)
]


def add_settings_options(
    *settings_classes: type[Record], authors_fields: Collection[str] = ()
) -> Callable[[Command], Command]:
    """Replace a command's `**settings` by one option per field, so that the CLI and Python share one definition.

    Args:
        *settings_classes: The classes whose fields become options. A field's alias is a second spelling.
        authors_fields: Further fields to list in the panel of the authors' checkpoints.

    Returns:
        A decorator for a function whose last parameter is `**settings`.
    """
    fields = {name: field for settings in settings_classes for name, field in settings.model_fields.items()}
    options = [
        _make_option(name, field, AUTHORS_PANEL if name in authors_fields else get_field_panel(name))
        for name, field in fields.items()
    ]

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        *declared_parameters, _ = signature.parameters.values()
        command.__signature__ = signature.replace(parameters=[*declared_parameters, *options])  # type: ignore[attr-defined]
        return command

    return decorate


def select_given_values(context: Context, values: Mapping[str, Any]) -> dict[str, Any]:
    """Select the `values`, by parameter name, that the user has set for the command of `context` in any way."""
    sources = {name: context.get_parameter_source(name) for name in values}
    return {name: values[name] for name, source in sources.items() if source and source.name != "DEFAULT"}


def _make_option(name: str, field: FieldInfo, panel: str) -> inspect.Parameter:
    # Without explicit flags, Typer derives them from the name, and adds the `--no-` form of a Boolean.
    flags = [f"--{spelling.replace('_', '-')}" for spelling in (name, field.alias)] if field.alias else []
    option = Option(field.default, *flags, help=field.description, rich_help_panel=panel)
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=field.annotation)
