"""Running a study's command again mends a damaged file, and trains only what was lost."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from conftest import TINY

import ltmed
from ltmed.train.engine import Engine

pytestmark = pytest.mark.usefixtures("without_report_page")

METHODS = "erm,crt,focal"


@pytest.fixture(scope="module")
def finished(data, tmp_path_factory):
    return ltmed.compare(data, METHODS, 1, out=tmp_path_factory.mktemp("finished"), **TINY)


@pytest.fixture
def trained(finished, monkeypatch):
    shutil.copytree(finished.folder, "study")
    stages, run = [], Engine.run
    monkeypatch.setattr(Engine, "run", lambda self, stage, *rest: stages.append(stage) or run(self, stage, *rest))
    return stages


def cut_short(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[-1] ^= 1
    file.write_bytes(content)


def assert_repaired(data, finished):
    repaired = ltmed.compare(data, METHODS, 1, out="study", **TINY)
    for method in METHODS.split(","):
        assert np.array_equal(repaired.predictions(method)["test_logits"], finished.predictions(method)["test_logits"])
    for name in ("split.csv", "study.json", "comparison.csv", "model/model.safetensors", "runs/crt/seed-0/history.csv"):
        assert Path("study", name).read_bytes() == (finished.folder / name).read_bytes()
    assert ltmed.load_model("study").classes == finished.classes


@pytest.mark.parametrize("damage", [cut_short, Path.unlink])
def test_every_file_outside_the_stages_is_written_again_without_training(damage, data, finished, trained):
    for file in list(Path("study").rglob("*.*")):
        if "stages" not in file.parts and file.name not in (".lock", ".study-copy.json"):
            damage(file)
    assert_repaired(data, finished)
    assert not trained


@pytest.mark.parametrize(
    ("position", "name", "damage", "again"),
    [(0, "backbone.safetensors", flip_a_bit, ["network", "head"]), (1, "stage.json", cut_short, ["head"])],
)
def test_a_damaged_stage_trains_again_with_those_after_it(position, name, damage, again, data, finished, trained):
    damage(Path("study/stages", finished.runs["crt", 0]["stage_keys"][position], name))
    assert_repaired(data, finished)
    assert [stage.trains for stage in trained] == again


def test_a_damaged_snapshot_starts_its_stage_again(data, finished, trained):
    shutil.rmtree(stage := Path("study/stages", finished.runs["focal", 0]["stage_keys"][0]))
    stage.with_suffix(".epoch").write_bytes(b"half")
    assert_repaired(data, finished)
    assert len(trained) == 1


def test_an_unreadable_neighbour_is_left_alone(data):
    (neighbour := Path("ltmed-studies/blobs")).mkdir(parents=True)
    (neighbour / "study.json").write_text("{")
    assert ltmed.compare(data, "erm", 1, **TINY).folder.name == "blobs-2"
    assert (neighbour / "study.json").read_text() == "{"
