"""A study and a model of each released format version open whole."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import ltmed

STORED = Path(__file__).resolve().parent / "stored"


pytestmark = pytest.mark.filterwarnings("ignore:This model")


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
        np.testing.assert_allclose(model.predict(images, raw=True)[study.classes], recorded, atol=1e-3)
        assert model.predict(images)["prediction"].map(study.classes.index).tolist() == recorded.argmax(1).tolist()
        assert model.predict(np.full((9, 16), 255, np.uint8))["unfamiliar"].all() and "Model card" in model.card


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
    saved, counts = ltmed.load_model(study.folder), study.training_counts
    for model in [study.model(), *[saved] * (name == "version-3")]:
        with pytest.warns(UserWarning, match="may miss images of another modality"):
            table = model.predict(images)
        np.testing.assert_allclose(table[study.classes], model.predict(images, prevalence=counts)[study.classes], 1e-5)
        assert "among the training images" in model.card


@pytest.mark.parametrize("name", ["version-1", "version-2"])
def test_a_stored_model_without_a_calibration_says_that_its_scores_are_raw(name):
    model, images = ltmed.load_model(STORED / name), np.load(STORED / "test_images.npy")
    with pytest.warns(UserWarning, match="only blank images"), pytest.warns(UserWarning, match="are raw scores"):
        table = model.predict(images)
    assert table.equals(model.predict(images, raw=True)) and not table.attrs and "not calibrated" in model.card
    for options in ({"prevalence": "training"}, {"rule": "likeliest"}):
        with pytest.raises(ltmed.LtmedError, match="Take it again"):
            model.predict(images, **options)


def test_a_stored_onnx_file_answers_like_its_model():
    images = np.load(STORED / "test_images.npy")
    images = np.concatenate([images, 255 - images])
    exported, model = (ltmed.load_model(STORED / name).predict(images) for name in ("version-3.onnx", "version-3"))
    pd.testing.assert_frame_equal(exported, model, atol=1e-3)
    assert 0 < exported["unfamiliar"].mean() < 1


def test_a_stored_model_of_version_4_gives_its_table():
    images = np.load(STORED / "test_images.npy")
    table = ltmed.load_model(STORED / "version-4-model").predict([images, images[:4, ::-1], images[:4, ..., :1]])
    expected = pd.read_csv(STORED / "version-4-model.csv", dtype={"image": str}, keep_default_na=False)
    pd.testing.assert_frame_equal(table, expected, atol=1e-3, check_dtype=False)
