"""Several labels per image, some of them unknown."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import TINY, split_images
from fastai.vision import all as vision
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, f1_score, roc_auc_score
from torch.utils.data import TensorDataset

import ltmed
from ltmed import LtmedError, Part, Recipe, Stage
from ltmed.callbacks import DecoupledRetrain, DeferredReweight, MiSLAS, Mixup, Resample
from ltmed.evaluate.metrics import choose_thresholds
from ltmed.evaluate.probabilities import chances as probabilities
from ltmed.losses.objective import objective
from ltmed.mixing import MixedLabels


def test_training_finds_every_finding(findings):
    results = ltmed.compare(findings, "erm", 1, **TINY | {"epochs": 12}).results
    assert (results[["head", "medium", "tail", "auc"]] > 80).all(axis=None) and results["macro_f1"][0] > 70


def test_scores_equal_scikit_learns_on_the_known_labels(findings_study):
    record, table = findings_study.predictions("erm"), findings_study.per_class("erm")
    for column, name in enumerate(findings_study.classes):
        known = record["test_labels"][:, column] >= 0
        truth, logits = record["test_labels"][known, column], record["test_logits"][known, column]
        said = probabilities(logits, is_multi=True) >= record["thresholds"][column]
        expected = [average_precision_score(truth, logits), roc_auc_score(truth, logits), f1_score(truth, said)]
        assert table.loc[name, ["AP", "AUC", "F1"]].tolist() == pytest.approx(100 * np.array(expected))
    row = pd.read_csv(findings_study.folder / "results.csv").set_index("method").loc["erm"]
    assert row["tail"] == pytest.approx(table["AP"][findings_study.groups == 2].mean(), abs=1e-3)
    assert np.array_equal(record["thresholds"], choose_thresholds(record["val_labels"], record["val_logits"]))


@given(
    st.lists(st.tuples(st.integers(0, 1), st.integers(-30, 30)), min_size=2, max_size=30).filter(
        lambda rows: len({row[0] for row in rows}) == 2
    )
)
def test_no_threshold_has_a_better_f1(rows):
    truth, logits = np.array(rows).T
    (threshold,), chances = choose_thresholds(truth[:, None], logits[:, None]), probabilities(logits, is_multi=True)
    assert f1_score(truth, chances >= threshold) == pytest.approx(
        max(f1_score(truth, chances >= cut) for cut in set(chances))
    )


def test_an_unknown_label_reaches_no_loss_and_no_gradient():
    seen = []

    def loss(logits, targets):
        seen.append(targets)
        return torch.nn.functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")

    logits, targets = torch.zeros(2, 2, requires_grad=True), torch.tensor([[1, -1], [0, -1]])
    value = objective(loss, logits, targets, mixed=MixedLabels(targets.flip(0), 0.75))
    value.backward()
    assert value.item() == pytest.approx(np.log(2) / 2) and torch.cat(seen).min() == 0
    assert logits.grad.tolist() == [[-1 / 16, 0], [1 / 16, 0]]


@pytest.mark.parametrize("method", ["erm", "asl"])
def test_a_reloaded_model_makes_the_recorded_decisions(method, findings, findings_study):
    model = ltmed.load_model(findings_study.model(method).save("model"))
    table = model.predict(split_images(findings, "test"), raw=True)
    record = findings_study.predictions(method)
    chances = probabilities(record["test_logits"], is_multi=True)
    np.testing.assert_allclose(table[findings.classes], chances, atol=1e-4)
    expected = ["|".join(np.array(findings.classes)[row]) for row in findings_study.outcome(method, 0)[1]]
    is_clear = (abs(chances - record["thresholds"]) > 1e-5).all(1)
    assert table["prediction"][is_clear].tolist() == np.array(expected)[is_clear].tolist() and is_clear.any()


def test_a_method_that_does_not_fit_is_refused_or_named(findings, findings_study):
    wrong_loss = Recipe("wrong", (Stage(loss=Part("focal")),), tasks=("multi-label",))
    for method in ("ldam_drw", wrong_loss):
        with pytest.raises(LtmedError, match="does not fit multi-label data"):
            ltmed.compare(findings, ["erm", method], **TINY)
    assert not list(Path().iterdir())
    assert "ldam_drw" not in findings_study.about["methods"] and "ldam_drw" in findings_study.report


def test_awkward_names_stay_text_and_reach_no_path(findings_study):
    folder = findings_study.folder
    assert "<b>" not in findings_study.report and "Confusion" not in findings_study.report
    assert r"| \<b\> |" in (folder / "model/model-card.md").read_text()
    assert not pd.read_csv(folder / "split.csv")["label"].dropna().str.startswith("=").any()
    assert not [path for path in folder.parent.glob(f"{folder.name}/**/*") if path.stem in ("a", "<b>", "=1+1", "$x$")]


def test_callbacks_in_a_multi_label_learner():
    torch.manual_seed(0)
    features = torch.randn(200, 6)
    dataset = TensorDataset(features, (features[:, :3] > torch.tensor([0, 0.5, 1.2])).float())
    loaders = vision.DataLoaders.from_dsets(dataset, dataset, bs=20, num_workers=0)
    model = torch.nn.Sequential(torch.nn.Linear(6, 16), torch.nn.Linear(16, 3))
    learn = vision.Learner(loaders, model, vision.BCEWithLogitsLossFlat())
    learn.fit(5, 0.03, cbs=[Resample(), Mixup()])
    learn.fit(1, cbs=DecoupledRetrain(1, 0.2))
    chances, labels = learn.get_preds()
    assert roc_auc_score(labels, chances) > 0.95
    for callback in (DeferredReweight(), MiSLAS()):
        with pytest.raises(LtmedError, match="does not fit multi-label"):
            learn.fit(2, cbs=callback)
