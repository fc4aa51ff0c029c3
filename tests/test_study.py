"""Sharing, resuming, protecting and reporting a study."""

import json
import re
import runpy
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import ModuleType
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import TINY, blobs, write_folder
from filelock import FileLock

import ltmed
from ltmed import LtmedError, Part, Recipe, Stage
from ltmed.losses.cross_entropy import CrossEntropy
from ltmed.methods.registry import METHODS
from ltmed.report.plots import confusion_percent, plot_confusion, plot_counts
from ltmed.study.keys import stage_key
from ltmed.train.engine import Engine


@pytest.fixture
def trained(monkeypatch):
    """The stages that get computed."""
    stages, run = [], Engine.run
    monkeypatch.setattr(Engine, "run", lambda self, stage, *rest: stages.append(stage) or run(self, stage, *rest))
    return stages


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_the_folder_holds_what_is_promised(study, data):
    results = pd.read_csv(study.folder / "results.csv")
    assert list(results.columns[:6]) == ["method", "seed", "head", "medium", "tail", "avg"] and len(results) == 28
    np.testing.assert_allclose(results["avg"], results[["head", "medium", "tail"]].mean(axis=1), atol=1e-3)
    split = pd.read_csv(study.folder / "split.csv")
    assert list(split.columns) == ["image", "label", "group", "split"] and len(split) == 160
    assert "'=1+1" in set(split["label"])
    assert len(list((study.folder / "stages").iterdir())) == 2 * 15


def test_the_winner_is_chosen_on_validation(study):
    means = study.results.groupby("method")["val_avg"].mean()
    description = ltmed.load_model(study.folder / "model").description
    assert means[study.winner] == means.max() and description["method"] == study.winner
    runs = study.results[study.results["method"] == study.winner].set_index("seed")
    assert runs.loc[description["seed"], "val_avg"] == runs["val_avg"].max()


def test_test_labels_change_no_choice():
    images, labels = blobs([60, 30, 18])
    outcomes = []
    for name, test_labels in [("true", labels[2::3]), ("false", labels[2::3][::-1])]:
        arrays = {"train_labels": labels[::3], "val_labels": labels[1::3], "test_labels": test_labels}
        np.savez(name, train_images=images[::3], val_images=images[1::3], test_images=images[2::3], **arrays)
        study = ltmed.compare(f"{name}.npz", "erm,crt,focal", 1, **TINY)
        outcomes.append((list(study.ranking.index), (study.folder / "model/model.safetensors").read_bytes()))
    assert outcomes[0] == outcomes[1]


def test_a_study_grows_without_repeating_a_stage(data, trained):
    ltmed.compare(data, "erm", 1, out="study", **TINY)
    ltmed.compare(data, "erm,crt,lws", 1, out="study", **TINY)
    ltmed.compare(data, "erm,crt,lws", 1, out="study", **TINY)
    assert [stage.trains for stage in trained] == ["network", "head", "head"]


def test_default_folders_never_clash_and_share_stages(data, trained):
    first, second = (ltmed.compare(data, method, 1, **TINY) for method in ("erm", "ncm"))
    ltmed.fit(data, "ncm", **TINY)
    assert (first.folder.name, second.folder.name) == ("blobs", "blobs-2") and len(trained) == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"epochs": 2}, "epochs 3, not 2"),
        ({"seeds": 1}, "seeds"),
        ({"methods": "erm"}, "the method gcl"),
        ({"data": "phantom"}, "other images"),
    ],
)
def test_another_study_is_never_overwritten(change, message, study, data):
    before = contents(study.folder)
    with pytest.raises(LtmedError, match=message):
        ltmed.compare(**{"data": data, "methods": "core", "seeds": 2, "out": study.folder} | TINY | change)
    assert contents(study.folder) == before


def test_a_users_folder_is_never_written_to(data):
    Path("mine").mkdir()
    Path("mine/results.csv").write_text("precious")
    with pytest.raises(LtmedError, match="not a study"):
        ltmed.compare(data, "erm", 1, out="mine", **TINY)
    assert contents("mine") == {Path("mine/results.csv"): b"precious"}


def test_one_process_at_a_time(data):
    Path("study").mkdir()
    with FileLock("study/.lock"), pytest.raises(LtmedError, match="Another process"):
        ltmed.compare(data, "erm", 1, out="study", **TINY)


