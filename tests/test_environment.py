"""The install is the tested one, and ltmed behaves the same in every process."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
import warnings
from pathlib import Path

import pytest
from conftest import REPOSITORY, TINY
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import ltmed

pytestmark = pytest.mark.usefixtures("without_report_page")

PROJECT = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
PYTHON = (REPOSITORY / ".python-version").read_text().strip()


def test_the_versions_agree():
    assert PROJECT["version"] == ltmed.__version__
    assert PROJECT["requires-python"] == f">={PYTHON}"


def test_the_constraints_pin_every_dependency_within_its_bounds():
    lines = (REPOSITORY / "constraints.txt").read_text().splitlines()[1:]
    assert all(re.fullmatch(r"[\w.-]+==[\w.]+", line) for line in lines)
    pins = {canonicalize_name(name): version for name, version in (line.split("==") for line in lines)}
    extras = [line for name, extra in PROJECT["optional-dependencies"].items() if name != "browser" for line in extra]
    for requirement in map(Requirement, PROJECT["dependencies"] + extras):
        assert requirement.name == "ltmed" or pins[canonicalize_name(requirement.name)] in requirement.specifier


@pytest.mark.parametrize("category", [DeprecationWarning, FutureWarning, UserWarning])
def test_a_deprecated_call_fails_a_test(category):
    with pytest.raises(category):
        warnings.warn("This argument is deprecated.", category, stacklevel=1)


def make(*arguments):
    for name in ("Makefile", ".python-version"):
        shutil.copy(REPOSITORY / name, name)
    return subprocess.run(["make", ".venv/pyvenv.cfg", *arguments], capture_output=True, text=True)


def test_make_says_how_to_get_a_missing_python():
    result = make("PYTHON=no-such-python")
    assert result.returncode and f"uv python install {PYTHON}" in result.stdout


@pytest.mark.parametrize("is_that_version", [False, True])
def test_make_rebuilds_an_environment_of_another_python(is_that_version):
    Path(".venv/bin").mkdir(parents=True)
    Path(".venv/pyvenv.cfg").touch()
    Path(".venv/bin/python").symlink_to(shutil.which("true" if is_that_version else "false"))
    assert ("venv --clear" in make("--dry-run").stdout) != is_that_version


@pytest.mark.parametrize("module", ["ltmed.callbacks", "ltmed.train.learner"])
def test_the_users_start_method_stays(module):
    code = f"import multiprocessing as m; m.set_start_method('spawn'); import {module}; print(m.get_start_method())"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.strip() == "spawn"


OWN_PARTS = """
from dataclasses import dataclass, field
from functools import partial
KINDS = {{"a", "b", "c", "d", {member!r}}}
@dataclass
class Options:
    power: float = {power}
    names: list = field(default_factory=list)
class Mine:
    scale: float = {scale}
    rounded = partial(round, ndigits=2)
    @property
    def offset(self) -> float:
        return {offset}
    def __call__(self, kind: str) -> float:
        return (kind in {{"p", "q", "r", "s", {constant!r}}}) + (kind in KINDS) + Options().power
"""
VALUES = {"member": "e", "power": 1.0, "scale": 2.0, "offset": 0.0, "constant": "t"}
KEY = """
import runpy
from ltmed import Part, Stage
from ltmed.study.keys import stage_key
print(stage_key("", Stage(loss=Part(runpy.run_path("mine.py", run_name="__main__")["Mine"])), 0))
"""


def key_here(capsys, **values):
    Path("mine.py").write_text(OWN_PARTS.format(**VALUES | values))
    exec(KEY, {})
    return capsys.readouterr().out


def test_the_key_of_a_users_part_is_the_same_in_every_process(capsys):
    key = key_here(capsys)
    environment = os.environ | {"PYTHONHASHSEED": "1"}
    assert subprocess.run([sys.executable, "-c", KEY], capture_output=True, text=True, env=environment).stdout == key


def test_the_key_of_a_users_part_follows_each_of_its_values(capsys):
    changed = {key_here(capsys, **{name: value * 2 or 0.25}) for name, value in VALUES.items()}
    assert len(changed | {key_here(capsys)}) == len(VALUES) + 1


def test_the_message_says_when_python_has_changed(data, capsys):
    study = ltmed.compare(data, "erm", 1, out="study", **TINY)
    record = Path("study/runs/erm/seed-0/settings.json")
    record.write_text(json.dumps(study.runs["erm", 0] | {"python_version": "3.11", "stage_keys": ["old"]}))
    ltmed.compare(data, "erm", 1, out="study", **TINY)
    assert "Python has changed from 3.11 to" in capsys.readouterr().err
