"""The command line: the demo, exit statuses, help and second spellings."""

import json
import os
import re
import subprocess
import sys

import pytest
from PIL import Image
from typer.main import get_command
from typer.testing import CliRunner

import devit
from jobs.cli import app, main
from jobs.demo import read_sample_image
from tests.tools import run_devit, write_files

MODEL_COMMANDS = ["demo", "bank build", "label", "eval", "serve", "bench", "train"]


def get_help(command_name):
    result = CliRunner().invoke(app, [*command_name.split(), "--help"])
    assert result.exit_code == 0
    return result.stdout


@pytest.mark.slow
def test_demo_draws_images_and_other_commands_read_its_files(tmp_path):
    result = run_devit("demo", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert all(re.fullmatch(r"\S+ [\w ]+: \d+/\d+(, .+)?", line) for line in result.stderr.splitlines()), result.stderr
    directory = tmp_path / "devit-demo"
    paths = [line.strip() for line in result.stdout.splitlines()[1:]]
    assert len(paths) == 4
    assert all(path.startswith(str(directory)) for path in paths)
    red, green, _ = Image.open(paths[0]).split()
    assert red.tobytes() != green.tobytes()  # The coins are gray, and their boxes are not.

    description = json.loads(run_devit("bank", "show", directory / "bank.safetensors", "--json").stdout)
    assert description["classes"][0].keys() == {"name", "examples", "threshold", "precision", "recall"}
    coco_path = tmp_path / "coco.json"
    assert run_devit("export", directory / "labels", "--format", "coco", "--to", coco_path).returncode == 0
    assert json.loads(run_devit("eval", directory / "labels", "--truth", coco_path, "--json").stdout)["f1"] == 1
    assert "wheel" in run_devit("eval", directory / "labels", "--ground-truth", coco_path).stdout


@pytest.mark.parametrize(
    ("arguments", "expected_cause"),
    [
        ("label absent --bank {bank} --out out", "absent: no such file or"),
        ("label notes --bank {bank} --out out", "notes: (holds|contains) no images"),
        ("label images --bank notes/a.txt --out out", "not a devit bank"),
        ("label images --bank absent --out out", "absent: no such file or"),
        ("label images --out out", "(give|pass) --bank"),
        ("label images --bank {bank} --model devit-xxl --out out", "devit-xxl: no such model"),
        ("label images --bank {bank} --device cpu --gpus 1 --out out", "--device cpu contradicts"),
        ("bank build notes --out new", "(holds|contains) no annotation"),
        ("bank build notes --out new --target-recall 2", "target_recall"),
        ("bank show {bank} --draw seen", "--examples with --draw"),
        ("bank show notes", "is a (folder|directory)"),
        ("eval notes --truth notes", "(holds|contains) no run.json"),
    ],
)
def test_user_error_prints_one_line_and_exits_with_2(bank, tmp_path, monkeypatch, capsys, arguments, expected_cause):
    write_files(tmp_path, {"notes/a.txt": b"some text", "images/a.png": read_sample_image("coins.png")})
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["devit", *arguments.format(bank=bank).split()])
    for process_wide_setup in ("signal.signal", "gc.freeze", "jobs.cli.application.configure_logging"):
        monkeypatch.setattr(process_wide_setup, lambda *_: None)
    with pytest.raises(SystemExit, match=r"^2$"):
        main()
    stdout, stderr = capsys.readouterr()
    assert (stdout, len(stderr.splitlines())) == ("", 1), stderr
    assert re.search(expected_cause, stderr)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_unavailable_pretrained_network_prints_one_line_and_exits_with_2(examples, tmp_path):
    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    result = run_devit("bank", "build", examples, "--out", tmp_path / "bank", env=environment)
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1), result.stderr
    assert "facebook/dinov2-small" in result.stderr
    assert "DEVIT_WEIGHTS" in result.stderr


@pytest.mark.slow
def test_help_imports_neither_torch_nor_ray():
    code = "import sys, jobs.cli; print({'torch', 'ray'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_version_option_prints_the_package_version():
    assert CliRunner().invoke(app, ["--version"]).stdout == f"devit {devit.__version__}\n"


@pytest.mark.parametrize("command_name", MODEL_COMMANDS)
def test_command_that_runs_a_model_has_the_device_option(command_name):
    assert "--device <auto|cpu|cuda|mps>" in get_help(command_name)


def test_help_lists_common_options_first_and_flags_without_values():
    text = get_help("label")
    panels = re.findall(r"^(\S.*):$", text, re.M)
    assert panels[:2] == ["Arguments", "Options"]
    assert panels[-2:] == ["The DE-ViT authors' checkpoints", "Ablations"]
    assert "--tta, --turns" in text
    assert "<bool>" not in text


@pytest.mark.parametrize(("tta_flag", "timeout_flag"), [("--tta", "--retry-timeout"), ("--turns", "--patience")])
def test_both_spellings_of_an_option_set_the_same_field(tta_flag, timeout_flag):
    command = get_command(app).commands["label"]
    parameters = command.make_context("label", ["in", "--out", "out", tta_flag, "2", timeout_flag, "5"]).params
    assert (parameters["tta"], parameters["retry_timeout"]) == (2, 5)