def test_a_killed_study_resumes_to_the_same_results(archive, study, data, trained):
    flags = [f"--{name}={value}" for name, value in TINY.items() if name != "progress"]
    command = [
        Path(sys.executable).with_name("ltmed"),
        "compare",
        archive,
        "--methods=core",
        "--seeds=2",
        "--out=killed",
    ]
    with subprocess.Popen([*command, *flags], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and len(list(Path("killed/stages").glob("[!.]*/stage.json"))) < 16:
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    with pytest.raises(LtmedError, match="not finished"):
        ltmed.load_study("killed")

    resumed = ltmed.compare(data, "core", 2, out="killed", **TINY)
    assert 0 < len(trained) <= 14
    for run in study.runs:
        assert np.array_equal(resumed.predictions(*run)["test_logits"], study.predictions(*run)["test_logits"])


class Exploding(CrossEntropy):
    def per_sample(self, logits, targets):
        return super().per_sample(logits, targets) / 0


def test_a_non_finite_loss_stops_only_its_run(data, trained):
    first = Stage(loss=Part(Exploding))
    methods = [Recipe("bad", (first,)), Recipe("bad_too", (first, METHODS["crt"].stages[1])), "erm"]
    study = ltmed.compare(data, methods, 1, out="study", **TINY)
    results = pd.read_csv("study/results.csv").set_index("method")
    assert "inf at step 1 of epoch 1" in results.loc["bad_too", "error"] and np.isnan(results.loc["bad", "avg"])
    assert study.winner == "erm" and len(trained) == 2 and "bad, seed 0, failed" in study.report
    with pytest.raises(LtmedError, match="Every run failed"):
        ltmed.compare(data, methods[0], 1, out="again", **TINY)
    # With nothing finished there, the folder may be used with other settings.
    assert ltmed.compare(data, "erm", 1, out="again", **TINY).winner == "erm"


LOSS_FILE = """
from torch import nn
SCALE = {scale}
def helper(logits):
    return logits * SCALE + {offset}
class Mine(nn.Module):
    def forward(self, logits, targets):
        return nn.functional.cross_entropy(helper(logits), targets, reduction="none")
"""


def test_editing_a_loss_or_what_it_uses_changes_its_key():
    def key(name, **values):
        Path(name).write_text(LOSS_FILE.format(**values))
        namespace = {"__name__": "__main__"}
        exec(compile(Path(name).read_text(), str(Path(name).resolve()), "exec"), namespace)
        return stage_key("", Stage(loss=Part(namespace["Mine"])), 0)

    same = {key(name, scale=1, offset=0) for name in ("a.py", "b.py")}
    assert len(same) == 1
    assert len(same | {key("c.py", scale=2, offset=0), key("d.py", scale=1, offset=1)}) == 3


def test_a_loss_without_source_is_never_reused():
    namespace = {"__name__": "__main__"}
    exec(LOSS_FILE.format(scale=1, offset=0), namespace)
    stage = Stage(loss=Part(namespace["Mine"]))
    assert stage_key("", stage, 0) != stage_key("", stage, 0)


def test_a_model_loads_without_its_loss_and_without_fastai(data):
    Path("mine.py").write_text(LOSS_FILE.format(scale=1, offset=0))
    model = ltmed.fit(data, Recipe("mine", (Stage(loss=Part(runpy.run_path("mine.py")["Mine"])),)), **TINY)
    model.save("model")
    Path("mine.py").unlink()
    code = """import sys, numpy, ltmed
print(ltmed.load_model("model").predict(numpy.zeros((16, 16), "uint8"))["common"][0])
assert "fastai" not in sys.modules"""
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert float(printed) == pytest.approx(model.predict(np.zeros((16, 16), np.uint8))["common"][0])


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        (Stage(loss=Part("focal", gama=1)), "Did you mean 'gamma'"),
        (Stage(loss=Part("ldam", scale=10.0), head=Part("cosine")), "cosine head of its scale"),
        (Stage(loss=Part(torch.nn.CrossEntropyLoss)), "one value per image"),
    ],
)
def test_a_bad_recipe_is_refused_before_any_training(stage, message, data, trained):
    with pytest.raises(LtmedError, match=message):
        ltmed.compare(data, ["erm", Recipe("bad", (stage,))], out="study", **TINY)
    assert not trained and not Path("study").exists()


def test_training_leaves_the_users_random_state_alone(data):
    state = torch.get_rng_state()
    ltmed.fit(data, "mislas", **TINY)
    assert torch.equal(state, torch.get_rng_state())


