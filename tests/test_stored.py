"""A study and a model of each released format version open whole."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import ltmed

STORED = Path(__file__).resolve().parent / "stored"


@pytest.mark.parametrize("name", ["version-1", "version-2", "version-3"])
def test_a_stored_study_gives_its_results_and_models(name):
    study, images = ltmed.load_study(STORED / name), np.load(STORED / "test_images.npy")
    written = pd.read_csv(study.folder / "results.csv")
    columns = ["method", "seed", "head", "medium", "tail", "avg", "val_avg"]
    pd.testing.assert_frame_equal(study.results[columns], written[columns], atol=1e-3, check_dtype=False)
    assert study.winner in study.report and len(study.history("erm")) == 3

    models = [(method, study.model(method)) for method in written["method"]]
    saved = ltmed.load_model(study.folder / "model")
    for method, model in [*models, (saved.description["method"], saved)]:
        recorded = torch.tensor(study.predictions(method)["test_logits"]).softmax(1)
        np.testing.assert_allclose(model.predict(images)[study.classes], recorded, atol=1e-3)


def test_a_stored_multi_label_study_keeps_its_folds_and_thresholds():
    study = ltmed.load_study(STORED / "version-2-multi-label")
    written = pd.read_csv(study.folder / "results.csv")
    columns = ["method", "avg", "mean_ap", "macro_f1", "val_avg"]
    pd.testing.assert_frame_equal(study.results[columns], written[columns], atol=1e-3, check_dtype=False)
    assert set(study.history("crt")["fold"]) == {1, 2, 3}
    predicted = ltmed.load_model(study.folder / "model").predict(np.load(STORED / "test_images.npy"))
    expected = pd.read_csv(STORED / "version-2-multi-label.csv", keep_default_na=False)
    np.testing.assert_allclose(predicted[study.classes], expected[study.classes], atol=1e-3)
    assert predicted["prediction"].tolist() == expected["prediction"].tolist()


@pytest.mark.parametrize("name", ["version-1", "version-2", "version-3"])
def test_a_stored_study_has_intervals_and_gives_a_calibrated_model(name):
    study, images = ltmed.load_study(STORED / name), np.load(STORED / "test_images.npy")
    assert study.comparison["avg"].between(study.comparison["low"], study.comparison["high"]).all()
    fresh, saved = study.model().predict(images, prevalence="training"), ltmed.load_model(study.folder)
    if name == "version-3":
        pd.testing.assert_frame_equal(saved.predict(images, prevalence="training"), fresh, atol=1e-3)
    else:
        with pytest.raises(ltmed.LtmedError, match="Take it again"):
            saved.predict(images, prevalence="training")
