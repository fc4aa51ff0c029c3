"""A study and a model of each released format version open whole."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import ltmed

STORED = Path(__file__).resolve().parent / "stored"


@pytest.mark.parametrize("name", ["version-1"])
def test_a_stored_study_gives_its_results_and_models(name):
    study, images = ltmed.load_study(STORED / name), np.load(STORED / "test_images.npy")
    written = pd.read_csv(study.folder / "results.csv")
    columns = ["method", "seed", "head", "medium", "tail", "avg", "val_avg"]
    pd.testing.assert_frame_equal(study.results[columns], written[columns], atol=1e-3, check_dtype=False)
    assert study.winner in study.report and len(study.history("gcl")) == 4

    models = [(method, study.model(method)) for method in written["method"]]
    for method, model in [*models, (study.winner, ltmed.load_model(study.folder / "model"))]:
        recorded = torch.tensor(study.predictions(method)["test_logits"]).softmax(1)
        np.testing.assert_allclose(model.predict(images)[study.classes], recorded, atol=1e-3)