def test_a_class_without_test_images_is_not_measured(tmp_path):
    root = write_folder(tmp_path / "scans", {"a": 30, "b": 10, "lonely": 1}, shape=(12, 20))
    (root / "a/patient-4711.txt").touch()
    study = ltmed.compare(root, "erm", 1, **TINY)
    (row,) = pd.read_csv(study.folder / "results.csv").itertuples()
    assert np.isnan(row.tail) and row.avg == pytest.approx((row.head + row.medium) / 2, abs=1e-3)
    assert study.table().loc["erm", "tail"] == "not measured" and np.isnan(study.recalls().loc["erm", "lonely"])
    for name in ("report.html", "model/model.json"):
        assert "patient-4711" not in (study.folder / name).read_text()
    # Files take the same path into the network as they did in training.
    held_out = pd.read_csv(study.folder / "split.csv").query("split == 'test'")["image"]
    chances = study.model().predict([root / name for name in held_out], raw=True)[study.classes]
    np.testing.assert_allclose(chances, torch.tensor(study.predictions("erm")["test_logits"]).softmax(1), atol=1e-4)


def test_the_report_is_self_contained_and_keeps_names_as_text(study):
    page = (study.folder / "report.html").read_text()
    assert "<b>rare" not in page and "&lt;b&gt;rare" in page
    assert set(re.findall(r'(?:src|href)="([^,"]*)', page)) == {"data:image/png;base64"}
    assert study._repr_html_() in page
    assert [label.get_text() for label in plot_counts(study).axes[0].get_xticklabels()] == [
        "common",
        "=1+1",
        "$x_$",
        "<b>rare</b>",
    ]


def test_the_confusion_diagonal_is_the_recall(study):
    classes, matrix = confusion_percent(study, "erm")
    np.testing.assert_allclose(matrix.diagonal(), study.recalls().loc["erm"].to_numpy()[classes])
    np.testing.assert_allclose(matrix.sum(1), 100)


def test_a_moved_study_opens_whole(study):
    shutil.copytree(study.folder, "moved")
    moved = ltmed.load_study("moved")
    pd.testing.assert_frame_equal(moved.results, study.results)
    assert moved.model("gcl").classes == study.classes


def test_damaged_foreign_and_newer_models_are_refused(study):
    model = study.model()
    folder = model.save("model")
    description = json.loads((folder / "model.json").read_text())
    (folder / "model.safetensors").write_bytes(b"half")
    with pytest.raises(LtmedError, match="damaged"):
        ltmed.load_model(folder)
    (folder / "model.json").write_text(json.dumps(description | {"format_version": 99}))
    with pytest.raises(LtmedError, match="Upgrade ltmed"):
        ltmed.load_model(folder)
    (folder / "model.json").unlink()
    with pytest.raises(LtmedError, match="did not write"):
        model.save(folder)


def test_a_key_follows_the_loaded_code_and_module_attributes():
    def key():
        return stage_key("", Stage(loss=Part(namespace["Mine"])), 0)

    def load():
        exec(compile(file.read_text(), str(file), "exec"), namespace)

    constants = ModuleType("constants")
    constants.OFFSET = 0
    file, namespace = Path("mine.py").resolve(), {"__name__": "__main__", "constants": constants}
    file.write_text(LOSS_FILE.format(scale=1, offset="constants.OFFSET + 1"))
    load()
    file.write_text(LOSS_FILE.format(scale=1, offset="constants.OFFSET + 22"))
    edited_but_not_loaded = key()
    load()
    loaded = key()
    assert loaded == key() != edited_but_not_loaded
    constants.OFFSET = 3
    assert key() != loaded


def test_options_are_described_alike_in_every_process():
    assert Part("tau_norm", tau=np.int64(1), helper=blobs).describe()["options"] == {
        "tau": 1,
        "helper": "<function blobs>",
    }


def test_an_interrupted_growth_leaves_the_finished_study_readable(data, monkeypatch):
    before = ltmed.compare(data, "erm", 1, out="study", **TINY).results
    monkeypatch.setattr(Engine, "run", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        ltmed.compare(data, "erm,focal", 2, out="study", **TINY)
    pd.testing.assert_frame_equal(ltmed.load_study("study").results, before)


def test_a_study_inside_the_data_folder_is_not_taken_for_a_class(tmp_path, trained):
    write_folder(tmp_path, {"a": 20, "b": 10})
    for out in (None, "mine", None):
        assert ltmed.compare(".", "erm", 1, out=out, **TINY).classes == ["a", "b"]
    assert len(trained) == 2


@pytest.mark.parametrize("methods", [["erm"], ["erm", "crt", "gcl"]])
def test_long_class_names_stay_inside_the_confusion_figure(methods, study):
    study = ltmed.load_study(study.folder)
    study.classes = [f"actinic keratoses and carcinoma {number}" for number in range(4)]
    figure = plot_confusion(study, methods)
    drawn = figure.get_tightbbox()
    assert min(drawn.x0, drawn.y0) >= 0 and drawn.x1 <= figure.get_figwidth() and drawn.y1 <= figure.get_figheight()
