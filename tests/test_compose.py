"""Combining and tuning methods, and the data that some of them need."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import TINY, stages, write_dicom, write_folder
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import ltmed
from ltmed import LtmedError, Part, Stage
from ltmed.cli import main
from ltmed.data.arrange import make_folds
from ltmed.methods.registry import METHODS, select_methods

pytestmark = pytest.mark.usefixtures("without_report_page")


def test_the_notation_builds_the_stages_that_it_says():
    (recipe,) = select_methods(["Mine = ldam:scale=20 + sqrt:power=2.5e-1 + cutmix + crt:epochs=0.5 + drs"])
    first = Stage(
        head=Part("cosine", scale=20),
        loss=Part("ldam", max_margin=0.5, scale=20),
        sampler=Part("sqrt", power=0.25),
        mixing=METHODS["cutmix"].stages[0].mixing,
        epochs=0.5,
    )
    second = Stage(trains="head", head=Part("fresh"), sampler=Part("drs", start=0.8), epochs=0.5)
    assert (recipe.id, recipe.stages, recipe.tasks) == ("mine", (first, second), ("single-label",))
    assert select_methods(["gcl:mixing=none"])[0].stages == METHODS["gcl"].variant("other", mixing=None).stages
    assert select_methods(["simclr+mislas"])[0].stages == (METHODS["simclr"].stages[0], *METHODS["mislas"].stages)


def test_an_option_reaches_only_the_stage_that_it_is_for():
    first, second = select_methods(["gcl+erm:mixing=none:learning_rate=1"])[0].stages
    assert first == METHODS["gcl"].stages[0] and (second.mixing, second.learning_rate) == (None, 1)
    assert select_methods(["maxnorm:cap=0.5"])[0].stages[0] == METHODS["maxnorm"].stages[0]


@pytest.mark.parametrize("first", ["sigmoid", "tde"])
@pytest.mark.parametrize("second", ["scaled", "disalign", "fresh"])
def test_a_later_head_predicts_what_it_trained_on(first, second):
    torch.manual_seed(0)
    inner, features = Part(first).build(previous=torch.nn.Linear(4, 3)), torch.rand(9, 4)
    inner(features)
    head = Part(second).build(previous=inner)
    torch.testing.assert_close(head.train()(features), head.eval()(features))


def test_class_means_follow_shifted_statistics(data):
    study = ltmed.compare(data, "mine=ncm:shift_batchnorm=true", 1, **TINY)
    last = stages(study, "mine")[1]
    torch.testing.assert_close(last.tensors("head")["centre"], last.tensors("features")["train"].mean(0))


def of_family(*families):
    return st.sampled_from(
        [recipe.id for recipe in select_methods(["all"], "single-label") if recipe.family in families]
    )


@settings(max_examples=20)
@given(
    of_family("sampling"),
    of_family("loss"),
    of_family("mixing"),
    st.sampled_from(["erm", "sam", "crt", "lws", "ncm", "knn", "disalign", "balms", "tau_norm", "pc_softmax"]),
)
def test_any_sampler_loss_mixing_and_second_stage_combine(data, sampler, loss, mixing, ending):
    text = f"mine={sampler}+{loss}+{mixing}+{ending}"
    try:
        model = ltmed.fit(data, text, **TINY | {"epochs": 1, "size": 8})
    except LtmedError as error:
        has_two_weights = mixing == "remix_drw" and loss in ("reweight", "weighted_softmax")
        assert ("twice" if has_two_weights else "places features") in str(error)
        assert has_two_weights or loss in ("ib", "range", "pml")
    else:
        assert np.isfinite(model.predict(data.source.images[:2])[data.classes]).all(axis=None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("focal+vs", "fills the slot loss"),
        ("focal+mixpu", "Did you mean 'mixup'"),
        ("focal:gama=1", "Did you mean 'gamma'"),
        ("focal:gamma=", "lacks a value"),
        ("sam:rho=big", "must be a number"),
        ("drs:start=3", "share of the epochs"),
        ("erm:epochs=two", "wrong kind"),
        ("ncm+focal", "trains nothing"),
        ("asl+ldam", "single-label method to a multi-label"),
        ("ride+mixup", "takes no mixing"),
        ("paco+focal", "takes no loss"),
        ("balms+sqrt", "takes no sampler"),
        ("pt_bagging+resample", "takes no sampler"),
        ("lws+ldam", "fills the slot head"),
        ("crt+range", "frozen backbone"),
        ("crt:shift_batchnorm=no", "true or false"),
        ("focal:gamma=1:gamma=2", "twice"),
        ("knn:k=2.5", "whole number"),
        ("drs:start=-0.5", "share of the epochs"),
        ("bbn:count=3", "exactly 2"),
        ("cbd_ensemble:teachers=3", "no more teachers"),
        ("erm=focal", "built-in"),
        ("../x=focal", "Unknown method"),
        ("vs:gamma=1/2/3/4/5/6:tau=1/2/3/4/5/6", "limit is 32"),
        ("crest", "--unlabelled"),
    ],
)
def test_a_bad_combination_is_refused_before_training(text, message, data):
    with pytest.raises(LtmedError, match=message):
        ltmed.compare(data, ["erm", text], **TINY)
    assert not list(Path().iterdir())


def test_a_grid_from_the_settings_file_is_chosen_on_validation(archive, data):
    Path("settings.ini").write_text(
        "[ltmed]\nmethods = best = pc_softmax:tau=-9/1/20, pc_softmax : tau = 1\nseeds = 2\n"
    )
    assert main(["compare", str(archive), "--preset", "demo", "--epochs", "6", "--out", "study"]) == 0
    study = ltmed.load_study("study")
    assert len(list(Path("study/stages").iterdir())) == 2 * 4 and "best, seed 1, took pc_softmax:tau=" in study.report
    for row in study.results.query("method == 'best'").itertuples():
        run = study.runs["best", row.seed]
        scores = {tried["pc_softmax:tau"]: tried["val_avg"] for tried in run["candidates"]}
        assert row.val_avg == max(scores.values()) == scores[run["choice"]["pc_softmax:tau"]] > min(scores.values())
        assert (
            study.model("best", row.seed).description["heads"][0]["options"]["tau"] == run["choice"]["pc_softmax:tau"]
        )


def test_a_list_as_an_option_survives_saving(data):
    model = ltmed.fit(data, METHODS["pc_softmax"].tuned("clinic", target_prior=np.array([1, 1, 1e9, 1])), **TINY)
    assert set(ltmed.load_model(model.save("model")).predict(data.source.images)["prediction"]) == {"=1+1"}


def test_stored_training_features_are_saved_only_on_request(data):
    study = ltmed.compare(data, "knn,worse=pc_softmax:tau=-50", 1, out="study", **TINY)
    assert study.winner == "knn" and json.loads(Path("study/model/model.json").read_text())["method"] == "worse"
    assert study.model().description["method"] == "worse" and "saved model is that of worse" in study.report
    assert len(study.model("knn").weights["head.bank"]) == data.counts().sum()
    assert "each training image" in study.model("knn").card
    alone = ltmed.compare(data, "knn", 1, out="alone", **TINY)
    with pytest.raises(LtmedError, match="No model is saved"):
        alone.model()
    assert not Path("alone/model").exists()


def test_a_pool_holds_no_labelled_image_and_no_labelled_patient(tmp_path):
    root, generator = write_folder(tmp_path / "scans", {"a": 10, "b": 10}), np.random.default_rng(0)
    files = {"scans/a/1.dcm": "P1", "scans/b/2.dcm": "P2", "pool/same patient.dcm": "P2", "pool/new.dcm": "P3"}
    for name, patient in files.items():
        write_dicom(name, generator.integers(0, 255, (9, 30), np.uint8), PatientID=patient)
    shutil.copy(root / "a/0.png", "pool/copy.png")
    (root / "a/patient1").mkdir()
    Image.open(root / "b/10.png").resize((600, 600)).save(root / "a/patient1/large.jpg")
    Image.open(root / "a/patient1/large.jpg").save("pool/large.png")
    Image.new("L", (8, 8), 7).save("pool/patient1_other.png")
    data = ltmed.load_data(root, unlabelled="pool", group_column="none")
    assert data.unlabelled.table["image"].tolist() == ["new.dcm"] and "4 unlabelled images are copies" in repr(data)
    assert ltmed.fit(data, "pseudo_label", **TINY).classes == ["a", "b"]


def test_the_leftover_pool_never_holds_a_held_out_image(pooled):
    for part in [pooled, *make_folds(pooled, 3)]:
        assert sorted([*part.pool()[1], *part.table.index]) == list(range(470))


def test_a_hierarchy_reaches_both_methods(findings, monkeypatch):
    np.savez("set.npz", images=findings.source.images, labels=findings.source.findings, class_names=list("abcd"))
    Path("parents.csv").write_text("Class;Parent\na;x\nD;x\nb;y\n")
    data = ltmed.load_data("set.npz", hierarchy="parents.csv")
    assert data.hierarchy.tolist() == [[1, 0, 0, 1], [0, 1, 0, 0]]
    monkeypatch.setattr("ltmed.schemes.hkgl.derive_hierarchy", None)
    study = ltmed.compare(data, "hkgl,rskd", 1, **TINY | {"epochs": 1})
    assert stages(study, "rskd")[0].tensors("head")["owners"].tolist() == [1, 2, 0, 1]
    with pytest.raises(LtmedError, match="class of the hierarchy 'e'"):
        ltmed.load_data("set.npz", hierarchy={"e": "x"})
