import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from tests.tools import ROOT


def list_imported_packages(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.partition(".")[0]


def test_source_imports_only_runtime_dependencies():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    packages = settings["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    paths = [path for package in packages for path in (ROOT / package).rglob("*.py")]
    imported = {name for path in paths for name in list_imported_packages(path)}
    declared = {Requirement(text).name for text in settings["project"]["dependencies"]}
    providers = {name: set(map(canonicalize_name, names)) for name, names in packages_distributions().items()}
    external = imported - {*packages, *sys.stdlib_module_names}
    missing = {name for name in external if not providers.get(name, set()) & declared}
    assert missing == {"supervision", "azure", "onnx", "rasterio"}  # For `Detections.to_supervision`, and from extras.


def test_each_minimum_version_is_the_locked_and_tested_release():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    locked = dict(re.findall(r"^([\w-]+)==(\S+)", (ROOT / "requirements.lock").read_text(), re.M))
    for requirement in map(Requirement, project["dependencies"] + project["optional-dependencies"]["dev"]):
        (minimum,) = requirement.specifier
        assert f"{locked[requirement.name]}.".startswith(f"{minimum.version}."), requirement


def test_lock_file_names_no_host():
    assert "://" not in (ROOT / "requirements.lock").read_text()


def test_required_python_is_the_one_that_the_setup_selects():
    required = SpecifierSet(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["requires-python"])
    selected = (ROOT / ".python-version").read_text().strip()
    assert list(required.filter(["3.13", "3.14", "3.15"])) == [selected]
    assert f"FROM python:{selected}-" in (ROOT / "cluster/Dockerfile").read_text()
