"""`--config`, `DEVIT_*` variables, `--json` and shell completion, for every command."""

import os
import re

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from devit_model.errors import UserError
from jobs.cli import app
from jobs.cli.configuration import list_commands

ROOT_COMMAND = get_command(app)
COMMANDS = dict(list_commands(ROOT_COMMAND))


@pytest.fixture(autouse=True)
def isolate_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("DEVIT_")]:
        monkeypatch.delenv(name)


def parse_options(command_name, arguments="", config=None):
    """Return the parameters that the command would run with, given `arguments` and a file that holds `config`."""
    if config is not None:
        with open("devit.toml", "wb") as file:
            file.write(config.encode() if isinstance(config, str) else config)
        arguments += " --config devit.toml"
    parent = ROOT_COMMAND.context_class(ROOT_COMMAND)
    return COMMANDS[command_name].make_context(command_name, arguments.split(), parent).params


def test_precedence_is_command_line_then_variables_then_the_file(monkeypatch):
    config = "workers = 1\nout = 'labels'\nimages = 'photos'\n"
    assert parse_options("label", config=config)["workers"] == 1
    config += "[label]\nworkers = 2\n"
    assert parse_options("label", config=config)["workers"] == 2
    monkeypatch.setenv("DEVIT_WORKERS", "3")
    assert parse_options("label", config=config)["workers"] == 3
    monkeypatch.setenv("DEVIT_LABEL_WORKERS", "4")
    assert parse_options("label", config=config)["workers"] == 4
    assert parse_options("label", "--workers 5", config)["workers"] == 5
    assert parse_options("status", config=config)["output_directory"] == "labels"


def test_keys_are_the_flags_and_a_flag_can_be_negated_on_the_command_line(monkeypatch):
    monkeypatch.setenv("DEVIT_JSON", "true")
    config = "[label]\nmax_error_rate = 0.1\nturns = 2\nprune = true\nkeep-going = true\nbank = 'a b'"
    options = parse_options("label", "in --out out --no-prune", config)
    expected = {"max_error_rate": 0.1, "tta": 2, "prune": False, "keep_going": True, "as_json": True}
    assert options.items() >= expected.items()
    assert list(options["bank"]) == ["a b"]


@pytest.mark.parametrize("table", ["bank.build", '"bank build"'])
def test_nested_command_takes_a_list_of_arguments(table):
    config = f"[{table}]\nexamples = ['a', 'b']\nout = 'bank'"
    assert list(parse_options("bank build", config=config)["examples"]) == ["a", "b"]
    assert list(parse_options("bank build", "c", config)["examples"]) == ["c"]


@pytest.mark.parametrize(("text", "expected"), [("my bank.pth", ["my bank.pth"]), ('["a", "b"]', ["a", "b"])])
def test_variable_of_a_repeatable_option_is_one_value_or_a_json_array(monkeypatch, text, expected):
    monkeypatch.setenv("DEVIT_BANK", text)
    assert list(parse_options("label", "in --out out")["bank"]) == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_file_from_a_windows_editor_is_found_through_the_variable(tmp_path, monkeypatch, encoding):
    (tmp_path / "a.toml").write_bytes("[status]\r\nout = 'étiquettes'\r\n".encode(encoding))
    monkeypatch.setenv("DEVIT_CONFIG", "a.toml")
    assert parse_options("status")["output_directory"] == "étiquettes"


def test_service_link_of_kubernetes_is_not_an_option(monkeypatch):
    monkeypatch.setenv("DEVIT_SERVE_PORT", "tcp://127.0.0.1:80")
    assert parse_options("serve")["port"] == 8000


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("[label]\nwokers = 2", "[label] wokers: no such option; did you mean workers?"),
        ("[export]\nworkers = 2", "[export] workers: no such option"),
        ("[lable]\nworkers = 2", "[lable] is not a command; did you mean label?"),
        ("[label]\nworkers = 'many'", "devit.toml: [label] workers: "),
        ("device = 'tpu'", "devit.toml: device: "),
        ("keep-going = true\nkeep_going = false", "keep_going: is set twice"),
        ("workers: 2", "not valid TOML"),
        (b"out = '\xe9'", "not valid TOML in UTF-8"),
        pytest.param("#" * 2**21, "larger than 1 MiB", id="large"),
    ],
)
def test_mistake_in_the_file_is_named(config, message):
    with pytest.raises(UserError, match=re.escape(message)):
        parse_options("label", "in --out out", config)


def test_invalid_variable_is_named(monkeypatch):
    monkeypatch.setenv("DEVIT_PRUNE", "perhaps")
    with pytest.raises(UserError, match=r"^DEVIT_PRUNE: "):
        parse_options("label", "in --out out")


@pytest.mark.parametrize("command_name", COMMANDS)
def test_every_command_has_the_shared_options_and_none_of_a_reserved_variable(command_name):
    flags = {flag for parameter in COMMANDS[command_name].params for flag in parameter.opts}
    assert {"--config", "--json"} <= flags
    assert not flags & {"--token", "--weights", "--reference"}


@pytest.mark.parametrize(
    ("words", "expected"),
    [("devit lab", "label"), ("devit label --max-e", "--max-error-rate"), ("devit label --device cu", "cuda")],
)
def test_shell_completes_commands_options_and_choices(words, expected):
    variables = {"_DEVIT_COMPLETE": "complete_bash", "COMP_WORDS": words, "COMP_CWORD": str(words.count(" "))}
    assert CliRunner().invoke(app, env=variables, prog_name="devit").stdout.split() == [expected]
