"""Give every command `--config FILE` and `DEVIT_*` variables, which supply the options that the command line omits."""

import difflib
import json
import logging
import os
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any, NamedTuple

import typer

from devit_model.errors import UserError
from jobs.cli.help_panels import PanelCommand
from prototypes.storage import StoragePath

logger = logging.getLogger("devit")

_VARIABLE_PREFIX = "DEVIT_"
_SHARED_TABLE = ""  # The keys before the first table. They apply to every command that has such an option.
_MAX_FILE_BYTES = 2**20
# Kubernetes sets SERVICE_PORT=tcp://… in every pod, so a service named `devit` would otherwise set `--port`.
_SERVICE_LINK_PREFIX = "tcp://"
_USED_VARIABLES_KEY = "devit.variables"  # In `Context.meta`: the variable that supplies each parameter.


class _Setting(NamedTuple):
    value: Any
    origin: str  # The variable, or the file and the key.


type _Tables = dict[str, dict[str, _Setting]]  # By command name, such as "bank build", and then by key.


class ConfigurableCommand(PanelCommand):
    """A command whose parameters come from the command line, or else a variable, or else the `--config` file."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.params.append(_make_config_option())

    def invoke(self, ctx: Any) -> Any:
        """Log the variables that take effect, since a forgotten one is hard to find, and run the context `ctx`."""
        variables = [
            variable
            for name, variable in ctx.meta.get(_USED_VARIABLES_KEY, {}).items()
            if ctx.get_parameter_source(name).name == "DEFAULT_MAP"
        ]
        if variables:
            logger.warning(f"Options from the environment: {', '.join(variables)}")
        return super().invoke(ctx)


def list_commands(command: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the full name and the object of each runnable command in `command`, whose own name is `name`."""
    if not hasattr(command, "commands"):
        yield name, command
        return
    for child_name, child in command.commands.items():
        yield from list_commands(child, f"{name} {child_name}".strip())


def _make_config_option() -> Any:
    """Typer creates options only from the signature of a function."""
    application = typer.Typer(add_completion=False)
    option = typer.Option(
        metavar="FILE",
        envvar=f"{_VARIABLE_PREFIX}CONFIG",
        help="A TOML file of options. DEVIT_OPTION_NAME sets an option too.",
        callback=_load_defaults,
        is_eager=True,
        expose_value=False,
    )

    @application.command()
    def declare_option(config: Annotated[str | None, option] = None) -> None:
        pass

    return typer.main.get_command(application).params[0]


def _load_defaults(context: typer.Context, url: str | None) -> None:
    """Set the defaults of `context` from the environment, and from the file `url` if it is given."""
    if context.resilient_parsing:  # Shell completion must not wait for a store.
        return
    commands = dict(list_commands(context.find_root().command))
    command_name = next(name for name, command in commands.items() if command is context.command)
    tables = _read_tables(StoragePath.from_url(url), commands) if url else {}
    context.default_map = {}
    context.meta[_USED_VARIABLES_KEY] = {}
    for parameter in context.command.params:
        scoped_keys = [(table, key) for table in (command_name, _SHARED_TABLE) for key in _list_keys(parameter)]
        is_repeatable = parameter.multiple or parameter.nargs != 1
        setting = next(filter(None, (_read_variable(table, key, is_repeatable) for table, key in scoped_keys)), None)
        if setting:
            context.meta[_USED_VARIABLES_KEY][parameter.name] = setting.origin
        else:
            setting = next(filter(None, (tables.get(table, {}).get(key) for table, key in scoped_keys)), None)
        if setting:
            value = [setting.value] if is_repeatable and not isinstance(setting.value, list) else setting.value
            try:
                parameter.process_value(context, value)
            except typer.BadParameter as error:
                raise UserError(f"{setting.origin}: {error.message or 'needs a value'}") from error
            context.default_map[parameter.name] = value


def _list_keys(parameter: Any) -> list[str]:
    """List the names of a parameter as `--help` shows them, in lowercase and without the leading hyphens."""
    if not parameter.expose_value:
        return []
    if parameter.param_type_name == "argument":
        return [_normalize_key((parameter.metavar or parameter.name).lower())]
    return [flag.removeprefix("--") for flag in parameter.opts if flag.startswith("--")]


def _normalize_key(key: str) -> str:
    return key.replace("_", "-")


def _read_variable(command_name: str, key: str, is_repeatable: bool) -> _Setting | None:
    """Read `DEVIT_COMMAND_KEY`. The value of a repeatable option is one item, or a JSON array of strings."""
    variable = _VARIABLE_PREFIX + "_".join(f"{command_name} {key}".upper().replace("-", " ").split())
    text = os.environ.get(variable)
    if not text or text.startswith(_SERVICE_LINK_PREFIX):
        return None
    if not (is_repeatable and text.startswith("[") and text.endswith("]")):
        return _Setting(text, variable)
    try:
        return _Setting(json.loads(text), variable)
    except ValueError as error:
        raise UserError(f'{variable}: not a JSON array such as ["a", "b"]: {error}') from error


def _read_tables(file: StoragePath, commands: Mapping[str, Any]) -> _Tables:
    """Read a configuration file, and check every table and key in it against `commands`, by name."""
    content = file.read(0, _MAX_FILE_BYTES + 1)
    if len(content) > _MAX_FILE_BYTES:
        raise UserError(f"{file}: larger than {_MAX_FILE_BYTES // 2**20} MiB, so it is not a configuration file")
    try:
        document = tomllib.loads(content.decode(json.detect_encoding(content)))  # It recognizes byte order marks.
    except (ValueError, RecursionError) as error:
        raise UserError(f"{file}: not valid TOML in UTF-8: {error}") from error
    known_keys = {
        name: {key for parameter in command.params for key in _list_keys(parameter)}
        for name, command in commands.items()
    }
    known_keys[_SHARED_TABLE] = set().union(*known_keys.values())
    tables: _Tables = {}
    for table, key, value in _flatten_tables(document):
        if table not in known_keys:
            raise UserError(f"{file}: [{table}] is not a command{_suggest_name(table, known_keys)}")
        origin = f"{file}: [{table}] {key}" if table else f"{file}: {key}"
        key = _normalize_key(key)
        if key not in known_keys[table]:
            raise UserError(f"{origin}: no such option{_suggest_name(key, known_keys[table])}")
        if key in tables.setdefault(table, {}):
            raise UserError(f"{origin}: is set twice")
        tables[table][key] = _Setting(value, origin)
    return tables


def _flatten_tables(document: Mapping[str, Any], table: str = _SHARED_TABLE) -> Iterator[tuple[str, str, Any]]:
    """Yield each table name, key and value. `[bank.build]` and `["bank build"]` have the same name."""
    for key, value in document.items():
        if isinstance(value, dict):
            yield from _flatten_tables(value, f"{table} {key}".strip())
        else:
            yield table, key, value


def _suggest_name(name: str, known_names: Iterable[str]) -> str:
    matches = difflib.get_close_matches(name, known_names, n=1)
    return f"; did you mean {matches[0]}?" if matches else ""
